"""The default threshold, which maximises the expected F1 on the pool. See docs/method/detector.md."""

import numpy as np

from gpu_sampling.detector.calibration import SCORE_WEIGHT
from gpu_sampling.detector.score_bins import normalize_scores
from gpu_sampling.training.trained_model import TrainingLabels

_MIN_PROBABILITY = 0.06  # of a flagged row, or uninformative scores would flag the whole pool
_WEAK_MARGIN, _MARGIN_HALVING_POSITIVES = 1.4, 5  # the margin is in log odds
_MANY_POSITIVES, _MANY_POSITIVES_FRACTION = 60, 0.6
_FLAGS_PER_POSITIVE, _MAX_FLOOR_FRACTION = 3, 0.015  # of the pool
_MIN_NEGATIVES, _EXHAUSTED_FRACTION = 5, 0.7
_BIN_WIDTH, _MAX_QUERY_DISTANCE, _GRADIENT_STEP = 0.125, 5.0, 1e-6  # the first two in units of the covariate

# The means and standard deviations of: the intercept and log slope of a row's log odds; the logit of the
# import rate; and the coefficients of the query rate's logit, a quadratic, less the log labelled fraction.
_PRIOR = np.array([[0.3, 0.4, -3, 0, 0, -0.1], [1.5, 0.6, 2.5, 4, 0.3, 0.03]])


def estimate_threshold(
    held_out: np.ndarray, labels: TrainingLabels, sample: np.ndarray, n_rows: int
) -> float:
    """`held_out` scores the labelled rows among `n_rows`, and `sample` a uniform sample of the rest."""
    positive = labels.positive
    sample_weight = (n_rows - len(positive) + 1) / (len(sample) + 1)
    scores, indices = np.unique(np.append(held_out, sample), return_inverse=True)
    counts = np.zeros((3, len(scores)))  # the positives, negatives and sampled rows with each score
    categories = np.append(~positive, np.full(len(sample), 2))
    np.add.at(counts, (categories, indices), np.append(labels.weights, np.ones(len(sample))))
    row_counts = np.array([1, 1, sample_weight]) @ counts
    rows_above = np.cumsum(row_counts[::-1])[::-1]
    ranks = (rows_above + (sample_weight - row_counts) / 2) / (rows_above[0] + sample_weight)
    covariates = np.log(1 / ranks - 1) + SCORE_WEIGHT * normalize_scores(scores)
    # The prior expects the boundary at score 0, unless most positives score lower, as on weak text.
    median = np.median(held_out[positive])
    covariates -= np.interp(min(0, median), scores, covariates)

    # If most top rows are labelled, they were selected by score, and an unlabelled row is no evidence.
    is_top = scores >= median
    is_exhausted = counts[:2, is_top].sum() > _EXHAUSTED_FRACTION * (row_counts[is_top].sum() + sample_weight)
    uses_sample = not is_exhausted or counts[1].sum() < _MIN_NEGATIVES
    log_odds = _fit_log_odds(covariates, counts[: 3 if uses_sample else 2], sample_weight, n_rows)

    # F1 is highest if a row is flagged when its probability exceeds half of that F1.
    true_positives = np.cumsum((row_counts * (1 + np.tanh(log_odds / 2)) / 2)[::-1])[::-1]
    cutoff = max(np.max(true_positives / (true_positives[0] + rows_above)), _MIN_PROBABILITY)
    # Few weak positives give an uncertain fit, and F1 loses more by flagging too few rows than too many.
    margin = _WEAK_MARGIN / (1 + positive.sum() / _MARGIN_HALVING_POSITIVES) if median < 0 else 0
    min_log_odds = np.log(cutoff / (1 - cutoff)) - margin
    threshold = float(np.interp(min_log_odds, log_odds, scores, scores[0] - 0.1, scores[-1] + 0.1))
    # A few positives from exploration resemble imported ones, and so would raise the threshold too far.
    has_many_positives = positive.sum() >= _MANY_POSITIVES or positive.mean() > _MANY_POSITIVES_FRACTION
    return threshold if has_many_positives else min(threshold, threshold / 2)


def limit_sparse_threshold(
    held_out: np.ndarray, positive: np.ndarray, sample: np.ndarray, n_rows: int
) -> float:
    """The highest threshold for a weak sparse model, or infinity for a strong one.

    Queries find positives by the words of earlier ones, so out-of-fold scores overstate the others' scores.
    """
    if np.median(held_out[positive]) >= 0 or positive.mean() >= 0.5 or not len(sample):
        return np.inf
    flagged_fraction = min(_FLAGS_PER_POSITIVE * positive.sum() / n_rows, _MAX_FLOOR_FRACTION)
    return float(np.quantile(sample, 1 - flagged_fraction))


def _fit_log_odds(
    covariates: np.ndarray, counts: np.ndarray, sample_weight: float, n_rows: int
) -> np.ndarray:
    """Return the MAP log odds at `covariates`, from how each bin divides among the 2 or 3 rows of `counts`.

    Any row is labelled at a query rate, which depends on its score. A positive is also labelled at a constant
    import rate, as in positive-unlabelled learning.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    bins, starts = np.unique(np.round(covariates / _BIN_WIDTH) * _BIN_WIDTH, return_index=True)
    counts = np.add.reduceat(counts, starts, axis=1)
    distances = bins.clip(-_MAX_QUERY_DISTANCE, _MAX_QUERY_DISTANCE)
    query_offset, steps = np.log(counts[:2].sum() / n_rows), _GRADIENT_STEP * np.eye(7, 6, -1)

    def compute_loss_and_gradient(z: np.ndarray) -> tuple[float, np.ndarray]:
        """`z` is whitened by `_PRIOR`. The points of the finite differences are evaluated together."""
        intercept, log_slope, import_logit, a, b, c = (_PRIOR[0] + _PRIOR[1] * (z + steps)).T[..., None]
        p = expit(intercept + np.exp(log_slope) * bins)
        queried = expit(query_offset + a + (b + c * distances) * distances)
        imported = (1 - queried) * p * expit(import_logit) if len(counts) == 3 else 0
        sampled = (1 - queried - imported) / sample_weight
        rates = np.array([p * queried + imported, (1 - p) * queried, sampled])
        log_fractions = np.log(rates[: len(counts)] / rates[: len(counts)].sum(axis=0) + 1e-12)
        losses = np.square(z + steps).sum(axis=1) / 2 - np.einsum("kb,ksb->s", counts, log_fractions)
        return losses[0], (losses[1:] - losses[0]) / _GRADIENT_STEP

    z = minimize(compute_loss_and_gradient, np.zeros(6), jac=True, bounds=[(-6, 6)] * 6, tol=1e-6).x
    intercept, log_slope, *_ = _PRIOR[0] + _PRIOR[1] * z
    return intercept + np.exp(log_slope) * covariates
