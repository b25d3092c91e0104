"""History features: accuracy at 200 labels on later rows, speed against polars, and memory.

A table is (frame, labels, pool mask, test mask, entity columns, time column).

python bench/events.py accuracy --data DIR
python bench/events.py speed --events 1e7
python bench/events.py memory --events 1e8
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from harness import describe_machine, measure_process
from sklearn.metrics import average_precision_score

import gpu_sampling as gs
from gpu_sampling.preprocessing.history.features import compute_history_features
from gpu_sampling.preprocessing.history.fitting import fit_history
from gpu_sampling.preprocessing.inputs import open_input

DAY = 86_400
ENTITIES = ["customer_id", "terminal_id"]


def load_cards(directory, seed):
    frame = pd.read_parquet(Path(directory, "files", "card_transactions.parquet")).drop(columns="kind")
    is_later = frame["time"] >= "2026-03-02"
    return frame, frame.pop("fraud"), ~is_later, is_later, ["customer_id", "terminal_id"], "time"


def load_last_month_of_cards(directory, seed):
    """The pool is no longer than a window should be, so most of its rows have a short history."""
    frame, y, is_pool, *others = load_cards(directory, seed)
    is_kept = frame["time"] >= "2026-01-31"
    return frame[is_kept], y[is_kept], is_pool[is_kept], others[0][is_kept], *others[1:]


def load_valves(directory, seed):
    """Anomalies are thinned to 3% after the features are computed, so every reading is history."""
    frame = pd.read_csv(Path(directory, "files", "skab_valves.csv.gz"))
    y = frame.pop("anomaly").astype(int)
    is_kept = (y == 0) | (np.random.default_rng(seed).random(len(y)) < 0.03 / 0.97 * (y == 0).sum() / y.sum())
    is_later = frame["run"].isin(frame["run"].unique()[13:])
    return frame, y, is_kept & ~is_later, is_kept & is_later, ["run"], "datetime"


def simulate_logins(directory, seed):
    """Four days of login sessions. The attacks are password spraying, takeovers and exfiltration."""
    rng, n_users, n_hosts, n_sessions = np.random.default_rng(seed), 300, 400, 20_000
    users = rng.choice(n_users, n_sessions, p=rng.dirichlet(np.full(n_users, 3)))
    hosts = np.where(
        rng.random(n_sessions) < 0.97,
        users + rng.integers(2, size=n_sessions),
        rng.integers(n_hosts, size=n_sessions),
    )
    sessions = pd.DataFrame(
        {"time": rng.uniform(0, 4 * DAY, n_sessions), "user": users, "host": hosts, "attack": 0}
    )
    frame = sessions.loc[sessions.index.repeat(rng.geometric(0.3, n_sessions))].reset_index(drop=True)
    frame["time"] += rng.exponential(300, len(frame))
    attacks = []
    for attack in np.tile([1, 2, 3], 40):
        size, user = rng.integers(4, 12), rng.integers(n_users)
        times = rng.uniform(0, 4 * DAY) + rng.exponential(20 if attack == 1 else 200, size).cumsum()
        targets = rng.integers(n_users, size=size) if attack == 1 else user
        host = rng.integers(n_hosts) if attack == 1 else user
        attacks.append(pd.DataFrame({"time": times, "user": targets, "host": host, "attack": attack}))
    frame = pd.concat([frame, *attacks]).sort_values("time", ignore_index=True)
    attack, users = frame.pop("attack").to_numpy(), frame["user"].to_numpy()
    countries = rng.integers(8, size=n_users)[users] + (attack == 2) * (1 + users % 7)
    frame["country"] = np.array(["BR", "DE", "FR", "GB", "IN", "JP", "MX", "US"])[countries % 8]
    frame["result"] = np.where(
        rng.random(len(frame)) < np.where(attack == 1, 0.6, 0.08), "failure", "success"
    )
    frame["bytes"] = rng.lognormal(rng.normal(9, 1.5, n_users)[users] + 2.5 * (attack == 3), 0.6).round()
    frame["latency"] = rng.gamma(4, 10, len(frame)).round(1)
    is_later = frame["time"] > 2.7 * DAY
    frame["time"] = (1.78e9 + frame["time"]).astype(int)
    frame["user"], frame["host"] = frame["user"].map("u{}".format), frame["host"].map("10.0.{}.1".format)
    return frame, pd.Series(attack > 0).astype(int), ~is_later, is_later, ["user", "host"], "time"


def simulate_machines(directory, seed):
    """Readings at each step, about each machine's own levels. Faults shift a sensor or increase its noise."""
    rng, n_machines, n_steps, n_sensors = np.random.default_rng(seed), 20, 4000, 6
    noise, y = rng.normal(size=(n_steps, n_machines, n_sensors)), np.zeros((n_steps, n_machines), int)
    for fault in range(36):
        steps = slice(start := rng.integers(100, n_steps), start + rng.integers(30, 90))
        machine, sensor = rng.integers(n_machines), fault % 2
        noise[steps, machine, sensor] = noise[steps, machine, sensor] * (1 + 2 * sensor) + 2 * (1 - sensor)
        y[steps, machine] = 1
    readings = rng.normal(50, 8, noise.shape[1:]) + noise * rng.lognormal(0, 0.5, noise.shape[1:])
    frame = pd.DataFrame(readings.reshape(-1, n_sensors)).add_prefix("sensor_")
    frame["step"], frame["machine"] = np.divmod(np.arange(len(frame)), n_machines)
    is_later = frame["step"] >= 2600
    return frame, pd.Series(y.ravel()), ~is_later, is_later, ["machine"], "step"


def load_unrelated_history(name, directory, seed):
    """A table whose rows get random entities and times, so that history is useless."""
    rng, table = np.random.default_rng(seed), np.load(Path(directory, "tables", f"{name}.npz"))
    rows = rng.permutation(len(table["y"]))
    frame = pd.DataFrame(table["X"][rows]).add_prefix("x")
    frame["time"] = pd.to_datetime(1.78e9 + np.sort(rng.integers(90 * DAY, size=len(rows))), unit="s")
    frame["account_id"], frame["shop_id"] = rng.integers(len(rows) // 60, size=(2, len(rows)))
    is_later = pd.Series(frame.index >= 0.7 * len(rows))
    return frame, pd.Series(table["y"][rows]), ~is_later, is_later, ["account_id", "shop_id"], "time"


TABLES = {
    "cards": load_cards,
    "cards, 30-day pool": load_last_month_of_cards,
    "valves": load_valves,
    "logins": simulate_logins,
    "machines": simulate_machines,
    **{
        name: partial(load_unrelated_history, name)
        for name in ("annthyroid", "mammography", "pendigits", "wilt")
    },
}


def measure_average_precision(X, y, is_pool, is_test, seed, history=None, **options):
    job, labels = gs.Job(X[is_pool], random_state=seed, **options), y[is_pool].to_numpy()
    for _ in range(5):
        rows = job.pick(40)
        job.learn(rows, labels[rows])
    return average_precision_score(y[is_test], job.detector.decision_function(X[is_test], **(history or {})))


def append_features(frame, is_pool, entities, time_column):
    """Compute the features on the whole table, for a pool that is thinned afterwards."""
    data = open_input(frame[: np.flatnonzero(is_pool)[-1] + 1], ignore=entities)
    spec = fit_history(data.table, data.columns, entities, time_column)
    matrix = compute_history_features(spec, [open_input(frame).table]).read_rows(0, len(frame))
    return frame.drop(columns=entities).join(pd.DataFrame(matrix, frame.index, spec.output_names))


def run_accuracy(arguments):
    print("| table | no options | without the IDs | with history |\n|---|---|---|---|")
    for name in arguments.tables or TABLES:
        results = []
        for seed in range(arguments.seeds):
            frame, y, is_pool, is_test, entities, time_column = TABLES[name](arguments.data, seed)
            measure = partial(measure_average_precision, y=y, is_pool=is_pool, is_test=is_test, seed=seed)
            if (is_pool | is_test).all():
                options = {"entity_columns": entities, "time_column": time_column}
                with_history = measure(frame, history={"history": frame[is_pool]}, **options)
            else:
                with_history = measure(append_features(frame, is_pool, entities, time_column))
            results.append((measure(frame), measure(frame, ignore=entities), with_history))
        print(f"| {name} | {' | '.join(f'{mean:.3f}' for mean in np.mean(results, axis=0))} |", flush=True)


def write_events(path, n_events):
    """Payments in time order, at two a day for each customer, who prefers a few terminals."""
    rng, n_customers, chunk_size = np.random.default_rng(0), n_events // 180, 10**6
    levels, writer = rng.normal(3.5, 0.7, n_customers), None
    for start in range(0, n_events, chunk_size):
        size = min(chunk_size, n_events - start)
        customers = rng.integers(n_customers, size=size)
        seconds = 1.78e9 + (start + np.sort(rng.uniform(0, size, size))) * 90 * DAY / n_events
        table = pa.table(
            {
                "time": (seconds * 1e6).astype("datetime64[us]"),
                "customer_id": customers,
                "terminal_id": (customers + rng.geometric(0.2, size)) % n_customers,
                "amount": rng.lognormal(levels[customers], 0.6).round(2),
            }
        )
        writer = writer or pq.ParquetWriter(path, table.schema)
        writer.write_table(table)
    writer.close()


def open_events(path):
    data = open_input(path, ignore=ENTITIES)
    return data.table, fit_history(data.table, data.columns, ENTITIES, "time")


def compute_with_polars(path, spec):
    """The counts, sums and gaps behind the same features, without the last arithmetic on them."""
    import polars as pl

    def sum_window(column, window, *keys):
        size = f"{window:.0f}s"
        return pl.col(column).rolling_sum_by("time", size, min_samples=0, closed="left").over(keys)

    *recent, baseline = spec.windows
    amount, outputs = (pl.col("amount") / spec.transforms[0].scale).arcsinh(), {}
    frame = pl.scan_parquet(path).with_columns(one=pl.lit(1), z=amount, z2=amount**2)
    frame = frame.with_columns(pairs=sum_window("one", baseline, *ENTITIES))
    frame = frame.with_columns(new=(pl.col("pairs") == 0).cast(pl.Float64))
    windows = {
        "one": spec.windows,
        "z": (recent[-1], baseline),
        "z2": (recent[-1], baseline),
        "new": recent[:2],
    }
    for entity in ENTITIES:
        outputs[f"{entity} gap"] = pl.col("time").diff().over(entity)
        outputs |= {f"{entity} {c} {w}": sum_window(c, w, entity) for c in windows for w in windows[c]}
    return frame.select("pairs", **outputs).collect()


def time_call(name, function):
    start, cpu_start = time.perf_counter(), time.process_time()
    result = function()
    print(
        f"| {name} | {time.perf_counter() - start:.1f} s | {time.process_time() - cpu_start:.1f} s |",
        flush=True,
    )
    return result


def run_speed(path):
    print("| step | time | CPU time |\n|---|---|---|")
    table, spec = time_call("inferring the columns and the windows", partial(open_events, path))
    features = time_call(
        spec.describe_history(), partial(compute_history_features, spec, [table], device="cpu")
    )
    expected = time_call("polars", partial(compute_with_polars, path, spec))
    rows = np.arange(0, table.n_rows, 1000)
    index = spec.features.index(("count", "customer_id", "", spec.windows[1]))
    counts = np.expm1(features.take_rows(rows)[:, index]).round()
    assert np.array_equal(counts, expected[f"customer_id one {spec.windows[1]}"].to_numpy()[rows])


def run_memory(path):
    script = (
        f"import gpu_sampling as gs; gs.Job({str(path)!r}, entity_columns={ENTITIES}, time_column='time')"
    )
    seconds, peak_bytes = measure_process("-c", script + ".pick(20)")
    print(f"Opening a job and picking 20 rows: {seconds:.0f} s, {peak_bytes / 1e6:.0f} MB at the peak.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=("accuracy", "speed", "memory"))
    parser.add_argument("--data", help="the directory described in docs/developing.md")
    parser.add_argument("--tables", nargs="+", choices=TABLES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--events", type=float, default=1e7)
    arguments = parser.parse_args()
    if arguments.benchmark == "accuracy":
        run_accuracy(arguments)
        return
    print(describe_machine())
    with tempfile.TemporaryDirectory() as directory:
        write_events(path := Path(directory, "events.parquet"), int(arguments.events))
        (run_speed if arguments.benchmark == "speed" else run_memory)(path)


if __name__ == "__main__":
    main()
