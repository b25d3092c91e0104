"""The bias that imported labels leave in the threshold, the probabilities and the estimates.

python bench/imports.py --data DIR
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, precision_recall_curve

import gpu_sampling as gs
from gpu_sampling.utils.formatting import format_table

MAX_ROWS, IMPORT_SIZE, AUDIT_SIZE = 12_000, 300, 100
HEADERS = ["imported rows", "F1", "best F1", "sum of probabilities", "estimated positives", "coverage"]


def select_rows(scheme, X, y, rng):
    positives, negatives = np.flatnonzero(y), np.flatnonzero(~y)
    count = min(IMPORT_SIZE, len(positives) // 2)
    if scheme == "random":
        return rng.choice(len(y), 2 * IMPORT_SIZE, replace=False)
    if scheme == "alerts of a rule":  # the extremes of one of the two most correlated features
        correlations = (X - X.mean(axis=0)).T @ y / (X.std(axis=0) + 1e-12)
        j = np.argsort(-abs(correlations))[rng.integers(2)]
        return np.argsort(-X[:, j] * np.sign(correlations[j]), kind="stable")[:IMPORT_SIZE]
    groups = (positives,) if scheme == "positives only" else (positives, negatives)
    return np.concatenate([rng.choice(group, count, replace=False) for group in groups])


def measure_import(scheme, X, y, seed):
    """The sum and the estimate are ratios to the true count. Only the estimate follows an audit."""
    rows = select_rows(scheme, X, y, np.random.default_rng(seed))
    frame = pd.DataFrame(X).add_prefix("x").rename_axis("key")
    job = gs.Job(frame, features=list(frame), random_state=seed)
    job.import_labels(pd.DataFrame({"key": rows, "label": y[rows]}))
    scores, total = job.detector.decision_function(frame), job.detector.predict_proba(frame)[:, 1].sum()
    precision, recall, _ = precision_recall_curve(y, scores)
    best_f1 = np.max(2 * precision * recall / (precision + recall + 1e-12))
    job.learn(audited := job.audit(AUDIT_SIZE), y[audited])
    positives, count = job.estimate().positives, y.sum()
    is_covered = positives.low <= count <= positives.high
    return f1_score(y, scores > 0), best_f1, total / count, positives.value / count, is_covered


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    pools = []
    for path in sorted([*args.data.glob("tables/*.npz"), *args.data.glob("hard/*.npz")]):
        X, y = (np.load(path)[name] for name in "Xy")
        rows = np.random.default_rng(0).permutation(len(y))[:MAX_ROWS]
        if X.shape[1] <= 100 and y[rows].sum() >= 60:
            pools.append((X[rows], y[rows].astype(bool)))
    lines = []
    for scheme in ("positives only", "equal classes", "alerts of a rule", "random"):
        results = [measure_import(scheme, X, y, seed) for X, y in pools for seed in range(args.seeds)]
        lines.append([scheme, *(f"{value:.2f}" for value in np.nanmean(results, axis=0))])
    print(f"{len(pools)} tables, {args.seeds} seeds\n{format_table(HEADERS, lines, has_names=True)}")


if __name__ == "__main__":
    main()
