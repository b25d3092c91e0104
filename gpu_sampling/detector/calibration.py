"""Probability calibration: from a score to the probability of the rare class. See docs/method/detector.md.

The log odds are an increasing, piecewise linear function of a row's rank in the pool. Unlike a score, a rank
means the same for every model, and determines how many rows each probability applies to.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpu_sampling.backends.types import Array
from gpu_sampling.detector.score_bins import BIN_SCORES, N_BINS, assign_score_bins, normalize_scores
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

# The covariate is the logit of a row's rank plus this multiple of its normalised score. The score carries
# the margin between the classes, and orders rows beyond the range of a subsample.
SCORE_WEIGHT = 3.0
# The covariate values at which the slope may change, relative to that of score 0.
_KNOTS = (-28, -14, -10.5, -8, -6, -4.5, -3.3, -2.4, -1.7, -1.1, -0.6, -0.3, 0, 0.3, 0.6, 1.1, 2, 4, 16)

# The prior. The log odds at score 0 have mean 0. Slopes are log-normal, correlated between nearby segments,
# and smaller in the bulk of the pool, where the positives that the model misses are spread uniformly.
_INTERCEPT_STD = 1.5
_SLOPE, _GLOBAL_SLOPE_STD, _LOCAL_SLOPE_STD, _CORRELATION_LENGTH = 2.0, 0.5, 1.0, 4.0
_BULK_START, _BULK_WIDTH, _SLOPE_DECAY = 3.0, 4.0, 0.38
# Selection bias: queried rows are positive more often than other rows of equal score, by fitted log odds.
_QUERIED_WEIGHT, _QUERY_BIAS_MEAN, _QUERY_BIAS_STD = 0.5, 0.3, 0.5
# Imported rows may have been chosen by class, as in a case-control study, so their bias has a vague prior.
_IMPORT_BIAS_STD, _MIN_IMPORT_ENRICHMENT = 4.0, 0.05
_SHRINKAGE_START = 3.0  # log odds

MIN_AUDITED_ROWS = 10  # with fewer audit labels, the prior dominates the curve


class LabelledScores(NamedTuple):
    """Out-of-sample scores of labelled rows."""

    scores: np.ndarray
    positive: np.ndarray
    is_imported: np.ndarray | None = None  # labelled without a query

    def select_rows(self, mask: np.ndarray) -> LabelledScores:
        is_imported = None if self.is_imported is None else self.is_imported[mask]
        return LabelledScores(self.scores[mask], self.positive[mask], is_imported)


@dataclass(frozen=True)
class Calibration:
    scores: np.ndarray  # ascending; empty if no label is positive, and then every probability is NaN
    log_odds: np.ndarray  # at each score, with linear interpolation between them
    audited_count: int  # audit rows that it was fitted to

    @classmethod
    def fit(
        cls, scores: np.ndarray, counts: np.ndarray, audited: LabelledScores, queried: LabelledScores
    ) -> Calibration:
        """`counts` is the histogram of the pool, or of a uniform subsample, over the ascending `scores`.

        No score includes a threshold offset.
        """
        if not (audited.positive.any() or queried.positive.any()):
            return cls(np.zeros(0), np.zeros(0), len(audited.scores))
        occupied = counts > 0
        midranks = (np.cumsum(counts) - counts / 2 + 0.5)[occupied]
        rank_logits = np.log(midranks / (counts.sum() + 1 - midranks))

        def to_covariate(values: np.ndarray) -> np.ndarray:
            return np.interp(values, scores[occupied], rank_logits) + SCORE_WEIGHT * normalize_scores(values)

        knots = to_covariate(np.zeros(1)) + _KNOTS
        covariates = to_covariate(np.append(audited.scores, queried.scores))
        positive = np.append(audited.positive, queried.positive)
        is_queried = np.arange(len(positive)) >= len(audited.scores)
        is_selected = np.zeros_like(is_queried)
        if queried.is_imported is not None and (count := queried.is_imported.sum()):
            # For a random sample, minus the log of a row's upper tail fraction is a unit exponential.
            logits = np.interp(queried.scores[queried.is_imported], scores[occupied], rank_logits)
            if abs(np.logaddexp(0, logits).mean() - 1) > max(3 / count**0.5, _MIN_IMPORT_ENRICHMENT):
                is_selected[is_queried] = queried.is_imported
        knot_log_odds = _find_posterior_mode(knots, covariates, positive, is_queried, is_selected)
        grid = scores[occupied | (np.arange(len(scores)) % 63 == 0)]  # covers empty ranges and both ends
        log_odds = np.interp(to_covariate(grid), knots, knot_log_odds)
        return cls(grid, _shrink_log_odds(log_odds, positive.sum()), len(audited.scores))

    @property
    def is_provisional(self) -> bool:
        return self.audited_count < MIN_AUDITED_ROWS

    def compute_probabilities(self, scores: Array, xp: Any = np) -> Array:
        if not len(self.scores):
            return xp.full(len(scores), np.nan)
        log_odds = xp.interp(scores.astype(np.float64), xp.asarray(self.scores), xp.asarray(self.log_odds))
        return 1 / (1 + xp.exp(-log_odds.clip(-700, None)))

    def build_onnx(self, scores: Tensor) -> Tensor:
        """Add `compute_probabilities` to an ONNX graph. The interpolation is a sum of hinge functions."""
        if not len(self.scores):
            return scores * np.nan
        slope_changes = np.diff(np.diff(self.log_odds) / np.diff(self.scores), prepend=0)
        hinges = (scores.astype(np.float64).clip(*self.scores[[0, -1]]) - self.scores[:-1]).apply("Relu")
        return hinges.apply_affine(slope_changes, self.log_odds[0]).apply("Sigmoid").astype(np.float32)

    def apply_offset(self, offset: float) -> Calibration:
        """Return the calibration of scores from which `offset` has been subtracted."""
        return replace(self, scores=self.scores - offset)

    def to_dict(self) -> StateDict:
        return {"scores": self.scores, "log_odds": self.log_odds, "audited": self.audited_count}

    @classmethod
    def from_dict(cls, state: StateDict) -> Calibration:
        scores = read_finite_array(state, "scores", (len(state["scores"]),))
        if (np.diff(scores) < 0).any():
            raise ValueError("the calibration's 'scores' are not in ascending order")
        return cls(scores, read_finite_array(state, "log_odds", scores.shape), int(state["audited"]))


def fit_calibration(sample: np.ndarray, audited: LabelledScores, queried: LabelledScores) -> Calibration:
    """`sample` holds the scores of a uniform sample of the pool."""
    counts = np.bincount(assign_score_bins(sample), minlength=N_BINS)
    return Calibration.fit(BIN_SCORES, counts, audited, queried)


def _shrink_log_odds(log_odds: np.ndarray, positive_count: int) -> np.ndarray:
    """Limit the log odds to what the labels support: 69% for one positive, and 99.5% for 50."""
    excess = np.maximum(log_odds - min(_SHRINKAGE_START, np.log(positive_count / 2 + 0.5)), 0)
    return log_odds - excess + excess / (1 + excess / np.log(2 + positive_count / 5))


def _find_posterior_mode(
    knots: np.ndarray,
    covariates: np.ndarray,
    positive: np.ndarray,
    is_queried: np.ndarray,
    is_selected: np.ndarray,
) -> np.ndarray:
    """Return the MAP log odds at `knots`. The parameters `z` are whitened: each has an N(0, 1) prior."""
    from scipy.optimize import minimize
    from scipy.special import expit

    starts, stops = knots[:-1], knots[1:]

    def build_design(values: np.ndarray) -> np.ndarray:
        """Return (n, segments): the signed length of each segment between score 0 and each value."""
        return np.clip(values[:, None], starts, stops) - np.clip(knots[_KNOTS.index(0)], starts, stops)

    midpoints = (stops + starts) / 2
    mean_log_slopes = np.log(_SLOPE) - _SLOPE_DECAY * np.clip(_BULK_START - midpoints, 0, _BULK_WIDTH)
    correlation = np.exp(-abs(midpoints[:, None] - midpoints) / _CORRELATION_LENGTH)
    cholesky = np.linalg.cholesky(_GLOBAL_SLOPE_STD**2 + _LOCAL_SLOPE_STD**2 * correlation)
    design, weights = build_design(covariates), np.where(is_queried, _QUERIED_WEIGHT, 1.0)
    weights[is_selected] *= not positive[is_selected].all()  # positives alone say nothing of the rate
    intercepts = np.column_stack([np.ones(len(positive)), is_queried, is_selected])
    intercepts *= _INTERCEPT_STD, _QUERY_BIAS_STD, _IMPORT_BIAS_STD

    def compute_loss_and_gradient(z: np.ndarray) -> tuple[float, np.ndarray]:
        slopes = np.exp(mean_log_slopes + cholesky @ z[3:])
        log_odds = is_queried * _QUERY_BIAS_MEAN + intercepts @ z[:3] + design @ slopes
        errors = weights * (expit(log_odds) - positive)
        slope_gradient = (slopes * (errors @ design)) @ cholesky
        gradient = np.append(errors @ intercepts, slope_gradient)
        return weights @ (np.logaddexp(0, log_odds) - positive * log_odds) + z @ z / 2, z + gradient

    initial = np.zeros(len(midpoints) + 3)
    z = minimize(compute_loss_and_gradient, initial, jac=True, bounds=[(-6, 6)] * len(initial), tol=1e-10).x
    return _INTERCEPT_STD * z[0] + build_design(knots) @ np.exp(mean_log_slopes + cholesky @ z[3:])
