"""A small, unsorted table of payments, and a reference implementation of a row's earlier events."""

import numpy as np
import pandas as pd

HISTORY = {"entity_columns": ["customer", "shop"], "time_column": "time"}
HISTORY_FLAGS = "--entity-columns", "customer,shop", "--time-column", "time"
LARGE_ROW = 7  # its amount is 50 times the customer's usual one, but ordinary in the table


def make_events(row_count=600, start="2024-01-01", seed=0):
    """Times are whole hours, so some are tied."""
    rng = np.random.default_rng(seed)
    customers, hours = rng.integers(0, 15, row_count), rng.integers(0, 24 * 20, row_count)
    amounts = 2.0**customers * rng.uniform(0.9, 1.1, row_count)
    customers[LARGE_ROW], hours[LARGE_ROW], amounts[LARGE_ROW] = 3, 24 * 19, 400
    return pd.DataFrame(
        {
            "time": pd.Timestamp(start) + pd.to_timedelta(hours, "h"),
            "customer": np.char.mod("C%02d", customers),
            "shop": np.char.mod("S%02d", rng.integers(0, 20, row_count)),
            "amount": amounts.round(2),
            "label": np.where(np.arange(row_count) % 20 == LARGE_ROW, "confirmed", "cleared"),
        }
    )


def find_earlier_rows(events, row, entity_column=None, count=20):
    """Return them latest first. Of simultaneous events, the later row comes first."""
    is_earlier = events["time"] < events["time"][row]
    if entity_column:
        is_earlier &= events[entity_column] == events[entity_column][row]
    return events[is_earlier].sort_values("time", kind="stable").index[::-1][:count].tolist()
