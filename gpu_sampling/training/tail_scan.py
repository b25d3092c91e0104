"""One scan for the pool's tail: its low-density rows, and each feature's extreme rows.

The back end only filters, with a margin. The host then selects in float64, and a selection from a union does
not depend on how the union was split. So every runner finds the same rows.
"""

from collections.abc import Sequence

import numpy as np

from gpu_sampling.backends import Backend, cpu
from gpu_sampling.backends.array_utils import compute_slice_size, take_rows
from gpu_sampling.backends.hashing import draw_exponentials, hash_rows
from gpu_sampling.backends.types import Array
from gpu_sampling.execution import Block, open_pool
from gpu_sampling.models.mixture.em import generate_initial_mixtures, run_em
from gpu_sampling.models.mixture.model import Mixture
from gpu_sampling.preprocessing.scaling import RobustScaler
from gpu_sampling.utils.randomness import make_stream

_MAX_ROWS, _MAX_VALUES, _LOWEST_ROWS, _EXTREME_ROWS = 1 << 15, 1 << 21, 2048, 16
_TAIL_FRACTIONS = 0.03, 1 / 6
_EXTREMES_BUDGET = 768  # rows at each end × features, so that a greedy selection has few candidates
_MAX_NARROW_FEATURES = 128  # a wider pool gets no full covariances, and no search for extreme rows
_FIT_ROWS, _EM_ITERATIONS, _RIDGE, _MAX_COMPONENTS = 2048, 8, 0.03, 16
_FULL_BUDGET = 1 << 24  # components with a full covariance × rows × features
_MIN_WEIGHT = 0.004  # a lighter component may have been fitted to a rare subclass, which it would hide
_MARGIN = 0.01  # in log density; far above float32's error
_SLICE_VALUES = 1 << 18

type TailRows = tuple[np.ndarray, np.ndarray]  # row indices, and their unscaled features


class TailScan:
    """Keeps the lowest distinct rows below `low_limit`, and a Bernoulli sample of those below `limit`."""

    def __init__(self, sample: np.ndarray, n_rows: int, scaling: RobustScaler, seed: int) -> None:
        """`sample` is the unscaled features of a shuffled uniform sample of a pool of `n_rows`."""
        self.scaling, self.stream = scaling, make_stream(seed, "tail")
        features = scaling.transform(sample, cpu)
        width = features.shape[1]
        self.mixtures = [_fit_mixture(features, _MAX_COMPONENTS, "diag", seed)]
        self.bounds = np.float32([[-np.inf], [np.inf]])  # only a row beyond them can be extreme
        if width <= _MAX_NARROW_FEATURES:
            size = np.clip(_FULL_BUDGET // (max(n_rows, 1 << 18) * width), 1, _MAX_COMPONENTS)
            self.mixtures.append(_fit_mixture(features, size, "full", seed))
            rank = 4 * _EXTREME_ROWS * len(sample) // n_rows
            self.bounds = np.sort(features, axis=0)[[rank, -1 - rank]]
        kept_fraction = min(_MAX_ROWS, _MAX_VALUES / width) / n_rows
        fraction = np.clip(kept_fraction, *_TAIL_FRACTIONS)
        fractions = np.clip(_LOWEST_ROWS / n_rows, 2 / len(sample), fraction), fraction
        limits = np.quantile(self._compute_densities(features.astype(np.float64), cpu), fractions)
        self.low_limit, self.limit = (limits - 2 * _MARGIN).tolist()  # excludes the rows tied at a quantile
        self.rate = -np.log(max(1 - kept_fraction / fraction, 1e-30))

    def filter_block(self, block: Block) -> TailRows:
        backend, values, found = block.backend, block.values, []
        step = compute_slice_size(values, backend, values.shape[1], _SLICE_VALUES)
        (lows, highs), limit = map(backend.xp.asarray, self.bounds), self.limit + _MARGIN
        for start in range(0, len(block), step):
            features = self.scaling.transform(values[start : start + step], backend)
            below = backend.filter_scores(self._compute_densities(features, backend), -np.inf, limit)
            rows, densities = map(backend.to_host, below)
            is_kept = (densities < self.low_limit + _MARGIN) | self._is_sampled(block.start + start + rows)
            extremes = backend.to_host(backend.xp.flatnonzero((features < lows) | (features > highs)))
            found += [start + rows[is_kept], start + extremes // features.shape[1]]
        rows = np.unique(np.concatenate(found))
        return block.start + rows, backend.to_host(take_rows(values, backend.xp.asarray(rows)))

    def merge_rows(self, results: Sequence[TailRows]) -> TailRows:
        rows, values = map(np.concatenate, zip(*results, strict=True))
        return self.select_rows(rows, values) if len(rows) > 2 * _MAX_ROWS else (rows, values)

    def select_rows(self, rows: np.ndarray, values: np.ndarray) -> TailRows:
        if not len(rows):
            return rows, values
        features = self.scaling.transform(values, cpu)
        densities = self._compute_densities(features.astype(np.float64), cpu).round(9)
        is_kept = self._is_sampled(rows) & (densities < self.limit)
        low = np.flatnonzero(densities < self.low_limit)
        low = low[np.unique(hash_rows(values[low]), return_index=True)[1]]
        is_kept[low[np.argsort(densities[low], kind="stable")[:_LOWEST_ROWS]]] = True
        is_kept[find_extreme_rows(features, self.bounds)] = True
        return rows[is_kept], values[is_kept]

    def _is_sampled(self, rows: np.ndarray) -> np.ndarray:
        return draw_exponentials(self.stream, rows) < self.rate

    def _compute_densities(self, features: Array, backend: Backend) -> Array:
        """The sum over the mixtures of the nearest component's log density."""
        return sum(backend.compute_log_densities(features, m.gaussians).max(axis=0) for m in self.mixtures)


def find_extreme_rows(features: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the rows that exceed each feature's lower and upper bound the most, the earliest among ties."""
    rows, columns = np.nonzero((features < bounds[0]) | (features > bounds[1]))
    values = features[rows, columns]
    sides = 2 * columns + (values > 0)
    order = np.lexsort((-abs(values), sides))
    ranks = np.arange(len(rows)) - np.searchsorted(sides[order], sides[order])
    return np.unique(rows[order[ranks < min(_EXTREME_ROWS, _EXTREMES_BUDGET // features.shape[1])]])


def _fit_mixture(features: np.ndarray, size: int, covariance_type: str, seed: int) -> Mixture:
    """On the host and without scikit-learn, which takes longer to import than a cold-start round."""
    pool = open_pool(features[:_FIT_ROWS].astype(np.float64), "cpu")
    starts = generate_initial_mixtures(pool, size, covariance_type, _RIDGE, "random_from_data", seed, None)
    mixture = run_em(pool, next(starts), reg_covar=_RIDGE, max_iter=_EM_ITERATIONS, tol=0).mixture
    kept = mixture.weights > _MIN_WEIGHT
    return Mixture(mixture.weights[kept], mixture.means[kept], mixture.covariances[kept], covariance_type)
