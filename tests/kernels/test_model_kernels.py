import numpy as np
import pytest
from kernel_cases import (
    check_densities,
    check_expected_moments,
    check_linear_scores,
    check_logsumexp,
    check_rbf,
    check_rbf_of_raw_rows,
    check_row_hashes,
    check_score_bins,
    check_score_filter,
    check_weighted_moments,
    make_dirty_rows,
    make_gaussians,
    make_rbf_model,
    make_rows,
)
from numpy import float32, float64

from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import Gaussians

# (n_components, n_columns, diagonal, dtype), for the fused kernel and for each of the unfused kernels.
FUSED_CASES = [
    (1, 1, False, float32),
    (4, 16, False, float32),
    (3, 5, False, float64),
    (2, 30, True, float32),
    (5, 21, False, float32),
]
UNFUSED_CASES = [
    (2, 26, False, float32),
    (33, 2, True, float64),
    (2, 131, False, float32),
    (3, 200, True, float32),
    (2, 36, False, float64),
]


@pytest.mark.parametrize(
    ("n_columns", "row_dtype", "model_dtype"),
    [
        (1, float32, float32),
        (16, float32, float32),
        (7, float32, float64),
        (32, float64, float64),
        (33, float32, float32),
        (128, float32, float32),
        (50, float32, float64),
        (1031, float64, float64),
    ],
)
def test_rbf_scores(cuda, n_columns, row_dtype, model_dtype):
    for n_rows, n_support in (
        (1, 1),
        (2100 if n_columns <= 32 else 131, 65),
        (5, 1100 if n_columns < 99 else 64),
    ):
        check_rbf(
            cuda, make_rows(n_rows, n_columns, row_dtype), make_rbf_model(n_support, n_columns, model_dtype)
        )


RAW_ROW_CASES = [
    (4, 100, (1, 12), float32, float32),
    (3, 700, (1, 7), float64, float32),
    (21, 5, (1, 40), float32, float64),
    (2, 9, (1, 2, 9), float64, float64),
    (40, 70, (1, 12), float32, float32),
]


@pytest.mark.parametrize("case", RAW_ROW_CASES)
def test_raw_rows_are_scored_with_multiple_gammas(cuda, case):
    for backend in (cpu, cuda):
        check_rbf_of_raw_rows(backend, *case)


@pytest.mark.parametrize("dtype", [float32, float64])
@pytest.mark.parametrize("n_rows", [1, 1024, 8193])
def test_score_filter(cuda, n_rows, dtype):
    scores = make_rows(n_rows, 1, dtype)[:, 0].round(1)
    scores[5::700], scores[6::900], scores[7::1100] = np.nan, np.inf, -np.inf
    for backend in (cpu, cuda):
        check_score_filter(backend, scores)


@pytest.mark.parametrize(("dtype", "key_dtype"), [(float32, np.uint16), (float64, np.uint32)])
def test_score_bins(cuda, dtype, key_dtype):
    for backend in (cpu, cuda):
        check_score_bins(backend, 5 * make_rows(1301, 1, dtype)[:, 0], key_dtype)


@pytest.mark.parametrize(("n_columns", "dtype"), [(1, float32), (19, float32), (7, float64), (771, float32)])
def test_linear_scores_and_row_hashes(cuda, n_columns, dtype):
    for n_rows in (3, 1100 if n_columns < 99 else 70):
        check_linear_scores(cuda, make_rows(n_rows, n_columns, dtype))
        check_row_hashes(cuda, make_dirty_rows(n_rows, n_columns, dtype))


def test_support_vectors_far_from_centre(cuda):
    model = make_rbf_model(20, 4, float32)
    model.support[0] = 20
    X = make_rows(50, 4, float32) + model.centre + model.support[0]
    scores = cuda.compute_rbf_scores(cuda.xp.asarray(X), model).get()
    np.testing.assert_allclose(scores, cpu.compute_rbf_scores(X, model), atol=1e-4, equal_nan=False)
    assert np.ptp(scores) > 0.1


def test_gammas_with_coefficients_of_opposite_sign(cuda):
    model = make_rbf_model(20, 4, float32, (1, 12))
    model.coefficients[1, 3] *= -1
    check_rbf(cuda, make_rows(50, 4, float32), model)


@pytest.mark.parametrize("n_columns", [16, 33])
def test_rbf_score_is_nan_only_for_unscorable_rows(cuda, n_columns):
    X = make_rows(300, n_columns, float32)
    model = make_rbf_model(5, n_columns, float32)
    X[[0, 9, 130, 299, 200], -1] = np.nan, np.inf, -np.inf, 1e30, 1e15
    scores = cuda.compute_rbf_scores(cuda.xp.asarray(X), model).get()
    assert np.flatnonzero(np.isnan(scores)).tolist() == [0, 9, 130, 299]
    assert scores[200] == model.intercept


@pytest.mark.parametrize(("n_components", "n_columns", "diagonal", "dtype"), FUSED_CASES + UNFUSED_CASES)
def test_mixture(cuda, n_components, n_columns, diagonal, dtype):
    for n_rows, offset in ((1, 0.0), (1301 if n_columns < 32 else 261, 1e4)):
        X = make_rows(n_rows, n_columns, dtype) + dtype(offset)
        model = make_gaussians(n_components, n_columns, diagonal, offset)
        check_densities(cuda, X, model)
        check_expected_moments(cuda, X, model, weighted=n_rows == 1)
        check_expected_moments(cuda, X, model, weighted=n_rows > 1)
        check_weighted_moments(cuda, X, model.means, diagonal)


@pytest.mark.parametrize("dtype", [float32, float64])
@pytest.mark.parametrize(("n_rows", "n_components"), [(1, 2), (700, 1), (1301, 17)])
def test_logsumexp(cuda, n_rows, n_components, dtype):
    check_logsumexp(cuda, n_rows, n_components, dtype)


def test_fused_sums_over_multiple_flushes(cuda, override_tuning):
    with override_tuning(blocks_per_multiprocessor=1):
        n_rows = 130 * 128 * cuda.xp.cuda.Device().attributes["MultiProcessorCount"] + 5
        check_expected_moments(
            cuda, make_rows(n_rows, 1, float32), make_gaussians(1, 1, False), weighted=True
        )


@pytest.mark.parametrize("diagonal", [False, True])
def test_unfused_sums_over_multiple_flushes(cuda, override_tuning, diagonal):
    """With 8 components the grid has few spans, so each is longer than a flush."""
    with override_tuning(blocks_per_multiprocessor=1):
        X = make_rows(2100, 33, float32) + float32(1e4)
        check_weighted_moments(cuda, X, make_gaussians(8, 33, diagonal, 1e4).means, diagonal)


def test_large_mixture_is_processed_in_row_slices(cuda):
    check_expected_moments(cuda, make_rows(3001, 2, float64), make_gaussians(400, 2, True), weighted=True)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize(("n_columns", "n_components"), [(16, 4), (26, 2), (131, 2)])
def test_non_finite_density_propagates_to_log_likelihood(cuda, n_columns, n_components, invalid_value):
    X = make_rows(70, n_columns, float32)
    model = make_gaussians(n_components, n_columns, False)
    X[69, 3] = invalid_value
    is_finite = np.isfinite(cuda.compute_log_densities(cuda.xp.asarray(X), model).get())
    assert is_finite[:, :69].all()
    assert not is_finite[:, 69].any()
    with np.errstate(invalid="ignore", over="ignore"):
        assert not np.isfinite(cuda.compute_expected_moments(cuda.xp.asarray(X), model, None)[1])


@pytest.mark.parametrize("n_columns", [16, 26, 40])
def test_float32_preserves_smallest_eigenvalue_of_duplicate_column(cuda, n_columns):
    X = 100 * make_rows(2000, n_columns, float32)
    X[:, 1] = X[:, 0]
    covariance = np.cov(X.T.astype(float64)) + 1e-6 * np.eye(n_columns)
    whitener = np.linalg.inv(np.linalg.cholesky(covariance)).T
    model = Gaussians(np.zeros((4, n_columns)), np.stack([np.triu(whitener)] * 4), np.zeros(4))
    mass, _, second = cuda.compute_expected_moments(cuda.xp.asarray(X), model, None)[0]
    assert abs(np.linalg.eigvalsh(second[0] / mass[0])[0]) < 1e-8
