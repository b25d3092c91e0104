"""`pick --like` and `pick --like-rows`."""

from cli_tools import IS_RARE, N_ROWS, read_csv, write_csv
from messages import make_messages


def test_round_without_positives_suggests_search(cli):
    cli.label_round("parts.csv", "-n", 5, "--seed", 0, answer=lambda row: 0)
    assert "--like" in cli.err
    rows = [int(line["row"]) for line in read_csv(cli.pick_sheet("--like-rows", "7,27", "-n", 4))]
    assert len(rows) == 4
    assert IS_RARE[rows].all()


def test_rejected_search_leaves_job_usable(cli, labels):
    assert "free text" in cli.expect_error("pick", "--job", "job", "--like", "hot")
    assert len(read_csv(cli.pick_sheet())) == 20


def test_phrase_search_starts_text_job_and_reasons_quote_tokens(cli):
    texts, _ = make_messages(N_ROWS)
    write_csv("notes.csv", [["note"], *([text] for text in texts)])
    assert all(cli.label_round("notes.csv", "--seed", 0, "--like", "refund", "-n", 8).values())
    cli.label_round()
    cli("report", "--job", "job")
    assert all("has “" in line["reasons"] for line in read_csv("job/suspects.csv")[:3])
