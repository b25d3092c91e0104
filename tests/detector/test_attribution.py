"""Feature attributions."""

import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import gpu_sampling as gs
from gpu_sampling.execution.feature_batch import FeatureBatch

RNG = np.random.default_rng(0)
POOL = pd.DataFrame(RNG.normal(size=(2000, 3)).round(2), columns=["heat", "noise", "speed"])
POOL["site"] = RNG.choice(["north", "south", "pit"], 2000, p=[0.6, 0.35, 0.05])
IS_RARE = (POOL["heat"] > 1.6) | (POOL["site"] == "pit")
ROWS = pd.DataFrame(
    {"site": ["north", "pit", "north"], "speed": 0.1, "noise": [-3.1, 2.9, 0], "heat": [2.4, 0, np.nan]},
    index=["high heat", "rare site", "missing heat"],
)


def train_detector(X=POOL, y=IS_RARE, label_count=600, **options):
    job = gs.Job(X, random_state=0, **options)
    job.learn(range(label_count), np.asarray(y)[:label_count])
    return job.detector


@pytest.mark.parametrize(
    "learner", [None, LogisticRegression(), RandomForestClassifier(30), KNeighborsClassifier()], ids=repr
)
def test_relevant_column_ranks_above_most_unusual_value(learner):
    explanations = train_detector(learner=learner).explain(ROWS)
    assert re.match(r"heat = 2\.4 \(usually -?0\.\d+, \+\d", explanations["high heat"])
    assert explanations["rare site"].startswith("site = pit (+")


def test_loaded_detector_explains_every_input_type_identically(tmp_path):
    detector = train_detector()
    expected = detector.explain(ROWS).tolist()
    detector.save(tmp_path / "detector.npz")
    ROWS.to_parquet(tmp_path / "rows.parquet")
    loaded = gs.load(tmp_path / "detector.npz")
    for rows in (tmp_path / "rows.parquet", dd.from_pandas(ROWS, npartitions=2, sort=False)):
        assert loaded.explain(rows).tolist() == expected
    assert loaded.explain(ROWS.iloc[1].to_dict()).tolist() == expected[1:2]


def test_attributions_sum_to_score_difference():
    X = RNG.normal(size=(1000, 2))
    detector = train_detector(X, X[:, 0] - X[:, 1] > 2)
    baseline = detector.summary.baseline_row
    rows = np.array([[2, -1.5], [-2, baseline[1]], baseline])
    scores = detector.decision_function(rows)
    # With two columns the attributions are Shapley values, which are additive.
    attributions = detector.explainer.compute_attributions(FeatureBatch(rows))
    np.testing.assert_allclose(attributions.sum(axis=1), scores - scores[2], atol=1e-4)
    both, one, neither = detector.explain(rows)
    assert "column 0 = 2 (" in both
    assert "column 1 = -1.5 (" in both
    assert one == f"column 0 = -2 (usually {baseline[0]:.4g}, {scores[1] - scores[2]:+.2f})"
    assert "typical" in neither


def test_relevant_column_is_found_in_wide_table():
    X = RNG.normal(size=(1500, 120))
    X[::20, 77] += 5
    explanations = train_detector(X, X[:, 77] > 3.5).explain(X[600::20])
    assert all(text.startswith("column 77 ") for text in explanations)


def test_tokens_and_sparse_entries_are_quoted():
    words = RNG.choice([f"word{n}" for n in range(300)], (800, 8))
    words[::10, 3] = "jackpot"
    is_rare = np.arange(800) % 10 == 0
    notes = pd.DataFrame({"note": list(map(" ".join, words))})
    assert re.match(
        r"note = .* \(has .jackpot", train_detector(notes, is_rare, 300).explain(notes[700:701]).iloc[0]
    )
    X = sparse.random_array((800, 500), density=0.01, rng=0).tolil()
    X[:, 0] = RNG.normal(size=(800, 1))
    X[::10, 400] = 1
    X = X.tocsr()
    assert re.match(r"X \(has [^;]*400", train_detector(X, is_rare, 300).explain(X[700:701])[0])
    first_column = X[:, [0]].toarray()[:, 0]
    explanations = train_detector(X, first_column > 1, 300).explain(X * 3)
    assert explanations[first_column.argmax()].startswith("column 0 = ")


def test_format_1_detector_explains_rows(request):
    directory = request.path.parents[1] / "formats" / "version_1"
    detector = gs.load(directory / "detector.npz")
    top_row = detector.decision_function(directory / "table.csv").argmax()
    explanation = detector.explain(directory / "table.csv")[top_row]
    assert explanation.split(" = ")[0] in detector.feature_names_in_
    assert "+" in explanation
