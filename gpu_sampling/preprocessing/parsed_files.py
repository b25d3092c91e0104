"""The parsed-file cache: a slow format is parsed once, into Arrow files that every later scan reads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_sampling.execution import progress, threads
from gpu_sampling.io.arrow import Cells, to_arrow, to_numpy
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.parallel import map_in_parallel
from gpu_sampling.io.readers.files import COMPRESSIONS, EmptyFileError, translate_read_errors, use_local_copy
from gpu_sampling.io.readers.lines import LineFile
from gpu_sampling.io.table import Fragment, Lines, StoredColumn, choose_chunk_rows
from gpu_sampling.preprocessing.feature_store import FeatureStore, PartitionedEntry, compute_key
from gpu_sampling.utils.atomic import get_file_version
from gpu_sampling.utils.errors import InputError

# Increment it when the same file and options would parse differently, or when the fields of `ParsedTable`,
# `CachedBatch` or `StoredColumn` are reordered: they are stored by position.
_CACHE_VERSION = 6

_SMALL_FILE_BYTES = 1 << 25
_MAX_RESIDENT_BATCH_BYTES, _MAX_RESIDENT_BYTES = 1 << 20, 1 << 26
_ARRAY_OVERHEAD_BYTES = 1 << 10

LINE_ENDS = "ends"  # the name of the column of line offsets. Other columns are named by their field index.


class CachedBatch(NamedTuple):
    """The location of one record batch in the cache."""

    partition: str
    batch_index: int  # within the partition
    n_rows: int
    byte_range: Sequence[int] = ()  # in the source, if each row is a line. Numbers' text is then not cached.
    checksum: int | None = None  # of those bytes. Only a persistent cache lives long enough to need it.


class ParsedTable(NamedTuple):
    """The JSON-serialisable metadata of one table in the cache."""

    tab: str  # if the source has several
    columns: Sequence[Sequence[Any]]  # each a `StoredColumn` without its type
    has_header: bool
    decimal: str  # this and the next are as in `CellFormat`
    is_decimal_known: bool
    batches: Sequence[CachedBatch]
    excluded_rows: Sequence[int] = ()  # the non-data rows, ascending
    warnings: Sequence[str] = ()
    allows_missing_columns: bool = False
    line_format: tuple[str, int] | None = None  # the source's delimiter and width, if rows are lines

    @classmethod
    def from_columns(
        cls, columns: list[StoredColumn], has_header: bool, cell_format: CellFormat, batches: list
    ) -> ParsedTable:
        untyped = [[column.name, *column[2:]] for column in columns]
        return cls("", untyped, has_header, cell_format.decimal, cell_format.is_decimal_known, batches)


def load_fragments(
    store: FeatureStore, sources: dict[int, tuple[Path, Parser]], options: ReadOptions
) -> dict[int, list[Fragment]]:
    """Parse the sources that `store` lacks. Both dicts are keyed by the file's index in the pool."""
    resident = ResidentBatches()
    caches = {i: FileCache.from_source(store, i, path, options, resident) for i, (path, _) in sources.items()}
    tables = {i: cache.load_tables() for i, cache in caches.items()}
    if tasks := {i: (cache, sources[i][1]) for i, cache in caches.items() if not tables[i]}:
        with caches[min(tasks)].translate_write_errors():
            store.reset_entries([caches[i].entry for i in tasks])
        tables |= _parse_files(tasks)
    return {i: [cache.make_fragment(table, options) for table in tables[i]] for i, cache in caches.items()}


class ResidentBatches(dict[tuple[str, str, int], dict[str, pa.Array]]):
    """The columns of a pool's small batches, which take longer to open than to scan. Pickled as empty."""

    n_bytes = 0

    def add_batch(self, key: tuple[str, str, int], batch: pa.RecordBatch, is_mapped: bool = False) -> None:
        """Store `batch` if it is small and fits the budget. A mapped one is copied, to release its file."""
        size = batch.get_total_buffer_size() + _ARRAY_OVERHEAD_BYTES * batch.num_columns
        if size <= min(_MAX_RESIDENT_BATCH_BYTES, _MAX_RESIDENT_BYTES - self.n_bytes):
            self.n_bytes += size
            self[key] = _get_columns(pa.concat_batches([batch]) if is_mapped else batch)

    def __reduce__(self) -> tuple:
        return ResidentBatches, ()


def _get_columns(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    return dict(zip(batch.schema.names, batch.columns, strict=True))


@dataclass(frozen=True)
class FileCache:
    """The feature store's entry for one source file."""

    entry: PartitionedEntry
    source: Path
    version: tuple[int, ...]  # of the source
    resident: ResidentBatches

    @classmethod
    def from_source(
        cls, store: FeatureStore, index: int, source: Path, options: ReadOptions, resident: ResidentBatches
    ) -> FileCache:
        """The entry is named by the file's `index` in the pool, so a renamed file replaces its own copy."""
        version = get_file_version(source)
        key = compute_key(_CACHE_VERSION, source.name, version, options.to_json())
        return cls(PartitionedEntry(store, f"parsed-{index}", key, [source]), source, version, resident)

    @contextmanager
    def open_writer(self, partition: str, schema: pa.Schema) -> Iterator[pa.ipc.RecordBatchFileWriter]:
        with (
            self.translate_write_errors(),
            self.entry.write_partition(partition) as path,
            pa.OSFile(str(path), "wb") as sink,
            pa.ipc.new_file(sink, schema) as writer,
        ):
            yield writer

    def write_batch(self, partition: str, batch: pa.RecordBatch) -> None:
        """Write a partition of one batch."""
        with self.open_writer(partition, batch.schema) as writer:
            writer.write_batch(batch)
        self.resident.add_batch((self.entry.name, partition, 0), batch)

    def read_columns(self, location: CachedBatch) -> dict[str, pa.Array]:
        """A large batch is mapped on every call, so that pages already read leave the resident set."""
        if (key := (self.entry.name, location.partition, location.batch_index)) in self.resident:
            return self.resident[key]
        path = self.entry.get_path(location.partition)
        with translate_read_errors(path, "parsed text"), pa.memory_map(str(path)) as source:
            reader = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))
            batch = reader.get_batch(location.batch_index)
        self.resident.add_batch(key, batch, is_mapped=True)
        return _get_columns(batch)

    def make_row_groups(
        self, batches: Sequence[CachedBatch], line_file: LineFile | None, excluded_rows: Sequence[int] = ()
    ) -> list[ParsedRowGroup]:
        offsets = np.cumsum([0, *(batch.n_rows for batch in batches)])
        excluded = np.split(np.array(excluded_rows, np.int64), np.searchsorted(excluded_rows, offsets[1:-1]))
        return [
            ParsedRowGroup(self, batch, line_file if batch.byte_range else None, (rows - start).tolist())
            for batch, rows, start in zip(batches, excluded, offsets, strict=False)
        ]

    def make_fragment(self, table: ParsedTable, options: ReadOptions) -> Fragment:
        types, line_file = {}, None
        if table.line_format:
            line_file = LineFile(self.source.absolute(), self.version[:2], *table.line_format)
        elif table.batches:
            types = {j: cells.type for j, cells in enumerate(self.read_columns(table.batches[0]).values())}
        stored = [StoredColumn(name, types.get(j, pa.string()), j, *rest) for name, j, *rest in table.columns]
        row_groups = self.make_row_groups(table.batches, line_file, table.excluded_rows)
        cell_format = CellFormat(table.decimal, table.is_decimal_known, options.missing)
        fragment = Fragment(f"{self.source}{table.tab}", stored, table.has_header, row_groups, cell_format)
        warnings = tuple(table.warnings)
        return replace(fragment, warnings=warnings, allows_missing_columns=table.allows_missing_columns)

    def load_tables(self) -> list[ParsedTable]:
        """Return the stored tables, or [] if the source, the options or the entry has changed."""
        tables = [ParsedTable(*table) for table in self.entry.load_metadata() or ()]
        return [table._replace(batches=[CachedBatch(*batch) for batch in table.batches]) for table in tables]

    def materialize_tables(self, parse: Parser) -> list[ParsedTable]:
        try:
            with use_local_copy(self.source):
                tables = list(parse(self))
        except EmptyFileError:
            return []
        except BaseException:  # partitions without an index are useless, and may have filled the disk
            self.entry.delete_partitions()
            raise
        partitions = [batch.partition for table in tables for batch in table.batches]
        with self.translate_write_errors():
            self.entry.commit_partitions(tables, partitions)
        return tables

    @contextmanager
    def translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            store = self.entry.store
            alternative = "" if store.is_persistent else ", or point TMPDIR at another disk"
            raise InputError(
                f"{self.source} cannot be parsed into {store.directory}: {error}. "
                f"Free some space there{alternative}."
            ) from error


type Parser = Callable[[FileCache], Iterable[ParsedTable]]


@dataclass(frozen=True)
class ParsedRowGroup:
    cache: FileCache
    batch: CachedBatch
    line_file: LineFile | None  # the source of the fields that are not cached
    excluded_rows: list[int]

    @property
    def n_rows(self) -> int:
        return self.batch.n_rows - len(self.excluded_rows)

    def read_chunks(self, fields: Sequence[int]) -> Iterator[list[Cells]]:
        cached, lines = self._load_fields(fields)
        # Splitting lines is slow, and callers often need only the first rows.
        step = self.n_rows if lines is None else choose_chunk_rows(4 * len(fields))
        for start in range(0, self.n_rows, max(step, 1)):
            yield self._select_cells(fields, cached, lines, methodcaller("slice", start, step))

    def take_rows(self, fields: Sequence[int], rows: np.ndarray) -> list[Cells]:
        """`rows` must be ascending and not empty."""
        if rows[-1] - rows[0] + 1 == len(rows):
            select = methodcaller("slice", rows[0], len(rows))
        else:
            select = methodcaller("take", to_arrow(rows))
        return self._select_cells(fields, *self._load_fields(fields), select)

    def read_lines(self, fields: Sequence[int], text_fields: Sequence[int]) -> Lines | None:
        """Return the source lines, or None unless `fields` are entire lines and `text_fields` are cached."""
        if self.line_file is None or list(fields) != list(range(self.line_file.width)):
            return None
        cached, lines = self._load_fields(text_fields, with_lines=True)
        if len(cached) < len(text_fields):
            return None
        batch = pa.RecordBatch.from_arrays([lines, *cached.values()], ["line", *map(str, cached)])
        return Lines(batch, self.line_file.delimiter, partial(self.line_file.split_lines, fields=fields))

    def _load_fields(
        self, fields: Sequence[int], with_lines: bool = False
    ) -> tuple[dict[int, pa.Array], pa.Array | None]:
        """Return those of `fields` that are cached, and the source lines if any is not."""
        columns = self.cache.read_columns(self.batch)
        cached = {field: columns[str(field)] for field in fields if str(field) in columns}
        lines = None
        if self.line_file and (with_lines or len(cached) < len(set(fields))):
            start, stop = self.batch.byte_range
            lines = self.line_file.map_lines(start, stop, to_numpy(columns[LINE_ENDS]), self.batch.checksum)
        if not self.excluded_rows:
            return cached, lines
        rows = to_arrow(np.delete(np.arange(self.batch.n_rows), self.excluded_rows))
        lines = None if lines is None else lines.take(rows)
        return {field: cells.take(rows) for field, cells in cached.items()}, lines

    def _select_cells(
        self, fields: Sequence[int], cached: dict[int, pa.Array], lines: pa.Array | None, select: methodcaller
    ) -> list[Cells]:
        columns = {field: select(cells) for field, cells in cached.items()}
        if self.line_file and lines is not None:
            uncached = sorted(set(fields).difference(cached))
            columns |= zip(uncached, self.line_file.split_lines(select(lines), uncached).columns, strict=True)
        return [columns[field] for field in fields]


def _parse_files(tasks: dict[int, tuple[FileCache, Parser]]) -> dict[int, list[ParsedTable]]:
    """Small and compressed files are parsed concurrently. Any other file uses all threads or workers."""
    concurrent = {
        i: (cache, parse)
        for i, (cache, parse) in tasks.items()
        if cache.version[0] < _SMALL_FILE_BYTES or cache.source.suffix.lower() in COMPRESSIONS
    }
    tables, n_rows = {}, 0
    if len(concurrent) > 1:
        results = map_in_parallel(_parse_in_one_thread, list(concurrent.values()))
        for i, result in zip(concurrent, results, strict=True):
            tables[i] = result
            n_rows += sum(batch.n_rows for table in result for batch in table.batches)
            progress.report_progress(n_rows, 0)
    remaining = {i: task for i, task in tasks.items() if i not in tables}
    return tables | {i: cache.materialize_tables(parse) for i, (cache, parse) in remaining.items()}


def _parse_in_one_thread(task: tuple[FileCache, Parser]) -> list[ParsedTable]:
    cache, parse = task
    with threads.use_one_thread():
        return cache.materialize_tables(parse)
