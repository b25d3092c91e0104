"""Whether a GPU repays its start-up, estimated without importing CuPy or creating a CUDA context."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

from gpu_sampling.utils.errors import DeviceError

# These are estimates, not measurements on a GPU: the costs of any scan, of importing CuPy and creating a
# context, and of compiling a job's kernels.
SCAN_SECONDS, _CONTEXT_SECONDS, _COMPILATION_SECONDS = 0.25, 1.0, 5.0

_MAX_CACHE_FILES = 256  # the number of newest files that are searched


def estimate_startup_seconds() -> float:
    """Return the cost of a first scan on the GPU. Raise `DeviceError` if there is no driver."""
    seconds = SCAN_SECONDS
    if not _has_context():
        seconds += _CONTEXT_SECONDS
    if not _has_compiled_kernels():
        seconds += _COMPILATION_SECONDS
    return seconds


def _has_context() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError as error:
        if "cupy" in sys.modules:  # it reports the cause itself
            return False
        raise DeviceError("no NVIDIA driver is installed") from error
    context = ctypes.c_void_p()
    return driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and bool(context.value)


def _has_compiled_kernels() -> bool:
    """Whether CuPy's disk cache has an RBF kernel. File names are hashes, but a cubin names its kernel."""
    directory = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    with suppress(OSError):
        paths = sorted(directory.glob("*.cubin"), key=os.path.getmtime)[-_MAX_CACHE_FILES:]
        return any(b".text.rbf_" in path.read_bytes() for path in reversed(paths))
    return False
