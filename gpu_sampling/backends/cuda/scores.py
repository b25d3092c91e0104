"""The filtering and binning of scores."""

import cupy
import numpy as np

from gpu_sampling.backends.cuda.launch import WARP_SIZE, ceil_div, ensure_contiguous, get_kernel, upload_array
from gpu_sampling.backends.cuda.tuning import tuning
from gpu_sampling.backends.types import BINS_PER_SIDE, Array

# With many short spans, the filter's second launch skips most of them. Their counts are summed on the host.
_MAX_SPANS, _SPAN_MULTIPLE = 1 << 16, 1024


def filter_scores(scores: Array, target: float | None, limit: float) -> tuple[Array, Array]:
    span = ceil_div(len(scores), _MAX_SPANS * _SPAN_MULTIPLE) * _SPAN_MULTIPLE
    warps_per_block = tuning.threads // WARP_SIZE
    n_blocks = ceil_div(len(scores), span * warps_per_block)
    target_and_signs = {None: (0, -1, -1), -np.inf: (0, 1, 1)}.get(target, (target, 1, -1))
    inputs = ensure_contiguous(scores), len(scores), span, *target_and_signs, limit
    counts = cupy.zeros(n_blocks * warps_per_block + 1, np.int64)
    kernel = get_kernel("score_filter", Value=scores.dtype, THREADS=tuning.threads, UNROLL=tuning.unroll)
    kernel.launch_grid(n_blocks, *inputs, counts, None, None)
    offsets = counts.get().cumsum()
    rows, distances = cupy.empty(int(offsets[-1]), np.int64), cupy.empty(int(offsets[-1]), scores.dtype)
    if len(rows):
        kernel.launch_grid(n_blocks, *inputs, cupy.asarray(offsets), rows, distances)
    return rows, distances


def look_up_score_bins(scores: Array, table: np.ndarray, addends: Array | None = None) -> Array:
    keys = cupy.empty(len(scores), table.dtype)
    constants = {"BINS_PER_SIDE": BINS_PER_SIDE, "THREADS": tuning.threads}
    inputs = ensure_contiguous(scores), len(scores), upload_array(table), addends
    kernel = get_kernel("score_bins", Value=scores.dtype, Key=table.dtype, **constants)
    kernel.launch_grid(ceil_div(len(scores), tuning.threads), *inputs, keys)
    return keys
