"""The covariate-shift query strategy, which runs after rows are added."""

import numpy as np
import pytest

import gpu_sampling as gs

N_OLD = 5000


def pick_new_rows(modify, n_columns=4, n_new=3000):
    """Add rows altered by `modify` and pick 20 rows. Return the new ones, as indices into the added part."""
    rng = np.random.default_rng(0)
    X, X_new = rng.normal(size=(N_OLD, n_columns)), rng.normal(size=(n_new, n_columns))
    job = gs.Job(X, random_state=0)
    job.learn(range(200), X[:200, 0] > 1.7)
    modify(X_new)
    job.add(X_new)
    rows = job.pick(20)
    assert len(set(rows)) == 20
    return rows[rows >= N_OLD] - N_OLD


@pytest.mark.parametrize(("n_shifted", "n_columns", "shift"), [(150, 4, -5), (12, 4, -8), (3000, 60, -3)])
def test_shifted_rows_are_picked(n_shifted, n_columns, shift):
    def shift_rows(X_new):
        X_new[:n_shifted, 1] += shift

    assert np.count_nonzero(pick_new_rows(shift_rows, n_columns) < n_shifted) >= min(14, n_shifted // 3)


def test_unshifted_rows_are_not_oversampled():
    assert len(pick_new_rows(lambda _: None, n_new=500)) <= 6


def test_single_shifted_row_is_picked():
    assert pick_new_rows(lambda X_new: X_new.fill(-40), n_new=1).tolist() == [0]
