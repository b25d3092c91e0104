"""Hashes of cells that do not depend on the file format. Jobs store them, so they must never change."""

import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.backends.hashing import compute_splitmix64
from gpu_sampling.io.arrow import (
    Cells,
    cast_to_string,
    get_string_buffers,
    is_list_type,
    is_numeric,
    is_numeric_type,
    to_arrow,
    to_numpy,
    to_string_scalar,
)
from gpu_sampling.io.cell_format import FORMULA_START, CellFormat, normalize_categories
from gpu_sampling.io.column_names import normalize_name

_MAX_NUMBER = 1e15  # a longer integer may be inexact in float64, so it is hashed as text
_NUMBER = r"^[-+]?(0*\d{1,15}\.?|\d*[.,]\d+|(\d+\.?|\d*[.,]\d+)e[-+]?\d+|inf(inity)?)$"
_REWRITES = (
    (r"^(\d{4}-\d\d-\d\d)[t ]([\d:.]*?)[0:.]*(z|[-+]\d\d:?\d\d)?$", r"\1\2"),  # any ISO 8601 precision
    ("^true$", "1"),
    ("^false$", "0"),
)


def normalize_text(cells: Cells) -> pa.Array:
    """Return exact text, with "" for a null, 3 for 3.0, and without the CSV writer's formula escape."""
    texts = cast_to_string(cells).fill_null(to_string_scalar(""))
    if pa.types.is_integer(to_arrow(cells).type):
        return texts
    return pc.replace_substring_regex(normalize_categories(texts), f"^'({FORMULA_START})", r"\1")


def hash_columns(names: Sequence[str], columns: Sequence[Cells]) -> np.ndarray:
    """Return shape (columns, rows). A row's hash is the sum over its columns, in any order."""
    hashes = np.array(list(map(_hash_cells, columns)) or np.zeros((0, 1), np.uint64))
    salts = np.array([zlib.crc32(normalize_name(name).encode()) for name in names], np.uint64)
    return compute_splitmix64(0, hashes + salts[:, None])


def hash_exact_rows(columns: Sequence[Cells]) -> np.ndarray:
    """Hash each row's cells as they are, with no rounding or normalisation. It is never stored in a job."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for cells in columns:
        if pa.types.is_floating(to_arrow(cells).type):  # casting these to text is slow
            hashes += to_numpy(cells).astype(np.float64).view(np.uint64)
        else:
            hashes += hash_strings(cast_to_string(cells).fill_null(to_string_scalar("")))
        hashes = compute_splitmix64(0, hashes)
    return hashes


def hash_strings(strings: pa.Array) -> np.ndarray:
    return _hash_sequences(*get_string_buffers(strings))


def _hash_cells(cells: Cells) -> np.ndarray:
    """A missing value hashes to 0. A number has one hash, whether it is stored as a number or as text."""
    array = to_arrow(cells)
    if is_list_type(array.type) and is_numeric_type(array.type.value_type):
        lengths = np.nan_to_num(to_numpy(pc.list_value_length(array))).astype(np.int64)
        return _hash_sequences(_hash_numbers(to_numpy(array.flatten())), np.append(0, lengths.cumsum()))
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        values = to_numpy(cells if is_numeric(cells) else array.cast(pa.float64()))
        if not (abs(values.astype(np.float64)) >= _MAX_NUMBER).any():
            return _hash_numbers(values)
    texts, codes = CellFormat().parse_categories(cells)
    texts = pc.utf8_lower(normalize_text(texts))
    for pattern, replacement in _REWRITES:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    hashes, is_number = hash_strings(texts), pc.match_substring_regex(texts, _NUMBER)
    numbers = pc.replace_substring(texts.filter(is_number), ",", ".").cast(pa.float64())
    hashes[to_numpy(is_number).astype(bool)] = _hash_numbers(to_numpy(numbers))
    return hashes[codes]


@np.errstate(over="ignore")
def _hash_numbers(values: np.ndarray) -> np.ndarray:
    """A fraction is rounded to float32, which every format preserves."""
    values = values.astype(np.float64) + 0.0
    is_exact = (values == np.floor(values)) & (abs(values) < _MAX_NUMBER)
    bits = np.where(is_exact, values, values.astype(np.float32)).view(np.uint64)
    return np.where(np.isnan(values), np.uint64(0), compute_splitmix64(0, bits))


def _hash_sequences(items: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Hash each range of `items` between consecutive `offsets`. An empty range hashes to 0."""
    items, offsets = items[offsets[0] : offsets[-1]], offsets - offsets[0]
    positions = np.arange(len(items), dtype=np.uint64) - np.repeat(offsets[:-1], np.diff(offsets)).astype(
        "u8"
    )
    sums = np.cumsum(compute_splitmix64(0, (positions << np.uint64(32)) + items))
    return np.diff(np.append(np.uint64(0), sums)[offsets])
