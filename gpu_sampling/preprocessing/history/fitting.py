"""Fitting a `HistorySpec`: the windows are chosen from the event rate, and the features from the columns."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest

import numpy as np

from gpu_sampling.backends.hashing import compute_splitmix64
from gpu_sampling.io.arrow import to_string_array
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.column_names import require_columns
from gpu_sampling.io.options import ReadOptions, to_name_tuple
from gpu_sampling.io.table import Span, Table
from gpu_sampling.io.time_format import EPOCH_RANGES, MINUTE, parse_durations
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.column_profile import ColumnProfile
from gpu_sampling.preprocessing.column_samples import sample_head_rows, sample_uniform_rows
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder
from gpu_sampling.preprocessing.encoders.duration import DurationEncoder
from gpu_sampling.preprocessing.encoders.number import NumberEncoder
from gpu_sampling.preprocessing.encoders.timestamp import TimestampEncoder
from gpu_sampling.preprocessing.history.events import EventReader, get_entity_keys
from gpu_sampling.preprocessing.history.spec import HistoryFeature, HistorySpec, ValueTransform
from gpu_sampling.utils.errors import InputError, Option

MAX_FEATURES = 64

_SAMPLE_EVENTS, _SAMPLE_BYTES = 1 << 16, 1 << 24
_IRREGULAR_WINDOWS, _REGULAR_WINDOWS = (0.08, 2, 14, 120), (20, 900)  # in gaps between an entity's events
_MAX_LAG, _MIN_Z_SCORE = 8, 4  # of the test for dependence on an entity's earlier events
_FEW_COLUMNS = 3  # up to this many value columns get features without that test
_EFFECT_SLOTS, _EFFECT_PRIOR_EVENTS, _MIN_EFFECT_VARIANCE = 127, 100, 0.02

type _Samples = dict[str | None, np.ndarray]  # events by entity column; None is a uniform sample


def fit_history(
    table: Table,
    encoding: TableEncoding,
    entity_columns: str | Sequence[str] | None,
    time_column: str,
    windows: str | Sequence[str | float] | None = None,
    options: ReadOptions | None = None,
) -> HistorySpec:
    """The numbers and categories among the features of `encoding` may get history features."""
    options = options or ReadOptions()
    indices = require_columns(to_name_tuple(entity_columns), table.names, Option("entity_columns"))
    entities = tuple(dict.fromkeys(table.names[j] for j in indices))
    clock = _fit_time_encoder(table, encoding, time_column, options)
    if clock.name in entities:
        raise InputError(f"The time column {clock.name!r} cannot be in ", Option("entity_columns"), ".")
    others = [column for column in encoding.features if column.name not in (clock.name, *entities)]
    categories = tuple(column.name for column in others if column.column_type == "category")
    spec = HistorySpec(entities, categories, (clock, *(column for column in others if column.is_scalar)))
    reader = EventReader(spec, table, options)
    samples = table.reduce_spans(partial(_sample_span, spec, reader), partial(_merge_samples, spec))
    samples = _merge_samples(spec, [samples], is_final=True)
    if len(times := samples[None]["time"]):  # a placeholder such as 1970-01-01 would stretch the windows
        low, high = np.quantile(times, (0.03, 0.97))
        margin = 2 * (high - low) or np.inf
        samples = {key: events[abs(events["time"] - low) <= margin] for key, events in samples.items()}
    series = [_EntitySample(spec, entity, samples[entity]) for entity in entities or ("",)]
    uniform, sparsest = samples[None], max(series, key=lambda sample: sample.gap)
    lengths = sparsest.choose_windows() if windows is None else _parse_windows(windows, clock)
    transforms = tuple(map(sparsest.fit_transform, range(len(spec.value_columns)), uniform["values"].T))
    spec = replace(spec, transforms=transforms, windows=tuple(np.unique(lengths).tolist()))
    max_count = max(MAX_FEATURES // len(series), 1)
    features = tuple(feature for sample in series for feature in sample.select_features(spec, max_count))
    used = {feature.column for feature in features}
    values = [j for j, name in enumerate(spec.value_columns) if name in used]
    used |= {transforms[j].category for j in values}
    return HistorySpec(
        entities,
        tuple(name for name in categories if name in used),
        (clock, *(spec.encoders[1 + j] for j in values)),
        tuple(transforms[j] for j in values),
        spec.windows,
        features,
        float(uniform["time"].min()),
        windows is not None,
    )


def _fit_time_encoder(
    table: Table, encoding: TableEncoding, name: str, options: ReadOptions
) -> ColumnEncoder:
    (j,) = require_columns([name], table.names, Option("time_column"))
    sample = sample_uniform_rows(table, sample_head_rows(table, [j]))[j]
    profile = ColumnProfile(name := table.names[j], *sample, has_header=True)
    encoder, numbers = next(column for column in encoding.columns if column.name == name), profile.numbers
    is_epoch = len(numbers) and any(low <= np.median(numbers) <= high for low, high in EPOCH_RANGES)
    if not isinstance(encoder, TimestampEncoder | DurationEncoder):
        if is_epoch or TimestampEncoder.is_applicable(profile):
            encoder = TimestampEncoder.fit(profile).adapt_to_format(profile, options)
        elif len(numbers):
            encoder = NumberEncoder.fit(profile)
        else:
            raise InputError(Option("time_column"), f" must hold dates, times or numbers; got {name!r}.")
    if isinstance(encoder, TimestampEncoder):  # with an output, so that it adapts to each table's format
        return TimestampEncoder(name, True, date_order=encoder.date_order, time_zone=encoder.time_zone)
    return encoder


def _parse_windows(windows: str | Sequence[str | float], clock: ColumnEncoder) -> np.ndarray:
    texts = windows.split(",") if isinstance(windows, str) else list(map(str, np.ravel(windows))) or [""]
    if is_number := isinstance(clock, NumberEncoder):
        lengths = CellFormat().parse_numbers(to_string_array(texts))[0]
    else:
        lengths = parse_durations(to_string_array(texts), CellFormat(), MINUTE)[0]
    if not (np.isfinite(lengths).all() and lengths.min() > 0):
        expected = f"numbers in the unit of {clock.name!r}" if is_number else "durations such as 1h,1d,30d"
        raise InputError(Option("windows"), f" must be positive {expected}; got {windows!r}.")
    return lengths


def _sample_span(spec: HistorySpec, reader: EventReader, span: Span) -> _Samples:
    names = [None, *(spec.entity_columns or ("",))]
    return _merge_samples(spec, (dict.fromkeys(names, events) for events in reader.iter_events(span)))


def _merge_samples(spec: HistorySpec, samples: Iterable[_Samples], is_final: bool = False) -> _Samples:
    """Keep the first events in (hash, time) order, which are those of a random sample of entities.

    Until `is_final`, they may be unsorted, and up to twice as many.
    """
    merged: _Samples = {}
    for entity, events in chain.from_iterable(sample.items() for sample in samples):
        events = np.concatenate([merged[entity], events]) if entity in merged else events
        size = min(_SAMPLE_EVENTS, _SAMPLE_BYTES // events.itemsize)
        if entity is None:
            keys = compute_splitmix64(0, events["row"])
        else:
            keys = get_entity_keys(events, spec, entity)
        rows = np.flatnonzero(keys)
        if len(rows) > size:
            rows = rows[keys[rows] <= np.partition(keys[rows], size)[size]]
        if is_final or len(rows) > 2 * size:
            rows = rows[np.lexsort((events["time"][rows], keys[rows]))[:size]]
        merged[entity] = events.take(rows)
    return merged


class _EntitySample:
    """The events of some entities of one column, in (entity, time) order."""

    def __init__(self, spec: HistorySpec, entity: str, events: np.ndarray) -> None:
        self._spec, self._entity, self._events = spec, entity, events
        self._keys = get_entity_keys(events, spec, entity)
        gaps = np.diff(events["time"])[self._keys[1:] == self._keys[:-1]]
        if not gaps.any():
            subject = f"No value of {entity!r} occurs" if entity else "No rows are"
            problem = f"{subject} at two different times in {spec.time_column!r}. Check "
            raise InputError(problem, Option("entity_columns"), " and ", Option("time_column"), ".")
        low, median, high = np.quantile(gaps, (0.25, 0.5, 0.75))
        self._is_regular, self._min_gap = high < 1.5 * low, gaps[gaps > 0].min()
        self.gap = median if self._is_regular else gaps[gaps > 0].mean()

    def choose_windows(self) -> list[float]:
        """The longest is at most a few times the longest history. Each is rounded to one digit."""
        multiples = np.array(_REGULAR_WINDOWS if self._is_regular else _IRREGULAR_WINDOWS)
        times = self._events["time"]
        duration = (times - times[np.searchsorted(self._keys, self._keys)]).max()
        lengths = multiples * min(self.gap, 3 * duration / multiples[-1])
        windows = []
        for length in lengths.clip(min=3 * self.gap if self._is_regular else self._min_gap):
            unit = next((unit for unit in self._spec.time_units.values() if length > 0.7 * unit), 0)
            windows.append(unit * max(float(f"{length / unit:.1g}"), 1) if unit else float(f"{length:.1g}"))
        return windows

    def fit_transform(self, j: int, values: np.ndarray) -> ValueTransform:
        """`values` is a uniform sample of value column j. Those that span a wide range get a logarithm."""
        values = values[np.isfinite(values)]
        low, high = np.quantile(abs(values[values != 0]), (0.1, 0.9)) if values.any() else (1, 1)
        if high <= 3 * low or np.mean(values < 0) > 0.1:
            first, median, last = np.quantile(values, (0.1, 0.5, 0.9)) if len(values) else (0, 0, 0)
            scale = float(f"{4 * (last - first or high):.2g}")
            return ValueTransform(round(float(median) / scale, 1) * scale or scale / 10, scale)
        best = ValueTransform(0.0, float(f"{low / 4:.2g}"))
        # Differences between an entity's consecutive values cancel its own level.
        steps = np.diff(best.transform_values(self._events["values"][:, j]))
        is_valid = (self._keys[1:] == self._keys[:-1]) & ~np.isnan(steps)
        steps, best_variance = steps[is_valid], _MIN_EFFECT_VARIANCE * np.square(steps[is_valid]).sum()
        for name in self._spec.category_columns:
            keys = get_entity_keys(self._events, self._spec, name)
            slots = (keys[1:][is_valid] % _EFFECT_SLOTS).astype(int)
            totals, counts = (np.bincount(slots, weights, _EFFECT_SLOTS) for weights in (steps, None))
            effects = (totals / (counts + _EFFECT_PRIOR_EVENTS)).round(2)
            if (variance := np.square(effects[slots]).sum()) > best_variance:
                best, best_variance = best._replace(category=name, effects=(*effects.tolist(),)), variance
        return best

    def select_features(self, spec: HistorySpec, max_count: int) -> list[HistoryFeature]:
        """Only a column that depends on the entity's past gets features. The most dependent go first."""
        baseline, recent = spec.windows[-1], spec.windows[:-1] or spec.windows
        short, longer = recent[:2], recent[-1]
        candidates: dict[str, tuple[float, list[tuple[str, float]]]] = {}
        for j, name in enumerate(spec.value_columns):
            values = spec.transforms[j].transform_values(self._events["values"][:, j])
            score = max(map(self._test_dependence, (values, abs(values))))
            names = ("shift", "spread", "mean") if self._is_regular else ("shift", "spread")
            statistics = [(s, w) for s in names for w in (recent if self._is_regular else [longer])]
            statistics.insert(1 if self._is_regular else 0, ("deviation", baseline))
            is_used = score > _MIN_Z_SCORE or len(spec.value_columns) <= _FEW_COLUMNS
            candidates[name] = score, statistics if is_used else []
        for name in (name for name in spec.key_columns if name != self._entity):
            score = self._test_dependence(get_entity_keys(self._events, spec, name) / 2**64)
            if name in spec.entity_columns:
                statistics = [("pair count", baseline)]
                statistics += [("new pairs", window) for window in short if score > _MIN_Z_SCORE]
            else:
                excluded_window = short[-1] if short[-1] < baseline else 0.0
                statistics = [("frequency", excluded_window)] if score > _MIN_Z_SCORE else []
            candidates[name] = score, statistics
        rates = [] if self._is_regular else [*(("count", w) for w in short), ("rate", short[-1])]
        features = [HistoryFeature(s, self._entity, "", w) for s, w in [("gap", baseline), *rates]]
        ranked = sorted(candidates, key=lambda name: -candidates[name][0])
        by_column = ([HistoryFeature(s, self._entity, c, w) for s, w in candidates[c][1]] for c in ranked)
        features += filter(None, chain.from_iterable(zip_longest(*by_column)))
        return sorted(features[:max_count], key=lambda feature: ["", *candidates].index(feature.column))

    def _test_dependence(self, values: np.ndarray) -> float:
        """Return the z-score of the autocovariance within entities, summed over the first lags."""
        is_present = ~np.isnan(values)
        keys, values = self._keys[is_present], values[is_present]
        values = values - values.sum() / max(len(values), 1)
        lags = range(1, _MAX_LAG + 1)
        products = np.concatenate([(values[k:] * values[:-k])[keys[k:] == keys[:-k]] for k in lags])
        return products.sum() / np.linalg.norm(products) if products.any() and np.ptp(values) else 0
