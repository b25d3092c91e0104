"""The flags for history features."""

import logging

import numpy as np
import pandas as pd
import pytest
from event_tables import SETTINGS, make_events

import gpu_sampling as gs

FLAGS = "--entity-columns", "customer,shop", "--time-column", "time", "--windows", "1h,1d,7d"
DESCRIPTION = "by 'customer', 'shop', over 1 hour, 1 day, 7 days"
X, y = make_events()


@pytest.fixture(autouse=True)
def write_tables(cli):
    X[:2000].to_csv("pool.csv", index=False)
    X[2000:].to_csv("later.csv", index=False)


@pytest.fixture
def detector():
    job = gs.Job("pool.csv", directory="job", random_state=0, **SETTINGS)
    job.learn(range(400, 800), y[400:800])
    job.detector.save("detector.npz")
    return job.detector


@pytest.mark.parametrize("command", [("pick", "--job", "job"), ("sample", "-n", 5)])
def test_flags_add_history_features(cli, command):
    cli(*command, "pool.csv", *FLAGS)
    assert DESCRIPTION in cli.err


def test_simulate_uses_history_features(cli):
    X.assign(fraud=y).to_csv("labelled.csv", index=False)
    cli("simulate", "labelled.csv", "--label", "fraud", "--runs", 1, "--budget", 40, *FLAGS)
    assert DESCRIPTION in cli.err


def test_label_column_cannot_be_an_entity(cli):
    X.assign(fraud=y).to_csv("labelled.csv", index=False)
    error = cli.expect_error("simulate", "labelled.csv", "--label", "fraud", "--entity-columns", "fraud")
    assert "cannot be in --entity-columns" in error


def test_empty_time_column_removes_history(cli, detector):
    cli.pick_sheet("--time-column", "")
    assert "Categories: 'customer'" in cli.err


def test_report_explains_history(cli, detector):
    cli("report", "--job", "job")
    assert "this customer's 7-day mean" in pd.read_csv("job/suspects.csv")["reasons"][0]


def test_score_uses_history(cli, detector):
    cli("score", "detector.npz", "later.csv", "--history", "pool.csv", "-o", "scores.csv")
    np.testing.assert_allclose(
        pd.read_csv("scores.csv")["score"], detector.decision_function(X)[2000:], atol=1e-4
    )


def test_score_without_history_names_flag(cli, detector):
    cli("score", "detector.npz", "later.csv", "-o", "scores.csv")
    assert "7 days as --history" in cli.err


def test_history_is_not_overwritten(cli, detector):
    arguments = "later.csv", "--history", "pool.csv", "-o", "pool.csv", "--force"
    assert "is an input" in cli.expect_error("score", "detector.npz", *arguments)


def test_scores_match_on_cluster(cli, detector, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("GPU_SAMPLING_BLOCK_VALUES", "500")
    X[2000:].to_parquet("later.parquet", row_group_size=300)
    command = "score", "detector.npz", "later.parquet", "--history", "pool.csv", "--flagged", "--explain"
    cli(*command, "-o", "local.csv")
    options = {"dashboard_address": None, "silence_logs": logging.CRITICAL, "host": "127.0.0.1"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        cli(*command, "-o", "cluster.csv", "--scheduler", cluster.scheduler_address)
    pd.testing.assert_frame_equal(pd.read_csv("cluster.csv"), pd.read_csv("local.csv"), atol=1e-4)
