"""Streaming a query's result from ADBC to Parquet. The DB-API layer is avoided, since it imports pandas."""

import importlib
import queue
import re
import threading
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import adbc_driver_manager as adbc
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpu_sampling.execution.progress import report_progress
from gpu_sampling.io.arrow import get_string_bytes
from gpu_sampling.io.column_names import sanitize_names
from gpu_sampling.io.table import choose_chunk_rows
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.formatting import format_list

_MISMATCH = "Type mismatch"  # the SQLite driver's words, if a value does not fit the first batch's type
_BATCH_ROWS_OPTION = "adbc.sqlite.query.batch_rows"
_PARQUET_OPTIONS = {"compression": "none", "use_dictionary": False, "write_statistics": False}
_POSTGRESQL_CASTS = {  # by type name. Other types without an Arrow equivalent are cast to text.
    "numeric": "{}",
    "_numeric": "{}::float8[]",
    "money": "{}::numeric",
    "inet": "abbrev({})",
    "interval": "date_part('epoch', {})",
    **dict.fromkeys(("date", "timestamp", "timestamptz"), "case when isfinite({0}) then {0} end"),
}


def write_result(uri: str, query: str, path: Path, metadata: dict[str, str], is_retry: bool = False) -> int:
    """Return the row count. If a value does not fit the first batch's types, the query is run again."""
    is_sqlite, row_count = uri.startswith("file:"), 0
    try:
        with ExitStack() as stack:
            for batch in stack.enter_context(closing(_prefetch_batches(uri, query, is_sqlite, is_retry))):
                if not row_count:
                    schema = pa.schema(zip(batch.schema.names, map(_infer_type, batch.columns), strict=True))
                    writer = pq.ParquetWriter(path, schema.with_metadata(metadata), **_PARQUET_OPTIONS)
                    stack.enter_context(writer)
                writer.write_batch(_convert_batch(batch, schema, is_sqlite and not is_retry, not row_count))
                report_progress(row_count := row_count + len(batch), 0)
        return row_count
    except OSError as error:
        if is_retry or _MISMATCH not in str(error):
            raise
    return write_result(uri, query, path, metadata, is_retry=True)


def _prefetch_batches(uri: str, query: str, is_sqlite: bool, is_retry: bool) -> Generator[pa.RecordBatch]:
    """Fetch on a daemon thread, so that the driver never waits for the writer, nor Ctrl-C for the driver."""
    driver = importlib.import_module("adbc_driver_sqlite" if is_sqlite else "adbc_driver_postgresql")
    results, is_stopped = queue.Queue[Any](2), threading.Event()

    def fetch_batches(handles: ExitStack) -> None:
        with handles:  # closing them on another thread, while they are in use, would crash the process
            try:
                batches = handles.enter_context(closing(_iter_batches(statement, query, is_sqlite, is_retry)))
                while not is_stopped.is_set() and (batch := next(batches, None)) is not None:
                    results.put(batch)
                results.put(None)
            except Exception as error:
                results.put(error)
            is_stopped.wait()

    with ExitStack() as stack:
        connection = stack.enter_context(adbc.AdbcConnection(stack.enter_context(driver.connect(uri))))
        statement = stack.enter_context(adbc.AdbcStatement(connection))
        thread = threading.Thread(target=fetch_batches, args=[stack.pop_all()], daemon=True)
    try:
        thread.start()
        while True:
            with suppress(queue.Empty):  # ADBC's DB-API makes Ctrl-C restart a wait that has no timeout
                if isinstance(result := results.get(timeout=0.1), Exception):
                    raise result
                if result is None:
                    return
                yield result
    except (KeyboardInterrupt, SystemExit, GeneratorExit):
        with suppress(adbc.Error):  # the SQLite driver cannot cancel
            statement.cancel()
        raise
    finally:
        is_stopped.set()
        while not results.empty():
            results.get()
        thread.join(0.5)


def _iter_batches(statement: Any, query: str, is_sqlite: bool, is_retry: bool) -> Generator[pa.RecordBatch]:
    """Yield the non-empty batches. Columns are selected by position, since their names may repeat."""
    statement.set_sql_query("begin" if is_sqlite else "begin read only")  # SQLite's URI has mode=ro
    statement.execute_update()
    query = query or _select_only_table(statement)
    schema = _execute_query(statement, f"select * from ({query}\n) as result limit 0").read_all().schema
    bases = (re.sub(r":\d+$", "", name) for name in schema.names)  # SQLite renames a second id to id:1
    names = sanitize_names(b if b in schema.names else n for b, n in zip(bases, schema.names, strict=True))
    aliases = [f"c{j}" for j in range(len(names))]
    prefix = f"with _result({', '.join(aliases)}) as ({query}\n) select"
    if is_sqlite:
        statement.set_options(**{_BATCH_ROWS_OPTION: str(min(choose_chunk_rows(len(names)), 1 << 14))})
        selection = _cast_sqlite_columns(statement, prefix, aliases) if is_retry else "*"
    else:
        selection = ", ".join(map(partial(_cast_postgresql_column, is_retry), aliases, schema))
    with _execute_query(statement, f"{prefix} {selection} from _result") as reader:
        for index, batch in enumerate(reader):
            if len(rows := batch[1:] if is_sqlite and is_retry and not index else batch):
                yield rows.rename_columns(names)


def _execute_query(statement: Any, query: str) -> pa.RecordBatchReader:
    statement.set_sql_query(query)
    return pa.RecordBatchReader.from_stream(statement.execute_query()[0])


def _select_only_table(statement: Any) -> str:
    query = "select name from sqlite_schema where type = 'table' and name not glob 'sqlite_*' order by 1"
    if len(names := _execute_query(statement, query).read_all()[0].to_pylist()) != 1:
        tables = f"The database has {len(names)} tables: {format_list(names, 30) or 'none'}."
        raise InputError(tables, " Select rows with ", Option("query", "select * from ..."), ".")
    return 'select * from "' + names[0].replace('"', '""') + '"'


def _cast_sqlite_columns(statement: Any, prefix: str, aliases: list[str]) -> str:
    """Scan for each column's widest type. The selection starts with an extra row that has those types."""
    rank = "max(case typeof({0}) when 'blob' then 3 when 'text' then 2 when 'real' then 1 else 0 end)"
    widest = f"case when {rank} = 1 and max({{0}} <> {{0}} + 0.0) then 2 else {rank} end"  # a long integer
    ranks = _execute_query(statement, f"{prefix} {', '.join(map(widest.format, aliases))} from _result")
    types = [("integer", "real", "text", "blob")[cells[0].as_py() or 0] for cells in ranks.read_all().columns]
    casts = (f"cast({c} as {t})" if t in ("text", "blob") else c for c, t in zip(aliases, types, strict=True))
    return f"{', '.join(f'cast(0 as {name})' for name in types)} union all select {', '.join(casts)}"


def _cast_postgresql_column(is_retry: bool, alias: str, field: pa.Field) -> str:
    default = "{}::text" if re.search("extension|struct|interval", str(field.type)) else "{}"
    type_name = field.metadata[b"POSTGRESQL:type"].decode()
    cast = _POSTGRESQL_CASTS.get(type_name, default).format(alias)
    return f"{cast}::text" if is_retry and type_name in ("numeric", "money") else cast


def _infer_type(cells: pa.Array) -> pa.DataType:
    """NUMERIC, the only extension type left, arrives as text. It stays text if it has long integers."""
    if not isinstance(cells, pa.ExtensionArray):
        return cells.type
    if pc.all(pc.match_substring_regex(cells.storage, r"^-?\d{1,18}$")).as_py():
        return pa.int64()
    return pa.string() if _has_match(cells.storage, r"^-?\d{16,}$") else pa.float64()


def _convert_batch(batch: pa.RecordBatch, schema: pa.Schema, is_inferred: bool, is_first: bool) -> Any:
    """Raise a mismatch if a cast, or the SQLite driver's inference (`is_inferred`), changed a value."""
    try:
        converted = batch.cast(schema)
        for cells, original in zip(converted.columns, batch.columns, strict=True):
            if cells.type == pa.float64() and (is_inferred or cells.type != original.type):
                if 2**53 <= (pc.max(pc.abs(cells)).as_py() or 0) < float("inf"):
                    raise ValueError("a long integer became a float")
            elif cells.type == pa.string():
                get_string_bytes(cells).tobytes().decode()  # raises for a BLOB among text
                if is_inferred and is_first and _has_match(cells, r"^-?\d\.\d{6}e"):
                    raise ValueError("a float among text was rounded to 7 digits")
    except ValueError as error:
        raise OSError(f"{_MISMATCH}: {error}") from None
    return converted


def _has_match(cells: pa.Array, pattern: str) -> bool:
    return pc.match_substring_regex(cells, pattern).true_count > 0
