"""The model that a round of self-training fits: a classifier, a density, and the two gates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from gpu_sampling.backends.array_utils import has_nan
from gpu_sampling.backends.types import Array
from gpu_sampling.execution import Block
from gpu_sampling.models.mixture.model import Mixture
from gpu_sampling.models.self_training.class_mixture import ClassMixture
from gpu_sampling.models.self_training.gates import Gates
from gpu_sampling.models.sklearn_adapter.host_model import predict_log_odds
from gpu_sampling.models.svm.estimator import SVC


@dataclass(frozen=True)
class EstimatorInput:
    """Restores a pool's rows for the user's classifier, with column names, missing values and text."""

    frame: Any = None  # the original input, if it is a data frame in this process
    column_names: list[str] | None = None  # for any other input that has them

    def take_rows(self, indices: np.ndarray, values: np.ndarray) -> Any:
        """`values` are the pool's numeric rows at `indices`."""
        if self.frame is not None:
            return _safe_indexing(self.frame, indices)
        if self.column_names is None:
            return values.copy()  # a pipeline step may modify its input in place
        import pandas as pd

        return pd.DataFrame(values, columns=self.column_names, copy=True)

    def select_rows(self, indices: np.ndarray) -> EstimatorInput:
        return self if self.frame is None else EstimatorInput(_safe_indexing(self.frame, indices))


@dataclass(frozen=True)
class GatedModel:
    classifier: Any  # a ClassMixture, or a fitted clone of the user's estimator
    positive_label: Any
    density: Mixture
    fill_values: np.ndarray | None  # (D,) imputed for the density; if None, a missing value is an error
    gates: Gates
    estimator_input: EstimatorInput

    def bind_input(self, estimator_input: EstimatorInput) -> GatedModel:
        """Return a copy that scores the blocks of another pool."""
        return replace(self, estimator_input=estimator_input)

    def score_block(self, block: Block) -> Array:
        """Return the log odds of the positive class, above 0 where the classifier predicts it."""
        classifier, backend, X = self.classifier, block.backend, block.values
        if isinstance(classifier, ClassMixture):
            return classifier.score_rows(X, backend)
        if isinstance(classifier, SVC):
            sign = 1 if classifier.classes_[1] == self.positive_label else -1
            return classifier.function_.score_rows(X, backend) * (sign * classifier.odds_.slope)
        rows = self.estimator_input.take_rows(np.arange(block.start, block.stop), backend.to_host(X))
        return backend.xp.asarray(predict_log_odds(classifier, rows, self.positive_label))

    def compute_log_density(self, block: Block) -> Array:
        rows = impute_missing(block.values, self.fill_values, block.backend.xp)
        return self.density.compute_log_density(rows, block.backend)

    def is_in_distribution(self, block: Block) -> Array:
        return self.compute_log_density(block) >= self.gates.min_log_density

    def predict_outcomes(self, block: Block) -> Array:
        log_densities = self.compute_log_density(block)
        return self.gates.assign_outcomes(log_densities, self.score_block(block), block.backend.xp)


def impute_missing(X: Array, fill_values: np.ndarray | None, xp: Any = np) -> Array:
    if fill_values is None or not has_nan(X):
        return X
    return xp.where(xp.isnan(X), xp.asarray(fill_values.astype(X.dtype)), X)
