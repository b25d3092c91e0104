"""The choice of the device on which the default learner is fitted."""

from collections.abc import Callable
from contextlib import suppress

from gpu_sampling.backends import cpu, load_cuda_backend
from gpu_sampling.execution import Pool
from gpu_sampling.utils.errors import DeviceError


def fit_on_scan_device[T](pool: Pool, fit: Callable[[str], T]) -> T:
    """Call `fit` with "cuda" if `pool` is scanned on a GPU, and otherwise with "cpu".

    A `DeviceError` is handled as in a scan: under "auto", the fit and later scans run on the CPU.
    """
    backend = pool.backend
    if pool.device == "cuda":
        with suppress(DeviceError):  # if Dask workers run the scans, this process may have no GPU
            backend = load_cuda_backend()
    if backend is not cpu:
        try:
            return fit("cuda")
        except DeviceError as error:
            pool.disable_gpu(error)
    return fit("cpu")
