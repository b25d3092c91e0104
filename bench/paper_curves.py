"""Redraw the curves of Tagawa's paper: ratio error, recall and accuracy against sample size.

python bench/paper_curves.py [--out bench/out/paper_curves.png]
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gpu_sampling as gs

POOLS = [(10**4, 2, 0.039), (10**6, 4, 0.081)]
SIZES = range(20, 101, 10)
METRICS = ("ratio error", "recall", "accuracy")
RATIO_SEEDS, SVM_SEEDS = 100, 30


def compute_curves(X, y, method):
    """Return (sizes, metrics) means over seeds. Samples are nested, so one draw per seed serves all sizes."""
    grid = gs.Grid(X, method)
    draws = [grid.sample(max(SIZES), random_state=seed).indices for seed in range(RATIO_SEEDS)]
    results = []
    for n in SIZES:
        metrics = [gs.measures(y, fit_and_predict(X, y, rows[:n])) for rows in draws[:SVM_SEEDS]]
        ratio_error = np.mean([gs.ratio_error(y, y[rows[:n]]) for rows in draws])
        results.append([ratio_error, *np.mean([(m.recall, m.accuracy) for m in metrics], axis=0)])
    return np.array(results)


def fit_and_predict(X, y, rows):
    if not y[rows].any():
        return np.zeros_like(y)
    return gs.SVC().fit(X[rows], y[rows]).predict(X)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("bench/out/paper_curves.png"))
    args = parser.parse_args()
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    print(f"| pool, N = {max(SIZES)} | method | {' | '.join(METRICS)} |\n|---|---|---|---|---|")
    for axes, (n_rows, n_features, positive_fraction) in zip(
        figure.subplots(len(POOLS), 3), POOLS, strict=True
    ):
        X, y = gs.paper_pool(n_rows, n_features, positive_fraction)
        pool_name = f"{n_rows:,} × {n_features}"
        for method in ("2rs", "srs"):
            results = compute_curves(X, y, method)
            print(
                f"| {pool_name} | {method.upper()} | {' | '.join(f'{value:.3f}' for value in results[-1])} |"
            )
            for axis, name, values in zip(axes, METRICS, results.T, strict=True):
                axis.plot(SIZES, values, marker="o", label=method.upper())
                axis.set(title=f"{name}, {pool_name}", xlabel="labelled rows N")
        axes[0].legend()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=80)


if __name__ == "__main__":
    main()
