"""Counting the rows in each cell."""

from collections.abc import Sequence

import numpy as np

from gpu_sampling.backends import Backend
from gpu_sampling.backends.cpu.cells import count_sorted_keys
from gpu_sampling.backends.types import MAX_HISTOGRAM_BINS, SMALL_KEY_SPACE, Array, CellCounts, CountingMethod
from gpu_sampling.utils.errors import InputError


def count_cells(backend: Backend, keys: Array, key_space: int, counting: CountingMethod) -> CellCounts:
    if counting == "histogram" and key_space > MAX_HISTOGRAM_BINS:
        raise InputError(
            f"This grid has {key_space:,} possible cells, but counting='histogram' allows at most "
            f"{MAX_HISTOGRAM_BINS:,}. Use counting='sort'."
        )
    prefers_histogram = backend.is_histogram_faster and key_space <= min(SMALL_KEY_SPACE, 8 * len(keys))
    if counting == "histogram" or (counting == "auto" and prefers_histogram):
        return backend.count_keys_by_histogram(keys, key_space)
    if counting == "hash" or (counting == "auto" and backend.is_hashing_faster):
        return backend.count_keys_by_hashing(keys)
    return backend.count_keys_by_sorting(keys)


def merge_counts(tables: Sequence[CellCounts]) -> CellCounts:
    if len(tables) == 1:
        return tables[0]
    keys, counts = map(np.concatenate, zip(*tables, strict=True))
    # sort is several times faster than argsort, and when there are many cells, most have one row.
    # The stable sort merges runs, which is faster than a full sort if there are few.
    merged = count_sorted_keys(np.sort(keys, kind="stable" if len(tables) <= keys.itemsize // 2 else None))
    repeated = np.flatnonzero(counts != 1)
    np.add.at(merged.counts, np.searchsorted(merged.keys, keys[repeated]), counts[repeated] - 1)
    return merged


def look_up_counts(keys: np.ndarray, tables: Sequence[CellCounts]) -> np.ndarray:
    """Return each key's total count over all `tables`."""
    order = np.argsort(keys)  # consecutive binary searches then visit mostly the same entries
    sorted_keys, counts = keys[order], np.zeros(len(keys), np.int64)
    for table in tables:
        indices = np.searchsorted(table.keys, sorted_keys).clip(max=len(table.keys) - 1)
        counts[order] += table.counts[indices] * (table.keys[indices] == sorted_keys)
    return counts
