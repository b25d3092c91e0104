"""Groups of rows that are equal in every cell but the ID. A review reads one row of each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING

import numpy as np

from gpu_sampling.job.directory import JobDirectory
from gpu_sampling.job.identity import RowIndex
from gpu_sampling.job.state import JobState

if TYPE_CHECKING:
    from gpu_sampling.io.arrow import Cells

MAX_COMPARED_ROWS = 100_000_000  # the comparison takes 16 bytes a row
_ENTRY = "equal-rows"


@dataclass(frozen=True)
class EqualRows:
    rows: np.ndarray  # those in groups of two or more, ascending
    first_rows: np.ndarray  # the first row of each one's group
    population_key: str  # the same for any table with the same IDs and groups, in any order

    @classmethod
    def get_or_compute(
        cls, index: RowIndex, state: JobState, directory: JobDirectory | None, key: str
    ) -> EqualRows:
        if directory and (stored := directory.feature_store.load_state(_ENTRY, key)):
            return cls(*stored["groups"])
        result = cls._scan_pool(index, state)
        if directory:
            directory.feature_store.save_state(_ENTRY, key, {"groups": astuple(result)}, directory.sources)
        return result

    @classmethod
    def _scan_pool(cls, index: RowIndex, state: JobState) -> EqualRows:
        """An array has features and no cells, so its equal rows may be different cases."""
        table, no_rows = index.table, np.zeros(0, np.int64)
        if table is None or table.n_rows > MAX_COMPARED_ROWS:
            return cls(no_rows, no_rows, f"{index.pool.n_rows} {len(state.identities.former_rows)}")
        from gpu_sampling.io.row_ids import compute_id_keys, scan_columns

        columns = list(map(table.names.index, index.get_hashed_names(state)))
        hashes = np.concatenate(scan_columns(table, columns, _hash_chunk))
        ordered = np.sort(hashes)
        rows = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
        _, first, groups = np.unique(hashes[rows], return_index=True, return_inverse=True)
        key = [table.n_rows, len(first)]
        if id_column := index.get_id_column(state):
            id_keys = compute_id_keys(table, table.names.index(id_column))
            key += [int(id_keys.sum()), int(id_keys[rows].sum())]
        return cls(rows, rows[first[groups]], " ".join(map(str, key)))

    def has_conflict(self, labels: Mapping[int, bool]) -> bool:
        """Whether equal rows have different labels, so that their cells do not determine their class."""
        first_rows = self.get_first_rows(np.fromiter(labels, np.int64))
        is_positive = np.fromiter(labels.values(), bool)
        return bool(np.isin(first_rows[is_positive], first_rows[~is_positive]).any())

    def dissolve_groups(self) -> EqualRows:
        return EqualRows(self.rows[:0], self.rows[:0], f"{self.population_key} without groups")

    def get_first_rows(self, rows: np.ndarray) -> np.ndarray:
        first_rows, is_grouped = rows.copy(), np.isin(rows, self.rows)
        first_rows[is_grouped] = self.first_rows[self.rows.searchsorted(rows[is_grouped])]
        return first_rows

    def add_copies(self, rows: np.ndarray) -> np.ndarray:
        """Return the distinct `rows` and every row equal to one of them, ascending."""
        copies = self.rows[np.isin(self.first_rows, self.get_first_rows(rows))]
        return np.sort(np.append(copies, rows[~np.isin(rows, copies)]), kind="stable")

    def drop_copies(self, rows: np.ndarray) -> np.ndarray:
        """Return the first row of each group that `rows` has, in the order given."""
        first_rows = self.get_first_rows(rows)
        return first_rows[np.sort(np.unique(first_rows, return_index=True)[1])]

    def count_copies(self, excluded: np.ndarray) -> int:
        """Count the rows outside `excluded` that are not the first of their group."""
        return int(((self.rows != self.first_rows) & ~np.isin(self.rows, excluded)).sum())

    def count_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the size of each row's group."""
        ordered, first_rows = np.sort(self.first_rows), self.get_first_rows(rows)
        return (ordered.searchsorted(first_rows, "right") - ordered.searchsorted(first_rows)).clip(1)


def _hash_chunk(start: int, chunk: list[Cells]) -> np.ndarray:
    from gpu_sampling.io.cell_hashes import hash_exact_rows

    return hash_exact_rows(chunk)
