"""Importing sheets that were sorted, edited or exported by a lost job, and sheets of duplicate rows."""

from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from cli_tools import (
    HEADER,
    IS_RARE,
    N_ROWS,
    fill_sheet,
    make_table_rows,
    read_csv,
    read_stored_labels,
    write_csv,
)

import gpu_sampling as gs


@pytest.fixture
def sheet(cli):
    """The lines of a labelled sheet, and its labels by row."""
    path = cli.pick_sheet("parts.csv", "--seed", 0)
    answers = fill_sheet(path)
    return read_csv(path), answers


def write_returned_sheet(lines):
    """Write `lines` as a sheet, and return the arguments that import it."""
    write_csv("returned.csv", [lines[0], *(line.values() for line in lines)])
    return "learn", "returned.csv", "--job", "job"


EDITS = {
    "none": lambda line: line,
    "rounded": lambda line: line | {name: f"{float(line[name]):.2f}" for name in HEADER[2:]},
    "decimal commas": lambda line: line | {name: line[name].replace(".", ",") for name in HEADER[2:]},
    "a column rewritten": lambda line: line | {"site": "?", "note": "seen"},
    "columns deleted": lambda line: {name: line[name] for name in ("label", "heat", "row")},
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_sort_is_rejected_only_if_row_column_is_misaligned(cli, sheet, edit):
    lines, answers = sheet
    ordered = [edit(line) for line in sorted(lines, key=lambda line: line["heat"])]
    misaligned = [line | {"row": original["row"]} for line, original in zip(ordered, lines, strict=True)]
    assert "sorted without its `row`" in cli.expect_error(*write_returned_sheet(misaligned))
    assert read_stored_labels() == {}
    cli(*write_returned_sheet(ordered))
    assert read_stored_labels() == answers


def test_swapped_workbook_lines_are_rejected(cli):
    path = cli("pick", "parts.csv", "--job", "job")
    workbook = openpyxl.load_workbook(path)
    worksheet = workbook.active
    worksheet["A3"], worksheet["A9"] = worksheet["A9"].value, worksheet["A3"].value
    worksheet["B3"] = "yes"
    workbook.save(path)
    assert f"cell A3 says row {worksheet['A3'].value}" in cli.expect_error("learn", path, "--job", "job")


def test_edit_that_duplicates_another_line_is_accepted(cli, sheet):
    full_lines, answers = sheet
    lines = [{name: line[name] for name in ("row", "label", "site")} for line in full_lines]
    lines[0]["site"] = "north" if lines[0]["site"] == "south" else "south"
    cli(*write_returned_sheet(lines))
    assert read_stored_labels() == answers


def test_sheet_of_lost_job_is_accepted_only_for_same_table(cli, sheet):
    _, answers = sheet
    Path("job/job.json").unlink()
    assert "import this job's labels.csv" in cli.expect_error("pick", "parts.csv", "--job", "job")
    write_csv("reversed.csv", [HEADER, *make_table_rows()[::-1]])
    learn_args = ("learn", "job/sheet-01.csv", "--job")
    cli("pick", "reversed.csv", "--job", "other")
    assert "another table" in cli.expect_error(*learn_args, "other", "--any-row")
    cli("pick", "parts.csv", "--job", "new")
    assert "--any-row" in cli.expect_error(*learn_args, "new")
    cli(*learn_args, "new", "--any-row")
    assert read_stored_labels("new") == answers
    assert read_stored_labels("other") == {}


def get_true_label(row):
    return int(IS_RARE[row % N_ROWS])


@pytest.fixture
def duplicate_labels(cli):
    """The first round's labels of a job whose pool has 20 duplicates of each row."""
    write_csv("duplicates.csv", [HEADER[1:], *[line[1:] for line in make_table_rows()] * 20])
    return cli.label_round("duplicates.csv", "--seed", 0, answer=get_true_label)


def test_suspects_are_deduplicated_with_counts(cli, duplicate_labels):
    cli("report", "--job", "job")
    suspects = read_csv("job/suspects.csv")
    originals = {int(line["row"]) % N_ROWS for line in suspects}
    assert len(originals) == 200
    assert not originals & {row % N_ROWS for row in duplicate_labels if not get_true_label(row)}
    assert {line["copies"] for line in suspects} == {"20"}


def test_audit_answer_propagates_to_duplicates(cli, duplicate_labels):
    reference_job = gs.Job("duplicates.csv", random_state=0)
    reference_job.pick(len(duplicate_labels))
    reference_job.learn(list(duplicate_labels), list(duplicate_labels.values()))
    audit_rows = reference_job.audit(100)
    path = cli.pick_sheet("--audit")
    sheet_rows = list(fill_sheet(path, get_true_label))
    assert sorted(row % N_ROWS for row in sheet_rows) == np.unique(audit_rows % N_ROWS).tolist()
    assert len(sheet_rows) < len(audit_rows)
    fill_sheet(path, lambda row: get_true_label(row) if row in sheet_rows[:20] else "")
    cli("learn", path, "--job", "job")
    first_unanswered_index = audit_rows.tolist().index(sheet_rows[20])
    assert read_stored_labels().keys() - duplicate_labels.keys() == set(audit_rows[:first_unanswered_index])
    fill_sheet(path, get_true_label)
    cli("learn", path, "--job", "job")
    reference_job.learn(audit_rows, IS_RARE[audit_rows % N_ROWS])
    assert gs.Job(directory="job").estimate() == reference_job.estimate()
    ((original, count),) = Counter(audit_rows % N_ROWS).most_common(1)
    fill_sheet(path, lambda row: get_true_label(row) ^ (row % N_ROWS == original))
    assert f"{count} corrected" in cli("learn", path, "--job", "job", "--correct")
