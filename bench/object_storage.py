"""Time opening and scanning Parquet on a local S3 server, beside pyarrow's own reads. It needs moto."""

import os
import socket
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
from pyarrow.fs import S3FileSystem

from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.readers import parquet
from gpu_sampling.preprocessing.inputs import open_table

SHAPES = [(1, 1_000_000), (20, 50_000), (200, 200)]  # the number of objects, and the rows of each
COLUMN_COUNT, REPEAT_COUNT = 10, 5


def open_uncached(uri):
    parquet._get_remote_footer.cache_clear()
    return open_table(uri, ReadOptions())


def scan_table(uri):
    def count_rows(span):
        return sum(len(chunk[0]) for chunk in span.row_group.read_chunks(range(COLUMN_COUNT)))

    return open_uncached(uri).reduce_spans(count_rows, sum)


def count_rows_with_pyarrow(uri):
    return pyarrow.dataset.dataset(uri).count_rows()


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def run_benchmarks():
    file_system = S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], allow_bucket_creation=True)
    print("| objects | rows each | open | pyarrow `count_rows` | open and scan | pyarrow `read_table` |")
    for object_count, row_count in SHAPES:
        file_system.create_dir(bucket := f"pool-{object_count}")
        values = np.random.default_rng(0).random((COLUMN_COUNT, row_count), np.float32)
        table = pa.table({f"x{j}": column for j, column in enumerate(values)})
        for index in range(object_count):
            pq.write_table(table, f"{bucket}/{index}.parquet", 100_000, filesystem=file_system)
        readers = open_uncached, count_rows_with_pyarrow, scan_table, pq.read_table
        functions = [partial(reader, f"s3://{bucket}") for reader in readers]
        seconds = np.min([list(map(measure_seconds, functions)) for _ in range(REPEAT_COUNT)], axis=0)
        print(f"| {object_count} | {row_count:,} |", *(f"{value:.2f} s |" for value in seconds))


def main():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_EC2_METADATA_DISABLED="true",
    )
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        run_benchmarks()
    finally:
        server.terminate()


if __name__ == "__main__":
    main()
