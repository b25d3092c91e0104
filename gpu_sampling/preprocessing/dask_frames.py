"""A Dask data frame as a `Table`. Workers read each partition like any other frame."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_sampling.execution.dask import partitions
from gpu_sampling.execution.dask.graphs import TaskGraph
from gpu_sampling.execution.dask.partitions import PartitionedSource, PartitionSignature
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.execution.source import partition_rows
from gpu_sampling.io.arrow import Cells, to_arrow
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.readers.frames import MemoryRowGroup, make_frame_fragment
from gpu_sampling.io.table import Fragment, Span, Table, read_rows
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.column_samples import HEAD_ROWS, find_first_value
from gpu_sampling.preprocessing.table_source import RowGroupEncoder, TableSource


class _PartitionMetadata(NamedTuple):
    signature: PartitionSignature
    fragment: Fragment  # without its cells
    first_value_rows: list[int]  # for each column, the index of its first non-missing cell


@dataclass(frozen=True)
class _RemoteRowGroup:
    """Transfers one partition to the client, for a caller that reads all the cells."""

    partition: TaskGraph
    n_rows: int

    def read_chunks(self, fields: Sequence[int]) -> Iterator[list[Cells]]:
        yield from self.partition.gather_results(partial(_read_fragment, fields))[0]


class DaskTable(Table):
    """Each partition is a fragment, since column types may differ between them. Opening takes one scan."""

    def __init__(self, frame: Any, options: ReadOptions) -> None:
        self._partitions, self._options = TaskGraph.from_collection(frame), options
        self._device_meta = partitions.get_device_meta(frame)
        self._metadata = self._partitions.gather_results(partial(_inspect_partition, options))
        self._signatures = [metadata.signature for metadata in self._metadata]
        self._offsets = np.cumsum([0, *(signature.n_rows for signature in self._signatures)]).tolist()
        signatures = dict(enumerate(self._signatures))
        tasks = self._tasks = self._partitions.pair_items(partial(_make_fragment, options), signatures)
        fragments = [
            replace(fragment, row_groups=[_RemoteRowGroup(TaskGraph([item], tasks.graph), signature.n_rows)])
            for item, (signature, fragment, _) in zip(tasks.items, self._metadata, strict=True)
        ]
        non_empty = [fragment for fragment in fragments if fragment.row_groups[0].n_rows]
        super().__init__(non_empty or fragments[:1])

    def take_cells(self, rows: np.ndarray) -> pa.Table:
        (fragments, order), fields = self._fetch_rows(rows), range(len(self.names))
        chunks = (chunk for fragment in fragments for chunk in _read_fragment(fields, fragment))
        return pa.Table.from_batches(map(self._make_batch, chunks), self.schema).take(to_arrow(order))

    def get_head(self) -> Table:
        """Fetch the first HEAD_ROWS rows, and as many from each column's first non-missing value."""
        local_rows = np.array([metadata.first_value_rows for metadata in self._metadata])
        has_value = local_rows < np.diff(self._offsets)[:, None]
        first_rows = np.where(has_value, local_rows + np.c_[self._offsets[:-1]], self.n_rows).min(axis=0)
        starts = np.unique(np.append(first_rows, 0))
        rows = np.unique(starts[:, None] + np.arange(HEAD_ROWS))
        return Table(self._fetch_rows(rows[rows < self.n_rows])[0])

    def reduce_spans[T](self, function: Callable[[Span], T], merge: Callable[[Iterable[T]], T]) -> T:
        spans = self._tasks.pair_items(_make_spans, dict(enumerate(self._offsets[:-1])))
        return spans.reduce_results(partial(_map_reduce, function, merge), merge)

    def make_source(self, encoding: TableEncoding, indices: list[int]) -> PartitionedSource:
        dtype, names = TableSource(self, encoding, indices).dtype, encoding.output_names
        meta = self._device_meta if encoding.is_passthrough else None
        if meta is None:
            decode = partial(_encode_partition, self._options, encoding, indices, dtype)
        else:
            decode = partial(_select_device_columns, indices, dtype)
        return PartitionedSource(self._partitions, self._signatures, decode, names, dtype, meta)

    def _fetch_rows(self, rows: np.ndarray) -> tuple[list[Fragment], np.ndarray]:
        """Return fragments with just `rows`, in ascending order, and the indices that restore their order."""
        local_rows, order = partition_rows(rows, self._offsets)
        return self._tasks.pair_items(_select_rows, local_rows).gather_results(_return_fragment), order


def _make_fragment(options: ReadOptions, partition: Any, signature: PartitionSignature) -> Fragment:
    return make_frame_fragment(partitions.validate_partition(partition, signature), options)


def _inspect_partition(options: ReadOptions, partition: Any) -> _PartitionMetadata:
    fragment = make_frame_fragment(partition, options)
    first_value_rows = [_count_leading_missing(fragment, column.field) for column in fragment.columns]
    signature = PartitionSignature.from_partition(partition)
    return _PartitionMetadata(signature, replace(fragment, row_groups=[], matrix=None), first_value_rows)


def _count_leading_missing(fragment: Fragment, field: int) -> int:
    total = 0
    for (cells,) in (chunk for row_group in fragment.row_groups for chunk in row_group.read_chunks([field])):
        n_missing = find_first_value(cells, fragment.cell_format)
        total += n_missing
        if n_missing < len(cells):
            break
    return total


def _make_spans(fragment: Fragment, start: int) -> list[Span]:
    return [span._replace(start=start + span.start) for span in Table([fragment]).spans]


def _map_reduce[T](function: Callable[[Span], T], merge: Callable[[Iterable[T]], T], spans: list[Span]) -> T:
    return merge(map(function, spans))


def _select_rows(fragment: Fragment, rows: np.ndarray) -> Fragment:
    def read_span(span: Span, local_rows: np.ndarray) -> list[MemoryRowGroup]:
        chunks = read_rows(span.row_group, range(len(fragment.columns)), local_rows)
        return [MemoryRowGroup(chunk, 0, len(chunk_rows)) for chunk_rows, chunk in chunks]

    return replace(fragment, row_groups=Table([fragment]).gather_rows(rows, read_span)[0], matrix=None)


def _return_fragment(fragment: Fragment) -> Fragment:
    return fragment


def _read_fragment(fields: Sequence[int], fragment: Fragment) -> list[list[Cells]]:
    return [chunk for row_group in fragment.row_groups for chunk in row_group.read_chunks(fields)]


def _encode_partition(
    options: ReadOptions,
    encoding: TableEncoding,
    indices: list[int],
    dtype: np.dtype,
    partition: Any,
    start: int,
    values_per_chunk: int,
) -> Iterator[FeatureBatch]:
    by_name = dict(zip(encoding.input_names, indices, strict=True))
    for span in _make_spans(make_frame_fragment(partition, options), start):
        yield from RowGroupEncoder.from_span(span, encoding.features, by_name).iter_encoded_chunks(dtype)


def _select_device_columns(
    indices: list[int], dtype: np.dtype, partition: Any, start: int, values_per_chunk: int
) -> Iterator[FeatureBatch]:
    return partitions.iter_numeric_chunks(dtype, partition.iloc[:, indices], start, values_per_chunk)
