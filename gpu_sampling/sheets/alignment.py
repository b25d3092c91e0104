"""Checks that the cells on each line of a returned sheet belong to the line's row number."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gpu_sampling.io.arrow import to_text_columns
from gpu_sampling.io.column_names import normalize_name, rename_conflicts
from gpu_sampling.io.table import Table
from gpu_sampling.sheets.reading import RESERVED_COLUMNS, Sheet, SheetLine
from gpu_sampling.utils.errors import InputError

_MAX_DECIMALS = 8  # spreadsheet programs differ in how they round further digits
_MAX_COLUMNS = 64  # enough to distinguish rows

_Cells = tuple[str, ...]

log = logging.getLogger("gpu_sampling")


def check_row_alignment(
    path: Path, sheet: Sheet, batch_rows: set[int], table: Table, *, is_strict: bool
) -> None:
    """Reject a label on a line with another row's cells, as after a sort that omits the `row` column.

    `batch_rows` are the rows that were queried with the sheet's rows. Edits are allowed, and a rewritten
    or reformatted column is not compared. If `is_strict`, each line must mostly match its row.
    """
    names = list(map(normalize_name, rename_conflicts(RESERVED_COLUMNS, table.names)))
    headers = {name for row, line in sheet.lines if row in sheet.labels for name in line.data_cells}
    indices = [j for j, name in enumerate(names) if name in headers]
    indices = indices[:: 1 + len(indices) // _MAX_COLUMNS]
    lines = [(row, line) for row, line in sheet.lines if any(line.data_cells.values())]
    rows = sorted(batch_rows.union(row for row, _ in lines))
    originals = to_text_columns(table.take_cells(np.array(rows, np.int64)).select(indices)) if indices else []
    sheet_columns, table_columns = [], []
    for j, original in zip(indices, originals, strict=True):
        returned = [line.data_cells.get(names[j], "") for _, line in lines]
        actual, expected = _normalize_columns(returned, original)
        if any(actual) and 2 * sum(map(set(expected).__contains__, actual)) >= len(actual):
            sheet_columns.append(actual)
            table_columns.append(expected)
    expected_cells = dict(zip(rows, zip(*table_columns, strict=True), strict=False))
    actual_cells = zip(lines, zip(*sheet_columns, strict=True), strict=False)
    mismatches = [(row, line, cells) for (row, line), cells in actual_cells if cells != expected_cells[row]]
    differences = (sum(map(str.__ne__, cells, expected_cells[row])) for row, _, cells in mismatches)
    mostly_differs = 2 * len(sheet_columns) <= len(indices) or 2 * len(mismatches) > len(lines)
    if is_strict and not indices:
        log.warning("%s has none of the table's columns, so its row numbers cannot be verified.", path)
    elif is_strict and (mostly_differs or 2 * max(differences, default=0) > len(sheet_columns)):
        raise InputError(
            f"{path} is from another table, or another order of it: its cells do not match this table. "
            "To match its labels by ID instead of by row number, use `import-labels`."
        )
    _reject_moved_lines(path, sheet, mismatches, expected_cells)


def _reject_moved_lines(
    path: Path, sheet: Sheet, mismatches: list[tuple[int, SheetLine, _Cells]], expected: Mapping[int, _Cells]
) -> None:
    """One edited cell can make a line equal another row. Only a sort also changes that other row's line."""
    row_by_cells = {cells: row for row, cells in expected.items()}
    displaced = {expected[row] for row, _, _ in mismatches}
    for row, line, cells in mismatches:
        may_be_edit = sum(map(str.__ne__, cells, expected[row])) == 1 and cells not in displaced
        if row in sheet.labels and cells in row_by_cells and any(cells) and not may_be_edit:
            raise InputError(
                f"Nothing was learnt from {path}: cell {line.row.address} says row {row}, but the other "
                f"cells on its line belong to row {row_by_cells[cells]}. The sheet seems to have been "
                "sorted without its `row` column. Undo the sort, or restore each line's row number."
            )


def _normalize_columns(actual: list[str], expected: list[str]) -> tuple[list[str], list[str]]:
    """Normalize both versions of a column, rounding numbers to the decimals that `actual` shows."""
    matches = (re.fullmatch(r"-?\d*[.,](\d+)", cell) for cell in actual)
    decimals = min(max((len(match[1]) for match in matches if match), default=0), _MAX_DECIMALS)

    def normalize_cell(cell: str) -> str:
        cell = normalize_name(cell).removeprefix("'")
        try:
            return repr(round(float(cell.replace(",", ".")), decimals) + 0.0)
        except ValueError:
            return cell

    return list(map(normalize_cell, actual)), list(map(normalize_cell, expected))
