"""Predicted kinds at 200 labels, against the job's one score and a separate job for each kind.

A table is (X, kinds, test mask, job options), where a normal row's kind is "". See docs/method/detector.md.

python bench/subclasses.py --data DIR
"""

import argparse
import logging
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score

import gpu_sampling as gs

ROUNDS = (40,) * 5
METHODS = ("one score", "separate jobs", "one job")


def load_cards(directory, seed, start="2026-01-01"):
    frame = pd.read_parquet(Path(directory, "card_transactions.parquet")).drop(columns="fraud")
    frame = frame[frame["time"] >= start]
    options = {"entity_columns": ["customer_id", "terminal_id"], "time_column": "time"}
    return frame, frame.pop("kind").to_numpy(object), (frame["time"] >= "2026-03-02").to_numpy(), options


def load_traffic(directory, seed):
    frame = pd.read_csv(Path(directory, "traffic.csv.gz"))
    return split_randomly(frame, frame.pop("kind").replace("normal", ""), seed)


def load_machines(directory, seed):
    frame = pd.read_csv(Path(directory, "ai4i2020.csv"))
    modes = frame[["TWF", "HDF", "PWF", "OSF"]]
    return split_randomly(frame.iloc[:, 2:8], modes.idxmax(axis=1).where(modes.any(axis=1), ""), seed)


def load_intents(directory, seed):
    """Every tenth intent is a kind."""
    frame = pd.read_csv(Path(directory, "banking77.csv"))
    intents = frame.pop(frame.columns[-1])
    return split_randomly(frame, intents.where(intents.isin(np.unique(intents)[seed % 10 :: 10]), ""), seed)


def load_log_lines(directory, seed):
    frame = pd.read_csv(Path(directory, "bgl_2k.csv.gz"))
    return split_randomly(frame[["Content"]], frame["Label"].replace("-", ""), seed)


def load_rare_digits(directory, seed):
    """Four digits are kinds, and are thinned to 30%."""
    X, digits = load_digits(return_X_y=True)
    is_positive = (digits + seed) % 10 < 4
    is_kept = ~is_positive | (np.random.default_rng([seed, 1]).random(len(X)) < 0.3)
    return split_randomly(X[is_kept], np.where(is_positive, digits.astype(str), "")[is_kept], seed)


def split_randomly(X, kinds, seed):
    return X, np.array(kinds, object), np.random.default_rng(seed).random(len(kinds)) < 0.4, {}


TABLES = {
    "cards": load_cards,
    "cards, 30-day pool": partial(load_cards, start="2026-01-31"),
    "traffic": load_traffic,
    "ai4i2020": load_machines,
    "banking77": load_intents,
    "log lines": load_log_lines,
    "digits": load_rare_digits,
}


def run_trial(X, kinds, is_test, options, seed):
    """Return a record for each method and each labelled kind that the test rows have."""
    pool, pool_kinds, X_test, test_kinds = X[~is_test], kinds[~is_test], X[is_test], kinds[is_test]
    history = pool if options else None
    job = gs.Job(pool, random_state=seed, **options)
    for size in ROUNDS:
        rows = job.pick(size)
        job.learn(rows, pool_kinds[rows] != "", pool_kinds[rows])
    detector, rows = job.detector, list(job.labels)

    def score_with_separate_job(kind):
        separate_job = gs.Job(pool, random_state=seed, **options)
        separate_job.learn(rows, pool_kinds[rows] == kind)
        return separate_job.detector.decision_function(X_test, history=history)

    start = time.process_time()
    detector.predict_kind(X_test[:1], history=history)
    seconds, names = time.process_time() - start, detector.kinds_
    one_score = np.column_stack([detector.decision_function(X_test, history=history)] * len(names))
    separate_scores = np.column_stack([score_with_separate_job(kind) for kind in names])
    probabilities = detector.predict_kind_proba(X_test, history=history)
    records = []
    for method, scores in zip(METHODS, (one_score, separate_scores, probabilities), strict=True):
        is_correct = names[scores.argmax(axis=1)] == test_kinds
        accuracy = np.nan if scores is one_score else is_correct[np.isin(test_kinds, names)].mean()
        for index in np.flatnonzero(np.isin(names, test_kinds)):
            rows = np.isin(test_kinds, ["", names[index]])
            precision = average_precision_score(test_kinds[rows] != "", scores[rows, index])
            records.append((seed, method, names[index], len(names), seconds, accuracy, precision))
    return records


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, help="the directory described in docs/developing.md")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    logging.getLogger("gpu_sampling").setLevel(logging.ERROR)
    metrics = ["kinds", "training seconds", "accuracy", "AP against normal rows"]
    for name in arguments.tables:
        records = []
        for seed in range(arguments.seeds):
            records += run_trial(*TABLES[name](Path(arguments.data, "files"), seed), seed)
        results = pd.DataFrame(records, columns=["seed", "method", "kind", *metrics])
        summary = results.groupby(["method", "seed"])[metrics].mean().groupby("method").mean()
        if results["kind"].nunique() <= 4:
            summary = summary.join(results.pivot_table(metrics[-1], "method", "kind"))
        print(name, summary.loc[list(METHODS)].round(3).to_string(), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
