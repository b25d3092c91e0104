"""The only module that decides whether a job's model is stale.

The latest model is held in memory and, if the job has a directory, in its feature store with the dataset
statistics. Each is keyed by a digest of all its inputs.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from typing import Any

import numpy as np

from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.detector.subclasses import SubclassModel
from gpu_sampling.evaluation.score_store import ScoreStore
from gpu_sampling.job.candidate_cache import CandidateCache
from gpu_sampling.job.directory import JobDirectory
from gpu_sampling.job.evaluator import Evaluator
from gpu_sampling.job.state import JobState
from gpu_sampling.preprocessing.feature_store import compute_key
from gpu_sampling.training.dataset_statistics import DatasetStatistics
from gpu_sampling.training.subclasses import assign_subclasses, train_subclass_scorers
from gpu_sampling.training.tfidf_cache import StoreLocation
from gpu_sampling.training.train import dump_model_state, load_model_state, train_detector
from gpu_sampling.training.trained_model import (
    TrainedModel,
    TrainingConfig,
    TrainingLabels,
    compute_subclass_weights,
)
from gpu_sampling.utils.serialization import DESERIALIZATION_ERRORS, StateDict

_STATISTICS_ENTRY, _MODEL_ENTRY, _SUBCLASSES_ENTRY = "reference", "model", "subclasses"


def get_training_labels(state: JobState) -> TrainingLabels:
    rows, positive = state.get_training_labels()
    weights = compute_subclass_weights(rows, positive, state.subclass_by_row)
    return TrainingLabels(rows, positive, weights, np.isin(rows, state.imported_rows))


class ModelCache:
    """Valid for one pool and one choice of columns. A model of the user's learner is never saved to disk."""

    def __init__(
        self,
        statistics: DatasetStatistics,
        config: TrainingConfig,
        directory: JobDirectory | None,
        job_id: str,
    ) -> None:
        self._statistics, self._config, self._directory, self._job_id = statistics, config, directory, job_id
        self._model: TrainedModel | None = None
        self._evaluator: Evaluator | None = None
        self._subclass_model: SubclassModel | None = None
        self._subclass_key = self._saved_subclass_key = ""
        columns = config.columns.to_dict() if config.columns else None
        features_key = compute_key(_get_package_versions(), job_id, columns) if directory else ""
        self._dataset_key = compute_key(features_key, statistics.pool.n_rows)
        store = directory.feature_store if directory else None
        scores_key = compute_key(features_key, config.device)
        self._score_store = ScoreStore(statistics.pool, store, scores_key, config.sources)
        self.candidates = CandidateCache(directory, compute_key(self._dataset_key, config.device))
        with suppress(*DESERIALIZATION_ERRORS):
            if state := self._read_state(_STATISTICS_ENTRY, self._dataset_key):
                statistics.load_state(state)
        self._saved_revision, self._saved_model_key = statistics.revision, ""
        if directory:
            statistics.tfidf_location = StoreLocation(
                directory.feature_store, self._dataset_key, directory.sources
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no model in memory, because a fit holds closures, which do not pickle."""
        return ModelCache, (self._statistics, self._config, self._directory, self._job_id)

    def get_or_train(self, labels: TrainingLabels) -> TrainedModel:
        """The model for `labels`: from memory, else from disk, else newly trained."""
        model = self._model
        if model is None or model.labels != labels:
            model = self._load_model(labels) or train_detector(self._statistics, labels, self._config)
            self._model = model
        return model

    def get_evaluator(self, state: JobState, parts: Sequence[range]) -> Evaluator:
        """The evaluator for `state`. It reuses the last one's results where they still hold. May train."""
        model, evaluator = self.get_or_train(get_training_labels(state)), self._evaluator
        if evaluator is None or evaluator.model is not model:
            evaluator = Evaluator(model, self._score_store, state, parts, self._get_subclass_model)
        elif evaluator.state != state:
            evaluator = evaluator.replace_state(state)
        self._evaluator = evaluator
        return evaluator

    def _get_subclass_model(self, model: TrainedModel, state: JobState) -> SubclassModel | None:
        """It is loaded or trained on first use, from a snapshot of the labelled rows."""
        labels, config = model.labels, self._config
        subclasses = assign_subclasses(labels, state.subclass_by_row)
        if not any(subclasses):
            return None
        if (key := compute_key(self._compute_model_key(labels), subclasses)) != self._subclass_key:
            statistics = self._statistics.take_snapshot(labels.rows)

            def load_or_train() -> list[Scorer]:
                with suppress(*DESERIALIZATION_ERRORS):
                    if self._is_persistent(labels) and (entry := self._read_state(_SUBCLASSES_ENTRY, key)):
                        scorers = SubclassModel.from_dict(entry, statistics.pool.n_columns).get_scorers()
                        self._saved_subclass_key = key
                        return scorers
                return train_subclass_scorers(statistics, labels, config, subclasses)

            self._subclass_model = SubclassModel(sorted(set(subclasses) - {""}), load_or_train)
            self._subclass_key = key
        return self._subclass_model

    def save_entries(self) -> None:
        """Write the statistics and the models to disk, each only if it has changed."""
        if self._directory is None:
            return
        store, sources = self._directory.feature_store, self._directory.sources
        if (revision := self._statistics.revision) != self._saved_revision:
            store.save_state(_STATISTICS_ENTRY, self._dataset_key, self._statistics.dump_state(), sources)
            self._saved_revision = revision
        model = self._model
        if model is None or not self._is_persistent(model.labels):
            return
        if (key := self._compute_model_key(model.labels)) != self._saved_model_key:
            store.save_state(_MODEL_ENTRY, key, dump_model_state(model), sources)
            self._saved_model_key = key
        subclass_model, key = self._subclass_model, self._subclass_key
        if subclass_model and subclass_model.is_trained and key != self._saved_subclass_key:
            store.save_state(_SUBCLASSES_ENTRY, key, subclass_model.to_dict(), sources)
            self._saved_subclass_key = key

    def _is_persistent(self, labels: TrainingLabels) -> bool:
        """Without a positive label no learner runs, so there is nothing worth saving."""
        return self._config.learner is None and bool(labels.positive.any())

    def _load_model(self, labels: TrainingLabels) -> TrainedModel | None:
        key = self._compute_model_key(labels)
        with suppress(*DESERIALIZATION_ERRORS):
            if self._is_persistent(labels) and (state := self._read_state(_MODEL_ENTRY, key)):
                model = load_model_state(state, self._statistics, labels, self._config)
                self._saved_model_key = key
                return model
        return None

    def _read_state(self, name: str, key: str) -> StateDict | None:
        return self._directory.feature_store.load_state(name, key) if self._directory else None

    def _compute_model_key(self, labels: TrainingLabels) -> str:
        return compute_key(self._dataset_key, self._config.device, labels.to_bytes())


@cache
def _get_package_versions() -> list[str]:
    """Another release may train another model."""
    return [distribution.version for distribution in distributions(name="gpu_sampling")]
