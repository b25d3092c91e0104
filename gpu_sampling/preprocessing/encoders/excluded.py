"""Columns that are excluded from the features: identifiers, labels, empty and unsupported columns."""

import re

import numpy as np

from gpu_sampling.io.arrow import is_numeric, to_arrow
from gpu_sampling.io.time_format import EPOCH_RANGES
from gpu_sampling.preprocessing.column_profile import HIGH_CARDINALITY, MIN_PROFILE_ROWS, ColumnProfile
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder, ExcludedColumn

ID_REASON = "an ID"

_MAX_COUNTER_STEP = 1.1  # above 1, since rows may have been filtered out after they were numbered
_COUNTER_NAME = re.compile(
    r"(\w+ )?(invoice|order|ticket|receipt|transaction|txn|booking|seq|sequence|serial|counter)"
    r" ?(id|no|nr|num|number|code|ref)?|(\w+ )?(bill|cheque|claim|document|payment) ?(no|nr|num|number)"
)
_NUMBERING_NAME = re.compile(r".*(number|nummer|\b(no|nr|num|ref|reference))")
_QUANTITY_TOKENS = {"amount", "price", "cost", "salary", "income", "revenue", "balance", "total", "bytes"}
# Over this many blocks of rows, a counter's rate varies by less than the ratio. In a sorted measurement the
# rate is several times higher in both tails.
_N_BLOCKS, _MAX_RATE_RATIO = 16, 3
_MAX_ROWS_PER_VALUE, _MAX_VALUES_PER_ROW = 10, 32  # for a column without a counter's name
_MAX_DISPERSION = 0.7  # the squared coefficient of variation of the steps. A sorted sample's is at least 1.
_MAX_DISPLACEMENT = 0.005  # a counter may be out of order within this fraction of the rows
_LABEL_NAME = re.compile(r"(true |class )?(label|class|target)|ground truth|(is )?(anomaly|outlier|fraud)")


class RowNumberColumn(ExcludedColumn):
    """Prices are often unique, and an hour or a wear counter increments. A row number does both."""

    reason = ID_REASON

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        if profile.is_inferable and _is_monotonic_counter(profile):
            return True
        if not profile.is_inferable or not profile.has_integers:
            return False
        is_finite = np.isfinite(profile.parsed[0])
        values, rows = profile.parsed[0][is_finite].astype(np.float64), profile.rows[is_finite]
        with np.errstate(over="ignore"):
            steps = np.diff(values) / np.diff(rows)
        is_counter = bool(np.mean(steps >= 1) > 0.95 and np.median(steps) <= _MAX_COUNTER_STEP)
        n_distinct, has_counter_name = len(np.unique(values)), profile.matches_name(_COUNTER_NAME)
        if n_distinct == len(values):
            return is_counter or profile.has_key_name or has_counter_name
        if has_counter_name and profile.matches_name(_NUMBERING_NAME):  # the unsorted lines of invoices
            return n_distinct > max(HIGH_CARDINALITY, len(values) / _MAX_ROWS_PER_VALUE)
        # An `index` may restart in each file. A `store_id` that restarts is a category.
        is_entity_id = profile.has_id_name and len(profile.name_tokens) > 1
        return is_counter and profile.has_key_name and not is_entity_id


@np.errstate(over="ignore", invalid="ignore")
def _is_monotonic_counter(profile: ColumnProfile) -> bool:
    """Whether the column counts the rows, possibly with gaps or repeats, and is not a sorted measurement."""
    values, has_counter_name = profile.numbers, profile.matches_name(_COUNTER_NAME)
    if has_counter_name and profile.has_non_numeric:  # INV-1001
        values = np.array([float("0" + re.sub(r"\D", "", code)) for code in profile.non_missing.to_pylist()])
    if len(values) <= HIGH_CARDINALITY or not np.isfinite(values := values.astype(np.float64)).all():
        return False
    is_epoch = any(low <= values[0] <= high for low, high in EPOCH_RANGES)
    is_quantity = profile.has_name_token(_QUANTITY_TOKENS) and not has_counter_name
    if is_quantity or not (is_epoch or profile.has_integers or profile.has_non_numeric):
        return False
    steps, lag = abs(np.diff(values)), 1 + int(_MAX_DISPLACEMENT * len(values))
    values = values if values[0] < values[-1] else values[::-1]
    rates = np.sort(np.diff(values[np.linspace(0, len(values) - 1, _N_BLOCKS + 1).astype(np.intp)]))
    if rates[1] <= 0 or np.mean(values[lag:] >= values[:-lag]) < 0.95:
        return False
    n_distinct, has_offset = len(np.unique(values)), values[0] >= max(values[-1] / 10, 1e4)
    if has_counter_name or profile.matches_name(_NUMBERING_NAME) or (is_epoch and has_offset):
        return n_distinct > HIGH_CARDINALITY
    if rates[-2] > _MAX_RATE_RATIO * rates[1]:
        return False
    if n_distinct < len(values):
        return bool(has_offset and _MAX_ROWS_PER_VALUE * n_distinct > len(values) and not profile.has_id_name)
    distances = np.diff(profile.rows[np.isfinite(profile.parsed[0])])
    rate = steps.sum() / distances.sum()
    dispersion = np.mean(np.square(steps / rate - distances) / distances)
    return bool(has_offset or rate <= _MAX_VALUES_PER_ROW or dispersion < _MAX_DISPERSION)


class IdentifierColumn(ExcludedColumn):
    """Mostly unique codes. Codes that repeat are a category."""

    reason = ID_REASON

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        if profile.is_requested or not (profile.has_non_numeric or profile.has_integer_codes):
            return False
        is_unique = len(profile.distinct) == len(profile.sample) >= MIN_PROFILE_ROWS
        return (is_unique or len(profile.distinct) > HIGH_CARDINALITY) and profile.is_mostly_unique


class EmptyColumn(ExcludedColumn):
    reason = "empty"

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        return not len(profile.sample)


class UnsupportedColumn(ExcludedColumn):
    """A type that is not numeric, string or temporal: lists, structs or bytes."""

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        return not (profile.is_text or is_numeric(profile.sample))

    @classmethod
    def fit(cls, profile: ColumnProfile) -> ColumnEncoder:
        return ExcludedColumn(profile.name, f"of type {to_arrow(profile.sample).type}")


class LabelColumn(ExcludedColumn):
    reason = "it looks like the label"
    needs_category_counts = True

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        if not profile.is_inferable or not profile.matches_name(_LABEL_NAME):
            return False
        counts = profile.category_counts
        return len(profile.distinct if counts is None else counts.keys() - {""}) <= 2
