"""No label is lost if a command is killed or the disk fills up at any of its writes."""

import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
from cli_tools import fill_sheet, read_csv, read_stored_labels, run_subprocess

import gpu_sampling as gs
from gpu_sampling.job.job import get_context

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL and resource limits")

COMMANDS = {
    "first pick": ("pick", "parts.csv", "--job", "job", "--format", "csv", "--seed", "0"),
    "audit": ("pick", "--job", "job", "--format", "csv", "--audit", "-n", "30"),
    "learn": ("learn", "job/sheet-02.csv", "--job", "job"),
    "report": ("report", "--job", "job"),
}

# Files change only by renames, so a kill before each rename covers every possible state on disk.
KILL_SCRIPT = """
import itertools
renames = itertools.count()
def kill_before_rename(event, _):
    if event == "os.rename" and next(renames) == {}:
        os.kill(os.getpid(), 9)
sys.addaudithook(kill_before_rename)
"""


def inject_kill(cli, args, step, monkeypatch):
    """Kill the command before rename number `step`. Return whether it reached that rename."""
    exit_code = run_subprocess(*args, setup_code=KILL_SCRIPT.format(step)).returncode
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0


def inject_disk_full(cli, args, step, monkeypatch):
    """Fail every fsync from call number `step` on. Return whether the command reached that call."""
    calls, original_fsync = itertools.count(), os.fsync

    def fail_fsync(descriptor):
        if next(calls) >= step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original_fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_fsync)
        exit_code = cli.get_exit_code(*args)
    if exit_code != 0:
        assert exit_code == 2
        assert os.strerror(errno.ENOSPC) in cli.err
    assert not list(Path("job").rglob(".partial-*"))
    return next(calls) > step


def read_job_state():
    """Return the labels, the rounds and each sheet's rows, after checking that the files are consistent."""
    job = gs.Job(directory="job")
    sheets = [[int(line["row"]) for line in read_csv(path)] for path in sorted(Path("job").glob("sheet-*"))]
    assert sheets == [batch.rows for batch in get_context(job).state.batches]
    assert job.labels == read_stored_labels()
    return job.labels, job.rounds, sheets


def restore_job():
    shutil.rmtree("job")
    shutil.copytree("before", "job")


@pytest.mark.parametrize("inject_fault", [inject_kill, inject_disk_full])
@pytest.mark.parametrize("command", COMMANDS)
def test_retry_after_fault_gives_same_state(cli, monkeypatch, command, inject_fault):
    args, initial_labels = COMMANDS[command], {}
    Path("job").mkdir()
    if command != "first pick":
        initial_labels = cli.label_round("parts.csv", "--seed", 0)
        fill_sheet(cli.pick_sheet())
    shutil.copytree("job", "before")
    cli(*args)
    expected_labels, expected_rounds, expected_sheets = read_job_state()
    for step in itertools.count():
        restore_job()
        if not inject_fault(cli, args, step, monkeypatch):
            break
        assert initial_labels.items() <= read_stored_labels().items()
        cli(*args)
        labels, rounds, sheets = read_job_state()
        assert labels == expected_labels
        assert rounds == expected_rounds
        # If `pick` failed only after its last write, the retry adds another sheet.
        assert sheets[: len(expected_sheets)] == expected_sheets
        if inject_fault is inject_kill:
            assert len(sheets) == len(expected_sheets)
    assert step >= 3


@pytest.mark.parametrize("command", ["audit", "learn", "report"])
def test_partial_write_loses_no_labels(cli, labels, command):
    fill_sheet(cli.pick_sheet())
    limit_script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    completed = run_subprocess(*COMMANDS[command], setup_code=limit_script)
    assert completed.returncode == 2
    assert "No earlier label is lost" in completed.stderr
    assert "Traceback" not in completed.stderr
    stored_labels, _, _ = read_job_state()
    assert stored_labels == labels
