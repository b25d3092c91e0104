"""Memmap pages are released after use, and "2rs" limits the occupied cells of a streamed pool."""

import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpu_sampling as gs
from gpu_sampling.execution import memmap, open_pool
from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.sampling import draw, methods


def measure_resident_mib(path):
    """Return the resident size of this process's mappings of `path`."""
    total, is_target_mapping = 0, False
    with open("/proc/self/smaps") as lines:  # noqa: PTH123
        for line in lines:
            if not line.split()[0].endswith(":"):
                is_target_mapping = line.rstrip().endswith(str(path))
            elif is_target_mapping and line.startswith("Rss:"):
                total += int(line.split()[1])
    return total / 1024


def to_memmap(X, directory):
    np.save(directory / "pool.npy", X)
    return np.load(directory / "pool.npy", mmap_mode="r")


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("mapped") / "pool.npy"
    np.save(path, np.arange(24_000_000, dtype=np.float32).reshape(-1, 4))  # 92 MiB
    yield path
    path.unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("input_type", ["memmap", "view", "column subset", "path"])
def test_memmap_pages_are_released(large_file, set_block_size, input_type):
    set_block_size(1 << 19, threads=1)
    X = np.load(large_file, mmap_mode="r")
    data = {"view": np.asarray(X)[1000:], "path": large_file}.get(input_type, X)
    pool = open_pool(open_input(data, ignore=["1"] if input_type == "column subset" else None).source)
    assert pool.is_streamed

    def measure_after_read(block):
        block.values.max()
        return measure_resident_mib(large_file)

    peak = pool.reduce_blocks(measure_after_read, max)
    rows = np.random.default_rng(0).integers(pool.n_rows, size=3000)
    actual = pool.take_rows(rows).dense
    assert max(peak, measure_resident_mib(large_file)) < 20
    offset = 1000 if input_type == "view" else 0
    np.testing.assert_array_equal(actual[:, 0], X[rows + offset, 0])


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_scan_preserves_memmap_changes(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(memmap, "_SMALL_FILE_BYTES", 0)
    np.save(tmp_path / "pool.npy", np.zeros((5000, 2)))
    X = np.load(tmp_path / "pool.npy", mmap_mode=mode)
    X[:] = 1
    for _ in range(2):
        assert open_pool(X).reduce_blocks(lambda block: block.values.sum(), sum) == 10_000


def test_wide_pool_is_rejected_before_counting(tmp_path, monkeypatch):
    monkeypatch.setattr(methods, "MAX_STREAMED_CELLS", 50_000)
    X = np.random.default_rng(0).random((100_000, 30), dtype=np.float32)
    assert len(gs.sample(pd.DataFrame(X).assign(category=["a", "b"] * 50_000), 5, "2rs")) == 5  # in memory
    monkeypatch.delattr(draw, "count_cells")
    with pytest.raises(gs.InputError, match=r"over 50,000 occupied cells.*'adaptive'"):
        gs.sample(to_memmap(X, tmp_path), 5, "2rs")


@pytest.mark.parametrize("has_outlier", [False, True])
def test_cell_limit_is_exact(tmp_path, monkeypatch, has_outlier):
    """The first rows are all distinct, and an outlier in the last row puts them all into one cell."""
    X = np.tile(np.random.default_rng(0).random((20_000, 30), dtype=np.float32), (3, 1))
    if has_outlier:
        X[-1] = 100
    data = to_memmap(X, tmp_path)
    n_cells = len(gs.Grid(X, "2rs").cells)
    monkeypatch.setattr(methods, "MAX_STREAMED_CELLS", n_cells)
    actual, expected = (gs.sample(x, 5, "2rs", random_state=0) for x in (data, X))
    assert actual.indices.tolist() == expected.indices.tolist()
    monkeypatch.setattr(methods, "MAX_STREAMED_CELLS", n_cells - 1)
    with pytest.raises(gs.InputError, match="occupied cells"):
        gs.sample(data, 5, "2rs")


@given(st.integers(1, 50_000), st.integers(1, 20), st.floats(0, 2), st.floats(0.001, 1), st.integers(0, 99))
def test_estimate_min_cells_is_lower_bound(n_cells, min_size, skew, fraction, seed):
    sizes = np.maximum(1, min_size * (n_cells / np.arange(1, n_cells + 1)) ** skew).clip(max=40).astype(int)
    keys = np.repeat(np.arange(n_cells), sizes)
    sample_size = min(1 << 15, max(1, int(fraction * len(keys))))
    sample = np.random.default_rng(seed).choice(keys, sample_size, replace=False)
    assert methods.estimate_min_cells(sample, len(keys)) <= n_cells
