"""--embedding-model, with a fake model."""

import json

import pytest
from cli_tools import read_csv, run_subprocess
from embedding_tools import MODEL, UNSEEN_SYNONYMS, install_fake_model, make_tickets

TICKETS, Y = make_tickets()


@pytest.fixture
def model(cli, monkeypatch):
    TICKETS.to_csv("tickets.csv", index=False)
    return install_fake_model(monkeypatch)


@pytest.fixture
def labels(cli, model):
    flags = "--embedding-model", MODEL, "--like", UNSEEN_SYNONYMS[0], "-n", 30, "--seed", 0
    return cli.label_round("tickets.csv", *flags, answer=lambda row: int(Y[row]))


def test_search_finds_synonyms(labels):
    assert sum(labels.values()) == Y.sum()


@pytest.mark.parametrize("command", ["pick", "report"])
def test_later_command_does_not_import_torch(labels, command):
    print_imports = "import atexit; atexit.register(lambda: print('torch' in sys.modules))"
    result = run_subprocess(command, "--job", "job", setup_code=print_imports)
    assert (result.returncode, result.stdout.split()[-1]) == (0, "False"), result.stderr


def test_score_uses_the_detectors_model(cli, labels):
    cli("report", "--job", "job")
    tickets, y = make_tickets(60, seed=1, synonyms=UNSEEN_SYNONYMS)
    tickets.to_csv("new.csv", index=False)
    cli("score", "job/detector.npz", "new.csv", "-o", "scores.csv", "--explain")
    lines = sorted(read_csv("scores.csv"), key=lambda line: -float(line["score"]))
    assert y[[int(line["row"]) for line in lines[:3]]].all()


def test_score_refuses_another_model(cli, labels):
    cli("report", "--job", "job")
    error = cli.expect_error("score", "job/detector.npz", "tickets.csv", "--embedding-model", "tests/other")
    assert "give the original as --embedding-model" in error


def test_simulate_uses_the_model(cli, model):
    TICKETS.assign(is_refund=Y).to_csv("labelled.csv", index=False)
    flags = "--label", "is_refund", "--runs", 1, "--budget", 20, "--json"
    assert json.loads(cli("simulate", "labelled.csv", "--embedding-model", MODEL, *flags))
    assert len(model.texts) == len(TICKETS)


def test_table_without_text_is_rejected(cli, model):
    error = cli.expect_error("pick", "parts.csv", "--job", "job", "--embedding-model", MODEL)
    assert "--embedding-model needs a column of free text" in error
