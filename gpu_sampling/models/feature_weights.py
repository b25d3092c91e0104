"""Feature weights: one multiplier per feature, from its variance in the pool and from the labels."""

from dataclasses import dataclass, replace

import numpy as np

from gpu_sampling.models.learner import FitResult, LabelledData, Learner
from gpu_sampling.models.svm.kernel import RbfKernel

TOTAL_VARIANCE = 0.3  # of the weighted features in the pool; it sets the kernel's effective bandwidth

# The wide RBF fits the global trend, and the narrow one lets a few labels define a small region
# without distorting that trend. Their sum outperformed every single bandwidth.
KERNEL = RbfKernel(gammas=np.array([0.5, 6.0]), amplitudes=np.array([1.5, 0.15]))

# For training sets with enough rows to cover the negative class, and for measuring redundancy between rows.
SHARPER_KERNEL = RbfKernel(KERNEL.gammas, amplitudes=np.array([1.0, 0.4]))

_STANDARDIZATION_EXPONENT = 0.25  # 0 leaves the variances unchanged, and 1 makes them equal
_RELEVANCE_FRACTION = 0.5  # of the variance is allocated by relevance, and the rest by the prior weights


def smooth_variances(variances: np.ndarray) -> np.ndarray:
    """Add a floor, so that a nearly constant feature gets a bounded weight."""
    return variances + 0.02 * variances.mean() + 1e-6


def normalize_weights(weights: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Scale `weights` so that the weighted features' variances sum to `TOTAL_VARIANCE`."""
    return weights * np.sqrt(TOTAL_VARIANCE / (np.square(weights) @ smooth_variances(variances)))


def compute_prior_weights(variances: np.ndarray) -> np.ndarray:
    """Compute weights that need no labels, by partially standardizing the features."""
    return normalize_weights(smooth_variances(variances) ** (-_STANDARDIZATION_EXPONENT / 2), variances)


def compute_relevance_weights(relevance: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """`relevance` is the mean squared partial derivative of the score with respect to each feature."""
    learned = normalize_weights(np.sqrt(relevance + 1e-30), variances)
    prior = compute_prior_weights(variances)
    return np.sqrt(_RELEVANCE_FRACTION * learned**2 + (1 - _RELEVANCE_FRACTION) * prior**2)


@dataclass(frozen=True)
class StandardizingLearner:
    """Scales the features to unit variance, which classifiers' default parameters assume."""

    learner: Learner
    variances: np.ndarray

    def fit(self, examples: LabelledData) -> FitResult:
        weights = smooth_variances(self.variances) ** -0.5
        return replace(self.learner.fit(examples.scale_features(weights)), feature_weights=weights)
