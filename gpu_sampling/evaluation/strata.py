"""Audits, their score strata, and the label history. See docs/method/audits.md."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpu_sampling.backends import Backend, cpu
from gpu_sampling.backends.types import Array, choose_key_dtype
from gpu_sampling.detector.score_bins import N_BINS
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.utils.serialization import StateDict


@dataclass(frozen=True)
class Strata:
    """Ranges of one scorer's score bins, in consecutive parts of the pool from `first_part` on."""

    scorer: Scorer
    edges: np.ndarray  # the first bin of each stratum but the lowest; see `design_strata`
    first_part: int = 0

    def __len__(self) -> int:
        return len(self.edges) + 1

    @cached_property
    def parts(self) -> np.ndarray:
        """The part that each stratum lies in."""
        return self.first_part + np.append(0, self.edges) // N_BINS

    @property
    def part_slice(self) -> slice:
        """The parts of the pool that the strata cover."""
        return slice(self.first_part, int(self.parts[-1]) + 1)

    def assign_rows(self, scores: Array, part: int, backend: Backend = cpu) -> Array:
        """Return the stratum of each of `scores`, which belong to rows of `part`."""
        return backend.look_up_score_bins(scores, self.assign_bins(part).astype(choose_key_dtype(len(self))))

    def assign_bins(self, part: int) -> np.ndarray:
        """Return the stratum of each score bin in `part`."""
        first_bin = (part - self.first_part) * N_BINS
        return np.searchsorted(self.edges, first_bin + np.arange(N_BINS), side="right")


@dataclass(frozen=True)
class Audit:
    """A stratified test sample."""

    rows: list[int]  # in labelling order
    strata: Strata
    ineligible_rows: list[int]  # rows that were queried or labelled before the draw
    mean_score: float | None = None  # over the sampled parts; a changed table must reproduce it
    review_design: StateDict | None = None  # of a review's audit; see `Review.draw_audit`
    drawn_count: int | None = None  # the planned size, if the audit was stopped early

    def get_reached_rows(self, labels: Mapping[int, bool]) -> list[int]:
        """Return the rows up to the last labelled one. The order is random, so any prefix is unbiased."""
        last = max((index for index, row in enumerate(self.rows) if row in labels), default=-1)
        return self.rows[: last + 1]

    def compute_variance_factor(self, labels: Mapping[int, bool]) -> float:
        """The inflation that makes a stopped audit's intervals hold for all stopping times at once."""
        if self.drawn_count is None:
            return 1.0
        return 1 + 2 * math.sqrt(1 - len(self.get_reached_rows(labels)) / self.drawn_count)


@dataclass(frozen=True)
class LabelHistory:
    """The part of a job's state that estimates depend on."""

    seed: int
    queried: np.ndarray  # every row that has been queried or labelled
    labels: Mapping[int, bool]
    audits: Sequence[Audit]
    released_audit_count: int  # other audits, whose labels have become training data
    disputed_rows: Sequence[int] = ()  # labelled rows whose class is unknown, since annotators disagree

    @property
    def audited_rows(self) -> np.ndarray:
        """The labelled rows of the audits, ascending."""
        return np.array(sorted(self.labels.keys() & (row for a in self.audits for row in a.rows)), np.int64)

    def select_rows(self, rows: range) -> LabelHistory:
        """Restrict the history to one part, for counting. The resulting audits are not complete samples."""
        audits = [replace(audit, rows=[row for row in audit.rows if row in rows]) for audit in self.audits]
        queried = self.queried[(self.queried >= rows.start) & (self.queried < rows.stop)]
        labels = {row: label for row, label in self.labels.items() if row in rows}
        disputed_rows = [row for row in self.disputed_rows if row in rows]
        return replace(self, queried=queried, labels=labels, audits=audits, disputed_rows=disputed_rows)
