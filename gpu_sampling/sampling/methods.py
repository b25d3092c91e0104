"""The three sampling methods, and the limit on occupied cells for "2rs" on streamed pools.

A row's "2rs" cell depends on the pool's bounds, which one outlier can move, so the limit cannot be checked
before the scan that computes them. That scan also collects a uniform sample, from which Chao's estimator
gives a lower bound on the number of occupied cells, whatever their sizes.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.hashing import compute_splitmix64
from gpu_sampling.backends.types import Array, CellCounts, CountingMethod
from gpu_sampling.execution import Block, Pool
from gpu_sampling.preprocessing.scaling import RobustScaler, select_reference_rows
from gpu_sampling.sampling.adaptive import AdaptiveGrid
from gpu_sampling.sampling.box import Bounds, BoxGrid, compute_block_bounds, compute_divisions, merge_bounds
from gpu_sampling.sampling.draw import DrawResult, draw_two_stage_sample, make_cell_limit_error
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.randomness import RandomStream, map_ranks_to_rows, subsample_rows

METHODS = ("adaptive", "2rs", "srs")

# A cell count takes 16 bytes, and a merge holds several count tables.
MAX_STREAMED_CELLS = 2_000_000

_SAMPLE_ROWS, _SAMPLE_VALUES = 1 << 15, 1 << 25

# The margin on the sample's counts, in standard deviations. A false rejection has probability about 10^-12.
_Z_SCORE = 7.5

type _BoundsAndSample = tuple[Bounds, list[np.ndarray]]


def get_cell_limit(pool: Pool) -> float:
    return MAX_STREAMED_CELLS if pool.is_streamed else math.inf


def _fit_box_grid(pool: Pool) -> BoxGrid:
    """Reject a grid that clearly exceeds the cell limit before counting. The draw checks it exactly."""
    possible_cells = min(pool.n_rows, compute_divisions(pool.n_rows, pool.n_columns) ** pool.n_columns)
    if possible_cells <= get_cell_limit(pool):
        return BoxGrid.fit(pool)
    rows = subsample_rows(pool.n_rows, min(_SAMPLE_ROWS, _SAMPLE_VALUES // pool.n_columns), 0, "cell limit")
    bounds, sample = pool.reduce_blocks(partial(_collect_bounds_and_sample, rows), _merge_bounds_and_samples)
    grid = BoxGrid.from_bounds(*bounds, pool)
    keys = np.concatenate([cpu.compute_box_keys(values, grid.box) for values in sample])
    if estimate_min_cells(keys, pool.n_rows) > get_cell_limit(pool):
        raise make_cell_limit_error(get_cell_limit(pool))
    return grid


def estimate_min_cells(keys: np.ndarray, n_rows: int) -> float:
    """Return Chao and Lin's (2012) lower bound less a margin, from the `keys` of a simple random sample."""
    counts = np.unique(keys, return_counts=True)[1]
    if len(keys) == n_rows or len(keys) < 2:
        return len(counts)
    # Each sampled row can change the number of singleton cells by two.
    singletons = max(0, float(np.count_nonzero(counts == 1)) - 2 * _Z_SCORE * math.sqrt(len(counts)))
    # The square root of a Poisson count has standard deviation 1/2.
    doubletons = (math.sqrt(np.count_nonzero(counts == 2)) + _Z_SCORE / 2 + 1.5) ** 2
    pairs = 2 * doubletons * len(keys) / (len(keys) - 1)
    return singletons**2 / (pairs + singletons * len(keys) / (n_rows - len(keys)))


def _collect_bounds_and_sample(rows: np.ndarray, block: Block) -> _BoundsAndSample:
    indices = block.to_local_rows(rows)
    sample = [block.backend.to_host(block.values[block.backend.xp.asarray(indices)])] if len(indices) else []
    return compute_block_bounds(block), sample


def _merge_bounds_and_samples(results: Sequence[_BoundsAndSample]) -> _BoundsAndSample:
    bounds, samples = zip(*results, strict=True)
    return merge_bounds(bounds), [values for sample in samples for values in sample]


class SingleCellGrid:
    """Simple random sampling is two-stage sampling with a single cell."""

    key_space = 1

    def compute_keys(self, block: Block) -> Array:
        return block.backend.xp.zeros(len(block), np.uint16)

    def compute_weights(self, cells: CellCounts) -> float:
        return 1.0

    def compute_coordinates(self, keys: np.ndarray) -> np.ndarray:
        return np.zeros((len(keys), 0), np.int64)


type FittedGrid = AdaptiveGrid | BoxGrid | SingleCellGrid


def fit_grid(pool: Pool, method: str) -> FittedGrid:
    if method == "srs":
        return SingleCellGrid()
    if method == "2rs":
        return _fit_box_grid(pool)
    if method == "adaptive":
        batch = pool.take_rows(select_reference_rows(pool))
        return AdaptiveGrid.fit(batch.dense, RobustScaler.fit(batch).mask_outliers(batch.dense), pool.n_rows)
    raise InputError(f"method must be one of {', '.join(METHODS)}; got {method!r}.")


def draw_sample(
    pool: Pool, grid: FittedGrid, n: int, stream: RandomStream, excluded: np.ndarray, counting: CountingMethod
) -> DrawResult:
    if isinstance(grid, SingleCellGrid):
        return draw_uniform_sample(pool.n_rows, n, stream, excluded)
    limit = get_cell_limit(pool) if isinstance(grid, BoxGrid) else math.inf
    return draw_two_stage_sample(pool, grid, n, stream, excluded, counting, limit)


def draw_uniform_sample(n_rows: int, n: int, stream: RandomStream, excluded: np.ndarray) -> DrawResult:
    """Tagawa's Algorithm 1: the first `n` distinct rows of an infinite random sequence."""
    n_eligible = n_rows - len(excluded)
    ranks, length = np.zeros(0, np.int64), n + n // 8 + 8
    while len(ranks) < n:
        sequence = compute_splitmix64(stream.row, np.arange(length)) % np.uint64(n_eligible)
        ranks = sequence[np.sort(np.unique(sequence, return_index=True)[1])].astype(np.int64)
        length *= 2
    rows = map_ranks_to_rows(excluded, ranks[:n])
    cells = CellCounts(np.zeros(1, np.uint16), np.array([n_eligible]))
    return DrawResult(rows, np.full(n, n / max(n_eligible, 1)), np.zeros(n, np.uint16), [cells])
