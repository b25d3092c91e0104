"""Subclasses of the positive class: their sample weights, and `Job.review_kinds`."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import gpu_sampling as gs
from gpu_sampling.training.trained_model import compute_subclass_weights

X = np.random.default_rng(0).normal(size=(4000, 4))
SUBCLASSES = np.full(len(X), None)
SUBCLASSES[:300], SUBCLASSES[300:360] = "common", "seldom"
X[:300, 0] += 5
X[300:360, 1] += 4
LABELLED_ROWS = np.r_[:100, 300:303, 1000:1300]


def create_labelled_job(subclasses, **settings):
    job = gs.Job(X, random_state=0, **settings)
    job.learn(LABELLED_ROWS, LABELLED_ROWS < 360, subclasses)
    return job


@pytest.mark.parametrize(("learner", "min_recall_gain"), [(None, 0), (LogisticRegression(C=0.1), 0.4)])
def test_subclass_weights_improve_recall_of_a_small_subclass(learner, min_recall_gain):
    """The default ensemble rarely needs the weights, but a linear model does."""
    job = create_labelled_job(None, learner=learner)
    before = job.detector.predict(X)
    job.learn(LABELLED_ROWS, LABELLED_ROWS < 360, SUBCLASSES[LABELLED_ROWS])
    after = job.detector.predict(X)
    assert after[303:360].mean() >= max(0.6, before[303:360].mean() + min_recall_gain)
    assert after[100:300].mean() > 0.85
    assert after[360:].mean() < 0.06


def test_learner_without_sample_weights_is_supported():
    job = create_labelled_job(SUBCLASSES[LABELLED_ROWS], learner=KNeighborsClassifier())
    assert job.detector.predict(X[100:300]).mean() > 0.9


def test_small_subclasses_are_upweighted_to_the_mean():
    rows, is_positive = np.arange(14), np.arange(14) < 12
    subclasses = dict.fromkeys(range(9), "a") | {9: "b", 10: "b"}
    assert compute_subclass_weights(rows, is_positive, subclasses).tolist() == [1] * 9 + [2, 2] + [1] * 3
    assert (compute_subclass_weights(rows, is_positive, {}) == 1).all()
    assert (compute_subclass_weights(rows, rows < 0, {}) == 1).all()


def test_review_reports_labels_examples_and_likely_rows():
    job = create_labelled_job(SUBCLASSES[LABELLED_ROWS])
    review, scores = job.review_kinds(), job.detector.decision_function(X)
    assert [(subclass.name, subclass.labels, subclass.examples) for subclass in review.kinds] == [
        ("common", 100, [0, 1, 2]),
        ("seldom", 3, [300, 301, 302]),
    ]
    assert sum(subclass.likely for subclass in review.kinds) == (np.delete(scores, LABELLED_ROWS) > 0).sum()
    for subclass, expected_count in zip(review.kinds, (200, 57), strict=True):
        assert set(SUBCLASSES[subclass.likely_rows]) == {subclass.name}
        assert not set(subclass.likely_rows) & set(LABELLED_ROWS)
        assert 0.6 * expected_count < subclass.likely < 1.4 * expected_count
    assert review.still_turning_up
    assert "'seldom'" in str(review)
    job.learn(range(100, 110), [1] * 10, [" COMMON "] * 10)
    assert job.kinds == {"common": 110, "seldom": 3}
    assert "stopped" in job.review_kinds().outlook


def test_review_without_subclasses_counts_unnamed_positives():
    review = create_labelled_job(None).review_kinds()
    assert review.kinds == []
    assert review.unnamed == 103
    assert str(review) == "No rare row has been given a kind."
