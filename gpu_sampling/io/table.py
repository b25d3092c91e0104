"""An input table: its original cells, read by row group from files or memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from gpu_sampling.execution.memmap import find_base_memmap
from gpu_sampling.execution.source import Storage, partition_rows
from gpu_sampling.io.arrow import Cells, cast_to_string, normalize_type, to_arrow
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.column_names import find_columns, has_custom_names, sanitize_names
from gpu_sampling.io.options import check_width
from gpu_sampling.io.parallel import map_in_threads, reduce_in_parallel
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.formatting import format_list

NUMERIC_METADATA = {b"gpu_sampling": b"numbers"}  # marks a string column with only numbers or missing values
INDEX_REASON = "a saved index"
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__|__null_dask_index__")
_MAX_CACHED_BYTES = 1 << 18
ROW_GROUP_BYTES = 1 << 23  # limits the rows per group if the cells are large: text or vectors


def choose_chunk_rows(width: int) -> int:
    """Return a row count that fits the CPU cache and still amortizes the overhead per column."""
    return max((1 << 20) // max(width, 1), 2048)


class RowGroup(Protocol):
    """Consecutive rows of one file or frame. Thread-safe, and cheap to pickle if backed by a file."""

    @property
    def n_rows(self) -> int: ...

    def read_chunks(self, fields: Sequence[int]) -> Iterator[list[Cells]]:
        """Yield the cells of `fields` in chunks of bounded size."""


@dataclass(frozen=True)
class Lines:
    """Rows of a text file as raw lines, which are split into cells only on demand."""

    batch: pa.RecordBatch  # the lines with their line breaks, then the non-numeric columns
    delimiter: str
    split: Callable[[pa.Array], pa.RecordBatch]

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, rows: slice) -> Lines:
        return replace(self, batch=self.batch[rows])

    def to_cells(self) -> pa.RecordBatch:
        return self.split(self.batch.column(0))

    def filter(self, mask: pa.Array) -> Lines:
        return replace(self, batch=self.batch.filter(mask))


class StoredColumn(NamedTuple):
    """The location and type of one column in a fragment."""

    name: str
    type: pa.DataType
    field: int
    parsed_field: int | None = None  # the field of the parsed values, for a string column of numbers
    n_missing: int | None = None  # set if `parsed_field` is
    exclusion_reason: str = ""  # why it is not a feature by default, if the file shows a reason
    mismatch_message: str = ""  # the error message, if the fragment lacks this column of the other files


def make_stored_columns(schema: pa.Schema, source_name: str) -> list[StoredColumn]:
    check_width(len(schema), source_name)
    index_names = (schema.pandas_metadata or {}).get("index_columns", ())
    columns = []
    for i, (name, field) in enumerate(zip(sanitize_names(schema.names), schema, strict=True)):
        reason = INDEX_REASON if field.name in index_names else ""
        columns.append(StoredColumn(name, normalize_type(field.type), i, exclusion_reason=reason))
    return columns


def has_names(columns: Sequence[StoredColumn]) -> bool:
    return has_custom_names([column.name for column in columns if not column.exclusion_reason])


@dataclass(frozen=True)
class Fragment:
    """One file or frame."""

    source_name: str
    columns: list[StoredColumn]
    has_header: bool
    row_groups: Sequence[RowGroup]
    cell_format: CellFormat
    matrix: np.ndarray | None = None  # all the cells, if they are in one array
    warnings: tuple[str, ...] = ()  # about skipped content
    allows_missing_columns: bool = False  # true for JSON and Delta, where an absent column is null


class Span(NamedTuple):
    """A row group and the index of its first row in the table."""

    start: int
    fragment: Fragment
    row_group: RowGroup


class Table:
    """The concatenated rows of some fragments."""

    def __init__(self, fragments: Sequence[Fragment], paths: Sequence[Path] = ()) -> None:
        self.paths = list(paths)
        # A job reads its queried rows twice in succession: to identify them, and to display them.
        self._last_cells: tuple[np.ndarray, pa.Table | None] = np.zeros(0), None
        first, *others = fragments
        self.fragments = [first, *(_align_columns(fragment, first) for fragment in others)]
        self.names = [column.name for column in fragments[0].columns]
        self.has_header = fragments[0].has_header
        self.spans: list[Span] = []
        self.n_rows = 0
        for fragment in self.fragments:
            for row_group in (group for group in fragment.row_groups if group.n_rows):
                self.spans.append(Span(self.n_rows, fragment, row_group))
                self.n_rows += row_group.n_rows

    @property
    def storage(self) -> Storage:
        if self.paths:
            return "files"
        return "memory" if find_base_memmap(self.fragments[0].matrix) is None else "memmap"

    @cached_property
    def excluded_columns(self) -> dict[int, str]:
        """The reason for excluding each non-data column, such as a saved index, by column index."""
        reasons = {j: INDEX_REASON for j, name in enumerate(self.names) if _INDEX_NAME.fullmatch(name)}
        for fragment in self.fragments:
            for j, column in enumerate(fragment.columns):
                if column.exclusion_reason:
                    reasons[j] = column.exclusion_reason
        return reasons

    def check_columns_present(self, indices: Sequence[int]) -> None:
        """Raise InputError if a fragment lacks one of the columns `indices`. Unused columns may differ."""
        for fragment in self.fragments:
            if missing := [fragment.columns[j] for j in indices if fragment.columns[j].mismatch_message]:
                remedy = "To exclude a file, list the other files instead of the directory. "
                remedy = f"{remedy if self.paths else ''}To exclude the columns, add "
                ignore = Option("ignore", [column.name for column in missing])
                raise InputError(f"{missing[0].mismatch_message} {remedy}", ignore, ".")

    @cached_property
    def schema(self) -> pa.Schema:
        """The schema of `take_cells` and `iter_batches`. Types that differ between fragments become text."""
        columns = zip(*(fragment.columns for fragment in self.fragments), strict=True)
        return pa.schema(map(_unify_field, columns))

    def take_cells(self, rows: np.ndarray) -> pa.Table:
        """Return the cells of `rows`, in the order given."""

        def read_span(span: Span, local_rows: np.ndarray) -> list[pa.RecordBatch]:
            fields = [column.field for column in span.fragment.columns]
            return [self._make_batch(chunk) for _, chunk in read_rows(span.row_group, fields, local_rows)]

        last_rows, cells = self._last_cells
        if cells is None or not np.array_equal(rows, last_rows):
            batches, order = self.gather_rows(rows, read_span)
            cells = pa.Table.from_batches(batches, self.schema).take(to_arrow(order))
            if self.paths and cells.nbytes <= _MAX_CACHED_BYTES:
                self._last_cells = rows.copy(), cells
        return cells

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        for _, fragment, row_group in self.spans:
            fields = [column.field for column in fragment.columns]
            yield from map(self._make_batch, row_group.read_chunks(fields))

    def iter_raw_batches(self) -> Iterator[pa.RecordBatch | Lines]:
        """Like `iter_batches`, but yield `Lines` for the row groups that are whole lines of a text file."""
        text_indices = [j for j, field in enumerate(self.schema) if field.metadata != NUMERIC_METADATA]
        for _, fragment, row_group in self.spans:
            fields = [column.field for column in fragment.columns]
            text_fields = [fields[j] for j in text_indices]
            if hasattr(row_group, "read_lines") and (lines := row_group.read_lines(fields, text_fields)):
                yield replace(lines, split=partial(self._split_lines, lines.split))
            else:
                yield from map(self._make_batch, row_group.read_chunks(fields))

    def iter_partitions(self, n_values: int) -> Iterator[Table]:
        """Yield tables of about `n_values` cells that keep their row numbers and are cheap to pickle."""
        _ = self.schema  # cached here, so that every partition has the schema of all fragments
        for _, spans in groupby(self.spans, lambda span: span.start * len(self.names) // n_values):
            partition = copy(self)
            partition.spans = list(map(_detach_span, spans))
            partition.fragments = [span.fragment for span in partition.spans]
            partition.paths = self.paths[:1]
            yield partition

    def get_head(self) -> Table:
        """Return a table that has at least the first cells of each column."""
        return self

    def reduce_spans[T](self, function: Callable[[Span], T], merge: Callable[[Iterable[T]], T]) -> T:
        """Map `function` over the spans and merge the results in order. Files are read on the cluster."""
        if not self.paths:
            return merge(map_in_threads(function, self.spans))
        return reduce_in_parallel(function, list(map(_detach_span, self.spans)), merge)

    def gather_rows[T](
        self, rows: np.ndarray, read: Callable[[Span, np.ndarray], list[T]]
    ) -> tuple[list[T], np.ndarray]:
        """Call `read` on each span's sorted subset of `rows`. Also return indices that restore the order."""
        rows_by_span, order = partition_rows(rows, [*(span.start for span in self.spans), self.n_rows])
        results = map_in_threads(lambda index: read(self.spans[index], rows_by_span[index]), rows_by_span)
        return [chunk for chunks in results for chunk in chunks], order

    def _make_batch(self, chunk: list[Cells]) -> pa.RecordBatch:
        pairs = zip(chunk, self.schema.types, strict=True)
        columns = [_cast_cells(to_arrow(cells), data_type) for cells, data_type in pairs]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)

    def _split_lines(self, split: Callable[[pa.Array], pa.RecordBatch], lines: pa.Array) -> pa.RecordBatch:
        return self._make_batch(split(lines).columns)


def _detach_span(span: Span) -> Span:
    """Drop the references to the rest of the fragment, which would be pickled with the span."""
    return span._replace(fragment=replace(span.fragment, row_groups=(), matrix=None))


def read_rows(
    row_group: RowGroup, fields: Sequence[int], rows: np.ndarray
) -> Iterator[tuple[np.ndarray, list[Cells]]]:
    """Yield chunks of the ascending `rows` of `row_group`, each as its row indices and its cells."""
    if hasattr(row_group, "take_rows"):  # random access
        yield rows, row_group.take_rows(fields, rows)
        return
    start = 0
    for chunk in row_group.read_chunks(fields):
        chunk_rows = rows[slice(*np.searchsorted(rows, (start, start + len(chunk[0]))))]
        if len(chunk_rows):
            local = chunk_rows - start
            indices = to_arrow(local)
            yield chunk_rows, [c[local] if isinstance(c, np.ndarray) else c.take(indices) for c in chunk]
        start += len(chunk[0])
        if start > rows[-1]:
            return


def describe_column_mismatch(fragment: Fragment, first: Fragment) -> str:
    """Describe how the columns of `fragment` differ from those of `first`. Return "" if they match."""
    expected, actual = ([column.name for column in part.columns] for part in (first, fragment))
    indices = find_columns(expected, actual)
    missing = [name for name, index in zip(expected, indices, strict=True) if index is None]
    extra = [actual[index] for index in sorted(set(range(len(actual))).difference(indices))]
    if not missing and not extra:
        return ""
    changes = (("lacks", missing), ("adds", extra))
    difference = " and ".join(f"{verb} {format_list(names)}" for verb, names in changes if names)
    return f"{fragment.source_name} does not have the columns of {first.source_name}: it {difference}."


def _align_columns(fragment: Fragment, first: Fragment) -> Fragment:
    """Return `fragment` with its columns in the order of `first`."""
    if message := describe_column_mismatch(fragment, first):
        raise InputError(f"{message} The parts of a pool must share their columns.")
    indices = find_columns(*([column.name for column in part.columns] for part in (first, fragment)))
    return replace(fragment, columns=[fragment.columns[index] for index in indices if index is not None])


def _unify_field(columns: Sequence[StoredColumn]) -> pa.Field:
    types = list({column.type for column in columns} - {pa.null()}) or [pa.null()]
    is_numeric = all(column.parsed_field is not None for column in columns)
    data_type = types[0] if len(types) == 1 else pa.string()
    return pa.field(columns[0].name, data_type, metadata=NUMERIC_METADATA if is_numeric else None)


def _cast_cells(cells: pa.Array, data_type: pa.DataType) -> pa.Array:
    if cells.type == data_type:
        return cells
    return cast_to_string(cells) if data_type == pa.string() else cells.cast(data_type)
