"""bench/gpu_check.py under the emulation, so that its first run is not on a GPU."""

import importlib
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.kernels


@pytest.fixture
def gpu_check(gpu, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    return importlib.import_module("gpu_check")


def test_every_benchmark_runs_and_agrees_with_its_baselines(gpu_check, gpu, monkeypatch, tmp_path):
    benchmarks = importlib.import_module("gpu_benchmarks")
    timed_kernels = set()

    def run_once(function):
        launch_count = len(gpu.launches)
        function()
        timed_kernels.update(kernel.name for kernel in gpu.launches[launch_count:])
        return 1.0

    monkeypatch.setattr(benchmarks, "measure_milliseconds", run_once)
    monkeypatch.setattr("gpu_sampling.models.mixture.em._SMALL_POOL_ROWS", 0)  # the pools are shrunk
    monkeypatch.setattr(benchmarks, "N_TREES", 3)
    monkeypatch.setattr(benchmarks, "SAMPLE_SIZE", 300)
    monkeypatch.setattr(benchmarks, "N_SUPPORT_VECTORS", 20)
    monkeypatch.setattr(benchmarks.baselines, "CHUNK_ROWS", 256)
    monkeypatch.setattr(benchmarks.baselines, "to_torch", lambda X: sys.modules["torch"].from_numpy(X.get()))
    path = tmp_path / "report.md"
    assert gpu_check.main(["--only", "benchmarks", "--shrink", "10000000", "--report", str(path)]) == 0
    report = path.read_text()
    offsets = [
        report.index(section.__doc__) for section in (*benchmarks.FIRST_SECTIONS, *benchmarks.LAST_SECTIONS)
    ]
    assert offsets == sorted(offsets)
    assert "CPU emulation" in report
    assert "Nothing failed" in report
    assert timed_kernels == {path.stem for path in gpu_check.ROOT.glob("kernels/*.cu")}


def test_timer_warms_up_and_repeats(gpu_check):
    benchmarks, calls = importlib.import_module("gpu_benchmarks"), []
    assert benchmarks.measure_milliseconds(lambda: calls.append(1)) >= 0
    assert len(calls) == 1 + benchmarks.REPEATS


def test_exercise_launches_every_kernel(gpu_check, gpu):
    assert not gpu_check.main(["--exercise"])
    assert {kernel.name for kernel in gpu.launches} == {
        path.stem for path in gpu_check.ROOT.glob("kernels/*.cu")
    }


def test_failed_or_skipped_check_fails_report(gpu_check, monkeypatch, tmp_path):
    assert "kne=histogram" in gpu_check.build_check_commands()["racecheck"]
    commands = {
        "passing": [sys.executable, "-c", "print('3 passed')"],
        "failing": [sys.executable, "-c", "raise SystemExit('a race')"],
        "skipped": [sys.executable, "-c", "print('12 skipped in 0.1s')"],
        "partial": [sys.executable, "-c", "print('1 passed, 2 skipped in 0.1s')"],
        "missing": [str(tmp_path / "no-such-tool")],
    }
    monkeypatch.setattr(gpu_check, "build_check_commands", lambda: commands)
    assert gpu_check.main(["--only", "checks", "--report", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text()
    assert "| passing | passed | 3 passed |" in report
    assert "| partial | passed, but 2 not run |" in report
    assert "a race" in report
    assert "| skipped | not run |" in report
    assert "Failed: failing. Not run: skipped; missing." in report


def test_crashed_benchmark_keeps_earlier_rows(gpu_check, tmp_path):
    def generate_rows():
        yield from [("header",), ("first",)]
        raise MemoryError("out of device memory")

    report = gpu_check.Report(tmp_path / "report.md")
    report.write_table("Title", generate_rows())
    assert report.failures == ["Title"]
    assert "| first |" in report.path.read_text()
    assert "out of device memory" in report.path.read_text()
