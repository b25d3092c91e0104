"""Opening any supported input as a source of feature rows, together with its table."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_sampling.execution.dask.cluster import is_collection
from gpu_sampling.io.options import ReadOptions, check_width, to_name_tuple
from gpu_sampling.io.sql import find_database
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.embedding_model import ModelName
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder
from gpu_sampling.preprocessing.feature_store import FeatureStore, compute_key
from gpu_sampling.preprocessing.history.encoder import HistoryReader
from gpu_sampling.preprocessing.history.request import HistoryRequest
from gpu_sampling.utils.errors import InputError, Option

if TYPE_CHECKING:
    import pyarrow as pa

    from gpu_sampling.io.table import Table
    from gpu_sampling.preprocessing.history.features import HistoryFeatures

log = logging.getLogger("gpu_sampling")
_MAX_WARNINGS = 8


@dataclass(frozen=True)
class InputData:
    source: Any  # the argument of `open_pool`
    table: Table | None = None
    columns: TableEncoding | None = None
    index: Any = None  # of a pandas frame
    history: HistoryFeatures | None = None
    read_history: HistoryReader | None = None  # see `TableEncoding.read_history`

    def replace_columns(self, encoders: Sequence[ColumnEncoder]) -> InputData:
        """Return the same table, with `encoders` in place of those with the same names."""
        from gpu_sampling.preprocessing.table_source import make_table_source, match_features

        assert self.table is not None and self.columns is not None
        columns = self.columns.replace_columns(encoders)
        bound = replace(columns, read_history=self.read_history)
        source = make_table_source(self.table, bound, match_features(columns, self.table))
        return replace(self, source=source, columns=columns)

    def take_input_cells(self, rows: np.ndarray) -> pa.Table | None:
        """Return the cells from which the features of `rows` are computed, with the encoding's names."""
        if self.table is None or self.columns is None:
            return None
        from gpu_sampling.preprocessing.table_source import match_features

        cells = self.table.take_cells(rows).select(match_features(self.columns, self.table))
        return cells.rename_columns(self.columns.input_names)


def open_input(
    data: Any,
    *,
    options: ReadOptions | None = None,
    features: Sequence[str] | None = None,
    ignore: Sequence[str] | None = None,
    history: HistoryRequest = HistoryRequest(),
    embedding_model: ModelName | None = None,
    columns: TableEncoding | None = None,
    past: Sequence[Table] | None = (),
    device: str = "auto",
    cache: str | Path | None = None,
    validate_table: Callable[[Table], object] | None = None,
    open_job_store: Callable[[], FeatureStore] | None = None,
) -> InputData:
    """Open an array, a data frame, a path or a list of paths.

    The columns used are `features` minus `ignore`. `columns` is a previously fitted encoding. `cache` is a
    directory for parsed files. An array is passed through unchanged, unless columns must be selected or
    encoded. `validate_table` may reject the table before it is encoded. History features are computed on
    `device`, and also count the events in `past`. With `past=None` they are missing values, and no
    embeddings are stored. `open_job_store` is as for `store_embeddings`.
    """
    options, has_selection = options or ReadOptions(), bool(features or ignore or history or embedding_model)
    if hasattr(type(data), "to_frame") and getattr(data.dtype, "kind", "O") == "O":
        data = data.to_frame()  # a series of text or of vectors
    if embedding_model and getattr(getattr(data, "dtype", None), "kind", "O") in "biufc":
        raise InputError(Option("embedding_model"), " needs a column of free text; X has only numbers.")
    if hasattr(type(data), "tocsr") or (columns and columns.columns[0].column_type == "sparse matrix"):
        return _open_sparse_input(data, columns, options, has_selection)
    if not _is_frame(data) and not is_path_input(data) and not find_database(data):
        if _is_feature_matrix(data, columns, options, has_selection):
            rows: Any = np.array(data[:1], object) if isinstance(data, list | tuple) else data
            check_width(rows.shape[1] if getattr(rows, "ndim", 0) == 2 else 0, "X")
            return InputData(data)
        if is_collection(data) and not hasattr(data, "columns") and data.ndim == 2:
            data = data.to_dask_dataframe(columns=range(data.shape[1]))
        else:
            _check_convertible(data, columns)
    from gpu_sampling.preprocessing import fitting, table_source

    if columns is not None:
        options = fitting.adapt_options(options, columns)
    table = open_table(data, options, cache, columns.names if columns else None)
    if columns is None or cache is None:  # a job logs them only when it is created
        _log_warnings(table)
    if not table.n_rows or not table.names:
        raise InputError(f"There are no data rows in {table.fragments[0].source_name}.")
    if validate_table:
        validate_table(table)
    is_fitted, selection = columns is not None, (to_name_tuple(features), to_name_tuple(ignore), history)
    if columns is None or has_selection or embedding_model is not None:
        from gpu_sampling.preprocessing.history.selection import select_columns

        model = (columns.embedding_model or columns.unused_model) if columns else None
        columns = select_columns(columns, table, options, *selection, bool(embedding_model))
        columns = columns.select_embedding_model(model, embedding_model, device)
    if columns.history and columns.has_header and not table.has_header:
        name = table.fragments[0].source_name
        raise InputError(
            f"History features need the columns {columns.input_names} by name; {name} has no names."
        )
    indices = table_source.match_features(columns, table)
    table.check_columns_present(indices)
    if is_fitted:
        columns = fitting.adapt_encoding(columns, table, indices, options)
    if columns.embedding_model and past is not None:
        from gpu_sampling.preprocessing.text_embedding_columns import store_embeddings

        columns = store_embeddings(columns, table, open_job_store, device)
    opened = InputData(None, table, columns)
    if columns.history and past is not None:
        opened = _attach_history(opened, [*past, table], cache, device, options)
    source = table_source.make_table_source(
        table, replace(columns, read_history=opened.read_history), indices
    )
    if is_collection(data):
        return replace(opened, source=source)
    is_cudf = hasattr(data, "to_cupy")
    if is_cudf and columns.is_passthrough:
        matrix = data.iloc[:, indices].astype(source.dtype).to_cupy(na_value=np.nan)
        source = table_source.make_array_source(matrix, columns)
    return replace(opened, source=source, index=data.index if hasattr(data, "iloc") and not is_cudf else None)


def _attach_history(
    opened: InputData, tables: list[Table], cache: str | Path | None, device: str, options: ReadOptions
) -> InputData:
    """`tables` are the past, then the table of `opened`."""
    from gpu_sampling.preprocessing.history.features import compute_history_features

    assert opened.columns and opened.columns.history
    # Each spec has its own entry, since a change of columns may fail after its features were computed.
    spec, store = opened.columns.history, FeatureStore(cache)
    name = f"history_{compute_key(spec.to_dict())}"
    features = compute_history_features(spec, tables, store, name=name, device=device, options=options)
    if tables[-1].storage != "memory" or hasattr(tables[-1], "make_source"):  # files, or a `DaskTable`
        return replace(opened, history=features, read_history=features.take_rows)
    return replace(opened, history=features, read_history=features.read_rows(0, features.n_rows).__getitem__)


def delete_stale_history(store: FeatureStore, opened: InputData) -> None:
    """Delete the history features of every part under any spec but that of `opened`."""
    store.delete_files("**/history_*", (opened.history.entry.name,) if opened.history else ())


def open_table(
    data: Any, options: ReadOptions, cache: str | Path | None = None, fitted_names: list[str] | None = None
) -> Table:
    """Open a frame, an array or files as a possibly empty table. `fitted_names` are an encoding's columns."""
    from gpu_sampling.io.readers import frames
    from gpu_sampling.io.table import Table
    from gpu_sampling.preprocessing import pool_files

    if source := find_database(data):
        table = open_table(snapshot := source.make_temporary_snapshot(), options, cache, fitted_names)
        table.paths = [snapshot]  # the file lives as long as this object
        return table
    if is_collection(data):
        from gpu_sampling.preprocessing.dask_frames import DaskTable

        return DaskTable(data, options)
    if records := list_records(data):
        return Table([frames.make_record_fragment(records, options)])
    if _is_frame(data):
        return Table([frames.make_frame_fragment(data, options)])
    if not is_path_input(data):
        return Table([frames.make_matrix_fragment(_to_host_array(data), options, "X")])
    paths = data if isinstance(data, list | tuple) else [data]
    return pool_files.open_files(paths, options, FeatureStore(cache), fitted_names)


def _log_warnings(table: Table) -> None:
    warnings = [warning for fragment in table.fragments for warning in fragment.warnings]
    for warning in warnings[:_MAX_WARNINGS]:
        log.warning(warning)
    if len(warnings) > _MAX_WARNINGS:
        log.warning("%d more warnings about the input files are omitted.", len(warnings) - _MAX_WARNINGS)


def _open_sparse_input(
    data: Any, columns: TableEncoding | None, options: ReadOptions, has_selection: bool
) -> InputData:
    from gpu_sampling.preprocessing.encoders.sparse_matrix import SparseMatrixEncoder, open_sparse_source

    encoder = columns.columns[0] if columns else None
    dense_encoding = None if isinstance(encoder, SparseMatrixEncoder) else columns
    if not _is_feature_matrix(data, dense_encoding, options, has_selection):
        _check_convertible(data, dense_encoding)
    source = open_sparse_source(data, encoder)
    if source.encoder is None:
        return InputData(source)
    return InputData(source, None, TableEncoding((source.encoder,), source.n_rows, has_header=False))


def list_records(data: Any) -> Sequence[Mapping[Any, Any]]:
    """Return `data` if it is a list of dicts, and otherwise no records."""
    if not (isinstance(data, list | tuple) and any(isinstance(item, Mapping) for item in data)):
        return ()
    for index, item in enumerate(data):
        if not isinstance(item, Mapping):
            raise InputError(
                f"In a list of dicts, the item at index {index} has the type {type(item).__name__}."
            )
    return data


def _is_frame(data: Any) -> bool:
    has_columns = hasattr(type(data), "columns") and getattr(data, "ndim", 2) == 2  # unlike Dask's Series
    return has_columns or bool(list_records(data))


def is_path_input(data: Any) -> bool:
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def _is_feature_matrix(
    data: Any, columns: TableEncoding | None, options: ReadOptions, has_selection: bool
) -> bool:
    """Whether the columns of the array `data` are the features, with no selection or encoding."""
    if has_selection:
        return False
    if columns is None:
        return not (options.categorical or options.numeric or options.missing)
    return columns.is_passthrough and getattr(data, "shape", ())[1:] == (len(columns.features),)


def _check_convertible(data: Any, columns: TableEncoding | None) -> None:
    """Only a dense array in host memory can be converted to a table."""
    if not isinstance(data, np.ndarray | list | tuple):
        if columns and columns.history:
            raise InputError(
                f"History features cannot be computed from a {type(data).__name__}. Pass a table."
            )
        features = f"detector's {len(columns.features)} numeric features" if columns else "features"
        raise InputError(
            f"Columns cannot be chosen or encoded in a {type(data).__name__}. "
            f"Pass a data frame, or just the {features}."
        )


def _to_host_array(data: Any) -> np.ndarray:
    if np.ma.is_masked(data):
        return data.astype(np.float64).filled(np.nan)
    array = np.asarray(data, dtype=None if isinstance(data, np.ndarray) else object)
    return array.reshape(0, 0) if array.shape == (0,) and not array.dtype.names else array
