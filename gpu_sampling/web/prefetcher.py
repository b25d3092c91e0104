"""Trains and queries in the background, so that the next row is ready before it is requested."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gpu_sampling.evaluation.review_status import ReviewStatus
from gpu_sampling.execution.progress import track_progress
from gpu_sampling.job.context import JobContext
from gpu_sampling.utils.errors import DeviceError, InputError
from gpu_sampling.web.labeling_service import LabelingService

ROUND_SIZE = 5  # rows queried after each training
_RESERVE_SIZE = 40  # rows for an annotator who is faster than training; queried again after half as many
_SEARCH_SIZE = 10


@dataclass
class TaskProgress:
    """The running task, and the number of rows that its scan has read. `total` is 0 if unknown."""

    description: str = ""
    done: int = 0
    total: int = 0

    @contextmanager
    def track_task(self, description: str) -> Iterator[None]:
        def update_progress(done: int, total: int) -> None:
            self.done, self.total = done, total

        self.description = description
        try:
            with track_progress(update_progress):
                yield
        finally:
            self.description, self.done, self.total = "", 0, 0


class QueryPrefetcher:
    """Proposes rows. The job records a row only when `service` assigns it.

    `preload_rows` is called with the rows that may be displayed soon.
    """

    def __init__(
        self,
        context: JobContext,
        service: LabelingService,
        progress: TaskProgress,
        preload_rows: Callable[[Sequence[int]], object],
    ) -> None:
        self._context, self._service = context, service
        self._progress, self._preload_rows = progress, preload_rows
        self._round_rows: list[int] = []
        self._reserve_rows: list[int] = []
        self._reserve_expiry = 0  # the number of queried rows at which the reserve is queried again
        self._statistics = context.statistics  # the job replaces it when its columns or rows change
        self._target_recall = context.state.target_recall  # it selects the query strategy
        self.wake_event = threading.Event()  # set it after a row is displayed
        self.log_length = 0  # of the state that the current round was queried from
        self.min_log_length = 0  # a round that was queried from a shorter log is discarded
        self.is_exhausted = False
        self.review_status: ReviewStatus | None = None  # as of the last round of a review
        self.leakage_error: InputError | None = None  # as of the last `acquire_job`
        self.query_error: Exception | None = None  # raised by the last `refill_queue`

    @property
    def rows(self) -> list[int]:
        """In order of priority. Some may have been queried since they were proposed."""
        is_current = self._service.state.target_recall == self._target_recall
        return self._round_rows + self._reserve_rows if is_current else []

    def run_forever(self) -> None:
        while True:
            try:
                self.refill_queue()
                self.query_error = None
            except (InputError, DeviceError) as error:
                self.query_error = error
            self.wake_event.wait()
            self.wake_event.clear()

    def refill_queue(self) -> None:
        """Query the next round while the last row of the current one is displayed."""
        state = self._service.state
        self.load_pool_changes()
        if pending := state.pending_audit_rows:
            # The end advances in steps, so that the table is not read after every answer.
            self._preload_rows(pending[: _RESERVE_SIZE + len(pending) % (_RESERVE_SIZE // 2)])
            audit = next(audit for audit in state.audits if pending[0] in audit.rows)
            self._service.find_first_duplicates(tuple(audit.rows))  # warms its cache
        is_stale = self.log_length < self.min_log_length or state.target_recall != self._target_recall
        if is_stale or all(map(state.is_queried, self._round_rows)):
            self._round_rows = self._propose_rows(ROUND_SIZE)
            if is_stale:
                self._reserve_rows, self._reserve_expiry, self._target_recall = [], 0, state.target_recall
            self.log_length, self.is_exhausted = len(state.log), not self._round_rows
        if len(state.queried) >= self._reserve_expiry:
            self._reserve_rows = self._propose_rows(_RESERVE_SIZE)
            self._reserve_expiry = len(state.queried) + _RESERVE_SIZE // 2

    def load_pool_changes(self) -> None:
        """Reload the pool if another process has added rows to it, or has changed its columns."""
        latest, loaded = self._service.config, self._context.config
        if latest.n_rows > loaded.n_rows or latest.columns != loaded.columns:
            with self.acquire_job("Reading the changed pool"):
                pass

    def find_similar_rows(self, like: str | list[int]) -> list[int]:
        return self._propose_rows(_SEARCH_SIZE, like)

    @contextmanager
    def acquire_job(self, description: str) -> Iterator[JobContext]:
        """Lock the job for this thread and refresh it. The labelling service is not blocked."""
        context = self._context
        with context.hold_snapshot(), self._progress.track_task(description):
            with self._service.transaction():
                ended = self._service.end_round()
            if ended and (change := context.measure_change(ended.before, ended.after)) is not None:
                with self._service.transaction():
                    self._service.record_change(ended, change)
            context.change_detector.check_unchanged()
            context.refresh_state()
            try:
                yield context
            finally:
                self.leakage_error = context.find_leakage()
                if context.statistics is not self._statistics:
                    self._round_rows, self._reserve_rows, self._reserve_expiry = [], [], 0
                    self._statistics = context.statistics
                    self.wake_event.set()

    def _propose_rows(self, n_rows: int, like: str | list[int] | None = None) -> list[int]:
        with self.acquire_job("Searching the pool" if like else "Learning, and picking rows") as context:
            rows = context.propose_rows(n_rows, like).tolist()
            self._preload_rows(rows)
            if n_rows == ROUND_SIZE and (target_recall := context.state.target_recall):
                self.review_status = context.get_review(context.state).compute_status(target_recall)
            if n_rows == _RESERVE_SIZE:
                context.model_cache.save_entries()
        return rows
