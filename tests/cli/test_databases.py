"""Jobs, detectors and commands read a database through a snapshot."""

import copy
import gc
import os
import pickle
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_tools import IS_RARE, N_ROWS, parse_csv, read_csv
from postgresql_server import PASSWORD, execute_statements

import gpu_sampling as gs
from gpu_sampling.job.job import get_context

QUERY = "select * from parts"
OLD_ROWS, NEW_ROWS = f"{QUERY} where rowid <= 400", f"{QUERY} where rowid > 400"


@pytest.fixture(autouse=True)
def frame(cli, sql_drivers):
    """The rows of parts.csv, which are also the table `parts` in shop.db."""
    frame = pd.read_csv("parts.csv").replace(-0.0, 0.0)  # SQLite has no negative zero
    with closing(sqlite3.connect("shop.db")) as connection:
        frame.to_sql("parts", connection, index=False)
    return frame


def change_database():
    with closing(sqlite3.connect("shop.db")) as connection, connection:
        connection.execute("delete from parts where rowid % 3 = 0")


def read_ids(job):
    context = get_context(job)
    return context.input.table.take_cells(np.arange(context.pool.n_rows))["part id"].to_pylist()


def make_trained_job(X, **settings):
    job = gs.Job(X, random_state=0, **settings)
    job.learn(range(100), IS_RARE[:100])
    return job


@pytest.mark.parametrize("alter_database", [change_database, Path("shop.db").unlink])
@pytest.mark.parametrize("X", ["query", "path"])
def test_same_call_resumes_without_database(frame, alter_database, X):
    def open_job():
        return gs.Job(
            gs.SqlSource("sqlite:///shop.db", QUERY) if X == "query" else "shop.db", directory="job"
        )

    open_job()
    alter_database()
    assert read_ids(open_job()) == frame["part id"].tolist()


def test_moved_job_resumes_without_source(frame):
    gs.Job(gs.SqlSource("shop.db", QUERY), directory="job")
    Path("shop.db").unlink()
    assert read_ids(gs.Job(directory=Path("job").rename("moved"))) == frame["part id"].tolist()


def test_different_query_is_refused_by_name():
    gs.Job(gs.SqlSource("shop.db", OLD_ROWS), directory="job")
    with pytest.raises(gs.InputError, match=r"rowid <= 400.*rowid > 400.*`add`"):
        gs.Job(gs.SqlSource("shop.db", NEW_ROWS), directory="job")


@pytest.mark.parametrize("first", ["parts.csv", "shop.db"])
def test_different_database_is_refused(first):
    gs.Job(first, directory="job")
    with pytest.raises(gs.InputError, match=r"other\.db"):
        gs.Job("sqlite:///other.db", directory="job")


def test_rejected_job_keeps_no_snapshot():
    with pytest.raises(gs.InputError, match="absent"):
        gs.Job("shop.db", directory="job", features=["absent"])
    assert not list(Path().rglob("*.parquet"))


@pytest.mark.parametrize("directory", [None, "job"])
def test_added_query_is_read_once(frame, directory):
    job = make_trained_job(gs.SqlSource("shop.db", OLD_ROWS), directory=directory)
    assert job.add(gs.SqlSource("shop.db", NEW_ROWS)).rows == range(400, N_ROWS)
    change_database()
    job = gs.Job(gs.SqlSource("shop.db", OLD_ROWS), directory=directory) if directory else copy.copy(job)
    gc.collect()
    job.choose_columns(ignore=["noise"])  # reopens every part
    assert read_ids(job) == frame["part id"].tolist()


def test_query_added_twice_is_rejected(frame):
    job = make_trained_job(gs.SqlSource("shop.db", OLD_ROWS), directory="job")
    job.add(gs.SqlSource("shop.db", NEW_ROWS))
    with pytest.raises(gs.InputError, match="already"):
        job.add(gs.SqlSource("shop.db", NEW_ROWS))
    assert read_ids(gs.Job(directory="job")) == frame["part id"].tolist()


def test_rejected_addition_keeps_no_snapshot():
    job = make_trained_job("parts.csv", directory="job")
    with pytest.raises(gs.InputError, match="lacks"):
        job.add(gs.SqlSource("shop.db", "select heat from parts"))
    assert not list(Path().rglob("*.parquet"))


@pytest.mark.parametrize("method", ["decision_function", "predict", "predict_proba", "in_range", "explain"])
def test_detector_scores_query_like_frame(frame, method):
    score_rows = getattr(make_trained_job(frame).detector, method)
    np.testing.assert_array_equal(score_rows(gs.SqlSource("shop.db", QUERY)), score_rows(frame))


def test_each_use_of_a_source_runs_its_query(frame):
    detector, source = make_trained_job(frame).detector, gs.SqlSource("shop.db", QUERY)
    assert not detector.drift(source).drifted
    change_database()
    assert len(detector.predict(source)) == N_ROWS * 2 // 3


def test_snapshots_are_deleted_with_their_job(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    job = make_trained_job(gs.SqlSource("shop.db", OLD_ROWS))
    job.add(gs.SqlSource("shop.db", NEW_ROWS))
    job.detector.predict(gs.SqlSource("shop.db", QUERY))
    gc.collect()
    assert len(list(Path().rglob("query-*"))) == 2
    del job
    gc.collect()
    assert not list(Path().rglob("query-*"))


def test_grid_keeps_its_snapshot(frame):
    grid = gs.Grid(gs.SqlSource("shop.db", QUERY))
    change_database()
    gc.collect()
    expected = gs.sample(frame, 9, random_state=0).indices
    np.testing.assert_array_equal(grid.sample(9, random_state=0).indices, expected)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644], ids=oct)
def test_snapshots_have_mode_of_sqlite_file(mode):
    Path("shop.db").chmod(mode)
    previous_umask = os.umask(0o022)
    try:
        job = make_trained_job(gs.SqlSource("shop.db", OLD_ROWS), directory="job")
        job.add(gs.SqlSource("shop.db", NEW_ROWS))
    finally:
        os.umask(previous_umask)
    assert [path.stat().st_mode & 0o777 for path in Path("job").rglob("query-*")] == [mode, mode]


@pytest.mark.parametrize("table", [["shop.db"], ["sqlite:///shop.db", "--query", f"{QUERY};"]])
@pytest.mark.parametrize(
    "args", [["sample", "-n", 5], ["simulate", "--label", "site", "--runs", 1, "--budget", 10]]
)
def test_command_reads_database_like_file(cli, frame, table, args):
    frame.to_parquet("parts.parquet")
    assert cli(*args, *table) == cli(*args, "parts.parquet")


@pytest.mark.parametrize("table", [["shop.db"], ["--table", "shop.db"]])
def test_pick_creates_and_resumes_job(cli, table):
    cli.label_round(*table, "--query", OLD_ROWS)
    Path("shop.db").unlink()
    assert len(read_csv(cli.pick_sheet(*table, "--query", OLD_ROWS))) == 20
    assert "`add`" in cli.expect_error("pick", *table, "--query", NEW_ROWS, "--job", "job")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["pick", "--query", QUERY, "--job", "job"], "exactly one database"),
        (["sample", "parts.csv", "--query", QUERY, "-n", 1], "not a database"),
        (["sample", "postgresql://127.0.0.1/shop", "-n", 1], "with --query"),
        (["sample", "shop.db", "-n", 1, "-o", "shop.db", "--force"], "is an input"),
        (["add", "shop.db", "--job", "job"], "no job"),
    ],
)
def test_invalid_arguments_name_the_cause(cli, args, message):
    assert message in cli.expect_error(*args)


@pytest.mark.parametrize(
    "uri", ["postgresql://ada:Kv3@Mn8@127.0.0.1/shop", "host=127.0.0.1 password='Kv3 Mn8'"]
)
@pytest.mark.parametrize(
    "args",
    [[], ["info"], ["sample", "parts.csv", "-n"], ["sample", "-n", 1, "parts.csv"], ["report", "--job"]],
)
def test_misplaced_uri_is_redacted(cli, uri, args):
    message = cli.expect_error(*args, uri)
    assert "Kv3" not in message
    assert "Mn8" not in message


def test_postgresql_job_has_no_password_and_scores_exact_ids(cli, frame, postgresql_uri):
    rows = ", ".join(f"({2**60 + i}, {row.heat}, {row.speed})" for i, row in enumerate(frame.itertuples()))
    execute_statements(postgresql_uri, f"create table readings (reading_id, heat, speed) as values {rows}")
    query, outputs = "select * from readings where reading_id {} 1152921504606847376 order by 1", []
    cli.label_round(postgresql_uri, "--query", query.format("<"), "--seed", 0)
    outputs.append(cli.out + cli.err)
    for args in (
        ["add", postgresql_uri, "--query", query.format(">=")],
        ["report", "--table", postgresql_uri],
    ):
        outputs.append(cli(*args, "--job", "job") + cli.err)
    scores = cli("score", "job/detector.npz", postgresql_uri, "--query", "table readings")
    assert [int(line["reading_id"]) for line in parse_csv(scores)] == list(range(2**60, 2**60 + N_ROWS))
    files = [path for path in Path("job").rglob("*") if path.is_file()]
    job = gs.Job(gs.SqlSource(postgresql_uri.replace(PASSWORD, "wrong"), query.format("<")), directory="job")
    assert PASSWORD not in "".join([*outputs, cli.err])
    assert not [path for path in files if PASSWORD.encode() in path.read_bytes()]
    assert b"wrong" not in pickle.dumps(job)
    assert {path.stat().st_mode & 0o077 for path in files} == {0}


def test_labels_are_imported_from_query(cli):
    gs.Job("parts.csv", directory="job")
    cli(
        "import-labels",
        "shop.db",
        "--query",
        'select "part id", heat > 4 as label from parts limit 50',
        "--job",
        "job",
    )
    assert gs.Job(directory="job").labels == dict(enumerate(IS_RARE[:50]))


def test_sigterm_stops_endless_sqlite_query_and_leaves_nothing():
    query = "with recursive r(i) as (select 1 union all select i + 1 from r) select max(i) from r"
    command = [sys.executable, "-m", "gpu_sampling", "pick", "shop.db", "--query", query, "--job", "job"]
    with subprocess.Popen(command) as process:
        try:
            descriptors = Path(f"/proc/{process.pid}/fd")
            while not (any(Path().glob("job/.partial-*")) and has_open_database(descriptors)):
                assert process.poll() is None
                time.sleep(0.05)
            process.terminate()
            assert process.wait(30) == 143
        finally:
            process.kill()
    assert sorted(path.name for path in Path().iterdir()) == ["parts.csv", "shop.db"]


def has_open_database(descriptors):
    return any(os.path.realpath(path).endswith("shop.db") for path in descriptors.iterdir())
