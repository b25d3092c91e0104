"""A table of orders with IDs, and the true label of each ID."""

import numpy as np
import pandas as pd

ID_FORMATS = {
    "code": lambda i: f"A-{i:05d}",
    "counter": lambda i: i + 1000,
    "leading zeros": lambda i: f"{7 * i:08d}",
    "18 digits": lambda i: 900_000_000_000_000_001 + i,
}


def make_orders(n_rows=600, first=0, id_format="code", seed=0):
    """An order is rare if its amount is above 4."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "amount": (rng.normal(size=n_rows) + 7 * (np.arange(n_rows) % 20 == 7)).round(3),
            "order_id": [ID_FORMATS[id_format](i) for i in range(first, first + n_rows)],
            "items": rng.integers(1, 50, n_rows),
            "shop": rng.choice(["north", "south", "west"], n_rows),
            "placed": pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.integers(0, 10**7, n_rows), "s"),
        }
    )


def get_truth(orders):
    return orders["amount"].to_numpy() > 4


def label_rows(job, orders, rows):
    return job.learn(rows, get_truth(orders)[rows])


def get_labels_by_id(job, orders):
    return {orders["order_id"].iloc[row]: label for row, label in job.labels.items()}


def shuffle_rows(orders):
    return orders.sample(frac=1, random_state=1).reset_index(drop=True)


def save_table(orders, path):
    writers = {"csv": orders.to_csv, "parquet": orders.to_parquet, "xlsx": orders.to_excel}
    writers[path.rpartition(".")[2]](path, index=False)
    return path
