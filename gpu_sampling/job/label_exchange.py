"""Labels in and out: `import_labels`, `export_labels` and a pool's own label column. See docs/labels.md."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.io.arrow import Cells, to_arrow, to_numpy
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.cell_hashes import normalize_text
from gpu_sampling.io.column_names import (
    ORIGINAL_SUFFIX,
    find_columns,
    has_predicted_kinds,
    normalize_name,
    require_columns,
)
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.output_formats import join_columns, move_column_first
from gpu_sampling.io.overwrite_policy import check_table_output
from gpu_sampling.io.row_ids import scan_columns
from gpu_sampling.io.table import Table
from gpu_sampling.io.writers import write_rows
from gpu_sampling.io.xlsx import encode_xlsx
from gpu_sampling.job.class_names import parse_classes
from gpu_sampling.job.context import JobContext
from gpu_sampling.job.identity import format_hashes
from gpu_sampling.job.label_log import LabelEntry, is_protected
from gpu_sampling.job.label_matching import LineMatcher
from gpu_sampling.job.labels_file import HASH_COLUMN, LABEL_COLUMN, ROW_COLUMN, SUBCLASS_COLUMN
from gpu_sampling.job.state import JobState, LabelColumn
from gpu_sampling.preprocessing.inputs import open_table
from gpu_sampling.utils.atomic import write_atomically
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.formatting import format_list, join_items
from gpu_sampling.utils.object_storage import to_path

MAX_IMPORTED_LABELS = 500_000
_NOTE, _ANNOTATOR, _TIME = "note", "labeller", "labelled_at"

log = logging.getLogger("gpu_sampling")


def read_label_table(
    context: JobContext,
    source: Any,
    column: LabelColumn,
    kind_column: str | None,
    options: ReadOptions | None,
    skip_unknown: bool,
) -> list[LabelEntry]:
    """Return an entry for each line that has a label. `source` is a frame, a path or a query."""
    options = options or ReadOptions()
    table = open_table(source, replace(options, header=options.header is not False, tidy=False))
    (label_index,) = require_columns([column.name], table.names, Option("label_column"))
    indices, labels, value_kinds = _read_classes(context, table, label_index, column)
    lines, pool_names = table.take_cells(indices), context.row_index.names

    inputs = context.input.columns.input_names if context.input.columns else []
    is_copy = HASH_COLUMN not in table.names and None not in find_columns(inputs, table.names)

    def find_column(name: str) -> str | None:
        """In a labelled copy of the pool's rows, a column that the pool has too holds the row's cells."""
        own, renamed = find_columns([name, name + ORIGINAL_SUFFIX], table.names)
        is_cell = is_copy and renamed is None and find_columns([name], pool_names) != [None]
        return None if own is None or is_cell else table.names[own]

    names = list(map(find_column, (SUBCLASS_COLUMN, _ANNOTATOR, _NOTE, _TIME, ROW_COLUMN)))
    if kind_column is not None:
        names[0] = table.names[require_columns([kind_column], table.names, Option("kind_column"))[0]]
    reserved = [table.names[label_index], *filter(None, names)]
    if kind_column is None and has_predicted_kinds(table.names, pool_names):
        names[0] = None
        problem = "The column 'kind' holds predictions, so it is not imported. If you have checked it, add "
        log.warning(InputError(problem, Option("kind_column", SUBCLASS_COLUMN), "."))
    if not len(lines):
        raise InputError(f"The column {column.name!r} of {table.fragments[0].source_name} has no labels.")
    rows = LineMatcher(context.row_index, context.state, lines, reserved).find_rows(skip_unknown)
    fields = (_read_texts(lines[name].combine_chunks()) if name else [None] * len(rows) for name in names[:4])
    return [
        LabelEntry(
            row, label, (kind or value_kind) if label else None, annotator, note, time=_parse_time(time)
        )
        for row, label, value_kind, kind, annotator, note, time in zip(
            rows.tolist(), labels, value_kinds, *fields, strict=True
        )
        if row >= 0
    ]


def read_label_column(
    context: JobContext, table: Table, column: LabelColumn, positions: np.ndarray | None = None
) -> list[LabelEntry]:
    """Return the labels in `table`, whose rows have these `positions` in the pool. The job's own prevail."""
    (index,) = require_columns([column.name], table.names, Option("label_column"))
    rows, labels, subclasses = _read_classes(context, table, index, column)
    entries = map(LabelEntry, (rows if positions is None else positions[rows]).tolist(), labels, subclasses)
    return [entry for entry in entries if entry.row not in context.state.labels]


def _read_classes(
    context: JobContext, table: Table, index: int, column: LabelColumn
) -> tuple[np.ndarray, list[bool], list[str | None]]:
    """Return the rows in which the column `index` is filled, with their labels and subclasses."""
    chunks = scan_columns(table, [index], _select_filled_cells)
    rows = np.concatenate([np.zeros(0, np.int64), *(chunk_rows for chunk_rows, _ in chunks)])
    if len(rows) > MAX_IMPORTED_LABELS:
        problem = f"The column {column.name!r} has {len(rows):,} labels; the limit is {MAX_IMPORTED_LABELS:,}"
        raise InputError(f"{problem}. Import a sample of them.")
    values = [value for _, texts in chunks for value in texts.to_pylist()]
    stored_names, stored_column = context.store.read_sheet_metadata().class_names, context.state.label_column
    classes = parse_classes(dict.fromkeys(values), column, stored_names, column == stored_column)
    return rows, [classes[value][0] for value in values], [classes[value][1] for value in values]


def _select_filled_cells(start: int, chunk: list[Cells]) -> tuple[np.ndarray, pa.Array]:
    texts, codes = CellFormat().parse_categories(chunk[0])
    rows = np.flatnonzero(to_numpy(pc.binary_length(texts))[codes])
    return start + rows, texts.take(to_arrow(codes[rows]))


def _read_texts(cells: pa.Array) -> list[str | None]:
    texts = normalize_text(cells).to_pylist()
    return [None if text in ("", "NA", "nan", "NaN") else text for text in texts]


def _parse_time(text: str | None) -> str | None:
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(text or "")
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).isoformat(timespec="microseconds")
    return None


def check_conflicts(context: JobContext, entries: Sequence[LabelEntry], correct: bool) -> None:
    """Two named labellers may disagree, which is a dispute. Any other contradiction is an error."""
    first_entries, known = dict[int, LabelEntry](), {} if correct else context.state.effective_entries
    internal = [e.row for e in entries if _is_conflict(first_entries.setdefault(e.row, e), e)]
    conflicts = (e for e in first_entries.values() if _is_conflict(known.get(e.row, e), e))
    external = [e.row for e in conflicts if not is_protected(context.state.active_entries[e.row], e)]
    if rows := list(dict.fromkeys(internal or external)):
        ids, _ = context.row_index.read_rows(rows, context.id_column, [])
        key = (
            f"{context.id_column!r} {format_list(ids, 5)}"
            if ids[0]
            else f"row {join_items([*map(str, rows)], 5)}"
        )
        if internal:
            raise InputError(f"Nothing was imported: there are conflicting labels or kinds for {key}.")
        problem = f"Nothing was imported: the job has another label or kind for {key}."
        raise InputError(f"{problem} To replace the job's, use ", Option("correct", True), ".")


def _is_conflict(first: LabelEntry, second: LabelEntry) -> bool:
    if first.annotator and second.annotator and first.annotator_key != second.annotator_key:
        return False
    subclasses = {normalize_name(entry.subclass) for entry in (first, second) if entry.subclass}
    return first.label != second.label or len(subclasses) > 1


def write_labels(context: JobContext, path: Any, *, force: bool) -> None:
    """Write a line for each label, and for each other labeller's answer in a dispute."""
    tables = [path for part in context.config.parts for path in part.paths] or context.request.paths
    is_xlsx = path is not None and to_path(path).suffix.lower() == ".xlsx"
    check_table_output(path, tables, force=force, allows_any_suffix=is_xlsx)
    state, entries = context.state, _list_entries(context.state)
    rows, table = np.array([entry.row for entry in entries], np.int64), context.input.table
    texts = {
        SUBCLASS_COLUMN: [entry.subclass for entry in entries],
        _NOTE: [entry.note for entry in entries],
        _ANNOTATOR: [entry.annotator for entry in entries],
        _TIME: [entry.time for entry in entries],
    }
    columns = {ROW_COLUMN: rows, LABEL_COLUMN: np.array([entry.label for entry in entries], bool)}
    columns |= {name: np.array([text or "" for text in values], object) for name, values in texts.items()}
    columns["audit"] = np.isin(rows, [row for batch in state.audits for row in batch.rows])
    columns["disputed"] = np.isin(rows, list(state.disputes))
    hashes = context.row_index.read_rows(rows.tolist(), "", context.row_index.get_hashed_names(state))[1]
    columns[HASH_COLUMN] = np.array(format_hashes(hashes.sum(axis=0)), object)
    cells = move_column_first(table.take_cells(rows), context.id_column) if table else None
    if table is None and context.input.columns is None:  # a dense array
        columns |= {f"column{j}": values for j, values in enumerate(context.statistics.get_values(rows).T, 1)}
    if not is_xlsx:
        return write_rows(path, [(columns, cells)], inputs=context.sources)
    with write_atomically(to_path(path).expanduser(), context.sources, signed=True) as temporary_path:
        temporary_path.write_bytes(encode_xlsx(join_columns(columns, cells)))


def _list_entries(state: JobState) -> list[LabelEntry]:
    """In a dispute, the entries with the effective label come first, so that an import keeps it."""
    entries = (e for row, first in state.effective_entries.items() for e in state.disputes.get(row, [first]))
    return sorted(entries, key=lambda entry: (entry.row, entry.label != state.labels[entry.row]))
