"""The TF-IDF matrix of the pool's uniform subsample, which is encoded once for all rounds."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpu_sampling.backends.array_utils import find_rows
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.models.sparse.model import (
    SparseLinearModel,
    WeightTables,
    build_sparse_matrix,
    compute_idf_weights,
)
from gpu_sampling.preprocessing.feature_store import FeatureStore
from gpu_sampling.utils.atomic import SourcePaths
from gpu_sampling.utils.serialization import StateDict

_ENTRY = "tfidf"
_MAX_TEXT_BYTES = 1 << 23  # each takes 12 to 25 bytes in the matrix


class StoreLocation(NamedTuple):
    store: FeatureStore
    key: str
    sources: SourcePaths


class TfidfCache:
    """It holds as many of the `sample` rows as fit the budget. Other rows are encoded on each request."""

    def __init__(
        self,
        get_batch: Callable[[np.ndarray], FeatureBatch],
        sample: np.ndarray,
        location: StoreLocation | None,
    ) -> None:
        self.get_batch = get_batch
        if not (state := location and location.store.load_state(_ENTRY, location.key)):
            state = self._encode_sample(sample)
            if location:
                location.store.save_state(_ENTRY, location.key, state, location.sources)
        self.idf_weights: WeightTables = tuple(state["idf_weights"])
        self._rows, self._csr = state["rows"], tuple(state["csr"])

    def get_matrix(self, rows: np.ndarray) -> Any:
        """The rows' sparse features as a CSR matrix."""
        from scipy import sparse

        indices, is_cached = find_rows(self._rows, rows)
        cached = self._matrix[indices[is_cached]]
        if is_cached.all():
            return cached
        encoded = build_sparse_matrix(self.get_batch(rows[~is_cached]).sparse, self.idf_weights)
        return sparse.vstack([encoded, cached])[np.argsort(np.argsort(is_cached, kind="stable"))]

    def score_rows(self, rows: np.ndarray, model: SparseLinearModel) -> np.ndarray:
        """The scores of `model` without its intercept. It must have been fitted with `idf_weights`."""
        indices, is_cached = find_rows(self._rows, rows)
        uncached, scores = self.get_batch(rows[~is_cached]), np.empty(len(rows))
        scores[is_cached] = self._matrix[indices[is_cached]] @ np.concatenate(model.weights)
        scores[~is_cached] = model.score_rows(uncached.sparse, len(uncached)) - model.intercept
        return scores

    @cached_property
    def _matrix(self) -> Any:
        from scipy import sparse

        matrix = sparse.csr_array(self._csr, (len(self._rows), sum(map(len, self.idf_weights))))
        matrix.check_format()  # SciPy's products do no bounds checks
        return matrix

    def _encode_sample(self, sample: np.ndarray) -> StateDict:
        columns = self.get_batch(sample).sparse
        idf_weights = tuple(map(compute_idf_weights, columns))
        count = 1 + len(sample) * _MAX_TEXT_BYTES // (1 + sum(column.size for column in columns))
        rows = np.sort(sample[-count:])  # the sparse learner's rows are at the end
        matrix = build_sparse_matrix(self.get_batch(rows).sparse, idf_weights)
        return {"idf_weights": idf_weights, "rows": rows, "csr": (matrix.data, matrix.indices, matrix.indptr)}
