"""The classification metrics of Tagawa's paper, for fully labelled pools."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_sampling.execution.arguments import to_host_values
from gpu_sampling.utils.errors import InputError


@dataclass(frozen=True)
class Measures:
    """A metric with a zero denominator is NaN, such as precision when no row is flagged."""

    precision: float
    recall: float
    accuracy: float
    f1: float


def measures(truth: Any, predicted: Any) -> Measures:
    """Compare predictions with the true labels.

    Parameters
    ----------
    truth, predicted : (n,) arrays
        1 or True for the rare class, and 0, −1 or False for normal rows.

    Returns
    -------
    Measures
        `precision`, `recall`, `accuracy` and `f1`; NaN where the denominator is zero.

    Examples
    --------
    >>> gs.measures([1, 1, 0, 0], [1, 0, 0, 0]).recall
    0.5
    """
    actual, flagged = _to_positive_mask(truth, "truth"), _to_positive_mask(predicted, "predicted")
    if len(actual) != len(flagged):
        raise InputError(f"truth has {len(actual)} labels, but predicted has {len(flagged)} predictions.")
    true_positives, n_actual, n_flagged = map(np.count_nonzero, (actual & flagged, actual, flagged))
    return Measures(
        precision=_divide_or_nan(true_positives, n_flagged),
        recall=_divide_or_nan(true_positives, n_actual),
        accuracy=_divide_or_nan(np.count_nonzero(actual == flagged), len(actual)),
        f1=_divide_or_nan(2 * true_positives, n_actual + n_flagged),
    )


def ratio_error(pool_labels: Any, sample_labels: Any) -> float:
    """Compare the fraction of positives in a sample with that in the pool.

    Parameters
    ----------
    pool_labels, sample_labels : arrays
        1 or True for the rare class, and 0, −1 or False for normal rows.

    Returns
    -------
    float
        The absolute difference.

    Examples
    --------
    >>> gs.ratio_error([1, 0, 0, 0], [1, 0])
    0.25
    """
    pool_fraction = _to_positive_mask(pool_labels, "pool_labels").mean()
    return abs(float(pool_fraction - _to_positive_mask(sample_labels, "sample_labels").mean()))


def _to_positive_mask(labels: Any, name: str) -> np.ndarray:
    labels = np.asarray(to_host_values(labels))
    if labels.ndim != 1 or len(labels) == 0:
        raise InputError(f"Labels must be a non-empty 1-D list; {name} has shape {labels.shape}.")
    if invalid := labels[(labels != 1) & (labels != 0) & (labels != -1)][:1].tolist():
        raise InputError(f"Labels must be 1 or True (rare), or 0, -1 or False; {name} has {invalid[0]!r}.")
    return labels == 1


def _divide_or_nan(numerator: Any, denominator: Any) -> float:
    return float(numerator / denominator) if denominator else math.nan
