"""Writes a labelling sheet, whose columns are `row`, `label`, `kind`, the input columns and `job`."""

from __future__ import annotations

import codecs
import io
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from gpu_sampling.io.arrow import to_string_array
from gpu_sampling.io.column_names import rename_conflicts
from gpu_sampling.io.output_formats import CsvWriter, join_columns
from gpu_sampling.io.xlsx import encode_xlsx
from gpu_sampling.job.class_names import (
    ClassNames,
)
from gpu_sampling.job.labels_file import LABEL_COLUMN, ROW_COLUMN, SUBCLASS_COLUMN
from gpu_sampling.sheets.reading import JOB_COLUMN, RESERVED_COLUMNS, format_job_tag
from gpu_sampling.utils.atomic import SourcePaths, write_atomically
from gpu_sampling.utils.errors import InputError

if TYPE_CHECKING:
    from xlsxwriter.worksheet import Worksheet


def write_sheet(
    path: Path,
    job_id: str,
    rows: np.ndarray,
    cells: pa.Table,
    class_names: ClassNames | None = None,
    sources: SourcePaths = (),
) -> None:
    """Write an .xlsx or .csv sheet. `cells` holds the input columns of `rows`."""
    if path.suffix.lower() not in (".xlsx", ".csv"):
        raise InputError(f"A sheet's name must end in .xlsx or .csv; got {path.name!r}.")
    if path.exists():
        raise InputError(f"{path} may hold labels, so it is not overwritten. Learn from it, or move it away.")
    cells = cells.rename_columns(rename_conflicts(RESERVED_COLUMNS, cells.column_names))
    blank = np.full(len(rows), "")
    table = join_columns({ROW_COLUMN: rows, LABEL_COLUMN: blank, SUBCLASS_COLUMN: blank}, cells)
    table = table.append_column(JOB_COLUMN, to_string_array([format_job_tag(job_id)] * len(rows)))
    add_dropdown = partial(_add_dropdown, len(rows), class_names)
    content = _encode_csv(table) if path.suffix.lower() == ".csv" else encode_xlsx(table, add_dropdown)
    with write_atomically(path, sources) as temporary_path:
        temporary_path.write_bytes(content)


def _encode_csv(table: pa.Table) -> bytes:
    stream = io.BytesIO()
    CsvWriter().write_batches(stream, [({}, table)])
    content = stream.getvalue()
    return content if content.isascii() else codecs.BOM_UTF8 + content  # Excel requires the BOM for UTF-8


def _add_dropdown(n_rows: int, class_names: ClassNames | None, worksheet: Worksheet) -> None:
    # A dropdown cannot list a name that is long or that contains a comma or a quote.
    if not class_names or any(set(name) & set(',"') or len(name) > 60 for name in class_names):
        class_names = ("yes", "no")
    dropdown = {
        "validate": "list",
        "source": list(class_names),
        "show_error": False,  # 1, 0, true and false may be typed too
        "input_message": f"{class_names[0]}: the rare class\n{class_names[1]}: not\nblank: not decided",
    }
    worksheet.data_validation(1, 1, max(n_rows, 1), 1, dropdown)
