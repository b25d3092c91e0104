"""The TF-IDF matrix of the uniform subsample, which a job encodes once."""

import numpy as np
import pandas as pd
import pytest
from messages import label_rounds, make_messages
from numpy.testing import assert_allclose, assert_array_equal

import gpu_sampling as gs
from gpu_sampling.job.job import get_context
from gpu_sampling.models.sparse.model import build_sparse_matrix
from gpu_sampling.preprocessing.encoders.ngrams import NgramFeatures
from gpu_sampling.training import tfidf_cache

TEXTS, IS_RARE = make_messages(600)
POOL = pd.DataFrame({"subject": np.sort(TEXTS), "note": TEXTS})


@pytest.fixture
def pool_path(tmp_path):
    POOL.to_csv(tmp_path / "pool.csv", index=False)
    return tmp_path / "pool.csv"


@pytest.mark.parametrize("budget", [0, 20_000, 1 << 23], ids=["one row", "some rows", "all rows"])
def test_cached_rows_match_rows_encoded_directly(budget, monkeypatch):
    monkeypatch.setattr(tfidf_cache, "_MAX_TEXT_BYTES", budget)
    job = label_rounds(gs.Job(POOL, random_state=0), IS_RARE, (15,))
    context, rows = get_context(job), np.random.default_rng(0).integers(len(POOL), size=300)
    statistics, model = context.statistics, context.get_or_train_model(context.state)
    expected = build_sparse_matrix(context.pool.take_rows(rows).sparse, statistics.idf_weights)
    assert (statistics.tfidf.get_matrix(rows) != expected).nnz == 0
    assert_allclose(model.score_rows(rows), job.detector.decision_function(POOL.iloc[rows]), atol=1e-5)
    assert model.score_rows(rows[:0]).shape == (0,)


def test_stored_matrix_is_bounded_by_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(tfidf_cache, "_MAX_TEXT_BYTES", 20_000)
    label_rounds(gs.Job(POOL, random_state=0, directory=tmp_path), IS_RARE, (15,))
    idf_bytes = 2 * 4 * NgramFeatures.n_features
    assert 10 * 20_000 < (tmp_path / "cache" / "tfidf.npz").stat().st_size - idf_bytes < 30 * 20_000


@pytest.mark.parametrize("is_reopened", [False, True])
def test_later_rounds_hash_no_ngrams(is_reopened, pool_path, tmp_path, monkeypatch):
    expected_labels = label_rounds(gs.Job(POOL, random_state=0), IS_RARE, (15, 15)).labels
    directory = tmp_path / "job" if is_reopened else None
    job = label_rounds(gs.Job(pool_path, random_state=0, directory=directory), IS_RARE, (15,))
    iter_tiles = NgramFeatures.iter_tiles
    monkeypatch.setattr(
        NgramFeatures, "iter_tiles", lambda self: pytest.fail() if len(self) else iter_tiles(self)
    )
    job = gs.Job(directory=directory) if is_reopened else job
    rows = job.pick(15)
    job.learn(rows, IS_RARE[rows])
    assert job.labels == expected_labels


def test_corrupt_matrix_is_encoded_again(pool_path, tmp_path):
    job = label_rounds(gs.Job(pool_path, random_state=0, directory=tmp_path / "job"), IS_RARE, (15,))
    expected, path = get_context(job).propose_rows(10), tmp_path / "job" / "cache" / "tfidf.npz"
    content = path.read_bytes()
    path.write_bytes(content[:-100_000] + b"\xff" * 1000 + content[-99_000:])
    assert_array_equal(gs.Job(directory=tmp_path / "job").pick(10), expected)


def test_stored_matrix_is_no_more_readable_than_the_table(pool_path, tmp_path):
    pool_path.chmod(0o600)
    label_rounds(gs.Job(pool_path, random_state=0, directory=tmp_path / "job"), IS_RARE, (15,))
    assert (tmp_path / "job" / "cache" / "tfidf.npz").stat().st_mode & 0o777 == 0o600
