"""Values that a library would round, wrap around or fail to select are read exactly."""

import datetime
import json

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_sampling as gs
from gpu_sampling.io.arrow import normalize_array
from gpu_sampling.preprocessing.inputs import open_input


def read_cells(data, name, rows):
    return open_input(data).table.take_cells(np.array(rows))[name].to_pylist()


def write_json(path, rows):
    path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@pytest.mark.parametrize(
    "values",
    [[2**64 - 1, 7], [2**63 + 1, -7], [10**30 + 1, 7], [-(2**63) - 1, 7], [2**53 + 1, 0.5], [1e300, 0.5]],
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "nest"),
    [("a", lambda v: v), ("a.b.c", lambda v: {"b": {"c": v}}), ("a", lambda v: [{"b": [v]}])],
    ids=["top level", "in an object", "in a list"],
)
def test_large_json_numbers_are_exact(tmp_path, suffix, values, name, nest):
    path = write_json(tmp_path / f"a.{suffix}", [{"x": 0.5, "a": nest(value)} for value in values])
    assert str(values[0]) in str(read_cells(path, name, [0]))


@pytest.mark.parametrize("other", [5, None])
def test_adjacent_unsigned_ids_are_distinct_categories(tmp_path, other):
    ids = [2**64 - 1, other, *(2**64 - 1 - i % 40 for i in range(400))]
    path = write_json(tmp_path / "a.jsonl", [{"account": value} for value in ids])
    assert len(open_input(path).columns.features[0].categories) == 41


def test_int96_timestamps_do_not_wrap_around(tmp_path):
    times = [datetime.datetime(9999, 12, 31, 23, 59, 59), datetime.datetime(1, 1, 1)]
    table = pa.table({"x": [0.5, 1.5], "until": times, "history": [times, times]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_cells(tmp_path / "a.parquet", "until", [0, 1]) == times
    assert read_cells(tmp_path / "a.parquet", "history", [0]) == [times]


STRINGS = pa.array(["a", None, "longer than twelve bytes", "b"], pa.string_view())
LISTS = [["a"], None, [], ["longer than twelve bytes", None]]
RUNS = pa.RunEndEncodedArray.from_arrays([1, 3, 4], STRINGS[:3])
ARRAYS = {
    "binary view": STRINGS.cast(pa.binary_view()),
    "list of views": pa.array(LISTS, pa.list_(pa.string_view())),
    "fixed-size list of views": pa.FixedSizeListArray.from_arrays(STRINGS, 1),
    "list view": pa.array(LISTS, pa.list_view(pa.string())),
    "large list view of views": pa.array(LISTS, pa.large_list_view(pa.string_view())),
    "overlapping list view": pa.ListViewArray.from_arrays([2, 0, 1, 0], [2] * 4, [0.5, 1.5, 2.5, 3.5]),
    "struct of views": pa.StructArray.from_arrays([STRINGS], ["a"], mask=pa.array([True, False] * 2)),
    "map of views": pa.array([{"a": "b"}, None, {}, {"c": None}], pa.map_(STRINGS.type, STRINGS.type)),
    "list of dictionaries": pa.ListArray.from_arrays(
        range(5), pa.DictionaryArray.from_arrays([2, 0, None, 0], STRINGS)
    ),
    "runs of views": RUNS,
    "runs of numbers": pa.RunEndEncodedArray.from_arrays([1, 3, 4], [0.5, None, 1.5]),
    "struct of runs": pa.StructArray.from_arrays([RUNS], ["a"]),
    "extension of views": pa.ExtensionArray.from_storage(pa.json_(STRINGS.type), STRINGS),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_views_and_runs_are_read_from_frames_and_feather(tmp_path, name):
    table = pa.table({"x": [0.5, 1.5, 2.5, 3.5], "a": ARRAYS[name]})
    with pa.ipc.new_file(tmp_path / "a.feather", table.schema) as writer:
        writer.write_table(table)
    for data in (table, tmp_path / "a.feather"):
        assert read_cells(data, "a", [3, 2, 1, 0]) == ARRAYS[name].to_pylist()[::-1]


@pytest.mark.parametrize("rows", [slice(1, 3), slice(2, 4), slice(0)], ids=str)
@pytest.mark.parametrize("name", ARRAYS)
def test_slices_of_views_and_runs_keep_their_values(name, rows):
    assert normalize_array(ARRAYS[name][rows]).to_pylist() == ARRAYS[name].to_pylist()[rows]


def test_polars_feather_with_string_lists_is_sampled(tmp_path):
    pl.DataFrame({"x": [0.5, 1.5, 2.5, 3.5], "tags": LISTS}).write_ipc(tmp_path / "a.feather")
    assert read_cells(tmp_path / "a.feather", "tags", [3, 0]) == [LISTS[3], LISTS[0]]
    assert len(gs.sample(tmp_path / "a.feather", 2)) == 2
