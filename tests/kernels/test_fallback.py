"""If the GPU fails or miscomputes, "auto" warns and returns the CPU's result, and "cuda" raises."""

import gc
import itertools
import warnings

import numpy as np
import pytest
from kernel_cases import CASE_BY_KERNEL, make_gaussians, make_pool, make_rows
from numpy.testing import assert_allclose, assert_array_equal

import gpu_sampling as gs
from gpu_sampling import backends
from gpu_sampling.backends import Backend, choose_backend, cpu
from gpu_sampling.backends.parity import PARITY_RULES
from gpu_sampling.cli import main
from gpu_sampling.execution import open_pool

pytestmark = pytest.mark.kernels

X, Y = make_pool(n_rows=1200)
WEIGHTS = np.linspace(1, 2, len(X))

# The operations that require no compilation.
COPY_OPERATIONS = {"allocate", "get", "asarray"}


@pytest.fixture(autouse=True)
def disabled_size_threshold(monkeypatch):
    monkeypatch.setattr(backends, "SMALL_INPUT_VALUES", 0)


def run_sample(X, device):
    return gs.sample(X, 30, random_state=0, device=device).indices


def run_svc(X, device):
    return gs.SVC(device=device).fit(X[:200], Y[:200]).predict_proba(X)


def run_mixture(X, device):
    return gs.GaussianMixture(2, random_state=0, device=device).fit(X, sample_weight=WEIGHTS).score_samples(X)


def run_self_training(X, device):
    labels = np.where(np.arange(len(Y)) < 300, Y, -1)
    return gs.GatedSelfTrainingClassifier(max_iter=2, device=device).fit(X, labels).decision_function(X)


def run_job(X, device):
    job = gs.Job(X, random_state=0, device=device)
    job.learn(np.arange(100), Y[:100])
    for query in (job.pick, job.audit):
        picked = query(20)
        job.learn(picked, Y[cpu.to_host(picked)])
    job.estimate()
    job.suspects(5)
    job.detector.in_range(X)
    return job.detector.decision_function(X)


def run_detector(X, device):
    job = gs.Job(make_pool(n_rows=1200)[0], random_state=0, device="cpu")
    job.learn(np.arange(100), Y[:100])
    return job.detector.decision_function(X, device=device)


WORKLOADS = [run_sample, run_svc, run_mixture, run_self_training, run_job, run_detector]


def inject_failure(gpu, condition):
    def raise_if_matching(operation):
        if condition(operation):
            raise OSError("libnvrtc.so.13: cannot open shared object file")

    gpu.before_operation = raise_if_matching


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("fault", ["compiler", "no-op kernels"])
def test_fallback_when_gpu_cannot_compute(gpu, emulated_cuda, workload, on_device, fault):
    X_input = emulated_cuda.xp.asarray(X) if on_device else X
    if fault == "compiler":
        inject_failure(gpu, lambda operation: operation not in COPY_OPERATIONS)
    else:
        gpu.max_executed_blocks = 0
    cause = "libnvrtc" if fault == "compiler" else "GPU"
    with pytest.raises(gs.DeviceError, match=cause):
        workload(X_input, "cuda")
    with pytest.warns(RuntimeWarning, match=f"{cause}.*Falling back to the CPU"):
        result = workload(X_input, "auto")
    assert type(result) is type(X_input)
    assert_allclose(cpu.to_host(result), workload(X, "cpu"), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_fallback_when_out_of_memory(gpu, workload):
    gc.collect()
    gpu.total_bytes = gpu.used_bytes
    with pytest.raises(gs.DeviceError, match=r"(?i)memory"):
        workload(X, "cuda")
    with pytest.warns(RuntimeWarning, match=r"(?i)memory"):
        assert_allclose(workload(X, "auto"), workload(X, "cpu"), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("input_type", ["array", "memmap", "dask"])
def test_mid_scan_fallback_processes_every_row_once(
    gpu, emulated_cuda, set_block_size, override_tuning, tmp_path, input_type
):
    X_input = X
    if input_type == "memmap":
        np.save(tmp_path / "pool.npy", X)
        X_input = np.load(tmp_path / "pool.npy", mmap_mode="r")
    elif input_type == "dask":
        X_input = pytest.importorskip("dask.array").from_array(X, chunks=(500, 4))
    set_block_size(2000)
    for n_successes in range(0, 16, 3):
        call_counter = itertools.count()
        inject_failure(gpu, lambda operation: operation == "negative" and next(call_counter) >= n_successes)  # noqa: B023
        with override_tuning(block_rows=70), pytest.warns(RuntimeWarning, match="libnvrtc"):
            assert_array_equal(np.asarray(open_pool(X_input).map_rows(lambda block: -block.values)), -X)


def test_result_reports_fallback_device(gpu):
    inject_failure(gpu, lambda operation: operation == "draw_filter")
    with pytest.warns(RuntimeWarning):
        assert gs.sample(X, 5).device == "cpu"


def test_failed_device_to_host_copy_raises(gpu, emulated_cuda):
    X_input = emulated_cuda.xp.asarray(X)
    inject_failure(gpu, lambda operation: True)
    for workload in (run_sample, run_job, run_detector):
        with pytest.raises(gs.DeviceError, match=r"cannot be copied back.*libnvrtc"):
            workload(X_input, "auto")


def test_caller_exception_is_not_reported_as_device_error(gpu):
    with pytest.raises(ZeroDivisionError):
        open_pool(X, "cuda").reduce_blocks(lambda block: 1 // 0, sum)


def test_old_cupy_version_is_rejected(emulated_cuda, monkeypatch):
    monkeypatch.setattr(emulated_cuda.xp, "__version__", "14.0.1")
    with pytest.raises(gs.DeviceError, match=r"14\.1\.1 or newer"):
        run_sample(X, "cuda")
    assert gs.sample(X, 5).device == "cpu"


def test_cli_reports_gpu_failure_in_one_line(gpu, tmp_path, capsys):
    np.save(tmp_path / "pool.npy", X)
    inject_failure(gpu, lambda operation: operation not in COPY_OPERATIONS)
    argv = ["sample", str(tmp_path / "pool.npy"), "-n", "5"]
    with warnings.catch_warnings(action="always"):
        assert main(argv) == 0
    assert "\nThe GPU failed with OSError: libnvrtc" in capsys.readouterr().err
    assert main([*argv, "--device", "cuda"]) == 2


def test_parity_rules_are_keyed_by_backend_primitives():
    """CheckedBackend looks rules up by name, so a stale or missing key would silently disable a check."""
    methods = {name for name, value in vars(Backend).items() if callable(value) and not name.startswith("_")}
    transfer_methods = {"to_host", "stage_chunks"}
    assert transfer_methods <= methods
    assert PARITY_RULES.keys() == methods - transfer_methods


@pytest.mark.parametrize("name", CASE_BY_KERNEL)
def test_correct_kernel_is_checked_once(gpu, name):
    check, *arguments = CASE_BY_KERNEL[name]
    counts = []
    for backend in (choose_backend("cuda", 0), choose_backend("cuda", 0), backends.load_cuda_backend()):
        gpu.n_synchronizations = 0
        check(backend, *arguments)
        counts.append(gpu.n_synchronizations)
    first_count, repeated_count, unchecked_count = counts
    assert first_count > repeated_count
    assert repeated_count == unchecked_count


def test_parity_check_is_repeated_on_last_row_of_longer_block(gpu, emulated_cuda):
    checked_backend = choose_backend("cuda", 0)
    model = make_gaussians(2, 4, False)
    gpu.mutate_source = lambda code: code.replace("row < n_rows", "row < n_rows - (n_rows > 9000)")
    checked_backend.compute_log_densities(emulated_cuda.xp.asarray(make_rows(100, 4, np.float32)), model)
    with pytest.raises(gs.DeviceError, match="densities_narrow"):
        checked_backend.compute_log_densities(emulated_cuda.xp.asarray(make_rows(9002, 4, np.float32)), model)


ILL_CONDITIONED_TRANSFORMS = {
    "far from the origin": lambda X: X + 1e5,
    "nearly collinear": lambda X: np.column_stack([X, X[:, 0] + 1e-4 * X[:, 1]]),
    "mixed scales": lambda X: X * np.array([1e-6, 1, 1e4, 1e9], X.dtype),
    "heavy tails": lambda X: np.exp(4 * X),
    "few distinct values": lambda X: np.round(X / 3),
}


@pytest.mark.filterwarnings("ignore:EM did not converge")
@pytest.mark.parametrize("variant", ILL_CONDITIONED_TRANSFORMS)
def test_ill_conditioned_rows_pass_parity_check(gpu, variant):
    X_input = ILL_CONDITIONED_TRANSFORMS[variant](X)
    for workload in (run_mixture, run_self_training, run_job):
        assert np.isfinite(workload(X_input, "cuda")).all()
    svm = gs.SVC(C=1e4, device="cuda").fit(X_input[:300], np.arange(300) % 2)
    assert np.isfinite(svm.decision_function(X_input)).all()
