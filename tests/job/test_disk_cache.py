"""The caches in a job directory change no result."""

import shutil

import numpy as np
import pandas as pd
import pytest
from messages import make_messages
from numpy.testing import assert_array_equal
from sklearn.naive_bayes import GaussianNB

import gpu_sampling as gs
from gpu_sampling.models.ensemble.density_features import DensityFeatures
from gpu_sampling.models.ensemble.learner import CascadeEnsembleLearner

TEXTS, IS_RARE = make_messages(800)
NUMBERS = pd.DataFrame(np.random.default_rng(0).standard_normal((800, 3)) + 2 * IS_RARE[:, None]).add_prefix(
    "x"
)


def create_trained_job(pool, directory):
    job = gs.Job(pool, random_state=0, directory=directory)
    job.learn(np.flatnonzero(IS_RARE)[:3], [1] * 3)
    rows = job.pick(40)
    job.learn(rows, IS_RARE[rows])
    return job


@pytest.mark.parametrize("pool", [NUMBERS, NUMBERS.assign(note=TEXTS)], ids=["numbers", "text"])
def test_cached_model_gives_the_same_results_without_training(pool, tmp_path, monkeypatch):
    def get_outputs(directory):
        job = gs.Job(pool, directory=tmp_path / directory)
        return job.detector.predict_proba(pool), job.detector.describe(), job.pick(10), job.audit(20)

    create_trained_job(pool, tmp_path / "job")
    shutil.copytree(tmp_path / "job", tmp_path / "uncached", ignore=shutil.ignore_patterns("cache"))
    expected = get_outputs("uncached")
    monkeypatch.delattr(CascadeEnsembleLearner, "fit")
    for actual_value, expected_value in zip(get_outputs("job"), expected, strict=True):
        assert_array_equal(actual_value, expected_value)


def test_new_labels_reuse_cached_densities(tmp_path, monkeypatch):
    in_memory = create_trained_job(NUMBERS, None)
    create_trained_job(NUMBERS, tmp_path)
    monkeypatch.delattr(DensityFeatures, "fit")
    reopened = gs.Job(NUMBERS, directory=tmp_path)
    assert in_memory.learn(range(30), IS_RARE[:30]) == reopened.learn(range(30), IS_RARE[:30])
    assert_array_equal(
        in_memory.detector.decision_function(NUMBERS), reopened.detector.decision_function(NUMBERS)
    )


@pytest.mark.parametrize("change", ["label", "subclasses", "columns", "rows", "learner"])
def test_model_cache_is_invalidated_when_inputs_change(change, tmp_path):
    def score_after_change(job):
        positives = [row for row, label in job.labels.items() if label]
        if change == "label":
            job.learn(positives[:1], [0])
        elif change == "subclasses":
            job.learn(positives, [1] * len(positives), ["one"] + ["other"] * (len(positives) - 1))
        elif change == "columns":
            job.choose_columns(ignore=["x0"])
        elif change == "rows":
            job.add(NUMBERS * 3)
        return job.detector.decision_function(NUMBERS)

    create_trained_job(NUMBERS, tmp_path / "job")
    shutil.copytree(tmp_path / "job", tmp_path / "uncached", ignore=shutil.ignore_patterns("cache"))
    learner = GaussianNB() if change == "learner" else None
    cached, uncached = (
        gs.Job(NUMBERS, directory=tmp_path / name, learner=learner) for name in ("job", "uncached")
    )
    assert_array_equal(score_after_change(cached), score_after_change(uncached))
