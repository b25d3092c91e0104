"""Data frames, dicts, arrays and .npy files as fragments. Numeric columns are not copied."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyarrow as pa

from gpu_sampling.execution.memmap import release_pages
from gpu_sampling.io import arrow, table
from gpu_sampling.io.arrow import Cells
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.column_names import has_custom_names, sanitize_names
from gpu_sampling.io.options import ReadOptions, check_width
from gpu_sampling.io.readers.files import translate_read_errors
from gpu_sampling.io.table import Fragment, StoredColumn
from gpu_sampling.utils.errors import InputError

if TYPE_CHECKING:
    import narwhals as nw

type ColumnData = Cells | pa.ChunkedArray

DICT_SOURCE_NAME = "the dict input"
_NUMBER_TYPES = (float, int, np.floating, np.integer, np.bool)
_DEVICE_GROUP_CHUNKS = 64  # chunks per row group; large, since each gather synchronizes with the GPU


@dataclass(frozen=True)
class MemoryRowGroup:
    columns: Sequence[ColumnData]
    start: int
    n_rows: int

    def read_chunks(self, fields: Sequence[int]) -> Iterator[list[Cells]]:
        rows = slice(self.start, self.start + self.n_rows)
        chunk = [to_cells(self.columns[field][rows]) for field in fields]
        try:
            yield chunk
        finally:
            for cells in chunk:
                release_pages(cells)


@dataclass(frozen=True)
class NpyRowGroup:
    """The file is mapped anew for each read, so that pages already read do not count as resident memory."""

    path: Path
    start: int
    n_rows: int

    def open_matrix(self) -> np.ndarray:
        return _open_memmap(self.path)[self.start : self.start + self.n_rows]

    def read_chunks(self, fields: Sequence[int]) -> Iterator[list[Cells]]:
        rows = self.open_matrix()
        yield [rows[:, field] for field in fields]


@dataclass(frozen=True)
class DeviceRowGroup:
    """Rows of a numeric cuDF frame. Only the requested cells are copied to the host."""

    frame: Any
    start: int
    n_rows: int

    def read_chunks(self, fields: Sequence[int]) -> Iterator[list[Cells]]:
        stop, step = self.start + self.n_rows, table.choose_chunk_rows(self.frame.shape[1])
        for start in range(self.start, stop, step):
            yield self._copy_to_host(fields, slice(start, min(start + step, stop)))

    def take_rows(self, fields: Sequence[int], rows: np.ndarray) -> list[Cells]:
        return self._copy_to_host(fields, self.start + rows)

    def _copy_to_host(self, fields: Sequence[int], rows: slice | np.ndarray) -> list[Cells]:
        selection = self.frame.iloc[rows, list(fields)]
        return list(map(to_cells, selection.to_arrow(preserve_index=False).columns))


def open_npy_fragment(path: Path, options: ReadOptions) -> Fragment:
    X = _open_memmap(path)
    fragment = make_matrix_fragment(X, options, str(path), [""] * X.shape[1] if X.ndim == 2 else ())
    if fragment.matrix is None:  # strings or a structured array
        return fragment
    n_rows, step = len(fragment.matrix), table.choose_chunk_rows(len(fragment.columns))
    row_groups = [NpyRowGroup(path, start, min(step, n_rows - start)) for start in range(0, n_rows, step)]
    return replace(fragment, row_groups=row_groups, matrix=None)


def _open_memmap(path: Path) -> np.ndarray:
    with translate_read_errors(path, "a NumPy array of numbers"):
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))


def make_frame_fragment(data: Any, options: ReadOptions) -> Fragment:
    source_name, frame = "the data frame", data
    if hasattr(data, "to_cupy"):
        if all(getattr(dtype, "kind", "O") in "biuf" for dtype in data.dtypes):
            return _make_device_fragment(data, options, source_name)
        frame = data.to_arrow(preserve_index=False)  # text is encoded on the host
    if hasattr(frame, "iloc"):  # narwhals rejects duplicate names and mixed types, which pandas allows
        check_width(len(names := list(frame.columns)), source_name)
        if _is_single_block(frame):
            fragment = make_matrix_fragment(frame.to_numpy(), options, source_name, names)
        else:
            columns = [_convert_pandas_column(series) for _, series in frame.items()]
            fragment = _make_fragment(source_name, names, columns, options)
        return reduce(_append_index, map(frame.index.get_level_values, range(frame.index.nlevels)), fragment)
    if not isinstance(frame, pa.Table | pa.RecordBatch):
        import narwhals as nw

        frame = nw.from_native(frame)
        if isinstance(frame, nw.LazyFrame):
            raise InputError("A lazy frame has no rows yet. Pass frame.collect(), or the paths of its files.")
        types = set(frame.schema.dtypes())
        if _is_small_float_frame(frame, types):
            return make_matrix_fragment(frame.to_numpy(), options, source_name, frame.columns)
        if types.isdisjoint(non_arrow_types := (nw.Object(), nw.Int128(), nw.UInt128())):
            frame = frame.to_arrow()  # keeps the chunks; converting each column would concatenate them
        else:
            columns = [
                _convert_objects(series) if series.dtype in non_arrow_types else series.to_arrow()
                for series in frame.iter_columns()
            ]
            frame = pa.Table.from_arrays(columns, frame.columns)
    check_width(frame.num_columns, source_name)
    columns = list(map(_unwrap_single_chunk, frame.columns))
    return _make_fragment(source_name, frame.column_names, columns, options)


def make_record_fragment(records: Sequence[Mapping[Any, Any]], options: ReadOptions) -> Fragment:
    """A key that one of `records` lacks is an error if its column is used."""
    keys = sort_index_keys(list({key: None for record in records for key in record}))
    check_width(len(keys), DICT_SOURCE_NAME)
    columns: list[ColumnData] = [convert_values([record.get(key) for record in records]) for key in keys]
    fragment = _make_fragment(DICT_SOURCE_NAME, keys, columns, options)
    for j, key in enumerate(keys):
        if (index := next((i for i, record in enumerate(records) if key not in record), None)) is not None:
            message = f"The dict at index {index} lacks the key {key!r}."
            fragment.columns[j] = fragment.columns[j]._replace(mismatch_message=message)
    return fragment


def sort_index_keys(keys: list[Any]) -> list[Any]:
    """Sort `keys` if they are the indices from 0, so that a match by position ignores a dict's order."""
    is_indices = set(map(str, keys)) == set(map(str, range(len(keys))))
    return sorted(keys, key=int) if is_indices else keys


def convert_values(values: list[Any]) -> Cells:
    """Convert the Python objects of one column. As in a pandas frame, mixed types become text."""
    if len(values) == 1 and isinstance(values[0], _NUMBER_TYPES) and _is_real((X := np.array(values)).dtype):
        return X
    classes = {classify_value(value) for value in values if value is not None and type(value) is not float}
    if len(classes) < 2 and not (len(values) == 1 and isinstance(values[0], str)):
        with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
            cells = pa.array(values, from_pandas=True)
            # Arrow's cast corrupts a list of nulls.
            if not isinstance(cells, pa.ExtensionArray) and cells.type != pa.list_(pa.null()):
                return to_cells(cells)
    return _convert_objects(values)


def classify_value(value: object) -> object:
    """Values of one class can share an Arrow array without a change in meaning."""
    is_number = value is None or type(value) in (int, float)
    return float if is_number else (type(value), str(getattr(value, "tzinfo", "")))


def _append_index(fragment: Fragment, index: Any) -> Fragment:
    """A named pandas index becomes a last column that is not a feature, so that it can identify the rows."""
    name, columns = str(index.name or "").strip(), fragment.columns
    if not name or not fragment.row_groups or name in (column.name for column in columns):
        return fragment
    cells = _convert_pandas_column(index.to_series())
    stored = StoredColumn(name, get_arrow_type(cells), len(columns), exclusion_reason=table.INDEX_REASON)
    groups = cast(list[MemoryRowGroup], fragment.row_groups)
    row_groups = [replace(group, columns=[*group.columns, cells]) for group in groups]
    return replace(fragment, columns=[*columns, stored], row_groups=row_groups)


def _make_device_fragment(frame: Any, options: ReadOptions, source_name: str) -> Fragment:
    stored = table.make_stored_columns(frame.iloc[:0].to_arrow(preserve_index=False).schema, source_name)
    n_rows, step = len(frame), _DEVICE_GROUP_CHUNKS * table.choose_chunk_rows(len(stored))
    row_groups = [DeviceRowGroup(frame, start, min(step, n_rows - start)) for start in range(0, n_rows, step)]
    cell_format = CellFormat.from_options(options)
    return Fragment(source_name, stored, table.has_names(stored), row_groups, cell_format)


def make_matrix_fragment(
    X: np.ndarray, options: ReadOptions, source_name: str, names: Sequence[object] = ()
) -> Fragment:
    if X.dtype.names and X.ndim == 1:
        columns = [_convert_numpy_column(X[name]) for name in X.dtype.names]
        return _make_fragment(source_name, X.dtype.names, columns, options)
    if X.ndim != 2:
        raise InputError(f"{source_name} must be 2-D, rows by columns; its shape is {X.shape}.")
    check_width(X.shape[1], source_name)
    columns = [_convert_numpy_column(column) for column in X.T]
    matrix = X if _is_real(X.dtype) else None
    return _make_fragment(source_name, names or range(X.shape[1]), columns, options, matrix)


def _make_fragment(
    source_name: str,
    names: Sequence[object],
    columns: list[ColumnData],
    options: ReadOptions,
    X: np.ndarray | None = None,
) -> Fragment:
    unique_names = sanitize_names(names)
    stored = [StoredColumn(name, get_arrow_type(columns[i]), i) for i, name in enumerate(unique_names)]
    n_rows, step = len(columns[0]) if columns else 0, table.choose_chunk_rows(len(columns))
    if n_bytes := sum(column.nbytes for column in columns if not isinstance(column, np.ndarray)):
        step = min(step, max(table.ROW_GROUP_BYTES * n_rows // n_bytes, 2048))
    row_groups = [MemoryRowGroup(columns, i, min(step, n_rows - i)) for i in range(0, n_rows, step)]
    cell_format = CellFormat.from_options(options)
    return Fragment(source_name, stored, has_custom_names(unique_names), row_groups, cell_format, X)


def get_numeric_columns(fragment: Fragment, indices: Sequence[int]) -> list[ColumnData]:
    """Return the columns `indices`, as NumPy views if possible. Empty unless all are contiguous numbers."""
    row_group, stored = fragment.row_groups[0], [fragment.columns[j] for j in indices]
    if not isinstance(row_group, MemoryRowGroup) or not all(arrow.is_numeric_type(c.type) for c in stored):
        return []
    columns = [_view_as_numpy(_unwrap_single_chunk(row_group.columns[column.field])) for column in stored]
    return columns if all(c.flags.contiguous for c in columns if isinstance(c, np.ndarray)) else []


def _unwrap_single_chunk(column: ColumnData) -> ColumnData:
    return column.chunk(0) if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1 else column


def _view_as_numpy(column: ColumnData) -> ColumnData:
    is_view = isinstance(column, pa.FloatingPointArray | pa.IntegerArray) and not column.null_count
    return arrow.to_numpy(column) if is_view else column


def _is_real(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf" and dtype.itemsize <= 8


def _is_single_block(frame: Any) -> bool:
    """Return whether `to_numpy` of the pandas `frame` is a view."""
    first_row = frame.iloc[:1]
    values = first_row.to_numpy()
    return _is_real(values.dtype) and np.may_share_memory(values, first_row.to_numpy())


def _is_small_float_frame(frame: nw.DataFrame[Any], types: set[nw.dtypes.DType]) -> bool:
    """Return whether copying `frame` to one array is cheaper than converting each column."""
    is_float = len(types) == 1 and next(iter(types)).is_float()
    return is_float and len(frame) <= table.choose_chunk_rows(frame.shape[1])


def _convert_numpy_column(values: np.ndarray) -> Cells:
    if _is_real(values.dtype):
        return values
    return _convert_objects(v.decode(errors="replace") if isinstance(v, bytes) else v for v in values)


def _convert_pandas_column(series: Any) -> ColumnData:
    if _is_real(series.dtype):
        return series.to_numpy()
    with suppress(pa.ArrowException, OverflowError):  # numbers mixed with strings, or other objects
        cells = pa.array(series, from_pandas=True)
        if not isinstance(arrow.normalize_type(cells.type), pa.BaseExtensionType):  # periods and intervals
            return cells
    return _convert_numpy_column(series.astype(object).where(series.notna(), None).to_numpy())


def _convert_objects(values: Iterable[object]) -> pa.Array:
    return arrow.to_string_array("" if value is None else str(value) for value in values)


def get_arrow_type(column: ColumnData) -> pa.DataType:
    if isinstance(column, np.ndarray):
        return pa.from_numpy_dtype(column.dtype)
    return arrow.normalize_type(column.type)


def to_cells(cells: ColumnData) -> Cells:
    if isinstance(cells, pa.ChunkedArray):
        chunks = [arrow.normalize_array(chunk) for chunk in cells.chunks]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    return cells if isinstance(cells, np.ndarray) else arrow.normalize_array(cells)
