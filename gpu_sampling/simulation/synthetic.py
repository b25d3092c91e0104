"""Synthetic pools: one like that of Tagawa's paper, and card payments whose history reveals the frauds."""

from pathlib import Path

import numpy as np

from gpu_sampling.io.overwrite_policy import find_unused_path
from gpu_sampling.utils.atomic import write_atomically
from gpu_sampling.utils.randomness import RandomState, make_generator, resolve_seed

_PAYMENT_COUNT, _CUSTOMER_COUNT, _SHOP_COUNT, _DAY_COUNT = 5000, 100, 60, 28
_BURST_COUNT, _BURST_LENGTH, _LARGE_COUNT = 10, 5, 50
PAYMENTS_DESCRIPTION = (
    f"{_PAYMENT_COUNT:,} made-up card payments. One in 50 is a fraud, at an unfamiliar shop:\n"
    "it comes minutes after the customer's last payment, or is about ten times their usual amount."
)


def paper_pool(
    n_rows: int = 10_000, n_features: int = 2, positive_share: float = 0.039, random_state: RandomState = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal rows truncated at ±3, labelled 1 in both tails of the first feature.

    The paper shows such a pool but does not give its label rule, so this is an approximation.

    Parameters
    ----------
    n_rows, n_features : int
    positive_share : float
        The fraction of the rows that are labelled 1.
    random_state : int, generator or None

    Returns
    -------
    X : (n_rows, n_features) float64
    y : (n_rows,) 0 or 1

    Examples
    --------
    >>> X, y = gs.paper_pool(1000, 4)
    >>> X.shape, int(y.sum())
    ((1000, 4), 39)
    """
    rng = make_generator(resolve_seed(random_state), "paper pool")
    X = rng.standard_normal((n_rows, n_features))
    while (outside := np.abs(X) > 3).any():
        X[outside] = rng.standard_normal(np.count_nonzero(outside))
    distance = np.abs(X[:, 0])
    return X, (distance > np.quantile(distance, 1 - positive_share)).astype(np.int64)


def make_payments() -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the columns by name, and the mask of fraudulent rows."""
    rng, n = make_generator(0, "payments"), _PAYMENT_COUNT
    seconds, customers = rng.integers(0, _DAY_COUNT * 86400, n), rng.integers(0, _CUSTOMER_COUNT, n)
    # Frauds begin after the first week, when each customer has a history. A burst follows a real payment.
    later_rows = rng.permutation(np.flatnonzero(seconds > 7 * 86400))
    bursts = later_rows[: _BURST_COUNT * (1 + _BURST_LENGTH)].reshape(_BURST_COUNT, -1)
    customers[bursts] = customers[bursts[:, :1]]
    seconds[bursts] = seconds[bursts[:, :1]] + rng.integers(20, 200, bursts.shape).cumsum(axis=1)
    is_large = np.isin(np.arange(n), later_rows[-_LARGE_COUNT:])
    is_fraud = is_large | np.isin(np.arange(n), bursts[:, 1:])
    shops = rng.integers(0, _SHOP_COUNT, (_CUSTOMER_COUNT, 4))[customers, rng.integers(0, 4, n)]
    shops = np.where(is_fraud | (rng.random(n) < 0.05), rng.integers(0, _SHOP_COUNT, n), shops)
    amounts = rng.lognormal(rng.normal(3.3, 1, _CUSTOMER_COUNT)[customers], 0.35) * np.where(is_large, 10, 1)
    order = np.argsort(seconds, kind="stable")
    times = np.datetime64("2026-03-02", "s") + seconds[order].astype("timedelta64[s]")
    columns = {
        "payment_id": np.char.mod("P%d", 100_000 + np.arange(n)),
        "time": np.char.replace(times.astype(str), "T", " "),
        "customer": np.char.mod("C%03d", customers[order]),
        "shop": np.char.mod("S%02d", shops[order]),
        "category": np.array(["groceries", "restaurant", "travel", "fuel", "clothes"])[shops[order] % 5],
        "amount": np.char.mod("%.2f", amounts[order]),
    }
    return columns, is_fraud[order]


def write_payments(path: Path) -> Path:
    """Write the table as CSV and return its path, which differs from `path` if another file is there."""
    columns, _ = make_payments()
    lines = [columns, *zip(*(column.astype(str) for column in columns.values()), strict=True)]
    content = "".join(",".join(line) + "\n" for line in lines).encode()
    if not (path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content):
        path = find_unused_path(path)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    return path
