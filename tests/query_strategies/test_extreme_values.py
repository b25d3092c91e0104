"""The extreme-value query strategy."""

import numpy as np
from sklearn.metrics import average_precision_score

import gpu_sampling as gs


def test_zeros_do_not_hide_smallest_values():
    rng, y = np.random.default_rng(0), np.arange(30_000) % 1000 == 0
    log_values = rng.normal(size=(30_000, 6))
    log_values[y, 0] = -6 + 0.2 * rng.normal(size=30)
    X = np.exp(log_values + 4)
    X[(rng.random(30_000) < 0.2) & ~y, 0] = 0
    job = gs.Job(X, random_state=0)
    for n in (40, 20, 20, 20):
        rows = job.pick(n)
        job.learn(rows, y[rows])
    assert average_precision_score(y, job.detector.decision_function(X)) > 0.8
