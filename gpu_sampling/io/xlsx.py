"""Encoding a table as an xlsx workbook, in which IDs stay exact and no cell is a formula."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from gpu_sampling.io.arrow import to_text_columns
from gpu_sampling.io.readers.workbook import format_cell

if TYPE_CHECKING:
    from xlsxwriter.worksheet import Worksheet

_MAX_CELL_LENGTH = 32_767  # the xlsx limit, in UTF-16 code units
_TRUNCATED = " [cut: too long for a spreadsheet]"


def encode_xlsx(table: pa.Table, add_controls: Callable[[Worksheet], None] | None = None) -> bytes:
    """The caller keeps `table` within the format's 1,048,575 rows."""
    from xlsxwriter import Workbook

    stream = io.BytesIO()
    with Workbook(stream, {"in_memory": True}) as workbook:
        worksheet = workbook.add_worksheet("labels")
        text_format = workbook.add_format({"num_format": "@"})
        header_format = workbook.add_format({"num_format": "@", "bold": True})
        for j, (name, cells) in enumerate(zip(table.column_names, to_text_columns(table), strict=True)):
            _write_text(worksheet, 0, j, name, header_format)
            _write_column(worksheet, j, cells, text_format)
            worksheet.set_column(j, j, min(max(len(name) + 2, 8, *map(len, cells)) + 2, 50))
        worksheet.freeze_panes(1, 2)
        worksheet.autofilter(0, 0, table.num_rows, table.num_columns - 1)
        worksheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
        if add_controls:
            add_controls(worksheet)
    return stream.getvalue()


def _write_column(worksheet: Worksheet, j: int, cells: list[str], text_format: Any) -> None:
    """Write numeric cells, which sort correctly, only if every value would round-trip unchanged."""
    is_numeric = all(map(_is_exact_number, filter(None, cells)))
    for i, cell in enumerate(cells, 1):
        if cell and is_numeric:
            worksheet.write_number(i, j, float(cell))
        elif cell:
            _write_text(worksheet, i, j, cell, text_format)


def _is_exact_number(cell: str) -> bool:
    """A spreadsheet displays more than 11 digits rounded or with an exponent."""
    digits = cell.removeprefix("-").replace(".", "", 1)
    return len(digits) <= 11 and digits.isdecimal() and format_cell(float(cell)) == cell


def _write_text(worksheet: Worksheet, i: int, j: int, cell: str, cell_format: Any) -> None:
    if len(encoded := cell.encode("utf-16-le")) > 2 * _MAX_CELL_LENGTH:
        prefix = encoded[: 2 * (_MAX_CELL_LENGTH - len(_TRUNCATED))]
        cell = prefix.decode("utf-16-le", errors="ignore") + _TRUNCATED
    if cell.startswith("<r>") and cell.endswith("</r>"):  # XlsxWriter would insert this as raw XML
        worksheet.write_rich_string(i, j, cell[:1], cell[1:2], cell[2:], cell_format)
    else:
        worksheet.write_string(i, j, cell, cell_format)
