"""The output files of `sample`, `score` and `report`, and the overwrite policy."""

import json
import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_tools import (
    HEADER,
    IS_RARE,
    N_ROWS,
    fill_sheet,
    make_table_rows,
    parse_csv,
    read_csv,
    read_files,
    write_csv,
)

import gpu_sampling as gs

SCORE = ("score", "job/detector.npz")


@pytest.fixture
def report_files(cli, labels):
    cli("report", "--job", "job")


def get_column(lines, name, dtype=float):
    return [dtype(line[name]) for line in lines]


class ParsedPage(HTMLParser):
    def __init__(self, path="job/report.html"):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count_markers(self, css_class):
        return sum(tag == "circle" and attributes["class"] == css_class for tag, attributes in self.tags)


@pytest.mark.parametrize("method", ["adaptive", "2rs", "srs"])
def test_sample_matches_python_api(cli, method):
    lines = parse_csv(
        cli("sample", "parts.csv", "-n", 25, "--method", method, "--seed", 3, "--ignore", "site")
    )
    expected = gs.sample("parts.csv", 25, method, random_state=3, ignore=["site"])
    cells = make_table_rows()
    assert list(lines[0]) == ["row", "probability", *HEADER]
    assert get_column(lines, "row", int) == expected.indices.tolist()
    assert get_column(lines, "probability") == expected.probabilities.tolist()
    assert [list(line.values())[2:] for line in lines] == [cells[row] for row in expected.indices]
    assert cli.err.count("device: cpu") == 1


def test_sample_from_array_file_to_parquet(cli):
    X = np.random.default_rng(0).normal(size=(300, 2))
    np.save("pool.npy", X)
    assert cli("sample", "pool.npy", "-n", 5, "-o", "out.parquet") == ""
    written = pq.read_table("out.parquet")
    assert written["row"].to_pylist() == gs.sample(X, 5, random_state=0).indices.tolist()
    assert written.column(2).to_pylist() == X[written["row"].to_numpy(), 0].tolist()


def test_score_matches_detector_over_many_blocks(cli, report_files, set_block_size):
    detector = gs.load("job/detector.npz")
    expected = detector.decision_function("parts.csv")
    write_csv("reordered.csv", [line[::-1] for line in [HEADER, *make_table_rows()]])
    set_block_size(200)
    lines = parse_csv(cli(*SCORE, "reordered.csv"))
    assert list(lines[0]) == ["row", "score", "flagged", "in_range", "probability", HEADER[0], *HEADER[:0:-1]]
    assert get_column(lines, "row", int) == list(range(N_ROWS))
    np.testing.assert_allclose(get_column(lines, "score"), expected, atol=1e-4)
    assert get_column(lines, "flagged", int) == IS_RARE.tolist()
    assert get_column(lines, "in_range", int) == detector.in_range("parts.csv").tolist()
    assert f"{IS_RARE.sum()} flagged" in cli.err
    assert "Warning" not in cli.err


def test_score_warns_of_ood_rows_and_rejects_missing_column(cli, report_files):
    write_csv("east.csv", [HEADER, *([line[0], "east", *line[2:]] for line in make_table_rows())])
    cli(*SCORE, "east.csv")
    assert "600 rows (100%) are out of the model's range" in cli.err
    write_csv("narrow.csv", [line[:-1] for line in [HEADER, *make_table_rows()]])
    assert "'noise'" in cli.expect_error(*SCORE, "narrow.csv", "-o", "out.csv")
    assert "not a gpu_sampling detector" in cli.expect_error(
        "score", "parts.csv", "parts.csv", "-o", "out.csv"
    )
    assert not Path("out.csv").exists()


def test_output_never_replaces_inputs_or_job_files(cli, report_files):
    blank_sheet = cli.pick_sheet()
    fill_sheet(blank_sheet, output_path="returned.csv")
    Path("link.csv").symlink_to("parts.csv")
    Path("model.csv").write_bytes(Path("job/detector.npz").read_bytes())
    before = read_files("."), read_files("job")
    for output in (
        "parts.csv",
        "link.csv",
        "returned.csv",
        blank_sheet,
        "job/labels.csv",
        "job/../job/job.json",
    ):
        cli.expect_error("sample", "parts.csv", "-n", 3, "-o", output)
        cli.expect_error(*SCORE, "parts.csv", "-o", output)
    assert "is an input" in cli.expect_error("score", "model.csv", "parts.csv", "-o", "model.csv")
    assert (read_files("."), read_files("job")) == before
    cli(*SCORE, "parts.csv", "-o", "job/scores.csv")


def test_output_inside_pool_directory_is_rejected(cli):
    Path("pool").mkdir()
    Path("parts.csv").rename("pool/parts.csv")
    assert "part of the pool" in cli.expect_error("sample", "pool", "-n", 3, "-o", "pool/sample.csv")


def add_column(path):
    lines = read_csv(path)
    write_csv(path, [[*lines[0], "notes"], *([*line.values(), "seen"] for line in lines)])


def edit_cell(path):
    Path(path).write_bytes(Path(path).read_bytes().replace(b"th,", b"TH,", 1))


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet"])
def test_only_empty_file_or_previous_output_is_replaced(cli, report_files, name):
    commands = [("sample", "parts.csv", "-n", 3, "-o", name), (*SCORE, "parts.csv", "-o", name)]
    Path(name).touch()
    for args in commands * 2:
        cli(*args)
    write_csv(name, [["row", "score", "flagged", "in_range"], [1, 2, 3, 4]])
    user_content = Path(name).read_bytes()
    for args in commands:
        assert "--force" in cli.expect_error(*args)
        assert Path(name).read_bytes() == user_content
    cli(*commands[0], "--force")
    assert Path(name).read_bytes() != user_content
    assert "is an input" in cli.expect_error(*SCORE, "parts.csv", "-o", "parts.csv", "--force")


@pytest.mark.parametrize("edit", [add_column, edit_cell])
def test_edited_output_is_not_replaced(cli, report_files, edit):
    score_args, report_args = (*SCORE, "parts.csv", "-o", "job/scores.csv"), ("report", "--job", "job")
    cli(*score_args)
    for args, path in ((score_args, "job/scores.csv"), (report_args, "job/suspects.csv")):
        edit(path)
        before = read_files("job")
        assert "--force" in cli.expect_error(*args)
        assert read_files("job") == before
        cli(*args, "--force")
        cli(*args)


def test_copied_job_replaces_only_unedited_suspects(cli, report_files):
    shutil.copytree("job", "preserved", ignore=shutil.ignore_patterns("cache"))
    cli("report", "--job", "preserved")
    for name in ("copied", "edited"):
        shutil.copytree("job", name, copy_function=shutil.copy)
    cli("report", "--job", "copied")
    add_column("edited/suspects.csv")
    assert "--force" in cli.expect_error("report", "--job", "edited")


def test_plot_or_detector_does_not_replace_unrelated_file(cli, report_files):
    Path("user.png").write_bytes(b"a photograph")
    assert "--force" in cli.expect_error("demo", "-o", "user.png")
    np.savez("pool.npz", X=np.eye(3))
    detector = gs.load("job/detector.npz")
    with pytest.raises(gs.InputError, match="force=True"):
        detector.save("pool.npz")
    assert np.load("pool.npz")["X"].trace() == 3
    detector.save("pool.npz", force=True)
    detector.save("pool.npz")


def test_report_after_audit(cli, labels):
    labels |= cli.label_round("--audit")
    result = json.loads(cli("report", "--job", "job", "--json", "-n", 30))
    page = ParsedPage()
    job = gs.Job(directory="job")
    positives = result["positives"]
    assert job.estimate().to_json().items() <= result.items()
    assert positives["low"] <= IS_RARE.sum() <= positives["high"]
    assert job.detector.describe() in page.text
    assert "on the device cpu" in page.text
    assert f"between {positives['low']:.0f} and {positives['high']:.0f}" in page.text
    assert page.count_markers("rare") == sum(labels.values())
    assert page.count_markers("normal") == 140 - sum(labels.values())
    suspects = read_csv("job/suspects.csv")
    assert set(get_column(suspects, "row", int)) == set(job.suspects(30).tolist())
    assert get_column(suspects, "score") == sorted(get_column(suspects, "score"), reverse=True)


def test_report_before_audit_shows_unknown_count_and_reasons(cli, labels):
    result = json.loads(cli("report", "--job", "job", "--json"))
    page = ParsedPage()
    assert result["positives"]["value"] is None
    assert result["positives"]["low"] == sum(labels.values())
    assert "How many there are in all is not known yet" in page.text
    top_line = read_csv("job/suspects.csv")[0]
    heats = np.array([float(line[2]) for line in make_table_rows()])
    match = re.search(rf"heat {top_line['heat']} in the highest ([\d.]+)%", page.text)
    assert 0 <= float(match[1]) - 100 * np.mean(heats >= float(top_line["heat"])) < 1


def test_report_without_labels_or_positives(cli):
    sheet = cli.pick_sheet("parts.csv", "--features", "heat")
    cli("report", "--job", "job")
    assert "No label has been learnt" in ParsedPage().text
    fill_sheet(sheet, lambda row: 0)
    cli("learn", sheet, "--job", "job")
    cli.label_round("--audit", answer=lambda row: 0)
    cli("report", "--job", "job")
    assert "flags nothing" in ParsedPage().text
    assert not re.search(r"\bnan\b", Path("job/report.html").read_text())
    assert not any(get_column(parse_csv(cli(*SCORE, "parts.csv")), "flagged", int))
    assert "no positive" in cli.err


def test_report_escapes_user_text_and_loads_no_resources(cli):
    name, category = "<i>heat</i> & größe", "<em title='x'>hot"
    rows = [
        [line[0], category if rare else line[1], *line[2:]]
        for line, rare in zip(make_table_rows(), IS_RARE, strict=True)
    ]
    write_csv("a&lt;b.csv", [["id", "site", name, "speed", "noise"], *rows])
    cli.label_round("a&lt;b.csv", "--seed", 0)
    cli("report", "--job", "job", "--keep", "site")
    page = ParsedPage()
    assert name in page.text
    assert "a&lt;b.csv" in page.text
    assert f"site {category} as in only 5% of rows" in page.text
    assert not {tag for tag, _ in page.tags} & {"em", "script", "link", "img"}
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.tags)


def test_dash_is_standard_output(cli):
    assert cli("sample", "parts.csv", "-n", 3, "-o", "-") == cli("sample", "parts.csv", "-n", 3)


def test_unknown_time_zone_is_written_as_utc(cli):
    times = pa.array(np.arange(40) * 10**7, pa.timestamp("ms", "Mars/Olympus"))
    nested = pa.StructArray.from_arrays([times], ["at"])
    pq.write_table(pa.table({"at": times, "inside": nested, "x": np.arange(40) ** 0.5}), "mars.parquet")
    first = min(parse_csv(cli("sample", "mars.parquet", "-n", 40)), key=lambda line: int(line["row"]))
    assert first["at"] == "1970-01-01 00:00:00.000Z"
    assert first["at"] in first["inside"]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.parquet"])
def test_copied_output_is_replaced_only_if_modification_time_was_preserved(cli, name):
    command = ("sample", "parts.csv", "-n", 3, "-o")
    cli(*command, name)
    cli(*command, shutil.copy2(name, f"preserved-{name}"))
    assert "--force" in cli.expect_error(*command, shutil.copy(name, f"plain-{name}"))


def test_sample_with_deleted_rows_is_not_replaced(cli):
    command = ("sample", "parts.csv", "-n", 5, "-o", "out.csv")
    cli(*command)
    path = Path("out.csv")
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:3]))
    assert "--force" in cli.expect_error(*command)


def test_output_of_release_0_2_is_replaced(cli):
    path = Path("out.csv")
    path.write_bytes(b"row,probability\n")
    os.utime(path, ns=(0, 1_700_000_000_819_572_000))  # release 0.2's signature for a file of this size
    cli("sample", "parts.csv", "-n", 3, "-o", path)


def test_output_with_edited_flags_is_not_replaced(cli, report_files):
    cli(*SCORE, "parts.csv", "-o", "out.csv")
    lines = read_csv("out.csv")
    lines[5]["flagged"] = 1 - int(lines[5]["flagged"])
    write_csv("out.csv", [list(lines[0]), *(line.values() for line in lines)])
    assert "--force" in cli.expect_error(*SCORE, "parts.csv", "-o", "out.csv")


def test_report_is_written_when_detector_cannot_be_serialized(cli, report_files, monkeypatch):
    def raise_error(_):
        raise gs.InputError("The learner, CustomLearner, cannot be stored safely.")

    monkeypatch.setattr(type(gs.load("job/detector.npz")), "to_dict", raise_error)
    for name in ("report.html", "suspects.csv", "detector.npz"):
        Path("job", name).unlink()
    assert json.loads(cli("report", "--job", "job", "--json"))["files"]["detector"] is None
    assert "CustomLearner, cannot be stored" in cli.err
    assert not Path("job/detector.npz").exists()
    assert Path("job/report.html").exists()
    assert len(read_csv("job/suspects.csv")) == 200


def test_missing_job_file_error_explains_recovery(cli, report_files):
    Path("job/job.json").unlink()
    assert "new directory" in cli.expect_error("learn", "job/labels.csv", "--job", "job", "--any-row")


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_flagged_option_writes_only_flagged_rows(cli, labels, name):
    cli("report", "--job", "job")
    read_frame = pd.read_parquet if "parquet" in name else pd.read_csv
    cli("score", "job/detector.npz", "parts.csv", "-o", name)
    all_rows, expected_stderr = read_frame(name), cli.err
    cli("score", "job/detector.npz", "parts.csv", "-o", name, "--flagged")
    pd.testing.assert_frame_equal(read_frame(name), all_rows[all_rows["flagged"] == 1].reset_index(drop=True))
    assert cli.err == expected_stderr
    assert 0 < len(read_frame(name)) < len(all_rows)
    unflagged_lines = (
        line for line, flagged in zip(make_table_rows(), all_rows["flagged"], strict=True) if not flagged
    )
    write_csv("normal.csv", [HEADER, *unflagged_lines])
    cli("score", "job/detector.npz", "normal.csv", "-o", name, "--flagged", "--explain")
    assert len(read_frame(name)) == 0
    assert set(read_frame(name)) == {*all_rows, "reasons"}
