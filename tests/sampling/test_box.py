"""The paper's grid against exact arithmetic."""

import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpu_sampling as gs
from gpu_sampling.backends import types
from gpu_sampling.backends.hashing import draw_exponentials
from gpu_sampling.sampling.box import compute_divisions
from gpu_sampling.utils.randomness import make_stream


def compute_exact_cells(X, divisions):
    columns = []
    for column in X.T.tolist():
        low = Fraction(min(column))
        width = (Fraction(max(column)) - low) or 1
        columns.append([min(int((Fraction(x) - low) * divisions / width), divisions - 1) for x in column])
    return np.array(columns).T


def to_arrow_table(X):
    return pa.table({f"x{j}": column for j, column in enumerate(X.T)})


def assert_same_partition(keys, cells):
    _, actual = np.unique(keys, return_inverse=True)
    _, expected = np.unique(cells, axis=0, return_inverse=True)
    n_pairs = len(set(zip(actual, expected.ravel(), strict=True)))
    assert n_pairs == actual.max() + 1
    assert n_pairs == expected.max() + 1


@pytest.mark.parametrize(
    ("n_rows", "n_columns", "divisions"),
    [(600, 2, 5), (10**4, 2, 10), (10**6, 4, 6), (5**10, 5, 5), (1, 3, 1)],
)
def test_divisions_match_paper(n_rows, n_columns, divisions):
    assert compute_divisions(n_rows, n_columns) == divisions


@given(st.integers(2, 10**12), st.integers(1, 2000))
def test_divisions_equal_ceiling_of_root(n_rows, n_columns):
    divisions = compute_divisions(n_rows, n_columns)
    assert (divisions - 1) ** (2 * n_columns) < n_rows <= divisions ** (2 * n_columns)


@given(
    n_rows=st.integers(1, 300),
    n_columns=st.sampled_from([1, 2, 3, 16, 17, 24, 25, 33, 48, 64, 65, 130]),
    dtype=st.sampled_from([np.float32, np.float64, np.int8]),
    order=st.sampled_from("CF"),
)
def test_cells_match_exact_arithmetic_on_boundaries(n_rows, n_columns, dtype, order):
    rng = np.random.default_rng(n_rows)
    unique_rows = rng.integers(-49, 50, (n_rows // 2 + 1, n_columns))
    X = unique_rows[rng.integers(len(unique_rows), size=n_rows)].astype(dtype, order=order)
    grid = gs.Grid(X, "2rs")
    cells = compute_exact_cells(X, grid.divisions)
    assert_same_partition(grid.row_cells(), cells)
    if n_columns <= 64:
        np.testing.assert_array_equal(grid.coordinates[np.searchsorted(grid.cells, grid.row_cells())], cells)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_columns", [2, 3, 4, 16, 20, 30, 37, 64, 75])
def test_cells_near_boundaries_are_independent_of_block_size(n_columns, dtype, set_block_size):
    rng = np.random.default_rng(n_columns)
    X = rng.integers(-60, 61, (600_000 // n_columns, n_columns)).astype(dtype)
    X *= rng.choice([0, 0.1, 1, 3], n_columns).astype(dtype)
    X = np.nextafter(X, X + rng.integers(-1, 2, X.shape).astype(dtype) * X.any(axis=0))
    X[:, 0] = rng.standard_normal(len(X)) * 10.0 ** rng.integers(-12, 0, len(X))
    X[:2, 0] = -1, 1
    set_block_size(X.size)
    keys = gs.Grid(X, "2rs").row_cells()
    np.testing.assert_array_equal(gs.Grid(to_arrow_table(X), "2rs").row_cells(), keys)
    np.testing.assert_array_equal(gs.Grid(np.asfortranarray(X), "2rs").row_cells(), keys)
    set_block_size(5000)
    np.testing.assert_array_equal(gs.Grid(np.asfortranarray(X), "2rs").row_cells(), keys)


@pytest.mark.parametrize("n_columns", [1, 3, 21])
def test_chunked_mixed_dtype_frame_matches_matrix(n_columns, set_block_size, monkeypatch):
    X = np.random.default_rng(n_columns).standard_normal((9001, n_columns))
    X = X.astype(np.float32).astype(np.float64)  # so that float32 columns hold the values exactly
    X[:, 1::3] = np.rint(9 * X[:, 1::3])
    expected = gs.sample(X, 50, "2rs", random_state=0)
    columns = {f"x{j}": X[:, j].astype(("f8", "i2", "f4")[j % 3]) for j in range(n_columns)}
    table = pa.Table.from_batches(pa.table(columns | {"id": np.arange(len(X))}).to_batches(700))
    monkeypatch.setattr(types, "_COLUMN_TILE_ROWS", 1000)
    set_block_size(2500 * min(n_columns, 16))
    pandas_frames = table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype)
    for frame in (table, pl.from_arrow(table, rechunk=False), *pandas_frames):
        actual = gs.sample(frame, 50, "2rs", random_state=0, ignore=["id"])
        np.testing.assert_array_equal(actual.indices, expected.indices)
        np.testing.assert_array_equal(actual.probabilities, expected.probabilities)


def test_missing_value_in_frame_error_names_column():
    frame = pl.DataFrame({"a": np.arange(900) % 7, "b": [*np.linspace(0, 1, 899), -999.0]})
    for data, options in (
        (frame.with_columns(pl.col("b").shift()), None),
        (frame, gs.ReadOptions(missing=["-999"])),
    ):
        with pytest.raises(gs.InputError, match="Column b contains a missing value"):
            gs.sample(data, 5, "2rs", options=options)


@pytest.mark.parametrize("n_blocks", [1, 2, 3, 11])
@pytest.mark.parametrize(("n_columns", "n_duplicates"), [(17, 0), (70, 0), (70, 1), (70, 9000)])
def test_mostly_singleton_cells_select_smallest_priorities(n_columns, n_duplicates, n_blocks, set_block_size):
    X = np.random.default_rng(n_columns).standard_normal((40_000, n_columns), dtype=np.float32)
    X[len(X) - n_duplicates :] = X[:n_duplicates]  # in other blocks, so that no block has both copies
    set_block_size(16 * math.ceil(len(X) / n_blocks))
    grid = gs.Grid(X, "2rs")
    for excluded in (np.arange(1, len(X), 50), np.arange(0)):
        rows = np.setdiff1d(np.arange(len(X)), excluded)
        cells, inverse, counts = np.unique(grid.row_cells()[rows], return_inverse=True, return_counts=True)
        priorities = draw_exponentials(make_stream(2, "sample", excluded), rows) * counts[inverse]
        order = np.argsort(priorities)
        actual = grid.sample(10, random_state=2, exclude=excluded)
        np.testing.assert_array_equal(actual.indices, rows[order[:10]])
        expected = 1 - np.exp(-priorities[order[10]] / counts[inverse[order[:10]]])
        np.testing.assert_allclose(actual.probabilities, expected if counts.max() > 1 else 10 / len(rows))
    np.testing.assert_array_equal(grid.cells, cells)
    np.testing.assert_array_equal(grid.counts, counts)


def test_all_of_1000_columns_affect_key():
    grid = gs.Grid(np.eye(1001, 1000), "2rs")
    assert grid.counts.tolist() == [1] * 1001
    with pytest.raises(gs.InputError, match="hashes"):
        _ = grid.coordinates


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_near_float_limits(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    X = np.column_stack(
        [
            rng.uniform(-1, 1, 900) * limits.max,
            rng.integers(0, 998, 900) * limits.smallest_subnormal,
            np.full(900, limits.max),
        ]
    ).astype(dtype)
    for data, features in (X, None), (to_arrow_table(X), ["x0", "x1", "x2"]):
        grid = gs.Grid(data, "2rs", features=features)
        assert_same_partition(grid.row_cells(), compute_exact_cells(X, grid.divisions))


def test_integers_unresolvable_in_float64_raise_error():
    X = 2**62 + np.arange(400)[:, None]
    with pytest.raises(gs.InputError, match="Subtract"):
        gs.sample(X, 5, "2rs")
    assert gs.Grid(2**62 + (np.arange(400)[:, None] << 40), "2rs").counts.tolist() == [20] * 20


@pytest.mark.parametrize(
    ("value", "description"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")]
)
def test_non_finite_value_error_names_column(value, description, set_block_size):
    X = np.zeros((5000, 3))
    X[4321, 2] = value
    set_block_size(3000)
    with pytest.raises(gs.InputError, match=f"Column 2 .*{description}.*adaptive"):
        gs.sample(X, 5, "2rs")


def test_counting_methods_match_histogramdd():
    X = np.random.default_rng(0).exponential(size=(300_000, 3))
    for counting in ("sort", "histogram", "hash"):
        grid = gs.Grid(X, "2rs", counting=counting)
        expected = np.histogramdd(X, grid.divisions)[0].T.ravel()
        np.testing.assert_array_equal(grid.cells, np.flatnonzero(expected))
        np.testing.assert_array_equal(grid.counts, expected[expected > 0])
    with pytest.raises(gs.InputError, match="counting='sort'"):
        gs.sample(np.eye(40), 1, "2rs", counting="histogram")


def test_peak_memory_is_independent_of_row_count(set_block_size):
    set_block_size(400_000, threads=1)
    peaks = []
    for n_rows in (500_000, 4_000_000):
        X = np.random.default_rng(0).random((n_rows, 4), dtype=np.float32)
        tracemalloc.start()
        gs.sample(X, 100, "2rs")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 1_000_000
