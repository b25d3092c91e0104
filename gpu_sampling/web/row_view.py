"""The display of one row: each cell with its position in the column's distribution in a pool sample.

Nothing here depends on the labels or the detector, so a view cannot reveal an audit row's score.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpu_sampling.io.arrow import to_arrow, to_text_columns
from gpu_sampling.io.cell_format import CellFormat, NumberFormat
from gpu_sampling.io.time_format import DAY, parse_datetimes
from gpu_sampling.job.context import JobContext
from gpu_sampling.preprocessing.column_profile import ColumnChunk
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder, format_percent
from gpu_sampling.preprocessing.encoders.number import ScalarEncoder
from gpu_sampling.preprocessing.encoders.timestamp import TimestampEncoder
from gpu_sampling.preprocessing.history.spec import HistorySpec
from gpu_sampling.sheets.history_columns import HistorySummary
from gpu_sampling.utils.errors import InputError
from gpu_sampling.web.recent_events import EventSeries, RecentEvents

_BIN_COUNT, _HEIGHT = 24, 20  # a histogram's size in SVG units
_SAMPLE_ROWS, _SAMPLE_CELLS = 4000, 2_000_000
_MAX_CATEGORIES = 8  # a column with at most this many distinct values is displayed as categorical
_MAX_INLINE_LENGTH = 40
_OUTLIER_FRACTION, _MAX_OUTLIER_FIELDS = 0.05, 8
_TIME_WINDOW = 2 / 24  # in days, on either side of a time of day
_CACHE_SIZE = 500  # rows


class FieldView(NamedTuple):
    column: str
    cell: str
    display_type: str = "inline"  # or number, category, text, or nested (a list or a struct)
    description: str = ""
    tail_fraction: float = 1.0  # the fraction of the pool that is at least as extreme
    position: float = 0.0  # in [0, 1]: a number's position in the histogram, or a category's frequency
    histogram_path: str = ""  # SVG path data


class RowView(NamedTuple):
    outlier_fields: list[FieldView]  # the most extreme first
    other_fields: list[FieldView]  # text first, then in column order
    series: list[EventSeries]  # for each entity column


class RowViewCache:
    """The views of one version of a job's rows and columns."""

    def __init__(self, context: JobContext) -> None:
        self.input, encoding = context.input, context.input.columns
        _, table = context.get_directory_and_table()
        assert encoding is not None
        sample_size = min(_SAMPLE_ROWS, max(200, _SAMPLE_CELLS // len(table.names)))
        cells = table.take_cells(context.statistics.uniform_sample[:sample_size])
        encoders = {column.name: column for column in encoding.columns}
        self._distributions = [
            _Distribution(name, column.combine_chunks(), table.fragments[0].cell_format, encoders.get(name))
            for name, column in zip(table.names, cells.columns, strict=True)
        ]
        for name, distribution in zip(table.names, self._distributions, strict=True):
            if encoding.history and name in encoding.history.entity_columns:
                distribution.type = "inline"  # an ID has no rank
        self._table, self._features = table, {column.name for column in encoding.cell_features}
        self._history = _HistoryViews(context, encoding.history) if encoding.history else None
        self._cache: dict[int, RowView] = {}
        self._lock = threading.Lock()

    def fetch_views(self, rows: Sequence[int]) -> dict[int, RowView]:
        """Return and cache the views of `rows`. File reads are slow, so callers prefetch in batches."""
        result = {row: view for row in rows if (view := self._cache.get(row))}
        if missing := [row for row in rows if row not in result]:
            result |= zip(missing, self._build_views(np.array(missing, np.int64)), strict=True)
        with self._lock:
            older = [item for item in self._cache.items() if item[0] not in result]
            self._cache = dict([*older[-_CACHE_SIZE:], *result.items()])
        return result

    def _build_views(self, rows: np.ndarray) -> Iterator[RowView]:
        """Only a feature can be an outlier: an extreme ID is not informative."""
        cells, features = self._table.take_cells(rows), self._features
        columns = zip(self._distributions, cells.columns, to_text_columns(cells), strict=True)
        by_column = [distribution.build_fields(column, texts) for distribution, column, texts in columns]
        histories = self._history.build_views(rows) if self._history else [RowView([], [], [])] * len(rows)
        for history, *fields in zip(histories, *by_column, strict=True):
            outliers = [f for f in fields if f.tail_fraction <= _OUTLIER_FRACTION and f.column in features]
            outliers = sorted(outliers, key=lambda field: field.tail_fraction)[:_MAX_OUTLIER_FIELDS]
            others = sorted((f for f in fields if f not in outliers), key=lambda f: f.display_type != "text")
            yield RowView(history.outlier_fields + outliers, others + history.other_fields, history.series)


class _HistoryViews:
    """Builds the part of a view that comes from history: some features as fields, and the earlier events."""

    def __init__(self, context: JobContext, spec: HistorySpec) -> None:
        self._summary, self._events = HistorySummary(context, spec), RecentEvents(context, spec)
        samples = zip(spec.output_names, map(to_arrow, self._summary.sample.T), strict=True)
        self._distributions = [_Distribution(name, sample, CellFormat(), None) for name, sample in samples]

    def build_views(self, rows: np.ndarray) -> Iterator[RowView]:
        values = self._summary.take_values(rows)
        unusual = self._summary.find_unusual_outputs(values)
        for row, outputs, series in zip(values, unusual, self._events.fetch_series(rows), strict=True):
            shown = dict.fromkeys(outputs + self._summary.main_outputs)
            fields = [self._build_field(j, row[j]) for j in shown]
            yield RowView(fields[: len(outputs)], fields[len(outputs) :], series)

    def _build_field(self, j: int, value: float) -> FieldView:
        column = pa.chunked_array([to_arrow(np.array([value]))])
        return next(self._distributions[j].build_fields(column, [self._summary.spec.format_output(j, value)]))


class _Distribution:
    """The distribution of one column in the pool sample."""

    def __init__(
        self, name: str, sample: pa.Array, cell_format: CellFormat, encoder: ColumnEncoder | None
    ) -> None:
        self._name, self._format, self._size, self._encoder = name, cell_format, len(sample), encoder
        self._timestamp = encoder if isinstance(encoder, TimestampEncoder) else None
        if pa.types.is_nested(sample.type):
            self.type = "nested"
            return
        categories, counts = np.unique(self._parse_categories(sample), return_counts=True)
        self._counts = dict(zip(categories.tolist(), counts.tolist(), strict=True))
        self._sorted_counts = np.sort(counts)
        numbers = self._parse_numbers(sample)
        self._values = np.sort(numbers[np.isfinite(numbers)])
        n_present = len(sample) - self._counts.get("", 0)
        if len(self._values) > 0.9 * n_present and len(np.unique(self._values)) > _MAX_CATEGORIES:
            self.type, self._histogram = "number", _draw_histogram(self._compute_positions(self._values))
        elif len(categories) > _MAX_CATEGORIES and np.count_nonzero(counts == 1) > n_present / 4:
            self.type = "text" if max(map(len, categories)) > _MAX_INLINE_LENGTH else "inline"
        else:
            self.type = "category"

    def build_fields(self, column: pa.ChunkedArray, texts: list[str]) -> Iterator[FieldView]:
        if self.type == "nested":
            return (FieldView(self._name, text, self.type) for text in texts)
        cells = column.combine_chunks()
        numbers = self._parse_numbers(cells) if self.type == "number" else np.full(len(cells), np.nan)
        return map(self._build_field, texts, self._parse_categories(cells), numbers)

    def _parse_categories(self, cells: pa.Array) -> np.ndarray:
        categories, codes = self._format.parse_categories(cells)
        return np.array(categories.to_pylist(), object)[codes]

    def _parse_numbers(self, cells: pa.Array) -> np.ndarray:
        """A datetime becomes its time of day as a fraction, or its day number if the column has no times."""
        if isinstance(self._encoder, ScalarEncoder):  # it knows the column's units and decimal mark
            with suppress(InputError):  # a later file may have another format
                chunk = ColumnChunk(self._name, cells, self._format, "", range(len(cells)))
                return self._encoder.encode_chunks(chunk)[0].astype(np.float64)
        if self._timestamp is None:
            return self._format.parse_numbers(cells, NumberFormat())[0].astype(np.float64)
        datetimes = parse_datetimes(cells, self._format, self._timestamp.date_order or "dmy")
        values = datetimes.time_of_day / DAY if self._timestamp.time_of_day else datetimes.days
        return np.where(datetimes.parsed, values, np.nan)

    def _build_field(self, cell: str, category: str, number: float) -> FieldView:
        if not np.isnan(number):
            description, fraction = self._describe_number(number)
            position = float(self._compute_positions(number))
            return FieldView(self._name, cell, "number", description, 2 * fraction, position, self._histogram)
        if category and self.type in ("text", "inline"):
            return FieldView(self._name, cell, "text" if len(cell) > _MAX_INLINE_LENGTH else self.type)
        count, counts = self._counts.get(category, 0), self._sorted_counts
        # Count all categories at least as rare: among thousands of rare categories, none is an outlier.
        tail_count = int(counts[: counts.searchsorted(count, "right")].sum()) if category else count
        caption = f"{'' if count else 'under '}{format_percent(max(count, 1) / self._size)} of rows"
        return FieldView(self._name, cell, "category", caption, tail_count / self._size, count / self._size)

    def _describe_number(self, number: float) -> tuple[str, float]:
        """Return the caption and the one-sided tail fraction of `number`."""
        values = self._values
        if self._timestamp and not self._timestamp.time_of_day:
            return "", 1.0  # the earliest and latest dates are not outliers
        if self._timestamp:
            fraction = float(np.mean(abs((values - number + 0.5) % 1 - 0.5) <= _TIME_WINDOW))
            return f"{format_percent(fraction)} near this hour", fraction
        n_below, n_above = values.searchsorted(number, "right"), len(values) - values.searchsorted(number)
        tail, fraction = "lowest" if n_below < n_above else "highest", min(n_below, n_above) / len(values)
        is_extreme = fraction <= 2 * _OUTLIER_FRACTION
        return f"in the {tail} {format_percent(fraction)}" if is_extreme else "", fraction

    def _compute_positions(self, numbers: np.ndarray | float) -> np.ndarray:
        """Map the sample's central 99% to [0, 1], on an arcsinh scale centered on the median."""
        if self._timestamp and self._timestamp.time_of_day:
            return np.asarray(numbers)
        ranks = (len(self._values) - 1) * np.array([0.005, 0.25, 0.5, 0.75, 0.995])
        low, lower_quartile, median, upper_quartile, high = self._values[ranks.astype(int)]
        if low == high:
            low, high = self._values[[0, -1]]
        with np.errstate(over="ignore", invalid="ignore"):
            scale = (upper_quartile - lower_quartile) or (high - low) / 100
            low, high, numbers = (np.arcsinh((x - median) / scale) for x in (low, high, numbers))
            return np.clip(np.nan_to_num((numbers - low) / (high - low)), 0, 1)


def _draw_histogram(positions: np.ndarray) -> str:
    """Return SVG path data. Bar heights are square roots of the counts, so that thin tails are visible."""
    counts = np.bincount((positions * _BIN_COUNT).astype(int).clip(max=_BIN_COUNT - 1))
    heights = np.ceil(_HEIGHT * np.sqrt(counts / counts.max()))
    return "".join(f"M{x} {_HEIGHT}v-{h:.0f}h.85V{_HEIGHT}z" for x, h in enumerate(heights) if h)
