"""Fit a model to a job's labels, or restore one from its cached state."""

import logging
from dataclasses import replace

import numpy as np

from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.models.feature_weights import StandardizingLearner, compute_prior_weights
from gpu_sampling.models.learner import FallbackRequiredError, FitResult, LabelledData
from gpu_sampling.models.serialization import deserialize_model
from gpu_sampling.models.sparse.model import SparseFitResult, SparseLinearModel
from gpu_sampling.models.subsampling import PrioritySample, balance_classes
from gpu_sampling.models.svm.rbf import RbfFunction
from gpu_sampling.models.wrappers import FeatureSubsetModel
from gpu_sampling.training.dataset_statistics import UNIFORM_PROBES, DatasetStatistics
from gpu_sampling.training.default_threshold import estimate_threshold, limit_sparse_threshold
from gpu_sampling.training.device import fit_on_scan_device
from gpu_sampling.training.trained_model import TrainedModel, TrainingConfig, TrainingLabels
from gpu_sampling.utils.serialization import StateDict

# Nearly every row is negative, so random rows serve as pseudo-negatives while negative labels are few.
_MIN_NEGATIVES, _PSEUDO_NEGATIVES = 5, 30
# Imported labels may cover one region, such as an old rule's alerts, from which a model would extrapolate.
_REGION_PSEUDO_NEGATIVES, _MIN_REGION_LABELS, _REGION_TAIL, _REGION_FRACTION = 200, 120, 0.2, 0.8

_MIN_THRESHOLD_POSITIVES, _MAX_GROUP_WEIGHT = 3, 8
_DENSITY_ROWS, _UNLABELLED_ROWS = 128, 2048

log = logging.getLogger("gpu_sampling")


def train_detector(
    statistics: DatasetStatistics, labels: TrainingLabels, config: TrainingConfig, *, tune: bool = True
) -> TrainedModel:
    """Fit the dense model, then any sparse model, and then the threshold if `tune` is set."""
    padded = _add_pseudo_negatives(statistics, labels)
    if padded.positive.all() or not padded.positive.any():
        return _assemble_model(statistics, labels, config, _fit_one_class(statistics, labels), None)
    # A positive represents its large group of duplicates, which must not supply pseudo-negatives.
    keys, groups = statistics.get_duplicate_keys(padded.rows), statistics.duplicate_groups
    weights, known_rows = padded.weights.copy(), labels.rows
    for key in groups.keys() & set(keys[padded.positive].tolist()):
        weights[keys == key] *= np.clip(len(groups[key]) / (keys == key).sum(), 1, _MAX_GROUP_WEIGHT)
        known_rows = np.append(known_rows, groups[key])
    examples = LabelledData(statistics.get_features(padded.rows).astype(np.float64), padded.positive, weights)
    dense_fit = _fit_dense(statistics, examples, known_rows, config)
    sparse_fit = _fit_sparse(statistics, examples, padded.rows, known_rows, dense_fit)
    model = _assemble_model(statistics, labels, config, dense_fit, sparse_fit)
    return _tune_threshold(model) if tune else model


def dump_model_state(model: TrainedModel) -> StateDict:
    dense_fit, sparse_fit = model.dense_fit, model.sparse_fit
    return {
        "model": dense_fit.model.to_dict(),
        "solver": dense_fit.solver,
        "held_out_scores": dense_fit.held_out_scores,
        "feature_weights": dense_fit.feature_weights,
        "self_trained": dense_fit.is_self_trained,
        "sparse_fit": [sparse_fit.model.to_dict(), sparse_fit.held_out_scores] if sparse_fit else None,
        "threshold": model.scorer.threshold,
        "uniform_scores": model.uniform_scores,
    }


def load_model_state(
    state: StateDict, statistics: DatasetStatistics, labels: TrainingLabels, config: TrainingConfig
) -> TrainedModel:
    """The inverse of `dump_model_state`. It does not import scikit-learn."""
    model = deserialize_model(state["model"], len(state["feature_weights"]))
    solver, weights, get_scores = state["solver"], state["feature_weights"], state["held_out_scores"].copy
    dense_fit = FitResult(model, solver, get_scores, weights, state["self_trained"], state["threshold"])
    sparse_fit = None
    if state["sparse_fit"]:
        sparse_model, scores = state["sparse_fit"]
        sparse_fit = SparseFitResult(SparseLinearModel.from_dict(sparse_model), scores)
    trained = _assemble_model(statistics, labels, config, dense_fit, sparse_fit)
    return replace(trained, uniform_scores=state["uniform_scores"])


def _assemble_model(
    statistics: DatasetStatistics,
    labels: TrainingLabels,
    config: TrainingConfig,
    dense_fit: FitResult,
    sparse_fit: SparseFitResult | None,
) -> TrainedModel:
    # A feature that was 0 in every training row has no learned effect, and must not move later scores.
    # Outlier scores keep it, since they flag no row. So does text, for which it reveals another script.
    is_varying = (statistics.variances > 0) | statistics.get_features(labels.rows).any(axis=0)
    is_varying |= statistics.projection_mask
    has_positives, sparse_model = bool(labels.positive.any()), sparse_fit.model if sparse_fit else None
    scaling = statistics.scaling.apply_weights(dense_fit.feature_weights * (is_varying | (not has_positives)))
    scorer = Scorer(scaling, dense_fit.model, dense_fit.threshold or 0.0, has_positives, sparse_model)
    return TrainedModel(statistics, labels, config, scorer, dense_fit, sparse_fit, np.zeros(0))


def _add_pseudo_negatives(statistics: DatasetStatistics, labels: TrainingLabels) -> TrainingLabels:
    is_one_region = _is_one_region(statistics, labels)
    if np.count_nonzero(~labels.positive) >= _MIN_NEGATIVES and not is_one_region:
        return labels
    count = _REGION_PSEUDO_NEGATIVES if is_one_region else _PSEUDO_NEGATIVES
    rows = statistics.sample_other_rows(labels.rows)[:count]
    return TrainingLabels(
        np.append(labels.rows, rows),
        np.append(labels.positive, np.zeros(len(rows), bool)),
        np.append(labels.weights, np.ones(len(rows))),
        np.append(labels.is_imported, np.zeros(len(rows), bool)),
    )


def _is_one_region(statistics: DatasetStatistics, labels: TrainingLabels) -> bool:
    """Whether there are many labels, and nearly all are positive or lie in one tail of one feature."""
    if len(labels.rows) < _MIN_REGION_LABELS:
        return False
    if np.count_nonzero(~labels.positive) < _MIN_NEGATIVES:
        return True
    pool = statistics.get_features(statistics.uniform_sample[:_DENSITY_ROWS])
    low, high = np.quantile(pool, (_REGION_TAIL, 1 - _REGION_TAIL), axis=0)
    features = statistics.get_features(labels.rows)
    return max((features < low).mean(axis=0).max(), (features > high).mean(axis=0).max()) > _REGION_FRACTION


def _fit_one_class(statistics: DatasetStatistics, labels: TrainingLabels) -> FitResult:
    """Minus the pool's kernel density, which is never above 0; or, if every row is positive, always above."""
    feature_weights = 2 * compute_prior_weights(statistics.variances)
    support = statistics.get_features(statistics.uniform_sample[:_DENSITY_ROWS]) * feature_weights
    coefficients = np.full((1, len(support)), -1 / len(support))
    model = RbfFunction(support, coefficients, np.ones(1), 2.0 * labels.positive.any())
    solver = "no classifier, which needs labels of both classes; the scores are outlier scores"
    return FitResult(model, solver, lambda: np.where(labels.positive, 1.0, -1.0), feature_weights)


def _fit_dense(
    statistics: DatasetStatistics, examples: LabelledData, known_rows: np.ndarray, config: TrainingConfig
) -> FitResult:
    """Fit on `statistics.learner_features`. The returned model takes all features."""
    selected = statistics.learner_features
    subset = replace(examples, features=examples.features[:, selected])
    fit = _fit_learner(statistics, subset, known_rows, config)
    if isinstance(selected, slice):
        return fit
    feature_weights = np.ones_like(statistics.variances)
    feature_weights[selected] = fit.feature_weights
    return replace(fit, model=FeatureSubsetModel(selected, fit.model), feature_weights=feature_weights)


def _fit_learner(
    statistics: DatasetStatistics, examples: LabelledData, known_rows: np.ndarray, config: TrainingConfig
) -> FitResult:
    # Deferred, because importing scikit-learn takes longer than a first round.
    from gpu_sampling.models.ensemble.learner import CascadeEnsembleLearner

    variances = statistics.variances[statistics.learner_features]
    if config.learner is not None:
        try:
            return StandardizingLearner(config.learner, variances).fit(examples)
        except FallbackRequiredError as error:
            log.warning("%s The default learner is used instead.", f"{error}".rstrip(".") + ".")
    unknown_rows = statistics.sample_other_rows(known_rows)[:_UNLABELLED_ROWS]
    unlabelled = statistics.get_features(unknown_rows)[:, statistics.learner_features]
    pool, seed = statistics.pool, statistics.seed

    def fit_ensemble(device: str) -> FitResult:
        densities = statistics.get_or_fit_densities(device)
        learner = CascadeEnsembleLearner(unlabelled, pool.n_rows, variances, densities, seed, device)
        fit = learner.fit(examples)
        return replace(fit, solver=f"{fit.solver} and Gaussian mixtures (EM, {statistics.densities_device})")

    return fit_on_scan_device(pool, fit_ensemble)


def _fit_sparse(
    statistics: DatasetStatistics,
    examples: LabelledData,
    rows: np.ndarray,
    known_rows: np.ndarray,
    dense_fit: FitResult,
) -> SparseFitResult | None:
    if not statistics.idf_weights:
        return None
    from gpu_sampling.models.sparse import learner

    tfidf, positive, seed = statistics.tfidf, examples.positive, statistics.seed
    columns = statistics.get_batch(statistics.uniform_sample[:_DENSITY_ROWS]).sparse
    max_labels, count = learner.count_training_rows(columns, len(rows))
    importance, pilot = balance_classes(1.0, positive), None
    if len(rows) > max_labels:  # a pilot model finds the hard examples
        sample = PrioritySample(examples, importance, learner.PILOT_LABELS, seed)
        matrix, subset = tfidf.get_matrix(rows[sample.indices]), sample.examples
        pilot = learner.fit_pilot(matrix, subset.positive, subset.weights, len(subset), tfidf.idf_weights)
        margins = (tfidf.score_rows(rows, pilot) + pilot.intercept) * np.where(positive, 1, -1)
        importance = balance_classes(1 / (1 + np.exp(margins / 2)), positive)
    sample = PrioritySample(examples, importance, max_labels, seed)
    # Taken from the end of the subsample, which the dense model was not fitted on.
    pseudo_negatives = statistics.sample_other_rows(np.append(rows, known_rows))[::-1][:count]
    matrix = tfidf.get_matrix(np.append(rows[sample.indices], pseudo_negatives))
    fit = learner.fit_sparse_model(matrix, sample.examples, tfidf.idf_weights, seed, pilot)
    if not sample.is_complete:
        scores = tfidf.score_rows(rows, fit.model) + fit.model.intercept
        scores[sample.indices] = fit.held_out_scores[:max_labels]
        fit = fit._replace(held_out_scores=np.append(scores, fit.held_out_scores[max_labels:]))
    scaling = statistics.scaling.apply_weights(dense_fit.feature_weights)
    blend_batch = statistics.get_batch(pseudo_negatives[: learner.BLEND_PSEUDO_NEGATIVES])
    pseudo_negative_scores = Scorer(scaling, dense_fit.model, 0.0, True).score_on_host(blend_batch)
    dense_scores = np.append(dense_fit.held_out_scores, pseudo_negative_scores)
    return learner.blend_models(fit, dense_scores, positive, statistics.get_batch(rows[:1]))


def _tune_threshold(model: TrainedModel) -> TrainedModel:
    """Replace the threshold of 0, unless the learner sets its own or the positives are too few."""
    statistics, labels = model.statistics, model.labels
    if model.dense_fit.threshold is not None or labels.positive.sum() < _MIN_THRESHOLD_POSITIVES:
        return model
    rows = statistics.uniform_sample[:UNIFORM_PROBES]
    scores = model.score_rows(rows)
    held_out, sample = model.get_out_of_fold_scores(), scores[~np.isin(rows, labels.rows)]
    threshold = estimate_threshold(held_out, labels, sample, statistics.pool.n_rows)
    if model.sparse_fit:
        limit = limit_sparse_threshold(held_out, labels.positive, sample, statistics.pool.n_rows)
        threshold = min(threshold, limit)
    scorer = replace(model.scorer, threshold=threshold)
    return replace(model, scorer=scorer, uniform_scores=scores - threshold)
