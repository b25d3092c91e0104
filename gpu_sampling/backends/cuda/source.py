"""Specialisation of kernel source code, and parsing of its parameter list."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

# A compile-time type or constant.
type KernelSetting = np.dtype | int | bool

_C_TYPES = {
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    np.dtype(np.uint16): "unsigned short",
    np.dtype(np.uint32): "unsigned int",
    np.dtype(np.uint64): "unsigned long long",
    np.dtype(np.int32): "int",
    np.dtype(np.int64): "long long",
}
_FIXED_TYPES = {
    "int": "i4",
    "i64": "i8",
    "u16": "u2",
    "u32": "u4",
    "u64": "u8",
    "float": "f4",
    "double": "f8",
}

_INCLUDE_PATTERN = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_PARAMETER_PATTERN = re.compile(r"(?:const )?(\w+)(\* __restrict__)? (\w+)")


class KernelParameter(NamedTuple):
    name: str
    dtype: np.dtype
    is_array: bool


def get_kernel_directory() -> Path:
    """The directory is inside an installed package, and beside the package in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"


def specialise_source(name: str, settings: Mapping[str, KernelSetting]) -> str:
    declarations = "".join(_format_declaration(*setting) for setting in settings.items())
    return declarations + _read_with_includes(f"{name}.cu")


def parse_parameters(source: str, name: str, settings: Mapping[str, KernelSetting]) -> list[KernelParameter]:
    (parameter_list,) = re.findall(rf"^{name}\((.*?)\) {{", source, re.MULTILINE | re.DOTALL)
    aliases = {key: value for key, value in settings.items() if isinstance(value, np.dtype)}
    dtypes = _FIXED_TYPES | aliases
    return [
        KernelParameter(parameter_name, np.dtype(dtypes[type_name]), bool(pointer))
        for type_name, pointer, parameter_name in _PARAMETER_PATTERN.findall(parameter_list)
    ]


def _format_declaration(name: str, value: KernelSetting) -> str:
    if isinstance(value, np.dtype):
        return f"using {name} = {_C_TYPES[value]};\n"
    return f"constexpr int {name} = {int(value)};\n"


def _read_with_includes(file_name: str) -> str:
    # Headers are inlined, because the key of CuPy's kernel cache does not cover included files.
    text = (get_kernel_directory() / file_name).read_text(encoding="utf-8")
    return _INCLUDE_PATTERN.sub(lambda match: _read_with_includes(match[1]), text)
