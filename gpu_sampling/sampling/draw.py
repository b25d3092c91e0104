"""Two-stage sampling in one scan: a filter per block and a merge.

Row i gets the priority E_i × c_i / w_i: a unit exponential, times its cell's count, over its cell's weight.
c / w is called the cell's scale. The N smallest priorities, in order, are distributed as "draw a cell in
proportion to its weight, then a row in it, until there are N distinct rows". With equal weights that is
Tagawa's Algorithm 2.

A block's counts are at most the pool's, so the priorities it computes are lower bounds. Keeping every row
below a cutoff therefore discards no row of the sample, and each merge, with larger counts, keeps fewer rows.
So counting and drawing take one scan, and no block's keys need to be stored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from gpu_sampling.backends.array_utils import take_rows
from gpu_sampling.backends.hashing import draw_exponentials
from gpu_sampling.backends.types import Array, CellCounts, CountingMethod
from gpu_sampling.execution import Block, Pool
from gpu_sampling.sampling.counts import count_cells, look_up_counts, merge_counts
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.randomness import RandomStream

_SEARCH_COST = 8  # searching a count table for one key takes as long as merging this many of its cells


class SamplingGrid(Protocol):
    """Assigns every row to a cell."""

    @property
    def key_space(self) -> int:
        """Keys are below this, and have the dtype `choose_key_dtype(key_space)`."""

    def compute_keys(self, block: Block) -> Array: ...

    def compute_weights(self, cells: CellCounts) -> np.ndarray | float:
        """Return the cells' relative first-stage probabilities: positive, and at most linear in the count."""


class DrawResult(NamedTuple):
    rows: np.ndarray  # in draw order
    probabilities: np.ndarray
    keys: np.ndarray  # each drawn row's cell
    count_tables: Sequence[CellCounts]  # these sum to the cell counts after exclusion


class _Candidates(NamedTuple):
    """Includes every row of a scanned range whose priority is at most `cutoff`."""

    count_tables: list[CellCounts]  # these sum to the cell counts of the range
    cutoff: float
    rows: np.ndarray
    keys: np.ndarray
    exponentials: np.ndarray


def draw_two_stage_sample(
    pool: Pool,
    grid: SamplingGrid,
    n: int,
    stream: RandomStream,
    excluded: np.ndarray,
    counting: CountingMethod = "auto",
    cell_limit: float = math.inf,
) -> DrawResult:
    """Draw `n` of the rows that are not in `excluded` (ascending, distinct), or all if there are fewer."""
    n_rows = pool.n_rows - len(excluded)
    n = min(n, n_rows)
    scan = _CandidateScan(grid, stream, excluded, counting, n + 6 * math.sqrt(n) + 11, cell_limit)
    while True:
        candidates = pool.reduce_blocks(scan.filter_block, scan.merge_candidates)
        if len(candidates.rows) > n or math.isinf(candidates.cutoff):
            return _select_sample(candidates, grid, n, n_rows)
        scan = replace(scan, target_count=4 * scan.target_count)


@dataclass(frozen=True)
class _CandidateScan:
    grid: SamplingGrid
    stream: RandomStream
    excluded: np.ndarray
    counting: CountingMethod
    target_count: float  # the expected number of candidates
    cell_limit: float

    def filter_block(self, block: Block) -> _Candidates:
        backend, keys = block.backend, self.grid.compute_keys(block)
        cells = count_cells(backend, keys, self.grid.key_space, self.counting)
        excluded = block.to_local_rows(self.excluded)
        if len(excluded):
            excluded_keys = backend.to_host(take_rows(keys, excluded))
            np.subtract.at(cells.counts, np.searchsorted(cells.keys, excluded_keys), 1)
        cutoff, thresholds = self._compute_thresholds(cells, len(keys))
        rows, keys = backend.filter_candidates(keys, block.start, self.stream, cells.keys, thresholds)
        if len(excluded):
            is_allowed = ~np.isin(rows, excluded)
            rows, keys = rows[is_allowed], keys[is_allowed]
        rows = rows + block.start
        exponentials = draw_exponentials(self.stream, rows)
        return self._apply_cutoff(_Candidates([cells], cutoff, rows, keys, exponentials))

    def _compute_thresholds(self, cells: CellCounts, n_rows: int) -> tuple[float, np.ndarray]:
        """Return a block's cutoff, and each cell's uint32 threshold for `filter_candidates`.

        A row is below the cutoff with probability 1 − exp(−cutoff / scale). A threshold is an upper bound on
        that, rounded up and saturated, so the filter has false positives but no false negatives.
        """
        n_cells = np.count_nonzero(cells.counts)
        is_sparse = n_cells > max(n_rows / 4, 10 * self.target_count)
        if is_sparse and np.ndim(weight := self.grid.compute_weights(cells)) == 0:
            # Most cells have one or two rows, so it is faster to give all a singleton cell's threshold.
            rate = self.target_count / n_cells * (1 + self.target_count / n_cells)
            return float(rate / weight), np.full(len(cells.keys), int(rate * 2**32) + 1, np.uint32)
        scales = _compute_cell_scales(self.grid, cells)
        cutoff = _solve_cutoff(cells.counts, scales, self.target_count)
        thresholds = np.divide(cutoff * 2.0**32 + scales.max(), scales)
        return cutoff, thresholds.clip(0.0, 2.0**32 - 1).astype(np.uint32)

    def merge_candidates(self, candidate_sets: Sequence[_Candidates]) -> _Candidates:
        table_lists, cutoffs, *fields = zip(*candidate_sets, strict=True)
        tables, cutoff = [table for table_list in table_lists for table in table_list], min(cutoffs)
        rows, keys, exponentials = map(np.concatenate, fields)
        # Only the candidates' counts are needed, so long tables are searched instead of merged.
        if not _SEARCH_COST * len(rows) * len(tables) < _count_entries(tables) <= self.cell_limit:
            cells = merge_counts(tables)
            tables, scales = [cells], _compute_cell_scales(self.grid, cells)
            cutoff = min(cutoff, _solve_cutoff(cells.counts, scales, self.target_count))
        return self._apply_cutoff(_Candidates(tables, cutoff, rows, keys, exponentials))

    def _apply_cutoff(self, candidates: _Candidates) -> _Candidates:
        tables, cutoff, rows, keys, exponentials = candidates
        if _count_entries(tables) > self.cell_limit:
            raise make_cell_limit_error(self.cell_limit)
        kept = exponentials * _compute_row_scales(self.grid, candidates) <= cutoff
        return _Candidates(tables, cutoff, rows[kept], keys[kept], exponentials[kept])


def _count_entries(tables: Sequence[CellCounts]) -> int:
    return sum(len(table.keys) for table in tables)


def make_cell_limit_error(limit: float) -> InputError:
    return InputError(
        f"The grid has over {limit:,} occupied cells, the limit for files, memmaps and Dask. With many "
        "features, the method '2rs' puts nearly every row in a separate cell; use the method 'adaptive'."
    )


def _compute_cell_scales(grid: SamplingGrid, cells: CellCounts) -> np.ndarray:
    """Return count / weight for each cell. A cell emptied by exclusion counts as one row."""
    counts = cells.counts if cells.counts.all() else np.maximum(cells.counts, 1)
    return counts / grid.compute_weights(CellCounts(cells.keys, counts))


def _compute_row_scales(grid: SamplingGrid, candidates: _Candidates) -> np.ndarray:
    counts = look_up_counts(candidates.keys, candidates.count_tables)
    return _compute_cell_scales(grid, CellCounts(candidates.keys, counts))


def _solve_cutoff(counts: np.ndarray, scales: np.ndarray, target_count: float) -> float:
    """Solve Σ counts × (1 − exp(−cutoff / scales)) = target_count approximately for the cutoff."""
    if counts.sum() <= target_count + 1:
        return math.inf
    rates = counts / scales
    cutoff = float(target_count / rates.sum())
    if (max_probability := cutoff / scales.min()) < 0.1:
        return cutoff * (1 + max_probability)  # the sum is nearly linear, and this is just above the root
    # The sum is concave in the cutoff, so Newton's method converges to the root from below.
    while True:
        probabilities = -np.expm1(-cutoff / scales)
        shortfall = target_count - (counts * probabilities).sum()
        if shortfall < 1:
            return cutoff
        cutoff += float(shortfall / (rates * (1 - probabilities)).sum())


def _select_sample(candidates: _Candidates, grid: SamplingGrid, n: int, n_rows: int) -> DrawResult:
    tables = [
        table if table.counts.all() else CellCounts(*(field[table.counts > 0] for field in table))
        for table in candidates.count_tables
    ]
    scales = _compute_row_scales(grid, candidates)
    priorities = candidates.exponentials * scales
    order = np.lexsort((candidates.rows, priorities))
    selected = order[:n]
    if n == len(order):
        probabilities = np.ones(n)
    elif np.ptp(scales) == 0 and _has_uniform_scale(grid, tables, scales[0]):
        probabilities = np.full(n, n / n_rows)
    else:
        # Given the other priorities, a row is drawn exactly when its priority is below the (n+1)-th.
        probabilities = -np.expm1(-priorities[order[n]] / scales[selected])
    return DrawResult(candidates.rows[selected], probabilities, candidates.keys[selected], tables)


def _has_uniform_scale(grid: SamplingGrid, tables: Sequence[CellCounts], scale: float) -> bool:
    if any((_compute_cell_scales(grid, table) > scale).any() for table in tables):
        return False  # merging never lowers a cell's scale, so the merge can be skipped
    return bool((_compute_cell_scales(grid, merge_counts(tables)) == scale).all())
