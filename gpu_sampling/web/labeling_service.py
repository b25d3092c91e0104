"""Assigns rows and records answers one at a time. It changes only the job state, so it never scans."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain, filterfalse
from typing import NamedTuple

from gpu_sampling.evaluation.stopping_rule import PredictionChange
from gpu_sampling.job.context import JobContext
from gpu_sampling.job.duplicates import find_first_duplicates, propagate_labels
from gpu_sampling.job.label_log import LabelEntry, get_timestamp, resolve_answer
from gpu_sampling.job.state import Batch, JobState, summarize_round
from gpu_sampling.job.store import Transaction
from gpu_sampling.utils.atomic import make_directory
from gpu_sampling.utils.errors import InputError
from gpu_sampling.web.overlap import OverlapQueue
from gpu_sampling.web.sessions import AnnotatorSession

_LOCK_TIMEOUT_SECONDS = 60.0


class StaleAnswerError(InputError):
    """The row was answered after it was displayed."""


class OpenRound(NamedTuple):
    before: JobState
    after: JobState
    is_audit: bool


class LabelingService:
    """Call its methods inside `transaction`. A row counts as queried once it is assigned."""

    def __init__(self, context: JobContext) -> None:
        directory, _ = context.get_directory_and_table()
        lease_directory = directory.feature_store.directory
        self._store = context.store
        self._store.lock_timeout_seconds = _LOCK_TIMEOUT_SECONDS
        with directory.translate_os_errors("written"):
            make_directory(lease_directory, directory.sources)
        self.state, self.config = context.state, context.config  # as of the latest transaction
        self.sessions: dict[str, AnnotatorSession] = defaultdict(partial(AnnotatorSession, lease_directory))
        self.find_first_duplicates = cache(  # because it reads the cells of a whole audit
            lambda rows: find_first_duplicates(context.get_directory_and_table()[1], rows)
        )
        self.overlap = OverlapQueue()
        self._open_round: OpenRound | None = None

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Load `state`, and commit it on exit. A rollback also restores the open round and undo stacks."""
        with self._store.transaction() as transaction:
            self.state, self.config = transaction.state, transaction.config
            state, open_round = self.state, self._open_round
            undo_stacks = {session: session.undo_stack for session in list(self.sessions.values())}

            def restore_state() -> None:
                self.state, self._open_round = state, open_round
                for session, undo_stack in undo_stacks.items():
                    session.undo_stack = undo_stack

            transaction.on_rollback.append(restore_state)
            yield transaction
            transaction.state = self.state

    def assign_next_row(
        self, session: AnnotatorSession, annotator: str, prefetched: Iterable[int]
    ) -> int | None:
        """Prefer requested rows, the session's own, overlap rows, other displayed rows, then `prefetched`."""
        if self.state.needs_audit_labels:  # a query would end the audits, so the user is asked first
            return self._assign_first_available(session, ())
        state, abandoned = self.state, session.abandoned_rows
        displayed = chain.from_iterable(batch.rows for batch in state.batches if batch.is_interactive)
        unanswered = list(filterfalse(state.active_entries.__contains__, displayed))
        requested = (
            row
            for row in session.requested_rows
            if row not in state.labels and row not in state.held_out_rows
            if row not in state.answered_rows or row in session.reopened_rows
        )
        resumed = [row for row in unanswered if row not in abandoned]
        overlap = self.overlap.find_rows(state, annotator)
        own = (row for row in chain(resumed, overlap) if row == session.row)
        unqueried = filterfalse(state.is_queried, prefetched)
        rows = chain(requested, own, overlap, resumed, unqueried)
        return self._assign_first_available(session, rows)

    def assign_next_audit_row(self, session: AnnotatorSession) -> int | None:
        rows = self.state.pending_audit_rows
        return self._assign_first_available(
            session, chain([session.row] if session.row in rows else [], rows)
        )

    def assign_row(self, session: AnnotatorSession, row: int | None) -> None:
        session.lease_row(row)
        if row is not None and not self.state.is_queried(row):
            state = self.state.prepare_query()
            batches = list(state.batches)
            rows = batches.pop().rows if batches and batches[-1].is_interactive else []
            self.state = replace(state, batches=[*batches, Batch([*rows, row], is_interactive=True)])

    def record_answer(
        self, session: AnnotatorSession, answer: LabelEntry, log_length: int, *, resolves_dispute: bool
    ) -> None:
        """`log_length` dates from when the row was displayed. A label given since then is not replaced."""
        state, row = self.state, answer.row
        later_entries = [entry for entry in state.log[log_length:] if entry.row == row]
        if any(last in later_entries and last.label == answer.label for last, *_ in session.undo_stack[-1:]):
            return  # a repeated request
        labels: dict[int, bool | None] = {row: answer.label}
        if answer.label is not None:
            labels = {**labels, **propagate_labels(self.find_first_duplicates, state, {row: answer.label})}
        elif row in state.labels and row not in self.overlap.find_rows(state, answer.annotator or ""):
            is_new_note = answer.note and all(answer.note != e.note for e in state.active_entries[row])
            if not is_new_note and answer.subclass in (None, "", state.effective_entries[row].subclass):
                return
        answers = (answer._replace(row=target, label=label) for target, label in labels.items())
        entries = [resolve_answer(a, state.active_entries.get(a.row, []), resolves_dispute) for a in answers]
        if later_entries and row in state.labels and entries[0].action == "label":
            raise StaleAnswerError(f"Row {row} was just answered elsewhere, so your answer was not saved.")
        session.undo_stack += (self._append_entries(entries),)
        session.undone_entries.pop(row, None)
        session.reopened_rows.discard(row)
        if row in session.requested_rows:
            session.min_log_length = len(state.log) + 1

    def undo_answer(self, session: AnnotatorSession, row: int) -> bool:
        """Undo the session's last answer, if it was for `row`. If a later one follows it, return False."""
        if not session.undo_stack or session.undo_stack[-1][0].row != row:
            return True
        entries, session.undo_stack = session.undo_stack[-1], session.undo_stack[:-1]
        if any(self.state.active_entries.get(entry.row, [])[-1:] != [entry] for entry in entries):
            return False
        self._append_entries([LabelEntry(e.row, None, annotator=e.annotator, action="undo") for e in entries])
        session.undone_entries[row] = entries[0]
        return True

    def release_unanswered_rows(self, session: AnnotatorSession) -> None:
        """Call before an audit, whose intervals must allow any label on a queried but unanswered row."""
        session.lease_row(None)
        batches = list(self.state.batches)
        retained = self.state.answered_rows | session.get_rows_leased_by_others()
        for index, batch in reversed(list(enumerate(batches))):
            if batch.audit:  # its sampling frame excludes the earlier batches, so they cannot change
                break
            if batch.is_interactive:
                batches[index] = replace(batch, rows=[row for row in batch.rows if row in retained])
        self.state = replace(self.state, batches=batches)

    def end_round(self) -> OpenRound | None:
        """Close and return the open round, so that later answers start a new one."""
        ended, self._open_round = self._open_round, None
        return ended

    def record_change(self, ended: OpenRound, change: PredictionChange) -> None:
        """Store the prediction change of the round `ended`, which is known only after training."""
        rounds, index = list(self.state.rounds), len(ended.before.rounds)
        if len(ended.after.rounds) > index:
            rounds[index] = summarize_round(ended.before, ended.after, change)
            self.state = replace(self.state, rounds=rounds)

    def _assign_first_available(self, session: AnnotatorSession, rows: Iterable[int]) -> int | None:
        unavailable = session.get_rows_leased_by_others()
        row = next((row for row in rows if row not in unavailable), None)
        self.assign_row(session, row)
        return row

    def _append_entries(self, entries: list[LabelEntry]) -> list[LabelEntry]:
        """Extend the open round, unless a later round exists or only one of the two is an audit round."""
        state, open_round = self.state, self._open_round
        is_audit, timestamp = entries[0].row in state.held_out_rows, get_timestamp()
        before, rounds = state, state.rounds
        if open_round and open_round.is_audit == is_audit and len(open_round.after.rounds) == len(rounds):
            before, rounds = open_round.before, rounds[: len(open_round.before.rounds)]
        entries = [entry._replace(time=timestamp, round=len(rounds) + 1) for entry in entries]
        after = replace(state, log=[*state.log, *entries], rounds=rounds)
        round_ = summarize_round(before, after, None)
        self.state = replace(after, rounds=[*rounds, round_]) if round_.number > len(rounds) else after
        self._open_round = OpenRound(before, self.state, is_audit)
        return entries
