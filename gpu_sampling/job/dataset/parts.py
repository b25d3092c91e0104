"""The parts of a stored job's pool, and the records that show whether one has changed."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_sampling.backends.hashing import compute_splitmix64
from gpu_sampling.execution import Block, Pool
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.parallel import concatenate_lists, reduce_in_parallel
from gpu_sampling.io.readers.directories import expand_paths, list_files
from gpu_sampling.io.readers.files import translate_read_errors
from gpu_sampling.utils.atomic import compute_file_checksum, get_file_version
from gpu_sampling.utils.errors import InputError, Option, TableChangedError
from gpu_sampling.utils.object_storage import ObjectPath, format_uri, map_paths, to_path, to_paths
from gpu_sampling.utils.serialization import StateDict, declare_field

_REMEDY = "The labels are safe. Restore the original."


@dataclass(frozen=True)
class PoolPart:
    """One table of the pool. Its rows are numbered after those of the parts before it."""

    n_rows: int = declare_field("n_rows")
    options: ReadOptions = declare_field("options")
    locations: list[StateDict] = declare_field("places", default_factory=list)  # absolute and job-relative
    # If not None, the part is exactly these files, whatever else its directories hold. Each is an index into
    # `locations` and a relative path, which is "" if the location is a file.
    pinned_files: list[list[Any]] | None = declare_field("only", default=None)
    files: list[StateDict] = declare_field("files", default_factory=list)  # name, size, timestamps, CRC-32
    checksum: str | None = declare_field("checksum", default=None)  # of the rows, for in-memory data
    drift: list[str] = declare_field("drift", default_factory=list)  # the findings when the part was added

    @property
    def paths(self) -> list[Path]:
        """The files and directories to read."""
        roots = [to_path(location["path"]) for location in self.locations]
        if self.pinned_files is None:
            return roots
        return [roots[index] / relative_path for index, relative_path in self.pinned_files]


type AttachFiles = Callable[[PoolPart, Sequence[Any], Path], PoolPart]


def attach_files(part: PoolPart, paths: Sequence[Any], directory: Path) -> PoolPart:
    """`part` with its files at `paths`. Raises InputError if they differ from its recorded files."""
    roots = expand_paths(paths)
    if part.pinned_files is not None and len(roots) != len(part.locations):
        raise InputError(f"The job's pool was given as {len(part.locations)} paths; got {len(roots)}.")
    base = directory.resolve()
    locations = [{"path": format_uri(root), "from_job": make_relative(root, base)} for root in roots]
    part = replace(part, locations=locations)
    files = list_files(part.paths, part.options).files
    if part.files and len(files) != len(part.files):
        message = f"The job's pool had {len(part.files)} files and now has {len(files)}. {_REMEDY}"
        if len(files) > len(part.files):
            message += " To append new files, use the `add` command."
        raise TableChangedError(message)
    return replace(part, files=describe_files(files, part.files))


def make_relative(path: str | Path, base: str | Path) -> str:
    """Return `path` relative to `base`, with slashes. On another Windows drive it stays absolute."""
    if isinstance(path := to_path(path), ObjectPath):
        return format_uri(path)
    with suppress(ValueError):
        path = os.path.relpath(path, base)
    return str(path).replace(os.path.sep, "/")


def pin_files(part: PoolPart, roots: Sequence[Path], files: Iterable[tuple[int, Path]]) -> PoolPart:
    """Restrict `part` to `files`, each of which is an index into `roots` and a path under that root."""
    pinned = [[index, "/".join(file.relative_to(roots[index]).parts)] for index, file in files]
    return replace(part, pinned_files=pinned)


def exclude_files(part: PoolPart, added: Sequence[Path], directory: Path) -> PoolPart:
    """Pin `part` to its current files if any of `added` is inside one of its directories."""
    if part.pinned_files is not None:
        return part
    excluded, names = {path.resolve() for path in added}, {file["name"] for file in part.files}
    for roots in map(expand_paths, list_candidate_paths(part, directory)):
        if not all(root.exists() for root in roots):
            continue
        files = [(i, file) for i, root in enumerate(roots) for file in list_files([root], part.options).files]
        retained = [(i, file) for i, file in files if file.name in names and file.resolve() not in excluded]
        if len(retained) == len(part.files) and any(file.resolve() in excluded for _, file in files):
            return pin_files(part, roots, retained)
    return part


def describe_files(paths: Sequence[Path], expected: Sequence[StateDict] = ()) -> list[StateDict]:
    """Compute `PoolPart.files` in parallel. Raises InputError for a file that differs from `expected`."""
    expected = expected or [{}] * len(paths)
    if not paths or isinstance(paths[0], ObjectPath):  # the workers would not have the listing
        return map_paths(_describe_file, paths, expected)
    return reduce_in_parallel(_describe_pair, list(zip(paths, expected, strict=True)), concatenate_lists)


def verify_files(paths: Sequence[Path], expected: Sequence[StateDict]) -> list[StateDict]:
    """A serial `describe_files`, for files that rarely change. A deleted file cannot misalign any label."""
    paths = to_paths(paths)
    return map_paths(lambda path, old: _describe_file(path, old) if path.exists() else old, paths, expected)


def find_files(part: PoolPart, directory: Path, attach: AttachFiles) -> PoolPart:
    """Locate the part's files by their job-relative paths, or else by their absolute paths."""
    if not part.files:
        raise InputError(
            f"The job in {directory} was created from data in memory. Pass it: gs.Job(X, directory=...)."
        )
    relative, absolute = list_candidate_paths(part, directory)
    message = f"The job's table is no longer at {', '.join(absolute)}. Restore it, or give its new path with "
    error = InputError(message, Option("X", ...), ".")
    for paths in (relative, absolute):
        if all(path.exists() for path in to_paths(paths)):
            try:
                return attach(part, paths, directory)
            except InputError as mismatch:
                error = mismatch
    raise error


def list_candidate_paths(part: PoolPart, directory: Path) -> tuple[list[str], list[str]]:
    """The part's job-relative paths resolved against `directory`, and its recorded absolute paths."""
    base, stored = directory.resolve(), [location["from_job"] for location in part.locations]
    relative = [path if "://" in path else os.path.normpath(base / path) for path in stored]
    return relative, [location["path"] for location in part.locations]


def attach_checksum(part: PoolPart, pool: Pool) -> PoolPart:
    """`part` with the checksum of in-memory data. Raises InputError if it differs from the recorded one."""
    checksum = f"{sum(pool.map_blocks(_compute_block_checksum)) % 2**64:016x}"
    if part.checksum not in (None, checksum) or part.n_rows != pool.n_rows:
        message = "X does not hold the rows that the job was created from, in order."
        raise TableChangedError(f"{message} {_REMEDY}")
    return replace(part, checksum=checksum)


def check_outside_pool(paths: Sequence[Any], directory: Path) -> None:
    """A pool directory is searched for tables, so it must not contain the job directory."""
    if any(directory.resolve().is_relative_to(to_path(path).expanduser().resolve()) for path in paths):
        raise InputError(f"The job directory {directory} is inside the pool's directory. Choose another.")


def _describe_pair(pair: tuple[Path, StateDict]) -> list[StateDict]:
    return [_describe_file(*pair)]


def _describe_file(path: Path, expected: StateDict) -> StateDict:
    with translate_read_errors(path, "a table"):
        size, *times = get_file_version(path)  # includes the ctime, which `cp -p` cannot preserve
        record = {"name": path.name, "bytes": size, "times_ns": times}
        if record.items() <= expected.items():
            return expected
        checksum = compute_file_checksum(path)
    if expected and (expected["bytes"], expected["crc32"]) != (size, checksum):
        raise TableChangedError(
            f"{path} has changed since the job began, so its rows may have moved: expected size and CRC-32 "
            f"{expected['bytes'], expected['crc32']}, got {size, checksum}. {_REMEDY}"
        )
    return record | {"crc32": checksum}


def _compute_block_checksum(block: Block) -> int:
    hashes = block.backend.to_host(block.backend.hash_rows(block.values[:, block.batch.exact_columns]))
    return int((hashes * (compute_splitmix64(0, np.arange(block.start, block.stop)) | 1)).sum())
