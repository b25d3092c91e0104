"""The adaptive grid: softsign scaling of raw values, and cell keys."""

import math

import cupy
import numpy as np

from gpu_sampling.backends.cuda.launch import (
    LOAD_BYTES,
    ceil_div,
    ensure_contiguous,
    get_kernel,
    upload_array,
)
from gpu_sampling.backends.cuda.layouts import pad_axis
from gpu_sampling.backends.cuda.source import KernelSetting
from gpu_sampling.backends.cuda.tuning import tuning
from gpu_sampling.backends.types import (
    AXIS_BITS,
    CELL_AXES,
    RARE_KEY_BASE,
    SOFTSIGN_LIMIT,
    Array,
    Lattice,
    SoftsignScaling,
)

_NOT_RARE = 2**32 - 2
_KEY_LAYOUT = {"CELL_AXES": CELL_AXES, "AXIS_BITS": AXIS_BITS, "RARE_SHIFT": RARE_KEY_BASE.bit_length() - 1}


def scale_features(X: Array, scaling: SoftsignScaling) -> Array:
    features = cupy.empty((len(X), len(scaling.gains)), np.float32)
    pack_size = math.gcd(X.shape[1], LOAD_BYTES // X.itemsize)
    n_blocks = ceil_div(X.size, pack_size * tuning.threads)
    tables = upload_scaling_tables(scaling)
    kernel = get_kernel("softsign_scaling", **make_scaling_settings(X, scaling))
    kernel.launch_grid(n_blocks, ensure_contiguous(X), len(X), *tables, len(scaling.gains), features)
    return features


def compute_lattice_keys(X: Array, scaling: SoftsignScaling, lattice: Lattice) -> Array:
    rare_codes = np.full(len(scaling.gains), _NOT_RARE, np.uint32)
    rare_codes[lattice.rare_columns] = 2 * np.arange(len(lattice.rare_columns))
    axis_factors = np.concatenate([lattice.inverse_widths, lattice.residual_weights])
    settings = make_scaling_settings(X, scaling)
    kernel = get_kernel("lattice_keys", **settings, AXES=len(axis_factors), **_KEY_LAYOUT)
    keys = cupy.empty(len(X), np.uint64)
    basis = upload_array(pad_axis(lattice.basis, 4))
    tables = *upload_scaling_tables(scaling), basis, upload_array(axis_factors, np.float32)
    residual = lattice.off_axis_weight, lattice.residual_offset, lattice.residual_scale
    parameters = *tables, upload_array(rare_codes), lattice.basis_scale, *residual, lattice.rare_threshold
    kernel.launch_grid(ceil_div(len(X), tuning.threads), ensure_contiguous(X), len(X), *parameters, keys)
    return keys


def make_scaling_settings(X: Array, scaling: SoftsignScaling | None) -> dict[str, KernelSetting]:
    """The settings of a kernel that includes softsign_scaling.cuh, which it needs even without `scaling`."""
    compute_dtype = scaling.centre.dtype if scaling else X.dtype
    is_skewed = scaling is not None and bool(scaling.log_parameters.any())
    constants = {"LIMIT": int(SOFTSIGN_LIMIT), "SKEWED": is_skewed, "THREADS": tuning.threads}
    return {"Value": X.dtype, "Compute": compute_dtype, "D": X.shape[1], **constants}


def upload_scaling_tables(scaling: SoftsignScaling) -> tuple[Array, Array, Array]:
    """Upload the `columns`, `indicator_indices` and `gains` of softsign_scaling.cu."""
    n_columns, log_parameters = len(scaling.centre), scaling.log_parameters
    limits = np.outer([-SOFTSIGN_LIMIT, SOFTSIGN_LIMIT], np.ones(n_columns))
    limits[:, scaling.missing_columns] = scaling.sentinel_limits
    indicator_indices = np.zeros(n_columns, np.int32)
    indicator_indices[scaling.missing_columns] = np.arange(n_columns, len(scaling.gains))
    fields = [scaling.centre, scaling.scale, *limits, *log_parameters[:4], 1 - log_parameters[4]]
    columns = upload_array(pad_axis(np.column_stack(fields), 4), scaling.centre.dtype)
    return columns, upload_array(indicator_indices), upload_array(scaling.gains)
