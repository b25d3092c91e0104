"""Rows read to certify a recall target, against a script and ASReview, and how often a stop is wrong.

    python bench/review.py --data DIR [--seeds 3] [--target 0.95] job script [--tables NAME ...]
    python bench/review.py --seeds 100 --target 0.8 validity

ASReview pins its own libraries, so run it in a separate environment:

    python bench/review.py --data DIR asreview --tables kitchenham

docs/developing.md says where the data comes from.
"""

import argparse
import logging
import time
from pathlib import Path

import numpy as np
import pandas as pd
from protocol import load_tables
from scipy.stats import hypergeom
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

ROUND_SIZE, MAX_ROWS = 50, 20_000
REFIT_GROWTH = 1.05  # a peer is refitted after each round, once its labels have grown by this factor


def load_pools(directory):
    """Return {name: (X, y)}. A larger table is subsampled to MAX_ROWS."""
    studies = pd.read_csv(directory / "files" / "kitchenham_2010.csv.gz")
    machines = pd.read_csv(directory / "files" / "ai4i2020.csv")
    traffic = pd.read_csv(directory / "files" / "traffic.csv.gz")
    pools = {
        "kitchenham": (studies[["title", "abstract"]], studies["label_included"].to_numpy() > 0),
        "ai4i2020": (machines.iloc[:, 2:8], machines["Machine failure"].to_numpy() > 0),
        "traffic": (traffic.drop(columns="kind"), (traffic["kind"] != "normal").to_numpy()),
    }
    for name, (X, y) in (load_tables(directory, "tables") | load_tables(directory, "hard")).items():
        rows = np.sort(np.random.default_rng(0).permutation(len(y))[:MAX_ROWS])
        pools[name] = X[rows], y[rows] > 0
    return pools


def run_job(X, y, seed, target):
    """Return the rows read, and the positives found."""
    import gpu_sampling as gs

    job = gs.Job(X, random_state=seed)
    while not (status := job.get_review_status(target)).can_stop:
        n = status.audit_size
        rows = job.audit(n) if n else job.pick(ROUND_SIZE, strategy="relevance")
        job.learn(rows, y[rows])
    return status.read_count, y[status.found_rows].sum()


def passes_hypergeometric_test(labels, row_count, target):
    """Callaghan and Müller-Hansen (2020): treat each suffix of the reading as a random sample."""
    hits = np.cumsum(labels[::-1])
    sizes = np.flatnonzero(np.diff(hits, append=-1)) + 1  # the longest suffix with each number of positives
    hits, found_count = hits[sizes - 1], labels.sum()
    null_counts = np.floor(found_count / target + 1 - (found_count - hits))
    populations = row_count - len(labels) + sizes
    is_low = hits < null_counts * sizes / populations  # no other suffix can pass, and the CDF is slow
    arguments = (array[is_low] for array in (hits, populations, null_counts, sizes))
    return (hypergeom.cdf(*arguments) < 0.05).any()


def read_top_scores(rank_rows, y, seed, target):
    """Read random rows until both classes are seen, then the top scores, until the test passes."""
    order, rows, fitted_count = np.random.default_rng(seed).permutation(len(y)), np.zeros(0, int), 0
    while len(rows) < len(y) and not (y[rows].any() and passes_hypergeometric_test(y[rows], len(y), target)):
        if 0 < y[rows].sum() < len(rows) and len(rows) >= REFIT_GROWTH * fitted_count:
            order, fitted_count = rank_rows(rows), len(rows)
        rows = np.append(rows, order[~np.isin(order, rows)][:ROUND_SIZE])
    return len(rows), y[rows].sum()


def run_script(X, y, seed, target):
    """TF-IDF and a logistic regression for text, and otherwise a random forest."""
    model = RandomForestClassifier(class_weight="balanced_subsample", random_state=seed)
    if isinstance(X, pd.DataFrame) and "abstract" in X:
        model = LogisticRegression(class_weight="balanced")
        X = TfidfVectorizer(sublinear_tf=True).fit_transform(X["title"] + " " + X["abstract"].fillna(""))
    elif isinstance(X, pd.DataFrame):
        X = pd.get_dummies(X).to_numpy(float)
    shuffled = np.random.default_rng(seed).permutation(len(y))  # breaks ties

    def rank_rows(rows):
        scores = model.fit(X[rows], y[rows]).predict_proba(X)[shuffled, 1]
        return shuffled[np.argsort(-scores, kind="stable")]

    return read_top_scores(rank_rows, y, seed, target)


def run_asreview(X, y, seed, target):
    """ASReview's default model reads titles and abstracts. It stops by the script's test."""
    from asreview import ActiveLearningCycle
    from asreview.models.models import get_ai_config

    cycle = ActiveLearningCycle.from_meta(get_ai_config()["value"])
    features = cycle.transform(X.fillna(""))

    def rank_rows(rows):
        cycle.fit(features[rows], y[rows].astype(int))
        return cycle.rank(features)

    return read_top_scores(rank_rows, y, seed, target)


def compare_reads(method, pools, seed_count, target):
    print(f"| {method.__name__} | rows | positives | reads | lowest recall | CPU seconds |")
    for name, (X, y) in pools.items():
        start = time.process_time()
        reads, found = np.transpose([method(X, y, seed, target) for seed in range(seed_count)])
        seconds, recall = (time.process_time() - start) / seed_count, found.min() / y.sum()
        print(f"| {name} | {len(y):,} | {y.sum():,} | {reads.mean():,.0f} | {recall:.3f} | {seconds:.1f} |")


def measure_validity(seed_count, target):
    """60 positives are easy to find. The others look exactly like normal rows."""
    print("| hidden positives | job stops wrongly | script stops wrongly |")
    for hidden_count in np.ceil(60 * (1 / target - 1) * np.array([1.1, 2])).astype(int):
        y, is_wrong = np.arange(1000) < 60 + hidden_count, []
        for seed in range(seed_count):
            X = np.random.default_rng(seed).normal(size=(len(y), 3))
            X[:60, 0] += 6
            is_wrong.append([run(X, y, seed, target)[1] < target * y.sum() for run in (run_job, run_script)])
        print(f"| {hidden_count} |", *(f"{rate:.1%} |" for rate in np.mean(is_wrong, axis=0)))


if __name__ == "__main__":
    methods = {"job": run_job, "script": run_script, "asreview": run_asreview}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=[*methods, "validity"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--target", type=float, default=0.95)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for study in args.studies:
        if study == "validity":
            measure_validity(args.seeds, args.target)
        else:
            pools = load_pools(args.data)
            compare_reads(
                methods[study], {n: pools[n] for n in args.tables or pools}, args.seeds, args.target
            )
