"""Audits and estimates of a pool with an added part, whose rows the detector misclassifies."""

from dataclasses import replace

import numpy as np
import pytest
from job_tools import set_state

import gpu_sampling as gs
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.evaluation import confidence_intervals
from gpu_sampling.job.job import get_context

X = np.random.default_rng(0).normal(size=(4500, 3))
OLD, NEW = slice(3000), slice(3000, None)
Y = np.append(X[OLD, 0] > 1.6, X[NEW, 1] > 1.1)


def label_rows(job, rows):
    job.learn(rows, Y[rows])
    return rows


@pytest.fixture
def job():
    return create_job(seed=0)


def create_job(seed):
    job = gs.Job(X[OLD], random_state=seed)
    for step, n in ((job.pick, 40), (job.pick, 20), (job.audit, 100)):
        label_rows(job, step(n))
    job.add(X[NEW])
    return job


def compute_coverage(job, part):
    """Return whether the intervals for the count, precision and recall each contain the true value."""
    rows = slice(None) if part is None else (OLD, NEW)[part]
    estimate = job.estimate(part)
    y = Y[rows]
    flagged = job.detector.predict(X[rows]) == 1
    assert (estimate.rows, estimate.flagged) == (len(y), flagged.sum())
    true_values = y.sum(), y[flagged].mean(), y[flagged].sum() / y.sum()
    intervals = estimate.positives, estimate.precision, estimate.recall
    return [
        interval.low <= value <= interval.high for interval, value in zip(intervals, true_values, strict=True)
    ]


def test_earlier_audit_does_not_bound_new_part(job):
    total, old, new = job.estimate(), job.estimate(0), job.estimate(1)
    assert (new.positives.low, new.positives.high, new.audited, old.audited) == (0, 1500, 0, 100)
    assert (total.positives.low, total.positives.high) == (old.positives.low, old.positives.high + 1500)
    assert np.isnan(total.positives.value)
    assert "Parts with no audit: 1." in str(total)


@pytest.mark.parametrize("part", [1, None])
def test_intervals_cover_each_part_and_whole_pool(job, part, monkeypatch):
    monkeypatch.setattr(confidence_intervals, "N_DRAWS", 2000)
    initial_state = get_context(job).state
    runs = []
    for seed in range(25):
        set_state(job, replace(initial_state, seed=seed))
        rows = label_rows(job, job.audit(150, part=part))
        assert (rows >= 3000).mean() == pytest.approx(1 if part else 1 / 3, abs=0 if part else 0.1)
        runs.append(compute_coverage(job, None) + compute_coverage(job, 1))
    assert np.mean(runs) >= 0.95


@pytest.mark.parametrize("part", [1, None])
def test_mean_point_estimates_are_near_the_true_counts(part, monkeypatch):
    monkeypatch.setattr(confidence_intervals, "N_DRAWS", 100)
    count_estimates = []
    for job in map(create_job, range(120)):  # one run's standard deviation is up to 30% of the count
        label_rows(job, job.audit(150, part=part))
        count_estimates.append((job.estimate().positives.value, job.estimate(1).positives.value))
    # Point estimates use the scores, which are uninformative in part 1. A pool-wide audit has 50 rows there.
    assert np.mean(count_estimates, axis=0) == pytest.approx(
        [Y.sum(), Y[NEW].sum()], rel=0.2 if part else 0.25
    )


def test_exhaustive_audit_of_part_is_exact(job):
    assert sorted(label_rows(job, job.audit(5000, part=1))) == list(range(3000, 4500))
    new = job.estimate(1).positives
    assert new.low == new.value == new.high == Y[NEW].sum()
    assert not len(job.audit(5, part=1))
    assert job.workload(part=1)[-1].caught == new
    assert [forecast.labels for forecast in job.plan_audit(part=1)] == [0]


@pytest.mark.parametrize("part", [2, -1, "1", True, 0.5])
def test_invalid_part_is_rejected(job, part):
    with pytest.raises(gs.InputError, match="parts 0 to 1"):
        job.estimate(part)


def test_audit_scorer_scans_only_its_parts(job, monkeypatch):
    block_sizes, score_block = [], Scorer.score_block

    def count_scanned_rows(scorer, block, float64=False):
        if not float64:  # float64 is used only for labelled and sampled rows
            block_sizes.append(len(block))
        return score_block(scorer, block, float64=float64)

    monkeypatch.setattr(Scorer, "score_block", count_scanned_rows)
    label_rows(job, job.audit(50, part=1))
    assert sum(block_sizes) == 4500
    block_sizes.clear()
    job.estimate()  # only the first audit has a different model
    assert sum(block_sizes) == 3000
