"""Conversions between scores, log odds and probabilities."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_sampling.backends.types import Array

_MAX_LOG_ODDS = 750.0  # exceeds the log odds of every float64 other than 0 and 1
_MIN_SLOPE, _MAX_SLOPE = 1e-2, 1e2
_PRIOR_SLOPE = 2.0  # the prior's mode, in log odds per unit of score


def compute_logit(probabilities: Array, xp: Any = np) -> Array:
    """Return finite log odds, above 0 exactly where the probability is above 0.5."""
    probabilities = xp.clip(probabilities, 0.0, 1.0)
    with np.errstate(divide="ignore"):
        return xp.clip(xp.log(probabilities / (1 - probabilities)), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def apply_softsign(log_odds: Array, xp: Any = np) -> Array:
    """Map log odds monotonically to a margin's scale, (−2, 2): probability 0.5 gives 0, and 0.88 gives 1."""
    return 2 * log_odds / (2 + xp.abs(log_odds))


def fit_slope(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> float:
    """Fit P(positive) = 1 / (1 + exp(−slope × score)), which is Platt scaling without an offset.

    An offset would move probability 0.5 away from the boundary that `predict` uses. Platt's smoothed
    targets keep the slope finite when the classes are separable, as they nearly always are with 2 positives.
    """
    n_positive, n_negative = weights[positive].sum(), weights[~positive].sum()
    targets = np.where(positive, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
    # The loss's derivative is concave for slope > 0, so Newton steps from below never overshoot.
    slope = _MIN_SLOPE
    while slope < _MAX_SLOPE:
        probabilities = 0.5 + 0.5 * np.tanh(0.5 * slope * scores)
        curvature = (weights * probabilities * (1 - probabilities)) @ np.square(scores)
        step = (weights * (targets - probabilities)) @ scores / max(curvature, 1e-300)
        if step < 1e-6 * slope:
            return float(slope)
        slope += step
    return _MAX_SLOPE


def compute_class_probabilities(log_odds: Array, xp: Any) -> Array:
    """Return (m, 2) float64 probabilities. Column 1 is above 0.5 exactly where `log_odds` is above 0."""
    positive = xp.exp(-xp.logaddexp(0.0, -log_odds.astype(xp.float64)))
    positive = xp.where(log_odds > 0, xp.maximum(positive, 0.5 + 2.0**-52), xp.minimum(positive, 0.5))
    return xp.stack([1 - positive, positive], axis=1)


@dataclass(frozen=True)
class PlattScaling:
    """The log odds of the positive class are slope × score + offset."""

    slope: float
    offset: float

    @classmethod
    def fit(cls, scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> PlattScaling:
        """Fit to held-out `scores` on a margin's scale, with the mean probability equal to the prevalence."""
        from scipy.optimize import brentq, minimize_scalar
        from scipy.special import expit

        weights = weights / weights.mean()
        positive_mass, negative_mass = weights[positive].sum(), weights[~positive].sum()
        prevalence = float(np.clip(weights @ positive / len(weights), 1e-15, 1 - 1e-15))
        # As in Platt's method, about one row's weight per class is smoothed, so that the slope is finite.
        smoothing = min(positive_mass / (positive.sum() + 2), negative_mass / ((~positive).sum() + 2))
        targets = np.where(positive, 1 - smoothing / positive_mass, smoothing / negative_mass)

        def solve_offset(slope: float) -> float:
            logits, bound = slope * scores, slope * abs(scores).max() + 40
            return brentq(lambda b: weights @ expit(logits + b) / len(weights) - prevalence, -bound, bound)

        def compute_loss(slope: float) -> float:
            log_odds = slope * scores + solve_offset(slope)
            penalty = np.log((1 + slope) / (1 + _PRIOR_SLOPE)) ** 2
            return weights @ (np.logaddexp(0, log_odds) - targets * log_odds) + penalty

        slope = minimize_scalar(compute_loss, bounds=(_MIN_SLOPE, _MAX_SLOPE), options={"xatol": 1e-3}).x
        return cls(float(slope), solve_offset(float(slope)))

    def compute_log_odds(self, scores: Array, xp: Any, keep_sign: bool = False) -> Array:
        """With `keep_sign`, log odds whose sign differs from their score's are clamped just across 0."""
        scores = scores.astype(xp.float64)
        log_odds = self.slope * scores + self.offset
        if not keep_sign:
            return log_odds
        bound = _MIN_SLOPE * scores
        return xp.where(scores > 0, xp.maximum(log_odds, bound), xp.minimum(log_odds, bound))
