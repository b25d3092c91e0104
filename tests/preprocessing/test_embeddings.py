"""Embedding columns."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist

import gpu_sampling as gs
from gpu_sampling.job.job import get_context
from gpu_sampling.preprocessing.inputs import open_input

VECTORS = np.random.default_rng(0).normal(size=(300, 12)).astype(np.float32)


def make_frame(vectors):
    return pd.DataFrame({"e": list(vectors)})


def write_file(name, write):
    write(name)
    return name


INPUT_FORMATS = {
    "pandas": lambda: make_frame(VECTORS),
    "polars": lambda: pl.DataFrame({"e": VECTORS}),
    "large lists": lambda: pa.table({"e": pa.array(VECTORS.tolist(), pa.large_list(pa.float64()))}),
    "parquet": lambda: write_file("e.parquet", make_frame(VECTORS).to_parquet),
    "csv": lambda: write_file("e.csv", make_frame(VECTORS.tolist()).to_csv),
    "csv with NumPy repr": lambda: write_file("e.csv", make_frame(VECTORS).to_csv),
    "dask": lambda: dd.from_pandas(make_frame(VECTORS).astype(pd.ArrowDtype(pa.list_(pa.float32()))), 3),
}


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
def test_vectors_are_read_from_every_input_format(input_format, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = gs.Job(INPUT_FORMATS[input_format]())
    assert "Embeddings: 'e' (12 numbers)" in job.describe()
    assert_allclose(get_context(job).pool.take_rows(np.arange(300)[::-7]).dense, VECTORS[::-7], atol=1e-6)


TEXT_FORMATS = {
    "tuple": lambda v: str(tuple(v.tolist())),
    "PostgreSQL array": lambda v: "{" + ",".join(map(str, v)) + "}",
    "R vector": lambda v: "c" + str(tuple(v.tolist())),
    "array repr": repr,
    "row matrix": lambda v: str(v[None]),
    "one line": lambda v: "[" + " ".join(map(str, v)) + "]",
    "list of NumPy scalars": lambda v: str(list(v)),
    "tensor": lambda v: f"tensor({v.tolist()}, device='cuda:0')",
    "spaces": lambda v: " ".join(map(str, v)),
    "semicolons": lambda v: ";".join(map(str, v)),
}


@pytest.mark.parametrize("text_format", TEXT_FORMATS)
def test_vectors_are_parsed_from_text(text_format):
    opened = open_input(make_frame(map(TEXT_FORMATS[text_format], VECTORS)))
    assert_allclose(opened.source.take_rows(np.arange(300)).dense, VECTORS, atol=1e-6)


@pytest.mark.parametrize("text_format", ["tuple", "row matrix", "one line"])
def test_csv_with_only_a_vector_column_is_read(text_format, tmp_path):
    make_frame(map(TEXT_FORMATS[text_format], VECTORS)).to_csv(tmp_path / "e.csv", index=False)
    assert_allclose(open_input(tmp_path / "e.csv").source.take_rows(np.arange(300)).dense, VECTORS, atol=1e-6)


@pytest.mark.parametrize(
    "truncate",
    [
        lambda v: str(np.tile(v, 100)),
        lambda v: repr(np.tile(v, 100)),
        lambda v: str(v.tolist())[:76] + "...",
        lambda v: str(v.tolist())[:100],
    ],
)
def test_truncated_vectors_raise(truncate):
    with pytest.raises(gs.InputError, match="'e' is truncated"):
        open_input(make_frame(map(truncate, VECTORS)))


def test_single_truncated_vector_is_reported_by_index():
    cells = list(map(str, VECTORS.tolist()))
    cells[3] = cells[3][:50]
    with pytest.raises(gs.InputError, match=r"in row 3 .* complete list"):
        open_input(make_frame(cells))


def test_empty_list_in_text_is_missing():
    opened = open_input(make_frame(["[1.5, 2]", "[]", "[3, 4]"]))
    assert_array_equal(opened.source.take_rows(np.arange(3)).dense, [[1.5, 2], [np.nan] * 2, [3, 4]])


@pytest.mark.parametrize(
    "cells",
    [["(0.5, 1.5]", "(1.5, 2.5]"], ["[0, 10)"], ["(020) 7946"], ["[]"], ["{1}", "{2}", "{}", "{1,2}"]],
)
def test_intervals_phone_numbers_and_sets_are_not_vectors(cells):
    assert open_input(make_frame(cells * 9)).columns.features[0].column_type == "category"


@pytest.mark.parametrize("cells", [["(1,200.50)", "(3,400.25)"], ["(1,200.50)", "7.25"], ["(200)", "(300)"]])
def test_negative_amounts_are_not_vectors(cells):
    assert open_input(make_frame(cells * 9)).columns.features[0].column_type != "embedding"


def test_null_or_empty_list_is_missing():
    opened = open_input(pa.table({"e": [None, [1.0, 2.0], [], [3.0, None]]}))
    assert_array_equal(
        opened.source.take_rows(np.arange(4)).dense, [[np.nan] * 2, [1, 2], [np.nan] * 2, [3, np.nan]]
    )


@pytest.mark.parametrize("row", [0, 250])
def test_ragged_row_is_reported_by_index(row):
    vectors = list(VECTORS)
    vectors[row] = vectors[row][:-1]
    with pytest.raises(gs.InputError, match=f"'e' has 11 numbers in row {row} .* 12 are needed"):
        gs.Job(make_frame(vectors))


def test_embedding_length_is_limited():
    assert get_context(gs.Job(make_frame(np.eye(3, 4096)))).pool.n_columns == 4096
    with pytest.raises(gs.InputError, match="4,097 numbers; the limit is 4,096"):
        gs.Job(make_frame(np.eye(3, 4097)))


def test_item_and_tag_lists_are_excluded():
    table = pa.table({"x": np.sin(range(9)), "items": [[1] * i for i in range(9)], "tags": [["a"]] * 9})
    assert open_input(table).columns.input_names == ["x"]


def test_scaling_preserves_distances():
    vectors = VECTORS * np.geomspace(1, 100, 12, dtype=np.float32)
    features = get_context(gs.Job(make_frame(vectors))).statistics.get_features(np.arange(300))
    ratios = pdist(features) / pdist(vectors)
    assert np.quantile(ratios, 0.99) < 1.25 * np.quantile(ratios, 0.01)


def test_cold_start_finds_small_cluster_of_typical_norm():
    rng = np.random.default_rng(0)
    topics = rng.normal(size=(7, 128))
    is_rare = np.arange(2000) % 100 == 0
    mixtures = np.column_stack([rng.normal(size=(2000, 6)) * ~is_rare[:, None], 6**0.5 * is_rare])
    vectors = mixtures @ topics + 3 * rng.normal(size=(2000, 128))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert all(is_rare[gs.Job(make_frame(vectors), random_state=seed).pick(40)].any() for seed in range(5))
