"""Listing of a pool's files, and the columns that Hive-style directory names add."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from gpu_sampling.io.column_names import normalize_name
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.readers.files import (
    FORMAT_BY_SUFFIX,
    SUPPORTED_FORMATS,
    detect_file_format,
    get_format_suffix,
    translate_read_errors,
)
from gpu_sampling.io.readers.table_formats import find_live_files
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import format_list
from gpu_sampling.utils.object_storage import ObjectPath, to_paths

_BACKUP = re.compile(r"(~|\.(bak|backup|old|orig|te?mp|swp|crdownload))$", re.IGNORECASE)
_SHARD_SUFFIX = re.compile(r"(\.(txt|dat|data|part|\d+))?")


class FileListing(NamedTuple):
    files: list[Path]
    warnings: list[str]  # about skipped files


def list_files(paths: Sequence[str | os.PathLike[str]], options: ReadOptions | None = None) -> FileListing:
    """List files in the order of `paths`, and within a directory in natural order: part 2 before part 10."""
    files: list[Path] = []
    warnings, find_cached = [], cache(find_live_files)
    for path in (roots := expand_paths(paths)):
        with translate_read_errors(path, "a table"):
            if not path.is_dir() and not path.is_file():
                problem = "is not a regular file: save it first" if path.exists() else "does not exist"
                raise InputError(f"{path} {problem}.")
            is_listed_file = len(roots) > 1 and path.suffix == ".parquet" and path.is_file()  # as by `*`
            if is_listed_file and (live := find_cached(path.parent)) is not None and path not in live:
                warnings.append(f"Not read: {path} is not in the current version of its Delta table.")
                continue
            entries = list(_iter_entries(path)) if path.is_dir() else [path]
            tables = _select_tables(entries, options or ReadOptions()) if path.is_dir() else entries
        if not tables:
            raise InputError(f"The directory {path} has no {SUPPORTED_FORMATS} file.")
        if skipped := [str(other.relative_to(path)) for other in sorted(set(entries).difference(tables))]:
            warnings.append(f"Not read in {path}: {format_list(skipped)}. To read one, pass its path too.")
        files += tables
    if roots and not files:
        raise InputError(f"{roots[0]} is a superseded file of a Delta table. Pass the table's directory.")
    seen: set[Path] = set()
    for path in files:
        if path.resolve() in seen:
            raise InputError(f"{path} is given twice, which would count its rows twice. Name it once.")
        seen.add(path.resolve())
    return FileListing(files, warnings)


def expand_paths(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Make `paths` absolute and expand `*`, which neither Python nor a Windows shell does."""
    expanded: list[Path] = []
    for path in (path.expanduser().absolute() for path in to_paths(paths)):
        matches = _find_matches(path) if "*" in str(path) and not path.exists() else ()
        expanded += sorted(filter(_is_visible, matches), key=make_natural_sort_key) or [path]
    return expanded


def _find_matches(path: Path) -> Iterable[Path]:
    pattern = "*".join(map(glob.escape, str(path).split("*")))
    if isinstance(path, ObjectPath):
        return path.parents[-2].glob(pattern.split("/", 3)[3])
    return map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207


def parse_hive_partitions(
    files: Sequence[Path], given: Sequence[Path]
) -> list[tuple[dict[str, str], set[str]]]:
    """Return for each file the values of its `key=value` directories, and the keys that are pool columns.

    Those are the keys below a directory in `given`, or below the common parent of all `files`.
    """
    first, last = min(files), max(files)  # what contains both contains all
    roots = {*given, next(filter(last.is_relative_to, (first, *first.parents)), first)}
    partitions = []
    for file in files:
        values, pool_keys, is_below_root = dict[str, str](), set[str](), False
        for directory in reversed(file.parents):
            key, equals, value = directory.name.partition("=")
            if key and equals:
                values[unquote(key)] = unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
                if is_below_root:
                    pool_keys.add(unquote(key))
            is_below_root |= directory in roots
        partitions.append((values, pool_keys))
    return partitions


def make_natural_sort_key(path: Path) -> list[tuple[list[str | int], str]]:
    return [
        ([int(run) if i % 2 else run for i, run in enumerate(re.split(r"([0-9]+)", name))], name)
        for name in path.parts
    ]


def _is_visible(path: Path) -> bool:
    return not path.name.startswith((".", "_", "~$"))


def _has_table_suffix(path: Path) -> bool:
    return get_format_suffix(path) in FORMAT_BY_SUFFIX and not path.is_dir()


def _iter_entries(directory: Path) -> Iterator[Path]:
    """Recurse into subdirectories that are partitions (`year=2024`), or into all if there is no table here.

    `pyarrow.dataset` supports one format only, sorts part 10 before part 2, and imports pandas (0.14 s).
    """
    entries = sorted(filter(_is_visible, directory.iterdir()), key=make_natural_sort_key)
    if (live := find_live_files(directory)) is not None:  # in object storage, it reuses that listing
        yield from sorted((path for path in live if directory in path.parents), key=make_natural_sort_key)
        return
    has_tables = any(map(_has_table_suffix, entries))
    for path in entries:
        if path.is_dir() and ("=" in path.name or not has_tables):
            yield from _iter_entries(path)
        else:
            yield path


def _select_tables(entries: list[Path], options: ReadOptions) -> list[Path]:
    """Select the files with a table suffix, and others with the same columns or the same name pattern."""
    tables = list(filter(_has_table_suffix, entries))
    others = [p for p in entries if not _has_table_suffix(p) and p.is_file() and not _BACKUP.search(p.name)]
    if not others:
        return tables
    headers = {path: _read_header(path, options) for path in others}
    candidates = tables or sorted(others, key=lambda path: -path.stat().st_size)
    candidate_headers = (headers.get(path) or _read_header(path, options) for path in candidates)
    reference = next(filter(None, candidate_headers), [])
    selected = {*tables, *(path for path in others if _matches_header(headers[path], reference))}
    stems, patterns = set(map(_get_stem, selected)), set(map(_get_name_pattern, selected))
    for path in others:  # a shard that is damaged or has other columns must raise later, not be skipped
        is_shard = _SHARD_SUFFIX.fullmatch(get_format_suffix(path)) and _get_name_pattern(path) in patterns
        if is_shard and _get_stem(path) not in stems:
            selected.add(path)
    return [path for path in entries if path in selected]


def _get_stem(path: Path) -> str:
    return re.sub(r"(\.[a-zA-Z]\w*)+$", "", path.name)


def _get_name_pattern(path: Path) -> str:
    return re.sub(r"\d+", "0", _get_stem(path))


def _read_header(path: Path, options: ReadOptions) -> list[str]:
    """Return the column names, "" for an unnamed one. Empty if the file is not a table or is slow to open."""
    from gpu_sampling.io.readers import delimited, parquet, records

    with suppress(InputError):
        file_format = detect_file_format(path)
        if file_format == "text":
            (table,) = delimited.read_delimited(path, options)
            return table.layout.header if table.layout.numeric_columns or len(table.layout.header) > 1 else []
        if file_format == "parquet":
            return [column.name for column in parquet.open_parquet_fragment(path, options).columns]
        if file_format in ("json", "feather"):
            return next((batch.schema.names for batch in records.READERS[file_format](path, options)), [])
    return []


def _matches_header(header: list[str], reference: list[str]) -> bool:
    actual, expected = ({normalize_name(name) for name in names if name} for names in (header, reference))
    if actual or expected:
        return 2 * len(actual & expected) > max(len(actual), len(expected))
    return len(header) == len(reference) > 0
