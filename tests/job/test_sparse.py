"""Jobs on sparse matrices."""

import tracemalloc

import numpy as np
import pytest
from messages import label_rounds, make_messages
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.metrics import average_precision_score

import gpu_sampling as gs

TEXTS, IS_RARE = make_messages(1200)


def make_hashed_matrix(column_count, seed=0):
    return HashingVectorizer(n_features=column_count).transform(make_messages(1200, seed)[0])


@pytest.mark.parametrize("matrix_type", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_wide_matrix_is_learned_and_saved_without_densifying(matrix_type, tmp_path):
    X, X_test = matrix_type(make_hashed_matrix(1 << 22)), make_hashed_matrix(1 << 22, 1)
    tracemalloc.start()
    job = label_rounds(gs.Job(X, random_state=0), IS_RARE)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 300e6  # the dense matrix would take 40 GB
    assert "4,194,304 columns" in job.describe()
    job.detector.save(tmp_path / "detector.npz")
    assert (
        average_precision_score(IS_RARE, gs.load(tmp_path / "detector.npz").decision_function(X_test)) > 0.95
    )
    assert IS_RARE[job.pick(3, like=[7, 27, 47])].all()


def test_narrow_matrix_equals_its_dense_form():
    X = make_hashed_matrix(64)
    sparse_job = label_rounds(gs.Job(X, random_state=0), IS_RARE, (15,))
    dense_job = label_rounds(gs.Job(X.toarray(), random_state=0), IS_RARE, (15,))
    assert sparse_job.labels == dense_job.labels
    assert_array_equal(dense_job.detector.predict(X), sparse_job.detector.predict(X.toarray()))
    expected_indices = gs.sample(X.toarray(), 20, random_state=0).indices
    assert_array_equal(gs.sample(X, 20, random_state=0).indices, expected_indices)


def test_numeric_column_supports_nonlinearity_and_missing_values():
    signs = np.resize([1] * 20 + [-1] * 20, 1200)
    amounts = np.random.default_rng(0).normal(size=(2, 1200)) + 6 * IS_RARE * signs
    amounts[:, 0] = np.nan
    order = np.argsort(TEXTS)
    X, X_test = (
        sparse.hstack([1e6 * column[:, None], make_hashed_matrix(1000)[order]]) for column in amounts
    )
    job = gs.Job(X, random_state=0)
    job.learn(range(200), IS_RARE[:200])
    scores = job.detector.decision_function(X_test)
    assert average_precision_score(IS_RARE, scores) > 0.9
    assert_array_equal(job.detector.decision_function(X_test.toarray()), scores)


def test_invalid_sparse_input_raises():
    job = gs.Job(make_hashed_matrix(1000))
    with pytest.raises(gs.InputError, match="999 columns, but the pool had 1,000"):
        job.detector.predict(make_hashed_matrix(999))
    with pytest.raises(gs.InputError, match="free text"):
        job.pick(5, like="refund")
    with pytest.raises(gs.InputError, match="cannot be chosen"):
        gs.Job(make_hashed_matrix(1000), ignore=["3"])
    with pytest.raises(gs.InputError, match="real numbers"):
        gs.Job(make_hashed_matrix(1000) * 1j)
