"""Models that transform the features and pass them to an inner model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpu_sampling.backends import Backend
from gpu_sampling.backends.types import Array
from gpu_sampling.models.learner import Model, ModelDeserializer
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor


@dataclass(frozen=True)
class FeatureSubsetModel(Model):
    """A model of a subset of the features, which excludes the dense projections of sparse columns."""

    features: np.ndarray  # indices, ascending
    model: Model

    model_type: ClassVar[str] = "some features"

    def score_rows(self, X: Array, backend: Backend) -> Array:
        xp = backend.xp
        return self.model.score_rows(xp.ascontiguousarray(X[:, xp.asarray(self.features)]), backend)

    def build_onnx(self, X: Tensor) -> Tensor:
        return self.model.build_onnx(X.take_columns(self.features))

    @property
    def first_stage(self) -> Model:
        first_stage = self.model.first_stage
        return self if first_stage is self.model else replace(self, model=first_stage)

    @property
    def is_array_only(self) -> bool:
        return self.model.is_array_only

    def to_dict(self) -> StateDict:
        return {"kind": self.model_type, "features": self.features, "model": self.model.to_dict()}

    @classmethod
    def from_dict(cls, state: StateDict, n_features: int, deserialize: ModelDeserializer) -> Model:
        features = np.flatnonzero(np.isin(np.arange(n_features), state["features"]))
        if not np.array_equal(features, state["features"]):
            raise ValueError(f"model 'features' must be ascending indices below {n_features}")
        return cls(features, deserialize(state["model"], len(features)))


@dataclass(frozen=True)
class RescaledModel(Model):
    """A model of (x − a) / b × c + d, which reproduces scikit-learn's affine scalers.

    It does so bit for bit, except that a GPU scales float32 rows in float32 for a continuous `model`.
    """

    steps: np.ndarray  # (4, F) float64: a, b, c and d
    model: Model

    model_type: ClassVar[str] = "rescaled"

    def score_rows(self, X: Array, backend: Backend) -> Array:
        dtype = np.promote_types(X.dtype, backend.min_stable_dtype if self.is_continuous else np.float64)
        centres, divisors, multipliers, offsets = map(backend.xp.asarray, self.steps.astype(dtype))
        rows = X - centres
        rows /= divisors
        rows *= multipliers
        rows += offsets
        return self.model.score_rows(rows, backend)

    def build_onnx(self, X: Tensor) -> Tensor:
        centres, divisors, multipliers, offsets = self.steps
        return self.model.build_onnx((X.astype(np.float64) - centres) / divisors * multipliers + offsets)

    @property
    def is_continuous(self) -> bool:
        return self.model.is_continuous

    def to_dict(self) -> StateDict:
        return {"kind": self.model_type, "steps": self.steps, "model": self.model.to_dict()}

    @classmethod
    def from_dict(cls, state: StateDict, n_features: int, deserialize: ModelDeserializer) -> Model:
        steps = read_finite_array(state, "steps", (4, n_features))
        if not steps[1].all():
            raise ValueError("scaler 'steps' contains a divisor of 0")
        return cls(steps, deserialize(state["model"], n_features))
