"""The batch of rows that the query strategies fill in one round."""

from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np

from gpu_sampling.models.svm.kernel import compute_squared_distances
from gpu_sampling.training.dataset_statistics import DatasetStatistics
from gpu_sampling.training.trained_model import TrainedModel

# Greedy selection is quadratic in these limits, and gains nothing in larger rounds.
MAX_GREEDY_ROWS, _MAX_CANDIDATES, _MAX_COVERED = 150, 2000, 1000

_MIN_ADAPTIVE_ROWS = 1000
_UNIFORM_SHIFT = 20  # the uniform sample is rotated by this many rows per queried row

# (candidate features, covered features, count) -> indices of candidates, in selection order
type GreedySelector = Callable[[np.ndarray, np.ndarray, int], list[int]]
type FeatureMap = Callable[[np.ndarray], np.ndarray]  # row indices -> features for computing distances


class DistinctRows:
    """Accumulates rows, excluding duplicates of the queried rows and of those already selected.

    An audit's `held_out` rows do not train the model, so they are `excluded` but do not count as `queried`.
    """

    def __init__(self, statistics: DatasetStatistics, queried: np.ndarray, held_out: Collection[int]) -> None:
        self.statistics, self.excluded = statistics, np.unique(queried)
        self.queried, self.selected = queried[~np.isin(queried, list(held_out))], np.zeros(0, np.int64)
        self._seen_keys = statistics.get_duplicate_keys(self.queried)

    def add_first_rows(self, candidates: np.ndarray, count: int) -> None:
        rows = self.drop_duplicates(candidates)[:count]
        self.selected = np.append(self.selected, rows)
        self._seen_keys = np.append(self._seen_keys, self.statistics.get_duplicate_keys(rows))

    def drop_duplicates(self, rows: np.ndarray) -> np.ndarray:
        """Keep the first occurrence of each row that is neither queried nor selected, in the order given."""
        rows = self.drop_seen_rows(rows)
        return rows[np.sort(np.unique(self.statistics.get_duplicate_keys(rows), return_index=True)[1])]

    def drop_seen_rows(self, rows: np.ndarray) -> np.ndarray:
        is_seen = np.isin(self.statistics.get_duplicate_keys(rows), self._seen_keys)
        return rows[~is_seen & ~np.isin(rows, self.excluded)]


class QueryBatch(DistinctRows):
    """The batch of `size` rows that the query strategies fill, with their model and candidate rows."""

    def __init__(
        self,
        model: TrainedModel,
        queried: np.ndarray,
        size: int,
        get_candidates: Callable[[], np.ndarray],
        held_out: Collection[int],
    ) -> None:
        super().__init__(model.statistics, queried, held_out)
        self.model, self._size = model, size
        self.get_candidates = get_candidates  # returns the rows of the job's candidate set, ascending

    @property
    def n_remaining(self) -> int:
        return self._size - len(self.selected)

    def get_adaptive_sample(self, count: int | None = None) -> np.ndarray:
        """Return the adaptive sample's first `count` rows, plus one per queried row, which it may contain."""
        limit = max(_MIN_ADAPTIVE_ROWS, 2 * self._size)
        n_extra = min(len(self.queried), _MAX_COVERED)
        return self.statistics.get_adaptive_sample(min(count or limit, limit) + n_extra)

    @cached_property
    def uniform_sample(self) -> np.ndarray:
        """The uniform sample, rotated so that each round starts with different rows."""
        return np.roll(self.statistics.uniform_sample, -_UNIFORM_SHIFT * len(self.queried))

    def add_greedy_rows(
        self, selector: GreedySelector, candidates: np.ndarray, feature_map: FeatureMap, count: int
    ) -> None:
        """Duplicates stay among `candidates`, since copies of one row form the densest possible cluster."""
        candidates = self.drop_seen_rows(candidates)
        if len(candidates) > count:
            covered = feature_map(np.append(self.queried, self.selected)[-_MAX_COVERED:])
            features = feature_map(candidates[:_MAX_CANDIDATES])
            best = selector(features, covered, min(count, MAX_GREEDY_ROWS))
            candidates = np.append(candidates[best], np.delete(candidates, best)[: 2 * count])
        self.add_first_rows(candidates, count)


def compute_min_distances(candidates: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """Return squared distances to the nearest covered row, or one large constant if `covered` is empty."""
    if len(covered):
        return compute_squared_distances(covered, candidates).min(axis=0)
    return np.full(len(candidates), 4 * np.square(candidates).sum(axis=1).max() + 1)
