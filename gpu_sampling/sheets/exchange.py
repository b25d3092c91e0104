"""Exports a job's next batch as a sheet, and imports a sheet's labels into the job."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from gpu_sampling.io.column_names import normalize_name
from gpu_sampling.io.job_layout import JOB_FILE, LABELS_FILE, format_sheet_name
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.overwrite_policy import find_unused_path
from gpu_sampling.job.class_names import CLASS_NAME_OPTIONS, ClassNames, build_label_map, rename_classes
from gpu_sampling.job.context import JobContext
from gpu_sampling.job.directory import JobDirectory
from gpu_sampling.job.duplicates import find_first_duplicates, propagate_labels
from gpu_sampling.job.job import Job, get_context
from gpu_sampling.job.label_log import LabelEntry, is_protected
from gpu_sampling.job.review import apply_strategy
from gpu_sampling.job.state import PendingSheet, Round, SheetMetadata
from gpu_sampling.job.store import JobStore, Transaction
from gpu_sampling.sheets.alignment import check_row_alignment
from gpu_sampling.sheets.history_columns import HistorySummary
from gpu_sampling.sheets.reading import has_row_hashes, read_sheet, read_subclasses
from gpu_sampling.sheets.writing import write_sheet
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.object_storage import to_path

FIRST_ROUND_SIZE, LATER_ROUND_SIZE, REVIEW_ROUND_SIZE, DEFAULT_AUDIT_SIZE = 40, 20, 50, 100
MAX_SHEET_ROWS = 100_000

log = logging.getLogger("gpu_sampling")


@dataclass(frozen=True)
class ExportedSheet:
    path: Path
    batch_number: int  # 1-based
    n_rows: int
    duplicate_count: int  # audit rows that are omitted because they duplicate a row on the sheet
    is_audit: bool
    class_names: ClassNames | None


def export_sheet(
    job: Job,
    n_rows: int | None,
    suffix: str,
    class_names: ClassNames | None,
    *,
    audit: bool,
    like: str | list[int] | None,
    part: int | None,
    strategy: str | None = None,
) -> ExportedSheet:
    """Query rows and write their sheet to an unused path. Call it inside `JobContext.hold_command_lock`.

    The sheet is recorded as pending before its batch is. If the process stops before the file is written,
    the next call writes it, so no queried row is left without a sheet.
    """
    context = get_context(job)
    directory, _ = context.get_directory_and_table()
    if n_rows is not None and n_rows > MAX_SHEET_ROWS:
        raise InputError(f"A sheet holds at most {MAX_SHEET_ROWS:,} rows; got {n_rows:,}. Use `sample`.")
    metadata = _apply_class_names(context.store.read_sheet_metadata(), class_names)
    unwritten = context.state.batches[metadata.pending.batch :] if metadata.pending else []
    if unwritten and not unwritten[0].is_interactive:
        sheet = _write_pending_sheet(context, metadata)
        log.warning("The previous pick was interrupted. Its rows are in %s.", sheet.path.name)
        actual = (sheet.is_audit, sheet.path.suffix, context.state.batches[sheet.batch_number - 1].part)
        if actual == (audit, suffix, part) and n_rows in (None, sheet.n_rows) and not (like or strategy):
            return sheet
    index = len(context.state.batches)
    name = find_unused_path(directory.path / format_sheet_name(index + 1, audit, suffix)).name
    metadata = replace(metadata, pending=PendingSheet(index, name))
    with context.store.transaction() as transaction:
        transaction.sheet_metadata = metadata
    is_review = apply_strategy(context.state, strategy).target_recall is not None
    if audit:
        rows = job.audit(n_rows or choose_audit_size(job), part)
    else:
        default_size = REVIEW_ROUND_SIZE if is_review else LATER_ROUND_SIZE if index else FIRST_ROUND_SIZE
        rows = job.pick(n_rows or default_size, like, strategy=strategy)
    if not len(rows):
        raise InputError("No row is left to pick: each has been picked, or duplicates one that has.")
    return _write_pending_sheet(context, metadata)


def choose_audit_size(job: Job) -> int:
    is_review = get_context(job).state.target_recall is not None
    return (is_review and job.get_review_status().audit_size) or DEFAULT_AUDIT_SIZE


def import_sheet(
    job: Job,
    file_name: str,
    class_names: ClassNames | None,
    options: ReadOptions | None,
    annotator: str | None,
    *,
    correct: bool,
    any_row: bool,
) -> Round:
    """Learn a sheet's labels. Only with `correct` can it change one, so an outdated sheet reverts nothing.

    Without `correct`, where `annotator` disagrees with another named annotator, both answers are kept.
    """
    path, context = to_path(file_name).expanduser(), get_context(job)
    state, (_, table) = context.state, context.get_directory_and_table()
    annotator = (annotator or "").strip() or None
    if has_row_hashes(path, options):
        positive, negative = class_names or (None, None)
        return job.import_labels(path, positive=positive, negative=negative, correct=correct, options=options)
    _check_source_job(path, context)
    answer = LabelEntry(0, None, annotator=annotator)
    disputable = {row for row in state.labels if is_protected(state.active_entries[row], answer)}
    metadata = context.store.read_sheet_metadata()
    sheet = read_sheet(
        path,
        state.job_id,
        former_rows=state.identities.former_rows,
        queried=range(context.pool.n_rows) if any_row else set(state.queried.tolist()),
        any_job=any_row,
        class_names=class_names or metadata.class_names,
        former_labels=None if class_names else metadata.former_labels,
        known_labels={} if correct else {row: state.labels[row] for row in state.labels.keys() - disputable},
        options=options,
    )
    if sheet.labels:
        batches = (batch.rows for batch in state.batches if not sheet.labels.keys().isdisjoint(batch.rows))
        is_strict = sheet.is_untagged and (any_row or bool(state.identities.former_rows))
        check_row_alignment(path, sheet, set().union(*batches), table, is_strict=is_strict)
    else:
        log.warning("%s has no labels. If it is open in a spreadsheet program, save it first.", file_name)
    labels = propagate_labels(partial(find_first_duplicates, table), state, sheet.labels)
    subclass_by_row = read_subclasses(path, sheet, table, {} if correct else state.subclass_by_row)
    originals = find_first_duplicates(table, list(labels)) if subclass_by_row else {}
    subclasses = [subclass_by_row.get(r if r in sheet.labels else originals.get(r, r)) for r in labels]
    rows = np.array(list(labels), np.int64)
    return job.learn(rows, list(labels.values()), subclasses, by=annotator, decide=correct)


def _check_source_job(path: Path, context: JobContext) -> None:
    """An earlier release's labels.csv has only row numbers, but the job.json beside it names its table."""
    if path.name != LABELS_FILE or not (path.parent / JOB_FILE).is_file():
        return
    old_parts = []
    with suppress(InputError):  # the file also serves to recover from a damaged job.json
        old_parts = JobStore(JobDirectory(path.parent)).read_snapshot().config.parts
    old, new = (
        [f["crc32"] for part in parts for f in part.files] for parts in (old_parts, context.config.parts)
    )
    if new and old != new[: len(old)]:
        raise InputError(
            f"{path} has only row numbers, which refer to another version of the table. Restore that "
            "version, run `export-labels` on its job, and import the result."
        )


def set_class_names(
    store: JobStore, transaction: Transaction, class_names: ClassNames, default: ClassNames | None = None
) -> None:
    """`default` holds the names that were displayed while none were stored."""
    metadata, state = store.read_sheet_metadata(), transaction.state
    is_in_use = state.labels or not all(batch.is_interactive for batch in state.batches)
    old_names = metadata.class_names or default if is_in_use else None
    transaction.sheet_metadata = rename_classes(metadata, old_names, class_names)


def _apply_class_names(metadata: SheetMetadata, class_names: ClassNames | None) -> SheetMetadata:
    if class_names is None:
        return metadata
    build_label_map(class_names)  # rejects the names that `learn` would reject
    stored = metadata.class_names
    if stored and list(map(normalize_name, stored)) != list(map(normalize_name, class_names)):
        problem = f"This job's sheets use {stored[0]!r} and {stored[1]!r}, and new words could change"
        raise InputError(f"{problem} what they mean. Do not change ", *CLASS_NAME_OPTIONS, ".")
    return replace(metadata, class_names=class_names)


def _write_pending_sheet(context: JobContext, metadata: SheetMetadata) -> ExportedSheet:
    assert metadata.pending is not None
    directory, table = context.get_directory_and_table()
    state, index, class_names = context.state, metadata.pending.batch, metadata.class_names
    while state.batches[index].is_interactive:  # the labelling page added it just before the query began
        index += 1
    batch, path = state.batches[index], directory.path / metadata.pending.name
    rows = np.array(batch.rows, np.int64)
    if batch.audit:
        rows = np.array(list(dict.fromkeys(find_first_duplicates(table, batch.rows).values())), np.int64)
    if not path.exists():
        cells, encoding = table.take_cells(rows), context.input.columns
        if encoding and encoding.history:
            cells = HistorySummary(context, encoding.history).append_columns(cells, rows)
        with directory.translate_os_errors("written"):
            write_sheet(path, state.job_id, rows, cells, class_names, context.sources)
    with context.store.transaction() as transaction:
        transaction.sheet_metadata = replace(metadata, pending=None)
    duplicate_count = len(batch.rows) - len(rows)
    return ExportedSheet(path, index + 1, len(rows), duplicate_count, batch.audit is not None, class_names)
