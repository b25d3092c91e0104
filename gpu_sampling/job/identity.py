"""Row identity: the ID column, and the ID and hash of each queried row. See docs/labels.md."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, filterfalse, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_sampling.backends.hashing import hash_rows
from gpu_sampling.execution import Block, Pool
from gpu_sampling.execution.arguments import validate_rows
from gpu_sampling.io.column_names import find_columns, require_columns
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.job.state import JobState, RowIdentities
from gpu_sampling.preprocessing.inputs import InputData, open_table
from gpu_sampling.utils.errors import InputError, Option

if TYPE_CHECKING:
    import pyarrow as pa

    from gpu_sampling.io.table import Table

# An inferred ID of a larger table is checked on its first rows, and again whenever IDs are looked up.
_MAX_CHECKED_ROWS, _HEAD_ROWS = 1 << 18, 1 << 12
_POSITION_NAME = re.compile(r"(?i)index|idx|row|line|time|date")  # unlikely to survive a new export
_UNNAMED_INDEX = re.compile(r"Unnamed: .*|__.*__|column_\d+")

log = logging.getLogger("gpu_sampling")


def list_id_candidates(data: InputData) -> dict[str, str]:
    """The non-feature columns that may identify rows, each with its reason for exclusion, best first."""
    if data.table is None or data.columns is None:
        return {}
    from gpu_sampling.io.table import INDEX_REASON
    from gpu_sampling.preprocessing.column_profile import is_id_name
    from gpu_sampling.preprocessing.encoders.excluded import ID_REASON

    reasons = {c.name: getattr(c, "reason", "") for c in data.columns.columns if not c.width}
    names = [name for name in data.table.names if name in reasons and not _UNNAMED_INDEX.fullmatch(name)]
    names = [name for name in names if reasons[name] in (INDEX_REASON, ID_REASON) or is_id_name(name)]
    leading = [name for name in data.table.names[:1] if not _POSITION_NAME.search(name)]
    names.sort(key=lambda name: (reasons[name] != INDEX_REASON, not (is_id_name(name) or name in leading)))
    return {name: reasons[name] for name in names}


def infer_id_column(data: InputData) -> str:
    """Return the first candidate that is unique, or "" if there is none."""
    table, problems = data.table, []
    for name, reason in list_id_candidates(data).items():
        from gpu_sampling.io.row_ids import find_id_problem
        from gpu_sampling.preprocessing.encoders.excluded import ID_REASON

        assert table is not None
        if table.n_rows > _MAX_CHECKED_ROWS:
            table = open_table(table.take_cells(np.arange(_HEAD_ROWS)), ReadOptions())
        if not (problem := find_id_problem(table, table.names.index(name))):
            return name
        if reason == ID_REASON:
            problems.append(f"{name!r} is not used as the row ID, because it {problem}.")
    if problems:
        log.warning(problems[0])
    return ""


def check_id_column(name: str, table: Table | None) -> str:
    """Return the column's name in `table`. Raises InputError for a missing or repeated ID."""
    from gpu_sampling.io.row_ids import find_id_problem

    if table is None:
        raise InputError(Option("id_column", name), " needs a table with named columns, but X is an array.")
    (index,) = require_columns([name], table.names, Option("id_column"))
    if problem := find_id_problem(table, index):
        raise InputError(Option("id_column", name), f" must identify each row, but it {problem}.")
    return table.names[index]


def drop_id_column(identities: RowIdentities, problem: str) -> RowIdentities:
    """Stop using an inferred ID column that is not unique. An explicit one raises InputError."""
    if identities.is_explicit:
        option = Option("id_column", identities.id_column)
        raise InputError(option, f" must identify each row, but it {problem}. Nothing was changed.")
    log.warning("%r is no longer used as the row ID, because it %s.", identities.id_column, problem)
    return RowIdentities("", former_rows=identities.former_rows)


def check_not_ids(rows: Any, index: RowIndex, id_column: str) -> None:
    """Raise InputError if `rows` is a column of IDs, unless each ID equals its row's position."""
    names = [str(name) for name in getattr(rows, "columns", [getattr(rows, "name", "")])]
    candidates = [id_column, *list_id_candidates(index.data)] if any(names) else []
    for name in (c for c in candidates if c and find_columns([c], names) != [None]):
        with suppress(InputError):
            positions = validate_rows(rows, index.pool.n_rows).tolist()
            if np.asarray(rows).dtype == bool or index.read_rows(positions, name, [])[0] == [
                *map(str, positions)
            ]:
                return
        raise InputError(f"rows holds the IDs in {name!r}, but `learn` takes positions. Use `import_labels`.")


def format_hashes(hashes: np.ndarray) -> list[str]:
    """The prefix stops a spreadsheet program from reading a hash as a number."""
    return [f"h{value:016x}" for value in hashes.tolist()]


def hash_block(block: Block, width: int | None = None) -> np.ndarray:
    """Hash the first `width` features of each row at float32 precision, which every file format preserves."""
    return block.backend.to_host(block.backend.hash_rows(block.values[:, :width].astype(np.float32, "C")))


class RowIndex:
    """Reads and finds the identities of a pool's rows. Rows of an array have no ID, and hash their values."""

    def __init__(self, data: InputData, pool: Pool) -> None:
        self.data, self.table, self.pool = data, data.table, pool
        self._cache: dict[object, dict[int, tuple[str, np.ndarray]]] = {}  # by the columns read, and by row

    @cached_property
    def names(self) -> list[str]:
        """The table's columns, without an unnamed index, which saving a sorted table may renumber."""
        if self.table is None:
            return [""]
        reasons, names = self.table.excluded_columns, enumerate(self.table.names)
        return [name for j, name in names if not (j in reasons and _UNNAMED_INDEX.fullmatch(name))]

    @cached_property
    def _inferred_id_column(self) -> str:
        return infer_id_column(self.data)

    def get_id_column(self, state: JobState) -> str:
        """A job of an earlier format has none stored until it is changed."""
        stored = state.identities.id_column
        return self._inferred_id_column if stored is None else stored

    def get_hashed_names(self, state: JobState) -> list[str]:
        """A row's hash omits its ID and its label, so that it finds the row after either has changed."""
        roles = self.get_id_column(state), state.label_column and state.label_column.name
        omitted = find_columns(list(filter(None, roles)), self.names)
        return [name for j, name in enumerate(self.names) if j not in omitted]

    def read_rows(
        self, rows: Sequence[int], id_column: str, names: Sequence[str]
    ) -> tuple[list[str], np.ndarray]:
        """Return the IDs of `rows`, and the hashes of their cells, with shape (len(names), len(rows))."""
        indices, ids = np.array(rows, np.int64), [""] * len(rows)
        if not len(rows):
            return ids, np.zeros((len(names), 0), np.uint64)
        if self.table is None:
            return ids, hash_rows(self.pool.take_rows(indices).dense.astype(np.float32))[None]
        from gpu_sampling.io.row_ids import read_ids

        cells = self.table.take_cells(indices)
        (index,) = find_columns([id_column], self.table.names)
        return ids if index is None else read_ids(cells, index), hash_table(cells, names, names)

    def preload_rows(self, state: JobState, rows: Sequence[int]) -> dict[int, tuple[str, np.ndarray]]:
        """Read rows that may be queried, so that `identify_rows` need not while it holds the write lock."""
        key = id_column, names = self.get_id_column(state), tuple(self.get_hashed_names(state))
        cache = self._cache.setdefault(key, {})
        ids, hashes = self.read_rows(missing := [row for row in rows if row not in cache], id_column, names)
        cache.update(zip(missing, zip(ids, hashes.T, strict=True), strict=True))
        return cache

    def identify_rows(self, state: JobState, before: JobState | None = None) -> JobState:
        """Return `state` with the identity of every row that it refers to. It extends `before`, if given."""
        known, entries, batches = state.identities, state.log, state.batches
        if before and known.rows and known is before.identities:  # the commit of `before` identified its rows
            entries = entries[len(before.log) :]
            batches = [new for new, old in zip_longest(batches, before.batches) if new and new is not old]
        rows = chain((entry.row for entry in entries), *(batch.rows for batch in batches))
        unknown_rows = set(filterfalse(known.rows.__contains__, rows))
        missing = sorted(row for row in unknown_rows if row < self.pool.n_rows)
        if not missing:
            return state
        ids, columns = zip(*map(self.preload_rows(state, missing).pop, missing), strict=True)
        hashes, id_column = np.array(columns), self.get_id_column(state)
        added = zip(missing, zip(ids, format_hashes(hashes.sum(axis=1)), strict=True), strict=True)
        totals = zip(self.get_hashed_names(state), hashes.sum(axis=0).tolist(), strict=True)
        sums = {name: (known.column_sums.get(name, 0) + total) % 2**64 for name, total in totals}
        identities = replace(known, id_column=id_column, rows=known.rows | dict(added), column_sums=sums)
        return replace(state, identities=identities)

    def find_hashes(self, hashes: np.ndarray, names: Sequence[str]) -> dict[int, list[int]]:
        """Scan for the rows whose hash over the columns `names` is one of `hashes`."""
        if self.table is None:
            hits = self.pool.map_blocks(partial(_select_block_hashes, hashes))
        else:
            from gpu_sampling.io.row_ids import scan_columns

            indices = list(map(self.table.names.index, names))
            hits = iter(scan_columns(self.table, indices, partial(_select_cell_hashes, hashes, names)))
        rows_by_hash: dict[int, list[int]] = {}
        for value, row in chain.from_iterable(hits):
            rows_by_hash.setdefault(value, []).append(row)
        return rows_by_hash


def hash_table(cells: pa.Table, names: Sequence[str], pool_names: Sequence[str]) -> np.ndarray:
    """Hash the columns `names` of `cells`, which the pool calls `pool_names`."""
    from gpu_sampling.io.cell_hashes import hash_columns

    return hash_columns(pool_names, [cells.column(name).combine_chunks() for name in names])


def _select_block_hashes(targets: np.ndarray, block: Block) -> list[tuple[int, int]]:
    return _select_hashes(targets, hash_block(block), block.start)


def _select_cell_hashes(targets: np.ndarray, names: Sequence[str], start: int, chunk: Any) -> Any:
    from gpu_sampling.io.cell_hashes import hash_columns

    return _select_hashes(targets, hash_columns(names, chunk).sum(axis=0), start)


def _select_hashes(targets: np.ndarray, hashes: np.ndarray, start: int) -> list[tuple[int, int]]:
    rows = np.flatnonzero(np.isin(hashes, targets))
    return list(zip(hashes[rows].tolist(), (start + rows).tolist(), strict=True))
