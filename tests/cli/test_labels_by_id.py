"""The commands that import and export labels, and sheets whose table has changed."""

from pathlib import Path

import pytest
from cli_tools import (
    HEADER,
    IS_RARE,
    fill_sheet,
    make_later_rows,
    make_table_rows,
    read_csv,
    read_stored_labels,
    write_csv,
)

LAST_ROW = len(IS_RARE) - 1


def reverse_table(path="parts.csv", columns=slice(None)):
    write_csv(path, [line[columns] for line in [HEADER, *make_table_rows()[::-1]]])


def reverse_labels(labels):
    return {LAST_ROW - row: label for row, label in labels.items()}


def test_sheet_from_before_a_sort_is_learnt(cli, labels):
    answers = fill_sheet(sheet := cli.pick_sheet())
    reverse_table()
    cli("learn", sheet, "--job", "job")
    assert read_stored_labels() == reverse_labels(labels | answers)


def test_sheet_from_after_a_sort_is_learnt(cli, labels):
    reverse_table()
    answers = cli.label_round(answer=lambda row: int(IS_RARE[LAST_ROW - row]))
    assert read_stored_labels() == reverse_labels(labels) | answers


@pytest.mark.parametrize("columns", [slice(None), slice(1, None)], ids=["with IDs", "without"])
def test_learn_matches_a_labels_file_to_a_sorted_table(cli, columns):
    write_csv("old.csv", [line[columns] for line in [HEADER, *make_table_rows()]])
    labels = cli.label_round("old.csv")
    reverse_table("new.csv", columns)
    cli("pick", "new.csv", "--job", "new")
    cli("learn", "job/labels.csv", "--job", "new", "--any-row")
    assert read_stored_labels("new") == reverse_labels(labels)


def test_sheet_of_another_order_is_refused_by_learn_and_imported_by_id(cli, labels):
    reverse_table("new.csv")
    cli("pick", "new.csv", "--job", "new")
    assert "import-labels" in cli.expect_error("learn", "job/sheet-01.csv", "--job", "new", "--any-row")
    cli("import-labels", "job/sheet-01.csv", "--job", "new")
    assert read_stored_labels("new") == reverse_labels(labels)


def test_bare_row_numbers_are_learnt_with_a_warning(cli, labels):
    write_csv("old.csv", [["row", "label"], [7, 1]])
    cli("learn", "old.csv", "--job", "job", "--any-row")
    assert "cannot be verified" in cli.err


def test_export_and_import(cli, labels):
    cli("export-labels", "--job", "job", "-o", "out.xlsx")
    reverse_table("new.csv")
    cli("pick", "new.csv", "--job", "new")
    cli("import-labels", "out.xlsx", "--job", "new")
    assert read_stored_labels("new") == reverse_labels(labels)


def test_import_uses_the_stored_class_names(cli):
    cli.pick_sheet("parts.csv", "--positive", "hot", "--negative", "fine")
    write_csv("old.csv", [["Part ID", "verdict"], ["P00007", "hot"], ["P00008", "fine"], ["P00009", ""]])
    cli("import-labels", "old.csv", "--job", "job", "--label-column", "verdict")
    assert read_stored_labels() == {7: 1, 8: 0}


def test_label_column_flag(cli):
    rows = [[*line, ["-", "hot"][int(IS_RARE[i])] * (i < 100)] for i, line in enumerate(make_table_rows())]
    write_csv("parts.csv", [[*HEADER, "verdict"], *rows])
    sheet = cli.pick_sheet("parts.csv", "--label-column", "verdict", "--negative", "-")
    assert read_stored_labels() == dict(enumerate(IS_RARE[:100]))
    assert min(int(line["row"]) for line in read_csv(sheet)) >= 100


def test_scores_and_suspects_have_the_id_first(cli):
    write_csv("parts.csv", [line[::-1] for line in [HEADER, *make_table_rows()]])
    cli.label_round("parts.csv")
    cli("report", "--job", "job")
    cli("score", "job/detector.npz", "parts.csv", "-o", "scores.csv")
    for path in ("scores.csv", "job/suspects.csv"):
        assert Path(path).read_text().splitlines()[0].endswith(",part id,noise,speed,heat,site")
        assert all(line["part id"] == f"P{int(line['row']):05d}" for line in read_csv(path))


def test_simulate_takes_every_other_value_as_rare(cli):
    rows = [[*line, f"fault {i % 3}" if IS_RARE[i] else "-"] for i, line in enumerate(make_table_rows())]
    write_csv("parts.csv", [[*HEADER, "alert"], *rows])
    cli("simulate", "parts.csv", "--label", "alert", "--negative", "-", "--runs", 1, "--budget", 20)
    assert "'alert': 30 rows" in cli.err


def test_row_numbers_of_another_version_of_the_table_are_refused(cli, labels):
    write_csv("job/labels.csv", [["row", "label"], *labels.items()])  # as an earlier release wrote it
    reverse_table("new.csv")
    cli("pick", "new.csv", "--job", "new")
    assert "only row numbers" in cli.expect_error("learn", "job/labels.csv", "--job", "new", "--any-row")


def test_add_of_a_table_that_grew_in_place_follows_it(cli, labels):
    write_csv("parts.csv", [HEADER, *make_table_rows(), *make_later_rows(50)])
    cli("add", "parts.csv", "--job", "job")
    assert "650 rows, from 600" in cli.err
