"""Stopping an audit early: the resulting state, and the coverage of its intervals."""

from functools import cache

import numpy as np
import pytest
from job_tools import set_state

import gpu_sampling as gs
from gpu_sampling.evaluation import confidence_intervals
from gpu_sampling.evaluation.audit_statistics import ScoreRange, StratumCounts
from gpu_sampling.evaluation.strata import Audit
from gpu_sampling.job.audit_stopping import stop_audits
from gpu_sampling.job.job import get_context

X = np.random.default_rng(0).normal(size=(1500, 2))
Y = X[:, 0] > 1.5
POOL_SIZE, AUDIT_SIZE = 100_000, 50


@pytest.fixture
def job(tmp_path):
    job = gs.Job(X, random_state=0, directory=tmp_path)
    job.learn(range(100), Y[:100])
    return job


def label_rows(job, rows):
    job.learn(rows, Y[rows])


def stop_job_audits(job, leased_rows=()):
    set_state(job, stop_audits(get_context(job).state, leased_rows))
    return get_context(job).state


def test_unread_rows_return_to_pool(job):
    rows = job.audit(60)
    label_rows(job, rows[:20])
    state = stop_job_audits(job)
    assert state.audits[0].rows == rows[:20].tolist()
    assert set(state.queried.tolist()) == job.labels.keys()
    assert (job.estimate().audited, job.estimate().unanswered) == (20, 0)


def test_stop_widens_intervals_and_is_stored(job, tmp_path):
    label_rows(job, job.audit(60)[:30])
    prefix = job.estimate().positives
    stop_job_audits(job)
    estimate = gs.Job(X, directory=tmp_path).estimate()
    assert estimate == job.estimate()
    assert estimate.positives.high - estimate.positives.low > 1.3 * (prefix.high - prefix.low)
    assert any("stopped early" in note for note in estimate.notes)


def test_finished_audit_is_unchanged(job):
    rows = job.audit(30)
    label_rows(job, rows)
    before = get_context(job).state
    assert stop_job_audits(job) == before


def test_audit_without_labels_leaves_no_estimate_or_forecast_change(job):
    before = job.estimate().notes, job.plan_audit([100])[1]
    job.audit(60)
    assert not stop_job_audits(job).audits
    assert (job.estimate().notes, job.plan_audit([100])[1]) == before


def test_gaps_and_leased_rows_stay_as_skips(job):
    rows = job.audit(60).tolist()
    label_rows(job, [*rows[:10], rows[11]])
    state = stop_job_audits(job, leased_rows={rows[12]})
    assert state.audits[0].rows == rows[:13]
    assert not state.pending_audit_rows
    label_rows(job, [rows[10], rows[12]])
    assert (job.estimate().audited, job.estimate().unanswered) == (13, 0)


def test_rows_outside_later_sampling_frame_stay_queried(job):
    first, second = job.audit(20), job.audit(20)
    label_rows(job, [*first[:5], *second[:5]])
    state = stop_job_audits(job)
    assert [audit.rows for audit in state.audits] == [first.tolist(), second[:5].tolist()]
    assert not state.pending_audit_rows


def test_forecast_after_stop_matches_next_audit(job):
    label_rows(job, job.audit(600)[:30])
    unstopped_forecast = job.plan_audit([300])[1].positives
    stop_job_audits(job)
    forecast = job.plan_audit([300])[1].positives
    assert forecast.high < unstopped_forecast.high
    label_rows(job, job.audit(300))
    assert forecast.high == pytest.approx(job.estimate().positives.high, rel=0.25)


@cache
def compute_count_interval(size, positive_count, drawn_count):
    """The interval from the first `size` rows of a one-stratum audit."""
    audit = Audit(list(range(size)), None, [], drawn_count=drawn_count)
    excess = size * (audit.compute_variance_factor(dict.fromkeys(audit.rows)) - 1)
    counts = [positive_count, size - positive_count, 0, POOL_SIZE - size, 0, 0, 0, excess]
    stratum = StratumCounts(*np.array(counts, float)[:, None])
    score_range = ScoreRange(POOL_SIZE, POOL_SIZE - size, positive_count, np.nan, [[stratum]], 0)
    _, lower, upper = confidence_intervals.bootstrap_positives(score_range, np.random.default_rng(0))
    return np.quantile(lower, 0.025), np.quantile(upper, 0.975)


def simulate_coverage(prevalence, drawn_count):
    """The labeller knows the truth, and stops if any interval misses it. No stopping rule is worse."""
    draws = np.random.default_rng(0).random((2000, AUDIT_SIZE)) < prevalence

    def is_covered(size, positive_count):
        low, high = compute_count_interval(size, positive_count, drawn_count)
        return low <= prevalence * POOL_SIZE <= high

    sizes = range(1, AUDIT_SIZE + 1)
    return np.mean([all(map(is_covered, sizes, counts)) for counts in draws.cumsum(axis=1).tolist()])


@pytest.mark.parametrize("prevalence", [0.02, 0.1, 0.3])
def test_intervals_cover_under_worst_stopping_rule(prevalence):
    assert simulate_coverage(prevalence, AUDIT_SIZE) >= 0.94


def test_fixed_size_intervals_fail_under_worst_stopping_rule():
    assert simulate_coverage(0.3, None) < 0.85
