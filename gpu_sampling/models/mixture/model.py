"""A fitted Gaussian mixture, as NumPy arrays that score without scikit-learn."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_sampling.backends import Backend
from gpu_sampling.backends.array_utils import compute_slice_size
from gpu_sampling.backends.cpu.whitening import invert_upper_triangular
from gpu_sampling.backends.types import Array, Gaussians
from gpu_sampling.models.validation import check_finite
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")

_PAIRS_PER_SLICE = 1 << 22  # (component, row) pairs
_MIN_LOG_RESPONSIBILITY = -80.0  # exp is slow when it underflows, so smaller responsibilities are set to 0


@dataclass(frozen=True)
class Mixture:
    """p(x) = Σ_k weights[k] × N(x; means[k], covariance k). All float64, shaped as in scikit-learn."""

    weights: np.ndarray  # (K,)
    means: np.ndarray  # (K, D)
    covariances: np.ndarray  # full (K, D, D); tied (D, D); diag (K, D); spherical (K,)
    covariance_type: str = "full"

    def compute_log_density(self, X: Array, backend: Backend) -> Array:
        """Return a finite log p(x) for each row, with the dtype of `X`."""
        return self.map_log_joint(lambda log_joint: backend.compute_logsumexp(log_joint.T), X, backend)

    def build_onnx(self, X: Tensor) -> Tensor:
        """Add `compute_log_density` to an ONNX graph: (m, D) to (m, 1) float64."""
        X, means, whiteners = X.astype(np.float64), self.means, self.gaussians.whiteners / 2**0.5
        if self.gaussians.diagonal:
            weights = np.hstack([2 * means * whiteners**2, -(whiteners**2)]).T
            bias = self.gaussians.log_scales - np.square(means * whiteners).sum(axis=1)
            return X.append_columns(X * X).apply_affine(weights, bias).apply("ReduceLogSumExp", axes=[1])
        whitened = X.apply_affine(np.hstack(whiteners), -np.einsum("kd,kde->ke", means, whiteners).ravel())
        if len(means) == 1:
            return self.gaussians.log_scales - whitened.sum_squares()
        squares = whitened.reshape(-1, *means.shape).sum_squares(keepdims=False)
        return (self.gaussians.log_scales - squares).apply("ReduceLogSumExp", axes=[1])

    def compute_responsibilities(self, X: Array, backend: Backend) -> Array:
        """Return the (m, K) posterior probabilities of the components."""
        return self.map_log_joint(lambda log_joint: _compute_softmax(log_joint, backend.xp).T, X, backend)

    def predict_components(self, X: Array, backend: Backend) -> Array:
        return self.map_log_joint(lambda log_joint: log_joint.argmax(axis=0), X, backend)

    def map_log_joint(self, function: Callable[[Array], Array], X: Array, backend: Backend) -> Array:
        """Apply `function` to the log joint of each slice of `X`, and concatenate its per-row results."""
        step = compute_slice_size(X, backend, len(self.weights), _PAIRS_PER_SLICE)
        slices = (X[start : start + step] for start in range(0, len(X), step))
        results = [function(self.compute_log_joint(rows, backend)) for rows in slices]
        return results[0] if len(results) == 1 else backend.xp.concatenate(results)

    def compute_log_joint(self, X: Array, backend: Backend) -> Array:
        """Return (K, m) log(weights[k] × density_k(x)), clamped to stay finite in the dtype of `X`."""
        log_joint = backend.compute_log_densities(X, self.gaussians)
        lower_bound = float(np.finfo(X.dtype).min) / 4
        if not float(log_joint.min()) >= lower_bound:
            check_finite(X, backend)
            log_joint = backend.compute_log_densities(X.astype(np.float64), self.gaussians)
            log_joint = backend.xp.fmax(log_joint, lower_bound).astype(X.dtype)
        return log_joint

    def sample_rows(self, n_rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return random rows, grouped by component, and each row's component."""
        counts = rng.multinomial(n_rows, self.weights)
        groups = []
        for count, mean, whitener in zip(counts, self.means, self.gaussians.whiteners, strict=True):
            noise = rng.standard_normal((count, len(mean)))
            offsets = noise / whitener if whitener.ndim == 1 else noise @ invert_upper_triangular(whitener)
            groups.append(mean + offsets)
        return np.concatenate(groups), np.repeat(np.arange(len(counts)), counts)

    def rescale_features(self, factors: np.ndarray) -> Mixture:
        """Return the distribution of x × `factors`. The covariance type must be "full" or "diag"."""
        squares = np.outer(factors, factors) if self.covariance_type == "full" else np.square(factors)
        return Mixture(self.weights, self.means * factors, self.covariances * squares, self.covariance_type)

    def to_dict(self) -> StateDict:
        """The covariance type must be "full" or "diag"."""
        return {"weights": self.weights, "means": self.means, "covariances": self.covariances}

    @classmethod
    def from_dict(cls, state: StateDict, n_features: int) -> Mixture:
        shape, is_full = (len(state["weights"]), n_features), np.ndim(state["covariances"]) == 3
        weights = read_finite_array(state, "weights", shape[:1])
        means = read_finite_array(state, "means", shape)
        covariances = read_finite_array(state, "covariances", (*shape, n_features) if is_full else shape)
        mixture = cls(weights, means, covariances, "full" if is_full else "diag")
        with np.errstate(all="ignore"):
            if not len(weights) or not math.isfinite(mixture.gaussians.log_scales.sum()):
                raise ValueError("mixture has no components, or a covariance that is not positive definite")
        return mixture

    @property
    def n_parameters(self) -> int:
        n_columns, n_covariance_values = self.means.shape[1], self.covariances.size
        if self.covariance_type in ("full", "tied"):
            n_covariance_values = n_covariance_values // n_columns * (n_columns + 1) // 2
        return n_covariance_values + self.means.size + len(self.weights) - 1

    @cached_property
    def precisions_cholesky(self) -> np.ndarray:
        """Upper triangular U with U Uᵀ the inverse covariance, shaped like `covariances`."""
        if self.covariance_type in ("diag", "spherical"):
            return 1 / np.sqrt(self.covariances)
        return invert_upper_triangular(np.linalg.cholesky(self.covariances).mT)

    @cached_property
    def gaussians(self) -> Gaussians:
        n_components, n_columns = self.means.shape
        whiteners = self.precisions_cholesky
        if self.covariance_type == "tied":
            whiteners = np.tile(whiteners, (n_components, 1, 1))
        elif self.covariance_type == "spherical":
            whiteners = np.repeat(whiteners[:, None], n_columns, axis=1)
        diagonals = whiteners if whiteners.ndim == 2 else whiteners.diagonal(axis1=1, axis2=2)
        log_weights = np.log(np.maximum(self.weights, np.finfo(np.float64).tiny))
        log_scales = log_weights + np.log(diagonals).sum(axis=1) - n_columns * math.log(2 * math.pi) / 2
        return Gaussians(self.means, whiteners, log_scales, self.covariance_type == "tied")


def _compute_softmax(logits: Array, xp: Any) -> Array:
    """Compute the softmax along axis 0."""
    values = logits - logits.max(axis=0)
    is_significant = values > _MIN_LOG_RESPONSIBILITY
    xp.exp(xp.maximum(values, _MIN_LOG_RESPONSIBILITY, out=values), out=values)
    values *= is_significant
    values /= values.sum(axis=0)
    return values
