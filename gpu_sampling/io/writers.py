"""Streaming output of a table, from this process or from the workers of a cluster."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO

from gpu_sampling.execution import progress
from gpu_sampling.io.output_formats import CsvWriter, OutputBatch, ParquetWriter, ResultColumns
from gpu_sampling.io.overwrite_policy import check_table_path
from gpu_sampling.io.parallel import map_in_parallel
from gpu_sampling.io.readers.files import CODECS, get_format_suffix, infer_format_from_name
from gpu_sampling.io.table import Table
from gpu_sampling.utils.atomic import sync_in_background, write_atomically
from gpu_sampling.utils.object_storage import ObjectPath, to_path
from gpu_sampling.utils.temporary import make_temporary_directory


def write_rows(
    path: str | Path | None, batches: Iterable[OutputBatch], *, inputs: Sequence[str | Path] = ()
) -> None:
    """Write `batches` to `path` atomically, in the format of its suffix. None means CSV on standard output.

    There must be at least one batch, which may be empty. `inputs` are never overwritten, and the output
    is no more readable than they are.
    """
    with _open_output(path, inputs) as (file, writer):
        writer.write_batches(file, batches)


def write_rows_on_workers[T](
    path: str | Path | None,
    partitions: Sequence[Table],
    make_batches: Callable[[Table], tuple[Iterable[OutputBatch], T]],
    *,
    inputs: Sequence[str | Path] = (),
) -> list[T]:
    """Like `write_rows`, but the cluster's workers write the partitions, which are then concatenated.

    Return the second result of `make_batches` for each partition, as it is after the batches were consumed.
    """
    results: list[T] = []

    def open_partitions(written: Iterable[tuple[Path | bytes, T]]) -> Iterator[IO[bytes]]:
        for partition, (content, result) in zip(partitions, written, strict=True):
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
                yield file
            if isinstance(content, Path):
                content.unlink()
            results.append(result)
            last = partition.spans[-1]
            progress.report_progress(last.start + last.row_group.n_rows, partition.n_rows)

    parent = to_path(path or "").expanduser().resolve().parent
    is_local = path and not isinstance(parent, ObjectPath)
    staging = make_temporary_directory(parent) if is_local else nullcontext()
    with _open_output(path, inputs) as (file, writer), staging as directory:
        written = map_in_parallel(partial(_write_partition, writer, directory, make_batches), partitions)
        writer.concatenate_partitions(file, open_partitions(written))
    return results


def _write_partition[T](
    writer: CsvWriter | ParquetWriter,
    directory: Path | None,
    make_batches: Callable[[Table], tuple[Iterable[OutputBatch], T]],
    partition: Table,
) -> tuple[Path | bytes, T]:
    """A worker that cannot write to `directory` returns the partition's bytes instead of a path."""
    batches, result = make_batches(partition)
    is_first = partition.spans[0].start == 0
    if directory is None or not os.access(directory, os.W_OK):
        writer.write_partition(content := io.BytesIO(), batches, is_first)
        return content.getvalue(), result
    with (path := directory / os.urandom(8).hex()).open("wb") as file:  # a task may run twice
        writer.write_partition(file, batches, is_first)
    return path, result


@contextmanager
def _open_output(
    path: str | Path | None, inputs: Sequence[str | Path]
) -> Iterator[tuple[IO[bytes], CsvWriter | ParquetWriter]]:
    if path is None:
        sys.stdout.flush()
        yield sys.stdout.buffer, CsvWriter()
        sys.stdout.buffer.flush()
        return
    path = check_table_path(path, inputs)
    writer: CsvWriter | ParquetWriter = ParquetWriter()
    if infer_format_from_name(path) != "parquet":
        delimiter = "\t" if get_format_suffix(path) in (".tsv", ".tab") else ","
        writer = CsvWriter(delimiter, CODECS.get(path.suffix.lower()))
    with (
        write_atomically(path, inputs, signed=True) as temporary_path,
        sync_in_background(temporary_path),
        temporary_path.open("wb") as file,
    ):
        yield file, writer


def zip_with_cells(results: Iterable[ResultColumns], table: Table) -> Iterator[OutputBatch]:
    """Pair `results`, which cover every row in chunks of any size, with the cells of `table`."""
    batches = table.iter_raw_batches()
    cells = next(batches)
    for chunk in results:
        start, n_rows = 0, len(next(iter(chunk.values())))
        while start < n_rows:
            cells = cells if len(cells) else next(batches)
            step = min(len(cells), n_rows - start)
            yield {name: values[start : start + step] for name, values in chunk.items()}, cells[:step]
            cells, start = cells[step:], start + step
