"""Parity rules: how a primitive's result on the GPU is compared with the CPU's.

A primitive's device arguments have one entry per row: the first argument along its first axis, and any other
along its last. Every primitive needs an entry in `PARITY_RULES`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.hashing import compute_high_words, compute_splitmix64
from gpu_sampling.backends.types import (
    CellCounts,
    Gaussians,
    Moments,
    RbfExpansion,
    SoftsignScaling,
    compute_distances,
)

type Arguments = tuple[Any, ...]

# A float's error may be this fraction of its scale, plus this multiple of its sensitivity to input rounding.
_RELATIVE_TOLERANCE, _NOISE_FACTOR = 1e-4, 32


def _compute_default_scales(result: Any, *_: Any) -> list[np.ndarray]:
    return [_add_typical_magnitude(np.abs(array)) for array in flatten_result(result)]


@dataclass(frozen=True)
class ParityRule:
    # The result's axis with one entry per row, along which the block's result is sampled and compared.
    # If None, the primitive is run again on the sampled rows.
    row_axis: int | None = None
    allows_rounding: bool = False  # whether floats may differ by rounding; integers never may
    # (result, *arguments) -> a form of the result whose shape does not depend on rounding.
    normalizer: Callable[..., Any] = lambda result, *_: result
    # (CPU result, *arguments) -> the scale that each float's error is relative to.
    error_scales: Callable[..., list[np.ndarray]] = _compute_default_scales
    # (*sample arguments) -> arguments that exercise the primitive better on the sample.
    trial_arguments: Callable[..., Arguments] = lambda *arguments: arguments
    # (block result, block length, *sample arguments) -> whether the entire block's result is valid.
    invariant: Callable[..., bool] = lambda *_: True

    def has_parity(self, actual: Any, primitive: Callable[..., Any], arguments: Arguments) -> bool:
        """Whether `actual` matches the result of the CPU's `primitive` on the host `arguments`."""

        def run_on_cpu(*inputs: Any) -> Any:
            return self.normalizer(primitive(*inputs), *inputs)

        expected = run_on_cpu(*arguments)
        gpu_arrays, cpu_arrays = flatten_result(self.normalizer(actual, *arguments)), flatten_result(expected)
        if [(a.shape, a.dtype) for a in gpu_arrays] != [(a.shape, a.dtype) for a in cpu_arrays]:
            return False
        if not self.allows_rounding:
            return all(map(partial(np.array_equal, equal_nan=True), gpu_arrays, cpu_arrays))
        tolerances = [_RELATIVE_TOLERANCE * scale for scale in self.error_scales(expected, *arguments)]
        if all(map(_is_close, gpu_arrays, cpu_arrays, tolerances)):
            return True
        # Cancellation, or a nearly singular covariance, makes the CPU's result equally inaccurate.
        noises = _measure_rounding_noise(cpu_arrays, run_on_cpu, *arguments)
        tolerances = [base + _NOISE_FACTOR * noise for base, noise in zip(tolerances, noises, strict=True)]
        return all(map(_is_close, gpu_arrays, cpu_arrays, tolerances))


def flatten_result(result: Any) -> list[np.ndarray]:
    if isinstance(result, tuple):
        return [array for field in result for array in flatten_result(field)]
    return [cpu.to_host(result)]


def _is_close(actual: np.ndarray, expected: np.ndarray, tolerance: np.ndarray) -> bool:
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    close = (np.abs(actual - expected) <= tolerance) | (np.isinf(tolerance) & np.isfinite(expected))
    return bool(np.where(np.isfinite(expected), close, ~np.isfinite(actual) | (tolerance == np.inf)).all())


def _add_typical_magnitude(magnitudes: np.ndarray) -> np.ndarray:
    """Add the 90th percentile of the finite `magnitudes`, which is large but robust to outliers."""
    finite = magnitudes[np.isfinite(magnitudes)]
    return magnitudes + (float(np.quantile(finite, 0.9)) if finite.size else 0.0)


def _measure_rounding_noise(
    expected: list[np.ndarray], primitive: Callable[..., Any], X: np.ndarray, *arguments: Any
) -> list[np.ndarray]:
    """Return how much the CPU's result changes when each value of `X` is perturbed by up to 2 ulp."""
    ulps = np.random.default_rng(0).integers(-2, 3, (4, *X.shape)).astype(X.dtype)
    results = [flatten_result(primitive(X + ulp * np.nan_to_num(np.spacing(X)), *arguments)) for ulp in ulps]
    return [
        _add_typical_magnitude(np.abs(np.array(perturbed, float) - array).max(axis=0))
        for array, *perturbed in zip(expected, *results, strict=True)
    ]


def _compute_rbf_scales(
    _: Any, X: np.ndarray, model: RbfExpansion, scaling: SoftsignScaling | None = None
) -> list[Any]:
    """Return the sum of the addends' magnitudes, which may be far larger than the score."""
    absolute = replace(model, coefficients=np.abs(model.coefficients), intercept=abs(model.intercept))
    return [cpu.compute_rbf_scores(X, absolute, scaling) + np.abs(model.coefficients).mean()]


def _use_median_limit(scores: np.ndarray, target: float | None, _: float) -> Arguments:
    return scores, target, float(np.median(np.nan_to_num(compute_distances(scores, target))))


def _densify_distances(candidates: Any, scores: np.ndarray, _: Any, limit: float) -> np.ndarray:
    """Return every row's distance, with the limit for the rows that were filtered out."""
    rows, values = flatten_result(candidates)
    distances = np.full(len(scores), limit, values.dtype)
    distances[rows] = values
    return distances


def _compute_moment_scales(moments: Moments, *_: Any) -> list[np.ndarray]:
    """Sums about a mean are near 0, so their errors are relative to the columns' spreads."""
    mass, second = moments.mass, moments.second
    spreads = np.sqrt(second.sum(axis=0) if second.ndim == 2 else second.sum(axis=0).diagonal())
    products = spreads**2 if second.ndim == 2 else np.outer(spreads, spreads)
    return [mass.sum(), np.sqrt(mass.sum()) * spreads, products]


def _sum_tied_moments(result: tuple[Moments, float], _: Any, gaussians: Gaussians, __: Any) -> Any:
    moments, log_likelihood = result
    second = moments.second.sum(axis=0, keepdims=True) if gaussians.tied else moments.second
    return moments._replace(second=second), log_likelihood


def _compute_e_step_scales(result: tuple[Moments, float], *_: Any) -> list[np.ndarray]:
    moments, log_likelihood = result
    if not np.isfinite(log_likelihood):  # the moments are then unspecified
        return [np.array(np.inf)] * 3 + [np.array(0.0)]
    return [*_compute_moment_scales(moments), abs(log_likelihood) + moments.mass.sum()]


def _has_valid_mass(result: tuple[Moments, float], n_rows: int, _: Any, __: Gaussians, weights: Any) -> bool:
    moments, log_likelihood = result
    is_unknown = weights is not None or not np.isfinite(log_likelihood)
    return is_unknown or abs(moments.mass.sum() - n_rows) <= 100 * _RELATIVE_TOLERANCE * n_rows


def _has_valid_bounds(bounds: tuple[np.ndarray, np.ndarray], n_rows: int, X: np.ndarray) -> bool:
    return not ((bounds[0] > X) | (bounds[1] < X)).any()


def _has_valid_counts(cells: CellCounts, n_rows: int, keys: np.ndarray, *_: Any) -> bool:
    indices = np.searchsorted(cells.keys, keys)
    return int(cells.counts.sum()) == n_rows and np.array_equal(cells.keys.take(indices, mode="clip"), keys)


def _use_random_thresholds(keys: np.ndarray, first_row: int, stream: Any, *_: Any) -> Arguments:
    """Real thresholds would reject the entire sample. Half of these equal a row's word, to test ties."""
    cells, first = np.unique(keys, return_index=True)
    thresholds = compute_splitmix64(0, cells).astype(np.uint32)
    thresholds[::2] = compute_high_words(stream, first_row + first[::2])
    return keys, first_row, stream, cells, thresholds


def _has_valid_candidates(candidates: tuple[np.ndarray, np.ndarray], n_rows: int, *arguments: Any) -> bool:
    (rows, keys), (_, first_row, stream, cells, thresholds) = candidates, arguments
    limits = thresholds.take(np.searchsorted(cells, keys), mode="clip")
    words = compute_high_words(stream, first_row + rows)
    return _is_ascending(rows, n_rows) and bool((words <= limits).all())


def _is_ascending(rows: np.ndarray, n_rows: int) -> bool:
    return bool((np.diff(rows, prepend=-1, append=n_rows) > 0).all())


PARITY_RULES = {
    "compute_column_bounds": ParityRule(invariant=_has_valid_bounds),
    "compute_box_keys": ParityRule(row_axis=0),
    "scale_features": ParityRule(row_axis=0),
    "compute_lattice_keys": ParityRule(row_axis=0),
    "count_keys_by_sorting": ParityRule(invariant=_has_valid_counts),
    "count_keys_by_hashing": ParityRule(invariant=_has_valid_counts),
    "count_keys_by_histogram": ParityRule(invariant=_has_valid_counts),
    "filter_candidates": ParityRule(trial_arguments=_use_random_thresholds, invariant=_has_valid_candidates),
    "compute_rbf_scores": ParityRule(row_axis=0, allows_rounding=True, error_scales=_compute_rbf_scales),
    "filter_scores": ParityRule(
        allows_rounding=True,  # only because a GPU flushes subnormal distances to zero
        normalizer=_densify_distances,
        error_scales=lambda distances, *_: [np.full_like(distances, 1e-30)],
        trial_arguments=_use_median_limit,
        invariant=lambda result, n_rows, *_: _is_ascending(cpu.to_host(result[0]), n_rows),
    ),
    "look_up_score_bins": ParityRule(row_axis=0),
    "hash_rows": ParityRule(row_axis=0),
    "compute_linear_scores": ParityRule(
        row_axis=0,
        allows_rounding=True,
        error_scales=lambda _, X, coefficients: [abs(X) @ abs(coefficients) + 1e-30],
    ),
    "compute_forest_scores": ParityRule(row_axis=0),
    "compute_log_densities": ParityRule(row_axis=1, allows_rounding=True),
    "compute_logsumexp": ParityRule(row_axis=0, allows_rounding=True),
    "compute_expected_moments": ParityRule(
        allows_rounding=True,
        normalizer=_sum_tied_moments,
        error_scales=_compute_e_step_scales,
        invariant=_has_valid_mass,
    ),
    "compute_weighted_moments": ParityRule(allows_rounding=True, error_scales=_compute_moment_scales),
}
