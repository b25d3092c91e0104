"""The proposal that `pick` prints, and the history columns of sheets."""

import shlex

import openpyxl
import pytest
from cli_tools import fill_sheet, read_csv, read_stored_labels
from event_tools import HISTORY_FLAGS, LARGE_ROW, make_events

import gpu_sampling as gs


@pytest.fixture(autouse=True)
def write_events(cli):
    make_events().to_csv("events.csv", index=False)


def test_proposed_flags_enable_history(cli):
    cli.pick_sheet("events.csv")
    (line,) = (line for line in cli.err.splitlines() if "look like events" in line)
    flags = shlex.split(line[line.index("--") :])
    assert flags == list(HISTORY_FLAGS)
    assert "unusual history" in read_csv(cli.pick_sheet(*flags))[0]


def test_sheet_without_history_has_no_history_columns(cli):
    assert len(read_csv(cli.pick_sheet("events.csv"))[0]) == 4 + 5


def test_sheet_shows_history_in_natural_units(cli):
    lines = read_csv(cli.pick_sheet("events.csv", *HISTORY_FLAGS, "-n", 600))
    (line,) = (line for line in lines if line["row"] == str(LARGE_ROW))
    (ratio,) = (cell for name, cell in line.items() if name.startswith("amount relative to this customer"))
    assert 35 < float(ratio.removesuffix("×")) < 55
    assert f"amount is {ratio} this customer's" in line["unusual history"]
    assert line["time since this customer's previous event"].endswith(("hour", "hours", "day", "days"))
    assert sum(not line["unusual history"] for line in lines) > len(lines) / 2


def test_sheet_with_history_is_learnt(cli):
    answers = cli.label_round("events.csv", *HISTORY_FLAGS)
    assert read_stored_labels() == answers


def test_xlsx_sheet_with_history_is_learnt(cli):
    path = cli("pick", "events.csv", *HISTORY_FLAGS, "--job", "job")
    workbook = openpyxl.load_workbook(path)
    workbook.active["B2"] = "yes"
    workbook.save(path)
    cli("learn", path, "--job", "job")
    assert read_stored_labels() == {workbook.active["A2"].value: 1}


def test_audit_sheet_lines_do_not_depend_on_detector(cli):
    cli("pick", "events.csv", *HISTORY_FLAGS, "--job", "other", "--format", "csv", "-n", 600, "--seed", 0)
    untrained = {line["row"]: line | {"job": ""} for line in read_csv(cli.out.strip())}
    cli.label_round("events.csv", *HISTORY_FLAGS, "--seed", 0)
    for line in read_csv(cli.pick_sheet("--audit")):
        assert line | {"job": ""} == untrained[line["row"]]


def test_added_rows_have_history_columns(cli):
    cli.label_round("events.csv", *HISTORY_FLAGS)
    gs.Job(directory="job").add(make_events(100, "2024-01-21", seed=1))
    lines = read_csv(cli.pick_sheet("--audit", "--part", 1))
    (line,) = (line for line in lines if line["row"] == str(600 + LARGE_ROW))
    assert "amount is" in line["unusual history"]


def test_input_column_keeps_name_of_history_column(cli):
    make_events().assign(**{"unusual history": "own"}).to_csv("events.csv", index=False)
    sheet = cli.pick_sheet("events.csv", *HISTORY_FLAGS)
    assert read_csv(sheet)[0]["unusual history"] == "own"
    fill_sheet(sheet)
    cli("learn", sheet, "--job", "job")
