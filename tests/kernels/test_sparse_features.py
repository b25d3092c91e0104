"""Sparse features stay aligned with their rows when the CUDA backend splits and merges blocks."""

import numpy as np
import pandas as pd
import pytest
from messages import label_rounds, make_messages
from numpy.testing import assert_allclose
from sklearn.feature_extraction.text import HashingVectorizer

import gpu_sampling as gs
from gpu_sampling.job.job import get_context

TEXTS, IS_RARE = make_messages(700)


@pytest.mark.parametrize(
    "other_columns", [{}, {"x": np.sin(np.arange(700))}], ids=["text only", "text and numeric"]
)
def test_text_queries_and_scores_match_cpu(cuda, override_tuning, other_columns):
    pool = pd.DataFrame({"note": TEXTS} | other_columns)
    with override_tuning(block_rows=256):
        job = label_rounds(gs.Job(pool, random_state=0, device="cuda"), IS_RARE, (15,))
        scores = job.detector.decision_function(pool)
        picked = job.pick(3, like="refund")
    assert get_context(job).pool.device_used == "cuda"
    assert IS_RARE[picked].all()
    assert_allclose(scores, job.detector.decision_function(pool, device="cpu"), atol=1e-3)


class DeviceMatrix:
    """The subset of CuPy's sparse matrix API that is used. The emulation has no sparse matrices."""

    def __init__(self, matrix):
        self.get = lambda: matrix

    def tocsr(self):
        raise NotImplementedError


def test_device_sparse_matrix_returns_device_arrays(cuda):
    matrix = HashingVectorizer(n_features=1000).transform(TEXTS)
    job = gs.Job(DeviceMatrix(matrix), random_state=0)
    job.learn(range(100), IS_RARE[:100])
    scores = job.detector.decision_function(DeviceMatrix(matrix))
    assert isinstance(scores, cuda.xp.ndarray)
    assert isinstance(job.pick(5), cuda.xp.ndarray)
    assert_allclose(scores.get(), job.detector.decision_function(matrix, device="cpu"), atol=1e-3)
    assert IS_RARE[np.argsort(scores.get())[-15:]].all()
