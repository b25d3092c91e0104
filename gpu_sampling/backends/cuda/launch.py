"""Kernel launches, with the argument validation that CuPy omits."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import cupy
import numpy as np

from gpu_sampling.backends.cuda.source import (
    KernelParameter,
    KernelSetting,
    parse_parameters,
    specialise_source,
)
from gpu_sampling.backends.cuda.tuning import tuning
from gpu_sampling.backends.types import Array
from gpu_sampling.utils.errors import DeviceError

WARP_SIZE = 32
LOAD_BYTES = 16

# The shared memory that a block may use on any GPU without opting in.
DEFAULT_SHARED_BYTES = 48 << 10

_UPLOAD_CACHE_SIZE, _MAX_CACHED_BYTES = 32, 1 << 18

_launched_kernels: ContextVar[set[Kernel] | None] = ContextVar("launched", default=None)


class Kernel:
    """One specialisation of a kernel. CuPy compiles it at its first launch on each device and caches it."""

    def __init__(self, name: str, settings: dict[str, KernelSetting]) -> None:
        source = specialise_source(name, settings)
        self.name, self._threads = name, settings["THREADS"]
        self._parameters = parse_parameters(source, name, settings)
        self._raw_kernel = cupy.RawKernel(source, name, options=("--std=c++17",))

    def launch_grid(self, n_blocks: int, *arguments: Any, shared_bytes: int = 0) -> None:
        """Enqueue the kernel on the current stream. An argument of None is a null pointer."""
        pairs = zip(self._parameters, arguments, strict=True)
        converted = tuple(self._convert_argument(parameter, argument) for parameter, argument in pairs)
        if shared_bytes > DEFAULT_SHARED_BYTES:
            # Set the device's maximum, not shared_bytes, or a concurrent launch could lower the attribute.
            self._raw_kernel.max_dynamic_shared_size_bytes = get_max_shared_bytes()
        self._raw_kernel((n_blocks,), (self._threads,), converted, shared_mem=shared_bytes)
        if (launched := _launched_kernels.get()) is not None:
            launched.add(self)

    def _convert_argument(self, parameter: KernelParameter, argument: Any) -> Any:
        if not parameter.is_array:
            # Convert via a Python number, so that an out-of-range integer raises instead of wrapping.
            return parameter.dtype.type(float(argument) if parameter.dtype.kind == "f" else int(argument))
        if argument is None:
            return np.uint64(0)  # some CuPy versions convert None to an invalid pointer
        label = f"{self.name}: {parameter.name}"
        if not isinstance(argument, cupy.ndarray) or argument.dtype != parameter.dtype:
            actual = f"{type(argument)} of {getattr(argument, 'dtype', None)}"
            raise TypeError(f"{label} must be a CuPy array of {parameter.dtype}; got {actual}.")
        if not is_aligned_contiguous(argument):
            actual = f"strides {argument.strides} at address {argument.data.ptr:#x}"
            raise ValueError(f"{label} must be C-contiguous and aligned to {LOAD_BYTES} bytes; got {actual}.")
        check_array_device(argument)
        return argument


@cache
def get_kernel(name: str, **settings: KernelSetting) -> Kernel:
    """Specialise kernels/`name`.cu with the types and constants in `settings`. THREADS is the block size."""
    return Kernel(name, settings)


@contextmanager
def record_launches() -> Iterator[set[Kernel]]:
    """Collect the kernels that this thread launches inside the context."""
    launched: set[Kernel] = set()
    token = _launched_kernels.set(launched)
    try:
        yield launched
    finally:
        _launched_kernels.reset(token)
        if (outer_launched := _launched_kernels.get()) is not None:
            outer_launched |= launched


def is_aligned_contiguous(array: Array) -> bool:
    return array.flags.c_contiguous and array.data.ptr % LOAD_BYTES == 0


def ensure_contiguous(array: Array) -> Array:
    """Return `array`, or a copy if it is not C-contiguous and aligned."""
    return array if is_aligned_contiguous(array) else array.copy(order="C")


def upload_array(array: np.ndarray, dtype: np.dtype | type | None = None) -> Array:
    """Return a device copy of `array`, which kernels must treat as read-only.

    Small arrays are cached. Otherwise a model's upload for each block would queue behind the transfer of the
    next block's rows, and no computation would overlap a transfer.
    """
    array = np.ascontiguousarray(array, dtype)
    if array.nbytes > _MAX_CACHED_BYTES:
        return cupy.asarray(array)
    # The key includes the thread, because CuPy may use per-thread default streams.
    stream_key = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr, threading.get_ident()
    return _upload_cached(array.tobytes(), array.dtype, array.shape, stream_key)


@lru_cache(_UPLOAD_CACHE_SIZE)
def _upload_cached(content: bytes, dtype: np.dtype, shape: tuple[int, ...], stream_key: object) -> Array:
    return cupy.asarray(np.frombuffer(content, dtype).reshape(shape).copy())


def check_array_device(array: Array) -> None:
    if array.device.id != (current := cupy.cuda.runtime.getDevice()):
        raise DeviceError(
            f"The data is on GPU {array.device.id}, and the current GPU is {current}. "
            f"Make the call inside `with cupy.cuda.Device({array.device.id}):`."
        )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def get_multiprocessor_count() -> int:
    return cupy.cuda.Device().attributes["MultiProcessorCount"]


def get_max_shared_bytes() -> int:
    return cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]


def choose_grid_size(max_blocks: int) -> int:
    """The block count of a grid-stride kernel: enough to fill the GPU, and at most `max_blocks`."""
    return min(max_blocks, get_multiprocessor_count() * tuning.blocks_per_multiprocessor)
