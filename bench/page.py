"""The latency from a key press to the next row's rendering, in Chromium, while the job trains and picks.

python bench/page.py [--rows 10000000] [--columns 10] [--keys 200] [--pause 0.5] [--events]
python bench/page.py --labels 100 20000 --rows 200000    # instead, a key's CPU time at these label counts
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from playwright.sync_api import sync_playwright

import gpu_sampling as gs
from gpu_sampling.job.job import get_context
from gpu_sampling.job.state import Batch
from gpu_sampling.web.app import create_app
from gpu_sampling.web.context import AppContext

# Timed in the page, from the key press to the frame after the one that renders the next row.
MEASURE_KEY_PRESS = """(key) => new Promise((resolve) => {
  const getRow = () => document.querySelector("#row")?.dataset.row;
  const [previousRow, start] = [getRow(), performance.now()];
  const observer = new MutationObserver(() => {
    if (!getRow() || getRow() === previousRow) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
  });
  observer.observe(document.body, { childList: true, subtree: true });
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
})"""


def write_pool(path, n_rows, n_columns, has_events):
    """Return the mask of rare rows: one in a thousand, shifted in the first column."""
    rng = np.random.default_rng(0)
    columns = {f"x{j}": rng.standard_normal(n_rows, np.float32) for j in range(n_columns)}
    is_rare = rng.random(n_rows) < 0.001
    columns["x0"][is_rare] += 6
    if has_events:  # unsorted, so that a row's earlier events are in every row group
        columns["time"] = np.datetime64("2026-01-01", "ms") + rng.integers(0, 90 * 86_400_000, n_rows)
        columns["customer_id"] = rng.integers(0, n_rows // 100, n_rows)
    pq.write_table(pa.table(columns), path)
    return is_rare


def label_rows(url, is_rare, n_keys, pause_seconds):
    """Return each key press's latency in milliseconds, and the labels by row."""
    latencies, labels = [], {}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"{url}#label")
        for _ in range(n_keys):
            row = int(page.locator("#row").get_attribute("data-row", timeout=0))
            time.sleep(pause_seconds)
            labels[row] = bool(is_rare[row])
            latencies.append(page.evaluate(MEASURE_KEY_PRESS, "r" if is_rare[row] else "n"))
    return np.array(latencies), labels


def create_long_job(pool_path, directory, is_rare, n_labels):
    """A job whose labels were given on the page in rounds of five, a few of them with a subclass."""
    job = gs.Job(pool_path, directory=directory, random_state=0)
    rows = np.union1d(np.flatnonzero(is_rare)[: n_labels // 10], np.arange(n_labels))[-n_labels:]
    rows = np.random.default_rng(0).permutation(rows)
    round_ = job.learn(rows, is_rare[rows], kinds=[f"kind {row % 5}" for row in rows], by="Ada")
    with get_context(job).store.transaction() as transaction:
        rounds = [replace(round_, number=number + 1) for number in range(n_labels // 5)]
        batches = [Batch(rows.tolist(), is_interactive=True)]
        transaction.state = replace(transaction.state, batches=batches, rounds=rounds)
    return job


def measure_cpu_time(job, is_rare, n_keys, audit_size):
    """Return the CPU milliseconds of each request and of the prefetcher before it, by the kind of key."""
    context, times = AppContext("Ada"), {}
    context.load_job(lambda: job)
    client = create_app(context, "token")[0].test_client()

    def send_request(path, form=None, key=None):
        start = time.process_time()
        context.prefetcher.refill_queue()
        middle = time.process_time()
        url = f"/{path}{'&' if '?' in path else '?'}token=token&session=a&name=Ada"
        response = client.get(url) if form is None else client.post(url, data=form)
        times.setdefault(key, []).append((1000 * (time.process_time() - middle), 1000 * (middle - start)))
        assert response.status_code == 200, response.text
        return response.text

    def answer_row(view, key=None):
        row = int(re.search(r'data-row="(\d+)"', view)[1])
        form = dict(re.findall(r'type="hidden" name="(\w+)"(?: value="(\w*)")?', view))
        return send_request(f"row/{row}", form | {"answer": "rare" if is_rare[row] else "normal"}, key)

    view = send_request("label")
    for _ in range(n_keys):
        view = answer_row(view, "picked row")
    for _ in range(n_keys // 4):
        view = answer_row(send_request(re.search(r'action="(undo/[^"]+)"', view)[1], {}, "undo"))
    rows = job.audit(audit_size)[: -n_keys - 1]
    job.learn(rows, is_rare[rows])
    view = send_request("audit")
    for _ in range(n_keys):
        view = answer_row(view, "audit row")
    return {key: np.array(values).T for key, values in times.items() if key}


def print_cpu_times(pool_path, is_rare, label_counts, n_keys):
    for n_labels in label_counts:
        job = create_long_job(pool_path, pool_path.with_name(f"job-{n_labels}"), is_rare, n_labels)
        audit_size = max(n_labels // 2, 2 * n_keys)
        print(f"{n_labels:,} labels, then an audit of {audit_size:,} rows; CPU time of a key")
        for key, (request, background) in measure_cpu_time(job, is_rare, n_keys, audit_size).items():
            print(
                f"  {key}: median {np.median(request):.1f} ms, mean {request.mean():.1f} ms, "
                f"slowest {request.max():.0f} ms; in the background, mean {background.mean():.0f} ms"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**7)
    parser.add_argument("--columns", type=int, default=10)
    parser.add_argument("--keys", type=int, default=200)
    parser.add_argument("--pause", type=float, default=0.5, help="seconds spent reading each row")
    parser.add_argument("--events", action="store_true", help="add history features by customer and time")
    parser.add_argument("--labels", type=int, nargs="+", help="measure CPU time at these label counts")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        pool_path, job_directory = Path(directory, "pool.parquet"), Path(directory, "job")
        is_rare = write_pool(pool_path, args.rows, args.columns, args.events)
        if args.labels:
            print_cpu_times(pool_path, is_rare, args.labels, args.keys)
            return
        command = [sys.executable, "-m", "gpu_sampling", "label", pool_path, "--job", job_directory]
        command += ["--no-browser", "--seed", "0"]
        if args.events:
            command += ["--entity-columns", "customer_id", "--time-column", "time"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().strip()
                latencies, labels = label_rows(url, is_rare, args.keys, args.pause)
            finally:
                server.kill()
        saved_job = gs.Job(directory=job_directory)
        assert saved_job.labels == labels
        assert len(get_context(saved_job).state.queried) == args.keys + 1
    median, p95 = np.median(latencies), np.quantile(latencies, 0.95)
    print(f"{args.rows:,} rows of {args.columns} columns; {args.keys} keys, {args.pause} s apart")
    print(
        f"key to next row: median {median:.0f} ms, 95% within {p95:.0f} ms, slowest {latencies.max():.0f} ms"
    )
    print(f"over 100 ms: {np.count_nonzero(latencies > 100)} keys; trained {len(saved_job.rounds)} times")


if __name__ == "__main__":
    main()
