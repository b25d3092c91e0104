"""Runs the shipped kernels and launch code on the CPU. docs/method/kernels.md says what that verifies."""

import sys
from contextlib import contextmanager

from emulation import modules
from emulation.compiler import KernelFault
from emulation.device import gpu
from gpu_sampling import backends

__all__ = ["KernelFault", "emulate_gpu", "gpu"]

# A module that imports CuPy binds either the mock or the real one, so each mode has separate module objects.
_CUPY_DEPENDENT_PREFIXES = (
    "cupy",
    "cupyx",
    "cuml",
    "gpu_sampling.backends.cuda",
    "gpu_bench",
    "gpu_baselines",
)
_emulated_modules = {"cupy": modules.cupy, "cupyx": modules.cupyx, "cuml": None}
_real_modules = {}


@contextmanager
def emulate_gpu():
    """Within the context, `import cupy` returns the mock, the emulated GPU is reset, and cuML is absent."""
    gpu.reset()
    _real_modules.update(_swap_modules(_emulated_modules))
    if parity_check := sys.modules.get("gpu_sampling.backends.cuda.parity_check"):
        parity_check.verified_row_counts.clear()
    try:
        yield gpu
    finally:
        _emulated_modules.update(_swap_modules(_real_modules))
        _real_modules.clear()


@contextmanager
def use_real_cupy():
    """Temporarily restore the real CuPy in sys.modules, since it imports its submodules lazily."""
    mocks = {name: sys.modules[name] for name in ("cupy", "cupyx")}
    sys.modules.update({name: module for name, module in _real_modules.items() if name.startswith("cupy")})
    try:
        yield
    finally:
        sys.modules.update(mocks)


def _swap_modules(incoming):
    names = [
        name for name in sys.modules if name.startswith(_CUPY_DEPENDENT_PREFIXES) and "_backends" not in name
    ]
    outgoing = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(incoming)
    vars(backends).pop("cuda", None)  # `from package import module` prefers this attribute to sys.modules
    return outgoing
