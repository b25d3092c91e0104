"""What stored scores and candidate sets save on large pools, and what candidate sets cost in accuracy.

python bench/large_pools.py speed
python bench/large_pools.py accuracy --data DIR [--seeds 6]
"""

import argparse
import logging
import time
from unittest.mock import patch

import numpy as np
import pandas as pd
from harness import describe_machine
from protocol import ROUNDS, load_tables, split_table
from sklearn.metrics import average_precision_score

import gpu_sampling as gs
from gpu_sampling.backends import cpu
from gpu_sampling.query_strategies import uncertainty
from gpu_sampling.query_strategies.candidate_set import CandidateRule

ENLARGED_ROWS, PREVALENCES = 300_000, (2e-4, 2e-3, 2e-2)
ACCURACY_ROUNDS = (40, *[10] * 12)


def run_rounds(job, y, sizes):
    for n in sizes:
        rows = cpu.to_host(job.pick(n))
        job.learn(rows, y[rows])


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def make_heavy_tailed_pool(n_rows, prevalence, seed):
    X = np.random.default_rng(seed).standard_normal((n_rows, 16), np.float32)
    margins = X[:, 0] + X[:, 1] ** 2
    np.exp(X[:, 8:], out=X[:, 8:])
    return X, margins > np.quantile(margins, 1 - prevalence)


def run_whole_job(job, y):
    run_rounds(job, y, ROUNDS[:1])
    if not any(job.labels.values()):  # so that every later round has a decision boundary to search
        job.learn([np.argmax(y)], [1])
    run_rounds(job, y, ROUNDS[1:])
    job.suspects(100)
    rows = cpu.to_host(job.audit(200))
    job.learn(rows, y[rows])
    job.estimate()
    job.set_threshold(flags=1000)
    job.set_threshold(recall=0.8)


def benchmark_speed():
    print(describe_machine())
    X, y = make_heavy_tailed_pool(10_000, 0.02, 0)
    run_whole_job(gs.Job(X, random_state=0), y)  # imports every module
    records = []
    for seed, prevalence in enumerate(PREVALENCES):
        record = {"prevalence": prevalence}
        for name, n_rows in (("2×10^5", 200_000), ("10^7", 10**7)):
            X, y = make_heavy_tailed_pool(n_rows, prevalence, seed)
            job = gs.Job(X, random_state=seed)
            job_seconds = measure_seconds(run_whole_job, job, y)
            scan_seconds = min(measure_seconds(job.detector.decision_function, X) for _ in range(2))
            record[f"round of 5, {name} rows, s"] = measure_seconds(run_rounds, job, y, [5] * 20) / 20
        record["ratio"] = record["round of 5, 10^7 rows, s"] / record["round of 5, 2×10^5 rows, s"]
        records.append(record | {"job, s": job_seconds, "in scoring scans": job_seconds / scan_seconds})
    print(pd.DataFrame(records).round(4).to_string(index=False))


def enlarge_pool(X, y, prevalence, seed):
    """A smoothed bootstrap of each class."""
    rng = np.random.default_rng(seed)
    labels = rng.random(ENLARGED_ROWS) < prevalence
    positives, negatives = (rng.choice(np.flatnonzero((y > 0) == label), len(labels)) for label in (1, 0))
    spread = np.subtract(*np.quantile(X, [0.75, 0.25], axis=0))
    noise = 0.1 * spread * rng.standard_normal((len(labels), X.shape[1]))
    return (X[np.where(labels, positives, negatives)] + noise).astype(np.float32), labels


def evaluate_job(X, y, X_test, y_test, seed):
    """Return the average precision, and the number of scans for candidates."""
    job = gs.Job(X, random_state=seed)
    job.learn([np.argmax(y)], [1])
    with patch.object(CandidateRule, "draw_rows", autospec=True, side_effect=CandidateRule.draw_rows) as draw:
        run_rounds(job, y, ACCURACY_ROUNDS)
    return average_precision_score(y_test > 0, job.detector.decision_function(X_test)), draw.call_count


def benchmark_accuracy(data_directory, seed_count):
    records = []
    for name, table in load_tables(data_directory).items():
        for seed in range(seed_count):
            X, y, X_test, y_test = split_table(*table, seed)
            prevalence = PREVALENCES[seed % len(PREVALENCES)]
            trial = (*enlarge_pool(X, y, prevalence, seed), X_test, y_test, seed)
            precision, scan_count = evaluate_job(*trial)
            with patch.object(uncertainty, "_SIZE_RATIO", np.inf):
                records.append((name, prevalence, precision, evaluate_job(*trial)[0], scan_count))
    frame = pd.DataFrame(records, columns=["table", "prevalence", "candidate set", "every row", "scans"])
    for column in ("table", "prevalence"):
        print(frame.groupby(column)[["candidate set", "every row", "scans"]].mean().round(3))
    differences = frame["candidate set"] - frame["every row"]
    print(f"AP changes by {differences.mean():+.4f} ± {differences.sem():.4f}.")
    print(f"{frame['scans'].mean():.1f} scans in {len(ACCURACY_ROUNDS)} rounds.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["speed", "accuracy"])
    parser.add_argument("--data")
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if arguments.study == "speed":
        benchmark_speed()
    else:
        benchmark_accuracy(arguments.data, arguments.seeds)


if __name__ == "__main__":
    main()
