"""Label-independent statistics of the pool, computed once so that most rounds need no scan."""

from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.array_utils import find_rows
from gpu_sampling.backends.hashing import hash_rows
from gpu_sampling.execution import Pool
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.models.ensemble.density_features import DensityFeatures
from gpu_sampling.models.feature_weights import smooth_variances
from gpu_sampling.models.sparse.model import WeightTables
from gpu_sampling.preprocessing.scaling import RobustScaler, select_reference_rows
from gpu_sampling.sampling.adaptive import AdaptiveGrid, compute_principal_axes
from gpu_sampling.sampling.draw import draw_two_stage_sample
from gpu_sampling.training.tail_set import TailSet, find_tail_set
from gpu_sampling.training.tfidf_cache import StoreLocation, TfidfCache
from gpu_sampling.utils.randomness import make_generator, make_stream
from gpu_sampling.utils.serialization import StateDict

_WHITENING_ROWS, _WHITENING_AXES = 2048, 32
UNIFORM_PROBES, _ADAPTIVE_PROBES = 4096, 1000
_MAX_CACHED_ROWS = 60_000
_MIN_GROUP_RATIO = 4  # of a large group of duplicates to the mean group


class DatasetStatistics:
    """Everything here is a function of `pool` and `seed`, so a job directory stores it only as a cache."""

    def __init__(self, pool: Pool, seed: int) -> None:
        self.pool, self.seed = pool, seed
        self._caches_rows = not pool.is_array
        self._rows = np.zeros(0, np.int64)  # ascending: the rows whose values have been fetched
        self._batch = FeatureBatch(np.zeros((0, pool.n_columns), pool.dtype))
        self._duplicate_keys: dict[int, int] = {}  # by row, since hashing text is costly
        self._adaptive_rows = np.zeros(0, np.int64)
        self._tail_set: TailSet | None = None
        self.retained_rows = np.zeros(0, np.int64)  # further rows whose values are never evicted
        self.tfidf_location: StoreLocation | None = None  # it is too large to be part of `dump_state`
        self._densities: DensityFeatures | None = None
        self.densities_device = "cpu"  # on which `_densities` was fitted

    @cached_property
    def uniform_sample(self) -> np.ndarray:
        """The rows of a bounded uniform subsample, shuffled, so that any prefix is uniform too."""
        return make_generator(self.seed, "survey").permutation(select_reference_rows(self.pool))

    def sample_other_rows(self, rows: np.ndarray) -> np.ndarray:
        """The uniform subsample without `rows`, in its shuffled order."""
        return self.uniform_sample[~np.isin(self.uniform_sample, rows)]

    @cached_property
    def scaling(self) -> RobustScaler:
        """It maps every feature outside `learner_features` to 0."""
        return self._full_scaling.apply_weights(~self.projection_mask | self.projection_mask.all())

    @cached_property
    def outlier_masked_scaling(self) -> RobustScaler:
        return self.scaling.mask_outliers(self.get_values(self.uniform_sample))

    @cached_property
    def variances(self) -> np.ndarray:
        return self.get_features(self.uniform_sample).var(axis=0, dtype=np.float64)

    def get_or_fit_densities(self, device: str = "cpu") -> DensityFeatures:
        if self._densities is None:
            features = self.get_features(self.uniform_sample)[:, self.learner_features]
            variances = self.variances[self.learner_features]
            self._densities = DensityFeatures.fit(features, variances, self.seed, device)
            self.densities_device = device
        return self._densities

    @cached_property
    def learner_features(self) -> slice | np.ndarray:
        """The features that the dense learner uses: dense projections only if there are no others."""
        if self.projection_mask.any() and not self.projection_mask.all():
            return np.flatnonzero(~self.projection_mask)
        return slice(None)

    @cached_property
    def idf_weights(self) -> WeightTables:
        """Empty unless the pool has sparse features."""
        return self.tfidf.idf_weights if self.get_batch(self.uniform_sample[:1]).sparse else ()

    @cached_property
    def tfidf(self) -> TfidfCache:
        """Only for a pool with sparse features."""
        return TfidfCache(self.get_batch, self.uniform_sample, self.tfidf_location)

    @cached_property
    def projection_mask(self) -> np.ndarray:
        """Which features are a dense projection of sparse features."""
        return self.get_batch(self.uniform_sample[:1]).projection_mask[self._full_scaling.source_columns]

    @cached_property
    def _full_scaling(self) -> RobustScaler:
        return RobustScaler.fit(self.get_batch(self.uniform_sample))

    def get_projected_features(self, rows: np.ndarray) -> np.ndarray:
        return self._scale_rows(rows, self._full_scaling)[:, self.projection_mask]

    def get_standardized_features(self, rows: np.ndarray) -> np.ndarray:
        """In standard deviations, so that a rare category is as far out as a rare value."""
        return self.get_features(rows) / np.sqrt(self.variances + 0.02 * self.variances.mean() + 1e-9)

    def get_masked_features(self, rows: np.ndarray) -> np.ndarray:
        return self._scale_rows(rows, self.outlier_masked_scaling)

    def get_whitened_features(self, rows: np.ndarray) -> np.ndarray:
        """The features projected on the pool's principal axes, and partially whitened."""
        return self.get_masked_features(rows) @ self._whitening_matrix

    @cached_property
    def _whitening_matrix(self) -> np.ndarray:
        features = self.get_masked_features(self.uniform_sample[:_WHITENING_ROWS])
        axes, variances = compute_principal_axes(features - features.mean(axis=0), _WHITENING_AXES)
        return (axes * (variances + 0.01 * variances.mean() + 1e-9) ** -0.3).astype(np.float32)

    def get_adaptive_sample(self, count: int) -> np.ndarray:
        """The first `count` rows of one long adaptive draw, which favours sparse regions."""
        count = min(count, self.pool.n_rows)
        if count > len(self._adaptive_rows):
            pool, values = self.pool, self.get_values(self.uniform_sample)
            grid = AdaptiveGrid.fit(values, self.outlier_masked_scaling, pool.n_rows)
            stream, excluded_rows = make_stream(self.seed, "explore"), np.zeros(0, np.int64)
            self._adaptive_rows = draw_two_stage_sample(pool, grid, 2 * count, stream, excluded_rows).rows
            self.get_values(self._adaptive_rows)  # caches them in one read
        return self._adaptive_rows[:count]

    def get_or_find_tail_set(self) -> TailSet:
        if self._tail_set is None:
            scaling = self.scaling.apply_weights(smooth_variances(self.variances) ** -0.5)
            sample = self.get_values(self.uniform_sample)
            self._tail_set = find_tail_set(self.pool, sample, scaling, self.seed)
            self.get_values(self._tail_set.rows)  # caches them in one read
        return self._tail_set

    @cached_property
    def probe_rows(self) -> np.ndarray:
        """Uniform and then adaptive rows, on which each round's model is scored."""
        uniform = self.uniform_sample[:UNIFORM_PROBES]
        return np.append(uniform, np.setdiff1d(self.get_adaptive_sample(_ADAPTIVE_PROBES), uniform))

    def get_values(self, rows: np.ndarray) -> np.ndarray:
        """The rows' unscaled dense features."""
        if not self._caches_rows:
            return self.pool.take_rows(rows).dense
        indices = self._cache_rows(rows)
        return self._batch.dense[indices]

    def get_batch(self, rows: np.ndarray) -> FeatureBatch:
        """The rows' unscaled features. Reading from files is costly, so each row is read once."""
        if not self._caches_rows:
            return self.pool.take_rows(rows)
        indices = self._cache_rows(rows)
        return self._batch[indices]

    def take_snapshot(self, rows: np.ndarray) -> Self:
        """A copy that can train on `rows` later, on any thread, without reading the pool or this cache."""
        snapshot, rows = copy(self), np.union1d(rows, self.uniform_sample)
        snapshot._rows, snapshot._batch, snapshot._caches_rows = rows, self.get_batch(rows), True
        if self.idf_weights:
            snapshot.tfidf = copy(self.tfidf)
            snapshot.tfidf.get_batch = snapshot.get_batch
        return snapshot

    def get_duplicate_keys(self, rows: np.ndarray) -> np.ndarray:
        """Equal for rows with equal features, apart from a text's case, spacing and final punctuation."""
        if not self.projection_mask.any():
            return hash_rows(self.get_values(rows))
        keys = self._duplicate_keys  # `get_batch` may replace the attribute
        if missing := [row for row in rows.tolist() if row not in keys]:
            batch = self.get_batch(np.array(missing))
            values = batch.dense.astype(np.float64)
            for features, columns in zip(batch.sparse, batch.projection_columns, strict=True):
                if hasattr(features, "hash_texts"):
                    values[:, columns] = np.array(features.hash_texts())[:, None]
            keys.update(zip(missing, hash_rows(values[:, batch.exact_columns]).tolist(), strict=True))
        return np.array([keys[row] for row in rows.tolist()], np.uint64)

    @cached_property
    def duplicate_groups(self) -> dict[int, np.ndarray]:
        """The uniform probe rows of each large group of duplicates, by its key. The largest is first."""
        rows = self.uniform_sample[:UNIFORM_PROBES]
        row_keys = self.get_duplicate_keys(rows)
        keys, sizes = np.unique(row_keys, return_counts=True)
        large = np.argsort(-sizes, kind="stable")[: (sizes > _MIN_GROUP_RATIO * sizes.mean()).sum()]
        return {int(key): rows[row_keys == key] for key in keys[large]}

    def _cache_rows(self, rows: np.ndarray) -> np.ndarray:
        """Read those of `rows` that `_batch` lacks. Return the indices of `rows` in the new `_batch`."""
        if len(self._rows) > _MAX_CACHED_ROWS + len(rows):  # evict the candidates of earlier rounds
            required = [rows, self.uniform_sample, self._adaptive_rows, self.retained_rows]
            required += [self._tail_set.rows] if self._tail_set else []
            retained = np.isin(self._rows, np.concatenate(required))
            self._rows, self._batch = self._rows[retained], self._batch[retained]
            self._duplicate_keys = {}
        indices, is_cached = find_rows(self._rows, rows)
        missing = np.unique(rows[~is_cached])
        if len(missing):
            merged_rows = np.append(self._rows, missing)
            order = np.argsort(merged_rows)
            batch = FeatureBatch.concatenate_batches([self._batch, self.pool.take_rows(missing)])
            self._rows, self._batch = merged_rows[order], batch[order]
            indices = np.searchsorted(self._rows, rows)
        return indices

    def get_features(self, rows: np.ndarray) -> np.ndarray:
        return self._scale_rows(rows, self.scaling)

    def _scale_rows(self, rows: np.ndarray, scaling: RobustScaler) -> np.ndarray:
        if not len(rows):
            return np.zeros((0, len(scaling.source_columns)), np.float32)
        return scaling.transform(self.get_values(rows), cpu)

    @property
    def revision(self) -> tuple[int, int, bool, bool]:
        """Changes whenever `dump_state` has more to save."""
        return len(self._rows), len(self._adaptive_rows), self._densities is None, self._tail_set is None

    def dump_state(self) -> StateDict:
        """The results that are costly to compute. Rows with column groups are omitted, and read again."""
        retained = slice(0 if self._batch.column_groups else None)
        return {
            "rows": self._rows[retained],
            "values": self._batch.dense[retained],
            "adaptive_rows": self._adaptive_rows,
            "tail_set": list(self._tail_set or ()),
            "densities": self._densities.to_dict() if self._densities else None,
            "densities_device": self.densities_device,
        }

    def load_state(self, state: StateDict) -> None:
        self._tail_set = TailSet(*state["tail_set"]) if state["tail_set"] else None
        self._rows, self._batch = state["rows"], FeatureBatch(state["values"])
        self._adaptive_rows = state["adaptive_rows"]
        if densities := state["densities"]:
            self.densities_device = state["densities_device"]
            self._densities = DensityFeatures.from_dict(densities, densities["mixtures"][0]["means"].shape[1])
