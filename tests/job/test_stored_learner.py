"""A job with the user's classifier: training, storing it, and saving the detector."""

import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from cli_tools import run_subprocess
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, get_scorer
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

import gpu_sampling as gs
from gpu_sampling.backends import cpu
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.job.job import get_context

X = np.random.default_rng(0).normal(size=(4000, 3))
Y = np.arange(4000) % 25 == 0
X[Y, 0] += 4
FRAME = pd.DataFrame(X, columns=["heat", "speed", "noise"])


class CustomBayes(GaussianNB):
    """A user-defined class, which must not be serialised."""


LEARNERS = {
    "RandomForestClassifier": RandomForestClassifier(20),
    "LGBMClassifier": LGBMClassifier(n_estimators=20, min_child_samples=3, n_jobs=1),
    "Pipeline": make_pipeline(StandardScaler(), SVC()),
    "SVC": gs.SVC(),
    "KNeighborsClassifier": KNeighborsClassifier(weights="distance"),
}


def create_audited_job(pool=X, **settings):
    job = gs.Job(pool, random_state=0, **settings)
    for query, row_count in ((job.pick, 40), (job.pick, 20), (job.audit, 100)):
        rows = query(row_count)
        job.learn(rows, Y[rows])
    return job


@pytest.mark.parametrize("name", LEARNERS)
def test_classifier_is_restored_after_reopening_and_saving(name, tmp_path):
    job = create_audited_job(learner=LEARNERS[name], directory=tmp_path / "job")
    scores, estimate = job.detector.decision_function(X), job.estimate()
    assert name in job.detector.describe()
    assert not hasattr(LEARNERS[name], "classes_")
    assert average_precision_score(Y, scores) > 0.75
    assert estimate.positives.low <= Y.sum() <= estimate.positives.high < 1000
    assert estimate.precision.low <= Y[scores > 0].mean() <= estimate.precision.high

    reopened = gs.Job(X, directory=tmp_path / "job")
    assert_array_equal(reopened.detector.decision_function(X), scores)
    assert reopened.estimate() == estimate
    assert_array_equal(reopened.pick(10), create_audited_job(learner=LEARNERS[name]).pick(10))

    job.detector.save(tmp_path / "detector.npz")
    assert_allclose(gs.load(tmp_path / "detector.npz").decision_function(X), scores, atol=1e-6)
    assert_array_equal(pickle.loads(pickle.dumps(job)).detector.decision_function(X), scores)


def test_lightgbm_detector_scores_without_lightgbm_or_pickle(tmp_path):
    detector = create_audited_job(learner=LEARNERS["LGBMClassifier"]).detector
    detector.save(tmp_path / "d.npz")
    np.save(tmp_path / "X.npy", X)
    code = """
import sys, numpy as np
sys.modules.update(lightgbm=None, sklearn=None, skops=None)
sys.addaudithook(lambda event, _: sys.exit(event) if event == "pickle.find_class" else None)
import gpu_sampling as gs
print(gs.load("d.npz").predict(np.load("X.npy")).sum())
"""
    flagged_count = int(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert flagged_count == detector.predict(X).sum()
    assert flagged_count > 100


def test_job_without_its_learner_keeps_labels_and_audits(tmp_path, caplog):
    job = create_audited_job(learner=CustomBayes(), directory=tmp_path / "job")
    assert "Pass it again" in caplog.text
    with pytest.raises(gs.InputError, match="CustomBayes is not among"):
        job.detector.save(tmp_path / "detector.npz")
    assert not (tmp_path / "detector.npz").exists()
    assert gs.Job(X, directory=tmp_path / "job", learner=CustomBayes()).estimate() == job.estimate()

    caplog.clear()
    reopened = gs.Job(X, directory=tmp_path / "job")
    assert "using the default" in caplog.text
    assert "CustomBayes" in caplog.text
    assert reopened.labels == job.labels
    assert "CustomBayes" not in reopened.detector.describe()
    positives = reopened.estimate().positives
    assert positives.low <= Y.sum() <= positives.high < 1000


def test_audit_stores_an_accurate_surrogate_as_arrays(tmp_path):
    job = create_audited_job(learner=KNeighborsClassifier(), directory=tmp_path)
    (archive,) = tmp_path.glob("archives/audit-*")
    with zipfile.ZipFile(archive) as members:
        assert b"skops" not in members.read("header.npy")
    (audit,) = get_context(job).state.history.audits
    surrogate_flags = audit.strata.scorer.score_on_host(FeatureBatch(X)) > 0
    assert np.mean(surrogate_flags != job.detector.predict(X)) < 0.005


def test_missing_library_falls_back_until_it_is_restored(tmp_path, monkeypatch, caplog):
    job = create_audited_job(learner=LEARNERS["LGBMClassifier"], directory=tmp_path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lightgbm", None)
        fallback_job = gs.Job(X, directory=tmp_path)
        assert fallback_job.labels == job.labels
        assert len(fallback_job.pick(5)) == 5
        assert "needs lightgbm" in caplog.text
    assert "LGBMClassifier" in gs.Job(X, directory=tmp_path).detector.describe()


def test_last_learner_is_stored(tmp_path):
    create_audited_job(directory=tmp_path)
    gs.Job(X, directory=tmp_path, learner=LogisticRegression())
    assert "LogisticRegression" in gs.Job(X, directory=tmp_path).detector.describe()
    gs.Job(X, directory=tmp_path, learner="default")
    assert gs.Job(X, directory=tmp_path).detector.describe() == create_audited_job().detector.describe()


def test_rejected_column_selection_does_not_store_the_learner(tmp_path):
    gs.Job(FRAME, directory=tmp_path)
    with pytest.raises(gs.InputError, match="typo"):
        gs.Job(FRAME, directory=tmp_path, learner=LogisticRegression(), ignore=["typo"])
    assert get_context(gs.Job(FRAME, directory=tmp_path)).config.learner is None


def test_fit_failure_loses_no_label(tmp_path, caplog):
    job = gs.Job(X, directory=tmp_path, learner=MultinomialNB())  # it rejects negative features
    job.learn(range(60), Y[:60])
    job.learn(range(60, 90), Y[60:90])
    with pytest.raises(gs.InputError, match="MultinomialNB, cannot be fitted"):
        job.pick(5)
    reopened = gs.Job(X, directory=tmp_path)
    assert len(reopened.labels) == 90
    assert len(reopened.pick(5)) == 5
    assert "default learner is used instead" in caplog.text


def test_default_learner_is_used_while_labels_are_too_few(caplog):
    job = gs.Job(X, learner=KNeighborsClassifier(50))
    job.learn(range(30), Y[:30])
    assert "KNeighbors" not in job.detector.describe()
    assert "needs more labels" in caplog.text
    job.learn(range(60), Y[:60])
    assert "KNeighbors" in job.detector.describe()


@pytest.mark.parametrize(
    "learner", ["forest", Ridge(), SVC, RandomForestClassifier(-1), make_pipeline(StandardScaler(), SVC(C=0))]
)
def test_invalid_learner_raises_before_directory_is_created(learner, tmp_path):
    with pytest.raises(gs.InputError, match="learner"):
        gs.Job(X, directory=tmp_path / "job", learner=learner)
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize(
    "wrap", [lambda frozen: frozen, lambda frozen: make_pipeline(StandardScaler(), frozen)]
)
def test_frozen_estimator_is_rejected(wrap):
    with pytest.raises(gs.InputError, match="FrozenEstimator, which is never refitted"):
        gs.Job(X, learner=wrap(FrozenEstimator(LogisticRegression().fit(X, Y))))


def test_constant_scores_fall_back_with_a_warning(caplog):
    job = gs.Job(X, learner=LGBMClassifier(n_jobs=1), random_state=0)
    job.learn(range(30), Y[:30])
    assert np.ptp(job.detector.decision_function(X)) > 0
    assert "LGBMClassifier gives every row the same score" in caplog.text


def test_isotonic_forest_has_identical_scores_after_loading(tmp_path):
    learner = CalibratedClassifierCV(RandomForestClassifier(10), method="isotonic", cv=2)
    job = gs.Job(X + np.roll(X, 1, axis=0), learner=learner, random_state=0)
    job.learn(range(300), Y[:300])
    job.detector.save(tmp_path / "detector.npz")
    assert_array_equal(
        gs.load(tmp_path / "detector.npz").decision_function(X), job.detector.decision_function(X)
    )


@pytest.mark.parametrize(
    ("learner", "reason"),
    [
        (CustomBayes(), "CustomBayes is not among"),
        (
            make_pipeline(FunctionTransformer(np.tanh), LogisticRegression()),
            "FunctionTransformer is not among",
        ),
        (LGBMClassifier(n_estimators=3, linear_tree=True, n_jobs=1), "cannot be stored safely"),
        (MultinomialNB(), "cannot be fitted"),
    ],
)
def test_unsavable_learner_is_reported_when_the_job_starts(learner, reason, caplog):
    gs.Job(X, learner=learner)
    assert "the detector cannot be saved" in caplog.text
    assert reason in caplog.text


def test_valid_learner_starts_without_a_warning(caplog):
    gs.Job(X, learner=LGBMClassifier(n_estimators=3, monotone_constraints=[1, 0, 0], n_jobs=1))
    assert not caplog.text


def test_fitted_learner_is_reported(caplog):
    gs.Job(X, learner=LogisticRegression().fit(X, Y))
    assert "already fitted" in caplog.text


@pytest.mark.parametrize("threshold", [0.05, 0.9])
def test_fixed_threshold_decides_the_flags(threshold, tmp_path):
    learner = FixedThresholdClassifier(LogisticRegression(), threshold=threshold)
    gs.Job(X, learner=learner, directory=tmp_path / "job").learn(range(500), Y[:500])
    job = gs.Job(X, directory=tmp_path / "job")
    job.detector.save(tmp_path / "detector.npz")
    features = job.detector.scorer.scaling.transform(X, cpu)
    expected = learner.fit(features[:500], Y[:500]).predict(features)
    assert_array_equal(gs.load(tmp_path / "detector.npz").predict(X), expected)


def test_cli_restores_the_stored_learner(tmp_path):
    FRAME.to_csv(tmp_path / "pool.csv", index=False)
    job = create_audited_job(
        tmp_path / "pool.csv", learner=KNeighborsClassifier(), directory=tmp_path / "job"
    )
    result = run_subprocess("report", "--job", tmp_path / "job", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["positives"]["value"] == job.estimate().positives.value
    assert "KNeighborsClassifier" in gs.load(tmp_path / "job/detector.npz").describe()


@pytest.mark.parametrize("learner", [None, RandomForestClassifier(10)])
def test_detector_is_a_scikit_learn_classifier(learner):
    detector = create_audited_job(FRAME, learner=learner).detector
    assert get_scorer("f1")(detector, FRAME, Y) == pytest.approx(gs.measures(Y, detector.predict(FRAME)).f1)
    assert get_scorer("roc_auc")(detector, FRAME, Y) > 0.95
    importances = permutation_importance(detector, FRAME, Y, scoring="f1", n_repeats=1).importances_mean
    heat_importance, *other_importances = importances
    assert heat_importance > 0.5
    assert max(other_importances) < 0.1
    assert detector.predict({"noise": 0, "heat": 4.5, "speed": 0}).tolist() == [1]
    assert "\n" not in repr(detector)
    assert len(repr(detector)) < 100


def test_package_has_a_version():
    assert gs.__version__.split(".")[0].isdecimal()
