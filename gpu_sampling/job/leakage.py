"""Target leakage: a column in which nearly all normal rows share one or two values, or are missing, and
positives do not. A detector that uses it passes every audit, but misses rows whose outcome is not yet known.

The check reads the encoded features, which the dataset statistics cache, and never the table's files.
"""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike

from gpu_sampling.backends.hashing import hash_rows
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.io.column_names import normalize_name
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder
from gpu_sampling.preprocessing.inputs import InputData
from gpu_sampling.training.dataset_statistics import DatasetStatistics
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.formatting import format_list

_EXEMPT_TYPES = "sparse matrix", "history"  # history features derive from columns that are checked
_SIGNIFICANCE = 1e-4  # the family-wise error rate over all columns
_SAMPLE_ROWS, _MAX_INDICATOR_VALUES = 2048, 3
_MIN_RATE_DIFFERENCE = 0.2  # between the classes, for a numeric column to be tested
_MIN_NORMAL_FRACTION, _COMMON_FRACTION = 0.005, 0.05  # of the pool, for one value
_MAX_EXCEPTION_FRACTION = 0.017  # of the pool: normal rows without a normal value
_MIN_NEGATIVES, _MAX_RARE_FRACTION = 80, 0.15
_MAX_LABEL_NOISE, _MIN_EXACT_MATCHES = 0.1, 6
# A column matches the labels if it reaches one (precision, recall, count) of the positives that it marks.
# A real but sparse measurement, such as a word's frequency, often marks half of a job's first positives.
_VARIED_MINIMA = (0.1, 0.95, 10), (0.5, 0.9, 10), (0.9, 0.8, 10), (0.97, 0.5, 12)  # for several values
_FLAG_MINIMA, _CATEGORY_MINIMA = ((0.8, 0.9, 1), (0.9, 0.8, 1)), ((0.9, 0.9, 1),)  # by the normal values


class ColumnOption(Option):
    """An argument of `Job.choose_columns` that a message names."""

    def __str__(self) -> str:
        return f"job.choose_columns({super().__str__()})"


def find_leaking_columns(
    data: InputData, statistics: DatasetStatistics, labels: Mapping[int, bool], exempt: Collection[str]
) -> list[str]:
    """The names of the feature columns, other than `exempt`, that leak `labels`."""
    rows, positive = np.array(list(labels), np.int64), np.array(list(labels.values()), bool)
    if positive.all() or not positive.any() or not (columns := _list_columns(data, statistics)):
        return []
    values = statistics.get_values(np.append(rows, statistics.uniform_sample[:_SAMPLE_ROWS]))
    is_candidate = _screen_features(values[: len(rows)], positive)
    leaking = []
    for column, features in columns:
        if column.name not in exempt and (column.width > 1 or is_candidate[features.start]):
            counts = _count_values(column, values[:, features], positive)
            if data.columns is None and counts.shape[1] - 1 <= _MAX_INDICATOR_VALUES:
                continue  # an array is already encoded, so this may be a rare category's indicator or code
            # A missing value may mean one of the classes, or an outcome that was not recorded.
            tables = counts, counts * (np.arange(counts.shape[1]) > 0)
            if min(map(_compute_p_value, tables)) * len(tables) * len(columns) < _SIGNIFICANCE:
                leaking.append(column.name)
    return leaking


def make_leakage_error(names: list[str], ignore: Option, keep: Option) -> InputError:
    """The labelling page shows this message, so it avoids technical terms."""
    noun, verb = ("column", "mirrors") if len(names) == 1 else ("columns", "mirror")
    problem = (
        f"The {noun} {format_list(names)} {verb} the labels, beyond what chance explains. If that is the "
        "outcome itself, a detector that uses it finds nothing in new rows: leave it out with "
    )
    alternative = ". If it is known before a row is labelled, use "
    return InputError(problem, ignore, alternative, keep, ". No label is lost either way.")


def _list_columns(data: InputData, statistics: DatasetStatistics) -> list[tuple[ColumnEncoder, slice]]:
    """The encoder and the features of each column that `Job.choose_columns` could ignore."""
    if data.columns is not None:
        return [
            pair for pair in data.columns.iter_output_slices() if pair[0].column_type not in _EXEMPT_TYPES
        ]
    source = statistics.pool.source
    if isinstance(data.source, FeatureBatch) or not isinstance(getattr(source, "array", None), np.ndarray):
        return []
    return [(ColumnEncoder(name), slice(j, j + 1)) for j, name in enumerate(source.column_names)]


def _screen_features(values: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Mask the features whose rate of missing values, or of the normal rows' median, depends on the class."""
    normal = np.sort(values[~positive], axis=0)  # NaN sorts last
    median = normal[(~np.isnan(normal)).sum(axis=0) // 2, np.arange(values.shape[1])]

    def compute_rates(rows: np.ndarray) -> np.ndarray:
        missing_counts = np.isnan(rows).sum(axis=0)
        median_rates = (rows == median).sum(axis=0) / np.maximum(len(rows) - missing_counts, 1)
        return np.array([median_rates, missing_counts / len(rows)])

    return (abs(compute_rates(normal) - compute_rates(values[positive])) > _MIN_RATE_DIFFERENCE).any(axis=0)


def _count_values(column: ColumnEncoder, values: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Return (3, n_values): each value's count of normal rows and of positives, and its fraction of the pool.

    `values` holds the labelled rows, then a uniform sample. Value 0 is the missing value.
    """
    if len(column.input_names) > 1 and column.width > 1:
        values = values[:, :-1]  # a timestamp's last feature depends on another column
    is_missing = np.isnan(values).any(axis=1)
    if (missing_name := f"{column.name}=(gap)") in column.output_names:
        is_missing |= values[:, column.output_names.index(missing_name)] > 0
    names = np.array(list(map(normalize_name, column.output_names)))
    if len(set(names)) < len(names):  # merge the one-hot features of categories that differ only in case
        values = values @ (names[:, None] == names)
    codes = np.where(is_missing, 0, 1 + np.unique(hash_rows(values), return_inverse=True)[1])
    labelled, sample = np.split(codes, [len(positive)])
    groups = labelled[~positive], labelled[positive], sample
    counts = np.array([np.bincount(group, minlength=codes.max() + 1) for group in groups])
    return counts / [[1], [1], [len(sample)]]


def _compute_p_value(counts: np.ndarray) -> float:
    """Fisher's exact test of the classes against the normal values, or 1 if the column is not an outcome."""
    negatives, positives, fractions = counts
    is_normal = negatives * positives.sum() > positives * negatives.sum()
    is_normal &= fractions >= _MIN_NORMAL_FRACTION
    is_normal[1 + np.argsort(-(fractions * is_normal)[1:])[2:]] = False  # keep the missing value and two more
    other_negatives, other_positives, other_fractions = counts[:, ~is_normal]
    other_counts, matches = other_negatives + other_positives, other_positives.sum()
    # A few queried negatives cannot show that much of the pool, with many values, is positive.
    is_varied = np.count_nonzero(other_positives) > 1
    is_unsupported = is_varied and negatives.sum() < _MIN_NEGATIVES
    if not matches or other_fractions.sum() > (_MAX_RARE_FRACTION if is_unsupported else 0.5):
        return 1.0
    # These describe the rule "a row without a normal value is positive". A single value that covers only
    # some of the positives, or many normal rows too, is a rare category.
    precision, recall = matches / other_counts.sum(), matches / positives.sum()
    minima: ArrayLike = _CATEGORY_MINIMA if np.count_nonzero(is_normal) > 1 else _FLAG_MINIMA
    minima = _VARIED_MINIMA if is_varied else minima
    is_exact = (
        precision == recall == 1
        and matches >= _MIN_EXACT_MATCHES
        and other_fractions.sum() < _COMMON_FRACTION
    )
    if not is_exact and not (np.array([precision, recall, matches]) >= minima).all(axis=1).any():
        return 1.0
    # Queries oversample unusual rows, so estimate the exceptions in the pool from each value's labels.
    normal_rates = np.where(other_fractions < _COMMON_FRACTION, 1 - precision, 1.0)
    np.divide(other_negatives, other_counts, out=normal_rates, where=other_counts > 0)
    if (normal_rates - _MAX_LABEL_NOISE) @ other_fractions > _MAX_EXCEPTION_FRACTION:
        return 1.0
    from scipy.stats import hypergeom

    return float(hypergeom.sf(matches - 1, counts[:2].sum(), positives.sum(), other_counts.sum()))
