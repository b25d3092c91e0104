"""Cold start: outliers by their text, sparse features or embedding."""

import numpy as np

from gpu_sampling.execution.feature_batch import list_indices
from gpu_sampling.query_strategies.farthest_first import select_farthest_first
from gpu_sampling.query_strategies.query_batch import QueryBatch
from gpu_sampling.sampling.adaptive import compute_principal_axes

_PROJECTION_FRACTION, _EMBEDDING_FRACTION = 0.2, 0.35  # of a round
_N_CANDIDATES, _N_COMPONENTS, _N_NEIGHBOURS = 2000, 32, 12


def query_embedding_outliers(batch: QueryBatch, size: int) -> None:
    """Adds nothing if the pool has no such features."""
    statistics, candidates = batch.statistics, batch.uniform_sample[:_N_CANDIDATES]
    # Next to other columns, the dense projection of sparse features has little weight in any other strategy.
    if statistics.projection_mask.any() and (count := round(_PROJECTION_FRACTION * size)):
        batch.add_greedy_rows(select_farthest_first, candidates, statistics.get_projected_features, count)
    row = statistics.get_batch(candidates[:1])
    embeddings = [group.columns for group in row.column_groups if not group.is_projection]
    embeddings += row.embedding_columns
    if embeddings and (count := round(_EMBEDDING_FRACTION * size)):
        columns = list_indices(embeddings)
        get_features = statistics.get_features
        batch.add_greedy_rows(
            _select_outliers, candidates, lambda rows: get_features(rows)[:, columns], count
        )


def _select_outliers(candidates: np.ndarray, covered: np.ndarray, count: int) -> list[int]:
    """Embeddings are nearly equidistant. Averaging over neighbours leaves only clusters as outliers."""
    centre = candidates.mean(axis=0)
    axes = compute_principal_axes(candidates - centre, _N_COMPONENTS)[0].astype(np.float32)
    points = (np.vstack([candidates, covered]) - centre) @ axes
    points /= np.linalg.norm(points, axis=1, keepdims=True).clip(1e-20)
    n, k = len(candidates), min(_N_NEIGHBOURS, len(candidates) - 1)
    neighbours = np.argpartition(-points @ points[:n].T, k, axis=1)[:, :k]
    for _ in range(2):
        points = points[neighbours].mean(axis=1)
    return select_farthest_first(points[:n], points[n:], count)
