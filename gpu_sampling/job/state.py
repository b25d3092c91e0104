"""A job's persistent state. Everything else is derived from it and the pool."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, compress, filterfalse, pairwise
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.evaluation.stopping_rule import CONVERGENCE_TOLERANCE, PredictionChange
from gpu_sampling.evaluation.strata import Audit, LabelHistory, Strata
from gpu_sampling.io.column_names import normalize_name
from gpu_sampling.job import label_log
from gpu_sampling.job.dataset.parts import PoolPart
from gpu_sampling.job.label_index import EMPTY_INDEX, LabelIndex
from gpu_sampling.job.label_log import LabelEntry
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.serialization import DESERIALIZATION_ERRORS, StateDict, declare_field, read_archive

log = logging.getLogger("gpu_sampling")


class LabelColumn(NamedTuple):
    """A column of existing labels, and the user's words for the classes in it."""

    name: str
    positive: str | None = None
    negative: str | None = None


@dataclass(frozen=True)
class JobConfig:
    """The job's pool, its encoding and its learner."""

    parts: list[PoolPart]
    columns: TableEncoding | None
    kept_columns: list[str] = field(default_factory=list)  # features that are exempt from the leakage check
    learner: StateDict | None = None  # see `dump_learner`

    @property
    def n_rows(self) -> int:
        return sum(part.n_rows for part in self.parts)

    @property
    def row_ranges(self) -> list[range]:
        """The rows of each part."""
        boundaries = accumulate((part.n_rows for part in self.parts), initial=0)
        return [range(start, stop) for start, stop in pairwise(boundaries)]


class LabelingSettings(NamedTuple):
    """`overlap` is the fraction of labelled rows that the labelling page shows to a second annotator."""

    instructions: str = ""
    overlap: float = 0.0


class PendingSheet(NamedTuple):
    """A sheet that `pick` has begun to write."""

    batch: int
    name: str


@dataclass(frozen=True)
class SheetMetadata:
    class_names: tuple[str, str] | None = None  # the user's names for the rare class and for the rest
    pending: PendingSheet | None = None
    former_labels: dict[str, int] = field(default_factory=dict)  # by earlier class name, normalized


@dataclass
class Archive:
    """Data too large for job.json. A stored job keeps it in a separate file, which is loaded lazily."""

    name: str
    content: StateDict | None = field(default=None, compare=False, repr=False)
    path: Path | None = field(default=None, compare=False)  # None until it is written

    def read_content(self) -> StateDict:
        if self.content is None:
            assert self.path is not None
            try:
                self.content = read_archive(self.path)
            except (OSError, *DESERIALIZATION_ERRORS) as error:
                raise InputError(f"{self.path} is missing or damaged ({error}).") from error
        return self.content


@dataclass(frozen=True)
class Round:
    """Picked rows are far richer in positives than the pool, so none of these counts is an estimate."""

    number: int = declare_field("number")
    labelled: int = declare_field("labelled")  # new labels
    found: int = declare_field("found")  # positives among them
    corrected: int = declare_field("corrected")  # earlier labels that changed
    audited: int = declare_field("audited")  # of the new and changed labels, those that test the detector
    total_labelled: int = declare_field("total_labelled")
    total_positives: int = declare_field("total_positives")
    change: float | None = declare_field("change")  # the fraction of flagged rows that changed, if known
    more_labels_help: bool = declare_field("more_labels_help")
    is_review: bool = declare_field("review", default=False)  # the job was sampling by relevance

    def __str__(self) -> str:
        if not self.labelled + self.corrected:
            return f"No new labels. In all: {self.total_labelled} labels, {self.total_positives} positive."
        corrected = f", {self.corrected} corrected" if self.corrected else ""
        return (
            f"Round {self.number}: {self.labelled} new labels, {self.found} positive{corrected}. "
            f"In all: {self.total_labelled} labels, {self.total_positives} positive. {self.advice}"
        )

    @property
    def trained_on(self) -> int:
        return self.labelled + self.corrected - self.audited

    @property
    def advice(self) -> str:
        if self.is_review and self.total_positives:
            return "Only the review's status tells when enough of the positives are found."
        if self.audited and not self.trained_on:
            return "These are audit labels: they test the detector and do not change it."
        if not self.total_positives:
            return (
                "No positive has been found yet, so the next round keeps exploring. A first example helps "
                "most: if you know what you are looking for, pick rows `like` a phrase or a known row."
            )
        if not self.more_labels_help:
            return "The detector has settled; more labels are unlikely to help much."
        if self.change is None:
            return "More labels should help."
        if self.change < CONVERGENCE_TOLERANCE:
            return "This changed little of what the detector flags, but it is too soon to call it settled."
        return f"This changed {self.change:.0%} of what the detector flags; more labels should still help."


@dataclass(frozen=True)
class Batch:
    """The rows that one `pick` or `audit` queried."""

    rows: list[int] = declare_field("rows")
    audit: Archive | None = declare_field("audit", default=None)  # an audit's sampling design
    released: bool = declare_field("released", default=False)  # an audit whose labels now train the detector
    part: int | None = declare_field("part", default=None)  # the part that an audit was restricted to
    is_interactive: bool = declare_field("one_by_one", default=False)  # queried by the labelling page
    is_review: bool = declare_field("review", default=False)  # an audit drawn uniformly, to certify recall
    status: StateDict | None = declare_field("status", default=None)  # of a stopped audit: {"drawn": size}


@dataclass(frozen=True)
class RowIdentities:
    """What a stored job needs to find its queried rows again if the table changes."""

    id_column: str | None = None  # "" if the table has none, and None if it has not been inferred
    is_explicit: bool = False
    rows: dict[int, tuple[str, str]] = field(default_factory=dict)  # each row's ID and hash
    column_sums: dict[str, int] = field(default_factory=dict)  # each column's hashes, summed over `rows`
    former_rows: dict[str, dict[int, int]] = field(default_factory=dict)  # by former job ID: old row to new


@dataclass(frozen=True)
class JobState:
    job_id: str
    seed: int
    batches: list[Batch] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    log: list[LabelEntry] = field(default_factory=list)
    threshold: StateDict | None = None  # see `ThresholdSetting`
    identities: RowIdentities = field(default_factory=RowIdentities)
    label_column: LabelColumn | None = None
    labeling: LabelingSettings = field(default_factory=LabelingSettings)
    target_recall: float | None = None  # set during a review, when `pick` samples by relevance
    index: LabelIndex = field(default=EMPTY_INDEX, compare=False, repr=False)  # `replace` passes it on

    def __post_init__(self) -> None:
        object.__setattr__(self, "index", self.index.update_log(self.log))

    @property
    def effective_entries(self) -> dict[int, LabelEntry]:
        return self.index.effective

    @property
    def active_entries(self) -> dict[int, list[LabelEntry]]:
        return self.index.active

    @property
    def disputes(self) -> dict[int, list[LabelEntry]]:
        """The conflicting entries of each row on which annotators disagree."""
        return self.index.disputes

    @cached_property
    def answered_rows(self) -> set[int]:
        """The rows that were labelled or skipped."""
        return set(self.index.active)

    @property
    def labels(self) -> dict[int, bool]:
        """By row; True is the rare class."""
        return self.index.labels

    @cached_property
    def pending_audit_rows(self) -> list[int]:
        """In the order that they are to be labelled."""
        return list(filterfalse(self.index.active.__contains__, _concatenate_rows(self.open_audits)))

    @property
    def subclass_counts(self) -> dict[str, int]:
        return dict(Counter(self.subclass_by_row.values()).most_common())

    @cached_property
    def subclass_by_row(self) -> dict[int, str]:
        """In labelling order. Names that differ only in case or spacing take the first one's form."""
        entries = filter(attrgetter("subclass"), self.effective_entries.values())
        names = {entry.row: str(entry.subclass) for entry in entries}
        keys = {name: normalize_name(name) for name in dict.fromkeys(names.values())}
        canonical_names = {key: name for name, key in reversed(keys.items())}
        return {row: canonical_names[keys[name]] for row, name in names.items()}

    def is_queried(self, row: int) -> bool:
        return row in self.labels or any(row in batch.rows for batch in self.batches)

    @cached_property
    def queried(self) -> np.ndarray:
        """The imported rows, and then the rows of each batch in order."""
        return np.array(self.imported_rows + _concatenate_rows(self.batches), np.int64)

    @cached_property
    def imported_rows(self) -> list[int]:
        """The rows that were labelled without being queried."""
        return sorted(set(self.labels).difference(*(batch.rows for batch in self.batches)))

    def add_answers(self, answers: list[LabelEntry], decide: bool) -> JobState:
        entries = label_log.create_entries(answers, self.active_entries, decide)
        return replace(self, log=[*self.log, *entries])

    def add_audit(self, audit: Audit, columns: TableEncoding | None, part: int | None) -> JobState:
        design = {
            "scorer": audit.strata.scorer.to_dict(),
            "edges": audit.strata.edges,
            "columns": columns.to_dict() if columns else None,
            "brought": np.array(self.imported_rows, np.int64),
            "mean_score": audit.mean_score,
        }
        design |= {"review": audit.review_design} if audit.review_design else {}
        archive = Archive(f"audit-{len(self.batches) + 1:02d}.npz", design)
        batch = Batch(audit.rows, archive, part=part, is_review=bool(audit.review_design))
        return replace(self, batches=[*self.batches, batch])

    def iter_designs(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, StateDict]]:
        """Yield each of these audits with its design, unless its file cannot be read."""
        for batch in batches:
            try:
                assert batch.audit is not None
                yield batch, batch.audit.read_content()
            except InputError as error:
                log.warning("%s That audit gives no estimate until it is restored. No label is lost.", error)

    @property
    def history(self) -> LabelHistory:
        audits = []
        for batch, design in self.iter_designs(self.test_audits):
            if batch.is_review and design["review"]["skips_copies"]:  # so it is no uniform sample of the rows
                continue
            index = self.batches.index(batch)
            strata = Strata(Scorer.from_dict(design["scorer"]), design["edges"], batch.part or 0)
            ineligible_rows = design["brought"].tolist() + _concatenate_rows(self.batches[:index])
            mean_score, drawn_count = design.get("mean_score"), (batch.status or {}).get("drawn")
            audits.append(Audit(batch.rows, strata, ineligible_rows, mean_score, drawn_count=drawn_count))
        released_count = len(self.audits) - len(self.test_audits)
        return LabelHistory(self.seed, self.queried, self.labels, audits, released_count, list(self.disputes))

    @property
    def labelled_rows(self) -> np.ndarray:
        return np.sort(np.fromiter(self.labels, np.int64))

    @property
    def audits(self) -> list[Batch]:
        return [batch for batch in self.batches if batch.audit is not None]

    @property
    def test_audits(self) -> list[Batch]:
        return [batch for batch in self.audits if not batch.released]

    @property
    def open_audits(self) -> list[Batch]:
        """The audits whose answers are still evidence. A review's are, even after they train the detector."""
        return [batch for batch in self.audits if batch.is_review or not batch.released]

    @cached_property
    def held_out_rows(self) -> set[int]:
        """Audit rows test the detector, so they must not train it."""
        return set(_concatenate_rows(self.test_audits))

    def get_training_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that the detector learns from, ascending, and which of them are positive."""
        rows = np.sort(np.fromiter(filterfalse(self.held_out_rows.__contains__, self.labels), np.int64))
        return rows, np.isin(rows, list(compress(self.labels, self.labels.values())))

    @property
    def unanswered_counts(self) -> dict[int, int]:
        """The number of unanswered rows on each incomplete sheet, by batch number."""
        counts = {
            number: sum(row not in self.answered_rows for row in batch.rows)
            for number, batch in enumerate(self.batches, 1)
            if not batch.is_interactive
        }
        return {number: count for number, count in counts.items() if count}

    def merge_state(self, latest: JobState) -> JobState:
        """This state, plus the rows and labels that the labelling page wrote concurrently to `latest`.

        The page's rows are ordered after a new audit, for which they were still eligible.
        """
        known_rows = set(_concatenate_rows(self.batches))
        page_rows = [row for row in _concatenate_rows(latest.batches) if row not in known_rows]
        released = [batch.rows for batch in latest.audits if batch.released]
        batches = [replace(b, released=True) if b.rows in released else b for b in self.batches]
        batches += [Batch(page_rows, is_interactive=True)] if page_rows else []
        return replace(self, batches=batches, rounds=latest.rounds, log=latest.log, labeling=latest.labeling)

    @property
    def needs_audit_labels(self) -> bool:
        """Whether only the test audits hold positives, so that any query would end their estimates."""
        if all(batch.is_review for batch in self.test_audits) and not self.pending_audit_rows:
            return False  # a review keeps the evidence of its released audits
        is_held_out = (row in self.held_out_rows for row, label in self.labels.items() if label)
        return next(is_held_out, False) and all(is_held_out)

    def prepare_query(self, like: str | list[int] | None = None) -> JobState:
        """Release the audits if they may guide this query, or hold the only positives.

        A phrase may come from an audit's errors, and so may an example that was neither picked nor labelled.
        """
        if isinstance(like, str) or (
            like and not set(like) <= set(self.queried.tolist()) - self.held_out_rows
        ):
            return self.release_audits()
        positive_rows = compress(self.labels, self.labels.values())
        if any(self.labels.values()) and self.held_out_rows.issuperset(positive_rows):
            return self.release_audits()
        return self._release_review_audits() if any(b.is_review for b in self.test_audits) else self

    def _release_review_audits(self) -> JobState:
        """A review learns from each finished audit that found a positive."""

        def is_finished(batch: Batch) -> bool:
            return batch.rows[-1] in self.answered_rows and any(map(self.labels.get, batch.rows))

        finished = [b for b in self.test_audits if b.is_review and b.rows and is_finished(b)]
        batches = [replace(b, released=True) if b in finished else b for b in self.batches]
        return replace(self, batches=batches) if finished else self

    def clear_identities(self) -> JobState:
        """The rows are identified again by the next commit, with the table's current columns."""
        return replace(self, identities=replace(self.identities, rows={}, column_sums={}))

    def release_audits(self) -> JobState:
        batches = [replace(batch, released=batch.audit is not None) for batch in self.batches]
        return replace(self, batches=batches)


class Snapshot(NamedTuple):
    """The content of job.json and its log tail at one time."""

    config: JobConfig
    state: JobState
    requires_rewrite: bool = False  # its migration depends on other files, so it should be saved at once


def _concatenate_rows(batches: list[Batch]) -> list[int]:
    return list(chain.from_iterable(batch.rows for batch in batches))


def summarize_round(before: JobState, after: JobState, change: PredictionChange | None) -> Round:
    """The log of `after` starts with that of `before`."""
    old, new, rows = before.labels, after.labels, [entry.row for entry in after.log[len(before.log) :]]
    changed = {row: new[row] for row in rows if row in new and old.get(row) != new[row]}
    new_labels = [label for row, label in changed.items() if row not in old]
    audited = len(changed.keys() & after.held_out_rows)
    had_converged = bool(before.rounds) and not before.rounds[-1].more_labels_help
    has_converged = change.converged if change else had_converged and audited == len(changed)
    is_review = after.target_recall is not None
    return Round(
        number=len(before.rounds) + bool(changed),
        labelled=len(new_labels),
        found=sum(new_labels),
        corrected=len(changed) - len(new_labels),
        audited=audited,
        total_labelled=len(after.labels),
        total_positives=sum(after.labels.values()),
        change=change.fraction if change else None,
        more_labels_help=is_review or not has_converged,
        is_review=is_review,
    )
