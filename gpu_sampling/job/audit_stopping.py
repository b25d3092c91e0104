"""Stopping an audit early. See docs/method/audits.md."""

from collections.abc import Container
from dataclasses import replace

from gpu_sampling.job.label_log import LabelEntry, get_timestamp
from gpu_sampling.job.state import Batch, JobState

_MIN_TRAILING_SKIPS = 3  # fewer are probably hard rows, and not a way to stop


def is_unfinished(state: JobState, audit: Batch) -> bool:
    """Whether `audit` has an unanswered row, or ends in a run of skipped rows."""
    trailing_count = sum(row not in state.labels for row in audit.rows[-_MIN_TRAILING_SKIPS:])
    return trailing_count == _MIN_TRAILING_SKIPS or not state.answered_rows.issuperset(audit.rows)


def stop_audits(state: JobState, leased_rows: Container[int]) -> JobState:
    """Truncate each unfinished audit after its last labelled or leased row. The rest become unqueried.

    An unanswered row that remains is skipped. The caller holds the command lock.
    """
    batches, entries, has_later_audit = list(state.batches), list[LabelEntry](), False
    for index, batch in reversed(list(enumerate(batches))):
        if batch not in state.open_audits:
            continue
        rows = list(batch.rows)
        if is_unfinished(state, batch):
            # A later audit's sampling frame excludes these rows, so they must stay queried.
            while rows and not (has_later_audit or rows[-1] in state.labels or rows[-1] in leased_rows):
                skips = state.active_entries.get(rows.pop(), [])
                entries += [LabelEntry(e.row, None, annotator=e.annotator, action="undo") for e in skips]
            entries += [LabelEntry(row, None) for row in rows if row not in state.answered_rows]
            status = batch.status or {"drawn": len(batch.rows)}
            batches[index] = replace(batch, rows=rows, audit=batch.audit if rows else None, status=status)
        has_later_audit |= bool(rows)
    log = [*state.log, *(entry._replace(time=get_timestamp()) for entry in entries)]
    return replace(state, batches=batches, log=log)
