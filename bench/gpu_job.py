"""Run the same job with device="cuda" and device="cpu", and compare the results of each step.

    python bench/gpu_job.py ai4i2020.csv --label "Machine failure" --ignore TWF HDF PWF OSF RNF
    python bench/gpu_job.py cover.npz      # its X as an array on the device, and its y as the labels

With --emulate it needs no GPU, and runs the shipped kernels on the CPU. With --compile it also runs the real
CuPy with an empty cache, and reports NVRTC's CPU time. It exits 1 if the jobs disagree.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests" / "kernels")]

import gpu_sampling as gs  # noqa: E402
from gpu_sampling.backends import cpu, load_cuda_backend  # noqa: E402
from gpu_sampling.job.job import get_context  # noqa: E402

N_ROUNDS, ROUND_SIZE, AUDIT_SIZE, N_SUSPECTS = 5, 40, 100, 200

# Rounding may swap rows that nearly tie, or move a row across the edge of a stratum.
MIN_OVERLAP, MAX_DIFFERENCE = 0.9, 1e-3


def load_table(path, label, ignore):
    """Return the pool for the GPU, the pool for the CPU, the labels, and the job's options."""
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return load_cuda_backend().xp.asarray(arrays["X"]), arrays["X"], arrays["y"].ravel(), {}
    from pyarrow import csv

    return path, path, csv.read_csv(path)[label].to_numpy(), {"ignore": [label, *ignore]}


def run_steps(job, X, y, states):
    """Yield each step's name and result.

    The first job appends to `states`, and the second adopts those after each round. Otherwise one swapped
    row would give it different labels and a different audit, and no later step could be compared.
    """
    for round_index in range(N_ROUNDS):
        queried = cpu.to_host(job.pick(ROUND_SIZE))
        job.learn(queried, y[queried])
        states.append(get_context(job).state)
        with get_context(job).store.transaction() as transaction:
            transaction.state = states[round_index]
        yield f"round {round_index + 1}", queried
    yield "suspects", cpu.to_host(job.suspects(N_SUSPECTS))
    audited = cpu.to_host(job.audit(AUDIT_SIZE))
    job.learn(audited, y[audited])
    yield "audit", audited
    yield "estimate", job.estimate()
    for method in ("decision_function", "predict", "in_range"):
        yield method, cpu.to_host(getattr(job.detector, method)(X))


def time_steps(results):
    start = time.perf_counter()
    for name, result in results:
        yield name, result, time.perf_counter() - start
        start = time.perf_counter()


def compare_results(name, actual, expected):
    """Return whether the results of step `name` agree, and a description of the difference."""
    if name == "estimate":
        pairs = {
            field: (getattr(actual, field), getattr(expected, field))
            for field in ("positives", "precision", "recall")
        }
        agrees = all(np.isnan(b.value) or b.low <= a.value <= b.high for a, b in pairs.values())
        return agrees, "; ".join(
            f"{field} {a.value:.4g} and {b.value:.4g}" for field, (a, b) in pairs.items()
        )
    if name == "decision_function":
        difference = np.abs(actual - expected).max()
        return difference <= MAX_DIFFERENCE, f"largest difference {difference:.1e} in {len(actual):,} scores"
    if name in ("predict", "in_range"):
        n_mismatches = np.count_nonzero(actual != expected)
        return n_mismatches <= MAX_DIFFERENCE * len(actual), f"{n_mismatches} of {len(actual):,} differ"
    n_common = len(np.intersect1d(actual, expected))
    return n_common >= MIN_OVERLAP * len(expected), f"{n_common} of {len(expected)} rows the same"


def compare_jobs(gpu_input, cpu_input, y, options):
    """Yield each step's name, whether the jobs agree, the difference, and the GPU's and the CPU's seconds."""
    states, runs = [], []
    for X, device in ((cpu_input, "cpu"), (gpu_input, "cuda")):
        job = gs.Job(X, random_state=0, device=device, **options)
        runs.append(list(time_steps(run_steps(job, X, y, states))))
    for (name, expected, cpu_seconds), (_, actual, gpu_seconds) in zip(*runs, strict=True):
        yield name, *compare_results(name, actual, expected), gpu_seconds, cpu_seconds


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--label")
    parser.add_argument("--ignore", nargs="+", default=[])
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args(arguments)
    emulated = options.emulate or options.compile
    all_agree = True
    with ExitStack() as stack:
        if options.compile:
            os.environ["CUPY_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
            compilations = importlib.import_module("real_cupy").replay.compilations
        if emulated:
            gpu = stack.enter_context(importlib.import_module("emulation").emulate_gpu())
        for name, agrees, details, *seconds in compare_jobs(
            *load_table(options.table, options.label, options.ignore)
        ):
            times = "" if emulated else "; GPU {:.3f} s, CPU {:.3f} s".format(*seconds)
            print(f"{name}: {'agrees' if agrees else 'DIFFERS'}; {details}{times}")
            all_agree &= agrees
    if emulated:
        print("Emulated launches:", dict(Counter(kernel.name for kernel in gpu.launches)))
    if options.compile:
        totals = Counter()
        for call_site, seconds in compilations:
            totals[call_site] += seconds
        print(f"NVRTC: {totals.total():.1f} s for {len(compilations)} programs, for sm_90")
        print(", ".join(f"{call_site} {seconds:.2f}" for call_site, seconds in totals.most_common()))
    return int(not all_agree)


if __name__ == "__main__":
    sys.exit(main())
