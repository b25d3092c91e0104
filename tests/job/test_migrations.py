"""A job in an earlier format is migrated in one atomic rename."""

import itertools
import json
import lzma
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cli_tools import run_subprocess, write_csv

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.job.directory import JobDirectory
from gpu_sampling.job.job import get_context
from gpu_sampling.job.store import JobStore

FORMAT_1_SAMPLE = Path(__file__).parents[1] / "formats" / "version_1"
JOB_RECORD = json.loads((FORMAT_1_SAMPLE / "job" / "job.json").read_text())
LABELS = dict(np.loadtxt(FORMAT_1_SAMPLE / "job" / "labels.csv", int, delimiter=",", skiprows=1).tolist())
KILL_SCRIPT = """
import itertools
renames = itertools.count()
def kill_before_rename(event, _):
    if event == "os.rename" and next(renames) == {}:
        os.kill(os.getpid(), 9)
sys.addaudithook(kill_before_rename)
"""


@pytest.fixture
def job_directory(tmp_path):
    return Path(shutil.copytree(FORMAT_1_SAMPLE, tmp_path / "copy"), "job")


def read_state(job_directory):
    job = gs.Job(directory=job_directory)
    return job.labels, job.rounds, [batch.rows for batch in get_context(job).state.batches], job.estimate()


def test_migration_preserves_audit_design_and_labels_file(job_directory):
    expected = read_state(job_directory)
    assert json.loads((job_directory / "job.json").read_text())["version"] == 3
    expected_content = (FORMAT_1_SAMPLE / "job" / "labels.csv").read_bytes()
    assert (job_directory / "labels.csv").read_bytes() == expected_content
    assert read_state(job_directory) == expected
    assert expected[0] == LABELS
    (audit,) = get_context(gs.Job(directory=job_directory)).state.history.audits
    assert audit.strata.edges.tolist() == JOB_RECORD["batches"][2]["audit"]["edges"]
    assert audit.ineligible_rows == JOB_RECORD["batches"][0]["rows"] + JOB_RECORD["batches"][1]["rows"]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_kill_before_any_rename_loses_no_state(job_directory, tmp_path):
    expected, sheet_path = read_state(job_directory), tmp_path / "blank.csv"
    write_csv(sheet_path, [["row", "label"]])
    for rename_index in itertools.count():
        job_copy = Path(shutil.copytree(FORMAT_1_SAMPLE, tmp_path / str(rename_index)), "job")
        result = run_subprocess(
            "learn", sheet_path, "--job", job_copy, setup_code=KILL_SCRIPT.format(rename_index)
        )
        assert read_state(job_copy) == expected
        if result.returncode == 0:
            break
    assert rename_index >= 3


def test_format_1_sheet_is_imported(job_directory, tmp_path):
    row = JOB_RECORD["batches"][0]["rows"][0]
    write_csv(
        tmp_path / "old.csv", [["row", "label", "job"], [row, 1 - LABELS[row], f"job-{JOB_RECORD['id']}"]]
    )
    assert main(["learn", str(tmp_path / "old.csv"), "--job", str(job_directory), "--correct"]) == 0
    assert gs.Job(directory=job_directory).labels == LABELS | {row: 1 - LABELS[row]}


def test_labels_missing_from_rounds_become_a_new_round(job_directory):
    new_rows = sorted(set(range(300)) - set(LABELS))[:3]
    write_csv(
        job_directory / "labels.csv",
        [["row", "label"], *LABELS.items(), *zip(new_rows, [1, 0, 0], strict=True)],
    )
    last_round = gs.Job(directory=job_directory).rounds[-1]
    assert last_round.number == 4
    assert last_round.labelled == 3
    assert last_round.found == 1
    assert last_round.total_labelled == 48


def test_failed_open_leaves_job_file_unchanged(job_directory):
    (job_directory.parent / "table.csv").write_text("a,b,kind\n1,2,x\n")
    with pytest.raises(gs.InputError, match="has changed"):
        gs.Job(directory=job_directory)
    assert json.loads((job_directory / "job.json").read_text()) == JOB_RECORD


READ_ONLY_SCRIPT = """
import gpu_sampling as gs
job = gs.Job(directory="job")
print(len(job.labels), job.estimate().audited)
try:
    job.learn([0], [not job.labels.get(0)])
except gs.InputError as error:
    print(error)
"""


def copy_sample_job(name, destination):
    root = Path(shutil.copytree(FORMAT_1_SAMPLE.parent / name, destination))
    for compressed in list(root.rglob("*.xz")):
        compressed.with_suffix("").write_bytes(lzma.decompress(compressed.read_bytes()))
    return root


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("name", ["version_1", "version_2/table"])
def test_read_only_job_is_readable(name, tmp_path):
    command = [sys.executable, "-c", READ_ONLY_SCRIPT]
    if os.geteuid() == 0:  # root ignores file modes unless it drops this capability
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv when run as root")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override", *command]
    root = copy_sample_job(name, tmp_path / "read_only")
    paths = sorted(root.rglob("*"))
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    output = subprocess.check_output(command, cwd=root, text=True)
    writable = gs.Job(directory=copy_sample_job(name, tmp_path / "writable") / "job")
    assert output.splitlines()[0] == f"{len(writable.labels)} {writable.estimate().audited}"
    assert "cannot be written" in output
    assert sorted(root.rglob("*")) == paths


def test_first_write_saves_a_format_2_job_as_format_3(tmp_path):
    directory = copy_sample_job("version_2/table", tmp_path / "copy") / "job"
    before = json.loads((directory / "job.json").read_bytes())
    store = JobStore(JobDirectory(directory))
    assert store.read_snapshot().state.labels
    assert json.loads((directory / "job.json").read_bytes())["version"] == 2
    with store.transaction() as transaction:
        transaction.state = replace(transaction.state)
    after = json.loads((directory / "job.json").read_bytes())
    assert after["version"] == 3
    for key in before.keys() - {"version", "crc32"}:
        assert after[key] == before[key], key


def test_upgrade_is_reported_once(job_directory, caplog):
    gs.Job(directory=job_directory).pick(5)
    gs.Job(directory=job_directory).pick(5)
    assert caplog.text.count("upgraded from format 1 to 3") == 1
