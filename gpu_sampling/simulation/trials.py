"""Simulates labelling a pool whose labels are known, and evaluates each method on held-out rows."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np

from gpu_sampling.evaluation.metrics import measures, ratio_error
from gpu_sampling.execution import progress
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.job.job import Job
from gpu_sampling.sampling.methods import METHODS
from gpu_sampling.sampling.samples import sample
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.randomness import make_generator

TEST_FRACTION = 0.3
ROUND_END_FRACTIONS = (0.4, 0.6, 0.8, 1.0)  # fractions of the budget
RANDOM_MULTIPLES = (4, 10)  # random sampling also gets these multiples of the budget
# The single-batch experiment is cheap and has high variance, so it is repeated more on a small table.
_BATCHES_PER_RUN, _BATCH_VALUES_PER_RUN = 20, 400_000

MetricRecord = dict[str, float]

log = logging.getLogger("gpu_sampling")


@dataclass(frozen=True)
class TrainTestSplit:
    X: FeatureBatch
    y: np.ndarray
    X_test: FeatureBatch
    y_test: np.ndarray
    seed: int

    @classmethod
    def from_labels(cls, X: FeatureBatch, y: np.ndarray, seed: int) -> TrainTestSplit:
        """Make a stratified split."""
        held_out, rng = np.zeros(len(y), bool), make_generator(seed, "split")
        for rows in (np.flatnonzero(y), np.flatnonzero(~y)):
            held_out[rng.permutation(rows)[: math.ceil(TEST_FRACTION * len(rows))]] = True
        return cls(X[~held_out], y[~held_out], X[held_out], y[held_out], seed)


@dataclass(frozen=True)
class SimulationResult:
    """Each metric is the mean over the runs in which it is defined, or NaN. The field names are JSON keys."""

    rows: int
    positives: int
    pool_rows: int
    budget: int
    audit_labels: int
    seeds: list[int]
    rounds: list[MetricRecord]  # after each round
    random: list[MetricRecord]  # the same learner on as many random labels, then on more
    batches: int
    one_batch: dict[str, MetricRecord]  # by sampling method: the budget in one draw, and a default SVM
    audits: list[dict[str, MetricRecord]]  # by run and metric: value, low, high and truth


def run_simulation(
    X: FeatureBatch, y: np.ndarray, budget: int, seeds: Sequence[int], device: str
) -> SimulationResult:
    """`y` is True for the rare class."""
    if min(np.count_nonzero(y), np.count_nonzero(~y)) < 2:
        raise InputError("A simulation needs at least two rows of each class, for training and testing.")
    pool_rows = len(TrainTestSplit.from_labels(X, y, 0).y)
    if budget >= pool_rows:
        problem = f" must be below the {pool_rows:,} rows outside the test set; got {budget:,}."
        raise InputError(Option("budget"), problem)
    n_audit = min(budget, pool_rows - budget)
    rounds, random, audits, batches = zip(*_run_trials(X, y, seeds, budget, n_audit, device), strict=True)
    one_batch = list(chain.from_iterable(batches))
    methods = [method for method in METHODS if all(method in run for run in one_batch)]
    return SimulationResult(
        rows=len(y),
        positives=int(np.count_nonzero(y)),
        pool_rows=pool_rows,
        budget=budget,
        audit_labels=n_audit,
        seeds=list(seeds),
        rounds=[_average_records(step) for step in zip(*rounds, strict=True)],
        random=[_average_records(step) for step in zip(*random, strict=True)],
        batches=len(one_batch),
        one_batch={method: _average_records([run[method] for run in one_batch]) for method in methods},
        audits=list(audits),
    )


def evaluate_rounds(
    X: FeatureBatch, y: np.ndarray, budget: int, seed: int, device: str
) -> list[MetricRecord]:
    """Return the `rounds` of one run."""
    split = TrainTestSplit.from_labels(X, y, seed)
    return list(_run_rounds(Job(split.X, random_state=seed, device=device), split, budget))


def _run_rounds(job: Job, split: TrainTestSplit, budget: int) -> Iterator[MetricRecord]:
    for previous, total in pairwise([0, *_get_label_counts(budget)]):
        rows = job.pick(total - previous)
        job.learn(rows, split.y[rows])
        yield _evaluate_job(job, split, total)


def _fit_standardizer(pool: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that standardizes by the mean and deviation of `pool`. Missing values become 0."""
    masked = np.ma.masked_invalid(pool, copy=False)
    mean, std = masked.mean(axis=0).filled(0), masked.std(axis=0).filled(0)
    return lambda rows: np.nan_to_num((rows - mean) / np.where(std > 0, std, 1), posinf=0, neginf=0)


def _predict_with_svm(
    X_train: np.ndarray, y_train: np.ndarray, X_test: np.ndarray, device: str
) -> np.ndarray:
    """Tagawa's classifier: an RBF SVM on standardized rows."""
    from gpu_sampling.models.svm.estimator import SVC

    if y_train.all() or not y_train.any():
        return np.full(len(X_test), y_train.all())
    return SVC(device=device).fit(X_train, y_train).decision_function(X_test) > 0


def _run_trials(
    X: FeatureBatch, y: np.ndarray, seeds: Sequence[int], budget: int, n_audit: int, device: str
) -> Iterator[tuple[Any, ...]]:
    """Yield (rounds, random, audit, batches) for each seed. All runs report progress as one scan."""
    repeats = min(max(_BATCH_VALUES_PER_RUN // X.dense.size, 1), _BATCHES_PER_RUN)
    for done, seed in enumerate(seeds):
        progress.report_progress(done * len(y), len(seeds) * len(y))
        with progress.track_progress(lambda done, total: None):
            split = TrainTestSplit.from_labels(X, y, seed)
            job = Job(split.X, random_state=seed, device=device)
            rounds = list(_run_rounds(job, split, budget))
            audit = _run_audit(job, split, n_audit)
            baseline = list(_run_random_baseline(split, budget, device))
            del job, split  # each holds a copy of the pool
            splits = (TrainTestSplit.from_labels(X, y, seed * repeats + i) for i in range(repeats))
            batches = [dict(_run_batches(split, budget, device)) for split in splits]
        yield rounds, baseline, audit, batches
    progress.report_progress(len(seeds) * len(y), len(seeds) * len(y))


def _get_label_counts(budget: int) -> list[int]:
    return [round(fraction * budget) for fraction in ROUND_END_FRACTIONS]


def _run_random_baseline(split: TrainTestSplit, budget: int, device: str) -> Iterator[MetricRecord]:
    job = Job(split.X, random_state=split.seed, device=device)
    order = make_generator(split.seed, "random labels").permutation(len(split.y))
    larger_budgets = [k * budget for k in RANDOM_MULTIPLES if k * budget <= len(order)]
    for total in _get_label_counts(budget) + larger_budgets:
        job.learn(order[:total], split.y[order[:total]])
        yield _evaluate_job(job, split, total)


def _evaluate_job(job: Job, split: TrainTestSplit, n_labels: int) -> MetricRecord:
    from sklearn.metrics import average_precision_score

    scores = job.detector.decision_function(split.X_test)
    record: MetricRecord = {"labels": n_labels, "found": sum(job.labels.values())}
    record["average_precision"] = average_precision_score(split.y_test, scores)
    return record | _compute_metrics(split.y_test, scores > 0)


def _run_audit(job: Job, split: TrainTestSplit, n_rows: int) -> dict[str, MetricRecord]:
    rows = job.audit(n_rows)
    job.learn(rows, split.y[rows])
    estimate, actual = job.estimate(), measures(split.y, job.detector.predict(split.X))
    return {
        name: {"value": interval.value, "low": interval.low, "high": interval.high, "truth": truth}
        for name, interval, truth in (
            ("positives", estimate.positives, int(np.count_nonzero(split.y))),
            ("precision", estimate.precision, actual.precision),
            ("recall", estimate.recall, actual.recall),
        )
    }


def _run_batches(split: TrainTestSplit, budget: int, device: str) -> Iterator[tuple[str, MetricRecord]]:
    standardize = _fit_standardizer(split.X.dense)
    X_test = standardize(split.X_test.dense)
    for method in METHODS:
        if method == "2rs" and not np.isfinite(split.X.dense).all():
            log.info("2RS is skipped: Tagawa's grid does not support missing values.")
            continue
        rows = sample(split.X, budget, method, random_state=split.seed, device=device).indices
        predictions = _predict_with_svm(standardize(split.X.dense[rows]), split.y[rows], X_test, device)
        record = {"found": float(split.y[rows].sum()), "ratio_error": ratio_error(split.y, split.y[rows])}
        yield method, {"labels": budget} | record | _compute_metrics(split.y_test, predictions)


def _compute_metrics(y_true: np.ndarray, y_predicted: np.ndarray) -> MetricRecord:
    metrics = measures(y_true, y_predicted)
    return {name: getattr(metrics, name) for name in ("precision", "recall", "accuracy", "f1")}


def _average_records(records: Sequence[MetricRecord]) -> MetricRecord:
    defined = {key: [r[key] for r in records if not math.isnan(r[key])] for key in records[0]}
    means = {key: float(np.mean(values)) if values else math.nan for key, values in defined.items()}
    return means | {"labels": records[0]["labels"]}
