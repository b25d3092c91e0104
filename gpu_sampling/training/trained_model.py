"""The inputs and the result of training, and the detector that is built from that result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.detector.detector import Detector, TrainingSummary
from gpu_sampling.detector.history import find_level_columns
from gpu_sampling.detector.out_of_distribution import OutOfDistributionDetector
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.detector.summary import PoolSummary
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.models.feature_weights import normalize_weights
from gpu_sampling.models.learner import FitResult, Learner
from gpu_sampling.models.sparse.model import SparseFitResult, compute_sparse_sketch
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.training.dataset_statistics import UNIFORM_PROBES, DatasetStatistics
from gpu_sampling.utils.atomic import SourcePaths

_SPARSE_VARIANCE = 0.08  # so small that the RBF kernel between rows is nearly their cosine similarity
_MAX_WEIGHT = 8.0  # so that one mislabelled row with a subclass of its own cannot dominate the fit
_MIN_GROUP_FRACTION = 0.08  # of the flagged rows; a smaller group of duplicates is not queried for its size


@dataclass(frozen=True, eq=False)
class TrainingLabels:
    rows: np.ndarray  # (n,) int64, ascending
    positive: np.ndarray  # (n,) bool
    weights: np.ndarray  # (n,) float64
    is_imported: np.ndarray  # (n,) bool: labelled without a query

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrainingLabels) and self.to_bytes() == other.to_bytes()

    def to_bytes(self) -> bytes:
        return b"".join(array.tobytes() for array in vars(self).values())

    def select_rows(self, rows: np.ndarray) -> TrainingLabels:
        """The labels of `rows`, with their weights unchanged."""
        mask = np.isin(self.rows, rows)
        return TrainingLabels(*(array[mask] for array in vars(self).values()))


def compute_subclass_weights(
    rows: np.ndarray, positive: np.ndarray, subclass_by_row: Mapping[int, str]
) -> np.ndarray:
    """Upweight each subclass with fewer labels than the mean subclass to that mean. No weight is below 1."""
    subclasses = [subclass_by_row.get(row) for row in rows[positive].tolist()]
    counts = Counter(subclasses)
    weights = np.ones(len(rows))
    weights[positive] = [len(subclasses) / len(counts) / counts[name] if name else 1 for name in subclasses]
    return weights.clip(1, _MAX_WEIGHT)


@dataclass(frozen=True)
class TrainingConfig:
    columns: TableEncoding | None = None
    device: str = "cpu"
    learner: Learner | None = None  # the user's classifier; None selects the default ensemble
    sources: SourcePaths = ()  # the pool's files


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """What `train_detector` returns. No property fits a model."""

    statistics: DatasetStatistics
    labels: TrainingLabels
    config: TrainingConfig
    scorer: Scorer
    dense_fit: FitResult
    sparse_fit: SparseFitResult | None
    uniform_scores: np.ndarray  # of the first probe rows, if training scored them

    @cached_property
    def sample_scores(self) -> np.ndarray:
        """The scores of the pool's uniform subsample."""
        return self.score_rows(self.statistics.uniform_sample)

    @cached_property
    def probe_scores(self) -> np.ndarray:
        other_rows = self.statistics.probe_rows[len(self.uniform_scores) :]
        return np.append(self.uniform_scores, self.score_rows(other_rows) if len(other_rows) else [])

    @property
    def dense_weight(self) -> float:
        """The weight of the dense model in a score. The sparse model has the remainder."""
        return self.sparse_fit.model.dense_weight if self.sparse_fit else 1.0

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        """A score is additive over the sparse columns, so their terms can come from the TF-IDF matrix."""
        scores = self.scorer.score_on_host(FeatureBatch(self.statistics.get_values(rows)))
        model = self.scorer.sparse_model
        return scores + self.statistics.tfidf.score_rows(rows, model) if model else scores

    def get_out_of_fold_scores(self) -> np.ndarray:
        """One score for each of `labels.rows`, from a fit without that row's label.

        Training computes them to tune the threshold. With too few labels for that, the first call does.
        """
        scores = (self.sparse_fit or self.dense_fit).held_out_scores
        return scores[: len(self.labels.rows)] - self.scorer.threshold

    def find_unlabelled_duplicates(self) -> np.ndarray:
        """Sampled rows of the large groups of duplicates that have no training label, largest group first."""
        labelled_keys = set(self.statistics.get_duplicate_keys(self.labels.rows).tolist())
        min_size = _MIN_GROUP_FRACTION * (self.probe_scores[:UNIFORM_PROBES] > 0).sum()
        groups = (rows for key, rows in self.statistics.duplicate_groups.items() if key not in labelled_keys)
        return np.array([row for rows in groups if len(rows) > min_size for row in rows], np.int64)

    def embed_rows(self, rows: np.ndarray) -> np.ndarray:
        """The rows' features under the model's feature weights, for measuring similarity."""
        statistics, selected = self.statistics, self.statistics.learner_features
        weights = self.dense_fit.feature_weights * np.ones_like(statistics.variances)
        weights = normalize_weights(weights[selected], statistics.variances[selected])
        dense = statistics.get_features(rows)[:, selected] * weights
        if not self.sparse_fit:
            return dense
        sparse = compute_sparse_sketch(statistics.tfidf.get_matrix(rows))
        sparse_scale = (_SPARSE_VARIANCE * (1 - self.dense_weight)) ** 0.5
        return np.hstack([dense * self.dense_weight**0.5, sparse * sparse_scale])


def build_detector(model: TrainedModel) -> Detector:
    """Add the out-of-distribution model and the pool summary to the scorer. The result is uncalibrated."""
    statistics, labels, config, fit = model.statistics, model.labels, model.config, model.dense_fit
    values = statistics.get_values(statistics.uniform_sample)
    features = model.scorer.scaling.transform(values, cpu)
    positive_features = statistics.get_features(labels.rows[labels.positive]) * fit.feature_weights
    levels = find_level_columns(config.columns, features)
    solver = fit.solver
    if model.sparse_fit:
        solver += ", blended with a logistic regression on sparse features (newton-cg, cpu)"
    return Detector(
        model.scorer,
        OutOfDistributionDetector.fit(features, positive_features, levels),
        config.columns,
        TrainingSummary(len(labels.rows), int(labels.positive.sum()), fit.is_self_trained, solver),
        config.device,
        config.sources,
        summary=PoolSummary.from_sample(values, features, model.sample_scores, config.columns),
    )
