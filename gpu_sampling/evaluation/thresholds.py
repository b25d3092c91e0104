"""Thresholds for a target number of flags, precision or recall. See docs/method/audits.md."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_sampling.detector.score_bins import BINS_PER_SIDE, N_BINS, get_bin_score
from gpu_sampling.evaluation.audit_planning import count_unqueried, simulate_audit
from gpu_sampling.evaluation.audit_statistics import AuditStatistics
from gpu_sampling.evaluation.confidence_intervals import SWAP_PROBABILITY, compute_max_weight
from gpu_sampling.evaluation.estimates import (
    TAIL_PROBABILITY,
    bootstrap_both_sides,
    bootstrap_true_positives,
    compute_recall,
    compute_total,
)
from gpu_sampling.evaluation.pool_scores import PoolScores
from gpu_sampling.execution import Block
from gpu_sampling.utils.errors import InputError, Option

SIGNIFICANCE_LEVEL = 0.05  # the probability of a false guarantee

# A test is a quantile of the interval's draws. The quantiles of all test sequences may sum to this.
_QUANTILE_BUDGET = SIGNIFICANCE_LEVEL * (1 - SWAP_PROBABILITY)
# Sequences of precision tests start where the target allows this many false positives, in audit row weights.
_START_SLACKS = (6, 20)
_GRID_RATIO = 1.03  # between the flagged counts of consecutive candidate thresholds
_MAX_FLAGGED_FRACTION = 0.5  # flagging every row meets any recall target trivially
_SCORE_TOLERANCE = 1e-6  # how far the scores of equal rows may differ between blocks or devices
_SAFETY_FACTOR = 2  # times the audit size that suffices with the expected labels


class ThresholdTarget(NamedTuple):
    metric: str  # "flags", "precision" or "recall"
    value: float

    @classmethod
    def from_arguments(cls, flags: Any, precision: Any, recall: Any) -> ThresholdTarget | None:
        arguments = {"flags": flags, "precision": precision, "recall": recall}
        options = [Option(name) for name, value in arguments.items() if value is not None]
        if len(options) > 1:
            raise InputError("A threshold has one target, so give ", options[0], " or ", options[1], ".")
        if not options:
            return None
        option, value = options[0], arguments[options[0].name]
        if option.name == "flags":
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 0:
                raise InputError(option, f" must be a whole number of rows, 0 or more; got {value!r}.")
            return cls(option.name, int(value))
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
            raise InputError(option, f" must be above 0 and at most 1, such as 0.9 for 90%; got {value!r}.")
        return cls(option.name, float(value))

    def __str__(self) -> str:
        return f"{self.value:,} flags" if self.metric == "flags" else f"{100 * self.value:g}% {self.metric}"


def compute_top_k_offset(scores: PoolScores, k: int) -> float:
    """Return the threshold offset that flags `k` rows.

    Tied rows stay together, so fewer may be flagged; or more, if over `k` rows share the highest score.
    """
    select_scores = partial(_select_top_scores, k + 1)
    top = scores.pool.reduce_blocks(select_scores, partial(_merge_top_scores, k + 1)).astype(float)
    if len(top) <= k:
        return float(top[0] - 1 - scores.threshold)
    tolerance, distance = _SCORE_TOLERANCE * max(1, abs(top[0])), top[min(k, 1)] - top[0]
    is_all_tied = k > 0 and top[-1] - top[0] <= tolerance
    return float(top[0] + (-tolerance if is_all_tied else max(distance / 2, tolerance)) - scores.threshold)


def _select_top_scores(k: int, block: Block) -> np.ndarray:
    return block.backend.to_host(block.backend.xp.sort(block.values[:, 0])[-k:].copy())


def _merge_top_scores(k: int, results: Sequence[np.ndarray]) -> np.ndarray:
    return np.sort(np.concatenate(results))[-k:]


def compute_bin_offset(statistics: AuditStatistics, threshold_bin: int) -> float:
    """Return the score midway between the rows that `threshold_bin` flags and the others."""
    equivalent = np.flatnonzero(statistics.cumulative_rows == statistics.cumulative_rows[threshold_bin])
    low, high = get_bin_score(equivalent[[0, -1]].clip(0.01, N_BINS - 0.01))
    # If every row or no row is flagged, there is no midpoint, so use a margin of 1.
    offset = high - 1 if equivalent[0] == 0 else low + 1 if equivalent[-1] == N_BINS else (low + high) / 2
    return float(offset) + _SCORE_TOLERANCE


def estimate_threshold_bin(statistics: AuditStatistics, target: ThresholdTarget) -> int:
    """Find where the point estimate meets `target`. If no bin has that precision, maximise precision."""
    true_positives = statistics.cumulative_expected
    if target.metric == "recall":
        return int(np.flatnonzero(true_positives >= target.value * true_positives[0])[-1])
    precision = true_positives / statistics.cumulative_rows.clip(1)
    return int(np.argmax(precision >= min(target.value, precision.max())))


def find_guaranteed_bin(
    statistics: AuditStatistics, target: ThresholdTarget, current_bin: int = BINS_PER_SIDE
) -> int | None:
    """Find the best threshold bin that meets `target` at `SIGNIFICANCE_LEVEL`, despite the selection.

    This is Learn then Test (Angelopoulos et al., 2021) with fixed-sequence testing: bins are tested in an
    order that is independent of the audit labels, until one fails. Any false guarantee requires the first
    invalid bin to pass, so each test may use the whole significance level.
    """
    select_best = max if target.metric == "recall" else min
    return select_best(_iter_passing_bins(statistics, target, current_bin), default=None)


def _iter_passing_bins(
    statistics: AuditStatistics, target: ThresholdTarget, current_bin: int = BINS_PER_SIDE
) -> Iterator[int]:
    """Several test sequences divide the significance level. One that reaches the next passes its share on.

    One starts at `current_bin`, which must not depend on the audit, and tests the reported interval itself.
    """
    if statistics.unlabelled_count and not any(part.audited_count for part in statistics.parts):
        return
    if target.metric == "recall":
        bins = _list_candidate_bins(statistics, _MAX_FLAGGED_FRACTION, current_bin)[::-1]
        start_bins = bins[:1]
    else:
        yield from _find_proved_bins(statistics, target)
        bins = _list_candidate_bins(statistics, 1, current_bin)
        start_bins = _find_precision_starts(statistics, target, bins)
    # The reported true positives never exceed the total, which therefore limits precision too.
    max_rows = compute_total(statistics).low / target.value + 1e-6 if target.metric == "precision" else np.inf
    quantile = 0.0
    for threshold_bin in (index for index in bins if statistics.cumulative_rows[index] <= max_rows):
        quantile += TAIL_PROBABILITY * (threshold_bin == current_bin)
        if start_count := start_bins.count(threshold_bin):
            quantile += (_QUANTILE_BUDGET - TAIL_PROBABILITY) * start_count / len(start_bins)
        # Capped at TAIL_PROBABILITY, so that the interval at a guaranteed threshold meets the target too.
        if quantile and _meets_target(statistics, target, threshold_bin, min(quantile, TAIL_PROBABILITY)):
            yield threshold_bin
        else:
            quantile = 0


def _meets_target(
    statistics: AuditStatistics, target: ThresholdTarget, threshold_bin: int, quantile: float
) -> bool:
    if target.metric == "recall":
        lower = compute_recall(*bootstrap_both_sides(statistics, threshold_bin)).lower
    else:
        flagged = statistics.aggregate_bins(threshold_bin)
        lower = np.floor(bootstrap_true_positives(flagged, statistics.seed).lower + 1e-6) / flagged.row_count
    return bool(np.quantile(lower, quantile, method="lower") >= target.value)


def _find_proved_bins(statistics: AuditStatistics, target: ThresholdTarget) -> list[int]:
    """Confirmed positives prove a precision with no test. But a few labelled top rows would prove any."""
    row_counts = statistics.cumulative_rows
    is_proved = statistics.cumulative_confirmed >= target.value * row_counts
    is_large = row_counts >= row_counts[estimate_threshold_bin(statistics, target)] / 2
    return np.flatnonzero(is_proved & is_large & (row_counts > 0))[:1].tolist()


def _find_precision_starts(
    statistics: AuditStatistics, target: ThresholdTarget, bins: list[int]
) -> list[int]:
    """The top rows hold too few audit labels to pass, so the test sequences start at lower thresholds."""
    start_bins: list[int] = []
    for threshold_bin in bins:
        flagged = statistics.aggregate_bins(threshold_bin)
        slack = (1 - target.value) * flagged.row_count
        if flagged.stratum_counts:  # subtract the negatives that were labelled outside the audits
            audited = sum(counts.negative.sum() for part in flagged.stratum_counts for counts in part)
            slack -= flagged.row_count - flagged.unlabelled - flagged.confirmed - audited
        slack /= compute_max_weight(flagged)
        start_bins += [threshold_bin for start in _START_SLACKS[len(start_bins) :] if slack >= start]
        if len(start_bins) == len(_START_SLACKS):
            break
    return start_bins


def _list_candidate_bins(statistics: AuditStatistics, max_fraction: float, current_bin: int) -> list[int]:
    """List a grid of bins and `current_bin`, ascending in flagged rows, up to `max_fraction` of the pool."""
    row_counts = statistics.cumulative_rows
    max_rows = max_fraction * row_counts[0]
    sizes = max_rows / _GRID_RATIO ** np.arange(np.log(max(max_rows, 1)) / np.log(_GRID_RATIO) + 1)
    bins = np.union1d(np.searchsorted(-row_counts, -sizes), [current_bin])[::-1]
    return bins[(row_counts[bins] > 0) & (row_counts[bins] <= max_rows)].tolist()


def estimate_audit_size(statistics: AuditStatistics, target: ThresholdTarget) -> int | None:
    """Estimate the size of an audit, designed for `target`, that would guarantee it. None if none would."""
    threshold_bin = estimate_threshold_bin(statistics, target)
    size, max_size = 50, count_unqueried(statistics)
    while size < 2 * max_size:
        simulated = simulate_audit(statistics, min(size, max_size), target.metric, threshold_bin)
        if next(_iter_passing_bins(simulated, target), None) is not None:
            return min(_SAFETY_FACTOR * size, max_size)
        size *= 2
    return None
