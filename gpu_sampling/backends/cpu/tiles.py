"""Staging of blocks, which may have any memory layout, and their cache-sized tiles."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np

from gpu_sampling.backends.types import Array, ColumnarBlock
from gpu_sampling.utils.errors import DeviceError

# Large enough that threads seldom contend for the GIL, small enough for the cache.
TILE_BYTES = 1 << 20

# NumPy buffers inner loops shorter than this, so narrow rows are joined into runs of this many values.
RUN_VALUES = 8192


def cache_by_parameters[T](function: Callable[..., T]) -> Callable[..., T]:
    """Cache results while the first argument lives. It must be immutable, and they must not refer to it."""
    caches: WeakKeyDictionary[Any, dict[Hashable, T]] = WeakKeyDictionary()

    def get_result(parameters: Any, *arguments: Hashable) -> T:
        if arguments not in (results := caches.get(parameters) or caches.setdefault(parameters, {})):
            results[arguments] = function(parameters, *arguments)
        return results[arguments]

    return get_result


def to_host(array: Array) -> np.ndarray:
    if not hasattr(array, "__cuda_array_interface__"):
        return np.asarray(array)
    try:
        return array.get()
    except Exception as error:
        raise DeviceError(f"Values on the GPU cannot be copied back: {error}") from error


def stage_chunks(chunks: Iterable[Array], dtype: np.dtype) -> Iterator[Array]:
    for chunk in filter(len, chunks):
        yield chunk if isinstance(chunk, ColumnarBlock) else to_host(chunk).astype(dtype, copy=False)


def get_memory_order(X: np.ndarray) -> Literal["C", "F"]:
    return "F" if abs(X.strides[0]) < abs(X.strides[1]) else "C"


def compute_run_length(n_columns: int) -> int:
    return -(-RUN_VALUES // n_columns)


def iter_tiles(X: np.ndarray, dtype: np.dtype | None = None) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each tile's row slice, and a reused scratch array with the tile's shape and memory order."""
    n_rows, n_columns = X.shape
    dtype = X.dtype if dtype is None else dtype
    if n_rows == 1:
        yield slice(0, 1), np.empty(X.shape, dtype)
        return
    order = get_memory_order(X)
    run_length = compute_run_length(n_columns) if order == "C" else 512
    step = min(n_rows, max(1, TILE_BYTES // (dtype.itemsize * n_columns * run_length)) * run_length)
    buffer = np.empty(step * n_columns, dtype)
    # An incomplete last run takes a slow path, so in a large block it gets a separate tile.
    aligned = n_rows - n_rows % run_length if order == "C" and n_rows > 4 * run_length else n_rows
    for start, stop in pairwise(dict.fromkeys([*range(0, aligned, step), aligned, n_rows])):
        yield slice(start, stop), buffer[: (stop - start) * n_columns].reshape((-1, n_columns), order=order)


def reshape_to_runs(tile: np.ndarray) -> np.ndarray | None:
    """Return a view of `tile` with its rows joined into runs, or None if its layout does not allow one."""
    run_length = compute_run_length(tile.shape[1])
    is_joinable = tile.flags.c_contiguous and len(tile) % run_length == 0
    return tile.reshape(-1, run_length * tile.shape[1]) if is_joinable else None


class ColumnOperand:
    """One value per column, broadcast over the rows of a tile without NumPy's buffering."""

    def __init__(self, values: np.ndarray) -> None:
        self._row = values[None]

    @cached_property
    def _repeated(self) -> np.ndarray:
        return self._row.repeat(compute_run_length(self._row.size), axis=0).ravel()

    def apply_ufunc(self, operation: np.ufunc, tile: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Write operation(tile, values) to `out`, and return `out`."""
        if len(tile) == 1:
            return operation(tile, self._row, out=out)
        runs, out_runs = reshape_to_runs(tile), reshape_to_runs(out)
        if runs is None or out_runs is None:
            operation(tile, self._row, out=out)
        else:
            operation(runs, self._repeated, out=out_runs)
        return out
