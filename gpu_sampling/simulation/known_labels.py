"""Loads a fully labelled table into memory as the features and true labels of a simulation."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gpu_sampling.execution import open_pool
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.io.column_names import find_columns, require_columns
from gpu_sampling.io.options import ReadOptions, to_name_tuple
from gpu_sampling.io.table import Span, Table, read_rows
from gpu_sampling.job.class_names import normalize_label
from gpu_sampling.job.leakage import find_leaking_columns, make_leakage_error
from gpu_sampling.preprocessing.history.request import HistoryRequest
from gpu_sampling.preprocessing.inputs import InputData, open_input, open_table
from gpu_sampling.training.dataset_statistics import DatasetStatistics
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.formatting import format_list
from gpu_sampling.utils.randomness import subsample_rows
from gpu_sampling.utils.temporary import make_temporary_directory

# A simulation runs dozens of scans, so a larger table is subsampled to this size.
MAX_ROWS, MAX_VALUES = 1_000_000, 1 << 25
_LEAKAGE_ROWS = 50_000

log = logging.getLogger("gpu_sampling")


def read_labelled_table(
    tables: Sequence[str],
    label: str,
    positive: str | None,
    negative: str | None = None,
    *,
    options: ReadOptions | None,
    features: Sequence[str] | None,
    ignore: Sequence[str] | None,
    history: HistoryRequest = HistoryRequest(),
    **settings: Any,
) -> tuple[FeatureBatch, np.ndarray]:
    """Return X and the boolean labels y. Rows with a missing label are dropped. See `open_input`."""
    with make_temporary_directory() as cache:  # so that text is parsed once
        table = open_table(tables, options or ReadOptions(), cache)
        (label_index,) = require_columns([label], table.names, Option("label"))
        if label_index in find_columns(features or (), table.names):
            problem = f"The label column {label!r} cannot be a feature."
            raise InputError(f"{problem} Remove it from ", Option("features"), ".")
        if label_index in find_columns(to_name_tuple(history.entity_columns), table.names):
            raise InputError(f"The label column {label!r} cannot be in ", Option("entity_columns"), ".")
        ignore = [table.names[label_index], *(ignore or ())]
        data = open_input(
            tables,
            options=options,
            features=features,
            ignore=ignore,
            history=history,
            cache=cache,
            **settings,
        )
        assert data.columns is not None
        log.info(data.columns.describe_columns())
        rows, values = _read_labels(table, label_index, len(data.columns.output_names))
        y = np.isin(values, _choose_positives(Counter(values.tolist()), label, positive, negative))
        if not features:  # columns that are selected explicitly are exempt
            _check_leakage(data, rows, y)
        return data.source.take_rows(rows), y


def _check_leakage(data: InputData, rows: np.ndarray, y: np.ndarray) -> None:
    """Apply the target leakage check that a job on this table would."""
    indices = subsample_rows(len(rows), _LEAKAGE_ROWS, 0, "leakage")
    labels = dict(zip(rows[indices].tolist(), y[indices].tolist(), strict=True))
    statistics = DatasetStatistics(open_pool(data.source, "cpu"), 0)
    if names := find_leaking_columns(data, statistics, labels, ()):
        raise make_leakage_error(names, Option("ignore", names), Option("features", ...))


def _read_labels(table: Table, label_index: int, n_features: int) -> tuple[np.ndarray, np.ndarray]:
    rows = subsample_rows(table.n_rows, min(MAX_ROWS, MAX_VALUES // n_features), 0, "simulation")
    if len(rows) < table.n_rows:
        log.info("The simulation uses a random sample of %s rows.", f"{len(rows):,}")
    values = np.concatenate(table.gather_rows(rows, partial(_read_span_labels, label_index))[0])
    if missing_count := np.count_nonzero(values == ""):
        log.warning("%s rows have no label and are excluded.", f"{missing_count:,}")
    return rows[values != ""], values[values != ""]


def _read_span_labels(label_index: int, span: Span, rows: np.ndarray) -> list[np.ndarray]:
    """Return normalized labels, with "" for a missing value."""
    chunks = read_rows(span.row_group, [span.fragment.columns[label_index].field], rows)
    parsed = (span.fragment.cell_format.parse_categories(cells) for _, (cells,) in chunks)
    return [np.array(list(map(normalize_label, names.to_pylist())), object)[codes] for names, codes in parsed]


def _choose_positives(
    counts: Counter[str], label: str, positive: str | None, negative: str | None
) -> list[str]:
    values = format_list([value for value, _ in counts.most_common()]) or "nothing"
    prefix = f"The column {label!r} holds {values}"
    if len(counts) < 2:
        raise InputError(f"{prefix}. A simulation needs both the rare class and other rows.")
    for name, value in (("positive", positive), ("negative", negative)):
        if value is not None and normalize_label(value) not in counts:
            raise InputError(f"{prefix}, but not ", Option(name, value), ".")
    if negative is not None:
        rare = sorted(counts.keys() - {normalize_label(negative)})
    elif positive is None and len(counts) > 2:
        remedy = ("Specify the rare class with ", Option("positive"), ", or the normal one with ")
        raise InputError(f"{prefix}. ", *remedy, Option("negative"), ".")
    else:
        rarest = min(sorted(counts, reverse=True), key=counts.__getitem__)
        rare = [rarest if positive is None else normalize_label(positive)]
    log.info(
        "The rare class is %s in %r: %s rows.", format_list(rare), label, f"{sum(counts[v] for v in rare):,}"
    )
    return rare
