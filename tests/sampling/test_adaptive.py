"""The adaptive grid on data for which the paper's grid fails."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gpu_sampling as gs
from gpu_sampling.backends import cpu

N_ROWS = 20_000
IS_RARE = np.arange(N_ROWS) % 500 == 7  # a random sample of 100 rows contains 0.2 of these on average


def make_data(rng, n_columns=6):
    return rng.standard_normal((N_ROWS, n_columns)) + 4 * IS_RARE[:, None] * (np.arange(n_columns) < 2)


def replace_values(X, mask, value):
    return np.where(mask, value, X)


POOLS = {
    "clean": make_data,
    "one outlier": lambda rng: replace_values(
        make_data(rng), np.arange(N_ROWS * 6).reshape(N_ROWS, 6) == 0, 1e300
    ),
    "infinities": lambda rng: replace_values(make_data(rng), rng.random((N_ROWS, 6)) < 1e-4, np.inf),
    "sentinels": lambda rng: replace_values(make_data(rng), rng.random((N_ROWS, 6)) < 0.05, -9999),
    "mostly sentinels": lambda rng: replace_values(
        make_data(rng), (rng.random((N_ROWS, 6)) < 0.7) & ~IS_RARE[:, None], 999
    ),
    "three sentinels": lambda rng: replace_values(
        make_data(rng), rng.random((N_ROWS, 6)) < 0.03, rng.choice([-9999, -999, 9999], (N_ROWS, 6))
    ),
    "scattered errors": lambda rng: (
        make_data(rng)
        * replace_values(1, rng.random((N_ROWS, 6)) < 0.02, 10.0 ** rng.integers(2, 9, (N_ROWS, 6)))
    ),
    "near-zero majority": lambda rng: (
        make_data(rng) * replace_values(1, (rng.random((N_ROWS, 1)) < 0.7) & ~IS_RARE[:, None], 1e-3)
    ),
    "missing values": lambda rng: replace_values(make_data(rng), rng.random((N_ROWS, 6)) < 0.1, np.nan),
    "units": lambda rng: make_data(rng) * [1e-200, 1e200, 1, 1e9, 1e-9, 1] + [0, 0, 1e9, 0, 0, 0],
    "heavy tails": lambda rng: np.c_[make_data(rng, 2), rng.standard_t(1.5, (N_ROWS, 4))],
    "duplicate and constant columns": lambda rng: np.c_[
        np.tile(make_data(rng), 3), np.ones((N_ROWS, 9)), np.full(N_ROWS, np.nan)
    ],
    "sparse noise": lambda rng: np.c_[
        make_data(rng), rng.standard_normal((N_ROWS, 30)) * (rng.random((N_ROWS, 30)) < 0.02)
    ],
    "signal in a sparse column": lambda rng: replace_values(
        rng.standard_normal((N_ROWS, 30)) * (rng.random((N_ROWS, 30)) < np.r_[[1] * 5, [0.02] * 25]),
        IS_RARE[:, None] & (np.arange(30) == 9),
        8,
    ),
    "off the principal axes": lambda rng: (
        rng.standard_normal((N_ROWS, 10)) @ rng.standard_normal((10, 40))
        + 0.3 * rng.standard_normal((N_ROWS, 40))
        + IS_RARE[:, None] * rng.standard_normal(40)
    ),
    "duplicates": lambda rng: replace_values(
        make_data(rng), (rng.random((N_ROWS, 1)) < 0.9) & ~IS_RARE[:, None], 0.5
    ),
    "one feature": lambda rng: make_data(rng, 1),
    "300 features": lambda rng: (
        rng.standard_normal((N_ROWS, 300), np.float32) + IS_RARE[:, None] * np.float32(1)
    ),
    "rare category": lambda rng: pd.DataFrame(rng.standard_normal((N_ROWS, 8))).assign(
        category=np.where(IS_RARE, "rare", rng.choice(list("abcdef"), N_ROWS))
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", POOLS)
def test_rare_rows_are_oversampled_tenfold(name):
    grid = gs.Grid(POOLS[name](np.random.default_rng(0)))
    assert np.mean([IS_RARE[grid.sample(100, random_state=seed).indices].sum() for seed in range(6)]) >= 2


def test_rare_value_absent_from_subsample_is_sampled():
    X = np.c_[np.random.default_rng(0).standard_normal((400_000, 3)), np.zeros(400_000)]
    X[[5, 77_777], 3] = 1e-3
    grid = gs.Grid(X)
    samples = [grid.sample(100, random_state=seed).indices for seed in range(5)]
    assert sum(np.isin(rows, [5, 77_777]).any() for rows in samples) >= 4


@pytest.mark.parametrize("n_columns", [3, 9, 40, 200])
def test_cell_key_is_independent_of_other_rows(n_columns):
    X = np.random.default_rng(n_columns).standard_t(2, (600, n_columns)).astype(np.float32)
    grid = gs.Grid(X)._grid

    def compute_keys(rows):
        return cpu.compute_lattice_keys(rows, grid.scaling.get_parameters(rows), grid.lattice)

    np.testing.assert_array_equal(compute_keys(X), np.concatenate([compute_keys(row[None]) for row in X]))
    np.testing.assert_array_equal(compute_keys(X), compute_keys(np.asfortranarray(X)))


@pytest.mark.filterwarnings("error")
@given(arrays(st.sampled_from([np.float32, np.float64]), st.tuples(st.integers(1, 40), st.integers(1, 7))))
def test_arbitrary_floats_give_valid_sample(X):
    sample = gs.sample(X, (len(X) + 1) // 2, random_state=0)
    assert len(set(sample.indices)) == (len(X) + 1) // 2
    assert (sample.probabilities > 0).all()
    assert (sample.probabilities <= 1).all()
