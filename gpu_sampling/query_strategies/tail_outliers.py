"""Strategies on the tail set, which covers the whole pool."""

import numpy as np

from gpu_sampling.query_strategies.extreme_values import select_extreme_rows
from gpu_sampling.query_strategies.farthest_first import select_farthest_first
from gpu_sampling.query_strategies.query_batch import QueryBatch

_ISOLATED_CANDIDATES, _BULK_ROWS, _DEPTH = 100, 256, 12
_POWER = 7  # odd, to keep a feature's sign; high, to ignore the unexceptional features


def query_tail_extremes(batch: QueryBatch, count: int) -> None:
    """Each feature's most extreme rows. Adds nothing once they are all queried."""
    tail, get_features = batch.statistics.get_or_find_tail_set(), batch.statistics.get_standardized_features
    if len(rows := batch.drop_seen_rows(tail.extreme_rows)):
        covered = get_features(np.append(batch.queried, batch.selected))
        batch.add_first_rows(rows[select_extreme_rows(get_features(rows), covered, count)], count)


def query_isolated_rows(batch: QueryBatch, count: int) -> None:
    """Rows that are far from their nearest neighbours in the pool."""
    rows = batch.drop_seen_rows(batch.statistics.get_or_find_tail_set().isolated_rows)
    get_features = batch.statistics.get_standardized_features
    batch.add_greedy_rows(select_farthest_first, rows[: _ISOLATED_CANDIDATES + count], get_features, count)


def query_density_peaks(batch: QueryBatch, count: int) -> None:
    """Tight clusters that are many radii from the queried rows and from the bulk of the pool."""
    tail, get_features = batch.statistics.get_or_find_tail_set(), batch.statistics.get_standardized_features
    rows, bulk = batch.drop_seen_rows(tail.peak_rows), get_features(batch.uniform_sample[:_BULK_ROWS])
    scales = tail.peak_scales[np.isin(tail.peak_rows, rows)]

    def select_rows(features: np.ndarray, covered: np.ndarray, count: int) -> list[int]:
        return select_farthest_first(features, np.vstack([covered, bulk]), count, scales)

    batch.add_greedy_rows(select_rows, rows, get_features, count)


def query_similar_extremes(batch: QueryBatch, count: int) -> None:
    """The next most extreme rows in the features in which a positive is among the most extreme.

    One positive does not show the model which of its features matter. Several that differ in the others do.
    """
    labels, rows = batch.model.labels, np.unique(batch.statistics.get_or_find_tail_set().rows)
    features = batch.statistics.get_standardized_features(rows)
    positives = np.flatnonzero(np.isin(rows, labels.rows[labels.positive]))
    rankings = np.argsort(-features @ features[positives].T ** _POWER, axis=0, kind="stable")[:_DEPTH]
    batch.add_first_rows(rows[rankings[:, (rankings == positives).any(axis=0)].ravel()], count)
