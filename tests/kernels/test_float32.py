"""Scans of float32 rows use no float64 on the GPU, and still take the CPU's branch in every tree."""

import re
from dataclasses import replace

import kernel_cases as cases
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from nvrtc_build import compile_kernel
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import gpu_sampling as gs
from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import Trees
from gpu_sampling.execution import Pool
from gpu_sampling.models.ensemble.density_features import DensityFeatures
from gpu_sampling.models.ensemble.model import EnsembleMember, SecondStage
from gpu_sampling.models.forest import Forest

N_ROWS = 4400  # more than any training sample, on which the mixtures are fitted in float64

LEARNERS = {
    "default": None,
    "forest": RandomForestClassifier(5),
    "linear": LogisticRegression(),
    "scaled": make_pipeline(StandardScaler(), SVC()),
    "poly": SVC(kernel="poly", degree=2),
}


@pytest.fixture
def scanned_dtypes(gpu, monkeypatch):
    """The (operation, dtype) of every device array that a scan of the pool passes to or gets from CuPy."""
    from emulation import arrays

    recorded, scan_on_gpu = set(), Pool._scan_on_gpu

    def record_dtypes(name, function, args, kwargs, result):
        values = [*args, result, *(value for item in args if isinstance(item, tuple) for value in item)]
        recorded.update((name, value.dtype.name) for value in values if isinstance(value, arrays.ndarray))

    def scan_and_record(pool, function):
        def call_and_record(block):
            with monkeypatch.context() as patch:
                patch.setattr(arrays, "observers", [*arrays.observers, record_dtypes])
                return function(block)

        return scan_on_gpu(pool, call_and_record if pool.n_rows == N_ROWS else function)

    monkeypatch.setattr(Pool, "_scan_on_gpu", scan_and_record)
    return recorded


def run_job(X, y, **options):
    job = gs.Job(X, random_state=0, device="cuda", **options)
    job.pick(5, like=[0, 1])
    job.learn(np.arange(100), y[:100])
    for query in (job.pick, job.audit):
        rows = query(20).get()
        job.learn(rows, y[rows])
    job.suspects(5)
    job.estimate()
    job.set_threshold(flags=50)
    for method in (job.detector.decision_function, job.detector.predict, job.detector.in_range):
        method(X)


@pytest.mark.kernels
@pytest.mark.parametrize(("learner", "n_columns"), [*((name, 4) for name in LEARNERS), ("default", 44)])
def test_job_scans_float32_rows_without_float64(emulated_cuda, scanned_dtypes, learner, n_columns, tmp_path):
    X = cases.make_rows(N_ROWS, n_columns, np.float32)
    X[:, 1] = np.exp(X[:, 1])
    run_job(
        emulated_cuda.xp.asarray(X),
        (X[:, 0] > 1).astype(int),
        learner=LEARNERS[learner],
        directory=tmp_path / "job",
    )
    assert ("responsibilities", "float32") in scanned_dtypes
    assert [name for name, dtype in scanned_dtypes if dtype == "float64"] == []


@pytest.mark.kernels
def test_float64_rows_are_scanned_in_float64(emulated_cuda, scanned_dtypes):
    X, y = cases.make_pool(np.float64, N_ROWS)
    run_job(emulated_cuda.xp.asarray(X), y)
    assert ("rbf_narrow", "float64") in scanned_dtypes


@pytest.mark.kernels
@pytest.mark.parametrize(
    "name", [name for name in cases.CASE_BY_KERNEL if not name.startswith(("moments", "row_hashes"))]
)
def test_float32_kernel_has_no_float64_instruction(gpu, emulated_cuda, name):
    """Moments have float64 totals, and hashes widen each value. test_kernel_budget.py bounds their cost."""
    check, *arguments = cases.CASE_BY_KERNEL[name]
    check(emulated_cuda, *arguments)
    kernel = next(kernel for kernel in gpu.launches if kernel.name == name)
    assert re.findall(r"\S*\.f64\S*", compile_kernel(kernel, 89).ptx) == []


def fit_densities(n_columns):
    X = np.tanh(np.exp(cases.make_rows(600, n_columns, np.float32)) / 4)
    return X, DensityFeatures.fit(X, X.var(axis=0), 0, "cpu")


@pytest.mark.parametrize("n_columns", [2, 16, 44])
def test_density_features_are_block_independent_and_within_estimated_error(cuda, n_columns):
    X, densities = fit_densities(n_columns)
    features = densities.append_features(cuda.xp.asarray(X), cuda).get()
    blocks = [densities.append_features(cuda.xp.asarray(rows), cuda).get() for rows in np.split(X, [1, 333])]
    assert_array_equal(np.concatenate(blocks), features)
    log_densities = np.array(
        [mixture.compute_log_density(X.astype(float), cpu) for mixture in densities.mixtures]
    )
    expected = np.hstack([X, np.arcsinh((densities.medians - log_densities.T) / densities.scales)])
    bound = densities.estimate_errors(X, cuda).bound
    assert np.abs(features - expected).max() < bound < 2e-5


def test_rows_on_density_splits_take_cpu_branch(cuda):
    """Each tree splits one row's GPU feature from its CPU feature."""
    X, densities = fit_densities(16)
    gpu_values = densities.append_features(cuda.xp.asarray(X), cuda).get()[:, -1]
    cpu_values = densities.append_features(X, cpu)[:, -1]
    thresholds = np.minimum(gpu_values, cpu_values)[gpu_values != cpu_values][:8]
    assert len(thresholds) == 8
    trees = Trees(8, np.repeat(np.int32([18, -1]), [8, 16]), np.append(thresholds, [0.0, 1.0] * 8))
    member = EnsembleMember(Forest(trees, link="share"), 1.0, uses_densities=True)
    stage = SecondStage((member, replace(member, weight=0.5)), densities)
    assert_allclose(stage.compute_vote(cuda.xp.asarray(X), cuda).get(), stage.compute_vote(X, cpu), atol=1e-6)
