"""The gain curve: true positives against the number of rows reviewed, in descending order of score."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpu_sampling.detector.score_bins import BINS_PER_SIDE
from gpu_sampling.evaluation.audit_statistics import AuditStatistics
from gpu_sampling.evaluation.estimates import (
    Interval,
    compute_intervals,
    compute_precision,
    compute_total,
    convert_intervals,
    format_bounds,
)
from gpu_sampling.execution.threads import get_thread_count, map_in_order
from gpu_sampling.utils.formatting import format_table


class WorkloadStep(NamedTuple):
    """Estimates for a review of the `rows` highest-scoring rows, labelled ones included."""

    rows: int
    caught: Interval  # true positives
    precision: Interval
    recall: Interval
    current: bool  # whether these are the rows that the detector flags


class Workload(tuple[WorkloadStep, ...]):
    """Steps from a few rows to the whole pool. It prints as a table."""

    def to_json(self) -> list[dict[str, Any]]:
        return [convert_intervals(step._asdict()) for step in self]

    def __str__(self) -> str:
        rows = (
            [f"{row_count:,}", *format_intervals(*intervals), "flagged now" if is_current else ""]
            for row_count, *intervals, is_current in self
        )
        return format_table(["rows reviewed", "positives caught", "precision", "recall", ""], rows)


def compute_workload(statistics: AuditStatistics, sizes: Iterable[int] | None = None) -> Workload:
    """A step never splits a score bin, so it may have a few rows fewer than its entry in `sizes`."""
    n_rows = int(statistics.cumulative_rows[0])
    if sizes is None:
        powers = range(1, len(str(n_rows)))
        sizes = [*(digit * 10**power for power in powers for digit in (1, 2, 3, 5)), n_rows]
    threshold_bins = [*map(statistics.find_threshold_bin, sizes), BINS_PER_SIDE]
    bin_by_size = {int(statistics.cumulative_rows[index]): index for index in threshold_bins}
    total = compute_total(statistics)

    def compute_step(size: int) -> WorkloadStep:
        _, precision, recall, true_positives = compute_intervals(statistics, bin_by_size[size], total)
        return WorkloadStep(size, true_positives, precision, recall, bin_by_size[size] == BINS_PER_SIDE)

    steps = list(map_in_order(compute_step, sorted(bin_by_size.keys() - {0}), get_thread_count()))
    # More rows never hold fewer positives. The current step stays as it is, to agree with the estimate.
    current = next((index for index, step in enumerate(steps) if step.current), 0)
    for index in range(current + 1, len(steps)):
        steps[index] = _limit_step(steps[index], steps[index - 1], max)
    for index in reversed(range(current)):
        steps[index] = _limit_step(steps[index], steps[index + 1], min)
    return Workload(steps)


def _limit_step(
    step: WorkloadStep, neighbor: WorkloadStep, select: Callable[[float, float], float]
) -> WorkloadStep:
    caught = step.caught.limit_by(neighbor.caught, select)
    recall = step.recall.limit_by(neighbor.recall, select)
    return step._replace(caught=caught, precision=compute_precision(caught, step.rows), recall=recall)


def format_intervals(count: Interval, *fractions: Interval) -> list[str]:
    return [_format_cell(count, ",.0f"), *(_format_cell(fraction, ".1%") for fraction in fractions)]


def _format_cell(interval: Interval, spec: str) -> str:
    if interval.low < interval.high and not math.isnan(interval.value):
        return f"{format_bounds(interval, spec)} ({interval.value:{spec}})"
    return format_bounds(interval, spec)
