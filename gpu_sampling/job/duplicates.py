"""Duplicate rows: deduplicating the top-scoring rows, and propagating a label to an audit's duplicates."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gpu_sampling.backends.hashing import hash_rows
from gpu_sampling.evaluation.audit_design import rank_within_groups
from gpu_sampling.evaluation.pool_scores import PoolScores
from gpu_sampling.job.state import JobState
from gpu_sampling.training.dataset_statistics import DatasetStatistics
from gpu_sampling.training.trained_model import TrainedModel

if TYPE_CHECKING:
    from gpu_sampling.io.table import Table

_SCORE_TOLERANCE = 1e-3  # relative and absolute; far above the rounding differences between equal rows


def find_distinct_top_rows(
    model: TrainedModel, scores: PoolScores, n: int, labelled_rows: np.ndarray
) -> np.ndarray:
    """The `n` top-scoring rows outside `labelled_rows`, with one row for each group of duplicates.

    Duplicates may differ in their labels, so each must be returned eventually. Those of k training positives
    are returned k(k − 1) at a time, and those of negatives once every group has a training label.
    """
    statistics, labels = model.statistics, model.labels
    labelled_keys = statistics.get_duplicate_keys(labels.rows)
    negative_keys = np.setdiff1d(labelled_keys, labelled_keys[labels.positive])
    positive_hashes = np.sort(_hash_pool_rows(statistics, labels.rows[labels.positive]))

    def select_rows(chunks: Iterable[np.ndarray]) -> np.ndarray:
        rows = np.zeros(0, np.int64)
        for chunk in chunks:
            rows = np.append(rows, np.setdiff1d(chunk, labelled_rows))
            rows = rows[np.lexsort((rows, -scores.take_scores(rows)))]
            keys, hashes = statistics.get_duplicate_keys(rows), _hash_pool_rows(statistics, rows)
            k = positive_hashes.searchsorted(hashes, "right") - positive_hashes.searchsorted(hashes)
            is_first = (rank_within_groups(keys) == 0) & ~np.isin(keys, negative_keys)
            rows = rows[is_first | (rank_within_groups(hashes) < k * (k - 1))][:n]
        return rows

    # The ordinary ranking suffices unless half of its top 2n rows are duplicates.
    depth = 2 * n
    top = ranking = scores.find_top_rows(depth, labelled_rows)
    rows = select_rows([top])
    while len(rows) < n and len(top) == depth:
        depth = 2 * depth + len(labelled_rows)
        top = scores.find_top_rows(depth, labelled_rows, distinct=True)
        rows = select_rows(_iter_rows_down_to(scores, top))
    is_exhausted = len(rows) < n and np.isin(statistics.get_duplicate_keys(rows), labelled_keys).all()
    return ranking[:n] if is_exhausted else rows


def count_duplicates(statistics: DatasetStatistics, scores: PoolScores, rows: np.ndarray) -> np.ndarray:
    """For each of the top-scoring `rows`, the number of pool rows with the same features."""
    targets, inverse = np.unique(_hash_pool_rows(statistics, rows), return_inverse=True)
    counts = np.zeros(len(targets), np.int64)
    for chunk in _iter_rows_down_to(scores, rows):
        hashes = _hash_pool_rows(statistics, chunk)
        counts += np.bincount(
            np.searchsorted(targets, hashes[np.isin(hashes, targets)]), minlength=len(targets)
        )
    return counts[inverse]


def find_first_duplicates(table: Table, rows: Sequence[int]) -> dict[int, int]:
    """Map each of `rows` to the first of them that is equal in every cell.

    Non-feature columns count too, because rows that differ only there may have different labels.
    """
    from gpu_sampling.io.arrow import to_text_columns

    first_rows: dict[tuple[str, ...], int] = {}
    records = zip(*to_text_columns(table.take_cells(np.array(rows, np.int64))), strict=True)
    return {row: first_rows.setdefault(cells, row) for row, cells in zip(rows, records, strict=True)}


def propagate_labels(
    find_duplicates: Callable[[tuple[int, ...]], dict[int, int]], state: JobState, labels: Mapping[int, bool]
) -> dict[int, bool]:
    """Extend `labels` to their duplicates in the same audit. `find_duplicates` is `find_first_duplicates`.

    It stops at the next unlabelled row of the audit, which would otherwise count as skipped.
    """
    propagated, known = dict(labels), state.labels | dict(labels)
    for audit in (audit for audit in state.audits if not labels.keys().isdisjoint(audit.rows)):
        last_labelled = next(i for i in reversed(range(len(audit.rows))) if audit.rows[i] in known)
        for index, (row, first) in enumerate(find_duplicates(tuple(audit.rows)).items()):
            if index > last_labelled and first not in known:
                break
            if row != first and first in known:
                is_corrected = first in labels and state.labels.get(first) != labels[first]
                if row not in known or is_corrected:
                    propagated.setdefault(row, known[first])
    return propagated


def _iter_rows_down_to(scores: PoolScores, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield chunks of the rows that score at least as high as one of `rows` or its duplicates."""
    if len(rows):
        lowest = float(scores.take_scores(rows).min())
        yield from scores.iter_rows_above(lowest - _SCORE_TOLERANCE * (1 + abs(lowest)))


def _hash_pool_rows(statistics: DatasetStatistics, rows: np.ndarray) -> np.ndarray:
    return hash_rows(statistics.get_values(rows)) if len(rows) else np.zeros(0, np.uint64)
