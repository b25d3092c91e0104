"""Out-of-distribution detection: a threshold on the density of a Gaussian mixture fitted to the pool."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from gpu_sampling.backends import Backend, cpu
from gpu_sampling.backends.types import Array
from gpu_sampling.execution import open_pool
from gpu_sampling.models.feature_weights import TOTAL_VARIANCE
from gpu_sampling.models.mixture.em import run_em
from gpu_sampling.models.mixture.model import Mixture
from gpu_sampling.models.self_training.gates import compute_density_threshold
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

OOD_FRACTION = 0.005  # of the pool's rows are below the density threshold

_COMPONENTS, _MAX_ITER = 4, 8
_MAX_FULL_FEATURES = 32  # above this, covariances are diagonal: full ones would cost more than the SVM
_MIN_ROWS_PER_FEATURE = 20  # in each component, to estimate a full covariance
_POSITIVE_WEIGHT = 0.05


@dataclass(frozen=True)
class OutOfDistributionDetector:
    mixture: Mixture
    min_log_density: float
    level_columns: list[int]  # features that the density omits: see `find_level_columns`

    @classmethod
    def fit(cls, features: np.ndarray, positives: np.ndarray, levels: list[int]) -> OutOfDistributionDetector:
        """`features` is a shuffled uniform sample of the pool; `positives` holds the labelled positives."""
        features, positives = _omit_columns(features, levels, cpu), _omit_columns(positives, levels, cpu)
        # The threshold is set on held-out rows, if the sample is large enough to split.
        half, n_features = len(features) // 2, features.shape[1]
        training, held_out = (features[:half], features[half:]) if half >= 500 else (features, features)
        is_full = n_features <= min(_MAX_FULL_FEATURES, len(training) / _COMPONENTS / _MIN_ROWS_PER_FEATURE)
        # Without a ridge, a component that covers a single category has a singular covariance.
        ridge = 0.02 * max(features.var(axis=0, dtype=np.float64).sum(), TOTAL_VARIANCE) / n_features
        covariance = _estimate_covariance(training, is_full, ridge)
        means = training[:_COMPONENTS].astype(np.float64)
        weights, covariances = np.full(len(means), 1 / len(means)), np.stack([covariance] * len(means))
        initial = Mixture(weights, means, covariances, "full" if is_full else "diag")
        pool = open_pool(training, "cpu")
        mixture = run_em(pool, initial, reg_covar=ridge, max_iter=_MAX_ITER, tol=0).mixture
        if len(positives):
            # Positives are too rare to affect the fit, so they get a component that keeps them in range.
            positive_covariance = _estimate_covariance(positives, is_full, ridge) + covariance / 4
            mixture = Mixture(
                np.append(mixture.weights * (1 - _POSITIVE_WEIGHT), _POSITIVE_WEIGHT),
                np.vstack([mixture.means, positives.mean(axis=0)]),
                np.concatenate([mixture.covariances, positive_covariance[None]]),
                mixture.covariance_type,
            )
        log_densities = mixture.compute_log_density(held_out, cpu)
        return cls(mixture, compute_density_threshold(log_densities, OOD_FRACTION), levels)

    def is_in_distribution(self, features: Array, backend: Backend) -> Array:
        features = _omit_columns(features, self.level_columns, backend)
        return self.mixture.compute_log_density(features, backend) >= self.min_log_density

    def build_onnx(self, features: Tensor) -> Tensor:
        """Add `is_in_distribution` to an ONNX graph."""
        if self.level_columns:
            features *= ~np.isin(np.arange(self.mixture.means.shape[1]), self.level_columns)
        return self.mixture.build_onnx(features) >= self.min_log_density

    def to_dict(self) -> StateDict:
        levels = {"levels": self.level_columns} if self.level_columns else {}
        return {"mixture": self.mixture.to_dict(), "least_log_density": self.min_log_density, **levels}

    @classmethod
    def from_dict(cls, state: StateDict, n_features: int) -> OutOfDistributionDetector:
        min_log_density = float(read_finite_array(state, "least_log_density", ()))
        levels = [j for j in range(n_features) if j in state.get("levels", ())]
        return cls(Mixture.from_dict(state["mixture"], n_features), min_log_density, levels)


def _omit_columns(features: Array, columns: list[int], backend: Backend) -> Array:
    return (
        features * backend.xp.asarray(~np.isin(np.arange(features.shape[1]), columns))
        if columns
        else features
    )


def _estimate_covariance(X: np.ndarray, is_full: bool, ridge: float) -> np.ndarray:
    centred = X - X.mean(axis=0, dtype=np.float64)
    if is_full:
        return centred.T @ centred / len(X) + ridge * np.eye(X.shape[1])
    return np.square(centred).mean(axis=0) + ridge
