"""Replays each call to the mock in the real CuPy, which must accept it and return the same dtype and shape.

CuPy compiles the kernels that the call needs. They are no-ops here, so values come only from the mock.
"""

import threading
import time
import traceback
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cupy
import emulation
import numpy as np
from cupy_backends.cuda.libs import nvrtc
from emulation import arrays
from numpy.lib.array_utils import byte_bounds

import gpu_sampling

_DATA_DEPENDENT_SHAPES = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "repeat", "masking"}
_CUBLAS_FUNCTIONS = {"matmul", "dot", "einsum", "tensordot"}

_replay_lock = threading.RLock()


class Compilation(NamedTuple):
    call_site: str  # the line in gpu_sampling that triggered the compilation
    seconds: float  # CPU time


compilations = []


def install_hooks():
    cupy.cuda.set_allocator(None)  # no memory pool, so that new allocations are zeroed
    # Thrust is precompiled into CuPy and bypasses the stubs.
    cupy.cuda.thrust.sort = cupy.cuda.thrust.argsort = lambda *_: None
    create_program, compile_program = nvrtc.createProgram, nvrtc.compileProgram

    def create_unless_slow(source, *arguments):
        assert "cub/block/" not in source, (
            f"CuPy takes seconds to compile {_get_call_site()}. See gpu_sampling/backends/array_utils.py."
        )
        return create_program(source, *arguments)

    def compile_with_timing(*arguments):
        start = time.process_time()
        compile_program(*arguments)
        compilations.append(Compilation(_get_call_site(), time.process_time() - start))

    nvrtc.createProgram, nvrtc.compileProgram = create_unless_slow, compile_with_timing
    arrays.observers.append(_replay_call)


def _get_call_site():
    frames = [
        frame
        for frame in traceback.extract_stack()
        if frame.filename.startswith(gpu_sampling.__path__[0]) and not frame.filename.endswith("launch.py")
    ]
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "a call in a test"


def _replay_call(name, function, args, kwargs, expected):
    if name in _CUBLAS_FUNCTIONS:
        return
    with _replay_lock, emulation.use_real_cupy():
        if isinstance(function, emulation.compiler.RawKernel):
            function = _get_raw_kernel(function.code, function.name, function.options)
        result = function(*_to_real_cupy(args), **_to_real_cupy(kwargs))
    with_shape = name not in _DATA_DEPENDENT_SHAPES
    mock_layout, real_layout = _describe_result(expected, with_shape), _describe_result(result, with_shape)
    assert mock_layout == real_layout, f"`{name}` returns {real_layout} in CuPy and {mock_layout} in the mock"


_get_raw_kernel = cache(cupy.RawKernel)


def _to_real_cupy(value):
    """Replace the mock's arrays in `value` by CuPy arrays with the same shape and strides."""
    if isinstance(value, tuple | list):
        return type(value)(map(_to_real_cupy, value))
    if isinstance(value, dict):
        return {key: _to_real_cupy(item) for key, item in value.items()}
    if isinstance(value, slice):
        return arrays.unwrap_value(value)
    if not isinstance(value, arrays.ndarray):
        return value
    array = arrays.unwrap_value(value)
    if not array.size:
        return cupy.empty(array.shape, array.dtype)
    low, high = byte_bounds(array)
    flat = cupy.empty((high - low) // array.itemsize, array.dtype)
    first = flat[(array.ctypes.data - low) // array.itemsize :]
    return cupy.lib.stride_tricks.as_strided(first, array.shape, array.strides)


def _describe_result(value, with_shape):
    if isinstance(value, tuple | list):
        return [_describe_result(item, with_shape) for item in value]
    if not isinstance(value, cupy.ndarray | arrays.ndarray | np.ndarray):
        return None
    location = "host" if isinstance(value, np.ndarray) else "device"
    return location, value.dtype.name, value.shape if with_shape else value.ndim
