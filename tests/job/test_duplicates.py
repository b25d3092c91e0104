"""Duplicates in picks, suspects and the stopping rule."""

import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs

GROUP = np.arange(3800, 4000)
X = np.random.default_rng(0).normal(size=(4000, 3))
X[GROUP] = 0.1
Y = (X[:, 0] > 1.8) | np.isin(np.arange(4000), GROUP)


def label_rows(job, rows, y=Y):
    return job.learn(rows, y[rows])


@pytest.fixture
def audited_job():
    """Only the audit has drawn rows of `GROUP`."""
    job = gs.Job(X, random_state=0)
    label_rows(job, np.arange(600))
    rows = job.audit(200)
    assert np.isin(rows, GROUP).any()
    label_rows(job, rows)
    return job


def test_pick_returns_one_duplicate_of_an_audit_row(audited_job):
    assert np.isin(audited_job.pick(20), GROUP).sum() == 1


def test_pick_returns_no_audit_row(audited_job):
    assert audited_job.labels.keys().isdisjoint(audited_job.pick(4000).tolist())


def test_one_label_teaches_a_large_group(audited_job):
    for _ in range(4):
        label_rows(audited_job, audited_job.pick(20))
    assert audited_job.detector.predict(X[GROUP]).all()


@pytest.mark.parametrize("has_group", [False, True])
def test_job_settles_only_without_an_unlabelled_group(has_group):
    pool = (X + 3 * (X[:, :1] > 1.8))[: 4000 if has_group else 3800]
    job = gs.Job(pool, random_state=0)
    label_rows(job, np.arange(600))
    assert label_rows(job, np.arange(600, 620)).more_labels_help == has_group


def test_suspects_do_not_depend_on_audit_labels(audited_job):
    expected = audited_job.suspects(4000)
    label_rows(audited_job, np.array([row for row in audited_job.labels if row >= 600]), ~Y)
    np.testing.assert_array_equal(audited_job.suspects(4000), expected)


def test_suspects_soon_cover_the_duplicates_of_a_positive():
    job = gs.Job(X, random_state=0)
    label_rows(job, np.append(np.arange(300), GROUP[0]))
    counts = []
    for _ in range(4):
        label_rows(job, rows := job.suspects(200))
        counts.append(np.isin(rows, GROUP).sum())
    assert counts[:3] == [1, 2, 12]
    assert counts[3] > 100


def test_suspects_cover_duplicates_whose_labels_differ():
    pool = np.tile(X[:40], (10, 1))
    y = (pool[:, 0] > 1) ^ (np.arange(400) % 37 == 36)
    job = gs.Job(pool, random_state=0)
    label_rows(job, np.arange(30), y)
    while len(rows := job.suspects(150)):
        label_rows(job, rows, y)
    assert job.labels == dict(enumerate(y.tolist()))


@pytest.fixture
def text_job():
    """Row i is a variant of text i % 300. Texts with an index below 60 are positive."""
    rng = np.random.default_rng(0)
    words = ["".join(letters) for letters in rng.choice(list("abcdefghij"), (200, 5))]
    texts = [" ".join(["prize" if i < 60 else "lunch", *rng.choice(words, 4 + i % 9)]) for i in range(300)]
    variants = (str, str.upper, str.title, "{}.".format, "{} !".format, lambda text: text.replace(" ", "  "))
    frame = pd.DataFrame({"text": [vary(text) for vary in variants for text in texts]})
    job = gs.Job(frame, random_state=0)
    job.learn(np.arange(50, 90), np.arange(50, 90) < 60)
    return job


def test_suspects_exclude_text_variants(text_job):
    assert len(set(text_job.suspects(60) % 300)) == 60


def test_pick_excludes_text_variants(text_job):
    assert sorted(text_job.pick(1000) % 300) == [*range(50), *range(90, 300)]
