import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture as SklearnMixture
from sklearn.utils.estimator_checks import check_estimator

import gpu_sampling as gs
from gpu_sampling.backends import cpu
from gpu_sampling.models.mixture.model import COVARIANCE_TYPES

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FITTED_ATTRIBUTES = [
    "weights_",
    "means_",
    "covariances_",
    "precisions_",
    "precisions_cholesky_",
    "lower_bound_",
]
CENTRES = np.array([[0, 0, 0, 0], [3, 1, 0, 2], [-1, 4, 2, 0]], float)
parametrize_covariance_type = pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)


def make_blobs(n_rows=600, seed=0):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(n_rows, 4)) @ (np.eye(4) + 0.3 * np.eye(4, k=1))
    return CENTRES[rng.integers(3, size=n_rows)] + noise


def make_init_parameters(covariance_type, shift=0.0):
    precisions = {"full": [np.eye(4)] * 3, "tied": np.eye(4) + 0.1, "diag": np.full((3, 4), 2.0)}
    return {
        "n_components": 3,
        "covariance_type": covariance_type,
        "weights_init": [0.2, 0.3, 0.5],
        "means_init": CENTRES + 0.5 + shift,
        "precisions_init": precisions.get(covariance_type, [1, 2, 3]),
        "max_iter": 8,
        "tol": 0,
    }


def assert_same_fit(model, reference, tolerance=1e-9):
    for name in FITTED_ATTRIBUTES:
        np.testing.assert_allclose(getattr(model, name), getattr(reference, name), tolerance, tolerance)
    assert (model.n_iter_, model.converged_) == (reference.n_iter_, reference.converged_)


@parametrize_covariance_type
def test_matches_sklearn_from_same_initialization(covariance_type, set_block_size):
    set_block_size(200)
    X = make_blobs()
    parameters = make_init_parameters(covariance_type)
    model, reference = gs.GaussianMixture(**parameters).fit(X), SklearnMixture(**parameters).fit(X)
    assert_same_fit(model, reference)
    for method in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        np.testing.assert_allclose(getattr(model, method)(X), getattr(reference, method)(X), 1e-9, 1e-12)


@pytest.mark.parametrize("init_params", ["kmeans", "k-means++", "random", "random_from_data"])
def test_matches_sklearn_with_same_seed_and_n_init(init_params):
    parameters = {"n_components": 3, "init_params": init_params, "random_state": 1, "n_init": 3, "tol": 1e-5}
    model = gs.GaussianMixture(**parameters).fit(make_blobs())
    reference = SklearnMixture(**parameters).fit(make_blobs())
    # Initializations that differ only in component order tie, and rounding breaks the tie.
    for name in FITTED_ATTRIBUTES[:-1]:
        actual, expected = (getattr(fit, name)[fit.weights_.argsort()] for fit in (model, reference))
        np.testing.assert_allclose(actual, expected, 1e-7, 1e-7)
    assert model.lower_bound_ == pytest.approx(reference.lower_bound_, rel=1e-7)
    assert (model.n_iter_, model.converged_) == (reference.n_iter_, reference.converged_)


def test_partial_initialization_matches_sklearn():
    parameters = {"n_components": 3, "means_init": CENTRES, "random_state": 0}
    assert_same_fit(
        gs.GaussianMixture(**parameters).fit(make_blobs()), SklearnMixture(**parameters).fit(make_blobs())
    )


@parametrize_covariance_type
@pytest.mark.parametrize("order", "CF")
def test_float32_far_from_origin_matches_float64(covariance_type, order):
    X = np.asarray(make_blobs() + 1e6, np.float32, order=order)
    parameters = make_init_parameters(covariance_type, 1e6)
    model = gs.GaussianMixture(**parameters).fit(X)
    reference = SklearnMixture(**make_init_parameters(covariance_type)).fit(X.astype(float) - 1e6)
    np.testing.assert_allclose(model.means_ - 1e6, reference.means_, atol=1e-4)
    np.testing.assert_allclose(model.covariances_, reference.covariances_, atol=1e-4)
    np.testing.assert_allclose(
        model.score_samples(X), reference.score_samples(X.astype(float) - 1e6), atol=1e-3
    )


@parametrize_covariance_type
def test_sample_weight_equals_repetition_at_any_scale(covariance_type, set_block_size):
    set_block_size(200)
    X = make_blobs()
    parameters = make_init_parameters(covariance_type)
    weights = np.random.default_rng(0).integers(4, size=len(X))
    repeated = np.repeat(X, weights, axis=0)
    model = gs.GaussianMixture(**parameters).fit(X, sample_weight=weights * 1e-60)
    reference = SklearnMixture(**parameters)
    assert_same_fit(model, reference.fit(repeated))
    assert model.bic(X, sample_weight=weights) == pytest.approx(reference.bic(repeated))


def test_initialization_finds_rows_with_nonzero_weight():
    X = np.random.default_rng(0).normal(size=(100_000, 1))
    weights = np.zeros(100_000)
    X[:4, 0], weights[:4] = [50, 51, 90, 91], 1
    model = gs.GaussianMixture(2, random_state=0).fit(X, sample_weight=weights)
    np.testing.assert_allclose(np.sort(model.means_.ravel()), [50.5, 90.5])


def test_warm_start_continues_previous_fit():
    parameters = make_init_parameters("full")
    model = gs.GaussianMixture(**parameters | {"max_iter": 4}, warm_start=True)
    model.fit(make_blobs())
    model.fit(make_blobs())
    np.testing.assert_allclose(model.means_, SklearnMixture(**parameters).fit(make_blobs()).means_)
    with pytest.raises(gs.InputError, match="warm_start"):
        model.set_params(n_components=2).fit(make_blobs())


DEGENERATE_DATA = {
    "duplicates": np.repeat(make_blobs(2), 50, axis=0),
    "constant column": np.column_stack([make_blobs(), np.full(600, 7.1)]),
    "fewer rows than features": 1e4 * np.random.default_rng(0).normal(size=(6, 40)),
    "large collinear columns": 1e7 * make_blobs() @ np.ones((4, 3)),
    "one outlier": np.vstack([make_blobs(), [1e30, 0, 0, 0]]),
    "large magnitude": 1e25 * make_blobs(),
}


@parametrize_covariance_type
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", DEGENERATE_DATA)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_degenerate_data_gives_finite_results(name, dtype, covariance_type):
    X = DEGENERATE_DATA[name].astype(dtype)
    model = gs.GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(X)
    assert all(np.isfinite(getattr(model, attribute)).all() for attribute in FITTED_ATTRIBUTES)
    rows = np.vstack([X, np.full_like(X[:1], np.finfo(dtype).max)])
    assert np.isfinite(model.score_samples(rows)).all()
    np.testing.assert_allclose(model.predict_proba(rows).sum(axis=1), 1, rtol=1e-5)


@parametrize_covariance_type
def test_sampled_rows_recover_mixture_parameters(covariance_type):
    model = gs.GaussianMixture(**make_init_parameters(covariance_type), random_state=0).fit(make_blobs())
    rows, components = model.sample(30_000)
    refitted = SklearnMixture(covariance_type=covariance_type).fit(rows[components == 1])
    np.testing.assert_allclose(np.bincount(components) / 30_000, model.weights_, atol=0.02)
    np.testing.assert_allclose(refitted.means_[0], model.means_[1], atol=0.05)
    expected = model.covariances_ if covariance_type == "tied" else model.covariances_[1]
    np.testing.assert_allclose(refitted.covariances_.squeeze(), expected, atol=0.07)


def test_peak_memory_is_independent_of_row_count(set_block_size):
    set_block_size(1 << 16, threads=1)
    peaks = []
    for X in (make_blobs(1000), make_blobs(50_000), make_blobs(800_000)):
        weights = np.ones(len(X))
        tracemalloc.start()
        gs.GaussianMixture(3, max_iter=1, random_state=0).fit(X, sample_weight=weights)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 400_000


def test_nan_outside_initialization_sample_raises_error():
    X = make_blobs(100)
    X[70, 1] = np.nan
    with pytest.raises(gs.InputError, match="NaN"):
        gs.GaussianMixture(**make_init_parameters("diag")).fit(X)


@pytest.mark.parametrize(
    ("parameters", "weights", "message"),
    [
        ({"n_components": 0}, None, "n_components"),
        ({"n_components": 11}, None, "fewer components"),
        ({"covariance_type": "round"}, None, "covariance_type"),
        ({"tol": float("nan")}, None, "tol"),
        ({"weights_init": [0.5]}, None, "sum to 1"),
        ({"means_init": [[0, 0]]}, None, r"shape \(1, 4\)"),
        ({"precisions_init": [-np.eye(4)]}, None, "positive definite"),
        ({"n_components": 10, "reg_covar": 0}, None, "reg_covar"),
        ({}, [1] * 9, "one number per row"),
        ({}, [1] * 9 + [-1], "negative"),
        ({}, [0] * 10, "zero"),
    ],
)
def test_invalid_input_raises_error(parameters, weights, message):
    with pytest.raises(gs.InputError, match=message):
        gs.GaussianMixture(**parameters).fit(make_blobs(10), sample_weight=weights)


def test_convergence_warning_and_verbose_output(capsys):
    with pytest.warns(ConvergenceWarning):
        gs.GaussianMixture(**make_init_parameters("full"), verbose=1, verbose_interval=4).fit(make_blobs())
    assert capsys.readouterr().err.count("EM iteration") == 2


def test_finds_clusters_of_pool_sorted_by_cluster():
    X = np.repeat(10 * CENTRES, 10_000, axis=0) + np.random.default_rng(0).normal(size=(30_000, 4))
    mixture = gs.GaussianMixture(3, random_state=0).fit(X).mixture_
    np.testing.assert_allclose(
        mixture.means[mixture.predict_components(10 * CENTRES, cpu)], 10 * CENTRES, atol=0.05
    )


def test_mixture_and_gates_import_without_sklearn():
    modules = "gpu_sampling.models.mixture.em, gpu_sampling.models.self_training.gates"
    code = f"import sys, {modules}; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_sklearn_estimator_checks():
    results = check_estimator(gs.GaussianMixture(), on_skip=None)
    assert {result["status"] for result in results} <= {"passed", "skipped"}
