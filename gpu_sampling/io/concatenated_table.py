"""Concatenation of files or tables, with consecutive row numbers and missing columns filled in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa

from gpu_sampling.execution.source import partition_rows
from gpu_sampling.io.arrow import Cells, to_arrow, to_string_scalar
from gpu_sampling.io.column_names import find_columns
from gpu_sampling.io.options import check_width
from gpu_sampling.io.table import Fragment, RowGroup, StoredColumn, Table, describe_column_mismatch, read_rows

ColumnIndices = Sequence[int | None]  # the index in one table of each column of the first table


@dataclass(frozen=True)
class ExtendedRowGroup:
    """A row group with added constant or null columns, which are the fields -1, -2 and so on."""

    row_group: RowGroup
    values: tuple[str | None, ...]

    @property
    def n_rows(self) -> int:
        return self.row_group.n_rows

    def read_chunks(self, fields: Sequence[int]) -> Iterator[list[Cells]]:
        base_fields = [field for field in fields if field >= 0] or [0]
        chunks = self.row_group.read_chunks(base_fields)
        return (self._add_constants(fields, base_fields, chunk) for chunk in chunks)

    def take_rows(self, fields: Sequence[int], rows: np.ndarray) -> list[Cells]:
        base_fields = [field for field in fields if field >= 0] or [0]
        chunks = (map(to_arrow, chunk) for _, chunk in read_rows(self.row_group, base_fields, rows))
        columns = list(map(pa.concat_arrays, zip(*chunks, strict=True)))
        return self._add_constants(fields, base_fields, columns)

    def _add_constants(self, fields: Sequence[int], present: list[int], chunk: list[Cells]) -> list[Cells]:
        stored, n_rows = dict(zip(present, chunk, strict=True)), len(chunk[0])
        return [stored[j] if j >= 0 else _make_constant_array(self.values[~j], n_rows) for j in fields]


class ConcatenatedTable(Table):
    """Has the columns `names`. `take_cells` delegates to each table's implementation."""

    def __init__(
        self, tables: Sequence[Table], column_indices: Sequence[ColumnIndices], names: list[str]
    ) -> None:
        self._tables, self._column_indices = tables, column_indices
        self._offsets = [0, *accumulate(table.n_rows for table in tables)]
        fragments = [
            _reorder_columns(fragment, indices, names)
            for table, indices in zip(tables, column_indices, strict=True)
            for fragment in table.fragments
        ]
        super().__init__(fragments, [path for table in tables for path in table.paths])

    def take_cells(self, rows: np.ndarray) -> pa.Table:
        batches = []
        rows_by_part, order = partition_rows(rows, self._offsets)
        for part, local_rows in rows_by_part.items():
            cells = self._tables[part].take_cells(local_rows).combine_chunks()
            indices = self._column_indices[part]
            chunk = [pa.nulls(len(local_rows)) if j is None else cells.column(j).chunk(0) for j in indices]
            batches.append(self._make_batch(chunk))
        return pa.Table.from_batches(batches, self.schema).take(to_arrow(order))


def _reorder_columns(fragment: Fragment, column_indices: ColumnIndices, names: list[str]) -> Fragment:
    n_columns = len(fragment.columns)
    missing = [name for name, j in zip(names, column_indices, strict=True) if j is None]
    fragment = add_constant_columns(fragment, dict.fromkeys(missing))
    added = iter(fragment.columns[n_columns:])
    columns = (next(added) if j is None else fragment.columns[j] for j in column_indices)
    return replace(fragment, columns=[c._replace(name=name) for c, name in zip(columns, names, strict=True)])


def unify_columns(fragments: list[Fragment]) -> list[Fragment]:
    """Give every fragment the union of all columns. `Table` checks that those without a header match."""
    if not all(fragment.has_header for fragment in fragments):
        return fragments
    owners: dict[str, Fragment] = {}  # the first fragment that has each column
    for fragment in fragments:
        names = [column.name for column in fragment.columns]
        indices = find_columns(names, list(owners))
        owners |= {name: fragment for name, index in zip(names, indices, strict=True) if index is None}
        check_width(len(owners), f"With {fragment.source_name}, the pool")
    names, n_first, unified = list(owners), len(fragments[0].columns), []
    for fragment in fragments:
        indices = find_columns(names, [column.name for column in fragment.columns])
        missing = [name for name, index in zip(names, indices, strict=True) if index is None]
        message = ""
        overlaps_first = any(index is not None for index in indices[:n_first])
        if missing and not (fragment.allows_missing_columns and overlaps_first):
            owner = owners[missing[0]]
            pair = (owner, fragment) if fragment is fragments[0] else (fragment, owner)
            message = describe_column_mismatch(*pair)
        unified.append(add_constant_columns(fragment, dict.fromkeys(missing), message))
    return unified


def add_constant_columns(fragment: Fragment, values: dict[str, str | None], message: str = "") -> Fragment:
    """`message` becomes the `mismatch_message` of the added columns."""
    if not values:
        return fragment
    first = fragment.row_groups[0]
    existing = first.values if isinstance(first, ExtendedRowGroup) else ()
    added = [
        StoredColumn(name, pa.null() if value is None else pa.string(), ~k, mismatch_message=message)
        for k, (name, value) in enumerate(values.items(), len(existing))
    ]
    base_groups = [g.row_group if isinstance(g, ExtendedRowGroup) else g for g in fragment.row_groups]
    row_groups = [ExtendedRowGroup(group, (*existing, *values.values())) for group in base_groups]
    return replace(fragment, columns=fragment.columns + added, row_groups=row_groups)


def _make_constant_array(value: str | None, n_rows: int) -> pa.Array:
    return pa.nulls(n_rows) if value is None else pa.repeat(to_string_scalar(value), n_rows)
