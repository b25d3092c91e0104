"""From encoded rows to scores: robust scaling, a model and a threshold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gpu_sampling.backends.types import Array
from gpu_sampling.execution import Block, Pool
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.execution.ranking import select_lowest_filtered
from gpu_sampling.models.learner import Model
from gpu_sampling.models.serialization import deserialize_model
from gpu_sampling.models.sparse.model import SparseLinearModel
from gpu_sampling.preprocessing.scaling import RobustScaler
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

_MIN_DENSE_WEIGHT = 0.3  # below this, the first stage omits the dense model


@dataclass(frozen=True)
class Scorer:
    """A row is flagged when its score is above 0."""

    scaling: RobustScaler
    model: Model
    threshold: float  # subtracted from the model's scores
    has_positives: bool  # if False, the scores are outlier scores, and no row is flagged
    sparse_model: SparseLinearModel | None = None  # for text or sparse columns; blended with `model`

    @property
    def n_columns(self) -> int:
        """The width of an encoded row."""
        return len(self.scaling.parameters.centre)

    def score_block(self, block: Block, *, float64: bool = False) -> Array:
        """The only scoring route. `float64` runs the model on float64 features, without the fused kernel."""
        backend = block.backend
        if self.sparse_model and not self.sparse_model.dense_weight:
            scores = backend.xp.zeros(len(block), np.float64 if float64 else np.float32)
        else:
            gains = self.scaling.parameters.gains
            needs_projection = any(gains[columns].any() for columns in block.batch.projection_columns)
            X = block.values if needs_projection else block.batch.dense
            if float64:
                scores = self.model.score_rows(self.scaling.transform(X, backend).astype(np.float64), backend)
            else:
                scores = self.model.score_raw_rows(X, backend, self.scaling.get_parameters(X))
        if self.sparse_model:
            sparse_scores = self.sparse_model.score_rows(block.batch.sparse, len(scores))
            scores = (
                backend.xp.asarray(sparse_scores.astype(scores.dtype))
                + scores * self.sparse_model.dense_weight
            )
        # CuPy compiles each operator separately, and the models already use `+`.
        return scores + -self.threshold if self.threshold else scores

    def build_onnx(self, values: Tensor) -> Tensor:
        """Add `score_block` to an ONNX graph: encoded rows, with no sparse features, to (m, 1) float32."""
        return self.model.build_onnx(self.scaling.build_onnx(values)).astype(np.float32) - self.threshold

    def score_on_host(self, batch: FeatureBatch) -> np.ndarray:
        """Score `batch` in float64, so that selections do not depend on rounding."""
        return self.score_block(Block.from_host(batch), float64=True) if len(batch) else np.zeros(0)

    @property
    def sparse_scorer(self) -> Scorer | None:
        """A scorer that uses only the sparse features. None if they have no weight."""
        if self.sparse_model is None or self.sparse_model.dense_weight == 1:
            return None
        return replace(self, sparse_model=replace(self.sparse_model, dense_weight=0.0), threshold=0.0)

    @property
    def first_stage(self) -> Scorer:
        """The cheapest scorer whose decision boundary approximates this one's."""
        if self.sparse_model and self.sparse_model.dense_weight < _MIN_DENSE_WEIGHT:
            return self.sparse_scorer or self
        model = self.model.first_stage
        return self if model is self.model else replace(self, model=model, threshold=0.0)

    def find_nearest_rows(
        self, pool: Pool, target: float | None, count: int, excluded: np.ndarray, *, distinct: bool = False
    ) -> np.ndarray:
        """Find the `count` rows with scores nearest to `target`, or highest if `target` is None."""
        filter_rows = partial(self._filter_rows, target)
        return select_lowest_filtered(pool, filter_rows, count, excluded, distinct=distinct)

    def _filter_rows(self, target: float | None, block: Block, limit: float) -> tuple[Array, Array]:
        return block.backend.filter_scores(self.score_block(block), target, limit)

    def to_dict(self) -> StateDict:
        return {
            "scaling": self.scaling.to_dict(),
            "model": self.model.to_dict(),
            "threshold": self.threshold,
            "knows_positives": self.has_positives,
            "term_model": self.sparse_model.to_dict() if self.sparse_model else None,
        }

    @classmethod
    def from_dict(cls, state: StateDict) -> Scorer:
        scaling = RobustScaler.from_dict(state["scaling"])
        model = deserialize_model(state["model"], len(scaling.source_columns))
        sparse_model = SparseLinearModel.from_dict(state["term_model"]) if state.get("term_model") else None
        threshold = float(read_finite_array(state, "threshold", ()))
        return cls(scaling, model, threshold, bool(state["knows_positives"]), sparse_model)
