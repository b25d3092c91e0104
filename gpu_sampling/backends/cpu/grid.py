"""The paper's grid: column bounds, and each row's cell key."""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby

import numpy as np

from gpu_sampling.backends.cpu.tiles import (
    TILE_BYTES,
    ColumnOperand,
    get_memory_order,
    iter_tiles,
    reshape_to_runs,
)
from gpu_sampling.backends.types import Box, ColumnarBlock, choose_key_dtype

_MIN_WIDE_COLUMNS = 16
_MIN_COLUMNAR_ROWS = 1 << 14  # enough rows to amortise separate NumPy calls for each column
_BYTE = np.dtype(np.uint8)
_WORD_BITS = 24  # `Box.digits_per_word` for two divisions
_BIT_VALUES = 1 << np.arange(8, dtype=np.uint64)


def compute_column_bounds(X: np.ndarray | ColumnarBlock) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(X := _to_columnar_if_tall(X), ColumnarBlock):
        bounds = np.array([[(column.min(), column.max()) for column in tile] for _, tile in X.iter_tiles()])
        return bounds[..., 0].min(axis=0), bounds[..., 1].max(axis=0)
    lows, highs = [], []  # a tile reshaped to runs gives a multiple of D values
    for rows, _ in iter_tiles(X, _BYTE):  # large tiles, to amortise the overhead of each reduction
        tile = _reshape_for_reduction(X[rows])
        lows.append(tile.min(axis=0))
        highs.append(tile.max(axis=0))
    return _reduce_tiles(np.minimum, lows, X.shape[1]), _reduce_tiles(np.maximum, highs, X.shape[1])


def _to_columnar_if_tall(X: np.ndarray | ColumnarBlock) -> np.ndarray | ColumnarBlock:
    if isinstance(X, ColumnarBlock) or get_memory_order(X) == "C" or len(X) < _MIN_COLUMNAR_ROWS:
        return X
    return ColumnarBlock(len(X), lambda rows: iter(X[rows].T))


def _reduce_tiles(operation: np.ufunc, results: list[np.ndarray], n_columns: int) -> np.ndarray:
    by_width = [operation.reduce(list(group)) for _, group in groupby(results, len)]
    return operation.reduce(np.concatenate(by_width).reshape(-1, n_columns).T.copy(), axis=1)


def _reshape_for_reduction(tile: np.ndarray) -> np.ndarray:
    """Return `tile` in a layout whose columns NumPy reduces at full speed."""
    if tile.itemsize not in tile.strides:
        tile = tile.copy(get_memory_order(tile))
    if (runs := reshape_to_runs(tile)) is not None:
        return runs
    return np.asfortranarray(tile) if tile.shape[1] < _MIN_WIDE_COLUMNS and tile.flags.c_contiguous else tile


def compute_box_keys(X: np.ndarray | ColumnarBlock, box: Box) -> np.ndarray:
    keys = np.zeros(len(X), choose_key_dtype(box.key_space))
    if isinstance(X := _to_columnar_if_tall(X), ColumnarBlock):
        add_keys = _add_bit_keys if box.divisions == 2 else _add_digit_keys
        for rows, columns in X.iter_tiles():
            prescaled = columns if box.prescale is None else map(np.multiply, columns, box.prescale)
            add_keys(prescaled, box, keys[rows])
        return keys
    quantizer = _BoxQuantizer(box)
    if box.divisions == 2 and X.nbytes > TILE_BYTES and get_memory_order(X) == "C":
        for rows, upper in iter_tiles(X, np.dtype(bool)):
            keys[rows] = _combine_bits(quantizer.compute_bits(X[rows], upper), box.multipliers)
    elif X.shape[1] in (2, 4) and box.divisions < 255 and get_memory_order(X) == "C":
        for rows, digits in iter_tiles(X, _BYTE):
            raw = X[rows]
            for subtile, scratch in iter_tiles(raw):
                quantizer.write_coordinates(raw[subtile], scratch, digits[subtile])
            keys[rows] = _combine_bytes(digits, box.divisions)
    else:
        digit_weights = (box.divisions ** np.arange(min(box.digits_per_word, X.shape[1]))).astype(X.dtype)
        for rows, scratch in iter_tiles(X):
            keys[rows] = _combine_digits(quantizer.compute_digits(X[rows], scratch), digit_weights, box)
    return keys


class _BoxQuantizer:
    def __init__(self, box: Box) -> None:
        self._box, self._low, self._scale = box, ColumnOperand(box.low), ColumnOperand(box.scale)

    @cached_property
    def _midpoints(self) -> ColumnOperand:
        return ColumnOperand(self._box.midpoints)

    def compute_bits(self, tile: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Return whether each value is in the upper of two divisions."""
        return self._midpoints.apply_ufunc(np.greater_equal, self._apply_prescale(tile), out)

    def write_coordinates(self, tile: np.ndarray, scratch: np.ndarray, out: np.ndarray) -> None:
        """Write each value's offset from its column's minimum, in cell widths, to `out`."""
        self._low.apply_ufunc(np.subtract, self._apply_prescale(tile), scratch)
        out[:] = self._scale.apply_ufunc(np.multiply, scratch, scratch)

    def compute_digits(self, tile: np.ndarray, out: np.ndarray) -> np.ndarray:
        self.write_coordinates(tile, out, out)
        return np.floor(out, out=out).clip(0, self._box.divisions - 1, out=out)

    def _apply_prescale(self, tile: np.ndarray) -> np.ndarray:
        return tile if self._box.prescale is None else tile * self._box.prescale


def _add_digit_keys(columns: Iterable[np.ndarray], box: Box, keys: np.ndarray) -> None:
    scratch, digit_dtype = np.empty(len(keys), box.low.dtype), np.min_scalar_type(box.divisions)
    min_digit, max_digit = np.array([0, box.divisions - 1], digit_dtype)
    parameters = zip(columns, box.low, box.scale, box.multipliers.astype(keys.dtype), strict=True)
    for column, low, scale, multiplier in parameters:
        digits = np.multiply(np.subtract(column, low, out=scratch), scale, out=scratch).astype(digit_dtype)
        keys += digits.clip(min_digit, max_digit, out=digits) * multiplier


def _add_bit_keys(columns: Iterable[np.ndarray], box: Box, keys: np.ndarray) -> None:
    """Pack eight columns' flags into one byte per row, eight rows at a time in a 64-bit integer."""
    flags = np.zeros((8, -(-len(keys) // 8)), np.uint64)
    upper = flags.view(bool)[:, : len(keys)]
    for index, (column, midpoint) in enumerate(zip(columns, box.midpoints, strict=True)):
        bit = index % 8
        np.greater_equal(column, midpoint, out=upper[bit])
        if bit == 7 or index + 1 == len(box.low):
            packed = np.einsum("j,ji->i", _BIT_VALUES[: bit + 1], flags[: bit + 1]).view(np.uint8)
            keys += packed[: len(keys)] * box.multipliers[index - bit].astype(keys.dtype)


def _combine_bits(upper: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    """Return Σ upper × multipliers. NumPy packs short rows slowly, so all rows form one bit stream."""
    n_rows, n_columns = upper.shape
    period = 8 // math.gcd(n_columns, 8)  # this many rows end on a byte boundary
    stream = np.append(np.packbits(upper, bitorder="little"), np.zeros(n_columns + 4, np.uint8))
    starts = np.arange(0, n_columns, _WORD_BITS)
    words = np.empty((len(starts), -(-n_rows // period), period), np.uint32)
    strides = _WORD_BITS // 8, period * n_columns // 8
    for row in range(period):
        byte, bit = divmod(row * n_columns, 8)
        overlapping = np.ndarray(words.shape[:2], "<u4", stream, byte, strides)
        np.right_shift(overlapping, bit, out=words[..., row])
    words = words.reshape(len(starts), -1)[:, :n_rows]
    words &= (1 << np.minimum(n_columns - starts, _WORD_BITS)[:, None].astype(np.uint32)) - 1
    return words[0] if len(words) == 1 else np.einsum("j,ji->i", multipliers[starts], words)


def _combine_bytes(cells: np.ndarray, divisions: int) -> np.ndarray:
    """BLAS is slow on rows this short, so adjacent digits are read as one integer and converted in base."""
    digits = cells.clip(np.uint8(0), np.uint8(divisions - 1), out=cells).ravel()
    while len(digits) > len(cells):
        bits = 8 * digits.itemsize
        digits = digits.view(f"<u{2 * digits.itemsize}")
        excess = digits >> bits
        excess *= (1 << bits) - divisions
        digits -= excess
        divisions **= 2
    return digits


def _combine_digits(cells: np.ndarray, digit_weights: np.ndarray, box: Box) -> np.ndarray:
    """Return Σ cells × multipliers. BLAS sums each word exactly, leaving little 64-bit work."""
    digits = len(digit_weights)
    if cells.shape[1] == digits:
        return cells @ digit_weights
    aligned = cells.shape[1] // digits * digits
    words = cells[:, :aligned].reshape(len(cells), -1, digits).transpose(1, 0, 2) @ digit_weights
    keys = box.multipliers[:aligned:digits] @ words.astype(np.int32).astype(np.uint64)
    if aligned < cells.shape[1]:
        last = cells[:, aligned:] @ digit_weights[: cells.shape[1] - aligned]
        keys += last.astype(np.uint64) * box.multipliers[aligned]
    return keys
