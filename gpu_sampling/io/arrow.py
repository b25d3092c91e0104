"""Conversion of columns between NumPy, Python and Arrow.

`pa.array`, `pa.scalar` and `to_numpy` import pandas if it is installed, which takes 0.12 s: a third of
`sample` on a small file. These functions use DLPack and the raw buffers instead.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type Cells = np.ndarray | pa.Array  # a chunk of one column; a NumPy array only if stored as numbers


def to_string_array(strings: Iterable[str]) -> pa.Array:
    encoded = [string.encode(errors="replace") for string in strings]
    offsets = np.fromiter(accumulate(map(len, encoded), initial=0), np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


@lru_cache
def to_string_scalar(string: str) -> pa.Scalar:
    return to_string_array([string])[0]


def to_arrow(cells: Cells) -> pa.Array:
    """NaN in a NumPy column becomes null."""
    if not isinstance(cells, np.ndarray):
        return cells
    cells = np.ascontiguousarray(cells, dtype=cells.dtype.newbyteorder("="))
    validity = _pack_bits(cells == cells) if cells.dtype.kind == "f" else None
    values = _pack_bits(cells) if cells.dtype.kind == "b" else pa.py_buffer(cells)
    return pa.Array.from_buffers(pa.from_numpy_dtype(cells.dtype), len(cells), [validity, values])


def to_numpy(cells: Cells) -> np.ndarray:
    """Convert numbers or booleans, without a copy where possible. Null becomes NaN."""
    if isinstance(cells, np.ndarray):
        return cells
    if pa.types.is_null(cells.type) or not len(cells):
        return np.full(len(cells), np.nan, dtype=np.float32)
    if pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.string()).cast(pa.float64())  # the direct cast can be off by one ULP
    if cells.null_count:
        cells = cells if cells.type == pa.float32() else cells.cast(pa.float64(), safe=False)
        cells = cells.fill_null(to_string_scalar("nan").cast(cells.type))
    if pa.types.is_boolean(cells.type):
        return np.from_dlpack(cells.cast(pa.uint8())).view(bool)
    return np.from_dlpack(cells)


def get_string_buffers(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the UTF-8 bytes of a string array, and the n + 1 offsets of its cells."""
    _, offset_buffer, data = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, cells.offset + len(cells) + 1)[cells.offset :]
    return np.frombuffer(data or b"", np.uint8), offsets


def from_string_buffers(data: np.ndarray, offsets: np.ndarray, nulls: np.ndarray) -> pa.Array:
    """The inverse of `get_string_buffers`. `nulls` holds the indices of the null cells."""
    validity = None
    if len(nulls):
        flags = np.ones(len(offsets) - 1, dtype=bool)
        flags[nulls] = False
        validity = _pack_bits(flags)
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def has_any_byte(cells: pa.Array, characters: bytes) -> bool:
    """Return whether any cell contains one of `characters`. Much faster than a test per cell."""
    content = get_string_bytes(cells).tobytes()
    return any(character in content for character in characters)


def has_other_bytes(cells: pa.Array, characters: bytes) -> bool:
    return bool(get_string_bytes(cells).tobytes().translate(None, characters))


def get_string_bytes(cells: pa.Array) -> np.ndarray:
    """Return the concatenated bytes of a string array, without a copy."""
    if not len(cells):
        return np.empty(0, np.uint8)
    data, offsets = get_string_buffers(cells)
    return data[offsets[0] : offsets[-1]]


def is_blank(cells: pa.Array) -> np.ndarray:
    data, offsets = get_string_buffers(cells)
    # Trimming is needed only if a cell starts with a byte that is not printable ASCII.
    if len(data) and np.any(np.take(data, offsets[:-1], mode="clip") - np.uint8(33) > 93):
        _, offsets = get_string_buffers(pc.utf8_trim_whitespace(cells))
    return offsets[1:] == offsets[:-1]


def find_blank_row_mask(batch: pa.RecordBatch) -> np.ndarray:
    """Return a mask of the rows in which every string is blank and every number is null."""
    blank = np.ones(len(batch), dtype=bool)
    for cells in batch.columns:
        blank &= is_blank(cells) if cells.type == pa.string() else to_numpy(cells.is_null())
        if not blank.any():
            break
    return blank


def drop_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    blank = find_blank_row_mask(batch)
    return batch.filter(to_arrow(~blank)) if blank.any() else batch


def normalize_array(cells: pa.Array) -> pa.Array:
    """Convert `cells` to `normalize_type` of their type."""
    if (data_type := normalize_type(cells.type)) == cells.type:
        return cells
    if pa.types.is_dictionary(cells.type):
        return normalize_array(cells.dictionary).take(cells.indices)
    if pa.types.is_run_end_encoded(cells.type):
        runs = np.searchsorted(to_numpy(cells.run_ends), cells.offset + np.arange(len(cells)), side="right")
        return normalize_array(cells.values).take(to_arrow(runs))
    if pa.types.is_struct(cells.type):
        children = [normalize_array(cells.field(j)) for j in range(data_type.num_fields)]
        return pa.StructArray.from_arrays(children, fields=list(data_type), mask=cells.is_null())
    if is_list_type(cells.type):  # Arrow's cast of a list view gives wrong offsets
        lengths = np.nan_to_num(to_numpy(pc.list_value_length(cells))).astype(np.int64)
        offsets, values = to_arrow(np.append(0, lengths.cumsum())), normalize_array(cells.flatten())
        return pa.LargeListArray.from_arrays(offsets, values, data_type, mask=cells.is_null())
    # A cast keeps the offset of a slice, so the slice is first copied out of its parent's buffer.
    return pa.concat_arrays([cells]).cast(data_type)


@lru_cache(1024)
def normalize_type(data_type: pa.DataType) -> pa.DataType:
    """At any depth, remove encodings and views, which few kernels accept, and replace unknown time zones."""
    if pa.types.is_dictionary(data_type) or pa.types.is_run_end_encoded(data_type):
        return normalize_type(data_type.value_type)
    if data_type.num_fields:
        return _map_child_types(normalize_type, data_type)
    storage_type = getattr(data_type, "storage_type", data_type)  # of an extension type
    if pa.types.is_large_string(storage_type) or pa.types.is_string_view(storage_type):
        return pa.string()
    return pa.large_binary() if pa.types.is_binary_view(storage_type) else _replace_unknown_zone(data_type)


def _replace_unknown_zone(data_type: pa.DataType) -> pa.DataType:
    """Timestamps are stored in UTC, so UTC can replace a zone that this machine's database lacks."""
    if pa.types.is_timestamp(data_type) and data_type.tz:
        try:
            pc.local_timestamp(to_arrow(np.zeros(1, np.int64)).cast(data_type))
        except pa.ArrowInvalid:
            return pa.timestamp(data_type.unit, "UTC")
    return data_type


def cast_to_string(cells: Cells) -> pa.Array:
    array = to_arrow(cells)
    if array.type == pa.string():
        return array
    if pa.types.is_duration(array.type):  # a cast would give a count with no unit
        array = array.cast(pa.duration("us"), safe=False)
    else:
        with suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists, structs, bytes
            return array.cast(pa.string())
        array = array.cast(_convert_temporal_to_string(array.type))
    return to_string_array("" if value is None else str(value) for value in array.to_pylist())


def fill_null_strings(cells: Cells) -> pa.Array:
    """Return `cells` as strings, with "" for a null."""
    strings = cast_to_string(cells)
    return strings.fill_null(to_string_scalar("")) if strings.null_count else strings


def to_text_columns(cells: pa.Table) -> list[list[str]]:
    """One list of strings for each column, with "" for a null."""
    columns = (cast_to_string(column.combine_chunks()) for column in cells.columns)
    return [[cell or "" for cell in column.to_pylist()] for column in columns]


def _map_child_types(convert: Callable[[pa.DataType], pa.DataType], data_type: pa.DataType) -> pa.DataType:
    """Apply `convert` to the children of a struct, map or list. A view or a changed list becomes large."""
    children = list(map(data_type.field, range(data_type.num_fields)))
    fields = [child.with_type(convert(child.type)) for child in children]
    if fields == children and not isinstance(data_type, pa.ListViewType | pa.LargeListViewType):
        return data_type
    if pa.types.is_struct(data_type):
        return pa.struct(fields)
    if pa.types.is_map(data_type):
        return pa.map_(*fields[0].type)
    return pa.large_list(fields[0]) if is_list_type(data_type) else data_type


def _convert_temporal_to_string(data_type: pa.DataType) -> pa.DataType:
    """Python's datetime is limited to the year 9999 and to microseconds, so Arrow formats nested times."""
    is_temporal = pa.types.is_temporal(data_type) and not pa.types.is_interval(data_type)
    return pa.string() if is_temporal else _map_child_types(_convert_temporal_to_string, data_type)


def is_list_type(data_type: pa.DataType) -> bool:
    return hasattr(data_type, "value_field") and not pa.types.is_map(data_type)


def is_numeric(cells: Cells) -> bool:
    return isinstance(cells, np.ndarray) or is_numeric_type(cells.type)


@cache
def is_numeric_type(data_type: pa.DataType) -> bool:
    predicates = pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal
    return any(is_type(data_type) for is_type in predicates) or data_type in (pa.bool_(), pa.null())


def _pack_bits(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
