"""A later run deletes the temporary files of a killed process, and never those of a live one."""

import gc
import io
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from cli_tools import HEADER, N_ROWS, make_later_rows, run_subprocess, write_csv

import gpu_sampling as gs
from gpu_sampling.utils.atomic import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and flock")

SAMPLE = ("sample", "parts.csv", "-n", "5", "-o", "out.csv")


@pytest.fixture(autouse=True)
def temporary_directory(cli, tmp_path, monkeypatch):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def list_leftovers():
    gc.collect()
    return [*Path("temporary").iterdir(), *Path().rglob(".partial-*")]


def make_signal_script(number, action="SIG_DFL"):
    """Return code that raises the signal at the first fsync, with `action` inherited for SIGHUP."""
    setup = f"import os, signal; signal.signal(signal.SIGHUP, signal.{action})"
    return f"{setup}\nos.fsync = lambda _: signal.raise_signal({int(number)})"


def test_repeated_sighup_leaves_no_file():
    repeat = "\nimport atexit, weakref; weakref.finalize(os, int); atexit.register(os.fsync, 0)"
    completed = run_subprocess(*SAMPLE, setup_code=make_signal_script(signal.SIGHUP) + repeat)
    assert completed.returncode == 129
    assert not list_leftovers()


def test_sighup_stays_ignored_under_nohup():
    assert run_subprocess(*SAMPLE, setup_code=make_signal_script(signal.SIGHUP, "SIG_IGN")).returncode == 0


@pytest.mark.parametrize(
    "args",
    [
        SAMPLE,
        ("sample", "-", *SAMPLE[2:]),
        ("pick", "parts.csv", "--job", "job"),
        ("pick", "-", "--job", "job"),
    ],
    ids=["output", "pipe", "job cache", "piped job"],
)
def test_next_command_deletes_files_of_killed_command(cli, args):
    with Path("parts.csv").open() as stdin:
        run_subprocess(*args, setup_code=make_signal_script(signal.SIGKILL), stdin=stdin)
    assert list_leftovers()
    cli(*(arg if arg != "-" else "parts.csv" for arg in args))
    assert not list_leftovers()


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGKILL"])
def test_next_call_deletes_parsed_table_of_killed_python_process(name):
    code = f"import gpu_sampling as gs, signal; job = gs.Job('parts.csv'); signal.raise_signal(signal.{name})"
    reset_code = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # nohup ignores it
    subprocess.run([sys.executable, "-c", f"{reset_code}; {code}"], check=False)
    assert list_leftovers()
    gs.sample("parts.csv", 5)
    assert not list_leftovers()


def test_opening_a_job_deletes_parsed_table_of_killed_add(cli, labels):
    write_csv("more.csv", [HEADER, *make_later_rows()])
    kill_script = (
        "sys.addaudithook(lambda e, a: e == 'os.rename' and 'job.json' in a[1] and os.kill(os.getpid(), 9))"
    )
    run_subprocess("add", "more.csv", "--job", "job", setup_code=kill_script)
    assert Path("job/cache/part-1").exists()
    gs.Job(directory="job")
    assert not Path("job/cache/part-1").exists()


def test_files_of_live_process_are_kept():
    job = gs.Job("parts.csv", random_state=0)
    with write_atomically("mine.csv"):
        expected = list_leftovers()
        for path in expected:
            os.utime(path, (0, 0))
        assert run_subprocess(*SAMPLE).returncode == 0
        assert sorted(list_leftovers()) == sorted(expected)
    assert len(job.pick(5)) == 5


@pytest.mark.parametrize("name", ["gpu-sampling-demo.csv", "gpu-sampling-202701081200.csv", ".partial-notes"])
def test_user_file_with_similar_name_is_kept(cli, temporary_directory, name):
    (path := temporary_directory / name).touch()
    os.utime(path, (0, 0))
    cli(*SAMPLE)
    assert path.exists()


@pytest.mark.parametrize("is_old", [True, False])
def test_partial_file_of_earlier_release_is_deleted_once_old(cli, is_old):
    (path := Path(".partial-0123456789ab.csv")).touch()
    os.utime(path, (0, 0) if is_old else None)
    cli(*SAMPLE)
    assert path.exists() != is_old


def test_renamed_table_replaces_its_parsed_copy(cli, labels):
    expected = sorted(Path("job/cache").glob("parsed-*"))
    job = gs.Job(Path("parts.csv").rename("renamed.csv"), directory="job")
    assert sorted(Path("job/cache").glob("parsed-*")) == expected
    assert job.detector.predict("renamed.csv").shape == (N_ROWS,)


@pytest.mark.parametrize(("command", "content"), [("pick", "x\n"), ("add", "x\n1\n2\n")])
def test_refused_piped_table_is_deleted(cli, monkeypatch, command, content):
    if command == "add":
        cli.pick_sheet("parts.csv")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    cli.expect_error(command, "-", "--job", "job")
    assert not list(Path("job").rglob("standard-input*"))


@pytest.mark.parametrize(
    "args",
    [(*SAMPLE, "--encoding", "cp1252"), ("simulate", "parts.csv", "--label", "site")],
    ids=["transcoded copy", "simulation"],
)
def test_next_command_deletes_directories_of_command_killed_while_parsing(cli, args):
    kill_script = "import pyarrow as pa; pa.ipc.new_file = lambda *_: os.kill(os.getpid(), 9)"
    run_subprocess(*args, setup_code=kill_script)
    assert list_leftovers()
    cli(*SAMPLE)
    assert not list_leftovers()
