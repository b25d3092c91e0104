"""Rows with the highest or lowest value of a single feature, such as a rare category."""

import numpy as np

from gpu_sampling.query_strategies.query_batch import QueryBatch

_MIN_DISTINCT_VALUES = 12  # of a continuous feature; with fewer it is categorical


def query_extreme_values(batch: QueryBatch, count: int) -> None:
    feature_map = batch.statistics.get_standardized_features
    batch.add_greedy_rows(select_extreme_rows, batch.get_adaptive_sample(), feature_map, count)


def select_extreme_rows(candidates: np.ndarray, covered: np.ndarray, count: int) -> list[int]:
    """Greedily select the row that exceeds the range of the covered rows the most, in any one feature."""
    signed, signed_covered = np.hstack([candidates, -candidates]), np.hstack([covered, -covered])
    # A point mass at the end of a continuous feature's range, such as its zeros, would hide the next values.
    ends = signed.max(axis=0)
    tied = np.flatnonzero(np.count_nonzero(signed == ends, axis=0) > 1)
    masked = tied[np.count_nonzero(np.diff(np.sort(signed.T[tied])), axis=1) >= _MIN_DISTINCT_VALUES]
    signed, signed_covered = (
        np.hstack([x, np.where(x[:, masked] < ends[masked], x[:, masked], 0)])
        for x in (signed, signed_covered)
    )
    argmax_rows, maxima = signed.argmax(axis=0), signed.max(axis=0)
    covered_maxima = signed_covered.max(axis=0, initial=0)
    selected: list[int] = []
    while len(selected) < count and (maxima > covered_maxima).any():
        selected.append(int(argmax_rows[np.argmax(maxima - covered_maxima)]))
        covered_maxima = np.maximum(covered_maxima, signed[selected[-1]])
    return selected
