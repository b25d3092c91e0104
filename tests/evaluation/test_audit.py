"""`Job.audit` and `Job.estimate`, against the ground truth of fully labelled pools."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from job_tools import set_state
from numpy.testing import assert_array_equal

import gpu_sampling as gs
from gpu_sampling.evaluation import confidence_intervals
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.job.job import get_context


def make_noisy_pool(n_rows=3000, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 3))
    return X, X[:, 0] + 0.3 * rng.normal(size=n_rows) > 1.6


def label_rows(job, y, rows):
    job.learn(rows, y[rows])
    return rows


def train_job(X, y, **options):
    job = gs.Job(X, random_state=0, **options)
    for n in (40, 20):
        label_rows(job, y, job.pick(n))
    return job


def get_intervals(estimate):
    return estimate.positives, estimate.precision, estimate.recall


def compute_true_values(job, X, y):
    flagged = job.detector.predict(X) == 1
    true_positives = y[flagged].sum()
    precision = true_positives / flagged.sum() if flagged.any() else math.nan
    recall = true_positives / y.sum() if y.any() else math.nan
    return y.sum(), precision, recall


def has_note(estimate, text):
    return any(text in note for note in estimate.notes)


def test_audit_draws_unqueried_rows_and_does_not_change_detector():
    X, y = make_noisy_pool()
    job = train_job(X, y)
    label_rows(job, y, np.arange(0, 3000, 100))
    queried = {*job.labels, *job.pick(10)}
    scores = job.detector.decision_function(X)
    first = label_rows(job, y, job.audit(100))
    second = label_rows(job, y, job.audit(50))
    assert len({*first, *second, *job.pick(20)} - queried) == 170
    assert_array_equal(job.detector.decision_function(X), scores)
    assert job.estimate().audited == 150
    assert 20 <= (scores[first] > 0).sum() <= 40


def test_bounds_without_audit_follow_from_labels_alone():
    X, y = make_noisy_pool()
    job = train_job(X, y)
    estimate = job.estimate()
    confirmed = sum(job.labels.values())
    assert (estimate.positives.low, estimate.positives.high) == (confirmed, confirmed + 3000 - 60)
    assert all(math.isnan(interval.value) for interval in get_intervals(estimate))
    assert has_note(estimate, "No audit")
    assert "not known" in str(estimate)
    assert json.loads(json.dumps(estimate.to_json(), allow_nan=False))["positives"]["value"] is None
    job.audit(30)
    assert job.estimate().positives.high == estimate.positives.high
    assert (job.estimate().audited, job.estimate().unanswered) == (0, 30)


def test_audit_without_positives_bounds_count():
    job = gs.Job(make_noisy_pool()[0], random_state=0)
    label_rows(job, np.zeros(3000, bool), job.audit(100))
    estimate = job.estimate()
    assert estimate.positives.low == 0
    assert estimate.positives.value < 5
    assert 3000 * 0.03 < estimate.positives.high < 3000 * 0.1  # 100 uniform rows would give 3.6%
    assert math.isnan(estimate.precision.value)
    assert math.isnan(estimate.recall.value)
    assert has_note(estimate, "No positive")
    assert has_note(estimate, "flags no row")
    assert has_note(estimate, "too small")
    assert has_note(estimate, "allowance for positives")


def test_exhaustive_audit_gives_exact_estimates():
    X, y = make_noisy_pool(400)
    job = train_job(X, y)
    label_rows(job, y, job.audit(30))
    assert len(label_rows(job, y, job.audit(1000))) == 310
    for interval, truth in zip(get_intervals(job.estimate()), compute_true_values(job, X, y), strict=True):
        assert interval.low == interval.value == interval.high == truth
    assert len(job.audit(5)) == 0
    assert len(get_context(job).state.audits) == 2


def test_released_audit_is_excluded_from_estimates():
    X, y = make_noisy_pool()
    job = gs.Job(X, random_state=0)
    label_rows(job, y, job.audit(100))
    assert job.estimate().recall.high == 0
    assert job.estimate().confirmed > 0
    job.pick(10)
    estimate = job.estimate()
    assert estimate.audited == 0
    assert math.isnan(estimate.precision.value)
    assert has_note(estimate, "now train")


def test_corrected_labels_give_same_estimate_as_correct_labels():
    X, y = make_noisy_pool()
    expected, corrected = train_job(X, y), train_job(X, y)
    label_rows(expected, y, expected.audit(60))
    rows = label_rows(corrected, ~y, corrected.audit(60))
    assert corrected.estimate().positives.low > expected.estimate().positives.high
    label_rows(corrected, y, rows)
    assert corrected.estimate() == expected.estimate()


def test_additional_audit_narrows_intervals():
    X, y = make_noisy_pool()
    job = train_job(X, y)
    widths = []
    for n in (100, 1, 200):
        label_rows(job, y, job.audit(n))
        widths.append(np.array([interval.high - interval.low for interval in get_intervals(job.estimate())]))
    assert (widths[1] < 1.1 * widths[0]).all()
    assert (widths[2] < 0.8 * widths[0]).all()


def label_full_audit(job, y):
    label_rows(job, y, job.audit(60))


def label_half_audit(job, y):
    label_rows(job, y, job.audit(120)[:60])


def skip_positives(job, y):
    rows = job.audit(100)
    label_rows(job, y, rows[~y[rows] | (np.arange(100) % 4 == 0)])


def label_top_rows_after_audit(job, y):
    label_rows(job, y, job.audit(60))
    label_rows(job, y, job.suspects(80))


def audit_two_models(job, y):
    label_rows(job, y, job.audit(30))
    label_rows(job, y, job.pick(20))
    label_rows(job, y, job.audit(30))


def run_with_seeds(scenario, n_runs):
    """Return (intervals, true values) for each run of `scenario`, from one trained state with a new seed."""
    X, y = make_noisy_pool()
    job = train_job(X, y)
    initial_state, runs = get_context(job).state, []
    for seed in range(n_runs):
        set_state(job, replace(initial_state, seed=seed))
        scenario(job, y)
        runs.append((get_intervals(job.estimate()), compute_true_values(job, X, y)))
    return runs


@pytest.mark.parametrize(
    "scenario",
    [label_full_audit, label_half_audit, skip_positives, label_top_rows_after_audit, audit_two_models],
)
def test_intervals_have_nominal_coverage_and_count_is_unbiased(scenario, monkeypatch):
    monkeypatch.setattr(confidence_intervals, "N_DRAWS", 2000)
    runs = run_with_seeds(scenario, 60)
    covered = [[i.low <= truth <= i.high for i, truth in zip(*run, strict=True)] for run in runs]
    assert np.mean(covered, axis=0).min() >= 0.93
    if scenario is not skip_positives:
        errors = np.array([estimated[0].value - actual[0] for estimated, actual in runs])
        assert abs(errors.mean()) < 0.06 * make_noisy_pool()[1].sum()


def test_estimates_are_unbiased_when_model_overfits_later_labels():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(700, 25))
    y = X[:, 0] + rng.normal(size=700) > 1.4
    errors, covered = [], []
    for seed in range(40):
        job = gs.Job(X, random_state=seed)
        for step, n in ((job.pick, 40), (job.audit, 200), (job.pick, 250)):
            label_rows(job, y, step(n))
        pairs = list(zip(get_intervals(job.estimate()), compute_true_values(job, X, y), strict=True))
        errors.append([interval.value / truth - 1 for interval, truth in pairs])
        covered.append([interval.low <= truth <= interval.high for interval, truth in pairs])
    assert np.mean(covered) >= 0.93
    assert abs(np.mean(errors, axis=0)).max() < 0.08


def test_skipped_rows_widen_interval_but_unreached_rows_do_not():
    X, y = make_noisy_pool()
    first_half, second_half = train_job(X, y), train_job(X, y)
    label_rows(first_half, y, first_half.audit(100)[:50])
    label_rows(second_half, y, second_half.audit(100)[50:])
    stopped, skipped = first_half.estimate(), second_half.estimate()
    assert stopped.unanswered == skipped.unanswered == 50
    assert has_note(stopped, "not reached")
    assert has_note(skipped, "skipped")
    assert stopped.positives.high < 1000 < skipped.positives.high


@settings(max_examples=60)
@given(
    st.sampled_from([1, 2, 5, 40, 200]),
    st.sampled_from([1, 3, 1000]),
    st.sampled_from([0, 0.1, 0.5, 1]),
    st.lists(
        st.tuples(st.sampled_from(["pick", "audit", "audit", "suspects"]), st.integers(0, 30)), max_size=4
    ),
    st.sampled_from([0, 0.3]),
)
def test_intervals_are_valid_for_any_label_history(n_rows, n_distinct, prevalence, steps, skip_rate):
    rng = np.random.default_rng(n_rows)
    X = rng.normal(size=(n_distinct, 2))[rng.integers(n_distinct, size=n_rows)]
    y = rng.random(n_rows) < prevalence
    job = gs.Job(X, random_state=0)
    for step, n in steps:
        rows = getattr(job, step)(n)
        label_rows(job, y, rows[rng.random(len(rows)) >= skip_rate])
    estimate, n_unlabelled = job.estimate(), n_rows - len(job.labels)
    assert estimate.confirmed == sum(job.labels.values())
    assert estimate.flagged == job.detector.predict(X).sum()
    assert (
        estimate.confirmed
        <= estimate.positives.low
        <= estimate.positives.high
        <= estimate.confirmed + n_unlabelled
    )
    assert (estimate.positives.low == estimate.positives.high) == (n_unlabelled == 0)
    for interval, truth, maximum in zip(
        get_intervals(estimate), compute_true_values(job, X, y), (n_rows, 1, 1), strict=True
    ):
        assert {type(number) for number in vars(interval).values()} == {float}
        assert 0 <= interval.low <= interval.high <= maximum
        assert math.isnan(interval.value) or interval.low <= interval.value <= interval.high
        assert interval.low < interval.high or interval.value == truth
    json.dumps(estimate.to_json(), allow_nan=False)


def test_results_do_not_depend_on_block_size_or_thread_count(set_block_size):
    X, y = make_noisy_pool()
    results = []
    for block_values, thread_count in ((10**6, 1), (500, 2)):
        set_block_size(block_values, thread_count)
        job = train_job(X, y)
        results.append((label_rows(job, y, job.audit(80)).tolist(), job.estimate()))
    assert results[0] == results[1]


@pytest.mark.parametrize("source_type", ["file", "dask"])
def test_file_and_dask_sources_match_array(source_type, tmp_path):
    X, y = make_noisy_pool()
    if source_type == "file":
        source = tmp_path / "pool.csv"
        np.savetxt(source, X, delimiter=",", header="a,b,c", comments="")
    else:
        source = pytest.importorskip("dask.array").from_array(X, chunks=(700, 3))
    reference, job = train_job(X, y), train_job(source, y)
    assert_array_equal(label_rows(job, y, job.audit(50)), label_rows(reference, y, reference.audit(50)))
    assert job.estimate() == reference.estimate()


def test_reopened_job_restores_audit_scorer(tmp_path):
    X, y = make_noisy_pool()
    X[::7, 1] = np.nan
    job = train_job(X, y, directory=tmp_path)
    scores = job.detector.scorer.score_on_host(FeatureBatch(X))
    label_rows(job, y, job.audit(60))
    label_rows(job, y, job.pick(20))
    reopened = gs.Job(X, directory=tmp_path)
    assert reopened.estimate() == job.estimate()
    audit_scorer = get_context(reopened).state.history.audits[0].strata.scorer
    assert_array_equal(audit_scorer.score_on_host(FeatureBatch(X)), scores)
