"""Covariate shift: rows of the pool's newest parts, from regions where they are denser than earlier rows."""

from itertools import pairwise

import numpy as np

from gpu_sampling.execution.concatenated_pool import ConcatenatedPool
from gpu_sampling.models.svm.kernel import compute_squared_distances
from gpu_sampling.query_strategies.farthest_first import select_farthest_first
from gpu_sampling.query_strategies.medoids import select_medoids
from gpu_sampling.query_strategies.query_batch import QueryBatch
from gpu_sampling.utils.randomness import make_generator, subsample_rows

_MAX_PARTS = 3
# The fraction of a round that a part gets halves at `_HALVING_LABELS` labels, and is 0 from `_MAX_LABELS`.
_INITIAL_FRACTION, _HALVING_LABELS, _MAX_LABELS = 0.75, 40, 200

_SAMPLE_ROWS, _SAMPLE_VALUES, _MAX_CANDIDATES = 2000, 1 << 19, 400
_N_NEIGHBOURS, _TAIL_FRACTION = 4, 0.01
_TILE_ROWS = 200  # so that a tile's distances fit the CPU cache
_SHIFT_WEIGHT = 4  # added to the weight of a feature whose mean has shifted by one standard deviation


def query_shifted_rows(batch: QueryBatch, n: int) -> None:
    """Add a fraction of a round of `n` rows. Adds nothing for a part distributed like the earlier ones."""
    pool, labelled = batch.statistics.pool, batch.model.labels.rows
    offsets = pool.offsets if isinstance(pool, ConcatenatedPool) else []
    for start, stop in list(pairwise(offsets[1:]))[::-1][:_MAX_PARTS]:
        n_labels = np.count_nonzero((labelled >= start) & (labelled < stop))
        if n_labels >= _MAX_LABELS:
            continue
        fraction = _INITIAL_FRACTION * _HALVING_LABELS / (_HALVING_LABELS + n_labels)
        # The remainder carries over from earlier rounds, so that rounds of any size get the same fraction.
        count = int(fraction * n + fraction * len(batch.queried) % 1) - len(batch.selected)
        if count > 0:
            shifted = _find_shifted_rows(batch, start, stop)
            feature_map = batch.statistics.get_standardized_features
            batch.add_greedy_rows(select_medoids, shifted, feature_map, count - count // 3)
            batch.add_greedy_rows(select_farthest_first, shifted, feature_map, count // 3)


def _find_shifted_rows(batch: QueryBatch, start: int, stop: int) -> np.ndarray:
    """Return rows in [start, stop) whose distance ratio to the earlier rows exceeds that of held-out ones.

    The adaptive sample is added to the uniform one, which may miss a small new cluster.
    """
    statistics, adaptive_sample = batch.statistics, batch.get_adaptive_sample()
    size = int(np.clip(_SAMPLE_VALUES // statistics.pool.n_columns, _MAX_CANDIDATES, _SAMPLE_ROWS))

    def sample_range(first: int, last: int, count: int) -> np.ndarray:
        uniform = first + subsample_rows(last - first, count, statistics.seed, "new rows")
        rows = np.union1d(uniform, adaptive_sample[(adaptive_sample >= first) & (adaptive_sample < last)])
        return make_generator(statistics.seed, "new rows").permutation(rows)

    rows = sample_range(start, stop, size)
    new = statistics.get_standardized_features(rows)
    old = statistics.get_standardized_features(sample_range(0, start, 2 * size))
    if len(old) < 2:
        return rows[:_MAX_CANDIDATES]
    # Without weights, a shift in one feature would be masked by the many unshifted features.
    shift = abs(new.mean(axis=0) - old.mean(axis=0)) - 3 * np.sqrt(1 / len(new) + 1 / len(old))
    weights = (1 + _SHIFT_WEIGHT * shift.clip(0, 1)).astype(np.float32)
    new, (base, held_out) = new * weights, np.array_split(old * weights, 2)
    null_ratios = _compute_distance_ratios(held_out[: max(len(new), _MAX_CANDIDATES)], base)
    ratios = _compute_distance_ratios(new, base)
    # One cluster of old rows can inflate the maximum, so an excess of rows in the tail also counts.
    n_in_tail = np.count_nonzero(ratios > np.quantile(null_ratios, 1 - _TAIL_FRACTION))
    excess = n_in_tail - 2 * _TAIL_FRACTION * len(new)
    count = max(int(excess), np.count_nonzero(ratios > null_ratios.max()))
    return rows[np.sort(np.argsort(-ratios, kind="stable")[:count])][:_MAX_CANDIDATES]


def _compute_distance_ratios(rows: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Return each row's squared k-nearest-neighbour distance in `base`, divided by that within `rows`."""
    across = _compute_knn_distances(rows, base, _N_NEIGHBOURS - 1)
    within = _compute_knn_distances(rows, rows, _N_NEIGHBOURS)
    return across / (within + 0.1 * np.median(within) + 1e-4 * base.var(axis=0).sum() + 1e-12)


def _compute_knn_distances(rows: np.ndarray, neighbours: np.ndarray, rank: int) -> np.ndarray:
    rank, tiles = min(rank, len(neighbours) - 1), np.array_split(rows, 1 + len(rows) // _TILE_ROWS)
    distances = (compute_squared_distances(tile, neighbours) for tile in tiles)
    return np.hstack([np.partition(tile, rank)[:, rank].copy() for tile in distances])
