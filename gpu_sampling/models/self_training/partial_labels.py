"""Labels in which −1 marks an unlabelled row."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from gpu_sampling.execution.arguments import to_host_values
from gpu_sampling.execution.dask.cluster import is_collection
from gpu_sampling.utils.errors import InputError

UNLABELLED = -1

_CHUNK_ROWS = 1 << 18


class PartialLabels(NamedTuple):
    indices: np.ndarray  # of the labelled rows, ascending
    values: np.ndarray


class Transduction(NamedTuple):
    """The rows used in a fit, with their true labels or pseudo-labels."""

    n_rows: int  # of the pool
    class_labels: np.ndarray  # the negative class's label, then the positive class's
    indices: np.ndarray
    classes: np.ndarray  # 0 or 1
    row_weights: np.ndarray
    labelled_round: np.ndarray

    def get_labels(self) -> np.ndarray:
        dtype = np.result_type(self.class_labels, int) if self.class_labels.dtype.kind in "biuf" else object
        return self._scatter_values(self.class_labels[self.classes], UNLABELLED, dtype)

    def get_weights(self) -> np.ndarray:
        return self._scatter_values(self.row_weights, 0, float)

    def get_rounds(self) -> np.ndarray:
        return self._scatter_values(self.labelled_round, -1, int)

    def _scatter_values(self, values: np.ndarray, fill_value: int, dtype: Any) -> np.ndarray:
        result = np.full(self.n_rows, fill_value, dtype)
        result[self.indices] = values
        return result


def read_labels(y: Any, n_rows: int) -> PartialLabels:
    if y is None:
        raise InputError("Self-training requires y to be passed, but the target y is None.")
    if is_collection(y):
        from gpu_sampling.execution.dask.partitions import map_vector

        sizes, chunks = zip(*map_vector(y, _extract_labels), strict=True)
    else:
        y = to_host_values(y)
        y = y if isinstance(y, np.ndarray) and y.ndim == 1 else column_or_1d(y, warn=True)
        slices = np.split(y, range(_CHUNK_ROWS, len(y), _CHUNK_ROWS))
        sizes, chunks = zip(*map(_extract_labels, slices), strict=True)
    *starts, n_labels = accumulate(sizes, initial=0)
    if n_labels != n_rows:
        raise InputError(f"y must have one label per row of X, {n_rows}, with -1 for none; got {n_labels}.")
    indices = np.concatenate([start + chunk.indices for start, chunk in zip(starts, chunks, strict=True)])
    return PartialLabels(indices, np.concatenate([chunk.values for chunk in chunks]))


def is_labelled(y: np.ndarray) -> np.ndarray:
    # In a string array, NumPy has converted the sentinel value to a string too.
    sentinels: Any = {"U": ["-1"], "O": ["-1", UNLABELLED]}.get(y.dtype.kind, [UNLABELLED])
    return np.logical_and.reduce([y != sentinel for sentinel in sentinels])


def _extract_labels(y: np.ndarray) -> tuple[int, PartialLabels]:
    indices = np.flatnonzero(is_labelled(y))
    values = y[indices]
    if values.dtype == object and all(isinstance(value, int | np.integer | np.bool_) for value in values):
        values = np.array(values.tolist(), None if len(values) else int)
    return len(y), PartialLabels(indices, values)


def infer_class_labels(labels: PartialLabels, n_rows: int) -> np.ndarray:
    """Return the negative label, then the positive: 1 or True if the other is 0, or else the minority."""
    values = labels.values
    if values.dtype.kind not in "biuU" and len(values):
        try:
            check_classification_targets(check_array(values, ensure_2d=False, dtype=None, input_name="y"))
        except (TypeError, ValueError) as error:
            raise InputError(f"y must have two class labels, and -1 where there is none: {error}") from error
    classes, counts = np.unique(values, return_counts=True)
    if len(classes) > 2:
        raise InputError(f"Only binary classification is supported. y has {len(classes)} classes besides -1.")
    if classes.tolist() == [1] and len(values) < n_rows:
        raise InputError(
            "y contains only -1 and +1, but here -1 means unlabelled, so there is only one class. "
            "If -1 marks your normal rows, label them 0 and keep -1 for the unlabelled rows."
        )
    if len(classes) < 2:
        actual = f"only one class, {classes.tolist()[0]!r}" if len(classes) else "no label but -1"
        raise InputError(f"y contains {actual}, and self-training needs both classes. Label more rows.")
    return classes if classes.tolist() == [0, 1] or counts[0] >= counts[1] else classes[::-1]
