"""Pools of 200,000 rows or more, with a prevalence of 1e-4 to 7e-4.

Each function takes a seed, and returns X_pool, y_pool, X_test, y_test, with subclasses as in protocol.py.
"""

from functools import partial

import numpy as np
import pandas as pd
from protocol import load_tables, split_table

RARE_GROUPS = ("rare", "rare_unseen")
N_ROWS, SUBCLASS_ROWS = 200_000, 40


def list_rare_pools(data_directory, group):
    """Return {name: function}. The group "rare_unseen" was not used to choose any default."""
    tables = load_tables(data_directory) | load_tables(data_directory, "mixed")
    if group == "rare":
        names = ("annthyroid", "cover", "mammography", "pendigits", "wilt", "traffic")
        pools = {
            "tails": partial(make_tails, n_rows=10**6, n_columns=16),
            "tails, 6 columns": partial(make_tails, n_rows=N_ROWS, n_columns=6),
            "clusters": partial(make_clusters, n_rows=10**6, n_columns=12, spread=0.5),
            "clusters, diffuse": partial(make_clusters, n_rows=N_ROWS, n_columns=20, spread=1),
            "heavy tails": partial(make_clusters, n_rows=N_ROWS, n_columns=8, spread=0.3, freedom=4),
        }
    else:
        names = ("satimage-2", "shuttle", "http", "ai4i2020")
        pools = {
            "tails, 48 columns": partial(make_tails, n_rows=N_ROWS, n_columns=48),
            "clusters, 5 columns": partial(make_clusters, n_rows=400_000, n_columns=5, spread=0.2),
            "factors": make_factors,
            "payments": make_payments,
        }
    return pools | {name: partial(enlarge_table, *tables[name]) for name in names}


def enlarge_table(X, y, seed):
    """Split the table. Keep at most 140 positives of each part, and enlarge its normal rows."""
    rng, (X_pool, y_pool, X_test, y_test) = np.random.default_rng(seed), split_table(X, y, seed)
    return *_enlarge_part(X_pool, y_pool, 140, N_ROWS, rng), *_enlarge_part(X_test, y_test, 60, 85_714, rng)


def _enlarge_part(X, y, n_positives, n_rows, rng):
    """A smoothed bootstrap. Positives get the same noise, so that it does not reveal the class."""
    positives = rng.permutation(np.flatnonzero(y))[:n_positives]
    rows = rng.permutation(np.append(positives, rng.choice(np.flatnonzero(y == 0), n_rows - len(positives))))
    frame = pd.DataFrame(X).take(rows).reset_index(drop=True)
    for name in frame.select_dtypes("number"):
        spread = np.subtract(*frame[name].quantile([0.75, 0.25]))
        frame[name] = frame[name] + 0.1 * spread * rng.standard_normal(n_rows)
    return frame if isinstance(X, pd.DataFrame) else frame.to_numpy(np.float32), y[rows]


def make_tails(seed, n_rows, n_columns):
    """A standard normal pool. The subclasses are the tails of two columns, and of the sum of two others."""
    X = np.random.default_rng(seed).standard_normal((2 * n_rows, n_columns), np.float32)
    margins = [X[:, 0], -X[:, 1], X[:, 2] + X[:, 3]]
    y = np.select([margin > np.quantile(margin, 1 - SUBCLASS_ROWS / n_rows) for margin in margins], [1, 2, 3])
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def make_clusters(seed, n_rows, n_columns, spread, freedom=None):
    """Six clusters with 1% of decoy outliers. Each subclass is a small cluster beside one of them.

    With `freedom`, the clusters have a t distribution with that many degrees of freedom.
    """
    rng = np.random.default_rng(seed)
    centres = 3 * rng.standard_normal((6, n_columns))
    X = rng.standard_normal((2 * n_rows, n_columns), np.float32)
    if freedom:
        X /= np.sqrt(rng.chisquare(freedom, (len(X), 1)) / freedom)
    X[rng.random(len(X)) < 0.01] *= 3
    X += centres[rng.integers(6, size=len(X))]
    offsets = rng.standard_normal((3, n_columns))
    offsets *= (n_columns**0.5 + 3) / np.linalg.norm(offsets, axis=1, keepdims=True)
    y = _assign_subclasses(n_rows, rng)
    X[y > 0] = (centres[:3] + offsets)[y[y > 0] - 1] + spread * rng.standard_normal(X[y > 0].shape)
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def make_factors(seed):
    """30 skewed columns from 5 factors, with gross errors in 0.5% of rows. A subclass shifts 4 columns."""
    rng = np.random.default_rng(seed)
    y = _assign_subclasses(N_ROWS, rng)
    X = rng.standard_normal((len(y), 5)) @ rng.standard_normal((5, 30)) / 5**0.5
    X += 0.3 * rng.standard_normal(X.shape)
    for subclass in (1, 2, 3):
        X[np.ix_(y == subclass, rng.choice(30, 4, replace=False))] += rng.choice([-2, 2], 4)
    X[:, ::2] = np.exp(X[:, ::2])
    corrupted = np.flatnonzero(rng.random(len(y)) < 0.005)
    X[corrupted, rng.integers(30, size=len(corrupted))] *= 100
    return X[:N_ROWS], y[:N_ROWS], X[N_ROWS:], y[N_ROWS:]


def make_payments(seed):
    """A data frame. The subclasses are a rare category, an unusual combination, and a burst of attempts."""
    rng = np.random.default_rng(seed)
    y = _assign_subclasses(N_ROWS, rng)
    channel, shop_weights = rng.choice(3, len(y), p=[0.6, 0.35, 0.05]), 1 / np.arange(1, 21) ** 2
    frame = pd.DataFrame(
        {
            "channel": np.array(["store", "web", "phone"])[channel],
            "shop": rng.choice(list("abcdefghijklmnopqrst"), len(y), p=shop_weights / shop_weights.sum()),
            "amount": rng.lognormal(3 + channel / 2, 1),
            "hour": rng.normal(14, 3.5, len(y)) % 24,
            "account_days": rng.gamma(2, 400, len(y)),
            "distance": np.abs(rng.standard_t(2, len(y))) * 10,
            "attempts": rng.poisson(0.3, len(y)),
        }
    )
    frame.loc[y == 1, "shop"] = "z"
    for name, low, high in (("hour", 2, 4), ("amount", 500, 900), ("account_days", 5, 40)):
        frame.loc[y == 2, name] = rng.uniform(low, high, 2 * SUBCLASS_ROWS)
    frame.loc[y == 3, "amount"] = rng.uniform(0.5, 1.5, 2 * SUBCLASS_ROWS)
    frame.loc[y == 3, "attempts"] = rng.integers(3, 6, 2 * SUBCLASS_ROWS)
    return frame[:N_ROWS], y[:N_ROWS], frame[N_ROWS:], y[N_ROWS:]


def _assign_subclasses(n_rows, rng):
    """Return the labels of a pool and then of a test set, each with three subclasses."""
    y = np.repeat([0, 1, 2, 3], [n_rows - 3 * SUBCLASS_ROWS, *[SUBCLASS_ROWS] * 3])
    return np.append(rng.permutation(y), rng.permutation(y))
