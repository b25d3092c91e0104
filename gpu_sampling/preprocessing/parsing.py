"""Writing a reader's batches to the cache: text with its parsed numbers, and typed cells unchanged."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpu_sampling.execution import progress
from gpu_sampling.io import arrow
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.column_names import sanitize_names
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.parallel import map_in_parallel, map_in_threads
from gpu_sampling.io.readers import non_data_rows
from gpu_sampling.io.readers.layout import TextTable
from gpu_sampling.io.readers.lines import IrregularLinesError, LineFile, NumericColumns
from gpu_sampling.io.readers.non_data_rows import ParsedTableView
from gpu_sampling.io.table import (
    INDEX_REASON,
    StoredColumn,
    choose_chunk_rows,
    has_names,
    make_stored_columns,
)
from gpu_sampling.preprocessing import parsed_files
from gpu_sampling.preprocessing.parsed_files import CachedBatch, FileCache, ParsedRowGroup, ParsedTable
from gpu_sampling.utils.formatting import format_list

_MAX_BATCH_BYTES = 1 << 25
_N_PROBE_ROWS = 50  # these decide which columns Arrow tries to parse directly as numbers


class _WrittenBatch(NamedTuple):
    batch: CachedBatch
    statistics: np.ndarray  # (3, n_numeric): the missing count, the non-numeric count and the sum


def parse_text(
    read: Callable[[Path, ReadOptions], Iterable[TextTable]], options: ReadOptions, cache: FileCache
) -> Iterator[ParsedTable]:
    for index, table in enumerate(read(cache.source, options)):
        writer = _TextWriter(cache, len(table.layout.header), table.layout.numeric_columns, table.cell_format)
        written = _write_byte_ranges(table, writer) or _write_sequentially(table, writer, index)
        yield _build_parsed_table(table, options, writer, written)


def parse_records(
    read: Callable[[Path, ReadOptions], Iterable[pa.RecordBatch]],
    options: ReadOptions,
    cache: FileCache,
    allows_missing_columns: bool,
) -> Iterator[ParsedTable]:
    """Start a new table wherever the schema changes."""
    for k, (schema, batches) in enumerate(groupby(read(cache.source, options), lambda batch: batch.schema)):
        columns, written = make_stored_columns(schema, str(cache.source)), []
        cached_schema = pa.schema([(str(column.field), column.type) for column in columns])
        step = choose_chunk_rows(len(schema))
        chunks = (batch[start : start + step] for batch in batches for start in range(0, len(batch), step))
        normalized = (
            pa.RecordBatch.from_arrays(list(map(arrow.normalize_array, chunk.columns)), schema=cached_schema)
            for chunk in chunks
        )
        with cache.open_writer(str(k), cached_schema) as writer:
            for index, batch in enumerate(_coalesce_batches(normalized, len(schema))):
                writer.write_batch(batch)
                written.append(CachedBatch(str(k), index, len(batch)))
        cell_format = CellFormat.from_options(options)
        parsed = ParsedTable.from_columns(columns, has_names(columns), cell_format, written)
        yield parsed._replace(allows_missing_columns=allows_missing_columns)


@dataclass(frozen=True)
class _TextWriter:
    """Writes one partition per batch. Its fields are the columns as text, then the numeric ones as floats."""

    cache: FileCache
    width: int
    numeric_columns: list[int]
    cell_format: CellFormat

    def write_cells(self, partition: str, cells: pa.RecordBatch) -> _WrittenBatch:
        return self._write_batch(CachedBatch(partition, 0, 0), arrow.drop_blank_rows(cells), {})

    def write_lines(
        self, source: LineFile, numbers: NumericColumns, byte_range: tuple[int, int]
    ) -> _WrittenBatch:
        """Unformatted numbers are parsed while the lines are split. Their text stays in the source."""
        lines = source.read_validated_lines(*byte_range)
        partition, fields = f"at-{byte_range[0]}", range(self.width)
        try:
            cells = source.split_lines(lines, fields, numbers)
        except IrregularLinesError:
            cells = source.split_lines(lines, fields)
        if arrow.find_blank_row_mask(cells).any():
            return self.write_cells(partition, source.split_lines(lines, fields))
        content, offsets = arrow.get_string_buffers(lines)
        checksum = zlib.crc32(content.data) if self.cache.entry.store.is_persistent else None
        batch = CachedBatch(partition, 0, 0, byte_range, checksum)
        return self._write_batch(batch, cells, {parsed_files.LINE_ENDS: arrow.to_arrow(offsets[1:])})

    @np.errstate(all="ignore")
    def parse_numbers(self, columns: Sequence[pa.Array]) -> tuple[list[pa.Array], np.ndarray]:
        """Return the values of the numeric columns, and their statistics as in `_WrittenBatch`."""
        arrays, statistics = [], np.zeros((3, len(self.numeric_columns)))
        parsed = self.cell_format.parse_columns([columns[j] for j in self.numeric_columns])
        for k, (values, text_indices) in enumerate(parsed):
            n_missing = np.count_nonzero(np.isnan(values)) if np.isnan(total := values.sum()) else 0
            statistics[:, k] = n_missing, len(text_indices), np.nansum(values) if n_missing else total
            values = np.ascontiguousarray(values, np.float64)
            arrays.append(pa.Array.from_buffers(pa.float64(), len(values), [None, pa.py_buffer(values)]))
        return arrays, statistics

    def _write_batch(
        self, batch: CachedBatch, cells: pa.RecordBatch, extra: dict[str, pa.Array]
    ) -> _WrittenBatch:
        numbers, statistics = self.parse_numbers(columns := cells.columns)
        fields = {str(j): array for j, array in enumerate([*columns, *numbers])} | extra
        for j in self.numeric_columns:
            if columns[j].type != pa.string():
                del fields[str(j)]
        cached = pa.RecordBatch.from_arrays(list(fields.values()), list(fields))
        self.cache.write_batch(batch.partition, cached)
        return _WrittenBatch(batch._replace(n_rows=len(cells)), statistics)


def _write_sequentially(table: TextTable, writer: _TextWriter, table_index: int) -> list[_WrittenBatch]:
    batches = enumerate(_coalesce_batches(table.batches, writer.width))
    results = map_in_threads(lambda item: writer.write_cells(f"{table_index}-{item[0]}", item[1]), batches)
    return _collect_with_progress(results)


def _write_byte_ranges(table: TextTable, writer: _TextWriter) -> list[_WrittenBatch]:
    """Parse byte ranges in parallel. Return [] unless every line is one row."""
    if table.line_file is None or not table.layout.body:
        return []
    first_rows = [line.cells for line in table.layout.body[:_N_PROBE_ROWS]]
    numbers = NumericColumns.from_rows(first_rows, writer.numeric_columns, table.cell_format)
    write_range = partial(writer.write_lines, table.line_file, numbers)
    try:
        ranges = table.line_file.compute_byte_ranges(table.layout.lines_above)
        # The last range is parsed first, since a footer is the most common irregularity.
        last, *others = _collect_with_progress(map_in_parallel(write_range, [ranges[-1], *ranges[:-1]]))
    except IrregularLinesError:
        writer.cache.entry.delete_partitions()
        return []
    return [*others, last]


def _collect_with_progress(results: Iterable[_WrittenBatch]) -> list[_WrittenBatch]:
    written, n_rows = [], 0
    for result in results:
        written.append(result)
        progress.report_progress(n_rows := n_rows + result.batch.n_rows, 0)
    return written


def _coalesce_batches(batches: Iterable[pa.RecordBatch], width: int) -> Iterator[pa.RecordBatch]:
    """Concatenate small batches up to the chunk size of a scan."""
    pending: list[pa.RecordBatch] = []
    n_rows = n_bytes = 0
    for batch in batches:
        pending.append(batch)
        n_rows, n_bytes = n_rows + len(batch), n_bytes + batch.get_total_buffer_size()
        if n_rows >= choose_chunk_rows(width) or n_bytes > _MAX_BATCH_BYTES:
            yield pa.concat_batches(pending)
            pending, n_rows, n_bytes = [], 0, 0
    if pending:
        yield pa.concat_batches(pending)


@np.errstate(all="ignore")
def _build_parsed_table(
    table: TextTable, options: ReadOptions, writer: _TextWriter, written: list[_WrittenBatch]
) -> ParsedTable:
    """Find the non-data rows and columns. The rows stay in the cache, and are skipped when it is read."""
    layout, source_name, width = table.layout, f"{writer.cache.source}{table.tab}", writer.width
    batches = [result.batch for result in written]
    numeric_index = {j: k for k, j in enumerate(layout.numeric_columns)}
    statistics = sum((result.statistics for result in written), np.zeros((3, len(numeric_index))))
    row_groups = writer.cache.make_row_groups(batches, table.line_file)
    n_rows = sum(batch.n_rows for batch in batches)
    reasons = non_data_rows.find_non_data_columns(
        layout, n_rows, lambda j: (cells for group in row_groups for (cells,) in group.read_chunks([j]))
    )
    data_columns = [j for j in range(width) if reasons.get(j, INDEX_REASON) == INDEX_REASON]
    summed = [numeric_index[j] for j in data_columns if j in numeric_index and j not in reasons]
    numeric = {j for j, k in numeric_index.items() if not statistics[1, k]}
    non_numeric = [i for i, j in enumerate(data_columns) if j not in numeric]
    complete = [i for i, j in enumerate(data_columns) if j in numeric and not statistics[0, numeric_index[j]]]
    take_rows = partial(_take_rows, row_groups, np.cumsum([0, *(batch.n_rows for batch in batches)]))
    summed_fields, sums = [width + k for k in summed], statistics[2, summed]
    view = ParsedTableView(
        source_name, n_rows, take_rows, data_columns, summed_fields, sums, non_numeric, complete
    )
    finders = [non_data_rows.find_blank_rows] if set(reasons.values()) - {"", INDEX_REASON} else []
    if summed and statistics[:2, summed].any(axis=0).all():  # otherwise every row has a number
        finders.append(non_data_rows.find_note_rows)
    excluded_rows, warnings = _find_non_data_rows(view, table, options, finders), list(table.warnings)
    if excluded_rows:
        excluded_cells = take_rows(range(width), np.array(excluded_rows))
        statistics = statistics - writer.parse_numbers(excluded_cells)[1]
        if options.skip_footer is None:
            warnings.append(_describe_excluded_rows(source_name, excluded_cells))
    columns, used = [], [j for j in range(width) if reasons.get(j) != ""]
    for name, j in zip(sanitize_names(layout.header[j] for j in used), used, strict=True):
        column = StoredColumn(name, pa.string(), j, exclusion_reason=reasons.get(j, ""))
        if (k := numeric_index.get(j)) is not None and not statistics[1, k]:
            column = column._replace(parsed_field=width + k, n_missing=int(statistics[0, k]))
        columns.append(column)
    parsed = ParsedTable.from_columns(columns, layout.has_header, table.cell_format, batches)
    line_format = (table.line_file.delimiter, width) if table.line_file else None
    parsed = parsed._replace(tab=table.tab, line_format=line_format)
    return parsed._replace(excluded_rows=excluded_rows, warnings=warnings)


def _find_non_data_rows(
    view: ParsedTableView, table: TextTable, options: ReadOptions, finders: Iterable[Callable]
) -> list[int]:
    n_rows, n_footer = len(view), options.skip_footer or 0
    rows: set[int] = set()
    if options.tidy and options.skip_footer != 0 and n_rows and view.text_fields:
        rows.update(*(find_rows(view) for find_rows in finders))
        total_rows = non_data_rows.find_total_rows(view)
        n_trailing = next(n for n in range(n_rows + 1) if n_rows - 1 - n not in rows)
        if options.skip_footer is None and n_trailing < n_rows:
            has_ragged_end = table.ragged_rows.n_trailing_rows > 0
            n_footer = non_data_rows.count_footer_rows(view, total_rows, n_trailing, has_ragged_end)
        rows.update(total_rows)
    table.ragged_rows.check_within_footer(n_footer)
    return sorted(rows.union(range(max(0, n_rows - n_footer), n_rows)))


def _take_rows(
    row_groups: list[ParsedRowGroup], offsets: np.ndarray, fields: Sequence[int], rows: np.ndarray
) -> list[pa.Array]:
    """`rows` must be ascending and not empty."""
    bounds = np.searchsorted(rows, offsets)
    chunks = (
        row_groups[i].take_rows(fields, rows[bounds[i] : bounds[i + 1]] - offsets[i])
        for i in np.flatnonzero(np.diff(bounds))
    )
    return [pa.concat_arrays(arrays) if arrays[1:] else arrays[0] for arrays in zip(*chunks, strict=True)]


def _describe_excluded_rows(source_name: str, columns: list[pa.Array]) -> str:
    rows = zip(*(cells.to_pylist() for cells in columns), strict=True)
    texts = [", ".join(filter(None, map(str.strip, row))) for row in rows]
    return f"Excluded from {source_name}, as totals or notes: {format_list(texts, 3)}."
