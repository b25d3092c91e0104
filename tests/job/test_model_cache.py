"""Count fits and scans, so that a cache that stops working fails a test."""

import pickle
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import gpu_sampling as gs
from gpu_sampling.evaluation import audit_statistics
from gpu_sampling.job import evaluator, model_cache
from gpu_sampling.models.ensemble.density_features import DensityFeatures
from gpu_sampling.models.ensemble.learner import CascadeEnsembleLearner
from gpu_sampling.training import dataset_statistics

X, Y = gs.paper_pool(2000)
LABEL_COUNT = 300


@pytest.fixture
def call_counts(monkeypatch):
    """The number of calls of each expensive function."""
    counter = Counter()

    def install_counter(name, owner, attribute):
        function = getattr(owner, attribute)

        def count_call(*args, **kwargs):
            counter[name] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, attribute, count_call)

    install_counter("model fit", CascadeEnsembleLearner, "fit")
    install_counter("density fit", DensityFeatures, "fit")
    install_counter("adaptive draw", dataset_statistics, "draw_two_stage_sample")
    install_counter("histogram scan", audit_statistics, "compute_score_histograms")
    install_counter("detector build", evaluator, "build_detector")
    return counter


def create_labelled_job(directory=None):
    job = gs.Job(X, random_state=0, directory=directory)
    job.learn(range(LABEL_COUNT), Y[:LABEL_COUNT])
    return job


def label_audit(job, row_count):
    rows = job.audit(row_count)
    job.learn(rows, Y[rows])


def test_model_is_fitted_once_for_unchanged_labels(call_counts):
    job = create_labelled_job()
    job.pick(10)
    assert job.detector is job.detector
    label_audit(job, 50)
    job.set_threshold(flags=20)
    job.detector.predict(X)
    assert call_counts["model fit"] == 1
    assert call_counts["detector build"] == 1


def test_only_the_detector_property_trains(call_counts):
    job = create_labelled_job()
    for name in dir(job):
        if name != "detector":
            getattr(job, name)
    job.pick(5, like=[0])
    assert call_counts["model fit"] == 0
    job.detector.predict(X)
    assert call_counts["model fit"] == 1


def test_reopened_job_loads_model_and_statistics_from_disk(call_counts, tmp_path):
    create_labelled_job(tmp_path).pick(10)
    expected = {"model fit": 1, "density fit": 1, "adaptive draw": 1}
    assert call_counts == expected
    gs.Job(X, directory=tmp_path).pick(10)
    assert call_counts == expected


def test_new_labels_refit_the_model_but_not_the_statistics(call_counts, tmp_path):
    create_labelled_job(tmp_path).pick(10)
    call_counts.clear()
    rows = np.arange(LABEL_COUNT, LABEL_COUNT + 50)
    gs.Job(X, directory=tmp_path).learn(rows, Y[rows])
    assert call_counts.keys() == {"model fit"}


def test_disk_cache_is_invalidated_by_another_package_version(call_counts, tmp_path, monkeypatch):
    assert gs.__version__ in model_cache._get_package_versions()
    create_labelled_job(tmp_path).pick(10)
    monkeypatch.setattr(model_cache, "_get_package_versions", lambda: ["99.0"])
    gs.Job(X, directory=tmp_path).pick(10)
    assert call_counts == {"model fit": 2, "density fit": 2, "adaptive draw": 2}


def test_pickled_job_keeps_its_statistics(call_counts):
    job = create_labelled_job()
    expected = job.detector.decision_function(X)
    restored = pickle.loads(pickle.dumps(job))
    np.testing.assert_array_equal(restored.detector.decision_function(X), expected)
    assert call_counts["density fit"] == 1


def test_score_histogram_is_reused_until_labels_or_threshold_change(call_counts):
    job = create_labelled_job()
    label_audit(job, 100)
    for method in (job.estimate, job.workload, job.plan_audit):
        method()
    assert call_counts["histogram scan"] == 1
    job.set_threshold(precision=0.8)  # chosen from the first histogram, and evaluated on a second
    job.estimate()
    job.set_threshold()
    assert call_counts["histogram scan"] == 2
    label_audit(job, 20)
    job.estimate()
    assert call_counts["histogram scan"] == 3


def test_no_cache_is_accessed_by_attribute_name():
    """A rename would disable such a cache silently."""
    instance_dict = r"(vars\(\w+\)|\w+\.__dict__)"
    pattern = re.compile(
        rf"\bin {instance_dict}(?!\.(items|values)\b)|vars\(self\)\[|__dict__\["
        rf"|{instance_dict}\.(update|get|pop|setdefault|keys)\("
    )
    root = Path(gs.__file__).parent
    matches = [
        f"{path.relative_to(root)}: {line.strip()}"
        for path in root.rglob("*.py")
        if path.parent.name != "sklearn_adapter"  # it inspects the user's estimators
        for line in path.read_text("utf-8").splitlines()
        if pattern.search(line)
    ]
    assert matches == []
