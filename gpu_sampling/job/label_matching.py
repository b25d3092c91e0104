"""Matching the lines of a table of labels to the pool's rows. See docs/labels.md."""

import logging
import math
import re
from contextlib import suppress
from itertools import compress, cycle

import numpy as np
import pyarrow as pa

from gpu_sampling.io.column_names import ORIGINAL_SUFFIX, normalize_name, resolve_renamed
from gpu_sampling.io.row_ids import find_similar_ids, read_ids, select_id_matches
from gpu_sampling.job.identity import RowIndex, hash_table, list_id_candidates
from gpu_sampling.job.labels_file import HASH_COLUMN, ROW_COLUMN
from gpu_sampling.job.state import JobState
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.formatting import format_list, quote_text

_EDIT_PROBABILITY = 0.1  # that a cell of the labelled row has changed since
_ROUNDED_ID = re.compile(r"\d{15}0+|\d[.,]?\d*[eE]\+\d\d")  # a spreadsheet keeps 15 digits
_HEAD_ROWS = 64

log = logging.getLogger("gpu_sampling")


class LineMatcher:
    """`reserved` are the columns of `lines` that describe a label, and so are not the row's cells."""

    def __init__(self, index: RowIndex, state: JobState, lines: pa.Table, reserved: list[str]) -> None:
        self._index, self._lines, self._expected_id = index, lines, index.get_id_column(state)
        own_names = {_fold_name(name): name for name in lines.column_names if name not in reserved}
        keys = ((name, _fold_name(name + suffix)) for suffix in ("", ORIGINAL_SUFFIX) for name in index.names)
        shared = {name: own_names[key] for name, key in keys if key in own_names}
        exact = zip(index.names, resolve_renamed(index.names, lines.column_names, index.names), strict=True)
        shared |= {name: own for name, own in exact if own in lines.column_names and own not in reserved}
        candidates = [self._expected_id, *list_id_candidates(index.data)] if self._expected_id else []
        self._id_column = next((name for name in candidates if name in shared), "")
        self._ids = self._read_column(shared[self._id_column]) if self._id_column else []
        self._has_text_ids = bool(self._ids) and lines[shared[self._id_column]].type == pa.string()
        self._hashed_names = index.get_hashed_names(state)
        self._cell_names = [name for name in self._hashed_names if name in shared and name != self._id_column]
        self._cell_hashes = hash_table(lines, [shared[name] for name in self._cell_names], self._cell_names)
        self._hashes, columns = None, index.data.columns
        if HASH_COLUMN in lines.column_names:
            self._hashes = self._read_numbers(HASH_COLUMN, 16)
        elif not self._ids and columns and shared.keys() >= set(columns.input_names):
            self._hashes, self._hashed_names = self._cell_hashes.sum(axis=0), self._cell_names

    def find_rows(self, skip_unknown: bool) -> np.ndarray:
        """Return each line's row. It is -1 for an unknown one, which is an error unless `skip_unknown`."""
        if self._ids:
            return self._check_known(self._match_ids(skip_unknown), skip_unknown)
        if self._hashes is not None:
            return self._check_known(self._match_hashes(np.ones(len(self._lines), bool)), skip_unknown)
        key = f"the ID column {self._expected_id!r}" if self._expected_id else "the pool's feature columns"
        problem = f"The labels cannot be matched to rows without {key}. Their columns are "
        remedy = ". Give row numbers to `learn`, and name another ID with "
        raise InputError(problem, format_list(self._lines.column_names), remedy, Option("id_column"), ".")

    def _match_ids(self, skip_unknown: bool) -> np.ndarray:
        """A line whose ID has been rounded, or now belongs to another row, may be matched by its hash."""
        id_rows, ids = self._find_ids(), self._ids
        is_exact = self._verify_hashes(id_rows)
        is_same = is_exact | self._compare_cells(np.where(is_exact, -1, id_rows))
        found = self._match_hashes(~is_exact) if not is_same.all() else np.full(len(ids), -1)
        if ((id_rows >= 0) & ~is_same & (found >= 0)).any():  # the table was renumbered
            is_same, is_found = is_exact, found >= 0
        else:
            pool_ids = self._index.read_rows(found[found >= 0].tolist(), self._id_column, [])[0]
            is_found = found >= 0
            is_found[found >= 0] = list(map(_is_rounded, compress(ids, found >= 0), pool_ids))
        if is_found.any():
            log.warning("%d labels were matched by their cells, since their IDs differ.", is_found.sum())
        rows = np.where(is_found, found, np.where(is_same, id_rows, -1))
        is_other = (id_rows >= 0) & (rows < 0)
        if is_other.any() and (not skip_unknown or is_other.sum() > (rows >= 0).sum()):
            raise InputError(
                f"Nothing was imported: {self._id_column!r} is {format_list([*compress(ids, is_other)], 5)} "
                "in rows with other cells than those that were labelled, as if the table was renumbered. "
                "Only if you know that the IDs are right, import just the ID and label columns."
            )
        return rows

    def _read_column(self, name: str) -> list[str]:
        return read_ids(self._lines, self._lines.column_names.index(name))

    def _read_numbers(self, name: str, base: int) -> np.ndarray:
        """An absent or invalid number is 2^64 − 1."""
        numbers = np.full(len(self._lines), 2**64 - 1, np.uint64)
        for i, text in enumerate(self._read_column(name) if name in self._lines.column_names else []):
            with suppress(ValueError, OverflowError):
                numbers[i] = int(text.removeprefix("h"), base)
        return numbers

    def _find_ids(self) -> np.ndarray:
        table, ids = self._index.table, self._ids
        assert table is not None
        similar = find_similar_ids(table, table.names.index(self._id_column), ids)
        matches = select_id_matches(ids, similar, is_lossy=not self._has_text_ids)
        for i, rows in enumerate(matches):
            if len(rows) > 1 and self._hashes is None:
                first, second = (f"{quote_text(value)} in row {row}" for row, value in similar[i][:2])
                raise InputError(
                    f"Nothing was imported: the ID {quote_text(ids[i])} fits {first} and {second}."
                )
        if any(len(hits) == 1 and hits[0][1] != row_id for row_id, hits in zip(ids, similar, strict=True)):
            log.warning("Some IDs differ from the table's in case or leading zeros. Each fits only one row.")
        head = self._index.read_rows(range(min(_HEAD_ROWS, table.n_rows)), self._id_column, [])[0]
        is_rounded = all(map(_ROUNDED_ID.fullmatch, ids)) and not all(map(_ROUNDED_ID.fullmatch, head))
        return np.array([rows[0] if len(rows) == 1 and not is_rounded else -1 for rows in matches], np.int64)

    def _verify_hashes(self, rows: np.ndarray) -> np.ndarray:
        """Mask the rows with their line's hash. The table may have gained one column, or any at its end."""
        is_equal = np.zeros(len(rows), bool)
        if self._hashes is not None:
            actual = self._index.read_rows(rows[rows >= 0].tolist(), "", self._hashed_names)[1]
            variants = np.vstack([actual.cumsum(axis=0), actual.sum(axis=0) - actual])
            is_equal[rows >= 0] = (variants == self._hashes[rows >= 0]).any(axis=0)
        return is_equal

    def _match_hashes(self, is_pending: np.ndarray) -> np.ndarray:
        """Try the stated row numbers, then scan. Without IDs, rows with equal cells are interchangeable."""
        stated, hashes = self._read_numbers(ROW_COLUMN, 10), self._hashes
        rows = np.where(is_pending & (stated < self._index.pool.n_rows), stated.astype(np.int64), -1)
        rows[~self._verify_hashes(rows)] = -1
        if hashes is None or not len(pending := np.flatnonzero(is_pending & (rows < 0))):
            return rows
        found, taken = self._index.find_hashes(hashes[pending], self._hashed_names), set(rows.tolist())
        queues = {value: cycle(sorted(hits, key=taken.__contains__)) for value, hits in found.items()}
        for i, value in zip(pending, hashes[pending].tolist(), strict=True):
            if value in found and (len(found[value]) == 1 or not self._ids):
                rows[i] = next(queues[value])
        return rows

    def _compare_cells(self, rows: np.ndarray) -> np.ndarray:
        """Mask the lines that may describe `rows`. An equal cell is evidence by the rarity of its value."""
        is_same = rows >= 0
        if not self._cell_names or not is_same.any():
            return is_same & (self._hashes is None)
        actual = self._index.read_rows(rows[is_same].tolist(), "", self._cell_names)[1]
        evidence = np.zeros(actual.shape[1])
        for cells, expected in zip(actual, self._cell_hashes, strict=True):
            _, inverse, counts = np.unique(expected, return_inverse=True, return_counts=True)
            rarities = np.log(len(expected) / counts[inverse[is_same]])
            evidence += np.where(cells == expected[is_same], rarities, np.log(_EDIT_PROBABILITY))
        # One differing cell is tolerated, unless most lines have nothing else in their favour.
        is_widespread = self._hashes is not None or 2 * (evidence < 0).sum() > len(rows)
        is_same[rows >= 0] = evidence >= (0 if is_widespread else np.log(_EDIT_PROBABILITY))
        return is_same

    def _check_known(self, rows: np.ndarray, skip_unknown: bool) -> np.ndarray:
        ids = self._ids
        if not len(unknown := np.flatnonzero(rows < 0)):
            return rows
        problem = f"{len(unknown):,} of the {len(rows):,} labels are for rows that the pool lacks"
        if ids:
            problem += f": {self._id_column!r} is {format_list([ids[i] for i in unknown], 5)}"
        if any(_ROUNDED_ID.fullmatch(ids[i]) for i in unknown if ids):
            problem += ". A spreadsheet or a float column has rounded these IDs, so keep them as text"
        if not skip_unknown or len(unknown) == len(rows):
            remedy = [" To import the others, use ", Option("skip_unknown", True), "."]
            raise InputError(f"Nothing was imported. {problem}.", *remedy if len(unknown) < len(rows) else ())
        log.warning("%s. They are skipped.", problem)
        return rows


def _fold_name(name: str) -> str:
    """Make "Order Id" equal to order_id."""
    return re.sub(r"[\s_-]", "", normalize_name(name))


def _is_rounded(text: str, pool_id: str) -> bool:
    with suppress(ValueError):
        tolerance = 0.01 if _ROUNDED_ID.fullmatch(text) else 0
        return math.isclose(float(text.replace(",", ".")), float(pool_id), rel_tol=tolerance)
    return False
