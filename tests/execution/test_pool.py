import logging
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

import gpu_sampling as gs
from gpu_sampling import backends
from gpu_sampling.execution import open_pool
from gpu_sampling.execution.block import FAN_IN, reduce_tree
from gpu_sampling.execution.progress import track_progress

X = np.arange(3000.0).reshape(1000, 3)


@given(st.integers(1, 700))
def test_reduce_tree_keeps_order_with_logarithmic_depth(count):
    def merge_results(results):
        return [item for items, _ in results for item in items], 1 + max(depth for _, depth in results)

    items, depth = reduce_tree((([item], 0) for item in range(count)), merge_results)
    assert items == list(range(count))
    assert FAN_IN ** (depth - 1) <= count


def test_map_rows_keeps_order_and_reports_progress(set_block_size):
    set_block_size(3 * 37, threads=3)
    reports = []
    with track_progress(lambda done, total: reports.append((done, total))):
        sums = open_pool(X).map_rows(lambda block: block.values.sum(axis=1))
    np.testing.assert_array_equal(sums, X.sum(axis=1))
    assert reports == [(min(done, 1000), 1000) for done in range(37, 1037, 37)]


def test_failed_scan_restores_blas_thread_count(set_block_size):
    set_block_size(30)
    expected = [library["num_threads"] for library in threadpool_info()]
    with pytest.raises(ZeroDivisionError):
        open_pool(X).reduce_blocks(lambda block: 1 // (block.start - 500), sum)
    assert [library["num_threads"] for library in threadpool_info()] == expected


def test_without_cupy_cuda_raises_and_auto_logs_reason(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(gs.DeviceError, match="CuPy") as raised:
        gs.sample(X, 5, "srs", device="cuda")
    assert isinstance(raised.value.__cause__, ImportError)
    with caplog.at_level(logging.INFO, "gpu_sampling"):
        assert backends.choose_backend("auto", 10**12).name == "cpu"
    assert "CuPy" in caplog.text
