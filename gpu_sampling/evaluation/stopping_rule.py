"""The stopping rule: whether more labels are likely to change the detector's predictions.

A detector has converged when both the last round and the second half of its labels changed few predictions.
The next doubling of the labels has about the effect of the last one, whatever the size of the rounds.
"""

from typing import NamedTuple

import numpy as np

from gpu_sampling.training.train import train_detector
from gpu_sampling.training.trained_model import TrainedModel

CONVERGENCE_TOLERANCE = 0.08  # as a fraction of the flagged rows

_MIN_LABELS, _MIN_POSITIVES = 60, 5
_MIN_FLAGGED_PROBES = 20


class PredictionChange(NamedTuple):
    fraction: float  # of the flagged rows
    converged: bool


def measure_model_change(old: TrainedModel, new: TrainedModel, label_order: list[int]) -> PredictionChange:
    """`label_order` holds the rows in the order they were labelled. It may train one more model."""
    fraction, labels = _measure_disagreement(old, new), new.labels
    has_enough_labels = len(labels.rows) >= _MIN_LABELS and labels.positive.sum() >= _MIN_POSITIVES
    if fraction >= CONVERGENCE_TOLERANCE or not has_enough_labels or len(new.find_unlabelled_duplicates()):
        return PredictionChange(fraction, converged=False)
    training_rows = np.array(label_order)[np.isin(label_order, labels.rows)]
    first_half = labels.select_rows(training_rows[: len(training_rows) // 2])
    half_model = train_detector(new.statistics, first_half, new.config)
    converged = _measure_disagreement(half_model, new) < CONVERGENCE_TOLERANCE
    return PredictionChange(fraction, converged)


def _measure_disagreement(old: TrainedModel, new: TrainedModel) -> float:
    """The Jaccard distance between the probe rows that the two models flag.

    The probe rows may include few rows of a very rare class. The labelled positives are then added to them.
    """
    flags = np.array([old.probe_scores, new.probe_scores]) > 0
    if flags.any(axis=0).sum() < _MIN_FLAGGED_PROBES:
        positive_rows = new.labels.rows[new.labels.positive]
        flags = np.hstack([flags, [model.score_rows(positive_rows) > 0 for model in (old, new)]])
    return int((flags[0] != flags[1]).sum()) / max(1, int(flags.any(axis=0).sum()))
