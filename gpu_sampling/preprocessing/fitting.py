"""Fitting a `TableEncoding`: column types are inferred from a sample, then from counts over all rows.

No step depends on how the rows are split into files or partitions.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from gpu_sampling.io.arrow import is_numeric_type
from gpu_sampling.io.cell_format import FittedReadOptions, infer_decimal_mark
from gpu_sampling.io.column_names import find_columns, require_columns
from gpu_sampling.io.concatenated_table import ConcatenatedTable
from gpu_sampling.io.options import MAX_CATEGORIES, ReadOption, ReadOptions
from gpu_sampling.io.table import Span, Table
from gpu_sampling.preprocessing.column_encoding import (
    HISTORY_KEY_REASON,
    TableEncoding,
    list_inputs,
    replace_encoders,
)
from gpu_sampling.preprocessing.column_profile import ColumnProfile
from gpu_sampling.preprocessing.column_samples import ColumnSample, sample_head_rows, sample_uniform_rows
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder, ExcludedColumn
from gpu_sampling.preprocessing.encoders.category import CategoryEncoder
from gpu_sampling.preprocessing.encoders.excluded import ID_REASON, EmptyColumn
from gpu_sampling.preprocessing.encoders.free_text import TextEncoder, has_phrases
from gpu_sampling.preprocessing.encoders.number import NumberEncoder
from gpu_sampling.preprocessing.encoders.registry import ENCODER_TYPES, ENCODERS_BY_TYPE
from gpu_sampling.preprocessing.table_source import RowGroupEncoder, match_features
from gpu_sampling.utils.errors import InputError, Option

type _Names = Sequence[str]

_VOTES = 256  # distinct cells of each column that vote on the decimal mark
_SMALL_TABLE_CELLS = 1 << 22  # in a larger table, stored numbers are not read just to count missing values


@dataclass
class ColumnCounts:
    n_missing: int | None = 0  # None if not counted
    categories: Counter[str] = field(default_factory=Counter)  # stops growing after MAX_CATEGORIES

    def add_counts(self, other: ColumnCounts) -> None:
        if self.n_missing is not None:
            self.n_missing = None if other.n_missing is None else self.n_missing + other.n_missing
        if len(self.categories) <= MAX_CATEGORIES:
            self.categories.update(other.categories)


def fit_columns(
    table: Table,
    options: ReadOptions,
    current: TableEncoding | None,
    features: _Names,
    ignore: _Names,
    entities: _Names,
    needs_text: bool = False,
) -> TableEncoding:
    """Select `features`, or else the inputs of `current` or all data columns, minus `ignore` and `entities`.

    The retained columns of `current` are not fitted again. The result is not validated, and has no history.
    With `needs_text`, columns of phrases become text if no column is free text.
    """
    names = current.names if current else table.names
    if current and current.has_header and table.has_header and table.names != names:  # it has changed since
        table = ConcatenatedTable([table], [find_columns(names, table.names)], names)
    requested = set(require_columns(features, names, Option("features")))
    ignored = set(require_columns(ignore, names, Option("ignore")))
    if current:
        default = set(require_columns(current.selected_names, names, "The job"))
    else:
        reasons = table.excluded_columns | dict.fromkeys(ignored, "ignored")
        default = set(range(len(names))).difference(reasons)
        excluded = (ExcludedColumn(name, reasons.get(j, "not asked for")) for j, name in enumerate(names))
        current = TableEncoding(tuple(excluded), table.n_rows, table.has_header, options.missing)
    selected, used = (requested or default) - ignored, set(list_inputs(current.cell_features))
    reasons = {j: "ignored" if j in ignored else "not asked for" for j in default - selected}
    reasons |= {j: HISTORY_KEY_REASON for j in selected if names[j] in entities}
    retained = replace_encoders(current.columns, [ExcludedColumn(names[j], reasons[j]) for j in reasons])
    unfitted = [j for j in sorted(selected - reasons.keys()) if names[j] not in used]
    columns = _fit_encoders(table, options, retained, unfitted, bool(requested), needs_text)
    return replace(current, columns=tuple(columns), history=None)


def adapt_options(options: ReadOptions, encoding: TableEncoding) -> ReadOptions:
    """Add the missing-value tokens and the decimal mark of the pool that `encoding` was fitted on."""
    missing = tuple(dict.fromkeys(options.missing + encoding.missing_tokens))
    marks = (column.table_decimal for column in encoding.features if isinstance(column, NumberEncoder))
    return replace(FittedReadOptions(**vars(options)), missing=missing, pool_decimal=max(marks, default=""))


def adapt_encoding(
    encoding: TableEncoding, table: Table, indices: list[int], options: ReadOptions
) -> TableEncoding:
    """Adapt a fitted encoding to the cell formats of `table`, which has its inputs at `indices`."""
    by_name = dict(zip(encoding.names, encoding.columns, strict=True))
    changed: dict[str, ColumnEncoder] = {}
    for j in require_columns(options.numeric, encoding.names, ReadOption("numeric")):
        if isinstance(column := encoding.columns[j], NumberEncoder):
            changed[column.name] = replace(column, lenient=True)
    text_columns = {
        j: changed.get(name, by_name[name])
        for name, j in zip(encoding.input_names, indices, strict=True)
        if by_name[name].adapts_to_format
        and table.schema.field(j).type == pa.string()
        and not _has_only_numbers(table, j)
    }
    samples = sample_uniform_rows(table, sample_head_rows(table, list(text_columns))) if text_columns else {}
    profiles = {j: ColumnProfile(table.names[j], *sample, table.has_header) for j, sample in samples.items()}
    # As in a file, the numeric columns of a frame of strings share the decimal mark that their cells show.
    numeric = [profile for j, profile in profiles.items() if text_columns[j].is_scalar and profile.is_text]
    voters = (profile.distinct[:_VOTES] for profile in numeric if not profile.cell_format.is_decimal_known)
    decimal = infer_decimal_mark(cell for cells in voters for cell in cells.to_pylist())
    for j, column in text_columns.items():
        if decimal and isinstance(column, NumberEncoder):
            column = replace(column, table_decimal=decimal)
        changed[column.name] = column.adapt_to_format(profiles[j], options)
    return encoding.replace_columns(list(changed.values())) if changed else encoding


def extend_categories(encoding: TableEncoding, table: Table) -> list[CategoryEncoder]:
    """Return the category encoders, with further outputs for the categories that only `table` has."""
    indices = dict(zip(encoding.input_names, match_features(encoding, table), strict=True))
    columns = {indices[c.name]: c for c in encoding.features if isinstance(c, CategoryEncoder)}
    counts = _count_table(table, list(columns), {})
    return [column.add_categories(counts[j].categories) for j, column in columns.items()]


def _fit_encoders(
    table: Table,
    options: ReadOptions,
    base: Sequence[ColumnEncoder],
    indices: list[int],
    is_requested: bool,
    needs_text: bool,
) -> list[ColumnEncoder]:
    """Return an encoder for every column: newly fitted at `indices`, and from `base` elsewhere."""
    forced = _get_forced_types(table.names, options)

    def make_profile(j: int, sample: ColumnSample) -> ColumnProfile:
        is_required = is_requested or j in forced
        return ColumnProfile(table.names[j], *sample, table.has_header, is_required, forced.get(j))

    heads = sample_head_rows(table, indices)
    pending = {j: make_profile(j, sample) for j, sample in heads.items()}
    ambiguous = {j: heads[j] for j in indices if not _is_certainly_numeric(pending[j], table, j)}
    pending |= {j: make_profile(j, sample) for j, sample in sample_uniform_rows(table, ambiguous).items()}
    columns = list(base)
    while pending:  # at most twice: a column's type is inferred again once its categories are counted
        types = {j: _infer_type(pending[j]) if j in ambiguous else NumberEncoder for j in pending}
        first_round = (j for j in pending if pending[j].category_counts is None)
        categorical = [j for j in first_round if types[j].needs_category_counts]
        profiles = {j: pending.pop(j) for j in sorted(types.keys() - categorical)}
        fitted = [types[j].fit(profile).adapt_to_format(profile, options) for j, profile in profiles.items()]
        columns = list(replace_encoders(columns, fitted))
        uncounted = {j: columns[j] for j in profiles if columns[j].width and columns[j].n_missing is None}
        for j, counts in _count_table(table, categorical, uncounted).items():
            if j in pending:
                pending[j].category_counts = counts.categories
            elif j in forced and counts.n_missing == table.n_rows:
                numeric, decimal = ReadOption("numeric"), ReadOption("decimal")
                prefix = f"The column {table.names[j]!r} in "
                raise InputError(prefix, numeric, " holds no number. Check ", decimal, ".")
            else:
                columns[j] = replace(columns[j], n_missing=counts.n_missing)
    if needs_text and not any(isinstance(column, TextEncoder) for column in columns):
        ids = {j for j, column in enumerate(columns) if column == ExcludedColumn(column.name, ID_REASON)}
        codes = {j for j, column in enumerate(columns) if isinstance(column, CategoryEncoder)} - forced.keys()
        samples = sample_head_rows(table, sorted(ids | codes))
        texts = {j: TextEncoder(table.names[j]) for j in samples if has_phrases(make_profile(j, samples[j]))}
        for j, counts in _count_table(table, [], dict(texts)).items():
            columns[j] = replace(texts[j], n_missing=counts.n_missing)
    used = set(list_inputs(column for column in columns if column.width))
    for column in (columns[j] for j in indices if is_requested or j in forced):
        if column.name not in used and column != ExcludedColumn(column.name, EmptyColumn.reason):
            problem = f"The column {column.describe_column()} cannot be a feature."
            remedy = "Derive numbers or a few categories from it, or exclude it with "
            raise InputError(f"{problem} {remedy}", Option("ignore", [column.name]), ".")
    return columns


def _has_only_numbers(table: Table, j: int) -> bool:
    columns = (fragment.columns[j] for fragment in table.fragments)
    return all(is_numeric_type(stored.type) or stored.parsed_field is not None for stored in columns)


def _is_certainly_numeric(head: ColumnProfile, table: Table, j: int) -> bool:
    """Whether no other rows could change the inferred type. An all-numeric table therefore needs no scan."""
    return _has_only_numbers(table, j) and not head.has_key_name and _infer_type(head) is NumberEncoder


def _get_forced_types(names: list[str], options: ReadOptions) -> dict[int, str]:
    numeric, categorical = ReadOption("numeric"), ReadOption("categorical")
    forced = dict.fromkeys(require_columns(options.numeric, names, numeric), NumberEncoder.column_type)
    for j in sorted(set(require_columns(options.categorical, names, categorical))):
        if j in forced:
            problem = f"The column {names[j]!r} is in both "
            raise InputError(problem, numeric, " and ", categorical, ". Choose one.")
        forced[j] = CategoryEncoder.column_type
    return forced


def _infer_type(profile: ColumnProfile) -> type[ColumnEncoder]:
    if profile.forced_type:
        return ENCODERS_BY_TYPE[profile.forced_type]
    return next(encoder_type for encoder_type in ENCODER_TYPES if encoder_type.is_applicable(profile))


def _count_table(
    table: Table, categorical: list[int], encoders: dict[int, ColumnEncoder]
) -> dict[int, ColumnCounts]:
    """In one scan, count the categories of `categorical` and the missing values of `encoders`.

    Missing values are counted by encoding, which also raises an error for any invalid cell.
    """
    if not categorical and not encoders:
        return {}
    is_small = table.n_rows * len(table.names) <= _SMALL_TABLE_CELLS
    types = (fragment.columns[j].type for fragment in table.fragments for j in encoders)
    are_numbers = all(encoder.accepts_numbers for encoder in encoders.values())
    if not categorical and not is_small and are_numbers and all(map(is_numeric_type, types)):
        return {j: ColumnCounts(None) for j in encoders}
    counted_in_parsing = [
        {
            j: ColumnCounts(fragment.columns[j].n_missing)
            for j, encoder in encoders.items()
            if encoder.accepts_numbers and fragment.columns[j].parsed_field is not None
        }
        for fragment in table.fragments
    ]
    count_span = partial(_count_span, table.names, categorical, encoders, is_small)
    return _merge_counts([*counted_in_parsing, table.reduce_spans(count_span, _merge_counts)])


def _count_span(
    names: list[str], categorical: list[int], encoders: dict[int, ColumnEncoder], is_small: bool, span: Span
) -> dict[int, ColumnCounts]:
    counts, to_encode = {j: ColumnCounts() for j in categorical}, {}
    for j, encoder in encoders.items():
        stored = span.fragment.columns[j]
        if encoder.accepts_numbers and is_numeric_type(stored.type) and not is_small:
            counts[j] = ColumnCounts(None)
        elif not encoder.accepts_numbers or stored.parsed_field is None:
            counts[j], to_encode[j] = ColumnCounts(), encoder
    columns = [*to_encode.values(), *(ColumnEncoder(names[j]) for j in categorical)]
    reader = RowGroupEncoder.from_span(span, columns, {name: j for j, name in enumerate(names)})
    for chunks in reader.iter_chunks() if columns else ():
        for j in categorical:
            counts[j].add_counts(ColumnCounts(categories=chunks[names[j]].count_categories()))
        for j, encoder in to_encode.items():
            encoded = encoder.encode_chunks(*(chunks[name] for name in encoder.input_names))
            counts[j].add_counts(ColumnCounts(int(np.count_nonzero(np.isnan(encoded[0])))))
    return counts


def _merge_counts(results: Iterable[dict[int, ColumnCounts]]) -> dict[int, ColumnCounts]:
    total: dict[int, ColumnCounts] = {}
    for result in results:
        for j, counts in result.items():
            total.setdefault(j, ColumnCounts()).add_counts(counts)
    return total
