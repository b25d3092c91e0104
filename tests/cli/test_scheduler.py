"""`--scheduler` runs a command's scans on a Dask cluster, with the same results."""

import logging
import shutil
import time
from contextlib import nullcontext
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pandas as pd
import pytest
from cli_tools import HEADER, fill_sheet, make_later_rows, read_csv, write_csv

from gpu_sampling.io import writers
from gpu_sampling.io.readers import lines
from gpu_sampling.web.prefetcher import QueryPrefetcher

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster():
    options = {"dashboard_address": None, "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", **options
    ) as local_cluster:
        yield local_cluster


def test_job_results_match_on_cluster(cli, labels, cluster):
    def assert_same_on_cluster(*args):
        expected = cli(*args)
        transition_count = cluster.scheduler.transition_counter
        shutil.rmtree("job")
        shutil.copytree("before", "job")
        assert cli(*args, "--scheduler", cluster.scheduler_address) == expected
        assert cluster.scheduler.transition_counter > transition_count

    cli("report", "--job", "job")
    shutil.copytree("job", "before")
    assert_same_on_cluster("sample", "parts.csv", "-n", 20)
    assert_same_on_cluster("score", "job/detector.npz", "parts.csv")
    assert_same_on_cluster("report", "--job", "job", "--json")
    assert_same_on_cluster("pick", "--job", "job", "--format", "csv")
    assert read_csv("job/sheet-02.csv") == read_csv(cli("pick", "--job", "before", "--format", "csv"))
    fill_sheet("job/sheet-02.csv")
    output = cli("learn", "job/sheet-02.csv", "--job", "job", "--scheduler", cluster.scheduler_address)
    assert "20 new" in output


@pytest.mark.parametrize(("route", "form"), [("results", None), ("audit", b"size=20")])
def test_labelling_page_scans_on_cluster(cli, labels, cluster, monkeypatch, capsys, route, form):
    def send_request(_):
        while not (url := capsys.readouterr().out.strip()):
            time.sleep(0.01)
        transition_count = cluster.scheduler.transition_counter
        build_opener(ProxyHandler({})).open(url.replace("/?", f"/{route}?"), form).close()
        assert cluster.scheduler.transition_counter > transition_count

    monkeypatch.setattr(QueryPrefetcher, "run_forever", send_request)
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)
    args = ("label", "--job", "job", "--no-browser", "--scheduler", cluster.scheduler_address)
    assert cli.get_exit_code(*args) == 0


def test_workers_parse_and_write(cli, labels, cluster, monkeypatch):
    def score_locally_and_on_cluster(name, *args):
        cli("score", "job/detector.npz", *args, "-o", f"local-{name}")
        local_stderr = cli.err.replace("local-", "")
        cli("score", "job/detector.npz", *args, "-o", name, "--scheduler", cluster.scheduler_address)
        assert cli.err.splitlines()[-2:] == local_stderr.splitlines()[-2:]
        read_frame = pd.read_parquet if "parquet" in name else pd.read_csv
        pd.testing.assert_frame_equal(read_frame(name), read_frame(f"local-{name}"), atol=1e-4)
        return read_frame(name)

    cli("report", "--job", "job")
    write_csv("more.csv", [HEADER, *make_later_rows()])
    monkeypatch.setenv("GPU_SAMPLING_BLOCK_VALUES", "500")
    monkeypatch.setattr(lines, "_MIN_FILE_BYTES", 0)
    monkeypatch.setattr(lines, "_MAX_RANGE_BYTES", 3000)
    scores = score_locally_and_on_cluster("a.csv", "parts.csv")
    assert score_locally_and_on_cluster("b.parquet", "parts.csv")["row"].tolist() == list(range(len(scores)))
    assert len(score_locally_and_on_cluster("c.csv.gz", "parts.csv", "more.csv")) == 2 * len(scores)
    flagged = score_locally_and_on_cluster("d.csv", "parts.csv", "--flagged", "--explain")
    assert len(flagged) > 0
    assert flagged["row"].tolist() == scores["row"][scores["flagged"] == 1].tolist()
    assert not list(Path().glob(".partial-*"))

    def fail_on_client(*_):
        raise AssertionError("Expected this function to run on a worker, but it ran on the client.")

    monkeypatch.setattr(lines.LineFile, "read_validated_lines", fail_on_client)
    monkeypatch.setattr(writers.CsvWriter, "write_partition", fail_on_client)
    cli("score", "job/detector.npz", "parts.csv", "-o", "e.csv", "--scheduler", cluster.scheduler_address)


def test_worker_without_access_to_output_directory_returns_rows(cli, labels, cluster, monkeypatch):
    cli("report", "--job", "job")
    expected = cli("score", "job/detector.npz", "parts.csv")
    monkeypatch.setattr(writers, "make_temporary_directory", lambda _: nullcontext(Path.cwd() / "absent"))
    cli("score", "job/detector.npz", "parts.csv", "-o", "a.csv", "--scheduler", cluster.scheduler_address)
    assert Path("a.csv").read_text().strip() == expected
