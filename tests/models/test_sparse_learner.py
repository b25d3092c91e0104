"""The sparse logistic regression, compared with scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from gpu_sampling.models.learner import LabelledData, assign_folds
from gpu_sampling.models.sparse import learner
from gpu_sampling.models.sparse.logistic import fit_logistic_regressions
from gpu_sampling.utils.randomness import make_generator

INTERCEPT_SCALE = 3.0


def make_matrix(row_count, column_count):
    """Column j is nonzero in about 10 / j of the rows, as with Zipf's law. Rows have unit norm."""
    rng, shape = np.random.default_rng(0), (row_count, column_count)
    X = rng.random(shape) * (rng.random(shape) < 10 / np.arange(1, column_count + 1))
    return (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32)


def fit_reference(X, y, costs):
    design = np.column_stack([X, np.full(len(X), INTERCEPT_SCALE)])
    solver = LogisticRegression(solver="newton-cg", fit_intercept=False, tol=1e-10)
    solution = solver.fit(design, y, costs).coef_[0]
    return solution[:-1], INTERCEPT_SCALE * solution[-1]


MATRICES = {
    "gram matrix": make_matrix(120, 2000),
    "too many rows for a gram matrix": make_matrix(1200, 300),
    "several dense tiles": make_matrix(120, 100).repeat(30, axis=1) / 5,
    "duplicate rows": np.tile(make_matrix(20, 2000), (6, 1)),
    "low rank": make_matrix(120, 4).repeat(30, axis=1),
    "no columns": np.zeros((50, 0), np.float32),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("max_cost", [30, 1500])
@pytest.mark.parametrize("name", MATRICES)
def test_each_regression_matches_scikit_learn(name, max_cost):
    X, rng = MATRICES[name], np.random.default_rng(1)
    y = rng.random(len(X)) < 0.2
    costs = max_cost * rng.random((3, len(X))) ** 4 * (rng.random((3, len(X))) < 0.8)
    coefficients, intercepts = fit_logistic_regressions(sparse.csc_array(X), y, costs, INTERCEPT_SCALE)
    for fit in range(3):
        expected_coefficients, expected_intercept = fit_reference(X, y, costs[fit])
        assert np.linalg.norm(coefficients[fit] - expected_coefficients) < 0.02
        assert intercepts[fit] == pytest.approx(expected_intercept, abs=0.03)


@pytest.mark.parametrize("positive_count", [1, 12])
def test_held_out_scores_come_from_fits_without_their_fold(positive_count):
    X, y = make_matrix(60, 500), np.arange(60) < positive_count
    examples, idf_weights = LabelledData(X, y, np.ones(60)), (np.ones(500, np.float32),)
    result = learner.fit_sparse_model(sparse.csr_array(X), examples, idf_weights, seed=0)
    folds, costs = assign_folds(y, 5, make_generator(0, "terms")), np.where(y, 180.0, 30.0)
    for fold in np.unique(folds):
        is_training = (folds != fold) | (folds == -1)  # a single positive is never held out
        coefficients, intercept = fit_reference(X, y, costs * is_training)
        expected = (X[folds == fold] @ coefficients + intercept) / 2
        assert_allclose(result.held_out_scores[folds == fold], expected, atol=0.01)
    assert_allclose(result.model.weights[0], fit_reference(X, y, costs)[0] / 2, atol=0.01)


def test_feature_of_a_single_unlabelled_row_has_zero_weight():
    X = sparse.hstack([sparse.eye_array(200), make_matrix(200, 50)], "csr", np.float32)
    examples = LabelledData(np.zeros((20, 0)), np.arange(20) < 5, np.ones(20))
    (weights,) = learner.fit_sparse_model(X, examples, (np.ones(250, np.float32),), seed=0).model.weights
    assert weights[:20].all()
    assert not weights[20:200].any()
