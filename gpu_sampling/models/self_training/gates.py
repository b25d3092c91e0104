"""Koki Takamiya's density and class gates, which filter pseudo-labels, and the pseudo-labels' weights."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpu_sampling.backends.types import Array

# With the guard, a class's pseudo-labels have at most this fraction of the weight of its true labels.
_MAX_CLASS_WEIGHT = 0.5

# The same limit in the total covariance. It is higher because that does not depend on the labels.
_MAX_TOTAL_WEIGHT = 1.0

# How far the class priors follow the pseudo-labels, on a log scale. An exponent of 1 is a feedback loop:
# fewer positive pseudo-labels lower the prior, which gives still fewer, until none is left.
_PRIOR_EXPONENT = 0.5

# A row's outcome: its pseudo-label, the gate that rejected it, or that it has a true label.
NEGATIVE, POSITIVE, OUT_OF_DISTRIBUTION, UNCERTAIN, LABELLED = range(5)


@dataclass(frozen=True)
class Gates:
    """With the default values, no row is rejected."""

    min_log_density: float = -math.inf
    min_margin: float = 0.0  # in units of the classifier's scores, which are log odds
    both_classes: bool = False  # whether `min_margin` also applies to predicted positives
    admits_positive: bool = True  # if False, the class gate rejects every predicted positive
    density_gate: bool = True  # if False, only `GatedModel.is_in_distribution` applies `min_log_density`

    def assign_outcomes(self, log_density: Array, scores: Array, xp: Any) -> Array:
        """Return NEGATIVE or POSITIVE for a row that passes, or the code of the gate that rejects it.

        `scores` are above 0 for the positive class. The arrays stay on their device.
        """
        outcomes = xp.zeros(len(scores), np.int8)  # NEGATIVE. CuPy compiles one program for all the copies.
        xp.copyto(outcomes, np.int8(UNCERTAIN), where=scores > -self.min_margin)
        if self.admits_positive:
            margin = self.min_margin if self.both_classes else 0.0
            xp.copyto(outcomes, np.int8(POSITIVE), where=scores > margin)
        if self.density_gate:
            xp.copyto(outcomes, np.int8(OUT_OF_DISTRIBUTION), where=log_density < self.min_log_density)
        return outcomes


def compute_density_threshold(log_densities: np.ndarray, quantile: float) -> float:
    """Return a value slightly below the `quantile`, so that rounding cannot separate identical rows."""
    value = float(np.sort(log_densities)[int(quantile * (len(log_densities) - 1))])
    return value - 1e-4 * max(1.0, abs(value))


class PseudoLabelWeights(NamedTuple):
    in_class: np.ndarray  # (2,) one pseudo-label's weight in its class's mean and covariance
    in_total: float  # its weight in the total covariance
    class_priors: np.ndarray  # (2,)


def compute_pseudo_label_weights(
    n_true: np.ndarray, n_passed: np.ndarray, weight: float, *, guarded: bool, is_final: bool
) -> PseudoLabelWeights:
    """The counts are per class. Unless `guarded`, a pseudo-label has its full `weight`, as in the paper.

    The final guarded model takes its class priors from the true labels, as the supervised model does.
    """
    n_passed = weight * n_passed
    counts = n_true + n_passed
    if not guarded:
        return PseudoLabelWeights(np.full(2, weight), weight, counts / counts.sum())
    priors = n_true if is_final else n_true * (counts / n_true) ** _PRIOR_EXPONENT
    in_class = weight / (1 + n_passed / (_MAX_CLASS_WEIGHT * n_true))
    in_total = weight / (1 + n_passed.sum() / (_MAX_TOTAL_WEIGHT * n_true.sum()))
    return PseudoLabelWeights(in_class, in_total, priors / priors.sum())
