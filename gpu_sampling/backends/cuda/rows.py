"""Reductions of each row to one value: its forest score, its linear score or its hash."""

import cupy
import numpy as np

from gpu_sampling.backends.cuda import launch
from gpu_sampling.backends.cuda.launch import ceil_div, ensure_contiguous, get_kernel, upload_array
from gpu_sampling.backends.cuda.layouts import plan_thread_groups
from gpu_sampling.backends.cuda.tuning import tuning
from gpu_sampling.backends.hashing import compute_column_factors
from gpu_sampling.backends.types import Array, ColumnErrors, Trees


def compute_forest_scores(X: Array, trees: Trees, errors: ColumnErrors | None = None) -> Array:
    nodes = np.zeros((len(trees.columns), launch.LOAD_BYTES // 4), np.int32)
    nodes[:, 0], nodes[:, 1] = trees.columns, trees.first_children
    nodes[:, 2:].view(X.dtype)[:, 0] = trees.thresholds[X.dtype]
    scores = cupy.empty(len(X), X.dtype)
    leaf_values = np.where(trees.columns < 0, trees.node_values, 0)  # a threshold may overflow float32
    forest = upload_array(nodes), upload_array(leaf_values, X.dtype), trees.n_trees, *(errors or (0, 0))
    kernel = get_kernel("forest", Value=X.dtype, D=X.shape[1], THREADS=tuning.threads)
    kernel.launch_grid(ceil_div(len(X), tuning.threads), ensure_contiguous(X), len(X), *forest, scores)
    return scores


def compute_linear_scores(X: Array, coefficients: np.ndarray) -> Array:
    return _reduce_rows("linear_scores", X, coefficients.astype(X.dtype))


def hash_rows(X: Array) -> Array:
    return _reduce_rows("row_hashes", X, compute_column_factors(X.shape[1]))


def _reduce_rows(name: str, X: Array, parameters: np.ndarray) -> Array:
    results = cupy.empty(len(X), parameters.dtype)
    n_blocks, constants = plan_thread_groups(X)
    kernel = get_kernel(name, Value=X.dtype, D=X.shape[1], **constants)
    kernel.launch_grid(n_blocks, ensure_contiguous(X), len(X), upload_array(parameters), results)
    return results
