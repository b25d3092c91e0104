"""Thresholds, calibration, workloads and audit plans, against the ground truth of fully labelled pools."""

import json
import pickle
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from job_tools import set_state
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

import gpu_sampling as gs
from gpu_sampling.evaluation import confidence_intervals
from gpu_sampling.job.job import get_context
from gpu_sampling.reports.html import build_chart

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6000, 3))
Y = X[:, 0] + 0.3 * RNG.normal(size=len(X)) > 1.6


def label_rows(job, rows, y=Y):
    job.learn(rows, y[rows])
    return rows


def make_audited_job(n=300, source=X, y=Y, seed=0, **options):
    job = gs.Job(source, random_state=seed, **options)
    for step, size in ((job.pick, 40), (job.pick, 20), (job.audit, n)):
        label_rows(job, step(size), y)
    return job


def compute_true_metrics(job):
    flagged = job.detector.predict(X) == 1
    return {"precision": Y[flagged].mean(), "recall": Y[flagged].sum() / Y.sum()}


@pytest.fixture
def job():
    return make_audited_job()


def test_probabilities_are_calibrated_and_monotonic_in_score(job, tmp_path, caplog):
    probabilities = job.detector.predict_proba(X)
    scores = job.detector.decision_function(X)
    assert probabilities.shape == (len(X), 2)
    assert "rough" not in caplog.text
    assert_allclose(probabilities.sum(axis=1), 1)
    positive = probabilities[:, 1]
    assert np.mean((positive - Y) ** 2) < 0.5 * Y.var()
    assert Y[(positive > 0.3) & (positive < 0.7)].mean() == pytest.approx(0.5, abs=0.15)
    assert (np.diff(positive[np.argsort(scores)]) >= 0).all()
    assert positive.min() > 0
    assert positive.max() < 0.999
    job.set_threshold(flags=900)
    job.detector.save(tmp_path / "detector.npz")
    assert_allclose(gs.load(tmp_path / "detector.npz").predict_proba(X), probabilities, atol=1e-5)


def test_probabilities_sum_to_positive_count():
    """One audit's sum has a standard error of 8%, so the test takes the mean over seeds."""
    sums = [make_audited_job(seed=seed).detector.predict_proba(X)[:, 1].sum() for seed in range(6)]
    assert np.mean(sums) == pytest.approx(Y.sum(), rel=0.06)


def test_predict_proba_warns_before_audit(caplog):
    assert 0 < make_audited_job(0).detector.predict_proba(X)[:, 1].sum() < 2 * Y.sum()
    assert "rough" in caplog.text


def test_probabilities_are_calibrated_when_subsample_has_few_positives():
    values = np.random.default_rng(1).normal(size=(300_000, 2)).astype(np.float32)
    y = values[:, 0] > 3.4
    job = gs.Job(values, random_state=0)
    label_rows(job, np.argsort(-values[:, 0])[:300:5], y)
    for step, n in ((job.pick, 40), (job.audit, 300)):
        label_rows(job, step(n), y)
    assert job.detector.predict_proba(values)[:, 1].sum() == pytest.approx(y.sum(), rel=0.25)


def test_workload_covers_truth_and_matches_estimate(job):
    true_positives = Y[np.argsort(-job.detector.decision_function(X))].cumsum()
    steps, estimate = job.workload(), job.estimate()
    covered = [step.caught.low <= true_positives[step.rows - 1] <= step.caught.high for step in steps]
    assert np.mean(covered) > 0.9
    assert (np.diff([(step.rows, step.caught.value) for step in steps], axis=0) > 0).all()
    (current,) = (step for step in steps if step.current)
    assert current.rows == estimate.flagged
    assert current.precision == estimate.precision
    assert current.recall == estimate.recall
    (requested,) = (step for step in job.workload([500]) if not step.current)
    assert 490 <= requested.rows <= 500
    assert "flagged now" in str(steps)


def test_wide_intervals_print_bounds_first_and_top_rows_are_reported_separately():
    job = make_audited_job(40)
    estimate = job.estimate()
    top = np.argsort(-job.detector.decision_function(X))
    assert f"Recall:    {estimate.recall.low:.1%} to {estimate.recall.high:.1%} (95%" in str(estimate)
    assert estimate.in_top.low <= Y[top[: estimate.top_rows]].sum() <= estimate.in_top.high
    assert estimate.in_rest.low <= Y[top[estimate.top_rows :]].sum() <= estimate.in_rest.high
    assert f"could hide up to {estimate.in_rest.high:,.0f}" in str(estimate)


def test_small_audit_does_not_report_full_recall():
    y = X[:, 0] > 2
    recall = make_audited_job(60, y=y).estimate().recall
    assert recall.low < 0.5
    assert recall.value < 0.99


@pytest.mark.parametrize("n", [0, 1, 500, len(X), 10**6])
def test_flags_target_offsets_scores_to_flag_exact_count(job, n):
    before = job.detector.decision_function(X)
    estimate = job.set_threshold(flags=n)
    after = job.detector.decision_function(X)
    assert estimate.flagged == (after > 0).sum() == min(n, len(X))
    assert np.ptp(after - before) < 1e-5
    job.set_threshold()
    assert_array_equal(job.detector.decision_function(X), before)


@pytest.mark.parametrize("learner", [DecisionTreeClassifier(), KNeighborsClassifier(3)])
def test_tied_scores_are_flagged_together(learner):
    job = make_audited_job(learner=learner)
    sizes = np.unique(-job.detector.decision_function(X), return_counts=True)[1].cumsum()
    for n in (1, sizes[0] + 1):
        estimate = job.set_threshold(flags=int(n))
        assert estimate.flagged == job.detector.predict(X).sum() == sizes[0]
        assert "stay together" in str(estimate)
    estimate = job.set_threshold(precision=0.5, guaranteed=True)
    assert estimate.flagged == job.detector.predict(X).sum()
    assert compute_true_metrics(job)["precision"] >= 0.5
    assert job.detector.predict_proba(X)[:, 1].sum() == pytest.approx(Y.sum(), rel=0.3)


@pytest.mark.parametrize(("metric", "target_value"), [("recall", 0.5), ("recall", 0.9), ("precision", 0.6)])
def test_unguaranteed_target_is_met_stored_and_reapplied_after_training(metric, target_value, tmp_path):
    job = make_audited_job(directory=tmp_path)
    estimate = job.set_threshold(**{metric: target_value})
    assert getattr(estimate, metric).value == pytest.approx(target_value, abs=0.01)
    assert compute_true_metrics(job)[metric] == pytest.approx(target_value, abs=0.08)
    label_rows(job, job.pick(40))
    reopened = gs.Job(X, directory=tmp_path)
    assert getattr(reopened.estimate(), metric).value == pytest.approx(target_value, abs=0.01)
    assert compute_true_metrics(reopened) == compute_true_metrics(job)
    assert f"{target_value:.0%} {metric}" in reopened.detector.describe()


def test_threshold_does_not_affect_picks(job):
    clone = pickle.loads(pickle.dumps(job))
    job.set_threshold(recall=0.99)
    assert_array_equal(job.pick(20), clone.pick(20))


@pytest.mark.parametrize(("metric", "target_value"), [("precision", 0.6), ("recall", 0.6)])
def test_guarantees_hold_despite_threshold_selection(metric, target_value, monkeypatch):
    monkeypatch.setattr(confidence_intervals, "N_DRAWS", 1000)
    job, achieved = make_audited_job(0), []
    initial_state = get_context(job).state
    for seed in range(20):
        set_state(job, replace(initial_state, seed=seed))
        label_rows(job, job.audit(400))
        estimate = job.set_threshold(**{metric: target_value}, guaranteed=True)
        assert estimate.guaranteed
        assert getattr(estimate, metric).low >= target_value - 0.01
        achieved.append(compute_true_metrics(job)[metric])
    assert np.mean(np.array(achieved) >= target_value) >= 0.95
    assert np.median(achieved) < target_value + 0.25


def flip_audit_label(job):
    row = get_context(job).state.audits[0].rows[0]
    job.learn([row], [not Y[row]])


def replace_learner(job):
    gs.Job(X, directory=get_context(job).directory.path, learner=KNeighborsClassifier(3))


@pytest.mark.parametrize(
    ("step", "is_retained"),
    [
        (lambda job: label_rows(job, job.audit(50)), True),
        (lambda job: job.pick(10), True),
        (lambda job: label_rows(job, job.pick(10)), False),
        (flip_audit_label, False),
        (replace_learner, False),
    ],
)
def test_guarantee_is_withdrawn_when_model_or_labels_change(step, is_retained, tmp_path):
    job = make_audited_job(directory=tmp_path)
    flagged = job.set_threshold(precision=0.6, guaranteed=True).flagged
    step(job)
    estimate = gs.Job(X, directory=tmp_path).estimate()
    assert estimate.guaranteed == is_retained
    assert (estimate.flagged == flagged) == is_retained
    assert ("withdrawn" in str(estimate)) != is_retained


def test_contradicting_audit_labels_add_note(job):
    assert "contradict" not in str(job.set_threshold(precision=0.6, guaranteed=True))
    label_rows(job, job.audit(1000), np.zeros_like(Y))
    assert "contradict" in str(job.estimate())


@settings(max_examples=30)
@given(
    st.sampled_from([1, 2, 12, 200]),
    st.sampled_from([1, 3, 1000]),
    st.sampled_from([0, 0.2, 1]),
    st.lists(st.tuples(st.sampled_from(["pick", "audit"]), st.integers(0, 30)), max_size=3),
    st.sampled_from([{}, {"flags": 3}, {"precision": 1}, {"recall": 1}, {"recall": 0.1}, {"precision": 0.1}]),
    st.booleans(),
)
def test_outputs_are_valid_for_any_small_label_history(
    n_rows, n_distinct, prevalence, steps, target, guaranteed
):
    rng = np.random.default_rng(n_rows)
    values = rng.normal(size=(n_distinct, 2))[rng.integers(n_distinct, size=n_rows)]
    y = rng.random(n_rows) < prevalence
    job = gs.Job(values, random_state=0)
    for step, n in steps:
        label_rows(job, getattr(job, step)(n), y)
    with suppress(gs.InputError):
        job.set_threshold(**target, guaranteed=guaranteed)
    assert job.estimate().flagged == job.detector.predict(values).sum()
    assert (np.isfinite(job.detector.predict_proba(values)) == any(job.labels.values())).all()
    workload, plan = job.workload(), job.plan_audit([5])
    assert workload[-1].rows == n_rows
    assert all(0 <= step.caught.low <= step.caught.high <= step.rows for step in workload)
    json.dumps(
        [workload.to_json(), plan.to_json(), str(plan), build_chart(workload, "caught")], allow_nan=False
    )


def test_refused_guarantee_changes_nothing_and_audit_follows_target():
    job = make_audited_job(30)
    before = job.estimate()
    with pytest.raises(gs.InputError, match=r"About [\d,]+ more audit labels"):
        job.set_threshold(precision=0.9, guaranteed=True)
    assert job.estimate() == before
    job.set_threshold(precision=0.9)
    assert 55 <= job.detector.predict(X[job.audit(100)]).sum() <= 65


def test_unreachable_and_invalid_targets_are_rejected():
    with pytest.raises(gs.InputError, match="not learnt from a positive"):
        gs.Job(X).set_threshold(recall=0.9)
    job = make_audited_job(y=np.random.default_rng(2).random(len(X)) < 0.1)
    with pytest.raises(gs.InputError, match="no number of further audit labels"):
        job.set_threshold(recall=0.9, guaranteed=True)
    for arguments in (
        {"flags": 2.5},
        {"flags": -1},
        {"recall": 0},
        {"precision": "0.9"},
        {"flags": 5, "recall": 0.5},
    ):
        with pytest.raises(gs.InputError, match=next(iter(arguments))):
            job.set_threshold(**arguments)


def test_plan_audit_forecasts_interval_widths():
    """One audit's width is random, so the test takes the median over seeds."""
    ratios = []
    for seed in range(5):
        job = make_audited_job(100, seed=seed)
        current, forecast, exhaustive = job.plan_audit([400, 10**6])
        assert current.recall == job.estimate().recall
        assert exhaustive.labels == len(X) - 160
        assert exhaustive.positives.high - exhaustive.positives.low <= 2
        label_rows(job, job.audit(400))
        for name in ("positives", "precision", "recall"):
            expected, actual = getattr(forecast, name), getattr(job.estimate(), name)
            ratios.append((expected.high - expected.low) / (actual.high - actual.low))
    assert_allclose(np.median(np.reshape(ratios, (5, 3)), axis=0), 1, atol=0.3)


def test_dask_source_matches_array(job):
    source = pytest.importorskip("dask.array").from_array(X, chunks=(1700, 3))
    dask_job = make_audited_job(source=source)
    for target in ({"flags": 300}, {"recall": 0.8}):
        assert dask_job.set_threshold(**target) == job.set_threshold(**target)
    assert_allclose(
        dask_job.detector.predict_proba(source).compute(), job.detector.predict_proba(X), atol=1e-5
    )
