"""Scans of a table's ID column: checking that it is unique, and looking IDs up in it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.io.arrow import Cells, to_numpy, to_string_array
from gpu_sampling.io.cell_hashes import hash_strings, normalize_text
from gpu_sampling.io.parallel import concatenate_lists
from gpu_sampling.io.table import Span, Table
from gpu_sampling.utils.formatting import quote_text

_MAX_KEYS = 1 << 25  # held in memory at once. A larger table takes several scans.


def scan_columns[T](
    table: Table, indices: Sequence[int], function: Callable[[int, list[Cells]], T]
) -> list[T]:
    """Call `function` with the first row and the cells of each chunk of the columns `indices`."""
    return table.reduce_spans(partial(_scan_span, indices, function), concatenate_lists)


def _scan_span[T](indices: Sequence[int], function: Callable[[int, list[Cells]], T], span: Span) -> list[T]:
    results, start = [], span.start
    for chunk in span.row_group.read_chunks([span.fragment.columns[j].field for j in indices]):
        results.append(function(start, chunk))
        start += len(chunk[0])
    return results


def compute_id_keys(table: Table, index: int, n_scans: int = 1, scan: int = 0) -> np.ndarray:
    """Return a 64-bit key for each ID, in order; or only the keys that equal `scan` modulo `n_scans`."""
    return np.concatenate(scan_columns(table, [index], partial(_compute_keys, n_scans, scan)))


def _compute_keys(n_scans: int, scan: int, start: int, chunk: list[Cells]) -> np.ndarray:
    keys = hash_strings(normalize_text(chunk[0]))
    return keys[keys % n_scans == scan] if n_scans > 1 else keys


def match_id_keys(table: Table, index: int, sorted_keys: np.ndarray) -> np.ndarray:
    """Return shape (2, n): the rows whose ID has one of `sorted_keys`, and the index of that key."""
    return np.hstack(scan_columns(table, [index], partial(_match_keys, sorted_keys)))


def _match_keys(sorted_keys: np.ndarray, start: int, chunk: list[Cells]) -> np.ndarray:
    keys = _compute_keys(1, 0, start, chunk)
    indices = sorted_keys.searchsorted(keys).clip(max=len(sorted_keys) - 1)
    rows = np.flatnonzero(sorted_keys[indices] == keys)
    return np.array([start + rows, indices[rows]])


def find_id_problem(table: Table, index: int) -> str:
    """Describe the first missing or repeated ID, or return "" if there is none."""
    n_scans = -(-table.n_rows // _MAX_KEYS)
    for scan in range(n_scans):
        keys = np.sort(compute_id_keys(table, index, n_scans, scan))
        is_invalid = (keys == 0) | np.append(keys[1:] == keys[:-1], False)[: len(keys)]
        if is_invalid.any():
            rows = match_id_keys(table, index, keys[is_invalid][:1])[0][:2]
            if not (value := read_ids(table.take_cells(rows), index)[0]):
                return f"is missing in row {rows[0]}"
            return f"has {quote_text(value)} in both rows {rows[0]} and {rows[1]}"
    return ""


def read_ids(cells: pa.Table, index: int) -> list[str]:
    return normalize_text(cells.column(index).combine_chunks()).to_pylist()


def find_similar_ids(table: Table, index: int, ids: Sequence[str]) -> list[list[tuple[int, str]]]:
    """For each of `ids`, return the rows and IDs that equal it apart from case and leading zeros."""
    keys, hits = _fold_ids(to_string_array(ids)), defaultdict(list)
    for key, row, value in concatenate_lists(scan_columns(table, [index], partial(_find_ids, keys))):
        hits[key].append((row, value))
    return [hits[key] if key else [] for key in keys.to_pylist()]


def _find_ids(keys: pa.Array, start: int, chunk: list[Cells]) -> list[tuple[str, int, str]]:
    folded = _fold_ids(ids := normalize_text(chunk[0]))
    mask = pc.is_in(folded, value_set=keys)
    rows = (start + np.flatnonzero(to_numpy(mask))).tolist()
    return list(zip(folded.filter(mask).to_pylist(), rows, ids.filter(mask).to_pylist(), strict=True))


def _fold_ids(ids: pa.Array) -> pa.Array:
    """Also remove the quotes that keep an ID as text in a spreadsheet: '007 or ="007"."""
    return pc.utf8_lower(pc.replace_substring_regex(ids, r"""^(?:[='"]+0*|0+)(\d+)"?$""", r"\1"))


def select_id_matches(
    ids: Sequence[str], similar: Sequence[list[tuple[int, str]]], is_lossy: bool = False
) -> list[list[int]]:
    """Return each ID's rows: its exact matches, unless the IDs have evidently lost their leading zeros."""
    exact = [
        [row for row, value in hits if value == row_id] for row_id, hits in zip(ids, similar, strict=True)
    ]
    is_lossy = is_lossy or any(hits and not rows for rows, hits in zip(exact, similar, strict=True))
    return [[row for row, _ in hits] for hits in similar] if is_lossy else exact
