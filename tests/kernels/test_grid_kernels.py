from inspect import signature

import numpy as np
import pytest
from kernel_cases import (
    check_adaptive_grid,
    check_bounds,
    check_counts,
    check_filter,
    check_hashed_counts,
    check_keys,
    make_dirty_rows,
    make_keys,
    make_rows,
)
from numpy import float32, float64

import gpu_sampling as gs
from gpu_sampling.backends import Backend, cpu
from gpu_sampling.backends.types import RARE_KEY_BASE, RESIDUAL_SHIFT


def test_primitive_signatures_match_cpu(cuda):
    names = [name for name in (*Backend.__annotations__, *vars(Backend)) if not name.startswith("_")]
    assert "compute_rbf_scores" in names
    assert [name for name in names if not hasattr(cuda, name)] == []
    for name in names:
        if callable(getattr(Backend, name, None)):
            expected = list(signature(getattr(cpu, name)).parameters)
            assert list(signature(getattr(cuda, name)).parameters) == expected


@pytest.mark.parametrize(
    ("n_columns", "dtype"), [(1, float32), (3, float32), (4, float32), (3, float64), (1031, float32)]
)
def test_column_bounds(cuda, n_columns, dtype):
    for n_rows in (1, 7, 200_001 // n_columns):
        check_bounds(cuda, make_rows(n_rows, n_columns, dtype))


@pytest.mark.parametrize("dtype", [float32, float64])
def test_column_bounds_of_special_values(cuda, dtype):
    tiny, largest = np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max
    for special_values in ([np.nan, -np.nan, np.inf], [-np.inf, largest, -largest], [tiny, -tiny, -0.0]):
        X = np.zeros((1001, 3), dtype)
        X[[0, 500, 1000], [0, 1, 2]] = special_values
        check_bounds(cuda, X)


@pytest.mark.parametrize(
    ("n_columns", "divisions", "dtype"),
    [
        (1, 65_536, float32),
        (2, 300, float32),
        (3, 7, float64),
        (4, 14, float32),
        (9, 3, float32),
        (16, 5, float32),
        (64, 2, float64),
        (1031, 2, float32),
    ],
)
def test_box_keys_match_cpu(cuda, n_columns, divisions, dtype):
    # Two decimals put many values on cell boundaries, where a rounding difference changes the key.
    for n_rows in (1, 33, 20_011 // n_columns):
        check_keys(cuda, make_rows(n_rows, n_columns, dtype).round(2), divisions)


def test_box_keys_with_subnormal_differences(cuda):
    X = np.linspace(1.2e-38, 9e-38, 4000, dtype=float32).reshape(-1, 4)
    check_keys(cuda, X, 14)


@pytest.mark.parametrize(
    ("n_columns", "row_dtype", "compute_dtype", "n_axes"),
    [
        (4, float32, float32, 4),
        (7, float32, float64, 9),
        (6, float64, float64, 3),
        (131, float32, float32, 32),
    ],
)
def test_adaptive_grid_matches_cpu(cuda, n_columns, row_dtype, compute_dtype, n_axes):
    for n_rows in (1, 3001):
        X = make_dirty_rows(n_rows, n_columns, row_dtype)
        keys = check_adaptive_grid(cuda, X, compute_dtype, n_axes)
    # The case covers several residual bins and at least two rare cells.
    assert len(set(keys[keys < RARE_KEY_BASE] >> RESIDUAL_SHIFT)) > 2
    assert len(set(keys[keys >= RARE_KEY_BASE])) >= 2


@pytest.mark.parametrize("hot_fraction", [0.0, 0.5, 0.99])
@pytest.mark.parametrize("key_space", [1, 38_416, 65_536, 1 << 20])
def test_histogram(cuda, key_space, hot_fraction):
    for n_keys in (1, 1001, 300_007):
        check_counts(cuda, make_keys(n_keys, key_space, hot_fraction), key_space)


@pytest.mark.parametrize("key_space", [1, 65_536, 1 << 32, 1 << 64])
def test_counting_by_sorting(cuda, key_space):
    for n_keys in (1, 128, 129, 40_003):
        check_counts(cuda, make_keys(n_keys, key_space, 0.3), None)


@pytest.mark.parametrize("n_cells", [3, 300, 9000, 200_000])
@pytest.mark.parametrize("key_space", [65_536, 1 << 32, 1 << 64])
def test_counting_by_hashing(cuda, key_space, n_cells):
    """9,000 cells overflow a block's shared-memory table, and 200,000 overflow the global one."""
    for n_keys in (1, 4097, 100_003):
        keys = make_keys(n_keys, key_space, 0.1, n_cells)
        for backend in (cpu, cuda):
            check_hashed_counts(backend, keys)
            check_hashed_counts(backend, np.sort(keys))


@pytest.mark.kernels
@pytest.mark.parametrize(("n_cells", "expects_sort"), [(300, False), (20_000, False), (10**6, True)])
def test_hashing_falls_back_to_sorting_only_when_table_is_full(emulated_cuda, gpu, n_cells, expects_sort):
    keys = make_keys(300_000, 1 << 64, n_cells=n_cells)
    check_hashed_counts(emulated_cuda, keys)
    assert ("bucket_ends" in [kernel.name for kernel in gpu.launches]) == expects_sort


@pytest.mark.kernels
def test_adaptive_sample_sorts_keys_only_on_request(emulated_cuda, gpu):
    X = make_rows(20_000, 4, float32)
    hashed = gs.sample(X, 50, random_state=0, device="cuda")
    assert {kernel.name for kernel in gpu.launches} == {"lattice_keys", "hash_counts", "draw_filter"}
    by_sorting = gs.sample(X, 50, random_state=0, device="cuda", counting="sort")
    assert "bucket_ends" in [kernel.name for kernel in gpu.launches]
    assert np.array_equal(hashed.indices, by_sorting.indices)
    assert np.array_equal(hashed.probabilities, by_sorting.probabilities)


@pytest.mark.kernels
@pytest.mark.parametrize("reorder", [np.array, np.sort])
def test_hashing_uses_about_one_atomic_per_key(emulated_cuda, gpu, reorder):
    keys = reorder(make_keys(1_000_000, 1 << 64, 0.5, n_cells=30))
    check_hashed_counts(emulated_cuda, keys)
    assert gpu.n_atomics < 1.25 * len(keys)


@pytest.mark.kernels
@pytest.mark.parametrize("key_space", [38_416, 1 << 20])
def test_histogram_of_hot_key_uses_few_atomics(emulated_cuda, gpu, key_space):
    keys = make_keys(2_000_000, key_space, hot_fraction=0.99)
    check_counts(emulated_cuda, keys, key_space)
    assert gpu.n_atomics < 0.05 * len(keys)


@pytest.mark.kernels
def test_histogram_with_small_shared_memory(emulated_cuda, gpu):
    gpu.max_shared_bytes = 64 << 10
    for key_space in (16_384, 16_385):
        check_counts(emulated_cuda, make_keys(70_001, key_space), key_space)


@pytest.mark.parametrize("first_row", [0, 65_533, 2**40 + 12_345])
@pytest.mark.parametrize("key_space", [38_416, 1 << 32, 1 << 64])
def test_candidate_filter(cuda, key_space, first_row):
    for n_keys, max_threshold in ((1, 2**31), (9, 2**31), (140_001, 2**27), (5000, 0)):
        check_filter(cuda, make_keys(n_keys, key_space), first_row, max_threshold)


def test_candidate_filter_exceeding_initial_capacity(cuda):
    check_filter(cuda, make_keys(80_000, 500), 3, 2**32 - 1)
