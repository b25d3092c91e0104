"""The earlier events that a detector with history features needs, and what happens if they are too few."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_sampling.detector.summary import PoolSummary
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.inputs import InputData, open_table
from gpu_sampling.utils.errors import InputError, MessagePart, Option
from gpu_sampling.utils.formatting import format_count

if TYPE_CHECKING:
    from gpu_sampling.io.table import Table

_MIN_LOCAL_VARIANCE = 0.5
_MAX_UNSEEN_FRACTION = 0.25  # some entities are always new

log = logging.getLogger("gpu_sampling")


def open_history(history: Any, columns: TableEncoding | None, options: ReadOptions | None) -> list[Table]:
    """Open the `history` argument. It needs only the columns from which history features are computed."""
    if history is None or columns is None or columns.history is None:
        return []
    from gpu_sampling.preprocessing.fitting import adapt_options

    try:
        is_several = isinstance(history, list | tuple) and all(hasattr(x, "columns") for x in history)
        options = adapt_options(options or ReadOptions(), columns)
        tables = [open_table(x, options, None, columns.names) for x in (history if is_several else [history])]
    except InputError as error:
        raise InputError(Option("history"), " cannot be read as a table. ", *error.parts) from error
    return [table for table in tables if table.n_rows]


def find_level_columns(columns: TableEncoding | None, features: np.ndarray) -> list[int]:
    """Find the numbers that vary mostly between entities or slowly over time, such as a temperature.

    Their history features explain little of them. Later rows leave the pool's range with no fault.
    """
    if columns is None or (spec := columns.history) is None:
        return []
    levels, start = [], len(columns.output_names) - len(spec.features)
    for column, outputs in columns.iter_output_slices():
        derived = {j: f.statistic for j, f in enumerate(spec.features, start) if f.column == column.name}
        means = [j for j, statistic in derived.items() if statistic == "mean"]  # they follow the level
        if column.is_scalar and derived:
            with np.errstate(all="ignore"):  # a constant feature
                correlations = np.corrcoef(features[:, [outputs.start, *derived.keys() - means]].T)[0, 1:]
            levels += [] if (correlations**2 > _MIN_LOCAL_VARIANCE).any() else [outputs.start, *means]
    return levels


def check_history(data: InputData, summary: PoolSummary | None, *, has_past: bool) -> None:
    """Warn of rows whose history is too short. Raise InputError if no row has any, and none was supplied."""
    if not (data.history and data.columns and (spec := data.columns.history) and summary):
        return
    features, window = data.history, spec.format_duration(spec.windows[-1])
    remedy: list[MessagePart] = [f"Pass all rows of the preceding {window} as ", Option("history"), "."]
    if has_past:
        remedy = ["The earlier rows must cover that period, and use the same IDs."]
    elif features.n_short_rows and features.n_first_rows == features.n_rows:
        raise InputError("This detector uses history features, but no row has an earlier event. ", *remedy)
    count, problem = features.n_short_rows, f"less than {window} of history"
    # Most rows lack a previous event in a sample of a table, or if the IDs are in another format. Each
    # entity's first feature is the log of the time since that event, which is capped at the longest window.
    gaps = summary.values.medians[[s.start - features.n_features for s in spec.output_slices.values()]]
    if (
        features.n_first_rows > max(count, features.n_rows / 2)
        and (np.exp(gaps) < 0.99 * spec.windows[-1]).all()
    ):
        count, problem = (
            features.n_first_rows,
            f"no time, or an entity with no event in the preceding {window}",
        )
    elif features.n_unseen_rows > max(count, _MAX_UNSEEN_FRACTION * features.n_rows):
        count, problem = features.n_unseen_rows, "an entity that the earlier rows lack"
    if count:
        rows = f"{count:,} of {format_count(features.n_rows, 'row')}"
        log.warning(InputError(f"{rows} had {problem}, so their scores are less reliable. ", *remedy))
