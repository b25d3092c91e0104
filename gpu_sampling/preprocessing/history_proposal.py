"""Proposes `entity_columns` and `time_column` for a table that has a timestamp and repeating IDs."""

import re

import numpy as np
from pyarrow.types import is_timestamp

from gpu_sampling.io.column_names import find_columns
from gpu_sampling.io.table import Table
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.column_profile import LOW_CARDINALITY, ColumnProfile
from gpu_sampling.preprocessing.column_samples import HEAD_ROWS
from gpu_sampling.preprocessing.encoders.base import ExcludedColumn
from gpu_sampling.preprocessing.encoders.category import CategoryEncoder
from gpu_sampling.preprocessing.encoders.timestamp import TimestampEncoder
from gpu_sampling.utils.errors import Option

_MAX_ENTITY_COLUMNS = 3
_MIN_REPEATS = 3  # in the sample; fewer may be accidental duplicates of a unique ID
_ENTITY_NAME = re.compile(
    r"(.+ )?(account|asset|card|client|customer|cust|device|email|host|ip|machine|member|merchant|meter|node"
    r"|patient|sensor|serial|server|session|shop|station|store|terminal|user|vehicle)"
    r" ?(id|address|code|hash|key|name|no|nr|num|number)?"
)


def propose_history(table: Table, encoding: TableEncoding) -> list[Option]:
    """Return the two options, or [] if the table has no events. Only the first HEAD_ROWS rows are read."""
    pairs = zip(find_columns(encoding.names, table.names), encoding.columns, strict=True)
    columns = {j: c for j, c in pairs if j is not None and c != ExcludedColumn(c.name, "ignored")}
    dates = [j for j, column in columns.items() if isinstance(column, TimestampEncoder) and column.has_date]
    dates += [j for j in table.excluded_columns if is_timestamp(table.schema.types[j])]  # a frame's index
    if encoding.history or not dates:
        return []
    rows, cell_format = np.arange(min(table.n_rows, HEAD_ROWS)), table.fragments[0].cell_format
    cells = table.take_cells(rows)
    times = {j: cell_format.parse_categories(cells[j].combine_chunks())[1] for j in dates}
    time_index = max(dates, key=lambda j: len(np.unique(times[j])))
    entity_counts = {}
    for j, column in columns.items():
        profile = ColumnProfile(column.name, cells[j].combine_chunks(), cell_format, rows, table.has_header)
        if j in dates or not (profile.has_non_numeric or profile.has_integers):
            continue
        count = len(column.categories if isinstance(column, CategoryEncoder) else profile.distinct)
        has_codes = count > LOW_CARDINALITY and profile.compute_match_fraction(r"^\pL\S*\d$") > 0.9
        is_id = profile.has_id_name or profile.matches_name(_ENTITY_NAME) or has_codes
        if is_id and count > 1 and _has_repeats(profile, times[time_index], table.n_rows):
            entity_counts[column.name] = count
    # Beside an ID with many values, one with a few values is a category, such as `status_id`.
    names = [name for name, count in entity_counts.items() if count > LOW_CARDINALITY] or list(entity_counts)
    entity_columns = Option("entity_columns", names[:_MAX_ENTITY_COLUMNS])
    return [entity_columns, Option("time_column", table.names[time_index])] if names else []


def _has_repeats(profile: ColumnProfile, time_codes: np.ndarray, row_count: int) -> bool:
    """Whether most of `row_count` rows repeat an ID at another time, unlike the lines of one order."""
    ids, id_codes = profile.cell_format.parse_categories(profile.sample)
    is_present = np.array(ids.to_pylist())[id_codes] != ""
    events = np.unique(np.c_[id_codes, time_codes][is_present], axis=0)
    repeat_count = len(events) - len(profile.distinct)
    # While repeats are scarce, their number grows with the square of the sample size.
    return repeat_count >= _MIN_REPEATS and 2 * repeat_count * row_count >= len(events) * len(time_codes)
