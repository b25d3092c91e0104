"""Moving a job's state to the rows of a changed table, by their IDs. See docs/labels.md."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress, takewhile

import numpy as np

from gpu_sampling.evaluation.score_store import ScoreStore
from gpu_sampling.io.column_names import find_columns
from gpu_sampling.io.job_layout import LABELS_FILE
from gpu_sampling.job.identity import RowIndex
from gpu_sampling.job.state import Archive, Batch, JobConfig, JobState, RowIdentities
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import format_count, format_list

_MAX_EDITED_FRACTION = 0.2
_SCORE_TOLERANCE = 1e-5  # of an audit's mean score; above the rounding differences between devices


def follow_rows(
    state: JobState, old: JobConfig, new: JobConfig, index: RowIndex
) -> tuple[JobState, list[str]]:
    """Return the renumbered state, and sentences that say what changed.

    The state has a new job ID, which invalidates every cache and every process that has the job open.
    """
    known = state.identities
    new_rows = _find_rows(state, index)
    changes = [f"Its {format_count(len(state.labels), 'label')} followed {known.id_column!r}."]
    if any(row != new_row for row, new_row in new_rows.items()):
        changes.append("Row numbers have changed; earlier sheets can still be learnt.")
    if new.n_rows != old.n_rows:
        changes.append(f"It has {new.n_rows:,} rows, from {old.n_rows:,}.")
    changes += _compare_cells(known, new_rows, index)
    if state.test_audits:
        is_valid = new.row_ranges == old.row_ranges and new_rows.keys() == known.rows.keys()
        if is_valid and _has_same_scores(state, new.row_ranges, index):
            changes.append("The audits still hold.")
        else:
            state = state.release_audits()
            changes.append("The audits sampled other rows, so their labels now train the detector.")
    job_id = os.urandom(4).hex()
    former = {
        former_id: {first: new_rows[row] for first, row in rows.items() if row in new_rows}
        for former_id, rows in known.former_rows.items()
    }
    return replace(
        state,
        job_id=job_id,
        batches=[_renumber_batch(batch, new_rows, job_id) for batch in state.batches],
        log=[entry._replace(row=new_rows[entry.row]) for entry in state.log if entry.row in new_rows],
        identities=replace(known, former_rows=former | {state.job_id: new_rows}),
    ), changes


def _make_error(problem: str) -> InputError:
    return InputError(
        f"The job's table has changed, and the job cannot follow it: {problem}. The labels are safe. Restore "
        f"the table, or start a job in a new directory and import this one's {LABELS_FILE}."
    )


def _find_rows(state: JobState, index: RowIndex) -> dict[int, int]:
    """Map each identified row to its new position. Only unlabelled rows may be absent."""
    known, table = state.identities, index.table
    (column,) = find_columns([known.id_column or ""], table.names) if table else [None]
    if table is None or column is None:
        raise _make_error(f"it lacks the ID column {known.id_column!r}")
    from gpu_sampling.io.row_ids import find_id_problem, find_similar_ids, select_id_matches

    if problem := find_id_problem(table, column):
        raise _make_error(f"{known.id_column!r} {problem}")
    ids = [row_id for row_id, _ in known.rows.values()]
    matches = dict(zip(known.rows, select_id_matches(ids, find_similar_ids(table, column, ids)), strict=True))
    if absent := [known.rows[row][0] for row in state.labels if len(matches[row]) != 1]:
        raise _make_error(f"{known.id_column!r} no longer has the labelled {format_list(absent, 5)}")
    new_rows = {row: rows[0] for row, rows in matches.items() if len(rows) == 1}
    if len(set(new_rows.values())) < len(new_rows):
        raise _make_error(f"several of its IDs in {known.id_column!r} have become one")
    return new_rows


def _compare_cells(known: RowIdentities, new_rows: dict[int, int], index: RowIndex) -> list[str]:
    """Raises InputError if the IDs may now belong to other rows, as after a counter was renumbered."""
    pairs = zip(known.column_sums, find_columns(list(known.column_sums), index.names), strict=True)
    names = {old_name: index.names[j] for old_name, j in pairs if j is not None}
    hashes = index.read_rows(list(new_rows.values()), "", list(names.values()))[1]
    stored = np.array([int(known.rows[row][1][1:], 16) for row in new_rows], np.uint64)
    lost = stored[stored != hashes.sum(axis=0)]
    is_changed = hashes.sum(axis=1) != np.array([known.column_sums[name] for name in names], np.uint64)
    removed = [name for name in known.column_sums if name not in names]
    if len(lost) and (is_changed.any() or not removed):
        found = index.find_hashes(lost, list(names.values()))
        has_moved = 2 * sum(value in found for value in lost.tolist()) > len(lost)
        # Many rows may change only if the unchanged columns still tell the rows apart.
        is_identified = 2 * len(np.unique(hashes[~is_changed].sum(axis=0))) > len(new_rows) + 1
        if has_moved or not (is_identified or len(lost) <= _MAX_EDITED_FRACTION * len(new_rows)):
            raise _make_error(f"the values of {known.id_column!r} now belong to rows with other cells")
    if removed:
        return [f"It no longer has {format_list(removed)}."]
    columns = (
        f", in {format_list([*compress(names, is_changed)])}" if len(new_rows) == len(known.rows) else ""
    )
    return [f"{len(lost):,} of the queried rows have other cells{columns}."] if len(lost) else []


def _has_same_scores(state: JobState, parts: list[range], index: RowIndex) -> bool:
    """An audit is a sample of rows by score, so it holds for any table with the same rows in any order."""
    store = ScoreStore(index.pool)
    return all(
        audit.mean_score is not None
        and math.isclose(
            store.get_or_compute(audit.strata.scorer, parts[audit.strata.part_slice]).compute_mean(),
            audit.mean_score,
            abs_tol=_SCORE_TOLERANCE,
        )
        for audit in state.history.audits
    )


def _renumber_batch(batch: Batch, new_rows: dict[int, int], job_id: str) -> Batch:
    batch = replace(batch, rows=[new_rows[row] for row in batch.rows if row in new_rows])
    if batch.audit is None or (batch.released and not batch.is_review):
        return batch
    design = batch.audit.read_content()

    def renumber_rows(rows: Iterable[int]) -> np.ndarray:
        return np.array([new_rows.get(row, -1) for row in rows], np.int64)

    design = design | {"brought": renumber_rows(design["brought"].tolist())}
    if review := design.get("review"):  # only queried rows have a known ID, so the ranking ends at another
        ranking = takewhile(new_rows.__contains__, review["ranking"].tolist())
        unanswered = renumber_rows(review["unanswered"].tolist())
        design["review"] = review | {"ranking": renumber_rows(ranking), "unanswered": unanswered}
    name = f"{'-'.join(batch.audit.name.split('.')[0].split('-')[:2])}-{job_id}.npz"
    return replace(batch, audit=Archive(name, design))
