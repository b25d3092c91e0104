"""RBF scores: one matrix product per tile of the kernel matrix, then an exponential or a power per gamma."""

import math
from typing import Literal

import numpy as np

from gpu_sampling.backends.cpu.lattice import iter_scaled_tiles
from gpu_sampling.backends.cpu.tiles import (
    TILE_BYTES,
    ColumnOperand,
    cache_by_parameters,
    get_memory_order,
    iter_tiles,
)
from gpu_sampling.backends.types import RbfExpansion, SoftsignScaling

# Exponents are clipped to minus this. Lower ones underflow, which is 25 times slower.
_MAX_EXPONENT = 70.0


def compute_rbf_scores(
    X: np.ndarray, model: RbfExpansion, scaling: SoftsignScaling | None = None
) -> np.ndarray:
    scorer, scores = _get_scorer(model), np.empty(len(X), model.support.dtype)
    tiles = iter_scaled_tiles(X, scaling) if scaling else ((rows, X[rows]) for rows, _ in iter_tiles(X))
    with np.errstate(over="ignore", invalid="ignore"):
        for rows, features in tiles:
            scorer.write_scores(features, scores[rows])
    scores += model.intercept
    return scores


class _TileScorer:
    """The first gamma's exponents, −gamma ‖x − s‖², are the product of (x, 1, gamma ‖x‖²) and `_weights`.

    The other gammas' are multiples of them. NumPy's exp2 would be faster than exp in most processes, but in
    some its float32 loop runs three times slower throughout.
    """

    def __init__(self, model: RbfExpansion) -> None:
        support, self._gamma = model.support, model.gammas[0]
        squares = _compute_squared_norms(support) * self._gamma
        self._weights = np.vstack([2 * self._gamma * support.T, -squares, -np.ones_like(squares)])
        self._radius = float(squares.max()) ** 0.5
        self._centre = ColumnOperand(model.centre) if model.centre.any() else None
        self._coefficients, self._power = model.coefficients, model.power
        self._ratios = [] if model.power else [gamma / self._gamma for gamma in model.gammas[1:]]
        self._step = max(256, TILE_BYTES // 2 // squares.nbytes)

    def write_scores(self, rows: np.ndarray, out: np.ndarray) -> None:
        rows = rows.astype(out.dtype, copy=False)
        if self._centre:
            rows = self._centre.apply_ufunc(np.subtract, rows, np.empty_like(rows))
        squares = _compute_squared_norms(rows) * self._gamma
        # Short rows are copied faster a column at a time.
        order: Literal["C", "F"] = "F" if rows.shape[1] < 16 else get_memory_order(rows)
        augmented = np.empty((len(rows), rows.shape[1] + 2), out.dtype, order)
        augmented[:, :-2], augmented[:, -2], augmented[:, -1] = rows, 1, squares
        scratch = np.empty((2, min(len(rows), self._step), self._weights.shape[1]), out.dtype)
        for start in range(0, len(rows), self._step):
            tile = slice(start, start + self._step)
            bound = float(np.square(np.sqrt(squares[tile].max()) + self._radius))
            self._sum_kernels(augmented[tile], bound, scratch, out[tile])
        out += 0 * squares  # gives NaN where `squares` is not finite

    def _sum_kernels(self, augmented: np.ndarray, bound: float, scratch: np.ndarray, out: np.ndarray) -> None:
        first, kernel = scratch[0, : len(out)], scratch[1, : len(out)]
        np.matmul(augmented, self._weights, out=first)
        out[:] = 0
        # Unlike `@`, `dot` releases the GIL even when a tile has few rows.
        for ratio, coefficients in zip(self._ratios, self._coefficients[1:], strict=False):
            out += _compute_exp(np.multiply(first, ratio, out=kernel), ratio * bound).dot(coefficients)
        out += _compute_exp(first, bound).dot(self._coefficients[0])
        if self._power:
            if not self._power * bound <= _MAX_EXPONENT:
                first.clip(math.exp(-_MAX_EXPONENT / self._power), 1, out=first)
            out += _compute_power(first, self._power, kernel).dot(self._coefficients[1])


_get_scorer = cache_by_parameters(_TileScorer)


def _compute_exp(exponents: np.ndarray, bound: float) -> np.ndarray:
    """Exponentiate `exponents` in place. All of them are at least −`bound`."""
    if not bound <= _MAX_EXPONENT:
        exponents.clip(-_MAX_EXPONENT, 0, out=exponents)
    return np.exp(exponents, out=exponents)


def _compute_power(base: np.ndarray, power: int, out: np.ndarray) -> np.ndarray:
    """Exponentiation by squaring, which takes a third of the time of exp."""
    result = base
    for bit in f"{power:b}"[1:]:
        result = np.square(result, out=out)
        if bit == "1":
            result *= base
    return result


def _compute_squared_norms(rows: np.ndarray) -> np.ndarray:
    # einsum has a per-row overhead, which dominates for short rows.
    if rows.shape[1] < 32:
        return np.square(rows) @ np.ones(rows.shape[1], rows.dtype)
    return np.einsum("ij,ij->i", rows, rows)
