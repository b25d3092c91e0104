"""Audit design and confidence intervals on synthetic counts, against SciPy and the ground truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, ndtr
from scipy.stats import binom, binomtest, gamma, hypergeom

from gpu_sampling.detector.score_bins import BINS_PER_SIDE, N_BINS, assign_score_bins
from gpu_sampling.evaluation import confidence_intervals
from gpu_sampling.evaluation.audit_design import design_strata, fill_quotas, interleave_strata
from gpu_sampling.evaluation.audit_statistics import AuditStatistics, PartStatistics, StratumCounts
from gpu_sampling.evaluation.estimates import compute_intervals
from gpu_sampling.evaluation.thresholds import ThresholdTarget, find_guaranteed_bin


def make_statistics(strata, sizes, sampled, n_positive, seed=0):
    """Statistics of a pool in which only one audit is labelled. Each array has one entry per bin."""
    zeros = np.zeros_like(sizes)
    by_bin = np.array([n_positive, sampled - n_positive, zeros, sizes - sampled, *[zeros] * 4])
    stratum_counts = StratumCounts(*by_bin[:, None] * (np.unique(strata)[:, None] == strata))
    rates = (np.bincount(strata, n_positive) / np.bincount(strata, sampled).clip(1))[strata]
    part = PartStatistics(sizes, sampled, n_positive, sizes - sampled, rates, [stratum_counts])
    return AuditStatistics([part], seed)


def compute_stratified_intervals(sizes, sampled, n_positive, flagged):
    """Each stratum is one bin, and all or none are flagged."""
    counts = np.array([sizes, sampled, n_positive]).reshape(3, -1)
    n_bins, start = counts.shape[1], BINS_PER_SIDE if flagged else 0
    padding = (start, N_BINS - start - n_bins)
    strata = np.pad(np.arange(n_bins), padding)
    return compute_intervals(make_statistics(strata, *np.pad(counts, [(0, 0), padding])), BINS_PER_SIDE)


@pytest.fixture
def exact_bounds(monkeypatch):
    monkeypatch.setattr(confidence_intervals, "SWAP_PROBABILITY", 0)
    monkeypatch.setattr(confidence_intervals, "N_DRAWS", 40_000)


@pytest.mark.parametrize(
    ("size", "sampled", "n_positive"),
    [(5000, 100, 0), (5000, 100, 7), (300, 30, 30), (300, 30, 20), (60, 50, 25)],
)
def test_single_stratum_matches_exact_hypergeometric_interval(size, sampled, n_positive, exact_bounds):
    totals = np.arange(size + 1)
    distribution = hypergeom(size, totals, sampled)
    plausible = totals[(distribution.cdf(n_positive) > 0.025) & (distribution.sf(n_positive - 1) > 0.025)]
    count, precision, *_ = compute_stratified_intervals(size, sampled, n_positive, flagged=True)
    assert (count.low, count.high) == pytest.approx((plausible[0], plausible[-1]), rel=0.04, abs=1)
    assert count.value == pytest.approx(size * n_positive / sampled)
    assert (precision.low, precision.high) == (count.low / size, count.high / size)


def test_rare_positives_approximate_fay_feuer_interval(exact_bounds):
    sizes, sampled, n_positive = np.array([10**9, 10**8]), np.array([5000, 2000]), np.array([4, 9])
    weights = sizes / sampled

    def compute_quantile(probability, pseudo_weight):
        mean = weights @ n_positive + pseudo_weight
        variance = weights**2 @ n_positive + pseudo_weight**2
        return gamma.ppf(probability, mean**2 / variance, scale=variance / mean)

    count = compute_stratified_intervals(sizes, sampled, n_positive, flagged=False)[0]
    assert count.low == pytest.approx(compute_quantile(0.025, 0), rel=0.08)
    assert count.high == pytest.approx(compute_quantile(0.975, weights.max()), rel=0.04)


def test_intervals_are_narrower_than_exact_with_nominal_mean_coverage():
    n_positive = np.arange(41)
    fractions = np.linspace(0.005, 0.995, 199)
    intervals = [compute_stratified_intervals(10**8, 40, k, flagged=True)[1] for k in n_positive]
    low, high = np.array([(interval.low, interval.high) for interval in intervals]).T
    is_covered = (low <= fractions[:, None]) & (fractions[:, None] <= high)
    coverage = (binom.pmf(n_positive, 40, fractions[:, None]) * is_covered).sum(axis=1)
    assert coverage.mean() > 0.955
    assert coverage.min() > 0.935
    exact_widths = [np.ptp(binomtest(int(k), 40).proportion_ci()) for k in n_positive]
    assert np.mean((high - low) / exact_widths) < 0.98


@pytest.mark.parametrize(("sampled", "supported"), [(20, False), (50, False), (200, True)])
def test_error_free_audit_reports_99_percent_only_if_large(sampled, supported):
    precision = compute_stratified_intervals(10**6, sampled, sampled, flagged=True)[1]
    assert (precision.value >= 0.99) == supported
    assert (precision.low >= 0.95) == supported


def test_one_unlabelled_row_gives_nonzero_width():
    count = compute_stratified_intervals(1001, 1000, 0, flagged=False)[0]
    assert (count.low, count.high) == (0, 1)
    precision = compute_stratified_intervals(1001, 1000, 1000, flagged=True)[1]
    assert precision.low < precision.high == 1


def make_binned_pool(n_rows, mean, std, probability):
    """Return the row count and positive count of each bin, for normally distributed scores."""
    normalized_edges = np.arange(1 - BINS_PER_SIDE, BINS_PER_SIDE) / BINS_PER_SIDE
    upper_edges = np.append(normalized_edges / (1 - abs(normalized_edges)), 1e9)
    counts = np.diff(np.round(n_rows * ndtr((upper_edges - mean) / std)), prepend=0).astype(np.int64)
    return counts, np.random.default_rng(0).binomial(counts, probability(upper_edges))


POOLS = {
    "1e9 rows, prevalence 1e-5": (10**9, -1.3, 0.305, lambda s: expit(100 * s)),
    "informative scores": (20_000, -1, 0.5, lambda s: expit(8 * s)),
    "uninformative scores": (20_000, -1, 0.5, lambda s: np.full(len(s), 0.05)),
    "a missed subclass that scores lowest": (20_000, -1, 0.5, lambda s: np.where(s < -1.8, 1, expit(8 * s))),
    "false positives that score highest": (20_000, -1, 0.5, lambda s: np.where(s > 0.3, 0, expit(30 * s))),
}


def simulate_audits(counts, positives, n, n_runs):
    """Yield the statistics of `n_runs` independent audits of a binned pool."""
    edges, quotas = design_strata(counts[None], n)
    strata = np.searchsorted(edges, np.arange(N_BINS), side="right")
    rng = np.random.default_rng(1)
    cells = np.column_stack([positives, counts - positives])
    for seed in range(n_runs):
        drawn = np.zeros(cells.size, np.int64)
        for stratum, quota in enumerate(quotas):
            ends = np.cumsum(cells * (strata == stratum)[:, None])
            rows = rng.choice(ends[-1], max(1, round(quota)), replace=False)
            np.add.at(drawn, np.searchsorted(ends, rows, side="right"), 1)
        yield make_statistics(strata, counts, drawn[::2] + drawn[1::2], drawn[::2], seed)


@pytest.mark.parametrize("name", POOLS)
def test_coverage_does_not_depend_on_score_quality(name, monkeypatch):
    monkeypatch.setattr(confidence_intervals, "N_DRAWS", 1000)
    counts, positives = make_binned_pool(*POOLS[name])
    true_positives = positives[BINS_PER_SIDE:].sum()
    true_values = (
        positives.sum(),
        true_positives / counts[BINS_PER_SIDE:].sum(),
        true_positives / positives.sum(),
        true_positives,
    )
    runs = [
        compute_intervals(statistics, BINS_PER_SIDE)
        for statistics in simulate_audits(counts, positives, 100, 150)
    ]
    covered = [[i.low <= truth <= i.high for i, truth in zip(run, true_values, strict=True)] for run in runs]
    assert np.mean(covered, axis=0).min() >= 0.93


def test_false_guarantee_rate_is_bounded_when_no_threshold_meets_target(monkeypatch):
    """The worst case for multiple testing: every candidate threshold could pass by chance."""
    monkeypatch.setattr(confidence_intervals, "N_DRAWS", 1000)
    counts, _ = make_binned_pool(10**7, -1, 0.5, lambda s: 0 * s)
    positives = np.floor(0.79 * counts * (np.arange(N_BINS) >= BINS_PER_SIDE)).astype(np.int64)
    targets = ThresholdTarget("precision", 0.8), ThresholdTarget("precision", 0.55)
    granted = [
        [find_guaranteed_bin(statistics, target) is not None for target in targets]
        for statistics in simulate_audits(counts, positives, 300, 60)
    ]
    invalid_rate, valid_rate = np.mean(granted, axis=0)
    assert invalid_rate <= 0.05
    assert valid_rate > 0.9


def test_upper_bins_hold_exactly_flagged_rows():
    scores = np.array([-1e30, -3, -1e-30, 0, 1e-30, 0.4, 1e30], np.float32)
    bins = assign_score_bins(scores)
    assert ((bins >= BINS_PER_SIDE) == (scores > 0)).all()
    assert (np.diff(bins) >= 0).all()
    assert bins[0] == 0
    assert bins[-1] == N_BINS - 1


@given(st.dictionaries(st.integers(0, N_BINS - 1), st.integers(1, 10**9), min_size=1), st.integers(1, 5000))
def test_stratum_quotas_are_positive_and_feasible(occupied, n):
    counts = np.zeros(N_BINS, np.int64)
    counts[list(occupied)] = list(occupied.values())
    n = min(n, counts.sum())
    edges, quotas = design_strata(counts[None], n)
    starts = np.append(0, edges)
    sizes = np.add.reduceat(counts, starts)
    assert quotas.sum() == pytest.approx(n)
    assert (quotas > 0).all()
    assert (quotas <= sizes * (1 + 1e-9)).all()
    assert counts[:BINS_PER_SIDE].sum() in np.append(0, np.cumsum(sizes))


def test_strata_do_not_cross_part_boundaries():
    counts = np.array([make_binned_pool(n_rows, -1, 0.5, lambda s: 0 * s)[0] for n_rows in (9000, 0, 3000)])
    edges, quotas = design_strata(counts, 120)
    assert {N_BINS, 2 * N_BINS} <= set(edges)
    assert np.bincount(np.append(0, edges) // N_BINS, quotas) == pytest.approx([90, 0, 30], abs=1)


def test_fill_quotas_takes_first_rows_of_each_stratum():
    strata = np.array([0, 0, 1, 0, 0, 1, 1, 0, 2, 2])
    assert sorted(fill_quotas(strata, np.array([3.8, 2.1, 0.1]), 7)) == [0, 1, 2, 3, 4, 5, 8]


def test_interleaved_positions_are_uniform_and_prefix_is_balanced():
    strata = np.repeat([0, 1, 2], [10, 6, 4])
    rng = np.random.default_rng(0)
    orders = np.array([interleave_strata(strata, rng) for _ in range(2000)])
    assert np.argsort(orders, axis=1).mean(axis=0) == pytest.approx(9.5, abs=0.5)
    assert all(np.bincount(strata[order[:10]]).tolist() == [5, 3, 2] for order in orders)
