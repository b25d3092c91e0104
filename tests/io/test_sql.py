"""A query's snapshot has exact values, and a failed query leaves neither a file nor a password behind."""

import gc
import os
import signal
import socket
import socketserver
import sqlite3
import sys
import tempfile
import threading
import time
import traceback
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from postgresql_server import PASSWORD, USER, execute_statements

import gpu_sampling as gs
from gpu_sampling.preprocessing.inputs import open_table

pytestmark = pytest.mark.usefixtures("sql_drivers")

LONG_ID = 2**53 + 1
LATE_ROW = 20_000  # after the SQLite driver's first batch
PADDED_ROWS = "select repeat('x', 1000), i from generate_series(1, 40000) as i"  # several PostgreSQL batches


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.fixture(params=["sqlite", "postgresql"])
def uri(request):
    return write_sqlite([1]) if request.param == "sqlite" else request.getfixturevalue("postgresql_uri")


def write_sqlite(values, path="shop.db", table="t"):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"create table {table} (x)")
        connection.executemany(f"insert into {table} values (?)", [(value,) for value in values])
    return f"sqlite:///{path}"


def read_query(uri, query=None):
    return pq.read_table(gs.SqlSource(uri, query).make_temporary_snapshot())


def wait_until(predicate, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("count", [1, LATE_ROW], ids=["first batch", "later batch"])
@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        (None, LONG_ID, [None, LONG_ID]),
        (None, 0.5, [None, 0.5]),
        (None, "007", [None, "007"]),
        (None, b"\xff", [None, b"\xff"]),
        (3, 0.5, [3.0, 0.5]),
        (1e20, 0.5, [1e20, 0.5]),
        (LONG_ID, "A7", [str(LONG_ID), "A7"]),
        (LONG_ID, 0.5, [str(LONG_ID), "0.5"]),
        (0.5, LONG_ID, ["0.5", str(LONG_ID)]),
        (1234567.891, "", ["1234567.891", ""]),
        ("n/a", 1234567.891, ["n/a", "1234567.891"]),
        ("a", b"\xff", [b"a", b"\xff"]),
    ],
)
def test_sqlite_column_takes_its_widest_type(first, last, expected, count):
    cells = read_query(write_sqlite([first] * count + [last]))["x"]
    assert cells.equals(pa.chunked_array([[expected[0]] * count + [expected[1]]]))


def test_sqlite_retry_keeps_order_and_other_columns():
    uri = write_sqlite([0.5, *range(LATE_ROW)])
    table = read_query(uri, "select rowid as id, x from t order by rowid desc")
    assert table["id"].equals(pa.chunked_array([range(LATE_ROW + 1, 0, -1)]))


def test_sqlite_text_that_is_not_utf8_is_rejected():
    with pytest.raises(gs.InputError, match="'utf-8' codec"):
        read_query(write_sqlite([1]), "select cast(x'e9' as text)")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("1234.567::numeric(10, 3)", 1234.567),
        ("avg(2)", 2.0),
        ("123456789012345678::numeric", 123456789012345678),
        ("12345678901234567890123::numeric", "12345678901234567890123"),
        ("12.5::money", 12.5),
        (f"{LONG_ID}::bigint", LONG_ID),
        ("'0a0eebc9-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid", "0a0eebc9-9c0b-4ef8-bb6d-6bb9bd380a11"),
        ("'2024-03-01 12:00+02'::timestamptz", datetime(2024, 3, 1, 10, tzinfo=UTC)),
        ("'infinity'::timestamptz", None),
        ("'-infinity'::date", None),
        ("'1 day 2 s'::interval", 86402.0),
        ("true", True),
        ("""'{"a": 1}'::json""", '{"a": 1}'),
        ("""'{"a": 1}'::jsonb""", '{"a": 1}'),
        ("array[1.5, 2]", [1.5, 2.0]),
        ("array['a', 'b']", ["a", "b"]),
        ("'10.0.0.1'::inet", "10.0.0.1"),
        ("int4range(1, 3)", "[1,3)"),
        ("row(1, 'a')", "(1,a)"),
    ],
)
def test_postgresql_value_is_converted(postgresql_uri, expression, expected):
    cells = read_query(postgresql_uri, f"select {expression} as x union all select null")["x"].to_pylist()
    assert cells == [expected, None]
    assert type(cells[0]) is type(expected)


def test_postgresql_enum_is_text(postgresql_uri):
    execute_statements(postgresql_uri, "create type status as enum ('open', 'paid')")
    assert read_query(postgresql_uri, "select 'paid'::status as x")["x"].to_pylist() == ["paid"]


@pytest.mark.parametrize(("first", "last"), [("1", "0.25"), ("0.25", str(LONG_ID))])
def test_numeric_that_outgrows_its_first_batch_stays_exact(postgresql_uri, first, last):
    query = f"select *, case when i < 40000 then {first} else {last} end as x from ({PADDED_ROWS}) as padded"
    assert read_query(postgresql_uri, query)["x"].to_pylist() == [first] * 39999 + [last]


def test_latin1_database_is_decoded(postgresql_uri):
    execute_statements(postgresql_uri, "create database latin encoding 'LATIN1' template template0")
    uri = postgresql_uri.removesuffix("postgres") + "latin"
    assert read_query(uri, "select chr(233) as x")["x"].to_pylist() == ["é"]


def test_duplicate_names_are_numbered(uri):
    query = "select * from (select 1 as id) as a cross join (select 2 as id) as b"
    assert read_query(uri, query).to_pydict() == {"id": [1], "id_2": [2]}


@pytest.mark.parametrize("ending", [";", " ;\n;", " -- it's done", "; -- it's done\n", "; /* done */"])
def test_query_may_end_with_semicolon_or_comment(uri, ending):
    assert read_query(uri, f"select '{{}};--' as x{ending}")["x"].to_pylist() == ["{};--"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select 1 where 1 = 0", "returned no rows"),
        ("select * from absent", "absent"),
        ("select 1; select 2", "one SELECT statement"),
        ("delete from t returning *", "one SELECT statement"),
    ],
)
def test_failed_query_leaves_nothing(uri, query, message, temporary_directory):
    before = set(Path().rglob("*"))
    for directory in (None, "jobs/job"):
        with pytest.raises(gs.InputError, match=message):
            gs.Job(gs.SqlSource(uri, query), directory=directory)
    assert set(Path().rglob("*")) == before


def test_postgresql_transaction_is_read_only(postgresql_uri):
    execute_statements(postgresql_uri, "create sequence counter")
    with pytest.raises(gs.InputError, match="read-only transaction"):
        read_query(postgresql_uri, "select nextval('counter')")


def test_missing_sqlite_file_is_not_created():
    with pytest.raises(gs.InputError, match=r"no SQLite file at .*absent\.db"):
        read_query("sqlite:///absent.db", "select 1")
    assert not Path("absent.db").exists()


@pytest.mark.parametrize("name", ["no suffix", "day=1 #2%20@a.db"])
def test_sqlite_file_without_query_reads_its_only_table(name):
    write_sqlite([4, 5], name, '"order ""lines"""')
    assert open_table(name, gs.ReadOptions()).take_cells([1, 0]).to_pydict() == {"x": [5, 4]}


def test_sqlite_file_without_query_lists_its_tables():
    for table in ("orders", "customers"):
        write_sqlite([1], table=table)
    with pytest.raises(gs.InputError, match=r"2 tables: .*customers.*orders.*query="):
        gs.Job("shop.db")


def test_database_among_other_tables_is_rejected():
    with pytest.raises(gs.InputError, match="exactly one database"):
        gs.Job([gs.SqlSource(write_sqlite([1])), "other.csv"])


def test_temporary_snapshot_is_private_and_lives_as_long_as_its_table(temporary_directory):
    table = open_table(gs.SqlSource(write_sqlite([4, 5])), gs.ReadOptions())
    gc.collect()
    assert table.paths[0].parent.stat().st_mode & 0o077 == 0
    del table
    gc.collect()
    assert not list(temporary_directory.iterdir())


def test_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "adbc_driver_sqlite", None)
    with pytest.raises(gs.InputError, match=r"needs adbc_driver_sqlite.*gpu_sampling\[sql\]"):
        read_query(write_sqlite([1]))


@contextmanager
def run_dropping_proxy(uri, byte_limit):
    """Yield a URI whose connection closes once the server has sent `byte_limit` bytes."""

    def forward_bytes(source, destination, limit):
        while limit > 0 and (content := source.recv(min(limit, 1 << 16))):
            destination.sendall(content)
            limit -= len(content)

    def serve_client(client, *_):
        with socket.create_connection(("127.0.0.1", port)) as server:
            (thread := threading.Thread(target=forward_bytes, args=(client, server, 1 << 30))).start()
            forward_bytes(server, client, byte_limit)
            client.shutdown(socket.SHUT_RDWR)
            thread.join()

    port = urlsplit(uri).port
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), serve_client) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield uri.replace(f":{port}/", f":{proxy.server_address[1]}/")
        finally:
            proxy.shutdown()


def test_dropped_connection_leaves_nothing(postgresql_uri):
    with run_dropping_proxy(postgresql_uri, 25 << 20) as uri:
        assert len(read_query(uri, f"{PADDED_ROWS} limit 10")) == 10
        with pytest.raises(gs.InputError, match="closed the connection"):
            gs.Job(gs.SqlSource(uri, PADDED_ROWS), directory="job")
    assert list(Path().rglob("*")) == [Path("tmp")]


@pytest.mark.usefixtures("interruptible")
def test_interrupt_cancels_query_and_leaves_nothing(postgresql_uri):
    def count_sleepers():
        query = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'"
        return execute_statements(postgresql_uri, query)[0][0]

    def interrupt_query():
        wait_until(count_sleepers)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_query, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        gs.Job(gs.SqlSource(postgresql_uri, "select pg_sleep(600)::text"), directory="job")
    assert list(Path().rglob("*")) == [Path("tmp")]
    wait_until(lambda: not count_sleepers())


@pytest.mark.parametrize("password", ["p@ss/w:rd#?x", "100% süre"])
@pytest.mark.parametrize("form", ["raw", "encoded", "parameter", "environment"])
def test_password_forms_authenticate(postgresql_uri, monkeypatch, password, form):
    user, address = f"{form}{len(password)}", postgresql_uri.rpartition("@")[2]
    execute_statements(postgresql_uri, f"create role \"{user}\" login password '{password}'")
    monkeypatch.setenv("PGPASSWORD", password if form == "environment" else "wrong")
    uri = {
        "raw": f"postgres://{user}:{password}@{address}",
        "encoded": f"postgresql+psycopg://{user}:{quote(password, '')}@{address}",
        "parameter": f"postgresql://{address}?user={user}&password={quote(password, '')}",
        "environment": f"postgresql://{user}@{address}",
    }[form]
    assert read_query(uri, "select current_user::text as x")["x"].to_pylist() == [user]


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://ada:Kv3@Mn8@{address}/postgres",
        "postgresql://ada:Kv3/Mn8%zz@{address}/postgres",
        "postgresql://ada:Kv3?Mn8=@{address}/postgres",
        "postgresql://ada:Kv3%40Mn8@{address}x/postgres",
        "postgresql://{address}?user=ada&password=Kv3@Mn8",
        "postgresql://{address}/postgres?password=Kv3%zzMn8",
        "postgresql://{address}/postgres?password=Kv3 Mn8",
        "postgresql://{address}/postgres?password=Kv3&Mn8",
        "postgresql://{address}/postgres?token=Kv3Mn8",
        "postgresql://{address}/postgres&password=Kv3Mn8",
        "postgresql://ada@{address}/postgres",
        "postgresql:/ada:Kv3Mn8@{address}/postgres",
        "postgresql://ada:Kv3Mn8",
        "mysql://ada:Kv3Mn8@{address}/shop",
        "sqlite://ada:Kv3Mn8@/shop.db",
        "sqlite:///shop.db?password=Kv3Mn8",
        "host=127.0.0.1 password='Kv3 Mn8'",
    ],
)
@pytest.mark.parametrize("has_query", [True, False])
def test_error_has_no_password(postgresql_uri, monkeypatch, caplog, template, has_query):
    monkeypatch.setenv("PGPASSWORD", "Kv3Mn8")
    uri = template.format(address=f"127.0.0.1:{urlsplit(postgresql_uri).port}")
    with pytest.raises(gs.InputError) as raised:
        gs.Job(gs.SqlSource(uri, "select 1") if has_query else uri, directory="job")
    text = "".join(traceback.format_exception(raised.value)) + caplog.text
    assert raised.value.__context__ is None
    assert "Kv3" not in text
    assert "Mn8" not in text


def test_repr_has_no_credentials():
    query = f"select * from dblink('password={PASSWORD}')"
    source = gs.SqlSource(f"postgresql://{USER}:{PASSWORD}@127.0.0.1/shop?sslpassword={PASSWORD}", query)
    assert (
        repr(source) == """SqlSource('postgresql://127.0.0.1/shop', "select * from dblink('password=***")"""
    )
