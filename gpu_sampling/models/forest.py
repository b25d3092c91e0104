"""Forests and boosted trees as flat arrays, and an extra-trees learner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, get_args

import numpy as np

from gpu_sampling.backends import Backend
from gpu_sampling.backends.cpu.forest import compute_leaf_values, find_tree_indices
from gpu_sampling.backends.types import Array, ColumnErrors, Trees, round_toward_negative
from gpu_sampling.models.extra_trees import grow_extra_trees
from gpu_sampling.models.learner import FitResult, LabelledData, Model, assign_folds
from gpu_sampling.models.odds import apply_softsign, compute_logit
from gpu_sampling.utils.randomness import make_generator
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

# The meaning of offset + Σ leaf values: the score, log odds, or n_trees times a probability. "votes"
# converts that probability to log odds, and "share" subtracts 0.5 from it. The strings are stored in files.
type Link = Literal["score", "log odds", "votes", "share"]

_FOLDS = 8
_PSEUDO_LABELS_PER_TREE = 64  # they are nearly all easy, and would take most of the time.
_MAX_CLASS_ROWS_PER_TREE = 3000, 1000  # negative and positive labels; each tree draws its own subsample
_SURROGATE_TREE_COUNT, _SURROGATE_LEAF_COUNT = 32, 256


class TreeNodes(NamedTuple):
    """One tree in the libraries' layout. Node 0 is the root, and a value <= the threshold goes left."""

    left: np.ndarray  # negative at a leaf
    right: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    values: np.ndarray

    @classmethod
    def from_estimator(cls, estimator: Any, scale: float = 1.0) -> TreeNodes:
        tree = estimator.tree_
        values = scale * tree.value[:, 0, -1]
        return cls(tree.children_left, tree.children_right, tree.feature, tree.threshold, values)


@dataclass(frozen=True)
class Forest(Model):
    trees: Trees
    offset: float = 0.0
    link: Link = "score"

    model_type: ClassVar[str] = "forest"

    def score_rows(self, X: Array, backend: Backend) -> Array:
        return self.score_inexact_rows(X, backend, None)

    def score_inexact_rows(self, X: Array, backend: Backend, errors: ColumnErrors | None) -> Array:
        return self._apply_link(backend.compute_forest_scores(X, self.trees, errors), backend.xp)

    def build_onnx(self, X: Tensor) -> Tensor:
        trees, tree_ids = self.trees, find_tree_indices(self.trees)
        # Each tree's nodes must be consecutive, and are numbered from its root.
        order, node_ids = np.argsort(tree_ids, kind="stable"), np.empty_like(tree_ids)
        node_ids[order] = np.arange(len(order)) - tree_ids[order].searchsorted(tree_ids[order])
        is_split, leaves = trees.columns[order] >= 0, order[trees.columns[order] < 0]
        left = node_ids[trees.first_children[order]]
        values = np.where(trees.columns < 0, trees.node_values, trees.thresholds[X.dtype]).astype(X.dtype)
        suffix = "" if X.dtype == np.float32 else "_as_tensor"  # fewer runtimes read float64 attributes
        attributes = {
            "nodes_treeids": tree_ids[order],
            "nodes_nodeids": node_ids[order],
            "nodes_modes": np.where(is_split, "BRANCH_LEQ", "LEAF"),
            "nodes_featureids": trees.columns[order] * is_split,
            f"nodes_values{suffix}": values[order],
            "nodes_truenodeids": left * is_split,
            "nodes_falsenodeids": (left + 1) * is_split,
            "target_treeids": tree_ids[leaves],
            "target_nodeids": node_ids[leaves],
            "target_ids": 0 * leaves,
            f"target_weights{suffix}": values[leaves],
        }
        sums = X.apply("ai.onnx.ml.TreeEnsembleRegressor", dtype=np.float32, n_targets=1, **attributes)
        return self._apply_link(sums.astype(np.float64), np)

    def _apply_link(self, sums: Array, xp: Any) -> Array:
        if self.link == "share":
            return (sums + (self.offset - self.trees.n_trees / 2)) * (1 / self.trees.n_trees)
        sums += self.offset
        if self.link == "score":
            return sums
        log_odds = compute_logit(sums / self.trees.n_trees, xp) if self.link == "votes" else sums
        return apply_softsign(log_odds, xp)

    @property
    def is_continuous(self) -> bool:
        return False

    @classmethod
    def from_trees(cls, estimators: Sequence[Any], offset: float = 0.0, scale: float = 1.0) -> Forest:
        """Convert scikit-learn's fitted trees. Classifiers vote for their last class; regressors sum."""
        nodes = [TreeNodes.from_estimator(estimator, scale) for estimator in estimators]
        link: Link = "votes" if hasattr(estimators[0], "classes_") else "score"
        return cls(flatten_trees(nodes, reads_float32=True), offset, link)

    def to_dict(self) -> StateDict:
        return {
            "kind": self.model_type,
            "n_trees": self.trees.n_trees,
            "columns": self.trees.columns,
            "numbers": self.trees.node_values,
            "offset": float(self.offset),
            "link": self.link,
        }

    @classmethod
    def from_dict(cls, state: StateDict, n_features: int) -> Forest:
        n_trees, n_nodes, link = state["n_trees"], len(state["columns"]), state["link"]
        columns = read_finite_array(state, "columns", (n_nodes,))
        node_values = read_finite_array(state, "numbers", (n_nodes,))
        offset = float(read_finite_array(state, "offset", ()))
        splits = np.flatnonzero(columns >= 0)
        if type(n_trees) is not int or n_trees < 1 or n_trees + 2 * len(splits) != n_nodes:
            raise ValueError(f"forest has {n_nodes} nodes, but n_trees={n_trees!r} and {len(splits)} splits")
        if (n_trees + 2 * np.arange(len(splits)) <= splits).any():
            raise ValueError("forest nodes are not in level order: a split follows its children")
        if (columns != columns.round().clip(-1, n_features - 1)).any():
            raise ValueError(f"forest 'columns' must be integers from -1 to {n_features - 1}")
        if link not in get_args(Link.__value__):
            raise ValueError(f"forest 'link' must be one of {get_args(Link.__value__)}; got {link!r}")
        if np.abs(node_values[columns < 0]).max(initial=abs(offset)) > 1e30:
            raise ValueError("forest has a leaf value or 'offset' of magnitude above 1e30")
        return cls(Trees(n_trees, columns.astype(np.int32), node_values), offset, link)


@dataclass(frozen=True)
class ForestLearner:
    """Extra trees. Each tree omits one fold of the labels, so out-of-fold scores need no refit."""

    seed: int
    n_trees: int  # a multiple of `_FOLDS`
    max_features: int  # the candidate splits of a node

    def fit(self, examples: LabelledData, n_labels: int | None = None) -> FitResult:
        """Examples after the first `n_labels` are pseudo-labelled, and get no out-of-fold score."""
        rng, labelled = make_generator(self.seed, "forest"), examples[:n_labels]
        repeats, fold_ids = range(0, self.n_trees, _FOLDS), np.arange(_FOLDS)[:, None]
        held_out = np.concatenate([assign_folds(labelled.positive, _FOLDS, rng) == fold_ids for _ in repeats])
        n_pseudo_labels = len(examples) - len(labelled)
        factor = max(1, n_pseudo_labels / _PSEUDO_LABELS_PER_TREE)
        is_sampled = rng.random((self.n_trees, n_pseudo_labels)) * factor < 1
        weights = examples.weights * np.hstack([~held_out, is_sampled * factor])
        for label, max_rows in enumerate(_MAX_CLASS_ROWS_PER_TREE):
            if len(rows := np.flatnonzero(labelled.positive == label)) > max_rows:
                factor = len(rows) / max_rows
                weights[:, rows] *= factor * (rng.random((self.n_trees, len(rows))) * factor < 1)
        trees = grow_extra_trees(examples.features, examples.positive, weights, self.max_features, rng)

        def compute_held_out_scores() -> np.ndarray:
            votes = compute_leaf_values(labelled.features, trees, mask=held_out).sum(axis=0)
            tree_counts = held_out.sum(axis=0)
            return np.divide(votes, tree_counts, out=np.full(len(votes), 0.5), where=tree_counts > 0) - 0.5

        return FitResult(Forest(trees, link="share"), "extra trees on the CPU", compute_held_out_scores)


def fit_surrogate(features: np.ndarray, scores: np.ndarray, seed: int) -> Forest:
    """Fit regression trees that approximate a model's `scores` on rows distributed like `features`.

    The approximation is best where the rows are densest, so include many top-scoring rows.
    """
    from sklearn.tree import ExtraTreeRegressor

    rng = np.random.RandomState(make_generator(seed, "imitation").integers(2**32))
    parameters = {"max_leaf_nodes": _SURROGATE_LEAF_COUNT, "max_features": min(features.shape[1], 32)}
    X, y = np.asfortranarray(features, np.float32), scores.astype(np.float64)
    trees = [
        ExtraTreeRegressor(random_state=rng, **parameters).fit(X, y) for _ in range(_SURROGATE_TREE_COUNT)
    ]
    return Forest.from_trees(trees, scale=1 / len(trees))


def flatten_trees(trees: Sequence[TreeNodes], *, reads_float32: bool = False) -> Trees:
    """Merge `trees` in level order. Set `reads_float32` if their library casts rows to float32."""
    sizes = [len(tree.left) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    left, right, columns, thresholds, values = (np.concatenate(field) for field in zip(*trees, strict=True))
    children = np.column_stack([left, right]) + roots.repeat(sizes)[:, None]
    nodes_by_depth = [roots]
    while len(nodes := nodes_by_depth[-1]):
        nodes_by_depth.append(children[nodes[left[nodes] >= 0]].ravel())
    order = np.concatenate(nodes_by_depth)
    if reads_float32:
        thresholds = _compute_rounding_bounds(round_toward_negative(thresholds, np.float32))
    thresholds = np.nan_to_num(thresholds)  # an infinite threshold splits missing values from the rest
    columns, node_values = np.where(left < 0, -1, columns), np.where(left < 0, values, thresholds)
    return Trees(len(trees), columns[order].astype(np.int32), node_values[order].astype(np.float64))


def _compute_rounding_bounds(values: np.ndarray) -> np.ndarray:
    """Return the largest float64 that rounds to each float32 in `values`."""
    midpoints = (values.astype(np.float64) + np.nextafter(values, np.inf)) / 2
    return np.where(midpoints.astype(np.float32) == values, midpoints, np.nextafter(midpoints, -np.inf))
