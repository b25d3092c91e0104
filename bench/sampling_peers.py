"""Optimised implementations of the two-stage draw in other libraries, and other samplers.

Each two-stage peer returns the drawn rows and the row count of each one's cell.
"""

import duckdb
import fpsample
import numpy as np
import polars as pl

from gpu_sampling.sampling.box import compute_divisions


def sample_with_numpy(X, n):
    divisions, low = compute_divisions(*X.shape), X.min(axis=0)
    cells = np.minimum((X - low) / (X.max(axis=0) - low) * divisions, divisions - 1).astype(np.int64)
    keys = cells @ _compute_key_multipliers(X.shape)
    _, cell_indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
    rows = np.argpartition(np.random.default_rng(0).exponential(size=len(X)) * counts[cell_indices], n)[:n]
    return rows, counts[cell_indices[rows]]


def sample_with_polars(frame, n):
    divisions = compute_divisions(*frame.shape)
    words = [
        pl.sum_horizontal(
            ((pl.col(name) - low) * scale).cast(pl.UInt32).clip(upper_bound=divisions - 1) * divisions**digit
            for digit, (name, low, scale) in enumerate(word)
        )
        for word in _group_columns_by_word(
            frame.columns, frame.min().row(0), frame.max().row(0), divisions, 32
        )
    ]
    exponential = -(1 - pl.col("row").hash(0) / 2.0**64).log()
    fields = {str(i): word for i, word in enumerate(words)}
    drawn = (
        frame.lazy()
        .select(cell=words[0] if len(words) == 1 else pl.struct(**fields).hash())
        .with_row_index("row")
        .with_columns(count=pl.len().over("cell"))
        .bottom_k(n, by=exponential * pl.col("count"))
        .collect()
    )
    return drawn["row"].to_numpy(), drawn["count"].to_numpy()


def load_duckdb_table(frame):
    """Load the frame beforehand, so that DuckDB is timed on its own storage."""
    connection = duckdb.connect()
    connection.from_arrow(frame.to_arrow()).create("pool")
    return connection


def sample_with_duckdb(connection, names, n_rows, n):
    divisions = compute_divisions(n_rows, len(names))
    max_digit = divisions - 1
    bounds = connection.sql("select min(columns(*)), max(columns(*)) from pool").fetchall()[0]
    words = [
        " + ".join(
            f"least(floor(({name} - {low}::float) * {scale}::float)::bigint, {max_digit})"
            f" * {divisions**digit}"
            for digit, (name, low, scale) in enumerate(word)
        )
        for word in _group_columns_by_word(names, bounds[: len(names)], bounds[len(names) :], divisions, 62)
    ]
    cell = words[0] if len(words) == 1 else f"hash({', '.join(words)})"
    drawn = connection.sql(
        f"with keyed as (select rowid as row, {cell} as cell from pool), "
        "counted as (select cell, count(*) as size from keyed group by cell) "
        f"select row, size from keyed join counted using (cell) order by -ln(random()) * size limit {n}"
    ).fetchnumpy()
    return drawn["row"], drawn["size"]


def make_fpsample_peers(X, n):
    """The bucket modes support at most 8 features."""
    modes = {"fpsample": lambda: fpsample.fps_sampling(X, n, start_idx=0)}
    if X.shape[1] <= 8:
        modes["fpsample, buckets"] = lambda: fpsample.bucket_fps_kdline_sampling(X, n, h=5, start_idx=0)
    # This mode updates only a window of adjacent row indices, so it is correct only for ordered point clouds.
    modes["fpsample, windowed"] = lambda: fpsample.fps_npdu_sampling(X, n, start_idx=0)
    return modes


def _compute_key_multipliers(shape):
    divisions = compute_divisions(*shape)
    if divisions ** shape[1] < 2**63:
        return divisions ** np.arange(shape[1])
    return np.random.default_rng(0).integers(2**63, size=shape[1])


def _group_columns_by_word(names, lows, highs, divisions, word_bits):
    columns = [
        (name, low, divisions / (high - low)) for name, low, high in zip(names, lows, highs, strict=True)
    ]
    columns_per_word = int(word_bits / np.log2(divisions))
    return [columns[start : start + columns_per_word] for start in range(0, len(columns), columns_per_word)]
