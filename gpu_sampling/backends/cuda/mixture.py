"""A Gaussian mixture's log densities, E step and sufficient statistics.

One kernel fuses them if a component's sums fit in a thread's registers. For larger mixtures,
separate kernels compute the log densities, responsibilities and sums, storing K values per row. Partial sums
are added in a fixed order, so a fit is deterministic.
"""

from typing import Any

import cupy
import numpy as np

from gpu_sampling.backends.cpu.mixture import unwhiten_moments
from gpu_sampling.backends.cuda import launch, layouts
from gpu_sampling.backends.cuda.launch import WARP_SIZE, ceil_div, ensure_contiguous, get_kernel, upload_array
from gpu_sampling.backends.cuda.tuning import tuning
from gpu_sampling.backends.types import Array, Gaussians, Moments

_REGISTERS_PER_BLOCK, _REGISTERS_PER_THREAD = 1 << 16, 255

# For addresses and temporaries. tests/kernels checks that the largest fusable mixtures do not spill.
_RESERVED_REGISTERS = 40

# Per multiprocessor. More threads would only reduce the registers available to each.
_TARGET_RESIDENT_THREADS = 512

_OUTER_CHUNK_ROWS = 16


def compute_log_densities(X: Array, gaussians: Gaussians) -> Array:
    return _run_density_kernel(X, gaussians, None)


def _run_density_kernel(X: Array, gaussians: Gaussians, whitened: Array | None) -> Array:
    """For full covariances, also write each component's whitened rows to (K, m, D) `whitened`, if given."""
    n_components, n_columns = gaussians.means.shape
    settings = {"Value": X.dtype, "D": n_columns, "KEEPS_WHITENED": whitened is not None}
    outputs = [cupy.empty((n_components, len(X)), X.dtype), whitened]
    if n_columns <= layouts.MAX_NARROW_COLUMNS:
        records, constants = _pack_gaussians(gaussians, X.dtype)
        kernel = get_kernel("densities_narrow", **settings, **constants, THREADS=tuning.threads)
        n_blocks, parameters = ceil_div(len(X), tuning.threads), [records]
    else:
        if gaussians.diagonal:
            n_blocks, constants = layouts.plan_thread_groups(X)
            kernel = get_kernel("densities_diagonal", Value=X.dtype, D=n_columns, **constants)
            whiteners, outputs = upload_array(gaussians.whiteners, X.dtype), outputs[:1]
        else:
            n_blocks = ceil_div(len(X), layouts.TILE_ROWS)
            kernel = get_kernel("densities_wide", **settings, **layouts.make_tile_constants(X.dtype))
            whiteners = layouts.pack_panels(gaussians.whiteners, X.dtype)
        means = upload_array(_split_means(gaussians.means, X.dtype))
        parameters = [means, whiteners, upload_array(gaussians.log_scales, X.dtype)]
    kernel.launch_grid(n_blocks, ensure_contiguous(X), len(X), *parameters, n_components, *outputs)
    return outputs[0]


def compute_logsumexp(X: Array) -> Array:
    return _compute_log_likelihoods(ensure_contiguous(X.T), None, normalize=False)


def _compute_log_likelihoods(log_densities: Array, weights: Array | None, normalize: bool) -> Array:
    """Weighted log-likelihoods from (K, m) log densities. `normalize` turns those into responsibilities."""
    n_components, n_rows = log_densities.shape
    dtype, n_blocks = log_densities.dtype, ceil_div(n_rows, tuning.threads)
    log_likelihoods = cupy.empty(n_rows, dtype)
    kernel = get_kernel("responsibilities", Value=dtype, NORMALIZE=normalize, THREADS=tuning.threads)
    kernel.launch_grid(n_blocks, log_densities, n_rows, n_components, weights, log_likelihoods)
    return log_likelihoods


def _pack_gaussians(gaussians: Gaussians, dtype: np.dtype) -> tuple[Array, dict[str, int]]:
    """Upload the Gaussian structs of gaussian.cuh. Also return the constants that define their layout."""
    whiteners = gaussians.whiteners if gaussians.diagonal else gaussians.whiteners.mT
    means, errors = _split_means(gaussians.means, dtype).swapaxes(0, 1)
    offsets = -errors * whiteners if gaussians.diagonal else -np.matvec(whiteners, errors)
    records = layouts.pack_records([means, offsets, whiteners, gaussians.log_scales], dtype)
    return records, {"TRIANGULAR": not gaussians.diagonal, "RECORD": records.shape[1]}


def _split_means(means: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """(K, 2, D): the means rounded to `dtype`, and the rounding errors, which matter far from the origin."""
    rounded = means.astype(dtype)
    return np.stack([rounded, (means - rounded).astype(dtype)], axis=1)


def compute_expected_moments(X: Array, gaussians: Gaussians, weights: Array | None) -> tuple[Moments, float]:
    X, weights = ensure_contiguous(X), None if weights is None else ensure_contiguous(weights)
    n_components, n_columns = gaussians.means.shape
    if not gaussians.is_pool_small and is_fusable(n_components, n_columns, X.dtype, gaussians.diagonal):
        whitened, log_likelihood = _run_fused_kernel(X, gaussians, weights, gaussians.diagonal)
        return unwhiten_moments(whitened, gaussians), log_likelihood
    # A slice's responsibilities and whitened rows take at most twice the memory of the block, or 512 KiB.
    row_values = n_components * (1 if gaussians.diagonal else 1 + n_columns)
    step = ceil_div(max(2 * X.size, 1 << 16) // row_values + 1, WARP_SIZE) * WARP_SIZE
    results = []
    for start in range(0, len(X), step):
        rows = slice(start, start + step)
        results.append(_run_unfused_kernels(X[rows], gaussians, None if weights is None else weights[rows]))
    slice_moments, log_likelihoods = zip(*results, strict=True)
    moments = Moments(*(np.sum(sums, axis=0) for sums in zip(*slice_moments, strict=True)))
    return moments if gaussians.diagonal else unwhiten_moments(moments, gaussians), sum(log_likelihoods)


def compute_weighted_moments(
    X: Array, responsibilities: Array, centres: np.ndarray, diagonal: bool
) -> Moments:
    X, responsibilities = ensure_contiguous(X), ensure_contiguous(responsibilities)
    if is_fusable(len(centres), X.shape[1], X.dtype, diagonal):
        identity = Gaussians(centres, np.ones(centres.shape), np.zeros(len(centres)))
        return _run_fused_kernel(X, identity, responsibilities, diagonal, precomputed=True)[0]
    return _sum_moments(X, responsibilities, centres, diagonal)


def _sum_moments(X: Array, responsibilities: Array, centres: np.ndarray, diagonal: bool) -> Moments:
    """`X` is (m, D), or (K, m, D) with separate rows for each component."""
    component_stride = X[0].size if X.ndim == 3 else 0
    split_centres = upload_array(_split_means(centres, X.dtype))
    inputs = X, component_stride, X.shape[-2], responsibilities, split_centres, len(centres)
    power_sums = _sum_powers(X, len(centres), inputs)
    upper = None if diagonal else np.triu(_sum_outer_products(X, len(centres), inputs).get())
    mass, first, squares = power_sums.get()
    return Moments(mass[:, 0], first, squares if upper is None else upper + np.triu(upper, 1).mT)


def is_fusable(n_components: int, n_columns: int, dtype: np.dtype, diagonal: bool) -> bool:
    """Whether the mixture fits the registers of moments_fused.cu."""
    is_narrow = n_columns <= layouts.MAX_NARROW_COLUMNS
    return is_narrow and _count_resident_blocks(n_components, n_columns, dtype, diagonal) > 0


def _count_resident_blocks(n_components: int, n_columns: int, dtype: np.dtype, diagonal: bool) -> int:
    """The number of blocks of the fused kernel that fit in a multiprocessor's registers."""
    n_lanes, n_sums = _get_sum_layout(n_columns, diagonal)
    # The sums, the current rows, this thread's part of the prefetched tile, and the temporaries.
    n_values = n_sums + n_lanes * (n_columns + ceil_div(n_columns, n_components)) + (10 if diagonal else 6)
    # Registers are allocated in units of eight per thread and four warps per block.
    registers = ceil_div(n_values * dtype.itemsize // 4 + _RESERVED_REGISTERS, 8) * 8
    threads = ceil_div(_count_fused_threads(n_components), 128) * 128
    if registers > _REGISTERS_PER_THREAD:
        return 0
    return min(_REGISTERS_PER_BLOCK // (threads * registers), max(1, _TARGET_RESIDENT_THREADS // threads))


def _get_sum_layout(n_columns: int, diagonal: bool) -> tuple[int, int]:
    """The LANES_PER_SUM and N_SUMS of moments_fused.cu."""
    half = ceil_div(n_columns, 2)
    return (1, 2 + 2 * n_columns) if diagonal else (2, 2 + half * (half + 2))


def _count_fused_threads(n_components: int) -> int:
    return ceil_div(tuning.fused_warps, n_components) * n_components * WARP_SIZE


def _run_fused_kernel(
    X: Array, gaussians: Gaussians, weights: Array | None, diagonal: bool, precomputed: bool = False
) -> tuple[Moments, float]:
    """The whitened rows' moments and the log-likelihood. If `precomputed`, `weights` are responsibilities."""
    n_components, n_columns = gaussians.means.shape
    threads = _count_fused_threads(n_components)
    n_lanes, n_sums = _get_sum_layout(n_columns, diagonal)
    n_groups = threads // n_components // WARP_SIZE
    resident = _count_resident_blocks(n_components, n_columns, X.dtype, diagonal)
    n_blocks = launch.choose_grid_size(ceil_div(len(X), n_groups * n_lanes * WARP_SIZE))
    wave_size = resident * launch.get_multiprocessor_count()
    if n_blocks > wave_size:
        n_blocks -= n_blocks % wave_size  # full waves only, since all blocks take equally long
    records, constants = _pack_gaussians(gaussians, X.dtype)
    constants |= {"K": n_components, "FULL": not diagonal, "PRECOMPUTED": precomputed, "THREADS": threads}
    totals = cupy.zeros((n_blocks * n_groups, n_components, n_lanes, n_sums), np.float64)
    kernel = get_kernel("moments_fused", Value=X.dtype, D=n_columns, RESIDENT_BLOCKS=resident, **constants)
    kernel.launch_grid(n_blocks, X, len(X), records, weights, totals)
    split_size = ceil_div(n_columns, n_lanes)
    mass, first, second, log_likelihoods = np.split(totals.sum(axis=0).get(), [1, 1 + split_size, -1], axis=2)
    first = first.reshape(n_components, -1)[:, :n_columns]
    second = second[:, 0] if diagonal else _merge_lane_sums(second, split_size)[:, :n_columns, :n_columns]
    return Moments(mass[:, 0, 0], first, second), float(log_likelihoods[0].sum())


def _merge_lane_sums(sums: np.ndarray, split_size: int) -> np.ndarray:
    """Convert two lanes' (K, 2, products) `sums` to symmetric matrices of side 2 × `split_size`."""
    i, j = np.triu_indices(split_size)
    lane_offsets = np.array([0, split_size])[:, None, None]
    rows, columns = lane_offsets + i[:, None], np.abs(lane_offsets - [0, split_size]) + j[:, None]
    second = np.empty((len(sums), 2 * split_size, 2 * split_size))
    second[:, np.minimum(rows, columns), np.maximum(rows, columns)] = sums.reshape(len(sums), 2, -1, 2)
    return np.triu(second) + np.triu(second, 1).mT


def _run_unfused_kernels(X: Array, gaussians: Gaussians, weights: Array | None) -> tuple[Moments, float]:
    """The moments are those of the whitened rows, unless the covariances are diagonal."""
    means, diagonal = gaussians.means, gaussians.diagonal
    whitened = None if diagonal else cupy.empty((len(means), *X.shape), X.dtype)
    responsibilities = _run_density_kernel(X, gaussians, whitened)  # normalised in place below
    log_likelihood = float(_compute_log_likelihoods(responsibilities, weights, normalize=True).sum())
    rows, centres = (X, means) if diagonal else (whitened, np.zeros(means.shape))
    return _sum_moments(rows, responsibilities, centres, diagonal), log_likelihood


def _sum_powers(X: Array, n_components: int, inputs: tuple[Any, ...]) -> Array:
    """(3, K, D): Σ r z^p for p = 0, 1, 2."""
    n_rows, n_columns = X.shape[-2:]
    grid_size = launch.choose_grid_size(ceil_div(n_rows * n_columns * n_components, tuning.threads))
    n_groups = max(1, grid_size * tuning.threads // (n_components * n_columns))
    n_blocks = ceil_div(n_groups * n_columns, tuning.threads) * n_components
    totals = cupy.zeros((n_groups, 3, n_components, n_columns), np.float64)
    kernel = get_kernel("moments_diagonal", Value=X.dtype, D=n_columns, THREADS=tuning.threads)
    kernel.launch_grid(n_blocks, *inputs, n_groups, totals)
    return totals.sum(axis=0)


def _sum_outer_products(X: Array, n_components: int, inputs: tuple[Any, ...]) -> Array:
    """(K, D, D): Σ r z zᵀ on and above the diagonal."""
    n_rows, n_columns = X.shape[-2:]
    side = 32 if n_columns <= 96 else 64
    blocks_per_span = n_components * ceil_div(n_columns, side) ** 2
    # Twice the usual grid size, since the blocks below the diagonal return immediately.
    max_spans = ceil_div(2 * launch.choose_grid_size(n_rows), blocks_per_span)
    span = ceil_div(n_rows, max_spans * _OUTER_CHUNK_ROWS) * _OUTER_CHUNK_ROWS
    totals = cupy.zeros((ceil_div(n_rows, span), n_components, n_columns, n_columns), np.float64)
    constants = {"SIDE": side, "CHUNK": _OUTER_CHUNK_ROWS, "THREADS": (side // 4) ** 2}
    kernel = get_kernel("moments_outer", Value=X.dtype, D=n_columns, **constants)
    kernel.launch_grid(len(totals) * blocks_per_span, *inputs, span, totals)
    return totals.sum(axis=0)
