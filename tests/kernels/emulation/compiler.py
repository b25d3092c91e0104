"""A mock of cupy.RawKernel: g++ replaces NVRTC, and runtime.cpp replaces the GPU."""

import ctypes
import hashlib
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from emulation.arrays import ndarray, notify_observers
from emulation.device import gpu

SOURCE_DIRECTORY = Path(__file__).parent
BUILD_DIRECTORY = SOURCE_DIRECTORY.parents[2] / "build" / "emulation"

_FLAGS = "-std=c++17 -shared -fPIC -w -pipe -U_FORTIFY_SOURCE -fno-strict-aliasing -ffp-contract=off"
_SANITIZER_FLAGS = (
    "-O1 -nostdlib -fno-exceptions -fno-stack-protector --param tsan-instrument-func-entry-exit=0"
    " -fsanitize=thread,alignment,bounds,shift-exponent,signed-integer-overflow"
)

# The two constructs that cuda.h cannot emulate with macros.
_REWRITES = {
    r"extern __shared__ (\w+) (\w+)\[\];": r"\1* \2 = static_cast<\1*>(emulated_dynamic_shared());",
    r'asm\("(\w+)\.[^"]*" : "=."\((\w+)\) : "f"\((\w+)\)(?:(,) "f"\((\w+)\))?\);': r"\2 = ptx_\1(\3\4\5);",
}


class KernelFault(AssertionError):
    """An error that compute-sanitizer would report on a real GPU."""


def _declare_u64_fields(*names):
    return [(name, ctypes.c_uint64) for name in names]


class _Region(ctypes.Structure):
    _fields_ = _declare_u64_fields("start", "size", "item_size", "shared", "writable", "histories")


class _Launch(ctypes.Structure):
    _fields_ = (
        *_declare_u64_fields("entry", "arguments", "regions", "n_regions", "grid", "threads", "first_block"),
        *_declare_u64_fields("dynamic_shared", "n_atomics"),
        ("error", ctypes.c_char * 200),
    )


def _build_library(text, flags, *libraries):
    """Compile and load a shared library, cached by the hash of its source and command."""
    command = ["g++", *f"{_FLAGS} {flags}".split(), "-x", "c++", "-", "-x", "none", *libraries]
    path = BUILD_DIRECTORY / f"{hashlib.sha256(repr((text, command)).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}")
        process = subprocess.run([*command, "-o", temporary_path], input=text, text=True, capture_output=True)
        if process.returncode:
            raise RuntimeError(process.stderr)
        temporary_path.replace(path)
    # PyDLL holds the GIL during calls, which the runtime's global fiber state requires.
    return ctypes.PyDLL(str(path))


@cache
def _load_runtime():
    return _build_library((SOURCE_DIRECTORY / "runtime.cpp").read_text(), "-O2")


@cache
def _compile_kernel(code, name):
    for pattern, replacement in _REWRITES.items():
        code = re.sub(pattern, replacement, code)
    text = f"{(SOURCE_DIRECTORY / 'cuda.h').read_text()}\n{code}\nEXPORT_KERNEL({name})\n"
    library = _build_library(text, _SANITIZER_FLAGS, _load_runtime()._name, "-lm", "-lc")
    library.emulated_shared_start.restype = ctypes.c_void_p
    signature = ctypes.create_string_buffer(256)
    library.emulated_signature(signature)
    return library, [
        (access, np.dtype(type_code)) for access, type_code in re.findall("(.)(..)", signature.value.decode())
    ]


class RawKernel:
    __slots__ = ("code", "max_dynamic_shared_size_bytes", "name", "options")

    def __init__(self, code, name, options=()):
        self.code, self.name, self.options = code, name, options
        self.max_dynamic_shared_size_bytes = 48 << 10

    def __call__(self, grid, block, args, *, shared_mem=0):
        gpu.before_operation(self.name)
        with gpu.lock:
            self._run_grid(grid, block, args, shared_mem)
        notify_observers(self.name, self, (grid, block, args), {"shared_mem": shared_mem}, None)

    def _run_grid(self, grid, block, args, shared_mem):
        library, signature = _compile_kernel(gpu.mutate_source(self.code), self.name)
        (n_blocks,), (threads,) = grid, block
        self._check_launch(n_blocks, threads, library.emulated_shared_size(), shared_mem)
        dynamic_shared = np.empty(shared_mem, np.uint8)
        regions = [
            _Region(library.emulated_shared_start(), library.emulated_shared_size(), 4, True, True),
            _Region(dynamic_shared.ctypes.data, shared_mem, 4, True, True),
        ]
        encoded = np.array(
            [_encode_argument(*pair, regions) for pair in zip(signature, args, strict=True)], np.uint64
        )
        region_array = (_Region * len(regions))(*regions)
        launch = _Launch(
            entry=ctypes.cast(library.emulated_entry, ctypes.c_void_p).value,
            arguments=encoded.ctypes.data,
            regions=ctypes.addressof(region_array),
            n_regions=len(region_array),
            grid=n_blocks,
            threads=threads,
            first_block=max(0, n_blocks - gpu.max_executed_blocks),
            dynamic_shared=dynamic_shared.ctypes.data,
        )
        _load_runtime().emulated_launch(ctypes.byref(launch))
        gpu.launches.append(self)
        gpu.n_atomics += launch.n_atomics
        if launch.error:
            raise KernelFault(f"{self.name}: {launch.error.decode()}")

    def _check_launch(self, n_blocks, threads, static_bytes, dynamic_bytes):
        assert type(n_blocks) is int
        assert 0 < n_blocks < 1 << 31
        assert f"constexpr int THREADS = {threads};" in self.code
        assert threads <= 1024
        assert static_bytes <= 48 << 10
        assert dynamic_bytes <= self.max_dynamic_shared_size_bytes
        assert static_bytes + dynamic_bytes <= gpu.max_shared_bytes


def _encode_argument(parameter, argument, regions):
    """Return the bits of `argument`, after checking its type against the C++ declaration. CuPy does not."""
    access, dtype = parameter
    if access == "-":
        assert isinstance(argument, np.generic)
        assert argument.dtype == dtype
        return int.from_bytes(argument.tobytes(), "little")
    if isinstance(argument, np.uint64) and argument == 0:
        return 0
    assert isinstance(argument, ndarray)
    assert argument.dtype == dtype
    assert argument.flags.c_contiguous
    regions.append(_Region(argument.data.ptr, argument.nbytes, argument.itemsize, False, access == "w"))
    return argument.data.ptr
