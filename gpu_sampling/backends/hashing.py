"""Hash functions: counter-based random numbers, tables indexed by cell key, and row hashes.

A row's 64 random bits are computed from its index alone. Rows are grouped in tiles of 65,536 lanes, and the
high word is (lane's word xor tile's mask) × tile's odd factor. Lane words are independent, so the rows of a
tile are too, and every tile permutes them differently. That costs two 32-bit operations per row in NumPy,
where a full mix costs nine 64-bit ones. Only the few rows that pass the draw's filter need the low word.
"""

import numpy as np

from gpu_sampling.backends.types import SMALL_KEY_SPACE, CellCounts
from gpu_sampling.utils.randomness import RandomStream

LANE_BITS = 16
LANES = 1 << LANE_BITS
# Fibonacci hashing: 2^64 over the golden ratio. The product's top bits depend on all bits of the key.
HASH_MULTIPLIER = 0x9E3779B97F4A7C15

# The load factor is low, so a dense cell seldom collides with a sparse cell.
_SLOTS_PER_CELL, _MAX_SLOTS = 64, 1 << 21
_SLICE_VALUES = 1 << 15


def compute_splitmix64(salt: int, counters: np.ndarray) -> np.ndarray:
    """Return the outputs at indices `counters` of the SplitMix64 generator whose state starts at `salt`."""
    z = (counters.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15 + salt
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def compute_lane_words(stream: RandomStream, lanes: np.ndarray) -> np.ndarray:
    return (compute_splitmix64(stream.lane, lanes) >> 32).astype(np.uint32)


def compute_tile_salts(stream: RandomStream, tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each tile's mask and odd factor."""
    mixed = compute_splitmix64(stream.tile, tiles)
    return mixed.astype(np.uint32), (mixed >> 32).astype(np.uint32) | 1


def compute_high_words(stream: RandomStream, rows: np.ndarray) -> np.ndarray:
    masks, factors = compute_tile_salts(stream, rows >> LANE_BITS)
    return (compute_lane_words(stream, rows & (LANES - 1)) ^ masks) * factors


def draw_exponentials(stream: RandomStream, rows: np.ndarray) -> np.ndarray:
    """Return a unit exponential variate for each row, increasing in its high word."""
    low_fraction = ((compute_splitmix64(stream.row, rows) >> 44) + 0.5) * 2.0**-20
    return -np.log1p(-(compute_high_words(stream, rows) + low_fraction) * 2.0**-32)


def compute_slots(keys: np.ndarray, multiplier: int, shift: int) -> np.ndarray:
    products = keys * np.uint64(multiplier)
    return np.right_shift(products, shift, out=products).view(np.int64)


def collect_occupied_slots(slot_keys: np.ndarray, counts: np.ndarray) -> CellCounts:
    occupied = np.flatnonzero(counts > 0)
    occupied = occupied[np.argsort(slot_keys[occupied])]
    return CellCounts(slot_keys[occupied], counts[occupied])


class ThresholdBounds:
    """An upper bound on each key's cell threshold: a slot stores the maximum over the cells that hash to it.

    Small keys index the table directly, and then the bounds are exact.
    """

    def __init__(self, cells: np.ndarray, thresholds: np.ndarray, n_keys: int) -> None:
        bits = min(_SLOTS_PER_CELL * len(cells), n_keys, _MAX_SLOTS).bit_length()
        self.is_exact = int(cells[-1]) < max(SMALL_KEY_SPACE, 1 << bits)
        self.multiplier, self.shift = (1, 0) if self.is_exact else (HASH_MULTIPLIER, 64 - bits)
        self.table = np.zeros(int(cells[-1]) + 1 if self.is_exact else 1 << bits, np.uint32)
        np.maximum.at(self.table, self._find_slots(cells), thresholds)

    def get_bounds(self, keys: np.ndarray) -> np.ndarray:
        return self.table.take(self._find_slots(keys), mode="wrap")

    def _find_slots(self, keys: np.ndarray) -> np.ndarray:
        return keys.astype(np.intp) if self.is_exact else compute_slots(keys, self.multiplier, self.shift)


def compute_column_factors(n_columns: int) -> np.ndarray:
    return compute_splitmix64(0, np.arange(n_columns)) | 1


def hash_rows(X: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row's values, identical for both float dtypes."""
    factors, step = compute_column_factors(X.shape[1]), _SLICE_VALUES // X.shape[1] + 1
    hashes = np.empty(len(X), np.uint64)
    for start in range(0, len(X), step):
        # Canonicalise the bit patterns: adding 0 turns −0 into 0, and NaN has many encodings.
        values = X[start : start + step].astype(np.float64, order="C") + 0.0
        bits = np.where(np.isnan(values), np.nan, values).view(np.uint64)
        for _ in range(2):
            bits = (bits ^ (bits >> np.uint64(32))) * factors
        hashes[start : start + step] = bits.sum(axis=1)
    return hashes
