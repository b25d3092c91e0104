"""The earlier events of a row's entities. Only the detector's inputs are shown, so no label column is."""

from typing import NamedTuple

import numpy as np

from gpu_sampling.io.arrow import to_text_columns
from gpu_sampling.job.context import JobContext
from gpu_sampling.preprocessing.history.spec import HistorySpec
from gpu_sampling.web.event_index import EventIndex

_EVENT_COUNT, _MAX_COLUMNS = 20, 12


class EventSeries(NamedTuple):
    """Each list has the displayed row first, then the earlier events, latest first."""

    entity_column: str  # "" if the table is one series
    rows: list[int]
    ages: list[str]
    columns: dict[str, list[str]]
    value_column: str  # the timeline's y axis, or ""
    points: list[list[float]]  # (x, y) in [0, 1]


class RecentEvents:
    def __init__(self, context: JobContext, spec: HistorySpec) -> None:
        self._spec, self._index = spec, EventIndex(context, spec)
        (_, self._table), encoding = context.get_directory_and_table(), context.input.columns
        assert encoding is not None
        names = [spec.time_column, *spec.entity_columns, *spec.value_columns]
        names += [c.name for c in encoding.cell_features if c.is_displayable and c.column_type != "timestamp"]
        self._names = list(dict.fromkeys(names))[:_MAX_COLUMNS]

    @np.errstate(all="ignore")
    def fetch_series(self, rows: np.ndarray) -> list[list[EventSeries]]:
        """Return the series of each row and entity column, from one read of the table."""
        entities = list(enumerate(self._index.entities))
        found = [[self._index.find_events(j, row, _EVENT_COUNT) for j, _ in entities] for row in rows]
        needed = np.unique(np.concatenate([events for pairs in found for events, _ in pairs]))
        cells = self._table.take_cells(needed).select(self._names)
        texts, cell_format = np.array(to_text_columns(cells), object), self._table.fragments[0].cell_format
        value_columns = [name for name in self._spec.value_columns if name in self._names]
        numbers = [cell_format.parse_numbers(cells[name].combine_chunks())[0] for name in value_columns]
        values = np.ma.masked_invalid(np.array([*numbers, np.zeros(len(needed))], float))

        def build_series(entity: str, events: np.ndarray, ages: np.ndarray) -> EventSeries:
            indices = needed.searchsorted(events)
            columns = {name: text[indices].tolist() for name, text in zip(self._names, texts, strict=True)}
            # The timeline shows the column in which the row is furthest from the earlier events.
            series = values[:, indices]
            j = int((abs(series[:, 0] - series.mean(axis=1)) / series.std(axis=1)).filled(0).argmax())
            heights = ((series[j] - series[j].min()) / series[j].ptp()).filled(0)
            points = np.c_[1 - ages / (ages[-1] or 1), heights].round(4).tolist()
            durations = list(map(self._spec.format_duration, ages.tolist()))
            return EventSeries(entity, events.tolist(), durations, columns, [*value_columns, ""][j], points)

        return [[build_series(entity, *pairs[j]) for j, entity in entities] for pairs in found]
