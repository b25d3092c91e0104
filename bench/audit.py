"""Coverage of confidence intervals and guarantees, and errors of estimates, probabilities and thresholds.

python bench/audit.py --data DIR [--group tables] [--runs 100] [--cache FILE] [STUDY ...]

A few jobs are trained on each table, and their scores are kept. Each run draws a new audit of one job with
the library's code, on a pool that holds only those scores. STUDIES maps each study name to its function.
"""

import argparse
import pickle
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from protocol import ROUNDS, load_tables, split_table
from scipy.stats import beta

import gpu_sampling as gs
from gpu_sampling.detector.calibration import LabelledScores, fit_calibration
from gpu_sampling.detector.score_bins import BINS_PER_SIDE
from gpu_sampling.evaluation.audit_design import draw_audit
from gpu_sampling.evaluation.audit_planning import forecast_audits
from gpu_sampling.evaluation.audit_statistics import compute_audit_statistics
from gpu_sampling.evaluation.estimates import compute_intervals
from gpu_sampling.evaluation.score_store import ScoreStore
from gpu_sampling.evaluation.strata import LabelHistory
from gpu_sampling.evaluation.thresholds import (
    ThresholdTarget,
    compute_bin_offset,
    estimate_audit_size,
    estimate_threshold_bin,
    find_guaranteed_bin,
)
from gpu_sampling.execution import open_pool
from gpu_sampling.execution.concatenated_pool import ConcatenatedPool
from gpu_sampling.job.job import get_context
from gpu_sampling.preprocessing.scaling import select_reference_rows

JOBS_PER_TABLE, RANDOM_SAMPLE_SIZE = 3, 200
METRICS = ("count", "precision", "recall")


class TrainedJob(NamedTuple):
    scores: np.ndarray  # (rows, 2): after the last round, and after the first
    y: np.ndarray
    pool_size: int  # later rows are the test split
    training_rows: np.ndarray
    out_of_fold_scores: np.ndarray


def train_job(X, y, seed):
    X_pool, y_pool, X_test, y_test = split_table(X, y, seed)
    job, scores = gs.Job(X_pool, random_state=seed, device="cpu"), []
    for round_number, n in enumerate(ROUNDS, 1):
        rows = job.pick(n)
        job.learn(rows, y_pool[rows])
        if round_number in (1, len(ROUNDS)):
            scores.insert(0, job.detector.decision_function(np.vstack([X_pool, X_test])))
    context = get_context(job)
    model = context.get_or_train_model(context.state)
    y = np.append(y_pool, y_test) > 0
    return TrainedJob(
        np.column_stack(scores), y, len(y_pool), model.labels.rows, model.get_out_of_fold_scores()
    )


@dataclass(frozen=True)
class ColumnScorer:
    """A stub of `Scorer` that reads precomputed scores from a column."""

    column: int = 0
    threshold: float = 0.0
    model = SimpleNamespace(is_array_only=True)

    def score_block(self, block):
        return block.values[:, self.column] - self.threshold

    def to_dict(self):
        return vars(self)


class SimulatedJob:
    def __init__(self, trained, seed):
        self.trained = trained
        self.seed = seed
        self.rng = np.random.default_rng([seed, 1])
        self.scores, self.y = trained.scores[: trained.pool_size], trained.y[: trained.pool_size]
        self.parts = [range(trained.pool_size)]
        self.training_scores = dict(zip(trained.training_rows, trained.out_of_fold_scores, strict=True))
        self.history = LabelHistory(seed, trained.training_rows, {}, [], 0)
        self.label_rows(trained.training_rows)

    @property
    def score_store(self):
        pools = [open_pool(self.scores[part.start : part.stop]) for part in self.parts]
        return ScoreStore(ConcatenatedPool(pools))

    def label_rows(self, rows):
        labels = self.history.labels | dict(zip(rows.tolist(), self.y[rows].tolist(), strict=True))
        self.history = replace(self.history, labels=labels, queried=np.union1d(self.history.queried, rows))

    def draw_audit(self, n, scorer=None, **options):
        history, scorer = self.history, scorer or ColumnScorer()
        n = min(n, len(self.y) - len(history.queried))
        audit = draw_audit(self.score_store, self.parts, scorer, history.queried, n, self.seed, **options)
        queried = np.append(history.queried, audit.rows)
        self.history = replace(history, queried=queried, audits=[*history.audits, audit])
        return np.array(audit.rows)

    def run_audit(self, n, scorer=None, **options):
        self.label_rows(self.draw_audit(n, scorer, **options))

    def add_drifted_part(self):
        """Add the test split, where 50% of positives and 3% of negatives get the other class's scores."""
        pool_size = self.trained.pool_size
        scores, y = self.trained.scores[pool_size:], self.trained.y[pool_size:]
        negative_rows = self.rng.choice(np.flatnonzero(~y), len(y))
        positive_rows = self.rng.choice(np.flatnonzero(y), len(y))
        swapped_scores = scores[np.where(y, negative_rows, positive_rows)]
        is_swapped = self.rng.random(len(y)) < np.where(y, 0.5, 0.03)
        self.scores = np.vstack([self.scores, np.where(is_swapped[:, None], swapped_scores, scores)])
        self.y = self.trained.y
        self.parts.append(range(pool_size, len(self.y)))

    def get_training_scores(self):
        rows = np.array(sorted(self.training_scores))
        return rows, LabelledScores(np.array([self.training_scores[row] for row in rows]), self.y[rows])

    def compute_statistics(self):
        rows, scores = self.get_training_scores()
        return compute_audit_statistics(
            self.score_store, self.parts, ColumnScorer(), self.history, rows, scores
        )

    def compute_true_metrics(self, offset=0.0, part=None):
        rows = slice(None) if part is None else self.parts[part]
        y, flagged = self.y[rows], self.scores[rows, 0] > offset
        precision = y[flagged].mean() if flagged.any() else np.nan
        return {"count": y.sum(), "precision": precision, "recall": y[flagged].sum() / y.sum()}

    def evaluate_intervals(self, part=None):
        """Return coverage, errors, and the count interval's width relative to simple random sampling."""
        count, precision, recall, _ = compute_intervals(
            self.compute_statistics().select_part(part), BINS_PER_SIDE
        )
        truth = self.compute_true_metrics(part=part)
        # Precision is NaN if no row is flagged, which excludes the run from its coverage.
        coverage = {
            f"{name} coverage": np.nan if np.isnan(value) else interval.low <= value <= interval.high
            for (name, value), interval in zip(truth.items(), (count, precision, recall), strict=True)
        }
        n = RANDOM_SAMPLE_SIZE
        positive_count = self.y[self.rng.choice(len(self.y), n, replace=False)].sum()
        low = beta.ppf(0.025, positive_count, n - positive_count + 1) if positive_count else 0
        random_width = (beta.ppf(0.975, positive_count + 1, n - positive_count) - low) / self.y.mean()
        return coverage | {
            "count error": abs(count.value / truth["count"] - 1),
            "random sample error": abs(positive_count / n / self.y.mean() - 1),
            "recall error": abs(recall.value - truth["recall"]),
            "width ratio": (count.high - count.low) / truth["count"] / random_width,
        }


def run_single_audit(job, n):
    job.run_audit(n)
    return job.evaluate_intervals()


def run_half_audit(job):
    job.label_rows(job.draw_audit(100)[:50])
    return job.evaluate_intervals()


def run_stopped_audit(job, drawn_count):
    """Stop just before or after a positive, or not at all. A run covers only if all of those stops do.

    With `drawn_count` None, the intervals treat each prefix as an audit of fixed size.
    """
    rows, history = job.draw_audit(100), job.history
    indices = np.flatnonzero(job.y[rows])
    results = []
    for size in sorted({*indices, *(indices + 1), len(rows)} - {0}):
        audit = replace(history.audits[0], rows=rows[:size].tolist(), drawn_count=drawn_count)
        job.history = replace(history, queried=np.setdiff1d(history.queried, rows[size:]), audits=[audit])
        job.label_rows(rows[:size])
        results.append(job.evaluate_intervals())
    names = [f"{metric} coverage" for metric in METRICS]
    return {name: np.min([result[name] for result in results]) for name in names}


def run_audit_with_skips(job):
    """Skip 50% of the audit's positives and 2% of its negatives."""
    rows = job.draw_audit(100)
    job.label_rows(rows[job.rng.random(len(rows)) > np.where(job.y[rows], 0.5, 0.02)])
    return job.evaluate_intervals()


def run_audit_of_older_model(job):
    """Draw the audit with the first round's model, then label the 50 top-scoring unqueried rows."""
    job.run_audit(100, ColumnScorer(1))
    order = np.argsort(-job.scores[:, 0])
    top_rows = order[~np.isin(order, job.history.queried)][:50]
    job.training_scores |= dict(zip(top_rows, job.scores[top_rows, 0], strict=True))
    job.label_rows(top_rows)
    return job.evaluate_intervals()


def run_four_audits(job):
    for column in (1, 1, 0, 0):
        job.run_audit(25, ColumnScorer(column))
    return job.evaluate_intervals()


def run_drifted_part(job, audit_size, audited_part=None, estimated_part=None):
    """Audit the pool, add a drifted part, and then audit `audit_size` more rows."""
    job.run_audit(100)
    job.add_drifted_part()
    if audit_size:
        job.run_audit(audit_size, part=audited_part)
    return job.evaluate_intervals(estimated_part)


def evaluate_calibration(job):
    scores, y, metrics = job.scores[:, 0], job.y, {}
    sample = scores[select_reference_rows(open_pool(job.scores))]
    for stage, n in (("before", 0), ("after", 300)):
        if n:
            job.run_audit(n)
        audited = LabelledScores(scores, y).select_rows(job.history.audited_rows)
        calibration = fit_calibration(sample, audited, job.get_training_scores()[1])
        probabilities = calibration.compute_probabilities(scores)
        metrics[f"sum error {stage}"] = abs(probabilities.sum() / y.sum() - 1)
        metrics[f"Brier ratio {stage}"] = np.mean((probabilities - y) ** 2) / y.var()
    return metrics


def estimate_offset(statistics, target):
    return compute_bin_offset(statistics, estimate_threshold_bin(statistics, target))


def evaluate_targets(job):
    """The absolute error of each unguaranteed threshold target, after 100 audit labels and after 300."""
    errors = {}
    for n in (100, 300):
        job = SimulatedJob(job.trained, job.seed)
        job.run_audit(n)
        statistics = job.compute_statistics()
        for metric, value in (("recall", 0.7), ("recall", 0.9), ("precision", 0.8)):
            offset = estimate_offset(statistics, ThresholdTarget(metric, value))
            errors[f"{metric} {value}, {n}"] = abs(job.compute_true_metrics(offset)[metric] - value)
    return errors


def evaluate_guarantee(job, target):
    """If the guarantee is refused, retry once after an audit of the advised size, designed for `target`."""
    job.run_audit(300)
    statistics = job.compute_statistics()
    threshold_bin = find_guaranteed_bin(statistics, target)
    advised_size = estimate_audit_size(statistics, target) if threshold_bin is None else None
    metrics = {"granted": threshold_bin is not None}
    metrics |= dict.fromkeys(("then granted", "advised size", "coverage", "flagged / maximum"), np.nan)
    if advised_size:
        scorer = ColumnScorer(0, estimate_offset(statistics, target))
        job.run_audit(advised_size, scorer, target_metric=target.metric)
        statistics = job.compute_statistics()
        threshold_bin = find_guaranteed_bin(statistics, target)
        metrics |= {"then granted": threshold_bin is not None, "advised size": advised_size}
    if threshold_bin is None:
        return metrics
    truth = job.compute_true_metrics(compute_bin_offset(statistics, threshold_bin))
    metrics["coverage"] = truth[target.metric] >= target.value
    if target.metric == "precision":
        true_positives = job.y[np.argsort(-job.scores[:, 0])].cumsum()
        meets_target = true_positives >= target.value * np.arange(1, len(job.y) + 1)
        max_flagged = np.flatnonzero(meets_target).max(initial=0) + 1
        metrics["flagged / maximum"] = statistics.cumulative_rows[threshold_bin] / max_flagged
    return metrics


def evaluate_forecast(job):
    """The ratio of forecast to actual interval widths, for 300 more audit labels."""
    job.run_audit(100)
    forecasts = forecast_audits(job.compute_statistics(), [300], "flags")[-1][1:]
    job.run_audit(300)
    intervals = compute_intervals(job.compute_statistics(), BINS_PER_SIDE)[:3]
    return {
        name: (forecast.high - forecast.low) / (actual.high - actual.low)
        if actual.high > actual.low
        else np.nan
        for name, forecast, actual in zip(METRICS, forecasts, intervals, strict=True)
    }


STUDIES = {
    "plain": partial(run_single_audit, n=100),
    "large": partial(run_single_audit, n=300),
    "half_done": run_half_audit,
    "stopped": partial(run_stopped_audit, drawn_count=100),
    "stopped_uncorrected": partial(run_stopped_audit, drawn_count=None),
    "skips": run_audit_with_skips,
    "older_detector": run_audit_of_older_model,
    "four_audits": run_four_audits,
    "part_unaudited": partial(run_drifted_part, audit_size=0),
    "part_audited": partial(run_drifted_part, audit_size=100, audited_part=1),
    "part_alone": partial(run_drifted_part, audit_size=100, audited_part=1, estimated_part=1),
    "whole_after_part": partial(run_drifted_part, audit_size=100),
    "probabilities": evaluate_calibration,
    "targets": evaluate_targets,
    "guarantee": partial(evaluate_guarantee, target=ThresholdTarget("precision", 0.8)),
    "recall_guarantee": partial(evaluate_guarantee, target=ThresholdTarget("recall", 0.7)),
    "planner": evaluate_forecast,
}


def format_column(name, values):
    """Format a rate as its mean over runs, and any other metric as its median. NaN values are excluded."""
    values = values[~np.isnan(values)]
    if not len(values):
        return ""
    if name.endswith(("coverage", "granted")):
        return f"{values.mean():.1%}"
    median = np.median(values)
    return f"{median:.2f}" if median < 10 else f"{median:.0f}"


def print_summary(title, records):
    cells = (
        format_column(name, np.array([record[name] for record in records], float)) for name in records[0]
    )
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", default=["plain"], metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--data", required=True)
    parser.add_argument("--group", default="tables")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--cache", type=Path, help="a pickle of the jobs' scores, which this script writes")
    args = parser.parse_args()
    if args.cache and args.cache.exists():
        jobs = pickle.loads(args.cache.read_bytes())
    else:
        tables = load_tables(args.data, args.group)
        jobs = {name: [train_job(*tables[name], seed) for seed in range(JOBS_PER_TABLE)] for name in tables}
    if args.cache:
        args.cache.write_bytes(pickle.dumps(jobs))
    for study in args.studies:
        all_records = []
        for name, trained in jobs.items():
            runs = (SimulatedJob(trained[seed % JOBS_PER_TABLE], seed) for seed in range(args.runs))
            records = list(map(STUDIES[study], runs))
            if not all_records:
                print(f"\n| {study} | {' | '.join(records[0])} |\n{'|---' * (len(records[0]) + 1)}|")
            print_summary(name, records)
            all_records += records
        print_summary("all runs", all_records)


if __name__ == "__main__":
    main()
