"""Gated self-training on real tables: Takamiya's Table 1, its ROC curves, and the no-harm check.

    python bench/self_training.py --data DIR [--only table1|harm] [--draws 50] [--roc FILE] [--svc]

DIR holds files/ (the wilt and pima CSV files) and tables/ (one .npz of X and y per table).
Exits 1 if the defaults miss a target.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.semi_supervised import SelfTrainingClassifier

import gpu_sampling as gs
from gpu_sampling import GatedSelfTrainingClassifier

MAX_AUC_LOSS = 0.01
MAX_TEST_ROWS = 20_000
FALSE_POSITIVE_RATES = np.linspace(0, 1, 101)


class PaperSetting(NamedTuple):
    labelled: tuple[int, int]  # normal, rare
    unlabelled: tuple[int, int]
    density_threshold: float
    class_threshold: float
    target_auc: float


PAPER_SETTINGS = {
    "wilt": PaperSetting((100, 10), (300, 30), 1e-6, 0.8, target_auc=0.95),
    "pima": PaperSetting((20, 10), (60, 30), 1e-13, 0.99, target_auc=0.775),
}

VARIANTS: dict[str, dict[str, Any]] = {
    "supervised": {"max_iter": 0},
    "no gate": {"density_gate": False, "class_gate": False},
    "class gate": {"density_gate": False},
    "density gate": {"class_gate": False},
    "both gates": {},
}


class Split(NamedTuple):
    X: np.ndarray
    y: np.ndarray  # −1 where unlabelled
    X_test: np.ndarray
    y_test: np.ndarray

    def standardize(self) -> Split:
        mean, deviation = self.X.mean(axis=0), self.X.std(axis=0)
        deviation[deviation == 0] = 1
        return self._replace(X=(self.X - mean) / deviation, X_test=(self.X_test - mean) / deviation)

    def fit_and_score(self, model: Any) -> np.ndarray:
        return model.fit(self.X, self.y).decision_function(self.X_test)

    def compute_auc(self, model: Any) -> float:
        return roc_auc_score(self.y_test, self.fit_and_score(model))


def iter_splits(X: np.ndarray, y: np.ndarray, labelled: Any, unlabelled: Any, count: int) -> Iterator[Split]:
    """Yield `count` random splits with these sizes per class. The remaining rows are the test set."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        by_class = [
            np.split(rng.permutation(np.flatnonzero(y == label)), np.cumsum(sizes))
            for label, sizes in enumerate(zip(labelled, unlabelled, strict=True))
        ]
        labelled_rows, unlabelled_rows, _ = (np.concatenate(pair) for pair in zip(*by_class, strict=True))
        test = np.concatenate([parts[2][:MAX_TEST_ROWS] for parts in by_class])
        labels = np.r_[y[labelled_rows], np.full(len(unlabelled_rows), -1)]
        yield Split(X[np.r_[labelled_rows, unlabelled_rows]], labels, X[test], y[test])


def read_paper_table(directory: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    if name == "pima":
        table = np.loadtxt(directory / "pima-indians-diabetes.csv", delimiter=",")
        return table[:, :-1], table[:, -1].astype(int)
    paths = [directory / f"wilt_{part}.csv" for part in ("training", "testing")]
    table = np.concatenate([np.loadtxt(path, str, delimiter=",", skiprows=1) for path in paths])
    return table[:, 1:].astype(float), (table[:, 0] == "w").astype(int)


def build_paper_models(setting: PaperSetting) -> dict[str, Any]:
    options = {
        "density_threshold": setting.density_threshold,
        "class_threshold": setting.class_threshold,
        "guard": False,
        "clip": False,
    }
    models = {
        f"{covariances}, {variant}": GatedSelfTrainingClassifier(shrinkage=shrinkage, **options, **switches)
        for covariances, shrinkage in [("empirical", 0), ("shrunk", "auto")]
        for variant, switches in VARIANTS.items()
    }
    quadratic = QuadraticDiscriminantAnalysis(reg_param=0.01)
    reference = SelfTrainingClassifier(quadratic, threshold=setting.class_threshold, max_iter=20)
    return models | {
        "scikit-learn": reference,
        "defaults, supervised": GatedSelfTrainingClassifier(max_iter=0),
        "defaults": GatedSelfTrainingClassifier(),
    }


def reproduce_table_1(directory: Path, count: int, roc_path: Path | None) -> bool:
    columns, curves, meets_targets = {}, {}, True
    for name, setting in PAPER_SETTINGS.items():
        X, y = read_paper_table(directory, name)
        raw = list(iter_splits(X, y, setting.labelled, setting.unlabelled, count))
        models = build_paper_models(setting)
        for scaling, splits in [("raw", raw), ("standardised", [split.standardize() for split in raw])]:
            aucs = {
                label: np.array([split.compute_auc(model) for split in splits])
                for label, model in models.items()
            }
            columns[f"{name}, {scaling}"] = {
                label: f"{values.mean():.3f} ± {values.std():.3f}" for label, values in aucs.items()
            }
            meets_targets &= aucs["defaults"].mean() >= setting.target_auc
        if roc_path:
            plotted = ("empirical, supervised", "empirical, both gates", "scikit-learn", "defaults")
            curves[name] = {label: compute_mean_roc(splits, models[label]) for label in plotted}
    print_table("AUC", {label: {name: columns[name][label] for name in columns} for label in models})
    if roc_path:
        plot_curves(curves, roc_path)
    return meets_targets


def compute_mean_roc(splits: list[Split], model: Any) -> np.ndarray:
    curves = (roc_curve(split.y_test, split.fit_and_score(model))[:2] for split in splits)
    return np.mean([np.interp(FALSE_POSITIVE_RATES, *curve) for curve in curves], axis=0)


def plot_curves(curves: dict[str, dict[str, np.ndarray]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    for axes, (name, lines) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        for label, rates in lines.items():
            axes.plot(FALSE_POSITIVE_RATES, rates, label=label)
        axes.set(title=f"{name}, standardised", xlabel="false positive rate", ylabel="true positive rate")
        axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)


def check_no_harm(directory: Path, count: int, estimator: Any) -> bool:
    """10 rare and 100 normal labels; half of the other rows, up to 20,000, are the unlabelled pool."""
    rows = {}
    for path in sorted(directory.glob("*.npz")):
        with np.load(path) as table:
            X, y = table["X"], table["y"].astype(int)
        unlabelled = ((np.bincount(y) - (100, 10)) * min(0.5, 20_000 / len(y))).astype(int)
        splits = (split.standardize() for split in iter_splits(X, y, (100, 10), unlabelled, count))
        rows[path.stem] = np.mean([compare_variants(split, estimator) for split in splits], axis=0)
    rows["mean"] = np.mean(list(rows.values()), axis=0)
    headers = ("supervised", "defaults", "guard off", "fell back")
    cells = {name: {h: f"{v:.3f}" for h, v in zip(headers, row, strict=True)} for name, row in rows.items()}
    print_table("mean AUC", cells)
    gains = {name: row[1] - row[0] for name, row in rows.items()}
    return min(gains.values()) >= -MAX_AUC_LOSS and (gains["mean"] > 0 or estimator is not None)


def compare_variants(split: Split, estimator: Any) -> list[float]:
    variants = {"max_iter": 0}, {}, {"guard": False}
    supervised, default, unguarded = (
        GatedSelfTrainingClassifier(estimator, **options) for options in variants
    )
    aucs = [split.compute_auc(model) for model in (supervised, default, unguarded)]
    return [*aucs, default.fell_back_]


def print_table(title: str, rows: dict[str, dict[str, str]]) -> None:
    headers = list(next(iter(rows.values())))
    lines = [[title, *headers], ["---"] * (len(headers) + 1)]
    lines += [[name, *cells.values()] for name, cells in rows.items()]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["table1", "harm"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=50)
    parser.add_argument("--roc", type=Path, help="the output path of the ROC plot")
    parser.add_argument("--svc", action="store_true", help="run the no-harm check with gs.SVC as the learner")
    args = parser.parse_args()
    meets_targets = True
    if args.only != "harm":
        meets_targets &= reproduce_table_1(args.data / "files", args.draws, args.roc)
    if args.only != "table1":
        meets_targets &= check_no_harm(args.data / "tables", args.draws, gs.SVC() if args.svc else None)
    print("The defaults met every target." if meets_targets else "The defaults missed a target.")
    return 0 if meets_targets else 1


if __name__ == "__main__":
    sys.exit(main())
