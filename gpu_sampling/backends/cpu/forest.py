"""Sums of trees' leaf values, by node traversal or, for small trees, by bitset traversal.

Node traversal costs a few gathers per row and depth. Bitset traversal tests every row at every split, but
with vector instructions and then 64 rows per word, which is about a hundred times cheaper per step.
Both add the same values in the same order.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from gpu_sampling.backends.cpu.tiles import cache_by_parameters
from gpu_sampling.backends.types import ColumnErrors, Trees

_PAIRS_PER_TILE = 1 << 16  # (row, tree) pairs in node traversal
_STEPS_PER_COMPACTION = 4  # a compaction removes the pairs that have reached a leaf
_MAX_ROW_NODES = 1 << 16  # up to this many, testing every node for one row is faster than a traversal

_MAX_BITSET_SPLITS = 400  # per tree, on average
_MIN_BITSET_ROWS = 1024
_TILE_ROWS = 8192
_GROUP_NODES, _GROUP_TREES = 8192, 64  # approximate limits, which bound a `_BitsetForest`'s memory
_TESTS_PER_BATCH = 64


def compute_forest_scores(X: np.ndarray, trees: Trees, errors: ColumnErrors | None = None) -> np.ndarray:
    if len(X) == 1 and len(trees.columns) <= _MAX_ROW_NODES and not errors:
        return _traverse_row(X[0], trees)
    # Transposing wide rows costs more than traversing a few trees.
    min_trees = max(X.shape[1] / 32, len(trees.splits) / _MAX_BITSET_SPLITS)
    use_bitsets = trees.n_trees >= min_trees and len(X) >= _MIN_BITSET_ROWS
    return traverse_bitsets(X, trees) if use_bitsets and not errors else traverse_trees(X, trees, errors)


def _traverse_row(row: np.ndarray, trees: Trees) -> np.ndarray:
    """Testing all nodes at once leaves one gather per depth. Unlike `sum`, `cumsum` adds in order."""
    successors = trees.first_children + (row.take(trees.columns) > trees.thresholds[row.dtype])
    nodes = successors[: trees.n_trees]
    for _ in trees.depth_slices[2:]:
        nodes = successors[nodes]
    return trees.node_values[nodes].astype(row.dtype).cumsum()[-1:]


def traverse_trees(X: np.ndarray, trees: Trees, errors: ColumnErrors | None = None) -> np.ndarray:
    sums, step = np.zeros(len(X), X.dtype), max(1, _PAIRS_PER_TILE // trees.n_trees)
    for start in range(0, len(X), step):
        for values in compute_leaf_values(X[start : start + step], trees, errors):
            sums[start : start + step] += values
    return sums


def compute_leaf_values(
    X: np.ndarray, trees: Trees, errors: ColumnErrors | None = None, mask: np.ndarray | None = None
) -> np.ndarray:
    """Return the (n_trees, m) value of the leaf that each row reaches in each tree, or 0 outside `mask`."""
    values, thresholds, columns = X.ravel(), trees.thresholds[X.dtype], trees.columns
    nodes = np.arange(trees.n_trees).repeat(len(X))
    starts = np.tile(np.arange(len(X)) * X.shape[1], trees.n_trees)
    leaves, pairs = np.zeros_like(nodes), np.arange(len(nodes))
    is_ambiguous = np.zeros(len(nodes), bool)
    if mask is not None:
        nodes, starts, pairs = (array[mask.ravel()] for array in (nodes, starts, pairs))
    while len(nodes):
        for _ in range(_STEPS_PER_COMPACTION):
            tested, limits = values.take(starts + columns.take(nodes)), thresholds.take(nodes)
            if errors:
                is_near = abs(tested - limits) < errors.bound
                is_ambiguous[pairs] |= is_near & (columns.take(nodes) >= errors.first_column)
            nodes = trees.first_children.take(nodes) + (tested > limits)
        leaves[pairs] = nodes
        active = np.flatnonzero(columns.take(nodes) >= 0)
        nodes, starts, pairs = nodes.take(active), starts.take(active), pairs.take(active)
    leaf_values = trees.node_values.take(leaves).astype(X.dtype, copy=False)
    leaf_values[is_ambiguous] = np.nan
    by_tree = leaf_values.reshape(trees.n_trees, len(X))
    return by_tree if mask is None else by_tree * mask


@cache_by_parameters
def _build_bitset_forests(trees: Trees) -> list[_BitsetForest]:
    is_binary = bool(np.isin(trees.node_values[trees.columns < 0], (0, 1)).all())
    return [_BitsetForest(group, is_binary) for group in _split_forest(trees)]


def traverse_bitsets(X: np.ndarray, trees: Trees) -> np.ndarray:
    n_tiles = -(-len(X) // _TILE_ROWS)
    step = -(-len(X) // (64 * n_tiles)) * 64
    sums, columns = np.zeros((n_tiles, step), X.dtype), np.zeros((X.shape[1], step), X.dtype)
    with np.errstate():
        np.setbufsize(512)  # otherwise NumPy copies the tile's columns before it compares them
        for tile, tile_sums in enumerate(sums):
            rows = X[tile * step : (tile + 1) * step]
            columns[:, : len(rows)] = rows.T
            for forest in _build_bitset_forests(trees):
                forest.add_scores(columns, tile_sums)
    return sums.ravel()[: len(X)]


def find_tree_indices(trees: Trees) -> np.ndarray:
    """Return the index of each node's tree."""
    tree_ids = np.arange(len(trees.columns))
    for nodes, children in pairwise(trees.depth_slices):
        tree_ids[children] = tree_ids[nodes][trees.columns[nodes] >= 0].repeat(2)
    return tree_ids


def _split_forest(trees: Trees) -> list[Trees]:
    tree_ids = find_tree_indices(trees)
    sizes = np.bincount(tree_ids).clip(_GROUP_NODES // _GROUP_TREES)
    group_ids = ((sizes.cumsum() - 1) // _GROUP_NODES)[tree_ids]
    groups = filter(len, np.split(group_ids.argsort(kind="stable"), np.bincount(group_ids).cumsum()[:-1]))
    return [Trees(int((n < trees.n_trees).sum()), trees.columns[n], trees.node_values[n]) for n in groups]


class _BitsetForest:
    """A group of trees, evaluated by computing for each node the bitset of rows that reach it."""

    def __init__(self, trees: Trees, is_binary: bool) -> None:
        self._trees = trees
        self._is_binary = is_binary  # all leaves are 0 or 1, so their sum is exact in any order
        # Trees fitted on the same few rows have many tests in common. Complex numbers sort like pairs.
        splits = trees.splits
        test_keys = trees.columns[splits] + 1j * trees.node_values[splits]
        _, first_indices, tests = np.unique(test_keys, return_index=True, return_inverse=True)
        self._test_nodes = splits[first_indices]
        columns = trees.columns[self._test_nodes]
        boundaries = np.union1d(np.flatnonzero(np.diff(columns)) + 1, [0, len(columns)]).tolist()
        self._test_batches = [
            (columns[start], slice(first, min(first + _TESTS_PER_BATCH, stop)))
            for start, stop in pairwise(boundaries)
            for first in range(start, stop, _TESTS_PER_BATCH)
        ]
        self._layers = []
        for nodes, children in pairwise(trees.depth_slices):
            parents = slice(*splits.searchsorted((nodes.start, nodes.stop)))
            self._layers.append((splits[parents], tests[parents], children))
        self._encode_leaf_values()

    def _encode_leaf_values(self) -> None:
        """Number each tree's distinct leaf values, and list for each bit the leaves that set it."""
        trees, leaves = self._trees, np.flatnonzero(self._trees.columns < 0)
        tree_ids = find_tree_indices(trees)[leaves]
        order = np.lexsort((trees.node_values[leaves], tree_ids))
        leaves, tree_ids = leaves[order], tree_ids[order]
        values = trees.node_values[leaves]
        ranks = np.cumsum(np.diff(values, prepend=np.nan) != 0)
        codes = values.astype(int) if self._is_binary else ranks - ranks[tree_ids.searchsorted(tree_ids)]
        self._values = np.zeros((trees.n_trees, codes.max() + 1))
        self._values[tree_ids, codes] = values
        self._leaves_by_bit = []
        for bit in reversed(range(max(1, int(codes.max()).bit_length()))):
            selected = np.flatnonzero(codes >> bit & 1)
            slots = np.arange(len(selected)) - tree_ids[selected].searchsorted(tree_ids[selected])
            bit_leaves = np.full((slots.max(initial=0) + 1, trees.n_trees), -1)  # node −1 has no rows
            bit_leaves[slots, tree_ids[selected]] = leaves[selected]
            self._leaves_by_bit.append(bit_leaves)

    def add_scores(self, columns: np.ndarray, sums: np.ndarray) -> None:
        reached = self._propagate_rows(self._evaluate_tests(columns))
        bits = (
            np.unpackbits(np.bitwise_or.reduce(reached.take(bit_leaves, axis=0)), axis=1, bitorder="little")
            for bit_leaves in self._leaves_by_bit
        )
        codes = next(bits).astype(np.min_scalar_type(self._values.shape[1]), copy=False)
        if self._is_binary:
            sums += codes.sum(axis=0, dtype=np.uint8)
            return
        for bit in bits:
            codes += codes
            codes += bit
        for values, tree_codes in zip(self._values.astype(sums.dtype), codes, strict=True):
            sums += values.take(tree_codes)

    def _evaluate_tests(self, columns: np.ndarray) -> np.ndarray:
        thresholds = self._trees.thresholds[columns.dtype][self._test_nodes, None]
        goes_right = np.empty((len(thresholds), columns.shape[1] // 8), np.uint8)
        scratch = np.empty((_TESTS_PER_BATCH, columns.shape[1]), bool)
        for column, tests in self._test_batches:
            results = np.greater(columns[column], thresholds[tests], out=scratch[: tests.stop - tests.start])
            goes_right[tests] = np.packbits(results, axis=1, bitorder="little")
        return goes_right

    def _propagate_rows(self, goes_right: np.ndarray) -> np.ndarray:
        reached = np.empty((len(self._trees.columns) + 1, goes_right.shape[1]), np.uint8)
        reached[: self._trees.n_trees], reached[-1] = 255, 0
        for parents, tests, children in self._layers:
            incoming = reached.take(parents, axis=0)
            right = np.bitwise_and(incoming, goes_right.take(tests, axis=0), out=reached[children][1::2])
            np.bitwise_xor(incoming, right, out=reached[children][::2])
        return reached
