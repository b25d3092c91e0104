"""A text file with one row per line, split into byte ranges that threads or workers parse independently.

A split point is known to be a row boundary only if the preceding range holds complete rows. Anything else
raises `IrregularLinesError`, and the caller falls back to the sequential reader, which can report the error.
"""

from __future__ import annotations

import codecs
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpu_sampling.io.arrow import get_string_bytes, to_string_array
from gpu_sampling.io.cell_format import MISSING_TOKENS, NUMBER_PATTERN, NUMERIC_MISSING_TOKENS, CellFormat
from gpu_sampling.io.options import MAX_CELL_BYTES
from gpu_sampling.io.readers.files import translate_read_errors
from gpu_sampling.io.table import choose_chunk_rows
from gpu_sampling.utils.atomic import get_file_version
from gpu_sampling.utils.errors import InputError

_MIN_FILE_BYTES = 1 << 20  # smaller files are parsed sequentially, with all cells cached
_MAX_RANGE_BYTES = 1 << 25
_TILE_BYTES = 1 << 19
_LF, _CR = b"\n\r"


class IrregularLinesError(Exception):
    """A line is not exactly one row of UTF-8 text with the table's number of cells."""


@dataclass(frozen=True)
class NumericColumns:
    """The columns that Arrow's CSV parser can convert to floats directly, judging by the first rows."""

    fields: Sequence[int] = ()
    decimal: str = "."
    null_values: Sequence[str] = ()

    @classmethod
    def from_rows(
        cls, rows: Sequence[list[str]], numeric: Iterable[int], cell_format: CellFormat
    ) -> NumericColumns:
        match_numeral = re.compile(rf"[-+]?(?=.?\d)\d*[{cell_format.decimal}]?\d*([eE][-+]?\d+)?").fullmatch
        fields, seen = [], set()
        for j in numeric:
            non_numeric = [row[j] for row in rows if not match_numeral(row[j])]
            if len(non_numeric) < len(rows) and not any(map(NUMBER_PATTERN.fullmatch, non_numeric)):
                fields.append(j)
                seen.update(non_numeric)
        # Arrow compares every cell with `null_values`, which costs 10% more if one starts like a number.
        tokens = [t for t in MISSING_TOKENS + NUMERIC_MISSING_TOKENS if t[:1] not in ("-", ".") or t in seen]
        tokens += cell_format.missing_tokens
        variants = {variant for token in tokens for variant in (token, token.upper(), token.title())}
        return cls(fields, cell_format.decimal, sorted(variants))


@dataclass(frozen=True)
class LineFile:
    path: Path
    version: Sequence[int]  # size and modification time
    delimiter: str
    width: int

    @property
    def is_large(self) -> bool:
        return self.version[0] >= _MIN_FILE_BYTES

    def compute_byte_ranges(self, lines_above: int) -> list[tuple[int, int]]:
        """Return (start, stop) byte ranges of about one chunk each, covering the rows after `lines_above`."""
        size = self.version[0]
        with self.path.open("rb") as file:
            if file.read(3) != codecs.BOM_UTF8:
                file.seek(0)
            for _ in range(lines_above):
                _find_line_ends(file.readline(MAX_CELL_BYTES))
            boundaries, head = [file.tell()], file.read(1 << 16)
            line_bytes = len(head) // max(head.count(b"\n"), 1)
            step = min(choose_chunk_rows(self.width) * line_bytes, _MAX_RANGE_BYTES)
            while boundaries[-1] + step < size:
                file.seek(boundaries[-1] + step)
                _find_line_ends(file.readline(MAX_CELL_BYTES))
                boundaries.append(file.tell())
        return [(start, stop) for start, stop in pairwise([*boundaries, size]) if start < stop]

    def read_validated_lines(self, start: int, stop: int) -> pa.Array:
        """Read and validate a range's lines, with line breaks. `split_lines` checks their cell counts."""
        content = self._map_range(start, stop)
        lines = _make_line_array(content, _find_line_ends(content))
        if np.frombuffer(content, np.uint8).max() > 127:
            try:
                lines.validate(full=True)
            except pa.ArrowInvalid:
                raise IrregularLinesError from None
            if pc.starts_with(lines, "\ufeff").true_count:  # Arrow would drop it from a range's first line
                raise IrregularLinesError
        if '"' in (last := lines[-1].as_py()):  # an unclosed quote would merge the two copies
            self.split_lines(to_string_array([last.rstrip("\r\n") + "\n"] * 2), [0])
        return lines

    def map_lines(self, start: int, stop: int, ends: np.ndarray, checksum: int | None) -> pa.Array:
        """Lazily map the lines of a range that was validated earlier.

        `checksum` is the range's CRC-32. If it matches, a changed modification time is accepted.
        """
        return _make_line_array(self._map_range(start, stop, checksum), ends)

    def split_lines(
        self, lines: pa.Array, fields: Iterable[int], numbers: NumericColumns | None = None
    ) -> pa.RecordBatch:
        """Parse `fields` as strings and `numbers.fields` as floats, or raise `IrregularLinesError`."""
        numbers = numbers or NumericColumns()
        types = {str(j): pa.string() for j in fields} | {str(j): pa.float64() for j in numbers.fields}
        if not len(lines):
            columns = [pa.nulls(0, data_type) for data_type in types.values()]
            return pa.RecordBatch.from_arrays(columns, list(types))
        names, content = list(map(str, range(self.width))), pa.py_buffer(get_string_bytes(lines))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=numbers.null_values,
                    decimal_point=numbers.decimal,
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            raise IrregularLinesError from None
        if len(table) != len(lines):
            raise IrregularLinesError
        return table.combine_chunks().to_batches()[0]

    def _map_range(self, start: int, stop: int, checksum: int | None = None) -> pa.Buffer:
        """Map the file anew each time, so that pages already read do not count as resident memory."""
        with translate_read_errors(self.path, "text"), pa.memory_map(str(self.path)) as file:
            if file.size() == self.version[0]:
                file.seek(start)
                content = file.read_buffer(stop - start)
                if get_file_version(self.path)[1] == self.version[1] or zlib.crc32(content) == checksum:
                    return content
        raise InputError(f"{self.path} changed while it was being read. Run the command again.")


def _find_line_ends(content: bytes | pa.Buffer) -> np.ndarray:
    """Return the offset after each line break, and the end of an unterminated last line."""
    data = np.frombuffer(content, np.uint8)
    # One scan finds both CR and LF, in tiles that fit the CPU cache.
    tiles = ((start, data[start : start + _TILE_BYTES]) for start in range(0, len(data) + 1, _TILE_BYTES))
    matches = ((start + (hits := np.flatnonzero(tile <= _CR)), tile[hits]) for start, tile in tiles)
    controls, codes = map(np.concatenate, zip(*matches, strict=True))
    after_returns, ends = controls[codes == _CR] + 1, controls[codes == _LF] + 1
    if len(data) and data[-1] != _LF:
        ends = np.append(ends, len(data))
    has_bare_return = (data.take(after_returns, mode="clip") != _LF).any()
    if has_bare_return or (np.diff(ends, prepend=0) >= MAX_CELL_BYTES).any():
        raise IrregularLinesError
    return ends


def _make_line_array(content: pa.Buffer, ends: np.ndarray) -> pa.Array:
    offsets = np.concatenate([[0], ends], dtype=np.int32)
    return pa.Array.from_buffers(pa.string(), len(ends), [None, pa.py_buffer(offsets), content])
