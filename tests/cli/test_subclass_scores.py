"""The `kind` and `probability_*` columns that `score` writes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpu_sampling as gs

NAMES = ["=1+1", 'hot, "dry"', "摩耗"]
COLUMNS = [f"probability_{name}" for name in NAMES]
VALUES = np.random.default_rng(0).normal(size=(600, 3))
VALUES[np.arange(60), np.arange(60) % 3] += 6
FRAME = pd.DataFrame(VALUES.round(3), columns=["kind", "speed", COLUMNS[2]])  # two names conflict
ROWS = np.r_[:30, 100:160]


def create_detector(kinds):
    job = gs.Job(FRAME, random_state=0)
    job.learn(ROWS, ROWS < 60, kinds)
    return job.detector


@pytest.fixture(scope="module")
def detector():
    return create_detector([*NAMES * 10, *[None] * 60])


@pytest.fixture
def score(cli, detector):
    detector.save("detector.npz")
    FRAME.to_csv("table.csv", index=False)

    def score_table(*flags, table="table.csv", output="scores.parquet"):
        cli("score", "detector.npz", table, "-o", output, *flags)
        return pd.read_parquet(output) if output.endswith("parquet") else pd.read_csv(output)

    return score_table


def test_columns_follow_the_probability_and_conflicts_are_renamed(score):
    inputs = ["kind_original", "speed", f"{COLUMNS[2]}_original"]
    assert list(score()) == ["row", "score", "flagged", "in_range", "probability", "kind", *COLUMNS, *inputs]


@pytest.mark.parametrize("output", ["scores.parquet", "scores.csv", "scores.csv.gz"])
def test_probabilities_match_python(score, detector, output):
    assert_allclose(score(output=output)[COLUMNS], detector.predict_kind_proba(FRAME), atol=1e-4)


def test_kinds_match_python(score, detector):
    assert_array_equal(score()["kind"], detector.predict_kind(FRAME))


def test_kind_is_not_a_formula_in_csv(score):
    assert score(output="scores.csv")["kind"][:3].tolist() == ["'=1+1", *NAMES[1:]]


def test_output_can_be_scored_again(score):
    expected = score(output="first.csv")
    score(table="first.csv", output="second.csv")
    assert_allclose(score(table="second.csv")[COLUMNS], expected[COLUMNS], atol=1e-6)


@pytest.mark.parametrize("name", ["score", "probability", "flagged"])
def test_labelled_output_is_imported_if_a_feature_is_named_like_a_result(cli, name):
    FRAME.set_axis([name, "speed", "wear"], axis=1).to_csv("table.csv", index=False)
    job = gs.Job("table.csv", random_state=0)
    job.learn(ROWS, ROWS < 60)
    job.detector.save("detector.npz")
    cli("score", "detector.npz", "table.csv", "-o", "scores.csv")
    job.import_labels(pd.read_csv("scores.csv")[58:62].assign(label=[1, 1, 0, 0]))
    assert [job.labels[row] for row in range(58, 62)] == [True, True, False, False]


def test_flagged_rows_have_the_same_results(score):
    expected = score().query("flagged == 1").reset_index(drop=True)
    pd.testing.assert_frame_equal(score("--flagged"), expected, atol=1e-4)


def test_table_without_flagged_rows_has_the_columns(score):
    FRAME[100:105].to_csv("normal.csv", index=False)
    assert list(score("--flagged", table="normal.csv")) == list(score())


def test_cluster_writes_the_same_results(score):
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "dashboard_address": None, "protocol": "tcp", "host": "127.0.0.1"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        result = score("--scheduler", cluster.scheduler_address)
    pd.testing.assert_frame_equal(result, score(), atol=1e-4)


def test_detector_without_kinds_adds_no_column(score):
    create_detector(None).save("detector.npz")
    assert list(score()) == ["row", "score", "flagged", "in_range", "probability", *FRAME]


@pytest.mark.parametrize(
    ("command", "expected_count"),
    [(["learn", "--any-row"], 0), (["import-labels"], 0), (["import-labels", "--kind-column", "kind"], 3)],
)
def test_predicted_kinds_are_not_learnt_unless_requested(cli, score, command, expected_count):
    score()[:6].assign(label=1).to_csv("reviewed.csv", index=False)
    cli.pick_sheet("table.csv")
    cli(*command, "reviewed.csv", "--job", "job")
    job = gs.Job(directory="job")
    assert (len(job.labels), len(job.kinds)) == (6, expected_count)
