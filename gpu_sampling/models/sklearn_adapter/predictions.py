"""Conversion of a fitted scikit-learn-style classifier's predictions to scores."""

from typing import Any

import numpy as np

from gpu_sampling.execution.arguments import to_host_values
from gpu_sampling.models.odds import apply_softsign, compute_logit
from gpu_sampling.utils.errors import InputError

SCORING_METHODS = ("decision_function", "predict_proba", "predict")

_MAX_SCORE = 1e30  # finite in float32 too
_TOLERANCE = 1e-5  # some libraries score in float32
_ABSOLUTE_TOLERANCE = 1e-12  # an isotonic calibration may round a probability of 0 upwards


def get_library_name(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def compute_native_scores(estimator: Any, rows: np.ndarray) -> np.ndarray:
    """Score with the estimator's own code. It was fitted on float64 rows and 0/1 labels."""
    # The decision function is preferred: it does not saturate, and an SVM's `predict` follows it.
    method = next(name for name in SCORING_METHODS if hasattr(estimator, name))
    # `astype` copies, because a pipeline step may modify its input in place.
    scores = select_class_column(getattr(estimator, method)(rows.astype(np.float64, order="C")), len(rows))
    if method == "predict_proba":
        scores = apply_softsign(compute_logit(scores))
    elif method == "predict":
        scores = np.where(scores > 0.5, 1.0, -1.0)
    return np.nan_to_num(scores).clip(-_MAX_SCORE, _MAX_SCORE)


def select_class_column(output: Any, n_rows: int) -> np.ndarray:
    """Return a classifier's 1-D `output`, or the last column of a 2-D one."""
    output = np.asarray(to_host_values(output), np.float64)
    if output.shape[:1] != (n_rows,) or output.ndim > 2:
        raise InputError(f"The classifier must return {n_rows} rows of scores; got shape {output.shape}.")
    return output if output.ndim == 1 else output[:, -1]


def to_probabilities(scores: np.ndarray, *, invert_softsign: bool) -> np.ndarray:
    log_odds = 2 * scores / (2 - np.abs(scores)).clip(1e-9) if invert_softsign else scores
    return np.exp(-np.logaddexp(0, -log_odds))


def are_scores_close(estimator: Any, actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether two arrays of the estimator's scores differ only by rounding."""
    if not hasattr(estimator, "decision_function"):  # log odds magnify the rounding of a probability near 1
        actual, expected = (to_probabilities(scores, invert_softsign=True) for scores in (actual, expected))
    magnitudes = np.abs(expected) + np.quantile(np.abs(expected), 0.9)
    return bool((np.abs(actual - expected) <= _TOLERANCE * magnitudes + _ABSOLUTE_TOLERANCE).all())


def generate_probe_rows(features: np.ndarray, n_rows: int) -> np.ndarray:
    """Generate synthetic rows by uniform crossover of `features`, plus Gaussian noise of varying scale."""
    rng, shape = np.random.default_rng(0), (n_rows, features.shape[1])
    first, second = features[rng.integers(len(features), size=(2, n_rows))]
    crossed = np.where(rng.random(shape) < rng.random((n_rows, 1)), first, second)
    scales = (features.std(axis=0) + 1e-3 * features.std() + 1e-9) * 10 ** rng.uniform(-2, 0.5, (n_rows, 1))
    return crossed + scales * rng.normal(size=shape)
