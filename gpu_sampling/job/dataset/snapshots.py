"""Storing a table that can be read only once, from a pipe or a database, as a file in the job directory."""

import filecmp
import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from gpu_sampling.io.job_layout import JOB_FILE, PARTS_DIRECTORY, SNAPSHOT_FILE, STDIN_FILE
from gpu_sampling.io.sql import SqlSource, find_database
from gpu_sampling.job.directory import JobDirectory
from gpu_sampling.job.store import JobStore
from gpu_sampling.utils.atomic import make_directory, write_atomically
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.temporary import make_temporary_directory

_REMEDY = "To continue it, omit the table. To append these rows, use `add`."


@contextmanager
def snapshot_database(data: Any, directory: JobDirectory | None, is_addition: bool = False) -> Iterator[Any]:
    """Yield the path of a snapshot if `data` is a database, or else `data`. Hold no lock when entering."""
    if (source := find_database(data)) is None or directory is None:
        yield source.make_temporary_snapshot() if source else data
    elif directory.has_job and not is_addition:
        yield _find_snapshot(source, directory.path / SNAPSHOT_FILE)
    else:
        with store_snapshot(source.write_snapshot, directory, is_addition, source) as path:
            yield path


def _find_snapshot(source: SqlSource, path: Path) -> Path:
    import pyarrow.parquet as pq

    stored = {}
    with suppress(OSError, ValueError, AttributeError):  # opening the job reports a damaged file
        stored = {key.decode(): value.decode() for key, value in pq.read_schema(path).metadata.items()}
    if stored != source.metadata and (source.query or stored.get("database") != source.database):
        describe = "the query {query!r} on {database}".format_map
        expected, actual = describe(stored) if stored else "another table", describe(source.metadata)
        raise InputError(f"The job in {path.parent} was created from {expected}, not {actual}. {_REMEDY}")
    return path


@contextmanager
def store_snapshot(
    write: Callable[[Path], None], directory: JobDirectory, is_addition: bool, source: SqlSource | None = None
) -> Iterator[Path]:
    """Yield the file that `write` creates, and delete it on exit unless job.json names it.

    It is as readable as the SQLite file of `source`, or else private. If `write` raises, nothing is created.
    """
    if is_addition:
        directory.require_job()
    path, store = directory.path / (SNAPSHOT_FILE if source else STDIN_FILE), JobStore(directory)
    with ExitStack() as stack:
        stack.callback(_remove_empty_directories, [parent for parent in path.parents if not parent.exists()])
        sources = (source and source.files) or [stack.enter_context(make_temporary_directory())]  # mode 700
        directory.create_directory(sources)
        with directory.translate_os_errors("written"):
            write(spooled := stack.enter_context(make_temporary_directory(directory.path)) / path.name)
        if is_addition:  # named by its content hash, so that it never replaces a different table
            with spooled.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            path = directory.path / PARTS_DIRECTORY / f"{path.stem}-{digest[:12]}{path.suffix}"
        with store.lock_commands():
            if is_written := is_addition or not directory.has_job:
                make_directory(path.parent, sources)
                with write_atomically(path, sources) as temporary_path:
                    shutil.copymode(temporary_path, spooled)
                    shutil.move(spooled, temporary_path)
            elif not path.exists() or not filecmp.cmp(spooled, path, shallow=False):
                raise InputError(f"The job in {directory.path} already has another table. {_REMEDY}")
    try:
        yield path
    finally:
        with suppress(InputError, OSError), store.lock_commands():
            is_used = directory.has_job and path.name.encode() in (directory.path / JOB_FILE).read_bytes()
            if is_written and not is_used:
                path.unlink()


def _remove_empty_directories(directories: list[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()
