"""Robust scaling with softsign: columns with any units, tails and missing values get one bounded scale."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from gpu_sampling.backends import Backend, cpu
from gpu_sampling.backends.cpu.lattice import compute_signed_log
from gpu_sampling.backends.types import N_LOG_PARAMETERS, SOFTSIGN_LIMIT, Array, SoftsignScaling
from gpu_sampling.execution import Pool
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.utils.randomness import subsample_rows
from gpu_sampling.utils.serialization import StateDict, read_finite_array

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

# A value this many robust deviations from the median maps to half the bound. Normal columns stay nearly
# linear, while an outlier counts for at most this many deviations.
_KNEE = 12.0

# A missing value, or any change in a column that looked constant, counts for about two deviations.
_INDICATOR_GAIN = 2 / _KNEE

# The robust deviation is the median absolute deviation, but at least a quarter of the 90th percentile.
# Otherwise a concentrated majority, such as an idle machine's readings, would saturate all other rows.
_TAIL_QUANTILE, _TAIL_DEVIATIONS = 0.9, 4

# A few repeated extremes, this many times the other values' spread from them, are missing-value sentinels.
_SENTINEL_DISTANCE = 3.0
_MAX_SENTINELS_PER_END, _MIN_SENTINEL_COUNT, _MIN_SENTINEL_CARDINALITY = 3, 3, 12

_NO_LIMITS = np.array([[-SOFTSIGN_LIMIT], [SOFTSIGN_LIMIT]])

# A heavy tail decays, and may be the signal. A column has outliers if more values lie beyond _OUTLIER_Z
# than between the two. Both are in units of _KNEE; _TAIL_Z is 12 standard deviations of a normal column.
_TAIL_Z, _OUTLIER_Z, _MIN_OUTLIERS = 1.5, 6.0, 3

# A column is skewed if, at each of these quantiles, one tail is longer than the other by the ratio.
# A single test would mistake a cluster beside a symmetric column for a tail.
_SKEW_QUANTILES, _SKEW_RATIOS = np.array([0.1, 0.25]), np.array([1.4, 1.15])
_SKEW_NOISE = 4.0  # divided by sqrt(n_values): the sampling error allowed in the ratios' logarithms
_MIN_SKEWED_CARDINALITY = 12  # fewer distinct values are ordinal, with no low end to resolve
_EDGE_VALUES = 4  # the spacing of this many lowest values estimates the distance to the lower bound
_LINEAR_POWER = 1.5  # the linear term has the weight (short tail / long tail) to this power
_INTERDECILE_RANGE = 3.8 / _KNEE  # of a scaled normal column

_VECTOR_COLUMNS = 8  # a vector contributes as much to distances as about this many columns
_PROJECTION_GAIN = 0.1  # beside other columns, a dense projection would be mostly noise

_MAX_REFERENCE_ROWS, _MIN_REFERENCE_ROWS, _REFERENCE_VALUES = 8192, 1024, 1 << 22


def select_reference_rows(pool: Pool) -> np.ndarray:
    """Return the indices of the bounded uniform subsample on which scalers and grids are fitted.

    It takes no seed: a grid is a property of the pool, and the seed affects only the draw.
    """
    size = min(_MAX_REFERENCE_ROWS, max(_MIN_REFERENCE_ROWS, _REFERENCE_VALUES // pool.n_columns))
    return subsample_rows(pool.n_rows, size, 0, "reference")


@dataclass(frozen=True)
class RobustScaler:
    parameters: SoftsignScaling  # float64

    @classmethod
    def fit(cls, batch: FeatureBatch) -> RobustScaler:
        rows, is_projection = batch.dense, batch.projection_mask
        # Infinities carry no information about the scale. NaN sorts last.
        columns = np.sort(np.where(np.isinf(rows), np.nan, rows).T.copy(), axis=1).astype(np.float64)
        with np.errstate(all="ignore"):
            bounds = _find_sentinel_bounds(columns)
            if np.isfinite(bounds).any():
                is_sentinel = (columns < bounds[0, :, None]) | (columns > bounds[1, :, None])
                columns = np.sort(np.where(is_sentinel, np.nan, columns), axis=1)
            centre = np.nan_to_num(_get_quantiles(columns, 0.5))
            deviations = _compute_robust_deviations(columns, centre)
            scale = np.where(np.isnan(deviations), 2.0**60, (1 / _KNEE / deviations).clip(1e-308, 1e308))
            limits = ((bounds - centre) * scale).clip(-SOFTSIGN_LIMIT / 2, SOFTSIGN_LIMIT / 2)
            logs = np.array(list(map(_fit_log_transform, columns, centre))).T
        limits = np.where(np.isinf(bounds), _NO_LIMITS, limits)
        gains = np.where(np.isnan(deviations), _INDICATOR_GAIN, 1)
        indicator_gains = np.full(len(centre), _INDICATOR_GAIN)
        for vector in [group.coordinates for group in batch.column_groups] + batch.embedding_columns:
            centre[vector], scale[vector], gains[vector] = _fit_vector_scale(rows[:, vector])
            limits[:, vector], logs[:, vector] = _NO_LIMITS, 0
            indicator_gains[vector] = _INDICATOR_GAIN / len(centre[vector]) ** 0.5
        if not is_projection.all():
            gains[is_projection] *= _PROJECTION_GAIN
            indicator_gains[is_projection] *= _PROJECTION_GAIN
        indicators = _select_indicators(np.isnan(rows).any(axis=0), limits, gains, indicator_gains)
        return cls(SoftsignScaling(centre, scale, *indicators, logs))

    def mask_outliers(self, rows: np.ndarray) -> RobustScaler:
        """Return the scaler for exploration, which treats outliers like those in `rows` as missing values.

        Scattered errors would otherwise be the farthest rows of all. Through its indicator, such a column
        still gets a fraction of the queries. The detector keeps the outliers, which may be the signal.
        """
        scaling, n_columns = self.parameters, rows.shape[1]
        limits = np.tile(_NO_LIMITS, n_columns)
        limits[:, scaling.missing_columns] = scaling.sentinel_limits
        linear = RobustScaler(replace(scaling, log_parameters=np.zeros_like(scaling.log_parameters)))
        magnitudes = np.abs(linear.transform(rows, cpu)[:, :n_columns])
        n_tail, n_outliers = ((magnitudes > z / (1 + z)).sum(axis=0) for z in (_TAIL_Z, _OUTLIER_Z))
        has_outliers = n_outliers >= np.maximum(n_tail - n_outliers, _MIN_OUTLIERS)
        limits[:, has_outliers] = limits[:, has_outliers].clip(-_TAIL_Z, _TAIL_Z)
        indicator_gains = np.full(n_columns, _INDICATOR_GAIN)
        indicator_gains[scaling.missing_columns] = scaling.gains[n_columns:]
        has_missing = np.isin(np.arange(n_columns), scaling.missing_columns)
        indicators = _select_indicators(has_missing, limits, scaling.gains[:n_columns], indicator_gains)
        masked = SoftsignScaling(scaling.centre, scaling.scale, *indicators, scaling.log_parameters)
        return RobustScaler(masked)

    def to_dict(self) -> StateDict:
        return {
            "centre": self.parameters.centre,
            "scale": self.parameters.scale,
            "gap_columns": self.parameters.missing_columns,
            "limits": self.parameters.sentinel_limits,
            "gains": self.parameters.gains,
            "logs": self.parameters.log_parameters,
        }

    @classmethod
    def from_dict(cls, state: StateDict) -> RobustScaler:
        n_columns, n_indicators = len(state["centre"]), len(state["gap_columns"])
        centre, scale = (read_finite_array(state, key, (n_columns,)) for key in ("centre", "scale"))
        missing_columns = np.intersect1d(state["gap_columns"], np.arange(n_columns)).astype(np.int32)
        if n_columns == 0 or scale.min() <= 0 or not np.array_equal(missing_columns, state["gap_columns"]):
            raise ValueError(f"'scale' must be positive, and 'gap_columns' ascending and below {n_columns}")
        limits = read_finite_array(state, "limits", (2, n_indicators)).astype(np.float32)
        gains = read_finite_array(state, "gains", (n_columns + n_indicators,)).astype(np.float32)
        logs = read_finite_array(state, "logs", (N_LOG_PARAMETERS, n_columns))
        return cls(SoftsignScaling(centre, scale, missing_columns, limits, gains, logs))

    @property
    def source_columns(self) -> np.ndarray:
        """The input column of each feature. The last features are missing-value indicators."""
        return np.append(np.arange(len(self.parameters.centre)), self.parameters.missing_columns)

    def apply_weights(self, weights: np.ndarray | float) -> RobustScaler:
        """Return the scaler whose features are this one's multiplied by `weights`."""
        gains = (self.parameters.gains * weights).astype(np.float32)
        return RobustScaler(replace(self.parameters, gains=gains))

    def expand_columns(self, indices: np.ndarray, width: int) -> RobustScaler:
        """Return a scaler of `width` columns with this one's at `indices`. The others copy a neighbour's."""
        state, sources = self.to_dict(), np.searchsorted(indices, np.arange(width)).clip(max=len(indices) - 1)
        state |= {key: state[key][..., sources] for key in ("centre", "scale", "logs")}
        gains = np.append(state["gains"][sources], state["gains"][len(indices) :])
        return self.from_dict(state | {"gap_columns": indices[state["gap_columns"]], "gains": gains})

    def transform(self, X: Array, backend: Backend) -> Array:
        return backend.scale_features(X, self.get_parameters(X))

    def build_onnx(self, X: Tensor) -> Tensor:
        """Add `transform` to an ONNX graph, bit for bit: a tree's threshold may be a training row's value."""
        scaling, n_columns = self.get_parameters(X), len(self.parameters.centre)
        X = X.astype(scaling.centre.dtype)
        z = ((X - scaling.centre) * scaling.scale).astype(np.float32)
        is_missing, indicators = np.isnan(z), []
        z = z.clip(-SOFTSIGN_LIMIT, SOFTSIGN_LIMIT)
        if len(columns := scaling.missing_columns):
            signs = -is_missing.astype(np.float32)
            if (scaling.sentinel_limits != _NO_LIMITS).any():
                limits = np.tile(_NO_LIMITS, n_columns)
                limits[:, columns] = scaling.sentinel_limits
                is_sentinel = (z < limits[0]) | (z > limits[1])
                signs, is_missing = signs.replace_where(is_sentinel, 1), is_missing | is_sentinel
            indicators = [signs.take_columns(columns)]
        if (is_skewed := scaling.log_parameters.any(axis=0)).any():
            origin, log_scale, slope, offset, _ = scaling.log_parameters[:, is_skewed]
            t = ((X.take_columns(np.flatnonzero(is_skewed)) - origin) * log_scale).astype(np.float32)
            # `compute_signed_log` without a bit cast. It is continuous where the exponent steps.
            u = (abs(t) + 1).astype(np.float64).clip(1, 2.0**128)
            exponent = np.floor(np.log(u) / np.log(2))
            bits = (u / 2.0**exponent + (exponent - 1)).astype(np.float32)  # divided by 2^23
            logs = (t.apply("Sign") * bits * (slope * 2**23) - offset).apply("Pad", [0, 1, 0, 0])
            z = z * (1 - scaling.log_parameters[4]) + logs.take_columns(is_skewed.cumsum() * is_skewed)
        z = z.replace_where(is_missing, 0)
        return (z / (abs(z) + 1)).append_columns(*indicators) * scaling.gains

    def get_parameters(self, X: Array) -> SoftsignScaling:
        return self._float32_parameters if X.dtype == np.float32 else self.parameters

    @cached_property
    def _float32_parameters(self) -> SoftsignScaling:
        """They stay float64 if rounding would shift a centre or an origin, or put a scale out of range."""
        exact = self.parameters
        origin, log_scale = exact.log_parameters[:2]
        with np.errstate(over="ignore", invalid="ignore"):
            centre, scale = exact.centre.astype(np.float32), exact.scale.astype(np.float32)
            logs = exact.log_parameters.astype(np.float32)
            is_safe = (np.abs(centre - exact.centre) * exact.scale < 1e-6) & (scale > 1e-30) & (scale < 1e30)
            is_safe &= (np.abs(logs[0] - origin) * log_scale < 1e-3) & (logs[1] < 1e30)
            is_safe &= (logs[1] > 1e-30) | (log_scale == 0)
        return replace(exact, centre=centre, scale=scale, log_parameters=logs) if is_safe.all() else exact


def _select_indicators(
    has_missing: np.ndarray, limits: np.ndarray, gains: np.ndarray, indicator_gains: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `missing_columns`, `sentinel_limits` and `gains`, from arguments that cover all columns."""
    columns = np.flatnonzero(has_missing | (limits != _NO_LIMITS).any(axis=0)).astype(np.int32)
    gains = np.append(gains, indicator_gains[columns]).astype(np.float32)
    return columns, limits[:, columns].astype(np.float32), gains


def _fit_vector_scale(rows: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return a centre, and one scale and gain for all coordinates, which preserves distances and angles."""
    finite = rows[np.isfinite(rows).all(axis=1)].astype(np.float64)
    centre = np.median(finite, axis=0) if len(finite) else np.zeros(rows.shape[1])
    distances = np.linalg.norm(finite - centre, axis=1)
    deviation = np.median(distances[distances > 0]) if distances.any() else 1.0
    return centre, 1 / _KNEE / deviation, min(rows.shape[1], _VECTOR_COLUMNS) ** 0.5


def _fit_log_transform(column: np.ndarray, centre: float) -> np.ndarray:
    """Return the `SoftsignScaling.log_parameters` of a sorted column; zeros unless it is skewed.

    Amounts, sizes and durations concentrate at a bound, where a linear scale cannot separate values that
    differ a hundredfold. The logarithm of the distance from that bound can. Its weight grows with the skew;
    the linear term has the remaining weight, and preserves the long tail.
    """
    identity, column = np.zeros(N_LOG_PARAMETERS), column[: np.searchsorted(column, np.nan)]
    if np.count_nonzero(np.diff(column)) < _MIN_SKEWED_CARDINALITY:
        return identity
    ranks = (_SKEW_QUANTILES * len(column)).astype(np.intp)
    below, above = centre - column[ranks], column[-1 - ranks] - centre
    sign = 1 if above[0] > below[0] else -1
    column, centre = sign * column[::sign], sign * centre  # the long tail is the upper one from here on
    short, long = (below, above)[::sign]
    if not long[0] or (long < short * _SKEW_RATIOS * np.exp(_SKEW_NOISE / len(column) ** 0.5)).any():
        return identity
    origin = _estimate_log_origin(column, centre - short[0], short[0] * (short[0] / (long[0] - short[0])))
    distances = column[column > origin] - origin
    if np.count_nonzero(np.diff(distances)) < _MIN_SKEWED_CARDINALITY:
        return identity
    low, median, high = distances[(np.array([0.1, 0.5, 0.9]) * len(distances)).astype(np.intp)]
    if median - low >= high - median:
        return identity
    log_weight = 1 - ((median - low) / (high - median)) ** _LINEAR_POWER
    # To pass through the origin, the transform becomes linear below the nearest values, by half their
    # logarithmic distance from the median.
    nearest = distances[_EDGE_VALUES - 1]
    log_scale = np.sqrt(median / nearest) / nearest
    points = (np.array([low, high, centre - origin]) * log_scale).astype(np.float32)
    log_low, log_high, log_centre = compute_signed_log(points, np.empty_like(points))
    slope = np.float32(log_weight * _INTERDECILE_RANGE) / (log_high - log_low)
    parameters = np.array([sign * origin, log_scale, slope, sign * slope * log_centre, log_weight])
    return parameters if np.isfinite(parameters).all() else identity


def _estimate_log_origin(column: np.ndarray, low: float, margin: float) -> float:
    """Return the lower bound of a sorted column. For a lognormal it would be `margin` below `low`."""
    fence = low - 2 * margin
    inliers = column[column >= fence]
    bound = 2 * inliers[0] - inliers[_EDGE_VALUES]
    # Prefer zero wherever it is plausible, even if outliers such as refunds lie below it.
    is_zero_plausible = fence <= 0 <= low if column[0] < fence else bound <= 0 <= column[0]
    return 0.0 if is_zero_plausible else bound


def _compute_robust_deviations(columns: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Zero deviations are ignored, so that a mostly constant column has a scale. NaN if all are zero."""
    deviations = np.abs(columns - centre[:, None])
    deviations[deviations == 0] = np.nan
    deviations.sort(axis=1)
    tail_deviations = _get_quantiles(deviations, _TAIL_QUANTILE) / _TAIL_DEVIATIONS
    return np.maximum(_get_quantiles(deviations, 0.5), tail_deviations)


def _get_quantiles(columns: np.ndarray, quantile: float) -> np.ndarray:
    """Return the lower quantile of each sorted column, ignoring NaN; NaN if it has no other value."""
    counts = columns.shape[1] - np.isnan(columns).sum(axis=1)
    return columns[np.arange(len(columns)), (quantile * (counts - 1)).astype(np.intp)]


def _find_sentinel_bounds(columns: np.ndarray) -> np.ndarray:
    """Return (2, D) bounds outside which values, such as −9999, are sentinels. Infinite if there are none."""
    bounds = np.outer([-np.inf, np.inf], np.ones(len(columns)))
    is_repeat = columns[:, 1:] == columns[:, :-1]
    for j in np.flatnonzero(is_repeat.sum(axis=1) >= _MIN_SENTINEL_COUNT - 1):
        column = columns[j]
        distinct = column[np.append(True, ~is_repeat[j]) & ~np.isnan(column)]
        if len(distinct) >= _MIN_SENTINEL_CARDINALITY:
            # Among distinct values a sentinel counts once, however frequent it is.
            spread = 2 * (distinct[-len(distinct) // 6 - 1] - distinct[len(distinct) // 6])
            bounds[0, j] = _find_lower_bound(column, distinct, spread)
            bounds[1, j] = -_find_lower_bound(-column, -distinct[::-1], spread)
    return bounds


def _find_lower_bound(column: np.ndarray, distinct: np.ndarray, spread: float) -> float:
    for count in range(_MAX_SENTINELS_PER_END, 0, -1):
        sentinel, distance = distinct[count - 1], distinct[count] - distinct[count - 1]
        if distance > _SENTINEL_DISTANCE * spread and (column == sentinel).sum() >= _MIN_SENTINEL_COUNT:
            return sentinel + distance / 100
    return -np.inf
