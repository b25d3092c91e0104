"""Statistics of trailing windows, by sort-by-key bucketing in the back end's array namespace.

The window of an event at time t is [t − window, t), so simultaneous events do not count each other. Sums are
in fixed point: being exact, they do not depend on row order, on other entities or on later events.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from gpu_sampling.backends.array_utils import has_any_true
from gpu_sampling.backends.types import Array
from gpu_sampling.preprocessing.history.events import get_entity_keys
from gpu_sampling.preprocessing.history.spec import HistoryFeature, HistorySpec

_FIXED_POINT_ONE = 2.0**28
# A short history is padded with pseudo-events. A linear transform's variance is about 0.01 in the pool.
_PRIOR_EVENTS, _PRIOR_VARIANCE, _MIN_VARIANCE = 3, 0.0025, 1e-6
_NOVELTY_EVENTS = 10  # after this many events of an entity, its new pairs have half their full weight

type _Features = Iterator[HistoryFeature]


class WindowStatistics:
    """Computes the features of one entity column. Arrays have the events in (entity, time) order."""

    def __init__(self, xp: Any, spec: HistorySpec, events: np.ndarray, entity: str) -> None:
        self._xp, self._spec, self._events, self._entity = xp, spec, events, entity
        self._baseline, self._indices = spec.windows[-1], xp.arange(len(events))
        times = xp.ascontiguousarray(events["time"])
        self._order = xp.argsort(times)
        order, is_boundary = self._group_keys(self._get_keys(entity))
        self._order = self._order[order]
        # One clock serves all entities, since a gap beyond the longest window ends every window. It counts
        # microseconds, unless that window would have over 10^13 ticks or under 10^5.
        digits = math.ceil(math.log10(self._baseline))
        self._tick_rate, limit = 10.0 ** min(13 - digits, max(6, 6 - digits)), 1.001 * self._baseline
        gaps = xp.where(is_boundary, limit, xp.diff(times[self._order])).clip(None, limit)
        self._clock = self._accumulate(xp.rint(gaps * self._tick_rate))
        self._starts = dict[float, Array]()
        has_ties = has_any_true(xp.diff(self._clock) == 0)
        self._ends = self._find_starts(0) if has_ties else self._indices

    @np.errstate(all="ignore")
    def compute_features(self) -> tuple[Array, Array]:
        """Return the events' indices, and their (n_events, n_features) features."""
        spec, outputs = self._spec, list[Array]()
        for column, group in groupby(spec.features[spec.output_slices[self._entity]], lambda f: f.column):
            iterate = self._iter_pair_features if column else self._iter_rate_features
            iterate = self._iter_value_features if column in spec.value_columns else iterate
            outputs += (feature.astype(np.float32, copy=False) for feature in iterate(column, group))
        return self._order, self._xp.stack(outputs).T

    def _iter_rate_features(self, column: str, features: _Features) -> Iterator[Array]:
        xp, clock, baseline = self._xp, self._clock, self._baseline
        for statistic, _, _, window in features:
            counts = self._count_events(window)
            if statistic == "gap":
                yield self._log(
                    xp.where(counts > 0, (clock - clock[self._ends - 1]) / self._tick_rate, baseline)
                )
            elif statistic == "count":
                yield self._log(counts + 1)
            else:
                elapsed = xp.maximum((clock - clock[self._find_starts(baseline)]) / self._tick_rate, window)
                yield self._log((counts + 1) / (self._count_events(baseline) * window / elapsed + 1))

    def _iter_pair_features(self, column: str, features: _Features) -> Iterator[Array]:
        xp, keys = self._xp, self._get_keys(column)
        order, is_boundary = self._group_keys(keys)
        groups = self._accumulate(is_boundary) << 32

        def count_preceding(indices: Array) -> Array:
            """Count the events that are in an earlier group of `keys`, or before `indices` in the same."""
            counts = xp.empty_like(order)
            counts[order] = self._search_sorted(groups | order, groups | indices[order])
            return counts

        n_events, first = (
            self._count_events(self._baseline),
            count_preceding(self._find_starts(self._baseline)),
        )
        for statistic, _, _, window in features:
            if (
                statistic == "frequency"
            ):  # without the recent events, or a new category would soon be frequent
                starts = self._find_starts(window)
                shares = (count_preceding(starts) - first + 1) / (n_events - (self._ends - starts) + 1)
                yield xp.where(keys != 0, self._log(shares), np.nan)
            elif statistic == "pair count":  # it precedes "new pairs"
                n_pairs = count_preceding(self._ends) - first
                novelty = ((keys != 0) & (n_pairs == 0)) * n_events / (n_events + _NOVELTY_EVENTS)
                sum_novelty = self._make_window_sum(novelty)
                yield xp.where(keys != 0, self._log(n_pairs + 1), np.nan)
            else:
                yield (sum_novelty(window) + novelty) / (self._count_events(window) + _PRIOR_EVENTS)

    def _iter_value_features(self, column: str, features: _Features) -> Iterator[Array]:
        xp, j = self._xp, self._spec.value_columns.index(column)
        transform = self._spec.transforms[j]
        values = transform.transform_values(
            xp.ascontiguousarray(self._events["values"][:, j])[self._order], xp
        )
        if transform.category:
            slots = self._get_keys(transform.category) % len(transform.effects)
            values -= xp.asarray(transform.effects)[slots.astype(np.int64)]
        is_present = values == values
        terms = is_present, (filled := xp.where(is_present, values, 0)), filled * filled
        window_sums = list(map(self._make_window_sum, terms))
        sum_terms = cache(lambda window: [window_sum(window) for window_sum in window_sums])

        @cache
        def compute_moments(window: float) -> tuple[Array, Array]:
            """Return the mean and the variance of the window and the event itself."""
            count, total, squares = (
                total + term for total, term in zip(sum_terms(window), terms, strict=True)
            )
            return (mean := total / count), squares / count - mean * mean

        count, total, squares = sum_terms(self._baseline)
        usual_mean, unit = xp.where(count > 0, total / count, values), 1
        if transform.origin:
            deviations = squares - total * xp.where(count > 0, usual_mean, 0)
            unit = xp.sqrt(
                (deviations + _PRIOR_EVENTS * _PRIOR_VARIANCE) / (count + _PRIOR_EVENTS) + _MIN_VARIANCE
            )
        for statistic, _, _, window in features:
            if statistic == "spread":
                recent, usual = (compute_moments(w)[1] for w in (window, self._baseline))
                floor = _MIN_VARIANCE + usual / 100
                yield self._log((recent + floor) / (usual + floor)) / 2
            else:
                mean = values if statistic == "deviation" else compute_moments(window)[0]
                yield mean if statistic == "mean" else (mean - usual_mean) / unit

    def _get_keys(self, column: str) -> Array:
        return self._xp.ascontiguousarray(get_entity_keys(self._events, self._spec, column))[self._order]

    def _group_keys(self, keys: Array) -> tuple[Array, Array]:
        """Return a stable order that groups equal hashes, and a mask of the boundaries between groups.

        Sorting with the index in the low bits is four times faster than argsort, which resolves collisions.
        """
        xp, bits = self._xp, len(keys).bit_length()
        codes = xp.sort(keys.view(np.int64) >> bits << bits | self._indices)
        order = codes & (1 << bits) - 1
        is_boundary = xp.diff(keys[order]) != 0
        if has_any_true(is_boundary & (xp.diff(codes >> bits) == 0)):
            order = xp.argsort(keys, kind="stable")
            is_boundary = xp.diff(keys[order]) != 0
        return order, is_boundary

    def _search_sorted(self, values: Array, queries: Array) -> Array:
        """`searchsorted` for ascending `queries`, as a merge, which takes half the time on a CPU."""
        merged = self._xp.sort(self._xp.concatenate([2 * queries, 2 * values + 1]), kind="stable")
        return self._xp.flatnonzero(merged & 1 == 0) - self._indices

    def _find_starts(self, window: float) -> Array:
        if window not in self._starts:
            self._starts[window] = self._search_sorted(
                self._clock, self._clock - round(window * self._tick_rate)
            )
        return self._starts[window]

    def _count_events(self, window: float) -> Array:
        return self._ends - self._find_starts(window)

    def _make_window_sum(self, values: Array) -> Callable[[float], Array]:
        """The prefix sums may wrap around, which leaves their differences exact."""
        sums = self._accumulate(values * _FIXED_POINT_ONE)
        totals = sums[self._ends]
        return lambda window: (totals - sums[self._find_starts(window)]) * (1 / _FIXED_POINT_ONE)

    def _accumulate(self, values: Array) -> Array:
        """Return 0, then the cumulative sums of the truncated `values`."""
        sums = self._xp.zeros(len(values) + 1, np.int64)
        self._xp.cumsum(values.astype(np.int64), out=sums[1:])
        return sums

    def _log(self, values: Array) -> Array:
        return self._xp.log(values.astype(np.float32))
