"""The number of positives in the pool, and the detector's precision and recall, with confidence intervals."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from gpu_sampling.detector.score_bins import BINS_PER_SIDE
from gpu_sampling.evaluation.audit_statistics import AuditStatistics, ScoreRange
from gpu_sampling.evaluation.confidence_intervals import BootstrapEstimate, bootstrap_positives
from gpu_sampling.evaluation.strata import LabelHistory
from gpu_sampling.utils.randomness import make_generator

TAIL_PROBABILITY = 0.025

_WIDE_RATIO = 1.4  # of high to low; above it, the bounds are printed before the point estimate

# The point estimate of a fraction stays below 1 by this multiple of (1 − low), up to the maximum.
_MARGIN_FACTOR, _MAX_MARGIN = 0.2, 0.02

_TOP_ROWS_PER_FLAG, _MIN_TOP_ROWS = 2, 50

# Beyond these, a note reports an uninformative interval: high / low for a count, high − low for a fraction.
_MAX_COUNT_RATIO, _MAX_FRACTION_WIDTH = 3, 0.5
_LONG_TAIL_RATIO = 10  # of a count's upper bound to its point estimate
_LABEL_ERROR_RATE = 0.01  # the example in `_LABEL_ERRORS`

# The notes appear in the report, for domain experts, so they avoid statistical terms.
_EXACT = "Every row is labelled, so the figures are exact."
_NO_AUDIT = (
    "No audit has tested this detector yet, so the bounds are only what the labels prove. "
    "Picked rows are no fair sample: label an audit to get estimates."
)
_NO_PART_AUDIT = (
    "Parts with no audit: {}. Their rows may have any label, so audit them to narrow the intervals."
)
_RELEASED = (
    "An audit's labels now train the detector and cannot test it. That happens when it finds the first "
    "positives, when it may have guided the choice of later rows, and when the columns change."
)
_DISPUTED = "Rows on which labellers disagree: {:,}. The intervals allow for either label until you decide."
_LABEL_ERRORS = (
    "These figures assume that the labels are correct. If 1 in 100 normal audit rows were labelled rare, "
    "the count would be about {:,.0f} too high, and recall too low. A second labeller can check that."
)
_SKIPPED = (
    "Unanswered audit rows that were skipped: {:,}. The intervals allow for any label on them, and the "
    "values assume that they are like the rest. Answer them to narrow the intervals."
)
_NOT_REACHED = (
    "Unanswered audit rows not reached yet: {:,}. The rows before them are a fair sample on their own."
)
_STOPPED = "An audit was stopped early. The intervals are wider, in case its answers influenced when."
_UNLABELLED_PICKS = "Picked rows with no label: {:,}. Those picked before an audit widen its intervals."
_NO_POSITIVE = "No positive has been found, so recall is not known."
_NOTHING_FLAGGED = "The detector flags no row, so it has no precision."
_TOO_SMALL = "The audit is too small to tell these closely: {}. A further audit adds to it."
_LONG_TAIL = (
    "The count's upper bound, and so recall's lower one, is mostly an allowance for positives that the "
    "detector scores low. Only random rows can rule those out, and twice the audit about halves it."
)


@dataclass(frozen=True)
class Interval:
    """A point estimate, which is NaN if unknown, and its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def is_wide(self) -> bool:
        """Whether the point estimate alone would mislead."""
        return self.high > _WIDE_RATIO * self.low

    def limit_by(self, other: Interval, select: Callable[[float, float], float] = min) -> Interval:
        """Keep each number at most `other`'s, or with `max` at least. A NaN limits nothing, and stays."""
        return Interval(*map(select, astuple(self), astuple(other)))

    def to_json(self) -> dict[str, float | None]:
        return {"value": None if math.isnan(self.value) else self.value, "low": self.low, "high": self.high}

    def __format__(self, spec: str) -> str:
        spec = spec or ".4g"
        if self.low == self.high:
            return f"{self.value:{spec}} (exact)"
        if math.isnan(self.value):
            return f"not known (between {self.low:{spec}} and {self.high:{spec}})"
        if self.is_wide:
            return f"{self.low:{spec}} to {self.high:{spec}} (95% interval; best guess {self.value:{spec}})"
        return f"{self.value:{spec}} (95% interval {self.low:{spec}} to {self.high:{spec}})"


_UNDEFINED = Interval(math.nan, 0.0, 1.0)


@dataclass(frozen=True)
class Estimate:
    """Estimates for the job's current detector, over the whole pool or one part, labelled rows included.

    Attributes
    ----------
    positives, precision, recall
        Each has a point estimate `value`, NaN if unknown, and a 95% confidence interval, `low` to `high`.
    out_of_sample_precision, out_of_sample_recall
        What to expect on another table of the same size and distribution, with 95% prediction intervals.
        Training rows count at their out-of-fold scores. The values are NaN without an audit.
    in_top, in_rest
        The positives among the `top_rows` highest-scoring rows, where audits are dense, and among the rest.

    Examples
    --------
    >>> X, y = gs.paper_pool(2000)
    >>> job = gs.Job(X, random_state=0)
    >>> for step in (job.pick, job.audit):
    ...     rows = step(100)
    ...     _ = job.learn(rows, y[rows])
    >>> positives = job.estimate().positives
    >>> bool(positives.low <= y.sum() <= positives.high)
    True
    """

    positives: Interval
    precision: Interval
    recall: Interval
    confirmed: int  # rows labelled positive
    flagged: int
    audited: int  # labelled rows of the audits that test the detector
    unanswered: int  # their unlabelled rows
    notes: tuple[str, ...]
    rows: int
    top_rows: int  # about twice `flagged`
    in_top: Interval
    in_rest: Interval
    out_of_sample_precision: Interval
    out_of_sample_recall: Interval
    threshold: str = ""  # a description of the threshold target
    guaranteed: bool = False  # whether the audits guarantee that target

    def to_json(self) -> dict[str, Any]:
        """Return JSON-serialisable data, with None for an unknown value."""
        return convert_intervals(vars(self)) | {"notes": list(self.notes)}

    @property
    def breakdown_text(self) -> str:
        """The bounds of `in_top` and `in_rest`, as two sentences."""
        top, rest = self.in_top, self.in_rest
        if not self.audited or self.top_rows in (0, self.rows):
            return ""
        if rest.low == rest.high:
            others = f"hold {rest.low:,.0f}"
        elif rest.low > 0:
            others = f"hold at least {rest.low:,.0f}, and could hide up to {rest.high:,.0f}"
        else:
            others = f"could hide up to {rest.high:,.0f}"
        return (
            f"The {self.top_rows:,} highest-scoring rows hold {format_bounds(top, ',.0f')} positives. "
            f"The other {self.rows - self.top_rows:,} {others}."
        )

    @property
    def out_of_sample_text(self) -> str:
        metrics = {"precision": self.out_of_sample_precision, "recall": self.out_of_sample_recall}
        known = [f"{name} {value:.0%}" for name, value in metrics.items() if not math.isnan(value.value)]
        return f"On new rows like the pool's, expect {' and '.join(known)}." if known else ""

    def __str__(self) -> str:
        lines = [
            f"Positives: {self.positives:,.0f}; {self.confirmed:,} confirmed",
            f"Precision: {self.precision:.1%}; {self.flagged:,} rows flagged",
            f"Recall:    {self.recall:.1%}",
            self.threshold,
            self.out_of_sample_text,
            self.breakdown_text,
            *self.notes,
        ]
        return "\n".join(filter(None, lines))


def convert_intervals(record: Mapping[str, Any]) -> dict[str, Any]:
    """Make a result JSON-serialisable. Its attribute names are public, and so are the JSON keys."""
    return {name: value.to_json() if isinstance(value, Interval) else value for name, value in record.items()}


def format_bounds(interval: Interval, spec: str) -> str:
    """Format the bounds as "12 to 30", or as one number if both print alike."""
    return " to ".join(dict.fromkeys(format(end, spec) for end in (interval.low, interval.high)))


def compute_estimate(statistics: AuditStatistics, history: LabelHistory, part: int | None = None) -> Estimate:
    """`history` must cover the same rows: those of `part`, or the whole pool."""
    statistics = statistics.select_part(part)
    total, precision, recall, true_positives = compute_intervals(statistics, BINS_PER_SIDE)
    held_out, audited = {row for audit in history.audits for row in audit.rows}, len(history.audited_rows)
    n_rows, flagged = statistics.cumulative_rows[[0, BINS_PER_SIDE]].tolist()
    confirmed = int(statistics.cumulative_confirmed[0])
    notes = _list_audit_notes(history, held_out) if statistics.unlabelled_count else [_EXACT]
    parts = enumerate(statistics.parts)
    unaudited_parts = [i for i, p in parts if not p.stratum_counts and p.unlabelled.any()]
    if audited and unaudited_parts:
        notes.append(_NO_PART_AUDIT.format(", ".join(map(str, unaudited_parts))))
    if not confirmed:
        notes.append(_NO_POSITIVE)
    if not flagged:
        notes.append(_NOTHING_FLAGGED)
    if audited and not unaudited_parts:
        notes += _list_width_notes(total, precision, recall, flagged > 0, confirmed > 0)
    if audited and total.value > 0:
        notes.append(_LABEL_ERRORS.format(_LABEL_ERROR_RATE * (n_rows - total.value)))
    max_top_rows = max(_TOP_ROWS_PER_FLAG * flagged, _MIN_TOP_ROWS) if 4 * flagged < n_rows else flagged
    top_bin = statistics.find_threshold_bin(max_top_rows)
    sides = bootstrap_both_sides(statistics, top_bin)
    in_rest, in_top = (_to_count_interval(side).limit_by(total) for side in sides)
    top_rows = int(statistics.cumulative_rows[top_bin])
    counts = confirmed, flagged, audited, len(held_out) - audited, tuple(notes), n_rows, top_rows
    in_top, out_of_sample = in_top.limit_by(true_positives, max), compute_out_of_sample(statistics)
    return Estimate(total, precision, recall, *counts, in_top, in_rest, *out_of_sample)


def bootstrap_both_sides(
    statistics: AuditStatistics, threshold_bin: int
) -> tuple[BootstrapEstimate, BootstrapEstimate]:
    """Estimate the false negatives and the true positives at `threshold_bin`, from independent samples."""
    unflagged, flagged = statistics.aggregate_bins(0, threshold_bin), statistics.aggregate_bins(threshold_bin)
    false_negatives = bootstrap_positives(unflagged, make_generator(statistics.seed, "missed"))
    return false_negatives, bootstrap_true_positives(flagged, statistics.seed)


def bootstrap_true_positives(flagged: ScoreRange, seed: int) -> BootstrapEstimate:
    return bootstrap_positives(flagged, make_generator(seed, "caught"))


def compute_total(statistics: AuditStatistics) -> Interval:
    """The positive count. It is post-stratified at the default threshold, so no target changes it."""
    return _sum_counts(*bootstrap_both_sides(statistics.default or statistics, BINS_PER_SIDE))


def _sum_counts(fn: BootstrapEstimate, tp: BootstrapEstimate) -> Interval:
    total = BootstrapEstimate(fn.value + tp.value, fn.lower + tp.lower, fn.upper + tp.upper)
    return _to_count_interval(total)


def compute_intervals(
    statistics: AuditStatistics, threshold_bin: int, total: Interval | None = None
) -> tuple[Interval, Interval, Interval, Interval]:
    """Return the intervals of the positive count, precision, recall and the true positive count."""
    fn, tp = bootstrap_both_sides(statistics, threshold_bin)
    is_default = threshold_bin == BINS_PER_SIDE and statistics.default is None
    total = total or (_sum_counts(fn, tp) if is_default else compute_total(statistics))
    n_rows, flagged_count = statistics.cumulative_rows[[0, threshold_bin]].tolist()
    true_positives = total if flagged_count == n_rows else _to_count_interval(tp).limit_by(total)
    recall = _to_interval(*compute_recall(fn, tp)) if statistics.cumulative_confirmed[0] else _UNDEFINED
    return total, compute_precision(true_positives, flagged_count), _clip_below_one(recall), true_positives


def compute_precision(true_positives: Interval, flagged_count: int) -> Interval:
    if not flagged_count:
        return _UNDEFINED
    return _clip_below_one(Interval(*(count / flagged_count for count in astuple(true_positives))))


def compute_recall(fn: BootstrapEstimate, tp: BootstrapEstimate) -> BootstrapEstimate:
    """`fn` and `tp` estimate the false negatives and the true positives."""
    pairs: Any = (tp.value, fn.value), (tp.lower, fn.upper), (tp.upper, fn.lower)
    return BootstrapEstimate(*(hits / np.maximum(hits + misses, 1e-300) for hits, misses in pairs))


def compute_out_of_sample(statistics: AuditStatistics) -> tuple[Interval, Interval]:
    """Predict precision and recall on another table of the same size and distribution.

    The pool is itself a sample, so its counts give a Beta distribution, from which the other table is drawn.
    The counts are halved, since out-of-fold scores only approximate the model's scores of new rows.
    """
    if not (statistics.out_of_fold and statistics.has_point_estimates and statistics.cumulative_confirmed[0]):
        return _UNDEFINED, _UNDEFINED
    fn, tp = bootstrap_both_sides(statistics.out_of_fold, BINS_PER_SIDE)
    flagged_count = statistics.out_of_fold.cumulative_rows[BINS_PER_SIDE]
    fp = BootstrapEstimate(flagged_count - tp.value, flagged_count - tp.upper, flagged_count - tp.lower)
    rng = make_generator(statistics.seed, "out of sample")

    def predict_fraction(errors: BootstrapEstimate) -> Interval:
        size = max(1, round(tp.value + errors.value))
        lower = rng.binomial(size, rng.beta(tp.lower / 2 + 1e-9, errors.upper / 2 + 1)) / size
        upper = rng.binomial(size, rng.beta(tp.upper / 2 + 1, errors.lower / 2 + 1e-9)) / size
        return _clip_below_one(_to_interval(compute_recall(errors, tp).value, lower, upper))

    return predict_fraction(fp) if flagged_count else _UNDEFINED, predict_fraction(fn)


def _to_interval(value: float, lower: np.ndarray, upper: np.ndarray) -> Interval:
    low = float(np.quantile(lower, TAIL_PROBABILITY, method="lower"))
    high = float(np.quantile(upper, 1 - TAIL_PROBABILITY, method="higher"))
    return Interval(low if low == high else float(np.clip(value, low, high)), low, high)


def _to_count_interval(count: BootstrapEstimate) -> Interval:
    return _to_interval(count.value, np.floor(count.lower + 1e-6), np.ceil(count.upper - 1e-6))


def _clip_below_one(fraction: Interval) -> Interval:
    """A sample with no errors does not prove that there are none: 99% requires a lower bound of 95%."""
    maximum = 1 - min(_MARGIN_FACTOR * (1 - fraction.low), _MAX_MARGIN)
    return replace(fraction, value=maximum) if fraction.value > maximum else fraction


def _list_audit_notes(history: LabelHistory, held_out: set[int]) -> list[str]:
    reached = {row for audit in history.audits for row in audit.get_reached_rows(history.labels)}
    counts = {
        _NO_AUDIT: not reached,
        _RELEASED: history.released_audit_count,
        _DISPUTED: len(history.disputed_rows),
        _SKIPPED: len(reached - history.labels.keys()),
        _NOT_REACHED: len(held_out - reached),
        _STOPPED: any(audit.drawn_count for audit in history.audits),
        _UNLABELLED_PICKS: len(history.queried) - len(held_out | history.labels.keys()) if reached else 0,
    }
    return [note.format(count) for note, count in counts.items() if count]


def _list_width_notes(
    positives: Interval, precision: Interval, recall: Interval, has_precision: bool, has_recall: bool
) -> list[str]:
    is_too_wide = {
        "the number of positives": positives.high > _MAX_COUNT_RATIO * positives.low,
        "precision": has_precision and precision.high - precision.low > _MAX_FRACTION_WIDTH,
        "recall": has_recall and recall.high - recall.low > _MAX_FRACTION_WIDTH,
    }
    names = ", ".join(name for name in is_too_wide if is_too_wide[name])
    notes = [_TOO_SMALL.format(names)] if names else []
    if positives.high > _LONG_TAIL_RATIO * max(positives.value, 1):
        notes.append(_LONG_TAIL)
    return notes
