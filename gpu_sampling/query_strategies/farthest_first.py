"""Farthest-first traversal of the adaptive sample, starting from the queried rows."""

import numpy as np

from gpu_sampling.query_strategies.query_batch import QueryBatch, compute_min_distances

_LOW_DENSITY_CANDIDATES = 200


def query_farthest_first(batch: QueryBatch, count: int) -> None:
    """With many candidates, the farthest ones are on the boundary of the pool."""
    candidates = batch.get_adaptive_sample()
    batch.add_greedy_rows(select_farthest_first, candidates, batch.statistics.get_features, count)


def query_low_density(batch: QueryBatch, count: int) -> None:
    """With few candidates, the farthest ones are in low-density regions inside the boundary."""
    candidates = batch.get_adaptive_sample(max(_LOW_DENSITY_CANDIDATES, 4 * count))
    batch.add_greedy_rows(select_farthest_first, candidates, batch.statistics.get_masked_features, count)


def select_farthest_first(
    candidates: np.ndarray, covered: np.ndarray, count: int, scale: np.ndarray | float = 1.0
) -> list[int]:
    """Greedily select the row farthest from all covered and selected rows, in units of its `scale`."""
    min_distances = compute_min_distances(candidates, covered)
    squared_norms = np.einsum("ij,ij->i", candidates, candidates)
    selected: list[int] = []
    for _ in range(count):
        row = int(np.argmax(min_distances / scale))
        selected.append(row)
        distances = np.abs(squared_norms - 2 * (candidates @ candidates[row]) + squared_norms[row])
        np.minimum(min_distances, distances, out=min_distances)
        min_distances[row] = -np.inf
    return selected
