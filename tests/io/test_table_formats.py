"""Delta Lake tables are read through their log. Other table formats are rejected by name."""

import json
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.utils.errors import InputError


def add(path, **fields):
    return {"add": {"path": quote(path, safe="/=:"), **fields}}


def remove(path):
    return {"remove": {"path": quote(path, safe="/=:")}}


def write_actions(path, *actions):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":
        path.write_text("".join(json.dumps(action) + "\n" for action in actions))
    else:
        pq.write_table(pa.Table.from_struct_array(pa.array(actions)), path)


def write_log(root, version, *actions, suffix="json"):
    write_actions(root / "_delta_log" / f"{version:020}.{suffix}", *actions)


def write_data(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def read_column(paths, name="x"):
    table = open_input(paths).table
    return table.take_cells(np.arange(table.n_rows))[name].to_pylist()


@pytest.fixture
def root(tmp_path):
    """A table with four files, of which `b` and `c` are live and `d` was never committed."""
    root = tmp_path / "table"
    for name, value in zip("abcd", (1.5, 2.5, 3.5, 4.5), strict=True):
        write_data(root / f"{name}.parquet", x=[value])
    write_log(root, 0, {"protocol": {"minReaderVersion": 1}}, add("a.parquet"), add("b.parquet"))
    write_log(root, 1, remove("a.parquet"), add("c.parquet"))
    return root


@pytest.mark.parametrize("path", ["table", ".", "table/*.parquet"])
def test_only_live_files_are_read(root, path):
    assert read_column(root.parent / path) == [2.5, 3.5]


def test_single_superseded_file_is_read_if_named(root):
    assert read_column(root / "a.parquet") == [1.5]


def test_list_of_superseded_files_raises(root):
    with pytest.raises(InputError, match="superseded file of a Delta table"):
        open_input([root / "a.parquet", root / "d.parquet"])


def test_later_commit_is_seen_by_same_process(root):
    read_column(root)
    write_log(root, 2, add("a.parquet"), remove("a.parquet"), remove("b.parquet"))
    assert read_column(root) == [1.5, 3.5]


CHECKPOINTS = {
    "classic": {"checkpoint.parquet": [add("b.parquet"), add("c.parquet"), remove("a.parquet")]},
    "multi-part": {
        "checkpoint.0000000001.0000000002.parquet": [add("b.parquet")],
        "checkpoint.0000000002.0000000002.parquet": [add("c.parquet")],
    },
    "sidecar": {"checkpoint.80a083e8-7026.json": [add("b.parquet"), {"sidecar": {"path": "s.parquet"}}]},
}


@pytest.mark.parametrize("layout", CHECKPOINTS)
def test_checkpoint_replaces_expired_commits(root, layout):
    for path in (root / "_delta_log").iterdir():
        path.unlink()
    for suffix, actions in CHECKPOINTS[layout].items():
        write_log(root, 1, *actions, suffix=suffix)
    write_actions(root / "_delta_log/_sidecars/s.parquet", add("c.parquet"))
    write_log(root, 2, remove("b.parquet"), add("d.parquet"))
    assert read_column(root) == [3.5, 4.5]


def test_incomplete_checkpoint_is_ignored(root):
    write_log(root, 1, add("b.parquet"), suffix="checkpoint.0000000001.0000000002.parquet")
    assert read_column(root) == [2.5, 3.5]


def test_missing_commit_raises(root):
    write_log(root, 3, add("d.parquet"))
    with pytest.raises(InputError, match=r"0002\.json"):
        open_input(root)


def test_missing_live_file_raises(root):
    (root / "c.parquet").unlink()
    with pytest.raises(InputError, match=r"c\.parquet no longer exists"):
        open_input(root)


def test_added_column_is_missing_in_earlier_files(root):
    write_data(root / "d.parquet", x=[4.5], y=[0.5])
    write_log(root, 2, add("d.parquet"))
    assert read_column(root, "y") == [None, None, 0.5]


def test_partitions_are_read_through_log(tmp_path):
    paths = ["city=New%20York/0.parquet", "city=New%20York/1.parquet", "city=Oslo/0.parquet"]
    for index, path in enumerate(paths):
        write_data(tmp_path / path, x=[index + 0.5])
    write_log(tmp_path, 0, {"metaData": {"partitionColumns": ["city"]}}, *map(add, paths[1:]))
    assert read_column(tmp_path, "city") == ["New York", "Oslo"]
    assert read_column(tmp_path / "city=New%20York") == [1.5]


UNSUPPORTED_ACTIONS = {
    "deletion vectors": add("b.parquet", deletionVector={"cardinality": 1}),
    "column mapping": {"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}},
    "random file prefixes": {"metaData": {"partitionColumns": ["city"]}},
    "files outside its directory": add("file:///other/e.parquet"),
    "catalogManaged": {"protocol": {"readerFeatures": ["timestampNtz", "catalogManaged"]}},
}


@pytest.mark.parametrize("feature", UNSUPPORTED_ACTIONS)
def test_unsupported_feature_is_rejected_by_name(root, feature):
    write_log(root, 2, UNSUPPORTED_ACTIONS[feature])
    with pytest.raises(InputError, match=f"Delta table .* uses {feature}"):
        open_input(root)


def test_enabled_but_unused_deletion_vectors_are_accepted(root):
    write_log(root, 2, {"protocol": {"readerFeatures": ["deletionVectors"]}})
    assert read_column(root) == [2.5, 3.5]


MARKERS = {"Iceberg": "metadata/v1.metadata.json", "Hudi": ".hoodie/a.json", "Paimon": "schema/schema-0"}


@pytest.mark.parametrize("path", [".", "data", "data/day=1", "data/day=1/*.parquet"])
@pytest.mark.parametrize("name", MARKERS)
def test_other_table_formats_are_rejected_by_name(tmp_path, name, path):
    for index in range(2):
        write_data(tmp_path / f"data/day=1/{index}.parquet", x=[1.5])
    (marker := tmp_path / MARKERS[name]).parent.mkdir()
    marker.touch()
    with pytest.raises(InputError, match=f"Apache {name} table"):
        open_input(tmp_path / path)
