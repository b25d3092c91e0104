"""A new table: `score` checks it for drift, and `add` appends it to the job."""

from pathlib import Path

from cli_tools import HEADER, N_ROWS, make_table_rows, read_csv, read_stored_labels, run_subprocess, write_csv

DRIFTED_ROWS = [
    [f"Q{name[1:]}", site, heat, f"{float(speed) + 9:.3f}", noise]
    for name, site, heat, speed, noise in make_table_rows()
]


def test_score_reports_drifted_columns(cli, labels):
    cli("report", "--job", "job")
    write_csv("next.csv", [HEADER, *DRIFTED_ROWS])
    cli("score", "job/detector.npz", "next.csv", "-o", "scores.csv")
    assert "Drift" in cli.err
    assert "'speed'" in cli.err
    assert "'noise'" not in cli.err
    cli("score", "job/detector.npz", "parts.csv", "-o", "scores.csv", "--explain")
    assert "drift" not in cli.err.lower()
    rare_line = read_csv("scores.csv")[7]
    assert rare_line["reasons"].startswith(f"heat = {rare_line['heat']} (")


def test_add_keeps_labels_and_queries_new_rows(cli, labels):
    write_csv("next.csv", [HEADER, *DRIFTED_ROWS])
    output = cli("add", "next.csv", "--job", "job")
    assert "part 1: 600 rows, numbered 600 to 1199" in output
    assert "'speed'" in output
    assert read_stored_labels() == labels
    lines = read_csv(cli.pick_sheet())
    new_lines = [line for line in lines if int(line["row"]) >= N_ROWS]
    assert len(new_lines) >= 14
    assert all(line["part id"] == DRIFTED_ROWS[int(line["row"]) - N_ROWS][0] for line in new_lines)
    assert "already, in part 1" in cli.expect_error("add", "next.csv", "--job", "job")
    write_csv("other.csv", [[*HEADER[:-1], "hum"], *DRIFTED_ROWS])
    assert "lacks 'noise' and adds 'hum'" in cli.expect_error("add", "other.csv", "--job", "job")
    assert "no job" in cli.expect_error("add", "next.csv", "--job", "absent")


def test_add_accepts_new_file_in_pool_directory(cli):
    Path("months").mkdir()
    Path("parts.csv").rename("months/2.csv")
    labels = cli.label_round("months")
    write_csv("months/1.csv", [HEADER, *DRIFTED_ROWS])
    assert "`add`" in cli.expect_error("pick", "--job", "job")
    cli("add", "months/1.csv", "--job", "job")
    cli.pick_sheet()
    assert read_stored_labels() == labels


def test_piped_table_is_added_after_kill(cli, labels):
    write_csv("next.csv", [HEADER, *DRIFTED_ROWS])
    args, stdin_text = ("add", "-", "--job", "job"), Path("next.csv").read_text()
    kill_script = "from gpu_sampling.job.store import JobStore\nJobStore._write_file = lambda *_: os._exit(9)"
    assert run_subprocess(*args, setup_code=kill_script, input=stdin_text).returncode == 9
    assert "part 1" in run_subprocess(*args, input=stdin_text).stdout
    assert max(int(line["row"]) for line in read_csv(cli.pick_sheet())) >= N_ROWS
    assert read_stored_labels() == labels


def test_report_shows_parts_reasons_and_files(cli, labels):
    write_csv("next.csv", [HEADER, *DRIFTED_ROWS])
    cli("add", "next.csv", "--job", "job")
    cli("report", "--job", "job")
    suspects = read_csv("job/suspects.csv")
    for line in suspects:
        assert line["file"] == ("parts.csv" if int(line["row"]) < N_ROWS else "next.csv")
    assert suspects[0]["reasons"].startswith(f"heat = {suspects[0]['heat']} (usually ")
    page = Path("job/report.html").read_text("utf-8")
    assert "part 1 differed" in page
    assert "Column &#39;speed&#39;" in page
    assert suspects[0]["part id"] in page
