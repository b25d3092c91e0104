"""Tests of streams, pinned memory and allocators, which run no kernel. They require `-p real_cupy`."""

import emulation
import numpy as np
import pytest
from kernel_cases import check_rbf, make_rbf_model, make_rows
from numpy.testing import assert_array_equal

from gpu_sampling.backends import load_cuda_backend
from gpu_sampling.backends.startup import estimate_startup_seconds
from gpu_sampling.execution import open_pool

pytestmark = pytest.mark.kernels

X = make_rows(50_000, 3, np.float32)


@pytest.fixture
def cupy():
    return load_cuda_backend().xp


@pytest.mark.parametrize("location", ["host", "memmap", "device"])
def test_scan_uses_memory_pool_and_restores_user_allocator(
    cupy, set_block_size, override_tuning, tmp_path, location
):
    def allocate_without_pool(size):
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    def get_block_values(block):
        assert cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc
        return block.values

    np.save(tmp_path / "pool.npy", X)
    inputs = {"host": X, "memmap": np.load(tmp_path / "pool.npy", mmap_mode="r"), "device": cupy.asarray(X)}
    set_block_size(40_000)
    with (
        cupy.cuda.using_allocator(allocate_without_pool),
        cupy.cuda.Stream(),
        override_tuning(block_rows=4000),
    ):
        assert_array_equal(cupy.asnumpy(open_pool(inputs[location], "cuda").map_rows(get_block_values)), X)
        assert cupy.cuda.get_allocator() is allocate_without_pool
    assert cupy.get_default_memory_pool().total_bytes() == 0


def test_replay_rejects_numpy_only_call(emulated_cuda):
    with pytest.raises(AttributeError, match="ravel"):
        emulated_cuda.xp.isin(emulated_cuda.xp.zeros(3), 3)


def test_replay_rejects_slow_compiling_reduction(emulated_cuda):
    with pytest.raises(AssertionError, match="seconds to compile"):
        emulated_cuda.xp.zeros(10_000, bool).any()


def test_kernel_in_cupy_disk_cache_lowers_startup_estimate(emulated_cuda, monkeypatch, tmp_path):
    with emulation.use_real_cupy():
        from cupy.cuda import _compiler_cache, compiler
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_kernel_cache_backend", _compiler_cache.DiskKernelCacheBackend())
    emulated_cuda.hash_rows(emulated_cuda.xp.zeros((3, 29), np.float32))
    assert list(tmp_path.iterdir())
    cold_seconds = estimate_startup_seconds()
    check_rbf(emulated_cuda, make_rows(3, 29, np.float32), make_rbf_model(3, 29, np.float32))
    assert estimate_startup_seconds() == cold_seconds - 5
