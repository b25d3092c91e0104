"""Readers for JSON Lines and Feather, as batches of typed cells."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.parallel import map_in_threads
from gpu_sampling.io.readers.files import open_input_file, open_text, translate_read_errors
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import quote_text

_BLOCK_CHARACTERS = 1 << 22
_SPACE = re.compile(r"\s*")


def read_feather(path: Path, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    """Read Feather version 1 or 2, or an Arrow IPC stream."""
    with translate_read_errors(path, "Feather"), open_input_file(path) as file:
        start = file.read(4)
        file.seek(0)
        if start == b"FEA1":
            from pyarrow import feather

            yield from feather.read_table(file).to_batches()
        elif start == b"\xff" * 4:
            yield from pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))


def read_json(path: Path, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    """Read one object per row. The schema is inferred per block, so it may differ between batches."""
    with translate_read_errors(path, "JSON"):
        for table in map_in_threads(lambda block: _parse_block(path, *block), _iter_blocks(path, options)):
            if len(table) == 1 and all(map(pa.types.is_nested, table.schema.types)):
                raise InputError(
                    f"{path} holds one object, not one for each row. "
                    "Save it as JSON Lines: in pandas, with orient='records', lines=True."
                )
            while any(map(pa.types.is_struct, table.schema.types)):
                table = table.flatten()
            yield from table.combine_chunks().to_batches()


READERS = {"feather": read_feather, "json": read_json}


def _iter_blocks(path: Path, options: ReadOptions) -> Iterator[tuple[str, int]]:
    """Yield blocks of complete lines with their line offsets. Multi-line objects make a single block."""
    with open_text(path, options.encoding) as file:
        block, lines_above = (file.read(_BLOCK_CHARACTERS) + file.readline()).removeprefix("\ufeff"), 0
        if not re.match(r"\s*\{.*\}[ \t]*\n", block):
            block += file.read()
        while block:
            yield block, lines_above
            lines_above += block.count("\n")
            block = file.read(_BLOCK_CHARACTERS) + file.readline()


def _parse_block(path: Path, block: str, lines_above: int) -> pa.Table:
    with suppress(pa.ArrowException):  # a list of objects, mixed types, a huge number or a syntax error
        data = pa.py_buffer(block.encode())
        table = _parse_with_arrow(data, None)
        types = pa.struct(zip(table.column_names, map(_infer_exact_type, table.columns), strict=True))
        return table if types == pa.struct(table.schema) else _parse_with_arrow(data, types)
    rows = list(_iter_objects(path, block, lines_above))
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: _convert_values([row.get(name) for row in rows]) for name in names})


def _parse_with_arrow(data: pa.Buffer, types: pa.StructType | None) -> pa.Table:
    read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=min(data.size + 1, 1 << 30))
    parse_options = pyarrow.json.ParseOptions(explicit_schema=None if types is None else pa.schema(types))
    return pyarrow.json.read_json(pa.BufferReader(data), read_options, parse_options)


def _infer_exact_type(cells: pa.ChunkedArray) -> pa.DataType:
    """Arrow infers timestamps, which lose their format and time zone, and rounds integers beyond int64."""
    if pa.types.is_struct(cells.type):
        return pa.struct(zip(cells.type.names, map(_infer_exact_type, cells.flatten()), strict=True))
    if pa.types.is_list(cells.type):
        return pa.list_(_infer_exact_type(pc.list_flatten(cells)))
    if pa.types.is_floating(cells.type) and (pc.max(pc.abs(cells)).as_py() or 0) >= 2**53:
        return pa.uint64()  # if that fails to parse, the caller falls back to Python's exact integers
    return pa.string() if pa.types.is_timestamp(cells.type) else cells.type


def _iter_objects(path: Path, block: str, lines_above: int) -> Iterator[dict[str, Any]]:
    decoder, end = json.JSONDecoder(strict=False), 0
    while (start := _SPACE.match(block, end).end()) < len(block):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(block, start)
            rows = value if isinstance(value, list) else [value]
            if not all(isinstance(row, dict) for row in rows):
                raise json.JSONDecodeError("A row must be an object, in braces", block, start)
        except json.JSONDecodeError as error:
            offset = start if block[start] == "{" else error.pos  # a truncated line fails on the next line
            line = lines_above + block.count("\n", 0, offset) + 1
            text = block[offset : offset + 99].partition("\n")[0]
            raise InputError(
                f"In {path}, line {line:,} cannot be read as JSON ({error.msg}): {quote_text(text)}. Fix it."
            ) from None
        yield from (dict(_flatten_object(row)) for row in rows)


def _flatten_object(row: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _convert_values(values: list[Any]) -> pa.Array:
    with suppress(pa.ArrowException, OverflowError):
        return pa.array(values)
    return pa.array([value if isinstance(value, str | None) else json.dumps(value) for value in values])
