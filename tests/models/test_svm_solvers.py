import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn import svm

import gpu_sampling as gs

TWO_RBF_PARAMETERS = {"gamma": (0.5, 6.0), "amplitudes": (1.5, 0.15)}


def make_dataset(n_rows, n_columns=3, noise=0.1):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns))
    return X / 3, (np.abs(X[:, 0] + noise * rng.standard_normal(n_rows)) > 1.4).astype(int)


def compute_two_rbf_kernel(A, B):
    distances = cdist(A, B, "sqeuclidean")
    return 1.5 * np.exp(-0.5 * distances) + 0.15 * np.exp(-6 * distances)


def test_squared_hinge_reaches_minimum():
    X, y = make_dataset(40)
    gram = compute_two_rbf_kernel(X, X)
    signs = 2.0 * y - 1
    costs = np.where(y, 3.0, 1.0)

    def compute_loss(theta):
        slack = np.maximum(0, 1 - signs * (gram @ theta[1:] + theta[0]))
        return theta[1:] @ gram @ theta[1:] + costs @ slack**2

    model = gs.SVC(loss="squared_hinge", C=1, class_weight={1: 3}, **TWO_RBF_PARAMETERS).fit(X, y)
    theta = np.append(model.intercept_, np.zeros(40))
    theta[1 + model.support_] = model.dual_coef_[0]
    assert compute_loss(theta) <= minimize(compute_loss, np.zeros(41)).fun + 1e-9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("n_rows", "C", "noise"), [(2000, 10, 0.1), (900, 1e5, 0.1), (600, 1e-3, 5), (60, 1e6, 1)]
)
def test_working_set_solution_satisfies_kkt_conditions(n_rows, C, noise):
    X, y = make_dataset(n_rows, noise=noise)
    model = gs.SVC(loss="squared_hinge", C=C, class_weight=None, **TWO_RBF_PARAMETERS).fit(X + 1e4, y)
    signs, coefficients = 2.0 * y - 1, np.zeros(n_rows)
    coefficients[model.support_] = model.dual_coef_[0]
    slack = np.maximum(0, 1 - signs * (compute_two_rbf_kernel(X, X) @ coefficients + model.intercept_))
    np.testing.assert_allclose(signs * coefficients / C, slack, atol=1e-6)
    assert abs(coefficients.sum()) < 1e-9 * C


@pytest.mark.parametrize("n_rows", [200, 1500])
def test_hinge_with_amplitudes_matches_sklearn(n_rows):
    X, y = make_dataset(n_rows)
    single_rbf_case = {"gamma": 0.5, "amplitudes": [3]}, 3 * np.exp(-0.5 * cdist(X, X, "sqeuclidean"))
    for parameters, gram in [(TWO_RBF_PARAMETERS, compute_two_rbf_kernel(X, X)), single_rbf_case]:
        reference = svm.SVC(C=10, kernel="precomputed", class_weight="balanced", tol=1e-8).fit(gram, y)
        model = gs.SVC(tol=1e-8, **parameters).fit(X, y)
        np.testing.assert_allclose(model.decision_function(X), reference.decision_function(gram), atol=1e-3)


@pytest.mark.parametrize(("loss", "max_median_error"), [("squared_hinge", 1e-3), ("hinge", 0.2)])
def test_held_out_scores_approximate_leave_one_out_refits(loss, max_median_error):
    X, y = make_dataset(60, 2)
    model = gs.SVC(loss=loss, class_weight={1: 3}, **TWO_RBF_PARAMETERS)
    refitted = np.array(
        [model.fit(np.delete(X, row, 0), np.delete(y, row)).decision_function(X)[row] for row in range(60)]
    )
    errors = np.abs(model.fit(X, y).held_out_scores() - refitted)
    assert np.median(errors) < max_median_error
    in_sample_errors = np.abs(model.decision_function(X) - refitted)
    assert errors[model.support_].mean() < in_sample_errors[model.support_].mean()


def test_duplicates_and_zero_weight_rows_are_held_out():
    X, y = make_dataset(60)
    model = gs.SVC(loss="squared_hinge", **TWO_RBF_PARAMETERS)
    weighted_scores = model.fit(X[:50], y[:50], np.full(50, 2)).held_out_scores()
    rows = np.r_[:50, :60]
    duplicated_scores = model.fit(X[rows], y[rows], rows < 50).held_out_scores()
    np.testing.assert_allclose(
        duplicated_scores, np.r_[weighted_scores, weighted_scores, model.decision_function(X[50:])]
    )


@pytest.mark.parametrize(
    "parameters", [{"loss": "log"}, {"gamma": ()}, {"gamma": (1, -1)}, {"gamma": (1, 2), "amplitudes": (1,)}]
)
def test_invalid_parameter_is_named_in_error(parameters):
    with pytest.raises(gs.InputError, match=list(parameters)[-1]):
        gs.SVC(**parameters).fit(*make_dataset(50))
