"""The primitives in NumPy. Each processes its block in cache-sized tiles."""

import numpy as xp

from gpu_sampling.backends.cpu.cells import (
    count_keys_by_hashing,
    count_keys_by_histogram,
    count_keys_by_sorting,
    filter_candidates,
)
from gpu_sampling.backends.cpu.forest import compute_forest_scores
from gpu_sampling.backends.cpu.grid import compute_box_keys, compute_column_bounds
from gpu_sampling.backends.cpu.lattice import compute_lattice_keys, scale_features
from gpu_sampling.backends.cpu.mixture import (
    compute_expected_moments,
    compute_log_densities,
    compute_logsumexp,
    compute_weighted_moments,
)
from gpu_sampling.backends.cpu.rbf import compute_rbf_scores
from gpu_sampling.backends.cpu.scores import compute_linear_scores, filter_scores, look_up_score_bins
from gpu_sampling.backends.cpu.tiles import stage_chunks, to_host
from gpu_sampling.backends.hashing import hash_rows

name = "cpu"

# bincount holds the GIL, so it does not scale with threads. Sorting 16-bit keys releases the GIL, and is
# faster even on one core, but only with AVX-512.
is_histogram_faster = "AVX512_ICL" not in xp.show_config("dicts").get("SIMD Extensions", {}).get("found", ())

# Hashing is 25% faster on one core, but holds the GIL for half of its time.
is_hashing_faster = False

min_slice_fraction = 0.0  # slices should stay in the cache

min_stable_dtype = xp.dtype(xp.float64)  # BLAS sums in an order that depends on the block's shape
