"""A fitted RBF decision function, as NumPy arrays that score without scikit-learn."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpu_sampling.backends import Backend
from gpu_sampling.backends.array_utils import has_nan
from gpu_sampling.backends.types import Array, RbfExpansion, SoftsignScaling
from gpu_sampling.models.learner import Model
from gpu_sampling.models.validation import check_finite
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

# Expanding ‖x − s‖² into products adds an error of about eps × gamma × ‖s − centre‖² to the exponent. Above
# the first limit on that scaled norm, float32 rows are scored in float64; above the second, by direct
# differences. An RBF with small coefficients may exceed the first in proportion, by up to `_MAX_ALLOWANCE`.
_MAX_FLOAT32_NORM, _MAX_FLOAT64_NORM, _MAX_ALLOWANCE = 64.0, 1e7, 16

# Outside this range of gamma, the relevant squared distances would overflow or underflow float32.
_FLOAT32_GAMMAS = (1e-24, 1e24)

# Duplicate rows with conflicting labels get large coefficients that cancel. Each adds a float32 rounding
# error of up to about 1e-6 × its magnitude to a score.
_MAX_FLOAT32_COEFFICIENT = 512


@dataclass(frozen=True)
class RbfFunction(Model):
    """f(x) = intercept + Σ_w Σ_s coefficients[w, s] × exp(−gammas[w] × ‖x − support[s]‖²)."""

    support: np.ndarray  # (S, D) float64
    coefficients: np.ndarray  # (W, S) float64
    gammas: np.ndarray  # (W,)
    intercept: float

    model_type: ClassVar[str] = "rbf"

    def to_dict(self) -> StateDict:
        arrays = {"support": self.support, "coefficients": self.coefficients, "gammas": self.gammas}
        return {"kind": self.model_type, **arrays, "intercept": float(self.intercept)}

    @classmethod
    def from_dict(cls, state: StateDict, n_features: int) -> RbfFunction:
        n_support, n_gammas = len(state["support"]), len(state["gammas"])
        gammas = read_finite_array(state, "gammas", (n_gammas,))
        if min(n_support, n_gammas) == 0 or gammas.min() <= 0:
            raise ValueError(f"SVM needs support vectors and positive gammas; got {n_support} and {gammas}")
        support = read_finite_array(state, "support", (n_support, n_features))
        coefficients = read_finite_array(state, "coefficients", (n_gammas, n_support))
        return cls(support, coefficients, gammas, float(read_finite_array(state, "intercept", ())))

    def score_rows(self, X: Array, backend: Backend) -> Array:
        """Return one score per row, with the dtype of `X`."""
        expansion = self._select_expansion(X.dtype)
        if expansion is None:
            check_finite(X, backend, "the SVM")
            return self._score_by_differences(X, backend).astype(X.dtype)
        scores = backend.compute_rbf_scores(X, expansion, None)
        if has_nan(scores):
            is_nan = backend.xp.isnan(scores)
            check_finite(X[is_nan], backend, "the SVM")
            scores[is_nan] = self.intercept  # every kernel value is 0 for a row whose distance overflows
        return scores.astype(X.dtype, copy=False)

    def score_raw_rows(self, X: Array, backend: Backend, scaling: SoftsignScaling) -> Array:
        """Fused: the features are never stored. They are bounded, so no score is NaN."""
        if expansion := self._select_expansion(np.dtype(np.float32)):
            return backend.compute_rbf_scores(X, expansion, scaling).astype(np.float32, copy=False)
        return super().score_raw_rows(X, backend, scaling)

    def build_onnx(self, X: Tensor) -> Tensor:
        """One product gives every exponent, in the precision of `score_rows`."""
        model = self._select_expansion(X.dtype) or self._float64_expansion
        X, support = X.astype(model.support.dtype) - model.centre, self.support - model.centre
        weights = np.kron(self.gammas, np.vstack([2 * support.T, -np.ones(len(support))])).astype(X.dtype)
        bias = np.kron(self.gammas, -np.square(support).sum(axis=1)).astype(X.dtype)
        kernels = X.append_columns(X.sum_squares()).apply("Gemm", weights, bias).apply("Exp")
        return kernels.apply_affine(self.coefficients.ravel(), self.intercept)

    def _select_expansion(self, dtype: np.dtype) -> RbfExpansion | None:
        if max(self._scaled_norms.tolist()) > _MAX_FLOAT64_NORM:
            return None
        use_float32 = dtype == np.float32 and self._is_float32_accurate
        return self._float32_expansion if use_float32 else self._float64_expansion

    @cached_property
    def _float64_expansion(self) -> RbfExpansion:
        return self._build_expansion(np.float64)

    @cached_property
    def _float32_expansion(self) -> RbfExpansion:
        return self._build_expansion(np.float32)

    @cached_property
    def _scaled_norms(self) -> np.ndarray:
        return self.gammas * np.square(self._float64_expansion.support).sum(axis=1).max()

    @cached_property
    def _is_float32_accurate(self) -> bool:
        magnitudes = np.abs(self.coefficients).max(axis=1)
        errors = self._scaled_norms * np.maximum(magnitudes, magnitudes.max() / _MAX_ALLOWANCE)
        in_range = _FLOAT32_GAMMAS[0] < self.gammas.min() and self.gammas.max() < _FLOAT32_GAMMAS[1]
        is_small = magnitudes.max() <= _MAX_FLOAT32_COEFFICIENT
        return bool(in_range and is_small and errors.max() <= _MAX_FLOAT32_NORM * magnitudes.max())

    def _build_expansion(self, dtype: type[np.floating]) -> RbfExpansion:
        mean, order = self.support.mean(axis=0), np.argsort(self.gammas)
        # Rows near the origin are not centred, which saves a pass over them. Otherwise the centre is
        # rounded first, so that rows and support vectors are translated by the same amount.
        centre = mean.astype(dtype) if self.gammas.max() * (mean @ mean) > 1 else np.zeros(len(mean), dtype)
        support = np.ascontiguousarray(self.support - centre, dtype)
        gammas = tuple(self.gammas[order].tolist())
        return RbfExpansion(centre, support, self.coefficients[order].astype(dtype), gammas, self.intercept)

    def _score_by_differences(self, X: Array, backend: Backend) -> Array:
        xp = backend.xp
        scores = xp.full(len(X), float(self.intercept))
        with np.errstate(over="ignore"):
            for vector, coefficients in zip(xp.asarray(self.support), self.coefficients.T, strict=True):
                squares = xp.square(X - vector).sum(axis=1)
                for coefficient, gamma in zip(coefficients.tolist(), self.gammas.tolist(), strict=True):
                    scores += coefficient * xp.exp(-gamma * squares)
        return scores
