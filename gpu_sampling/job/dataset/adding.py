"""Preparing a table as a new part of a job's pool. `Job.add` then commits it in one transaction."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_sampling.detector.detector import Detector
from gpu_sampling.detector.drift import Drift
from gpu_sampling.detector.history import check_history
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.execution import Block, open_pool
from gpu_sampling.io.column_names import find_columns
from gpu_sampling.io.job_layout import PARTS_DIRECTORY
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.readers.directories import list_files
from gpu_sampling.job.context import JobContext
from gpu_sampling.job.dataset import parts
from gpu_sampling.job.dataset.opening import SPARSE_SUFFIX, OpenPart, open_later_part, to_list
from gpu_sampling.job.dataset.parts import PoolPart
from gpu_sampling.job.dataset.repeated_rows import assign_positions
from gpu_sampling.job.directory import JobDirectory
from gpu_sampling.job.label_log import LabelEntry
from gpu_sampling.job.state import Archive, JobConfig, JobState, RowIdentities
from gpu_sampling.job.store import JobStore
from gpu_sampling.models.wrappers import FeatureSubsetModel
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.encoders.sparse_matrix import SparseSource
from gpu_sampling.preprocessing.inputs import is_path_input
from gpu_sampling.utils.atomic import make_directory, write_atomically
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import format_count


@dataclass(frozen=True)
class Addition(Drift):
    """The result of `Job.add`: the new rows' drift from the existing rows, and their positions.

    Attributes
    ----------
    part : int
    rows : range
        Their positions in the pool.
    skipped : int
        The number of rows that were left out, because the pool has them.
    """

    part: int
    rows: range
    skipped: int

    def __str__(self) -> str:
        rows = f"{format_count(len(self.rows), 'row')}, numbered {self.rows[0]} to {self.rows[-1]}"
        skipped = f" Skipped {format_count(self.skipped, 'row')} that the job has." if self.skipped else ""
        return f"Added part {self.part}: {rows}.{skipped}\n{super().__str__()}"


def create_part(
    data: Any, options: ReadOptions | None, detector: Detector, context: JobContext
) -> tuple[PoolPart, OpenPart, Addition, RowIdentities, list[LabelEntry]]:
    """Open `data` and measure its drift. Also return the labels in its label column.

    A stored job copies the new rows to its directory, unless they are exactly the rows of some files.
    """
    if data is None:
        raise InputError("There is no table to add: X is None.")
    config, open_parts, directory = context.config, context.open_parts, context.directory
    part, number = PoolPart(0, _merge_options(config.parts[0].options, options)), len(open_parts)
    if (is_path := is_path_input(data)) and directory:
        parts.check_outside_pool(to_list(data), directory.path)
        part = parts.attach_files(part, to_list(data), directory.path)
    opened = open_later_part(data, part, open_parts, directory if is_path else None)
    if is_path:
        _check_not_duplicate(opened, part, config, open_parts)
    identities = replace(context.state.identities, id_column=context.id_column)
    positions, identities = assign_positions(context.row_index, context.parts, opened, identities)
    is_new = positions >= config.n_rows
    entries: list[LabelEntry] = []
    column, table = context.state.label_column, opened.input.table
    if column and table and find_columns([column.name], table.names) != [None]:
        from gpu_sampling.job.label_exchange import read_label_column

        entries = read_label_column(context, table, column, positions)
    if not is_new.all() or (directory and not is_path):
        part, index = PoolPart(0, part.options), opened.input.index
        if directory:
            with directory.translate_os_errors("written"):
                data = _write_copy(opened, is_new, directory, number)
            part = parts.attach_files(part, [data], directory.path)
        else:
            assert opened.input.table is not None
            data = opened.input.table.take_cells(np.flatnonzero(is_new)) if index is None else data[is_new]
        opened = open_later_part(data, part, open_parts, directory)
        opened = opened._replace(input=replace(opened.input, index=None if index is None else index[is_new]))
    drift = detector.compute_drift(opened.input, opened.pool)
    check_history(opened.input, detector.summary, has_past=True)
    part = replace(part, n_rows=opened.pool.n_rows, drift=drift.findings)
    rows = range(config.n_rows, config.n_rows + part.n_rows)
    addition = Addition(**vars(drift), part=number, rows=rows, skipped=len(is_new) - part.n_rows)
    return part, opened, addition, identities, entries


@contextmanager
def discard_failed_part(store: JobStore, number: int) -> Iterator[None]:
    """On exit, delete the files of part `number` if the job lacks it, and any superseded audit design."""
    archives = _list_archive_paths(store)
    try:
        yield
    finally:
        for path in archives - _list_archive_paths(store):
            with suppress(OSError):
                path.unlink()
        if store.directory and len(store.read_snapshot().config.parts) <= number:
            shutil.rmtree(store.directory.feature_store.directory / f"part-{number}", ignore_errors=True)
            with suppress(OSError):
                for path in (copies := store.directory.path / PARTS_DIRECTORY).glob(f"part-{number:02d}.*"):
                    path.unlink()
                copies.rmdir()


def _list_archive_paths(store: JobStore) -> set[Path]:
    return {b.audit.path for b in store.read_snapshot().state.batches if b.audit and b.audit.path}


def add_categories(
    open_parts: list[OpenPart], config: JobConfig, state: JobState
) -> tuple[list[OpenPart], JobConfig, JobState]:
    """Give outputs of their own to the categories that first occur in the last of `open_parts`."""
    old, table = config.columns, open_parts[-1].input.table
    if old is None or table is None:
        return open_parts, config, state
    from gpu_sampling.preprocessing.fitting import extend_categories

    if (new := old.replace_columns(encoders := extend_categories(old, table))) == old:
        return open_parts, config, state
    inputs = [(part, part.input.replace_columns(encoders)) for part in open_parts]
    open_parts = [part._replace(input=x, pool=open_pool(x.source, part.pool.device)) for part, x in inputs]
    first, *others = config.parts
    if first.checksum:  # it is a checksum of the encoded rows
        first = parts.attach_checksum(replace(first, checksum=None), open_parts[0].pool)
    batches = [replace(b, audit=_widen_audit(b.audit, old, new)) if b.audit else b for b in state.batches]
    return open_parts, replace(config, parts=[first, *others], columns=new), replace(state, batches=batches)


def _widen_audit(archive: Archive, old: TableEncoding, new: TableEncoding) -> Archive:
    """Return the design with a scorer that ignores the added outputs, and so assigns the same strata."""
    is_old = [j < a.width for a, b in zip(old.features, new.features, strict=True) for j in range(b.width)]
    indices, width = np.flatnonzero(is_old), len(is_old)
    name = f"{archive.name.partition('.')[0]}.{width}.npz"  # the stored file stays valid until the commit
    try:
        design = archive.read_content()
    except InputError:  # a lost audit gives no estimate, and its file must not be read with `new`
        return Archive(name, path=archive.path and archive.path.with_name(name))
    scorer = Scorer.from_dict(design["scorer"])
    features = np.append(indices, width + np.arange(len(scorer.scaling.parameters.missing_columns)))
    model = FeatureSubsetModel(features, scorer.model)
    scorer = replace(scorer, scaling=scorer.scaling.expand_columns(indices, width), model=model)
    return Archive(name, design | {"scorer": scorer.to_dict(), "columns": new.to_dict()})


def exclude_added_files(
    directory: JobDirectory, tables: Sequence[str], pool_paths: Sequence[str] | None
) -> None:
    """Call this before opening a job to add `tables`, which may be inside one of its pool's directories."""
    if not directory.has_job:
        return
    store = JobStore(directory, pool_paths)
    with store.lock_commands():
        config, added = store.read_snapshot().config, list_files(tables).files
        pinned = [parts.exclude_files(part, added, directory.path) for part in config.parts]
        if pinned != config.parts:
            with store.transaction() as transaction:
                transaction.config = replace(config, parts=pinned)


def _merge_options(base: ReadOptions, overrides: ReadOptions | None) -> ReadOptions:
    """`base`, with each field of `overrides` that differs from its default."""
    defaults = vars(ReadOptions())
    return replace(base, **{k: v for k, v in vars(overrides or ReadOptions()).items() if v != defaults[k]})


def _check_not_duplicate(
    opened: OpenPart, part: PoolPart, config: JobConfig, open_parts: Sequence[OpenPart]
) -> None:
    """A file that is added twice would be counted twice by every estimate."""
    part_by_key: dict[object, int] = {}
    for number, (open_part, stored_part) in enumerate(zip(open_parts, config.parts, strict=True)):
        part_by_key |= dict.fromkeys(_compute_file_keys(open_part, stored_part), number)
    table = opened.input.table
    for path, key in zip(opened.files, _compute_file_keys(opened, part), strict=True):
        match = part_by_key.get(key)
        has_rows = not table or any(
            fragment.source_name.startswith(str(path)) for fragment in table.fragments
        )
        if match is not None and has_rows and part.options.tab == config.parts[match].options.tab:
            raise InputError(f"{path} is in the job already, in part {match}. Nothing was added.")


def _compute_file_keys(opened: OpenPart, part: PoolPart) -> Iterator[tuple[Any, ...]]:
    """Each file's size, CRC-32 and Hive partition, since equal bytes in another partition are other rows."""
    for path, record in zip(opened.files, part.files or parts.describe_files(opened.files), strict=True):
        yield record["bytes"], record["crc32"], *(name for name in path.parent.parts if "=" in name)


def _write_copy(opened: OpenPart, is_new: np.ndarray, directory: JobDirectory, number: int) -> Path:
    table, pool, sources = opened.input.table, opened.pool, [*map(Path, directory.sources), *opened.files]
    stem = directory.path.resolve() / PARTS_DIRECTORY / f"part-{number:02d}"
    make_directory(stem.parent, sources)
    if table is not None:
        from gpu_sampling.io.arrow import to_arrow
        from gpu_sampling.io.writers import write_rows, zip_with_cells

        path = stem.with_suffix(".parquet")
        batches = zip_with_cells([{"is_new": is_new}], table)
        write_rows(path, (({}, c and c.filter(to_arrow(r["is_new"]))) for r, c in batches), inputs=sources)
    elif isinstance(pool.source, SparseSource):
        from scipy import sparse

        path = stem.with_suffix(SPARSE_SUFFIX)
        with write_atomically(path, sources) as temporary_path:
            sparse.save_npz(temporary_path, pool.source.matrix, compressed=False)
    else:
        path = stem.with_suffix(".npy")
        header = {"descr": pool.dtype.str, "fortran_order": False, "shape": (pool.n_rows, pool.n_columns)}
        with write_atomically(path, sources) as temporary_path, temporary_path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for values in pool.map_blocks(_copy_to_host):
                file.write(values.data)
    return path


def _copy_to_host(block: Block) -> np.ndarray:
    return np.array(block.backend.to_host(block.values), order="C")
