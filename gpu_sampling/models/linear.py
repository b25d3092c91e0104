"""Linear and dot-product kernel models, and a logistic regression learner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpu_sampling.backends import Backend
from gpu_sampling.backends.array_utils import compute_slice_size
from gpu_sampling.backends.types import Array
from gpu_sampling.models.learner import FitResult, LabelledData, Model
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

_TILE_VALUES = 1 << 19
_MAX_NEWTON_STEPS, _TOLERANCE = 100, 1e-12


@dataclass(frozen=True)
class LinearModel(Model):
    coefficients: np.ndarray  # (F,) float64
    intercept: float

    model_type: ClassVar[str] = "linear"

    def score_rows(self, X: Array, backend: Backend) -> Array:
        return backend.compute_linear_scores(X, self.coefficients) + float(self.intercept)

    def build_onnx(self, X: Tensor) -> Tensor:
        return X.apply_affine(self.coefficients, self.intercept)

    def to_dict(self) -> StateDict:
        intercept = float(self.intercept)
        return {"kind": self.model_type, "coefficients": self.coefficients, "intercept": intercept}

    @classmethod
    def from_dict(cls, state: StateDict, n_features: int) -> LinearModel:
        intercept = float(read_finite_array(state, "intercept", ()))
        return cls(read_finite_array(state, "coefficients", (n_features,)), intercept)


@dataclass(frozen=True)
class DotKernelModel(Model):
    """A polynomial or sigmoid SVM: intercept + Σ_s coefficients[s] × f(x · support[s] + shift)."""

    support: np.ndarray  # (S, F) float64, multiplied by gamma
    shift: float
    degree: int | None  # f is this power, or tanh if None
    coefficients: np.ndarray  # (S,) float64
    intercept: float

    model_type: ClassVar[str] = "dot kernel"

    def score_rows(self, X: Array, backend: Backend) -> Array:
        xp, dtype = backend.xp, np.promote_types(X.dtype, backend.min_stable_dtype)
        support = xp.asarray(self.support.astype(dtype))
        coefficients = xp.asarray(self.coefficients.astype(dtype))
        scores = xp.empty(len(X), dtype)
        step = compute_slice_size(X, backend, max(support.shape), _TILE_VALUES)
        for start in range(0, len(X), step):
            products = X[start : start + step].astype(dtype, copy=False) @ support.T + self.shift
            kernel = xp.tanh(products) if self.degree is None else _compute_power(products, self.degree)
            scores[start : start + step] = kernel @ coefficients + self.intercept
        return scores

    def build_onnx(self, X: Tensor) -> Tensor:
        products = X.apply_affine(self.support.T, self.shift)
        kernel = products.apply("Tanh") if self.degree is None else _compute_power(products, self.degree)
        return kernel.apply_affine(self.coefficients, self.intercept)

    def to_dict(self) -> StateDict:
        return {
            "kind": self.model_type,
            "support": self.support,
            "shift": self.shift,
            "degree": self.degree,
            "coefficients": self.coefficients,
            "intercept": self.intercept,
        }

    @classmethod
    def from_dict(cls, state: StateDict, n_features: int) -> DotKernelModel:
        n_support, degree = len(state["support"]), state["degree"]
        if n_support == 0 or not (degree is None or (type(degree) is int and 0 <= degree < 1 << 31)):
            raise ValueError(f"SVM is invalid: {n_support} support vectors, degree={degree!r}")
        shift, intercept = (float(read_finite_array(state, key, ())) for key in ("shift", "intercept"))
        support = read_finite_array(state, "support", (n_support, n_features))
        return cls(support, shift, degree, read_finite_array(state, "coefficients", (n_support,)), intercept)


def _compute_power(values: Array, degree: int) -> Array:
    """Exponentiate by squaring: `np.power` is many times slower on negative values."""
    if degree < 2:
        return values**degree
    root = _compute_power(values, degree // 2)
    return root * root * values if degree % 2 else root * root


@dataclass(frozen=True)
class LinearLearner:
    """Logistic regression with scikit-learn's L2 penalty, 1 / C. Its scores are log odds."""

    C: float = 1.0

    def fit(self, examples: LabelledData) -> FitResult:
        mean = examples.features.mean(axis=0)
        rows, basis = examples.features - mean, None
        if rows.shape[1] > len(rows):  # the coefficients lie in the row space
            basis, triangular = np.linalg.qr(rows.T)
            rows = triangular.T
        loss = _LogisticLoss(np.column_stack([rows, np.ones(len(rows))]), examples, self.C)
        solution = loss.find_minimum()
        coefficients = solution[:-1] if basis is None else basis @ solution[:-1]
        model = LinearModel(coefficients, float(solution[-1] - mean @ coefficients))
        return FitResult(model, "logistic regression on the CPU", lambda: loss.compute_loo_scores(solution))


class _LogisticLoss:
    def __init__(self, design: np.ndarray, examples: LabelledData, C: float) -> None:
        self._design, self._weights = design, examples.weights
        self._signs = np.where(examples.positive, 1.0, -1.0)
        # The intercept's small penalty keeps the Hessian invertible when every probability saturates.
        self._penalties = np.append(np.ones(design.shape[1] - 1), 1e-9) / C

    def __call__(self, point: np.ndarray) -> float:
        margins = self._signs * (self._design @ point)
        return self._weights @ np.logaddexp(0, -margins) + self._penalties @ np.square(point) / 2

    def find_minimum(self) -> np.ndarray:
        """Run Newton's method with a backtracking line search."""
        point = np.zeros(self._design.shape[1])
        for _ in range(_MAX_NEWTON_STEPS):
            slopes, _, hessian = self._compute_derivatives(point)
            gradient = slopes @ self._design + self._penalties * point
            step, loss = np.linalg.solve(hessian, gradient), self(point)
            if gradient @ step <= _TOLERANCE * loss:
                break
            while self(point - step) > loss:
                step /= 2
            point = point - step
        return point

    def compute_loo_scores(self, point: np.ndarray) -> np.ndarray:
        """Approximate the leave-one-out scores by one Newton step from the full fit, `point`."""
        slopes, curvatures, hessian = self._compute_derivatives(point)
        leverages = np.einsum("ij,ji->i", self._design, np.linalg.solve(hessian, self._design.T))
        return self._design @ point + slopes * leverages / np.maximum(1 - curvatures * leverages, 1e-9)

    def _compute_derivatives(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the first and second derivatives of each row's loss by its score, and the Hessian."""
        errors = np.exp(-np.logaddexp(0, self._signs * (self._design @ point)))
        curvatures = self._weights * errors * (1 - errors)
        scaled = self._design * np.sqrt(curvatures)[:, None]
        return -self._signs * self._weights * errors, curvatures, scaled.T @ scaled + np.diag(self._penalties)
