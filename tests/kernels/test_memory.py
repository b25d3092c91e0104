"""Every scan stays within the memory that staging budgets for it, under any allocator."""

import gc
import importlib
import sys
import threading

import numpy as np
import pytest
from kernel_cases import make_rows

import gpu_sampling as gs
from gpu_sampling import backends
from gpu_sampling.execution import block, open_pool

pytestmark = pytest.mark.kernels

# The model, the cell tables and the candidate buffers, which do not grow with the block.
FIXED_BYTES = 600_000


def run_all_scans(X, y, job_directory):
    for method in ("adaptive", "2rs", "srs"):
        gs.sample(X, 50, method, random_state=0, device="cuda", exclude=[3, 5])
    gs.sample(X, 50, "2rs", random_state=0, device="cuda", counting="sort")
    gs.SVC(device="cuda").fit(X[:40], y[:40]).predict_proba(X)
    mixture = gs.GaussianMixture(2, random_state=0, max_iter=1, device="cuda")
    mixture.fit(X, sample_weight=np.ones(len(X))).predict_proba(X)
    labels = np.where(np.arange(len(y)) < 100, y, -1)
    gs.GatedSelfTrainingClassifier(max_iter=1, device="cuda").fit(X, labels).predict_proba(X)
    job = gs.Job(X, random_state=0, device="cuda", directory=job_directory)
    job.learn(np.arange(40), y[:40])
    job.pick(20)
    audited = job.audit(20).get()
    job.learn(audited, y[audited])
    job.estimate()
    job.suspects(5)
    job.detector.predict(X)
    job.detector.in_range(X)


@pytest.mark.filterwarnings("ignore:EM did not converge")
@pytest.mark.parametrize(("n_rows", "n_columns"), [(60_000, 1), (40_000, 4), (6000, 40)])
def test_scans_stay_within_memory_budget(gpu, emulated_cuda, monkeypatch, tmp_path, n_rows, n_columns):
    staging = importlib.import_module("gpu_sampling.backends.cuda.staging")
    run_blocks, excesses = block.run_blocks, []

    def measure_peak_memory(function, rows):
        initial_bytes = gpu.peak_bytes = gpu.used_bytes
        result = function(rows)
        budget_bytes = len(rows.values) * staging.estimate_scratch_bytes(rows.values[0].nbytes)
        excess = gpu.peak_bytes - initial_bytes - budget_bytes
        excesses.append((excess, repr(function)[:200]))
        return result

    monkeypatch.setattr(
        "gpu_sampling.execution.pool.run_blocks",
        lambda function, *arguments: run_blocks(lambda rows: measure_peak_memory(function, rows), *arguments),
    )
    X = make_rows(n_rows, n_columns, np.float32)
    run_all_scans(emulated_cuda.xp.asarray(X), (X[:, 0] > 1).astype(int), tmp_path / "job")
    assert len(excesses) > 15
    assert [name for excess, name in excesses if excess > FIXED_BYTES] == []


def test_persistent_job_on_rows_filling_half_of_device_memory(gpu, emulated_cuda, tmp_path):
    X = emulated_cuda.xp.asarray(make_rows(40_000, 16, np.float32))
    gc.collect()
    gpu.total_bytes = gpu.used_bytes + X.nbytes
    assert len(gs.Job(X, device="cuda", directory=tmp_path / "job").pick(10)) == 10


def allocate_with_rmm(size):
    raise NotImplementedError("this function only identifies RMM's allocator")


@pytest.mark.parametrize("input_type", ["array", "memmap"])
def test_scans_use_memory_pool_and_restore_user_allocator(
    gpu, emulated_cuda, set_block_size, tmp_path, input_type
):
    X = make_rows(2000, 4, np.float32)
    np.save(tmp_path / "pool.npy", X)
    set_block_size(2000)
    emulated_cuda.xp.cuda.set_allocator(allocate_with_rmm)
    pool = open_pool(X if input_type == "array" else np.load(tmp_path / "pool.npy", mmap_mode="r"), "cuda")
    for _ in pool.map_blocks(lambda block: block.values * 2):
        assert emulated_cuda.xp.cuda.get_allocator() is allocate_with_rmm
    assert gpu.used_allocators == {emulated_cuda.xp.get_default_memory_pool().malloc}


def test_cuml_import_preserves_allocator(gpu, emulated_cuda, monkeypatch, tmp_path):
    (tmp_path / "cuml").mkdir()
    (tmp_path / "cuml" / "svm.py").write_text(
        "import cupy\ncupy.cuda.set_allocator(print)\nSVC = 'the class'"
    )
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["cuml"]
    initial_allocator = gpu.allocator
    try:
        assert backends.import_cuml_svc() == "the class"
    finally:
        sys.modules["cuml"] = sys.modules["cuml.svm"] = None
    assert gpu.allocator == initial_allocator


def test_files_are_decoded_on_every_thread_into_pinned_memory(gpu, set_block_size, tmp_path):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    from gpu_sampling.preprocessing.inputs import open_input

    X = make_rows(6000, 2, np.float64)
    paths = [tmp_path / f"{name}.parquet" for name in "abc"]
    for path, part in zip(paths, np.split(X, 3), strict=True):
        parquet.write_table(arrow.table({"a": part[:, 0], "b": part[:, 1]}), path)
    source = open_input(paths).source
    barrier = threading.Barrier(3, timeout=20)
    set_block_size(4000, threads=3)

    def wait_for_all_threads(block):
        barrier.wait()
        return block.values

    np.testing.assert_allclose(open_pool(source, "cuda").map_rows(wait_for_all_threads), X, rtol=1e-6)
    assert len(gpu.uploads) == 3
