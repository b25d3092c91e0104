"""Pairwise distances and kernel matrices for a few thousand rows, on the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_sampling.backends import Backend
from gpu_sampling.backends.types import Array
from gpu_sampling.models.svm.rbf import RbfFunction
from gpu_sampling.models.validation import check_finite

# Above this gamma × ‖row − centre‖², expanding ‖a − b‖² into products loses precision that a solver needs.
_MAX_SCALED_NORM = 1e5

# From this column count, the symmetric product saves more time than three more passes over the result cost.
_MIN_SYMMETRIC_COLUMNS = 192

_TILE_VALUES = 1 << 15  # a tile stays in the CPU cache from the product to the last exponential
_SPARSE_TILE_VALUES = 1 << 21
_MIN_EXPONENT = -40  # below it, exp is slow and its value is negligible


@dataclass(frozen=True)
class RbfKernel:
    """k(a, b) = Σ_w amplitudes[w] × exp(−gammas[w] × ‖a − b‖²)."""

    gammas: np.ndarray  # (W,)
    amplitudes: np.ndarray  # (W,)

    def __call__(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        """Return the (len(A), len(B)) matrix, for rows within a few hundred bandwidths of the origin."""
        return self._transform_distances(compute_squared_distances(A, B))

    def compute_gram_matrix(self, X: np.ndarray) -> np.ndarray:
        """Return the kernel between all pairs of rows. It is accurate at any distance from the origin."""
        X = X if is_sparse(X) else X - X.mean(axis=0)
        if is_sparse(X) or self.gammas.max() * compute_squared_norms(X).max() <= _MAX_SCALED_NORM:
            distances = compute_squared_distances(X, X)
        else:
            from scipy.spatial.distance import cdist

            distances = cdist(X, X, "sqeuclidean")
        np.fill_diagonal(distances, 0)
        return self._transform_distances(distances)

    def make_function(self, support: np.ndarray, coefficients: np.ndarray, intercept: float) -> Any:
        """Return x → intercept + Σ_s coefficients[s] × k(x, support[s]): an `RbfFunction` if dense."""
        if is_sparse(support):
            return SparseRbfFunction(self, support, coefficients, intercept)
        return RbfFunction(support, np.outer(self.amplitudes, coefficients), self.gammas, intercept)

    def _transform_distances(self, distances: np.ndarray) -> np.ndarray:
        """Convert squared distances to kernel values, in place."""
        step = 1 + _TILE_VALUES // max(1, distances.shape[1])
        for start in range(0, len(distances), step):
            tile = distances[start : start + step]
            values = np.multiply.outer(-self.gammas.astype(tile.dtype), tile)
            np.exp(values.clip(_MIN_EXPONENT, 0, out=values), out=values)
            np.einsum("w,wij->ij", self.amplitudes.astype(tile.dtype), values, out=tile)
        return distances


@dataclass(frozen=True)
class SparseRbfFunction:
    """A decision function whose support vectors are too wide to densify. It scores on the host."""

    kernel: RbfKernel
    support: Any  # (S, D) CSR
    coefficients: np.ndarray  # (S,)
    intercept: float

    def score_rows(self, X: Array, backend: Backend) -> Array:
        if not is_sparse(X):
            check_finite(X, backend, "the SVM")
            X = type(self.support)(backend.to_host(X))
        step = 1 + _SPARSE_TILE_VALUES // len(self.coefficients)
        tiles = (X[start : start + step].astype(np.float64) for start in range(0, X.shape[0], step))
        sums = np.concatenate([self.kernel(tile, self.support) @ self.coefficients for tile in tiles])
        return backend.xp.asarray((sums + self.intercept).astype(X.dtype))


def is_sparse(X: Any) -> bool:
    return hasattr(X, "tocsr")


def compute_squared_norms(X: Any) -> np.ndarray:
    return X.multiply(X).sum(axis=1) if is_sparse(X) else np.einsum("ij,ij->i", X, X)


def compute_squared_distances(A: Any, B: Any) -> np.ndarray:
    """For narrow rows, the norms are folded into one matrix product, which is faster than adding them."""
    a, b = compute_squared_norms(A)[:, None], compute_squared_norms(B)[:, None]
    if is_sparse(A):
        distances = (A @ (-2 * B).T).toarray(order="C") + a + b.T
    elif A is B and A.shape[1] >= _MIN_SYMMETRIC_COLUMNS:
        distances = A @ A.T
        distances *= -2
        distances += a
        distances += b.T
    else:
        distances = np.hstack([A, a, np.ones_like(a)]) @ np.hstack([-2 * B, np.ones_like(b), b]).T
    return distances.clip(0, np.inf, out=distances)
