"""The one-vs-rest models of the subclasses. See docs/method/detector.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import Array
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.execution import Block
from gpu_sampling.utils.serialization import StateDict

if TYPE_CHECKING:
    from gpu_sampling.detector.calibration import Calibration
    from gpu_sampling.utils.onnx_graph import Tensor

_TO_LOG_ODDS = 2.0  # the ensemble's scores are about half the log odds


class SubclassModel:
    """A one-vs-rest scorer for each of `names`, then one for the positives without a name, if there are any.

    `scorers` may be a function that trains them. It is called when they are first used, or pickled.
    """

    def __init__(self, names: Sequence[str], scorers: list[Scorer] | Callable[[], list[Scorer]]) -> None:
        self.names, self._scorers = tuple(names), scorers

    def __reduce__(self) -> tuple[Any, ...]:
        return SubclassModel, (self.names, self.get_scorers())

    @property
    def is_trained(self) -> bool:
        return not callable(self._scorers)

    def get_scorers(self) -> list[Scorer]:
        scorers = self._scorers  # read once, because another thread may replace it
        self._scorers = trained = scorers() if callable(scorers) else scorers
        return trained

    def score_block(self, block: Block) -> Array:
        """Return a column of scores for each scorer. None has a threshold."""
        return block.backend.xp.stack([scorer.score_block(block) for scorer in self.get_scorers()], axis=1)

    def predict_indices(self, block: Block) -> Array:
        """Return the index in `names` of each row's most probable subclass."""
        return self.score_block(block)[:, : len(self.names)].argmax(axis=1)

    def compute_probabilities(self, block: Block, scores: Array, calibration: Calibration) -> Array:
        """Return a column for each of `names`. `scores` and `calibration` exclude the threshold."""
        xp, own_scores = block.backend.xp, self.score_block(block)
        best = own_scores.max(axis=1)
        total = calibration.compute_probabilities(xp.maximum(scores, (scores + best) / 2), xp)
        odds = xp.exp((own_scores - best[:, None]) * _TO_LOG_ODDS)
        return odds[:, : len(self.names)] * (total / odds.sum(axis=1))[:, None]

    def build_onnx(self, values: Tensor, scores: Tensor, calibration: Calibration) -> list[Tensor]:
        """Add to an ONNX graph each row's most probable name, then `compute_probabilities`."""
        first, *others = (scorer.build_onnx(values) for scorer in self.get_scorers())
        best = (own_scores := first.append_columns(*others)).apply("ReduceMax", axes=[1])
        total = calibration.build_onnx(scores.apply("Max", (scores + best) / 2))
        fractions = (own_scores * _TO_LOG_ODDS).apply("Softmax")
        indices = own_scores.take_columns(range(len(self.names))).apply("ArgMax", dtype=np.int64, axis=1)
        columns = [fractions.take_columns([index]) * total for index in range(len(self.names))]
        return [indices.look_up(np.array(self.names, object)), *columns]

    def to_dict(self) -> StateDict:
        """Sparse models share their IDF weights, and most of their own weights are 0, so both are packed."""
        scorers, idf_weights = [scorer.to_dict() for scorer in self.get_scorers()], {}
        for sparse_model in filter(None, (scorer["term_model"] for scorer in scorers)):
            for index, column in enumerate(sparse_model["columns"]):
                idf_weights[index], indices = column.pop("factors"), np.flatnonzero(column["weights"])
                column.update(indices=indices.astype(np.int32), weights=column["weights"][indices])
        return {"names": list(self.names), "scorers": scorers, "factors": list(idf_weights.values())}

    @classmethod
    def from_dict(cls, state: StateDict, n_columns: int) -> SubclassModel:
        names, scorers = state["names"], [_unpack_scorer(item, state["factors"]) for item in state["scorers"]]
        if not names or names != sorted({str(name) for name in names} - {""}):
            raise ValueError(f"'subclasses' must have distinct, sorted names; got {names!r}")
        widths = [scorer.n_columns for scorer in scorers]
        if len(scorers) - len(names) not in (0, 1) or set(widths) != {n_columns}:
            raise ValueError(f"'subclasses' needs {len(names)} scorers of {n_columns} columns; got {widths}")
        return cls(names, scorers)


def take_names(names: Sequence[str], indices: Any) -> Any:
    """The result has the type of `indices`, except that a GPU array cannot hold strings."""
    if hasattr(indices, "map_blocks"):  # a Dask array
        return indices.map_blocks(partial(take_names, names), meta=np.empty(0, object))
    if hasattr(indices, "index"):  # a pandas Series
        return indices.map(names.__getitem__)
    return np.array(names, object)[cpu.to_host(indices)]


def _unpack_scorer(state: StateDict, idf_weights: list[np.ndarray]) -> Scorer:
    if sparse_model := state["term_model"]:
        columns = []
        for column, factors in zip(sparse_model["columns"], idf_weights, strict=True):
            weights = np.zeros(len(factors))
            weights[column["indices"]] = column["weights"]
            columns.append(column | {"factors": factors, "weights": weights})
        state = state | {"term_model": sparse_model | {"columns": columns}}
    return Scorer.from_dict(state)
