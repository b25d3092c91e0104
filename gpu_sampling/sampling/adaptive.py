"""The adaptive grid: equal-width cells along the principal axes of the robustly scaled columns.

It differs from the paper's grid in three ways. Rows with a large residual from those axes get separate
cells, so an outlier along a discarded axis is not lost. So do rows with a rare category, a rare missing value
or a value in a nearly constant column. And the first stage favours cells far from the centre.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.cpu.lattice import (
    compute_off_axis_squares,
    compute_quantized_keys,
    compute_residual_norms,
    pack_cells,
    project_features,
)
from gpu_sampling.backends.types import (
    AXIS_BITS,
    CELL_AXES,
    HALF_AXIS,
    RARE_KEY_BASE,
    RESIDUAL_SHIFT,
    Array,
    CellCounts,
    Lattice,
)
from gpu_sampling.execution import Block
from gpu_sampling.execution.threads import single_threaded_blas
from gpu_sampling.preprocessing.scaling import RobustScaler

_MAX_EXACT_FEATURES = 128  # up to this many, a full eigendecomposition is cheaper than subspace iteration
_OVERSAMPLING_AXES, _POWER_ITERATIONS = 8, 4

_MAX_AXES = 32  # those after the first `CELL_AXES` contribute only to the residual norm
_MAX_OCCUPIED_CELLS = 300  # in the subsample; finer grids find no more positives
_VARIANCE_FLOOR = 0.1  # relative to the axes' mean variance, so that rounding noise is not amplified

_OUTLIER_QUANTILE = 0.98  # rows with a larger residual norm get separate cells
_MAX_WEIGHTED_BIN = 4  # higher residual bins have the weight of this one
_DISTANCE_EXPONENT = 0.7  # a cell's weight grows as this power of its squared distance from the centre
_COUNT_EXPONENT, _MAX_WEIGHTED_COUNT = 0.15, 1000  # and as this power of its count, up to this count

_STEPS_PER_UNIT, _STEPS_PER_DEVIATION = 1024, 16  # the quantisation of features, and of residuals
_ROUNDING_AXES = 8  # what rounding adds to the off-axis squares, in multiples of the variance floor

_RARE_ROW_FRACTION, _TOTAL_RARE_ROW_FRACTION = 0.01, 0.1  # limits for one rare column, and for all
_RARE_DRAW_FRACTION, _TOTAL_RARE_DRAW_FRACTION = 0.05, 0.2  # of first-stage draws: one rare cell, and all


def compute_principal_axes(features: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Uncentred PCA. Return at most `count` orthonormal axes (F, k), and their mean squares, descending."""
    features = features.astype(np.float64)
    if features.shape[1] <= _MAX_EXACT_FEATURES:
        subspace, projected = np.eye(features.shape[1]), features
    else:
        subspace = np.random.default_rng(0).standard_normal((features.shape[1], count + _OVERSAMPLING_AXES))
        for _ in range(_POWER_ITERATIONS):
            subspace = np.linalg.qr(((features @ subspace).T @ features).T)[0]
        projected = features @ subspace
    variances, vectors = np.linalg.eigh(projected.T @ projected / len(projected))
    return subspace @ vectors[:, ::-1][:, :count], np.maximum(variances[::-1][:count], 0)


@dataclass(frozen=True)
class AdaptiveGrid:
    scaling: RobustScaler  # its output is in quantisation steps
    lattice: Lattice
    median_distance: float  # the cells' median squared distance from the centre, in cell widths
    rare_weight: float

    key_space = 1 << 64

    @classmethod
    def fit(cls, reference: np.ndarray, scaling: RobustScaler, n_rows: int) -> AdaptiveGrid:
        """`reference` is a uniform subsample of a pool of `n_rows`, and `scaling` was fitted on it."""
        with single_threaded_blas:
            steps = _choose_steps_per_unit(scaling.transform(reference, cpu))
            scaling = scaling.apply_weights(steps)
            quantized = np.rint(scaling.transform(reference, cpu))
            lattice = _fit_lattice(quantized, steps, min(2 * math.sqrt(n_rows), _MAX_OCCUPIED_CELLS))
            keys, counts = cpu.count_keys_by_sorting(compute_quantized_keys(quantized, lattice))
        is_rare = keys >= RARE_KEY_BASE
        regular = CellCounts(keys[~is_rare], counts[~is_rare])
        grid = cls(scaling, lattice, float(np.median(_compute_squared_distances(regular.keys, lattice))), 1.0)
        # The pool has more cells than the subsample: about one per singleton cell for each e-fold of rows.
        growth = 1 + (regular.counts == 1) * math.log(n_rows / len(quantized))
        rare_fraction = min(_RARE_DRAW_FRACTION, _TOTAL_RARE_DRAW_FRACTION / max(1, int(is_rare.sum())))
        total_weight = float((grid.compute_weights(regular) * growth).sum())
        return replace(grid, rare_weight=rare_fraction * total_weight)

    def compute_keys(self, block: Block) -> Array:
        parameters = self.scaling.get_parameters(block.values)
        return block.backend.compute_lattice_keys(block.values, parameters, self.lattice)

    def compute_weights(self, cells: CellCounts) -> np.ndarray:
        residual_bins = ((cells.keys >> RESIDUAL_SHIFT) & 15).astype(np.int64)
        residuals = self.median_distance * np.square(np.minimum(residual_bins, _MAX_WEIGHTED_BIN) / 2)
        distances = 1 + _compute_squared_distances(cells.keys, self.lattice) + residuals
        count_factors = np.minimum(cells.counts, _MAX_WEIGHTED_COUNT) ** _COUNT_EXPONENT
        weights = distances**_DISTANCE_EXPONENT * count_factors
        return np.where(cells.keys < RARE_KEY_BASE, weights, self.rare_weight)

    def compute_coordinates(self, keys: np.ndarray) -> np.ndarray:
        """Return cell offsets from the centre along each axis. Rare-value cells have none, and get 0."""
        return np.where(keys[:, None] < RARE_KEY_BASE, _unpack_coordinates(keys, self.lattice), 0)


def _unpack_coordinates(keys: np.ndarray, lattice: Lattice) -> np.ndarray:
    shifts = AXIS_BITS * np.arange(len(lattice.inverse_widths))
    return ((keys.view(np.int64)[:, None] >> shifts) & ((1 << AXIS_BITS) - 1)) - HALF_AXIS


def _compute_squared_distances(keys: np.ndarray, lattice: Lattice) -> np.ndarray:
    coordinates = _unpack_coordinates(keys, lattice)
    return np.einsum("ij,ij->i", coordinates, coordinates)


def _choose_steps_per_unit(features: np.ndarray) -> float:
    """Return the finest quantisation at which typical rows' squared norms stay well below 2^24."""
    norm = math.sqrt(np.quantile(np.einsum("ij,ij->i", features, features, dtype=np.float64), 0.99))
    return min(_STEPS_PER_UNIT, math.floor(2**10.5 / max(norm, 1)))


def _fit_lattice(q: np.ndarray, steps: float, target_cells: float) -> Lattice:
    """`q` is the quantised features and `v` their projection, as defined in `Lattice`."""
    axes, variances = compute_principal_axes(q, _MAX_AXES)
    # Half of float32's exact integer range is reserved for the rounding of the basis.
    scale = 2.0 ** math.floor(math.log2(2**23 / steps / np.abs(axes).sum(axis=0).max()))
    basis = np.rint(axes * scale).astype(np.float32)
    v = project_features(q, basis, 1 / scale)
    floor = _VARIANCE_FLOOR * variances.mean() + 4
    inverse_widths = _fit_inverse_widths(v[:CELL_AXES], (variances[:CELL_AXES] + floor) ** -0.5, target_cells)
    weights = (_STEPS_PER_DEVIATION / np.sqrt(variances[CELL_AXES:] + floor)).astype(np.float32)
    n_discarded = q.shape[1] - len(v)
    off_axis_variance = compute_off_axis_squares(q, v).mean(dtype=np.float64)
    off_axis_variance += (n_discarded + _ROUNDING_AXES) * floor
    off_axis_weight = float(np.float32(_STEPS_PER_DEVIATION**2 * n_discarded / off_axis_variance))
    bins = 0.0, 0.0
    if len(v) > CELL_AXES:
        bins = _fit_residual_bins(compute_residual_norms(q, v, weights, off_axis_weight))
    rare = _find_rare_columns(q)
    return Lattice(basis, 1 / scale, inverse_widths, weights, off_axis_weight, *bins, rare, steps / 4)


def _fit_inverse_widths(v: np.ndarray, axis_scales: np.ndarray, target_cells: float) -> np.ndarray:
    """Bisect for the finest grid in which the subsample occupies at most `target_cells` cells."""
    extents = np.abs(v).max(axis=1)
    coarse = 0.5 / max(1.0, float(extents @ axis_scales / len(v)))
    fine = HALF_AXIS / max(1.0, float((extents * axis_scales).max()))
    while fine > 1.03 * coarse:
        middle = math.sqrt(coarse * fine)
        keys = np.sort(pack_cells(v, (middle * axis_scales).astype(np.float32)))
        coarse, fine = (coarse, middle) if (keys[1:] != keys[:-1]).sum() >= target_cells else (middle, fine)
    return (coarse * axis_scales).astype(np.float32)


def _fit_residual_bins(norms: np.ndarray) -> tuple[float, float]:
    """Return the bins' offset and scale. Bin 1 starts at `_OUTLIER_QUANTILE`, two bins above the median."""
    median, high = np.quantile(norms, (0.5, _OUTLIER_QUANTILE))
    width = max((high - median) / 2, _STEPS_PER_DEVIATION / 2)
    return float(np.float32(median + width)), float(np.float32(1 / width))


def _find_rare_columns(q: np.ndarray) -> np.ndarray:
    """Return the features that are nearly always 0, rarest first, up to `_TOTAL_RARE_ROW_FRACTION`."""
    fractions = np.count_nonzero(q, axis=0) / len(q)
    order = np.argsort(fractions, kind="stable")
    order = order[fractions[order] <= _RARE_ROW_FRACTION]
    return order[fractions[order].cumsum() <= _TOTAL_RARE_ROW_FRACTION].astype(np.int32)
