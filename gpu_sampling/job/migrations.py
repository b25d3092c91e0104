"""Decoding the earlier formats of job.json. No other module knows them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_sampling.detector.migrations import upgrade_columns, upgrade_scorer
from gpu_sampling.io.job_layout import LABELS_FILE
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.readers.directories import expand_paths, make_natural_sort_key
from gpu_sampling.io.readers.files import get_format_suffix
from gpu_sampling.job.dataset.parts import PoolPart, list_candidate_paths, pin_files
from gpu_sampling.job.label_log import LabelEntry
from gpu_sampling.job.labels_file import parse_labels
from gpu_sampling.job.serialization import decode_job, verify_checksum
from gpu_sampling.job.state import Archive, Batch, JobConfig, JobState, Round, Snapshot
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.serialization import JOB_FORMAT, StateDict, load_fields

log = logging.getLogger("gpu_sampling")

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq", ".parq", ".npy", *_WORKBOOK_SUFFIXES)


def decode_any_job_format(record: StateDict, directory: Path, pool_paths: Sequence[Any] | None) -> Snapshot:
    """Decode job.json in any released format. Nothing is written: the next commit saves the current one.

    `pool_paths` is the current location of the pool's files, if the user gave one.
    """
    is_job = record["format"] == JOB_FORMAT.header["format"]
    if is_job and record["version"] == 1:
        return _decode_job_format_1(record, directory, pool_paths)
    if not (is_job and record["version"] == 2):  # format 3 has the same keys as format 2
        JOB_FORMAT.check_header(record, directory)
    return Snapshot(*decode_job(record, directory))


def _decode_job_format_1(record: StateDict, directory: Path, pool_paths: Sequence[Any] | None) -> Snapshot:
    verify_checksum(record)
    columns = upgrade_columns(record["columns"]) if record["columns"] else None
    encoding = TableEncoding.from_dict(columns) if columns else None
    config = JobConfig([_upgrade_part(record, directory, pool_paths)], encoding)
    batches = [_upgrade_batch(batch, number, columns) for number, batch in enumerate(record["batches"], 1)]
    rounds = [load_fields(Round, round_) for round_ in record["rounds"]]
    state = _import_labels(JobState(record["id"], record["seed"], batches, rounds), directory, config.n_rows)
    return Snapshot(config, state, requires_rewrite=True)


def _upgrade_part(record: StateDict, directory: Path, pool_paths: Sequence[Any] | None) -> PoolPart:
    """Labels are keyed by position, so the files, the tab and the rows that format 1 read are pinned."""
    pool, options = record["pool"], ReadOptions.from_json(record["options"])
    if "files" not in pool:
        return PoolPart(record["rows"], options, checksum=pool["checksum"])
    names = [file["name"] for file in pool["files"]]
    has_tabs = any(get_format_suffix(Path(name)) in _WORKBOOK_SUFFIXES for name in names)
    options = replace(options, tidy=False, tab=1 if has_tabs and options.tab is None else options.tab)
    part = PoolPart(record["rows"], options, locations=pool["places"], files=pool["files"])
    for roots in map(expand_paths, [pool_paths] if pool_paths else list_candidate_paths(part, directory)):
        files = [(index, file) for index, root in enumerate(roots) for file in _list_tables(root)]
        if any(map(Path.is_dir, roots)) and [file.name for _, file in files] == names:
            return pin_files(part, roots, files) if len(roots) == len(part.locations) else part
    return part  # the pool is not a directory, or has changed, which opening it will report


def _list_tables(root: Path) -> list[Path]:
    """Format 1 recognised a table by its suffix alone."""
    if not root.is_dir():
        return [root]
    entries = [path for path in root.iterdir() if not path.name.startswith((".", "_", "~$"))]
    tables = {path for path in entries if get_format_suffix(path) in _TABLE_SUFFIXES and not path.is_dir()}
    children = tables | {path for path in entries if path.is_dir() and ("=" in path.name or not tables)}
    return [file for path in sorted(children, key=make_natural_sort_key) for file in _list_tables(path)]


def _upgrade_batch(record: StateDict, number: int, columns: StateDict | None) -> Batch:
    if (audit := record["audit"]) is None:
        return Batch(record["rows"])
    design: StateDict = {name: np.array(audit[name], np.int64) for name in ("edges", "brought")}
    design |= {"scorer": upgrade_scorer(audit["scorer"]), "columns": columns}
    return Batch(record["rows"], Archive(f"audit-{number:02d}.npz", design), record["released"])


def _import_labels(state: JobState, directory: Path, n_rows: int) -> JobState:
    """Format 1 kept labels only in labels.csv. It was written first, so it may be ahead of the rounds."""
    path, last = directory / LABELS_FILE, state.rounds[-1] if state.rounds else None
    n_labels, n_positives = (last.total_labelled, last.total_positives) if last else (0, 0)
    if not n_labels and not path.exists():
        return state
    try:
        lines = parse_labels(path.read_bytes() if path.exists() else b"")
        labels = {row: label for row, (label, _) in lines.items()}
        if 0 < len(labels) < n_labels or max(labels, default=0) >= n_rows:
            raise ValueError(f"expected the job's {n_labels:,} labels, for rows below {n_rows:,}")
    except ValueError as error:
        raise InputError(
            f"{path} is missing, damaged or truncated: {error}. Restore it from a backup, or leave only the "
            "line row,label in it and learn the sheets again."
        ) from None
    rounds, positives = state.rounds if labels else [], sum(labels.values())
    if labels and (len(labels), positives) != (n_labels, n_positives):
        log.warning("%s has labels that belong to no round. They are recorded as a new round.", path)
        added = len(labels) - n_labels
        added_positives = min(added, max(0, positives - n_positives))
        corrected = abs(positives - n_positives - added_positives)
        audited = len(labels.keys() & state.held_out_rows) - sum(round_.audited for round_ in rounds)
        counts = added, added_positives, corrected, min(added, max(0, audited)), len(labels), positives
        rounds = [*rounds, Round(len(rounds) + 1, *counts, change=None, more_labels_help=True)]
    return replace(state, rounds=rounds, log=[LabelEntry(row, label) for row, label in labels.items()])
