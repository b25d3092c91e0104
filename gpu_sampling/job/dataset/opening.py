"""Creating or resuming a job, and opening its parts as one pool."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpu_sampling.execution import Pool, open_pool
from gpu_sampling.execution.concatenated_pool import ConcatenatedPool
from gpu_sampling.execution.memmap import find_base_memmap
from gpu_sampling.io.column_names import find_columns, require_columns
from gpu_sampling.io.options import ReadOptions, to_name_tuple
from gpu_sampling.io.readers.directories import expand_paths, list_files
from gpu_sampling.job.dataset import parts
from gpu_sampling.job.dataset.parts import PoolPart
from gpu_sampling.job.directory import START_HINT, JobDirectory
from gpu_sampling.job.identity import check_id_column, infer_id_column
from gpu_sampling.job.state import JobConfig, JobState, RowIdentities, Snapshot
from gpu_sampling.job.store import JobStore
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.embedding_model import ModelName
from gpu_sampling.preprocessing.feature_store import FeatureStore
from gpu_sampling.preprocessing.history.request import HistoryRequest
from gpu_sampling.preprocessing.inputs import InputData, is_path_input, open_input
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.formatting import format_list
from gpu_sampling.utils.randomness import RandomState, resolve_seed

if TYPE_CHECKING:
    from gpu_sampling.io.table import Table

SPARSE_SUFFIX = ".sparse.npz"  # of a job's copy of a sparse matrix


@dataclass(frozen=True)
class OpenRequest:
    """The arguments of `Job`. None keeps a stored job's setting."""

    data: Any
    random_state: RandomState
    device: str
    features: Sequence[str] | None
    ignore: Sequence[str] | None
    options: ReadOptions | None
    history: HistoryRequest = HistoryRequest()
    id_column: str | None = None
    label_column: str | None = None
    embedding_model: ModelName | None = None

    @property
    def paths(self) -> list[Any]:
        """Empty unless `data` names files."""
        return to_list(self.data) if is_path_input(self.data) else []

    def clear_selection(self) -> OpenRequest:
        return replace(self, features=None, ignore=None, history=HistoryRequest(), embedding_model=None)


class OpenPart(NamedTuple):
    data: Any  # as the caller gave it, or None for a stored job's files
    input: InputData
    pool: Pool
    files: list[Path]  # the files that back it, where known


def prepare_directory(request: OpenRequest, directory: JobDirectory | None) -> None:
    """Check that there is a job to resume or data to start one, and create the directory if needed."""
    if request.data is None:
        if directory is None:
            raise InputError(START_HINT)
        directory.require_job()
    if directory:
        parts.check_outside_pool(request.paths, directory.path)
        directory.create_directory(request.paths)


def create_job(request: OpenRequest, store: JobStore) -> list[OpenPart]:
    data, directory = request.data, store.directory
    part = PoolPart(0, request.options or ReadOptions())
    state = JobState(os.urandom(4).hex(), resolve_seed(request.random_state))
    if directory and is_path_input(data):  # before reading, so that a concurrent change is detected later
        part = parts.attach_files(part, request.paths, directory.path)
    sources = _list_source_files(data, part)
    if directory:
        directory.restrict_permissions(sources)
    excluded = [*to_name_tuple(request.ignore), *filter(None, (request.id_column, request.label_column))]
    opened = _open_first_part(data, replace(request, ignore=excluded), part, None, directory)
    name = check_id_column(request.id_column, opened.table) if request.id_column else infer_id_column(opened)
    state = replace(state, identities=RowIdentities(name, is_explicit=bool(request.id_column)))
    pool = open_pool(opened.source, request.device)
    part = replace(part, n_rows=pool.n_rows)
    if directory and not part.files:
        part = parts.attach_checksum(part, pool)
    config = keep_columns(JobConfig([part], opened.columns), request.features)
    with store.transaction(initial=Snapshot(config, state)):
        return [OpenPart(data, opened, pool, sources)]


def _check_named_columns(request: OpenRequest, table: Table) -> None:
    if request.label_column:
        require_columns([request.label_column], table.names, Option("label_column"))
    if request.id_column:
        require_columns([request.id_column], table.names, Option("id_column"))


def open_stored_parts(request: OpenRequest, config: JobConfig, directory: JobDirectory) -> list[OpenPart]:
    """Open a stored job's parts, whose files have been located."""
    part, *rest = config.parts
    sources = _list_source_files(request.data, part)
    later_sources = [path for later in rest for path in _list_source_files(None, later)]
    directory.restrict_permissions([*sources, *later_sources])
    if uncommitted := _get_cache_directory(directory, f"part-{len(config.parts)}"):  # of a killed `add`
        shutil.rmtree(uncommitted, ignore_errors=True)
    data = part.paths or request.data
    opened = _open_first_part(data, request.clear_selection(), part, config.columns, directory)
    first = OpenPart(request.data, opened, open_pool(opened.source, request.device), sources)
    open_parts = [first]
    for later in rest:
        open_parts.append(open_later_part(None, later, open_parts, directory))
    return open_parts


def locate_parts(
    request: OpenRequest, stored: list[PoolPart], directory: Path, attach: parts.AttachFiles
) -> list[PoolPart]:
    """`request.data` is the first part, or the paths of the first few in order. The rest are searched for."""
    located = [] if request.data is None else stored[:1]
    if request.paths:
        paths = expand_paths(request.paths)
        offsets = [0, *accumulate(len(part.locations) or 1 for part in stored)]
        offsets = offsets[: offsets.index(len(paths)) + 1] if len(paths) in offsets else [0, len(paths)]
        spans = zip(stored, pairwise(offsets), strict=False)
        located = [attach(part, paths[start:stop], directory) for part, (start, stop) in spans]
    return [*located, *(parts.find_files(part, directory, attach) for part in stored[len(located) :])]


def reopen_parts(
    request: OpenRequest, config: JobConfig, open_parts: Sequence[OpenPart], directory: JobDirectory | None
) -> tuple[list[OpenPart], JobConfig]:
    """Open the pool with `config.columns`, as modified by the column settings of `request`.

    `config` may have more parts than `open_parts`, if another process has added them.
    """
    part, *rest = config.parts
    opened = _open_first_part(part.paths or request.data, request, part, config.columns, directory)
    first = open_parts[0]._replace(input=opened, pool=open_pool(opened.source, request.device))
    if part.checksum and opened.columns != config.columns:  # it is a checksum of the encoded rows
        part = parts.attach_checksum(replace(part, checksum=None), first.pool)
    data, reopened = dict(enumerate(open_part.data for open_part in open_parts)), [first]
    for later in rest:
        reopened.append(open_later_part(data.get(len(reopened)), later, reopened, directory))
    return reopened, replace(config, parts=[part, *rest], columns=opened.columns)


def _open_first_part(
    data: Any,
    request: OpenRequest,
    part: PoolPart,
    columns: TableEncoding | None,
    directory: JobDirectory | None,
) -> InputData:
    return open_input(
        data,
        options=part.options,
        features=request.features,
        ignore=request.ignore,
        history=request.history,
        embedding_model=request.embedding_model,
        columns=columns,
        device=request.device,
        cache=_get_cache_directory(directory),
        validate_table=None if columns else partial(_check_named_columns, request),
        open_job_store=partial(_open_feature_store, directory),
    )


def open_later_part(
    data: Any, part: PoolPart, earlier: Sequence[OpenPart], directory: JobDirectory | None
) -> OpenPart:
    """Open the part after `earlier`, with their encoding. Raises InputError if its columns differ."""
    first = earlier[0]
    source, columns, column_count = part.paths or data, first.input.columns, first.pool.n_columns
    if part.paths and part.paths[0].name.endswith(SPARSE_SUFFIX):
        from scipy import sparse

        source = sparse.load_npz(part.paths[0])
    opened = open_input(
        source,
        options=part.options,
        columns=columns or TableEncoding.from_input(source, column_count),
        past=[other.input.table for other in earlier if other.input.table],
        device=first.pool.device,
        cache=_get_cache_directory(directory, f"part-{len(earlier)}"),
        validate_table=None if part.n_rows else partial(_check_same_columns, first.input),
        open_job_store=partial(_open_feature_store, directory),
    )
    pool = open_pool(opened.source, first.pool.device)
    if pool.n_columns != column_count:
        raise InputError(f"X has {pool.n_columns} columns, but the job's pool has {column_count}.")
    return OpenPart(data, opened, pool, _list_source_files(data, part))


def concatenate_parts(open_parts: Sequence[OpenPart]) -> tuple[InputData, Pool]:
    """The result has a table only if every part has one."""
    _, first, pool, _ = open_parts[0]
    if len(open_parts) == 1:
        return first, pool
    pool, combined_table, index = ConcatenatedPool([part.pool for part in open_parts]), None, first.index
    tables = [part.input.table for part in open_parts if part.input.table is not None]
    if len(tables) == len(open_parts):
        from gpu_sampling.io.concatenated_table import ConcatenatedTable

        indices = [_match_columns(first, table) for table in tables]
        combined_table = ConcatenatedTable(tables, indices, tables[0].names)
    if index is not None:
        import pandas

        for part, span in zip(open_parts[1:], pairwise(pool.offsets[1:]), strict=True):
            index = index.append(pandas.RangeIndex(*span) if part.input.index is None else part.input.index)
    return InputData(None, combined_table, first.columns, index), pool


def _match_columns(first: InputData, table: Table) -> list[int | None]:
    """The index in `table` of each column of `first`."""
    from gpu_sampling.preprocessing.table_source import match_features

    expected, columns = first.table, first.columns
    if expected is None or columns is None:
        return list(range(len(table.names)))
    if not (expected.has_header and table.has_header):
        if len(expected.names) == len(table.names):
            return list(range(len(table.names)))
        index_by_name = dict(zip(columns.input_names, match_features(columns, table), strict=True))
        return [index_by_name.get(name) for name in expected.names]
    return find_columns(expected.names, table.names)


def _check_same_columns(first: InputData, table: Table) -> None:
    """Only saved pandas indexes may be absent or extra."""
    expected, indices = first.table, _match_columns(first, table)
    if expected is None or not (expected.has_header and table.has_header):
        return
    optional, ignored = expected.excluded_columns, table.excluded_columns
    differences = {
        "lacks": [name for j, name in enumerate(expected.names) if indices[j] is None and j not in optional],
        "adds": [name for j, name in enumerate(table.names) if j not in indices and j not in ignored],
    }
    if problems := [f"{verb} {format_list(names)}" for verb, names in differences.items() if names]:
        raise InputError(
            f"{table.fragments[0].source_name} does not have the job's columns: it {' and '.join(problems)}. "
            "Nothing was added. The parts of a pool must have the same columns, in any order."
        )


def keep_columns(config: JobConfig, names: Sequence[str] | None) -> JobConfig:
    """Exempt the feature columns `names` from the target leakage check."""
    if config.columns is None:
        return config
    features = config.columns.input_names
    indices = find_columns([*config.kept_columns, *to_name_tuple(names)], features)
    return replace(config, kept_columns=sorted({features[index] for index in indices if index is not None}))


def _open_feature_store(directory: JobDirectory | None) -> FeatureStore:
    return directory.feature_store if directory else FeatureStore()


def _get_cache_directory(directory: JobDirectory | None, name: str = "") -> Path | None:
    """None selects temporary storage, which a job in a read-only directory needs."""
    return directory.feature_store.directory / name if directory and directory.is_writable else None


def _list_source_files(data: Any, part: PoolPart) -> list[Path]:
    """The files that back a part, where known."""
    if part.paths or is_path_input(data):
        return list_files(part.paths or to_list(data), part.options).files
    memmap = find_base_memmap(data)
    return [Path(memmap.filename)] if memmap is not None and memmap.filename else []


def check_seed(request: OpenRequest, state: JobState) -> None:
    if isinstance(seed := request.random_state, Integral) and seed != state.seed:
        problem = f"This job's seed cannot change: expected {state.seed}, got {seed}."
        raise InputError(f"{problem} Omit that setting, or use a new directory.")


def to_list(paths: Any) -> list[Any]:
    return list(paths) if isinstance(paths, list | tuple) else [paths]
