import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn import metrics, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpu_sampling as gs


def make_dataset(n_rows=200, n_columns=4, seed=0):
    X = np.random.default_rng(seed).standard_normal((n_rows, n_columns))
    return X, (np.abs(X[:, 0]) > 1.4).astype(int)


def compute_reference_scores(model, X):
    distances = cdist(X.astype(float), model.support_vectors_, "sqeuclidean")
    return np.exp(-model.gamma_ * distances) @ model.dual_coef_[0] + model.intercept_


@parametrize_with_checks([gs.SVC(), gs.SVC(loss="squared_hinge", gamma=(0.1, 2), amplitudes=(1, 0.2))])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@given(
    n_columns=st.sampled_from([1, 2, 9, 70]),
    order=st.sampled_from("CF"),
    gamma=st.sampled_from(["scale", "auto", 0.3]),
    class_weight=st.sampled_from([None, "balanced", {1: 3}]),
)
def test_scores_match_sklearn(n_columns, order, gamma, class_weight):
    X, y = make_dataset(n_columns=n_columns)
    parameters = {"C": 3, "gamma": gamma, "class_weight": class_weight, "tol": 1e-9}
    X_test = np.asarray(3 * make_dataset(1031, n_columns, seed=1)[0], order=order)
    expected = svm.SVC(**parameters).fit(X, y).decision_function(X_test)
    model = gs.SVC(**parameters).fit(X, y)
    assert model.solver_ == "scikit-learn"
    np.testing.assert_allclose(model.decision_function(X_test), expected, atol=1e-6)
    np.testing.assert_allclose(model.decision_function(X_test.astype(np.float32)), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("offset", "separation", "scale", "dtype"),
    [
        (1e5, 0, 1, np.float32),
        (0, 300, 1, np.float32),
        (1e12, 0, 1, float),
        (0, 1e6, 1, float),
        (0, 0, 1e30, np.float32),
        (0, 0, 1e-30, np.float32),
    ],
)
def test_scores_are_accurate_at_extreme_offsets_and_scales(offset, separation, scale, dtype):
    X, y = make_dataset()
    X[::2, 1] += separation
    X = (X * scale + offset).astype(dtype)
    model = gs.SVC(gamma=0.25 / scale**2).fit(X, y)
    np.testing.assert_allclose(model.decision_function(X), compute_reference_scores(model, X), atol=1e-4)
    assert model.score(X, y) > 0.93


def test_scores_are_accurate_if_duplicate_rows_have_conflicting_labels():
    X, y = make_dataset()
    X = X.round().clip(-1, 1).astype(np.float32)
    model = gs.SVC(C=2000, gamma=0.25).fit(X, y)
    assert np.abs(model.dual_coef_).max() >= 1000
    np.testing.assert_allclose(model.decision_function(X), compute_reference_scores(model, X), atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_huge_rows_get_intercept_and_non_finite_rows_raise_error(dtype):
    model = gs.SVC().fit(*make_dataset())
    huge_rows = np.finfo(dtype).max * np.array([[1, -1, 0, 0], [1e-10, 0, 0, 0]], dtype)
    np.testing.assert_allclose(model.decision_function(huge_rows), model.intercept_[0], rtol=1e-6)
    for value in (np.nan, np.inf):
        with pytest.raises(gs.InputError, match="NaN or infinity"):
            model.predict(np.array([[0, 0, 0, 0], [0, 0, value, 0]], dtype))


@pytest.mark.parametrize("n_positive", [1, 2, 30])
def test_unweighted_probabilities_agree_with_predict(n_positive):
    X, _ = make_dataset()
    y = np.where(np.argsort(np.argsort(-X[:, 0])) < n_positive, "rare", "common")
    model = pickle.loads(pickle.dumps(gs.SVC(C=1000, class_weight=None).fit(X, y)))
    X_test = 2 * make_dataset(5000, seed=1)[0]
    probabilities = model.predict_proba(X_test)
    assert set(model.predict(X_test)) == {"rare", "common"}
    np.testing.assert_array_equal(model.classes_[probabilities.argmax(axis=1)], model.predict(X_test))
    assert (np.diff(probabilities[np.argsort(model.decision_function(X_test)), 1]) >= 0).all()


def make_noisy_dataset(n_rows, n_columns, slope, seed):
    """Return rows, labels of which about 6% are 1, and each row's true probability."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns))
    true_probabilities = expit(slope * X[:, 0] - 2.7 - slope**2 / 2.5)
    return X, (rng.random(n_rows) < true_probabilities).astype(int), true_probabilities


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize(("n_columns", "slope"), [(2, 0), (2, 2), (12, 0), (12, 2)])
def test_probabilities_are_calibrated_to_training_distribution(loss, n_columns, slope):
    X, y, _ = make_noisy_dataset(1000, n_columns, slope, 0)
    X_test, _, true_probabilities = make_noisy_dataset(5000, n_columns, slope, 1)
    probabilities = gs.SVC(loss=loss).fit(X, y).predict_proba(X_test)[:, 1]
    assert probabilities.mean() == pytest.approx(y.mean(), rel=0.2)
    reference = (
        CalibratedClassifierCV(gs.SVC(loss=loss), ensemble=False).fit(X, y).predict_proba(X_test)[:, 1]
    )
    error, reference_error = (
        np.square(estimate - true_probabilities).mean() for estimate in (probabilities, reference)
    )
    assert error < 1.1 * reference_error + 2e-4


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_sample_weights_set_calibrated_prevalence(scale):
    X, y, _ = make_noisy_dataset(1000, 2, 1, 0)
    weights = scale * np.where(y, 5, 1)
    probabilities = gs.SVC(C=1 / scale).fit(X, y, weights).predict_proba(X)[:, 1]
    assert np.average(probabilities, weights=weights) == pytest.approx(
        np.average(y, weights=weights), rel=0.1
    )


@pytest.mark.parametrize(("n_positive", "n_negative"), [(1, 1), (1, 20), (2, 5), (5, 100), (50, 50)])
def test_separable_and_tiny_samples_give_unsaturated_probabilities(n_positive, n_negative):
    y = np.arange(n_positive + n_negative) < n_positive
    X = make_dataset(len(y), 2)[0] + 10 * y[:, None]
    probabilities = gs.SVC().fit(X, y).predict_proba(X)[:, 1]
    assert probabilities[~y].min() > 1e-4
    assert probabilities[~y].max() < probabilities[y].min()
    assert probabilities[y].min() < 1 - 1e-4
    if n_positive >= 5:
        assert probabilities[y].min() > 0.7


def test_sklearn_and_cuml_parameters_are_accepted():
    X, y = make_dataset()
    parameters = {"C": 2, "kernel": "rbf", "class_weight": "balanced", "random_state": 1, "max_iter": 10_000}
    parameters |= {"cache_size": 50, "shrinking": False, "degree": 2, "coef0": 1, "break_ties": False}
    reference = svm.SVC(**parameters).fit(X, y)
    actual = gs.SVC(**parameters, probability=True, output_type="numpy", nochange_steps=10).fit(X, y)
    names = ["n_support_", "n_iter_", "class_weight_", "support_", "dual_coef_", "fit_status_", "shape_fit_"]
    for name in names:
        np.testing.assert_allclose(getattr(actual, name), getattr(reference, name), atol=1e-6, err_msg=name)
    np.testing.assert_allclose(np.exp(actual.predict_log_proba(X)), actual.predict_proba(X))
    with pytest.raises(gs.InputError, match="only kernel='rbf'; got 'poly'"):
        gs.SVC(kernel="poly").fit(X, y)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_max_iter_stops_solver_with_warning(loss):
    with pytest.warns(ConvergenceWarning):
        model = gs.SVC(loss=loss, max_iter=2).fit(*make_dataset())
    assert model.n_iter_[0] == 2
    assert model.fit_status_ == 1


@pytest.mark.parametrize("sparse_class", [sparse.csr_matrix, sparse.coo_array])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("width", [30, 200_000])
def test_sparse_input_matches_dense_in_bounded_memory(sparse_class, loss, width):
    X, y = make_dataset(500, 30)
    X[np.abs(X) < 1] = 0
    X[1], y[1] = X[0], y[0]  # a duplicate row
    X_sparse = sparse_class(sparse.hstack([sparse.csr_array(X), sparse.csr_array((500, width - 30))]))
    tracemalloc.start()
    model = gs.SVC(loss=loss, gamma=0.05, tol=1e-8).fit(X_sparse, y)
    scores = model.decision_function(X_sparse)
    probabilities = model.predict_proba(X_sparse)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    dense = gs.SVC(loss=loss, gamma=0.05, tol=1e-8).fit(X, y)
    assert peak < 50e6
    np.testing.assert_allclose(scores, dense.decision_function(X), atol=1e-5)
    np.testing.assert_allclose(probabilities, dense.predict_proba(X), atol=1e-3)
    np.testing.assert_allclose(model.decision_function(X_sparse.tocsr()[:3].toarray()), scores[:3])
    expected = svm.SVC().fit(X_sparse, y)._gamma
    assert gs.SVC().fit(X_sparse, y).gamma_ == pytest.approx(expected)


def test_single_class_raises_error_and_fit_preserves_global_rng():
    X, y = make_dataset()
    with pytest.raises(gs.InputError, match="only one class"):
        gs.SVC().fit(X, np.zeros_like(y))
    initial_state = np.random.get_state()  # noqa: NPY002
    gs.SVC().fit(X, y)
    np.testing.assert_equal(np.random.get_state(), initial_state)  # noqa: NPY002


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1))
def test_measures_match_sklearn(pairs):
    y_true, flagged = np.array(pairs).T
    actual = gs.measures(y_true, np.where(flagged, 1, -1))
    reference = [
        metric(y_true, flagged, zero_division=np.nan)
        for metric in (metrics.precision_score, metrics.recall_score)
    ]
    np.testing.assert_allclose([actual.precision, actual.recall], reference)
    assert actual.accuracy == pytest.approx(metrics.accuracy_score(y_true, flagged))
    assert gs.ratio_error(y_true, [1, 0, 0, 0]) == pytest.approx(abs(y_true.mean() - 0.25))
