"""The CUDA backend: each primitive launches kernels from kernels/ on CuPy's current stream."""

import cupy as xp

from gpu_sampling.backends.cpu import to_host
from gpu_sampling.backends.cuda.cells import (
    count_keys_by_hashing,
    count_keys_by_histogram,
    count_keys_by_sorting,
    filter_candidates,
)
from gpu_sampling.backends.cuda.grid import compute_box_keys, compute_column_bounds
from gpu_sampling.backends.cuda.lattice import compute_lattice_keys, scale_features
from gpu_sampling.backends.cuda.mixture import (
    compute_expected_moments,
    compute_log_densities,
    compute_logsumexp,
    compute_weighted_moments,
)
from gpu_sampling.backends.cuda.rbf import compute_rbf_scores
from gpu_sampling.backends.cuda.rows import compute_forest_scores, compute_linear_scores, hash_rows
from gpu_sampling.backends.cuda.scores import filter_scores, look_up_score_bins
from gpu_sampling.backends.cuda.staging import stage_chunks

name = "cuda"
is_histogram_faster = is_hashing_faster = True

# A slice costs dozens of launches, so it is as large as its block's memory budget allows.
min_slice_fraction = 0.5

# The kernels sum in a fixed order, and most GPUs run float64 at 1/64 of the speed of float32.
min_stable_dtype = xp.dtype(xp.float32)
