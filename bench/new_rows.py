"""Drift detection rates, queries after covariate shift, and subclass weights. See docs/accuracy.md.

python bench/new_rows.py --data DIR [quiet] [huge] [picks] [kinds]
"""

import argparse
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

import gpu_sampling as gs

MAX_POOL_ROWS, N_SAMPLES = 10_000, 20
SHIFT_STRATEGY = "gpu_sampling.query_strategies.budget_allocation.query_shifted_rows"


def iter_tables(data_directory):
    """Yield (name, frame, labels)."""
    for path in sorted(data_directory.glob("tables/*.npz")):
        with np.load(path) as arrays:
            yield path.stem, pd.DataFrame(arrays["X"]).add_prefix("x"), arrays["y"] == 1
    machines = pd.read_csv(data_directory / "files/ai4i2020.csv", encoding="utf-8-sig")
    yield "ai4i2020", machines.iloc[:, 2:8], machines["Machine failure"].to_numpy() == 1
    connections, subclasses = read_traffic(data_directory)
    yield "traffic", connections, subclasses != "normal"
    texts = pd.read_csv(data_directory / "files/sms.tsv", sep="\t", names=["label", "text"], quoting=3)
    yield "sms", texts[["text"]], texts["label"].to_numpy() == "spam"


def read_traffic(data_directory):
    frame = pd.read_csv(data_directory / "files/traffic.csv.gz")
    subclasses = frame.pop("kind").to_numpy(str)
    return frame, subclasses


def label_rounds(job, y, rounds):
    for n in rounds:
        rows = job.pick(n)
        job.learn(rows, y[rows])
    return job


def measure_drift_rates(args):
    """Half of each table is the pool. Test samples of the other half, unchanged or with one column scaled."""
    records = []
    for seed, (name, frame, y) in enumerate(iter_tables(args.data)):
        rng = np.random.default_rng(seed)
        pool, held_out = (half[:MAX_POOL_ROWS] for half in np.array_split(rng.permutation(len(y)), 2))
        detector = label_rounds(gs.Job(frame.iloc[pool], random_state=seed), y[pool], (60, 40)).detector
        samples = [frame.iloc[rng.choice(held_out, 100, replace=False)] for _ in range(N_SAMPLES)]
        columns = [c for c in frame.select_dtypes("number") if (frame[c] != 0).mean() > 0.2][:5]
        scaled = {column: samples[0].assign(**{column: samples[0][column] / 1000}) for column in columns}
        detected = sum(column in detector.drift(sample).columns for column, sample in scaled.items())
        false_alarms = sum(detector.drift(sample).drifted for sample in samples)
        alarm_on_all = detector.drift(frame.iloc[held_out]).drifted
        records.append((name, false_alarms, N_SAMPLES, alarm_on_all, detected, len(columns)))
    headers = ["table", "false alarms", "samples of 100", "alarm on all", "detected", "scaled columns"]
    results = pd.DataFrame(records, columns=headers)
    print(results.to_string(index=False), results.iloc[:, 1:].sum().to_string(), sep="\n")


def check_large_inputs(args):
    """Test millions of rows from the pool's distribution. The detector holds only a sample of its pool."""
    import dask.array as da

    for seed in range(args.seeds):
        X = np.random.default_rng(seed).normal(size=(100_000, 4))
        detector = label_rounds(gs.Job(X, random_state=seed), X[:, 0] > 2.5, (60, 40)).detector
        n_rows = 10**6 if seed else 10**8
        X_new = da.random.default_rng(seed).normal(size=(n_rows, 4), chunks=(10**6, 4))
        print(f"{n_rows:,}", detector.drift(X_new))


def compare_queries_after_shift(args):
    """Some attack subclasses and one normal service occur only in the added part."""
    frame, subclasses = read_traffic(args.data)
    is_normal, records = subclasses == "normal", []
    for seed in range(args.seeds):
        rng = np.random.default_rng(seed)
        is_new_attack = np.isin(subclasses, rng.permutation(np.unique(subclasses[~is_normal]))[:18])
        is_shifted = is_new_attack | ((frame["service"] == "smtp").to_numpy() & is_normal)
        is_added = is_shifted | (rng.random(len(subclasses)) < 0.3)
        order = np.argsort(is_added, kind="stable")
        n_old = np.count_nonzero(~is_added)
        X, y = frame.iloc[order], ~is_normal[order]
        for variant, patcher in (("on", nullcontext()), ("off", mock.patch(SHIFT_STRATEGY))):
            job = label_rounds(gs.Job(X[:n_old], random_state=seed), y, (60, 40))
            drifted = job.add(X[n_old:]).drifted
            ap_before = average_precision_score(y[n_old:], job.detector.decision_function(X[n_old:]))
            with patcher:
                rows = order[list(label_rounds(job, y, (20, 20)).labels)[100:]]
            ap_after = average_precision_score(y[n_old:], job.detector.decision_function(X[n_old:]))
            records.append(
                (variant, drifted, is_shifted[rows].sum(), is_new_attack[rows].sum(), ap_before, ap_after)
            )
    headers = ["shift strategy", "drift detected", "shifted of 40", "new attacks", "AP before", "AP after"]
    print(pd.DataFrame(records, columns=headers).groupby("shift strategy").mean().round(2).to_string())


def compare_subclass_weights(args):
    """Train on 180 labels with and without their subclasses. Recall is the mean over labelled subclasses."""
    frame, subclasses = read_traffic(args.data)
    y, records = subclasses != "normal", []
    for seed in range(args.seeds):
        rows = np.array(list(label_rounds(gs.Job(frame, random_state=seed), y, (40, 30, 30, 40, 40)).labels))
        test = np.setdiff1d(np.arange(len(y)), rows)
        labelled_subclasses = np.intersect1d(subclasses[test][y[test]], subclasses[rows])
        for learner, uses_subclasses in product((None, LogisticRegression(max_iter=2000)), (False, True)):
            job = gs.Job(frame, random_state=seed, learner=learner)
            job.learn(rows, y[rows], subclasses[rows] if uses_subclasses else None)
            scores = job.detector.decision_function(frame).to_numpy()[test]
            recall = np.mean([(scores > 0)[subclasses[test] == name].mean() for name in labelled_subclasses])
            records.append((str(learner), uses_subclasses, average_precision_score(y[test], scores), recall))
    results = pd.DataFrame(records, columns=["learner", "subclasses", "AP", "macro recall"])
    print(results.groupby(["learner", "subclasses"]).mean().round(2).to_string())


STUDIES = {
    "quiet": measure_drift_rates,
    "huge": check_large_inputs,
    "picks": compare_queries_after_shift,
    "kinds": compare_subclass_weights,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    for study in arguments.studies:
        STUDIES[study](arguments)
