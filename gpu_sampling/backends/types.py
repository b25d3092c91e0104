"""The argument and result types of the back ends' primitives. Every field is a host value."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

# A NumPy or a CuPy array. They have no common base class, and CuPy is optional.
type Array = Any

type CountingMethod = Literal["auto", "sort", "histogram", "hash"]

SMALL_KEY_SPACE = 1 << 16  # the largest key space for which "auto" counts by histogram
MAX_HISTOGRAM_BINS = 1 << 26  # the largest key space that "histogram" accepts

BINS_PER_SIDE = 2048  # score bins on each side of 0
N_BINS = 2 * BINS_PER_SIDE

_COLUMN_TILE_ROWS = 1 << 19


def choose_key_dtype(key_space: int) -> np.dtype:
    """Return the narrowest dtype for keys below `key_space`, to minimise sorting time and memory."""
    return np.dtype(np.uint16 if key_space <= 1 << 16 else np.uint32 if key_space <= 1 << 32 else np.uint64)


@dataclass(frozen=True)
class Box:
    """A bounding box divided into equal cells.

    cell[d] = min(floor((x[d] − low[d]) × scale[d]), divisions − 1), each step rounded to the rows' dtype.
    key = Σ cell[d] × multipliers[d] mod 2^64, where
    multipliers[d] = divisions^(d mod digits_per_word) × multipliers[first column of d's word].
    """

    low: np.ndarray  # (D,) of the rows' dtype
    scale: np.ndarray  # (D,) of the rows' dtype
    divisions: int
    digits_per_word: int  # divisions^digits_per_word ≤ 2^24, so a word is exact in float32
    multipliers: np.ndarray  # (D,) uint64
    key_space: int  # at most 2^64
    # Powers of two that x is multiplied by first, to bring columns near the float limits into range.
    # The primitive does it, because CuPy's own arithmetic would turn float32 subnormals into zero.
    prescale: np.ndarray | None = None

    @cached_property
    def midpoints(self) -> np.ndarray:
        """Each column's smallest value outside cell 0. With two divisions, one comparison gives the cell."""
        with np.errstate(divide="ignore", invalid="ignore"):
            below, above = self.low, self.low + 2 / self.scale
            while ((middle := below + (above - below) / 2) > below).any(where=middle < above):
                outside = (middle - self.low) * self.scale >= 1
                below, above = np.where(outside, below, middle), np.where(outside, middle, above)
        return above


@dataclass(frozen=True)
class ColumnarBlock:
    """A block of separately stored columns, for the CPU's `compute_column_bounds` and `compute_box_keys`."""

    n_rows: int
    read_columns: Callable[[slice], Iterator[np.ndarray]]  # yields that slice of each column, as pool.dtype

    def __len__(self) -> int:
        return self.n_rows

    def iter_tiles(self) -> Iterator[tuple[slice, Iterator[np.ndarray]]]:
        """Yield each tile's row slice and its columns. One column of a tile fits in the cache."""
        n_tiles = -(-self.n_rows // _COLUMN_TILE_ROWS)
        step = -(-self.n_rows // n_tiles)
        for start in range(0, self.n_rows, step):
            rows = slice(start, min(start + step, self.n_rows))
            yield rows, self.read_columns(rows)


class CellCounts(NamedTuple):
    """The occupied cells."""

    keys: np.ndarray  # (cells,) ascending, of the keys' dtype
    counts: np.ndarray  # (cells,) int64


@dataclass(frozen=True, eq=False)
class RbfExpansion:
    """score(x) = intercept + Σ_w Σ_s coefficients[w, s] × exp(−gammas[w] × ‖(x − centre) − support[s]‖²).

    Computation uses the arrays' dtype, which is never narrower than the rows' or the features'.
    """

    centre: np.ndarray  # (D,)
    support: np.ndarray  # (S, D), with the centre already subtracted
    coefficients: np.ndarray  # (W, S)
    gammas: tuple[float, ...]  # (W,) ascending
    intercept: float

    @property
    def power(self) -> int:
        """gammas[1] / gammas[0], if there are two gammas and the ratio is a small integer; otherwise 0.

        The second kernel is then a power of the first. A higher power is slower and less accurate than exp.
        """
        ratio = self.gammas[-1] / self.gammas[0]
        return int(ratio) if len(self.gammas) == 2 and ratio in range(2, 17) else 0


def compute_distances(scores: Array, target: float | None) -> Array:
    """Return ranking keys, lowest first: |scores − target|; −scores if `target` is None; scores if −inf."""
    if target is None:
        return -scores
    return scores if target == -np.inf else abs(scores - target)


@dataclass(frozen=True)
class Gaussians:
    """log(weight_k × density_k(x)) = log_scales[k] − ‖(x − means[k]) whiteners[k]‖² / 2. All float64."""

    means: np.ndarray  # (K, D)
    whiteners: np.ndarray  # (K, D, D) upper triangular, or (K, D) for diagonal covariances
    log_scales: np.ndarray  # (K,) finite
    tied: bool = False  # if True, all whiteners are equal and only the sum of the second moments is used
    is_pool_small: bool = False  # if True, compiling a kernel for K would take longer than the whole fit

    @property
    def diagonal(self) -> bool:
        return self.whiteners.ndim == 2


class Moments(NamedTuple):
    """Sums over rows, weighted by r[k, i], of powers of z = x_i − centres[k]. All float64.

    Runs of a few thousand rows may be summed in the rows' dtype; the totals are kept in float64.
    """

    mass: np.ndarray  # (K,)  Σ r
    first: np.ndarray  # (K, D)  Σ r z
    second: np.ndarray  # (K, D, D)  Σ r z zᵀ, or its diagonal (K, D)


@dataclass(frozen=True, eq=False)
class SoftsignScaling:
    """Maps raw rows (m, D) to bounded float32 features (m, D + G). Every step is one IEEE operation.

    z = clip(float32((x[d] − centre[d]) × scale[d]), −SOFTSIGN_LIMIT, SOFTSIGN_LIMIT), and
    feature[d] = (z / (|z| + 1)) × gains[d], or 0 for NaN. Column missing_columns[g] also has an indicator:
    feature[D + g] is −gains[D + g] for NaN, +gains[D + g] for a sentinel value, and otherwise 0. A sentinel
    value has z < sentinel_limits[0, g] or z > sentinel_limits[1, g], and its feature[d] is 0 too.

    In a skewed column, z is then replaced by z × (1 − blend) + (slope × signed_log(t) − offset), in float32,
    with t = float32((x[d] − origin) × log_scale). signed_log(t) has the sign of t, and its magnitude is the
    bits of |t| + 1 minus the bits of 1, as integers: 2^23 × log2(|t| + 1), linear between powers of two.
    Computation uses the dtype of `centre`, `scale` and `log_parameters`, never narrower than the rows'.
    """

    centre: np.ndarray  # (D,)
    scale: np.ndarray  # (D,) positive
    missing_columns: np.ndarray  # (G,) int32, ascending
    sentinel_limits: np.ndarray  # (2, G) float32; ∓SOFTSIGN_LIMIT where there is none
    gains: np.ndarray  # (D + G,) float32
    log_parameters: np.ndarray  # (5, D): origin, log_scale, slope, offset, blend; all 0 unless skewed


SOFTSIGN_LIMIT = 2.0**20
N_LOG_PARAMETERS = 5


@dataclass(frozen=True)
class Lattice:
    """The adaptive grid on F scaled features. All arithmetic is float32, and rint rounds halves to even.

    q = rint(features), and v = rint((q @ basis) × basis_scale). The basis holds integers small enough
    that every partial sum of q @ basis is exact, so the summation order cannot change a cell.
    The first c axes give the cell: cell[j] = clip(rint(v[j] × inverse_widths[j]), −h, h − 1) + h, with
    h = HALF_AXIS. The other axes, and the component orthogonal to all axes, give the residual norm. With
    cap(s) = min(s, 2^24), which makes a sum of squared integers exact in any order:
        off_axis = max(cap(Σ q²) − cap(Σ v²), 0)
        residual = sqrt(cap(Σ_j rint(v[c + j] × residual_weights[j])²) + off_axis × off_axis_weight)
        bin = clip(floor((residual − residual_offset) × residual_scale), 0, 15)
    key = Σ cell[j] × 2^(AXIS_BITS × j) + bin × 2^RESIDUAL_SHIFT, as uint64. But for the first r, if any,
    with q[rare_columns[r]] ≠ 0: key = RARE_KEY_BASE + 2 × r + (1 if that |q| > rare_threshold else 0).
    """

    basis: np.ndarray  # (F, k) float32, k from 1 to 32
    basis_scale: float  # a power of two
    inverse_widths: np.ndarray  # (c,) float32, c = min(k, CELL_AXES)
    residual_weights: np.ndarray  # (k − c,) float32
    off_axis_weight: float
    residual_offset: float
    residual_scale: float
    rare_columns: np.ndarray  # (R,) int32, below F; often empty
    rare_threshold: float


# With more axes, each has too few divisions, and nearly all cells lie in the tails of the noise.
CELL_AXES, AXIS_BITS = 4, 12
HALF_AXIS = 1 << (AXIS_BITS - 1)
RESIDUAL_SHIFT = CELL_AXES * AXIS_BITS
RARE_KEY_BASE = 1 << 52


@dataclass(frozen=True, eq=False)
class Trees:
    """Binary trees, numbered breadth-first across the forest, so that no child index is stored.

    Nodes 0 to n_trees − 1 are the roots. The k-th split has children n_trees + 2k, where rows with
    x[column] ≤ threshold go, and n_trees + 2k + 1. The comparison is exact for rows of either dtype.
    """

    n_trees: int
    columns: np.ndarray  # (N,) int32; −1 at a leaf
    node_values: np.ndarray  # (N,) float64: a split's threshold, or a leaf's value

    @cached_property
    def splits(self) -> np.ndarray:
        return np.flatnonzero(self.columns >= 0)

    @cached_property
    def first_children(self) -> np.ndarray:
        """(N,) the index of each node's left child. A leaf points to itself."""
        children = np.arange(len(self.columns))
        children[self.splits] = self.n_trees + 2 * np.arange(len(self.splits))
        return children

    @cached_property
    def depth_slices(self) -> list[slice]:
        """The slice of nodes at each depth."""
        ends = [0, self.n_trees]
        while ends[-1] < len(self.columns):
            ends.append(self.n_trees + 2 * int(self.splits.searchsorted(ends[-1])))
        return [slice(*pair) for pair in pairwise(ends)]

    @cached_property
    def thresholds(self) -> dict[np.dtype, np.ndarray]:
        """(N,) thresholds for each row dtype. A leaf's threshold is infinity."""
        exact = np.where(self.columns < 0, np.inf, self.node_values)
        return {exact.dtype: exact, np.dtype(np.float32): round_toward_negative(exact, np.float32)}


class ColumnErrors(NamedTuple):
    """The columns from `first_column` on may differ from their exact values by less than `bound`."""

    first_column: int
    bound: float


def round_toward_negative(values: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    with np.errstate(over="ignore"):
        nearest = values.astype(dtype)
        return np.where(nearest > values, np.nextafter(nearest, -np.inf), nearest)
