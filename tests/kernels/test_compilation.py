"""NVRTC's output for the kernels, as specialised by the real launch code."""

import re

import kernel_cases as cases
import numpy as np
import pytest
from numpy import float32, float64
from nvrtc_build import compile_kernel

from gpu_sampling.backends import load_cuda_backend

pytestmark = pytest.mark.kernels

ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]


@pytest.fixture
def run_cases(gpu):
    """A function that runs cases and returns the distinct kernels that they launched."""

    def run_and_collect(*selected_cases):
        gpu.launches.clear()
        for check, *arguments in selected_cases:
            check(load_cuda_backend(), *arguments)
        return list({kernel.code: kernel for kernel in gpu.launches}.values())

    return run_and_collect


def check_uniform_grid(cuda, n_columns, dtype):
    cases.check_bounds(cuda, cases.make_rows(3, n_columns, dtype))
    cases.check_keys(cuda, cases.make_rows(3, n_columns, dtype), 14)


def check_adaptive_grid(cuda, n_columns, dtype):
    cases.check_adaptive_grid(cuda, cases.make_rows(3, n_columns, dtype), dtype, min(n_columns, 32))


def check_cell_counts(cuda, key_space):
    keys = cases.make_keys(5, key_space)
    cases.check_counts(cuda, keys)
    cases.check_hashed_counts(cuda, keys)
    cases.check_counts(cuda, keys, key_space if key_space < 1 << 26 else None)
    cases.check_filter(cuda, keys, 0, 1 << 31)


def check_rbf(cuda, n_columns, dtype):
    cases.check_rbf(cuda, cases.make_rows(3, n_columns, dtype), cases.make_rbf_model(3, n_columns, dtype))
    cases.check_rbf_of_raw_rows(cuda, n_columns, 3, (1, 12), dtype)


def check_row_operations(cuda, dtype):
    X = cases.make_rows(3, 19, dtype)
    cases.check_score_filter(cuda, X[:, 0].copy())
    cases.check_score_bins(cuda, X[:, 0].copy(), np.uint16)
    cases.check_linear_scores(cuda, X)
    cases.check_row_hashes(cuda, X)


def check_forest(cuda, n_columns, dtype):
    cases.check_forest(cuda, cases.make_rows(3, n_columns, dtype), cases.make_trees(2, 3, n_columns))


def check_mixture(cuda, n_components, n_columns, diagonal, dtype):
    X = cases.make_rows(3, n_columns, dtype)
    model = cases.make_gaussians(n_components, n_columns, diagonal)
    cases.check_densities(cuda, X, model)
    cases.check_expected_moments(cuda, X, model, weighted=True)


TARGET_CASES = [
    (check_uniform_grid, 4, float32),
    (check_cell_counts, 38_416),
    (check_rbf, 16, float32),
    (check_mixture, 4, 16, False, float32),
]
WIDE_CASES = [
    (check_rbf, 128, float32),
    (check_mixture, 2, 128, False, float32),
    (check_mixture, 2, 128, True, float32),
]
OTHER_CASES = [
    (check_adaptive_grid, 36, float32),
    (check_uniform_grid, 3, float64),
    (check_cell_counts, 1 << 20),
    (check_cell_counts, 1 << 64),
    (check_row_operations, float32),
    (check_row_operations, float64),
    (check_forest, 16, float32),
    (check_forest, 50, float64),
    (check_rbf, 50, float64),
    (check_mixture, 3, 5, False, float64),
]


def assert_no_spills_or_warnings(raw_kernels, architecture):
    assert raw_kernels
    for kernel in raw_kernels:
        compiled = compile_kernel(kernel, architecture)
        specialization = kernel.code.partition("//")[0] + kernel.name
        assert compiled.local_bytes == 0, specialization
        assert compiled.warnings == [], specialization


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_without_spills_or_warnings(run_cases, architecture):
    raw_kernels = run_cases(*TARGET_CASES, *WIDE_CASES, *OTHER_CASES)
    from gpu_sampling.backends.cuda.source import get_kernel_directory

    assert {kernel.name for kernel in raw_kernels} == {
        path.stem for path in get_kernel_directory().glob("*.cu")
    }
    assert_no_spills_or_warnings(raw_kernels, architecture)


@pytest.mark.parametrize("dtype", [float32, float64])
@pytest.mark.parametrize("n_columns", [2, 31, 32, 768])
def test_no_spills_on_hopper_at_other_column_counts(run_cases, n_columns, dtype):
    selected_cases = [
        (check, n_columns, dtype)
        for check in (check_uniform_grid, check_adaptive_grid, check_rbf, check_forest)
    ]
    assert_no_spills_or_warnings(run_cases(*selected_cases, (check_mixture, 2, n_columns, False, dtype)), 90)


@pytest.mark.parametrize("dtype", [float32, float64])
@pytest.mark.parametrize("diagonal", [False, True])
def test_no_spills_on_hopper_in_largest_fused_mixtures(run_cases, diagonal, dtype):
    from gpu_sampling.backends.cuda.mixture import is_fusable

    for n_components in (1, 4, 8, 16):
        max_columns = max(d for d in range(1, 99) if is_fusable(n_components, d, np.dtype(dtype), diagonal))
        raw_kernels = run_cases((check_mixture, n_components, max_columns, diagonal, dtype))
        assert_no_spills_or_warnings([kernel for kernel in raw_kernels if kernel.name == "moments_fused"], 90)


@pytest.mark.parametrize("dtype", [float32, float64])
def test_cell_keys_use_no_fma_or_flush_to_zero(run_cases, dtype):
    """The emulation cannot detect either, so this inspects the PTX."""
    bounds, keys = (compile_kernel(kernel, 90).ptx for kernel in run_cases((check_uniform_grid, 4, dtype)))
    bits = np.dtype(dtype).itemsize * 8
    arithmetic = r"\b(?:add|sub|mul|fma|mad|div|min|max|setp)\.\S*f(?:32|64)\b"
    assert set(re.findall(arithmetic, keys)) == {f"sub.rn.f{bits}", f"mul.rn.f{bits}"}
    assert not re.findall(arithmetic, bounds)


def test_target_kernels_use_16_byte_loads(run_cases):
    ptx = {kernel.name: compile_kernel(kernel, 90).ptx for kernel in run_cases(*TARGET_CASES, WIDE_CASES[0])}
    for name in ("column_bounds", "box_keys", "histogram", "rbf_narrow", "rbf_wide", "moments_fused"):
        assert len(re.findall(r"ld\.global\.nc\.v4\.\w32", ptx[name])) >= 2, name
