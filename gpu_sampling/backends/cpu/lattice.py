"""The adaptive grid: softsign scaling of raw values, and each row's cell key."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpu_sampling.backends.cpu.tiles import ColumnOperand, cache_by_parameters, get_memory_order, iter_tiles
from gpu_sampling.backends.types import (
    AXIS_BITS,
    HALF_AXIS,
    RARE_KEY_BASE,
    RESIDUAL_SHIFT,
    SOFTSIGN_LIMIT,
    Lattice,
    SoftsignScaling,
)

_WORD_BITS = 24  # float32 represents integers exactly up to 2^24
_BITS_OF_ONE = np.float32(1).view(np.int32)


def scale_features(X: np.ndarray, scaling: SoftsignScaling) -> np.ndarray:
    features = np.empty((len(X), len(scaling.gains)), np.float32, order=get_memory_order(X))
    for rows, scratch in iter_tiles(X, scaling.centre.dtype):
        _get_scaler(scaling).write_features(X[rows], scratch, features[rows])
    return features


def iter_scaled_tiles(X: np.ndarray, scaling: SoftsignScaling) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each tile's row slice and its scaled features."""
    for rows, scratch in iter_tiles(X, scaling.centre.dtype):
        features = np.empty((len(scratch), len(scaling.gains)), np.float32, order=get_memory_order(X))
        _get_scaler(scaling).write_features(X[rows], scratch, features)
        yield rows, features


def compute_lattice_keys(X: np.ndarray, scaling: SoftsignScaling, lattice: Lattice) -> np.ndarray:
    keys = np.empty(len(X), np.uint64)
    for rows, features in iter_scaled_tiles(X, scaling):
        keys[rows] = compute_quantized_keys(np.rint(features, out=features), lattice)
    return keys


def compute_quantized_keys(q: np.ndarray, lattice: Lattice) -> np.ndarray:
    v = project_features(q, lattice.basis, lattice.basis_scale)
    keys = pack_cells(v[: len(lattice.inverse_widths)], lattice.inverse_widths)
    if lattice.residual_scale:
        norms = compute_residual_norms(q, v, lattice.residual_weights, lattice.off_axis_weight)
        bins = (norms - np.float32(lattice.residual_offset)) * np.float32(lattice.residual_scale)
        outliers = np.flatnonzero(bins >= 1)
        keys[outliers] += np.minimum(bins[outliers], 15).astype(np.uint64) << RESIDUAL_SHIFT
    if len(lattice.rare_columns):
        rare = np.abs(q[:, lattice.rare_columns])
        rows = np.flatnonzero(rare @ np.ones(rare.shape[1], np.float32))
        first = (rare[rows] > 0).argmax(axis=1)
        keys[rows] = RARE_KEY_BASE + 2 * first + (rare[rows, first] > lattice.rare_threshold)
    return keys


def project_features(q: np.ndarray, basis: np.ndarray, basis_scale: float) -> np.ndarray:
    """Return the (k, m) projection v of `Lattice`. Scaling the basis by a power of two first is exact."""
    v = (basis.T * np.float32(basis_scale)) @ q.T
    return np.rint(v, out=v)


def compute_residual_norms(
    q: np.ndarray, v: np.ndarray, weights: np.ndarray, off_axis_weight: float
) -> np.ndarray:
    weighted = v[len(v) - len(weights) :] * weights[:, None]
    squares = _sum_squares(np.rint(weighted, out=weighted))
    if off_axis_weight:
        squares += compute_off_axis_squares(q, v) * np.float32(off_axis_weight)
    return np.sqrt(squares, out=squares)


def compute_off_axis_squares(q: np.ndarray, v: np.ndarray) -> np.ndarray:
    return (_sum_squares(q.T) - _sum_squares(v)).clip(0, 1 << _WORD_BITS)


def _sum_squares(columns: np.ndarray) -> np.ndarray:
    """The sum is capped at 2^24, which makes it exact in any order."""
    return np.einsum("ji,ji->i", columns, columns).clip(0, 1 << _WORD_BITS)


def pack_cells(v: np.ndarray, inverse_widths: np.ndarray) -> np.ndarray:
    cells = v * inverse_widths[:, None]
    np.rint(cells, out=cells).clip(-HALF_AXIS, HALF_AXIS - 1, out=cells)
    shifts = AXIS_BITS * np.arange(len(v))
    word, shift = np.divmod(shifts, _WORD_BITS)
    digit_weights = ((word == np.arange(2)[:, None]) << shift).astype(np.float32)
    low, high = (digit_weights @ cells).astype(np.int32).astype(np.int64)
    return ((high << _WORD_BITS) + low + (HALF_AXIS << shifts).sum()).view(np.uint64)


def compute_signed_log(t: np.ndarray, out: np.ndarray) -> np.ndarray:
    """See `SoftsignScaling`. A library logarithm would round differently on the two back ends."""
    bits = np.add(np.abs(t, out=out), 1, out=out).view(np.int32)
    bits -= _BITS_OF_ONE
    return np.copysign(bits.astype(np.float32), t, out=out)


class _TileScaler:
    def __init__(self, scaling: SoftsignScaling) -> None:
        self._scaling, self._n_columns = replace(scaling), len(scaling.centre)
        self._centre, self._scale = ColumnOperand(scaling.centre), ColumnOperand(scaling.scale)
        self._gains = ColumnOperand(scaling.gains[: self._n_columns])
        skewed = np.flatnonzero(scaling.log_parameters.any(axis=0))
        self._has_skewed = len(skewed) > 0
        # Gathering columns costs about as much as computing their logarithms.
        self._skewed = skewed if 2 * len(skewed) < self._n_columns else slice(None)
        logs = scaling.log_parameters[:, self._skewed]
        self._origin, self._log_scale = map(ColumnOperand, logs[:2])
        self._slope, self._offset = map(ColumnOperand, logs[2:4].astype(np.float32))
        self._linear_weight = ColumnOperand((1 - logs[4]).astype(np.float32))

    def write_features(self, raw: np.ndarray, scratch: np.ndarray, out: np.ndarray) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            if len(raw) > 1 and get_memory_order(raw) == "F":
                np.setbufsize(512)  # otherwise NumPy copies the tile's columns before each step
            self._centre.apply_ufunc(np.subtract, raw, scratch)
            z = self._scale.apply_ufunc(np.multiply, scratch, scratch).astype(np.float32, copy=False)
            z.clip(-SOFTSIGN_LIMIT, SOFTSIGN_LIMIT, out=z)
            if len(self._scaling.missing_columns):
                self._write_indicators(z, out[:, self._n_columns :])
            if self._has_skewed:
                linear, logs = z[:, self._skewed], self._compute_logs(raw[:, self._skewed], scratch.dtype)
                self._linear_weight.apply_ufunc(np.multiply, linear, linear)
                z[:, self._skewed] = np.add(linear, logs, out=linear)
            if math.isnan(z.max()):
                np.copyto(z, 0, where=np.isnan(z))
            self._write_softsign(z, out[:, : self._n_columns])

    def _write_softsign(self, z: np.ndarray, out: np.ndarray) -> None:
        # If `out` is strided by indicator columns, each operation on it has a per-row overhead.
        features = np.abs(z, out=out if out.flags.forc else None)
        features += 1
        z /= features
        out[:] = self._gains.apply_ufunc(np.multiply, z, features)

    def _compute_logs(self, raw: np.ndarray, dtype: np.dtype) -> np.ndarray:
        t = self._origin.apply_ufunc(np.subtract, raw, np.empty_like(raw, dtype))
        t = self._log_scale.apply_ufunc(np.multiply, t, t).astype(np.float32, copy=False)
        logs = compute_signed_log(t, np.empty_like(t))
        return self._offset.apply_ufunc(np.subtract, self._slope.apply_ufunc(np.multiply, logs, logs), logs)

    def _write_indicators(self, z: np.ndarray, out: np.ndarray) -> None:
        """Write the missing-value indicators to `out`, and replace sentinel values in `z` with NaN."""
        scaling = self._scaling
        values = z.T[scaling.missing_columns]
        low, high = scaling.sentinel_limits[:, :, None]
        is_sentinel = (values < low) | (values > high)
        columns, rows = np.divmod(np.flatnonzero(is_sentinel), len(z))
        z[rows, scaling.missing_columns[columns]] = np.nan
        signs = is_sentinel.view(np.int8) - np.isnan(values).view(np.int8)
        out.T[:] = signs * scaling.gains[self._n_columns :, None]


_get_scaler = cache_by_parameters(_TileScaler)  # hence its copy of `scaling`
