"""The Gaussian mixture's E step and sufficient statistics.

One matrix product whitens a tile for all components, and the moments are summed in the whitened space, where
they are well conditioned. Diagonal components that are close together take a faster polynomial path: their
log densities and moments are linear in the powers of the rows. `resp` is short for responsibilities.
"""

from itertools import pairwise

import numpy as np

from gpu_sampling.backends.cpu.tiles import TILE_BYTES
from gpu_sampling.backends.cpu.whitening import (
    find_shared_centre,
    has_long_rows,
    invert_upper_triangular,
    iter_centred_tiles,
    iter_offset_tiles,
    iter_whitened_tiles,
)
from gpu_sampling.backends.types import Gaussians, Moments

# A smaller responsibility is below float64's precision, so it is set to 0 and its component skips the row.
_MIN_LOG_RESP = -40.0

# Up to this many columns, dot products of pairs of columns beat BLAS's matrix product.
_MAX_NARROW_COLUMNS = 7

# NumPy holds the GIL during a product with at most this many outputs, however long it takes.
_MAX_GIL_OUTPUTS = 500
_CHUNK_ROWS, _MAX_UNCHUNKED_ROWS = 512, 2048


def compute_log_densities(X: np.ndarray, gaussians: Gaussians) -> np.ndarray:
    out = np.empty((len(gaussians.means), len(X)), X.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        if len(X) == 1:  # preparing a tile would cost more than the definition does
            z = X - gaussians.means
            z = z * gaussians.whiteners if gaussians.diagonal else (z[:, None] @ gaussians.whiteners)[:, 0]
            return np.subtract(gaussians.log_scales, np.vecdot(z, z) / 2, out=out[:, 0])[:, None]
        if gaussians.diagonal and (centre := find_shared_centre(gaussians, X.dtype, power=2)) is not None:
            coefficients = _compute_coefficients(gaussians, centre)
            for rows, z in iter_offset_tiles(X, centre):
                _evaluate_polynomial(coefficients, z, np.square(z), out[:, rows])
            return out
        for rows, whitened in iter_whitened_tiles(X, gaussians):
            _to_log_densities(whitened, gaussians, out[:, rows])
    return out


def compute_logsumexp(X: np.ndarray) -> np.ndarray:
    if len(X) == 1:
        return np.logaddexp.reduce(X, axis=1)
    maxima = X.T.max(axis=0)
    shifted = X.T - maxima
    # Exponentials that underflow are slow, and addends this small cannot change the sum.
    np.maximum(shifted, 2 * _MIN_LOG_RESP, out=shifted)
    return maxima + np.log(np.exp(shifted, out=shifted).sum(axis=0))


def compute_expected_moments(
    X: np.ndarray, gaussians: Gaussians, weights: np.ndarray | None
) -> tuple[Moments, float]:
    sums, log_likelihood = _make_zero_moments(gaussians.means.shape, gaussians.diagonal), 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        # The tied path subtracts the between-component scatter from the total, which needs float64.
        has_fast_path = gaussians.diagonal or (gaussians.tied and X.dtype == np.float64)
        if has_fast_path and (centre := find_shared_centre(gaussians, X.dtype, power=2)) is not None:
            run_e_step = _run_polynomial_e_step if gaussians.diagonal else _run_tied_e_step
            return run_e_step(X, gaussians, weights, centre)
        for rows, whitened in iter_whitened_tiles(X, gaussians):
            resp = _to_log_densities(whitened, gaussians)
            log_likelihood += _to_responsibilities(resp, None if weights is None else weights[rows])
            _add_tile(sums, whitened, resp)
        return unwhiten_moments(sums, gaussians), log_likelihood


def compute_weighted_moments(
    X: np.ndarray, responsibilities: np.ndarray, centres: np.ndarray, diagonal: bool
) -> Moments:
    sums = _make_zero_moments(centres.shape, diagonal)
    with np.errstate(over="ignore", invalid="ignore"):
        if has_long_rows(X):
            return _sum_long_row_moments(X, responsibilities, centres, sums)
        for rows, centred in iter_centred_tiles(X, centres):
            _add_tile(sums, centred, responsibilities[:, rows])
    return sums


def _sum_long_row_moments(X: np.ndarray, resp: np.ndarray, centres: np.ndarray, sums: Moments) -> Moments:
    """Long rows are cheap to gather, so each component reads only those with a nonzero responsibility."""
    rounded, step = centres.astype(X.dtype), max(_MAX_UNCHUNKED_ROWS, TILE_BYTES // X[0].nbytes)
    for k, centre in enumerate(rounded):
        component_sums, nonzero = Moments(*(field[k : k + 1] for field in sums)), np.flatnonzero(resp[k])
        for start in range(0, len(nonzero), step):
            z = X[rows := nonzero[start : start + step]]
            z -= centre
            _add_tile(component_sums, z.T[None], resp[k, rows][None])
    return _shift_moments(sums, centres - rounded)


def _shift_moments(sums: Moments, offsets: np.ndarray) -> Moments:
    """Return the moments about centres that are shifted by `offsets`."""
    mass, first, second = sums
    shifted = first - mass[:, None] * offsets
    if second.ndim == 2:
        return Moments(mass, shifted, second - offsets * (first + shifted))
    second = second - offsets[:, :, None] * first[:, None] - shifted[:, :, None] * offsets[:, None]
    return Moments(mass, shifted, second)


def _to_log_densities(z: np.ndarray, gaussians: Gaussians, out: np.ndarray | None = None) -> np.ndarray:
    logs = np.einsum("kdm,kdm->km", z, z, out=out)  # z is whitened
    logs *= -0.5
    logs += gaussians.log_scales.astype(logs.dtype)[:, None]
    return logs


def _to_responsibilities(logs: np.ndarray, weights: np.ndarray | None) -> float:
    """Overwrite the (K, m) log densities with weighted responsibilities, and return the log-likelihood."""
    maxima = logs.max(axis=0)
    logs -= maxima
    is_significant = logs > _MIN_LOG_RESP
    resp = np.exp(logs.clip(_MIN_LOG_RESP, 0, out=logs), out=logs)
    resp *= is_significant
    total = resp.sum(axis=0)
    maxima += np.log(total)
    resp *= (1 if weights is None else weights) / total
    return float(maxima.sum() if weights is None else (maxima * weights).sum())


def _make_zero_moments(shape: tuple[int, ...], diagonal: bool) -> Moments:
    n_components, n_columns = shape
    second = np.zeros(shape if diagonal else (*shape, n_columns))
    return Moments(np.zeros(n_components), np.zeros(shape), second)


def _add_tile(sums: Moments, z: np.ndarray, resp: np.ndarray) -> None:
    """Add the moments of the centred (K, D, m) tile `z` to `sums`. May overwrite `z`."""
    mass, first, second = sums
    mass += resp.sum(axis=1)
    if second.ndim == 2:
        first += _multiply_chunked(z, resp[:, None])[..., 0]
        second += _multiply_chunked(np.square(z, out=z), resp[:, None])[..., 0]
    elif z.shape[1] > _MAX_NARROW_COLUMNS and np.count_nonzero(nonzero := resp > 0) <= resp.size / 2:
        _add_nonzero_rows(sums, z, resp, np.flatnonzero(nonzero))
    else:
        scaled = np.empty_like(z, shape=(len(z), 1 + z.shape[1], z.shape[2]))
        np.multiply(z, np.sqrt(resp[:, None], out=scaled[:, :1]), out=scaled[:, 1:])
        _add_products(first, second, scaled)


def _add_nonzero_rows(sums: Moments, z: np.ndarray, resp: np.ndarray, nonzero: np.ndarray) -> None:
    """`nonzero` is the flat indices of the nonzero entries of `resp`."""
    n_components, n_columns, n_rows = z.shape
    scaled = np.empty((1 + n_columns, len(nonzero)), z.dtype)
    z.swapaxes(0, 1).reshape(n_columns, -1).take(nonzero, axis=1, out=scaled[1:], mode="clip")
    scaled[1:] *= np.sqrt(resp.take(nonzero), out=scaled[0])
    offsets = np.searchsorted(nonzero, np.arange(n_components + 1) * n_rows).tolist()
    for k, (start, stop) in enumerate(pairwise(offsets)):
        _add_products(sums.first[k], sums.second[k], scaled[:, start:stop])


def _add_products(first: np.ndarray, second: np.ndarray, scaled: np.ndarray) -> None:
    """`scaled` is (1, z) times the square roots of `resp`, which makes both sums one symmetric product."""
    products = _multiply_chunked(scaled, scaled)
    first += products[..., 0, 1:]
    second += products[..., 1:, 1:]


def _multiply_chunked(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """Return A Bᵀ for (..., p, m) and (..., q, m).

    A small result is summed over chunks of rows, which gives enough outputs for NumPy to release the GIL.
    """
    n_rows = A.shape[-1]
    if A[..., :1].size * B.shape[-2] > _MAX_GIL_OUTPUTS or n_rows <= _MAX_UNCHUNKED_ROWS:
        return _multiply_direct(A, B)
    aligned = n_rows - n_rows % _CHUNK_ROWS
    chunks = (M[..., :aligned].reshape(*M.shape[:-1], -1, _CHUNK_ROWS).swapaxes(-2, -3) for M in (A, B))
    return _multiply_direct(*chunks).sum(axis=-3) + _multiply_direct(A[..., aligned:], B[..., aligned:])


def _multiply_direct(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    is_contiguous = A.strides[-1] == B.strides[-1] == A.itemsize
    if min(A.shape[-2], B.shape[-2]) > _MAX_NARROW_COLUMNS or not is_contiguous:
        return A @ B.mT
    return np.vecdot(A[..., None, :], B[..., None, :, :])


def unwhiten_moments(sums: Moments, gaussians: Gaussians) -> Moments:
    if gaussians.diagonal:
        return Moments(sums.mass, sums.first / gaussians.whiteners, sums.second / gaussians.whiteners**2)
    inverse = invert_upper_triangular(gaussians.whiteners)
    first = np.einsum("kd,kde->ke", sums.first, inverse)
    return Moments(sums.mass, first, inverse.mT @ sums.second @ inverse)


def _compute_coefficients(gaussians: Gaussians, centre: np.ndarray) -> list[np.ndarray]:
    """Return the coefficients of 1, z and z² in the log densities, where z is the row minus `centre`."""
    offsets, precisions = gaussians.means - centre, gaussians.whiteners**2
    constants = gaussians.log_scales - (precisions * offsets**2).sum(axis=1) / 2
    coefficients = constants[:, None], precisions * offsets, -precisions / 2
    return [array.astype(centre.dtype) for array in coefficients]


def _evaluate_polynomial(
    coefficients: list[np.ndarray], z: np.ndarray, squares: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    logs = np.matmul(coefficients[1], z, out=out)
    logs += coefficients[2] @ squares
    logs += coefficients[0]
    return logs


def _run_polynomial_e_step(
    X: np.ndarray, gaussians: Gaussians, weights: np.ndarray | None, centre: np.ndarray
) -> tuple[Moments, float]:
    coefficients = _compute_coefficients(gaussians, centre)
    (mass, first, second), log_likelihood = _make_zero_moments(gaussians.means.shape, diagonal=True), 0.0
    for rows, z in iter_offset_tiles(X, centre):
        resp = _evaluate_polynomial(coefficients, z, squares := np.square(z))
        log_likelihood += _to_responsibilities(resp, None if weights is None else weights[rows])
        mass += resp.sum(axis=1)
        first += _multiply_chunked(resp, z)
        second += _multiply_chunked(resp, squares)
    return _shift_moments(Moments(mass, first, second), gaussians.means - centre), log_likelihood


def _run_tied_e_step(
    X: np.ndarray, gaussians: Gaussians, weights: np.ndarray | None, centre: np.ndarray
) -> tuple[Moments, float]:
    """Whiten each row once. Its squared norm is common to all components, so it cancels in `resp`."""
    offsets = (gaussians.means - centre) @ gaussians.whiteners[0]
    constants = (gaussians.log_scales - np.vecdot(offsets, offsets) / 2)[:, None]
    (mass, first, second), log_likelihood = _make_zero_moments(offsets.shape, diagonal=False), 0.0
    for rows, (z,) in iter_whitened_tiles(X, Gaussians(centre[None], gaussians.whiteners[:1], np.zeros(1))):
        resp = offsets @ z
        resp += constants
        log_likelihood += _to_responsibilities(resp, None if weights is None else weights[rows])
        mass += resp.sum(axis=1)
        first += _multiply_chunked(resp, z)
        if weights is not None:
            z *= np.sqrt(weights[rows])
        second[0] += _multiply_chunked(z, z)
    moments = unwhiten_moments(_shift_moments(Moments(mass, first, second), offsets), gaussians)
    return moments, log_likelihood - float(second[0].trace()) / 2
