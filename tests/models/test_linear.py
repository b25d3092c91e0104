import numpy as np
import pytest
from kernel_cases import make_rows
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

from gpu_sampling.backends import cpu
from gpu_sampling.models.learner import LabelledData
from gpu_sampling.models.linear import LinearLearner, LinearModel


def make_examples(n_rows, n_columns):
    X = make_rows(n_rows, n_columns, np.float64) + 3
    rng = np.random.default_rng(0)
    return LabelledData(X, X[:, 0] + rng.normal(size=n_rows) > 3.5, rng.uniform(0.2, 2, n_rows))


@pytest.mark.parametrize("n_columns", [1, 7, 300])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_score_is_independent_of_block_boundaries_and_layout(n_columns, dtype, tolerance):
    X = make_rows(4000, n_columns, dtype)
    model = LinearModel(X[0].astype(np.float64) / 3, 0.25)
    scores = model.score_rows(X, cpu)
    assert scores.dtype == dtype
    assert_allclose(scores, X @ model.coefficients + 0.25, atol=tolerance)
    blocks = np.split(np.asfortranarray(X), [1, 8, 1999])
    assert_array_equal(np.concatenate([model.score_rows(block, cpu) for block in blocks]), scores)


@pytest.mark.parametrize("shape", [(200, 6), (30, 80)])
def test_fit_matches_sklearn(shape):
    examples = make_examples(*shape)
    reference = LogisticRegression(C=3, solver="newton-cg", tol=1e-10).fit(
        examples.features, examples.positive, examples.weights
    )
    scores = LinearLearner(3).fit(examples).model.score_rows(examples.features, cpu)
    assert_allclose(scores, reference.decision_function(examples.features), atol=1e-4)


@pytest.mark.parametrize("shape", [(80, 6), (40, 60)])
def test_held_out_scores_approximate_leave_one_out_refits(shape):
    examples, learner = make_examples(*shape), LinearLearner()
    models = (learner.fit(examples[np.arange(len(examples)) != i]).model for i in range(len(examples)))
    refitted = np.array([model.score_rows(examples.features, cpu)[i] for i, model in enumerate(models)])
    fitted = learner.fit(examples)
    optimism = np.abs(fitted.model.score_rows(examples.features, cpu) - refitted).mean()
    assert np.abs(fitted.held_out_scores - refitted).mean() < 0.1 * optimism


@pytest.mark.parametrize("scale", [0, 1, 1e4])
def test_single_separable_positive_gives_bounded_scores(scale):
    X = np.array([[1.0, 5], [0, 5], [0, 5]]) * scale
    fitted = LinearLearner(100).fit(LabelledData(X, np.array([True, False, False]), np.ones(3)))
    assert (fitted.model.score_rows(X, cpu) > 0).tolist() == [scale > 0, False, False]
    assert np.abs(fitted.held_out_scores).max() < 1e3
