"""Validation of the estimators' parameters, input and sample weights, and conversion of predictions."""

import logging
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpu_sampling.backends import Backend, cpu
from gpu_sampling.backends.array_utils import has_any_true
from gpu_sampling.backends.types import Array
from gpu_sampling.execution import Block, Pool, open_pool
from gpu_sampling.execution.arguments import to_host_values
from gpu_sampling.execution.arrays import is_on_device, make_exportable
from gpu_sampling.execution.dask import cluster
from gpu_sampling.execution.dask.cluster import is_collection
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.execution.threads import get_thread_count, map_in_order
from gpu_sampling.utils.errors import InputError

log = logging.getLogger("gpu_sampling")


def open_validated_pool(estimator: Any, X: Any, *, reset: bool, min_rows: int = 1) -> Pool:
    """Open a pool on `X`, after scikit-learn's checks of its shape and column names.

    NaN and infinity are detected later, during the scans, which avoids reading the rows twice.
    """
    from sklearn.utils.validation import validate_data  # a fitted model scores without scikit-learn

    if is_collection(X):
        pool = open_pool(X, estimator.device)
        empty = X._meta if hasattr(X, "columns") else np.empty((0, pool.n_columns))
        validate_data(estimator, empty, reset=reset, skip_check_array=True)
        if pool.n_rows < min_rows:
            raise InputError(f"X must have at least {min_rows} rows; got {pool.n_rows}.")
        return pool
    # `check_array` would return such a matrix unchanged, and takes as long as fitting a small model.
    is_valid = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f" and X.size and len(X) >= min_rows
    if is_valid or hasattr(X, "to_cupy") or is_on_device(X):
        pool = open_pool(X.to_cupy() if hasattr(X, "to_cupy") else X, estimator.device)
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        return pool
    X = X.astype(np.float64).filled(np.nan) if np.ma.is_masked(X) else make_exportable(X)
    X = validate_data(estimator, X, reset=reset, ensure_all_finite=False, ensure_min_samples=min_rows)
    return open_pool(X, estimator.device)


@dataclass(frozen=True)
class SparsePool:
    """The part of the `Pool` interface that scoring needs. Its blocks stay sparse, on the host."""

    matrix: Any  # CSR
    rows_per_block: int

    def map_rows(self, function: Callable[[Block], Array]) -> Array:
        def map_block(start: int) -> np.ndarray:
            batch = FeatureBatch(self.matrix[start : start + self.rows_per_block])
            return function(Block(start, batch, cpu))

        starts = range(0, self.matrix.shape[0], self.rows_per_block)
        return np.concatenate(list(map_in_order(map_block, starts, get_thread_count())))


def validate_sparse_input(estimator: Any, X: Any, *, reset: bool) -> Any:
    """Return a validated host CSR matrix if `X` is a SciPy or CuPy sparse matrix, and otherwise None."""
    if not hasattr(X, "tocsr"):
        return None
    from scipy.sparse import csr_array, issparse
    from sklearn.utils.validation import validate_data

    X = csr_array(X if issparse(X) else X.get())
    return validate_data(estimator, X, reset=reset, accept_sparse="csr", dtype=[np.float64, np.float32])


def gather_rows(pool: Pool) -> np.ndarray:
    """Collect all rows in this process, for a solver that needs the full training set."""
    if pool.source.storage == "dask":
        if (n_values := pool.n_rows * pool.n_columns) > cluster.MAX_GATHERED_VALUES:
            raise InputError(
                f"Fitting needs all {n_values:,} values of X in this process, and at most "
                f"{cluster.MAX_GATHERED_VALUES:,} values are fetched from Dask. "
                "Fit on rows that gs.sample chooses, then predict on all of X."
            )
        log.info("Fetching all %s training rows from Dask.", f"{pool.n_rows:,}")
    return pool.take_rows(np.arange(pool.n_rows)).dense


def predict_classes(pool: Pool | SparsePool, classes: np.ndarray, score: Callable[[Block], Array]) -> Array:
    """Return `classes[1]` where `score` is above 0, and `classes[0]` elsewhere.

    String classes are returned on the host, because a GPU array cannot hold them.
    """
    if classes.dtype.kind in "biuf":
        return pool.map_rows(partial(_predict_block, classes, score))
    indices = pool.map_rows(partial(_predict_block, np.array([False, True]), score))
    if is_collection(indices):
        return indices.map_blocks(partial(_decode_classes, classes), meta=classes[:0])
    return _decode_classes(classes, indices)


def _predict_block(classes: np.ndarray, score: Callable[[Block], Array], block: Block) -> Array:
    xp = block.backend.xp
    return xp.asarray(classes)[(score(block) > 0).astype(xp.intp)]


def _decode_classes(classes: np.ndarray, indices: Array) -> np.ndarray:
    return classes[np.asarray(to_host_values(indices), np.intp)]


def compute_accuracy(y: Any, predicted: Array, weights: Any, is_labelled: Callable | None = None) -> float:
    """`weights` may be None. `is_labelled` maps labels to a mask of the rows to include."""
    if not is_collection(predicted):
        from sklearn.metrics import accuracy_score
        from sklearn.utils import check_consistent_length, column_or_1d

        y, predicted, weights = map(to_host_values, (y, predicted, weights))
        if is_labelled is not None:
            check_consistent_length(y, predicted, weights)
            y = column_or_1d(y)
            if not (mask := is_labelled(y)).any():
                raise InputError("y contains no label but -1, so there is nothing to score.")
            y, predicted = np.array(y[mask].tolist()), predicted[mask]
            weights = None if weights is None else np.asarray(weights)[mask]
        return accuracy_score(y, predicted, sample_weight=weights)
    from gpu_sampling.execution.dask.partitions import to_dask_vector

    def align_chunks(values: Any) -> Any:
        values = values if is_collection(values) else np.asarray(to_host_values(values))
        return to_dask_vector(values, predicted.chunks[0])

    labels = align_chunks(y)
    correct = labels == align_chunks(predicted)
    weights = None if weights is None else align_chunks(weights)
    if is_labelled is not None:
        weights = labels.map_blocks(is_labelled, dtype=bool) * (1.0 if weights is None else weights)
    return float(np.average(correct, weights=weights).compute())


def check_finite(X: Array, backend: Backend, model_name: str = "a Gaussian mixture") -> None:
    if has_any_true(~backend.xp.isfinite(X)):
        raise InputError(
            f"X contains NaN or infinity, which {model_name} cannot use. Impute those values, or use gs.Job."
        )


def check_integer(estimator: Any, name: str, minimum: int) -> None:
    value = getattr(estimator, name)
    if not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer, {minimum} or more; got {value!r}.")


def check_number(estimator: Any, name: str, minimum: float = 0, upper_bound: float = math.inf) -> None:
    value = getattr(estimator, name)
    if not isinstance(value, numbers.Real) or not minimum <= float(value) < upper_bound:
        limit = "" if upper_bound == math.inf else f" and below {upper_bound}"
        raise InputError(f"{name} must be a number, {minimum} or more{limit}; got {value!r}.")


def check_choice(estimator: Any, name: str, choices: Sequence[Any]) -> None:
    value = getattr(estimator, name)
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


@dataclass(frozen=True)
class RowWeights:
    """Sample weights. Scans use them divided by their mean, so their scale cannot overflow or matter."""

    host_weights: np.ndarray  # (n,)
    backend_weights: Array
    mean: float

    def slice_block(self, block: Block) -> Array:
        weights = self.host_weights if block.backend is cpu else self.backend_weights
        weights = block.backend.xp.asarray(weights[block.start : block.stop])  # a Dask worker may have a GPU
        return (weights.astype(np.float64) / self.mean).astype(block.values.dtype, copy=False)


def make_row_weights(sample_weight: Any, pool: Pool) -> RowWeights | None:
    weights = check_sample_weight(sample_weight, pool.n_rows)
    if weights is None:
        return None
    return RowWeights(weights, pool.to_scan_device(weights), float(weights.mean(dtype=np.float64)))


def check_sample_weight(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.asarray(to_host_values(sample_weight))
    if weights.shape != (n_rows,) or weights.dtype.kind not in "biuf":
        raise InputError(
            f"sample_weight must have one number per row, shape ({n_rows},); "
            f"got shape {weights.shape} and dtype {weights.dtype}."
        )
    mean = float(weights.mean(dtype=np.float64))
    if not math.isfinite(mean) or weights.min() < 0:
        raise InputError("sample_weight must be finite and not negative. Use 0 to exclude a row.")
    if mean == 0:
        raise InputError("sample_weight is zero for every row. Give at least one row a positive weight.")
    return weights
