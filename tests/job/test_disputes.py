"""Disputes between named annotators, through the Python API and through sheets."""

import pandas as pd
import pytest
from cli_tools import HEADER, IS_RARE, fill_sheet, make_table_rows, write_csv

import gpu_sampling as gs
from gpu_sampling.cli import main

X, _ = gs.paper_pool(200)
DISPUTE = {"Ada": True, "Bo": False}


@pytest.mark.parametrize(
    ("answers", "expected_label", "expected_dispute"),
    [
        ("Ada:1 Bo:0", True, DISPUTE),
        ("Ada:1 Bo:0 Ada:1 Bo:0 :1", True, DISPUTE),
        ("Ada:1 Bo:0 Cy:1", True, DISPUTE | {"Cy": True}),
        ("Bo:1 Ada:1 Bo:0", True, DISPUTE),
        ("Ada:1 Bo:1 Bo:0", True, DISPUTE),
        ("Ada:1 Bo:1 Bo:0 Ada:0", False, None),
        ("Ada:0 Bo:1 Ada:1 Ada:0", True, {"Ada": False, "Bo": True}),
        ("Ada:1 ada:0", False, None),
        ("Zoë:1 ZOE\u0308:0", False, None),
        ("Ada:1 Bo:0 !:1 Bo:0", True, None),
        ("Ada:1 Bo:0 !:1 Cy:0", True, {"Ada": True, "Cy": False}),
        ("Ada:1 Bo:0 Bo:1", True, None),
        ("Ada:1 Bo:0 Ada:0", False, None),
        ("Ada:1 Bo:0 Cy!:1 Bo:0", True, None),
        ("Ada:1 Bo:0 Cy!:0 Ada:1", False, None),
        ("Ada:1 Bo:0 Ada!:1", True, None),
        ("Ada:1 Ada:0", False, None),
        ("Ada:1 :0", False, None),
        (":1 Bo:0", False, None),
    ],
)
def test_effective_label_and_disputes(answers, expected_label, expected_dispute):
    """Each answer is name:label, with a ! after the name for `decide=True`."""
    job = gs.Job(X)
    for name, answer in (token.split(":") for token in answers.split()):
        job.learn([7], [int(answer)], by=name.rstrip("!"), decide=name.endswith("!"))
    assert job.labels[7] == expected_label
    assert job.disputes.get(7) == expected_dispute


def test_named_sheet_with_a_conflict_is_imported_as_a_dispute(tmp_path, monkeypatch, capsys):
    def learn_sheet(sheet, *flags):
        return main(["learn", sheet, "--job", "job", *flags])

    monkeypatch.chdir(tmp_path)
    write_csv("parts.csv", [HEADER, *make_table_rows()])
    assert main(["pick", "parts.csv", "--job", "job", "--format", "csv"]) == 0
    expected_labels = fill_sheet("job/sheet-01.csv", output_path="all.csv")
    disputed_row = next(iter(expected_labels))
    fill_sheet(
        "job/sheet-01.csv",
        lambda row: int(not IS_RARE[row]) if row == disputed_row else "",
        output_path="one.csv",
    )
    assert learn_sheet("one.csv", "--name", "Ada") == 0
    assert learn_sheet("all.csv") == 2
    assert learn_sheet("all.csv", "--name", "Ada") == 2
    assert learn_sheet("all.csv", "--name", "Bo") == 0
    assert "labellers disagree: 1" in capsys.readouterr().err
    job = gs.Job(directory="job")
    assert job.disputes == {disputed_row: {"Ada": not IS_RARE[disputed_row], "Bo": IS_RARE[disputed_row]}}
    assert len(job.labels) == len(expected_labels)
    assert learn_sheet("all.csv", "--name", "Bo", "--correct") == 0
    assert learn_sheet("one.csv", "--name", "Ada") == 0
    job = gs.Job(directory="job")
    assert job.labels == expected_labels
    assert not job.disputes


def test_agreement_adds_subclass_and_keeps_first_annotator(tmp_path):
    job = gs.Job(X)
    job.learn([7], [1], by="Cy")
    job.learn([7], [1], ["burnt"], by="Di")
    job.export_labels(tmp_path / "labels.csv")
    assert pd.read_csv(tmp_path / "labels.csv")[["labeller", "kind"]].values.tolist() == [["Cy", "burnt"]]


@pytest.mark.parametrize(("annotator", "decide"), [("Cy", True), (None, True), ("Ada", False)])
def test_resolved_dispute_keeps_subclass_of_prevailing_answer(annotator, decide):
    job = gs.Job(X)
    job.learn([7], [0], by="Ada")
    job.learn([7], [1], ["burnt"], by="Bo")
    job.learn([7], [1], by=annotator, decide=decide)
    assert job.kinds == {"burnt": 1}


def test_exported_dispute_is_restored_after_first_annotator_dissents(tmp_path):
    job, restored = gs.Job(X), gs.Job(X)
    for annotator, label in [("Bo", 1), ("Ada", 1), ("Bo", 0)]:
        job.learn([7], [label], by=annotator)
    job.export_labels(tmp_path / "labels.csv")
    restored.import_labels(tmp_path / "labels.csv")
    assert restored.labels == {7: True}
    assert restored.disputes == {7: DISPUTE}


@pytest.mark.parametrize("command", ["learn", "import-labels"])
def test_overruled_file_is_accepted_after_unnamed_decision(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    write_csv("parts.csv", [HEADER, *make_table_rows()])
    job = gs.Job("parts.csv", directory="job")
    job.learn([7], [1], by="Ada")
    write_csv("bo.csv", [["row", "part id", "label", "labeller"], [7, "P00007", 0, "Bo"]])
    arguments = [command, "bo.csv", "--job", "job", *(["--name", "Bo"] if command == "learn" else [])]
    assert main(arguments) == 0
    job.learn([7], [1], decide=True)
    assert main(arguments) == 0
    assert job.labels == {7: True}
    assert not job.disputes
