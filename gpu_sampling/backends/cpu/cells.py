"""Counting cell keys, and the candidate filter of two-stage sampling."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from gpu_sampling.backends.hashing import (
    HASH_MULTIPLIER,
    LANES,
    ThresholdBounds,
    collect_occupied_slots,
    compute_high_words,
    compute_lane_words,
    compute_slots,
    compute_tile_salts,
)
from gpu_sampling.backends.types import CellCounts
from gpu_sampling.utils.randomness import RandomStream

_KEYS_PER_TILE = 2 * LANES

_TABLE_BITS, _HASHED_KEYS_PER_TILE = 14, 1 << 16
_SAMPLED_KEYS = 4096


def count_keys_by_sorting(keys: np.ndarray) -> CellCounts:
    return count_sorted_keys(np.sort(keys))


def count_sorted_keys(keys: np.ndarray) -> CellCounts:
    is_boundary = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=is_boundary[1:-1])
    n_cells = np.count_nonzero(is_boundary) - 1
    if 8 * (len(keys) - n_cells) < len(keys):  # listing the repeats is then much faster
        repeats, counts = np.flatnonzero(~is_boundary), np.ones(n_cells, np.int64)
        np.add.at(counts, repeats - np.arange(1, len(repeats) + 1), 1)
        return CellCounts(keys[is_boundary[:-1]] if len(repeats) else keys, counts)
    boundaries = np.flatnonzero(is_boundary)
    return CellCounts(keys[boundaries[:-1]], boundaries[1:] - boundaries[:-1])


def count_keys_by_histogram(keys: np.ndarray, key_space: int) -> CellCounts:
    # bincount widens its input to 64 bits, so it is given a tile at a time.
    step = max(_KEYS_PER_TILE, 4 * key_space)
    counts = np.zeros(key_space, np.int64)
    for start in range(0, len(keys), step):
        counts += np.bincount(keys[start : start + step].astype(np.intp), minlength=key_space)
    occupied = np.flatnonzero(counts > 0)
    return CellCounts(occupied.astype(keys.dtype), counts[occupied])


def count_keys_by_hashing(keys: np.ndarray) -> CellCounts:
    """Fill the table from evenly spaced `keys`. The few keys that miss in it are counted by sorting."""
    sample = keys[:: -(-len(keys) // _SAMPLED_KEYS)]
    # An unused slot stores a key that hashes to another slot, so no key matches it.
    slot_keys, counts = np.full(1 << _TABLE_BITS, sample[0]), np.zeros(1 << _TABLE_BITS, np.int64)
    slot_keys[compute_slots(sample, HASH_MULTIPLIER, 64 - _TABLE_BITS)] = sample
    missed_keys = []
    for start in range(0, len(keys), _HASHED_KEYS_PER_TILE):
        tile = keys[start : start + _HASHED_KEYS_PER_TILE]
        slots = compute_slots(tile, HASH_MULTIPLIER, 64 - _TABLE_BITS)
        missed = np.flatnonzero(slot_keys.take(slots, mode="wrap") != tile)
        if 4 * len(missed) > _HASHED_KEYS_PER_TILE:
            return count_keys_by_sorting(keys)
        counts += np.bincount(slots, minlength=len(counts))
        np.subtract.at(counts, slots[missed], 1)
        missed_keys.append(tile[missed])
    overflow = count_keys_by_sorting(np.concatenate(missed_keys))
    return collect_occupied_slots(np.append(slot_keys, overflow.keys), np.append(counts, overflow.counts))


def filter_candidates(
    keys: np.ndarray, first_row: int, stream: RandomStream, cells: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    max_threshold = thresholds.max()
    # Prefiltering by one threshold, or a table of them, leaves few rows that need a binary search.
    needs_table = max_threshold / 2**32 * len(keys) > len(keys) / 100 + len(cells) / 4
    table = ThresholdBounds(cells, thresholds, len(keys)) if needs_table else None
    candidates = []
    for start, words in _iter_high_words(stream, first_row, len(keys)):
        tile = keys[start : start + len(words)]
        rows = np.flatnonzero(words <= (table.get_bounds(tile) if table else max_threshold))
        if not (table and table.is_exact):
            rows = rows[words[rows] <= thresholds[np.searchsorted(cells, tile[rows])]]
        candidates.append(rows + start)
    rows = np.concatenate(candidates)
    return rows, keys[rows]


def _iter_high_words(stream: RandomStream, first_row: int, n_rows: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each tile's start index in the block, and its rows' high words."""
    if n_rows < LANES // 16:
        yield 0, compute_high_words(stream, np.arange(first_row, first_row + n_rows))
        return
    first_tile, offset = divmod(first_row, LANES)
    last_tile = (first_row + n_rows - 1) // LANES
    masks, factors = compute_tile_salts(stream, np.arange(first_tile, last_tile + 1))
    for start in range(-offset, n_rows, _KEYS_PER_TILE):
        tiles = slice((start + offset) // LANES, (start + offset + _KEYS_PER_TILE) // LANES)
        words = _get_lane_words(stream) ^ masks[tiles, None]
        words *= factors[tiles, None]
        yield max(start, 0), words.ravel()[max(-start, 0) : n_rows - start]


@lru_cache(maxsize=4)
def _get_lane_words(stream: RandomStream) -> np.ndarray:
    return compute_lane_words(stream, np.arange(LANES))
