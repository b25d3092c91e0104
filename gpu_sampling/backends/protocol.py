"""The primitives that both back ends implement. The CPU implementation is the specification."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from gpu_sampling.backends.types import (
    Array,
    Box,
    CellCounts,
    ColumnErrors,
    Gaussians,
    Lattice,
    Moments,
    RbfExpansion,
    SoftsignScaling,
    Trees,
)
from gpu_sampling.utils.randomness import RandomStream


class Backend(Protocol):
    """`X` is always a non-empty (m, D) float32 or float64 block that came from `stage_chunks`.

    `Array` results stay on the device; `np.ndarray` results are on the host.
    """

    name: str  # "cpu" or "cuda"
    xp: Any  # the array namespace, for everything that is not a primitive
    is_histogram_faster: bool  # than sorting, at counting keys when the key space is small
    is_hashing_faster: bool  # than sorting, at counting keys when few cells are occupied
    # The minimum size of a slice's temporary, as a fraction of the block. See `compute_slice_size`.
    min_slice_fraction: float
    # The narrowest dtype in which rounding that depends on the block's shape is absent or negligible.
    min_stable_dtype: np.dtype

    def to_host(self, array: Array) -> np.ndarray: ...

    def stage_chunks(self, chunks: Iterable[Array], dtype: np.dtype) -> Iterator[Array]:
        """Yield the same rows in the same order, as blocks of `dtype` that the primitives accept.

        A block may be overwritten once the next one is requested.
        """

    def compute_column_bounds(self, X: Array) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's minimum and maximum. A column with a NaN gets NaN."""

    def compute_box_keys(self, X: Array, box: Box) -> Array:
        """Return each row's cell key, as `choose_key_dtype(box.key_space)`. The rows lie inside `box`."""

    def scale_features(self, X: Array, scaling: SoftsignScaling) -> Array:
        """Return (m, D + G) float32 features, as a block that the other primitives accept."""

    def compute_lattice_keys(self, X: Array, scaling: SoftsignScaling, lattice: Lattice) -> Array:
        """Return each raw row's uint64 key in the adaptive grid, without storing the scaled features."""

    def count_keys_by_sorting(self, keys: Array) -> CellCounts: ...

    def count_keys_by_histogram(self, keys: Array, key_space: int) -> CellCounts: ...

    def count_keys_by_hashing(self, keys: Array) -> CellCounts:
        """For any key space with few occupied cells. Falls back to sorting if the hash table fills."""

    def filter_candidates(
        self, keys: Array, first_row: int, stream: RandomStream, cells: np.ndarray, thresholds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows whose `compute_high_words` is at most their cell's threshold, and their keys.

        `cells` is ascending and contains every key; `thresholds` is uint32, one per cell.
        The rows are int64 indices in the block, ascending.
        """

    def compute_rbf_scores(
        self, X: Array, model: RbfExpansion, scaling: SoftsignScaling | None = None
    ) -> Array:
        """Return (m,) scores, of the model's dtype. NaN where gammas[0] × ‖x − centre‖² is not finite.

        With `scaling` the rows are raw, and their features are scored.
        """

    def filter_scores(self, scores: Array, target: float | None, limit: float) -> tuple[Array, Array]:
        """Return the rows whose `compute_distances` is below `limit` or NaN, and those distances.

        `scores` is (m,), float32 or float64, and not empty. The rows are ascending int64 indices.
        """

    def look_up_score_bins(self, scores: Array, table: np.ndarray, addends: Array | None = None) -> Array:
        """Return table[assign_score_bins(scores)], plus the uint16 `addends`, in the table's key dtype."""

    def hash_rows(self, X: Array) -> Array: ...

    def compute_linear_scores(self, X: Array, coefficients: np.ndarray) -> Array:
        """Return X @ coefficients in the rows' dtype, summed in an order that does not depend on m."""

    def compute_forest_scores(self, X: Array, trees: Trees, errors: ColumnErrors | None = None) -> Array:
        """Return (m,) sums of the leaf values that each finite row reaches, in tree order and its dtype.

        A sum is NaN if the row's distance to the threshold of a split on its paths is less than `errors`.
        """

    def compute_log_densities(self, X: Array, gaussians: Gaussians) -> Array:
        """Return (K, m) log(weight_k × density_k(x_i)), of the rows' dtype.

        Not finite where the row is not, or where its squared distance overflows the dtype.
        Rows far from the origin lose no accuracy: float32 rows are centred with the means' full precision.
        """

    def compute_logsumexp(self, X: Array) -> Array:
        """Return (m,) log Σ exp of each finite row. Fastest on the transpose of `compute_log_densities`."""

    def compute_expected_moments(
        self, X: Array, gaussians: Gaussians, weights: Array | None
    ) -> tuple[Moments, float]:
        """The fused E step. Return the moments about `gaussians.means`, and Σ_i w_i × log p(x_i).

        With L = `compute_log_densities`, log p(x_i) = logsumexp_k L[k, i] and
        r[k, i] = w_i × exp(L[k, i] − log p(x_i)), where a responsibility below exp(−40) may count as 0.
        `weights` is w: (m,), contiguous, on the device, of the rows' dtype; None means ones.
        `second` is diagonal if the whiteners are. The float is not finite if any log p(x_i) is not.
        """

    def compute_weighted_moments(
        self, X: Array, responsibilities: Array, centres: np.ndarray, diagonal: bool
    ) -> Moments:
        """Return the moments of finite rows about the (K, D) float64 `centres`.

        `responsibilities` is r: (K, m), non-negative, C-contiguous, on the device, of the rows' dtype.
        """
