"""Thresholds, probabilities and the report's summary, from the command line."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from cli_tools import HEADER, IS_RARE, make_table_rows, parse_csv, read_csv, read_files, write_csv

import gpu_sampling as gs

REPORT = ("report", "--job", "job")


def read_page_text():
    return " ".join(re.sub(r"<[^>]+>", "", Path("job/report.html").read_text("utf-8")).split())


def test_threshold_persists_until_reset(cli, labels):
    default_flag_count = json.loads(cli(*REPORT, "--json"))["flagged"]
    assert "75 rows flagged" in cli(*REPORT, "--flags", 75)
    assert "set for 75 flags" in cli(*REPORT)
    assert "set for 75 flags" in read_page_text()
    lines = parse_csv(cli("score", "job/detector.npz", "parts.csv"))
    assert sum(int(line["flagged"]) for line in lines) == 75
    assert sum(float(line["score"]) > 0 for line in lines) == 75
    assert default_flag_count != 75
    assert json.loads(cli(*REPORT, "--no-target", "--json"))["flagged"] == default_flag_count


def test_guarantee_error_suggests_sufficient_audit_size(cli, labels):
    before = read_files("job")
    message = cli.expect_error(*REPORT, "--precision", 0.9, "--guaranteed")
    assert "--precision 0.9 with no guarantee" in message
    assert read_files("job") == before
    cli(*REPORT, "--precision", "90%")
    cli.label_round("--audit", "-n", re.search(r"About (\d+) more", message)[1])
    result = json.loads(cli(*REPORT, "--precision", 0.9, "--guaranteed", "--json"))
    assert result["guaranteed"]
    assert result["precision"]["low"] >= 0.9
    assert "guaranteed to give 90%" in read_page_text()
    cli.label_round()
    assert "withdraw" in cli.err
    assert not json.loads(cli(*REPORT, "--json"))["guaranteed"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("report", "--guaranteed"), "--guaranteed needs --precision or --recall"),
        (("report", "--flags", 5, "--guaranteed"), "--guaranteed needs"),
        (("report", "--recall", 90), "such as 0.9"),
        (("report", "--precision", "nan"), "such as 0.9"),
        (("report", "--precision", "high"), "expected a fraction"),
        (("report", "--flags", 5, "--recall", 0.5), "not allowed with"),
        (("report", "--flags", 5, "--part", 1), "--part 1 is out of range"),
        (("pick", "--audit", "--part", 1), "--part 1 is out of range"),
        (("pick", "--part", 0), "--part requires --audit"),
    ],
)
def test_invalid_target_or_part_leaves_job_unchanged(cli, labels, args, message):
    before = Path("job/job.json").read_bytes()
    assert message in cli.expect_error(*args, "--job", "job")
    assert Path("job/job.json").read_bytes() == before


def test_probabilities_have_warning_until_audit(cli, labels):
    for expects_warning in (True, False):  # the first iteration labels an audit
        cli(*REPORT)
        assert ("rough" in cli.err) == expects_warning
        assert ("It is rough" in read_page_text()) == expects_warning
        lines = parse_csv(cli("score", "job/detector.npz", "parts.csv"))
        assert ("rough" in cli.err) == expects_warning
        probabilities = np.array([float(line["probability"]) for line in lines])
        assert probabilities == pytest.approx(
            gs.load("job/detector.npz").predict_proba("parts.csv")[:, 1], rel=1e-4
        )
        for line in read_csv("job/suspects.csv"):
            assert float(line["probability"]) == pytest.approx(probabilities[int(line["row"])], rel=0.01)
        cli.label_round("--audit")
    assert probabilities.sum() == pytest.approx(IS_RARE.sum(), rel=0.15)


def test_report_shows_next_step_and_wide_intervals(cli, labels):
    cli(*REPORT)
    assert "Next Pick and label another round" in read_page_text()
    cli.pick_sheet("--audit", "-n", 30)
    cli(*REPORT)
    assert "Label the audit's remaining 30 rows" in read_page_text()
    cli.label_round("--audit", "-n", 30)
    result = json.loads(cli(*REPORT, "--json", "--workload", "--plan"))
    assert f"Recall {result['recall']['low']:.0%} to 100% 95% interval; best guess" in read_page_text()
    assert f"could hide up to {result['in_rest']['high']:.0f}." in read_page_text()
    assert result["workload"][-1]["rows"] == len(IS_RARE)
    assert [forecast["labels"] for forecast in result["plan"]][:2] == [0, 100]
    assert re.search("flagged now.*more audit labels", cli(*REPORT, "--workload", "--plan"), re.DOTALL)


def test_suspects_include_ids_and_file(cli):
    rows, names = make_table_rows(), ["pool/east/parts.csv", "pool/west/parts.csv"]
    for name, half in zip(names, (rows[:300], rows[300:]), strict=True):
        Path(name).parent.mkdir(parents=True)
        write_csv(name, [HEADER, *half])
    cli.label_round(*names, "--seed", 0)
    cli(*REPORT)
    suspects = read_csv("job/suspects.csv")
    for line in suspects:
        expected_name = names[0] if int(line["row"]) < 300 else names[1]
        assert Path("pool", line["file"]) == Path(expected_name)
    assert f"part id {suspects[0]['part id']} in {suspects[0]['file']}" in read_page_text()


def test_added_part_is_audited_and_reported_separately(cli):
    rows = make_table_rows()
    for name, part_rows in (("may.csv", rows[:400]), ("june.csv", rows[400:])):
        write_csv(name, [HEADER, *part_rows])
    cli.label_round("may.csv", "--seed", 0, "-n", 100)
    cli.label_round("--audit", "-n", 40)
    cli("add", "june.csv", "--job", "job")
    cli(*REPORT)
    assert "Audit 100 rows from part 1" in read_page_text()
    assert "Each part of the pool" in read_page_text()
    assert min(cli.label_round("--audit", "--part", 1, "-n", 50)) >= 400
    result = json.loads(cli(*REPORT, "--part", 1, "--json"))
    assert result["rows"] == 200
    assert result["audited"] == 50
    assert result["positives"]["low"] <= IS_RARE[400:].sum() <= result["positives"]["high"]
