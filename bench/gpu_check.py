"""Run the parity tests, sanitizers and benchmarks on a real GPU, and write a report.

    python bench/gpu_check.py

It runs from a bare checkout with CuPy, NumPy, SciPy, scikit-learn and pytest, and uses pyarrow, PyTorch and
cuML if installed. It exits 1 if anything fails or is not run. A missed target is only reported.
"""

import argparse
import importlib.metadata
import importlib.util
import math
import os
import re
import shutil
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests" / "kernels")]

from gpu_sampling.backends import load_cuda_backend  # noqa: E402
from gpu_sampling.utils.errors import DeviceError  # noqa: E402

# The checks run in parallel, between the benchmarks. No benchmark starts after the total timeout.
CHECK_TIMEOUT_SECONDS, TOTAL_TIMEOUT_SECONDS = 240, 490

# The full sizes need about this much free memory, most of it for the baselines.
FULL_SIZE_BYTES = 64e9


class Report:
    """A Markdown report, flushed line by line so that earlier results survive a crash."""

    def __init__(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self.path, self.failures, self.not_run = path, [], []

    def write(self, line):
        print(line, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def write_table(self, title, rows, deadline=math.inf):
        self.write(f"\n## {title}\n")
        if time.monotonic() > deadline:
            return self.record_skip(title, "the total timeout expired")
        try:
            for index, row in enumerate(rows):
                self.write(f"| {' | '.join(row)} |")
                if index == 0:
                    self.write("| --- " * len(row) + "|")
                if time.monotonic() > deadline:
                    return self.record_skip(f"the rest of {title}", "the total timeout expired")
        except ModuleNotFoundError as error:
            self.record_skip(title, str(error))
        except Exception:
            self.record_failure(title, traceback.format_exc())

    def record_skip(self, title, reason):
        self.not_run.append(title)
        self.write(f"\nNOT RUN: {title}: {reason}")

    def record_failure(self, title, details):
        self.failures.append(title)
        self.write(f"\nFAILED: {title}\n\n```\n{details.strip()[-6000:]}\n```")


def describe_environment():
    runtime = load_cuda_backend().xp.cuda.runtime
    properties = runtime.getDeviceProperties(runtime.getDevice())
    yield "item", "value"
    yield "GPU", f"{properties['name'].decode()}, sm_{properties['major']}{properties['minor']}"
    yield "memory", "{:.0f} GB free of {:.0f}".format(*(n_bytes / 1e9 for n_bytes in runtime.memGetInfo()))
    yield "driver, runtime", f"{runtime.driverGetVersion()}, {runtime.runtimeGetVersion()}"
    installed = importlib.metadata.packages_distributions()
    for module in ("cupy", "numpy", "sklearn", "torch", "cuml"):
        versions = [f"{name} {importlib.metadata.version(name)}" for name in set(installed.get(module, ()))]
        yield module, ", ".join(versions) or "not installed"


def build_check_commands():
    markers = "gpu or cuml" if importlib.util.find_spec("cuml") else "gpu"
    parity_command = [sys.executable, "-m", "pytest", "-m", markers, "-q", "--tb=short", "-rfEs"]
    # Compilation dominates a first run, so each of the slowest files runs in a separate process.
    slow_files = {
        name: f"tests/kernels/test_{name}.py" for name in ("end_to_end", "input_types", "model_kernels")
    }
    kernel_filters = [
        argument for path in ROOT.glob("kernels/*.cu") for argument in ("--kernel-name", f"kne={path.stem}")
    ]
    return {
        **{f"parity: {name.replace('_', ' ')}": [*parity_command, path] for name, path in slow_files.items()},
        "parity: other files": [
            *parity_command,
            "tests/kernels",
            *(f"--ignore={path}" for path in slow_files.values()),
        ],
        "memcheck": build_sanitizer_command("memcheck"),
        "racecheck": build_sanitizer_command("racecheck", *kernel_filters),
        "synccheck": build_sanitizer_command("synccheck", *kernel_filters),
    }


def build_sanitizer_command(tool, *options):
    search_path = f"{os.environ.get('PATH', '')}{os.pathsep}/usr/local/cuda/bin"
    program = shutil.which("compute-sanitizer", path=search_path) or "compute-sanitizer"
    # CuPy provokes and handles API errors when it queries device attributes.
    common_options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    # The default timeout is 10 s, which cold imports on a busy machine can exceed before CUDA starts.
    common_options += ["--launch-timeout", str(CHECK_TIMEOUT_SECONDS)]
    return [program, *common_options, *options, sys.executable, str(Path(__file__).resolve()), "--exercise"]


def run_command(command):
    """Return the command's result and its output."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # The processes run in parallel, so spinning OpenMP threads would compete for cores.
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    try:
        process = subprocess.run(command, cwd=ROOT, env=environment, timeout=CHECK_TIMEOUT_SECONDS, **streams)
    except subprocess.TimeoutExpired as error:
        return (
            "FAILED",
            f"{(error.output or b'').decode(errors='replace')}\nTimed out after {CHECK_TIMEOUT_SECONDS} s.",
        )
    except OSError as error:
        return "not run", str(error)
    output = process.stdout.decode(errors="replace")
    return classify_exit(process.returncode, get_last_line(output)), output


def classify_exit(exit_code, summary):
    """pytest succeeds when it skips every test, and exits 5 when it finds none."""
    if exit_code == 5 or (exit_code == 0 and "skipped" in summary and "passed" not in summary):
        return "not run"
    if exit_code:
        return "FAILED"
    if skipped := re.search(r"(\d+) skipped", summary):
        return f"passed, but {skipped[1]} not run"
    return "passed"


def get_last_line(output):
    return output.strip().rpartition("\n")[2].strip("= ")


def run_checks(report, commands):
    with ThreadPoolExecutor(len(commands)) as executor:
        results = dict(zip(commands, executor.map(run_command, commands.values()), strict=True))
    rows = [(name, result, get_last_line(output)) for name, (result, output) in results.items()]
    report.write_table("Checks", [("check", "result", "last line"), *rows])
    for name, (result, output) in results.items():
        if result == "FAILED":
            report.record_failure(name, output)
        elif result == "not run":
            report.record_skip(name, "\n".join(output.strip().splitlines()[-10:]))


def exercise_every_kernel():
    """Launch every kernel for compute-sanitizer. No memory pool is used, so bounds are per array."""
    from kernel_cases import CASE_BY_KERNEL

    cuda = load_cuda_backend()
    cuda.xp.cuda.set_allocator(None)
    for check, *arguments in CASE_BY_KERNEL.values():
        check(cuda, *arguments)


def run_benchmarks(report, sections, row_divisor, deadline):
    for section in sections:
        report.write_table(section.__doc__, section(row_divisor), deadline)


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--report", type=Path, default=ROOT / "bench" / "out" / "gpu_report.md")
    parser.add_argument("--only", choices=("checks", "benchmarks"))
    parser.add_argument("--shrink", type=int, help="divide the rows by this (default: to fit device memory)")
    parser.add_argument("--exercise", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse_arguments(arguments)
    start_time = time.monotonic()
    try:
        runtime = load_cuda_backend().xp.cuda.runtime
    except DeviceError as error:
        sys.exit(str(error))
    if options.exercise:
        return exercise_every_kernel()
    report = Report(options.report)
    report.write("# GPU check")
    report.write_table("Machine", describe_environment())
    import gpu_benchmarks

    first_sections, last_sections = (
        ((), ())
        if options.only == "checks"
        else (gpu_benchmarks.FIRST_SECTIONS, gpu_benchmarks.LAST_SECTIONS)
    )
    free_bytes = runtime.memGetInfo()[0]
    row_divisor = options.shrink or 2 ** max(0, math.ceil(math.log2(FULL_SIZE_BYTES / free_bytes)))
    run_benchmarks(report, first_sections, row_divisor, start_time + TOTAL_TIMEOUT_SECONDS)
    if options.only != "benchmarks":
        gpu_benchmarks.baselines.free_cached_memory()
        run_checks(report, build_check_commands())
    run_benchmarks(report, last_sections, row_divisor, start_time + TOTAL_TIMEOUT_SECONDS)
    outcome = f"Failed: {'; '.join(report.failures)}." if report.failures else "Nothing failed."
    if report.not_run:
        outcome += f" Not run: {'; '.join(report.not_run)}."
    report.write(f"\n{outcome} Took {time.monotonic() - start_time:.0f} s.")
    return int(bool(report.failures or report.not_run))


if __name__ == "__main__":
    sys.exit(main())
