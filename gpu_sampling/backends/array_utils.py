"""Reductions for scans, replacing those that CuPy takes about four seconds each to compile.

The slow ones are `any`, `all`, `count_nonzero`, `bincount`, and a sum that changes dtype, over a long axis.
Numeric `sum`, `min` and `max` are precompiled.
"""

import math

import numpy as np

from gpu_sampling.backends.protocol import Backend
from gpu_sampling.backends.types import Array, choose_key_dtype

_ALIGNED_ROWS = 64  # keeps each slice aligned, so that kernels read it without a copy


def has_any_true(flags: Array) -> bool:
    return bool(flags.size and flags.view(np.uint8).max())


def has_nan(values: Array) -> bool:
    return bool(values.size) and math.isnan(values.max())


def take_rows(array: Array, rows: Array) -> Array:
    """Return `array[rows]` for integer `rows`. With bytes, CuPy compiles one kernel for all dtypes."""
    if not (array.flags.c_contiguous and array.size) or (len(array) == 1 and isinstance(array, np.ndarray)):
        return array[rows]
    row_bytes = array.reshape(-1).view(np.uint8).reshape(len(array), -1)
    return row_bytes.take(rows, axis=0).view(array.dtype).reshape(len(rows), *array.shape[1:])


def count_bins(bins: Array, n_bins: int, backend: Backend) -> np.ndarray:
    """Return the (n_bins,) row count of each bin, on the host."""
    occupied = backend.count_keys_by_histogram(bins.astype(choose_key_dtype(n_bins), copy=False), n_bins)
    counts = np.zeros(n_bins, np.int64)
    counts[occupied.keys] = occupied.counts
    return counts


def compute_slice_size(X: Array, backend: Backend, width: int, cached_values: int) -> int:
    """Return the rows per slice. A temporary has `width` values per row; on a CPU, `cached_values` in all."""
    values = max(cached_values, int(X.size * backend.min_slice_fraction))
    return max(1, values // width // _ALIGNED_ROWS) * _ALIGNED_ROWS


def find_rows(sorted_rows: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each of `rows` in `sorted_rows`, and a mask of those that are present."""
    indices = np.searchsorted(sorted_rows, rows)
    return indices, np.searchsorted(sorted_rows, rows, "right") > indices
