"""Validation of the row counts and row positions that users pass."""

import numbers
from collections.abc import Set, ValuesView
from typing import Any

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.execution.arrays import is_on_device, make_exportable, to_device_array
from gpu_sampling.execution.dask import cluster
from gpu_sampling.utils.errors import InputError


def validate_count(n: Any) -> int:
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or n < 0:
        raise InputError(f"n must be a whole number of rows, 0 or more; got {n!r}.")
    return int(n)


def validate_rows(rows: Any, n_rows: int, name: str = "rows") -> np.ndarray:
    """Convert row positions, or a boolean mask of length `n_rows`, to int64 positions in the given order."""
    array = to_flat_array(rows, name)
    if array.dtype == bool and len(array) == n_rows:
        return np.flatnonzero(array)
    if len(array) and array.dtype.kind not in "iu":
        raise InputError(
            f"{name} must be row positions, or one True/False per row; got values of type {array.dtype}."
        )
    if len(out_of_bounds := array[(array < 0) | (array >= n_rows)]):
        raise InputError(f"{name} contains {out_of_bounds[0]}, but positions run from 0 to {n_rows - 1}.")
    return array.astype(np.int64)


def to_flat_array(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "to_cupy"):
        values = values.to_pandas()  # preserves cuDF's nulls, which mark skipped rows
    elif isinstance(values, Set | ValuesView):
        values = list(values)
    array = np.atleast_1d(to_host_values(values))
    if array.ndim != 1:
        raise InputError(f"{name} must be a flat list; got shape {array.shape}.")
    return array


def to_host_values(values: Any) -> Any:
    """Copy Dask or GPU values to host memory. A host tensor is only made exportable."""
    if cluster.is_collection(values):
        return _gather_vector(values)
    if hasattr(values, "to_cupy"):
        return values.to_numpy()
    return cpu.to_host(to_device_array(values)) if is_on_device(values) else make_exportable(values)


def _gather_vector(values: Any) -> np.ndarray:
    """Compute a Dask series or 1-D array of at most `MAX_GATHERED_VALUES` values."""
    from gpu_sampling.execution.dask.partitions import map_vector, to_dask_vector

    if (count := sum(map_vector(values, len))) > cluster.MAX_GATHERED_VALUES:
        raise InputError(
            f"This operation needs all {count:,} labels, weights or flags in memory, but at most "
            f"{cluster.MAX_GATHERED_VALUES:,} are fetched from Dask. If they fit, call .compute() on them."
        )
    return to_dask_vector(values).compute()
