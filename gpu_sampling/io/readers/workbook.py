"""Reader for the tabs of a workbook, as batches of string cells."""

import datetime
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from python_calamine import (
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetVisibleEnum,
)

from gpu_sampling.io.arrow import to_string_array
from gpu_sampling.io.cell_format import detect_format
from gpu_sampling.io.column_names import find_columns, normalize_name
from gpu_sampling.io.options import ReadOption, ReadOptions, check_width
from gpu_sampling.io.readers.files import EmptyFileError, translate_read_errors
from gpu_sampling.io.readers.layout import (
    HEAD_ROWS,
    Layout,
    Line,
    RaggedRows,
    TextTable,
    find_layout,
    number_lines,
)
from gpu_sampling.io.table import choose_chunk_rows
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import format_list, quote_text


def read_workbook(path: Path, options: ReadOptions) -> list[TextTable]:
    """Read `options.tab`, or else the first tab and those that continue it."""
    with translate_read_errors(path, "a workbook"):
        tabs = open_tabs(path, options.tab, merged_cells=options.tidy)
        metadata = _open_workbook(path).sheets_metadata
        hidden = [tab.name for tab in metadata if tab.visible != SheetVisibleEnum.Visible]
        if options.tab is not None:
            return [_read_tab(_find_tab(path, tabs, hidden, options.tab), str(path), options)]
        if not tabs and not hidden:
            raise EmptyFileError.from_path(path)
        names = _select_tabs(path, tabs, hidden, options)
        tables = [_read_tab(tabs[name], str(path), options) for name in names]
    if len(names) > 1:
        pairs = zip(tables, names, strict=True)
        tables = [table._replace(tab=f" (tab {quote_text(name)})") for table, name in pairs]
    unread = [name for name in (*tabs, *hidden) if name not in names]
    if len(names + unread) > 1:
        message = f"Read from {path}: the {'tabs' if len(names) > 1 else 'tab'} {format_list(names)}"
        message += f", not {format_list(unread)}." if unread else "."
        tables[0] = tables[0]._replace(warnings=[message])
    return tables


def open_tabs(
    path: Path, requested: str | int | None = None, merged_cells: bool = False
) -> dict[str, CalamineSheet]:
    """Open the non-empty tabs that are visible or are named `requested`."""
    workbook, tabs = _open_workbook(path), {}
    for tab in workbook.sheets_metadata:
        is_requested = isinstance(requested, str) and normalize_name(requested) == normalize_name(tab.name)
        if is_requested or tab.visible == SheetVisibleEnum.Visible:
            try:
                tabs[tab.name] = workbook.get_sheet_by_name(tab.name, load_merged_cells=merged_cells)
            except MergedCellsNotSupported:  # in .ods
                tabs[tab.name] = workbook.get_sheet_by_name(tab.name, load_merged_cells=False)
    return {name: tab for name, tab in tabs.items() if tab.start is not None}


def read_tab_lines(tab: CalamineSheet) -> list[Line]:
    """Read the non-blank rows, starting at column A."""
    return _format_lines(tab.to_python(skip_empty_area=False, preserve_errors=True))


def format_cell(cell: object, decimal: str = ".") -> str:
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e21 else repr(cell).replace(".", decimal)
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, datetime.timedelta):
        return format_cell(cell.total_seconds(), decimal)
    return cell.value if isinstance(cell, CellError) else str(cell)


def _open_workbook(path: Path) -> CalamineWorkbook:
    with path.open("rb") as file:
        return CalamineWorkbook.from_filelike(file)


def _iter_rows(tab: CalamineSheet, options: ReadOptions, first_data_row: float) -> Iterator[list[Any]]:
    """Yield the rows from the first used column on, with merged ranges filled with their value.

    Titles and notes are merged across the table, so ranges are filled horizontally only in data rows.
    """
    ranges_by_row, left = defaultdict(list), tab.start[1] if tab.start else 0
    with suppress(MergedCellsNotSupported):
        for (top, first), (bottom, last) in tab.merged_cell_ranges if options.tidy else ():
            if left <= first < left + tab.width:
                ranges_by_row[top].append((bottom, first - left, min(last + 1 - left, tab.width)))
    merged: list[tuple[int, int, int, Any]] = []
    row: Any
    for i, row in enumerate(tab.iter_rows(preserve_errors=True)):
        merged = [cells for cells in merged if cells[0] >= i]
        merged += [(bottom, first, stop, row[first]) for bottom, first, stop in ranges_by_row.get(i, ())]
        if merged and row.count("") < len(row):
            for _, first, _, value in merged:
                row[first] = value
            if i >= first_data_row and len(row) - row.count("") > 1:
                for _, first, stop, value in merged:
                    row[first:stop] = [value] * (stop - first)
        yield row


def _format_lines(rows: Sequence[Sequence[object]]) -> list[Line]:
    return number_lines([format_cell(cell).strip() for cell in row] for row in rows)


def _read_tab(tab: CalamineSheet, source_name: str, options: ReadOptions) -> TextTable:
    check_width(tab.width, source_name)
    n_skipped = options.skip_rows or 0
    n_head_rows = n_skipped + options.skip_after_header + HEAD_ROWS
    head = list(islice(_iter_rows(tab, options, float("inf")), n_head_rows))
    lines = [line for line in _format_lines(head) if line.first > n_skipped]
    layout = find_layout(lines, options, source_name)
    cells = (row[j] for row in head[layout.lines_above :] for j in layout.numeric_columns)
    cell_format = detect_format([cell for cell in cells if isinstance(cell, str)], ",", options, source_name)
    batches = _iter_batches(tab, layout, cell_format.decimal, options)
    return TextTable(layout, cell_format, batches, RaggedRows())


def _find_tab(
    path: Path, tabs: dict[str, CalamineSheet], hidden: list[str], requested: str | int
) -> CalamineSheet:
    names = list(tabs)
    (index,) = find_columns([requested], names) if isinstance(requested, str) else [None]
    if index is None and str(requested).isdecimal() and 0 < int(requested) <= len(names):
        index = int(requested) - 1
    if index is None:
        description = _describe_tabs(names, hidden)
        raise InputError(f"{path} has no tab {requested!r} with data. It has {description}.")
    return tabs[names[index]]


def _select_tabs(
    path: Path, tabs: dict[str, CalamineSheet], hidden: list[str], options: ReadOptions
) -> list[str]:
    """Select the first tab and those with the same header. Raise InputError if the choice is ambiguous."""
    if len(tabs) == 1:
        return list(tabs)
    layouts = {}
    for name, tab in tabs.items():
        with suppress(InputError):  # such as a page of notes
            layouts[name] = _read_tab(tab, str(path), options).layout
    first = next(iter(tabs), "")
    others = [name for name in tabs if name != first]
    relations = {name: _compare_layouts(layouts.get(first), layouts.get(name)) for name in others}
    names = [first, *(name for name in others if relations[name] == "continuation")]
    sizes = {name: tab.height * tab.width for name, tab in tabs.items()}
    max_other_size = max((size for name, size in sizes.items() if name not in names), default=0)
    is_dominant = sum(sizes.get(name, 0) for name in names) > 2 * max_other_size
    copies = (name for name in names[1:] if _is_copy_of(layouts[name], tabs[first]))
    if not is_dominant or "ambiguous" in relations.values() or any(copies):
        description = _describe_tabs(list(tabs), hidden)
        raise InputError(f"{path} has {description}. Choose one with ", ReadOption("tab"), ".")
    return names


def _compare_layouts(first: Layout | None, other: Layout | None) -> str:
    if first is None or other is None or not other.body:
        return "unrelated"
    if not other.has_header:
        is_similar = len(other.header) == len(first.header) and other.numeric_columns == first.numeric_columns
        return "ambiguous" if is_similar else "unrelated"
    expected, actual = ({normalize_name(name) for name in layout.header if name} for layout in (first, other))
    if actual == expected:
        return "continuation"
    return "ambiguous" if 2 * len(actual & expected) > len(expected) else "unrelated"


def _is_copy_of(layout: Layout, first: CalamineSheet) -> bool:
    """Return whether the first rows of `layout` all occur in `first`, as in a sorted or filtered copy."""
    unseen = {tuple(filter(None, line.cells)) for line in layout.body[:20]}
    for row in first.iter_rows(preserve_errors=True):
        unseen.discard(tuple(filter(None, (format_cell(cell).strip() for cell in row))))
    return not unseen


def _describe_tabs(names: list[str], hidden: list[str]) -> str:
    groups = (("the tabs", [name for name in names if name not in hidden]), ("the hidden tabs", hidden))
    return ", and ".join(f"{prefix} {format_list(tabs)}" for prefix, tabs in groups if tabs) or "no data"


def _iter_batches(
    tab: CalamineSheet, layout: Layout, decimal: str, options: ReadOptions
) -> Iterator[pa.RecordBatch]:
    rows = islice(_iter_rows(tab, options, layout.lines_above), layout.lines_above, None)
    names = [str(i) for i in range(len(layout.header))]
    for chunk in batched(rows, choose_chunk_rows(len(names))):
        columns = zip(*chunk, strict=True)
        arrays = [to_string_array(format_cell(cell, decimal) for cell in column) for column in columns]
        yield pa.RecordBatch.from_arrays(arrays, names)
