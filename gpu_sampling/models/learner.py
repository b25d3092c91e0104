"""The model and learner interfaces. Query strategies, audits and stored files depend on nothing else."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np

from gpu_sampling.backends import Backend
from gpu_sampling.backends.types import Array, ColumnErrors, SoftsignScaling
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.serialization import StateDict

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor


class FitError(InputError):
    """The user's classifier failed to fit the examples."""


class FallbackRequiredError(FitError):
    """A `FitError` after which the default learner is used, for example because labels are too few."""


class Model(ABC):
    """A fitted function of a row's features. It pickles, and needs neither scikit-learn nor a GPU to load.

    Each subclass also has a class method `from_dict(state, n_features)`, which raises ValueError if the
    stored arrays are inconsistent. One that contains other models also takes a `ModelDeserializer`.
    """

    model_type: ClassVar[str]  # stored in files under the key "kind"

    @abstractmethod
    def score_rows(self, X: Array, backend: Backend) -> Array:
        """Return one finite score per row, above 0 for the positive class, on the device of `X`."""

    @abstractmethod
    def to_dict(self) -> StateDict:
        """Serialize the model, or raise InputError with the reason if it cannot be stored safely."""

    @abstractmethod
    def build_onnx(self, X: Tensor) -> Tensor:
        """Add `score_rows` to an ONNX graph: (m, F) floats to (m, 1) float64. It may raise InputError."""

    def score_raw_rows(self, X: Array, backend: Backend, scaling: SoftsignScaling) -> Array:
        """Scale the rows, and return float32 scores. A model with a fused kernel overrides this."""
        return self.score_rows(backend.scale_features(X, scaling), backend).astype(np.float32, copy=False)

    def score_inexact_rows(self, X: Array, backend: Backend, errors: ColumnErrors | None) -> Array:
        """Like `score_rows`, but NaN where the `errors` of `X` could move a row across a discontinuity."""
        return self.score_rows(X, backend)

    @property
    def is_continuous(self) -> bool:
        """Whether a rounding error in a feature always has a negligible effect on the score."""
        return True

    @property
    def first_stage(self) -> Model:
        """A cheaper model with nearly the same decision boundary, or this model if it has one stage."""
        return self

    @property
    def is_array_only(self) -> bool:
        """Whether it is stored as arrays alone, and so loads whichever libraries are installed."""
        return True


type ModelDeserializer = Callable[[StateDict, int], Model]  # the signature of `deserialize_model`


@dataclass(frozen=True)
class LabelledData:
    """The features of labelled rows. A row of weight w counts as w copies."""

    features: np.ndarray  # (n, F) float64
    positive: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.positive)

    def __getitem__(self, rows: np.ndarray | slice) -> LabelledData:
        return LabelledData(self.features[rows], self.positive[rows], self.weights[rows])

    def __add__(self, other: LabelledData) -> LabelledData:
        return LabelledData(
            np.concatenate([self.features, other.features]),
            np.concatenate([self.positive, other.positive]),
            np.concatenate([self.weights, other.weights]),
        )

    def scale_features(self, factors: np.ndarray) -> LabelledData:
        return LabelledData(self.features * factors, self.positive, self.weights)


@dataclass(frozen=True)
class FitResult:
    model: Model
    solver: str  # a description of the solver and its device, for display
    compute_held_out_scores: Callable[[], np.ndarray]
    feature_weights: np.ndarray | float = 1.0  # the model's input is the features multiplied by this
    is_self_trained: bool = False  # whether the training set included pseudo-labelled rows
    threshold: float | None = None  # the score above which the user's classifier flags a row, if it sets one

    @cached_property
    def held_out_scores(self) -> np.ndarray:
        """Each example's score from a fit that excluded its label. Computing them may take several fits."""
        return self.compute_held_out_scores()


class Learner(Protocol):
    def fit(self, examples: LabelledData) -> FitResult:
        """Fit deterministically. `examples` contains both classes."""


def assign_folds(positive: np.ndarray, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Return each example's stratified fold index, or −1 if it is the only example of its class."""
    shuffled = rng.permutation(len(positive))
    order = shuffled[np.argsort(positive[shuffled], kind="stable")]
    folds = np.empty(len(positive), np.intp)
    folds[order] = np.arange(len(order)) % n_folds
    class_sizes = np.where(positive, positive.sum(), (~positive).sum())
    return np.where(class_sizes > 1, folds, -1)
