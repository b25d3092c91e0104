"""The installed library versions and the hardware, for `info`."""

import platform
from importlib import metadata

from gpu_sampling.backends import load_cuda_backend
from gpu_sampling.execution.threads import get_thread_count
from gpu_sampling.utils.errors import DeviceError

_LIBRARIES = ("gpu_sampling", "numpy", "scipy", "scikit-learn", "pyarrow", "cupy", "cuml", "dask")
_WHEEL_SUFFIXES = ("", "-cuda12x", "-cuda13x", "-cu12", "-cu13")  # CuPy and cuML name their CUDA version


def describe_installation() -> dict[str, str]:
    versions = {name: _get_version(name) for name in _LIBRARIES}
    hardware = {"cpu": f"{platform.machine()}, threads: {get_thread_count()}", "gpu": _describe_gpu()}
    return versions | {"python": platform.python_version()} | hardware


def _get_version(library: str) -> str:
    names = (library + suffix for suffix in _WHEEL_SUFFIXES)
    versions = (package.version for name in names for package in metadata.distributions(name=name))
    return next(versions, "not installed")


def _describe_gpu() -> str:
    try:
        runtime = load_cuda_backend().xp.cuda.runtime
    except DeviceError as error:
        return f"none. {error}"
    properties = runtime.getDeviceProperties(runtime.getDevice())
    return f"{properties['name'].decode()}, compute capability {properties['major']}.{properties['minor']}"
