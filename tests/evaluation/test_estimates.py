"""Out-of-sample metrics, disputed labels, figures without evidence, and agreement between figures."""

import copy
import math
from dataclasses import astuple
from functools import cache

import numpy as np
import pytest

import gpu_sampling as gs
from gpu_sampling.evaluation import confidence_intervals

N_ROWS = 3000


def make_pool(seed, n_rows=N_ROWS):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 6))
    return X, X[:, 0] + 0.5 * rng.normal(size=n_rows) > 1.9


@cache
def _train_job(seed, audit_size):
    X, y = make_pool(seed)
    job = gs.Job(X, random_state=seed)
    for step, n in ((job.pick, 40), (job.pick, 40), (job.audit, audit_size)):
        rows = step(n)
        job.learn(rows, y[rows])
    return job


def make_job(seed=0, audit_size=200):
    return copy.copy(_train_job(seed, audit_size))


def test_out_of_sample_metrics_match_new_rows_after_suspects_are_reviewed(monkeypatch):
    monkeypatch.setattr(confidence_intervals, "N_DRAWS", 2000)
    X_new, y_new = make_pool(99, 30_000)
    errors, covered, in_sample_errors = [], [], []
    for seed in range(10):
        job, y = make_job(seed), make_pool(seed)[1]
        rows = job.suspects(250)
        job.learn(rows, y[rows])
        estimate, flagged = job.estimate(), job.detector.predict(X_new) == 1
        truths = y_new[flagged].mean(), flagged[y_new].mean()
        pairs = list(
            zip((estimate.out_of_sample_precision, estimate.out_of_sample_recall), truths, strict=True)
        )
        errors.append([interval.value - truth for interval, truth in pairs])
        covered.append([interval.low <= truth <= interval.high for interval, truth in pairs])
        in_sample_errors.append(estimate.precision.value - truths[0])
    assert np.mean(in_sample_errors) > 0.15
    assert abs(np.mean(errors, axis=0)).max() < 0.08
    assert np.mean(covered, axis=0).min() >= 0.9


def test_out_of_sample_metrics_are_nan_without_audit():
    job = make_job(audit_size=0)
    assert math.isnan(job.estimate().out_of_sample_precision.value)
    assert job.estimate().to_json()["out_of_sample_recall"]["value"] is None
    assert "new rows" not in job.detector.describe()


def test_saved_detector_describes_out_of_sample_metrics(tmp_path):
    job = make_job()
    job.detector.save(tmp_path / "detector.npz")
    expected = f"precision {job.estimate().out_of_sample_precision:.0%}"
    assert expected in gs.load(tmp_path / "detector.npz").describe()
    assert expected in str(job.estimate())


@pytest.mark.parametrize("negative_count", [0, 60])
def test_nothing_is_forecast_without_positives(negative_count, tmp_path):
    X, y = make_pool(0)
    job = gs.Job(X, random_state=0)
    job.learn(np.flatnonzero(~y)[:negative_count], np.zeros(negative_count))
    plan = job.plan_audit([100, 1000])
    assert all(math.isnan(forecast.positives.value) for forecast in plan)
    assert all(forecast.positives.low <= y.sum() <= forecast.positives.high for forecast in plan)
    assert "too few labels" in str(plan)
    job.detector.save(tmp_path / "detector.npz")
    assert np.isnan(gs.load(tmp_path / "detector.npz").predict_proba(X[:5])).all()


@pytest.mark.parametrize("seed", range(4))
def test_workload_rises_to_total(seed):
    job = make_job(seed, 60)
    steps, estimate = job.workload(range(100, N_ROWS + 1, 145)), job.estimate()
    assert steps[-1].caught == estimate.positives
    assert (np.diff([astuple(step.caught) + astuple(step.recall) for step in steps], axis=0) >= 0).all()
    assert estimate.in_top.high <= estimate.positives.high
    assert estimate.in_rest.high <= estimate.positives.high


@pytest.mark.parametrize("target", [{"flags": 10}, {"flags": 2000}, {"recall": 0.95}, {"precision": 0.9}])
def test_total_does_not_depend_on_threshold(target):
    job = make_job()
    expected = job.estimate().positives
    assert job.set_threshold(**target).positives == expected
    assert job.workload()[-1].caught == expected
    assert job.plan_audit([10])[0].positives == expected


@pytest.mark.parametrize("metric", ["precision", "recall"])
@pytest.mark.parametrize("audit_size", [30, 200])
def test_reported_lower_bound_can_be_guaranteed(metric, audit_size):
    job = make_job(1, audit_size)
    bound = getattr(job.estimate(), metric).low
    assert job.set_threshold(**{metric: bound}, guaranteed=True).guaranteed


def test_reported_lower_bound_at_flag_count_can_be_guaranteed():
    job = make_job(1)
    bound = job.set_threshold(flags=60).precision.low
    assert job.set_threshold(precision=bound - 0.02, guaranteed=True).guaranteed


def test_dispute_withdraws_guarantee():
    job, y = make_job(audit_size=0), make_pool(0)[1]
    rows = job.audit(400)
    job.learn(rows, y[rows], by="Ada")
    job.set_threshold(precision=0.5, guaranteed=True)
    job.learn(rows[:1], ~y[rows[:1]], by="Ben")
    assert not job.estimate().guaranteed


def test_one_positive_label_gives_no_confident_probability():
    X, y = make_pool(0)
    job = gs.Job(X, random_state=0)
    job.learn([np.argmax(y)], [1])
    assert job.detector.predict_proba(X)[:, 1].max() < 0.7


def test_disputes_widen_intervals_until_they_are_decided():
    job, y = make_job(audit_size=0), make_pool(0)[1]
    rows = job.audit(600)
    is_flipped = np.random.default_rng(0).random(600) < 0.05
    job.learn(rows, y[rows] ^ is_flipped, by="Ada")
    assert job.estimate().positives.low > y.sum()
    assert "assume that the labels are correct" in str(job.estimate())
    job.learn(rows, y[rows], by="Ben")
    disputed = job.estimate()
    assert disputed.positives.low <= y.sum() <= disputed.positives.high
    assert disputed.positives.value == pytest.approx(y.sum(), rel=0.3)
    assert f"labellers disagree: {is_flipped.sum()}" in str(disputed)
    job.learn(rows, y[rows], by="Ben", decide=True)
    assert job.estimate().positives.high < 0.7 * disputed.positives.high
