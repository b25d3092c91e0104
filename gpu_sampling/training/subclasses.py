"""Training of the one-vs-rest scorers of a `SubclassModel`."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.execution.threads import single_threaded_blas
from gpu_sampling.models.learner import FitError, FitResult, LabelledData, Learner
from gpu_sampling.training.dataset_statistics import DatasetStatistics
from gpu_sampling.training.train import train_detector
from gpu_sampling.training.trained_model import TrainingConfig, TrainingLabels

_MAX_SUBCLASSES = 100  # each adds a fit, a model to score, and an output column

log = logging.getLogger("gpu_sampling")


def assign_subclasses(labels: TrainingLabels, subclass_by_row: Mapping[int, str]) -> list[str]:
    """Return the subclass of each positive of `labels`: "" if it has none, or is not among the largest."""
    names = [subclass_by_row.get(row, "") for row in labels.rows[labels.positive].tolist()]
    largest = dict(Counter(filter(None, names)).most_common(_MAX_SUBCLASSES))
    return [name if name in largest else "" for name in names]


def train_subclass_scorers(
    statistics: DatasetStatistics, labels: TrainingLabels, config: TrainingConfig, subclasses: list[str]
) -> list[Scorer]:
    """Return a scorer for each distinct value of `subclasses`, in sorted order but with "" last."""
    if config.learner is not None:
        strict_config = replace(config, learner=_StrictLearner(config.learner))
        try:
            return _fit_scorers(statistics, labels, strict_config, subclasses)
        except FitError as error:
            log.warning("The default learner predicts the kinds, because one could not be fitted. %s", error)
    return _fit_scorers(statistics, labels, replace(config, learner=None), subclasses)


def _fit_scorers(
    statistics: DatasetStatistics, labels: TrainingLabels, config: TrainingConfig, subclasses: list[str]
) -> list[Scorer]:
    scorers, targets = [], np.full(len(labels.rows), None)
    targets[labels.positive] = subclasses
    for name in sorted(set(subclasses), key=lambda name: (not name, name)):
        is_member = targets == name
        # A positive without a name may be of this subclass, so it is not a negative example.
        rows = labels.rows[is_member | (targets != "")]
        one_vs_rest = replace(labels, positive=is_member, weights=np.where(is_member, labels.weights, 1))
        with single_threaded_blas:
            model = train_detector(statistics, one_vs_rest.select_rows(rows), config, tune=False)
        scorers.append(replace(model.scorer, threshold=0.0))  # a custom learner may have set one
    return scorers


@dataclass(frozen=True)
class _StrictLearner:
    """Prevents a fallback for one subclass alone, because two learners' scores are not comparable."""

    learner: Learner

    def fit(self, examples: LabelledData) -> FitResult:
        try:
            return self.learner.fit(examples)
        except FitError as error:
            raise FitError(str(error)) from error
