"""A fitted scikit-learn-style classifier that scores with its own code, on the host."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gpu_sampling.backends import Backend, cpu
from gpu_sampling.backends.types import Array
from gpu_sampling.execution.arguments import to_host_values
from gpu_sampling.models.learner import Model, ModelDeserializer
from gpu_sampling.models.sklearn_adapter.predictions import (
    are_scores_close,
    compute_native_scores,
    select_class_column,
)
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

_TILE_ROWS = 1 << 14  # a classifier may allocate thousands of values per row
_STORED_PROBES = 32
_LIBRARIES = ("scikit-learn", "skops")


@dataclass(frozen=True)
class HostModel(Model):
    estimator: Any  # fitted on float64 features and 0/1 labels
    probes: np.ndarray  # synthetic rows, on which a stored copy must give the same scores

    model_type: ClassVar[str] = "estimator"

    @classmethod
    def from_estimator(cls, estimator: Any, probes: np.ndarray) -> Model:
        """Score with the stored copy if it has converted members, whose rounding can change a tie's flag."""
        with suppress(InputError, ImportError):
            _, members, loaded = cls(estimator, probes)._make_stored_copy()
            estimator = loaded if members else estimator
        return cls(estimator, probes)

    def score_rows(self, X: Array, backend: Backend) -> Array:
        rows = backend.to_host(X)
        tiles = (rows[start : start + _TILE_ROWS] for start in range(0, len(rows), _TILE_ROWS))
        scores = [compute_native_scores(self.estimator, tile) for tile in tiles]
        return backend.xp.asarray(np.concatenate(scores, dtype=X.dtype))

    def build_onnx(self, X: Tensor) -> Tensor:
        from gpu_sampling.models.sklearn_adapter.onnx_conversion import build_estimator

        return build_estimator(self.estimator, self.probes, X)

    @property
    def is_array_only(self) -> bool:
        return False

    def _make_stored_copy(self) -> tuple[bytes, list[tuple[Model, int]], Any]:
        """Return the results of `dump_estimator`, and the estimator that is loaded from them."""
        from gpu_sampling.models.sklearn_adapter.fitted_serialization import dump_estimator, load_estimator

        try:
            blob, members = dump_estimator(self.estimator)
            loaded = load_estimator(blob, members)
            scores = compute_native_scores(loaded, self.probes)
            if not are_scores_close(self.estimator, scores, self.score_rows(self.probes, cpu)):
                raise ValueError("a stored copy would give different scores")
        except Exception as error:  # a copy that does not load or score must never be written
            name = type(self.estimator).__name__
            raise InputError(f"The learner, {name}, cannot be stored safely: {error}.") from error
        return blob, members, loaded

    def to_dict(self) -> StateDict:
        blob, members, _ = self._make_stored_copy()
        return {
            "kind": self.model_type,
            "skops": np.frombuffer(blob, np.uint8),
            "members": [{"model": model.to_dict(), "n_features": width} for model, width in members],
            "probes": self.probes[:_STORED_PROBES],
            "scores": self.score_rows(self.probes[:_STORED_PROBES], cpu),
            "versions": {name: version(name) for name in _LIBRARIES},
        }

    @classmethod
    def from_dict(cls, state: StateDict, n_features: int, deserialize: ModelDeserializer) -> Model:
        probes = read_finite_array(state, "probes", (_STORED_PROBES, n_features))
        scores = read_finite_array(state, "scores", (_STORED_PROBES,))
        members = [(deserialize(m["model"], m["n_features"]), m["n_features"]) for m in state["members"]]
        versions = " and ".join(f"{name} {state['versions'][name]}" for name in _LIBRARIES)
        try:
            from gpu_sampling.models.sklearn_adapter.fitted_serialization import load_estimator
        except ImportError as error:
            raise InputError(f"This detector's classifier was saved with {versions}: {error}.") from error
        try:
            estimator = load_estimator(bytes(np.asarray(state["skops"], np.uint8)), members)
            if not are_scores_close(estimator, compute_native_scores(estimator, probes), scores):
                raise ValueError("its scores on the probe rows differ from the stored scores")
        except Exception as error:  # with corrupt attributes, scikit-learn may raise any exception
            if all(state["versions"][name] == version(name) for name in _LIBRARIES):
                raise ValueError(f"the classifier is damaged: {error}") from error
            raise InputError(
                f"This detector's classifier was saved with {versions}, and fails with the installed "
                f"versions ({error}). Install those versions, or refit it from the job's labels."
            ) from error
        return cls(estimator, probes)


def predict_log_odds(estimator: Any, rows: Any, label: Any) -> np.ndarray:
    """Return finite log odds of the class `label`, or without `predict_proba` its decision function."""
    sign = 1 if np.asarray(to_host_values(estimator.classes_)).tolist().index(label) else -1
    if not hasattr(estimator, "predict_proba"):
        return sign * select_class_column(estimator.decision_function(rows), len(rows))
    # Use both columns, because the larger probability may have been rounded to 1.
    logs = np.log(np.asarray(to_host_values(estimator.predict_proba(rows)), np.float64).clip(1e-300))
    return sign * (logs[:, 1] - logs[:, 0])
