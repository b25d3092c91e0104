"""More than 2^31 values in a block, and more than 2^31 rows in a pool.

A GPU runs every block. The emulation runs only each launch's last blocks, which access the highest addresses.
"""

import kernel_cases as cases
import numpy as np
import pytest
from numpy import float32

import gpu_sampling as gs
from gpu_sampling.backends import cpu

TAIL_ROWS = 8


@pytest.fixture
def make_huge_block(cuda, request):
    """A function that returns a huge float32 block of zeros, and the nonzero rows at its end."""
    if request.node.get_closest_marker("kernels"):
        gpu = request.getfixturevalue("gpu")
        gpu.max_executed_blocks, gpu.n_multiprocessors = 2, 1024
    elif cuda.xp.cuda.Device().mem_info[1] < 20 << 30:
        pytest.skip("requires a GPU with 20 GB")

    def make_block(n_columns, tail=None):
        tail = cases.make_rows(TAIL_ROWS, n_columns, float32) if tail is None else tail
        X = cuda.xp.zeros((2**31 // n_columns + len(tail), n_columns), float32)
        X[-len(tail) :] = cuda.xp.asarray(tail)
        return X, tail

    yield make_block
    cuda.xp.get_default_memory_pool().free_all_blocks()  # other test processes use the same GPU


def test_column_bounds(cuda, make_huge_block):
    X, _ = make_huge_block(16, np.full((1 << 20, 16), 3, float32))
    assert [bound.tolist() for bound in cuda.compute_column_bounds(X)] == [[0] * 16, [3] * 16]


@pytest.mark.parametrize("n_columns", [16, 128])
def test_keys_scores_and_densities(cuda, make_huge_block, n_columns):
    X, tail = make_huge_block(n_columns)
    box = cases.make_box(np.full(n_columns, -5, float32), np.full(n_columns, 5, float32), 2)
    assert np.array_equal(cuda.compute_box_keys(X, box)[-TAIL_ROWS:].get(), cpu.compute_box_keys(tail, box))
    grid_parameters = cases.make_scaling(n_columns, float32), cases.make_lattice(n_columns, 4)
    assert np.array_equal(
        cuda.compute_lattice_keys(X, *grid_parameters)[-TAIL_ROWS:].get(),
        cpu.compute_lattice_keys(tail, *grid_parameters),
    )
    model = cases.make_rbf_model(3, n_columns, float32)
    cases.assert_close(
        cuda.compute_rbf_scores(X, model)[-TAIL_ROWS:].get(), cpu.compute_rbf_scores(tail, model), float32
    )
    for diagonal in (False, True):
        mixture = cases.make_gaussians(2, n_columns, diagonal)
        log_densities = cuda.compute_log_densities(X, mixture)[:, -TAIL_ROWS:].get()
        cases.assert_close(log_densities, cases.compute_reference_log_densities(tail, mixture), float32)


@pytest.mark.parametrize(("n_columns", "diagonal"), [(16, False), (64, True)])
def test_moments(cuda, make_huge_block, n_columns, diagonal):
    X, tail = make_huge_block(n_columns, np.full((1 << 21, n_columns), 3, float32))
    responsibilities = cuda.xp.zeros((1, len(X)), float32)
    responsibilities[:, -len(tail) :] = 1
    mass, first, second = cuda.compute_weighted_moments(
        X, responsibilities, np.zeros((1, n_columns)), diagonal
    )
    assert mass > 0
    assert (first == 3 * mass).all()
    assert (second == 9 * mass).all()


def test_last_rows_of_huge_pool_are_sampled(cuda, request):
    """Under emulation this uses a small pool, because a huge one would be too slow."""
    is_emulated = request.node.get_closest_marker("kernels")
    X = cuda.xp.zeros((5000, 1), float32) if is_emulated else request.getfixturevalue("make_huge_block")(1)[0]
    X[-TAIL_ROWS:, 0] = cuda.xp.arange(1, TAIL_ROWS + 1, dtype=float32)  # each alone in its cell
    picked = gs.sample(X, 60, "2rs", random_state=0).indices.get()
    assert set(range(len(X) - TAIL_ROWS, len(X))) <= set(picked.tolist())


@pytest.mark.kernels
def test_huge_pool_is_split_below_cupy_sort_limit(emulated_cuda):
    X = emulated_cuda.xp.zeros((2**31 + 5, 1), float32)
    assert [len(block) for block in emulated_cuda.stage_chunks([X], X.dtype)] == [2**30, 2**30, 5]
