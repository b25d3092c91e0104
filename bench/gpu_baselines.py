"""Baselines for the GPU benchmarks, in idiomatic CuPy and PyTorch without custom kernels."""

import importlib.util
import math

import cupy
import numpy as np

from gpu_sampling.backends.types import SOFTSIGN_LIMIT
from gpu_sampling.sampling.box import compute_divisions

# Rows per chunk, where a full intermediate array would not fit in device memory.
CHUNK_ROWS = 1 << 21


def to_torch(X):
    import torch

    return torch.from_dlpack(X)


def free_cached_memory():
    """Release CuPy's and PyTorch's memory pools, since neither can allocate from the other's."""
    cupy.get_default_memory_pool().free_all_blocks()
    if importlib.util.find_spec("torch"):
        import torch

        torch.cuda.empty_cache()


def sample_with_cupy(X, n):
    n_rows, n_columns = X.shape
    divisions = compute_divisions(n_rows, n_columns)
    # CuPy reduces a tall, narrow array slowly, so it is first reshaped to a wide one.
    reshaped = X.reshape(-1, math.gcd(n_rows, 50_000) * n_columns)
    low = reshaped.min(axis=0).reshape(-1, n_columns).min(axis=0)
    scale = divisions / (reshaped.max(axis=0).reshape(-1, n_columns).max(axis=0) - low)
    keys = cupy.zeros(n_rows, np.int32)
    for d in range(n_columns):
        keys *= divisions
        keys += cupy.minimum(((X[:, d] - low[d]) * scale[d]).astype(np.int32), divisions - 1)
    priorities = cupy.random.default_rng(0).standard_exponential(n_rows, dtype=np.float32)
    priorities *= cupy.bincount(keys).astype(np.float32)[keys]
    # A partition would be a full sort, so a sample of the priorities first bounds the n-th smallest.
    step = max(1, min(1000, n_rows // (10 * n)))
    candidates = cupy.flatnonzero(priorities <= cupy.sort(priorities[::step])[n])
    return candidates[cupy.argsort(priorities[candidates])[:n]]


def sample_with_torch(X, n):
    import torch

    X = to_torch(X)
    divisions = compute_divisions(*X.shape)
    low, high = torch.aminmax(X, dim=0)
    keys = torch.zeros(len(X), dtype=torch.int32, device=X.device)
    for column, minimum, scale in zip(X.T, low, divisions / (high - low), strict=True):
        keys.mul_(divisions).add_((column - minimum).mul_(scale).int().clamp_(max=divisions - 1))
    priorities = torch.empty(len(X), device=X.device).exponential_().mul_(torch.bincount(keys).float()[keys])
    return priorities.topk(n, largest=False).indices


def _upload_rbf_arrays(model):
    """Return weights, offsets and dual coefficients. Exponents are X @ weights + offsets - gamma |x|^2."""
    support, gamma = model.support_vectors_, model.gamma_
    arrays = 2 * gamma * support.T, -gamma * np.square(support).sum(axis=1), model.dual_coef_[0]
    return [cupy.asarray(np.ascontiguousarray(array, np.float32)) for array in arrays]


def score_with_cupy(X, model):
    weights, offsets, coefficients = _upload_rbf_arrays(model)
    scores = cupy.empty(len(X), np.float32)
    for start in range(0, len(X), CHUNK_ROWS):
        rows = X[start : start + CHUNK_ROWS]
        kernel = rows @ weights
        kernel += offsets
        sums = cupy.exp(kernel, out=kernel) @ coefficients
        scores[start : start + CHUNK_ROWS] = sums * cupy.exp(-model.gamma_ * cupy.square(rows).sum(axis=1))
    return scores + float(model.intercept_[0])


def score_with_torch(X, model):
    import torch

    weights, offsets, coefficients = map(to_torch, _upload_rbf_arrays(model))
    scores = [
        torch.addmm(offsets, rows, weights).exp_().mv(coefficients)
        * (-model.gamma_ * rows.square().sum(1)).exp()
        for rows in to_torch(X).split(CHUNK_ROWS)
    ]
    return torch.cat(scores) + float(model.intercept_[0])


def _run_em_iteration(xp, X, means, whiteners, log_scales):
    """Return the new means, and the second moments about the old ones. `xp` is cupy or torch."""
    mass = first = second = 0
    for start in range(0, len(X), CHUNK_ROWS):
        z = X[start : start + CHUNK_ROWS] - means[:, None]
        log_joint = log_scales[:, None] - xp.square(z @ whiteners).sum(2) / 2
        responsibilities = xp.exp(log_joint - xp.amax(log_joint, 0))
        responsibilities /= responsibilities.sum(0)
        weighted = z * responsibilities[:, :, None]
        # One product per component: a batched one would leave each long sum to a single thread block.
        second = second + xp.stack([a.T @ b for a, b in zip(weighted, z, strict=True)])
        mass = mass + responsibilities.sum(1)
        first = first + xp.stack([r @ b for r, b in zip(responsibilities, z, strict=True)])
    return means + first / mass[:, None], second / mass[:, None, None]


def _upload_mixture_arrays(gaussians):
    arrays = gaussians.means, gaussians.whiteners, gaussians.log_scales
    return [cupy.asarray(np.ascontiguousarray(array, np.float32)) for array in arrays]


def run_em_with_cupy(X, gaussians):
    return _run_em_iteration(cupy, X, *_upload_mixture_arrays(gaussians))[0]


def run_em_with_torch(X, gaussians):
    import torch

    return _run_em_iteration(torch, to_torch(X), *map(to_torch, _upload_mixture_arrays(gaussians)))[0]


def run_baseline(library, baseline, model, X):
    """Call `baseline(xp, upload, X, model)`: `xp` is `library`, and `upload` copies to the device."""
    convert = to_torch if library == "torch" else cupy.asarray
    return baseline(
        importlib.import_module(library),
        lambda array: convert(cupy.asarray(np.ascontiguousarray(array))),
        convert(X),
        model,
    )


def scale_features(xp, upload, X, scaling):
    """Softsign scaling, for columns with no missing values and no skew."""
    z = X - upload(scaling.centre)
    z *= upload(scaling.scale)
    xp.clip(z, -SOFTSIGN_LIMIT, SOFTSIGN_LIMIT, out=z)
    z /= xp.abs(z) + 1
    z *= upload(scaling.gains)
    return z


def compute_forest_scores(xp, upload, X, trees):
    """Traverse all trees together, one depth at a time."""
    columns = upload(trees.columns.astype(np.int64))
    children = upload(trees.first_children)
    leaves = upload(trees.node_values)
    thresholds = upload(trees.thresholds[np.dtype(np.float32)])
    depth = int(math.log2(len(leaves) / trees.n_trees))
    step, scores = CHUNK_ROWS // 8, []
    roots, offsets = upload(np.arange(trees.n_trees)), upload(np.arange(step)[:, None] * X.shape[1])
    for start in range(0, len(X), step):
        rows, nodes = X[start : start + step], roots
        for _ in range(depth):
            values = xp.take(rows, offsets[: len(rows)] + xp.take(columns, nodes))
            nodes = xp.take(children, nodes) + (values > xp.take(thresholds, nodes))
        scores.append(xp.take(leaves, nodes).sum(1))
    return xp.concatenate(scores)


def compute_log_densities(xp, upload, X, gaussians):
    means, whiteners, log_scales = map(upload, (gaussians.means, gaussians.whiteners, gaussians.log_scales))
    log_joint = []
    for start in range(0, len(X), CHUNK_ROWS // 4):
        z = X[start : start + CHUNK_ROWS // 4] - means[:, None]
        whitened = z * whiteners[:, None] if gaussians.diagonal else z @ whiteners
        log_joint.append(log_scales[:, None] - xp.square(whitened).sum(2) / 2)
    return xp.concatenate(log_joint, 1)
