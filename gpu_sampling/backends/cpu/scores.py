"""Linear scores, and the filtering and binning of scores."""

import numpy as np

from gpu_sampling.backends.types import BINS_PER_SIDE, N_BINS, compute_distances

_TILE_VALUES = 1 << 18


def compute_linear_scores(X: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Sum pairwise: a matrix product's rounding depends on the block's shape."""
    scores, step = np.empty(len(X), X.dtype), max(64, _TILE_VALUES // X.shape[1])
    for start in range(0, len(X), step):
        addends = X[start : start + step].T.copy()
        addends *= coefficients.astype(X.dtype)[:, None]
        while half := len(addends) // 2:
            addends[:half] += addends[-half:]
            addends = addends[:-half]
        scores[start : start + step] = addends[0]
    return scores


def filter_scores(scores: np.ndarray, target: float | None, limit: float) -> tuple[np.ndarray, np.ndarray]:
    distances = compute_distances(scores, target)
    rows = (~(distances >= limit)).nonzero()[0]
    return rows, distances[rows]


def look_up_score_bins(
    scores: np.ndarray, table: np.ndarray, addends: np.ndarray | None = None
) -> np.ndarray:
    keys = table.take(assign_score_bins(scores))
    return keys if addends is None else keys + addends


def normalize_scores(scores: np.ndarray) -> np.ndarray:
    """Apply softsign, which maps scores monotonically to (−1, 1). Bins have equal width on this scale."""
    return scores / (abs(scores) + 1)


def assign_score_bins(scores: np.ndarray) -> np.ndarray:
    """Bin indices increase with the score. Bins from `BINS_PER_SIDE` on hold exactly the flagged rows."""
    signed_bins = np.ceil(normalize_scores(scores) * BINS_PER_SIDE).astype(np.int32)
    return np.clip(signed_bins + (BINS_PER_SIDE - 1), 0, N_BINS - 1)
