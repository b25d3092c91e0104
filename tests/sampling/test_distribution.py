"""The sample's distribution against a reference Algorithm 2, and unbiasedness of its inclusion weights."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

import gpu_sampling as gs
from gpu_sampling.backends import hashing
from gpu_sampling.utils.randomness import make_stream

X = np.random.default_rng(0).standard_normal((60, 2)) ** 3


def run_algorithm_2(X, n, rng):
    divisions = 3  # ceil(60^(1/4))
    coordinates = np.minimum((X - X.min(0)) / np.ptp(X, axis=0) * divisions, divisions - 1).astype(int)
    rows_by_cell = {}
    for row, cell in enumerate(coordinates.tolist()):
        rows_by_cell.setdefault(tuple(cell), []).append(row)
    selected = []
    while len(selected) < n:
        cell = rows_by_cell.get((int(rng.random() * divisions), int(rng.random() * divisions)))
        if not cell:
            continue
        row = cell[int(rng.random() * len(cell))]
        if row not in selected:
            selected.append(row)
    return selected


def compute_homogeneity_pvalue(first, second):
    counts = [Counter(first), Counter(second)]
    table = np.array([[counter[value] for value in set(first) | set(second)] for counter in counts])
    common = table.sum(axis=0) >= 10
    table = np.column_stack([table[:, common], table[:, ~common].sum(axis=1) + 1])
    return stats.chi2_contingency(table).pvalue


def test_distribution_matches_algorithm_2_at_each_draw():
    rng, n_runs = np.random.default_rng(1), 4000
    expected = np.array([run_algorithm_2(X, 8, rng) for _ in range(n_runs)])
    grid = gs.Grid(X, "2rs")
    actual = np.array([grid.sample(8, random_state=seed).indices for seed in range(n_runs)])
    for index in (0, 1, 4, 7):
        assert compute_homogeneity_pvalue(expected[:, index].tolist(), actual[:, index].tolist()) > 0.001
    pairs = [(rows[:, 0] * 60 + rows[:, 1]).tolist() for rows in (expected, actual)]
    assert compute_homogeneity_pvalue(*pairs) > 0.001
    assert compute_homogeneity_pvalue(expected[:, 0].tolist(), rng.integers(60, size=n_runs).tolist()) < 1e-9


@pytest.mark.parametrize("method", ["2rs", "adaptive", "srs"])
@pytest.mark.parametrize("n_excluded", [0, 40])
def test_weighted_totals_are_unbiased_after_same_seed_exclusion(method, n_excluded):
    pool, y = gs.paper_pool(1000)
    grid, errors = gs.Grid(pool, method), []
    for seed in range(500):
        excluded = grid.sample(n_excluded, random_state=seed).indices
        sample = grid.sample(40, random_state=seed, exclude=excluded)
        assert not np.isin(sample.indices, excluded).any()
        weights = 1 / sample.probabilities
        errors.append(
            [y[sample.indices] @ weights - y.sum() + y[excluded].sum(), weights.sum() - 1000 + n_excluded]
        )
    errors = np.array(errors)
    assert (np.abs(errors.mean(axis=0)) <= 3.5 * errors.std(axis=0) / np.sqrt(500) + 1e-9).all()


def test_srs_is_uniform_over_ordered_pairs():
    pairs = Counter(
        tuple(gs.sample(X[:7], 2, "srs", random_state=seed, exclude=[0, 3]).indices) for seed in range(2000)
    )
    assert len(pairs) == 20
    assert stats.chisquare(list(pairs.values())).pvalue > 0.001


def test_exponentials_are_uncorrelated_across_rows_tiles_and_seeds():
    rows = np.arange(2**33, 2**33 + 4 * hashing.LANES)
    first, second = (hashing.draw_exponentials(make_stream(seed, "test"), rows) for seed in (0, 1))
    assert stats.kstest(first, "expon").pvalue > 0.001
    for a, b in ((first, second), (first[1:], second), (first[1:], first), (first[hashing.LANES :], first)):
        assert abs(np.corrcoef(a, b[: len(a)])[0, 1]) < 4 / np.sqrt(len(a))
    one_lane = hashing.draw_exponentials(make_stream(0, "test"), np.arange(50_000) * hashing.LANES)
    assert stats.kstest(one_lane, "expon").pvalue > 0.001


def test_defaults_reproduce_paper_result():
    results = []
    for seed in range(30):
        pool, y = gs.paper_pool(random_state=seed)
        rows = gs.sample(pool, 100, "2rs", random_state=seed).indices
        results.append(gs.measures(y, gs.SVC().fit(pool[rows], y[rows]).predict(pool)))
    assert np.mean([result.recall for result in results]) > 0.90
    assert np.mean([result.accuracy for result in results]) > 0.98
