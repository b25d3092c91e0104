"""CSV and Parquet writers. Batches are encoded in parallel and written in order."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.io import arrow
from gpu_sampling.io.cell_format import FORMULA_START
from gpu_sampling.io.column_names import find_columns, rename_conflicts
from gpu_sampling.io.parallel import map_in_threads
from gpu_sampling.io.table import NUMERIC_METADATA, Lines

ResultColumns = Mapping[str, np.ndarray]  # the computed columns of a batch of rows, by name
type InputCells = pa.Table | pa.RecordBatch | Lines | None  # the input cells of those rows
type OutputBatch = tuple[ResultColumns, InputCells]

_SEPARATORS = ",;\t"  # a spreadsheet may split a line at any of these

# A spreadsheet may trim invisible characters, and in East Asian locales accepts full-width signs.
_FORMULA = f"^{FORMULA_START}"
_IS_FORMULA_START_BYTE = np.isin(np.arange(256), [*range(33), *b"=+-@\x7f\xc2\xe1\xe2\xe3\xef"])
_NUMBER_OR_SIGN = r"^ *[-+]?[\d.,]*([eE][-+]?\d+)?%? *$"


def join_columns(results: ResultColumns, cells: InputCells) -> pa.Table:
    columns = [_convert_result_column(np.asarray(values)) for values in results.values()]
    fields = [pa.field(name, column.type) for name, column in zip(results, columns, strict=True)]
    if cells is not None:
        inputs: pa.Table = cells.to_cells() if isinstance(cells, Lines) else cells
        columns += inputs.columns
        fields += map(pa.Field.with_name, inputs.schema, rename_conflicts(results, inputs.schema.names))
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def move_column_first(cells: InputCells, name: str) -> InputCells:
    """Lines of a text file stay unsplit if the column is first already, or absent."""
    if cells is None or not name:
        return cells
    names = (cells[:0].to_cells() if isinstance(cells, Lines) else cells).schema.names
    if not (index := find_columns([name], names)[0]):
        return cells
    order = sorted(range(len(names)), key=lambda j: j != index)
    return (cells.to_cells() if isinstance(cells, Lines) else cells).select(order)


def _convert_result_column(values: np.ndarray) -> pa.Array:
    if values.dtype.kind in "OUT":
        return arrow.to_string_array(map(str, values))
    return arrow.to_arrow(values.view(np.int8) if values.dtype == bool else values)


@dataclass(frozen=True)
class CsvWriter:
    delimiter: str = ","
    codec: str | None = None

    def write_batches(self, file: IO[bytes], batches: Iterable[OutputBatch]) -> None:
        self.write_partition(file, batches, is_first=True)

    def write_partition(self, file: IO[bytes], batches: Iterable[OutputBatch], is_first: bool) -> None:
        remaining = iter(batches)
        if is_first:
            first = next(remaining)
            remaining = chain([_make_header(*first), first], remaining)
        for content in map_in_threads(self._encode_batch, remaining):
            file.write(content)

    def concatenate_partitions(self, file: IO[bytes], partitions: Iterable[IO[bytes]]) -> None:
        for partition in partitions:
            shutil.copyfileobj(partition, file, 1 << 20)

    def _encode_batch(self, batch: OutputBatch) -> pa.Buffer:
        """Compress each batch as a separate stream, since concatenated streams form a valid file."""
        content = self._format_lines(*batch)
        if self.codec is None or not len(content):
            return content
        with pa.CompressedOutputStream(sink := pa.BufferOutputStream(), self.codec) as stream:
            stream.write(content)
        return sink.getvalue()

    def _format_lines(self, results: ResultColumns, cells: InputCells) -> pa.Buffer:
        """Arrow's CSV writer quotes all strings or none, so this quotes only the cells that need it."""
        lines = self._get_passthrough_lines(cells) if isinstance(cells, Lines) else None
        table = join_columns(results, cells if lines is None else None)
        if not len(table):
            return pa.py_buffer(b"")
        columns = list(map(_format_csv_cells, table.columns, table.schema))
        if lines is None:
            lines = _join_strings(columns.pop(), "", separator="\n")
        return pa.py_buffer(arrow.get_string_bytes(_join_strings(*columns, lines, separator=self.delimiter)))

    def _get_passthrough_lines(self, rows: Lines) -> pa.Array | None:
        """Return the source lines if no cell needs escaping or requoting, else None."""
        lines, *text_columns = rows.batch.columns
        if rows.delimiter != self.delimiter or not len(lines):
            return None
        if not _is_unambiguous_csv(arrow.get_string_bytes(lines).tobytes(), self.delimiter):
            return None
        if any(_find_formulas(cells) is not None for cells in text_columns):
            return None
        data, offsets = arrow.get_string_buffers(lines)
        if data[offsets[-1] - 1] == ord("\n") and ord("\r") not in data.take(offsets[1:] - 2):
            return lines
        return _join_strings(pc.ascii_rtrim(lines, "\r\n"), "\n")


class ParquetWriter:
    """A Parquet file has one footer, so partitions are Arrow IPC streams that one process encodes."""

    def write_batches(self, file: IO[bytes], batches: Iterable[OutputBatch]) -> None:
        self._write_tables(file, _join_batches(batches))

    def write_partition(self, file: IO[bytes], batches: Iterable[OutputBatch], is_first: bool) -> None:
        first = next(tables := _join_batches(batches))
        with pa.ipc.new_stream(file, first.schema) as writer:
            for table in chain([first], tables):
                columns = list(map(_combine_chunks, table.columns))
                writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=first.schema))

    def concatenate_partitions(self, file: IO[bytes], partitions: Iterable[IO[bytes]]) -> None:
        batches = chain.from_iterable(map(pa.ipc.open_stream, partitions))
        self._write_tables(file, (pa.Table.from_batches([batch]) for batch in batches))

    def _write_tables(self, file: IO[bytes], tables: Iterator[pa.Table]) -> None:
        import pyarrow.parquet as pq

        first = next(tables)
        schema = pa.schema([field.remove_metadata() for field in first.schema])
        non_numeric = (field for field in first.schema if not arrow.is_numeric_type(field.type))
        dictionary_columns = [field.name for field in non_numeric if field.metadata != NUMERIC_METADATA]
        with pq.ParquetWriter(file, schema, use_dictionary=dictionary_columns) as writer:
            for table in filter(len, chain([first], tables)):
                writer.write_table(table)


def _make_header(results: ResultColumns, cells: InputCells) -> OutputBatch:
    empty_results = {name: values[:0] for name, values in results.items()}
    names = join_columns(empty_results, None if cells is None else cells[:0]).column_names
    return {}, pa.Table.from_arrays([arrow.to_string_array([name]) for name in names], names)


def _join_batches(batches: Iterable[OutputBatch]) -> Iterator[pa.Table]:
    return map_in_threads(lambda batch: join_columns(*batch), batches)


def _combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _join_strings(*parts: pa.Array | str, separator: str = "") -> pa.Array:
    """Join `parts` element-wise. Null counts as an empty string."""
    arguments = [arrow.to_string_scalar(p) if isinstance(p, str) else p for p in (*parts, separator)]
    return pc.binary_join_element_wise(*arguments, null_handling="replace")


def _format_csv_cells(column: pa.ChunkedArray, field: pa.Field) -> pa.Array:
    cells = arrow.cast_to_string(_combine_chunks(column))
    if arrow.is_numeric_type(field.type):
        return cells
    if field.metadata != NUMERIC_METADATA and (is_formula := _find_formulas(cells)) is not None:
        cells = pc.if_else(is_formula, _join_strings("'", cells), cells)
    if arrow.has_any_byte(cells, f'"\r\n{_SEPARATORS}'.encode()):
        quoted = _join_strings('"', pc.replace_substring(cells, '"', '""'), '"')
        cells = pc.if_else(pc.match_substring_regex(cells, f'["\r\n{_SEPARATORS}]'), quoted, cells)
    return cells


def _is_unambiguous_csv(lines: bytes, delimiter: str) -> bool:
    """Return whether `lines` has no separator but `delimiter`, and quotes only around entire cells.

    CSV parsers disagree on a cell such as `"a,b" c`: some reject it, and some split it.
    """
    if any(other in lines for other in _SEPARATORS.replace(delimiter, "").encode()):
        return False
    if b'"' not in lines:
        return True
    data = np.frombuffer(b"\n%b\n" % lines, np.uint8)
    quotes = np.flatnonzero(data == ord('"'))
    adjacent = np.concatenate([data[quotes[::2] - 1], data[quotes[1::2] + 1]])
    return not adjacent.tobytes().translate(None, f'"\r\n{delimiter}'.encode())


def _find_formulas(cells: pa.Array) -> pa.Array | None:
    """Return a mask of the cells that a spreadsheet would run as formulas, or None if there is none."""
    data, offsets = arrow.get_string_buffers(cells)
    if not len(data) or not _IS_FORMULA_START_BYTE[data.take(offsets[:-1], mode="clip")].any():
        return None
    is_number = pc.match_substring_regex(cells, _NUMBER_OR_SIGN)
    is_formula = pc.and_not(pc.match_substring_regex(cells, _FORMULA), is_number)
    return is_formula if is_formula.true_count else None
