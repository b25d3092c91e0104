"""The performance-critical primitives, in NumPy and in CUDA, and back end selection."""

import importlib
import logging
import warnings
from typing import Any

from numpy.lib import NumpyVersion

from gpu_sampling.backends import cpu
from gpu_sampling.backends.protocol import Backend
from gpu_sampling.backends.startup import SCAN_SECONDS, estimate_startup_seconds
from gpu_sampling.utils.errors import DeviceError, InputError

DEVICES = ("auto", "cpu", "cuda")

# The CPU scans about this many values in `SCAN_SECONDS`. A longer start-up needs proportionally more values.
SMALL_INPUT_VALUES = 1 << 24

MIN_CUPY_VERSION = "14.1.1"  # before it, a sort that runs out of memory silently corrupts its result

log = logging.getLogger("gpu_sampling")


def check_device(device: str) -> None:
    if device not in DEVICES:
        raise InputError(f"device must be one of {', '.join(DEVICES)}; got {device!r}.")


def choose_backend(device: str, n_values: int, *, on_device: bool = False) -> Backend:
    """Return the back end for an input of `n_values` numbers. "auto" logs its choice and the reason."""
    check_device(device)
    if device == "cpu":
        return cpu
    if device == "cuda" or on_device:
        return _load_checked_backend()
    if n_values < SMALL_INPUT_VALUES:
        log.info("device: cpu (the input is small)")
        return cpu
    try:
        if n_values < SMALL_INPUT_VALUES * (seconds := estimate_startup_seconds()) / SCAN_SECONDS:
            log.info("device: cpu (starting the GPU would take about %g s, more than it would save)", seconds)
            return cpu
        backend = _load_checked_backend()
    except DeviceError as error:
        log.info("device: cpu (%s)", error)
        return cpu
    log.info("device: cuda")
    return backend


def handle_gpu_failure(device: str, failure: Exception) -> None:
    """Warn if `device` is "auto", so that the caller can fall back to the CPU. Otherwise raise."""
    error = to_device_error(failure)
    if device != "auto":
        raise error
    warnings.warn(f"{error} Falling back to the CPU.", RuntimeWarning, stacklevel=2)


def to_device_error(failure: Exception) -> DeviceError:
    if isinstance(failure, DeviceError):
        return failure
    error = DeviceError(f"The GPU failed with {type(failure).__name__}: {str(failure).strip().rstrip('.')}.")
    error.__cause__ = failure
    return error


def _load_checked_backend() -> Backend:
    primitives = load_cuda_backend()
    return importlib.import_module("gpu_sampling.backends.cuda.parity_check").CheckedBackend(primitives)


def import_cuml_svc() -> Any:
    """Importing cuML installs RMM's allocator process-wide, so the previous allocator is restored."""
    cuda = load_cuda_backend().xp.cuda
    allocator = cuda.get_allocator()
    try:
        return importlib.import_module("cuml.svm").SVC
    finally:
        if cuda.get_allocator() != allocator:
            cuda.set_allocator(allocator)


def load_cuda_backend() -> Backend:
    """Return the CUDA back end, without parity checks. Raise `DeviceError` if no GPU is usable."""
    try:
        cupy = importlib.import_module("cupy")
    except Exception as error:  # a broken installation raises more than ImportError
        raise DeviceError(
            f"CUDA needs CuPy, which cannot be imported: {error}. Install the cuda12 or cuda13 extra."
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
        if NumpyVersion(cupy.__version__) < MIN_CUPY_VERSION:
            raise RuntimeError(f"CuPy {MIN_CUPY_VERSION} or newer is required; got {cupy.__version__}.")
        return importlib.import_module("gpu_sampling.backends.cuda")
    except Exception as error:
        raise DeviceError(f"CUDA cannot start: {error}") from error
