import numpy as np
import pytest
from kernel_cases import check_forest, make_rows, make_trees
from numpy import float32, float64
from numpy.testing import assert_allclose, assert_array_equal

from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import ColumnErrors, Trees
from gpu_sampling.models.forest import Forest
from gpu_sampling.models.linear import LinearModel


@pytest.mark.parametrize(
    ("n_columns", "dtype"), [(1, float32), (32, float32), (33, float32), (7, float64), (300, float64)]
)
def test_forest_scores(cuda, n_columns, dtype):
    for n_rows, n_trees, n_splits in ((1, 1, 0), (530, 9, 200), (3, 2, 9000)):
        check_forest(
            cuda, make_rows(n_rows, n_columns, dtype).round(1), make_trees(n_trees, n_splits, n_columns)
        )


@pytest.mark.parametrize("threshold", [0.0, -0.0, -1e-45, 2e-45, 1e-300, -1e300, 1e300])
def test_extreme_values_take_correct_branch(cuda, threshold):
    X = np.array([[0.0], [-0.0], [1e-45], [-1e-45], [3e-45], [3e38], [-3e38]], float32)
    check_forest(cuda, X, Trees(1, np.array([0, -1, -1], np.int32), np.array([threshold, 1, 2])))


@pytest.mark.parametrize("dtype", [float32, float64])
def test_rows_near_split_on_inexact_column_get_nan(cuda, dtype):
    X, trees, errors = make_rows(1100, 7, dtype).round(1), make_trees(5, 40, 7), ColumnErrors(4, 0.05)
    assert 0.05 < np.isnan(cpu.compute_forest_scores(X, trees, errors)).mean() < 0.5
    for backend in (cpu, cuda):
        check_forest(backend, X, trees, errors)


def test_linear_and_forest_scores_match_cpu(cuda):
    X = make_rows(300, 7, float32)
    linear = LinearModel(X[0].astype(float64), 0.5)
    forest = Forest(make_trees(5, 40, 7), 2.0, "votes")
    scores = linear.score_rows(cuda.xp.asarray(X), cuda).get()
    assert_allclose(scores, linear.score_rows(X, cpu), atol=2e-6, strict=True)
    blocks = [linear.score_rows(cuda.xp.asarray(block), cuda).get() for block in np.split(X, [1, 77])]
    assert_array_equal(np.concatenate(blocks), scores)
    assert_allclose(forest.score_rows(cuda.xp.asarray(X), cuda).get(), forest.score_rows(X, cpu), atol=1e-6)
