"""Design-based bounds on the number of positives in a range of scores. See docs/method/audits.md.

An audit row's weight is the number of unsampled rows that it represents. Weights times unit exponentials
(Rubin's Bayesian bootstrap) give a distribution of the positive fraction. The upper distribution adds a
positive pseudo-observation of maximal weight, and the lower one a negative. With equal weights the quantiles
are the exact hypergeometric bounds; with rare positives, Fay and Feuer's for a weighted sum of counts.

Strata are grouped into tiers of similar weight, each with its own positive fraction. Otherwise one row of
large weight would dilute the precise estimates of the densely sampled strata.

Exact bounds assume the worst case on both sides at once, so their coverage is far above the nominal level.
Confidence intervals therefore swap the pseudo-observation's class in some draws, which is a step toward
Lancaster's mid-p. The quantile q of those draws is then exceeded with probability q / (1 − swap) at most.
"""

import math
from typing import NamedTuple

import numpy as np

from gpu_sampling.evaluation.audit_statistics import ScoreRange, StratumCounts

N_DRAWS = 8000
SWAP_PROBABILITY = 0.25  # 0.5 would be mid-p
_TIER_RATIO = 3
_ZERO_COUNT_BOUND = -math.log(0.025)  # the upper bound if no positive is observed, in row weights


class BootstrapEstimate(NamedTuple):
    value: float  # NaN if unknown
    lower: np.ndarray  # draws, whose low quantiles are lower bounds
    upper: np.ndarray


class _WeightedAudit:
    """One audit's terms in the estimate of the positives among the unlabelled rows."""

    def __init__(self, counts: StratumCounts) -> None:
        is_sampled = counts.sampled > 0
        self.counts = counts
        # Fewer rows of larger weight have the same mean, and `factor` times the variance.
        factor = 1 + counts.excess_variance.sum() / max(counts.sampled.sum(), 1)
        self.weights = factor * np.where(is_sampled, counts.unsampled / np.maximum(counts.sampled, 1), 0)
        self.class_counts = np.array([counts.positive, counts.negative, counts.skipped]) / factor
        # Positives labelled after the audit, which its rows also represent.
        self.later_positives = counts.unsampled_positive[is_sampled].sum()
        # Unlabelled rows that no audit row represents.
        in_empty_strata = np.where(is_sampled, 0, counts.unsampled_unlabelled)
        self.uncovered_count = (counts.ineligible + counts.skipped + in_empty_strata).sum()

    @property
    def reliability(self) -> float:
        """The audit's weight among several, which must not depend on how many of its labels are positive.

        Sampling error averages out over audits. Skipped and uncovered rows do not, so they cost more.
        """
        error = 1 + _ZERO_COUNT_BOUND * self.weights.max()
        return error / (error + self.weights @ self.class_counts[2] + self.uncovered_count) ** 2


def bootstrap_positives(score_range: ScoreRange, rng: np.random.Generator) -> BootstrapEstimate:
    lower, upper = np.zeros(N_DRAWS), np.zeros(N_DRAWS)
    if score_range.stratum_counts:
        # Each audit of a part estimates the same count, so any average of them does (Des Raj's estimator).
        by_part = [list(map(_WeightedAudit, counts)) for counts in score_range.stratum_counts]
        reliabilities = [np.array([audit.reliability for audit in audits]) for audits in by_part]
        fractions = np.concatenate([values / values.sum() for values in reliabilities])
        lower, upper = _draw_bounds([audit for audits in by_part for audit in audits], fractions, rng)
    # The bounds leave at least one unlabelled row undetermined, however large the audit.
    margin = min(1, score_range.unlabelled)
    lower = score_range.confirmed + np.clip(lower, 0, score_range.unlabelled - margin)
    upper = score_range.confirmed + np.clip(upper + score_range.unaudited, margin, score_range.unlabelled)
    return BootstrapEstimate(score_range.point_estimate, lower, upper)


def compute_max_weight(score_range: ScoreRange) -> float:
    """Return the most rows that one label, or a missing label, determines. No audit label affects it."""
    part_weights = (
        min(1 + a.weights.max() + a.uncovered_count / _ZERO_COUNT_BOUND for a in map(_WeightedAudit, counts))
        for counts in score_range.stratum_counts
    )
    return max(part_weights, default=1) + score_range.unaudited / _ZERO_COUNT_BOUND


def _draw_bounds(
    audits: list[_WeightedAudit], fractions: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Skips are not random, so a skipped row is negative for the lower bound and positive for the upper."""
    weights = np.concatenate([f * audit.weights for f, audit in zip(fractions, audits, strict=True)])
    sizes = np.concatenate([f * audit.counts.unsampled for f, audit in zip(fractions, audits, strict=True)])
    counts = np.hstack([audit.class_counts for audit in audits])
    lower, upper = np.zeros(N_DRAWS), np.full(N_DRAWS, fractions @ [a.uncovered_count for a in audits], float)
    if (used := weights > 0).any():
        weights, sizes, counts = weights[used], sizes[used], counts[:, used]
        tier_indices = np.floor(np.log(weights.max() / weights) / math.log(_TIER_RATIO))
        tiers = [tier_indices == index for index in np.unique(tier_indices)]
        tier_sizes = np.array([[sizes[tier].sum()] for tier in tiers])
        pseudo_weights = np.outer([weights[tier].max() for tier in tiers], rng.standard_exponential(N_DRAWS))
        positive, negative, skipped = (
            np.array([_draw_weighted_sums(weights[tier], class_counts[tier], rng) for tier in tiers])
            for class_counts in counts
        )
        total = positive + negative + skipped
        swapped = rng.random(N_DRAWS) < SWAP_PROBABILITY
        lower += _draw_positive_counts(positive, total, pseudo_weights, swapped, tier_sizes, rng)
        upper += _draw_positive_counts(positive + skipped, total, pseudo_weights, ~swapped, tier_sizes, rng)
    later_positives = fractions @ [audit.later_positives for audit in audits]
    return lower - later_positives, upper - later_positives


def _draw_positive_counts(
    positive: np.ndarray,
    total: np.ndarray,
    pseudo_weights: np.ndarray,
    is_pseudo_positive: np.ndarray,
    tier_sizes: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Weights have shape (tiers, N_DRAWS). The pseudo-observation joins the tier that it changes most."""
    observed = positive / np.maximum(total, 1e-300)
    augmented = (positive + pseudo_weights * is_pseudo_positive) / (total + pseudo_weights)
    is_worst = np.argmax(tier_sizes * abs(augmented - observed), axis=0) == np.arange(len(total))[:, None]
    trial_counts = np.ceil(tier_sizes - 1e-9).astype(np.int64).clip(1)
    counts = rng.binomial(trial_counts, np.where(is_worst, augmented, observed).clip(0, 1))
    return (counts * (tier_sizes / trial_counts)).sum(axis=0)


def _draw_weighted_sums(weights: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw sums of weighted exponentials. Rows of similar weight share one moment-matched gamma variate."""
    weights, counts = weights[weights * counts > 0], counts[weights * counts > 0]
    groups = np.unique(np.floor(2 * np.log2(weights)), return_inverse=True)[1]
    total = np.zeros(N_DRAWS)
    for mean, variance in zip(*(np.bincount(groups, weights**k * counts) for k in (1, 2)), strict=True):
        total += rng.gamma(mean**2 / variance, variance / mean, N_DRAWS)
    return total
