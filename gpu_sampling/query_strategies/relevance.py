"""Relevance sampling: the top-scoring rows, which a review reads in order to find the positives."""

from collections.abc import Callable

import numpy as np

from gpu_sampling.training.trained_model import TrainedModel

_DEPTH_FACTOR = 8


def select_distinct_rows(
    rank_rows: Callable[[int], np.ndarray], drop_copies: Callable[[np.ndarray], np.ndarray], count: int
) -> np.ndarray:
    """Return the first `count` distinct rows of an order, whose prefixes `rank_rows` gives by length."""
    depth = 2 * count
    while len(rows := drop_copies(ranked := rank_rows(depth))) < count and len(ranked) == depth:
        depth *= _DEPTH_FACTOR
    return rows[:count]


def query_relevant_rows(
    model: TrainedModel, excluded: np.ndarray, drop_copies: Callable[[np.ndarray], np.ndarray], count: int
) -> np.ndarray:
    """Rows with equal features are all returned, since each may be a positive that has to be found."""

    def rank_rows(depth: int) -> np.ndarray:
        return model.scorer.find_nearest_rows(model.statistics.pool, None, depth, excluded)

    return select_distinct_rows(rank_rows, drop_copies, count)
