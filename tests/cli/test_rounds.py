"""`pick` and `learn`, and the job directory that they share."""

import json
import os
import shutil
from pathlib import Path

import openpyxl
import pytest
from cli_tools import (
    HEADER,
    IS_RARE,
    N_ROWS,
    fill_sheet,
    read_csv,
    read_files,
    read_stored_labels,
    run_subprocess,
    write_csv,
)

import gpu_sampling as gs
from gpu_sampling.job.job import get_context
from gpu_sampling.sheets import writing

LEARN = ("learn", "job/sheet-01.csv", "--job", "job")


def test_sheet_rows_match_python_api(cli, labels):
    job = gs.Job("parts.csv", random_state=0)
    assert job.pick(40).tolist() == list(labels)
    job.learn(list(labels), list(labels.values()))
    second_labels = cli.label_round()
    assert job.pick(20).tolist() == list(second_labels)
    assert read_stored_labels() == labels | second_labels


def test_default_sheet_is_workbook_with_class_names(cli):
    sheet = cli("pick", "parts.csv", "--job", "job", "-n", 2, "--positive", "hot", "--negative", "fine")
    assert Path(sheet) == Path("job/sheet-01.xlsx")
    assert "600 rows, 4 features" in cli.err
    assert "'part id' (an ID)" in cli.err
    workbook = openpyxl.load_workbook(sheet)
    assert [cell.value for cell in workbook.active[1]] == ["row", "label", "kind", *HEADER, "job"]
    workbook.active["B2"], workbook.active["B3"] = "HOT", "fine"
    workbook.save(sheet)
    cli("learn", sheet, "--job", "job")
    assert read_stored_labels() == {workbook.active["A2"].value: 1, workbook.active["A3"].value: 0}
    assert "use 'hot'" in cli.expect_error("pick", "--job", "job", "--positive", "fine", "--negative", "hot")


def test_learn_is_idempotent(cli, labels):
    before = read_files("job")
    assert cli(*LEARN).startswith("No new labels")
    assert read_files("job") == before


def test_outdated_sheet_cannot_revert_correction(cli, labels):
    row = list(labels)[2]
    fill_sheet(
        "job/sheet-01.csv",
        lambda index: int(not IS_RARE[index] if index == row else IS_RARE[index]),
        output_path="fixed.csv",
    )
    assert "--correct" in cli.expect_error("learn", "fixed.csv", "--job", "job")
    assert read_stored_labels() == labels
    assert "1 corrected" in cli("learn", "fixed.csv", "--job", "job", "--correct")
    assert "Cell B4" in cli.expect_error(*LEARN)
    assert read_stored_labels() == labels | {row: 1 - labels[row]}


def test_incomplete_sheet_can_be_finished_after_next_pick(cli):
    sheet = cli.pick_sheet("parts.csv", "-n", 10)
    first_row = int(read_csv(sheet)[0]["row"])
    fill_sheet(sheet, lambda row: 0 if row == first_row else "")
    cli(*LEARN)
    assert read_stored_labels() == {first_row: 0}
    assert "9 on sheet 1" in cli.err
    later_labels = cli.label_round()
    answers = fill_sheet(sheet, lambda row: 0)
    cli(*LEARN)
    assert read_stored_labels() == answers | later_labels
    assert len(read_stored_labels()) == 30


def test_unqueried_rows_require_any_row_flag(cli, labels):
    row = min(set(range(N_ROWS)) - set(labels))
    write_csv("external.csv", [["row", "label"], [row, "yes"]])
    assert "Cell A2" in cli.expect_error("learn", "external.csv", "--job", "job")
    cli("learn", "external.csv", "--job", "job", "--any-row")
    assert read_stored_labels() == labels | {row: 1}


def test_sheet_from_other_job_is_rejected(cli, labels):
    cli("pick", "parts.csv", "--job", "other", "--seed", 0)
    assert "another job" in cli.expect_error("learn", "job/sheet-01.csv", "--job", "other")
    assert read_stored_labels("other") == {}


def test_pick_never_overwrites_file(cli, labels):
    shutil.copy("job/sheet-01.csv", "job/sheet-02.csv")
    assert Path(cli.pick_sheet()).name == "sheet-02-2.csv"
    assert Path("job/sheet-02.csv").read_bytes() == Path("job/sheet-01.csv").read_bytes()


def test_moved_sheet_is_not_exported_again(cli):
    Path(cli.pick_sheet("parts.csv")).rename("sent.csv")
    moved_rows = fill_sheet("sent.csv").keys()
    new_rows = fill_sheet(cli.pick_sheet()).keys()
    assert not moved_rows & new_rows


def test_interrupted_audit_is_not_returned_as_round(cli, labels, monkeypatch):
    def raise_interrupt(table):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(writing, "_encode_csv", raise_interrupt)
        assert cli.get_exit_code("pick", "--job", "job", "--audit", "--format", "csv") == 130
    assert Path(cli.pick_sheet()).name == "sheet-03.csv"
    assert len(read_csv("job/sheet-02-audit.csv")) == 100
    assert "sheet-02-audit.csv" in cli.err


def test_exhausted_pool_rejects_pick_and_reports_exact_count(cli):
    assert len(cli.label_round("parts.csv", "-n", 1000)) == N_ROWS
    assert "No row is left" in cli.expect_error("pick", "--job", "job")
    assert "No row is left" in cli.expect_error("pick", "--job", "job", "--audit")
    assert json.loads(cli("report", "--job", "job", "--json"))["positives"]["value"] == IS_RARE.sum()


def test_concurrent_command_is_rejected(cli, labels):
    with get_context(gs.Job(directory="job")).hold_command_lock():
        for args in (LEARN, ("pick", "--job", "job"), ("report", "--job", "job")):
            assert "Another command" in cli.expect_error(*args)
    cli(*LEARN)


def test_lock_is_held_while_sheet_is_written(cli, labels, monkeypatch):
    concurrent_runs, encode_csv = [], writing._encode_csv

    def learn_then_encode(table):
        concurrent_runs.append(run_subprocess(*LEARN))
        return encode_csv(table)

    monkeypatch.setattr(writing, "_encode_csv", learn_then_encode)
    cli.pick_sheet()
    (completed,) = concurrent_runs
    assert completed.returncode == 2
    assert "Another command" in completed.stderr


@pytest.mark.parametrize("moved_names", [["job"], ["job", "parts.csv"]])
def test_moved_job_directory_opens(cli, labels, moved_names):
    Path("other/directory").mkdir(parents=True)
    for name in moved_names:
        Path(name).rename(f"other/directory/{name}")
    sheet = cli("pick", "--job", "other/directory/job", "--format", "csv")
    assert not fill_sheet(sheet).keys() & labels.keys()
    assert read_stored_labels("other/directory/job") == labels


@pytest.mark.parametrize("command", [LEARN, ["pick", "--job", "job"]], ids=["learn", "pick"])
def test_moved_table_path_is_required_once(cli, labels, command):
    Path("parts.csv").rename("renamed.csv")
    assert "--table" in cli.expect_error(*command)
    cli(*command, "--table", "renamed.csv")
    cli.pick_sheet()


def test_table_change_is_detected_with_same_size_and_mtime(cli, labels):
    path = Path("parts.csv")
    stat_result, original = path.stat(), path.read_bytes()
    header, *lines = original.splitlines(keepends=True)
    path.write_bytes(b"".join([header, *reversed(lines)]))
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    cli.pick_sheet()
    assert "has changed" in cli.err
    assert read_stored_labels() == {N_ROWS - 1 - row: label for row, label in labels.items()}


@pytest.mark.parametrize("flags", [("--seed", 1), ("--missing", "0")])
def test_settings_cannot_change_after_creation(cli, labels, flags):
    assert "cannot change" in cli.expect_error("pick", "parts.csv", "--job", "job", *flags)


def test_invalid_job_directories_are_rejected(cli):
    assert "no job" in cli.expect_error("report", "--job", "typo")
    assert "not a job directory" in cli.expect_error("pick", "parts.csv", "--job", ".")
    assert "cannot be created" in cli.expect_error("pick", "other.csv", "--job", "parts.csv")
    assert "inside the pool's directory" in cli.expect_error("pick", ".", "--job", "job")
    assert [path.name for path in Path().iterdir()] == ["parts.csv"]


def test_failed_first_pick_leaves_directory_usable(cli):
    assert "'hat'" in cli.expect_error("pick", "parts.csv", "--job", "job", "--ignore", "hat")
    cli.pick_sheet("parts.csv", "--ignore", "heat")


@pytest.mark.parametrize("name", ["job.json", "labels.csv", "sheets.json"])
def test_corrupted_job_file_is_named_in_error(cli, labels, name):
    path = Path("job", name)
    original = path.read_bytes()
    without_last_line = original[: original.rfind(b"\n", 0, -1) + 1]
    for corrupted in (
        b"",
        original[: len(original) // 2],
        original[:-3],
        without_last_line,
        b"[1]",
        b"{}",
        b"\xff\0",
    ):
        path.write_bytes(corrupted)
        assert name in cli.expect_error("pick", "--job", "job")
        assert path.read_bytes() == corrupted


def test_edited_or_newer_job_file_is_rejected(cli, labels):
    path = Path("job/job.json")
    record = json.loads(path.read_text())
    for change, message in (({"batches": []}, "damaged"), ({"version": 4}, "Upgrade")):
        path.write_text(json.dumps(record | change))
        assert message in cli.expect_error(*LEARN)


@pytest.mark.parametrize("content", [None, "row,label\n"])
def test_missing_or_empty_labels_file_is_rewritten(cli, labels, content):
    if content is None:
        Path("job/labels.csv").unlink()
    else:
        Path("job/labels.csv").write_text(content)
    assert cli(*LEARN).startswith("No new labels")
    assert "written again" in cli.err
    assert read_stored_labels() == labels


def test_edited_labels_file_is_rejected_but_can_be_imported(cli, labels):
    row = max(labels)
    edited = labels | {row: 1 - labels[row]}
    write_csv("job/labels.csv", [["row", "label"], *edited.items()])
    assert f"at row {row}" in cli.expect_error("report", "--job", "job")
    Path("job/labels.csv").rename("edited.csv")
    assert "1 corrected" in cli("learn", "edited.csv", "--job", "job", "--correct")
    assert read_stored_labels() == edited


def test_corrupted_cache_is_rebuilt(cli, labels):
    shutil.copytree("job", "copy")
    for path in Path("job/cache").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert read_csv(cli.pick_sheet()) == read_csv(cli("pick", "--job", "copy", "--format", "csv"))
