"""`JobStore.transaction` is the only writer of a job's state, and every read sees the latest state."""

import json
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import filelock
import pytest
from cli_tools import HEADER, fill_sheet, make_later_rows, make_table_rows, write_csv
from numpy.testing import assert_array_equal

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.job.job import get_context
from gpu_sampling.job.state import SheetMetadata
from gpu_sampling.job.store import JobStore

X, Y = gs.paper_pool(1500)
PICK = ["pick", "--job", "job", "--format", "csv"]
PUBLIC_METHODS = {
    "pick",
    "learn",
    "suspects",
    "audit",
    "estimate",
    "get_review_status",
    "plan_audit",
    "workload",
    "set_threshold",
    "add",
    "review_kinds",
    "choose_columns",
    "describe",
    "import_labels",
    "export_labels",
    "export_onnx",
}
PUBLIC_PROPERTIES = {"detector", "labels", "disputes", "rounds", "kinds", "parts", "index", "id_column"}

WRITER_SCRIPT = """
import gpu_sampling as gs
X, y = gs.paper_pool(1500)
job = gs.Job(X, directory="job")
job.learn(range(300), y[:300], kinds=["outlier"] * 300, by="Ada")
job.learn([0], [1 - y[0]], by="Bo")
job.add(X[:100] + 0.5)
rows = job.audit(30, part=0)
job.learn(rows, y[rows])
"""
READERS = {
    "labels": lambda job: job.labels,
    "disputes": lambda job: job.disputes,
    "rounds": lambda job: job.rounds,
    "kinds": lambda job: job.kinds,
    "parts": lambda job: job.parts,
    "describe": lambda job: job.describe(),
    "detector": lambda job: job.detector.decision_function(X[:50]).tolist(),
    "estimate": lambda job: job.estimate().to_json(),
    "get_review_status": lambda job: job.get_review_status().to_json(),
    "workload": lambda job: job.workload().to_json(),
    "plan_audit": lambda job: job.plan_audit([50]).to_json(),
    "suspects": lambda job: job.suspects(5).tolist(),
    "review_kinds": lambda job: job.review_kinds().to_json(),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv("parts.csv", [HEADER, *make_table_rows()])


@pytest.fixture
def io_counts(monkeypatch):
    """The number of file lock acquisitions, and of reads of job.json."""
    io_counts = Counter()
    acquire, read_bytes = filelock.FileLock.acquire, Path.read_bytes

    def count_lock(lock, *args, **kwargs):
        io_counts["locks"] += 1
        return acquire(lock, *args, **kwargs)

    def count_read(path):
        if path.name == "job.json":
            io_counts["reads"] += 1
        return read_bytes(path)

    monkeypatch.setattr(filelock.FileLock, "acquire", count_lock)
    monkeypatch.setattr(Path, "read_bytes", count_read)
    return io_counts


def test_job_has_only_its_documented_attributes():
    names = {name for name in dir(gs.Job(X, directory="job")) if not name.startswith("_")}
    assert names == PUBLIC_METHODS | PUBLIC_PROPERTIES


def test_pick_takes_each_lock_once_and_reads_once(io_counts):
    job = gs.Job(X, directory="job")
    io_counts.clear()
    job.pick(5)
    assert io_counts == {"locks": 2, "reads": 1}


def test_pick_command_has_bounded_locks_and_reads(io_counts):
    assert main([*PICK, "parts.csv"]) == 0
    io_counts.clear()
    assert main(PICK) == 0
    assert 0 < io_counts["locks"] <= 5
    assert 0 < io_counts["reads"] <= 4


def test_reading_an_unchanged_job_takes_no_lock_and_reads_no_file(io_counts):
    job = gs.Job(X, random_state=0, directory="job")
    job.learn(range(300), Y[:300])
    io_counts.clear()
    for read in READERS.values():
        read(job)
    assert io_counts.total() == 0


def test_open_job_sees_the_writes_of_another_process():
    jobs = {name: gs.Job(X, random_state=0, directory="job") for name in READERS}
    before = {name: read(jobs[name]) for name, read in READERS.items()}
    subprocess.run([sys.executable, "-c", WRITER_SCRIPT], check=True)
    reopened = gs.Job(X, directory="job")
    for name, read in READERS.items():
        expected = read(reopened)
        assert expected != before[name], name
        assert read(jobs[name]) == expected, name


def test_snapshot_pins_the_state_until_it_ends():
    job, other_job = gs.Job(X, directory="job"), gs.Job(X, directory="job")
    with get_context(job).hold_snapshot():
        other_job.learn(range(300), Y[:300])
        assert job.estimate().confirmed == 0
    assert job.estimate().confirmed == Y[:300].sum()


def test_state_files_are_replaced_only_inside_a_transaction(monkeypatch):
    open_transactions, writes = [], set()
    transaction, replace_file = JobStore.transaction, Path.replace

    @contextmanager
    def track_transaction(store, *args, **kwargs):
        open_transactions.append(store)
        try:
            with transaction(store, *args, **kwargs) as result:
                yield result
        finally:
            open_transactions.pop()

    def track_write(path, target):
        name = "archives" if target.parent.name == "archives" else target.name
        if name in ("job.json", "labels.csv", "sheets.json", "archives"):
            writes.add((name, bool(open_transactions)))
        return replace_file(path, target)

    monkeypatch.setattr(JobStore, "transaction", track_transaction)
    monkeypatch.setattr(Path, "replace", track_write)
    write_csv("more.csv", [HEADER, *make_later_rows(50)])
    assert main([*PICK, "parts.csv"]) == 0
    fill_sheet(Path("job/sheet-01.csv"))
    assert main(["learn", "job/sheet-01.csv", "--job", "job"]) == 0
    Path("job/labels.csv").unlink()
    assert main([*PICK, "--audit", "--ignore", "speed"]) == 0
    assert main(["add", "more.csv", "--job", "job"]) == 0
    assert main(["report", "--job", "job", "--flags", "5"]) == 0
    shutil.copytree(Path(__file__).parents[1] / "formats" / "version_1", "format_1")
    gs.Job(directory="format_1/job")
    assert writes == {(name, True) for name in ("job.json", "labels.csv", "sheets.json", "archives")}


def test_only_the_store_encodes_state_files_or_locks_them():
    root = Path(gs.__file__).parent
    for name in ("encode_job(", "encode_sheet_metadata(", "format_labels(", "FileLock("):
        callers = {
            path.relative_to(root).as_posix()
            for path in root.rglob("*.py")
            if name in path.read_text("utf-8").replace(f"def {name}", "")
        }
        assert callers - {"job/labels_file.py"} == {"job/store.py"}, name


@pytest.mark.parametrize("directory", [None, "job"])
def test_failed_transaction_commits_nothing(directory):
    store = get_context(gs.Job(X, random_state=0, directory=directory)).store
    rollbacks = []
    with pytest.raises(ZeroDivisionError), store.transaction() as transaction:
        transaction.state = replace(transaction.state, seed=1)
        transaction.sheet_metadata = SheetMetadata(("fraud", "fine"))
        transaction.on_rollback.append(lambda: rollbacks.append(True))
        raise ZeroDivisionError
    assert store.read_snapshot().state.seed == 0
    assert store.read_sheet_metadata() == SheetMetadata()
    assert rollbacks == [True]


def test_nested_transaction_raises():
    store = get_context(gs.Job(X)).store
    with store.transaction(), pytest.raises(RuntimeError, match="nested"), store.transaction():
        pass


def test_reads_do_not_wait_for_locks_and_writes_time_out():
    job = gs.Job(X, directory="job")
    other_store = get_context(gs.Job(X, directory="job")).store
    get_context(job).store.lock_timeout_seconds = 0.01
    with other_store.lock_commands(), other_store.transaction():
        assert job.estimate().confirmed == 0
    for lock in (other_store.lock_commands, other_store.transaction):
        with lock(), pytest.raises(gs.InputError, match="Another command"):
            job.learn([1], [1])
    assert job.labels == {}


@pytest.mark.parametrize(
    "concurrent_command",
    [lambda job: job.pick(3), lambda job: job.set_threshold(flags=5), lambda job: job.add(X[:50] + 0.5)],
    ids=["batches", "threshold", "config"],
)
@pytest.mark.parametrize(
    "command", [lambda job: job.audit(5), lambda job: job.learn([400], [0])], ids=["audit", "learn"]
)
def test_commit_on_stale_state_raises_and_saves_nothing(command, concurrent_command, monkeypatch):
    def read_files():
        return {path: path.read_bytes() for path in Path("job").rglob("*") if path.is_file()}

    job = gs.Job(X, random_state=0, directory="job")
    job.learn(range(300), Y[:300])
    job.suspects(1)  # stores the scores, which are derived data and no part of a commit
    store = get_context(job).store
    stale_version = store._stat_job_file()
    concurrent_command(gs.Job(X, directory="job"))
    expected = read_files()
    # A network file system may answer a stat from its cache.
    monkeypatch.setattr(store, "_stat_job_file", lambda: stale_version)
    with pytest.raises(gs.InputError, match="Another command changed the job"):
        command(job)
    assert read_files() == expected
    command(job)  # the failed transaction reloaded the state, so a retry succeeds
    assert read_files() != expected


def test_job_stays_readable_after_its_directory_is_deleted():
    job = gs.Job(X, directory="job")
    job.learn([1], [1])
    shutil.rmtree("job")
    assert job.labels == {1: True}
    with pytest.raises(gs.InputError, match="cannot be read"):
        job.learn([2], [0])


def test_replaced_job_raises():
    job = gs.Job(X, directory="job")
    shutil.rmtree("job")
    gs.Job(X, directory="job")
    with pytest.raises(gs.InputError, match="another job"):
        job.estimate()


def test_unpickled_in_memory_job_is_independent():
    job = gs.Job(X, random_state=0)
    job.learn(range(300), Y[:300])
    unpickled = pickle.loads(pickle.dumps(job))
    assert_array_equal(unpickled.suspects(5), job.suspects(5))
    unpickled.learn([400], [0])
    assert len(unpickled.labels) == 301
    assert len(job.labels) == 300


def test_job_files_have_the_released_keys():
    assert main([*PICK, "parts.csv"]) == 0
    gs.Job(directory="job").learn([1], [1])
    record = json.loads(Path("job/job.json").read_bytes())
    sample_record = json.loads(
        (Path(__file__).parents[1] / "formats/version_2/table/job/job.json").read_bytes()
    )
    assert record["version"] == 3
    assert [key for key in record if key != "identities"] == list(sample_record)
    assert list(record["parts"][0]) == list(sample_record["parts"][0])
    for key in ("batches", "rounds", "log"):
        assert list(record[key]) == list(sample_record[key])
    assert json.loads(Path("job/sheets.json").read_bytes()) == {"words": None, "pending": None}
