"""`info --check` launches every kernel and reports a faulty one, and `--bench` prints its table."""

import re
import shutil

import pytest

from gpu_sampling.cli import gpu_checks, main


@pytest.fixture(autouse=True)
def small_workloads(monkeypatch):
    monkeypatch.setattr(gpu_checks, "CHECK_VALUES", 8000)
    monkeypatch.setattr(gpu_checks, "BENCH_ROWS", 1000)
    monkeypatch.setattr("gpu_sampling.models.mixture.em._SMALL_POOL_ROWS", 0)


def select_check(monkeypatch, name):
    monkeypatch.setattr(gpu_checks, "_CHECKS", {name: gpu_checks._CHECKS[name]})


def test_all_checks_pass_on_working_gpu(cuda, capsys):
    assert main(["info", "--check"]) == 0
    output = capsys.readouterr().out
    assert "compute capability" in output
    assert output.count("agrees") == 2 * len(gpu_checks._CHECKS)


@pytest.mark.kernels
def test_unchecked_kernel_fails_command(emulated_cuda, capsys, monkeypatch, tmp_path):
    from gpu_sampling.backends.cuda import source

    kernel_directory = shutil.copytree(source.get_kernel_directory(), tmp_path / "kernels")
    (kernel_directory / "unchecked.cu").touch()
    monkeypatch.setattr(source, "get_kernel_directory", lambda: kernel_directory)
    select_check(monkeypatch, "2rs sample by sort")
    with pytest.raises(SystemExit, match="1"):
        main(["info", "--check"])
    not_run = re.findall(r"kernel (\w+) +NOT RUN", capsys.readouterr().out)
    assert "unchecked" in not_run
    assert "box_keys" not in not_run


def test_wrong_scores_are_detected(cuda, capsys, monkeypatch):
    compute_scores = cuda.compute_forest_scores
    monkeypatch.setattr(cuda, "compute_forest_scores", lambda *arguments: compute_scores(*arguments) + 0.02)
    select_check(monkeypatch, "forest's scores")
    with pytest.raises(SystemExit, match="1"):
        main(["info", "--check"])
    assert len(re.findall("FAILED.*differs from the CPU's in forest", capsys.readouterr().out)) == 2


def test_benchmark_times_every_workload_and_data_location(cuda, capsys):
    assert main(["info", "--bench"]) == 0
    header, *rows = capsys.readouterr().out.split("\n\n")[-1].splitlines()
    assert header.count("GPU") == 2
    assert len(rows) == len(gpu_checks._BENCHMARKS)
    assert all(re.search(r"( +\d+\.\d){3}$", row) for row in rows)
