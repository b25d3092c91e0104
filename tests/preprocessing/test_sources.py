"""Frames, Parquet, .npy files and directories as row sources, and the parsed-file cache."""

import decimal
import gc
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.io.readers import delimited
from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.utils.errors import InputError

X = np.random.default_rng(0).normal(size=(400_000, 3)).astype(np.float32)
X[5, 1], X[7, 2] = np.nan, -np.inf
FRAME = pd.DataFrame(X, columns=list("abc"))


def read_features(opened):
    partitions = opened.source.make_partitions(1000)
    return np.concatenate([batch.dense for partition in partitions for batch in partition.read_chunks()])


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    (directory / "shards").mkdir()
    for i, rows in enumerate(np.array_split(np.arange(len(X)), 12)):
        FRAME.iloc[rows].to_parquet(
            directory / "shards" / f"part.{i}.parquet", index=False, row_group_size=9000
        )
    (directory / "shards" / "_SUCCESS").touch()
    np.save(directory / "X.npy", X)
    np.save(directory / "swapped.npy", np.asfortranarray(X.astype(">f4")))
    pl.DataFrame(X.astype(float), list("abc")).write_csv(directory / "X.csv")
    frames = {"pandas": FRAME, "polars": pl.from_pandas(FRAME), "nullable": FRAME.astype("Float32")}
    return frames | {"mixed": FRAME.astype({"a": float})} | {path.name: path for path in directory.iterdir()}


@pytest.mark.parametrize(
    "input_format", ["pandas", "polars", "nullable", "mixed", "shards", "X.npy", "swapped.npy", "X.csv"]
)
def test_every_input_format_yields_same_matrix(inputs, input_format):
    opened = open_input(inputs[input_format])
    rows = np.array([399_999, 5, 200_000, 5, 7, 0])
    assert opened.source.dtype == (np.float64 if input_format in ("mixed", "X.csv") else np.float32)
    np.testing.assert_array_equal(read_features(opened), X)
    np.testing.assert_array_equal(opened.source.take_rows(rows).dense, X[rows])
    np.testing.assert_array_equal(opened.table.take_cells(rows)[0].cast("float32"), X[rows, 0])
    np.testing.assert_array_equal(
        pa.Table.from_batches(opened.table.iter_batches())[0].cast("float32"), X[:, 0]
    )
    assert opened.source.take_rows(rows[:0]).shape == (0, 3)
    assert opened.table.take_cells(rows[:0]).shape == (0, 3)


@pytest.mark.parametrize("input_format", ["shards", "X.npy", "X.csv"])
def test_file_partitions_have_small_pickles_and_are_thread_safe(inputs, input_format):
    opened = open_input(inputs[input_format])
    pickles = [pickle.dumps(partition) for partition in opened.source.make_partitions(1000)]
    assert len(pickles) > 1
    assert max(map(len, pickles)) < 2000
    partitions = [pickle.loads(partition) for partition in pickles] * 2
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda partition: list(partition.read_chunks()), partitions))
    for partition, batches in zip(partitions, results, strict=True):
        rows = FeatureBatch.concatenate_batches(batches).dense
        np.testing.assert_array_equal(rows, X[partition.start : partition.start + len(rows)])


def test_numeric_frame_is_not_copied_and_keeps_index():
    frame = FRAME.set_axis(np.arange(len(X))[::-1])
    opened = open_input(frame)
    assert np.shares_memory(
        next(opened.source.make_partitions(1000)[0].read_chunks()).dense, frame["a"].to_numpy()
    )
    assert opened.index is frame.index


class FakeCudfFrame:
    """The subset of cuDF that is used. It records the cell count of each device-to-host transfer."""

    columns = property(lambda self: self.frame.columns)
    dtypes = property(lambda self: self.frame.dtypes)
    shape = property(lambda self: self.frame.shape)
    iloc = property(lambda self: self)

    def __init__(self, frame, transfer_sizes):
        self.frame, self.transfer_sizes = frame, transfer_sizes

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, cells):
        return FakeCudfFrame(self.frame.iloc[cells], self.transfer_sizes)

    def astype(self, dtype):
        return FakeCudfFrame(self.frame.astype(dtype), self.transfer_sizes)

    def to_cupy(self, na_value):
        return self.frame.to_numpy(na_value=na_value)

    def to_arrow(self, preserve_index):
        self.transfer_sizes.append(self.frame.size)
        return pa.Table.from_pandas(self.frame, preserve_index=preserve_index)


def test_numeric_cudf_frame_stays_on_device():
    frame = pd.concat([FRAME] * 10, ignore_index=True).assign(id=lambda frame: frame.index)
    transfer_sizes = []
    opened = open_input(FakeCudfFrame(frame, transfer_sizes))
    assert opened.table.take_cells([3_999_999, 5])["id"].to_pylist() == [3_999_999, 5]
    np.testing.assert_array_equal(opened.source.take_rows(np.arange(len(X), 2 * len(X))).dense, X)
    assert sum(transfer_sizes) < frame.size / 10
    np.testing.assert_array_equal(pa.Table.from_batches(opened.table.iter_batches())["id"], frame.index)


def test_arrays_and_files_import_only_required_packages(inputs, tmp_path):
    (tmp_path / "a.csv").write_text("x,group\n1.5,a\n?,b\n")
    script = f"""
import sys, numpy as np
from gpu_sampling.preprocessing.inputs import open_input
X = np.ones((3, 2))
assert open_input(X).source is X
assert "pyarrow" not in sys.modules
from gpu_sampling.io.writers import write_rows
for path in {[str(tmp_path / "a.csv"), str(inputs["shards"])]}:
    opened = open_input(path)
    opened.source.take_rows(np.arange(2))
    write_rows(None, [({{"row": np.arange(2)}}, opened.table.take_cells([0, 1]))])
assert not {{"pandas", "sklearn", "scipy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_corrupt_shard_is_named_in_error(tmp_path):
    for name in ("good", "bad"):
        FRAME.head(5000).to_parquet(tmp_path / f"{name}.parquet")
    opened = open_input(tmp_path)
    content = (tmp_path / "bad.parquet").read_bytes()
    (tmp_path / "bad.parquet").write_bytes(content[:4] + b"\xff" * 200 + content[204:])
    with pytest.raises(InputError, match=r"bad\.parquet cannot be read"):
        read_features(opened)
    (tmp_path / "bad.parquet").write_bytes(content[:-9])
    with pytest.raises(InputError, match=r"bad\.parquet cannot be read"):
        open_input(tmp_path)


def test_invalid_file_sets_are_rejected(tmp_path):
    with pytest.raises(InputError, match="has no CSV"):
        open_input(tmp_path)
    (path := tmp_path / "a.csv").write_text("x,y\n1,5\n")
    (tmp_path / "b.csv").write_text("x,z\n1,5\n")
    np.save(tmp_path / "_objects.npy", np.array([[print]]))
    cases = [
        (tmp_path, "b.csv .* lacks 'y' and adds 'z'"),
        ([path, path], "given twice"),
        (tmp_path / "_objects.npy", "Python objects"),
        (tmp_path / "c.csv", "does not exist"),
    ]
    for data, message in cases:
        with pytest.raises(InputError, match=message):
            open_input(data)


def test_hive_partition_directories_add_column(tmp_path):
    pq.write_to_dataset(pa.table({"x": [0.5, 1.5], "site": ["a b", "c"]}), tmp_path, partition_cols=["site"])
    opened = open_input(tmp_path)
    assert read_features(opened).tolist() == [[0.5, 1, 0], [1.5, 0, 1]]
    assert opened.table.take_cells(np.arange(2))["site"].to_pylist() == ["a b", "c"]


def test_shards_may_have_different_column_types(tmp_path):
    shards = [[2**60 + 1, 4], [0.5, None], [None, None], [decimal.Decimal("1.1")] * 2, ["7", "NA"]]
    for i, values in enumerate(shards):
        pq.write_table(pa.table({"x": values, "tags": [[1], []]}), tmp_path / f"{i}.parquet")
    opened = open_input(tmp_path, features=["x"])
    np.testing.assert_array_equal(
        read_features(opened)[:, 0], [2.0**60, 4, 0.5, np.nan, np.nan, np.nan, 1.1, 1.1, 7, np.nan]
    )
    assert opened.table.take_cells([0]).to_pylist() == [{"x": str(2**60 + 1), "tags": [1]}]


def test_text_is_parsed_again_only_when_source_or_cache_changes(tmp_path, monkeypatch):
    reader = Mock(wraps=delimited.read_delimited)
    monkeypatch.setattr(delimited, "read_delimited", reader)
    path, cache = tmp_path / "a.csv", tmp_path / "cache"

    def assert_opens(expected, n_parses):
        assert read_features(open_input(path, cache=cache)).tolist() == expected
        assert reader.call_count == n_parses

    path.write_text("x\n1\n")
    assert_opens([[1]], 1)
    assert_opens([[1]], 1)
    path.write_text("x\n22\n")
    assert_opens([[22]], 2)
    for n_parses, cached_path in enumerate(sorted(cache.iterdir()), 3):
        cached_path.write_bytes(cached_path.read_bytes()[:-20])
        assert_opens([[22]], n_parses)
    assert reader.call_count == 4


def test_temporary_cache_is_deleted_with_last_reference(tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    (tmp_path / "a.csv").write_text("x\n1\n")
    (partition,) = open_input(tmp_path / "a.csv").source.make_partitions(1000)
    gc.collect()
    assert next(partition.read_chunks()).dense.tolist() == [[1]]
    del partition
    gc.collect()
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize("rows_per_chunk", [40_000, 7001])
def test_numeric_frame_supports_scans_and_row_lookups(rows_per_chunk):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40_000, 70)).astype(np.float32).astype(np.float64)
    X[:, 1], X[:, 2], X[::9, 3] = np.rint(9 * X[:, 1]), X[:, 2] > 0, np.nan
    types = {1: pa.int16(), 2: pa.bool_(), 4: pa.float32()}
    columns = [pa.array(x, from_pandas=True).cast(types.get(j, pa.float64())) for j, x in enumerate(X.T)]
    table = pa.Table.from_batches(pa.table(columns, [f"x{j}" for j in range(70)]).to_batches(rows_per_chunk))
    source = open_input(table, ignore=["x5"]).source
    rows = rng.integers(len(X), size=500)
    chunks = [
        batch.dense for partition in source.make_partitions(69 * 30_000) for batch in partition.read_chunks()
    ]
    np.testing.assert_array_equal(np.concatenate(chunks), np.delete(X, 5, axis=1))
    np.testing.assert_array_equal(source.take_rows(rows).dense, np.delete(X[rows], 5, axis=1))
    assert source.take_rows(rows[:0]).shape == (0, 69)
