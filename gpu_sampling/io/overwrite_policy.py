"""Output path checks. Inputs and job files are never overwritten; other files only with `force`."""

import itertools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpu_sampling.io.job_layout import is_job_path
from gpu_sampling.io.readers.directories import list_files
from gpu_sampling.io.readers.files import CODECS, COMPRESSIONS, infer_format_from_name
from gpu_sampling.utils.atomic import check_replaceable
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.object_storage import ObjectPath, to_path

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def check_table_output(
    path: str | Path | None,
    tables: Sequence[str | Path],
    *inputs: str,
    force: bool,
    allows_any_suffix: bool = False,
) -> None:
    """Validate an output table's `path` before any long computation. None means standard output."""
    if path is None:
        return
    check_path = check_output_path if allows_any_suffix else check_table_path
    path = check_path(path, [*list_table_files(tables), *inputs])
    if not isinstance(path, ObjectPath) and is_job_path(path):
        raise InputError(f"{path} is reserved by its job. Choose another name for the output.")
    for table in map(to_path, tables):
        if path.resolve().is_relative_to(table.expanduser().resolve()):
            raise InputError(f"{path} would become part of the pool {table}. Choose another directory.")
    if not force:
        check_replaceable(path)


def check_image_output(path: str | Path, tables: Sequence[str], *, force: bool) -> Path:
    path = check_output_path(path, list_table_files(tables))
    if path.suffix.lower() not in _IMAGE_SUFFIXES:
        suffixes = ", ".join(_IMAGE_SUFFIXES)
        raise InputError(f"{path} has an unsupported image suffix. Expected one of {suffixes}.")
    if not force:
        check_replaceable(path)
    return path


def check_table_path(path: str | Path, inputs: Sequence[str | Path]) -> Path:
    """Raise InputError unless `path` is a valid output path with the suffix of a writable table format."""
    path = check_output_path(path, inputs)
    file_format, suffix = infer_format_from_name(path), path.suffix.lower()
    is_codec_supported = suffix not in COMPRESSIONS or (file_format == "text" and suffix in CODECS)
    if file_format not in ("text", "parquet") or not is_codec_supported:
        raise InputError(f"{path} has an unsupported suffix. Expected .csv, .tsv, .csv.gz or .parquet.")
    return path


def check_output_path(path: str | Path, inputs: Sequence[str | Path]) -> Path:
    """Raise InputError if `path` is one of `inputs` or cannot be written, whatever its format."""
    path = to_path(path).expanduser()
    if path.exists() and any(_is_same_file(path, to_path(source)) for source in inputs):
        raise InputError(f"{path} is an input, and would be overwritten. Choose another name for the output.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Name a file for the output.")
    if not isinstance(path, ObjectPath) and not (os.access(path.parent, os.W_OK) and path.parent.is_dir()):
        raise InputError(f"{path} cannot be written: the directory {path.parent} is missing or read-only.")
    return path


def _is_same_file(path: Path, other: Path) -> bool:
    if isinstance(path, ObjectPath) or isinstance(other, ObjectPath):
        return path == other
    return other.exists() and path.samefile(other)


def choose_output_path(name: str) -> Path:
    """Return an unused path in the working directory or, if that is read-only, in a temporary one."""
    directory = Path.cwd() if os.access(".", os.W_OK) else Path(tempfile.mkdtemp(prefix="gpu-sampling-"))
    return find_unused_path(directory / name)


def find_unused_path(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(itertools.filterfalse(os.path.lexists, itertools.chain([path], numbered)))


def list_table_files(tables: Sequence[str | Path]) -> list[Path]:
    return list_files(tables).files
