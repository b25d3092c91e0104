"""Discovery of very rare subclasses, through the tail set."""

import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gpu_sampling as gs
from gpu_sampling.job.job import get_context
from gpu_sampling.training import dataset_statistics, tail_scan

N_ROWS = 60_000


def make_clusters_among_decoys():
    """Two subclasses of 15 rows, which are less outlying than most of the 600 decoys."""
    rng, y = np.random.default_rng(0), np.zeros(N_ROWS, int)
    X = rng.normal(size=(N_ROWS, 8))
    X[::100] *= 4
    y[1:16], y[101:116] = 1, 2
    X[y > 0] = 0.3 * X[y > 0] + 2 * rng.choice([-1, 1], (2, 8))[y[y > 0] - 1]
    return X, y


def run_rounds(job, y, sizes):
    for size in sizes:
        rows = job.pick(size)
        job.learn(rows, y[rows] > 0)
    return y[list(job.labels)]


def find_tail_set(X):
    return get_context(gs.Job(X, random_state=0)).statistics.get_or_find_tail_set()


@pytest.fixture
def tail_scans(monkeypatch):
    """One item for each scan for the tail set."""
    scans, scan = [], dataset_statistics.find_tail_set
    monkeypatch.setattr(dataset_statistics, "find_tail_set", lambda *args: scans.append(1) or scan(*args))
    return scans


@pytest.mark.parametrize("sizes", [(40, 20, 20), (140,), (8,) * 12])
def test_cold_start_finds_clusters_among_decoys(sizes):
    X, y = make_clusters_among_decoys()
    assert set(run_rounds(gs.Job(X, random_state=0), y, sizes)) == {0, 1, 2}


def test_exploration_continues_after_the_first_subclass():
    X, y = make_clusters_among_decoys()
    job = gs.Job(X, random_state=0)
    job.learn([1, 2], [1, 1])
    assert 2 in run_rounds(job, y, (60, 20, 20))


def test_one_extreme_positive_leads_to_the_others():
    X = np.random.default_rng(0).normal(size=(N_ROWS, 24))
    y = (X[:, 5] > np.sort(X[:, 5])[-13]).astype(int)
    job, rows = gs.Job(X, random_state=0), np.append(np.flatnonzero(y == 0)[:60], X[:, 5].argmax())
    job.learn(rows, y[rows])
    assert run_rounds(job, y, (20, 20)).sum() >= 8


def test_tail_set_has_the_extreme_rows_of_each_column():
    X, _ = make_clusters_among_decoys()
    assert np.isin(np.argsort(X, axis=0)[[0, 1, -2, -1]], find_tail_set(X).extreme_rows).all()


def test_tail_set_is_independent_of_block_size(set_block_size, monkeypatch):
    monkeypatch.setattr(tail_scan, "_MAX_ROWS", 600)  # so that the tail is thinned, and merges select
    monkeypatch.setattr(tail_scan, "_LOWEST_ROWS", 200)
    X = make_clusters_among_decoys()[0].astype(np.float32)
    X[30_000:30_100] = X[0]
    expected = find_tail_set(X).rows
    set_block_size(5000)
    assert_array_equal(find_tail_set(X).rows, expected)


def test_common_positives_need_no_tail_scan(tail_scans):
    X, _ = make_clusters_among_decoys()
    run_rounds(gs.Job(X, random_state=0), (X[:, 0] > 1.5).astype(int), (40, 20, 20, 20))
    assert not tail_scans


def test_resumed_job_does_not_scan_again(tail_scans, tmp_path):
    X, y = make_clusters_among_decoys()
    for _ in range(2):
        run_rounds(gs.Job(X, directory=tmp_path / "job", random_state=0), 0 * y, (40, 10))
    assert len(tail_scans) == 1


def test_lost_cache_changes_no_query(tmp_path):
    X, y = make_clusters_among_decoys()
    job = gs.Job(X, directory=tmp_path / "job", random_state=0)
    run_rounds(job, y, (40, 20))
    cache_name = get_context(job).directory.feature_store.directory.name
    shutil.copytree(tmp_path / "job", tmp_path / "copy", ignore=shutil.ignore_patterns(cache_name))
    assert_array_equal(*(gs.Job(X, directory=tmp_path / name).pick(20) for name in ("job", "copy")))


@pytest.mark.parametrize(
    "make_pool",
    [
        lambda rng: np.ones((9000, 2)),
        lambda rng: np.arange(9000.0)[:, None] // 8999,
        lambda rng: rng.integers(0, 2, (9000, 8)).astype(float),
        lambda rng: rng.choice([np.nan, np.inf, 1e300, 0, 1, 2], (9000, 4)),
        lambda rng: rng.normal(size=(9000, 140)),
        lambda rng: pd.DataFrame({"x": rng.normal(size=9000), "kind": rng.choice(list("abc"), 9000)}),
    ],
    ids=["constant", "one outlier", "binary", "non-finite", "wide", "categories"],
)
def test_degenerate_pool_gives_distinct_rows(make_pool):
    job = gs.Job(make_pool(np.random.default_rng(0)), random_state=0)
    rows = job.pick(130)
    job.learn(rows, np.arange(len(rows)) == 0)
    rows = np.append(rows, job.pick(20))
    assert len(set(rows.tolist())) == len(rows) > 0


def test_cold_start_on_text_queries_typical_documents():
    """The positives are one of eight topics, and a tenth of the documents are outliers."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(word) for word in rng.choice(list("abcdefghijklmnop"), (2000, 6))])
    topics = np.where(rng.random(1000) < 0.1, -1, rng.integers(8, size=1000))
    texts = [
        " ".join(
            rng.choice(words[12 * topic :][:12], 30) if topic >= 0 else rng.choice(words, rng.integers(3, 90))
        )
        for topic in topics
    ]
    assert set(topics[gs.Job(pd.DataFrame({"text": texts}), random_state=0).pick(20)]) >= set(range(8))
