"""`info --check` and `info --bench`: parity of GPU and CPU results, and the speed of each device."""

import timeit
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from gpu_sampling import backends
from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import Array, CountingMethod
from gpu_sampling.execution import open_pool
from gpu_sampling.execution.arrays import to_device
from gpu_sampling.job.job import Job
from gpu_sampling.models.mixture.estimator import GaussianMixture
from gpu_sampling.models.svm.estimator import SVC
from gpu_sampling.sampling.samples import sample
from gpu_sampling.simulation.synthetic import paper_pool
from gpu_sampling.utils.errors import DeviceError

PARITY_OK = "agrees"
CHECK_VALUES, BENCH_ROWS, _LABEL_COUNT = 200_000, 1 << 22, 120
_TOLERANCE = 1e-3  # scores are computed in float32, and are about 1 in size
_SAMPLERS: tuple[Any, ...] = (
    ("adaptive", "sort"),
    ("adaptive", "hash"),
    ("2rs", "sort"),
    ("2rs", "histogram"),
)


def check_kernels() -> dict[str, str]:
    """Return `PARITY_OK` or a description of the failure, for each check and float type."""
    backends.load_cuda_backend()
    from gpu_sampling.backends.cuda.launch import record_launches
    from gpu_sampling.backends.cuda.source import get_kernel_directory

    results = {}
    with record_launches() as launched:
        for name, (n_columns, compute) in _CHECKS.items():
            X, y = paper_pool(CHECK_VALUES // n_columns, n_columns)
            for values in (X.astype(np.float32), X):
                results[f"{name}, {values.dtype}"] = _check_parity(partial(compute, values, y))
    kernel_names = {path.stem for path in get_kernel_directory().glob("*.cu")}
    unlaunched = kernel_names - {kernel.name for kernel in launched}
    return results | {f"kernel {name}": "NOT RUN" for name in sorted(unlaunched)}


def _check_parity(compute: Callable[[str], np.ndarray]) -> str:
    expected = compute("cpu")
    tolerance = 0 if expected.dtype.kind == "i" else _TOLERANCE
    try:
        return PARITY_OK if np.allclose(compute("cuda"), expected, tolerance, tolerance) else "DIFFERS"
    except DeviceError as error:
        return f"FAILED. {error}"


def benchmark_scans() -> tuple[list[str], list[list[str]]]:
    """Return the headers and rows of a table of times in milliseconds, on the CPU and any GPU."""
    X, y = paper_pool(BENCH_ROWS, 4)
    X = X.astype(np.float32)
    placements = {"CPU": ("cpu", X)}
    with suppress(DeviceError):
        placements |= {"GPU, rows on the host": ("cuda", X), "GPU, rows on it": ("cuda", to_device(X))}
    rows = [
        [name, *(_measure_milliseconds(prepare(data, y, device)) for device, data in placements.values())]
        for name, prepare in _BENCHMARKS.items()
    ]
    return [f"ms for {len(X):,} x 4 float32", *placements], rows


def _measure_milliseconds(compute: Callable[[], Array]) -> str:
    """Best of three runs, since the first may compile. Copying a value to the host synchronizes the GPU."""
    return f"{1000 * min(timeit.repeat(lambda: cpu.to_host(compute()[:1]), number=1, repeat=3)):.1f}"


def _draw_sample(method: str, counting: CountingMethod, X: Array, _: np.ndarray, device: str) -> Array:
    return sample(X, 100, method, random_state=0, device=device, counting=counting).indices


def _make_job(X: Array, y: np.ndarray, device: str, learner: Any = None) -> Job:
    job = Job(X, random_state=0, device=device, learner=learner)
    job.learn(np.arange(_LABEL_COUNT), y[:_LABEL_COUNT])
    return job


def _score_top_rows(X: np.ndarray, y: np.ndarray, device: str) -> np.ndarray:
    """Return scores rather than row indices, because rounding may swap two rows."""
    job = _make_job(X, y, device, SVC())
    return job.detector.decision_function(X[job.suspects(50)], device="cpu")


def _score_pool(learner: Any, X: np.ndarray, y: np.ndarray, device: str) -> np.ndarray:
    return _make_job(X, y, device, learner).detector.decision_function(X)


def _draw_audit(X: np.ndarray, y: np.ndarray, device: str) -> np.ndarray:
    """A forest has few distinct scores, so rounding moves no row to another stratum."""
    job = _make_job(to_device(X, device), y, device, RandomForestClassifier(8, random_state=0))
    return cpu.to_host(job.audit(50))


def _hash_rows(X: np.ndarray, _: np.ndarray, device: str) -> np.ndarray:
    return open_pool(X, device).map_rows(lambda block: block.backend.hash_rows(block.values)).view(np.int64)


def _fit_mixture(covariance_type: str, X: Array, _: np.ndarray, device: str) -> Array:
    """Return the log densities after two EM steps."""
    means = np.outer([-0.5, 0.5], np.ones(X.shape[1]))
    model = GaussianMixture(2, covariance_type=covariance_type, means_init=means, tol=1e9, device=device)
    return model.set_params(random_state=0).fit(X).score_samples(X)


# By name: the number of input columns, which determines the kernels used, and the function to compare.
_CHECKS: dict[str, tuple[int, Callable[..., np.ndarray]]] = {
    **{f"{args[0]} sample by {args[1]}": (4, partial(_draw_sample, *args)) for args in _SAMPLERS},
    "detector's scores": (4, partial(_score_pool, None)),
    "forest's scores": (4, partial(_score_pool, RandomForestClassifier(8, random_state=0))),
    "audit": (4, _draw_audit),
    "row hashes": (4, _hash_rows),
    "suspects": (4, _score_top_rows),
    "suspects, wide": (40, _score_top_rows),
    "mixture": (4, partial(_fit_mixture, "full")),
    "mixture, wide": (40, partial(_fit_mixture, "full")),
    "diagonal mixture, wide": (40, partial(_fit_mixture, "diag")),
}

_BENCHMARKS: dict[str, Callable[..., Callable[[], Array]]] = {
    "adaptive sample": lambda *args: partial(_draw_sample, "adaptive", "auto", *args),
    "2RS sample": lambda *args: partial(_draw_sample, "2rs", "auto", *args),
    "a job's round": lambda *args: partial(_make_job(*args).pick, 40),
    "detector's scores": lambda X, *args: partial(_make_job(X, *args).detector.decision_function, X),
    "mixture": lambda *args: partial(_fit_mixture, "full", *args),
}
