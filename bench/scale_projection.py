"""Extrapolate the measured costs of one block to 10^11 rows on a cluster. That size has not been run."""

import math
from typing import NamedTuple

from harness import format_duration

from gpu_sampling.execution.dask.workers import MAX_TASKS

BLOCK_ROWS, N_COLUMNS = 1 << 21, 4  # one partition of a large pool
BLOCK_BYTES = BLOCK_ROWS * N_COLUMNS * 4
PROJECTED_ROWS = 10**11
N_BLOCKS = math.ceil(PROJECTED_ROWS / BLOCK_ROWS)
SCORING_STEP = "storing a model's scores"  # its results go to the client, and are not merged

# Assumed, not measured.
N_MACHINES, N_GPUS = 8, 64
STORAGE_BANDWIDTH, UPLOAD_BANDWIDTH = 5e9, 20e9  # bytes per second, for each machine and each GPU
CLIENT_BANDWIDTH = 1e9
GPU_BANDWIDTH, GPU_THROUGHPUT, GPU_EFFICIENCY = 3e12, 33e12, 0.1  # H100 peaks; the assumed fraction


class StepCosts(NamedTuple):
    name: str
    n_scans: int
    n_fetched_rows: int
    result_bytes: int
    cpu_seconds: float


class BlockCosts(NamedTuple):
    file_bytes: int
    read_seconds: float
    support_vectors: int
    steps: list[StepCosts]


def estimate_gpu_seconds(block):
    """One scan of a block: the upload, then scoring, which is the most expensive scan."""
    multiply_adds = BLOCK_ROWS * block.support_vectors * (N_COLUMNS + 8)  # 8 for the exponential and the sum
    kernel_seconds = max(4 * BLOCK_BYTES / GPU_BANDWIDTH, multiply_adds / GPU_THROUGHPUT) / GPU_EFFICIENCY
    # The ensemble costs about twice as much as its first stage.
    return BLOCK_BYTES / UPLOAD_BANDWIDTH + 2 * kernel_seconds


def print_projection(block, task_seconds):
    print(f"\nMeasured on one block of {BLOCK_ROWS:,} rows ({block.file_bytes / 1e6:.0f} MB) and one core:\n")
    print("| step | scans | rows fetched | result | time, with reading |\n|---|---|---|---|---|")
    for step in block.steps:
        print(
            f"| {step.name} | {step.n_scans} | {step.n_fetched_rows:,} | {step.result_bytes / 1e3:,.0f} kB "
            f"| {format_duration(step.cpu_seconds)} |"
        )
    print(
        f"\nReading the block from Parquet takes {format_duration(block.read_seconds)}, and Dask spends "
        f"{format_duration(task_seconds)} on a task. "
        f"The first stage has {block.support_vectors} support vectors."
    )
    print(
        f"\n**Projection, not a measurement:** {PROJECTED_ROWS:,} rows, {N_BLOCKS:,} blocks, "
        f"{N_GPUS} workers on {N_MACHINES} machines. "
        f"A GPU's {format_duration(estimate_gpu_seconds(block))} for a block "
        "is computed from the assumptions.\n"
    )
    print(
        f"| step | read from storage | sent over the network | {N_GPUS} GPUs | bottleneck "
        f"| {N_GPUS} CPU cores |\n|---|---|---|---|---|---|"
    )
    for step in block.steps:
        print(_format_projection(block, step, task_seconds))


def _format_projection(block, step, task_seconds):
    n_fetches = min(step.n_fetched_rows, N_BLOCKS)  # each may cost one task and one block read
    n_reads = step.n_scans * N_BLOCKS + n_fetches
    read_seconds = n_reads * block.read_seconds
    limits = {
        "storage": n_reads * block.file_bytes / (N_MACHINES * STORAGE_BANDWIDTH),
        "the scheduler": (step.n_scans * MAX_TASKS + n_fetches) * task_seconds,
    }
    if step.name == SCORING_STEP:
        limits["the scheduler"] = N_BLOCKS * task_seconds
        limits["the client"] = N_BLOCKS * step.result_bytes / CLIENT_BANDWIDTH
    cpu_seconds = (n_fetches * block.read_seconds + N_BLOCKS * step.cpu_seconds) / N_GPUS
    # A draw keeps its cell counts on the host, so no GPU speedup is assumed for it.
    gpu_seconds = (read_seconds + step.n_scans * N_BLOCKS * estimate_gpu_seconds(block)) / N_GPUS
    gpu_limits = limits | {"the workers": cpu_seconds if step.name.startswith("`sample`") else gpu_seconds}
    # The paper's grid has about √n cells of 12 bytes, and a task of many blocks may touch them all.
    result_bytes = step.result_bytes + (12 * math.sqrt(PROJECTED_ROWS) if step.name.endswith("2rs") else 0)
    # A reduction tree with a fan-in of 8 sends 8 / 7 results per task.
    sent_bytes = MAX_TASKS * result_bytes * 8 / 7 + step.n_fetched_rows * N_COLUMNS * 4
    if step.name == SCORING_STEP:
        sent_bytes = N_BLOCKS * step.result_bytes
    bottleneck = max(gpu_limits, key=gpu_limits.get)
    return (
        f"| {step.name} | {n_reads * block.file_bytes / 1e12:.1f} TB | {sent_bytes / 1e9:.2f} GB "
        f"| {gpu_limits[bottleneck]:.0f} s | {bottleneck} | {max(cpu_seconds, *limits.values()):.0f} s |"
    )
