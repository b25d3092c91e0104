"""Initialization and EM for a Gaussian mixture. An iteration is one scan, which returns only moments."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import Gaussians, Moments
from gpu_sampling.execution import Block, Pool
from gpu_sampling.models.mixture.model import Mixture
from gpu_sampling.models.validation import RowWeights, check_finite
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.randomness import subsample_rows

OVERFLOW_MESSAGE = "X contains values whose squares overflow float64. Rescale its columns."
INIT_PARAMS = ("kmeans", "k-means++", "random", "random_from_data")

_MIN_MASS = 10 * np.finfo(np.float64).eps  # prevents division by zero for an empty component
_MIN_EIGENVALUE = 1e-10  # for the correlation matrix of a covariance that rounding made singular
_SMALL_POOL_ROWS = 1 << 14
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COMPONENT = 1 << 14, 64


class EmResult(NamedTuple):
    mixture: Mixture
    lower_bounds: list[float]  # the mean log-likelihood at the start of each iteration
    converged: bool

    @property
    def lower_bound(self) -> float:
        return self.lower_bounds[-1] if self.lower_bounds else -math.inf


def run_em(
    pool: Pool,
    mixture: Mixture,
    *,
    reg_covar: float,
    max_iter: int,
    tol: float,
    weights: RowWeights | None = None,
    lower_bound: float = -math.inf,
    callback: Callable[[int, float], None] | None = None,
) -> EmResult:
    """Iterate until the mean log-likelihood, initially `lower_bound`, changes by less than `tol`."""
    bounds = [lower_bound]
    for iteration in range(1, max_iter + 1):
        gaussians = replace(mixture.gaussians, is_pool_small=pool.n_rows <= _SMALL_POOL_ROWS)
        e_step = partial(_run_e_step, gaussians, weights)
        moments, log_likelihood = pool.reduce_blocks(e_step, _merge_e_steps)
        mixture = run_m_step(moments, mixture.means, mixture.covariance_type, reg_covar)
        bounds.append(log_likelihood / pool.n_rows)
        if callback:
            callback(iteration, bounds[-1])
        if abs(bounds[-1] - bounds[-2]) < tol:
            return EmResult(mixture, bounds[1:], converged=True)
    return EmResult(mixture, bounds[1:], converged=False)


def compute_log_likelihood(pool: Pool, mixture: Mixture, weights: RowWeights | None) -> float:
    """Return Σ w × log p(x), with the weights scaled to a mean of 1."""
    return pool.reduce_blocks(partial(_sum_log_densities, mixture, weights), math.fsum)


def _sum_log_densities(mixture: Mixture, weights: RowWeights | None, block: Block) -> float:
    log_densities = mixture.compute_log_density(block.values, block.backend).astype(np.float64, copy=False)
    return float((log_densities if weights is None else log_densities * weights.slice_block(block)).sum())


def _run_e_step(gaussians: Gaussians, weights: RowWeights | None, block: Block) -> tuple[Moments, float]:
    # A float32 block whose squared distances overflow is retried in float64.
    for dtype in dict.fromkeys([block.values.dtype, np.dtype(np.float64)]):
        converted = Block(block.start, block.batch.astype(dtype), block.backend)
        row_weights = None if weights is None else weights.slice_block(converted)
        moments, total = block.backend.compute_expected_moments(converted.values, gaussians, row_weights)
        if math.isfinite(total) and np.isfinite(moments.second).all():
            return moments, total
        check_finite(block.values, block.backend)
    raise InputError(OVERFLOW_MESSAGE)


def _merge_e_steps(results: Sequence[tuple[Moments, float]]) -> tuple[Moments, float]:
    moments, log_likelihoods = zip(*results, strict=True)
    return add_moments(moments), sum(log_likelihoods)


def add_moments(moments: Sequence[Moments]) -> Moments:
    """All `moments` must be taken about the same centres."""
    return Moments(*(sum(field[1:], field[0]) for field in zip(*moments, strict=True)))


def compute_host_moments(
    rows: np.ndarray, responsibilities: np.ndarray, diagonal: bool = False
) -> tuple[Moments, np.ndarray]:
    """Return the moments of a small float64 array about each component's mean, and those means."""
    mean, mass = rows.mean(axis=0), responsibilities.sum(axis=1, keepdims=True) + _MIN_MASS
    centres = mean + responsibilities @ (rows - mean) / mass
    return cpu.compute_weighted_moments(rows, responsibilities, centres, diagonal), centres


def estimate_gaussian_parameters(moments: Moments, centres: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the masses (K,), means (K, D), and unregularized covariances (K, D, D) or (K, D)."""
    if not np.isfinite(moments.second).all():
        raise InputError(OVERFLOW_MESSAGE)
    mass = moments.mass + _MIN_MASS
    shift = moments.first / mass[:, None]
    if moments.second.ndim == 2:
        return mass, centres + shift, np.maximum(moments.second / mass[:, None] - shift**2, 0)
    covariances = moments.second / mass[:, None, None] - shift[:, :, None] * shift[:, None, :]
    return mass, centres + shift, (covariances + covariances.mT) / 2


def run_m_step(moments: Moments, centres: np.ndarray, covariance_type: str, reg_covar: float) -> Mixture:
    """Return the maximum-likelihood mixture for `moments`, with `reg_covar` added to every variance."""
    mass, means, covariances = estimate_gaussian_parameters(moments, centres)
    weights = mass / mass.sum()
    if covariance_type == "tied":
        covariances = np.tensordot(weights, covariances, axes=1)
    elif covariance_type == "spherical":
        covariances = covariances.mean(axis=1)
    if covariance_type in ("diag", "spherical"):
        return Mixture(weights, means, _check_variances(covariances + reg_covar), covariance_type)
    return Mixture(weights, means, regularize_covariances(covariances, reg_covar), covariance_type)


def regularize_covariances(covariances: np.ndarray, ridge: float | np.ndarray) -> np.ndarray:
    """Add `ridge` to the diagonals of (..., D, D) `covariances`, and make them positive definite."""
    covariances = covariances.copy()
    variances = np.einsum("...ii->...i", covariances)
    variances[...] = _check_variances(np.maximum(variances, 0) + ridge)
    try:
        np.linalg.cholesky(covariances)
    except np.linalg.LinAlgError:
        deviations = np.sqrt(variances)
        scales = deviations[..., :, None] * deviations[..., None, :]
        eigenvalues, eigenvectors = np.linalg.eigh(covariances / scales)
        # A negative eigenvalue measures the rounding error, and eigenvalues below that are noise.
        eigenvalues = np.maximum(eigenvalues, np.maximum(-eigenvalues[..., :1], _MIN_EIGENVALUE))
        return (eigenvectors * eigenvalues[..., None, :]) @ eigenvectors.mT * scales
    return covariances


def _check_variances(variances: np.ndarray) -> np.ndarray:
    if not (variances > 0).all():
        raise InputError(
            "A component has zero variance in a column, so its density is infinite. "
            "Raise reg_covar above 0, or use fewer components."
        )
    return variances


def generate_initial_mixtures(
    pool: Pool,
    n_components: int,
    covariance_type: str,
    reg_covar: float,
    init_params: str,
    seed: int,
    weights: RowWeights | None,
) -> Iterator[Mixture]:
    """Yield initializations indefinitely. If the sample is the whole pool, they equal scikit-learn's."""
    size = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COMPONENT * n_components)
    rows, row_weights = _sample_rows(pool, size, seed, weights)
    if len(rows) < n_components:
        raise InputError(
            f"n_components={n_components} needs as many rows with nonzero weight; n_samples = {len(rows)}. "
            "Use fewer components."
        )
    rng, diagonal = np.random.RandomState(seed % 2**32), covariance_type in ("diag", "spherical")
    while True:
        responsibilities = _initialize_responsibilities(rows, row_weights, n_components, init_params, rng)
        yield run_m_step(*compute_host_moments(rows, responsibilities, diagonal), covariance_type, reg_covar)


def check_initial_parameters(
    covariance_type: str, n_components: int, n_columns: int, weights: Any, means: Any, precisions: Any
) -> dict[str, Any]:
    """Validate the user's initial values, and return those that are set, keyed by `Mixture`'s field names."""
    fields = {}
    if weights is not None:
        fields["weights"] = weights = _check_array("weights_init", weights, (n_components,))
        if weights.min() < 0 or abs(weights.sum() - 1) > 1e-6:
            raise InputError(f"weights_init must be non-negative and sum to 1; got {weights}.")
    if means is not None:
        fields["means"] = _check_array("means_init", means, (n_components, n_columns))
    if precisions is not None:
        shape = {
            "full": (n_components, n_columns, n_columns),
            "tied": (n_columns, n_columns),
            "diag": (n_components, n_columns),
            "spherical": (n_components,),
        }[covariance_type]
        precisions = _check_array("precisions_init", precisions, shape)
        fields["covariances"] = _invert_precisions(precisions, covariance_type)
    return fields


def _check_array(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.array(values, np.float64)
    if array.shape != shape or not np.isfinite(array).all():
        raise InputError(f"{name} must be finite and have shape {shape}; got shape {array.shape}.")
    return array


def _invert_precisions(precisions: np.ndarray, covariance_type: str) -> np.ndarray:
    if covariance_type in ("diag", "spherical"):
        if precisions.min() > 0:
            return 1 / precisions
    elif abs(precisions - precisions.mT).max() <= 1e-5 * abs(precisions).max():
        with suppress(np.linalg.LinAlgError):
            factors = np.linalg.inv(np.linalg.cholesky(precisions))
            return factors.mT @ factors
    raise InputError("precisions_init must be symmetric and positive definite.")


def _sample_rows(pool: Pool, size: int, seed: int, weights: RowWeights | None) -> tuple[np.ndarray, ...]:
    """Return at most `size` rows of nonzero weight, as float64, and their weights."""
    indices = subsample_rows(pool.n_rows, size, seed, "mixture start")
    row_weights = np.ones(len(indices))
    if weights is not None:
        if not weights.host_weights[indices].all():
            nonzero = np.flatnonzero(weights.host_weights)
            indices = nonzero[subsample_rows(len(nonzero), size, seed, "mixture start")]
        row_weights = weights.host_weights[indices].astype(np.float64) / weights.mean
    rows = pool.take_rows(indices).dense.astype(np.float64, copy=False)
    check_finite(rows, cpu)
    return rows, row_weights


def _initialize_responsibilities(
    rows: np.ndarray, weights: np.ndarray, n_components: int, init_params: str, rng: np.random.RandomState
) -> np.ndarray:
    """Return (K, m) weighted responsibilities."""
    if init_params == "random":
        draws = rng.uniform(size=(len(rows), n_components)).T
        return np.ascontiguousarray(draws / draws.sum(axis=0) * weights)
    if init_params == "kmeans":
        if n_components == 1:
            return weights[None]
        from sklearn.cluster import KMeans

        labels = KMeans(n_components, n_init=1, random_state=rng).fit(rows, sample_weight=weights).labels_
        return (labels == np.arange(n_components)[:, None]) * weights
    if init_params == "k-means++":
        from sklearn.cluster import kmeans_plusplus

        centre_indices = kmeans_plusplus(rows, n_components, sample_weight=weights, random_state=rng)[1]
    else:
        centre_indices = rng.choice(len(rows), n_components, replace=False)
    return (np.arange(len(rows)) == centre_indices[:, None]).astype(np.float64)
