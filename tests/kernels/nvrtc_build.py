"""Compiles a kernel with NVRTC as CuPy would, without a GPU."""

import re
from typing import NamedTuple

import pytest

# The options that CuPy appends to the caller's.
_CUPY_OPTIONS = ["-ftz=true", "--device-as-default-execution-space"]


class CompiledKernel(NamedTuple):
    ptx: str
    cubin: bytes
    registers: int
    local_bytes: int  # spills, and arrays that did not stay in registers
    warnings: list[str]


def compile_kernel(raw_kernel, architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    options = [*raw_kernel.options, *_CUPY_OPTIONS, f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    _, program = nvrtc.nvrtcCreateProgram(raw_kernel.code.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = _read_output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
    ptx = _read_output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode()
    cubin = _read_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    nvrtc.nvrtcDestroyProgram(program)
    (registers,) = re.findall(r"Used (\d+) registers", log)
    local_sizes = re.search(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log
    )
    return CompiledKernel(
        ptx, cubin, int(registers), max(map(int, local_sizes.groups())), re.findall(".*warning.*", log)
    )


def _read_output(program, get_size, get_text):
    text = b" " * get_size(program)[1]
    get_text(program, text)
    return text
