"""Thread mappings, and the device memory layouts of model parameters."""

import numpy as np

from gpu_sampling.backends.cuda.launch import LOAD_BYTES, WARP_SIZE, ceil_div, upload_array
from gpu_sampling.backends.cuda.tuning import tuning
from gpu_sampling.backends.types import Array

# Rows with up to this many columns are held in registers. Wider rows use tile_product.cuh.
MAX_NARROW_COLUMNS = 32

TILE_ROWS = 128
_CHUNK_FEATURES = 16


def plan_thread_groups(X: Array) -> tuple[int, dict[str, int]]:
    """The block count and constants of a kernel with a group of lanes per row, each loading ≥ 16 bytes."""
    loads_per_row = max(1, X.shape[1] * X.itemsize // LOAD_BYTES)
    group_size = min(WARP_SIZE, 1 << (loads_per_row.bit_length() - 1))
    n_blocks = ceil_div(len(X), tuning.threads // group_size * tuning.unroll)
    return n_blocks, {"THREADS": tuning.threads, "GROUP_SIZE": group_size, "UNROLL": tuning.unroll}


def pack_records(fields: list[np.ndarray], dtype: np.dtype) -> Array:
    """Upload one C struct per row of `fields`, padded to a multiple of LOAD_BYTES."""
    records = np.column_stack([field.reshape(len(field), -1) for field in fields])
    return upload_array(pad_axis(records, LOAD_BYTES // dtype.itemsize), dtype)


def make_tile_constants(dtype: np.dtype) -> dict[str, int]:
    return {"THREADS": TILE_ROWS, "CHUNK": _CHUNK_FEATURES, "PANEL": get_panel_width(dtype)}


def get_panel_width(dtype: np.dtype) -> int:
    return 256 // dtype.itemsize


def pack_panels(matrices: np.ndarray, dtype: np.dtype) -> Array:
    """Upload (..., D, columns) `matrices` as (..., panels, padded D, panel width)."""
    width = get_panel_width(dtype)
    padded = pad_axis(pad_axis(matrices.astype(dtype), width), _CHUNK_FEATURES, axis=-2)
    return upload_array(padded.reshape(*padded.shape[:-1], -1, width).swapaxes(-2, -3))


def pad_axis(array: np.ndarray, multiple: int, axis: int = -1) -> np.ndarray:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths)
