"""Forecasts of the confidence intervals after a further audit, computed from its expected labels."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpu_sampling.detector.score_bins import BINS_PER_SIDE, N_BINS
from gpu_sampling.evaluation.audit_design import design_strata
from gpu_sampling.evaluation.audit_statistics import AuditStatistics, PartStatistics, StratumCounts
from gpu_sampling.evaluation.estimates import Interval, compute_intervals, convert_intervals
from gpu_sampling.evaluation.workload import format_intervals
from gpu_sampling.utils.formatting import format_table

# With fewer labels, a forecast would reflect the calibration's prior.
_MIN_POSITIVES, _MIN_NEGATIVES, _MIN_LABELS = 5, 20, 60
_NO_FORECAST = "There are too few labels of each class for a forecast, so these are the current bounds."
_UNAUDITED = "Without an audit, only the widths are meaningful: the count may be several times too high."


class Forecast(NamedTuple):
    """The expected confidence intervals after one more audit of `labels` rows."""

    labels: int
    positives: Interval
    precision: Interval
    recall: Interval


class AuditPlan(tuple[Forecast, ...]):
    """The current intervals, with 0 more labels, and then the forecasts. It prints as a table."""

    @property
    def has_forecasts(self) -> bool:
        return any(not math.isnan(forecast.positives.value) for forecast in self[1:])

    @property
    def caveat(self) -> str:
        if not self.has_forecasts:
            return _NO_FORECAST if self[1:] else ""
        return _UNAUDITED if math.isnan(self[0].positives.value) else ""

    def to_json(self) -> list[dict[str, Any]]:
        return [convert_intervals(forecast._asdict()) for forecast in self]

    def __str__(self) -> str:
        rows = ([f"{label_count:,}", *format_intervals(*intervals)] for label_count, *intervals in self)
        table = format_table(["more audit labels", "positives", "precision", "recall"], rows)
        return f"{table}\n{self.caveat}".rstrip()


def forecast_audits(
    statistics: AuditStatistics, sizes: Iterable[int], target_metric: str, part: int | None = None
) -> AuditPlan:
    positive_count = statistics.cumulative_confirmed[0]
    negative_count = statistics.cumulative_rows[0] - statistics.unlabelled_count - positive_count
    has_evidence = positive_count >= _MIN_POSITIVES
    has_evidence &= negative_count >= max(_MIN_NEGATIVES, _MIN_LABELS - positive_count)
    statistics = statistics.select_part(part)
    current = compute_intervals(statistics, BINS_PER_SIDE)[:3]

    def forecast_audit(n: int) -> Forecast:
        if not has_evidence:
            return Forecast(n, *(replace(interval, value=math.nan) for interval in current))
        simulated = simulate_audit(statistics, n, target_metric)
        return Forecast(n, *compute_intervals(simulated, BINS_PER_SIDE)[:3])

    feasible_sizes = {min(size, count_unqueried(statistics)) for size in sizes} - {0}
    return AuditPlan([Forecast(0, *current), *map(forecast_audit, sorted(feasible_sizes))])


def count_unqueried(statistics: AuditStatistics) -> int:
    return int(sum(part.unqueried.sum() for part in statistics.parts))


def simulate_audit(
    statistics: AuditStatistics, n: int, target_metric: str, threshold_bin: int = BINS_PER_SIDE
) -> AuditStatistics:
    """Add the expected, fractional label counts of an audit of `n` rows, designed for `threshold_bin`."""
    unqueried = np.array([part.unqueried for part in statistics.parts])
    edges, quotas = design_strata(unqueried, n, target_metric, threshold_bin)
    strata = np.searchsorted(edges, np.arange(unqueried.size), side="right").reshape(-1, N_BINS)
    parts = [_simulate_part(part, strata[index], quotas) for index, part in enumerate(statistics.parts)]
    return AuditStatistics(parts, statistics.seed)


def _simulate_part(part: PartStatistics, strata: np.ndarray, quotas: np.ndarray) -> PartStatistics:
    """`strata` holds the stratum of each bin."""
    sampling_fractions = (quotas[strata] / np.bincount(strata, part.unqueried).clip(1)[strata]).clip(0, 1)
    sampled, rates = sampling_fractions * part.unqueried, part.positive_rates
    audit_counts = []
    for counts in part.stratum_counts:
        labelled = counts.unsampled_unlabelled * sampled / part.unlabelled.clip(1)
        positive = counts.unsampled_positive + labelled * rates
        negative = counts.unsampled_negative + labelled * (1 - rates)
        audit_counts.append(counts._replace(unsampled_positive=positive, unsampled_negative=negative))
    positive, unsampled, zeros = sampled * rates, part.unqueried - sampled, np.zeros(N_BINS)
    ineligible = part.unlabelled - part.unqueried
    by_bin = np.array([positive, sampled - positive, zeros, unsampled, zeros, zeros, ineligible, zeros])
    audit_counts.append(StratumCounts(*by_bin[:, None] * (np.unique(strata)[:, None] == strata)))
    labelled, confirmed = part.labelled + sampled, part.confirmed + positive
    return PartStatistics(part.row_counts, labelled, confirmed, unsampled, rates, audit_counts)
