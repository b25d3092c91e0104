"""A two-dimensional projection of a pool sample, the labelled rows and the top-scoring rows."""

from typing import NamedTuple

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.preprocessing.scaling import RobustScaler
from gpu_sampling.training.dataset_statistics import DatasetStatistics
from gpu_sampling.utils.randomness import make_generator

_WIDTH, _HEIGHT, _MARGIN = 840, 440, 16
_MAX_POOL_POINTS, _MAX_MARKERS_PER_CLASS = 4000, 1500
_POWER_ITERATIONS = 12


class PoolProjection(NamedTuple):
    points: list[list[float]]  # (x, y) of the sampled pool rows
    markers: list[tuple[str, int, float, float]]  # (CSS class, row, x, y)
    width: int = _WIDTH
    height: int = _HEIGHT


def project_pool(
    statistics: DatasetStatistics, scaler: RobustScaler, labels: dict[int, bool], top_rows: np.ndarray
) -> PoolProjection:
    """Project the displayed rows, scaled by `scaler`, onto their first two principal components."""
    labelled = make_generator(0, "map").permutation(np.array(list(labels), np.int64))
    is_positive = np.array([labels[row] for row in labelled.tolist()], bool)
    negatives, positives = (labelled[mask][:_MAX_MARKERS_PER_CLASS] for mask in (~is_positive, is_positive))
    groups = [statistics.uniform_sample[:_MAX_POOL_POINTS], negatives, positives, top_rows]
    features = scaler.transform(statistics.get_values(np.concatenate(groups)), cpu)
    coordinates = _scale_to_canvas(_compute_principal_components(features))
    pool_points, *marker_points = np.split(coordinates, np.cumsum(list(map(len, groups)))[:-1])
    markers = [
        (name, row, x, y)
        for name, rows, points in zip(("normal", "rare", "suspect"), groups[1:], marker_points, strict=True)
        for row, (x, y) in zip(rows.tolist(), points.tolist(), strict=True)
    ]
    return PoolProjection(pool_points.tolist(), markers)


def _compute_principal_components(features: np.ndarray) -> np.ndarray:
    """Return the first two, by power iteration, whose cost is linear in the number of columns."""
    centered = features - features.mean(axis=0)
    axes = make_generator(0, "map axes").standard_normal((centered.shape[1], 2)).astype(centered.dtype)
    for _ in range(_POWER_ITERATIONS):
        axes = np.linalg.qr(centered.T @ (centered @ axes))[0]
    projected = centered @ axes
    return np.pad(projected, ((0, 0), (0, 2 - projected.shape[1])))  # one feature gives only one axis


def _scale_to_canvas(points: np.ndarray) -> np.ndarray:
    center, extent = (points.min(axis=0) + points.max(axis=0)) / 2, np.ptp(points, axis=0)
    size = np.array([_WIDTH, _HEIGHT])
    return size / 2 + (points - center) / np.maximum(extent, 1e-6) * (size - 2 * _MARGIN)
