"""The CPU's mixture primitives against SciPy and direct sums, on each code path."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

from gpu_sampling.backends import cpu
from gpu_sampling.backends.cpu import mixture as cpu_mixture
from gpu_sampling.backends.cpu import tiles, whitening
from gpu_sampling.models.mixture.model import Mixture


@st.composite
def draw_case(draw):
    n_rows, n_components = draw(st.integers(1, 2500)), draw(st.integers(1, 5))
    n_columns = draw(st.sampled_from([1, 2, 7, 8, 17, 40]))
    separation = draw(st.sampled_from([0.5, 5, 1e3]))
    diagonal, dtype = draw(st.booleans()), draw(st.sampled_from([np.float32, np.float64]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    means = draw(st.sampled_from([0, 1e5])) + separation * rng.normal(size=(n_components, n_columns))
    factors = rng.normal(size=(n_components, n_columns, n_columns + 3)) / np.sqrt(n_columns)
    covariances = factors @ factors.mT + 0.3 * np.eye(n_columns)
    if diagonal:
        covariances = covariances.diagonal(axis1=1, axis2=2)
    weights = rng.dirichlet(np.full(n_components, 5))
    X = means[rng.integers(n_components, size=n_rows)] + rng.normal(size=(n_rows, n_columns))
    mixture = Mixture(weights, means, covariances, "diag" if diagonal else "full")
    return np.asarray(X, dtype, order=draw(st.sampled_from("CF"))), mixture, rng


@pytest.fixture(autouse=True, scope="module")
def small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(whitening, "_TILE_BYTES", 1)
        patch.setattr(whitening, "_TRANSPOSE_BYTES", 1)
        patch.setattr(tiles, "TILE_BYTES", 1)
        patch.setattr(cpu_mixture, "TILE_BYTES", 1)
        patch.setattr(cpu_mixture, "_MAX_UNCHUNKED_ROWS", 600)
        yield


def get_tolerance(X):
    return 3e-4 if X.dtype == np.float32 else 1e-9


def compute_reference_log_densities(X, mixture):
    components = zip(mixture.weights, mixture.means, mixture.covariances, strict=True)
    log_densities = [
        np.log(w) + multivariate_normal(mean, cov).logpdf(X.astype(float)) for w, mean, cov in components
    ]
    return np.reshape(log_densities, (-1, len(X)))


def assert_moments(moments, X, responsibilities, mixture):
    z = X.astype(float) - mixture.means[:, None]
    second = (responsibilities[:, :, None] * z).mT @ z
    if mixture.covariance_type == "diag":
        second = second.diagonal(axis1=1, axis2=2)
    expected_moments = responsibilities.sum(axis=1), np.einsum("ki,kid->kd", responsibilities, z), second
    for actual, expected in zip(moments, expected_moments, strict=True):
        assert actual.dtype == np.float64
        scale = max(abs(expected).max(), responsibilities.sum())
        np.testing.assert_allclose(actual, expected, atol=get_tolerance(X) * scale, rtol=0)


@given(draw_case())
def test_log_densities(case):
    X, mixture, _ = case
    log_densities = cpu.compute_log_densities(X, mixture.gaussians)
    assert log_densities.dtype == X.dtype
    np.testing.assert_allclose(
        log_densities,
        compute_reference_log_densities(X, mixture),
        rtol=get_tolerance(X),
        atol=get_tolerance(X),
    )


@given(draw_case(), st.booleans())
def test_expected_moments(case, weighted):
    X, mixture, rng = case
    weights = rng.integers(4, size=len(X)).astype(X.dtype) if weighted else None
    moments, log_likelihood = cpu.compute_expected_moments(X, mixture.gaussians, weights)
    log_densities = compute_reference_log_densities(X, mixture)
    counts = weights if weighted else np.ones(len(X))
    assert log_likelihood == pytest.approx(logsumexp(log_densities, axis=0) @ counts, rel=get_tolerance(X))
    assert_moments(moments, X, softmax(log_densities, axis=0) * counts, mixture)


@given(draw_case(), st.booleans())
def test_tied_moments_have_correct_total_scatter(case, weighted):
    X, mixture, rng = case
    covariance = mixture.covariances[0]
    tied = Mixture(
        mixture.weights, mixture.means, np.diag(covariance) if covariance.ndim == 1 else covariance, "tied"
    )
    full = Mixture(tied.weights, tied.means, np.stack([tied.covariances] * len(tied.weights)))
    counts = rng.integers(4, size=len(X)).astype(X.dtype) if weighted else np.ones(len(X))
    (mass, first, second), log_likelihood = cpu.compute_expected_moments(
        X, tied.gaussians, counts if weighted else None
    )
    log_densities = compute_reference_log_densities(X, full)
    z = X.astype(float) - tied.means[:, None]
    responsibilities = softmax(log_densities, axis=0) * counts
    assert log_likelihood == pytest.approx(logsumexp(log_densities, axis=0) @ counts, rel=get_tolerance(X))
    total = ((responsibilities[:, :, None] * z).mT @ z).sum(axis=0)
    tolerances = {"atol": get_tolerance(X) * max(abs(total).max(), responsibilities.sum()), "rtol": 0}
    np.testing.assert_allclose(mass, responsibilities.sum(axis=1), **tolerances)
    np.testing.assert_allclose(first, np.einsum("ki,kid->kd", responsibilities, z), **tolerances)
    np.testing.assert_allclose(second.sum(axis=0), total, **tolerances)


@given(draw_case(), st.sampled_from([0.0, 0.2, 1.0]))
def test_weighted_moments_do_not_modify_inputs(case, density):
    X, mixture, rng = case
    shape = (len(mixture.weights), len(X))
    responsibilities = (rng.random(shape) * (rng.random(shape) < density)).astype(X.dtype)
    responsibilities.flags.writeable = X.flags.writeable = False
    moments = cpu.compute_weighted_moments(
        X, responsibilities, mixture.means, mixture.covariance_type == "diag"
    )
    assert_moments(moments, X, responsibilities.astype(float), mixture)


@given(draw_case(), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_non_finite_row_gives_non_finite_result(case, value):
    X, mixture, _ = case
    X[-1, -1] = value
    finite = np.isfinite(cpu.compute_log_densities(X, mixture.gaussians))
    assert finite[:, :-1].all()
    assert not finite[:, -1].any()
    assert not np.isfinite(cpu.compute_expected_moments(X, mixture.gaussians, None)[1])
