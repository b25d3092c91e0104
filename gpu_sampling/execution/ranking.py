"""Top-k selection: the rows of a pool with the lowest values of a function, by a running limit.

A block is processed in slices of geometrically growing length. The best rows so far set a limit that a later
row must be below, so only a few rows of each slice are sorted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpu_sampling.backends.types import Array
from gpu_sampling.execution import Block, Pool

RankedRows = tuple[np.ndarray, np.ndarray]  # row indices and their values

# (block, limit) -> the ascending block indices whose value is below the limit or NaN, and those values.
BlockFilter = Callable[[Block, float], tuple[Array, Array]]

# Powers of two, so that each slice keeps the alignment of its block.
_FIRST_SLICE_ROWS, _GROWTH_FACTOR = 1 << 16, 64


def select_lowest_rows(
    pool: Pool, key: Callable[[Block], Array], count: int, excluded: np.ndarray, *, distinct: bool = False
) -> np.ndarray:
    """Return at most `count` rows not in `excluded` (ascending), lowest `key` first and ties in row order.

    If `distinct`, only the first row with each value is kept, which skips duplicate rows.
    """
    return select_lowest_filtered(pool, partial(_filter_by_key, key), count, excluded, distinct=distinct)


def select_lowest_filtered(
    pool: Pool, block_filter: BlockFilter, count: int, excluded: np.ndarray, *, distinct: bool = False
) -> np.ndarray:
    """Like `select_lowest_rows`, but `block_filter` applies the limit, so it need not store every value."""
    if count == 0:
        return np.zeros(0, np.int64)
    selector = _TopKSelector(block_filter, count, excluded, distinct)
    return pool.reduce_blocks(selector.rank_block, partial(merge_rankings, count=count, distinct=distinct))[0]


def merge_rankings(rankings: Sequence[RankedRows], count: int, distinct: bool = False) -> RankedRows:
    rows, values = map(np.concatenate, zip(*rankings, strict=True))
    order = _argsort_lowest(values, count, distinct, np)
    return rows[order], values[order]


def _filter_by_key(key: Callable[[Block], Array], block: Block, limit: float) -> tuple[Array, Array]:
    return block.backend.filter_scores(key(block), -np.inf, limit)


@dataclass(frozen=True)
class _TopKSelector:
    block_filter: BlockFilter
    count: int
    excluded: np.ndarray
    distinct: bool

    def rank_block(self, block: Block) -> RankedRows:
        rows, values = np.zeros(0, np.int64), np.zeros(0)
        start, stop = 0, max(_FIRST_SLICE_ROWS, 4 << self.count.bit_length())
        while start < len(block):
            limit = float(values[-1]) if len(values) == self.count else np.inf
            candidates = self._select_candidates(block.slice_rows(start, stop), limit)
            rows, values = merge_rankings([(rows, values), candidates], self.count, self.distinct)
            start, stop = stop, stop * _GROWTH_FACTOR
        return rows, values

    def _select_candidates(self, block: Block, limit: float) -> RankedRows:
        xp, to_host = block.backend.xp, block.backend.to_host
        rows, values = self.block_filter(block, limit)
        if len(rows) <= _FIRST_SLICE_ROWS:  # too few to justify compiling and launching a dozen GPU kernels
            xp, rows, values = np, to_host(rows), to_host(values)
        if len(rows) and len(excluded := xp.asarray(block.to_local_rows(self.excluded))):
            indices = xp.minimum(xp.searchsorted(rows, excluded), len(rows) - 1)
            values[indices[rows[indices] == excluded]] = np.inf
        if len(rows) > self.count:
            # sort is several times faster than argsort.
            sorted_values = xp.unique(values) if self.distinct else xp.sort(values)
            kept = xp.flatnonzero(~(values > sorted_values[min(self.count, len(sorted_values)) - 1]))
            kept = kept[_argsort_lowest(values[kept], self.count, self.distinct, xp)]
            rows, values = rows[kept], values[kept]
        rows, values = to_host(rows), to_host(values)
        return rows[values < np.inf] + block.start, values[values < np.inf]


def _argsort_lowest(values: Array, count: int, distinct: bool, xp: Any) -> Array:
    order = xp.unique(values, return_index=True)[1] if distinct else xp.argsort(values, kind="stable")
    return order[:count]
