"""Pools larger than memory: peak memory and time at two sizes, two workers against one, and a projection.

Prints Markdown tables, and exits 1 if a target is missed. It needs about 10 GB of disk.
"""

import argparse
import csv
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import describe_machine, format_duration, measure_command
from scale_projection import (
    BLOCK_ROWS,
    N_COLUMNS,
    PROJECTED_ROWS,
    SCORING_STEP,
    BlockCosts,
    StepCosts,
    print_projection,
)
from speed_commands import start_cluster

import gpu_sampling as gs
from gpu_sampling.evaluation.score_store import ScoreStore
from gpu_sampling.execution import Pool, open_pool
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.job.job import get_context
from gpu_sampling.models.mixture.em import run_em
from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.preprocessing.scaling import RobustScaler, select_reference_rows
from gpu_sampling.query_strategies.candidate_set import CandidateRule
from gpu_sampling.sampling import box
from gpu_sampling.sampling.adaptive import AdaptiveGrid
from gpu_sampling.sampling.draw import draw_two_stage_sample
from gpu_sampling.utils.randomness import make_stream

N_SHARDS = 40  # in the large pool; the small pool is the first tenth of them
COLUMN_NAMES = [f"x{j}" for j in range(N_COLUMNS)]
MAX_BYTES, MAX_GROWTH, MIN_SPEEDUP = 1e9, 11, 1.7

missed_targets = []


def check_target(text, is_met):
    if not is_met:
        missed_targets.append(text)
    return text if is_met else f"**{text} (missed)**"


def is_rare(first_column):
    return np.abs(first_column) > 2.5


def write_pools(directory, n_rows):
    small, large = directory / "small", directory / "large"
    small.mkdir()
    large.mkdir()
    for shard in range(N_SHARDS):
        columns = np.random.default_rng(shard).standard_normal((N_COLUMNS, n_rows // N_SHARDS), np.float32)
        path = large / f"part-{shard}.parquet"
        pq.write_table(pa.table(list(columns), COLUMN_NAMES), path, use_dictionary=False)
        if shard < N_SHARDS // 10:
            os.link(path, small / path.name)
    return small, large


def label_sheet(job_directory, pattern="*1*.csv"):
    (sheet,) = job_directory.glob(pattern)
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with sheet.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"label": int(is_rare(float(row["x0"])))} for row in rows)
    return sheet


def run_commands(pool, detector):
    """Return each step's seconds and peak bytes, from process start to exit."""
    job_directory, output = pool.with_suffix(".job"), pool.with_suffix(".out.parquet")
    steps = {}
    for method in ("adaptive", "2rs"):
        steps[f"`sample -n 1000 --method {method}`"] = measure_command(
            "sample", pool, "-n", 1000, "--method", method, "--seed", 0, "-o", output
        )
        assert len(set(pq.read_table(output)["row"].to_pylist())) == 1000
    steps["first `pick`"] = measure_command(
        "pick", pool, "--job", job_directory, "--seed", 0, "--format", "csv"
    )
    measurements = [
        measure_command("learn", label_sheet(job_directory), "--job", job_directory),
        measure_command("pick", "--job", job_directory),
    ]
    steps["a round: `learn`, `pick`"] = (
        sum(measurement[0] for measurement in measurements),
        max(measurement[1] for measurement in measurements),
    )
    steps["`pick --audit`"] = measure_command("pick", "--job", job_directory, "--audit", "--format", "csv")
    measure_command("learn", label_sheet(job_directory, "*audit*.csv"), "--job", job_directory)
    steps["`report`"] = measure_command("report", "--job", job_directory)
    steps["`score -o scores.parquet`"] = measure_command("score", detector, pool, "-o", output)
    check_scores(output, pool, detector)
    output.unlink()
    return steps


def check_scores(path, pool, detector):
    scores = pq.ParquetFile(path)
    last = scores.read_row_group(scores.num_row_groups - 1).to_pandas()
    n_rows = open_input(pool).table.n_rows
    assert scores.metadata.num_rows == n_rows
    assert last["row"].iloc[-1] == n_rows - 1
    np.testing.assert_allclose(
        last["score"], gs.load(detector).decision_function(last[COLUMN_NAMES]), atol=1e-4
    )


def benchmark_commands(small, large, detector, n_rows):
    baseline, results = run_commands(small, detector), run_commands(large, detector)
    print(f"| command | {n_rows // 10:,} rows | peak | {n_rows:,} rows | peak | growth in time |")
    print("|---|---|---|---|---|---|")
    for name, (seconds, peak) in results.items():
        growth = seconds / baseline[name][0]
        print(
            f"| {name} | {format_duration(baseline[name][0])} | {baseline[name][1] / 1e6:.0f} MB "
            f"| {format_duration(seconds)} | {check_target(f'{peak / 1e6:.0f} MB', peak < MAX_BYTES)} "
            f"| {check_target(f'{growth:.1f}×', growth <= MAX_GROWTH)} |",
            flush=True,
        )


def train_job(data):
    """Return a job with 200 labels."""
    job = gs.Job(data, random_state=0)
    for _ in range(5):
        rows = job.pick(40)
        job.learn(rows, is_rare(get_context(job).statistics.get_values(rows)[:, 0]))
    return job


def measure_best_seconds(function, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def benchmark_workers(small, large, detector):
    """Print the speedup of two workers over one. Return Dask's overhead per task in seconds."""
    loaded = gs.load(detector)
    pools = [
        loaded.open_rows(files)[1]
        for files in (small / "part-0.parquet", sorted(large.iterdir())[: N_SHARDS // 2])
    ]
    scan_seconds, counts = [], set()

    def count_flagged(pool):
        return pool.reduce_blocks(lambda block: int((loaded.scorer.score_block(block) > 0).sum()), sum)

    for n_workers in (1, 2):
        with start_cluster(n_workers) as cluster, gs.connected(cluster):
            count_flagged(pools[0])  # warm-up: the workers import the library
            scan_seconds.append(measure_best_seconds(lambda: counts.add(count_flagged(pools[1])), 2))
            if n_workers == 2:
                task_seconds = measure_task_overhead(small.parent)
    assert len(counts) == 1
    speedup = scan_seconds[0] / scan_seconds[1]
    print("\n| single-threaded workers | one | two | speed-up |\n|---|---|---|---|")
    print(
        f"| scoring {pools[1].n_rows:,} rows | {' | '.join(map(format_duration, scan_seconds))} "
        f"| {check_target(f'{speedup:.2f}×', speedup >= MIN_SPEEDUP)} |"
    )
    return task_seconds


def measure_task_overhead(directory, n_tasks=500):
    """Time a scan of files so small that reading them is negligible."""
    directory = directory / "tiny"
    directory.mkdir()
    for i in range(n_tasks):
        np.save(directory / f"{i}.npy", np.full((2, N_COLUMNS), i % 7 + 0.5))
    pool = open_pool(open_input(directory).source)
    with mock.patch.dict(os.environ, GPU_SAMPLING_BLOCK_VALUES="1"):
        return measure_best_seconds(lambda: pool.reduce_blocks(lambda block: 1, sum), 2) / n_tasks


@contextmanager
def count_scans(source):
    """Count the scans of `source`, the rows fetched by index, and the bytes of the scans' results."""
    counts = Counter()
    map_blocks, reduce_blocks, take_rows = Pool.map_blocks, Pool.reduce_blocks, Pool.take_rows

    def map_and_count(pool, function):
        results = list(map_blocks(pool, function))
        if pool is source:
            counts.update(scans=1, result_bytes=len(pickle.dumps(results)))
        return iter(results)

    def reduce_and_count(pool, function, merge):
        earlier_bytes, result = counts["result_bytes"], reduce_blocks(pool, function, merge)
        counts["result_bytes"] = earlier_bytes + len(pickle.dumps(result))  # a worker merges before it sends
        return result

    def take_and_count(pool, rows):
        if pool is source:
            counts.update(fetched=len(rows))
        return take_rows(pool, rows)

    with mock.patch.multiple(
        Pool, map_blocks=map_and_count, reduce_blocks=reduce_and_count, take_rows=take_and_count
    ):
        yield counts


def draw_on_projected_grid(pool, method):
    """A larger pool has a finer grid and costlier cell counts, so use the grid of the projected pool."""
    if method == "2rs":
        with mock.patch.object(
            box, "compute_divisions", return_value=box.compute_divisions(PROJECTED_ROWS, N_COLUMNS)
        ):
            grid = box.BoxGrid.fit(pool)
    else:
        reference = pool.take_rows(select_reference_rows(pool)).dense
        grid = AdaptiveGrid.fit(reference, RobustScaler.fit(FeatureBatch(reference)), PROJECTED_ROWS)
    draw_two_stage_sample(pool, grid, 1000, make_stream(0, "bench"), np.zeros(0, np.int64))


def measure_block(directory):
    """Measure each step on one core, with one block of Parquet as the entire pool."""
    X = np.random.default_rng(0).standard_normal((BLOCK_ROWS, N_COLUMNS), np.float32)
    path = directory / "block.parquet"
    pq.write_table(pa.table(list(X.T), COLUMN_NAMES), path, use_dictionary=False)
    job = train_job(path)
    mixture = gs.GaussianMixture(4, random_state=0).fit(X[:10_000]).mixture_
    job.detector.save(directory / "detector.npz")
    pool = get_context(job).pool
    support_vectors = len(job.detector.scorer.first_stage.model.support)

    statistics, scorer = get_context(job).statistics, job.detector.scorer
    steps = {
        "`sample`, adaptive": lambda: draw_on_projected_grid(pool, "adaptive"),
        "`sample`, 2rs": lambda: draw_on_projected_grid(pool, "2rs"),
        SCORING_STEP: lambda: ScoreStore(pool).get_or_compute(scorer, job.parts),
        "a candidate set": lambda: pool.take_rows(CandidateRule(scorer.first_stage, 0).draw_rows(statistics)),
        "an EM iteration": lambda: run_em(pool, mixture, reg_covar=1e-6, max_iter=1, tol=0),
    }
    with mock.patch.dict(os.environ, GPU_SAMPLING_THREADS="1"):
        read_seconds = measure_best_seconds(lambda: pool.reduce_blocks(lambda block: 0, sum), 5)
        step_costs = [measure_step(name, step, pool) for name, step in steps.items()]
        return BlockCosts(path.stat().st_size, read_seconds, support_vectors, step_costs)


def measure_step(name, step, pool):
    with count_scans(pool) as counts:
        step()
    return StepCosts(
        name, counts["scans"], counts["fetched"], counts["result_bytes"], measure_best_seconds(step, 3)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=2e8, help="of the large pool (default: 2e8)")
    parser.add_argument("--folder", help="where to write the pools (default: the temporary directory)")
    args = parser.parse_args()
    n_rows = int(args.rows)
    directory = Path(tempfile.mkdtemp(prefix="gpu-sampling-scale-", dir=args.folder))
    try:
        print(f"{describe_machine()}\n")
        block = measure_block(directory)
        detector = directory / "detector.npz"
        small, large = write_pools(directory, n_rows)
        benchmark_commands(small, large, detector, n_rows)
        task_seconds = benchmark_workers(small, large, detector)
        print_projection(block, task_seconds)
    finally:
        shutil.rmtree(directory)
    return bool(missed_targets)


if __name__ == "__main__":
    sys.exit(main())
