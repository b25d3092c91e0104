"""Training of the cascade ensemble. docs/accuracy.md has an ablation of its members."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.execution.arrays import to_device
from gpu_sampling.models.ensemble.density_features import DensityFeatures
from gpu_sampling.models.ensemble.model import CascadeEnsemble, CascadeRule, EnsembleMember, SecondStage
from gpu_sampling.models.feature_weights import (
    KERNEL,
    SHARPER_KERNEL,
    compute_prior_weights,
    compute_relevance_weights,
    smooth_variances,
)
from gpu_sampling.models.forest import ForestLearner
from gpu_sampling.models.learner import FitResult, LabelledData
from gpu_sampling.models.linear import LinearLearner, LinearModel
from gpu_sampling.models.self_training.estimator import GatedSelfTrainingClassifier
from gpu_sampling.models.subsampling import PrioritySample, balance_classes
from gpu_sampling.models.svm.estimator import SVC
from gpu_sampling.models.svm.kernel import RbfKernel

# An SVM's score is a margin, the forest's is a vote fraction, and the linear model's is log odds. With
# `_OFFSET`, the weighted sum is about half the log odds of the positive class. Weights learned from the
# held-out scores performed worse.
MEMBER_WEIGHTS = {"first stage": 1 / 3, "self-trained SVM": 1 / 3, "forest": 5 / 3, "linear": 1 / 12}
_OFFSET = 0.33

_REWEIGHTING_ITERATIONS = 2
_SOLVER_TOLERANCE = 1e-8  # so that cuML's solution matches that of Newton's method, which is exact

# The gates test this many unlabelled rows, or this fraction of a small pool. Their weights, at most 1 each,
# sum to `_CANDIDATE_WEIGHT`. docs/method/estimators.md compares more rows and iterations.
_MAX_CANDIDATE_ROWS, _MAX_CANDIDATE_FRACTION, _CANDIDATE_WEIGHT, _GATE_ITERATIONS = 340, 1 / 8, 136, 1
_DENSITY_QUANTILE, _CLASS_QUANTILE = 0.02, 0.05

# Above these counts, the first stage, the second SVM and the linear model get a weighted subsample.
_MAX_FIRST_STAGE_ROWS, _MAX_SVM_ROWS, _MAX_LINEAR_ROWS = 400, 600, 4000
# The importance of an example beyond the margin, and the limit on its sum over a class.
_MIN_IMPORTANCE, _MAX_EASY_MASS = 0.1, 100
_TREE_COUNT_RANGE, _FOREST_BUDGET = (16, 32), 1 << 21  # the budget is trees × rows × max(max_features, 32)

# The second stage scores the first stage's top 10% of a large pool, and a larger fraction of a small pool.
_SECOND_STAGE_FRACTIONS, _SECOND_STAGE_ROWS = (0.1, 0.45), 20_000
# With many labels, it extends up to this many rows if the first stage would reject more of the positives.
_MAX_EXTENDED_ROWS, _MISSED_POSITIVES_FRACTION = 100_000, 0.02
# Every row above the first score reaches the second stage. A narrower ramp would magnify rounding errors.
_MAX_RAMP = -0.5, -0.4


@dataclass(frozen=True)
class CascadeEnsembleLearner:
    unlabelled: np.ndarray  # features of a shuffled uniform sample of the pool; may be empty
    n_pool_rows: int
    variances: np.ndarray  # of each feature in the pool
    densities: DensityFeatures
    seed: int
    device: str  # "cpu" or "cuda", for the SVMs and the gates

    def fit(self, examples: LabelledData) -> FitResult:
        feature_weights, importance = self._fit_feature_weights(examples)
        examples = examples.scale_features(feature_weights)
        densities = self.densities.rescale_features(feature_weights)
        unlabelled = self.unlabelled * feature_weights
        first_sample = PrioritySample(examples, importance, _MAX_FIRST_STAGE_ROWS, self.seed)
        first_stage = self._fit_first_stage(first_sample.examples)
        svm_sample = PrioritySample(examples, importance, _MAX_SVM_ROWS, self.seed)
        n_candidates = min(_MAX_CANDIDATE_ROWS, int(_MAX_CANDIDATE_FRACTION * self.n_pool_rows))
        svm, negatives = self._fit_self_trained_svm(svm_sample.examples, unlabelled[:n_candidates], densities)

        combined = examples + negatives
        features = densities.append_features(combined.features, cpu).astype(np.float64)
        combined = replace(combined, features=features)
        forest = self._fit_forest(combined, len(examples))
        unit_factors = smooth_variances(self.variances) ** -0.5 / feature_weights
        class_importance = balance_classes(1.0, combined.positive)
        linear_sample = PrioritySample(combined, class_importance, _MAX_LINEAR_ROWS, self.seed)
        unit_factors = np.append(unit_factors, np.ones(len(densities.mixtures)))
        linear = _fit_linear(linear_sample.examples, unit_factors)

        members = (
            EnsembleMember(svm.function_, MEMBER_WEIGHTS["self-trained SVM"], uses_densities=False),
            EnsembleMember(forest.model, MEMBER_WEIGHTS["forest"], uses_densities=True),
            EnsembleMember(linear.model, MEMBER_WEIGHTS["linear"], uses_densities=True),
        )
        second_stage = SecondStage(members, densities)
        pool_sample = unlabelled if len(unlabelled) else examples.features
        first_scores = first_sample.complete_scores(first_stage.held_out_scores(), first_stage.function_)
        low = np.quantile(first_scores[examples.positive], _MISSED_POSITIVES_FRACTION)
        low = np.inf if svm_sample.is_complete else float(low)
        cascade = self._fit_cascade(first_stage, second_stage, pool_sample, low)

        def compute_held_out_scores() -> np.ndarray:
            linear_scores = linear_sample.complete_scores(linear.held_out_scores, linear.model)
            vote = (
                MEMBER_WEIGHTS["self-trained SVM"]
                * svm_sample.complete_scores(svm.held_out_scores(), svm.function_)
                + MEMBER_WEIGHTS["forest"] * forest.held_out_scores
                + MEMBER_WEIGHTS["linear"] * linear_scores[: len(examples)]
            )
            return cascade.compute_base_scores(first_scores) + cascade.compute_gain(first_scores, vote)

        solver = (
            f"an ensemble of two SVMs ({svm.solver_}, {svm.device_}), extra trees (numpy, cpu) and "
            f"a logistic regression (newton, cpu), with self-training gates ({self.device})"
        )
        ensemble = CascadeEnsemble(first_stage.function_, second_stage, cascade)
        return FitResult(ensemble, solver, compute_held_out_scores, feature_weights, len(negatives) > 0)

    def _fit_feature_weights(self, examples: LabelledData) -> tuple[np.ndarray, np.ndarray]:
        """Weight each feature by the gradient of a preliminary SVM at the labelled rows.

        Also return each example's sampling importance, from its margin under the last such SVM.
        """
        weights = compute_prior_weights(self.variances)
        importance = balance_classes(1.0, examples.positive)
        min_importance = np.minimum(_MIN_IMPORTANCE, _MAX_EASY_MASS * importance)
        for _ in range(_REWEIGHTING_ITERATIONS):
            scaled = examples.scale_features(weights)
            sample = PrioritySample(scaled, importance, _MAX_FIRST_STAGE_ROWS, self.seed).examples
            svm = self._fit_first_stage(sample)
            addends = KERNEL(sample.features, svm.support_vectors_) * svm.dual_coef_
            gradients = addends @ svm.support_vectors_ - addends.sum(axis=1)[:, None] * sample.features
            weights = compute_relevance_weights(np.square(gradients * weights).sum(axis=0), self.variances)
            if len(sample) == len(examples):  # another iteration helps only by drawing a better subsample
                break
            scores = svm.function_.score_rows(scaled.features.astype(np.float32), cpu)
            importance = (1 - np.where(examples.positive, scores, -scores)).clip(0, 1.5) + min_importance
        return weights, importance

    def _fit_first_stage(self, examples: LabelledData) -> SVC:
        return self._make_svm(KERNEL, C=10.0).fit(examples.features, examples.positive, examples.weights)

    def _make_svm(self, kernel: RbfKernel, C: float) -> SVC:
        options: dict[str, Any] = {"gamma": kernel.gammas.tolist(), "amplitudes": kernel.amplitudes.tolist()}
        return SVC(C=C, loss="squared_hinge", tol=_SOLVER_TOLERANCE, device=self.device, **options)

    def _fit_self_trained_svm(
        self, examples: LabelledData, candidates: np.ndarray, densities: DensityFeatures
    ) -> tuple[SVC, LabelledData]:
        """Return an SVM with `SHARPER_KERNEL`, and its pseudo-negatives: `candidates` that pass both gates.

        Labelled rows concentrate near the boundary, so only pseudo-negatives represent most of the pool.
        """
        classifier = GatedSelfTrainingClassifier(
            self._make_svm(SHARPER_KERNEL, C=3.0),
            density=densities.mixtures[-1],
            density_quantile=_DENSITY_QUANTILE,
            class_quantile=_CLASS_QUANTILE,
            admit="normal",
            provisional_weight=_CANDIDATE_WEIGHT / max(len(candidates), _CANDIDATE_WEIGHT),
            guard=False,
            max_iter=_GATE_ITERATIONS,
            device=self.device,
        )
        # In float32, the gates use the kernels that the second stage compiles anyway.
        rows = to_device(np.vstack([examples.features, candidates], dtype=np.float32), self.device)
        labels = np.append(examples.positive, np.full(len(candidates), -1))
        classifier.fit(rows, labels, sample_weight=np.append(examples.weights, np.ones(len(candidates))))
        weights = classifier.transduction_weights_[len(examples) :]
        negatives = LabelledData(candidates, np.zeros(len(weights), bool), weights)[weights > 0]
        return cast(SVC, classifier.estimator_), negatives

    def _fit_forest(self, examples: LabelledData, n_labels: int) -> FitResult:
        n_rows, n_features = examples.features.shape
        # Most features of a wide table are noise. With more rows, fewer trees suffice.
        max_features = max(1, min(n_features // 2, max(16, round(n_features / 10))))
        affordable_trees = _FOREST_BUDGET // (n_rows * max(max_features, 32))
        n_trees = int(np.clip(affordable_trees // 8 * 8, *_TREE_COUNT_RANGE))
        return ForestLearner(self.seed, n_trees, max_features).fit(examples, n_labels)

    def _fit_cascade(self, svm: SVC, stage: SecondStage, sample: np.ndarray, low: float) -> CascadeRule:
        """`stage` is extended towards the rows that `svm`, the first stage, scores above `low`."""
        scores = svm.function_.score_rows(sample, cpu)
        fraction = np.clip(_SECOND_STAGE_ROWS / self.n_pool_rows, *_SECOND_STAGE_FRACTIONS)
        fraction = max(fraction, min(1, (scores > low).mean() / 0.8, _MAX_EXTENDED_ROWS / self.n_pool_rows))
        quantiles = np.quantile(scores, [1 - fraction, 1 - 0.8 * fraction])
        start, end = quantiles.clip(None, _MAX_RAMP).tolist()
        nearest = sample[np.argsort(abs(scores - start), kind="stable")[:128]]
        min_vote = float(np.quantile(stage.compute_vote(nearest, cpu), 0.1))
        return CascadeRule(min(start, end - 0.01), end, min_vote, MEMBER_WEIGHTS["first stage"], _OFFSET)


def _fit_linear(examples: LabelledData, unit_factors: np.ndarray) -> FitResult:
    """Fit to features standardized by `unit_factors`, and fold those into the coefficients."""
    weighted = replace(examples, weights=examples.weights * np.where(examples.positive, 3, 1))
    result = LinearLearner(C=0.3).fit(weighted.scale_features(unit_factors))
    model = cast(LinearModel, result.model)
    return replace(result, model=LinearModel(model.coefficients * unit_factors, model.intercept))
