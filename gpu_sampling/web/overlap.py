"""Selects the labelled rows that a second annotator labels blind."""

import threading
from collections import defaultdict
from itertools import chain

from gpu_sampling.io.column_names import normalize_name
from gpu_sampling.job.label_log import LabelEntry
from gpu_sampling.job.state import JobState

_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples modulo 1 are evenly spread, even over few rows


class OverlapQueue:
    """It is derived from the log, of which each call reads only the new entries."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reset_index(0.0)

    def find_rows(self, state: JobState, annotator: str) -> dict[int, None]:
        """The rows that await a second label and that `annotator` has not answered, as an ordered set."""
        if not (key := normalize_name(annotator)) or not state.labeling.overlap:
            return {}
        with self._lock:
            self._update_index(state)
            return dict.fromkeys(chain(*(rows for keys, rows in self._pending.items() if key not in keys)))

    def _reset_index(self, fraction: float) -> None:
        self._fraction, self._log_length, self._last_entries = fraction, 0, list[LabelEntry]()
        self._ranks: dict[int, int] = {}  # each row's rank by its first entry
        self._pending: dict[frozenset[str], dict[int, None]] = defaultdict(dict)  # by who has answered them

    def _update_index(self, state: JobState) -> None:
        last_entries = state.log[self._log_length - 1 : self._log_length]  # they differ after a rollback
        if (state.labeling.overlap, last_entries) != (self._fraction, self._last_entries):
            self._reset_index(state.labeling.overlap)
        for row in dict.fromkeys(entry.row for entry in state.log[self._log_length :]):
            if self._ranks.setdefault(row, len(self._ranks) + 1) * _GOLDEN_RATIO % 1 >= self._fraction:
                continue
            for rows in self._pending.values():
                rows.pop(row, None)
            current, entries = state.effective_entries.get(row), state.active_entries.get(row, [])
            annotator_count = len({e.annotator_key for e in entries if e.annotator and e.label is not None})
            if current and current.annotator and annotator_count == 1 and row not in state.held_out_rows:
                self._pending[frozenset(entry.annotator_key for entry in entries)][row] = None
        self._log_length, self._last_entries = len(state.log), state.log[-1:]
