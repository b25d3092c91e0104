"""Time a query's snapshot against the ADBC driver alone, and measure its peak memory. See docs/databases.md.

python bench/sql.py [--rows N]

It starts its own PostgreSQL server. Each measurement runs in a new process, and excludes imports.
"""

import argparse
import importlib
import json
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from postgresql_server import execute_statements, run_server

QUERY = "select * from orders"
SQLITE_TABLE = """create table orders as
with recursive series(i) as (select 1 union all select i + 1 from series where i < {rows})
select i as order_id, 'C' || (abs(random()) % 50000) as customer, abs(random()) % 100000 / 100.0 as amount,
    datetime(1700000000 + i, 'unixepoch') as time, abs(random()) % 9 as items, 'site ' || (i % 7) as site,
    random() / 1e19 as x, random() / 1e19 as y, random() / 1e19 as z, i % 2 as is_paid from series"""
POSTGRESQL_TABLE = """create table orders as
select i::bigint as order_id, gen_random_uuid() as customer, (random() * 1000)::numeric(10, 2) as amount,
    to_timestamp(1700000000 + i) as time, (random() * 9)::int as items, 'site ' || (i % 7) as site,
    random() as x, random() as y, random() as z, i % 2 = 0 as is_paid from generate_series(1, {rows}) as i"""


def measure_reader(reader, uri, path):
    """Print one read's wall, CPU and main-thread CPU seconds, and peak bytes. The server's are excluded."""
    import adbc_driver_manager as adbc
    import pyarrow as pa
    import pyarrow.parquet as pq

    import gpu_sampling as gs

    importlib.import_module("gpu_sampling.io.readers.database")
    driver = importlib.import_module(f"adbc_driver_{'postgresql' if '://' in uri else 'sqlite'}")
    clocks = time.perf_counter, time.process_time, time.thread_time
    starts = [clock() for clock in clocks]
    if reader == "snapshot":
        gs.SqlSource(uri, QUERY).write_snapshot(Path(path))
        row_count = pq.read_metadata(path).num_rows
    else:
        with (
            driver.connect(uri) as database,
            adbc.AdbcConnection(database) as connection,
            adbc.AdbcStatement(connection) as statement,
        ):
            statement.set_sql_query(QUERY)
            with pa.RecordBatchReader.from_stream(statement.execute_query()[0]) as batches:
                row_count = sum(map(len, batches))
    seconds = [clock() - start for clock, start in zip(clocks, starts, strict=True)]
    peak_bytes = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps([*seconds, peak_bytes, row_count]))


def compare_readers(name, uri, row_count, directory, repeats):
    """The readers alternate, so that other load affects both alike. The best run of each counts."""
    runs = {"driver": [], "snapshot": []}
    for _ in range(repeats):
        for reader, results in runs.items():
            path = directory / "snapshot.parquet"
            path.unlink(missing_ok=True)
            output = subprocess.check_output([sys.executable, __file__, "--measure", reader, uri, path])
            *figures, actual_count = json.loads(output)
            assert actual_count == row_count
            results.append(figures)
    driver_wall, driver_cpu, *_ = map(min, zip(*runs["driver"], strict=True))
    wall, cpu, writing_cpu, peak = map(min, zip(*runs["snapshot"], strict=True))
    print(
        f"| {name} | {row_count:,} | {driver_wall:.2f} s | {wall:.2f} s | {wall / driver_wall:.2f}× "
        f"| {(cpu - writing_cpu) / driver_cpu:.2f}× | {writing_cpu / driver_cpu:.2f}× "
        f"| {peak / 1e6:.0f} MB |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500_000, 2_000_000])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure_reader(*args.measure)
    print("| database | rows | driver | snapshot | ratio | CPU, fetching | CPU, writing | peak memory |")
    print("|---" * 8 + "|")
    for row_count in args.rows:
        with tempfile.TemporaryDirectory() as name, run_server() as uri:
            path = Path(name, "shop.db")
            with closing(sqlite3.connect(path)) as connection:
                connection.execute(SQLITE_TABLE.format(rows=row_count))
            compare_readers("SQLite", str(path), row_count, path.parent, args.repeats)
            execute_statements(uri, POSTGRESQL_TABLE.format(rows=row_count), "vacuum orders", "checkpoint")
            compare_readers("PostgreSQL", uri, row_count, path.parent, args.repeats)


if __name__ == "__main__":
    main()
