import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_sampling as gs


@pytest.fixture(scope="package")
def cluster():
    """Two worker processes on loopback. It is not the default scheduler, so other tests do not use it."""
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # It serves HTTP even with no dashboard.
        silence_logs=logging.CRITICAL,
    ) as local_cluster:
        yield local_cluster


@pytest.fixture
def client(cluster):
    with gs.connected(cluster.scheduler_address) as connected_client:
        yield connected_client


@pytest.fixture(scope="package")
def labelled_pool():
    """(X, y), where the positives form a small, distant cluster."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(12_000, 3)), rng.random(12_000) < 0.02
    X[y] = rng.normal(3.5, 0.4, size=(y.sum(), 3))
    return X, y.astype(np.int64)


@pytest.fixture
def write_parquet_files(tmp_path):
    def write_files(X, boundaries):
        directory = tmp_path / "parquet"
        directory.mkdir()
        for i, rows in enumerate(np.split(X, boundaries)):
            table = pa.table({f"x{j}": column for j, column in enumerate(rows.T)})
            pq.write_table(table, directory / f"part-{i}.parquet", row_group_size=1000)
        return directory

    return write_files
