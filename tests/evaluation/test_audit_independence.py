"""An audit counts only while nothing that it revealed can have guided training."""

import copy
import math

import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs

N_ROWS, EASY_COUNT, GROUP_COUNT, GROUP_SIZE = 8000, 300, 60, 8


def make_grouped_pool():
    """Easy positives, and small groups of near-identical positives that look like normal rows."""
    rng = np.random.default_rng(0)
    X, stop = rng.normal(size=(N_ROWS, 8)), EASY_COUNT + GROUP_COUNT * GROUP_SIZE
    X[:EASY_COUNT, 0] += 6
    X[EASY_COUNT:stop] = np.repeat(X[EASY_COUNT:stop:GROUP_SIZE], GROUP_SIZE, 0) + 0.01 * X[EASY_COUNT:stop]
    return X, np.arange(N_ROWS) < stop


X, Y = make_grouped_pool()


def label_rows(job, rows):
    job.learn(rows, Y[rows])
    return rows


@pytest.fixture(scope="module")
def audited_job():
    job = gs.Job(X, random_state=0)
    label_rows(job, [0])
    picked = label_rows(job, job.pick(60))
    audit_rows = label_rows(job, job.audit(300))
    return job, picked, audit_rows[Y[audit_rows] & (job.detector.predict(X[audit_rows]) == 0)]


@pytest.fixture
def job(audited_job):
    return copy.copy(audited_job[0])


@pytest.fixture
def picked(audited_job):
    return audited_job[1]


@pytest.fixture
def misses(audited_job):
    return audited_job[2]


def select_unlabelled(job, rows):
    return np.setdiff1d(rows, list(job.labels))


def find_neighbors(job, rows, count):
    distances = np.square(X[:, None] - X[rows]).sum(axis=2)
    return select_unlabelled(job, np.argsort(distances, axis=0)[:count])


@pytest.mark.parametrize(
    "choose_rows",
    [
        lambda job, misses: job.pick(80, like=misses),
        lambda job, misses: job.pick(80, like=np.isin(np.arange(N_ROWS), misses)),
        lambda job, misses: job.pick(80, like=find_neighbors(job, misses, 2)),
        lambda job, misses: find_neighbors(job, misses, 2),
        lambda job, misses: find_neighbors(job, misses, 20),
        lambda job, misses: find_neighbors(job, misses, 100),
    ],
    ids=["like misses", "like mask", "like neighbors", "one neighbor each", "20 neighbors", "100 neighbors"],
)
def test_following_audit_misses_ends_audit(job, misses, choose_rows, caplog):
    label_rows(job, choose_rows(job, misses))
    estimate = job.estimate()
    assert estimate.audited == 0
    assert estimate.recall.low <= job.detector.predict(X[Y]).mean() <= estimate.recall.high
    assert job.detector.training.label_count == len(job.labels)
    assert "Draw a new audit" in caplog.text
    with pytest.raises(gs.InputError, match="needs an audit"):
        job.set_threshold(recall=0.6, guaranteed=True)


@pytest.mark.parametrize(
    "choose_rows",
    [
        lambda job, picked: job.pick(40),
        lambda job, picked: job.pick(20, like=picked[:3]),
        lambda job, picked: job.pick(20, like=[0]),
        lambda job, picked: job.suspects(400),
        lambda job, picked: select_unlabelled(job, np.flatnonzero(job.detector.predict(X)))[::2],
        lambda job, picked: select_unlabelled(job, np.arange(0, N_ROWS, 20)),
    ],
    ids=["pick", "like picked", "like known", "suspects", "flagged", "every 20th"],
)
def test_rows_chosen_without_audit_labels_keep_audit(job, picked, choose_rows):
    label_rows(job, choose_rows(job, picked))
    assert job.estimate().audited == 300


@pytest.mark.parametrize("step_count", [1, 2])
def test_neighbors_learned_before_or_with_audit_labels_end_audit(step_count):
    job = gs.Job(X, random_state=0)
    label_rows(job, [0])
    label_rows(job, job.pick(60))
    rows = job.audit(300)
    misses = rows[Y[rows] & (job.detector.predict(X[rows]) == 0)]
    steps = np.setdiff1d(find_neighbors(job, misses, GROUP_SIZE), rows), rows
    for step in steps if step_count == 2 else [np.concatenate(steps)]:
        label_rows(job, step)
    assert job.estimate().audited == 0


def test_neighbors_learned_one_at_a_time_end_audit(job, misses):
    for row in find_neighbors(job, misses, 2)[:6]:
        label_rows(job, [row])
    assert job.estimate().audited == 0


def test_small_random_batches_keep_audit(job):
    for rows in (
        np.random.default_rng(0).permutation(select_unlabelled(job, range(N_ROWS)))[:80].reshape(8, -1)
    ):
        label_rows(job, rows)
    assert job.estimate().audited == 300


def test_labels_in_drifted_part_keep_audit(job):
    added = job.add(X[-200:] - np.eye(8)[0] * 6)
    job.learn(added.rows[:40], np.ones(40))
    assert job.estimate(part=0).audited == 300


def test_rejected_search_keeps_audit(job):
    with pytest.raises(gs.InputError, match="free text"):
        job.pick(5, like="a phrase")
    assert job.estimate().audited == 300


def test_phrase_search_ends_audit_of_stored_job(tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(400) % 10 == 0
    texts = [
        " ".join([*(f"word{i}" for i in rng.integers(300, size=9)), "refund" * label]) for label in y.tolist()
    ]
    frame = pd.DataFrame({"text": texts})
    job = gs.Job(frame, random_state=0, directory=tmp_path)
    job.learn(range(30), y[:30])
    rows = job.audit(40)
    job.learn(rows, y[rows])
    job.pick(5, like="refund")
    assert math.isnan(gs.Job(frame, directory=tmp_path).estimate().recall.value)
