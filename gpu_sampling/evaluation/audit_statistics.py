"""Label counts by score bin. Estimates, workloads and thresholds follow from these with no further scan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from gpu_sampling.detector.calibration import MIN_AUDITED_ROWS, Calibration, LabelledScores
from gpu_sampling.detector.score_bins import BIN_SCORES, assign_score_bins
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.evaluation.score_histogram import ScoreHistogram, compute_score_histograms
from gpu_sampling.evaluation.score_store import ScoreStore
from gpu_sampling.evaluation.strata import LabelHistory

# A stratum's labels weigh as much as the calibration curve when their count has this binomial variance.
_PRIOR_STRENGTH = 2.0
_MAX_UNAUDITED_FRACTION = 0.1  # with more unlabelled rows in unaudited parts, point estimates are NaN
_EPSILON = 1e-12


class StratumCounts(NamedTuple):
    """One audit's counts in one part. Each has shape (strata, bins), or (strata,) once summed over bins."""

    positive: np.ndarray  # audit rows, as are `negative` and `skipped`
    negative: np.ndarray
    skipped: np.ndarray
    unsampled: np.ndarray  # eligible rows that were not drawn, which the audit rows represent
    unsampled_positive: np.ndarray  # those of `unsampled` that were labelled later
    unsampled_negative: np.ndarray
    ineligible: np.ndarray  # unlabelled rows that had been queried before the audit
    excess_variance: np.ndarray  # `sampled` times (`Audit.compute_variance_factor` − 1)

    @property
    def sampled(self) -> np.ndarray:
        return self.positive + self.negative + self.skipped

    @property
    def unsampled_unlabelled(self) -> np.ndarray:
        return self.unsampled - self.unsampled_positive - self.unsampled_negative


@dataclass(frozen=True)
class PartStatistics:
    """Each array has shape (N_BINS,)."""

    row_counts: np.ndarray
    labelled: np.ndarray
    confirmed: np.ndarray  # labelled positive
    unqueried: np.ndarray
    positive_rates: np.ndarray  # the estimated fraction of positives among the unlabelled rows
    stratum_counts: list[StratumCounts]  # one for each audit that drew from the part

    @cached_property
    def unlabelled(self) -> np.ndarray:
        return self.row_counts - self.labelled

    @property
    def audited_count(self) -> float:
        return sum(counts.positive.sum() + counts.negative.sum() for counts in self.stratum_counts)


@dataclass(frozen=True)
class ScoreRange:
    """Totals over a range of bins, such as the flagged ones."""

    row_count: int
    unlabelled: float
    confirmed: float
    point_estimate: float  # of the number of positives; NaN if unknown
    stratum_counts: list[list[StratumCounts]]  # for each audited part, those of its audits
    unaudited: float  # unlabelled rows of the other parts


@dataclass(frozen=True)
class AuditStatistics:
    """A threshold bin is the first bin that a threshold flags. The detector's own is `BINS_PER_SIDE`.

    Each `cumulative_` array has N_BINS + 1 entries: a total over the rows flagged at each threshold bin.
    """

    parts: list[PartStatistics]
    seed: int
    out_of_fold: AuditStatistics | None = None  # with each training row in the bin of its out-of-fold score
    default: AuditStatistics | None = None  # at the model's default threshold, if this has another

    def select_part(self, part: int | None) -> AuditStatistics:
        if part is None:
            return self
        variants = (variant and variant.select_part(part) for variant in (self.out_of_fold, self.default))
        return AuditStatistics([self.parts[part]], self.seed, *variants)

    @cached_property
    def cumulative_rows(self) -> np.ndarray:
        return _sum_suffixes([part.row_counts for part in self.parts])

    @cached_property
    def cumulative_confirmed(self) -> np.ndarray:
        return _sum_suffixes([part.confirmed for part in self.parts])

    @cached_property
    def cumulative_expected(self) -> np.ndarray:
        """The expected positives, even if `has_point_estimates` is False."""
        return _sum_suffixes([part.confirmed + part.positive_rates * part.unlabelled for part in self.parts])

    @cached_property
    def unlabelled_count(self) -> float:
        return sum(part.unlabelled.sum() for part in self.parts)

    @cached_property
    def has_point_estimates(self) -> bool:
        """Whether there are enough audit labels to report point estimates."""
        if sum(part.audited_count for part in self.parts) < min(MIN_AUDITED_ROWS, self.unlabelled_count):
            return False
        unaudited = sum(part.unlabelled.sum() for part in self.parts if not part.audited_count)
        return unaudited <= _MAX_UNAUDITED_FRACTION * self.unlabelled_count

    def find_threshold_bin(self, max_rows: float) -> int:
        """Find the lowest threshold bin that flags at most `max_rows` rows."""
        return int(np.argmax(self.cumulative_rows <= max_rows))

    def aggregate_bins(self, start: int, stop: int | None = None) -> ScoreRange:
        bins = slice(start, stop)
        unlabelled = np.array([part.unlabelled[bins].sum() for part in self.parts])
        row_count, confirmed, expected = (
            cumulative[start] - cumulative[-1 if stop is None else stop]
            for cumulative in (self.cumulative_rows, self.cumulative_confirmed, self.cumulative_expected)
        )
        counts = [
            [StratumCounts(*(field[:, bins].sum(axis=1) for field in audit)) for audit in part.stratum_counts]
            for part, unlabelled_count in zip(self.parts, unlabelled, strict=True)
            if part.stratum_counts and unlabelled_count
        ]
        if unlabelled.any() and not self.has_point_estimates:
            expected = math.nan
        unaudited = unlabelled[[not part.stratum_counts for part in self.parts]].sum()
        return ScoreRange(int(row_count), unlabelled.sum(), confirmed, expected, counts, unaudited)


def _sum_suffixes(counts_by_part: list[np.ndarray]) -> np.ndarray:
    return np.append(np.cumsum(np.sum(counts_by_part, axis=0)[::-1])[::-1], 0)


def compute_audit_statistics(
    store: ScoreStore,
    parts: Sequence[range],
    scorer: Scorer,
    history: LabelHistory,
    training_rows: np.ndarray,
    training: LabelledScores,
    offset: float = 0.0,
) -> AuditStatistics:
    """Scan the stored scores once. `training` holds the out-of-fold scores of the ascending `training_rows`.

    Those scores have no threshold offset. The scores of `scorer`, which define the bins, are `offset` lower.
    """
    audits = [audit for audit in history.audits if audit.get_reached_rows(history.labels)]
    rows = np.sort(history.queried)
    labelled = np.isin(rows, list(history.labels.keys() - history.disputed_rows))
    positive = labelled & np.isin(rows, [row for row, label in history.labels.items() if label])
    audited = labelled & np.isin(rows, history.audited_rows)
    pool_scores = store.get_or_compute(scorer, parts)
    designs = [(a.strata, store.get_or_compute(a.strata.scorer, parts[a.strata.part_slice])) for a in audits]
    by_part, *by_audit = compute_score_histograms(pool_scores, designs, rows)

    # Had an audit row been queried later instead, the model would have fitted its label. To avoid that bias,
    # a training row counts in the less favourable of its in-sample and out-of-fold bins.
    training_indices, bins = np.searchsorted(rows, training_rows), by_part.bins.copy()
    out_of_fold_bins = bins.copy()
    out_of_fold_bins[training_indices] = assign_score_bins(training.scores - offset)
    lower, higher = np.sort([bins, out_of_fold_bins], axis=0)[:, training_indices]
    bins[training_indices] = np.where(training.positive, lower, higher)
    stratum_counts: list[list[StratumCounts]] = [[] for _ in parts]
    for audit, in_sample_histogram in zip(audits, by_audit, strict=True):
        histogram = in_sample_histogram.reassign_bins(bins)
        sampled = np.isin(rows, audit.get_reached_rows(history.labels))
        ineligible = np.isin(rows, audit.ineligible_rows)
        negative, unsampled = labelled & ~positive, ~sampled & ~ineligible
        counts = StratumCounts(
            positive=histogram.count_rows(sampled & positive),
            negative=histogram.count_rows(sampled & negative),
            skipped=histogram.count_rows(sampled & ~labelled),
            unsampled=histogram.counts - histogram.count_rows(~unsampled),
            unsampled_positive=histogram.count_rows(unsampled & positive),
            unsampled_negative=histogram.count_rows(unsampled & negative),
            ineligible=histogram.count_rows(ineligible & ~labelled),
            excess_variance=histogram.count_rows(sampled)
            * (audit.compute_variance_factor(history.labels) - 1),
        )
        for part in np.unique(audit.strata.parts):
            part_strata = np.flatnonzero(audit.strata.parts == part)
            stratum_counts[part].append(StratumCounts(*(field[part_strata] for field in counts)))

    @cache
    def fit_curve(part: int | None) -> np.ndarray:
        in_part = np.ones_like(audited) if part is None else by_part.strata == part
        scores = BIN_SCORES + offset
        counts = by_part.counts.sum(axis=0) if part is None else by_part.counts[part]
        audit_scores = LabelledScores(scores[by_part.bins], positive).select_rows(audited & in_part)
        training_scores = training.select_rows(in_part[training_indices])
        calibration = Calibration.fit(scores, counts, audit_scores, training_scores)
        return np.nan_to_num(calibration.compute_probabilities(scores))  # 0 if no label is positive

    rates = []
    for part, audit_counts in enumerate(stratum_counts):
        # Parts may differ in distribution, so a part with enough audit labels has its own curve.
        has_curve = (audited & (by_part.strata == part)).sum() >= MIN_AUDITED_ROWS
        rates.append(_correct_curve(fit_curve(part if has_curve else None), audit_counts))
    unqueried = by_part.counts - by_part.count_rows(np.ones_like(labelled))

    def count_parts(histogram: ScoreHistogram) -> list[PartStatistics]:
        fields = histogram.counts, histogram.count_rows(labelled), histogram.count_rows(positive), unqueried
        return list(map(PartStatistics, *fields, rates, stratum_counts))

    out_of_fold = AuditStatistics(count_parts(by_part.reassign_bins(out_of_fold_bins)), history.seed)
    return AuditStatistics(count_parts(by_part), history.seed, out_of_fold)


def _correct_curve(curve: np.ndarray, audit_counts: list[StratumCounts]) -> np.ndarray:
    """Move the calibration `curve` toward each stratum's observed rate, further with more audit labels.

    The curve has low variance but may be biased, as when a missed subclass scores lowest. Observed rates are
    unbiased but noisy: one positive among the lowest scores represents hundreds.
    """
    curve = curve.clip(_EPSILON, 1 - _EPSILON)
    weighted_sum, weight_sum = _EPSILON * curve, np.full(len(curve), _EPSILON)
    for counts in audit_counts:
        label_counts = (counts.positive + counts.negative).sum(axis=1)
        eligible = counts.unsampled + counts.sampled
        sizes = eligible.sum(axis=1).clip(1)
        prior = (eligible @ curve / sizes).clip(_EPSILON, 1 - _EPSILON)
        pseudocounts = _PRIOR_STRENGTH / (prior * (1 - prior))
        rate = (counts.positive.sum(axis=1) + pseudocounts * prior) / (label_counts + pseudocounts)
        rate = rate.clip(_EPSILON, 1 - _EPSILON)
        odds = curve / (1 - curve) * (rate / (1 - rate) * (1 - prior) / prior)[:, None]
        unlabelled = counts.unsampled_unlabelled + counts.skipped + counts.ineligible
        weights = unlabelled * (label_counts / sizes)[:, None]  # audits are weighted by sampling fraction
        weighted_sum += (weights * odds / (1 + odds)).sum(axis=0)
        weight_sum += weights.sum(axis=0)
    return weighted_sum / weight_sum
