"""Checks of each primitive against an independent reference, shared by the parity and mutation tests."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from gpu_sampling.backends import cpu
from gpu_sampling.backends.hashing import compute_high_words
from gpu_sampling.backends.types import (
    CELL_AXES,
    ColumnErrors,
    Gaussians,
    Lattice,
    RbfExpansion,
    SoftsignScaling,
    Trees,
    choose_key_dtype,
)
from gpu_sampling.sampling.box import make_box
from gpu_sampling.utils.randomness import RandomStream

STREAM = RandomStream(0xFEDCBA9876543210, 0x8000000000000001, 7)


def make_rows(n_rows, n_columns, dtype):
    return np.random.default_rng([n_rows, n_columns]).normal(size=(n_rows, n_columns)).astype(dtype)


def make_pool(dtype=np.float32, n_rows=4000):
    """Rows from a common and a rare cluster, and labels that are 1 for the rare one."""
    is_rare = np.random.default_rng(0).random(n_rows) < 0.05
    return make_rows(n_rows, 4, dtype) + dtype(3) * is_rare[:, None], is_rare.astype(np.int64)


def assert_close(actual, expected, dtype, scale=0.0):
    """Compare to within 100 eps of the largest value, or of the `scale` of cancelling terms. NaN fails."""
    assert np.shape(actual) == np.shape(expected)
    tolerance = 100 * np.finfo(dtype).eps * max(scale, np.abs(expected).max())
    assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def check_bounds(cuda, X):
    low, high = cuda.compute_column_bounds(cuda.xp.asarray(X))
    assert_array_equal(low, X.min(axis=0), strict=True)
    assert_array_equal(high, X.max(axis=0), strict=True)


def check_keys(cuda, X, divisions):
    box = make_box(X.min(axis=0), X.max(axis=0), divisions)
    assert_array_equal(
        cuda.compute_box_keys(cuda.xp.asarray(X), box).get(), cpu.compute_box_keys(X, box), strict=True
    )


def make_dirty_rows(n_rows, n_columns, dtype):
    """Rows with NaNs, sentinel values, infinities, and a last column that is mostly 0."""
    X = make_rows(n_rows, n_columns, dtype).round(2)
    rng = np.random.default_rng(3)
    for special_value in (np.nan, -99, np.inf, -np.finfo(dtype).max):
        X[rng.random(X.shape) < 0.03 / n_columns**0.5] = special_value
    X[:, -1] = np.where(rng.random(n_rows) < 0.9, 0, X[:, -1])
    return X


def make_scaling(n_columns, dtype):
    missing_columns = np.arange(0, n_columns, 2, dtype=np.int32)
    centre, scale = np.linspace(0.3, 0, n_columns, dtype=dtype), np.linspace(0.1, 3, n_columns, dtype=dtype)
    gains = np.linspace(3000, 2000, n_columns + len(missing_columns), dtype=np.float32) / np.float32(
        n_columns**0.5
    )
    limits = np.where(missing_columns % 4, [[-(2**20)], [2**20]], [[-5], [0.2]]).astype(np.float32)
    is_skewed = np.append(np.arange(n_columns - 1) % 3 == 1, 0)
    log_parameters = np.outer([-0.7, 300, 1e-8, 0.6, 0.7], is_skewed).astype(dtype)
    return SoftsignScaling(centre, scale, missing_columns, limits, gains, log_parameters)


def make_lattice(n_columns, n_axes):
    rng = np.random.default_rng(n_axes)
    n_features = n_columns + (n_columns + 1) // 2
    axes = np.linalg.qr(rng.normal(size=(n_features, n_axes)))[0]
    inverse_widths = rng.uniform(0.01, 1, min(n_axes, CELL_AXES)).astype(np.float32)
    residual_weights = rng.uniform(0.1, 1, n_axes - len(inverse_widths)).astype(np.float32)
    return Lattice(
        basis=np.rint(axes * 64).astype(np.float32),
        basis_scale=1 / 64,
        inverse_widths=inverse_widths,
        residual_weights=residual_weights,
        off_axis_weight=0.37,
        residual_offset=250.0,
        residual_scale=0.013,
        rare_columns=np.array([n_features - 1, n_columns - 1], np.int32),
        rare_threshold=40.0,
    )


def check_adaptive_grid(cuda, X, compute_dtype, n_axes):
    on_device = cuda.xp.asarray(X)
    scaling = make_scaling(X.shape[1], compute_dtype)
    assert_array_equal(
        cuda.scale_features(on_device, scaling).get(), cpu.scale_features(X, scaling), strict=True
    )
    lattice = make_lattice(X.shape[1], n_axes)
    keys = cuda.compute_lattice_keys(on_device, scaling, lattice).get()
    assert_array_equal(keys, cpu.compute_lattice_keys(X, scaling, lattice), strict=True)
    return keys


def make_keys(n_keys, key_space, hot_fraction=0.0, n_cells=3000):
    rng = np.random.default_rng(n_keys)
    cells = rng.integers(key_space, size=n_cells, dtype=choose_key_dtype(key_space))
    cells[:2] = 0, key_space - 1
    return np.where(rng.random(n_keys) < hot_fraction, cells[2], rng.choice(cells, n_keys))


def check_counts(cuda, keys, key_space=None):
    """Count by histogram if `key_space` is given, otherwise by sorting."""
    on_device = cuda.xp.asarray(keys)
    cell_counts = (
        cuda.count_keys_by_histogram(on_device, key_space)
        if key_space
        else cuda.count_keys_by_sorting(on_device)
    )
    _check_cell_counts(cell_counts, keys)
    assert_array_equal(on_device.get(), keys)


def check_hashed_counts(cuda, keys):
    _check_cell_counts(cuda.count_keys_by_hashing(cuda.xp.asarray(keys)), keys)


def _check_cell_counts(cell_counts, keys):
    for actual, expected in zip(cell_counts, np.unique(keys, return_counts=True), strict=True):
        assert_array_equal(actual, expected, strict=True)


def check_filter(cuda, keys, first_row, max_threshold):
    cells, first_indices, cell_indices = np.unique(keys, return_index=True, return_inverse=True)
    words = compute_high_words(STREAM, first_row + np.arange(len(keys)))
    thresholds = np.random.default_rng(0).integers(
        max_threshold, size=len(cells), dtype=np.uint32, endpoint=True
    )
    thresholds[::3] = np.minimum(words[first_indices[::3]], max_threshold)  # rows exactly on their threshold
    if max_threshold == 2**32 - 1:
        thresholds[1:] = max_threshold
    selected, selected_keys = cuda.filter_candidates(
        cuda.xp.asarray(keys), first_row, STREAM, cells, thresholds
    )
    assert_array_equal(selected, np.flatnonzero(words <= thresholds[cell_indices]), strict=True)
    assert_array_equal(selected_keys, keys[selected], strict=True)


def make_rbf_model(n_support, n_columns, dtype, ratios=(1,)):
    """A model with one gamma for each of `ratios`, which are relative to the first gamma."""
    rng = np.random.default_rng(n_support)
    centre, support, signs = (
        rng.normal(size=shape) for shape in (n_columns, (n_support, n_columns), n_support)
    )
    coefficients = signs * rng.uniform(0.5, 2, (len(ratios), n_support))
    gammas = tuple(ratio * 2.0 ** -(n_columns * max(ratios)).bit_length() for ratio in ratios)
    return RbfExpansion(*(array.astype(dtype) for array in (centre, support, coefficients)), gammas, -0.25)


def make_unit_scaling(n_columns, dtype):
    """A scaling whose features have the magnitude that `make_rbf_model` expects."""
    scaling = make_scaling(n_columns, dtype)
    return replace(scaling, gains=3 * scaling.gains / scaling.gains.max())


def _compute_reference_scores(X, model, scaling):
    """Return the scores, and the largest sum of the absolute terms of a score."""
    features = cpu.scale_features(X, scaling) if scaling else X
    squares = cdist(features.astype(np.float64) - model.centre, model.support, "sqeuclidean")
    terms = np.exp(-np.multiply.outer(squares, model.gammas)) * model.coefficients.T
    return terms.sum(axis=(1, 2)) + model.intercept, np.abs(terms).sum(axis=(1, 2)).max()


def check_rbf(cuda, X, model, scaling=None):
    expected, term_scale = _compute_reference_scores(X, model, scaling)
    scores = cuda.to_host(cuda.compute_rbf_scores(cuda.xp.asarray(X), model, scaling))
    assert scores.dtype == model.support.dtype
    assert_close(scores, expected, scores.dtype, term_scale)


def check_score_filter(cuda, scores):
    """`scores` has one decimal, so many rows are exactly at the limit."""
    for target, distances in ((None, -scores), (-np.inf, scores), (0.5, np.abs(scores - 0.5))):
        for limit in (1.0, np.inf, -np.inf):
            rows, values = map(cuda.to_host, cuda.filter_scores(cuda.xp.asarray(scores), target, limit))
            assert_array_equal(rows, np.flatnonzero((distances < limit) | np.isnan(distances)), strict=True)
            assert_array_equal(values, distances[rows], strict=True)


def check_score_bins(cuda, scores, key_dtype):
    """The reference searches the bins' edges. Scores within rounding of an edge must match the CPU's."""
    rng = np.random.default_rng(0)
    table, addends = (
        rng.permutation(4096).astype(key_dtype),
        rng.integers(99, size=len(scores), dtype=np.uint16),
    )
    normalized = np.arange(-2047, 2048) / 2048
    edges = normalized / (1 - np.abs(normalized))
    keys = cuda.to_host(cuda.look_up_score_bins(cuda.xp.asarray(scores), table, cuda.xp.asarray(addends)))
    assert keys.dtype == key_dtype
    assert_allclose(np.mean(keys == table[np.searchsorted(edges, scores)] + addends), 1, atol=0.01)
    extremes = np.append(edges, [1e30, -1e30, 1e-30]).astype(scores.dtype)
    keys = cuda.to_host(cuda.look_up_score_bins(cuda.xp.asarray(extremes), table))
    assert_array_equal(keys, cpu.look_up_score_bins(extremes, table), strict=True)


def check_linear_scores(cuda, X):
    coefficients = np.random.default_rng(0).normal(size=X.shape[1])
    scores = cuda.compute_linear_scores(cuda.xp.asarray(X), coefficients).get()
    assert scores.dtype == X.dtype
    assert_close(scores, X @ coefficients, X.dtype)


def check_row_hashes(cuda, X):
    X = X.copy()
    X[:3, 0] = [-0.0, -np.nan, 1e-42]
    expected = cpu.hash_rows(X.astype(np.float64))
    assert_array_equal(cuda.hash_rows(cuda.xp.asarray(X)).get(), expected, strict=True)


def make_trees(n_trees, n_splits, n_columns):
    """Unbalanced trees whose thresholds have one decimal, so that rounded rows can equal them."""
    rng = np.random.default_rng([n_trees, n_splits])
    columns = np.full(n_trees + 2 * n_splits, -1, np.int32)
    n_remaining = n_splits
    for node in range(len(columns)):
        is_last = node + 1 == len(columns) - 2 * n_remaining
        if n_remaining and (is_last or rng.random() < 0.6):
            columns[node] = rng.integers(n_columns)
            n_remaining -= 1
    node_values = rng.normal(size=len(columns))
    return Trees(n_trees, columns, np.where(columns < 0, node_values, node_values.round(1)))


def compute_reference_leaf_sums(X, trees, errors=None):
    columns, node_values = trees.columns.tolist(), trees.node_values.tolist()
    left_children = (trees.n_trees + 2 * (np.cumsum(trees.columns >= 0) - 1)).tolist()
    sums = np.zeros(len(X), X.dtype)
    for i, row in enumerate(X.tolist()):
        for node in range(trees.n_trees):
            while (column := columns[node]) >= 0:
                if (
                    errors
                    and column >= errors.first_column
                    and abs(row[column] - node_values[node]) < errors.bound
                ):
                    sums[i] = np.nan
                node = left_children[node] + (row[column] > node_values[node])
            sums[i] += node_values[node]
    return sums


def check_forest(cuda, X, trees, errors=None):
    assert_array_equal(
        cuda.to_host(cuda.compute_forest_scores(cuda.xp.asarray(X), trees, errors)),
        compute_reference_leaf_sums(X, trees, errors),
        strict=True,
    )


def make_gaussians(n_components, n_columns, diagonal, offset=0.0):
    """Components that overlap at any D, so that every responsibility is significant."""
    rng = np.random.default_rng(n_components)
    whiteners = (
        np.eye(n_columns) + np.triu(rng.normal(size=(n_components, n_columns, n_columns))) / n_columns / 3
    )
    if diagonal:
        whiteners = whiteners.diagonal(axis1=1, axis2=2).copy()
    means = offset + rng.normal(size=(n_components, n_columns)) / np.sqrt(n_columns)
    return Gaussians(means, whiteners, rng.normal(size=n_components))


def compute_reference_log_densities(X, model):
    z = X - model.means[:, None]
    whitened = z * model.whiteners[:, None] if model.diagonal else z @ model.whiteners
    return model.log_scales[:, None] - np.square(whitened).sum(axis=2) / 2


def check_densities(cuda, X, model):
    log_densities = cuda.compute_log_densities(cuda.xp.asarray(X), model).get()
    assert log_densities.dtype == X.dtype
    assert_close(log_densities, compute_reference_log_densities(X, model), X.dtype)


def check_logsumexp(cuda, n_rows, n_components, dtype):
    log_densities = (30 * make_rows(n_components, n_rows, dtype)).astype(dtype)
    # The value to which a mixture clips an outlier's log density.
    log_densities[0, ::7] = np.finfo(dtype).min / 4
    on_device = cuda.xp.asarray(log_densities)
    sums = cuda.compute_logsumexp(on_device.T).get()
    assert sums.dtype == dtype
    assert_allclose(sums, logsumexp(log_densities.astype(np.float64), axis=0), rtol=1e-6, atol=1e-5)
    assert_array_equal(on_device.get(), log_densities)


def _check_moments(moments, X, responsibilities, centres, diagonal):
    z = X - centres[:, None]
    weighted = z * responsibilities[:, :, None]
    second = (weighted * z).sum(axis=1) if diagonal else weighted.mT @ z
    expected = np.column_stack(
        [responsibilities.sum(axis=1), weighted.sum(axis=1), second.reshape(len(z), -1)]
    )
    assert [array.shape for array in moments] == [(len(z),), centres.shape, second.shape]
    assert all(array.dtype == np.float64 for array in moments)
    assert_close(np.column_stack([array.reshape(len(z), -1) for array in moments]), expected, X.dtype)


def check_expected_moments(cuda, X, model, weighted):
    weights = np.random.default_rng(1).random(len(X)).astype(X.dtype) if weighted else np.ones(len(X))
    log_densities = compute_reference_log_densities(X, model)
    log_density = logsumexp(log_densities, axis=0)
    moments, total = cuda.compute_expected_moments(
        cuda.xp.asarray(X), model, cuda.xp.asarray(weights) if weighted else None
    )
    assert isinstance(total, float)
    assert_close(total, weights @ log_density, X.dtype, scale=len(X))
    _check_moments(moments, X, weights * np.exp(log_densities - log_density), model.means, model.diagonal)


def check_weighted_moments(cuda, X, centres, diagonal):
    responsibilities = np.random.default_rng(2).random((len(centres), len(X))).astype(X.dtype)
    moments = cuda.compute_weighted_moments(
        cuda.xp.asarray(X), cuda.xp.asarray(responsibilities), centres, diagonal
    )
    _check_moments(moments, X, responsibilities.astype(np.float64), centres, diagonal)


def check_rbf_of_raw_rows(cuda, n_columns, n_support, ratios, row_dtype=np.float32, model_dtype=np.float32):
    X = make_dirty_rows(131, n_columns, row_dtype)
    scaling = make_unit_scaling(n_columns, row_dtype)
    model = make_rbf_model(n_support, len(scaling.gains), model_dtype, ratios)
    check_rbf(cuda, X, model, scaling)


def _make_mixture_case(n_components, n_columns, diagonal=False):
    model = make_gaussians(n_components, n_columns, diagonal)
    return check_expected_moments, make_rows(701, n_columns, np.float32), model, True


_ADAPTIVE_CASE = check_adaptive_grid, make_dirty_rows(301, 4, np.float32), np.float32, 4

# For each kernel, a small check that launches it, and the check's arguments.
CASE_BY_KERNEL = {
    "softsign_scaling": _ADAPTIVE_CASE,
    "lattice_keys": _ADAPTIVE_CASE,
    "column_bounds": (check_bounds, make_rows(9001, 3, np.float32)),
    "box_keys": (check_keys, make_rows(301, 16, np.float32), 5),
    "histogram": (check_counts, make_keys(70_001, 1 << 20), 1 << 20),
    "hash_counts": (check_hashed_counts, make_keys(70_001, 1 << 64, 0.2, n_cells=9000)),
    "bucket_ends": (check_counts, make_keys(9001, 65_536)),
    "draw_filter": (check_filter, make_keys(9001, 1 << 32), 65_533, 1 << 31),
    "rbf_narrow": (check_rbf_of_raw_rows, 10, 300, (1, 12)),
    "rbf_wide": (check_rbf_of_raw_rows, 22, 65, (1, 3, 5)),
    "score_filter": (check_score_filter, make_rows(9001, 1, np.float32)[:, 0].round(1)),
    "score_bins": (check_score_bins, make_rows(901, 1, np.float32)[:, 0], np.uint32),
    "linear_scores": (check_linear_scores, make_rows(301, 13, np.float32)),
    "row_hashes": (check_row_hashes, make_dirty_rows(301, 13, np.float32)),
    "forest": (
        check_forest,
        make_rows(301, 16, np.float32).round(1),
        make_trees(7, 90, 16),
        ColumnErrors(12, 0.05),
    ),
    "densities_narrow": (check_densities, make_rows(301, 16, np.float32), make_gaussians(20, 16, False)),
    "densities_wide": _make_mixture_case(2, 131),
    "densities_diagonal": _make_mixture_case(3, 200, diagonal=True),
    "responsibilities": _make_mixture_case(2, 26),
    "moments_fused": _make_mixture_case(4, 16),
    "moments_diagonal": _make_mixture_case(2, 26),
    "moments_outer": _make_mixture_case(2, 26),
}
