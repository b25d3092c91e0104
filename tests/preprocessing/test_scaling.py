"""Robust scaling with softsign."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import gpu_sampling as gs
from gpu_sampling.backends import cpu
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.preprocessing.scaling import RobustScaler

N_ROWS = 20_000
IS_RARE = np.arange(N_ROWS) < 20


def test_transform_matches_softsign_formula():
    X = np.random.default_rng(0).normal(3, size=(1001, 3))
    X[:100, 1], X[:50, 2] = -9999, np.nan
    clean = np.where(X == -9999, np.nan, X)
    deviations = clean - np.nanmedian(clean, axis=0)
    non_zero = np.where(deviations, abs(deviations), np.nan)
    z = deviations / 12 / np.nanquantile(non_zero, 0.5, axis=0, method="lower")
    expected = np.c_[np.nan_to_num(z / (1 + abs(z))), np.isnan(clean[:, 1:]) / [6, -6]]
    np.testing.assert_allclose(RobustScaler.fit(FeatureBatch(X)).transform(X, cpu), expected, rtol=1e-5)


def draw_log_values(rare_mean, rng):
    """Return normal columns, where the rare rows have mean `rare_mean` in the first column."""
    values = rng.standard_normal((N_ROWS, 6))
    values[IS_RARE, 0] = rare_mean + 0.2 * values[IS_RARE, 0]
    return values


def draw_mask(fraction, rng):
    return (rng.random((N_ROWS, 6)) < fraction) & ~IS_RARE[:, None]


SKEWED_POOLS = {
    "amounts": lambda rng: np.exp(draw_log_values(-6, rng) + 4),
    "bytes": lambda rng: np.exp(2.5 * draw_log_values(-6, rng) + 12).astype(np.float32),
    "debits": lambda rng: -np.exp(draw_log_values(-6, rng)),
    "shifted": lambda rng: 1000 + np.exp(draw_log_values(-6, rng)),
    "tiny units": lambda rng: 1e-200 * np.exp(draw_log_values(-6, rng)),
    "with missing values": lambda rng: np.where(
        draw_mask(0.05, rng), np.nan, np.exp(draw_log_values(-6, rng))
    ),
    "upper tail": lambda rng: np.exp(draw_log_values(5, rng)),
}
# Other rows are more extreme than the rare ones here, so only labels can identify them.
MASKED_TAIL_POOLS = {
    "with zeros": lambda rng: np.exp(draw_log_values(-6, rng)) * ~draw_mask(0.2, rng),
    "mostly zeros": lambda rng: np.exp(draw_log_values(-6, rng)) * ~draw_mask(0.6, rng),
    "with refunds": lambda rng: np.exp(draw_log_values(-6, rng)) * np.where(draw_mask(0.01, rng), -1, 1),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SKEWED_POOLS | MASKED_TAIL_POOLS)
def test_job_learns_either_tail_of_skewed_column(name):
    X = (SKEWED_POOLS | MASKED_TAIL_POOLS)[name](np.random.default_rng(0))
    job = gs.Job(X, random_state=0)
    if name in MASKED_TAIL_POOLS:
        job.learn(np.arange(10), IS_RARE[:10])
    for row_count in (40, 20, 20, 20):
        rows = job.pick(row_count)
        job.learn(rows, IS_RARE[rows])
    assert average_precision_score(IS_RARE, job.detector.decision_function(X)) > 0.9


@pytest.mark.parametrize("name", SKEWED_POOLS)
def test_either_tail_is_sampled_at_ten_times_uniform_rate(name):
    grid = gs.Grid(SKEWED_POOLS[name](np.random.default_rng(0)))
    assert np.mean([IS_RARE[grid.sample(100, random_state=seed).indices].sum() for seed in range(6)]) >= 1


@pytest.mark.parametrize("n_rows", [100, 1000, 8000])
def test_symmetric_and_ordinal_columns_have_no_log_transform(n_rows):
    rng = np.random.default_rng(0)
    normal = rng.standard_normal((n_rows, 5))
    clustered = normal + 8 * (rng.random((n_rows, 1)) < 0.04)
    others = rng.standard_t(2, n_rows), rng.random(n_rows), rng.poisson(0.7, n_rows), rng.random(n_rows) < 0.2
    scaler = RobustScaler.fit(FeatureBatch(np.column_stack([normal, clustered, *others])))
    assert not scaler.parameters.log_parameters.any()


@pytest.mark.parametrize("sign", [1, -1])
def test_log_transform_is_monotonic_beyond_fitted_range(sign):
    X = sign * np.random.default_rng(0).lognormal(size=(1001, 1))
    scaler = RobustScaler.fit(FeatureBatch(X))
    magnitudes = np.geomspace(1e-4, 1e4, 200)
    features = scaler.transform(np.r_[-np.inf, -magnitudes[::-1], 0, magnitudes, np.inf][:, None], cpu)
    assert scaler.parameters.log_parameters.any()
    assert (np.diff(features[:, 0]) > 0).all()
    assert scaler.transform(np.median(X, keepdims=True), cpu) == 0
