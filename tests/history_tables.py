"""A small event table with every irregularity, and shortcuts to its history features."""

import numpy as np
import pandas as pd

from gpu_sampling.io.options import ReadOptions
from gpu_sampling.preprocessing.history.features import compute_history_features
from gpu_sampling.preprocessing.history.fitting import fit_history
from gpu_sampling.preprocessing.inputs import open_input, open_table

ENTITIES = ["user_id", "shop_id"]


def make_events(seed=0, n_rows=400, missing_fraction=0.03):
    """The rows are unsorted, and times are whole hours, so there are ties and events on window boundaries."""
    rng = np.random.default_rng(seed)
    users = rng.integers(6, size=n_rows)
    channels = np.where(rng.random(n_rows) < 0.6, users % 3, rng.integers(3, size=n_rows))
    frame = pd.DataFrame(
        {
            "time": pd.Timestamp("2024-03-13") + pd.to_timedelta(rng.integers(500, size=n_rows), unit="h"),
            "user_id": 1160 + users,
            "shop_id": 2 * users + rng.geometric(0.5, n_rows),
            "channel": np.array(["app", "web", "phone"])[channels],
            "amount": rng.lognormal(users + 2 * channels, 0.3).round(2),
            "level": rng.normal(50 + users).round(2),
        }
    )
    return frame.mask(rng.random(frame.shape) < missing_fraction) if missing_fraction else frame


def fit_spec(data, entities=ENTITIES, time_column="time", windows=None):
    opened = open_input(data)
    return fit_history(opened.table, opened.columns, entities, time_column, windows)


def compute_features(spec, *inputs, **arguments):
    return compute_history_features(spec, [open_table(data, ReadOptions()) for data in inputs], **arguments)


def compute_matrix(spec, *inputs, **arguments):
    features = compute_features(spec, *inputs, **arguments)
    return features.read_rows(0, features.n_rows)
