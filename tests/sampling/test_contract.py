"""The contract that every sampling method must satisfy."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpu_sampling as gs
from gpu_sampling.backends.hashing import draw_exponentials
from gpu_sampling.backends.types import CellCounts
from gpu_sampling.sampling import draw
from gpu_sampling.utils.randomness import make_stream


@pytest.fixture(params=["adaptive", "2rs", "srs"], scope="module")
def method(request):
    return request.param


X = np.random.default_rng(0).standard_t(3, (3000, 7))


def sample_rows(X, method, n=30, **options):
    return gs.sample(X, n, method, random_state=5, **options).indices.tolist()


@pytest.mark.parametrize(("block_values", "thread_count"), [(7 * 13, 1), (7 * 500, 3), (7 * 2999, 2)])
def test_sample_is_independent_of_blocks_and_threads(method, set_block_size, block_values, thread_count):
    expected = gs.sample(X, 50, method, random_state=1, exclude=[3, 13, 2999])
    set_block_size(block_values, thread_count)
    actual = gs.sample(X, 50, method, random_state=1, exclude=[2999, 3, 13, 3])
    np.testing.assert_array_equal(actual.indices, expected.indices)
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)


@given(n=st.integers(0, 200), n_extra=st.integers(0, 2800))
def test_smaller_sample_is_prefix_of_larger(method, n, n_extra):
    larger = sample_rows(X, method, n + n_extra)
    assert larger[:n] == sample_rows(X, method, n)
    assert len(set(larger)) == n + n_extra


@pytest.mark.parametrize("method", ["adaptive", "2rs"])
def test_multi_tile_pool_selects_smallest_priorities(method, set_block_size):
    pool = np.random.default_rng(1).standard_normal((200_003, 3), dtype=np.float32)
    set_block_size(3 * 70_001)
    grid = gs.Grid(pool, method)
    cells, inverse, counts = np.unique(grid.row_cells(), return_inverse=True, return_counts=True)
    scales = (counts / grid._grid.compute_weights(CellCounts(cells, counts)))[inverse]
    priorities = draw_exponentials(make_stream(2, "sample", np.zeros(0, int)), np.arange(len(pool))) * scales
    np.testing.assert_array_equal(grid.sample(300, random_state=2).indices, np.argsort(priorities)[:300])
    np.testing.assert_array_equal(grid.cells, cells)
    np.testing.assert_array_equal(grid.counts, counts)


@pytest.mark.parametrize("method", ["adaptive", "2rs"])
def test_scan_is_repeated_when_candidates_are_too_few(method, monkeypatch):
    expected, solve = sample_rows(X, method), draw._solve_cutoff
    monkeypatch.setattr(
        draw, "_solve_cutoff", lambda counts, scales, target: solve(counts, scales, target / 20)
    )
    assert sample_rows(X, method) == expected


def test_sample_is_independent_of_layout_and_container(method, tmp_path):
    read_only = X.copy()
    strided = np.repeat(np.repeat(X, 2, axis=0), 2, axis=1)[::2, ::2]
    read_only.flags.writeable = False
    np.save(tmp_path / "x.npy", X)
    inputs = [np.asfortranarray(X), read_only, strided, X[::-1].copy()[::-1], X.astype(">f8"), X.tolist()]
    for data in [*inputs, pd.DataFrame(X), np.load(tmp_path / "x.npy", mmap_mode="r"), tmp_path / "x.npy"]:
        assert sample_rows(data, method) == sample_rows(X, method)
    integers = (X * 10).astype(np.int16)
    assert sample_rows(integers, method) == sample_rows(integers.astype(float), method)


def test_frame_index_is_preserved(method):
    sample = gs.sample(pd.DataFrame(X, index=np.arange(3000) * 10), 5, method)
    assert sample.index.tolist() == (sample.indices * 10).tolist()


def test_global_random_state_is_unchanged(method):
    initial_state = np.random.get_state()  # noqa: NPY002
    assert gs.sample(X, 20, method).indices.tolist() != gs.sample(X, 20, method).indices.tolist()
    np.testing.assert_equal(np.random.get_state(), initial_state)  # noqa: NPY002


@pytest.mark.parametrize("pool", [np.ones((50, 3)), np.ones((50, 1), bool), np.zeros((50, 200), np.float32)])
def test_identical_rows_are_sampled_uniformly(method, pool):
    np.testing.assert_allclose(gs.sample(pool, 10, method).probabilities, 0.2)


def test_exhaustive_sample_has_probability_one(method):
    sample = gs.sample(X[:20], 18, method, exclude=np.arange(20) < 2)
    assert sorted(sample.indices) == list(range(2, 20))
    assert (sample.probabilities == 1).all()
    assert sample_rows(X[:1], method, 1) == [0]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.zeros((0, 3)), {}, "empty"),
        (np.zeros((3, 0)), {}, "empty"),
        (np.zeros(30), {}, "2-D"),
        (X + 0j, {}, "real numbers"),
        ([[1, 2], [3]], {}, "not a table"),
        (X, {"n": 3001}, "Cannot draw 3,001"),
        (X, {"n": 3000, "exclude": [1]}, "1 are excluded"),
        (X, {"n": -1}, "whole number"),
        (X, {"n": 2.5}, "whole number"),
        (X, {"exclude": [-1]}, "positions run from 0"),
        (X, {"exclude": [0.5]}, "row positions"),
        (X, {"random_state": "a"}, "seed"),
        (X, {"device": "tpu"}, "device must be"),
        (X, {"counting": "unknown"}, "counting must be"),
    ],
)
def test_invalid_input_raises_error(method, data, options, message):
    with pytest.raises(gs.InputError, match=message):
        gs.sample(data, **{"n": 1, "method": method} | options)
