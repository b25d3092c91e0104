"""Several L2-regularised logistic regressions on one CSC matrix X, solved together by Newton-CG.

A solution is Xᵀα, so the solver works on α and needs only products with the Gram matrix XXᵀ. That is far
cheaper than products with X when there are few rows, each with many nonzeros.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit

_TOLERANCE = 0.01  # on the gradient's norm, which bounds the distance to the optimal coefficients
_CG_TOLERANCE = 0.2  # relative to the gradient's norm
_MAX_ITERATIONS = 100  # of each loop
_MAX_GRAM_ROWS_PER_FIT = 350  # the Gram matrix costs rows × nonzeros, and products with X fits × nonzeros
_MIN_DENSE_FRACTION, _TILE_COLUMNS = 0.04, 2048

type GramOperator = Callable[[np.ndarray], np.ndarray]  # (k, m) A -> A XXᵀ


def fit_logistic_regressions(
    X: Any, y: np.ndarray, costs: np.ndarray, intercept_scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise ‖w‖² / 2 + Σ cost × log loss for each row of the (k, m) `costs`.

    The intercept is fitted as a column of `intercept_scale`. Return (k, D) coefficients and (k,) intercepts.
    """
    X = X.astype(np.float64)  # α is large if rows conflict, and would amplify float32's rounding errors
    multiply_gram = _make_gram_operator(X, len(costs))

    def multiply(A: np.ndarray) -> np.ndarray:
        return multiply_gram(A) + intercept_scale**2 * A.sum(axis=1, keepdims=True)

    def compute_loss(alpha: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
        return _dot(costs, np.logaddexp(0, log_odds) - y * log_odds) + _dot(alpha, log_odds) / 2

    alpha, log_odds = np.zeros((2, *costs.shape))
    for _ in range(_MAX_ITERATIONS):
        p = expit(log_odds)
        step, change = _solve_newton_step(multiply, costs * (y - p) - alpha, costs * p * (1 - p))
        if not step.any():
            break
        loss, length = compute_loss(alpha, log_odds), np.ones((len(costs), 1))
        while (is_worse := compute_loss(alpha + length * step, log_odds + length * change) > loss).any():
            length[is_worse] /= 2
        alpha, log_odds = alpha + length * step, log_odds + length * change
    return np.array([row @ X for row in alpha]), intercept_scale**2 * alpha.sum(axis=1)


def _solve_newton_step(multiply: GramOperator, residual: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    """Return the steps of α and of the log odds, by conjugate gradients in the Gram matrix's inner product.

    Each vector is stacked with its product with the Gram matrix. A converged regression gets a step of 0.
    """
    direction = np.array([residual, multiply(residual)])
    steps, squared_norms = np.zeros_like(direction), _dot(*direction)
    targets = np.maximum(_CG_TOLERANCE**2 * squared_norms, _TOLERANCE**2)
    for _ in range(_MAX_ITERATIONS):
        if not (is_active := squared_norms > targets).any():
            break
        hessian_product = direction[0] + curvatures * direction[1]
        length = is_active * squared_norms / np.where(is_active, _dot(direction[1], hessian_product), 1)
        steps += length * direction
        residual = residual - length * hessian_product
        stacked = np.array([residual, multiply(residual)])
        previous, squared_norms = np.maximum(squared_norms, targets), _dot(*stacked)
        direction = stacked + is_active * squared_norms / previous * direction
    return steps


def _make_gram_operator(X: Any, fit_count: int) -> GramOperator:
    if X.shape[0] > _MAX_GRAM_ROWS_PER_FIT * fit_count:
        return lambda A: np.array([X @ (row @ X) for row in A])
    # A sparse product is quadratic in a column's nonzeros, so BLAS multiplies the frequent columns.
    is_frequent = np.diff(X.indptr) > _MIN_DENSE_FRACTION * X.shape[0]
    frequent_columns, rare = np.flatnonzero(is_frequent), X[:, ~is_frequent]
    gram = (rare @ rare.T).toarray(order="C")
    for start in range(0, len(frequent_columns), _TILE_COLUMNS):
        tile = X[:, frequent_columns[start : start + _TILE_COLUMNS]].toarray()
        gram += tile @ tile.T
    return lambda A: A @ gram


def _dot(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    return np.vecdot(A, B)[:, None]
