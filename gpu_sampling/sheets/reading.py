"""Reads a sheet's labels and subclasses. It may be sorted, filtered, incomplete or from another program."""

import codecs
import csv
import logging
import re
from collections.abc import Container, Iterator, Mapping
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpu_sampling.io.arrow import to_text_columns
from gpu_sampling.io.column_names import ORIGINAL_SUFFIX, has_predicted_kinds, normalize_name
from gpu_sampling.io.options import ReadOption, ReadOptions
from gpu_sampling.io.readers.delimited import DELIMITERS, split_lines
from gpu_sampling.io.readers.files import infer_format_from_name, translate_read_errors
from gpu_sampling.io.readers.layout import Line
from gpu_sampling.io.readers.workbook import open_tabs, read_tab_lines
from gpu_sampling.io.table import Table
from gpu_sampling.job.class_names import (
    CLASS_NAME_OPTIONS,
    MISSING_MARKERS,
    ClassNames,
    build_label_map,
    normalize_label,
)
from gpu_sampling.job.labels_file import HASH_COLUMN, LABEL_COLUMN, ROW_COLUMN, SUBCLASS_COLUMN
from gpu_sampling.utils.errors import InputError, MessagePart, Option
from gpu_sampling.utils.formatting import join_items, quote_text

JOB_COLUMN = "job"
RESERVED_COLUMNS = (ROW_COLUMN, LABEL_COLUMN, SUBCLASS_COLUMN, JOB_COLUMN)

_HEADER_SEARCH_LINES = 40
_MAX_REPORTED_ERRORS = 10
_JOB_TAG = re.compile(r"\bjob-[0-9a-f]{8}\b")  # other text in the job column is an annotator's note
log = logging.getLogger("gpu_sampling")


class Cell(NamedTuple):
    address: str  # such as B7
    text: str


class SheetLine(NamedTuple):
    row: Cell
    label: Cell
    subclass: Cell
    job: Cell
    data_cells: dict[str, str]  # the other cells, by normalized header


class Sheet(NamedTuple):
    labels: dict[int, bool]  # True is the rare class
    lines: list[tuple[int, SheetLine]]  # (row index, line), including unanswered lines
    is_untagged: bool  # nothing shows that its row numbers are this job's


def format_job_tag(job_id: str) -> str:
    """The prefix stops spreadsheet programs from parsing the ID as a number or a date."""
    return f"job-{job_id}"


def has_row_hashes(path: Path, options: ReadOptions | None) -> bool:
    """Whether `path` is a job's labels.csv or an export, whose rows are identified by more than a number."""
    return any(HASH_COLUMN in line.data_cells for line in _read_lines(path, options or ReadOptions())[:1])


def read_sheet(
    path: Path,
    job_id: str,
    *,
    former_rows: Mapping[str, Mapping[int, int]] | None = None,
    queried: Container[int],
    any_job: bool = False,
    class_names: ClassNames | None = None,
    former_labels: dict[str, int] | None = None,
    known_labels: Mapping[int, bool] | None = None,
    options: ReadOptions | None = None,
) -> Sheet:
    """Any invalid line rejects the whole sheet.

    Only rows in `queried` may be labelled, and no label may contradict `known_labels`. Of `options`,
    only the encoding, the delimiter and the tab apply.
    """
    lines, tag = _read_lines(path, options or ReadOptions()), format_job_tag(job_id)
    for former_id, new_rows in (former_rows or {}).items():
        lines = _renumber_lines(lines, format_job_tag(former_id), tag, new_rows)
    other_tags = [line.job for line in lines if set(_JOB_TAG.findall(normalize_name(line.job.text))) - {tag}]
    if other_tags and not any_job:
        address, text = other_tags[0]
        problem = f"{path} is from another job: cell {address} says {quote_text(text)}; expected {tag!r}."
        remedy = "Learn it in the job that it was picked from or, if that job has the same table, add "
        raise InputError(f"{problem} {remedy}", Option("any_row", True), ".")
    parser = _LabelParser(queried, class_names, known_labels or {})
    parser.label_map = parser.label_map | (former_labels or {})
    if errors := [error for line in lines if line.label.text and (error := parser.parse_line(line))]:
        if len(errors) > _MAX_REPORTED_ERRORS:
            errors[_MAX_REPORTED_ERRORS:] = [[f"... and {len(errors) - _MAX_REPORTED_ERRORS:,} more."]]
        parts = (part for error in errors for part in ("\n  ", *error))
        raise InputError(f"Nothing was learnt from {path}:", *parts)
    indexed_lines = [(row, line) for line in lines for row in _parse_row(line.row.text) if row in queried]
    is_tagged = any(tag in normalize_name(line.job.text) for line in lines)
    return Sheet(parser.labels, indexed_lines, bool(other_tags) or not is_tagged)


def _renumber_lines(
    lines: list[SheetLine], old_tag: str, tag: str, new_rows: Mapping[int, int]
) -> list[SheetLine]:
    """Update the lines of a sheet from before the job followed a changed table, even if some lost the tag."""
    tags = [set(_JOB_TAG.findall(normalize_name(line.job.text))) for line in lines]
    is_whole_sheet = set().union(*tags) == {old_tag}

    def renumber_line(line: SheetLine) -> SheetLine:
        rows = [str(new_rows[row]) for row in _parse_row(line.row.text) if row in new_rows]
        text = rows[0] if len(rows) == 1 else f"{line.row.text} (in the earlier table)"
        return line._replace(row=line.row._replace(text=text), job=line.job._replace(text=tag))

    pairs = zip(lines, tags, strict=True)
    return [renumber_line(line) if is_whole_sheet or old_tag in own else line for line, own in pairs]


class _LabelParser:
    def __init__(self, queried: Container[int], names: ClassNames | None, known: Mapping[int, bool]) -> None:
        self._queried, self._known, self.label_map = queried, known, build_label_map(names)
        self._remedy = ["Use 1/0, yes/no, true/false or blank, or set ", *CLASS_NAME_OPTIONS, "."]
        if names:
            self._remedy = [f"Use {names[0]!r} or {names[1]!r}, or leave it blank."]
        self._first_cells: dict[int, Cell] = {}
        self.labels: dict[int, bool] = {}

    def parse_line(self, line: SheetLine) -> list[MessagePart]:
        """Add the line's label to `labels`. Return the parts of an error message, or [] if it is valid."""
        rows = {row for row in _parse_row(line.row.text) if row in self._queried}
        text = normalize_label(line.label.text)
        prefix = f"Cell {line.label.address} says {quote_text(line.label.text)}"
        if (label := self.label_map.get(text)) is None:
            return [] if text in MISSING_MARKERS else [f"{prefix}, which is not a label. ", *self._remedy]
        if len(rows) != 1:
            reason = "could be either of two rows" if rows else "is not a row that this job picked"
            problem = f"says {quote_text(line.row.text)}, which {reason}" if line.row.text else "is empty"
            remedy = "Restore its original, unformatted row number or, if its audit was stopped, add "
            return [f"Cell {line.row.address} {problem}. {remedy}", Option("any_row", True), "."]
        (row,) = rows
        address, first_text = self._first_cells.setdefault(row, line.label)
        if self.labels.setdefault(row, bool(label)) != label:
            return [f"{prefix} for row {row}, but cell {address} says {quote_text(first_text)}. Keep one."]
        if self._known.get(row, label) != label:
            conflict = f"{prefix} for row {row}, which the job already has as {self._known[row]:d}."
            return [f"{conflict} If the sheet is right, add ", Option("correct", True), "."]
        return []


def _parse_row(text: str) -> set[int]:
    """Return every integer that `text` may denote: 12.000 is 12 or 12000, depending on the locale."""
    text, candidates = normalize_name(text), set()
    if re.fullmatch(r"[1-9]\d{0,2}([ .,'’]\d{3}){1,5}", text):
        candidates.add(int(re.sub(r"\D", "", text)))
    if re.fullmatch(r"\d{1,16}([.,]\d*)?(e\+?\d\d?)?", text):
        value = float(text.replace(",", "."))
        if value.is_integer():
            candidates.add(int(value))
    return candidates


def _read_lines(path: Path, options: ReadOptions) -> list[SheetLine]:
    """Read every tab whose header has `row` and `label`, because an annotator may have copied the tab."""
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give the sheet's path.")
    read_tabs = _read_workbook_tabs if infer_format_from_name(path) == "workbook" else _read_text_tabs
    with translate_read_errors(path, "a sheet"):
        tabs = read_tabs(path, options)
    starts = {name: index for name, lines in tabs.items() if (index := _find_header(lines)) is not None}
    if not starts:
        location = f" in a tab {options.tab!r}" if options.tab else ""
        problem = f"{path} has no header line with both {ROW_COLUMN!r} and {LABEL_COLUMN!r}{location}."
        remedy = "Restore them above their columns; for a text file, check "
        raise InputError(f"{problem} {remedy}", ReadOption("encoding"), " and ", ReadOption("delimiter"), ".")
    sheet_lines: list[SheetLine] = []
    for name, start in starts.items():
        sheet_lines += _parse_tab(tabs[name][start:], f"{name}!" if len(tabs) > 1 else "", path)
    return sheet_lines


def _read_workbook_tabs(path: Path, options: ReadOptions) -> dict[str, list[Line]]:
    return {
        name: read_tab_lines(tab)
        for name, tab in open_tabs(path, options.tab).items()
        if options.tab is None or normalize_name(name) == normalize_name(str(options.tab))
    }


def _read_text_tabs(path: Path, options: ReadOptions) -> dict[str, list[Line]]:
    """Return the file as one unnamed tab, or no tab if no delimiter gives a valid header."""
    with path.open("rb") as file:
        start = file.read(2)
    encoding = options.encoding or "utf-8"
    if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    elif start.count(0) == 1:
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    # Only the reserved columns must decode, so the others may be in any ASCII-compatible encoding.
    text = path.read_text(encoding, errors="replace").removeprefix("\ufeff")
    lines = [line + "\n" for line in text.split("\n")]
    for delimiter in options.delimiter or DELIMITERS:
        if _find_header(split_lines(lines[:_HEADER_SEARCH_LINES], delimiter)) is not None:
            try:
                return {"": split_lines(lines, delimiter, strict=True)}
            except csv.Error as error:
                message = f"{path} has a stray or unclosed quote ({error}), which could hide labels."
                raise InputError(message) from None
    return {}


def _find_header(lines: list[Line]) -> int | None:
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        if {ROW_COLUMN, LABEL_COLUMN} <= set(map(normalize_name, line.cells)):
            return index
    return None


def _parse_tab(lines: list[Line], address_prefix: str, path: Path) -> Iterator[SheetLine]:
    """`lines[0]` is the header."""

    def get_cell(line: Line, j: int | None) -> Cell:
        text = line.cells[j] if j is not None and j < len(line.cells) else ""
        return Cell(f"{address_prefix}{_format_column_letters(j or 0)}{line.sheet_row}", text)

    headers, reserved_indices = list(map(normalize_name, lines[0].cells)), []
    for name in RESERVED_COLUMNS:
        indices = [j for j, header in enumerate(headers) if header == name]
        if len(indices) > 1:
            addresses = " and ".join(get_cell(lines[0], j).address for j in indices[:2])
            raise InputError(f"Duplicate header {name!r} in {path}, cells {addresses}. Rename the added one.")
        reserved_indices.append(indices[0] if indices else None)
    for line in lines[1:]:
        if line.cells != lines[0].cells:  # concatenated sheets repeat the header
            row, label, subclass, job = (get_cell(line, j) for j in reserved_indices)
            cells = zip(headers, chain(line.cells, repeat("")), strict=False)
            data_cells = {name: text for name, text in cells if name not in RESERVED_COLUMNS}
            yield SheetLine(row, label, subclass, job, data_cells)


def _format_column_letters(index: int) -> str:
    return (_format_column_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def read_subclasses(path: Path, sheet: Sheet, table: Table, known: Mapping[int, str]) -> dict[int, str]:
    """Return the `kind` of each positive row. The sheet may not contradict itself or `known`."""
    cells = [(row, line.subclass) for row, line in sheet.lines]
    cells = [(row, cell) for row, cell in cells if normalize_name(cell.text) not in ("", *MISSING_MARKERS)]
    if not cells or _is_input_column(sheet, table):
        return {}
    first_cells: dict[int, Cell] = {}
    for row, cell in cells:
        if not sheet.labels.get(row):
            continue
        first, name = first_cells.setdefault(row, cell), normalize_name(cell.text)
        prefix = f"Nothing was learnt from {path}: cell {cell.address} says {quote_text(cell.text)}"
        if normalize_name(first.text) != name:
            conflict = f"but cell {first.address} says {quote_text(first.text)}"
            raise InputError(f"{prefix} for row {row}, {conflict}. Keep one.")
        if normalize_name(known.get(row, cell.text)) != name:
            problem = f"{prefix} for row {row}, which the job already has as {quote_text(known[row])}."
            raise InputError(f"{problem} If the sheet is right, add ", Option("correct", True), ".")
    if ignored := [cell.address for row, cell in cells if row not in first_cells]:
        log.warning("Ignored cell %s: a kind applies only to a row labelled rare.", join_items(ignored, 1))
    return {row: cell.text for row, cell in first_cells.items()}


def _is_input_column(sheet: Sheet, table: Table) -> bool:
    """Whether `kind` came with the rows, as in a labelled copy of `table` or of its scores."""
    names = list(map(normalize_name, table.names))
    headers = {name for _, line in sheet.lines for name in line.data_cells}
    if has_predicted_kinds(headers, names):
        return True
    if SUBCLASS_COLUMN not in names or SUBCLASS_COLUMN + ORIGINAL_SUFFIX in headers:
        return False
    if headers.isdisjoint(names):
        return False
    rows = np.array([row for row, _ in sheet.lines])
    (originals,) = to_text_columns(table.take_cells(rows).select([names.index(SUBCLASS_COLUMN)]))
    pairs = zip(sheet.lines, originals, strict=True)
    match_count = sum(normalize_name(line.subclass.text) == normalize_name(text) for (_, line), text in pairs)
    return 2 * match_count > len(originals)
