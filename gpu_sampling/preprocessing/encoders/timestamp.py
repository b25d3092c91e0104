"""Timestamp columns: the time of day, the day of the week, and the days since the first date column.

The date itself is not a feature, or all of next month's rows would be out of distribution.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta, timezone
from functools import cache
from itertools import compress
from statistics import mode
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.io.arrow import Cells, has_any_byte, is_numeric, normalize_type, to_arrow, to_numpy
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.options import DATE_ORDERS, ReadOption, ReadOptions
from gpu_sampling.io.time_format import DAY, EPOCH_RANGES, HOUR, DateTimes, parse_datetimes
from gpu_sampling.preprocessing.column_profile import (
    LOW_CARDINALITY,
    MIN_PROFILE_ROWS,
    ColumnChunk,
    ColumnProfile,
    suggest_repair,
)
from gpu_sampling.preprocessing.encoders import numeric_time
from gpu_sampling.preprocessing.encoders.base import UNUSUAL_FRACTION, ColumnEncoder, format_percent
from gpu_sampling.preprocessing.encoders.number import explain_tail_value
from gpu_sampling.preprocessing.onnx_inputs import OnnxBlock, OnnxInput
from gpu_sampling.utils.errors import InputError, MessagePart
from gpu_sampling.utils.serialization import declare_field

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

_DATE_TOKENS = {"date", "datetime", "when"}
_TIME_TOKENS = _DATE_TOKENS | {"timestamp", "ts", "time", "at", "created", "updated"}
_SERIAL_DATE_RANGE = 30_000, 60_000  # the day numbers of spreadsheets
# Day 0, 1970-01-01, was a Thursday.
_WEEKDAYS = ("Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday")
_CYCLE_DAYS = {"time of day": 1, "day of the week": 7}
_CYCLE_SLACK = 0.15  # of a cycle: the dates of a complete week span only six days
_WINDOW_HOURS = 2
_MIN_MONTHS = 6  # no measurement has this many integer parts that all have a year as their fraction


@dataclass(frozen=True)
class TimestampEncoder(ColumnEncoder):
    time_of_day: bool = declare_field("time_of_day", default=False)
    weekday: bool = declare_field("weekday", default=False)
    has_date: bool = declare_field("dated", default=False)  # False for times of day alone
    date_order: str = declare_field("order", default="")  # of day, month and year in 01/02/2024, if known
    reference_column: str = declare_field("since", default="")  # the first date column, if this is another
    reference_order: str = declare_field("since_order", default="")
    time_zone: str | None = declare_field("zone", default=None)  # "" if naive; None converts no instant
    n_days: float = declare_field("days", default=0.0)  # the pool's time span; 0 if it is not known
    is_zone_inherited: bool = declare_field("naive", default=False)  # its own cells had no time zone
    number_format: str = declare_field("numbers", default="")  # set if the pool's cells were numbers

    column_type = "timestamp"
    heading = "Dates and times"
    adapts_to_format = True

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        if len(profile.numbers):
            return profile.is_inferable and _has_numeric_timestamps(profile)
        if not profile.has_non_numeric:
            arrow_type = pa.null() if is_numeric(profile.sample) else to_arrow(profile.sample).type
            return bool(pa.types.is_temporal(arrow_type) and not pa.types.is_interval(arrow_type))
        # Numbers mixed with some text are not dates, although each could be parsed as a serial date.
        number_fraction = profile.compute_match_fraction(r"^\d+([.,]\d+)?$")
        if profile.compute_match_fraction(r"\d") <= max(0.05, 2 * number_fraction):
            return False
        results = [parse_datetimes(profile.non_missing, profile.cell_format, order) for order in DATE_ORDERS]
        is_parsed = np.any([times.parsed for times in results], axis=0)
        is_invalid = results[0].invalid & ~is_parsed
        return profile.is_mostly_parsed(is_parsed, is_invalid) and not _has_version_numbers(profile)

    @classmethod
    def fit(cls, profile: ColumnProfile) -> ColumnEncoder:
        """Use a cycle only if the pool covers half of it. With less, it would be a proxy for the date."""
        orders = _infer_date_orders(profile) or ["dmy"]
        results = [parse_datetimes(profile.sample, profile.cell_format, order) for order in orders]
        zone = _infer_time_zone(profile, results[0])
        results = [_localize_times(result, profile.sample, profile.cell_format, zone) for result in results]
        times, has_date = results[0], bool((results[0].resolution > 0).any())
        n_days = max(_compute_range(result.days + result.time_of_day / DAY) for result in results)
        has_days = bool(2 * (times.resolution == 2).sum() > times.parsed.sum())
        time_of_day = _compute_range(times.time_of_day) > 0 and (n_days >= 1 / 2 or not has_date)
        # The offset from a constant date would be the absolute date of the other column.
        has_date &= n_days > 0 or not times.parsed.all()
        weekday = has_days and n_days >= 7 / 2
        encoder = cls(profile.name, time_of_day, weekday, has_date, time_zone=zone, n_days=n_days)
        return replace(encoder, number_format=numeric_time.infer_number_format(profile.numbers))

    def adapt_to_format(self, profile: ColumnProfile, options: ReadOptions) -> ColumnEncoder:
        if not (orders := _infer_date_orders(profile)):
            return replace(self, date_order=options.date_order or self.date_order)
        preferred = (order for order in (options.date_order, self.date_order) if order in orders)
        return replace(self, date_order=next(preferred, "") if len(orders) > 1 else orders[0])

    def mask_text(self, text: str) -> str:
        """Only days after the 28th depend on the month and the year."""
        if re.search(r"(?<!\d)(29|3[01])(?!\d)", date := re.sub(r"\d+:\d\d(:\d\d)?", "00:00", text)):
            return date
        return re.sub(r"\b(0?[1-9]|1[0-2])\b", "01", re.sub(r"\b(1[3-9]|2[0-8])\b", "13", date))

    def resolve_references(self, columns: Sequence[ColumnEncoder]) -> ColumnEncoder:
        if not self.has_date:
            return self
        timestamps = [column for column in columns if isinstance(column, TimestampEncoder)]
        dated = [column for column in timestamps if column.has_date]
        # A table uses one date order, so an unambiguous column determines it for the others.
        orders = {column.date_order for column in timestamps} - {""}
        default, first = orders.pop() if len(orders) == 1 else "", dated[0]
        name, order = ("", "") if first.name == self.name else (first.name, first.date_order or default)
        zone = next((column.time_zone for column in (self, *dated) if column.time_zone), self.time_zone)
        resolved = replace(self, date_order=self.date_order or default, time_zone=zone)
        is_inherited = self.is_zone_inherited or zone != self.time_zone
        return replace(resolved, reference_column=name, reference_order=order, is_zone_inherited=is_inherited)

    @property
    def input_names(self) -> tuple[str, ...]:
        return (self.name, self.reference_column) if self.reference_column else (self.name,)

    @property
    def output_names(self) -> list[str]:
        names = [f"{self.name} ({cycle}, {axis})" for cycle in self._cycles for axis in ("cos", "sin")]
        if self.reference_column:
            names.append(f"{self.name} (days after {self.reference_column})")
        return names

    @property
    def _cycles(self) -> list[str]:
        return list(compress(_CYCLE_DAYS, (self.time_of_day, self.weekday)))

    def encode_chunks(self, *chunks: ColumnChunk) -> np.ndarray:
        """A cycle is encoded as a point on the unit circle, so that 23:59 is close to 00:00."""
        times, outputs = self._parse_local_times(chunks[0], self.date_order), []
        if self.time_of_day:
            outputs += _encode_cycle(times.time_of_day, DAY)
        if self.weekday:
            outputs += _encode_cycle(times.days, 7)
        if self.reference_column:
            start = self._parse_local_times(chunks[1], self.reference_order)
            zone_difference = _fill_nan(times.utc_offset - start.utc_offset)
            seconds = times.time_of_day - start.time_of_day - zone_difference
            outputs.append(times.days - start.days + seconds / DAY)
        return np.array(outputs)

    def parse_unix_times(self, chunk: ColumnChunk) -> np.ndarray:
        """Return seconds. Naive times are in `time_zone`, or else in UTC. A time alone is on 1970-01-01."""
        cells = chunk.cells
        if isinstance(cells, pa.TimestampArray) and bool(cells.type.tz) == bool(self.time_zone):
            return to_numpy(cells.cast(pa.timestamp("us", cells.type.tz), safe=False).cast(pa.int64())) / 1e6
        times = self._parse_local_times(chunk, self.date_order)
        days, offsets = np.nan_to_num(times.days), np.nan_to_num(times.utc_offset)
        if self.time_zone and (is_naive := np.isnan(times.utc_offset) & times.parsed).any():
            local = (days * DAY + np.nan_to_num(times.time_of_day)).astype(np.int64)
            naive, rules = to_arrow(local).cast(pa.timestamp("s")), {"nonexistent": "latest"}
            utc = pc.assume_timezone(naive, self.time_zone, ambiguous="earliest", **rules).cast(pa.int64())
            offsets = np.where(is_naive, local - to_numpy(utc), offsets)
        microseconds = (days * DAY - offsets) * 1e6 + np.rint(np.nan_to_num(times.time_of_day) * 1e6)
        return np.where(times.parsed, microseconds / 1e6, np.nan)

    @property
    def onnx_inputs(self) -> list[OnnxInput]:
        zone = "" if self.is_zone_inherited else self.time_zone or ""
        clock = f"UTC, which the model converts to {zone}" if zone else "in local time"
        origin = f"{'1970-01-01 00:00' if self.has_date else 'midnight'} {clock}"
        meaning = f"{self.number_format}, as in the pool" if self.number_format else f"Seconds since {origin}"
        description = f"{meaning}. NaN is a missing value."
        return [OnnxInput(self.name, description, time_zone=zone, number_format=self.number_format)]

    def convert_to_onnx_inputs(self, chunk: ColumnChunk) -> np.ndarray:
        if self.onnx_inputs[0].time_zone:
            seconds = self.parse_unix_times(chunk)
        else:
            times = self._parse_local_times(chunk, self.date_order)
            seconds = np.nan_to_num(times.days) * DAY + times.time_of_day
        if self.number_format:
            return numeric_time.convert_from_seconds(seconds, self.number_format)
        return seconds

    def build_onnx(self, block: OnnxBlock) -> Tensor:
        outputs, is_instant = [], [bool(block.inputs[name].time_zone) for name in self.input_names]
        seconds = [block.rows.reshape(-1, 1).look_up(block.tensors[name]) for name in self.input_names]
        for index, name in enumerate(self.input_names):
            if number_format := block.inputs[name].number_format:
                seconds[index] = numeric_time.build_seconds(seconds[index], number_format)

        def localize_input(index: int) -> Tensor:
            if not (is_instant[index] and self.time_zone):
                return seconds[index]
            transitions, offsets = _list_utc_offsets(self.time_zone)
            is_after = seconds[index] >= transitions
            return seconds[index] + is_after.apply_affine(np.diff(offsets), offsets[0])

        if self._cycles:
            local = localize_input(0)
            steps = local.apply("Mod", float(DAY), fmod=1).append_columns(np.floor(local / DAY))
            is_used = np.repeat([self.time_of_day, self.weekday], 2)
            frequencies = np.diag([2 * np.pi / DAY, 2 * np.pi / 7]).repeat(2, axis=1)[:, is_used]
            # Older runtimes have no Cos for float64. The rounding is that of `_compute_circle_points`.
            points = steps.apply_affine(frequencies, np.tile([np.pi / 2, 0], len(self._cycles))).apply("Sin")
            outputs.append((points * 1e7).apply("Round") / 1e7)
        if self.reference_column:
            end, start = seconds if all(is_instant) else map(localize_input, (0, 1))
            outputs.append((end - start) / DAY)
        return outputs[0].append_columns(*outputs[1:])

    def _parse_local_times(self, chunk: ColumnChunk, order: str) -> DateTimes:
        times = _parse_chunk(chunk, order)
        if self.time_zone == "" and self.time_of_day and (has_offset := abs(times.utc_offset) > 0).any():
            remedy = "The pool's times have no time zone. Convert to their local time, without a UTC offset."
            raise chunk.make_cell_error(int(has_offset.argmax()), "date", remedy)
        return _localize_times(times, chunk.cells, chunk.cell_format, self.time_zone)

    def compute_cycle_biases(self, cells: Cells, cell_format: CellFormat) -> np.ndarray:
        """k complete cycles and a fraction f of another bias a proportion by at most f (1 − f) / (k + f)."""
        times = parse_datetimes(cells, cell_format, self.date_order or "dmy")
        days = (times.days + times.time_of_day / DAY)[np.isfinite(times.days)]
        spans = [np.ptp(np.quantile(days, [0.005, 0.995])) if len(days) else 1e9, self.n_days or 1e9]
        counts = np.floor(np.divide.outer(spans, [_CYCLE_DAYS[c] for c in self._cycles]) + _CYCLE_SLACK)
        maxima = np.square(np.sqrt(counts + 1) - np.sqrt(counts)).sum(axis=0)  # over f, for both tables
        return np.pad(maxima.repeat(2), (0, bool(self.reference_column)))

    def explain_value(self, row: np.ndarray, pool: np.ndarray) -> str | None:
        if np.isnan(row).all():
            return super().explain_value(row, pool)
        phrases = []
        if self.reference_column and (tail := explain_tail_value(row[-1], pool[:, -1])):
            direction = "before" if row[-1] < 0 else "after"
            days = f"{abs(row[-1]):,.{0 if abs(row[-1]) >= 10 else 2}f} days {direction}"
            phrases.append(f"{days} {self.reference_column!r}, {tail}")
        # The dot product of two points on the unit circle is the cosine of the angle between them.
        if self.time_of_day:
            fraction = np.mean(pool[:, :2] @ row[:2] > np.cos(2 * np.pi * _WINDOW_HOURS * HOUR / DAY))
            if fraction <= UNUSUAL_FRACTION / 2:
                percent = format_percent(fraction)
                phrases.append(f"at a time of day within {_WINDOW_HOURS} hours of only {percent} of rows")
        if self.weekday:
            outputs = slice(2, 4) if self.time_of_day else slice(2)
            fraction = np.mean(pool[:, outputs] @ row[outputs] > 0.9)
            if fraction <= UNUSUAL_FRACTION and np.isfinite(row[outputs][0]):
                day = round(np.arctan2(*row[outputs][::-1]) / (2 * np.pi) * 7)
                phrases.append(f"on a {_WEEKDAYS[day]}, as are only {format_percent(fraction)} of rows")
        return "; ".join(phrases) or None

    def describe_column(self) -> str:
        outputs = self._cycles
        if self.reference_column:
            outputs.append(f"days after {self.reference_column!r}")
        return f"{self.name!r} ({', '.join(outputs) or 'a date with no time of day or weekday to use'})"

    def is_valid(self) -> bool:
        return (
            all(isinstance(flag, bool) for flag in (self.time_of_day, self.weekday, self.has_date))
            and {self.date_order, self.reference_order} <= {"", *DATE_ORDERS}
            and all(isinstance(text, str) for text in (self.reference_column, self.time_zone or ""))
            and self.n_days >= 0
            and self.number_format in numeric_time.NUMBER_FORMATS
        )


@np.errstate(invalid="ignore")
def _parse_chunk(chunk: ColumnChunk, order: str) -> DateTimes:
    times = parse_datetimes(chunk.cells, chunk.cell_format, order or "dmy")
    if not order and times.ambiguous.any():
        dmy, mdy, ymd = (ReadOption("date_order", value) for value in DATE_ORDERS)
        remedy: list[MessagePart] = ["The order of day and month is ambiguous. Set it with "]
        remedy += [dmy, ", ", mdy, " or ", ymd, ". "]
        remedy += ["If the cells are not dates, use ", ReadOption("categorical", [chunk.name]), "."]
        raise chunk.make_cell_error(int(times.ambiguous.argmax()), "date", *remedy)
    if times.invalid.any():
        index = int(times.invalid.argmax())
        hint = f"The column is read in the order {order}. " if times.ambiguous[index] else ""
        raise chunk.make_cell_error(index, "date", hint, *suggest_repair(chunk.name))
    return times


def _infer_time_zone(profile: ColumnProfile, times: DateTimes) -> str:
    """Return the zone of the type, else one whose daylight saving fits, else the most frequent UTC offset."""
    if zone := getattr(to_arrow(profile.sample).type, "tz", None):
        return str(zone)
    utc, offsets = _convert_to_utc(times, profile.sample, profile.cell_format)
    pairs = {int(utc[i]): timedelta(seconds=offsets[i]) for i in np.flatnonzero(abs(offsets) < DAY)}
    for zone in map(ZoneInfo, sorted(available_timezones())) if len(set(pairs.values())) == 2 else ():
        if all(datetime.fromtimestamp(t, zone).utcoffset() == pairs[t] for t in pairs if 0 < t < 1e10):
            return str(normalize_type(pa.timestamp("s", zone.key)).tz)
    return time(tzinfo=timezone(mode(pairs.values()))).isoformat()[-6:] if pairs else ""


def _convert_to_utc(times: DateTimes, cells: Cells, cell_format: CellFormat) -> tuple[np.ndarray, np.ndarray]:
    """Return the Unix time of `times`, which were parsed from `cells`, and their UTC offset: NaN if naive."""
    offsets = times.utc_offset
    if is_numeric(cells) or (to_arrow(cells).type == pa.string() and not has_any_byte(cells, b":/-")):
        values = cell_format.parse_numbers(cells)[0]
        is_epoch = np.any([(low <= values) & (values <= high) for low, high in EPOCH_RANGES], axis=0)
        offsets = np.where(is_epoch, 0, offsets)
    seconds = _fill_nan(times.days) * DAY + times.time_of_day - offsets
    return _fill_nan(seconds).astype(np.int64), offsets


def _localize_times(times: DateTimes, cells: Cells, cell_format: CellFormat, zone: str | None) -> DateTimes:
    """Convert the instants among `times` to `zone`. Naive times are taken to be in it."""
    if not zone or (not is_numeric(cells) and getattr(to_arrow(cells).type, "tz", None) == zone):
        return times
    if zone in ("UTC", "+00:00") and ((times.utc_offset == 0) & (times.time_of_day < DAY)).all():
        return times
    if normalize_type(arrow_type := pa.timestamp("s", zone)) != arrow_type:
        raise InputError(f"This machine's time zone database lacks the pool's zone {zone!r}. Install tzdata.")
    utc, offsets = _convert_to_utc(times, cells, cell_format)
    shift = to_numpy(pc.local_timestamp(to_arrow(utc).view(arrow_type)).view(pa.int64())) - utc - offsets
    extra_days, seconds = np.divmod(times.time_of_day + _fill_nan(shift), DAY)
    return times._replace(days=times.days + extra_days, time_of_day=seconds, utc_offset=offsets + shift)


def _list_utc_offsets(zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the Unix times from 1970 to 2100 at which the offset changes, and the offsets around them."""

    def compute_offsets(utc: np.ndarray) -> np.ndarray:
        local = pc.local_timestamp(to_arrow(utc).cast(pa.timestamp("s", zone)))
        return to_numpy(local.cast(pa.int64())) - utc

    days = np.arange("1970", "2100", DAY, dtype="datetime64[s]").astype(np.int64)
    # The first day counts as a change, so that no tensor is empty.
    changes = np.append(0, np.flatnonzero(np.diff(offsets := compute_offsets(days))))
    times = days[changes]
    for step in 1 << np.arange(DAY.bit_length())[::-1]:  # bisect for the last second of the old offset
        times += step * (compute_offsets(times + step) == offsets[changes])
    return times + 1, np.append(offsets[0], offsets[changes + 1]).astype(np.float64)


def _infer_date_orders(profile: ColumnProfile) -> list[str]:
    """Return the orders that parse the most cells, or [] if there is no date such as 01/02/2024."""
    if not profile.is_text or not parse_datetimes(profile.distinct, profile.cell_format).ambiguous.any():
        return []
    results = {order: parse_datetimes(profile.distinct, profile.cell_format, order) for order in DATE_ORDERS}
    n_parsed = max(times.parsed.sum() for times in results.values())
    orders = [order for order, times in results.items() if times.parsed.sum() == n_parsed]
    # In 28/01/24 either end could be the year. Days of the month, parsed as years, would span decades.
    ranges = {order: _compute_range(results[order].days) for order in orders}
    year_first_range = ranges.pop("ymd", np.inf)
    year_last_range = min(ranges.values(), default=np.inf)
    if 3 * year_last_range < year_first_range:
        return list(ranges)
    return ["ymd"] if 3 * year_first_range < year_last_range else orders


def _fill_nan(values: np.ndarray) -> np.ndarray:
    """Replace NaN with 0, in a fraction of the time of `np.nan_to_num`."""
    return np.where(np.isnan(values), 0, values)


def _compute_range(values: np.ndarray) -> float:
    """Return the maximum minus the minimum, ignoring NaN; 0 if all values are NaN."""
    spread = np.fmax.reduce(values, initial=np.nan) - np.fmin.reduce(values, initial=np.nan)
    return float(np.nan_to_num(spread))


def _encode_cycle(steps: np.ndarray, period: int) -> list[np.ndarray]:
    """Return the cosines and the sines. Integer `steps` use a lookup table, which is faster."""
    if len(steps) == 1 and steps.item().is_integer():
        return list(_build_cycle_table(period)[:, int(steps.item()) % period, None])
    is_missing = np.isnan(steps)
    integers = np.where(is_missing, 0, steps).astype(np.int64)
    if not np.all(is_missing | (integers == steps)):
        return list(_compute_circle_points(steps / period))
    points = _build_cycle_table(period).take(integers - integers // period * period, axis=1)
    points[:, is_missing] = np.nan
    return list(points)


@cache
def _build_cycle_table(period: int) -> np.ndarray:
    return _compute_circle_points(np.arange(period) / period)


def _compute_circle_points(turns: np.ndarray) -> np.ndarray:
    """Round the coordinates, so that those of symmetric points are equal."""
    return np.array([function(2 * np.pi * turns).round(7) + 0.0 for function in (np.cos, np.sin)])


def _has_version_numbers(profile: ColumnProfile) -> bool:
    """10.2.11 could be a date, but a column of dates would have more distinct days."""
    if profile.compute_match_fraction(r"^\d\d?\.\d\d?\.\d\d?$") < 0.5 or profile.has_name_token(_TIME_TOKENS):
        return False
    major_versions = {cell.partition(".")[0] for cell in profile.distinct.to_pylist()}
    return len(major_versions) <= LOW_CARDINALITY and profile.compute_match_fraction(r"(^|\.)0\d") == 0


@np.errstate(invalid="ignore")  # from infinite values
def _has_numeric_timestamps(profile: ColumnProfile) -> bool:
    """Epoch times and serial dates need a time-like column name. Many values like 20240131 do not."""
    values = profile.numbers[profile.numbers != 0]
    if len(values) and 0.197 <= values[0] % 1 < 0.21 and 1 <= values.min() <= values.max() < 13:  # 01.2024
        is_varied = len(np.unique(values // 1)) >= _MIN_MONTHS
        return is_varied and bool(parse_datetimes(values, profile.cell_format).parsed.all())
    if not len(values) or not values[0] >= _SERIAL_DATE_RANGE[0]:
        return False
    low, high = float(values.min()), float(values.max())
    for tokens, ranges in ((_TIME_TOKENS, EPOCH_RANGES), (_DATE_TOKENS, [_SERIAL_DATE_RANGE])):
        if profile.has_name_token(tokens) and any(first <= low and high <= last for first, last in ranges):
            return True
    has_time_name = profile.has_name_token(_TIME_TOKENS | {"month", "period"})
    if not (has_time_name or (low > 1e7 and len(np.unique(values)) >= MIN_PROFILE_ROWS)):
        return False
    digits = f"{low:.0f}"
    is_compact_date = len(digits) in (6, 8, 12, 14) and digits.startswith(("19", "20", "21"))
    return is_compact_date and bool(parse_datetimes(values, profile.cell_format).parsed.all())
