"""Adding tables to a job's pool."""

import json
import os
import pickle
import stat
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import gpu_sampling as gs
from gpu_sampling.job.job import get_context

X, Y = gs.paper_pool(1500, 2)
OLD_ROWS, NEW_ROWS = slice(1000), slice(1000, None)


def make_frame(rows):
    return pd.DataFrame(X, columns=["a", "b"]).assign(site=np.resize(["north", "south"], len(X)))[rows]


def write_table(path, table):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith("parquet"):
        table.to_parquet(path)
    else:
        table.to_csv(path, index=False)
    return str(path)


def make_memmap(path, values):
    np.save(path, values)
    return np.load(path, mmap_mode="r")


INPUT_FACTORIES = {
    "array": lambda rows, _: X[rows],
    "memmap": lambda rows, name: make_memmap(f"{name}.npy", X[rows]),
    "dask array": lambda rows, _: da.from_array(X[rows], chunks=300),
    "pandas": lambda rows, _: make_frame(rows),
    "shuffled polars": lambda rows, _: pl.from_pandas(make_frame(rows)[["site", "b", "a"]]),
    "dask frame": lambda rows, _: dd.from_pandas(make_frame(rows), npartitions=2),
    "csv": lambda rows, name: write_table(f"{name}/table.csv", make_frame(rows)),
    "parquet with its index": lambda rows, name: write_table(
        f"{name}.parquet", make_frame(rows).rename(index=str)
    ),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_labelled_job(pool, **settings):
    job = gs.Job(pool, random_state=0, **settings)
    job.learn(range(150), Y[:150])
    return job


@pytest.mark.parametrize(
    ("first_format", "second_format", "directory"),
    [
        ("array", "memmap", None),
        ("array", "dask array", "job"),
        ("dask array", "array", None),
        ("pandas", "shuffled polars", "job"),
        ("dask frame", "csv", None),
        ("csv", "csv", "job"),
        ("csv", "dask frame", "job"),
        ("csv", "parquet with its index", "job"),
    ],
)
def test_two_parts_equal_one_table(first_format, second_format, directory):
    data = INPUT_FACTORIES[first_format](OLD_ROWS, "old")
    job = create_labelled_job(data, directory=directory)
    added = job.add(INPUT_FACTORIES[second_format](NEW_ROWS, "new"))
    assert added.part == 1
    assert added.rows == range(1000, 1500)
    assert not added.drifted
    expected = create_labelled_job(X if "array" in first_format else make_frame(slice(None)))
    restored = gs.Job(data, directory="job") if directory else pickle.loads(pickle.dumps(job))
    for actual in (job, restored):
        assert actual.labels == expected.labels
        assert actual.suspects(30).tolist() == expected.suspects(30).tolist()
        assert actual.estimate().flagged == expected.estimate().flagged
    if get_context(job).input.table:
        rows = np.array([1400, 3, 1000, 999])
        cells = get_context(job).input.table.take_cells(rows).to_pandas()
        assert cells["site"].tolist() == make_frame(slice(None))["site"][rows].tolist()
        np.testing.assert_allclose(cells["a"].astype(float), X[rows, 0], rtol=1e-6)


def test_add_keeps_audits_and_withdraws_guarantee(caplog):
    job = create_labelled_job(X[OLD_ROWS])
    rows = job.audit(200)
    job.learn(rows, Y[rows])
    assert job.set_threshold(precision=0.6, guaranteed=True).guaranteed
    job.add(X[NEW_ROWS])
    assert "withdraw" in caplog.text
    assert not job.estimate().guaranteed
    assert job.estimate(part=0).audited == 200
    rows = job.audit(100, part=1)
    job.learn(rows, Y[rows])
    assert rows.min() >= 1000
    for part, true_labels in ((0, Y[OLD_ROWS]), (1, Y[NEW_ROWS]), (None, Y)):
        positives = job.estimate(part=part).positives
        assert positives.low <= true_labels.sum() <= positives.high < 300


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (make_frame(NEW_ROWS).rename(columns={"b": "c"}), "lacks 'b' and adds 'c'"),
        (make_frame(NEW_ROWS).assign(note=1), "adds 'note'"),
        (make_frame(NEW_ROWS).assign(a=["broken", *X[1001:, 0]]), "'broken'"),
        (make_frame(NEW_ROWS)[:0], "no data rows"),
        (X[NEW_ROWS], "has 2"),
        ("absent.csv", "does not exist"),
        ("old.csv", "already, in part 0"),
        (None, "no table"),
    ],
)
def test_rejected_table_leaves_job_unchanged(table, message):
    job = create_labelled_job(write_table("old.csv", make_frame(OLD_ROWS)), directory="job")
    before = Path("job/job.json").read_bytes()
    with pytest.raises(gs.InputError, match=message):
        job.add(table)
    assert Path("job/job.json").read_bytes() == before
    assert job.parts == [range(1000)]
    assert not list(Path("job").glob("parts/*"))


def test_add_rejects_wrong_column_count():
    with pytest.raises(gs.InputError, match="3 columns"):
        gs.Job(X).add(np.ones((5, 3)))


def test_add_rejects_duplicate_frame():
    job = create_labelled_job(make_frame(OLD_ROWS), directory="job")
    job.add(make_frame(NEW_ROWS))
    with pytest.raises(gs.InputError, match="in the job already"):
        gs.Job(make_frame(OLD_ROWS), directory="job").add(make_frame(NEW_ROWS))


@pytest.mark.parametrize("failing_file", ["part-01.parquet", "job.json"])
def test_interrupted_add_loses_no_state(failing_file, monkeypatch):
    job = create_labelled_job(write_table("old.csv", make_frame(OLD_ROWS)), directory="job")
    original_replace = Path.replace

    def interrupt_rename(source, target):
        if target.name == failing_file:
            raise KeyboardInterrupt
        return original_replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_rename)
        job.add(make_frame(NEW_ROWS))
    reopened = gs.Job(directory="job")
    assert reopened.parts == job.parts == [range(1000)]
    assert len(reopened.labels) == 150
    assert reopened.add(make_frame(NEW_ROWS)).part == 1


def test_open_job_detects_changes_to_a_part_added_by_another_job():
    job = create_labelled_job(write_table("old.csv", make_frame(OLD_ROWS)), directory="job")
    gs.Job(directory="job").add(write_table("new.csv", make_frame(NEW_ROWS)))
    job.learn([1400], [0])
    write_table("new.csv", make_frame(NEW_ROWS)[::-1])
    with pytest.raises(gs.InputError, match=r"new\.csv has changed"):
        job.pick(5)


def test_changes_to_added_in_memory_data_are_detected():
    job = create_labelled_job(X[OLD_ROWS])
    added_array = X[NEW_ROWS].copy()
    job.add(added_array)
    added_array.sort(axis=0)
    with pytest.raises(gs.InputError, match="changed since"):
        job.pick(5)


def test_part_inside_pool_directory_can_be_added_and_moved():
    write_table("data/1.csv", make_frame(OLD_ROWS))
    create_labelled_job("data", directory="job").add(write_table("data/2.csv", make_frame(NEW_ROWS)))
    assert get_context(gs.Job(directory="job")).pool.n_rows == 1500
    Path("data").rename("moved")
    assert gs.Job(["moved", "moved/2.csv"], directory="job").parts[1] == range(1000, 1500)


def test_choose_columns_applies_to_all_parts():
    job = create_labelled_job(make_frame(OLD_ROWS))
    job.add(make_frame(NEW_ROWS))
    job.choose_columns(ignore=["site"])
    np.testing.assert_allclose(get_context(job).pool.take_rows(np.array([5, 1200])).dense, X[[5, 1200]])


def test_new_category_is_learned_and_no_longer_drifts(caplog):
    job = create_labelled_job(make_frame(OLD_ROWS))
    added_frame = make_frame(NEW_ROWS).replace("south", "west")
    assert job.add(added_frame).columns == ["site"]
    assert "Part 1 has drifted, in 'site'" in caplog.text
    is_west = (added_frame["site"] == "west").to_numpy()
    job.learn(range(1000, 1040), is_west[:40])
    combined = pd.concat([make_frame(OLD_ROWS), added_frame])
    assert not job.detector.drift(combined).drifted
    assert job.detector.predict(added_frame[is_west]).mean() > 0.9
    assert job.detector.in_range(added_frame[is_west]).mean() > 0.9


def test_series_aligns_by_position_if_part_indexes_overlap():
    job = create_labelled_job(make_frame(OLD_ROWS))
    job.add(make_frame(NEW_ROWS).reset_index(drop=True))
    rows = np.array([1400, 200, np.flatnonzero(Y)[-1]])
    job.learn(rows, pd.Series(Y).iloc[rows])
    assert [job.labels[row] for row in rows] == Y[rows].tolist()
    assert job.index[rows[:2]].tolist() == [400, 200]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_private_part_restricts_job_permissions():
    job = create_labelled_job(write_table("old.csv", make_frame(OLD_ROWS)), directory="job")
    Path("job/job.json").chmod(0o644)
    write_table("new.csv", make_frame(NEW_ROWS))
    Path("new.csv").chmod(0o600)
    job.add("new.csv")
    job.detector.save("detector.npz")
    written = [Path("detector.npz"), Path("job"), *Path("job").rglob("*")]
    assert [path for path in written if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    assert len(json.loads(Path("job/job.json").read_text())["parts"]) == 2


def test_sparse_part_stays_sparse():
    matrix = sparse.random_array((1500, 400), density=0.02, rng=0).tocsr()
    job = create_labelled_job(matrix[OLD_ROWS], directory="job")
    assert not job.add(matrix[NEW_ROWS]).drifted
    reopened = gs.Job(matrix[OLD_ROWS], directory="job")
    assert reopened.suspects(20).tolist() == create_labelled_job(matrix).suspects(20).tolist()
    with pytest.raises(gs.InputError, match="already"):
        reopened.add(matrix[NEW_ROWS])


def make_shops(names, seed):
    """The category column comes first, so that its new outputs move those of the other columns."""
    frame = make_frame(OLD_ROWS).drop(columns="site").sample(frac=1, random_state=seed, ignore_index=True)
    frame.insert(0, "shop", np.resize(names, len(frame)))
    return frame.assign(b=frame["b"].where(frame.index % 50 > 0))


@pytest.mark.parametrize("directory", [None, "job"])
def test_new_categories_are_learned_separately(directory):
    old, new = make_shops(["north", "south"], 0), make_shops(["NORTH", "clean", "south", "fraud"], 1)
    job = gs.Job(old, directory=directory, random_state=0)
    job.learn(range(100), np.zeros(100))
    job.add(new)
    job.learn(range(1000, 1080), new["shop"][:80].to_numpy() == "fraud")
    detector = (gs.Job(old, directory=directory) if directory else job).detector
    flagged = detector.predict(new).groupby(new["shop"]).mean()
    assert flagged["fraud"] > 0.95
    assert flagged.drop("fraud").max() < 0.05


@pytest.mark.parametrize("to_input", [lambda frame, _: frame, lambda frame, name: write_table(name, frame)])
def test_audit_keeps_its_strata_after_new_categories(to_input):
    old = make_shops(["north", "south"], 0)
    pool, y = to_input(old, "old.csv"), old["a"].to_numpy() > 1.5
    job = gs.Job(pool, directory="job", random_state=0)
    job.learn(range(150), y[:150])
    rows = job.audit(60)
    job.learn(rows, y[rows])

    def score_with_audit(context):
        (audit,) = context.state.history.audits
        return audit.strata.scorer.score_on_host(context.pool.take_rows(np.arange(1000)))

    expected = score_with_audit(get_context(job))
    for seed, name in enumerate(["east", "west"], 1):
        job.add(to_input(make_shops(["north", name], seed), f"{name}.csv"))
    assert len(list(Path("job/archives").iterdir())) == 1
    reopened = gs.Job(pool, directory="job")
    np.testing.assert_allclose(score_with_audit(get_context(reopened)), expected, atol=1e-6)
    assert reopened.estimate(part=0).positives.low <= y.sum() <= reopened.estimate(part=0).positives.high


@pytest.mark.parametrize("to_input", [lambda frame: frame, lambda frame: write_table("new.csv", frame)])
@pytest.mark.parametrize("changes", [{"extra": 1}, {"a": ["1.5"] * 499 + ["secret"]}])
def test_rejected_table_leaves_no_file(changes, to_input):
    job = create_labelled_job(write_table("old.csv", make_frame(OLD_ROWS)), directory="job")
    before = set(Path("job").rglob("*"))
    with pytest.raises(gs.InputError):
        job.add(to_input(make_frame(NEW_ROWS).assign(**changes)))
    assert set(Path("job").rglob("*")) == before
