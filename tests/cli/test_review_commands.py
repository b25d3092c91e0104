"""A review by sheets, which follows each command's suggestion."""

import json
from pathlib import Path

import numpy as np
import pytest
from cli_tools import HEADER, IS_RARE, make_table_rows, read_csv, write_csv


def finish_review(cli):
    """Return everything that the commands printed."""
    cli.label_round("parts.csv", "--seed", 0, "--strategy", "relevance")
    output = cli.out + cli.err
    cli("report", "--job", "job", "--target-recall", "80%")
    while "Next: gpu-sampling report" not in cli.err:
        cli.label_round(*["--audit"] if "pick --audit" in cli.err else [])
        output += cli.out + cli.err
    return output


def test_suggested_commands_lead_to_a_certified_stop(cli):
    output = finish_review(cli)
    assert "The review can stop: 80% recall is certified." in cli.out
    review = json.loads(cli("report", "--job", "job", "--json"))["review"]
    assert (review["can_stop"], review["found_count"]) == (True, IS_RARE.sum())
    assert review["read_count"] < 400
    assert "settled" not in output + Path("job/report.html").read_text()


def test_found_file_has_the_copies_that_were_not_read(cli):
    rows = make_table_rows()
    write_csv("parts.csv", [HEADER, *rows, ["P99999", *rows[7][1:]]])
    cli.label_round(
        "parts.csv",
        "--seed",
        0,
        "--strategy",
        "relevance",
        "-n",
        601,
        answer=lambda row: int(IS_RARE[row % 593 if row == 600 else row]),
    )
    cli("report", "--job", "job")
    expected = [rows[row][0] for row in np.flatnonzero(IS_RARE)]
    assert [line["part id"] for line in read_csv("job/found.csv")] == [*expected, "P99999"]
    assert "in 600 rows read" in cli.out


def test_edited_found_file_is_not_overwritten(cli, labels):
    cli("report", "--job", "job", "--target-recall", "0.9")
    Path("job/found.csv").write_text("my notes")
    assert "found.csv is not overwritten" in cli.expect_error("report", "--job", "job")


@pytest.mark.parametrize("value", ["95", "0"])
def test_invalid_target_starts_no_review(cli, labels, value):
    assert "--target-recall must be above 0" in cli.expect_error(
        "report", "--job", "job", "--target-recall", value
    )
    assert "review" not in json.loads(cli("report", "--job", "job", "--json"))
