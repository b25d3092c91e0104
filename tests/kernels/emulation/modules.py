"""Mocks of the cupy and cupyx modules."""

from types import ModuleType, SimpleNamespace

import cupy as real_cupy
import cupyx as real_cupyx
import numpy as np

from emulation.arrays import make_mock_function, ndarray, wrap_value
from emulation.compiler import RawKernel
from emulation.device import (
    Device,
    MemoryPool,
    Stream,
    get_allocator,
    gpu,
    memory_pool,
    set_allocator,
    using_allocator,
)

_MAX_POISONED_BYTES = 1 << 26
_REAL_GENERATOR = real_cupy.random.Generator  # CuPy imports it lazily, which would fail under the mock


class Namespace(ModuleType):
    """A mock of `original` that resolves names in `overrides`, then in `numpy_source`.

    Every name must also exist in `original`.
    """

    def __init__(self, original, numpy_source=None, **overrides):
        super().__init__(getattr(original, "__name__", "cupy"))
        missing = [name for name in overrides if not hasattr(original, name)]
        assert not missing, f"{original} has no {missing}"
        vars(self).update(
            overrides,
            _original=original,
            _numpy_source=numpy_source,
            __spec__=getattr(original, "__spec__", None),
        )

    def __getattr__(self, name):
        if name.startswith("_") or self._numpy_source is None:
            raise AttributeError(f"{self.__name__}.{name} is not emulated")
        original, numpy_source = getattr(self._original, name), getattr(self._numpy_source, name)
        if isinstance(original, ModuleType):
            return Namespace(original, numpy_source)
        if original is numpy_source or isinstance(original, type) or not callable(original):
            return original
        return make_mock_function(original, name, numpy_source)


def _allocate_poisoned(shape, dtype=float, order="C"):
    """An array of NaNs or huge integers, so that reading an uninitialised value corrupts the result."""
    array = np.empty(shape, dtype, order)
    if array.nbytes <= _MAX_POISONED_BYTES:
        array.reshape(-1, order=order).view(np.uint8)[:] = 0xFF
    return array


def _make_generator(seed):
    return Namespace(_REAL_GENERATOR, np.random.default_rng(seed))


def _make_runtime():
    original = real_cupy.cuda.runtime

    def get_pointer_attributes(address):
        memory_type = original.memoryTypeHost if gpu.is_pinned(address) else original.memoryTypeUnregistered
        return SimpleNamespace(type=memory_type)

    return Namespace(
        original,
        memoryTypeHost=original.memoryTypeHost,
        getDeviceCount=lambda: 1,
        getDevice=lambda: gpu.current_device,
        getDeviceProperties=lambda device: {
            "name": b"CPU emulation",
            "major": 9,
            "minor": 0,
            "totalGlobalMem": gpu.total_bytes,
        },
        driverGetVersion=lambda: 13000,
        runtimeGetVersion=lambda: 13000,
        memGetInfo=lambda: (gpu.total_bytes - gpu.used_bytes, gpu.total_bytes),
        pointerGetAttributes=get_pointer_attributes,
    )


cupy = Namespace(
    real_cupy,
    np,
    __version__=real_cupy.__version__,
    ndarray=ndarray,
    RawKernel=RawKernel,
    empty=lambda *args, **kwargs: wrap_value(_allocate_poisoned(*args, **kwargs)),
    asnumpy=lambda array: array.get() if isinstance(array, ndarray) else np.asarray(array),
    from_dlpack=lambda array: array.__dlpack__(),
    get_default_memory_pool=lambda: memory_pool,
    get_default_pinned_memory_pool=MemoryPool,
    random=Namespace(real_cupy.random, default_rng=_make_generator),
    cuda=Namespace(
        real_cupy.cuda,
        Device=Device,
        Stream=Stream,
        get_current_stream=Stream,
        runtime=_make_runtime(),
        get_allocator=get_allocator,
        set_allocator=set_allocator,
        using_allocator=using_allocator,
    ),
)
cupyx = Namespace(
    real_cupyx, empty_pinned=lambda *args, **kwargs: gpu.pin_array(_allocate_poisoned(*args, **kwargs))
)
