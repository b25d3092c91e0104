from dataclasses import replace
from functools import wraps

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from sklearn.metrics import average_precision_score, roc_auc_score

import gpu_sampling as gs
from gpu_sampling.backends import cpu
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.models.ensemble import learner
from gpu_sampling.models.ensemble.density_features import DensityFeatures
from gpu_sampling.models.learner import LabelledData
from gpu_sampling.models.mixture.model import Mixture
from gpu_sampling.models.serialization import deserialize_model
from gpu_sampling.models.subsampling import PrioritySample

RNG = np.random.default_rng(0)
POOL = 0.1 * RNG.standard_normal((6000, 5))
POSITIVE = POOL[:, 0] + 10 * POOL[:, 1] ** 2 > 0.42


def fit_ensemble(rows, positive=POSITIVE, pool=POOL, n_pool_rows=10**7):
    variances = pool.var(axis=0)
    densities = DensityFeatures.fit(pool, variances, 0, "cpu")
    ensemble_learner = learner.CascadeEnsembleLearner(
        np.delete(pool, rows, 0)[:2048], n_pool_rows, variances, densities, 0, "cpu"
    )
    return ensemble_learner.fit(LabelledData(pool[rows], positive[rows], np.ones(len(rows))))


@pytest.fixture(scope="module")
def fitted():
    return fit_ensemble(np.arange(200))


def score_rows(fitted, rows):
    return fitted.model.score_rows((rows * fitted.feature_weights).astype(np.float32), cpu)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, len(POOL) - 1), min_size=1, max_size=300))
def test_score_is_independent_of_other_rows_in_batch(fitted, rows):
    assert_allclose(score_rows(fitted, POOL[rows]), score_rows(fitted, POOL)[rows], atol=2e-5)


def test_rows_below_ramp_skip_second_stage_and_rank_lowest(fitted):
    features = (POOL * fitted.feature_weights).astype(np.float32)
    model = fitted.model
    reaches_second_stage = model.first_stage.score_rows(features, cpu) > model.cascade.ramp_start
    assert 0.08 < reaches_second_stage.mean() < 0.2
    assert (
        score_rows(fitted, POOL[~reaches_second_stage]).max()
        <= score_rows(fitted, POOL[reaches_second_stage]).min() + 1e-6
    )
    first_stage_only = replace(model, second_stage=None)
    assert_allclose(
        first_stage_only.score_rows(features[~reaches_second_stage], cpu),
        score_rows(fitted, POOL[~reaches_second_stage]),
    )


def test_flagged_rows_get_weighted_sum_of_all_members(fitted):
    flagged = POOL[score_rows(fitted, POOL) > 0] * fitted.feature_weights
    model = fitted.model
    weights = list(learner.MEMBER_WEIGHTS.values())
    augmented = model.second_stage.densities.append_features(flagged, cpu)
    svm, forest, linear = (member.model for member in model.second_stage.members)
    member_scores = [
        model.first_stage.score_rows(flagged, cpu),
        svm.score_rows(flagged, cpu),
        forest.score_rows(augmented, cpu),
        linear.score_rows(augmented, cpu),
    ]
    expected = np.dot(weights, member_scores) + model.cascade.offset
    assert np.isclose(model.score_rows(flagged, cpu), expected).mean() > 0.95


def test_serialization_round_trip_preserves_scores(fitted):
    restored = replace(fitted, model=deserialize_model(fitted.model.to_dict(), 5))
    np.testing.assert_array_equal(score_rows(restored, POOL), score_rows(fitted, POOL))


@pytest.mark.parametrize("n_labels", [300, 3000])
def test_held_out_scores_distinguish_signal_from_noise(n_labels):
    rows = np.arange(n_labels)
    random_labels = np.random.default_rng(1).random(len(POOL)) < 0.2
    assert roc_auc_score(POSITIVE[rows], fit_ensemble(rows).held_out_scores) > 0.95
    noise_auc = roc_auc_score(random_labels[rows], fit_ensemble(rows, random_labels).held_out_scores)
    assert abs(noise_auc - 0.5) < 0.1


def test_labels_beyond_svm_row_limit_improve_average_precision():
    pool = 0.1 * np.random.default_rng(2).standard_normal((16_000, 6))
    positive = np.sin(25 * pool[:, 0]) * np.sin(25 * pool[:, 1]) + 5 * pool[:, 2] > 1.1
    svm_limit_precision, full_precision = (
        average_precision_score(
            positive[10_000:], score_rows(fit_ensemble(np.arange(n), positive, pool, 16_000), pool[10_000:])
        )
        for n in (1200, 10_000)
    )
    assert full_precision > svm_limit_precision + 0.03


def test_priority_sample_weights_preserve_prevalence():
    population = LabelledData(POOL, POSITIVE, np.ones(len(POOL)))
    importance = np.where(POSITIVE, 1.0, 0.1)
    samples = [PrioritySample(population, importance, 400, seed).examples for seed in range(60)]
    assert {len(sample) for sample in samples} == {400}
    prevalence = np.mean([np.average(sample.positive, weights=sample.weights) for sample in samples])
    assert_allclose(prevalence, POSITIVE.mean(), rtol=0.03)


def test_model_size_is_bounded_as_noisy_labels_grow():
    rng = np.random.default_rng(3)
    pool, positive = 0.1 * rng.standard_normal((12_000, 4)), rng.random(12_000) < 0.25
    small, large = (fit_ensemble(np.arange(n), positive, pool).model for n in (4000, 12_000))
    svm, forest, _ = (member.model for member in large.second_stage.members)
    assert len(svm.support) <= 600 + 340
    assert len(forest.trees.columns) < 1.1 * len(small.second_stage.members[1].model.trees.columns)


def test_second_stage_extends_to_positives_that_first_stage_ranks_low():
    rng = np.random.default_rng(4)
    pool = 0.1 * rng.standard_normal((4000, 4))
    separable = pool[:, 0] > 0.15
    passing_fractions = []
    for positive in (separable, separable | (rng.random(4000) < 0.02)):
        model = fit_ensemble(np.arange(2000), positive, pool, len(pool)).model
        passing_fractions.append(np.mean(model.svm.score_rows(pool, cpu) > model.cascade.ramp_start))
    assert passing_fractions[0] < 0.5
    assert passing_fractions[1] > 0.9


@pytest.mark.parametrize("is_full", [True, False])
def test_rescaled_mixture_is_density_of_rescaled_rows(is_full):
    covariance, factors = np.cov(POOL[:9].T), np.arange(1.0, 6)
    covariance = covariance if is_full else np.diag(covariance.diagonal())
    stored = covariance if is_full else covariance.diagonal()
    unscaled = Mixture(np.ones(1), POOL[:1], stored[None], "full" if is_full else "diag")
    mixture = unscaled.rescale_features(factors)
    expected = multivariate_normal(POOL[0], covariance).logpdf(POOL[:50]) - np.log(factors).sum()
    assert_allclose(mixture.compute_log_density(POOL[:50] * factors, cpu), expected)


def test_job_uses_public_estimators(monkeypatch):
    fitted_classes = set()
    for estimator_class in (gs.SVC, gs.GaussianMixture, gs.GatedSelfTrainingClassifier):

        @wraps(estimator_class.fit)
        def record_fit(self, *args, original_fit=estimator_class.fit, **kwargs):
            fitted_classes.add(type(self))
            return original_fit(self, *args, **kwargs)

        monkeypatch.setattr(estimator_class, "fit", record_fit)
    job = gs.Job(POOL, random_state=0)
    job.learn(np.arange(100), POSITIVE[:100])
    assert job.detector.self_trained
    assert len(fitted_classes) == 3


def test_float32_rounding_stays_small_with_noisy_labels():
    """The ramp divides the first stage's rounding error by its width."""
    rows = np.random.default_rng(1).normal(size=(4000, 2))
    job = gs.Job(rows, random_state=1)
    job.learn(range(400), np.arange(400) % 9 == 0)
    errors = job.detector.decision_function(rows) - job.detector.scorer.score_on_host(FeatureBatch(rows))
    assert np.quantile(abs(errors), 0.999) < 7e-4
