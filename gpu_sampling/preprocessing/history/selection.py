"""Selecting a table's feature columns, and the history features that derive from them."""

from collections.abc import Sequence, Sized
from dataclasses import replace

from gpu_sampling.io.column_names import require_columns
from gpu_sampling.io.options import ReadOptions, to_name_tuple
from gpu_sampling.io.table import Table
from gpu_sampling.preprocessing.column_encoding import HISTORY_KEY_REASON, TableEncoding, replace_encoders
from gpu_sampling.preprocessing.encoders.base import ExcludedColumn
from gpu_sampling.preprocessing.fitting import fit_columns
from gpu_sampling.preprocessing.history.fitting import fit_history
from gpu_sampling.preprocessing.history.request import HistoryRequest
from gpu_sampling.preprocessing.history.spec import HistorySpec
from gpu_sampling.utils.errors import InputError, Option


def select_columns(
    current: TableEncoding | None,
    table: Table,
    options: ReadOptions,
    features: Sequence[str],
    ignore: Sequence[str],
    history: HistoryRequest,
    needs_text: bool = False,
) -> TableEncoding:
    """Fit an encoding, or modify `current`. History features use only the values of selected columns."""
    entities, time, windows = _resolve_request(
        history, table.names, current.history if current else None, ignore
    )
    encoding = fit_columns(table, options, current, features, ignore, entities, needs_text)
    if not time:
        return encoding.replace_columns([])
    if any(column.name == time and column.is_scalar for column in encoding.columns):
        # An absolute time as a feature would put every later row out of distribution.
        columns = replace_encoders(encoding.columns, [ExcludedColumn(time, HISTORY_KEY_REASON)])
        encoding = replace(encoding, columns=columns)
    spec = fit_history(table, encoding, entities, time, windows, options)
    return replace(encoding, history=spec).replace_columns([])


def _resolve_request(
    request: HistoryRequest, names: list[str], spec: HistorySpec | None, ignore: Sequence[str]
) -> tuple[list[str], str, str | Sequence[str | float] | None]:
    """Complete `request` from `spec`, minus its entities in `ignore`. Use the spelling in `names`."""
    entities, time, windows = request
    if spec and time != "":
        ignored = [names[j] for j in require_columns(ignore, names, Option("ignore"))]
        retained = [name for name in spec.entity_columns if name not in ignored]
        entities = retained if entities is None else entities
        time = spec.time_column if time is None else time
        windows = spec.windows if windows is None and spec.has_custom_windows else windows
    windows = None if isinstance(windows, Sized) and not len(windows) else windows
    indices = require_columns(to_name_tuple(entities), names, Option("entity_columns"))
    if time is not None and time != "":
        time = names[require_columns([str(time)], names, Option("time_column"))[0]]
    elif indices or windows is not None:
        raise InputError("History features need the time of each row. Set ", Option("time_column"), ".")
    return [names[j] for j in indices], time or "", windows
