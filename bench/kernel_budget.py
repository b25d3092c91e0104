"""Estimate the kernels' cost from their machine code. It needs no GPU, and measures nothing.

    python bench/kernel_budget.py            # the tables that docs/method/kernels.md explains
    python bench/kernel_budget.py --listing draw_filter    # the instructions that were counted

It needs g++ and the test extra. The real launch code specialises each kernel, under the emulation.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cuda.pathfinder import find_nvidia_binary_utility

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests" / "kernels")]

import emulation  # noqa: E402
import kernel_cases as cases  # noqa: E402
from nvrtc_build import compile_kernel  # noqa: E402

from gpu_sampling.backends import cpu, load_cuda_backend  # noqa: E402
from gpu_sampling.backends.types import N_BINS  # noqa: E402
from gpu_sampling.execution.feature_batch import FeatureBatch  # noqa: E402
from gpu_sampling.models.feature_weights import KERNEL  # noqa: E402
from gpu_sampling.preprocessing.scaling import RobustScaler  # noqa: E402
from gpu_sampling.sampling.samples import sample  # noqa: E402


class Gpu(NamedTuple):
    name: str
    architecture: int
    cycles_per_second: float  # summed over all multiprocessors, at the boost clock
    bytes_per_second: float  # 90% of the data sheet's memory bandwidth
    doubles_per_cycle: int


GPUS = [Gpu("H100 SXM", 90, 132 * 1.98e9, 3.0e12, 64), Gpu("RTX 4090", 89, 128 * 2.52e9, 0.9e12, 2)]

# The slow end of each range assumes this utilisation of a multiprocessor's busiest unit.
MIN_UTILIZATION = 0.8

# Each execution unit's opcodes and throughput per cycle. The issue rate is 128 instructions per cycle.
UNITS = {
    "integer unit": (r"IADD|LOP|SHF\b|LEA|[IF]SETP|V?[IF]MNMX|F?SEL|PRMT|I2FP|FCHK", 64),
    "special unit": (r"MUFU|F2[IF]|I2F\b|FRND|POPC|FLO", 16),
    "load unit": (r"LD[GS]|ST[GS]|ATOM|RED|SHFL", 32),
}

# A block that contains one of these opcodes is skipped for nearly every row.
COLD_PATH_PATTERN = re.compile(r"CALL|ATOMG|ATOM\.|REDG?\.|ATOMS\.CAS")


class Step(NamedTuple):
    """One kernel of a workload. Its inner loop is the one with the most `marker` instructions."""

    kernel: str
    row_bytes: int  # read and written in device memory
    marker: str
    markers_per_row: float
    rows_per_thread: float = np.inf  # instructions outside the loop are amortised over these
    outer_iterations: tuple = ()  # per row, of each enclosing loop, innermost first; default once per thread
    random_access_cycles: float = 0  # extra load-unit cycles per warp of 32 rows


class Workload(NamedTuple):
    title: str
    n_rows: int
    target_ms: float | None
    run: Callable  # takes the CUDA backend, and launches the kernels on a few rows
    steps: list[Step]


def make_sampling_run(method):
    X = cases.make_rows(9000, 4, np.float32)
    X[:, 0] = np.exp(X[:, 0])  # a skewed column costs the adaptive grid more, and most tables have one
    return lambda cuda: sample(cuda.xp.asarray(X), 9, method, random_state=0)


def scan_first_stage(cuda):
    X = cases.make_rows(100, 4, np.float32)
    scaling = RobustScaler.fit(FeatureBatch(X))
    model = KERNEL.make_function(scaling.transform(X, cpu), np.ones(100), 0.0)
    cuda.filter_scores(model.score_raw_rows(cuda.xp.asarray(X), cuda, scaling.get_parameters(X)), 0.0, 1.0)


def make_device_rows(cuda, n_columns=16, dtype=np.float32):
    return cuda.xp.asarray(cases.make_rows(9, n_columns, dtype))


def score_wide_rows(cuda):
    cuda.compute_rbf_scores(
        make_device_rows(cuda, 128),
        cases.make_rbf_model(400, 128, np.float32),
        cases.make_unit_scaling(128, np.float32),
    )


def count_score_bins(cuda):
    bins = cuda.look_up_score_bins(make_device_rows(cuda, 1)[:, 0], np.arange(N_BINS, dtype=np.uint16))
    cuda.count_keys_by_histogram(bins, N_BINS)


WORKLOADS = [
    Workload(
        "adaptive sample, 10^9 × 4",
        10**9,
        25,
        make_sampling_run("adaptive"),
        [
            Step("lattice_keys", 24, r"MUFU\.RCP", 4, 1),
            Step("hash_counts", 8, r"LDG\.E\.64", 1, random_access_cycles=10),
            Step("draw_filter", 8, r"LDG\.E\.64", 1, random_access_cycles=16),
        ],
    ),
    Workload(
        "a round's scan, 10^9 × 4, 100 support vectors",
        10**9,
        40,
        scan_first_stage,
        # The filter's second launch reads only the few spans that have a selected row.
        [Step("rbf_narrow", 20, r"MUFU\.EX2", 100, 8), Step("score_filter", 4, "LDG", 1)],
    ),
    Workload(
        "2RS, 10^9 × 4",
        10**9,
        15,
        make_sampling_run("2rs"),
        [
            Step("column_bounds", 16, r"LDG\.E\.128", 1),
            Step("box_keys", 18, r"F2I", 4, 4),
            Step("histogram", 2, r"LDG\.E\.128", 1 / 8, random_access_cycles=3),
            Step("draw_filter", 2, r"LDG\.E\.U16", 1, random_access_cycles=8),
        ],
    ),
    Workload(
        "RBF scores, 10^8 × 16, 400 vectors",
        10**8,
        30,
        lambda cuda: cuda.compute_rbf_scores(
            make_device_rows(cuda), cases.make_rbf_model(400, 16, np.float32)
        ),
        [Step("rbf_narrow", 68, r"MUFU\.EX2", 400, 4)],
    ),
    Workload(
        "an EM iteration, 10^8 × 16, K = 4",
        10**8,
        8,
        lambda cuda: cuda.compute_expected_moments(
            make_device_rows(cuda), cases.make_gaussians(4, 16, False), None
        ),
        [Step("moments_fused", 64, "BAR", 4, 32)],
    ),
    Workload(
        "forest scores, 10^8 × 16, 100 trees of depth 8",
        10**8,
        None,
        lambda cuda: cuda.compute_forest_scores(make_device_rows(cuda), cases.make_trees(2, 3, 16)),
        [Step("forest", 68, r"LDS", 800, 1, outer_iterations=(100,), random_access_cycles=800 * 4)],
    ),
    Workload(
        "linear scores, 10^8 × 16",
        10**8,
        None,
        lambda cuda: cuda.compute_linear_scores(make_device_rows(cuda), np.ones(16)),
        [Step("linear_scores", 68, "FFMA", 16, 1)],  # 4 lanes share 4 rows
    ),
    Workload(
        "row hashes, 10^8 × 16",
        10**8,
        None,
        lambda cuda: cuda.hash_rows(make_device_rows(cuda)),
        [Step("row_hashes", 72, "F2F", 16, 1)],
    ),
    Workload(
        "a histogram of 10^9 stored scores",
        10**9,
        None,
        count_score_bins,
        [
            Step("score_bins", 6, "STG", 1, 1, random_access_cycles=8),
            Step("histogram", 2, r"LDG\.E\.128", 1 / 8, random_access_cycles=3),
        ],
    ),
    Workload(
        "log densities, 10^8 × 16, K = 16",
        10**8,
        None,
        lambda cuda: cuda.compute_log_densities(make_device_rows(cuda), cases.make_gaussians(16, 16, False)),
        [Step("densities_narrow", 128, "STG", 16, 1)],
    ),
    Workload(
        "diagonal log densities, 10^7 × 128, K = 16",
        10**7,
        None,
        lambda cuda: cuda.compute_log_densities(
            make_device_rows(cuda, 128), cases.make_gaussians(16, 128, True)
        ),
        [Step("densities_diagonal", 576, "STG", 16 * 32, 4 / 32)],  # 32 lanes share 4 rows
    ),
    Workload(
        "wide RBF scores, 10^7 × 128 raw, 400 vectors",
        10**7,
        None,
        score_wide_rows,
        [
            Step("softsign_scaling", 1024, r"MUFU\.RCP", 128),
            Step("rbf_wide", 516, r"LDS\.128", 7 * 128 * 4, 1, (7 * 8, 7)),  # 7 panels of 8 chunks
        ],
    ),
    Workload(
        "a wide EM iteration, 4×10^6 × 128, K = 4",
        4 * 10**6,
        None,
        lambda cuda: cuda.compute_expected_moments(
            make_device_rows(cuda, 128), cases.make_gaussians(4, 128, False), None
        ),
        [
            # A component has a panel of 4 chunks and one of 8.
            Step("densities_wide", 512 + 4 * 516, r"LDS\.128", 4 * 192 * 4, 1, (4 * 12, 4 * 2, 4)),
            # An overestimate, because every unrolled version of each loop is counted.
            Step("responsibilities", 36, "STG", 4, 1),
            # Each component has its own whitened rows, and each value takes two loads.
            Step("moments_diagonal", 4 * 516, "LDG", 4 * 128 * 2),
            # A component has 3 tiles of 256 threads, which take 16 rows at a time, and flush every 2,048.
            Step(
                "moments_outer",
                4 * 516,
                "FFMA",
                4 * 3 * 64 * 64,
                outer_iterations=(4 * 3 * 256 / 16, 4 * 3 * 256 / 2048),
            ),
        ],
    ),
    Workload(
        "cells of sorted keys, 10^9 of 8 bytes, without the sort",
        10**9,
        None,
        lambda cuda: cuda.count_keys_by_sorting(cuda.xp.asarray(cases.make_keys(99, 1 << 64))),
        [Step("bucket_ends", 16, r"LDG\.E\.64", 4)],  # it runs twice
    ),
]


class Instruction(NamedTuple):
    text: str
    operation: str
    target: int | None  # of a branch, as an index into the instruction list


def disassemble_kernel(cubin):
    """The kernel's own instructions, without those of the functions that it calls."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        tool = find_nvidia_binary_utility("nvdisasm")
        listing = subprocess.run([tool, "-c", file.name], capture_output=True, text=True, check=True).stdout
    texts, labels = [], {}
    for label, text in re.findall(r"^(\S+):$|^\s+/\*\w+\*/\s+(.*?) ?;", listing, re.MULTILINE):
        if label.startswith("$"):
            break
        if label:
            labels[label] = len(texts)
        elif text != "NOP":
            texts.append(text)
    jumps = (re.search(r"BRA.*`\((.*)\)", text) for text in texts)
    return [
        Instruction(text, re.sub(r"^@\S+ ", "", text).split()[0], jump and labels[jump[1]])
        for text, jump in zip(texts, jumps, strict=True)
    ]


def split_hot_path(code, marker):
    """Return the hot instructions of the inner loop, of each enclosing loop, and of the rest."""
    marked = {i for i, instruction in enumerate(code) if re.match(marker, instruction.operation)}
    hot = set(range(len(code)))
    for i, instruction in enumerate(code):
        skipped = range(i + 1, instruction.target or 0)
        if marked.isdisjoint(skipped) and any(COLD_PATH_PATTERN.match(code[j].operation) for j in skipped):
            hot -= set(skipped)
    loops = [
        range(instruction.target, i + 1)
        for i, instruction in enumerate(code)
        if instruction.target and instruction.target < i
    ]
    innermost = (min((loop for loop in loops if i in loop), key=len, default=None) for i in sorted(marked))
    inner = Counter(innermost).most_common(1)[0][0] or range(len(code))
    nested = [
        inner,
        *sorted((loop for loop in loops if inner[0] in loop and len(loop) > len(inner)), key=len),
    ]
    parts = []
    for loop in (*nested, range(len(code))):
        parts.append([code[i] for i in loop if i in hot])
        hot -= set(loop)
    return parts


def count_cycles(instructions, gpu):
    """Return the multiprocessor cycles, by unit, for one thread to run `instructions`."""
    cycles = Counter(issue=len(instructions) / 128)
    for instruction in instructions:
        for unit, (pattern, rate) in (
            UNITS | {"float64": (r"D(ADD|MUL|FMA|SETP)|F2F\.\S*F64", gpu.doubles_per_cycle)}
        ).items():
            if re.match(pattern, instruction.operation):
                cycles[unit] += (2 if ".128" in instruction.operation else 1) / rate
    return cycles


class Cost(NamedTuple):
    registers: int
    spilled_bytes: int
    inner_loop: int
    instructions_per_row: float
    limit: str
    seconds_per_row: np.ndarray  # at full utilisation, and at MIN_UTILIZATION


def estimate_cost(step, raw_kernel, gpu):
    compiled = compile_kernel(raw_kernel, gpu.architecture)
    inner, *outer = split_hot_path(disassemble_kernel(compiled.cubin), step.marker)
    iterations = step.markers_per_row / sum(
        bool(re.match(step.marker, instruction.operation)) for instruction in inner
    )
    cycles = Counter({"load unit": step.random_access_cycles / 32})
    for part, repeats in zip_longest(
        (inner, *outer), (iterations, *step.outer_iterations), fillvalue=1 / step.rows_per_thread
    ):
        cycles.update({unit: repeats * count for unit, count in count_cycles(part, gpu).items()})
    unit, max_cycles = cycles.most_common(1)[0]
    compute_seconds = max_cycles / gpu.cycles_per_second
    memory_seconds = step.row_bytes / gpu.bytes_per_second
    return Cost(
        registers=compiled.registers,
        spilled_bytes=compiled.local_bytes,
        inner_loop=len(inner),
        instructions_per_row=128 * cycles["issue"],
        limit=unit if compute_seconds / MIN_UTILIZATION > memory_seconds else "memory",
        seconds_per_row=np.maximum([compute_seconds, compute_seconds / MIN_UTILIZATION], memory_seconds),
    )


def collect_launches(workload):
    with emulation.emulate_gpu() as gpu:
        workload.run(load_cuda_backend())
        return {kernel.name: kernel for kernel in gpu.launches}


def format_milliseconds(seconds):
    return " to ".join(dict.fromkeys(f"{1000 * duration:.1f}" for duration in seconds))


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def build_report():
    totals, details = [], {gpu: [] for gpu in GPUS}
    for workload in WORKLOADS:
        kernels, times = collect_launches(workload), []
        for gpu in GPUS:
            costs = [estimate_cost(step, kernels[step.kernel], gpu) for step in workload.steps]
            times.append(format_milliseconds(workload.n_rows * sum(cost.seconds_per_row for cost in costs)))
            details[gpu] += [
                (
                    workload.title.split(",")[0],
                    f"`{step.kernel}`",
                    *cost[:3],
                    f"{cost.instructions_per_row:.0f}",
                    step.row_bytes,
                    cost.limit,
                    format_milliseconds(workload.n_rows * cost.seconds_per_row),
                )
                for step, cost in zip(workload.steps, costs, strict=True)
            ]
        totals.append([workload.title, workload.target_ms or "none", *times])
    columns = ["workload", "kernel", "registers", "spilled bytes", "inner loop", "instructions per row"]
    columns += ["bytes per row", "limited by", "computed ms"]
    return "\n".join(
        [
            format_table(
                ["workload", "H100 target, ms", *(f"{gpu.name}, computed ms" for gpu in GPUS)], totals
            ),
            *(
                f"### {gpu.name} (sm_{gpu.architecture})\n\n{format_table(columns, details[gpu])}"
                for gpu in GPUS
            ),
        ]
    )


def print_listings(name):
    for workload in WORKLOADS:
        for step in (step for step in workload.steps if step.kernel == name):
            code = disassemble_kernel(
                compile_kernel(collect_launches(workload)[name], GPUS[0].architecture).cubin
            )
            parts = split_hot_path(code, step.marker)
            titles = "inner loop", *["outer loop"] * (len(parts) - 2), "outside the loops"
            for title, part in zip(titles, parts, strict=True):
                print(
                    f"\n{workload.title}: {title}", *(instruction.text for instruction in part), sep="\n    "
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--listing", metavar="KERNEL")
    args = parser.parse_args()
    if args.listing:
        print_listings(args.listing)
    else:
        print(build_report(), end="")
