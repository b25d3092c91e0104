"""The paper's grid: the pool's bounding box, divided into about √n equal cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpu_sampling.backends.hashing import compute_splitmix64
from gpu_sampling.backends.types import Array, Box, CellCounts
from gpu_sampling.execution import Block, Pool
from gpu_sampling.utils.errors import InputError

Bounds = tuple[np.ndarray, np.ndarray]

_MAX_WORD_VALUE = 1 << 24


def compute_divisions(n_rows: int, n_columns: int) -> int:
    """Return ceil(n^(1/2D)) by integer arithmetic. Floating point is one too high at n = 5^10, D = 5."""
    divisions = max(1, int(n_rows ** (1 / (2 * n_columns))) - 1)
    while divisions ** (2 * n_columns) < n_rows:
        divisions += 1
    return divisions


@dataclass(frozen=True)
class BoxGrid:
    box: Box

    @classmethod
    def fit(cls, pool: Pool) -> BoxGrid:
        return cls.from_bounds(*pool.reduce_blocks(compute_block_bounds, merge_bounds), pool)

    @classmethod
    def from_bounds(cls, low: np.ndarray, high: np.ndarray, pool: Pool) -> BoxGrid:
        _check_finite(low, high, pool.source.column_names)
        prescale = _choose_prescale(low, high)
        factor = 1 if prescale is None else prescale
        box = make_box(low * factor, high * factor, compute_divisions(pool.n_rows, pool.n_columns))
        return cls(replace(box, prescale=prescale))

    @property
    def key_space(self) -> int:
        return self.box.key_space

    def compute_keys(self, block: Block) -> Array:
        return block.backend.compute_box_keys(block.values, self.box)

    def compute_weights(self, cells: CellCounts) -> float:
        return 1.0

    def compute_coordinates(self, keys: np.ndarray) -> np.ndarray:
        if self.box.divisions ** len(self.box.low) > 1 << 64:
            raise InputError("coordinates is undefined for a grid of over 2^64 cells: its keys are hashes.")
        return (keys[:, None] // self.box.multipliers % np.uint64(self.box.divisions)).astype(np.int64)


def make_box(low: np.ndarray, high: np.ndarray, divisions: int) -> Box:
    n_columns = len(low)
    width = high - low
    scale = np.divide(divisions, width, out=np.zeros_like(width), where=width > 0)
    # Rounded up, so that a value exactly on an edge falls in the upper cell, as in exact arithmetic.
    scale = np.where(width > 0, np.nextafter(scale, np.inf), scale)
    digits = 1
    while digits < n_columns and divisions ** (digits + 1) <= _MAX_WORD_VALUE:
        digits += 1
    words, exponents = np.divmod(np.arange(n_columns, dtype=np.uint64), digits)
    base = np.uint64(divisions)
    # Keys that fit in 64 bits are positional. Otherwise each word gets a random odd multiplier.
    n_cells = divisions**n_columns
    word_multipliers = base ** (words * digits) if n_cells <= 1 << 64 else compute_splitmix64(0, words) | 1
    return Box(low, scale, divisions, digits, word_multipliers * base**exponents, min(n_cells, 1 << 64))


def compute_block_bounds(block: Block) -> Bounds:
    return block.backend.compute_column_bounds(block.values)


def merge_bounds(bounds: Sequence[Bounds]) -> Bounds:
    lows, highs = zip(*bounds, strict=True)
    return np.min(lows, axis=0), np.max(highs, axis=0)


def _check_finite(low: np.ndarray, high: np.ndarray, names: Sequence[str]) -> None:
    if len(columns := np.flatnonzero(~(np.isfinite(low) & np.isfinite(high)))):
        value = "a missing value (NaN)" if np.isnan(low[columns[0]]) else "an infinity"
        raise InputError(
            f"Column {names[int(columns[0])]} contains {value}, but '2rs' requires finite values. "
            "Use the method 'adaptive', or drop those rows."
        )


def _choose_prescale(low: np.ndarray, high: np.ndarray) -> np.ndarray | None:
    """Return exact power-of-two factors that keep high − low and its inverse finite and normal, if needed."""
    limit = np.finfo(low.dtype).maxexp // 2
    exponents = np.frexp(np.maximum(np.abs(low), np.abs(high)))[1]
    shifts = np.where(np.abs(exponents) > limit, -np.sign(exponents) * limit, 0)
    return np.ldexp(np.ones_like(low), shifts) if shifts.any() else None
