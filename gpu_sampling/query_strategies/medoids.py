"""Greedy k-medoids: representative rows of the regions that have no label yet."""

import numpy as np

from gpu_sampling.models.sparse.model import compute_sparse_sketch
from gpu_sampling.models.svm.kernel import compute_squared_distances
from gpu_sampling.query_strategies.query_batch import QueryBatch, compute_min_distances

_N_CANDIDATES, _N_TEXT_CANDIDATES = 400, 1000


def query_medoids(batch: QueryBatch, count: int) -> None:
    """Uses whitened features, so that clusters separated along a low-variance direction are distinct."""
    candidates = batch.uniform_sample[: max(_N_CANDIDATES, 2 * count)]
    batch.add_greedy_rows(select_medoids, candidates, batch.statistics.get_whitened_features, count)


def query_text_medoids(batch: QueryBatch, count: int) -> None:
    """Uses TF-IDF features, since the dense projection is too narrow to separate topics."""
    rows, tfidf = batch.uniform_sample[: max(_N_TEXT_CANDIDATES, 2 * count)], batch.statistics.tfidf
    batch.add_greedy_rows(select_medoids, rows, lambda x: compute_sparse_sketch(tfidf.get_matrix(x)), count)


def select_medoids(candidates: np.ndarray, covered: np.ndarray, count: int) -> list[int]:
    """Greedily select the row that most reduces the total distance to the nearest covered row."""
    distances = compute_squared_distances(candidates, candidates)
    min_distances = compute_min_distances(candidates, covered)
    ones, scratch = np.ones_like(min_distances), np.empty_like(distances)
    selected: list[int] = []
    for _ in range(count):
        totals = np.minimum(distances, min_distances, out=scratch) @ ones
        totals[selected] = np.inf
        selected.append(int(np.argmin(totals)))
        min_distances = np.minimum(min_distances, distances[selected[-1]])
    return selected
