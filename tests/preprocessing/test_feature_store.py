"""The feature store returns an entry only while it is intact and its inputs are unchanged."""

import gc
import shutil
import stat
import zlib

import numpy as np
import pytest

from gpu_sampling.preprocessing.feature_store import FeatureStore, PartitionedEntry, compute_key
from gpu_sampling.preprocessing.inputs import open_input


@pytest.fixture
def store(tmp_path):
    return FeatureStore(tmp_path / "cache")


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def write_entry(store, name="rows", key="key", partitions=("0", "1"), sources=()):
    entry = PartitionedEntry(store, name, key, sources)
    store.reset_entries([entry])
    for partition in partitions:
        with entry.write_partition(partition) as path:
            path.write_text(partition)
    entry.commit_partitions({"row_count": 2}, partitions)
    return entry


def test_key_depends_on_each_input_and_its_boundaries():
    inputs = [(b"ab", b"c"), (b"a", b"bc"), (b"abc",), ("abc",), ({"a": 1},), ({"a": 2},)]
    assert len({compute_key(*arguments) for arguments in inputs}) == len(inputs)


def test_state_is_loaded_by_another_store(store):
    store.save_state("model", "key", {"weights": np.arange(3.0)}, ())
    state = FeatureStore(store.directory).load_state("model", "key")
    assert list(state) == ["weights"]
    assert state["weights"].tolist() == [0, 1, 2]


def test_new_key_replaces_state(store):
    store.save_state("model", "old", {"value": 1}, ())
    assert store.load_state("model", "new") is None
    store.save_state("model", "new", {"value": 2}, ())
    assert store.load_state("model", "old") is None
    assert list_names(store.directory) == ["model.npz"]


@pytest.mark.parametrize("size", [0, 100, -20])
def test_truncated_state_is_not_loaded(store, size):
    store.save_state("model", "key", {"weights": np.arange(99.0)}, ())
    path = store.directory / "model.npz"
    path.write_bytes(path.read_bytes()[:size])
    assert store.load_state("model", "key") is None


def test_deleted_directory_is_created_again(store):
    store.save_state("model", "key", {"value": 1}, ())
    shutil.rmtree(store.directory)
    assert store.load_state("model", "key") is None
    store.save_state("model", "key", {"value": 1}, ())
    assert store.load_state("model", "key") == {"value": 1}


def test_failed_save_is_ignored(store):
    store.directory.write_text("not a directory")
    store.save_state("model", "key", {"value": 1}, ())
    assert store.load_state("model", "key") is None


def test_partitioned_entry_is_loaded_only_with_its_key(store):
    assert write_entry(store).load_metadata() == {"row_count": 2}
    assert PartitionedEntry(store, "rows", "other", ()).load_metadata() is None


@pytest.mark.parametrize("name", ["rows-1.arrow", "rows.json"])
@pytest.mark.parametrize("content", [None, "", "[]"])
def test_corrupt_partitioned_entry_is_not_loaded(store, name, content):
    entry = write_entry(store)
    if content is None:
        (store.directory / name).unlink()
    else:
        (store.directory / name).write_text(content)
    assert entry.load_metadata() is None


def test_reset_deletes_only_partitions_of_its_entries(store):
    write_entry(store, "rows-1")
    other = write_entry(store, "rows-10", partitions=["0"])
    write_entry(store, "rows-1", "new", partitions=["2"])
    assert list_names(store.directory) == ["rows-1-2.arrow", "rows-1.json", "rows-10-0.arrow", "rows-10.json"]
    assert other.load_metadata() is not None


def test_entries_are_no_more_readable_than_their_source(store, tmp_path):
    source = tmp_path / "table.csv"
    source.touch(0o600)
    store.save_state("model", "key", {"value": 1}, [source])
    write_entry(store, sources=[source])
    assert stat.S_IMODE(store.directory.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in store.directory.iterdir()} == {0o600}


def test_temporary_store_is_private_and_deleted_with_its_last_reference():
    entry = write_entry(FeatureStore())
    directory = entry.store.directory
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    del entry
    gc.collect()
    assert not directory.exists()


@pytest.mark.parametrize("suffixes", [[".arrow"], ["-at-2.arrow", ".json"]], ids=["format 1", "format 2"])
def test_parsed_files_of_earlier_releases_are_replaced(store, tmp_path, suffixes):
    path = tmp_path / "a.csv"
    path.write_text("x\n1\n2\n")
    name = f"parsed-0-{zlib.crc32(b'a.csv'):08x}"
    store.directory.mkdir()
    for suffix in suffixes:
        (store.directory / f"{name}{suffix}").write_text('{"tables": [], "check": 0}')
    assert open_input(path, cache=store.directory).table.n_rows == 2
    assert list_names(store.directory) == ["parsed-0-0-0.arrow", "parsed-0.json"]
