"""Rows in dense clusters, which occupy a single grid cell whatever their size."""

import numpy as np

from gpu_sampling.models.svm.kernel import compute_squared_distances
from gpu_sampling.query_strategies.farthest_first import select_farthest_first
from gpu_sampling.query_strategies.query_batch import QueryBatch

_N_CANDIDATES = 1000
_N_NEIGHBOURS = 4


def query_dense_clusters(batch: QueryBatch, count: int) -> None:
    candidates = batch.uniform_sample[: max(_N_CANDIDATES, 2 * count)]
    batch.add_greedy_rows(_select_cluster_rows, candidates, batch.statistics.get_masked_features, count)


def _select_cluster_rows(candidates: np.ndarray, covered: np.ndarray, count: int) -> list[int]:
    """Farthest-first selection, with each distance relative to the row's k-nearest-neighbour distance."""
    distances = compute_squared_distances(candidates, candidates)
    rank = min(_N_NEIGHBOURS, len(candidates) - 1)
    radii = np.partition(distances, rank, axis=1)[:, rank]
    return select_farthest_first(candidates, covered, count, radii + 0.02 * np.median(radii) + 1e-8)
