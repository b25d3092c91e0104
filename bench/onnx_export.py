"""Export time, agreement, one-row latency and batch throughput of the ONNX model, beside the detector's.

python bench/onnx_export.py --data DIR [--tables ai4i2020 traffic ...]
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd

import gpu_sampling as gs
from gpu_sampling.utils.formatting import format_table

TABLES = ["ai4i2020", "traffic", "card_transactions", "mixed", "mammography", "campaign", "cifar10_0"]
LABEL_BATCHES = (40, 20, 20, 20)
HEADERS = ["table", "inputs", "export s", "MB", "within 0.001", "max error", "flagged", "in_range"]
HEADERS += ["1 row µs", "1 flagged row µs", "batch µs/row", "detector µs/row"]


def load_ai4i2020(directory):
    table = pd.read_csv(directory / "files/ai4i2020.csv")
    return table.loc[:, :"Tool wear [min]"], table["Machine failure"].to_numpy(), {}


def load_traffic(directory):
    table = pd.read_csv(directory / "files/traffic.csv.gz")
    return table.drop(columns="kind"), (table["kind"] != "normal").to_numpy(), {}


def load_card_transactions(directory):
    table = pd.read_parquet(directory / "files/card_transactions.parquet")
    history = {"entity_columns": ["customer_id", "terminal_id"], "time_column": "time"}
    return table.drop(columns=["fraud", "kind"]), table["fraud"].to_numpy(), history


def make_mixed_table(directory, row_count=20_000):
    """Synthetic: 24 skewed or normal numbers with missing values, 10 categories and 2 timestamps."""
    rng = np.random.default_rng(0)
    y, values = rng.random(row_count) < 0.02, rng.normal(size=(24, row_count))
    values[:3, y] += 2
    values[::2] = np.exp(values[::2])
    values[rng.random(values.shape) < 0.01] = np.nan
    table = pd.DataFrame({f"number_{j}": column for j, column in enumerate(values)})
    for j in range(10):
        table[f"category_{j}"] = rng.choice([f"level {level}" for level in range(3 + j)], row_count)
    table["opened"] = pd.to_datetime(rng.uniform(1.70e9, 1.73e9, row_count), unit="s", utc=True)
    table["opened"] = table["opened"].dt.tz_convert("Europe/Berlin")
    table["closed"] = table["opened"] + pd.to_timedelta(rng.exponential(3, row_count), unit="D")
    return table, y, {}


def load_table(directory, name):
    loaders = {
        "ai4i2020": load_ai4i2020,
        "traffic": load_traffic,
        "mixed": make_mixed_table,
        "card_transactions": load_card_transactions,
    }
    if name in loaders:
        return loaders[name](directory)
    with np.load(next(directory.glob(f"*/{name}.npz"))) as arrays:
        return arrays["X"], arrays["y"], {}


def measure_seconds(function, repeats):
    """Return the median time of a call."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return np.median(durations)


def measure_table(X, y, settings, path):
    job = gs.Job(X, random_state=0, device="cpu", **settings)
    job.learn(known := np.flatnonzero(y)[:3], y[known])
    for batch_size in LABEL_BATCHES:
        job.learn(rows := job.pick(batch_size), y[rows])
    detector = job.detector
    export_seconds = measure_seconds(lambda: job.export_onnx(path), 1)
    session, inputs = onnxruntime.InferenceSession(path), detector.make_onnx_inputs(X)
    scores, _, flagged, in_range = session.run(None, inputs)
    errors = abs(scores - np.asarray(detector.decision_function(X)))
    matches = [flagged == np.asarray(detector.predict(X)), in_range == np.asarray(detector.in_range(X))]
    one_row_inputs = [
        {name: values[[row]] for name, values in inputs.items()} for row in (scores.argmin(), scores.argmax())
    ]
    durations = [  # the best of 300 medians, since another process on the core doubles the time
        min(measure_seconds(lambda row=row: session.run(None, row), 11) for _ in range(300))
        for row in one_row_inputs
    ]
    durations.append(measure_seconds(lambda: session.run(None, inputs), 3) / len(X))
    durations.append(measure_seconds(lambda: detector.decision_function(X), 3) / len(X))
    return [
        str(len(inputs)),
        f"{export_seconds:.1f}",
        f"{path.stat().st_size / 1e6:.1f}",
        f"{np.mean(errors <= 0.001):.3%}",
        f"{errors.max():.0e}",
        *(f"{match.mean():.3%}" for match in matches),
        *(f"{seconds * 1e6:.1f}" for seconds in durations),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tables", nargs="+", default=TABLES)
    args = parser.parse_args()
    logging.getLogger("gpu_sampling").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "detector.onnx")
        rows = [[name, *measure_table(*load_table(args.data, name), path)] for name in args.tables]
    print(format_table(HEADERS, rows, has_names=True))


if __name__ == "__main__":
    main()
