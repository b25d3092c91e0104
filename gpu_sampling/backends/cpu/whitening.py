"""A block's rows, centred and whitened for each Gaussian, one tile at a time.

Tiles are transposed to (features, rows), so that every NumPy loop runs along the rows however few features
there are. For long rows the transpose is only a view, as a copy would cost more than it saves. A tile is
overwritten when the next one is requested.
"""

import math
from collections.abc import Iterator

import numpy as np

from gpu_sampling.backends.cpu.tiles import ColumnOperand, get_memory_order, iter_tiles
from gpu_sampling.backends.types import Gaussians

type TileIterator = Iterator[tuple[slice, np.ndarray]]

# A tile takes dozens of NumPy calls, so it is larger than the other primitives' to limit GIL contention.
_TILE_BYTES = 1 << 22
_MIN_TILE_ROWS = 1024
_TRANSPOSE_BYTES = 1 << 18
_CACHE_LINE_BYTES = 64

# From these column counts, centring is faster without a transpose: in runs of rows, and row by row.
_MIN_WIDE_COLUMNS, _MIN_LONG_COLUMNS = 16, 32

# A common centre for all components amplifies rounding errors, which is allowed up to this factor.
_MAX_AMPLIFICATION = {np.dtype(np.float32): 500.0, np.dtype(np.float64): 1e5}


def invert_upper_triangular(upper: np.ndarray) -> np.ndarray:
    """Invert (..., D, D) upper triangular matrices by block recursion, skipping the zeros, unlike `inv`.

    There is no pivoting, so columns of any scale keep their accuracy.
    """
    half = upper.shape[-1] // 2
    if half <= 12:
        return np.linalg.inv(upper)
    inverse = np.zeros(upper.shape)
    first = inverse[..., :half, :half] = invert_upper_triangular(upper[..., :half, :half])
    second = inverse[..., half:, half:] = invert_upper_triangular(upper[..., half:, half:])
    inverse[..., :half, half:] = -first @ upper[..., :half, half:] @ second
    return inverse


def has_long_rows(X: np.ndarray) -> bool:
    """Whether a NumPy loop along each row is long enough to amortise its overhead."""
    return X.shape[1] >= _MIN_LONG_COLUMNS and get_memory_order(X) == "C"


def find_shared_centre(gaussians: Gaussians, dtype: np.dtype, power: int) -> np.ndarray | None:
    """Return a common centre, or None if its standardised distance to a mean, to `power`, is too large."""
    centre = gaussians.means.mean(axis=0).astype(dtype)
    offsets, magnitudes = abs(gaussians.means - centre), abs(gaussians.whiteners)
    distance = (offsets * magnitudes if gaussians.diagonal else offsets[:, None] @ magnitudes).max()
    # Powers of rows that are not yet whitened must also not underflow.
    is_in_range = magnitudes.max() ** power < math.sqrt(np.finfo(dtype).max)
    return centre if is_in_range and distance**power <= _MAX_AMPLIFICATION[dtype] else None


def iter_centred_tiles(X: np.ndarray, centres: np.ndarray) -> TileIterator:
    """Yield (K, D, m) rows minus each centre. The centres' rounding error is subtracted separately."""
    rounded = centres.astype(X.dtype)[:, :, None]
    remainder = (centres[:, :, None] - rounded).astype(X.dtype)
    for rows, scratch in _iter_scratch(X, X.shape[1] + centres.size):
        transposed, centred = scratch[: X.shape[1]], _view_by_component(scratch[X.shape[1] :], len(centres))
        _copy_transposed(X[rows], transposed)
        np.subtract(transposed, rounded, out=centred)
        if X.dtype == np.float32:
            centred -= remainder
        yield rows, centred


def iter_offset_tiles(X: np.ndarray, centre: np.ndarray) -> TileIterator:
    """Yield (D, m) rows minus `centre`."""
    if X.shape[1] >= _MIN_WIDE_COLUMNS:
        operand = ColumnOperand(centre)
        for rows, scratch in iter_tiles(X):
            yield rows, operand.apply_ufunc(np.subtract, X[rows], scratch).T
    else:
        # The caller also needs cache for the squares, and for a few values per component.
        for rows, scratch in _iter_scratch(X, 2 * X.shape[1] + 8):
            yield rows, _subtract_centre(X[rows], centre, scratch[: X.shape[1]])


def iter_whitened_tiles(X: np.ndarray, gaussians: Gaussians) -> TileIterator:
    """Yield (K, D, m) rows minus each mean, times that component's whitener."""
    if gaussians.diagonal:
        scales = gaussians.whiteners.astype(X.dtype)[:, :, None]
        return ((rows, np.multiply(z, scales, out=z)) for rows, z in iter_centred_tiles(X, gaussians.means))
    centre = find_shared_centre(gaussians, X.dtype, power=1)
    if centre is not None:
        return _whiten_from_centre(X, gaussians, centre)
    lower = gaussians.whiteners.mT.astype(X.dtype)
    return ((rows, lower @ z) for rows, z in iter_centred_tiles(X, gaussians.means))


def _whiten_from_centre(X: np.ndarray, gaussians: Gaussians, centre: np.ndarray) -> TileIterator:
    """The whiteners are triangular, so each band of features is a product with only the columns before it."""
    n_components, n_columns = gaussians.means.shape
    offsets = (centre - gaussians.means)[:, None] @ gaussians.whiteners
    matrix = np.concatenate([offsets, gaussians.whiteners], axis=1).transpose(2, 0, 1)
    matrix = matrix.reshape(-1, 1 + n_columns).astype(X.dtype)
    band = max(8, n_columns // 4)
    for rows, scratch in _iter_scratch(X, 1 + n_columns + len(matrix)):
        transposed, whitened = scratch[: 1 + n_columns], scratch[1 + n_columns :]
        if has_long_rows(X):
            transposed = transposed.reshape(-1, 1 + n_columns).T
        transposed[0] = 1
        _subtract_centre(X[rows], centre, transposed[1:])
        for first in range(0, n_columns, band):
            outputs, inputs = slice(first * n_components, (first + band) * n_components), 1 + first + band
            np.matmul(matrix[outputs, :inputs], transposed[:inputs], out=whitened[outputs])
        yield rows, _view_by_component(whitened, n_components)


def _view_by_component(scratch: np.ndarray, n_components: int) -> np.ndarray:
    """Return a (K, D, m) view of (D, K, m) storage, in which a band of features is one matrix for all K."""
    return scratch.reshape(-1, n_components, scratch.shape[1]).swapaxes(0, 1)


def _copy_transposed(tile: np.ndarray, out: np.ndarray) -> None:
    """Write tileᵀ to `out`, in slices that stay in the cache while every column is read."""
    step = max(64, _TRANSPOSE_BYTES // tile[0].nbytes)
    for start in range(0, len(tile), step):
        out[:, start : start + step] = tile[start : start + step].T


def _subtract_centre(tile: np.ndarray, centre: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write (tile − centre)ᵀ to `out`."""
    if get_memory_order(tile) == get_memory_order(out.T):
        return np.subtract(tile.T, centre[:, None], out=out)
    _copy_transposed(tile, out)
    return np.subtract(out, centre[:, None], out=out)


def _iter_scratch(X: np.ndarray, height: int) -> TileIterator:
    """Yield each tile's row slice, and a (height, m) scratch array that starts on a cache line."""
    # A row stride that is an odd multiple of 16 values avoids cache set conflicts.
    step = min(len(X), max(_MIN_TILE_ROWS, _TILE_BYTES // (X.itemsize * height)) // 32 * 32 + 16)
    scratch = np.empty(height * step + _CACHE_LINE_BYTES, X.dtype)
    scratch = scratch[-scratch.ctypes.data % _CACHE_LINE_BYTES // X.itemsize :]
    for start in range(0, len(X), step):
        size = min(step, len(X) - start)
        yield slice(start, start + size), scratch[: height * size].reshape(height, size)
