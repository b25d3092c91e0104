"""The default threshold is near the best F1, however the labelled rows were selected."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, precision_recall_curve

import gpu_sampling as gs
from gpu_sampling.training.default_threshold import estimate_threshold, limit_sparse_threshold
from gpu_sampling.training.trained_model import TrainingLabels

X, Y = gs.paper_pool(20_000)


def compute_relative_f1(y, scores):
    precision, recall, _ = precision_recall_curve(y, scores)
    return f1_score(y, scores > 0) / np.max(2 * precision * recall / (precision + recall + 1e-12))


def evaluate_unlabelled_rows(job):
    rows = np.setdiff1d(np.arange(len(Y)), list(job.labels))
    return compute_relative_f1(Y[rows], job.detector.decision_function(X[rows]))


def make_labels(positive):
    return TrainingLabels(np.arange(len(positive)), positive, np.ones(len(positive)), np.zeros_like(positive))


def label_rows(job, rows, y=Y):
    job.learn(rows, y[rows])
    return job


def run_rounds(job):
    for n in (40, 30, 30):
        label_rows(job, job.pick(n))
    return job


def test_queried_labels_give_nearly_the_best_f1():
    assert evaluate_unlabelled_rows(run_rounds(gs.Job(X, random_state=0))) > 0.95


@pytest.mark.parametrize("random_count", [0, 300])
def test_imported_positives_give_nearly_the_best_f1(random_count):
    rows = np.union1d(np.flatnonzero(Y)[-300:], np.arange(random_count))
    assert evaluate_unlabelled_rows(label_rows(gs.Job(X, random_state=0), rows)) > 0.9


def test_reviewed_suspects_do_not_hide_the_remaining_positives():
    job = run_rounds(gs.Job(X, random_state=0))
    assert evaluate_unlabelled_rows(label_rows(job, job.suspects(300))) > 0.95


def make_weak_texts():
    rng = np.random.default_rng(0)
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefghijklmnop"), (1020, 6))])
    y = rng.random(4000) < 0.06
    topic_counts = rng.poisson(np.where(y, 2.5, 0.6))
    texts = [" ".join([*rng.choice(words[20:], 14), *rng.choice(words[:20], k)]) for k in topic_counts]
    return pd.DataFrame({"text": texts}), y


def test_queried_weak_text_flags_unlabelled_rows():
    frame, y = make_weak_texts()
    ratios = []
    for seed in range(3):
        job = gs.Job(frame, random_state=seed)
        for n in (40, 30, 30):
            label_rows(job, job.pick(n), y)
        rows = np.setdiff1d(np.arange(len(y)), list(job.labels))
        ratios.append(compute_relative_f1(y[rows], job.detector.decision_function(frame.iloc[rows])))
    assert np.mean(ratios) > 0.65


def test_weak_text_gives_nearly_the_best_f1():
    frame, y = make_weak_texts()
    job = label_rows(gs.Job(frame[:2000], random_state=0), np.arange(400), y)
    assert compute_relative_f1(y[2000:], job.detector.decision_function(frame[2000:])) > 0.8


@pytest.mark.parametrize(
    ("positive_score", "positive_count", "expected_count"), [(-1, 10, 30), (-1, 80, 150), (1, 10, 0)]
)
def test_weak_sparse_model_has_minimum_flag_count(positive_score, positive_count, expected_count):
    sample, positive = np.linspace(-2, 0, 10_000), np.arange(200) < positive_count
    limit = limit_sparse_threshold(np.where(positive, positive_score, -2), positive, sample, len(sample))
    assert (sample > limit).sum() == expected_count


def test_audit_labels_do_not_move_the_threshold():
    job = run_rounds(gs.Job(X, random_state=0))
    expected = job.detector.scorer.threshold
    assert label_rows(job, job.audit(200), 1 - Y).detector.scorer.threshold == expected


def test_uninformative_scores_flag_few_rows():
    scores = np.random.default_rng(0).normal(-2, 0.1, 4600)
    threshold = estimate_threshold(scores[:600], make_labels(np.arange(600) < 6), scores[600:], 50_000)
    assert (scores > threshold).mean() < 0.05


@pytest.mark.parametrize("sample_count", [0, 1000])
def test_threshold_separates_two_valued_scores(sample_count):
    positive, sample = np.arange(100) < 20, np.where(np.arange(sample_count) < 50, 1.0, -1.0)
    held_out = np.where(positive, 1.0, -1.0)
    assert -1 < estimate_threshold(held_out, make_labels(positive), sample, 100 + sample_count) < 1
