"""Worker failures, unreadable files and unreachable schedulers."""

import os
import platform
import socket
import sys
import tempfile
import time
from functools import partial

import numpy as np
import pytest

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.execution import open_pool
from gpu_sampling.preprocessing.inputs import open_input

da = pytest.importorskip("dask.array")


@pytest.fixture
def parquet_directory(labelled_pool, write_parquet_files, set_block_size):
    set_block_size(1000)
    return write_parquet_files(labelled_pool[0], range(500, 12_000, 500))


@pytest.fixture
def detector_file(labelled_pool, tmp_path):
    X, y = labelled_pool
    job = gs.Job(X, random_state=0)
    job.learn(np.arange(300), y[:300])
    job.detector.save(tmp_path / "detector.npz")
    return tmp_path / "detector.npz"


def test_workers_read_files_only_while_connected(cluster, parquet_directory):
    pool = open_pool(open_input(parquet_directory).source)
    get_reader_pids = partial(
        pool.reduce_blocks, lambda block: {os.getpid()}, lambda sets: set().union(*sets)
    )
    with gs.connected(cluster) as client:
        assert get_reader_pids() <= set(client.run(os.getpid).values())
    assert get_reader_pids() == {os.getpid()}


def test_map_blocks_is_ordered_with_bounded_prefetch(client, parquet_directory, tmp_path):
    markers = tmp_path / "markers"
    markers.mkdir()
    pool = open_pool(open_input(parquet_directory).source)

    def mark_block(block):
        (markers / str(block.start)).touch()
        return block.start

    starts = pool.map_blocks(mark_block)
    assert next(starts) == 0
    time.sleep(0.3)  # lets the workers finish all submitted tasks
    assert len(list(markers.iterdir())) <= 6
    assert list(starts) == list(range(500, 12_000, 500))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc's allocator")
def test_scan_preserves_worker_allocator_settings(client):
    def count_page_faults(block=None):
        import resource

        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(50):
            np.ones(1 << 18)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    scan_faults = open_pool(da.ones((2, 2))).reduce_blocks(count_page_faults, sum)
    assert scan_faults > min(client.gather(client.map(count_page_faults, range(4)))) / 2


def test_worker_crash_during_scan_does_not_change_sample(client, labelled_pool, tmp_path):
    X, crash_trigger = labelled_pool[0], tmp_path / "crash_trigger"

    def read_or_crash(rows, block_id=None):
        if block_id[0] == 13 and crash_trigger.exists():
            crash_trigger.unlink()
            os._exit(1)
        return rows

    grid = gs.Grid(da.from_array(X, chunks=(500, 3)).map_blocks(read_or_crash, meta=X[:0]))
    initial_pids = set(client.run(os.getpid).values())
    crash_trigger.touch()
    sample = grid.sample(50, random_state=0)
    client.wait_for_workers(2)
    assert set(client.run(os.getpid).values()) != initial_pids
    assert sample.indices.tolist() == gs.sample(X, 50, random_state=0).indices.tolist()
    assert grid.counts.sum() == len(X)


def test_cluster_scores_match_local_scores(cluster, parquet_directory, detector_file, tmp_path):
    for name, options in {"local.csv": [], "cluster.csv": ["--scheduler", cluster.scheduler_address]}.items():
        argv = ["score", str(detector_file), str(parquet_directory), "-o", str(tmp_path / name), *options]
        assert main(argv) == 0
    assert (tmp_path / "local.csv").read_bytes() == (tmp_path / "cluster.csv").read_bytes()


@pytest.mark.parametrize("on_cluster", [False, True])
def test_corrupt_file_is_reported_and_leaves_no_output(
    cluster, parquet_directory, detector_file, tmp_path, capsys, on_cluster
):
    corrupt_file = parquet_directory / "part-20.parquet"  # intact footer: fails only during the scan
    corrupt_file.write_bytes(b"PAR1" + b"\xff" * 200 + corrupt_file.read_bytes()[204:])
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    options = ["--scheduler", cluster.scheduler_address] if on_cluster else []
    for command in (
        ["score", str(detector_file), str(parquet_directory)],
        ["sample", str(parquet_directory), "-n", "5"],
    ):
        assert main([*command, "-o", str(output_directory / "rows.parquet"), *options]) == 2
        assert "part-20.parquet" in capsys.readouterr().err
        assert not list(output_directory.iterdir())


def test_parsed_file_missing_on_workers_raises_error(client, tmp_path, monkeypatch):
    (tmp_path / "pool.csv").write_text("a,b\n" + "".join(f"{i % 7}.5,{i % 5}.5\n" for i in range(50)))
    temp_directory = tmp_path / "private"
    temp_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temp_directory))
    grid = gs.Grid(tmp_path / "pool.csv")
    temp_directory.rename(tmp_path / "moved")
    with pytest.raises(gs.InputError, match=r"worker cannot find.*TMPDIR"):
        grid.sample(3)


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{port}", "smtp://127.0.0.1:{port}", "127.0.0.1:x", ""])
def test_unreachable_scheduler_raises_error(monkeypatch, address):
    monkeypatch.setattr("gpu_sampling.execution.dask.cluster._CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = address.format(port=bound_socket.getsockname()[1])
        with pytest.raises(gs.InputError, match=address or "empty"), gs.connected(address):
            pass


def test_missing_dask_extra_raises_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(gs.InputError, match=r"gpu_sampling\[dask\]"), gs.connected("tcp://127.0.0.1:1"):
        pass


def test_backend_is_chosen_on_worker(client, parquet_directory):
    pool = open_pool(open_input(parquet_directory).source, "cuda")  # The client needs no GPU.
    try:
        pool.reduce_blocks(lambda block: 0, sum)
    except gs.DeviceError as error:
        assert "CUDA" in str(error)
    else:
        assert pool.device_used == "cuda"
