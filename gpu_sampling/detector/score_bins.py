"""Fixed score bins, which reduce a pool of any size to one histogram."""

import numpy as np

from gpu_sampling.backends.cpu.scores import assign_score_bins, normalize_scores
from gpu_sampling.backends.types import BINS_PER_SIDE, N_BINS, Array

__all__ = ["BINS_PER_SIDE", "BIN_SCORES", "N_BINS", "assign_score_bins", "get_bin_score", "normalize_scores"]


def get_bin_score(position: Array) -> Array:
    """Invert `assign_score_bins`. Bin k covers the positions (k, k + 1]."""
    normalized = position / BINS_PER_SIDE - 1
    return normalized / (1 - abs(normalized))


BIN_SCORES = get_bin_score(np.arange(N_BINS) + 0.5)
