"""Subclasses: the `kind` column of a sheet, and their section of the report."""

import json
from pathlib import Path

import pytest
from cli_tools import HEADER, IS_RARE, make_table_rows, read_csv, write_csv

import gpu_sampling as gs


def learn_lines(cli, lines, *flags, header=("row", "label", "kind")):
    write_csv("returned.csv", [header, *lines])
    return cli.get_exit_code("learn", "returned.csv", "--job", "job", "--any-row", *flags)


def get_subclass_counts():
    return gs.Job(directory="job").kinds


def test_subclasses_from_sheet_appear_in_report(cli):
    sheet = cli.pick_sheet("parts.csv", "--seed", 0)
    lines = read_csv(sheet)
    assert list(lines[0])[:3] == ["row", "label", "kind"]
    for line in lines:
        is_rare = IS_RARE[int(line["row"])]
        line |= {"label": int(is_rare), "kind": f"<b>{line['site']}" if is_rare else "NA"}
    write_csv(sheet, [lines[0], *(line.values() for line in lines)])
    cli("learn", sheet, "--job", "job")
    assert get_subclass_counts().keys() == {"<b>north", "<b>south"}
    assert "Ignored cell" not in cli.err
    review = json.loads(cli("report", "--job", "job", "--json"))["kinds"]
    assert {subclass["name"]: subclass["labels"] for subclass in review["kinds"]} == get_subclass_counts()
    page = Path("job/report.html").read_text("utf-8")
    assert "&lt;b&gt;north" in page
    assert "<b>north" not in page
    assert f"P{review['kinds'][0]['examples'][0]:05d}" in page
    assert {line["likely_kind"] for line in read_csv("job/suspects.csv")} == get_subclass_counts().keys()


def test_subclass_does_not_make_row_positive(cli):
    cli.pick_sheet("parts.csv")
    assert learn_lines(cli, [[7, "hot", ""]]) == 2
    assert learn_lines(cli, [[7, "", "hot"], [8, "no", "hot"], [27, "yes", "hot"]]) == 0
    assert "Ignored cell C2 and 1 more" in cli.err
    assert gs.Job(directory="job").labels == {8: False, 27: True}
    assert get_subclass_counts() == {"hot": 1}


def test_changing_subclass_requires_correct_flag(cli):
    cli.pick_sheet("parts.csv")
    assert learn_lines(cli, [[7, 1, "hot"], [7, 1, "worn"]]) == 2
    assert "Keep one" in cli.err
    for subclass in ("hot", "", "Hot"):
        assert learn_lines(cli, [[7, 1, subclass]]) == 0
    assert learn_lines(cli, [[7, 1, "worn"]]) == 2
    assert "--correct" in cli.err
    assert learn_lines(cli, [[7, 1, "worn"]], "--correct") == 0
    assert get_subclass_counts() == {"worn": 1}


@pytest.mark.parametrize("with_cells", [False, True])
def test_input_column_named_kind_is_not_read_as_subclass(cli, with_cells):
    rows = make_table_rows()
    write_csv("parts.csv", [[HEADER[0], "Kind", *HEADER[2:]], *rows])
    assert "Kind_original" in read_csv(cli.pick_sheet("parts.csv"))[0]
    header = ["row", "label", "kind", "heat"] if with_cells else ["row", "label", "kind"]
    lines = [[row, int(IS_RARE[row]), *rows[row][1 : len(header) - 1]] for row in (7, 8)]
    assert learn_lines(cli, lines, header=header) == 0
    assert get_subclass_counts() == ({} if with_cells else {rows[7][1]: 1})
