"""Rounds on a large pool search a candidate set, which is drawn again only when it may be out of date."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

import gpu_sampling as gs
from gpu_sampling.execution import Pool
from gpu_sampling.job.job import get_context
from gpu_sampling.preprocessing.table_source import TableSource
from gpu_sampling.query_strategies import candidate_set, uncertainty

X = np.random.default_rng(0).normal(size=(40_000, 3)).round(4)
HIDDEN_ROWS = np.arange(39_970, 40_000)  # a subclass in the middle of the normal rows' score range
X[HIDDEN_ROWS] = X[HIDDEN_ROWS] * 0.1 + [-1, 6, 0]
Y = X[:, 0] > 2.8
FIRST_ROWS = np.append(np.flatnonzero(Y)[:8], np.flatnonzero(~Y)[:56])


@pytest.fixture(autouse=True)
def shrink_candidate_set(monkeypatch):
    monkeypatch.setattr(candidate_set, "MIN_SIZE", 1000)
    monkeypatch.setattr(candidate_set, "MAX_SIZE", 1000)
    monkeypatch.setattr(uncertainty, "_MIN_SHORTLIST_ROWS", 100)


@pytest.fixture
def pool_scans(monkeypatch):
    """One item for each scan of the whole pool."""
    scans, reduce_blocks = [], Pool.reduce_blocks

    def record_scan(pool, *functions):
        scans.extend([pool] * (pool.n_rows == len(X)))
        return reduce_blocks(pool, *functions)

    monkeypatch.setattr(Pool, "reduce_blocks", record_scan)
    return scans


def create_job(source=X, **options):
    job = gs.Job(source, random_state=0, **options)
    job.learn(FIRST_ROWS, Y[FIRST_ROWS])
    return job


def run_round(job, y=Y, n=5):
    rows = job.pick(n)
    job.learn(rows, y[rows])
    return rows


def get_candidate_rows(job):
    return get_context(job).statistics.retained_rows


def test_pool_is_scanned_again_only_when_the_labels_double(pool_scans):
    job, scan_counts = create_job(), []
    for _ in range(9):
        pool_scans.clear()
        run_round(job, n=10)
        scan_counts.append(len(pool_scans))
    assert scan_counts == [2, 0, 0, 0, 0, 0, 0, 1, 0]  # the first round also draws the adaptive sample


def test_set_oversamples_the_rare_class():
    run_round(job := create_job())
    assert len(get_candidate_rows(job)) == 1000
    assert np.isin(np.flatnonzero(Y), get_candidate_rows(job)).mean() > 20 * 1000 / len(X)


def test_positive_outside_the_set_draws_its_subclass_into_the_set(pool_scans):
    run_round(job := create_job())
    assert np.isin(HIDDEN_ROWS, get_candidate_rows(job)).mean() < 0.5
    job.learn(HIDDEN_ROWS[:1], [1])
    pool_scans.clear()
    job.pick(5)
    assert len(pool_scans) == 1
    assert np.isin(HIDDEN_ROWS, get_candidate_rows(job)).mean() > 0.5


@pytest.mark.parametrize("learner", [None, LogisticRegression()])
def test_picks_do_not_depend_on_the_cache(learner, tmp_path):
    y = Y | np.isin(np.arange(len(X)), HIDDEN_ROWS)
    steps = [
        lambda job: job.learn(HIDDEN_ROWS[:1], [1], kinds=["hidden"]),
        lambda job: None,
        lambda job: job.learn(FIRST_ROWS[-1:], [1]),  # corrects a label that the set was drawn with
        lambda job: None,
    ]
    reference = create_job(learner=learner)
    for name in ("cached", "uncached"):
        create_job(directory=tmp_path / name, learner=learner)
    for step in steps:
        shutil.rmtree(tmp_path / "uncached" / "cache", ignore_errors=True)
        jobs = [reference, *(gs.Job(X, directory=tmp_path / name) for name in ("cached", "uncached"))]
        expected, *actual = (run_round(job, y) for job in jobs)
        assert_array_equal(actual, [expected, expected])
        for job in jobs:
            step(job)


def test_later_command_reads_neither_the_pool_nor_its_rows(tmp_path, pool_scans, monkeypatch):
    np.savetxt(tmp_path / "pool.csv", X, delimiter=",", header="a,b,c", comments="")
    run_round(create_job(tmp_path / "pool.csv", directory=tmp_path / "job"))
    run_round(reference := create_job())
    expected = reference.pick(5)
    pool_scans.clear()
    monkeypatch.delattr(TableSource, "take_rows")
    assert_array_equal(gs.Job(directory=tmp_path / "job").pick(5), expected)
    assert pool_scans == []


def test_large_round_searches_the_whole_pool():
    rows = (job := create_job()).pick(2000)
    assert len(set(rows)) == 2000
    assert not len(get_candidate_rows(job))


def test_detector_is_as_accurate_as_with_a_scan_in_every_round(monkeypatch):
    y = X[:, 0] + X[:, 2] ** 2 > 7

    def evaluate_job():
        job = gs.Job(X, random_state=0)
        job.learn([np.argmax(y)], [1])
        for _ in range(6):
            run_round(job, y, 15)
        return average_precision_score(y, job.detector.decision_function(X))

    precision = evaluate_job()
    monkeypatch.setattr(uncertainty, "_SIZE_RATIO", np.inf)
    assert precision > evaluate_job() - 0.02
