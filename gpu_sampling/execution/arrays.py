"""A `Source` backed by an array on the host or on the GPU."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_sampling.backends import cpu, load_cuda_backend, to_device_error
from gpu_sampling.backends.array_utils import take_rows
from gpu_sampling.backends.types import Array
from gpu_sampling.execution import memmap
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.execution.source import Storage
from gpu_sampling.utils.errors import DeviceError, InputError

_DLPACK_GPU_TYPES = (2, 13)  # kDLCUDA, kDLCUDAManaged


def is_on_device(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return False
    if hasattr(data, "__dlpack_device__"):
        return int(data.__dlpack_device__()[0]) in _DLPACK_GPU_TYPES
    return hasattr(data, "__cuda_array_interface__")


@dataclass(frozen=True)
class ArrayPartition:
    start: int
    batch: FeatureBatch

    def read_chunks(self) -> Iterator[FeatureBatch]:
        yield self.batch
        memmap.release_pages(self.batch.dense)


class ArraySource:
    """Wraps an array or a `FeatureBatch` without copying it: dtype and layout are converted per block."""

    def __init__(self, data: Any) -> None:
        batch = data if isinstance(data, FeatureBatch) else FeatureBatch(data)
        self.on_device = is_on_device(batch.dense)
        self.array = to_device_array(batch.dense) if self.on_device else _to_host_array(batch.dense)
        self._batch = replace(batch, dense=self.array)
        check_matrix(self.array.shape, self.array.dtype)
        _check_large_integers(self.array)
        self.n_rows: int = self.array.shape[0]
        self.column_names = [str(column) for column in range(self.array.shape[1])]
        self.dtype = choose_working_dtype(self.array.dtype)
        self.storage: Storage = "memory" if memmap.find_base_memmap(self.array) is None else "memmap"

    def make_partitions(self, partition_size: int) -> list[ArrayPartition]:
        step = max(1, partition_size // self.array.shape[1])
        starts = range(0, self.n_rows, step)
        return [ArrayPartition(start, self._batch[start : start + step]) for start in starts]

    def take_rows(self, rows: np.ndarray) -> FeatureBatch:
        if self.storage == "memmap":
            return FeatureBatch(memmap.take_rows(self.array, rows)).astype(self.dtype)
        return take_host_rows(self._batch, rows).astype(self.dtype)


def take_host_rows(batch: FeatureBatch, rows: np.ndarray) -> FeatureBatch:
    """Return `batch[rows]` on the host. A source's batch on the GPU has only dense features."""
    if isinstance(batch.dense, np.ndarray):
        return batch[rows]
    try:
        return FeatureBatch(cpu.to_host(take_rows(batch.dense, rows)))
    except IndexError:
        raise
    except Exception:
        # Unlike a gather, copying slices needs no kernel or GPU memory. The next scan reports the failure.
        return FeatureBatch(memmap.take_rows(batch.dense, rows))


def to_device(array: Array, device: str = "cuda") -> Array:
    """Copy a host `array` to the GPU, unless `device` is "cpu"."""
    with _translate_device_errors():
        return array if device == "cpu" else load_cuda_backend().xp.asarray(array)


def allocate_on_device(length: int, dtype: np.dtype) -> Array | None:
    """Return an uninitialised vector, or None if it would take over half of the GPU's free memory."""
    from gpu_sampling.backends.cuda.memory import get_memory_budget

    with suppress(DeviceError), _translate_device_errors():  # the next scan reports a failed GPU
        if get_memory_budget(required_bytes := 2 * length * dtype.itemsize) == required_bytes:
            return load_cuda_backend().xp.empty(length, dtype)
    return None


def concatenate_blocks(results: Iterable[Array], n_rows: int, on_device: bool) -> Array:
    """Concatenate consecutive blocks' (m, ...) results, on the GPU if `on_device` and else on the host."""
    xp = load_cuda_backend().xp if on_device else np
    out, start = None, 0
    for result in results:
        with _translate_device_errors() if on_device else nullcontext():
            if len(result) == n_rows:
                out = xp.asarray(result)
                continue
            if out is None:
                out = xp.empty((n_rows, *result.shape[1:]), result.dtype)
            # A C-order copy needs no kernel, which a failed GPU may be unable to launch.
            out[start : start + len(result)] = xp.asarray(result, order="C" if on_device else None)
        start += len(result)
    return out


@contextmanager
def _translate_device_errors() -> Iterator[None]:
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        raise to_device_error(error) from error


def choose_working_dtype(stored: np.dtype) -> np.dtype:
    return np.dtype(np.float32 if stored.kind == "f" and stored.itemsize <= 4 else np.float64)


def check_matrix(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if len(shape) != 2:
        remedy = " If it is one feature, pass X.reshape(-1, 1)." if len(shape) == 1 else ""
        raise InputError(f"X must be 2-D, rows by features; got shape {shape}.{remedy}")
    if 0 in shape:
        raise InputError(f"X is empty: its shape is {shape}.")
    if dtype.kind not in "biuf":
        raise InputError(f"X must contain real numbers; got {dtype}. Pass text columns in a data frame.")


def _check_large_integers(array: Array) -> None:
    """Reject a column of integers above 2^53 whose range is too small for float64 to resolve."""
    if array.dtype.kind not in "iu" or array.dtype.itemsize < 8:
        return
    sample = take_host_rows(FeatureBatch(array), np.arange(0, len(array), -(-len(array) // 1024))).dense
    low, high = sample.min(axis=0), sample.max(axis=0)
    spacing, span = np.spacing(np.abs(high.astype(np.float64))), (high - low).astype(np.uint64)
    if len(columns := np.flatnonzero((spacing > 1) & (span > 0) & (span < spacing * 2**16))):
        raise InputError(
            f"Column {columns[0]} contains integers near {high[columns[0]]}, too close together for float64 "
            "to distinguish. Subtract the column's minimum first, or exclude the column if it is an ID."
        )


def to_device_array(data: Any) -> Array:
    xp, data = load_cuda_backend().xp, make_exportable(data)
    if isinstance(data, xp.ndarray):
        return data
    return xp.from_dlpack(data) if hasattr(data, "__dlpack__") else xp.asarray(data)


def make_exportable(data: Any) -> Any:
    """Detach a tensor, since PyTorch refuses to export it otherwise, and copy bfloat16 to float32."""
    if getattr(data, "requires_grad", False) is True:
        data = data.detach()
    if not str(getattr(data, "dtype", "")).endswith("bfloat16"):
        return data
    return data.astype(np.float32) if hasattr(data, "astype") else data.float()


def _to_host_array(data: Any) -> np.ndarray:
    if hasattr(data, "tocsr"):
        raise InputError("X is sparse, but dense rows are required. Pass X.toarray(), or use gs.Job.")
    if np.ma.is_masked(data):
        return data.astype(choose_working_dtype(data.dtype)).filled(np.nan)
    try:
        array = np.asarray(make_exportable(data))
        return array.astype(np.float64) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise InputError(f"X is not a table of numbers: {error}") from error
