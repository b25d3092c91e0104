"""The uniform grid: column bounds and cell keys."""

import math

import cupy
import numpy as np

from gpu_sampling.backends.cuda import launch
from gpu_sampling.backends.cuda.launch import ceil_div, ensure_contiguous, get_kernel, upload_array
from gpu_sampling.backends.cuda.layouts import plan_thread_groups
from gpu_sampling.backends.cuda.tuning import tuning
from gpu_sampling.backends.types import Array, Box, choose_key_dtype


def compute_column_bounds(X: Array) -> tuple[np.ndarray, np.ndarray]:
    n_columns, pack_size, threads = X.shape[1], launch.LOAD_BYTES // X.itemsize, tuning.threads
    bits_dtype = np.dtype(f"i{X.itemsize}")
    limits = np.iinfo(bits_dtype)
    period = n_columns // math.gcd(n_columns, pack_size)  # in packs, until one starts at column 0 again
    n_blocks = launch.choose_grid_size(ceil_div(X.size, threads * pack_size * tuning.unroll))
    n_blocks = max(n_blocks, ceil_div(period, threads))
    stride = n_blocks * threads // period * period
    bounds = upload_array(np.repeat([[limits.max], [limits.min]], n_columns, axis=1), bits_dtype).copy()
    kernel = get_kernel("column_bounds", Bits=bits_dtype, D=n_columns, THREADS=threads, UNROLL=tuning.unroll)
    kernel.launch_grid(n_blocks, ensure_contiguous(X).view(bits_dtype), X.size, stride, bounds)
    ordered = bounds.get()
    values = np.where(ordered < 0, ordered ^ limits.max, ordered).view(X.dtype)
    values[:, np.isnan(values).any(axis=0)] = np.nan
    return values[0], values[1]


def compute_box_keys(X: Array, box: Box) -> Array:
    keys = cupy.empty(len(X), choose_key_dtype(box.key_space))
    sum_dtype = np.promote_types(keys.dtype, np.uint32)
    n_blocks, constants = plan_thread_groups(X)
    constants["PRESCALED"] = box.prescale is not None
    prescale = None if box.prescale is None else upload_array(box.prescale)
    multipliers = upload_array(box.multipliers.astype(sum_dtype))
    parameters = prescale, upload_array(box.low), upload_array(box.scale), multipliers, box.divisions - 1
    kernel = get_kernel("box_keys", Value=X.dtype, Key=keys.dtype, Sum=sum_dtype, D=X.shape[1], **constants)
    kernel.launch_grid(n_blocks, ensure_contiguous(X), len(X), *parameters, keys)
    return keys
