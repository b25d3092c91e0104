"""Allocation of a round's label budget among the query strategies."""

from collections import Counter
from collections.abc import Callable, Collection
from enum import IntEnum

import numpy as np

from gpu_sampling.backends.types import Array
from gpu_sampling.execution import Block
from gpu_sampling.execution.ranking import select_lowest_rows
from gpu_sampling.query_strategies.covariate_shift import query_shifted_rows
from gpu_sampling.query_strategies.dense_clusters import query_dense_clusters
from gpu_sampling.query_strategies.embedding_outliers import query_embedding_outliers
from gpu_sampling.query_strategies.extreme_values import query_extreme_values
from gpu_sampling.query_strategies.farthest_first import query_farthest_first, query_low_density
from gpu_sampling.query_strategies.medoids import query_medoids, query_text_medoids
from gpu_sampling.query_strategies.query_batch import QueryBatch
from gpu_sampling.query_strategies.rare_categories import query_rare_categories
from gpu_sampling.query_strategies.sparse_relevance import query_sparse_relevance
from gpu_sampling.query_strategies.tail_outliers import (
    query_density_peaks,
    query_isolated_rows,
    query_similar_extremes,
    query_tail_extremes,
)
from gpu_sampling.query_strategies.uncertainty import query_likely_positives, query_uncertain_rows
from gpu_sampling.training.dataset_statistics import UNIFORM_PROBES
from gpu_sampling.training.trained_model import TrainedModel

# Positives are very rare if the model flags under this fraction of the pool. A model with few positives may
# flag far too many rows, so they also are if under this fraction of the labels is positive.
_MAX_FLAGGED_FRACTION, _MAX_POSITIVE_FRACTION = 0.002, 0.1
_MIN_LABELS = 60  # with fewer, a model of a common class may also flag almost nothing
# With no positive, they count as very rare after this many negatives, or after this many queries.
_COLD_START_LABELS, _COLD_START_ROWS = 40, 100
_MAX_SMALL_POOL_ROWS = 8192


class Phase(IntEnum):
    """The columns of `BUDGET_ALLOCATION`."""

    COLD, COLD_TEXT, COLD_RARE, REFINEMENT, REFINEMENT_RARE = range(5)


def query_adaptive_sample(batch: QueryBatch, count: int) -> None:
    """Take the adaptive sample's next rows in order, since in high dimensions noise dominates distances."""
    batch.add_first_rows(batch.get_adaptive_sample(), count)


def query_duplicates(batch: QueryBatch, count: int) -> None:
    """One row of each large group of duplicates, since its label is informative about many rows."""
    batch.add_first_rows(batch.model.find_unlabelled_duplicates(), count)


# Percentages by `Phase`. Each strategy entirely misses some type of positive. With very rare positives,
# uncertainty sampling runs last, and also gets the rows that the other strategies leave.
BUDGET_ALLOCATION = {
    query_uncertain_rows: (0, 0, 0, 90, 0),
    query_adaptive_sample: (10, 35, 0, 0, 0),
    query_farthest_first: (25, 0, 6, 3, 0),
    query_low_density: (15, 0, 0, 0, 0),
    query_extreme_values: (25, 0, 0, 3, 0),
    query_medoids: (20, 0, 0, 2, 0),
    query_text_medoids: (0, 65, 0, 0, 0),
    query_dense_clusters: (5, 0, 4, 2, 5),
    query_tail_extremes: (0, 0, 39, 0, 21),
    query_isolated_rows: (0, 0, 28, 0, 14),
    query_density_peaks: (0, 0, 23, 0, 10),
    query_similar_extremes: (0, 0, 0, 0, 20),
    query_likely_positives: (0, 0, 0, 0, 18),
}

# These run first, since most tables give them no rows. Percentages before the first positive, and after it.
PRIORITY_BUDGETS = {query_rare_categories: (40, 10), query_duplicates: (0, 10)}


def query_rows(
    model: TrainedModel,
    queried: np.ndarray,
    n: int,
    get_candidates: Callable[[], np.ndarray],
    held_out: Collection[int] = (),
) -> np.ndarray:
    """Select `n` rows, or fewer if the pool runs out, that duplicate neither `queried` nor each other."""
    batch = QueryBatch(model, queried, n, get_candidates, held_out)
    has_positives, n_queried = bool(model.labels.positive.any()), len(batch.queried)
    query_shifted_rows(batch, n)
    for strategy, percentages in PRIORITY_BUDGETS.items():
        percent = percentages[has_positives]
        if count := (n_queried + batch.n_remaining) * percent // 100 - n_queried * percent // 100:
            strategy(batch, count)
    text_strategy = query_sparse_relevance if has_positives else query_embedding_outliers
    text_strategy(batch, batch.n_remaining)
    phase = _choose_phase(model)
    if phase is Phase.COLD_RARE and len(model.labels.rows) < _COLD_START_LABELS:
        _run_strategies(batch, Phase.COLD, min(n, _COLD_START_ROWS - n_queried) - len(batch.selected))
    _run_strategies(batch, phase, batch.n_remaining)
    if phase is Phase.REFINEMENT_RARE and batch.n_remaining > 0:
        query_uncertain_rows(batch, batch.n_remaining)
    for fallback in (query_adaptive_sample, _query_any_distinct_rows):
        if batch.n_remaining > 0:
            fallback(batch, batch.n_remaining)
    return batch.selected


def _choose_phase(model: TrainedModel) -> Phase:
    """The tail set is of no use in a small pool, or in the dense projection of text."""
    positive, is_text = model.labels.positive, model.statistics.projection_mask.all()
    has_tail = model.statistics.pool.n_rows > _MAX_SMALL_POOL_ROWS and not is_text
    if not positive.any():
        return Phase.COLD_TEXT if is_text else Phase.COLD_RARE if has_tail else Phase.COLD
    if not has_tail or len(positive) < _MIN_LABELS:
        return Phase.REFINEMENT
    is_rare = (model.probe_scores[:UNIFORM_PROBES] > 0).mean() < _MAX_FLAGGED_FRACTION
    return Phase.REFINEMENT_RARE if is_rare or positive.mean() < _MAX_POSITIVE_FRACTION else Phase.REFINEMENT


def _run_strategies(batch: QueryBatch, phase: Phase, count: int) -> None:
    """Divide `count` rows among the strategies. What their percentages leave of 100 is not queried."""
    weights = [percentages[phase] for percentages in BUDGET_ALLOCATION.values()]
    schedule = _make_schedule([*weights, 100 - sum(weights)])
    counts = Counter(schedule[(len(batch.queried) + i) % 100] for i in range(count))
    for index, strategy in enumerate(BUDGET_ALLOCATION):
        if counts[index]:
            strategy(batch, counts[index])


def _make_schedule(weights: list[int]) -> list[int]:
    """Smooth weighted round-robin, so that rounds of any size add up to the same allocation."""
    credits, schedule = np.zeros(len(weights), int), []
    for _ in range(sum(weights)):
        credits += weights
        schedule.append(int(credits.argmax()))
        credits[schedule[-1]] -= sum(weights)
    return schedule


def _query_any_distinct_rows(batch: QueryBatch, count: int) -> None:
    """Fallback for a pool of nearly all duplicates, where sampling would miss the last distinct rows."""
    pool, depth = batch.statistics.pool, count + len(batch.queried) + len(batch.selected)
    while batch.n_remaining:
        rows = select_lowest_rows(pool, _compute_hash_keys, depth, batch.excluded, distinct=True)
        batch.add_first_rows(rows, batch.n_remaining)
        if len(rows) < depth:
            break
        depth *= 8  # most rows were variants of the same texts


def _compute_hash_keys(block: Block) -> Array:
    return (block.backend.hash_rows(block.values) >> np.uint64(11)).astype(np.float64)
