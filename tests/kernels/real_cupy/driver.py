"""Stubs for the CUDA driver and runtime, installed before CuPy is imported, so that it runs without a GPU.

Its dispatch, type promotion, memory pool and compiler are real. Device memory is host memory, and kernel
launches are no-ops.
"""

import ctypes
import re
import sys
from types import SimpleNamespace

_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p
_C_TYPES = {"int": ctypes.c_int, "unsigned int": ctypes.c_uint, "size_t": ctypes.c_size_t}
_RETURN_TYPES = {"PyObject *": ctypes.py_object, "int": ctypes.c_int, "intptr_t": ctypes.c_ssize_t}

_MEMORY_BYTES = 80 << 30
_TO_HOST = 2  # cudaMemcpyDeviceToHost

# By cudaDeviceAttr, for an H100.
_ATTRIBUTES = {1: 1024, 8: 48 << 10, 10: 32, 16: 132, 75: 9, 76: 0, 97: 227 << 10}


def _allocate_memory(size, *_):
    return _libc.calloc(ctypes.c_size_t(size + 1), 1)


def _free_memory(address, _=0, free=_libc.free, pointer=ctypes.c_void_p):
    """Globals are bound as defaults, because this is still called during interpreter shutdown."""
    free(pointer(address))


def _copy_memory(target, source, size, direction, *_):
    ctypes.memmove(target, source, size)
    # A count that no kernel has written is read as 1, so that CuPy continues to the kernels that use it.
    if direction == _TO_HOST and size in (4, 8) and not any(ctypes.string_at(target, size)):
        ctypes.memset(target, 1, 1)


def _set_memory(address, value, size, *_):
    ctypes.memset(address, value, size)


def _return_none(*_):
    return None


def _return_one(*_):
    return 1


def _return_zero(*_):
    return 0


_RUNTIME_STUBS = {
    **dict.fromkeys(["malloc", "hostAlloc"], _allocate_memory),
    **dict.fromkeys(["free", "freeHost"], _free_memory),
    **dict.fromkeys(["memcpy", "memcpyAsync"], _copy_memory),
    **dict.fromkeys(["memset", "memsetAsync"], _set_memory),
    **dict.fromkeys(["getDevice", "streamIsCapturing", "eventQuery", "pointerGetMemoryType"], _return_zero),
    **dict.fromkeys(["getDeviceCount", "streamCreateWithFlags", "streamCreateWithPriority"], _return_one),
    **dict.fromkeys(["streamCreate", "eventCreateWithFlags"], _return_one),
    **dict.fromkeys(["setDevice", "deviceSynchronize", "_ensure_context", "streamSynchronize"], _return_none),
    **dict.fromkeys(["streamDestroy", "streamWaitEvent", "eventRecord", "eventSynchronize"], _return_none),
    **dict.fromkeys(["driverGetVersion", "runtimeGetVersion"], lambda *_: 13000),
    "eventDestroy": _return_none,
    "getDeviceProperties": lambda *_: {"name": b"stub GPU", "major": 9, "minor": 0, "warpSize": 32},
    "memGetInfo": lambda *_: (_MEMORY_BYTES, _MEMORY_BYTES),
    "deviceGetAttribute": lambda attribute, *_: _ATTRIBUTES.get(attribute, 0),
}
_DRIVER_STUBS = {
    **dict.fromkeys(["moduleLoadData", "moduleGetFunction", "ctxGetCurrent"], _return_one),
    **dict.fromkeys(["moduleUnload", "launchKernel", "funcSetAttribute"], _return_none),
    "funcGetAttribute": lambda *_: 1024,
}


def install_stubs():
    assert "cupy" not in sys.modules, "cupy is already imported, and has bound the driver's functions"
    from cupy_backends.cuda.api import driver, runtime

    for module, functions in ((runtime, _RUNTIME_STUBS), (driver, _DRIVER_STUBS)):
        for name, function in functions.items():
            _replace_function(module, name, function)
    runtime.pointerGetAttributes = lambda _: SimpleNamespace(type=runtime.memoryTypeUnregistered)


def _replace_function(module, name, function):
    """Replace the module attribute, and the capsule, named by its signature, that Cython modules import."""
    setattr(module, name, function)
    signature = re.search('"(.*)"', repr(module.__pyx_capi__[name]))[1]
    result, parameters = re.fullmatch(r"(.*?) ?\((.*)\)", signature).groups()
    types = [
        _C_TYPES.get(type_name, ctypes.c_ssize_t)
        for type_name in parameters.split(", ")
        if type_name != "void"
    ]
    callback = ctypes.PYFUNCTYPE(_RETURN_TYPES[result], *types)(function)
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule_data = callback, signature.encode()
    # The reference is leaked, because CuPy calls these functions during interpreter shutdown.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(capsule_data))
    module.__pyx_capi__[name] = new_capsule(("PyCapsule_New", ctypes.pythonapi))(*capsule_data, None)
