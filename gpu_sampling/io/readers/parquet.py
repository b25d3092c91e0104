"""Parquet files, streamed a few row groups at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from gpu_sampling.io.arrow import Cells, normalize_array
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.readers.files import open_input_file, translate_read_errors
from gpu_sampling.io.readers.table_formats import find_delta_root
from gpu_sampling.io.table import ROW_GROUP_BYTES, Fragment, choose_chunk_rows, has_names, make_stored_columns
from gpu_sampling.utils.atomic import get_file_version
from gpu_sampling.utils.errors import InputError, TableChangedError
from gpu_sampling.utils.object_storage import ObjectPath

_MAX_CHUNK_BYTES = 1 << 25
_BUFFER_BYTES = 1 << 16  # without a buffer, a column chunk of any size is read at once
_REMOTE_BUFFER_BYTES, _MAX_PREFETCH_BYTES = 1 << 22, 1 << 27

# Cache entries by path and version. Parsing a footer per row group is quadratic, and fetching it is slow.
_get_local_footer, _get_remote_footer = (lru_cache(n)(lambda *_: dict[str, Any]()) for n in (4, 1024))


@dataclass(frozen=True)
class ParquetRowGroup:
    path: Path
    size: int
    groups: range
    n_rows: int
    n_bytes: int  # uncompressed

    def read_chunks(self, fields: Sequence[int]) -> Iterator[list[Cells]]:
        with _open_parquet(self.path, self.n_bytes) as file:
            if get_file_version(self.path)[0] != self.size:
                raise TableChangedError(f"{self.path} changed while it was being read. Rerun the command.")
            names = file.schema_arrow.names
            selected = [names[field] for field in fields]
            group = file.metadata.row_group(self.groups[-1])
            max_rows = _MAX_CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 1)
            step = min(choose_chunk_rows(len(fields)), max(max_rows, 256))
            for batch in file.iter_batches(step, self.groups, selected, use_threads=False):
                yield [normalize_array(batch.column(name)) for name in selected]


def open_parquet_fragment(path: Path, options: ReadOptions) -> Fragment:
    with _open_parquet(path) as file:
        schema, footer = file.schema_arrow, file.metadata
    stored = make_stored_columns(schema, str(path))
    if len(set(schema.names)) < len(schema):
        raise InputError(f"{path} has two columns with one name. Rename one of them.")
    size, runs = get_file_version(path)[0], _coalesce_row_groups(footer, choose_chunk_rows(len(schema)))
    row_groups = [ParquetRowGroup(path, size, *run) for run in runs]
    fragment = Fragment(str(path), stored, has_names(stored), row_groups, CellFormat.from_options(options))
    return replace(fragment, allows_missing_columns=find_delta_root(path.parent) is not None)


def _coalesce_row_groups(footer: pq.FileMetaData, target_rows: int) -> Iterator[tuple[range, int, int]]:
    first = n_rows = n_bytes = 0
    for group in range(footer.num_row_groups):
        n_rows += footer.row_group(group).num_rows
        n_bytes += footer.row_group(group).total_byte_size
        if n_rows >= target_rows or n_bytes >= ROW_GROUP_BYTES or group + 1 == footer.num_row_groups:
            yield range(first, group + 1), n_rows, n_bytes
            first, n_rows, n_bytes = group + 1, 0, 0


@contextmanager
def _open_parquet(path: Path, n_bytes: int = 0) -> Iterator[pq.ParquetFile]:
    """From object storage, `n_bytes` are fetched in a few large requests, unless they need much memory."""
    is_remote = isinstance(path, ObjectPath)
    with translate_read_errors(path, "Parquet"), open_input_file(path) as source:
        cached = (_get_remote_footer if is_remote else _get_local_footer)(str(path), get_file_version(path))
        file = pq.ParquetFile(
            source,
            metadata=cached.get("footer"),
            buffer_size=_REMOTE_BUFFER_BYTES if is_remote else _BUFFER_BYTES,
            pre_buffer=is_remote and n_bytes <= _MAX_PREFETCH_BYTES,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, dates outside 1677 to 2262 wrap around
        )
        cached["footer"] = file.metadata
        yield file
