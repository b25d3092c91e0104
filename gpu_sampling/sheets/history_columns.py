"""The history features that a labeller sees. Their choice depends on neither the labels nor the detector."""

import numpy as np
import pyarrow as pa

from gpu_sampling.execution.source import partition_rows
from gpu_sampling.io.arrow import to_string_array
from gpu_sampling.io.column_names import rename_conflicts
from gpu_sampling.job.context import JobContext
from gpu_sampling.preprocessing.history.spec import HistorySpec

_MAX_MAIN_OUTPUTS, _MAX_UNUSUAL_OUTPUTS, _SAMPLE_ROWS = 5, 3, 4000
_UNUSUAL_FRACTION = 0.02  # of the pool, in one tail


class HistorySummary:
    def __init__(self, context: JobContext, spec: HistorySpec) -> None:
        self.spec, self._offsets = spec, [0, *(rows.stop for rows in context.parts)]
        self._parts = [part.input.history for part in context.open_parts if part.input.history]
        self.sample = np.sort(self.take_values(context.statistics.uniform_sample[:_SAMPLE_ROWS]), axis=0)
        # The first output of each entity and column, so that all sheets of a job have one header.
        groups = [(feature.entity, feature.column) for feature in spec.features]
        self.main_outputs = sorted(set(map(groups.index, groups)))[:_MAX_MAIN_OUTPUTS]

    def take_values(self, rows: np.ndarray) -> np.ndarray:
        rows_by_part, order = partition_rows(rows, self._offsets)
        return np.concatenate([self._parts[i].take_rows(local) for i, local in rows_by_part.items()])[order]

    def find_unusual_outputs(self, values: np.ndarray) -> list[list[int]]:
        """For each row of `values`, return the outputs that are in a tail of the pool, most extreme first."""
        tails = np.ones(values.shape)
        for j, column in enumerate(self.sample.T):
            low_count, high_start = (column.searchsorted(values[:, j], side) for side in ("right", "left"))
            tails[:, j] = np.minimum(low_count, column.searchsorted(np.nan) - high_start) / len(column)
        tails[np.isnan(values)] = 1
        orders = tails.argsort(kind="stable")[:, :_MAX_UNUSUAL_OUTPUTS].tolist()
        return [[j for j in order if tails[i, j] <= _UNUSUAL_FRACTION] for i, order in enumerate(orders)]

    def append_columns(self, cells: pa.Table, rows: np.ndarray) -> pa.Table:
        """Return `cells`, which are those of `rows`, with the main outputs and a note on the unusual ones."""
        spec, values = self.spec, self.take_values(rows)
        names = [*(spec.output_names[j] for j in self.main_outputs), "unusual history"]
        columns = [[spec.format_output(j, value) for value in values[:, j]] for j in self.main_outputs]
        unusual = zip(values, self.find_unusual_outputs(values), strict=True)
        columns.append(["; ".join(spec.explain_output(j, row[j]) for j in tail) for row, tail in unusual])
        for name, texts in zip(rename_conflicts(cells.column_names, names), columns, strict=True):
            cells = cells.append_column(name, to_string_array(texts))
        return cells
