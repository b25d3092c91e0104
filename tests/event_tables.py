"""A synthetic event table, whose rare rows are ordinary amounts that are unusual for their customer."""

import numpy as np
import pandas as pd

SETTINGS = {"entity_columns": ["customer", "shop"], "time_column": "time", "windows": "1h,1d,7d"}


def make_events(n_rows=3000, seed=0):
    """Return 60 days of events in time order, and the mask of rare rows."""
    rng = np.random.default_rng(seed)
    customers, rare = rng.integers(0, 20, n_rows), rng.random(n_rows) < 0.04
    seconds = np.sort(rng.choice(60 * 86_400, n_rows, replace=False))
    log_amounts = customers / 4 + rng.normal(0, 0.2, n_rows) + 1.8 * rare
    frame = {
        "time": pd.Timestamp("2026-01-01") + pd.to_timedelta(seconds, "s"),
        "customer": [f"C{70_000 + customer}" for customer in customers],
        "shop": rng.integers(100, 110, n_rows),
        "channel": rng.choice(["web", "app"], n_rows),
        "amount": np.exp(1 + log_amounts).round(2),
    }
    return pd.DataFrame(frame), rare
