"""Speed cases for the two grid samplers."""

from functools import partial

import dask.array
import geosketch
import numpy as np
import pandas as pd
import polars as pl
import sampling_peers
from harness import Case

import gpu_sampling as gs


def make_pool(n_rows, n_columns, dtype=np.float32, distribution="normal"):
    rng = np.random.default_rng(0)
    X = (rng.random if distribution == "uniform" else rng.standard_normal)((n_rows, n_columns), dtype=dtype)
    if distribution == "one cell":
        X[:: n_rows // 50] *= 1000
        X[0], X[1] = -1e4, 3e4
    return X


INPUT_CONVERTERS = {
    "": lambda X: X,
    "Fortran order": np.asfortranarray,
    "pandas": pd.DataFrame,
    "polars": lambda X: pl.DataFrame(X, orient="row"),
    "polars in 7 chunks": lambda X: pl.concat(
        map(INPUT_CONVERTERS["polars"], np.array_split(X, 7)), rechunk=False
    ),
    "pandas on Arrow": lambda X: INPUT_CONVERTERS["polars"](X).to_pandas(use_pyarrow_extension_array=True),
    "Dask": lambda X: dask.array.from_array(X, chunks=(2_000_000, -1), name=False),
}


def format_title(operation, X, *notes):
    shape = f"{X.shape[0]:,} × {X.shape[1]}"
    dtype_note = "float64" if X.dtype == np.float64 else ""
    return ", ".join(filter(None, [operation, shape, dtype_note, *notes]))


def make_two_stage_case(
    n_rows, n_columns, dtype=np.float32, distribution="normal", input_format="", with_numpy=False
):
    X, n = make_pool(n_rows, n_columns, dtype, distribution), 1000
    frame = pl.DataFrame(X, orient="row")
    data = INPUT_CONVERTERS[input_format](X)
    peer_functions = {"polars": partial(sampling_peers.sample_with_polars, frame, n)}
    if X.size <= 5 * 10**7 and not input_format:  # the slower peers
        peer_functions["DuckDB"] = partial(
            sampling_peers.sample_with_duckdb,
            sampling_peers.load_duckdb_table(frame),
            frame.columns,
            n_rows,
            n,
        )
    if with_numpy:
        peer_functions["plain NumPy"] = partial(sampling_peers.sample_with_numpy, X, n)

    def check_sample(sample, results):
        grid = gs.Grid(X, "2rs")
        keys = grid.row_cells()
        assert len(set(sample.indices)) == n
        np.testing.assert_array_equal(sample.indices, grid.sample(n, random_state=0).indices)
        for rows, counts in results.values():
            # A row on a cell boundary may be rounded into the adjacent cell in another library.
            expected_counts = grid.counts[np.searchsorted(grid.cells, keys[rows])]
            assert np.isclose(expected_counts, counts, 0.01).mean() > 0.98

    targets = {"polars": 3, "DuckDB": 4, "plain NumPy": 15}
    name = format_title("2RS", X, "" if distribution == "normal" else distribution, input_format)
    function = partial(gs.sample, data, n, "2rs", random_state=0)
    return Case(name, function, peer_functions, check_sample, 2 * X.nbytes, targets=targets)


def iter_two_stage_cases():
    yield make_two_stage_case(10**7, 4, with_numpy=True)
    yield make_two_stage_case(10**7, 4, np.float64)
    for distribution in ("uniform", "one cell"):
        yield make_two_stage_case(10**7, 4, distribution=distribution)
    for input_format in list(INPUT_CONVERTERS)[1:]:
        yield make_two_stage_case(10**7, 4, input_format=input_format)
    wide_shapes = [
        (10**6, 16),
        (500_000, 24, np.float64),
        (1_234_567, 37),
        (300_000, 64),
        (10**6, 128),
        (10**6, 768),
    ]
    for shape in [(10**6, 2), (10**8, 2), (3_141_592, 7), *wide_shapes]:
        yield make_two_stage_case(*shape)
    for shape in wide_shapes[:-1]:
        yield make_two_stage_case(*shape, input_format="polars")
    for input_format in ("polars in 7 chunks", "pandas on Arrow"):
        yield make_two_stage_case(1_234_567, 37, input_format=input_format)


def make_distinct_rows_check(n):
    def check_sample(sample, _):
        assert len(set(sample.indices)) == n
        assert (sample.probabilities > 0).all()
        assert (sample.probabilities <= 1).all()

    return check_sample


def make_adaptive_case(*shape, input_format=""):
    X = make_pool(*shape)
    peer_functions = sampling_peers.make_fpsample_peers(X, 100)
    if X.shape[1] == 2:  # geosketch takes minutes on the wider shapes
        peer_functions["geosketch"] = partial(geosketch.gs, X, 100, seed=0)
    targets = dict.fromkeys(peer_functions, 2) | {"geosketch": 100}
    function = partial(gs.sample, INPUT_CONVERTERS[input_format](X), 100, random_state=0)
    return Case(
        format_title("adaptive", X, input_format),
        function,
        peer_functions,
        make_distinct_rows_check(100),
        X.nbytes,
        targets=targets,
    )


def iter_adaptive_cases():
    for shape in [
        (10**6, 2),
        (10**6, 16),
        (10**6, 16, np.float64),
        (777_777, 45),
        (300_000, 128),
        (10**5, 768),
    ]:
        yield make_adaptive_case(*shape)
    for shape in [(10**6, 16), (300_000, 128), (10**5, 768)]:
        yield make_adaptive_case(*shape, input_format="polars")
