"""Training of a `SparseLinearModel`, and of its weight in a blend with a model of the dense features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from gpu_sampling.execution.feature_batch import FeatureBatch, SparseFeatures
from gpu_sampling.execution.threads import single_threaded_blas
from gpu_sampling.models.learner import LabelledData, assign_folds
from gpu_sampling.models.sparse.logistic import fit_logistic_regressions
from gpu_sampling.models.sparse.model import SparseFitResult, SparseLinearModel, WeightTables
from gpu_sampling.utils.randomness import make_generator

_C, _POSITIVE_WEIGHT, _FOLDS = 30.0, 6.0, 5
_INTERCEPT_SCALE = 3.0  # the intercept is fitted as a column of this value, and so is lightly penalized
_TO_SCORE = 0.5  # the ensemble's scores are about half the log odds

# Unlabelled rows are pseudo-negatives unless a preliminary fit scores them high. They show which features
# are common.
_MIN_PSEUDO_NEGATIVES, _MAX_PSEUDO_NEGATIVES, _NONZERO_BUDGET = 100, 2400, 1 << 20
_PSEUDO_NEGATIVE_MASS = 70.0  # their total weight, where a label has weight 1
_MIN_EXCLUDED, _MAX_EXCLUDED = 0.03, 0.2  # top fractions: always excluded, and excluded if they score above 0
_HARD_FRACTION, _STRIDE = 0.2, 8  # below this top fraction, one row in `_STRIDE` is used, with more weight

# More labels than this are subsampled, and from the lower count they displace pseudo-negatives.
_LABEL_COUNT_RANGE, PILOT_LABELS = (500, 1000), 300

# Prior means and standard deviations of (dense weight, sparse weight, offset).
_DEFAULT_PRIOR, _PROJECTION_PRIOR = [[0.8, 0.4, 0], [0.5, 0.4, 1]], [[0, 1, 0], [0.1, 0.5, 1]]
_EMBEDDING_PRIOR = [[0.35, 0.8, 0], [0.4, 0.3, 1]]  # the labels alone give a text's vector too much weight
# Uninformative sparse features often get a weight of 0.2 by chance, which is therefore mapped to 0. This
# floor is phased in from 6 to 16 positives, or no row would be queried for its sparse features at first.
_SPARSE_NOISE_FLOOR = (6, 16), (0, 0.2)
_DENSE_NOISE_FLOOR = 0.1  # the same for a dense model whose features are all projections
BLEND_PSEUDO_NEGATIVES, _BLEND_PSEUDO_NEGATIVE_WEIGHT = 600, 0.1


def count_training_rows(sample: Sequence[SparseFeatures], n_labels: int) -> tuple[int, int]:
    """Return how many labels and pseudo-negatives to use: fewer if `sample` has many nonzeros."""
    count = _NONZERO_BUDGET * len(sample[0]) // (1 + sum(column.size for column in sample))
    n_unlabelled = min(count, _MAX_PSEUDO_NEGATIVES) * min(1, _LABEL_COUNT_RANGE[0] / n_labels)
    return int(np.clip(count / 2, *_LABEL_COUNT_RANGE)), max(int(n_unlabelled), _MIN_PSEUDO_NEGATIVES)


def fit_pilot(X: Any, y: np.ndarray, weights: np.ndarray, n: int, idf: WeightTables) -> SparseLinearModel:
    """One regression, whose scores select the rows of the final fit. The first `n` rows are labelled."""
    coefficients, intercepts = _fit_regressions(X, y, weights[None], n)
    return SparseLinearModel.from_coefficients(idf, coefficients[0], float(intercepts[0]))


def fit_sparse_model(
    X: Any, examples: LabelledData, idf: WeightTables, seed: int, pilot: SparseLinearModel | None = None
) -> SparseFitResult:
    """`X` is the TF-IDF matrix of `examples`, which have both classes, followed by random unlabelled rows."""
    n = len(examples)
    y, weights = np.append(examples.positive, np.zeros(X.shape[0] - n, bool)), np.zeros(X.shape[0])
    weights[:n] = examples.weights * np.where(examples.positive, _POSITIVE_WEIGHT, 1)
    if n_unlabelled := len(y) - n:
        row_weight, is_sampled = _PSEUDO_NEGATIVE_MASS / n_unlabelled, np.arange(n_unlabelled) % _STRIDE == 0
        weights[n:] = is_sampled * row_weight / 4
        pilot = pilot or fit_pilot(X, y, weights, n, idf)
        scores = X[n:] @ np.concatenate(pilot.weights) + pilot.intercept
        hard, low, high = np.quantile(scores, 1 - np.array([_HARD_FRACTION, _MAX_EXCLUDED, _MIN_EXCLUDED]))
        weights[n:] = row_weight * np.where(scores > hard, 1, is_sampled * _STRIDE)
        weights[n:] *= scores <= np.clip(0, low, high)
    # Fit i omits fold i. The last fit omits nothing, and scores the rows without a fold, whose index is -1.
    folds = assign_folds(y, _FOLDS, make_generator(seed, "terms"))
    fold_weights = [weights * (folds != fold) for fold in range(_FOLDS + 1)]
    coefficients, intercepts = _fit_regressions(X, y, np.array(fold_weights), n)
    held_out_scores = intercepts[folds]
    for fold in np.unique(folds):
        held_out_scores[folds == fold] += X[folds == fold] @ coefficients[fold]
    model = SparseLinearModel.from_coefficients(idf, coefficients[-1], float(intercepts[-1]))
    return SparseFitResult(model.scale_scores(_TO_SCORE), held_out_scores * _TO_SCORE)


def blend_models(
    result: SparseFitResult, dense_scores: np.ndarray, positive: np.ndarray, batch: FeatureBatch
) -> SparseFitResult:
    """Weight the two models by a logistic regression on their scores, with a prior for when labels are few.

    `dense_scores` are the dense model's held-out scores of the first rows of `result`. `batch` has any rows.
    """
    n_labelled, n_rows = len(positive), len(dense_scores)
    design = np.column_stack([dense_scores, result.held_out_scores[:n_rows], np.ones(n_rows)])
    y = np.append(positive, np.zeros(n_rows - n_labelled, bool))
    weights = np.append(np.ones(n_labelled), np.full(n_rows - n_labelled, _BLEND_PSEUDO_NEGATIVE_WEIGHT))
    if y.sum() == 1:  # a single positive cannot be held out
        weights[y] = 0
    only_projections = batch.projection_mask.all()
    prior = _EMBEDDING_PRIOR if batch.embedding_columns else _DEFAULT_PRIOR
    prior_means, prior_scales = np.array(_PROJECTION_PRIOR if only_projections else prior)

    def compute_loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds, z_scores = design @ point / _TO_SCORE, (point - prior_means) / prior_scales
        gradient = weights * (expit(log_odds) - y) @ design / _TO_SCORE + z_scores / prior_scales
        return weights @ (np.logaddexp(0, log_odds) - y * log_odds) + z_scores @ z_scores / 2, gradient

    point = minimize(compute_loss, prior_means, jac=True, bounds=[(0.01, None), (0, None), (None, None)]).x
    # The blend is a weighted mean, so that the score keeps its scale and its threshold at 0.
    low = _DENSE_NOISE_FLOOR if only_projections else 0.0
    high = 1 - np.interp(positive.sum(), *_SPARSE_NOISE_FLOOR)
    dense_weight = round(float(np.interp(point[0] / point[:2].sum(), (low, high), (0, 1))), 3)
    model = replace(result.model.scale_scores(1 - dense_weight), dense_weight=dense_weight)
    return SparseFitResult(model, design[:, :2] @ [dense_weight, 1 - dense_weight])


def _fit_regressions(
    X: Any, y: np.ndarray, weights: np.ndarray, n_labelled: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (k, D) coefficients and (k,) intercepts: one fit for each row of the (k, m) `weights`."""
    rows = np.flatnonzero(weights.any(axis=0))
    training = X[rows].tocsc()
    # A feature of a single unlabelled row is uninformative, and must not leak into a distributed file.
    is_used = np.diff(training.indptr) > 1
    is_used[X.indices[: X.indptr[n_labelled]]] = True
    coefficients = np.zeros((len(weights), X.shape[1]), np.float32)
    with single_threaded_blas:  # otherwise the rounding would depend on the number of cores
        coefficients[:, is_used], intercepts = fit_logistic_regressions(
            training[:, is_used], y[rows], _C * weights[:, rows], _INTERCEPT_SCALE
        )
    return coefficients, intercepts
