"""Reader for CSV, TSV and other delimited text, as batches of string cells."""

from __future__ import annotations

import codecs
import csv
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from gpu_sampling.io.arrow import drop_blank_rows, to_string_array
from gpu_sampling.io.cell_format import NUMBER_PATTERN, CellFormat, detect_format
from gpu_sampling.io.options import MAX_CELL_BYTES, ReadOption, ReadOptions
from gpu_sampling.io.readers import aligned, files
from gpu_sampling.io.readers.layout import (
    FOOTER_ROWS,
    HEAD_ROWS,
    TYPE_SAMPLE_ROWS,
    Layout,
    Line,
    RaggedRows,
    TextTable,
    find_layout,
    infer_column_count,
    number_lines,
)
from gpu_sampling.io.readers.lines import LineFile
from gpu_sampling.utils.atomic import get_file_version
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import quote_text
from gpu_sampling.utils.object_storage import ObjectPath
from gpu_sampling.utils.temporary import make_temporary_directory

DELIMITERS = "\t;|,"  # the comma is last, since it may be the decimal mark
_HEAD_CHARACTERS = 1 << 17
_WORD_CHARACTER = re.compile(r"\w")
_NON_PUNCTUATION = bytes(range(256)).translate(None, f"{DELIMITERS}.\n".encode())
_BARE_QUOTE = re.compile(r'(^|\t)"(?:[^"\t]|"")*+" *[^\s"]')  # text continues after a closing quote


class _Dialect(NamedTuple):
    delimiter: str
    # Splits lines into rows, if Arrow cannot. The file is then rewritten in a form that Arrow can parse.
    split: Callable[[Iterable[str]], Iterable[list[str]]] | None = None


class _Structure(NamedTuple):
    dialect: _Dialect
    layout: Layout
    cell_format: CellFormat


def read_delimited(path: Path, options: ReadOptions) -> list[TextTable]:
    with files.translate_read_errors(path, "text"):
        options = _apply_byte_order_mark(path, options)
        dialect, layout, cell_format = _inspect_head(_read_head(path, options), options, str(path))
    ragged_rows = RaggedRows()
    batches = _iter_batches(path, layout, dialect, options, ragged_rows)
    table = TextTable(layout, cell_format, batches, ragged_rows)
    line_file = LineFile(path.absolute(), get_file_version(path)[:2], dialect.delimiter, len(layout.header))
    is_mappable = line_file.is_large and _is_utf8(options.encoding) and not dialect.split
    is_mappable &= not isinstance(path, ObjectPath)  # its download is deleted after parsing
    return [table._replace(line_file=line_file) if is_mappable and not files.read_signature(path) else table]


def split_lines(text: list[str], delimiter: str, lines_above: int = 0, strict: bool = False) -> list[Line]:
    """Split `text` into its non-blank rows. Unlike Arrow's reader, this allows rows of unequal length."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
    if '"' not in "".join(text):  # fast path
        return number_lines(([*map(str.strip, line.split(delimiter))] for line in text), lines_above)
    reader, lines, first = csv.reader(text, delimiter=delimiter, strict=strict), [], 1
    strip_cell = _unquote_cell if any(' "' in line for line in text) else str.strip
    for sheet_row, row in enumerate(reader, lines_above + 1):
        if any(cells := list(map(strip_cell, row))):
            lines.append(Line(lines_above + first, lines_above + reader.line_num, cells, sheet_row))
        first = reader.line_num + 1
    return lines


def _inspect_head(head: list[str], options: ReadOptions, source_name: str) -> _Structure:
    """Like `_detect_structure`, but split only a few lines if the others cannot change the result."""
    if len(head) > 3 * TYPE_SAMPLE_ROWS:
        sample = head[:TYPE_SAMPLE_ROWS] + head[len(head) // 2 :][:TYPE_SAMPLE_ROWS]  # as in `find_layout`
        with suppress(InputError):
            structure = _detect_structure(sample, options, source_name)
            if structure.layout.has_plain_header and _is_uniform(head, *structure):
                return structure
    return _detect_structure(head, options, source_name)


def _detect_structure(head: list[str], options: ReadOptions, source_name: str) -> _Structure:
    n_comments = len(list(takewhile(re.compile(r"#[#\s]").match, head)))  # the last may be the header
    n_skipped = max(0, n_comments - 1) if options.skip_rows is None else options.skip_rows
    dialect, lines = _sniff_dialect(head[n_skipped:], n_skipped, options)
    layout = find_layout(lines, options, source_name)
    cell_format = detect_format(layout.numeric_cells, dialect.delimiter, options, source_name)
    return _Structure(dialect, layout, cell_format)


def _is_uniform(head: list[str], dialect: _Dialect, layout: Layout, cell_format: CellFormat) -> bool:
    """Return whether each line is one non-blank row of the table, and no number has another decimal mark."""
    delimiter, width, text = dialect.delimiter, len(layout.header), "".join(head)
    is_unambiguous = set(DELIMITERS).intersection(head[0]) == {delimiter}
    if dialect.split or not is_unambiguous or not all(map(_WORD_CHARACTER.search, head)):
        return False
    # Lines are reduced to their punctuation, so few are distinct. A quoted cell becomes "..": not a number.
    text = re.sub(rf'"(?<![^{delimiter}\n]")[^"\n]*"(?![^{delimiter}\n])', "..", text).removesuffix("\n")
    header, *lines = text.encode().translate(None, _NON_PUNCTUATION).decode().split("\n")
    rows = [line.split(delimiter) for line in {*lines}]
    marks = {"", cell_format.decimal} if cell_format.is_decimal_known else {""}
    if '"' in text or any(len(cells) != width for cells in (header.split(delimiter), *rows)):
        return False
    return all(cells[j] in marks for cells in rows for j in layout.numeric_columns)


def _sniff_dialect(text: list[str], lines_above: int, options: ReadOptions) -> tuple[_Dialect, list[Line]]:
    delimiter = options.delimiter or _find_delimiter(text)
    if delimiter == "\t" and options.tidy and _has_bare_quotes(text):
        cells = ([cell.strip() for cell in _split_on_tabs(line)] for line in text)
        return _Dialect("\t", partial(map, _split_on_tabs)), number_lines(cells, lines_above)
    lines = split_lines(text, delimiter or ",", lines_above)
    may_be_aligned = delimiter in (" ", "") and all(line.first == line.last for line in lines)
    if not may_be_aligned or not (detected := aligned.detect_aligned_columns(text)):
        return _pad_rows(lines, delimiter or ",")
    rows, split = detected
    aligned_lines, delimited_lines = number_lines(rows, lines_above), split_lines(text, " ", lines_above)
    if delimiter == " " and len({len(line.cells) for line in delimited_lines}) == 1 and text[-1][0] != " ":
        return _Dialect(" "), delimited_lines  # two spaces enclose a missing value
    if [line.cells for line in delimited_lines[1:]] == [line.cells for line in aligned_lines[1:]]:
        return _Dialect(" "), aligned_lines
    return _Dialect("\t", partial(map, split)), aligned_lines


def _apply_byte_order_mark(path: Path, options: ReadOptions) -> ReadOptions:
    """Switch from the default encoding to UTF-16 if the file has its BOM, which is invalid in UTF-8."""
    with files.open_bytes(path) as file:
        has_bom = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return replace(options, encoding="utf-16") if has_bom and options.encoding == "utf-8" else options


def _pad_rows(lines: list[Line], delimiter: str) -> tuple[_Dialect, list[Line]]:
    """If notes beside the table make a few rows longer, pad the other rows with empty cells.

    An empty cell must precede the notes, which rules out a stray delimiter. Alternatively the first rows must
    all be long, with no name in the header: Excel saves a note that way, in blocks of sixteen rows.
    """
    width = infer_column_count(lines) if lines else 0
    long_rows = [line.cells for line in lines if len(line.cells) > width]
    if width < 2 or not any(any(cells[width:]) for cells in long_rows):
        return _Dialect(delimiter), lines
    max_width = max(map(len, long_rows))
    is_block = all(len(line.cells) == max_width for line in lines[:3]) and not lines[0].cells[width]
    if not is_block and any(cells[width] for cells in long_rows):
        return _Dialect(delimiter), lines

    def pad_row(cells: list[str]) -> list[str]:
        if len(cells) < width or "".join(cells[width : width + 1]).strip():
            return cells
        return cells + [""] * (max_width - len(cells))

    def split_and_pad(text: Iterable[str]) -> Iterable[list[str]]:
        return map(pad_row, csv.reader(text, delimiter=delimiter, strict=True))

    return _Dialect(delimiter, split_and_pad), [line._replace(cells=pad_row(line.cells)) for line in lines]


def _has_bare_quotes(text: list[str]) -> bool:
    """Return whether quotes are literal, as in `"Stop" he said`. Parsed as quoting, they would merge rows."""
    is_regular = len({line.count("\t") for line in text if line.strip()}) == 1
    return is_regular and any(map(_BARE_QUOTE.search, text))


def _split_on_tabs(line: str) -> list[str]:
    return line.rstrip("\r\n").split("\t")


def _find_delimiter(text: list[str]) -> str:
    """Return the delimiter that gives the most lines in rows of equal width, or "" if there is none."""
    text = text[:100]
    # In a single column of sentences, semicolons are punctuation.
    is_prose = ";" not in "".join(text[:1]) and not re.search(";(?! [a-z])", "".join(text))

    def count_regular_lines(delimiter: str) -> int:
        lines = split_lines(text, delimiter) if any(delimiter in line for line in text) else []
        width = infer_column_count(lines) if lines else 0
        return sum(line.last - line.first + 1 for line in lines if len(line.cells) == width > 1)

    counts = [0 if is_prose and mark == ";" else count_regular_lines(mark) for mark in DELIMITERS]
    if any(counts):
        return DELIMITERS[counts.index(max(counts))]
    lower_lines = text[len(text) // 2 :]
    tokens = [token for line in lower_lines if line.strip() for token in line.rstrip().split(" ")]
    return " " if len(tokens) > len(lower_lines) and all(map(NUMBER_PATTERN.fullmatch, tokens)) else ""


def _unquote_cell(cell: str) -> str:
    """The CSV parser keeps the quotes of a cell that starts with a space."""
    cell = cell.strip()
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


@contextmanager
def _copy_as_utf8(path: Path, encoding: str, dialect: _Dialect) -> Iterator[Path]:
    """Arrow's `encoding=` calls Python from its read-ahead thread. With pyarrow 27, a process that left a
    large file half read, as it does after any InputError, hung or aborted at exit in 8 of 8 runs."""
    with make_temporary_directory() as directory:
        with (
            files.open_text(path, encoding, newline="") as source,
            (copy := Path(directory, "utf-8.csv")).open("w", encoding="utf-8", newline="") as target,
        ):
            if dialect.split:
                rows = dialect.split(line.lstrip("\ufeff") for line in source)
                csv.writer(target, delimiter=dialect.delimiter).writerows(rows)
            else:
                shutil.copyfileobj(source, target)
        yield copy


def _read_head(path: Path, options: ReadOptions) -> list[str]:
    """Read the first `HEAD_ROWS` lines, or fewer if they are long."""
    lines: list[str] = []
    n_skipped, size = (options.skip_rows or 0) + options.skip_after_header, 0
    with files.open_text(path, options.encoding) as file:
        while line := file.readline(MAX_CELL_BYTES):
            if len(line) == MAX_CELL_BYTES:
                raise _make_row_length_error(path)
            lines.append(line if lines else line.removeprefix("\ufeff"))
            size += len(line)
            if len(lines) > n_skipped + (HEAD_ROWS if size < _HEAD_CHARACTERS else 40):
                break
    if lines and lines[0].count("\0") > len(lines[0]) // 4:
        raise files.make_decoding_error(path, options.encoding)
    return lines


def _iter_batches(
    path: Path, layout: Layout, dialect: _Dialect, options: ReadOptions, ragged_rows: RaggedRows
) -> Iterator[pa.RecordBatch]:
    """Yield the rows below the header. Ragged rows come last, padded or truncated to the table's width."""
    max_rows = options.skip_footer
    if max_rows is None:
        max_rows = FOOTER_ROWS if options.tidy else 0
    names = [str(i) for i in range(len(layout.header))]
    handler = _RaggedRowHandler(dialect.delimiter, max_rows)
    n_below, n_rows, last_cell = 0, 0, ""
    with files.translate_read_errors(path, "text"):
        try:
            for batch in filter(len, _read_batches(path, layout, handler, options.encoding, dialect)):
                if handler.rows:
                    start = max(0, handler.get_first_row_index(layout) - n_rows)
                    n_below += len(drop_blank_rows(batch[start:]))
                if n_below > max_rows:
                    raise handler.make_error(path)
                n_rows, last_cell = n_rows + len(batch), batch.column(len(names) - 1)[-1].as_py()
                yield batch
        except pa.ArrowInvalid as error:
            if handler.rows:
                raise handler.make_error(path) from error
            if "straddl" in str(error):  # Arrow's message for a row longer than `block_size`
                raise _make_row_length_error(path) from error
            raise
    if _has_unclosed_quote(path, options.encoding, last_cell, dialect.delimiter, len(names)):
        raise InputError(
            f"In {path}, the quote before {quote_text(last_cell)} is never closed. Close or remove it."
        )
    if handler.rows:
        ragged_rows.n_trailing_rows, ragged_rows.error = n_below + len(handler.rows), handler.make_error(path)
        if options.skip_footer is None and any("\n" in row.text.strip() for row in handler.rows):
            raise ragged_rows.error  # an unclosed quote may have merged rows
        rows = (_fit_row_to_width(row.text, dialect.delimiter, len(names)) for row in handler.rows)
        yield pa.RecordBatch.from_arrays(list(map(to_string_array, zip(*rows, strict=True))), names)


def _fit_row_to_width(line: str, delimiter: str, width: int) -> list[str]:
    """A row with no number stays one cell, since a note may contain the delimiter."""
    cells = next(csv.reader([" ".join(line.splitlines())], delimiter=delimiter))
    if not any(NUMBER_PATTERN.fullmatch(cell.strip()) for cell in cells[:width]) or cells[0] == "#":
        cells = [delimiter.replace("\t", " ").join(cells)]
    return (cells + [""] * width)[:width] if any(map(str.strip, cells[:width])) else ["-"] * width


def _read_batches(
    path: Path, layout: Layout, handler: _RaggedRowHandler, encoding: str, dialect: _Dialect
) -> Iterator[pa.RecordBatch]:
    """Arrow reads a regular UTF-8 file directly. `handler` is used only on a decoded copy, because Arrow
    prints a traceback for a ragged row that is not valid UTF-8."""
    if not layout.body:
        return
    n_yielded = 0
    if _is_utf8(encoding) and files.read_signature(path) not in (".xz", ".zip") and not dialect.split:
        with suppress(pa.ArrowInvalid):
            for batch in _open_reader(path, layout, handler.delimiter, None):
                _check_utf8(batch)
                n_yielded += len(batch)
                yield batch
            return
    with _copy_as_utf8(path, encoding, dialect) as copy:
        for batch in _open_reader(copy, layout, handler.delimiter, handler):
            yield batch.slice(min(n_yielded, len(batch)))
            n_yielded = max(0, n_yielded - len(batch))


def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name == "utf-8"


def _open_reader(path: Path, layout: Layout, delimiter: str, handler: _RaggedRowHandler | None) -> Any:
    """Read every cell as a string: a type inferred from the first rows can be wrong for later ones."""
    names = [str(i) for i in range(len(layout.header))]
    return pyarrow.csv.open_csv(
        files.open_bytes(path),
        # With threads, Arrow does not report a ragged row's number.
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=MAX_CELL_BYTES, skip_rows=layout.lines_above, column_names=names
        ),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=handler),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )


def _has_unclosed_quote(path: Path, encoding: str, last_cell: str, delimiter: str, width: int) -> bool:
    """Arrow reads the rest of the file into one cell if a quote in the last column is never closed."""
    lines = [line for line in last_cell.splitlines()[1:] if line.strip()]
    if not lines or not all(line.count(delimiter) >= width - 1 and line.strip(delimiter) for line in lines):
        return False
    # The cell resembles rows, so look for it between two quotes.
    with files.open_text(path, encoding) as file:
        tail = "".join(deque(filter(str.strip, file), len(lines) + FOOTER_ROWS))
    return '"{}"'.format("".join(last_cell.replace('"', '""').split())) not in "".join(tail.split())


def _check_utf8(batch: pa.RecordBatch) -> None:
    """Replaces the reader's `check_utf8`, which runs per cell and takes a third of the parsing time."""
    for cells in batch.columns:
        if not bytes(cells.buffers()[2] or b"").isascii():
            cells.validate(full=True)


class _RaggedRowHandler:
    """Arrow's `invalid_row_handler`: skips blank rows, and collects up to `max_rows` other ragged rows."""

    def __init__(self, delimiter: str, max_rows: int) -> None:
        self.delimiter, self.max_rows = delimiter, max_rows
        self.rows: list[pyarrow.csv.InvalidRow] = []
        self.n_blanks_before = 0

    def __call__(self, row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.replace(self.delimiter, "").strip('"\x1a').strip():
            if not self.rows:
                self.n_blanks_before += 1
            return "skip"
        self.rows.append(row)
        return "skip" if len(self.rows) <= self.max_rows else "error"

    def get_first_row_index(self, layout: Layout) -> int:
        return self.rows[0].number - 1 - layout.lines_above - self.n_blanks_before

    def make_error(self, path: Path) -> InputError:
        row = self.rows[0]
        problem = f"In {path}, line {row.number:,} (not counting empty ones) has {row.actual_columns} cell(s)"
        problem += f" where the table has {row.expected_columns}: {quote_text(row.text)}. "
        remedy = "Fix its quotes or separators. If it is a note below the data, count such rows in "
        return InputError(problem, remedy, ReadOption("skip_footer"), ".")


def _make_row_length_error(path: Path) -> InputError:
    return InputError(
        f"{path} has a row of over {MAX_CELL_BYTES:,} bytes, which is the limit. "
        "Look for a quote that is never closed, or shorten the longest cells."
    )
