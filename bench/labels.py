"""Label efficiency of gpu_sampling, random sampling and other libraries, on labelled tables.

    python bench/labels.py STUDY --data DIR [--groups tables hard ...] [--seeds 6]
    python bench/labels.py discovery --data DIR --groups rare rare_unseen

Labels are queried from 70% of each table, and average precision (AP) and F1 are measured on the rest.
Random labels train an SVC and extra trees, and the better one is reported for each table.
"""

import argparse
import warnings
from collections import defaultdict
from functools import cached_property, partial
from unittest.mock import Mock, patch

import numpy as np
import pandas as pd
from protocol import GROUPS, MAX_ROWS, ROUNDS, SMALL_ROUNDS, load_tables, split_table
from rare_pools import RARE_GROUPS, list_rare_pools
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesClassifier, IsolationForest, RandomForestClassifier
from sklearn.metrics import average_precision_score, f1_score
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import gpu_sampling as gs
from gpu_sampling.models.ensemble import learner as ensemble_learner
from gpu_sampling.models.ensemble.density_features import DensityFeatures
from gpu_sampling.query_strategies.budget_allocation import BUDGET_ALLOCATION

ROUNDS_TO_200 = (40, *[20] * 8)
METRICS = ["AP", "F1", "positives", "subclasses", "no positive"]


class Trial:
    """One split of one table. Each `run_` method returns the labelled rows, test scores and test flags."""

    def __init__(self, split, seed):
        self.X, self.subclasses, self.X_test, test_subclasses = split(seed)
        self.y = (self.subclasses > 0).astype(int)
        self.y_test = test_subclasses > 0
        self.seed = seed

    @cached_property
    def standardized(self):
        """The pool and the test set as the other libraries get them."""
        encoded = pd.get_dummies(pd.concat(map(pd.DataFrame, (self.X, self.X_test))))
        pool, test = np.split(encoded.fillna(encoded.median()).to_numpy(float), [len(self.y)])
        scaler = StandardScaler().fit(pool)
        return scaler.transform(pool), scaler.transform(test)

    Z = property(lambda self: self.standardized[0])
    Z_test = property(lambda self: self.standardized[1])

    @cached_property
    def default_result(self):
        return self.run_job(ROUNDS)

    def draw_random_rows(self, n):
        return np.random.default_rng(self.seed).permutation(len(self.y))[:n]

    def run_classifier(self, rows, model="SVC"):
        rows = np.asarray(rows, int)
        if len(set(self.y[rows])) < 2:
            return rows, np.zeros(len(self.y_test)), np.zeros(len(self.y_test), bool)
        if model == "SVC":
            scores = SVC(C=10).fit(self.Z[rows], self.y[rows]).decision_function(self.Z_test)
        else:
            trees = ExtraTreesClassifier(random_state=self.seed).fit(self.Z[rows], self.y[rows])
            scores = trees.predict_proba(self.Z_test)[:, 1] - 0.5
        return rows, scores, scores > 0

    def run_random_sampling(self, n, model):
        return self.run_classifier(self.draw_random_rows(n), model)

    def run_grid_sampling(self, name):
        return self.run_classifier(gs.sample(self.X, 100, name, random_state=self.seed).indices)

    def run_job(self, rounds=(), rows=(), job=None):
        """Label `rows`, then pick and label each of `rounds`, in `job` or in a new job."""
        job = job or self.create_job()
        if len(rows):
            job.learn(rows, self.y[np.array(rows)])
        for n in rounds:
            rows = job.pick(n)
            job.learn(rows, self.y[rows])
        scores = np.asarray(job.detector.decision_function(self.X_test))
        return list(job.labels), scores, scores > 0

    def create_job(self):
        return gs.Job(self.X, random_state=self.seed)

    def run_baseline(self, rounds=ROUNDS):
        """Start from isolation forest outliers and random rows, then use uncertainty sampling."""
        normality = IsolationForest(random_state=self.seed).fit(self.Z).score_samples(self.Z)
        initial_rows = np.append(np.argsort(normality)[: rounds[0] // 2], self.draw_random_rows(rounds[0]))
        rows = pd.unique(initial_rows)[: rounds[0]]
        for n in rounds[1:]:
            margins = np.abs(self._fit_and_predict_forest(rows, self.Z) - 0.5)
            margins[rows] = np.inf
            rows = np.append(rows, np.lexsort((normality, margins))[:n])
        return self.run_forest(rows)

    def run_forest(self, rows):
        probabilities = self._fit_and_predict_forest(rows, self.Z_test)
        return rows, probabilities, probabilities > 0.5

    def _fit_and_predict_forest(self, rows, Z):
        forest = RandomForestClassifier(random_state=self.seed).fit(self.Z[rows], self.y[rows])
        return 1 - forest.predict_proba(Z)[:, 0]

    def run_geosketch(self):
        import geosketch

        components = PCA(min(8, self.Z.shape[1]), random_state=0).fit_transform(self.Z)  # its usual input
        return self.run_classifier(geosketch.gs(components, 100, seed=self.seed))

    def run_farthest_point(self):
        import fpsample

        return self.run_classifier(fpsample.fps_sampling(self.Z, 100, start_idx=0))

    def run_scikit_activeml(self):
        from skactiveml.classifier import SklearnClassifier
        from skactiveml.pool import CoreSet, UncertaintySampling

        forest = SklearnClassifier(RandomForestClassifier(random_state=self.seed), classes=[0, 1])
        labels = np.full(len(self.y), np.nan)
        for n in ROUNDS:
            if np.nansum(labels):
                rows = UncertaintySampling(random_state=self.seed).query(self.Z, labels, forest, batch_size=n)
            else:
                rows = CoreSet(random_state=self.seed).query(self.Z, labels, batch_size=n)
            labels[rows] = self.y[rows]
        probabilities = forest.fit(self.Z, labels).predict_proba(self.Z_test)[:, 1]
        return np.flatnonzero(~np.isnan(labels)), probabilities, probabilities > 0.5

    def run_coniferest(self):
        from coniferest.label import Label
        from coniferest.pineforest import PineForest

        forest = PineForest(random_seed=self.seed).fit(self.Z)
        rows = np.zeros(0, int)
        for n in ROUNDS:
            normality = forest.score_samples(self.Z)
            normality[rows] = np.inf
            rows = np.append(rows, np.argsort(normality)[:n])
            forest.fit_known(self.Z, self.Z[rows], np.where(self.y[rows], Label.ANOMALY, Label.REGULAR))
        return rows, -forest.score_samples(self.Z_test), None

    def run_ecod(self):
        """ECOD is transductive, so the pool and the test set are scored together."""
        from pyod.models.ecod import ECOD

        scores, test_scores = np.split(
            ECOD().fit(np.vstack(self.standardized)).decision_scores_, [len(self.y)]
        )
        return np.argsort(-scores)[:200], test_scores, None

    def run_isolation_forest(self):
        forest = IsolationForest(random_state=self.seed).fit(self.Z)
        return np.argsort(forest.score_samples(self.Z))[:200], -forest.score_samples(self.Z_test), None

    def compute_metrics(self, result):
        """Return the values of `METRICS`. The counts are among the labels."""
        rows, scores, flags = result
        f1 = np.nan if flags is None else f1_score(self.y_test, flags, zero_division=0)
        subclasses = self.subclasses[rows][self.y[rows] > 0]
        precision = average_precision_score(self.y_test, scores)
        return precision, f1, len(subclasses), len(set(subclasses)), not len(subclasses)


def evaluate_method(method, trials, **options):
    return np.mean([trial.compute_metrics(method(trial, **options)) for trial in trials], axis=0)


def make_evaluator(method, **options):
    return partial(evaluate_method, method, **options)


def evaluate_random_labels(n, trials):
    means = (evaluate_method(Trial.run_random_sampling, trials, n=n, model=m) for m in ("SVC", "extra trees"))
    return max(means, key=lambda metrics: metrics[0])


def print_comparison(evaluators, group, table_metrics=("AP",)):
    """Each of `evaluators` takes one table's trials. Print each table's metrics, and then the means."""
    results = {table: [evaluate(trials) for evaluate in evaluators.values()] for table, trials in group}
    metrics = np.array(list(results.values()))
    names = list(evaluators)
    for metric in table_metrics:
        frame = pd.DataFrame(metrics[:, :, METRICS.index(metric)].T, names, list(results))
        print(frame.rename_axis(columns=metric).round(2).to_string(), "\n")
    means = pd.DataFrame(metrics.mean(axis=0), names, METRICS)
    print(means.round(3).to_string(), "\n")


def compare_at_100_labels(group):
    """Separate the effect of the query strategy from that of the classifier."""
    evaluators = {
        "job, 20 and then fives": make_evaluator(Trial.run_job, rounds=SMALL_ROUNDS),
        "job, rounds of 40, 20, 20, 20": make_evaluator(lambda trial: trial.default_result),
        "job, 100 at once": make_evaluator(Trial.run_job, rounds=[100]),
        "ensemble on 100 random": make_evaluator(
            lambda trial: trial.run_job(rows=trial.draw_random_rows(100))
        ),
        "extra trees on the job's rounds": make_evaluator(
            lambda trial: trial.run_classifier(trial.default_result[0], "extra trees")
        ),
        "baseline, rounds": make_evaluator(Trial.run_baseline),
    }
    random_evaluators = {f"random labels, {n}": partial(evaluate_random_labels, n) for n in (100, 1000)}
    print_comparison(evaluators | random_evaluators, group)


def compare_libraries(group):
    """Compare with other libraries. For a method that only samples, an SVC is trained on its rows."""
    evaluators = {
        f'gs.sample, "{m}"': make_evaluator(Trial.run_grid_sampling, name=m) for m in ("adaptive", "2rs")
    }
    for name in ("geosketch", "farthest_point", "scikit_activeml", "coniferest"):
        evaluators[name] = make_evaluator(getattr(Trial, f"run_{name}"))
    print_comparison(evaluators, group)


def compare_at_200_labels(group):
    methods = {"job": Trial.run_job, "baseline": Trial.run_baseline}
    print_comparison({name: make_evaluator(methods[name], rounds=ROUNDS_TO_200) for name in methods}, group)


def evaluate_discovery(group):
    evaluators = {"job": make_evaluator(Trial.run_job, rounds=ROUNDS_TO_200)}
    print_comparison(evaluators, group, ("AP", "subclasses", "no positive"))


def compare_outlier_detectors(group):
    """Each detector's 200 top rows are labelled, and its own scores rank the test set."""
    methods = {"ECOD": Trial.run_ecod, "isolation forest": Trial.run_isolation_forest}
    evaluators = {name: make_evaluator(method) for name, method in methods.items()}
    print_comparison(evaluators, group, ("AP", "subclasses", "no positive"))


def run_ablations(group):
    """Disable or change each component of the ensemble, and train on the rows queried by the full one."""

    def evaluate_ablation(patcher, trials):
        rows = {trial: trial.default_result[0] for trial in trials}
        with patcher:
            return evaluate_method(lambda trial: trial.run_job(rows=rows[trial]), trials)

    weights, append_features = ensemble_learner.MEMBER_WEIGHTS, DensityFeatures.append_features

    def append_zeros(densities, X, backend):
        features = append_features(densities, X, backend)
        features[:, X.shape[1] :] = 0
        return features

    patchers = {
        **{f"no {name}": patch.dict(weights, {name: 1e-6}) for name in weights},
        "no density features": patch.object(DensityFeatures, "append_features", append_zeros),
        "no pseudo-negatives": patch.object(ensemble_learner, "_MAX_CANDIDATE_ROWS", 0),
        "gates: 20 iterations, 1,000 rows": patch.multiple(
            ensemble_learner, _GATE_ITERATIONS=20, _MAX_CANDIDATE_ROWS=1000, _MAX_CANDIDATE_FRACTION=1
        ),
        "no cascade": patch.object(ensemble_learner, "_SECOND_STAGE_FRACTIONS", (1, 1)),
        "first stage only": patch.dict(weights, dict.fromkeys(weights.keys() - {"first stage"}, 0)),
    }
    evaluators = {name: partial(evaluate_ablation, patcher) for name, patcher in patchers.items()}
    print_comparison(
        {"full ensemble": make_evaluator(lambda trial: trial.default_result)} | evaluators, group
    )


def ablate_strategies(group):
    """Give each query strategy's budget to the others, and print the paired changes with standard errors."""
    changes = defaultdict(list)
    for _, trials in group:
        for trial in trials:
            is_rare = len(trial.y) > MAX_ROWS
            run_job = partial(trial.run_job, ROUNDS_TO_200 if is_rare else ROUNDS)
            spies = {strategy: Mock(wraps=strategy) for strategy in BUDGET_ALLOCATION}
            allocation = {spies[strategy]: row for strategy, row in BUDGET_ALLOCATION.items()}
            with patch.dict(BUDGET_ALLOCATION, allocation, clear=True):
                expected = trial.compute_metrics(run_job())
            for strategy, spy in list(spies.items())[1:]:  # the first is uncertainty sampling
                with patch.dict(BUDGET_ALLOCATION, remove_strategy(strategy)):
                    actual = trial.compute_metrics(run_job()) if spy.called else expected
                changes[strategy.__name__].append(np.subtract(actual, expected))
    frames = {name: pd.DataFrame(rows, columns=METRICS) for name, rows in changes.items()}
    summary = {name: frame.agg(["mean", "sem"]).unstack() for name, frame in frames.items()}
    print(pd.DataFrame(summary).T.round(3).to_string(), "\n")


def remove_strategy(removed):
    """Return the allocation without one strategy. Each phase's percentages keep their sum."""
    table = np.array(list(BUDGET_ALLOCATION.values()))
    rest = table * [[strategy is not removed] for strategy in BUDGET_ALLOCATION]
    cumulative = np.rint(rest.cumsum(axis=0) * table.sum(axis=0) / rest.sum(axis=0)).astype(int)
    return dict(zip(BUDGET_ALLOCATION, np.diff(cumulative, axis=0, prepend=0).tolist(), strict=True))


def evaluate_stopping_rule(group):
    """Double the labels once a job converges. Convergence was premature if AP or F1 gains over 0.03."""
    records = []
    for table, trials in group:
        for trial in trials:
            job = trial.create_job()
            result = trial.run_job([40], job=job)
            while job.rounds[-1].more_labels_help and len(job.labels) < 400:
                result = trial.run_job([20], job=job)
            if job.rounds[-1].more_labels_help:
                records.append((table, False, np.nan, np.nan))
                continue
            label_count = len(job.labels)
            before = trial.compute_metrics(result)
            after = trial.compute_metrics(trial.run_job([20] * (label_count // 20), job=job))
            records.append((table, True, label_count, float(max(np.subtract(after, before)[:2]) > 0.03)))
    runs = pd.DataFrame(records, columns=["table", "converged by 400", "at labels", "premature"])
    print(runs.groupby("table").mean().round(2).to_string())
    print(f"Premature in {runs['premature'].sum():.0f} of {runs['converged by 400'].sum()} converged runs.\n")


def compute_learning_curves(group):
    """Return the mean AP against the number of labels, for each method."""
    sizes, random_sizes = (40, 60, 100, 200), (40, 100, 200, 500, 1000, 2000, 4000)
    curves = defaultdict(list)
    for _, trials in group:
        for trial in trials:
            job, job_curve = trial.create_job(), {}
            trial.run_job([20], job=job)
            for size, increment in zip(sizes, np.diff([20, *sizes]), strict=True):
                job_curve[size] = trial.compute_metrics(trial.run_job([10] * (increment // 10), job=job))[0]
            curves["gs.Job"].append(job_curve)
            rows = trial.run_baseline(ROUNDS_TO_200)[0]
            curves["baseline"].append(
                {n: trial.compute_metrics(trial.run_forest(rows[:n]))[0] for n in sizes}
            )
        curves["random labels"].append({n: evaluate_random_labels(n, trials)[0] for n in random_sizes})
    return {name: pd.DataFrame(points).mean() for name, points in curves.items()}


def plot_learning_curves(curves_by_group, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(curves_by_group), 3.4), layout="constrained")
    subplots = figure.subplots(1, len(curves_by_group), squeeze=False)[0]
    for axes, (group, curves) in zip(subplots, curves_by_group.items(), strict=True):
        print(group, pd.DataFrame(curves).round(3).to_string(), sep="\n")
        for name, curve in curves.items():
            axes.semilogx(curve, "o-", label=name)
        ticks = curves["random labels"].index
        axes.set(
            title=f"{'easy' if group == 'tables' else group} tables",
            xlabel="labels",
            ylabel="mean average precision",
        )
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


STUDIES = {
    "hundred": compare_at_100_labels,
    "peers": compare_libraries,
    "two_hundred": compare_at_200_labels,
    "discovery": evaluate_discovery,
    "outliers": compare_outlier_detectors,
    "members": run_ablations,
    "strategies": ablate_strategies,
    "settling": evaluate_stopping_rule,
    "curves": compute_learning_curves,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--data", required=True, help="see docs/developing.md")
    parser.add_argument("--groups", nargs="+", choices=GROUPS + RARE_GROUPS, default=["tables", "hard"])
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--picture", default="label-curves.png", help="the output path of the curves study")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {}
    for name in args.groups:
        print(f"## {name}", flush=True)
        if name in RARE_GROUPS:
            splits = list_rare_pools(args.data, name)
        else:
            splits = {
                table: partial(split_table, *data) for table, data in load_tables(args.data, name).items()
            }
        group = (
            (table, [Trial(split, seed) for seed in range(args.seeds)]) for table, split in splits.items()
        )
        results[name] = STUDIES[args.study](group)
    if args.study == "curves":
        plot_learning_curves(results, args.picture)


if __name__ == "__main__":
    main()
