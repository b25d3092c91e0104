"""Extremely randomized trees (Geurts, Ernst and Wehenkel, 2006), all grown together, one depth at a time.

On a few hundred rows, scikit-learn spends as long validating each tree's input as growing the tree.
"""

import numpy as np

from gpu_sampling.backends.types import Trees

_TILE_VALUES = 1 << 16  # (candidate, row) pairs, so that the temporaries stay in the CPU cache


def grow_extra_trees(
    X: np.ndarray, positive: np.ndarray, weights: np.ndarray, max_features: int, rng: np.random.Generator
) -> Trees:
    """Grow one tree per row of `weights`, (n_trees, n). A leaf's value is its weighted positive fraction."""
    features, n_nodes, depths = np.ascontiguousarray(X.T, np.float32), len(weights), []
    nodes, rows = np.nonzero(weights)
    row_weights = weights[nodes, rows]
    while n_nodes:
        groups = 2 * nodes + positive[rows]
        counts, masses = (np.bincount(groups, w, 2 * n_nodes).reshape(-1, 2) for w in (None, row_weights))
        columns, node_values = np.full(n_nodes, -1, np.int32), masses[:, 1] / masses.sum(axis=1)
        depths.append((columns, node_values))
        is_impure = counts.all(axis=1)
        if not len(kept := np.flatnonzero(is_impure[nodes])):
            break
        kept = kept[groups[kept].astype(np.min_scalar_type(2 * n_nodes)).argsort(kind="stable")]
        best, thresholds = _choose_splits(
            features, rows[kept], row_weights[kept], counts[is_impure], max_features, rng
        )
        columns[is_impure] = best
        node_values[is_split := columns >= 0] = thresholds[best >= 0]
        kept = kept[is_split[nodes[kept]]]
        nodes, rows, row_weights = nodes[kept], rows[kept], row_weights[kept]
        goes_right = features.take(columns[nodes] * len(X) + rows) > node_values[nodes]
        nodes, n_nodes = (2 * is_split.cumsum() - 2)[nodes] + goes_right, 2 * int(is_split.sum())
    return Trees(len(weights), *map(np.concatenate, zip(*depths, strict=True)))


def _choose_splits(
    features: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
    max_features: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the column and threshold of each node's candidate of least Gini impurity; −1 if none splits it.

    `rows` are sorted by node and then by class, and `counts` is (n_nodes, 2).
    """
    (n_features, n_rows), sizes, nodes = features.shape, counts.sum(axis=1), np.arange(len(counts))
    starts = counts.cumsum() - counts.ravel()
    offsets = rng.integers(n_features, size=len(counts)) + np.arange(max_features)[:, None]
    columns = rng.permutation(n_features).take(offsets, mode="wrap")
    thresholds, right = rng.random(columns.shape, np.float32), np.empty((max_features, len(starts)))
    step = 1 + _TILE_VALUES // len(rows)
    for tile in (slice(start, start + step) for start in range(0, max_features, step)):
        values = features.take((columns[tile] * n_rows).repeat(sizes, axis=1) + rows)
        low, high = (ufunc.reduceat(values, starts[::2], axis=1) for ufunc in (np.minimum, np.maximum))
        thresholds[tile] = _interpolate_threshold(low, high, thresholds[tile])
        goes_right = values > thresholds[tile].repeat(sizes, axis=1)
        right[tile] = np.add.reduceat(goes_right * weights, starts, axis=1)
    sides = np.stack([np.add.reduceat(weights, starts) - right, right])
    masses = sides[..., ::2] + sides[..., 1::2]
    impurities = (sides[..., ::2] * sides[..., 1::2] / (masses + 1e-12)).sum(axis=0)
    best = np.where(masses[1] > 0, impurities, np.inf).argmin(axis=0)
    columns, thresholds = columns[best, nodes], thresholds[best, nodes]
    # In a sparse table every candidate may be constant. Then separate one negative from one positive.
    for node in np.flatnonzero(masses[1, best, nodes] == 0):
        low, high = np.sort(features[:, rows[starts[2 * node : 2 * node + 2]]]).T
        column = np.argmax((low < high) * rng.random(n_features))
        columns[node] = column if low[column] < high[column] else -1
        thresholds[node] = _interpolate_threshold(low[column], high[column], 0.5)
    return columns, thresholds


def _interpolate_threshold(low: np.ndarray, high: np.ndarray, fraction: np.ndarray | float) -> np.ndarray:
    """The result is below `high` despite rounding, unless that equals `low`."""
    return np.minimum(low + fraction * (high - low), np.nextafter(high, low))
