"""Active learning on a pool in which most features are irrelevant."""

import numpy as np
from sklearn.metrics import roc_auc_score

import gpu_sampling as gs


def measure_auc(seed):
    X = np.random.default_rng(seed + 1).standard_normal((20_000, 48), dtype=np.float32)
    y = X[:, 0] + X[:, 1] ** 2 > 5
    job = gs.Job(X, random_state=seed)
    job.learn(np.flatnonzero(y)[:3], [1] * 3)
    for batch_size in (40, 20, 20, 20):
        rows = job.pick(batch_size)
        job.learn(rows, y[rows])
    return roc_auc_score(y, job.detector.decision_function(X))


def test_job_finds_two_relevant_features_among_48():
    assert np.mean([measure_auc(seed) for seed in range(10)]) > 0.78
