"""A long job appends its commits to a log tail, and loses none of them."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpu_sampling as gs
from gpu_sampling.job import store
from gpu_sampling.job.job import get_context
from gpu_sampling.job.label_log import LabelEntry
from gpu_sampling.job.labels_file import format_labels, update_labels
from gpu_sampling.job.state import JobState, RowIdentities

X = np.random.default_rng(0).standard_normal((3000, 3))

# It prints each row once its label is committed. A small tail limit makes it rewrite job.json often.
WRITER_SCRIPT = """
import sys
import gpu_sampling as gs
from gpu_sampling.job import store
store._MAX_TAIL_FRACTION = 0.03
job = gs.Job("pool.npy", directory="job")
for row in range(int(sys.argv[1]), 3000):
    job.learn([row], [0])
    print(row, flush=True)
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """It has no positive label, so `learn` trains nothing."""
    monkeypatch.chdir(tmp_path)
    np.save("pool.npy", X)
    job = gs.Job("pool.npy", random_state=0, directory="job")
    job.learn(range(600), [0] * 600)
    return job


def get_tail_path():
    return Path("job", json.loads(Path("job/job.json").read_bytes())["log_tail"])


def read_state(directory="job"):
    return get_context(gs.Job("pool.npy", directory=directory)).state


def test_short_job_has_no_tail(job):
    gs.Job("pool.npy", directory="short").learn(range(100), [0] * 100)
    assert not list(Path("short").glob("log-tail-*"))


def test_commits_leave_job_file_unchanged_and_are_read_back(job):
    content = Path("job/job.json").read_bytes()
    job.learn(job.pick(5), [1, 0, 0, None, 1], kinds=["a", None, None, None, "b"], by="Ada")
    job.learn(job.audit(20)[:10], [0] * 10)
    assert Path("job/job.json").read_bytes() == content
    assert read_state() == get_context(job).state


def test_labels_file_is_current_after_each_commit(job):
    job.learn([700, 3], [0, 1], kinds=[None, "a"])
    assert Path("job/labels.csv").read_bytes() == format_labels(read_state())


def test_change_that_no_line_expresses_rewrites_job_file(job):
    job.learn([700], [0])
    with get_context(job).store.transaction() as transaction:
        transaction.state = replace(transaction.state, target_recall=0.9)
    assert get_tail_path().read_bytes() == b""
    assert read_state() == transaction.state


def test_long_tail_is_merged_and_deleted(job):
    first_path = get_tail_path()
    for start in range(600, 1000, 100):
        job.learn(range(start, start + 100), [0] * 100)
    assert list(Path("job").glob("log-tail-*")) == [get_tail_path()] != [first_path]
    assert len(read_state().labels) == 1000


def test_open_jobs_see_each_others_commits(job):
    jobs = job, gs.Job(directory="job")
    for row in range(600, 606):
        jobs[row % 2].learn([row], [0])
        assert row in jobs[1 - row % 2].labels


def test_reader_retries_if_tail_is_merged_between_its_reads(job, monkeypatch):
    reader, read_bytes, tail_name = gs.Job(directory="job"), Path.read_bytes, get_tail_path().name
    job.learn([700], [0])

    def merge_before_read(path):
        if path.name == tail_name:
            monkeypatch.setattr(Path, "read_bytes", read_bytes)
            monkeypatch.setattr(store, "_MAX_TAIL_FRACTION", 0)
            job.learn([701], [0])
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", merge_before_read)
    assert reader.labels.keys() >= {700, 701}


@pytest.mark.parametrize("copy_function", [shutil.copy, os.link])
def test_copy_is_complete_and_independent(job, copy_function):
    job.learn([700], [0])
    shutil.copytree("job", "copy", copy_function=copy_function)
    expected = read_state()
    job.learn([701], [0])
    assert read_state("copy") == expected


@pytest.mark.parametrize("written_length", [1, 9, 100, -1, "zeroed"])
def test_torn_last_line_is_ignored_and_replaced(job, written_length):
    job.learn([700], [0])
    path, expected = get_tail_path(), read_state()
    tail, labels_text = path.read_bytes(), Path("job/labels.csv").read_bytes()
    job.learn([701], [0])
    line = path.read_bytes()[len(tail) :]
    path.write_bytes(tail + (bytes(50) + line[50:] if written_length == "zeroed" else line[:written_length]))
    Path("job/labels.csv").write_bytes(labels_text)
    assert read_state() == expected
    gs.Job(directory="job").learn([702], [0])
    assert list(read_state().labels)[600:] == [700, 702]


def test_labels_file_is_repaired_after_crash_that_follows_append(job):
    labels_text = Path("job/labels.csv").read_bytes()
    job.learn([700], [0])
    Path("job/labels.csv").write_bytes(labels_text)
    state = read_state()
    assert Path("job/labels.csv").read_bytes() == format_labels(state) != labels_text


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda lines: [lines[0].replace(b"false", b"true "), *lines[1:]], "log tail at byte 0"),
        (lambda lines: lines[1:], "log tail at byte 0"),
        (lambda lines: lines[:-1], "differs from the job's log at row 702"),
    ],
    ids=["edited", "first line deleted", "truncated"],
)
def test_corrupt_tail_is_rejected(job, corrupt, message):
    for row in range(700, 703):
        job.learn([row], [0])
    path = get_tail_path()
    path.write_bytes(b"".join(corrupt(path.read_bytes().splitlines(keepends=True))))
    with pytest.raises(gs.InputError, match=message):
        read_state()


def test_missing_tail_is_rejected(job):
    get_tail_path().unlink()
    with pytest.raises(gs.InputError, match=r"log-tail-\w+ is missing"):
        read_state()


def test_tail_is_no_more_readable_than_table(job):
    Path("pool.npy").chmod(0o600)
    reopened, paths = gs.Job(directory="job"), [get_tail_path()]
    assert stat.S_IMODE(paths[0].stat().st_mode) == 0o600
    reopened.learn(range(600, 1000), [0] * 400)
    reopened.learn([1000], [0])
    assert get_tail_path() not in paths
    assert stat.S_IMODE(get_tail_path().stat().st_mode) == 0o600


@pytest.mark.parametrize("n_commits", [3, 14, 29])
def test_killed_writer_loses_no_acknowledged_label(job, n_commits):
    command = [sys.executable, "-c", WRITER_SCRIPT, "600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        rows = [int(process.stdout.readline()) for _ in range(n_commits)]
        for _ in range(n_commits):  # read while it writes, so that the kill lands inside a later commit
            assert job.labels.keys() >= set(rows)
        process.send_signal(signal.SIGKILL)
        rows += map(int, process.stdout)
    state = read_state()
    assert state.labels.keys() >= set(rows)
    assert Path("job/labels.csv").read_bytes() == format_labels(state)


ENTRIES = st.builds(
    LabelEntry,
    row=st.sampled_from([1, 2, 10, 11]),
    label=st.sampled_from([True, False, None]),
    subclass=st.sampled_from([None, "Wear", "wear", "a,b", "x\n10,1"]),
    annotator=st.sampled_from([None, "Ada", "Bo"]),
    action=st.sampled_from(["label", "label", "dispute", "undo"]),
)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(ENTRIES, min_size=4, max_size=12))
def test_incremental_state_equals_rebuilt_state(entries):
    identities = RowIdentities("id", rows={row: (f"r{row}", f"h{row}") for row in range(12)})
    old = JobState("a", 0, log=[LabelEntry(5, False)], identities=identities)
    for entry in entries:
        new = replace(old, log=[*old.log, entry])
        assert repr(new.index) == repr(JobState("a", 0, log=new.log).index)  # including the order
        assert repr(old.index) == repr(JobState("a", 0, log=old.log).index)
        assert update_labels(format_labels(old), old, new) == format_labels(new)
        old = new
