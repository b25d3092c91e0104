"""A table and its encoding, as a `Source` of feature rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import batched, groupby
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_sampling.backends.types import ColumnarBlock
from gpu_sampling.execution.arrays import ArraySource
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.execution.source import Partition, Source
from gpu_sampling.io.arrow import Cells, to_numpy
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.column_names import find_columns, require_columns, resolve_renamed
from gpu_sampling.io.readers.frames import ColumnData, NpyRowGroup, get_numeric_columns, to_cells
from gpu_sampling.io.table import RowGroup, Span, Table, choose_chunk_rows, read_rows
from gpu_sampling.preprocessing.column_encoding import TableEncoding, list_inputs
from gpu_sampling.preprocessing.column_profile import ColumnChunk
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import format_list

_MIN_STACKED_ROWS = 1 << 14  # with shorter copies, threads contend for the GIL
_SMALL_CHUNK_SIZE, _JOINED_CHUNKS = 1 << 15, 32


@dataclass(frozen=True)
class RowGroupEncoder:
    """Reads and encodes some columns of one row group."""

    start: int
    row_group: RowGroup
    columns: Sequence[ColumnEncoder]
    fields: dict[str, int]  # by input name
    cell_format: CellFormat
    source_name: str

    @classmethod
    def from_span(
        cls, span: Span, columns: Sequence[ColumnEncoder], indices: Mapping[str, int]
    ) -> RowGroupEncoder:
        """`indices` maps each input name to its column in the table."""
        start, fragment, row_group = span
        needs_text = set(list_inputs(column for column in columns if not column.accepts_numbers))
        stored = {name: fragment.columns[indices[name]] for name in list_inputs(columns)}
        fields = {
            name: column.field if name in needs_text or column.parsed_field is None else column.parsed_field
            for name, column in stored.items()
        }
        return cls(start, row_group, columns, fields, fragment.cell_format, fragment.source_name)

    def iter_chunks(self) -> Iterator[dict[str, ColumnChunk]]:
        # The output width sets the chunk size, since one-hot encoding widens a chunk.
        start, step = self.start, 2 * choose_chunk_rows(sum(column.width for column in self.columns))
        for arrays in self.row_group.read_chunks(list(self.fields.values())):
            rows = range(start, start := start + len(arrays[0]))
            for offset in range(0, len(rows), step):
                sliced = arrays if len(rows) <= step else [cells[offset : offset + step] for cells in arrays]
                yield self._make_chunks(rows[offset : offset + step], sliced)

    def iter_encoded_chunks(self, dtype: np.dtype) -> Iterator[FeatureBatch]:
        is_identity = not self.cell_format.missing_tokens and all(column.is_scalar for column in self.columns)
        if is_identity and isinstance(self.row_group, NpyRowGroup):
            X, fields = self.row_group.open_matrix(), list(self.fields.values())
            yield FeatureBatch(X if fields == list(range(X.shape[1])) else X[:, fields])
        else:
            yield from (encode_columns(self.columns, chunks, dtype) for chunks in self.iter_chunks())

    def take_rows(self, rows: np.ndarray, dtype: np.dtype) -> list[FeatureBatch]:
        """Encode `rows`, which are ascending indices in the row group, in chunks."""
        read_chunks = read_rows(self.row_group, list(self.fields.values()), rows)
        chunks = (self._make_chunks(self.start + chunk_rows, arrays) for chunk_rows, arrays in read_chunks)
        return [encode_columns(self.columns, by_name, dtype).fill_projections() for by_name in chunks]

    def _make_chunks(self, rows: range | np.ndarray, arrays: list[Cells]) -> dict[str, ColumnChunk]:
        return {
            name: ColumnChunk(name, cells, self.cell_format, self.source_name, rows)
            for name, cells in zip(self.fields, arrays, strict=True)
        }


def encode_columns(
    columns: Sequence[ColumnEncoder], chunks: Mapping[str, ColumnChunk], dtype: np.dtype
) -> FeatureBatch:
    """The dense features are in Fortran order, so that each column is one contiguous copy."""
    outputs, sparse, groups, start = [], [], [], 0
    for column in columns:
        inputs = [chunks[name] for name in column.input_names]
        outputs.append(column.encode_chunks(*inputs))
        if group := column.get_column_group(start):
            groups.append(group)
            if group.is_projection:
                sparse.append(column.encode_sparse(*inputs))
        start += len(outputs[-1])
    dense = np.concatenate(outputs, dtype=dtype).T
    return FeatureBatch(dense, tuple(sparse), tuple(groups), is_projection_deferred=bool(sparse))


def choose_dtype(encoding: TableEncoding, get_types: Callable[[str], Iterable[pa.DataType]]) -> np.dtype:
    """`get_types` returns the stored types of the named input."""
    types = (t for column in encoding.features if column.is_scalar for t in get_types(column.name))
    is_narrow = all(t in (pa.float32(), pa.float16()) for t in types)
    has_floats = is_narrow and any(column.is_scalar or column.is_vector for column in encoding.features)
    return np.dtype(np.float32 if has_floats else np.float64)


@dataclass(frozen=True)
class TablePartition:
    start: int
    encoders: list[RowGroupEncoder]
    dtype: np.dtype

    def read_chunks(self) -> Iterator[FeatureBatch]:
        """Chunks of small files are joined, since a scan has a fixed cost per block."""
        chunks = (chunk for encoder in self.encoders for chunk in encoder.iter_encoded_chunks(self.dtype))
        for is_small, run in groupby(chunks, _is_small_chunk):
            yield from map(FeatureBatch.concatenate_batches, batched(run, _JOINED_CHUNKS if is_small else 1))


def _is_small_chunk(chunk: FeatureBatch) -> bool:
    return chunk.dense.size + sum(features.size for features in chunk.sparse) < _SMALL_CHUNK_SIZE


class TableSource:
    def __init__(self, table: Table, encoding: TableEncoding, indices: list[int]) -> None:
        self._table, self._features = table, encoding.features
        self._indices = dict(zip(encoding.input_names, indices, strict=True))
        self.n_rows, self.column_names, self.storage = table.n_rows, encoding.output_names, table.storage
        self.dtype = choose_dtype(
            encoding, lambda x: (f.columns[self._indices[x]].type for f in table.fragments)
        )

    def make_partitions(self, values_per_partition: int) -> Sequence[Partition]:
        partitions: list[TablePartition] = []
        width = len(self.column_names)
        for span in self._table.spans:
            if not partitions or (span.start - partitions[-1].start) * width >= values_per_partition:
                partitions.append(TablePartition(span.start, [], self.dtype))
            partitions[-1].encoders.append(RowGroupEncoder.from_span(span, self._features, self._indices))
        return partitions

    def take_rows(self, rows: np.ndarray) -> FeatureBatch:
        return self._encode_rows(rows, self._features)

    def _encode_rows(self, rows: np.ndarray, columns: Sequence[ColumnEncoder]) -> FeatureBatch:
        def read_span(span: Span, local_rows: np.ndarray) -> list[FeatureBatch]:
            return RowGroupEncoder.from_span(span, columns, self._indices).take_rows(local_rows, self.dtype)

        batches, order = self._table.gather_rows(rows, read_span)
        empty = FeatureBatch(np.empty((0, sum(column.width for column in columns)), self.dtype))
        return FeatureBatch.concatenate_batches([empty, *batches])[order]


class FrameSource(TableSource):
    """Numeric columns in memory need no encoding, so they are read in slices that ignore row groups."""

    def __init__(
        self, table: Table, encoding: TableEncoding, indices: list[int], columns: list[ColumnData]
    ) -> None:
        super().__init__(table, encoding, indices)
        self._columns, self._is_stacked = columns, True

    def to_columnar(self) -> FrameSource:
        """Return a source of the same rows whose chunks are `ColumnarBlock`s."""
        source = copy(self)
        source._is_stacked = False
        return source

    def make_partitions(self, values_per_partition: int) -> Sequence[Partition]:
        rows, step = range(self.n_rows), max(1, values_per_partition // len(self._columns))
        return [
            FramePartition(start, rows[start : start + step], self._columns, self.dtype, self._is_stacked)
            for start in rows[::step]
        ]

    def take_rows(self, rows: np.ndarray) -> FeatureBatch:
        values, others = np.empty((len(self._columns), len(rows)), self.dtype), []
        for j, column in enumerate(self._columns):
            if isinstance(column, np.ndarray):
                values[j] = column[rows]
            else:
                others.append(j)
        if others:
            values[others] = self._encode_rows(rows, [self._features[j] for j in others]).dense.T
        return FeatureBatch(values.T.copy())


@dataclass(frozen=True)
class FramePartition:
    start: int
    rows: range
    columns: list[ColumnData]
    dtype: np.dtype
    is_stacked: bool

    def read_chunks(self) -> Iterator[FeatureBatch]:
        if not self.is_stacked:
            yield FeatureBatch(ColumnarBlock(len(self.rows), self._iter_columns))
            return
        step = max(choose_chunk_rows(len(self.columns)), _MIN_STACKED_ROWS)
        for start in range(0, len(self.rows), step):
            stacked = np.concatenate([*self._iter_columns(slice(start, start + step))])
            yield FeatureBatch(stacked.reshape(len(self.columns), -1).T)

    def _iter_columns(self, local_rows: slice) -> Iterator[np.ndarray]:
        rows = slice(self.rows[local_rows].start, self.rows[local_rows].stop)
        return (to_numpy(to_cells(column[rows])).astype(self.dtype, copy=False) for column in self.columns)


def make_table_source(table: Table, encoding: TableEncoding, indices: list[int]) -> Source:
    """A table that already is its feature matrix is scanned directly as that array."""
    if hasattr(table, "make_source"):  # a `DaskTable`
        return table.make_source(encoding, indices)
    fragment = table.fragments[0]
    if len(table.fragments) == 1 and encoding.is_passthrough:
        if fragment.matrix is not None and indices == list(range(fragment.matrix.shape[1])):
            return make_array_source(fragment.matrix, encoding)
        if table.storage == "memory" and (columns := get_numeric_columns(fragment, indices)):
            return FrameSource(table, encoding, indices, columns)
    return TableSource(table, encoding, indices)


def make_array_source(X: Any, encoding: TableEncoding) -> Source:
    source = ArraySource(X)
    source.column_names = encoding.output_names
    return source


def match_features(encoding: TableEncoding, table: Table) -> list[int]:
    """Return each input's index in `table`: matched by name, or by position if either has no header."""
    names, width = encoding.input_names, len(table.names)
    if table.has_header and (encoding.has_header or None not in find_columns(names, table.names)):
        names = resolve_renamed(names, table.names, encoding.names)
        return require_columns(names, table.names, "The detector")
    if width == len(encoding.columns):
        return require_columns(names, encoding.names, "The detector")
    for indices in (list(range(width)), [j for j in range(width) if j not in table.excluded_columns]):
        if len(indices) == len(names):
            return indices
    n_columns = len(encoding.columns)
    alternative = f", or all {n_columns} of its pool's" if n_columns > len(names) else ""
    raise InputError(
        f"Without names on both sides, columns are matched by position. {table.fragments[0].source_name} "
        f"has {width} where the detector needs {len(names)} ({format_list(names)}){alternative}."
    )
