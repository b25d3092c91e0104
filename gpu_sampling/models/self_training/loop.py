"""The self-training loop and its guard. A round is one scan, which returns no feature rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.array_utils import count_bins
from gpu_sampling.backends.types import Array, Moments
from gpu_sampling.execution import Block, Pool
from gpu_sampling.execution.arrays import ArraySource
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.models.mixture.em import add_moments
from gpu_sampling.models.mixture.model import Mixture
from gpu_sampling.models.self_training.class_mixture import ClassMixture, ClassMixtureFitter, clip_rows
from gpu_sampling.models.self_training.gated_model import EstimatorInput, GatedModel, impute_missing
from gpu_sampling.models.self_training.gates import (
    LABELLED,
    NEGATIVE,
    POSITIVE,
    UNCERTAIN,
    Gates,
    compute_density_threshold,
    compute_pseudo_label_weights,
)
from gpu_sampling.models.sklearn_adapter.learner import SklearnLearner

MAX_RECORDED_ROWS = 1 << 20  # on a pool up to this size, a scan returns every row's outcome

_TOLERANCE = 0.01  # the loop has converged when at most this fraction of either class changes in a round

# Subtracting the rows that leave a class leaves their rounding error in its moments. The moments are
# recomputed when the subtracted squares exceed this multiple of the remaining ones.
_MAX_CANCELLATION = 4

_GUARD_FOLDS = 3
_AUC_SHARPNESS = 10  # two scores 0.1 standard deviations apart contribute tanh(1) = 0.76 to the smooth AUC
_MAX_AUC_ROWS = 512  # a larger class is represented by its quantiles


class GateCounts(NamedTuple):
    """The outcomes of the unlabelled rows. A row that fails both gates is counted at the density gate."""

    passed_normal: int
    passed_rare: int
    stopped_by_density: int
    stopped_by_class: int


@dataclass(frozen=True)
class SelfTrainingConfig:
    gates: Gates
    density_quantile: float | None  # if set, it determines `gates.min_log_density` in each round
    class_quantile: float | None  # if set, it determines `gates.min_margin` in each round
    guarded: bool
    max_rounds: int
    pseudo_label_weight: float


class SelfTrainingResult(NamedTuple):
    model: GatedModel
    held_out_scores: np.ndarray | None  # the class mixture's, for the labelled rows
    weights: np.ndarray  # (2,) the weight of a pseudo-label of each class
    rounds: list[GateCounts]
    converged: bool = False
    outcomes: np.ndarray = np.zeros(0, np.int8)  # the last round's, if the pool is small enough
    labelled_round: np.ndarray = np.zeros(0, np.int32)  # the round from which each row has had that outcome


@dataclass(frozen=True)
class HostSample:
    """The labelled rows, followed by the monitored rows: a bounded sample of the unlabelled ones."""

    values: np.ndarray  # (n, D)
    estimator_input: EstimatorInput
    weights: np.ndarray
    positive: np.ndarray  # of the labelled rows
    class_labels: np.ndarray  # the user's label for the negative class, then for the positive class
    fill_values: np.ndarray | None

    @property
    def class_masks(self) -> np.ndarray:
        return np.stack([~self.positive, self.positive])

    def __getitem__(self, indices: np.ndarray) -> HostSample:
        """`indices` must be ascending."""
        return replace(
            self,
            values=self.values[indices],
            estimator_input=self.estimator_input.select_rows(indices),
            weights=self.weights[indices],
            positive=self.positive[indices[indices < len(self.positive)]],
        )

    def score_rows(self, model: GatedModel) -> np.ndarray:
        return model.bind_input(self.estimator_input).score_block(Block.from_host(FeatureBatch(self.values)))


@dataclass(frozen=True)
class SelfTrainingProblem:
    pool: Pool
    labelled: np.ndarray  # row indices, ascending
    monitored: np.ndarray  # row indices, ascending
    sample: HostSample
    density: ClassMixtureFitter | Mixture  # refitted in each round, or fixed
    learner: SklearnLearner | None  # None if the class mixture is the classifier
    estimator_input: EstimatorInput = EstimatorInput()  # noqa: RUF009

    def restrict_to_sample(self) -> SelfTrainingProblem:
        """Return the same problem with the monitored rows as the whole pool, on the same back end."""
        sample = self.sample[np.arange(len(self.sample.positive), len(self.sample.values))]
        pool = Pool(ArraySource(self.pool.to_scan_device(sample.values)), self.pool.backend, self.pool.device)
        rows, estimator_input = np.arange(pool.n_rows), sample.estimator_input
        return replace(self, pool=pool, labelled=rows[:0], monitored=rows, estimator_input=estimator_input)


class _ScanResult(NamedTuple):
    counts: np.ndarray  # of each outcome
    moments: Moments | None  # of the rows that passed, if a class mixture is to be refitted
    monitored_outcomes: np.ndarray
    outcomes: np.ndarray  # of every row, or empty if the pool exceeds `MAX_RECORDED_ROWS`
    subtracted: np.ndarray | float = 0.0  # (2, D) squares subtracted since the last full recomputation


def fit_supervised(problem: SelfTrainingProblem, config: SelfTrainingConfig) -> SelfTrainingResult:
    """Fit to the labelled rows alone."""
    moments, outcomes = None, np.full(len(problem.monitored), UNCERTAIN)
    if isinstance(problem.density, ClassMixtureFitter):
        moments = Moments(*map(np.zeros_like, problem.density.moments))
    empty_scan = _ScanResult(np.zeros(LABELLED), moments, outcomes, outcomes[:0])
    return _refit_model(problem, config, empty_scan, is_final=True)


def run_self_training(
    problem: SelfTrainingProblem, config: SelfTrainingConfig, initial: SelfTrainingResult
) -> SelfTrainingResult:
    if not len(problem.monitored):
        return initial._replace(rounds=[GateCounts(0, 0, 0, 0)] if config.max_rounds else [], converged=True)
    # With guarded weights a sample converges near the pool's solution, so this warm start saves most scans.
    if config.guarded and problem.pool.n_rows - len(problem.labelled) > 2 * len(problem.monitored):
        initial = _run_rounds(problem.restrict_to_sample(), config, initial, finalize=False)
    return _run_rounds(problem, config, initial, finalize=True)


def _run_rounds(
    problem: SelfTrainingProblem, config: SelfTrainingConfig, result: SelfTrainingResult, finalize: bool
) -> SelfTrainingResult:
    rounds, previous = [], None
    n_recorded = problem.pool.n_rows if problem.pool.n_rows <= MAX_RECORDED_ROWS else 0
    labelled_round = np.ones(n_recorded, np.min_scalar_type(-1 - config.max_rounds))
    for round_number in range(1, config.max_rounds + 1):
        scan = _scan_pool(problem, result.model.bind_input(problem.estimator_input), previous)
        rounds.append(GateCounts(*scan.counts.tolist()))
        if previous is not None:
            labelled_round[scan.outcomes != previous.outcomes] = round_number
        converged, previous = _has_converged(previous, scan), scan
        is_final = finalize and (converged or round_number == config.max_rounds)
        result = _refit_model(problem, config, scan, is_final)._replace(
            rounds=rounds, converged=converged, outcomes=scan.outcomes, labelled_round=labelled_round
        )
        if converged:
            break
    return result


def _scan_pool(problem: SelfTrainingProblem, model: GatedModel, previous: _ScanResult | None) -> _ScanResult:
    """If `previous` has every row's outcome, update its moments with only the rows that changed class."""
    density, record = problem.density, problem.pool.n_rows <= MAX_RECORDED_ROWS
    fitter = density if isinstance(density, ClassMixtureFitter) else None
    clip_bounds, centres = (fitter.clip_bounds, fitter.centres) if fitter else (None, None)
    scan_block = partial(
        _scan_block, model, clip_bounds, centres, problem.labelled, problem.monitored, record
    )
    if not (record and previous and previous.moments):
        return problem.pool.reduce_blocks(partial(scan_block, None), _merge_scans)
    scan = problem.pool.reduce_blocks(partial(scan_block, previous.outcomes), _merge_scans)
    assert scan.moments is not None
    added, removed = (Moments(*(field[half] for field in scan.moments)) for half in (slice(2), slice(2, 4)))
    moments = add_moments([previous.moments, added, Moments(*map(np.negative, removed))])
    subtracted = previous.subtracted + removed.second.diagonal(axis1=1, axis2=2)
    if (subtracted > _MAX_CANCELLATION * moments.second.diagonal(axis1=1, axis2=2)).any():
        return _scan_pool(problem, model, None)
    return scan._replace(moments=moments, subtracted=subtracted)


def _refit_model(
    problem: SelfTrainingProblem, config: SelfTrainingConfig, scan: _ScanResult, is_final: bool
) -> SelfTrainingResult:
    sample, density, gates = problem.sample, problem.density, config.gates
    n_true, n_passed = sample.class_masks.sum(axis=1), scan.counts[:2]
    weights = compute_pseudo_label_weights(
        n_true, n_passed, config.pseudo_label_weight, guarded=config.guarded, is_final=is_final
    )
    classifier, held_out_scores = None, None
    if isinstance(density, ClassMixtureFitter):
        assert scan.moments is not None
        classifier = density.fit(scan.moments, weights)
        held_out_scores, log_densities = density.score_leave_one_out(classifier, n_passed, weights)
        density = classifier.mixture
        if config.density_quantile is not None:
            threshold = compute_density_threshold(log_densities, config.density_quantile)
            gates = replace(gates, min_log_density=threshold)
    if problem.learner is not None:
        classifier = _refit_learner(problem.learner, sample, scan.monitored_outcomes, weights.in_class)
    positive_label = sample.class_labels[1]
    model = GatedModel(classifier, positive_label, density, sample.fill_values, gates, EstimatorInput())
    if config.class_quantile is not None and len(problem.monitored):
        scores = sample.score_rows(model)[len(sample.positive) :]
        margin = max(0.0, compute_density_threshold(-scores, config.class_quantile))
        model = replace(model, gates=replace(gates, min_margin=margin))
    return SelfTrainingResult(model, held_out_scores, weights.in_class, [])


def _refit_learner(
    learner: SklearnLearner, sample: HostSample, outcomes: np.ndarray, pseudo_label_weights: np.ndarray
) -> Any:
    outcomes = np.concatenate([sample.positive, outcomes])
    indices = np.flatnonzero(outcomes <= POSITIVE)
    classes, rows = outcomes[indices], sample.estimator_input.take_rows(indices, sample.values[indices])
    factors = np.where(indices < len(sample.positive), 1, pseudo_label_weights[classes])
    return learner.fit_clone(rows, sample.class_labels[classes], sample.weights[indices] * factors)


def _scan_block(
    model: GatedModel,
    clip_bounds: np.ndarray | None,
    centres: np.ndarray | None,
    labelled: np.ndarray,
    monitored: np.ndarray,
    record: bool,
    previous_outcomes: np.ndarray | None,
    block: Block,
) -> _ScanResult:
    """`clip_bounds` and `centres` are the class mixture's. `centres` is None unless one is refitted."""
    backend, xp, threshold = block.backend, block.backend.xp, model.gates.min_log_density
    if centres is not None:
        clipped = clip_rows(impute_missing(block.values, model.fill_values, xp), clip_bounds, backend)
    if isinstance(model.classifier, ClassMixture):
        log_density, scores = model.classifier.compute_gate_inputs(block.values, clipped, threshold, backend)
    else:
        log_density, scores = model.compute_log_density(block), model.score_block(block)
    outcomes, moments = model.gates.assign_outcomes(log_density, scores, xp), None
    if len(labelled):
        outcomes[xp.asarray(block.to_local_rows(labelled))] = LABELLED
    if centres is not None:
        clipped_block = Block(block.start, FeatureBatch(clipped), backend)
        moments = _compute_class_moments(clipped_block, outcomes, centres, previous_outcomes)
    if record:  # the outcomes are returned anyway, so counting them needs no further kernels
        outcomes, backend = backend.to_host(outcomes), cpu
    counts = count_bins(outcomes, LABELLED + 1, backend)[:LABELLED]
    monitored_outcomes = backend.to_host(outcomes[backend.xp.asarray(block.to_local_rows(monitored))])
    return _ScanResult(counts, moments, monitored_outcomes, outcomes if record else monitored_outcomes[:0])


def _compute_class_moments(block: Block, outcomes: Array, centres: np.ndarray, previous: Array) -> Moments:
    """Return each class's moments or, given `previous` outcomes, those of its added and its removed rows."""
    xp, rows = block.backend.xp, block.values
    classes = xp.arange(2, dtype=np.int8)[:, None]
    masks = outcomes == classes
    if previous is not None:
        previous = xp.asarray(previous[block.start : block.stop])
        changed, centres = xp.flatnonzero(outcomes != previous), np.tile(centres, (2, 1))
        if not len(changed):
            return Moments(np.zeros(4), np.zeros(centres.shape), np.zeros((*centres.shape, rows.shape[1])))
        rows = rows[changed]
        masks = xp.concatenate([outcomes[changed] == classes, previous[changed] == classes])
    return block.backend.compute_weighted_moments(rows, masks.astype(rows.dtype), centres, False)


def _merge_scans(results: Sequence[_ScanResult]) -> _ScanResult:
    counts, moments, monitored, outcomes, _ = zip(*results, strict=True)
    total = None if moments[0] is None else add_moments(moments)
    return _ScanResult(np.sum(counts, axis=0), total, np.concatenate(monitored), np.concatenate(outcomes))


def _has_converged(previous: _ScanResult | None, current: _ScanResult) -> bool:
    """Test both the counts, which miss swaps, and the monitored rows, which may miss a very rare class."""
    if previous is None:
        return not current.counts[:2].any()
    old, new = (scan.monitored_outcomes == np.array([[NEGATIVE], [POSITIVE]]) for scan in (previous, current))
    stable_counts = abs(current.counts - previous.counts)[:2] <= _TOLERANCE * current.counts[:2]
    stable_rows = (old != new).sum(axis=1) <= _TOLERANCE * new.sum(axis=1)
    return bool(stable_counts.all() and stable_rows.all())


def has_improved(
    problem: SelfTrainingProblem,
    config: SelfTrainingConfig,
    supervised: SelfTrainingResult,
    trained: SelfTrainingResult,
) -> bool:
    """The guard: compare the models on held-out labels. Return False if a class has only one label."""
    masks = problem.sample.class_masks
    if masks.sum(axis=1).min() < 2:
        return False
    if problem.learner is None:
        baseline_auc = _compute_smooth_auc(supervised.held_out_scores, masks)
        return _compute_smooth_auc(trained.held_out_scores, masks) > baseline_auc
    # A fold has only three or four positives, so a single fold's result is close to random.
    n_folds = min(_GUARD_FOLDS, masks.sum(axis=1).min())
    folds = (masks.cumsum(axis=1) * masks).sum(axis=0) % n_folds
    return all(_has_improved_in_fold(problem, config, folds == fold) for fold in range(n_folds))


def _has_improved_in_fold(problem: SelfTrainingProblem, config: SelfTrainingConfig, fold: np.ndarray) -> bool:
    """Rerun the loop without the rows in the mask `fold`, whose labels would leak through pseudo-labels."""
    sample, density, indices = problem.sample, problem.density, np.flatnonzero(fold)
    train_sample, test_sample = sample[np.delete(np.arange(len(sample.values)), indices)], sample[indices]
    density = density.select_rows(~fold) if isinstance(density, ClassMixtureFitter) else density
    problem = replace(problem, sample=train_sample, density=density)
    supervised = fit_supervised(problem, config)
    trained = run_self_training(problem, config, supervised)
    baseline_auc = _compute_smooth_auc(test_sample.score_rows(supervised.model), test_sample.class_masks)
    return _compute_smooth_auc(test_sample.score_rows(trained.model), test_sample.class_masks) > baseline_auc


def _compute_smooth_auc(scores: Array, class_masks: np.ndarray) -> float:
    """The exact AUC cannot rank two models: with ten positives it is often 1 for both."""
    scores = np.arcsinh(scores)
    negatives, positives = (np.sort(scores[m])[:: math.ceil(m.sum() / _MAX_AUC_ROWS)] for m in class_masks)
    return float(np.tanh(_AUC_SHARPNESS * (positives[:, None] - negatives) / (scores.std() or 1)).mean())
