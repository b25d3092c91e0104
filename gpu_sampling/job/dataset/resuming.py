"""Resuming a stored job. If its table has changed, a job with IDs follows it."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_sampling.io.column_names import find_columns
from gpu_sampling.io.job_layout import LABELS_FILE
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.job.dataset import parts
from gpu_sampling.job.dataset.following import follow_rows
from gpu_sampling.job.dataset.opening import (
    OpenPart,
    OpenRequest,
    check_seed,
    concatenate_parts,
    locate_parts,
    open_stored_parts,
)
from gpu_sampling.job.dataset.parts import PoolPart, TableChangedError
from gpu_sampling.job.directory import JobDirectory
from gpu_sampling.job.identity import RowIndex
from gpu_sampling.job.state import JobConfig
from gpu_sampling.job.store import JobStore
from gpu_sampling.preprocessing.encoders.base import ExcludedColumn
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import format_list

_NEW_REASON = "added to the table"

log = logging.getLogger("gpu_sampling")


def resume_job(request: OpenRequest, store: JobStore, directory: JobDirectory) -> list[OpenPart]:
    """Open the pool of the job in `store`. The caller holds the command lock."""
    store.verify_labels_file()
    stored, state, requires_rewrite = store.read_snapshot()
    check_seed(request, state)
    config = stored
    if request.embedding_model and stored.columns and (model := stored.columns.embedding_model):
        columns = stored.columns.replace_embedding_model(model.replace_name(request.embedding_model))
        config = replace(stored, columns=columns)
    try:
        open_parts, config = _open_unchanged_parts(request, config, directory)
        has_changed = False
    except TableChangedError as error:
        if not state.identities.id_column:
            remedy = f" Or start a job in a new directory, and import this one's {LABELS_FILE}."
            raise TableChangedError(*error.parts, remedy if state.identities.rows else "") from None
        open_parts, config = _open_changed_parts(request, config, directory)
        has_changed = True
    open_parts, config = _list_new_columns(open_parts, config)
    if not has_changed and not ((requires_rewrite or config != stored) and directory.is_writable):
        return open_parts
    index, followed, changes = RowIndex(*concatenate_parts(open_parts)), state, list[str]()
    if has_changed:
        followed, changes = follow_rows(state, stored, config, index)
    if has_changed or config.columns != stored.columns:
        followed = index.identify_rows(followed.clear_identities())
    with store.transaction() as transaction:
        if followed is not state:
            if transaction.state != state:
                raise InputError("The labelling page changed the job just now. Stop it, and try again.")
            # A crash after the commit would leave the old row numbers, which look like a user's edit.
            (directory.path / LABELS_FILE).unlink(missing_ok=True)
            transaction.state = replace(followed, log=list(followed.log))
        transaction.config = config
    if config.columns and stored.columns and (added := config.columns.names[len(stored.columns.names) :]):
        changes.append(f"New columns, which are not features until you keep them: {format_list(added)}.")
    if changes:
        log.warning("The job's table has changed. %s", " ".join(changes))
    return open_parts


def _open_unchanged_parts(
    request: OpenRequest, config: JobConfig, directory: JobDirectory
) -> tuple[list[OpenPart], JobConfig]:
    has_files = bool(config.parts[0].files)
    if request.data is not None and bool(request.paths) != has_files:
        origin = "files" if has_files else "data in memory"
        raise TableChangedError(f"The job in {directory.path} was created from {origin}, so X must be too.")
    located = locate_parts(request, config.parts, directory.path, parts.attach_files)
    open_parts = open_stored_parts(request, replace(config, parts=located), directory)
    if not has_files:
        located[0] = parts.attach_checksum(located[0], open_parts[0].pool)
    if not (request.options or ReadOptions()).is_consistent_with(located[0].options):
        raise InputError("This job's reading options cannot change once it has begun. Omit them.")
    for expected, actual in zip(located, open_parts, strict=True):
        if actual.pool.n_rows != expected.n_rows:
            raise InputError(
                f"The job's table now reads as {actual.pool.n_rows:,} rows, not {expected.n_rows:,}, so its "
                "labels may be misaligned. Use the release of gpu_sampling that created the job."
            )
    return open_parts, replace(config, parts=located)


def _open_changed_parts(
    request: OpenRequest, config: JobConfig, directory: JobDirectory
) -> tuple[list[OpenPart], JobConfig]:
    first, *rest = config.parts
    first = replace(first, checksum=None)
    if request.options and not request.options.is_consistent_with(first.options):
        first = replace(first, options=request.options)
    if request.data is not None and not request.paths:
        first = replace(first, locations=[], pinned_files=None, files=[])
    located = locate_parts(request, [first, *rest], directory.path, _attach_changed_files)
    try:
        open_parts = open_stored_parts(request, replace(config, parts=located), directory)
    except InputError as error:
        raise InputError("The job's table has changed. Its labels are safe. ", *error.parts) from error
    located = [replace(p, n_rows=o.pool.n_rows) for p, o in zip(located, open_parts, strict=True)]
    if not located[0].files:
        located[0] = parts.attach_checksum(located[0], open_parts[0].pool)
    assert config.columns is not None
    return open_parts, replace(
        config, parts=located, columns=replace(config.columns, n_rows=located[0].n_rows)
    )


def _attach_changed_files(part: PoolPart, paths: Any, directory: Path) -> PoolPart:
    """A directory that has only gained files is still refused, since `add` keeps the audits."""
    with suppress(TableChangedError):
        return parts.attach_files(part, paths, directory)
    changed = parts.attach_files(replace(part, files=[]), paths, directory)
    old, new = ({(file["bytes"], file["crc32"]) for file in p.files} for p in (part, changed))
    return parts.attach_files(part, paths, directory) if old and old < new else changed


def _list_new_columns(open_parts: list[OpenPart], config: JobConfig) -> tuple[list[OpenPart], JobConfig]:
    """Append the columns that the first part has gained to the encoding, so that they can be chosen."""
    first, columns = open_parts[0], config.columns
    table = first.input.table
    if columns is None or table is None or not (table.has_header and columns.has_header):
        return open_parts, config
    known = {*find_columns(columns.names, table.names), *table.excluded_columns}
    added = tuple(ExcludedColumn(name, _NEW_REASON) for j, name in enumerate(table.names) if j not in known)
    assert first.input.columns is not None
    opened = replace(first.input.columns, columns=first.input.columns.columns + added, n_rows=columns.n_rows)
    first = first._replace(input=replace(first.input, columns=opened))
    return [first, *open_parts[1:]], replace(
        config, columns=replace(columns, columns=columns.columns + added)
    )
