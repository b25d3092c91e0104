"""End-to-end command times, compared with polars only reading or copying the same files."""

import gzip
import logging
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
from distributed import LocalCluster
from harness import format_duration, measure_command, measure_process

import gpu_sampling as gs
from gpu_sampling.job.job import get_context

SCRIPT_HEADER = """
import sys, polars as pl
source, output = sys.argv[1:]
file_format = "parquet" if source.endswith("parquet") else "csv"
"""
READ_SCRIPT = SCRIPT_HEADER + "getattr(pl, f'read_{file_format}')(source)"
COPY_SCRIPT = (
    SCRIPT_HEADER + "getattr(getattr(pl, f'read_{file_format}')(source), f'write_{file_format}')(output)"
)
STREAM_SCRIPT = (
    SCRIPT_HEADER + "getattr(getattr(pl, f'scan_{file_format}')(source), f'sink_{file_format}')(output)"
)


def make_numeric_frame(n_rows, n_columns):
    X = np.random.default_rng(0).standard_normal((n_rows, n_columns))
    # Rounded as in the file, since a tree's split can depend on the last digit.
    return pl.DataFrame(X.round(6), [f"x{j}" for j in range(n_columns)], orient="row")


def make_mixed_frame(n_rows):
    """Return numbers with missing values, an ID, two categories and a timestamp."""
    rng = np.random.default_rng(1)
    return make_numeric_frame(n_rows, 7).with_columns(
        x6=pl.when(pl.col("x6") < 1.5).then("x6"),
        id=pl.int_range(n_rows),
        colour=pl.Series(["red", "green", "blue, dark", "other"]).gather(rng.integers(0, 4, n_rows)),
        town=pl.Series([f"town {i}" for i in range(200)]).gather(rng.integers(0, 200, n_rows)),
        when=np.datetime64("2024-01-01", "ms") + rng.integers(0, 3e7, n_rows).astype("m8[s]"),
    )


def is_rare(frame):
    return frame["x0"].cast(float) + frame["x1"].cast(float) ** 2 > 6


def write_table_files(frame, directory, suffix, n_files=1):
    """Return the file's path, or a glob pattern if there are several."""
    for i, shard in enumerate(frame.iter_slices(len(frame) // n_files)):
        path = directory / f"table-{i:03}.{suffix}"
        if suffix == "parquet":
            shard.write_parquet(path, compression="snappy")
            continue
        with gzip.open(path, "wb", 1) if suffix.endswith("gz") else path.open("wb") as file:
            file.write(shard.write_csv(float_precision=6, datetime_format="%Y-%m-%d %H:%M:%S").encode())
    return path if n_files == 1 else directory / f"table-*.{suffix}"


def train_detector(frame, path):
    job = gs.Job(frame.head(100_000), random_state=0)
    y = is_rare(frame).to_numpy()
    job.learn(np.flatnonzero(y)[:3], [1] * 3)
    for n in (40, 20, 20, 20):
        rows = job.pick(n)
        job.learn(rows, y[rows])
    job.detector.save(path)
    return job.detector


def print_result(name, measurement, **peers):
    """Each peer is a pair: its seconds, and the target for the time ratio or None."""
    comparisons = []
    for peer, (seconds, max_ratio) in peers.items():
        text = f"{measurement[0] / seconds:.1f}× polars' {peer.replace('_', ' ')}"
        if max_ratio is not None and measurement[0] > max_ratio * seconds:
            text = f"**{text} (target {max_ratio:g}×)**"
        comparisons.append(text)
    print(
        f"| {name} | {format_duration(measurement[0])} | {measurement[1] / 1e6:.0f} MB "
        f"| {'; '.join(comparisons)} |",
        flush=True,
    )


def compare_with_polars(directory, frame, suffix, n_files=1, note="", targets=(None, None)):
    table = write_table_files(frame, directory, suffix, n_files)
    detector = train_detector(frame, directory / "detector.npz")
    files = sorted(directory.glob("table-*"))
    output = directory / f"out.{suffix.removesuffix('.gz')}"
    file_description = f"{n_files} files of {suffix}" if n_files > 1 else suffix
    size = f"{len(frame):,} × {frame.width}{note}, {file_description}"
    size += f" ({sum(file.stat().st_size for file in files) / 1e6:,.1f} MB)"

    def measure_best(measure, *arguments):
        measurements = []
        for _ in range(3):
            output.unlink(missing_ok=True)  # overwriting a large file would add to the time
            measurements.append(measure(*arguments))
        return min(measurements)

    def read_output_column(column):
        scan = pl.scan_parquet if suffix == "parquet" else pl.scan_csv
        return scan(output).select(column).collect()[column]

    read_seconds, copy_seconds, stream_seconds = (
        measure_best(measure_process, "-c", code, table, output)[0]
        for code in (READ_SCRIPT, COPY_SCRIPT, STREAM_SCRIPT)
    )
    measurement = measure_best(measure_command, "sample", *files, "-n", 100, "-o", output)
    assert read_output_column("row").n_unique() == 100
    print_result(f"`sample`, {size}", measurement, read=(read_seconds, targets[0]))
    measurement = measure_best(measure_command, "score", directory / "detector.npz", *files, "-o", output)
    scores = read_output_column("score")
    np.testing.assert_allclose(scores[-50_000:], detector.decision_function(frame[-50_000:]), atol=1e-3)
    print_result(
        "`score`, the same",
        measurement,
        copy=(copy_seconds, targets[1]),
        streamed_copy=(stream_seconds, None),
    )
    measurement = measure_best(
        measure_command, "score", directory / "detector.npz", *files, "-o", output, "--flagged"
    )
    assert read_output_column("row").to_list() == (scores > 0).arg_true().to_list()
    print_result("`score --flagged`, the same", measurement, read=(read_seconds, None))


def make_text_frame(n_rows):
    """Return numbers and a message of twelve random words. Rare rows append "urgent refund"."""
    frame = make_numeric_frame(n_rows, 10)
    rng = np.random.default_rng(2)
    letters = rng.integers(ord("a"), ord("z") + 1, (5000, 6), np.uint8)
    vocabulary = pl.Series(letters.view("S6").ravel().astype(str))
    filler = [vocabulary.gather(rng.zipf(1.3, n_rows) % len(vocabulary)) for _ in range(12)]
    keywords = pl.when(is_rare(frame)).then(pl.lit("urgent refund"))
    return frame.with_columns(message=pl.concat_str(*filler, keywords, separator=" ", ignore_nulls=True))


def iter_job_measurements(frame, directory, *flags):
    """Yield the name, seconds and peak bytes of each command of one job, in workflow order."""
    table = write_table_files(frame, directory, "csv")
    job_directory, output = directory / "job", directory / "out.csv"

    def run_job_command(*arguments):
        return measure_command(*arguments, "--job", job_directory, *flags)

    def run_pick(*arguments):
        return run_job_command("pick", *arguments, "--format", "csv")

    def run_learn(n_rows):
        sheet = max(job_directory.glob("*.csv"), key=lambda path: path.stat().st_mtime_ns)
        cells = pl.read_csv(sheet, infer_schema=False)
        assert len(cells) == n_rows
        cells.with_columns(label=is_rare(cells).cast(int)).write_csv(sheet)
        return run_job_command("learn", sheet)

    rare_rows = is_rare(frame).arg_true()
    yield "polars' `read_csv`", measure_process("-c", READ_SCRIPT, table, output, repeats=3)
    yield "`sample`", measure_command("sample", table, "-n", 100, "-o", output, *flags)
    yield "first `pick`", run_pick(table, "--seed", 0)
    yield "first `learn`", run_learn(40)
    like = ("--like", "urgent refund") if "message" in frame else ("--like-rows", rare_rows[0])
    yield "`pick --like`", run_pick(*like)
    yield "next `learn`", run_learn(20)
    yield "next `pick`", run_pick()
    run_learn(20)
    yield "`pick --audit`", run_pick("--audit")
    run_learn(100)
    yield "`report`", run_job_command("report")
    yield (
        "`report --recall 0.8 --workload --plan`",
        run_job_command("report", "--recall", 0.8, "--workload", "--plan"),
    )
    yield "`report --flags`", run_job_command("report", "--flags", len(frame) // 200)
    for arguments in (["--flagged"], ["--flagged", "--explain"]):
        measurement = measure_command(
            "score", job_directory / "detector.npz", table, "-o", output, *arguments, *flags
        )
        yield f"`score {' '.join(arguments)}`", measurement
        assert abs(len(pl.read_csv(output)) - len(frame) // 200) <= 2
    added_path = directory / "more.csv"
    frame.reverse().write_csv(added_path, float_precision=6)
    yield "`add`, as many rows again", run_job_command("add", added_path)
    assert get_context(gs.Job(directory=job_directory)).pool.n_rows == 2 * len(frame)
    if not flags:  # `simulate` has no --scheduler
        frame.with_columns(y=is_rare(frame)).write_csv(added_path, float_precision=6)
        arguments = "--label", "y", "--runs", 1, "--features", ",".join(frame.columns)
        yield "`simulate --runs 1`", measure_command("simulate", added_path, *arguments)


def benchmark_job_commands():
    def measure_job(frame, *flags):
        with make_temporary_directory() as directory:
            return dict(iter_job_measurements(frame, directory, *flags))

    columns = {
        "1,000 × 11": measure_job(make_numeric_frame(1000, 11)),
        "4,000,000 × 11": measure_job(make_numeric_frame(4_000_000, 11)),
    }
    with start_cluster(2) as cluster:
        flags = "--scheduler", cluster.scheduler_address
        measure_job(make_numeric_frame(1000, 11), *flags)  # warm-up: the workers import the library
        columns["the same on two workers"] = measure_job(make_numeric_frame(4_000_000, 11), *flags)
    columns["1,000,000 × 11 with text"] = measure_job(make_text_frame(1_000_000))
    print(f"| command | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in columns["1,000 × 11"]:
        outcomes = (column.get(name) for column in columns.values())
        cells = (
            f"{format_duration(outcome[0])}, {outcome[1] / 1e6:.0f} MB" if outcome else ""
            for outcome in outcomes
        )
        print(f"| {name} | {' | '.join(cells)} |")


@contextmanager
def make_temporary_directory():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def benchmark_commands():
    print("| command | time | peak memory | as a multiple of |\n|---|---|---|---|")
    print_result("`--help`", measure_command("--help", repeats=5))
    with make_temporary_directory() as directory:
        print_result("`demo`", measure_command("demo", "-o", directory / "demo.png"))
    for make_frame, *arguments in [
        (lambda: make_numeric_frame(1000, 11), "csv"),
        (lambda: make_numeric_frame(4_000_000, 11), "csv", 1, "", (1.5, 2)),
        (lambda: make_mixed_frame(4_000_000), "csv", 1, " mixed"),
        (lambda: make_numeric_frame(20_000, 1000), "csv"),
        (lambda: make_numeric_frame(200_000, 11), "csv", 200, "", (3, None)),
        (lambda: make_numeric_frame(2_000_000, 11), "csv.gz", 8),
        (lambda: make_numeric_frame(4_000_000, 11), "parquet"),
    ]:
        with make_temporary_directory() as directory:
            compare_with_polars(directory, make_frame(), *arguments)


@contextmanager
def start_cluster(n_workers):
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # it serves HTTP regardless
    # Dask sets its workers' environment variables in this process too, which would slow every later command.
    with patch.dict(os.environ):
        cluster = LocalCluster(n_workers=n_workers, threads_per_worker=1, **options)
    with cluster:
        yield cluster


def benchmark_workers():
    print("| `score --scheduler` | one worker | two workers | speed-up |\n|---|---|---|---|")
    for n_rows, suffix in [(4_000_000, "csv"), (16_000_000, "csv"), (16_000_000, "parquet")]:
        with make_temporary_directory() as directory:
            frame = make_numeric_frame(n_rows, 11)
            output = directory / f"out.{suffix}"
            times = []
            train_detector(frame, directory / "detector.npz")
            frame.head(100).write_csv(directory / "few.csv")
            table = write_table_files(frame, directory, suffix)
            for n_workers in (1, 2):
                with start_cluster(n_workers) as cluster:
                    arguments = "-o", output, "--scheduler", cluster.scheduler_address
                    for source in (directory / "few.csv", table):  # the first is a warm-up
                        seconds, _ = measure_command("score", directory / "detector.npz", source, *arguments)
                scan = pl.scan_parquet if suffix == "parquet" else pl.scan_csv
                rows = scan(output).select("row").collect()
                assert np.array_equal(rows["row"], np.arange(n_rows))
                output.unlink()
                times.append(seconds)
        speedup = f"{times[0] / times[1]:.2f}×"
        speedup = speedup if times[0] >= 1.7 * times[1] else f"**{speedup} (target 1.7×)**"
        print(
            f"| {n_rows:,} × 11, {suffix} | {' | '.join(map(format_duration, times))} | {speedup} |",
            flush=True,
        )
