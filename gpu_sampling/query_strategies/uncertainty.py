"""Uncertainty sampling, diversified by greedy variance reduction among the uncertain rows."""

import numpy as np

from gpu_sampling.execution import open_pool
from gpu_sampling.models.feature_weights import SHARPER_KERNEL as KERNEL
from gpu_sampling.query_strategies.candidate_set import choose_candidate_count
from gpu_sampling.query_strategies.farthest_first import select_farthest_first
from gpu_sampling.query_strategies.query_batch import MAX_GREEDY_ROWS, QueryBatch

_CANDIDATES_PER_LABEL, _N_UNIFORM_CANDIDATES = 5, 400
_MIN_SHORTLIST_ROWS = 1000
_SIZE_RATIO = 4
_MAX_POSITIVE_FRACTION = 0.25  # of the labels

# In score units, where the margin is 1. A positive slightly below the boundary is more informative.
_TARGET_SCORE, _BANDWIDTH = -0.07, 0.35
# A weak model's threshold lies in the bulk of the pool, where queries would find no positives.
_MIN_THRESHOLD = -0.25
_EXTRA_SPARSE_BANDWIDTH = 0.5
_LABEL_NOISE = 0.1


def query_uncertain_rows(batch: QueryBatch, count: int) -> None:
    """The first stage alone finds a shortlist, which the full model then rescores."""
    statistics, scorer = batch.statistics, batch.model.scorer
    dense_weight = batch.model.dense_weight
    n_candidates = max(_CANDIDATES_PER_LABEL * min(count, MAX_GREEDY_ROWS), 2 * count)
    # The search may return duplicates of queried rows.
    shortlist = _find_nearest_rows(batch, 0, max(2 * n_candidates + len(batch.queried), _MIN_SHORTLIST_ROWS))
    # In a large pool the shortlist covers a narrow score band, so the probe rows add other uncertain regions.
    new_rows = np.setdiff1d(shortlist, statistics.probe_rows)
    rows = np.append(statistics.probe_rows, new_rows)
    scores = np.append(batch.model.probe_scores, scorer.score_on_host(statistics.get_batch(new_rows)))
    scores += (1 - dense_weight) * scorer.threshold  # a sparse model is most uncertain at even odds
    scores += dense_weight * min(scorer.threshold - _MIN_THRESHOLD, 0)
    distances = abs(scores - _TARGET_SCORE).round(12)
    order = np.lexsort((rows, distances))
    order = order[np.isin(rows[order], batch.drop_duplicates(rows[order]))]
    uniform = order[n_candidates:][np.isin(rows[order[n_candidates:]], statistics.uniform_sample)]
    n_uniform = min(_N_UNIFORM_CANDIDATES, len(uniform) // 8)  # the rest are too certain to have any weight
    kept = np.append(order[:n_candidates], uniform[: round(n_uniform * dense_weight)])
    # A sparse model is overconfident, since it has weights only for the tokens in its training rows.
    bandwidth = _BANDWIDTH + (1 - dense_weight) * _EXTRA_SPARSE_BANDWIDTH
    uncertainty = np.exp(-0.5 * np.square(distances[kept] / bandwidth)) + 1e-6

    def select_rows(features: np.ndarray, covered: np.ndarray, count: int) -> list[int]:
        return _select_informative_rows(features, covered, count, uncertainty[: len(features)])

    batch.add_greedy_rows(select_rows, rows[kept], batch.model.embed_rows, count)


def query_likely_positives(batch: QueryBatch, count: int) -> None:
    """Diverse top-scoring rows, while positive labels are scarce.

    A model of a very rare class flags far too many rows, so those at its boundary are all negative.
    """
    if batch.model.labels.positive.mean() < _MAX_POSITIVE_FRACTION:
        rows = _find_nearest_rows(batch, None, max(_CANDIDATES_PER_LABEL * count, _MIN_SHORTLIST_ROWS))
        rows = batch.drop_duplicates(rows[np.argsort(-batch.model.score_rows(rows).round(12), kind="stable")])
        batch.add_greedy_rows(
            select_farthest_first, rows[: _CANDIDATES_PER_LABEL * count], batch.model.embed_rows, count
        )


def _find_nearest_rows(batch: QueryBatch, target: float | None, count: int) -> np.ndarray:
    """Search the candidate set if the pool is much larger than it, and `count` much smaller."""
    statistics, scorer, excluded = batch.statistics, batch.model.scorer.first_stage, batch.excluded
    if len(statistics.probe_rows) == statistics.pool.n_rows:
        return statistics.probe_rows
    if not _SIZE_RATIO * count <= choose_candidate_count(statistics) <= statistics.pool.n_rows / _SIZE_RATIO:
        return scorer.find_nearest_rows(statistics.pool, target, count, excluded, distinct=True)
    rows = batch.get_candidates()
    pool, indices = open_pool(statistics.get_batch(rows), "cpu"), np.flatnonzero(np.isin(rows, excluded))
    return rows[scorer.find_nearest_rows(pool, target, count, indices, distinct=True)]


def _select_informative_rows(
    candidates: np.ndarray, covered: np.ndarray, count: int, uncertainty: np.ndarray
) -> list[int]:
    """Greedily select the row whose label most reduces the `uncertainty`-weighted variance of `candidates`.

    The kernel is treated as a Gaussian process covariance, whose posterior does not depend on the label.
    """
    cross_kernel = KERNEL(candidates, covered)
    covered_kernel = KERNEL(covered, covered) + _LABEL_NOISE * np.eye(len(covered))
    explained = cross_kernel @ (np.linalg.inv(covered_kernel) @ cross_kernel.T)
    covariance = KERNEL(candidates, candidates) - explained
    variances, reductions = covariance.diagonal().copy(), np.square(covariance) @ uncertainty
    updates = np.zeros((count, len(candidates)))
    selected: list[int] = []
    for step in range(count):
        gains = reductions / (variances + _LABEL_NOISE) * uncertainty**0.25
        gains[selected] = -np.inf
        selected.append(row := int(np.argmax(gains)))
        # Apply the rank-one updates of the selected rows without forming the posterior covariance.
        update = (covariance[row] - updates[:, row] @ updates) / np.sqrt(variances[row] + _LABEL_NOISE)
        propagated = covariance @ (uncertainty * update) - (updates @ (uncertainty * update)) @ updates
        reductions += update * (update * (uncertainty @ update**2) - 2 * propagated)
        variances -= update**2
        updates[step] = update
    return selected
