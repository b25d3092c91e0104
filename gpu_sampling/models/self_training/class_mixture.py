"""The paper's classifier: one Gaussian for the negative class and one for the positive class."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from gpu_sampling.backends import Backend, cpu
from gpu_sampling.backends.types import Array, Gaussians, Moments
from gpu_sampling.models.mixture.em import (
    OVERFLOW_MESSAGE,
    add_moments,
    compute_host_moments,
    estimate_gaussian_parameters,
    regularize_covariances,
)
from gpu_sampling.models.mixture.model import Mixture
from gpu_sampling.models.self_training.gates import PseudoLabelWeights
from gpu_sampling.models.validation import check_finite
from gpu_sampling.utils.errors import InputError

# Grids of shrinkage coefficients. The fitted coefficient is the posterior mean over its grid, because on
# ten rows the maximum-likelihood value is mostly noise.
_TO_TOTAL = np.array([*np.geomspace(1e-3, 0.3, 8), 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0])
_TO_DIAGONAL = np.array([0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95])

_RIDGE = 1e-6  # added to each variance, relative to the column's variance so that it is scale invariant


@dataclass(frozen=True)
class ClassMixture:
    """Class scores use rows clipped to `clip_bounds`, and densities use the unclipped rows."""

    mixture: Mixture  # the negative class, then the positive class
    clip_bounds: np.ndarray | None  # (2, D) each column's minimum and maximum

    def score_rows(self, X: Array, backend: Backend) -> Array:
        """Return the log odds of the positive class."""
        check_finite(X, backend)
        clipped = clip_rows(X, self.clip_bounds, backend)
        return self.mixture.map_log_joint(lambda log_joint: log_joint[1] - log_joint[0], clipped, backend)

    def compute_gate_inputs(
        self, X: Array, clipped: Array, threshold: float, backend: Backend
    ) -> tuple[Array, Array]:
        """Return the log densities, or a lower bound where that exceeds `threshold`, and the scores.

        By the triangle inequality, a row's distance from a class is at most that of its `clipped` row plus
        each column's displacement by clipping. This bound avoids a second whitening for most rows.
        """
        xp, gaussians = backend.xp, self.mixture.gaussians
        log_joint = self.mixture.compute_log_joint(clipped, backend)
        with np.errstate(over="ignore", invalid="ignore"):
            log_scales = xp.asarray(gaussians.log_scales.astype(X.dtype))[:, None]
            norms = xp.asarray(np.hypot.reduce(gaussians.whiteners, axis=2).max(axis=0).astype(X.dtype))
            shifts = X - clipped
            max_distances = xp.sqrt(2 * abs(log_scales - log_joint)) + xp.abs(shifts, out=shifts) @ norms
            log_densities = (log_scales - xp.square(max_distances) / 2).max(axis=0)
        undecided = xp.flatnonzero(~(log_densities > threshold))
        if len(undecided):
            log_densities[undecided] = self.mixture.compute_log_density(X[undecided], backend)
        return log_densities, log_joint[1] - log_joint[0]


class ClassMixtureFitter:
    """Precomputes the labelled rows' statistics, so that a refit needs only the pseudo-labelled moments."""

    def __init__(
        self, X: np.ndarray, positive: np.ndarray, unlabelled: np.ndarray, shrinkage: float | None, clip: bool
    ) -> None:
        """`X` is the labelled rows and `unlabelled` a sample of the other rows, both on the host."""
        self._arguments = X, positive, unlabelled, shrinkage, clip
        sample = np.concatenate([X, unlabelled], dtype=np.float64)
        check_finite(sample, cpu)
        if abs(sample).max() > 1e150:
            raise InputError(OVERFLOW_MESSAGE)
        self.rows, self.class_masks = sample[: len(X)].copy(), np.stack([~positive, positive])
        self.clip_bounds = None
        if clip:  # the bounds are rounded to the pool's dtype, in which they are applied
            self.clip_bounds = _fit_clip_bounds(self.rows, self.class_masks).astype(X.dtype).astype(float)
        self.clipped_rows = clip_rows(self.rows, self.clip_bounds, cpu)
        self.moments, self.centres = compute_host_moments(self.clipped_rows, self.class_masks.astype(float))
        # Clipping collapses a column that is constant in the labelled rows, but the density still needs it.
        fallback_variances = sample.var(axis=0) + np.square(1e-6 * np.where(sample[0], sample[0], 1))
        self.shrinkage = _fit_shrinkage(self.clipped_rows, positive, fallback_variances, shrinkage)

    def select_rows(self, mask: np.ndarray) -> ClassMixtureFitter:
        """Return a fitter for a subset of the labelled rows."""
        X, positive, unlabelled, shrinkage, clip = self._arguments
        return ClassMixtureFitter(X[mask], positive[mask], unlabelled, shrinkage, clip)

    def fit(self, pseudo_moments: Moments, weights: PseudoLabelWeights) -> ClassMixture:
        """`pseudo_moments` are those of the pseudo-labelled rows, about `self.centres`."""
        mass, means, covariances = self._estimate_parameters(pseudo_moments, np.full(2, weights.in_total))
        fractions, difference = mass / mass.sum(), means[1] - means[0]
        total = np.tensordot(fractions, covariances, 1) + fractions.prod() * np.outer(difference, difference)
        _, means, covariances = self._estimate_parameters(pseudo_moments, weights.in_class)
        mixture = Mixture(weights.class_priors, means, self.shrinkage.shrink_covariances(covariances, total))
        return ClassMixture(mixture, self.clip_bounds)

    def _estimate_parameters(self, pseudo_moments: Moments, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        weighted = Moments(*((field.T * weights).T for field in pseudo_moments))
        return estimate_gaussian_parameters(add_moments([self.moments, weighted]), self.centres)

    def score_leave_one_out(
        self, model: ClassMixture, n_passed: np.ndarray, weights: PseudoLabelWeights
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the labelled rows' leave-one-out scores and log densities. A class's only row stays in."""
        n_true, gaussians = self.moments.mass, model.mixture.gaussians
        class_mass, total_mass = n_true + n_passed * weights.in_class, n_true + n_passed * weights.in_total
        fractions = self.class_masks * np.where(n_true > 1, 1 / class_mass, 0)[:, None]
        row_weights = self.shrinkage.compute_row_weights(fractions, 1 / total_mass.sum())
        # A row contributes its clipped offset from its class mean to both classes' covariances.
        offsets = self.clipped_rows - gaussians.means[self.class_masks[1].astype(np.intp)]
        distances = _compute_mahalanobis(offsets, gaussians)
        penalties = compute_loo_distances(distances, fractions, row_weights) - distances

        def compute_log_joint(rows: np.ndarray) -> np.ndarray:
            loo_distances = _compute_mahalanobis(rows - gaussians.means[:, None], gaussians) + penalties
            return gaussians.log_scales[:, None] - loo_distances / 2

        log_joint = compute_log_joint(self.clipped_rows)
        return log_joint[1] - log_joint[0], np.logaddexp(*compute_log_joint(self.rows))


def _compute_mahalanobis(offsets: np.ndarray, gaussians: Gaussians) -> np.ndarray:
    """Return (2, n) squared Mahalanobis distances."""
    whitened = offsets @ gaussians.whiteners
    return np.vecdot(whitened, whitened)


def clip_rows(X: Array, bounds: np.ndarray | None, backend: Backend) -> Array:
    if bounds is None:
        return X
    low, high = backend.xp.asarray(bounds.astype(X.dtype))
    X = backend.xp.maximum(X, low)
    return backend.xp.minimum(X, high, out=X)


def _fit_clip_bounds(rows: np.ndarray, class_masks: np.ndarray) -> np.ndarray:
    """Estimate the range of both classes, clip outliers to it, and estimate it again."""
    offsets = rows - rows[0]
    return rows[0] + _estimate_range(offsets.clip(*_estimate_range(offsets, class_masks)), class_masks)


def _estimate_range(rows: np.ndarray, class_masks: np.ndarray) -> np.ndarray:
    """Cover each class's expected range for a Gaussian sample of its size, which grows with the labels."""
    bounds = []
    for class_rows in (rows[mask] for mask in class_masks):
        mean = class_rows.mean(axis=0)
        radius = NormalDist().inv_cdf(1 - 0.5 / len(class_rows)) * class_rows.std(axis=0)
        bounds += [mean - radius, mean + radius]
    return np.stack([np.min(bounds, axis=0), np.max(bounds, axis=0)])


@dataclass(frozen=True)
class Shrinkage:
    """Shrinks each class's covariance toward the total covariance, and then toward a diagonal matrix."""

    to_total: np.ndarray  # (2,) one coefficient per class
    to_diagonal: float
    ridge: np.ndarray  # (D,)

    def shrink_covariances(self, covariances: np.ndarray, total: np.ndarray) -> np.ndarray:
        to_total = self.to_total[:, None, None]
        shrunk = (1 - to_total) * covariances + to_total * total
        variances = (shrunk.diagonal(axis1=1, axis2=2) + total.diagonal()) / 2
        ridge = self.to_diagonal * variances + self.ridge
        return regularize_covariances((1 - self.to_diagonal) * shrunk, ridge)

    def compute_row_weights(self, in_class: np.ndarray, in_total: float) -> np.ndarray:
        """Return (2, n) row weights in the shrunk covariances, from those in each class and in the total."""
        to_total = self.to_total[:, None]
        return (1 - self.to_diagonal) * ((1 - to_total) * in_class + to_total * in_total)


def _fit_shrinkage(
    rows: np.ndarray, positive: np.ndarray, fallback_variances: np.ndarray, coefficient: float | None
) -> Shrinkage:
    """`coefficient` fixes `to_total` and sets `to_diagonal` to 0; None fits both.

    A column that is constant in `rows` gets its entry of `fallback_variances` in both classes.
    """
    varying, variances = np.ptp(rows, axis=0) > 0, rows.var(axis=0)
    ridge = np.where(varying, _RIDGE * variances, fallback_variances)
    if coefficient is not None or not varying.any():
        return Shrinkage(np.full(2, coefficient or 0.0), 0.0, ridge)
    standardized = (rows - rows.mean(axis=0))[:, varying] / np.sqrt(variances[varying])
    components, eigenvalues = _compute_principal_components(standardized, len(rows))
    classes = components[~positive], components[positive]
    to_total = [_fit_total_shrinkage(class_rows / np.sqrt(eigenvalues + 0.01)) for class_rows in classes]
    return Shrinkage(np.array(to_total), _fit_diagonal_shrinkage(*classes, eigenvalues + _RIDGE), ridge)


def _compute_principal_components(centred: np.ndarray, divisor: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the projections on at most `len(centred)` principal axes, and each axis's variance."""
    left_vectors, singular_values, _ = np.linalg.svd(centred, full_matrices=False)
    return left_vectors * singular_values, singular_values**2 / divisor


def _fit_total_shrinkage(rows: np.ndarray) -> float:
    """Use the leave-one-out likelihood. `rows` are whitened, so the total covariance is I."""
    n_rows = len(rows)
    if n_rows < 3:
        return 1.0
    components, eigenvalues = _compute_principal_components(rows - rows.mean(axis=0), n_rows - 1)
    grid = _TO_TOTAL[:, None]
    variances = (1 - grid) * eigenvalues + grid
    distances = (1 / variances) @ np.square(components).T
    penalties = compute_loo_distances(distances, 1 / n_rows, (1 - grid) / (n_rows - 1))
    log_determinants = np.log(variances).sum(axis=1) + (rows.shape[1] - len(eigenvalues)) * np.log(_TO_TOTAL)
    log_likelihoods = -(n_rows * log_determinants + penalties.sum(axis=1)) / 2
    return _compute_posterior_mean(_TO_TOTAL, log_likelihoods + np.log(np.gradient(_TO_TOTAL)))


def _fit_diagonal_shrinkage(negatives: np.ndarray, positives: np.ndarray, variances: np.ndarray) -> float:
    """Use the marginal likelihood of a ridge regression of the label on the principal components.

    This shrinkage suppresses low-variance components, so it stays small when the classes differ along them.
    """
    noise = variances * (1 / len(negatives) + 1 / len(positives))
    differences = np.square(positives.mean(axis=0) - negatives.mean(axis=0)) / noise
    expected = 1 + variances * ((1 - _TO_DIAGONAL) / _TO_DIAGONAL)[:, None]
    return _compute_posterior_mean(_TO_DIAGONAL, -(np.log(expected) + differences / expected).sum(axis=1) / 2)


def compute_loo_distances(distances: np.ndarray, fraction: Array, weight: np.ndarray) -> np.ndarray:
    """Update squared Mahalanobis `distances` for the removal of each row from the fit (Sherman–Morrison).

    The row had weight `fraction` in the mean, and its outer product had `weight` in the covariance.
    The change in the log determinant is included.
    """
    remaining = np.maximum(1 - weight / (1 - fraction) * distances, 1e-9)
    return distances / ((1 - fraction) ** 2 * remaining) + np.log(remaining)


def _compute_posterior_mean(grid: np.ndarray, log_weights: np.ndarray) -> float:
    weights = np.exp(log_weights - log_weights.max())
    return float(weights @ grid / weights.sum())
