"""Fused RBF scores: no kernel matrix is stored, and for narrow rows no scaled features either."""

import math

import cupy
import numpy as np

from gpu_sampling.backends.cuda import layouts
from gpu_sampling.backends.cuda.lattice import make_scaling_settings, scale_features, upload_scaling_tables
from gpu_sampling.backends.cuda.launch import ceil_div, ensure_contiguous, get_kernel, upload_array
from gpu_sampling.backends.cuda.source import KernelSetting
from gpu_sampling.backends.cuda.tuning import tuning
from gpu_sampling.backends.types import Array, RbfExpansion, SoftsignScaling

_MAX_ROWS_PER_THREAD = 8

# Scaling by 2^40 or its inverse leaves most of float32's exponent range for the coefficients.
_MIN_FOLDED_TERM = -40


def compute_rbf_scores(X: Array, model: RbfExpansion, scaling: SoftsignScaling | None = None) -> Array:
    dtype, n_features = model.support.dtype, model.support.shape[1]
    gamma, support = model.gammas[0] / math.log(2), model.support.astype(np.float64)
    power, shifts, coefficients = _fold_coefficients(model)
    weights, terms = 2 * gamma * support, shifts - gamma * np.square(support).sum(axis=1)
    settings: dict[str, KernelSetting] = {"Real": dtype, "WIDTHS": coefficients.shape[1], "POWER": power}
    if n_features <= layouts.MAX_NARROW_COLUMNS:
        thread_rows = max(1, min(_MAX_ROWS_PER_THREAD, 4 * tuning.rbf_row_registers // model.centre.nbytes))
        adds_terms = len(model.gammas) > 1 or bool(terms.min() < _MIN_FOLDED_TERM)
        factors = 1 if adds_terms else np.exp2(terms)[:, None]
        packed = layouts.pack_records([weights, terms, coefficients * factors], dtype)
        columns, _, gains = upload_scaling_tables(scaling) if scaling else (None, None, None)
        indicator_mask = sum(1 << column for column in scaling.missing_columns.tolist()) if scaling else 0
        settings |= make_scaling_settings(X, scaling)
        settings |= {"SCALE_INPUT": bool(scaling), "INDICATOR_MASK": indicator_mask, "ADDS_TERMS": adds_terms}
        kernel = get_kernel("rbf_narrow", **settings, F=n_features, ROWS=thread_rows, RECORD=packed.shape[1])
        rows_per_block = tuning.threads * thread_rows
        arrays = [columns, gains, upload_array(model.centre), packed]
    else:
        # A tile's rows are reloaded for each panel, so fusing the scaling would cost more than it saves.
        X = scale_features(X, scaling) if scaling else X
        settings |= layouts.make_tile_constants(dtype)
        kernel = get_kernel("rbf_wide", **settings, Value=X.dtype, D=n_features)
        packed, width = layouts.pack_panels(weights.T, dtype), layouts.get_panel_width(dtype)
        padded = [upload_array(layouts.pad_axis(table, width, 0), dtype) for table in (terms, coefficients)]
        rows_per_block, arrays = layouts.TILE_ROWS, [upload_array(model.centre), packed, *padded]
    ratios = upload_array(np.divide(model.gammas, model.gammas[0]), dtype)
    parameters = *arrays, len(packed), ratios, gamma, model.intercept
    scores = cupy.empty(len(X), dtype)
    kernel.launch_grid(ceil_div(len(X), rows_per_block), ensure_contiguous(X), len(X), *parameters, scores)
    return scores


def _fold_coefficients(model: RbfExpansion) -> tuple[int, np.ndarray | float, np.ndarray]:
    """The POWER of rbf.cuh, the shift of each support vector's term, and the (S, WIDTHS) coefficients.

    With k^(p − 1) = b / a, a × e + b × e^p is (a / k) × (k e + (k e)^p).
    """
    coefficients, power = model.coefficients.astype(np.float64), model.power
    if power and coefficients[0].all():
        ratios = coefficients[1] / coefficients[0]
        if ((ratios > 1e-4) & (ratios < 1e4)).all():
            shifts = np.log2(ratios) / (power - 1)
            return power, shifts, (coefficients[0] / np.exp2(shifts))[:, None]
    return 0, 0.0, coefficients.T
