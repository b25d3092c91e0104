import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import compute_reference_leaf_sums, make_rows, make_trees
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import spearmanr
from sklearn.ensemble import ExtraTreesClassifier, RandomForestRegressor
from sklearn.metrics import roc_auc_score

from gpu_sampling.backends import cpu
from gpu_sampling.backends.cpu.forest import traverse_bitsets, traverse_trees
from gpu_sampling.backends.types import Trees
from gpu_sampling.models.extra_trees import grow_extra_trees
from gpu_sampling.models.forest import Forest, ForestLearner, fit_surrogate
from gpu_sampling.models.learner import LabelledData
from gpu_sampling.models.linear import LinearModel
from gpu_sampling.models.serialization import deserialize_model

LEARNER = ForestLearner(0, n_trees=64, max_features=2)


def make_examples(n_rows):
    X = make_rows(n_rows, 5, np.float64)
    return LabelledData(X, X[:, 0] + X[:, 1] * X[:, 2] > 1, np.ones(n_rows))


@settings(deadline=None, max_examples=30, derandomize=True)
@given(
    n_trees=st.sampled_from([1, 3, 70, 300]),
    n_splits=st.sampled_from([0, 1, 40, 700, 9000]),
    dtype=st.sampled_from([np.float32, np.float64]),
    order=st.sampled_from("CF"),
    binary_leaves=st.booleans(),
)
def test_both_traversals_give_exact_leaf_sums(n_trees, n_splits, dtype, order, binary_leaves):
    X = make_rows(67, 3, dtype).round(1).copy(order)
    trees = make_trees(n_trees, n_splits, 3)
    if binary_leaves:
        node_values = np.where(trees.columns < 0, trees.node_values > -2, trees.node_values)
        trees = Trees(n_trees, trees.columns, node_values)
    for traverse in (traverse_trees, traverse_bitsets):
        assert_array_equal(traverse(X, trees), compute_reference_leaf_sums(X, trees), strict=True)


def test_score_is_independent_of_block_boundaries():
    X = make_rows(20_001, 4, np.float32)
    forest = Forest(make_trees(9, 200, 4), 0.1, "log odds")
    blocks = np.split(X, [1, 700, 3000, 3007])
    block_scores = [forest.score_rows(block, cpu) for block in blocks]
    assert_array_equal(np.concatenate(block_scores), forest.score_rows(X, cpu))


def test_rows_near_threshold_match_sklearn():
    X = make_rows(200, 1, np.float64)
    reference = RandomForestRegressor(1, random_state=0).fit(X, X[:, 0])
    thresholds = reference.estimators_[0].tree_.threshold[:, None]
    rounded = thresholds.astype(np.float32)
    thresholds = rounded + np.spacing(rounded) * np.arange(-1, 1.1, 0.25)
    probes = np.stack([np.nextafter(thresholds, -9), thresholds, np.nextafter(thresholds, 9)]).reshape(-1, 1)
    for probe in (probes, probes.astype(np.float32)):
        assert_array_equal(
            Forest.from_trees(reference.estimators_).score_rows(probe, cpu),
            reference.predict(probe).astype(probe.dtype),
        )


VALID_STATE = {
    "kind": "forest",
    "n_trees": 1,
    "columns": [1, -1, -1],
    "numbers": [0, 1, 2],
    "offset": 0,
    "link": "score",
}


@pytest.mark.parametrize(
    "change",
    [
        {"columns": [-1, 0, -1]},  # node 1 is its own child
        {"columns": [0, 0, -1]},
        {"columns": [2, -1, -1]},
        {"columns": [0.5, -1, -1]},
        {"columns": [0, -9, -1]},
        {"columns": None},
        {"columns": [], "numbers": [], "n_trees": 0},
        {"n_trees": 3},
        {"n_trees": 1.0},
        {"numbers": [0, 1]},
        {"numbers": [np.nan, 1, 2]},
        {"numbers": [0, 1e308, 2]},
        {"link": "exec"},
        {"kind": "other"},
    ],
)
def test_invalid_state_raises_error(change):
    assert deserialize_model(VALID_STATE, 2).score_rows(np.eye(2), cpu).tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"^(forest|model) |'numbers'"):
        deserialize_model(VALID_STATE | change, 2)


def test_learner_is_deterministic_and_matches_sklearn_auc():
    train, test = make_examples(300), make_examples(3000)
    scores = LEARNER.fit(train).model.score_rows(test.features, cpu)
    refitted = pickle.loads(pickle.dumps(LEARNER.fit(train).model))
    assert_array_equal(refitted.score_rows(test.features, cpu), scores)
    reference = ExtraTreesClassifier(64, random_state=0).fit(train.features, train.positive)
    reference_scores = reference.predict_proba(test.features)[:, 1]
    assert roc_auc_score(test.positive, scores) > roc_auc_score(test.positive, reference_scores) - 0.015


def test_held_out_scores_do_not_leak_labels():
    examples = make_examples(400)
    shuffled = LabelledData(
        examples.features, np.random.default_rng(0).permutation(examples.positive), examples.weights
    )
    assert roc_auc_score(examples.positive, LEARNER.fit(examples).held_out_scores) > 0.9
    assert_allclose(roc_auc_score(shuffled.positive, LEARNER.fit(shuffled).held_out_scores), 0.5, atol=0.1)


def test_single_positive_is_never_held_out():
    X = make_rows(9, 3, np.float64)
    fitted = LEARNER.fit(LabelledData(X, np.arange(9) == 4, np.ones(9)))
    assert fitted.model.score_rows(X, cpu)[4] == 0.5
    assert fitted.held_out_scores[4] == 0


def grow_forest(X, positive, weights, n_trees, max_features):
    weights = np.tile(weights, (n_trees, 1))
    return Forest(
        grow_extra_trees(X, positive, weights, max_features, np.random.default_rng(0)), link="share"
    )


@pytest.mark.parametrize("max_features", [1, 4])
def test_extra_trees_have_same_mean_vote_as_sklearn(max_features):
    train, X_test = make_examples(150), 1.1 * make_rows(300, 5, np.float64)[150:]
    weights = np.where(train.features[:, 3] > 0, 5.0, 1.0)
    forest = grow_forest(train.features, train.positive, weights, 1000, max_features)
    reference = ExtraTreesClassifier(1000, max_features=max_features, random_state=0)
    reference.fit(train.features, train.positive, weights)
    assert_allclose(forest.score_rows(X_test, cpu) + 0.5, reference.predict_proba(X_test)[:, 1], atol=0.08)
    expected_node_count = sum(tree.tree_.node_count for tree in reference.estimators_)
    assert len(forest.trees.columns) == pytest.approx(expected_node_count, rel=0.02)


@pytest.mark.parametrize(
    "X",
    [np.eye(40), 1 + np.arange(40.0)[:, None] * np.finfo(np.float32).eps],
    ids=["mostly constant columns", "adjacent float32 values"],
)
def test_extra_trees_separate_all_distinct_rows(X):
    positive = np.arange(40) % 3 == 0
    assert_array_equal(grow_forest(X, positive, np.ones(40), 8, 1).score_rows(X, cpu), positive - 0.5)


def test_leaf_of_identical_rows_has_weighted_positive_fraction():
    X, positive = np.array([[0.0], [0.0], [0.0], [1.0]]), np.array([True, False, False, False])
    forest = grow_forest(X, positive, np.array([3.0, 1.0, 0.0, 1.0]), 4, 1)
    assert_array_equal(forest.score_rows(X, cpu) + 0.5, [0.75, 0.75, 0.75, 0])


def test_pseudo_labelled_examples_train_forest_without_held_out_scores():
    X = np.array([[0.0], [0.1], [1.0], [1.1], *np.linspace(5, 6, 40)[:, None]])
    examples = LabelledData(X, np.isin(np.arange(44), [2, 3]), np.ones(44))
    fitted = ForestLearner(0, 16, 1).fit(examples, n_labels=4)
    assert np.sign(fitted.model.score_rows(np.array([[1.05], [9.0]]), cpu)).tolist() == [1, -1]
    assert len(fitted.held_out_scores) == 4


def test_surrogate_preserves_ranking_of_new_rows():
    model = LinearModel(np.arange(5.0), 0.0)
    X_test = make_rows(500, 5, np.float32)
    X_train = make_rows(2000, 5, np.float32)
    forest = fit_surrogate(X_train, model.score_rows(X_train, cpu), seed=0)
    assert spearmanr(forest.score_rows(X_test, cpu), model.score_rows(X_test, cpu)).statistic > 0.97
