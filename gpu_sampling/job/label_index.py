"""Lookup tables of the label log, which are extended as it grows instead of being rebuilt."""

from __future__ import annotations

from typing import NamedTuple

from gpu_sampling.job.label_log import LabelEntry, find_disputed_entries, get_effective_entry


class LabelIndex(NamedTuple):
    """Each table is keyed by row, and is in labelling order. None is modified once it is built."""

    log: list[LabelEntry]
    active: dict[int, list[LabelEntry]]  # the entries that have not been undone, oldest first; never empty
    effective: dict[int, LabelEntry]
    labels: dict[int, bool]
    disputes: dict[int, list[LabelEntry]]

    def update_log(self, log: list[LabelEntry]) -> LabelIndex:
        """The index of `log`. If that starts with `self.log`, only its later entries are read."""
        if log is self.log or log == self.log:
            return self
        if log[: len(self.log)] != self.log:
            return EMPTY_INDEX.update_log(log)
        index = LabelIndex(
            log, self.active.copy(), self.effective.copy(), self.labels.copy(), self.disputes.copy()
        )
        for entry in log[len(self.log) :]:
            index._add_entry(entry)
        return index

    def _add_entry(self, entry: LabelEntry) -> None:
        row, earlier = entry.row, self.active.get(entry.row, [])
        entries = self.active[row] = earlier[:-1] if entry.action == "undo" else [*earlier, entry]
        if not entries:
            del self.active[row]
        if effective := get_effective_entry(entries):
            self.effective[row], self.labels[row] = effective, bool(effective.label)
        elif row in self.labels:
            del self.effective[row], self.labels[row]
        self.disputes.pop(row, None)
        if len(entries) > 1 and (disputed := find_disputed_entries(entries)):
            self.disputes[row] = disputed


EMPTY_INDEX = LabelIndex([], {}, {}, {}, {})
