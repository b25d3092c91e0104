"""`simulate` and `demo`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from cli_tools import HEADER, IS_RARE, make_table_rows, write_csv
from sklearn.metrics import average_precision_score, recall_score

import gpu_sampling as gs
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.simulation import known_labels, synthetic
from gpu_sampling.simulation.trials import TrainTestSplit, run_simulation

FAST_FLAGS = ("--budget", 30, "--runs", 1)
PNG_SIGNATURE = b"\x89PNG"


def write_labelled_table(true_labels, header=True):
    lines = [[*line[2:], value] for line, value in zip(make_table_rows(), true_labels, strict=True)]
    write_csv("known.csv", [[*HEADER[2:], "state"], *lines] if header else lines)
    return "known.csv"


def read_labelled_table(positive=None):
    return known_labels.read_labelled_table(
        ["known.csv"], "state", positive, options=None, features=None, ignore=None
    )


def test_split_is_disjoint_and_stratified():
    split = TrainTestSplit.from_labels(np.arange(600), IS_RARE, seed=0)
    assert sorted([*split.X, *split.X_test]) == list(range(600))
    assert split.y.sum() == 21
    assert split.y_test.sum() == 9
    assert len(split.y_test) == 180
    assert (IS_RARE[split.X] == split.y).all()
    assert (IS_RARE[split.X_test] == split.y_test).all()


def test_metrics_match_manual_job():
    X, y = gs.paper_pool(1500)
    result = run_simulation(FeatureBatch(X), y == 1, 30, [4], "cpu")
    split = TrainTestSplit.from_labels(X, y == 1, 4)
    job = gs.Job(split.X, random_state=4)
    for size in (12, 6, 6, 6):
        rows = job.pick(size)
        job.learn(rows, split.y[rows])
    scores = job.detector.decision_function(split.X_test)
    assert result.rounds[-1]["average_precision"] == average_precision_score(split.y_test, scores)
    assert result.rounds[-1]["recall"] == recall_score(split.y_test, scores > 0)
    assert [step["labels"] for step in result.random] == [12, 18, 24, 30, 120, 300]
    assert result.audits[0]["recall"]["truth"] == recall_score(split.y, job.detector.predict(split.X))
    ratio_errors = []
    for seed in range(80, 100):
        split = TrainTestSplit.from_labels(X, y == 1, seed)
        rows = gs.sample(split.X, 30, "2rs", random_state=split.seed).indices
        ratio_errors.append(abs(split.y.mean() - split.y[rows].mean()))
    assert result.batches == 20
    assert result.one_batch["2rs"]["ratio_error"] == np.mean(ratio_errors)


def test_label_column_is_not_feature(cli):
    random_labels = np.random.default_rng(1).random(600) < 0.2
    path = write_labelled_table(random_labels.astype(int))
    result = json.loads(cli("simulate", path, "--label", "STATE", "--json", *FAST_FLAGS))
    assert max(step["average_precision"] for step in result["rounds"] + result["random"]) < 0.4
    assert "cannot be a feature" in cli.expect_error(
        "simulate", "known.csv", "--label", "state", "--features", "State"
    )


def test_headerless_table_gives_text_and_plot(cli):
    path = write_labelled_table(IS_RARE.astype(int), header=False)
    text = cli("simulate", path, "--label", "column_4", "-o", "c.png", *FAST_FLAGS)
    assert "600 rows, 30 of them rare" in text
    assert all(name in text for name in ("in rounds", "at random", "2RS", "SRS"))
    assert Path("c.png").read_bytes().startswith(PNG_SIGNATURE)


def test_missing_values_skip_only_2rs():
    X, y = gs.paper_pool(600)
    X[::9, 1] = np.nan
    assert list(run_simulation(FeatureBatch(X), y == 1, 20, [0], "cpu").one_batch) == ["adaptive", "srs"]


@pytest.mark.parametrize(
    ("rare", "normal", "positive"),
    [("w", "n", None), ("-1", "1", None), ("1.0", "0.0", "1"), ("Yes", "no", "YES")],
)
def test_positive_class_is_identified_in_any_label_format(cli, rare, normal, positive):
    write_labelled_table(np.where(IS_RARE, rare, normal))
    X, y = read_labelled_table(positive)
    assert X.shape == (600, 3)
    assert (y == IS_RARE).all()


def test_missing_labels_are_dropped(cli):
    write_labelled_table(["", "?", *np.where(IS_RARE, "a", "b")[2:]])
    X, y = read_labelled_table()
    assert (y == IS_RARE[2:]).all()
    assert X.dense[0, 0] == pytest.approx(float(make_table_rows()[2][2]))


def test_subsampling_keeps_labels_aligned(cli, monkeypatch):
    monkeypatch.setattr(known_labels, "MAX_ROWS", 200)
    write_labelled_table(IS_RARE.astype(int))
    X, y = read_labelled_table()
    assert len(X) == 200
    assert (y == (X.dense[:, 0] > 3.7)).all()


@pytest.mark.parametrize(
    ("true_labels", "flags", "message"),
    [
        (np.zeros(600, int), (), "needs both"),
        (np.arange(600) % 3, (), "--positive"),
        (IS_RARE.astype(int), ("--positive", "w"), "not --positive w"),
        (np.arange(600) == 0, (), "two rows of each class"),
        (IS_RARE.astype(int), ("--budget", 420), "below the 420 rows"),
        (IS_RARE.astype(int), ("-o", "known.csv"), "is an input"),
        (IS_RARE.astype(int), ("-o", "curves.txt"), ".png"),
    ],
)
def test_invalid_simulation_input_is_rejected(cli, true_labels, flags, message):
    assert message in cli.expect_error(
        "simulate", write_labelled_table(true_labels), "--label", "state", *flags
    )


def test_two_stage_sampling_beats_random_sampling_on_paper_pool(cli):
    X, y = gs.paper_pool()
    write_csv("paper.csv", [["a", "b", "state"], *zip(*X.T, y, strict=True)])
    result = json.loads(cli("simulate", "paper.csv", "--label", "state", "--json", "--runs", 1))
    assert result["one_batch"]["2rs"]["recall"] > result["one_batch"]["srs"]["recall"]


def test_demo_beats_random_sampling_and_keeps_existing_file(cli):
    Path("gpu-sampling-demo.png").write_text("user data")
    result = json.loads(cli("demo", "--json", "--runs", 2))
    assert result["one_batch"]["adaptive"]["recall"] > result["one_batch"]["srs"]["recall"]
    assert result["rounds"][-1]["f1"] > result["random"][3]["f1"]
    assert Path("gpu-sampling-demo.png").read_text() == "user data"
    assert Path("gpu-sampling-demo-2.png").read_bytes().startswith(PNG_SIGNATURE)
    flags = "--job gpu-sampling-demo --entity-columns customer,shop --time-column time"
    assert f"Next: gpu-sampling label gpu-sampling-demo.csv {flags}" in cli.err
    with_history, without_history = map(float, re.search(r"AP is (\S+)\. .* gives (\S+)\.", cli.err).groups())
    assert with_history > without_history + 0.3


def test_demo_table_is_written_once_and_frauds_are_detected(tmp_path):
    path = tmp_path / "demo.csv"
    _, is_fraud = synthetic.make_payments()
    assert synthetic.write_payments(path) == path
    assert synthetic.write_payments(path) == path  # the unchanged file is reused
    job = gs.Job(path, random_state=0, entity_columns=["customer", "shop"], time_column="time")
    for n in (30, 10, 10):
        rows = job.pick(n)
        job.learn(rows, is_fraud[rows])
    assert is_fraud.mean() == 1 / 50
    assert is_fraud[job.suspects(40)].mean() > 0.9
    path.write_text("user data")
    assert synthetic.write_payments(path).name == "demo-2.csv"
    assert path.read_text() == "user data"
