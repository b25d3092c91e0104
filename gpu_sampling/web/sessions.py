"""Annotator sessions. Each leases the row that it displays, so that no two are assigned the same row.

A lease is an empty file, because other sessions may belong to another process.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from gpu_sampling.job.label_log import LabelEntry

LEASE_TIMEOUT_SECONDS = 4.0  # a lease expires if it is not renewed within this time


class AnnotatorSession:
    def __init__(self, lease_directory: Path) -> None:
        self._lease_directory, self._id = lease_directory, os.urandom(6).hex()
        self.row: int | None = None
        self.requested_rows: list[int] = []  # assigned before any prefetched row
        self.request_description = ""  # the caption of `requested_rows`
        self.reopened_rows: set[int] = set()  # skipped rows among `requested_rows`, until they are answered
        self.abandoned_rows: set[int] = set()  # requested rows that were displayed, and left unanswered
        self.min_log_length = 0  # prefetched rows must come from a model of this many entries
        self.annotator: str | None = None  # None until the first request
        self.history_query: dict[str, str] = {}
        self.undone_entries: dict[int, LabelEntry] = {}  # by row, until it is answered again
        self.undo_stack: tuple[list[LabelEntry], ...] = ()  # the log entries that each answer added

    def lease_row(self, row: int | None) -> None:
        with suppress(OSError):
            self._lease_path.unlink()
        self.row = row
        self._touch_lease()

    def renew_lease(self) -> bool:
        """Return False if the lease expired and another session has the row."""
        is_lost = not self._lease_path.exists() and self.row in self.get_rows_leased_by_others()
        if not is_lost:
            self._touch_lease()
        return not is_lost

    def get_rows_leased_by_others(self) -> set[int]:
        rows = set()
        for path in self._lease_directory.glob("lease-*-*"):
            with suppress(OSError, ValueError):
                if path.stat().st_mtime < time.time() - LEASE_TIMEOUT_SECONDS:
                    path.unlink()
                elif self._id not in path.name:
                    rows.add(int(path.name.rpartition("-")[2]))
        return rows

    def _touch_lease(self) -> None:
        with suppress(OSError):  # at worst, two annotators label the row
            if self.row is not None:
                self._lease_path.touch(0o600)

    @property
    def _lease_path(self) -> Path:
        return self._lease_directory / f"lease-{self._id}-{self.row}"
