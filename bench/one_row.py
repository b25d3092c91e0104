"""Latency of scoring one row, and a list of 100, against a scikit-learn pipeline on a one-row frame.

    python bench/one_row.py --data DIR

Times are CPU milliseconds. Each call gets another row; the figure is the lowest of five medians. "top" rows
have the highest scores, so they reach the cascade's second stage. docs/developing.md describes the data.
"""

import argparse
import csv
import logging
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import gpu_sampling as gs

METHODS = ("predict", "decision_function", "predict_proba", "in_range")
ROW_COUNT, REPEATS = 100, 5


def load_tables(directory):
    """Yield each table's name, features and labels."""
    table = pd.read_csv(directory / "ai4i2020.csv")
    yield "ai4i2020", table.iloc[:, 2:8], table["Machine failure"]
    table = pd.read_csv(directory / "traffic.csv.gz")
    yield "traffic", table.drop(columns="kind"), table.kind != "normal"
    table = pd.read_parquet(directory / "card_transactions.parquet")
    X = table.drop(columns=["tx_id", "fraud", "kind"])
    yield "card", X, table.fraud
    yield "card, ISO text", X.assign(time=X.time.dt.strftime("%Y-%m-%dT%H:%M:%SZ")), table.fraud
    table = pd.read_csv(directory / "sms.tsv", sep="\t", names=["label", "text"], quoting=csv.QUOTE_NONE)
    yield "sms", table[["text"]], table.label == "spam"
    y = (rng := np.random.default_rng(0)).random(5000) < 0.03
    yield "embedding of 384", pd.DataFrame({"vector": list(rng.normal(0.3 * y[:, None], 1, (5000, 384)))}), y
    yield "array of 10", *gs.paper_pool(20_000, 10)


def train_detector(X, y, **settings):
    """Return a detector trained on about 200 labels and loaded from a file, and the labelled rows."""
    job, labelled = gs.Job(X, random_state=0, **settings), [np.flatnonzero(y)[:3]]
    job.learn(labelled[0], y[labelled[0]])
    for _ in range(4):
        labelled.append(rows := job.pick(50))
        job.learn(rows, y[rows])
    with tempfile.TemporaryDirectory() as directory:
        job.detector.save(path := Path(directory) / "detector.npz")
        return gs.load(path), np.concatenate(labelled)


def encode_times(times):
    times = pd.to_datetime(times).dt
    return np.c_[times.hour, times.day_of_week]


def make_peer(X, classifier):
    if isinstance(X, np.ndarray):
        return make_pipeline(StandardScaler(), classifier)
    special = {
        "time": FunctionTransformer(encode_times),
        "text": TfidfVectorizer(),
        "vector": FunctionTransformer(lambda vectors: np.stack(vectors.tolist())),
    }
    steps = [(name, transformer, name) for name, transformer in special.items() if name in X]
    others = X.drop(columns=list(special), errors="ignore")
    categories = [name for name in others if others[name].dtype.kind not in "iuf" or name.endswith("_id")]
    steps.append(("categories", OneHotEncoder(handle_unknown="ignore"), categories))
    steps.append(("numbers", StandardScaler(), [name for name in others if name not in categories]))
    return make_pipeline(ColumnTransformer(steps), classifier)


def measure_latency(function, inputs):
    times = np.empty((REPEATS, len(inputs)))
    for repeat, index in np.ndindex(times.shape):
        start = time.process_time()
        function(inputs[index])
        times[repeat, index] = time.process_time() - start
    return f"{1000 * np.median(times, axis=1).min():.2f}"


def take_rows(X, rows):
    return X[rows] if isinstance(X, np.ndarray) else X.iloc[rows]


def split_rows(X):
    """Return a dict for each row, or a (1, D) array if `X` is an array."""
    return list(X[:, None]) if isinstance(X, np.ndarray) else X.to_dict("records")


def report_table(name, X, y):
    detector, labelled = train_detector(X, y)
    scores = np.asarray(detector.decision_function(X))
    uniform, top = np.random.default_rng(0).choice(len(X), ROW_COUNT), np.argsort(-scores)[:ROW_COUNT]
    rows, top_rows = split_rows(take_rows(X, uniform)), split_rows(take_rows(X, top))
    np.testing.assert_allclose(
        [detector.decision_function(row)[0] for row in top_rows], scores[top], atol=1e-4
    )
    frames = [take_rows(X, [row]) for row in uniform[:20]]
    cases = rows, top_rows, [X[uniform] if isinstance(X, np.ndarray) else rows] * 3, frames
    peers = (make_peer(X, classifier) for classifier in (SVC(), RandomForestClassifier(random_state=0)))
    peer_times = [measure_latency(p.fit(take_rows(X, labelled), y[labelled]).predict, frames) for p in peers]
    for method in METHODS:
        times = [measure_latency(getattr(detector, method), inputs) for inputs in cases]
        print(
            "|", " | ".join([name, method, *times, *(peer_times if method == "predict" else ["", ""])]), "|"
        )


def report_history(directory):
    table = pd.read_parquet(directory / "card_transactions.parquet")
    X, settings = table.drop(columns=["fraud", "kind"]), {"entity_columns": ["customer_id", "terminal_id"]}
    detector, _ = train_detector(X, table.fraud.to_numpy(), time_column="time", **settings)
    latency = measure_latency(partial(detector.predict, history=X[:-5]), split_rows(X[-5:]))
    print(f"\ncard, predict on a dict with {len(X) - 5:,} rows of history: {latency} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    directory = parser.parse_args().data / "files"
    logging.disable(logging.WARNING)
    print("| table | method | dict | dict, top | 100 dicts | one-row frame | SVC | random forest |")
    print("|---" * 8 + "|")
    for name, X, y in load_tables(directory):
        report_table(name, X, np.asarray(y, int))
    report_history(directory)


if __name__ == "__main__":
    main()
