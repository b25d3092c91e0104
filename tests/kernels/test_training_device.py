"""A job trains on the device that runs its scans. cuML is a mock that delegates to scikit-learn."""

import sys
from functools import wraps
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest
from kernel_cases import make_pool
from numpy.testing import assert_allclose
from sklearn import svm

import gpu_sampling as gs
from gpu_sampling import backends
from gpu_sampling.backends import cpu
from gpu_sampling.job.job import get_context
from gpu_sampling.models.svm import solvers

pytestmark = pytest.mark.kernels

X, Y = make_pool(n_rows=1200)
TWO_RBF_PARAMETERS = {"gamma": (0.05, 0.6), "amplitudes": (1.5, 0.15)}


@pytest.fixture
def cuml(emulated_cuda, monkeypatch):
    """`fits` records each call. `SVC` has the real keywords, and accepts only device arrays."""
    module, releases = SimpleNamespace(fits=[], __spec__=ModuleSpec("cuml", None)), []

    def make_svc(*, C, kernel, tol, output_type, cache_size=1024, max_iter=-1, gamma="scale"):
        def fit(X, y, sample_weight):
            call = SimpleNamespace(kernel=kernel, cache_size=cache_size, is_pool_freed=any(releases))
            module.fits.append(call)
            releases.clear()
            solver = svm.SVC(C=C, kernel=kernel, tol=tol, max_iter=max_iter, gamma=gamma, random_state=0)
            return solver.fit(X.get(), y.get(), sample_weight.get())

        return SimpleNamespace(fit=fit)

    module.SVC = make_svc
    monkeypatch.setattr(
        emulated_cuda.xp.get_default_memory_pool(), "free_all_blocks", lambda: releases.append(True)
    )
    monkeypatch.setitem(sys.modules, "cuml", module)
    monkeypatch.setitem(sys.modules, "cuml.svm", module)
    return module


def train_job(pool, device, **options):
    job = gs.Job(pool, random_state=0, device=device, **options)
    job.learn(np.arange(100), Y[:100])
    return job.detector, job


def raise_memory_error(*_, **__):
    raise MemoryError("std::bad_alloc")


@pytest.mark.parametrize(("device", "on_device"), [("cuda", False), ("cuda", True), ("auto", True)])
def test_mixtures_gates_and_cuml_receive_device_arrays(
    gpu, emulated_cuda, cuml, monkeypatch, device, on_device
):
    expected, inputs = train_job(X, "cpu")[0].decision_function(X), set()
    for estimator_class in (gs.GaussianMixture, gs.GatedSelfTrainingClassifier):

        @wraps(estimator_class.fit)
        def record_fit(self, rows, *args, original_fit=estimator_class.fit, **kwargs):
            n_launches = len(gpu.launches)
            original_fit(self, rows, *args, **kwargs)
            inputs.add((type(self), type(rows), len(gpu.launches) > n_launches))
            return self

        monkeypatch.setattr(estimator_class, "fit", record_fit)
    detector, _ = train_job(emulated_cuda.xp.asarray(X) if on_device else X, device)
    device_array = emulated_cuda.xp.ndarray
    assert inputs == {
        (gs.GaussianMixture, device_array, True),
        (gs.GatedSelfTrainingClassifier, device_array, True),
    }
    assert cuml.fits
    for phrase in ("SVMs (cuml, cuda)", "gates (cuda)", "mixtures (EM, cuda)"):
        assert phrase in detector.describe()
    assert_allclose(detector.decision_function(X), expected, atol=1e-3)


def test_svms_are_fitted_on_cpu_without_cuml(gpu):
    description = train_job(X, "cuda")[0].describe()
    for phrase in ("SVMs (newton, cpu)", "gates (cuda)", "mixtures (EM, cuda)"):
        assert phrase in description


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_job_that_scans_on_cpu_does_not_use_gpu(gpu, cuml, device):
    operations = []
    gpu.before_operation = operations.append
    assert "cuda" not in train_job(X, device)[0].describe()
    assert operations == cuml.fits == []


def test_dask_client_without_gpu_trains_on_cpu(monkeypatch):
    pool = pytest.importorskip("dask.array").from_array(X, chunks=600)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(gs.DeviceError):
        backends.load_cuda_backend()
    assert "gates (cpu)" in train_job(pool, "cuda")[0].describe()


def test_description_names_device_of_cached_mixtures(gpu, tmp_path):
    _, job = train_job(X, "cuda", directory=tmp_path)
    job.pick(5)
    description = gs.Job(X, device="cpu", directory=tmp_path).detector.describe()
    assert "gates (cpu) and Gaussian mixtures (EM, cuda)" in description


@pytest.mark.parametrize("failing_step", ["moments_outer", "copyto", "cuml"])
@pytest.mark.parametrize("has_added_part", [False, True])
def test_training_failure_is_handled_like_scan_failure(
    gpu, emulated_cuda, cuml, failing_step, has_added_part
):
    def train_on(pool, device):
        job = gs.Job(pool, random_state=0, device=device)
        if has_added_part:
            job.add(X[:50] + 1)
        gpu.before_operation = lambda operation: operation == failing_step and raise_memory_error()
        job.learn(np.arange(100), Y[:100])
        return job.detector, get_context(job).pool

    pool = emulated_cuda.xp.asarray(X)
    if failing_step == "cuml":
        cuml.SVC = raise_memory_error
    with pytest.raises(gs.DeviceError, match="bad_alloc") as raised:
        train_on(pool, "cuda")
    assert isinstance(raised.value.__cause__, MemoryError)
    with pytest.warns(RuntimeWarning, match="bad_alloc.*Falling back to the CPU") as caught:
        detector, job_pool = train_on(pool, "auto")
    assert len(caught) == 1
    assert job_pool.backend is cpu
    assert "SVMs (newton, cpu)" in detector.describe()
    assert_allclose(detector.decision_function(X), train_on(X, "cpu")[0].decision_function(X), atol=1e-5)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("kernel", [{}, TWO_RBF_PARAMETERS])
def test_cuml_fits_every_loss_and_kernel(cuml, monkeypatch, loss, kernel):
    monkeypatch.setattr(solvers, "_GPU_SOLVER_ROWS", 100)
    gpu_model, cpu_model = (
        gs.SVC(loss=loss, tol=1e-6, device=device, **kernel).fit(X[:600], Y[:600])
        for device in ("auto", "cpu")
    )
    assert (gpu_model.solver_, gpu_model.device_, cpu_model.device_) == ("cuml", "cuda", "cpu")
    assert {fit.kernel for fit in cuml.fits} == {"rbf" if loss == "hinge" and not kernel else "precomputed"}
    assert_allclose(gpu_model.decision_function(X), cpu_model.decision_function(X), atol=1e-3)
    assert_allclose(gpu_model.held_out_scores(), cpu_model.held_out_scores(), atol=1e-2)


@pytest.mark.parametrize(
    ("n_rows", "cache_size", "expected"), [(40, None, 1), (1200, None, 12), (40, 300, 300)]
)
def test_cuml_cache_is_sized_to_kernel_matrix(cuml, n_rows, cache_size, expected):
    """The kernel matrix of 1,200 rows has 11 MiB."""
    gs.SVC(device="cuda", cache_size=cache_size).fit(X[:n_rows], X[:n_rows, 0] > 0)
    assert [(fit.cache_size, fit.is_pool_freed) for fit in cuml.fits] == [(expected, True)]


def test_svc_falls_back_from_cuml_unless_device_is_cuda(cuml, monkeypatch):
    monkeypatch.setattr(solvers, "_GPU_SOLVER_ROWS", 100)
    cuml.SVC = raise_memory_error
    with pytest.warns(RuntimeWarning, match="bad_alloc"):
        model = gs.SVC(loss="squared_hinge").fit(X[:200], Y[:200])
    assert (model.solver_, model.device_) == ("newton", "cpu")
    with pytest.raises(gs.DeviceError, match="bad_alloc"):
        gs.SVC(device="cuda").fit(X[:200], Y[:200])
