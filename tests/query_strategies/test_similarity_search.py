"""Similarity search: `pick(n, like=...)`."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import gpu_sampling as gs
from gpu_sampling.job.job import get_context


@pytest.fixture
def X():
    return np.random.default_rng(0).normal(size=(3000, 4)) * [1, 10, 100, 1000]


def test_nearest_rows_come_first_at_any_feature_scale(X):
    job = gs.Job(X, random_state=0)
    features = get_context(job).statistics.get_features(np.arange(len(X)))
    nearest = np.argsort(cdist(features, features[[5, 900]]).min(axis=1))[2:]
    assert job.pick(10, like=[5, 900]).tolist() == nearest[:10].tolist()
    assert job.pick(10, like=[900, 5]).tolist() == nearest[10:20].tolist()


def test_duplicates_are_skipped(X):
    X[:500], X[500:1000] = X[0], X[0] * 1.001
    rows = gs.Job(X, random_state=0).pick(20, like=3)
    assert len(rows) == 20
    assert rows[0] == 500
    assert rows[1:].min() >= 1000


def test_small_pool_returns_all_other_rows(X):
    assert sorted(gs.Job(X[:6]).pick(10, like=[2])) == [0, 1, 3, 4, 5]


@pytest.mark.parametrize(
    ("like", "message"),
    [([], "Name 1 to"), ([3000], "positions run"), ([0.5], "positions"), ("x", "free text")],
)
def test_invalid_query_raises(X, like, message):
    job = gs.Job(X)
    with pytest.raises(gs.InputError, match=message):
        job.pick(5, like=like)
    assert not len(get_context(job).state.queried)


def test_round_without_positives_suggests_similarity_search(X):
    job = gs.Job(X)
    assert "`like`" in str(job.learn(range(10), [0] * 10))
    assert "`like`" not in str(job.learn([10], [1]))


@pytest.fixture
def make_text_job():
    def make_text_job(*texts):
        common = [f"The parcel number {row} was left at the door" for row in range(300)]
        return gs.Job(pd.DataFrame({"note": [*texts, *common]}), random_state=0)

    return make_text_job


@pytest.mark.parametrize(
    ("phrase", "text"),
    [
        ("REFUNDS", "I asked for a refund"),
        ("charging", "I was charged twice"),
        ("refnud", "I asked for a refund"),
        ("the refund", "I asked for a refund"),
        ("zebra refund", "I asked for a refund"),
        ("zahlung", "Wo bleibt die Rückzahlung"),
        ("cafe\u0301", "Paid at the Café"),
        ("возврата", "Где мой Возврат денег"),
        ("退款", "我要求退款谢谢"),
        ("(c++)", "Written in C++ today"),
    ],
)
def test_phrase_returns_only_matching_rows(make_text_job, phrase, text):
    assert make_text_job(text).pick(10, like=phrase).tolist() == [0]


@pytest.mark.parametrize("phrase", ["zebra", "the parrot", "qq", "???", "退款"])
def test_phrase_without_match_raises(make_text_job, phrase):
    job = make_text_job()
    with pytest.raises(gs.InputError, match="No new row matches"):
        job.pick(10, like=phrase)
    assert not len(get_context(job).state.queried)
