"""Detection of the header and the data rows at the top of a text file or a workbook's tab."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

import pyarrow as pa

from gpu_sampling.io.cell_format import MISSING_TOKENS, NUMBER_PATTERN, NUMERIC_MISSING_TOKENS, CellFormat
from gpu_sampling.io.options import ReadOption, ReadOptions, check_width
from gpu_sampling.io.readers.files import EmptyFileError
from gpu_sampling.io.readers.lines import LineFile
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import quote_text

HEAD_ROWS = 400  # readers pass this many rows to `find_layout`
FOOTER_ROWS = 30  # searched for totals and notes below the data
_HEADER_SEARCH_ROWS = 40
TYPE_SAMPLE_ROWS = 25  # sampled to find the numeric columns
_MISSING = frozenset(MISSING_TOKENS + NUMERIC_MISSING_TOKENS)


class Line(NamedTuple):
    """One row, with its cells stripped. A quoted line break makes it span several lines."""

    first: int  # 1-based line number
    last: int
    cells: list[str]
    sheet_row: int  # its row number in a spreadsheet program

    def __str__(self) -> str:
        return f"line {self.first} ({quote_text(', '.join(filter(None, self.cells)))})"

    @property
    def n_non_empty(self) -> int:
        return sum(map(bool, self.cells))


@dataclass(frozen=True)
class Layout:
    header: list[str]  # "" for a column with no name
    has_header: bool
    lines_above: int  # above the first data row
    numeric_columns: list[int]  # the columns to try parsing as numbers
    body: list[Line]
    has_plain_header: bool  # line 1 names every column and has text above numbers, so it must be the header

    @property
    def numeric_cells(self) -> list[str]:
        return [line.cells[j] for line in self.body for j in self.numeric_columns]


@dataclass
class RaggedRows:
    """Rows with too many or too few cells, which only a footer may have. Set after the last batch is read."""

    n_trailing_rows: int = 0  # from the first ragged row to the end
    error: InputError | None = None

    def check_within_footer(self, n_footer: int) -> None:
        if self.error and self.n_trailing_rows > n_footer:
            raise self.error


class TextTable(NamedTuple):
    """A text file, or one tab of a workbook."""

    layout: Layout
    cell_format: CellFormat
    batches: Iterator[pa.RecordBatch]  # string columns, read lazily
    ragged_rows: RaggedRows
    tab: str = ""  # appended to the file name in messages
    warnings: Sequence[str] = ()
    line_file: LineFile | None = None  # the same rows, if parsing byte ranges in parallel may be faster


def number_lines(rows: Iterable[list[str]], lines_above: int = 0) -> list[Line]:
    """Return the non-blank `rows`, each of which takes one line."""
    return [Line(i, i, row, i) for i, row in enumerate(rows, lines_above + 1) if any(row)]


def infer_column_count(lines: Sequence[Line]) -> int:
    """Return the width of the data rows, which outnumber titles in the lower half of `lines`."""
    footer = reversed(lines[-FOOTER_ROWS:])
    notes = list(takewhile(lambda line: len(line.cells) == 1 and " " in line.cells[0], footer))
    above = lines[: len(lines) - len(notes)]
    if len(above) > 2 and len({len(line.cells) for line in above}) == 1:  # a short table with many notes
        return len(above[0].cells)
    return Counter(len(line.cells) for line in lines[len(lines) // 2 :]).most_common(1)[0][0]


def find_layout(lines: list[Line], options: ReadOptions, source_name: str) -> Layout:
    """`lines` are the first non-blank rows after `options.skip_rows`."""
    if not lines:
        raise EmptyFileError.from_path(source_name)
    width = infer_column_count(lines)
    check_width(width, source_name)
    full_lines = [line for line in lines if len(line.cells) == width]
    sampled_lines = full_lines[len(full_lines) // 2 :][:TYPE_SAMPLE_ROWS]
    sample = zip(*(line.cells for line in sampled_lines), strict=True)
    counts = [_count_cell_types(cells, options) for cells in sample]
    numeric = [j for j, (n_numeric, n_text) in enumerate(counts) if n_numeric > n_text]
    header = _find_header(lines, width, numeric, options, source_name)
    above = (header.last if header else full_lines[0].first - 1) + options.skip_after_header
    body = [line for line in full_lines if line.first > above]
    if header and body and not options.skip_after_header and options.header is None:
        _check_second_header(header, body[0], numeric, options, source_name)
    names = (header.cells if header else []) + [""] * width
    parsed_columns = [j for j, (n_numeric, n_text) in enumerate(counts) if n_numeric >= n_text]
    is_plain = above == 1 and all(names[:width]) and _has_text_in_numeric_columns(lines[0], numeric, options)
    return Layout(names[:width], header is not None, above, parsed_columns, body, is_plain)


def _count_cell_types(cells: Sequence[str], options: ReadOptions) -> tuple[int, int]:
    """Count the numeric and the non-numeric cells, ignoring missing values."""
    present = [cell for cell in cells if cell.lower() not in _MISSING and cell not in options.missing]
    n_numeric = sum(1 for cell in present if NUMBER_PATTERN.fullmatch(cell))
    return n_numeric, len(present) - n_numeric


def _has_text_in_numeric_columns(line: Line, numeric: list[int], options: ReadOptions) -> bool:
    n_numeric, n_text = _count_cell_types([line.cells[j] for j in numeric if j < len(line.cells)], options)
    return n_text > 0 and n_text >= n_numeric


def _find_header(
    lines: list[Line], width: int, numeric: list[int], options: ReadOptions, source_name: str
) -> Line | None:
    top = lines[0]
    if options.skip_rows is None:
        top = _find_first_table_line(lines, width, numeric, options)
    below = [line for line in lines if line.first > top.last and len(line.cells) == width]
    has_header = options.header
    if has_header is None:
        has_header = _is_header(top, below, numeric, options, source_name)
    above = [line for line in lines if line.first < top.first]
    if not has_header and not all(line.cells[0].startswith("#") for line in above):
        problem = f"In {source_name}, {lines[0]} does not fit the rows from {top}, which have {width} cells "
        problem += "and no header. If it is a title, add "
        skip_rows = ReadOption("skip_rows", top.first - 1)
        raise InputError(problem, skip_rows, "; if not, check ", ReadOption("delimiter"), ".")
    if has_header and len(top.cells) == width - 1 and _has_row_names([line.cells for line in below]):
        return top._replace(cells=["", *top.cells])
    extra_cells = top.cells[width:] or [cell for line in below for cell in line.cells[len(top.cells) :]]
    if any(extra_cells):
        problem = f"In {source_name}, {top} has {len(top.cells)} cells but the rows below have {width}. "
        raise InputError(problem, "Give every column a name, or check ", ReadOption("delimiter"), ".")
    return top if has_header else None


def _has_row_names(rows: list[list[str]]) -> bool:
    """R's `write.table` starts each row with its number, and writes no header cell for that column."""
    row_names = {cells[0] for cells in rows if cells[0].isdecimal()}
    return len(row_names) == len(rows) > 2 and all(cells[-1] for cells in rows)


def _find_first_table_line(lines: list[Line], width: int, numeric: list[int], options: ReadOptions) -> Line:
    """Return the header, or else the first data row. Titles and metadata fill fewer cells than a header."""
    min_width = width - 1 if width > 3 else width
    wide_lines = [line for line in lines if len(line.cells) >= min_width]
    top = wide_lines[0]
    for line in wide_lines[:_HEADER_SEARCH_ROWS]:
        if numeric:
            has_names = _has_text_in_numeric_columns(line, numeric, options)
        else:
            has_names = line.n_non_empty >= 2 * top.n_non_empty
        if has_names and line.n_non_empty > top.n_non_empty:
            top = line
        elif not has_names and line.n_non_empty >= min(3, width):
            break
    return top


def _is_header(
    top: Line, below: list[Line], numeric: list[int], options: ReadOptions, source_name: str
) -> bool:
    if _has_text_in_numeric_columns(top, numeric, options):
        return True
    cells = [top.cells[j] for j in numeric if j < len(top.cells)]
    n_numeric, n_text = _count_cell_types(cells, options)
    if not n_numeric:  # a header is not all missing values, and its names do not recur below
        is_repeated = any(a == b != "" for line in below for a, b in zip(top.cells, line.cells, strict=False))
        return not is_repeated and sum(map(bool, cells)) < 2
    names = list(filter(NUMBER_PATTERN.fullmatch, cells))
    is_axis = _is_numeric_axis(names)
    is_axis = is_axis and not any(_is_numeric_axis([line.cells[j] for j in numeric]) for line in below)
    has_fractions = is_axis and all(any({".", ","} & set(row.cells[j]) for j in numeric) for row in below[:9])
    follows_index = len(names) > 2 and top.cells[:2] == ["", "0"]
    if (is_axis and (n_text or follows_index)) or (has_fractions and names[:2] == ["0", "1"]):
        return True  # such as the default column names of pandas: 0, 1, 2
    if n_text or has_fractions or (is_axis and len(names) > 2):
        problem = f"In {source_name}, {top} could be a header or data. Specify which, with "
        raise InputError(problem, ReadOption("header", True), " or ", ReadOption("header", False), ".")
    return False


def _is_numeric_axis(cells: list[str]) -> bool:
    """Detect years, indices or wavelengths as names: they increase uniformly, or over many columns."""
    try:
        steps = [b - a for a, b in pairwise(float(cell.replace(",", ".")) for cell in cells)]
    except ValueError:
        return False
    is_uniform = len(set(steps)) == 1 and all(map(str.isdecimal, cells)) and (len(steps) > 1 or steps == [1])
    return (is_uniform or len(steps) > 8) and min(steps) > 0


def _check_second_header(
    header: Line, first: Line, numeric: list[int], options: ReadOptions, source_name: str
) -> None:
    cells = [first.cells[j] for j in numeric]
    n_numeric, n_text = _count_cell_types(cells, options)
    if not n_numeric and (n_text or set(cells) - {""} == {"-"}):  # "-" in a row of units means no unit
        problem = f"In {source_name}, both {header} and {first} have no number in the numeric columns. "
        skip_units = ReadOption("skip_after_header", first.last - header.last)
        if_units = "If the second is a row of units, add ", skip_units
        if_names = "; if it holds the names, add ", ReadOption("skip_rows", first.first - 1)
        if_data = "; if it is data, add ", ReadOption("header", True)
        raise InputError(problem, *if_units, *if_names, *if_data, ".")
