"""Verify a result, time it against peer libraries, and report its fraction of the machine's roofline."""

import ctypes
import gc
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

# A fast call is repeated to find its best time. A slow peer runs only once.
SECONDS_PER_CALL, MAX_REPEATS = 0.7, 50

# A child inherits its parent's peak resident size, so it is started from this small wrapper process.
PEAK_MEMORY_WRAPPER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@dataclass
class Case:
    name: str
    function: Callable
    peers: dict[str, Callable]
    check: Callable  # called with the result and the peers' results by name; raises if it is wrong
    bytes_read: float = 0
    multiply_adds: float = 0
    dtype: type = np.float32
    targets: dict[str, float] = field(default_factory=dict)  # the minimum speedup by peer; 1 by default


def measure_call(function):
    """Return the result, the best time in seconds, and the peak bytes that the first call added."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    initial_bytes, times = _read_memory_status("VmRSS"), []
    while sum(times) < SECONDS_PER_CALL and len(times) < MAX_REPEATS:
        result = None
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
        if len(times) == 1:
            peak = _read_memory_status("VmHWM") - initial_bytes
    return result, min(times), peak


def measure_process(*arguments, repeats=1):
    """Run Python with `arguments`. Return the best seconds from start to exit, and peak resident bytes."""
    argv = [sys.executable, "-S", "-c", PEAK_MEMORY_WRAPPER, sys.executable, *map(str, arguments)]
    outcomes = []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.run(argv, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        outcomes.append((time.perf_counter() - start, int(process.stdout)))
    return min(outcomes)


def measure_command(*arguments, repeats=1):
    return measure_process("-m", "gpu_sampling", *arguments, repeats=repeats)


def run_cases(cases):
    print("| case | time | memory | of the roofline | speedup over peers |\n|---|---|---|---|---|")
    for case in cases:
        result, seconds, peak = measure_call(case.function)
        peers = {name: measure_call(peer) for name, peer in case.peers.items()}
        case.check(result, {name: outcome[0] for name, outcome in peers.items()})
        roofline_seconds = max(
            case.bytes_read / measure_bandwidth(), case.multiply_adds / measure_throughput(case.dtype)
        )
        comparison = "; ".join(
            format_speedup(name, peer_seconds / seconds, case.targets.get(name, 1))
            for name, (_, peer_seconds, _) in peers.items()
        )
        efficiency = f"{roofline_seconds / seconds:.0%}" if roofline_seconds > 0.005 * seconds else ""
        print(
            f"| {case.name} | {format_duration(seconds)} | {peak / 1e6:.0f} MB "
            f"| {efficiency} | {comparison} |",
            flush=True,
        )


def format_speedup(peer, speedup, target):
    n_decimals = 0 if speedup >= 20 else 1 if speedup >= 2 else 2
    text = f"{peer} {speedup:.{n_decimals}f}×"
    return text if speedup >= target else f"**{text} (target {target:g}×)**"


def format_duration(seconds):
    if seconds >= 1:
        return f"{seconds:.2f} s"
    n_decimals = 0 if seconds >= 0.01 else 2
    return f"{seconds * 1e3:.{n_decimals}f} ms"


@cache
def measure_bandwidth():
    """Return the bytes per second that all cores read from memory."""
    n_cores = len(os.sched_getaffinity(0))
    chunks = np.ones((n_cores, 10**8 // n_cores), np.float32)
    with ThreadPoolExecutor(n_cores) as threads:
        return chunks.nbytes / measure_call(lambda: list(threads.map(np.max, chunks)))[1]


@cache
def measure_throughput(dtype):
    """Return the multiply-adds per second of a large matrix product."""
    matrix = np.ones((2048, 2048), dtype)
    return 2048**3 / measure_call(lambda: matrix @ matrix)[1]


def describe_machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    blas = next(library for library in threadpool_info() if library["user_api"] == "blas")
    return (
        f"{processor[1] if processor else platform.machine()}, {len(os.sched_getaffinity(0))} cores; "
        f"NumPy {np.__version__} with {blas['internal_api']} ({blas.get('architecture')} kernels); "
        f"limits measured: {measure_bandwidth() / 1e9:.0f} GB/s read, "
        f"{measure_throughput(np.float32) / 1e9:.0f} G float32 multiply-adds/s."
    )


def _read_memory_status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
