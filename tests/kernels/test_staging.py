import importlib

import numpy as np
import pytest
from kernel_cases import make_rows
from numpy import float32, float64
from numpy.testing import assert_array_equal

from gpu_sampling.utils.errors import DeviceError

LAYOUTS = {
    "row-major": lambda X: X,
    "column-major": lambda X: X.T.copy().T,
    "strided rows": lambda X: X[::2],
    "column slice": lambda X: X[:, 1:],
    "reversed": lambda X: X[::-1, ::-1],
    "misaligned": lambda X: X[1:],
    "integers": lambda X: (X * 100).astype(np.int16),
    "booleans": lambda X: X > 0,
    "float16": lambda X: X.astype(np.float16),
}


def stage_and_download(cuda, chunks, dtype=float32):
    """Stage `chunks`, check that each block meets the kernels' requirements, and return host copies."""
    blocks = []
    for block in cuda.stage_chunks(chunks, np.dtype(dtype)):
        assert len(block)
        assert block.dtype == dtype
        assert block.flags.c_contiguous
        assert block.data.ptr % 16 == 0
        blocks.append(block.get())
    return blocks


def copy_to_pinned(X):
    pinned = importlib.import_module("cupyx").empty_pinned(X.shape, X.dtype)
    pinned[...] = X
    return pinned


@pytest.mark.parametrize("dtype", [float32, float64])
@pytest.mark.parametrize("location", ["host", "pinned", "device"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_staging_preserves_rows_for_any_layout(cuda, override_tuning, layout, location, dtype):
    X = make_rows(20_001, 3, float32)
    converters = {"host": np.asarray, "pinned": copy_to_pinned, "device": cuda.xp.asarray}
    chunk = LAYOUTS[layout](converters[location](X))
    with override_tuning(block_rows=4999):
        blocks = stage_and_download(cuda, [chunk], dtype)
    assert len(blocks) > 2
    assert_array_equal(np.concatenate(blocks), LAYOUTS[layout](X).astype(dtype))


def test_device_rows_are_used_in_place(cuda, override_tuning):
    X = cuda.xp.asarray(make_rows(1000, 3, float32))
    with override_tuning(block_rows=500):
        starts = [block.data.ptr - X.data.ptr for block in cuda.stage_chunks([X], X.dtype)]
    assert starts == [0, 496 * 12, 992 * 12]


def test_small_chunks_from_reused_buffer_are_merged(cuda, override_tuning):
    X = make_rows(300_000, 5, float32)
    edges = np.sort(np.random.default_rng(0).integers(len(X), size=200))

    def iter_chunks():
        buffer = np.empty(X.size, float32)
        for index, segment in enumerate(np.split(X, [0, *edges])):
            chunk = buffer[: segment.size].reshape(segment.shape, order="FFC"[index % 3])
            chunk[...] = segment
            yield chunk

    with override_tuning(upload_bytes=1 << 20):
        blocks = stage_and_download(cuda, iter_chunks())
    assert len(blocks) < 20
    assert_array_equal(np.concatenate(blocks), X)


def test_mixed_host_pinned_and_device_chunks_preserve_order(cuda):
    X = make_rows(600, 3, float32)
    chunks = np.split(X, 6)
    chunks[1] = chunks[1].astype(">f8")
    chunks[2] = copy_to_pinned(chunks[2])
    chunks[4] = cuda.xp.asarray(chunks[4])
    assert_array_equal(np.concatenate(stage_and_download(cuda, chunks)), X)


@pytest.mark.parametrize("order", ["C", "F"])
def test_large_memmap_is_packed_by_multiple_threads(cuda, tmp_path, order):
    X = make_rows(700_001, 4, float32)
    np.save(tmp_path / "pool.npy", np.asarray(X, order=order))
    assert_array_equal(
        np.concatenate(stage_and_download(cuda, [np.load(tmp_path / "pool.npy", mmap_mode="r")])), X
    )


@pytest.mark.kernels
def test_pinned_rows_are_prefetched_without_repacking(emulated_cuda, gpu, override_tuning):
    X = copy_to_pinned(make_rows(400, 4, float32))
    with override_tuning(block_rows=100):
        queued = [len(gpu.uploads) for _ in emulated_cuda.stage_chunks([X], X.dtype)]
    assert queued == [2, 3, 4, 4]
    assert gpu.uploads == [X[start:].ctypes.data for start in range(0, 400, 100)]


@pytest.mark.kernels
def test_closed_scan_waits_for_pending_transfers(emulated_cuda, gpu, override_tuning):
    with override_tuning(block_rows=100):
        blocks = emulated_cuda.stage_chunks([make_rows(400, 4, float32)], np.dtype(float32))
        next(blocks)
        n_synchronizations = gpu.n_synchronizations
        blocks.close()
    assert gpu.n_synchronizations == n_synchronizations + 1


@pytest.mark.kernels
def test_rows_on_another_gpu_are_rejected(emulated_cuda, gpu):
    X = emulated_cuda.xp.zeros((4, 4), float32)
    gpu.current_device = 1
    with pytest.raises(DeviceError, match=r"cupy\.cuda\.Device\(0\)"):
        stage_and_download(emulated_cuda, [X])
    with pytest.raises(DeviceError, match="on GPU 0"):
        emulated_cuda.compute_column_bounds(X)
