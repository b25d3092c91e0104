"""Opening a pool's files as one table: each is read by its format's reader, then columns are unified."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpu_sampling.io.concatenated_table import add_constant_columns, unify_columns
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.readers import delimited, directories, frames
from gpu_sampling.io.readers.files import EmptyFileError, detect_file_format
from gpu_sampling.io.table import Fragment, Table
from gpu_sampling.preprocessing import parsing
from gpu_sampling.preprocessing.feature_store import FeatureStore
from gpu_sampling.preprocessing.parsed_files import Parser, load_fragments
from gpu_sampling.utils.atomic import get_file_version
from gpu_sampling.utils.object_storage import map_paths


def open_files(
    paths: Sequence[Any], options: ReadOptions, store: FeatureStore, fitted_names: Collection[str] | None
) -> Table:
    """`fitted_names` are the columns of the pool on which a detector or job was fitted, if there is one."""
    files, warnings = directories.list_files(paths, options)
    fragments, empty_fragments, by_file = [], [], _open_fragments(files, options, store)
    hive_partitions = directories.parse_hive_partitions(files, directories.expand_paths(paths))
    for index, (values, inner_keys) in enumerate(hive_partitions):
        opened = by_file.get(index, [])
        non_empty = [fragment for fragment in opened if any(group.n_rows for group in fragment.row_groups)]
        if not non_empty:
            empty_fragments += opened
            if len(files) > 1:
                warnings.append(f"{files[index]} has no rows.")
        for fragment in non_empty:
            keys = set(fitted_names or ())
            # Without a header, columns are matched by position, so none may be added to `fitted_names`.
            if fitted_names is None or fragment.has_header:
                keys |= inner_keys
            keys -= {column.name for column in fragment.columns}
            constants: dict[str, str | None] = {key: values[key] for key in values if key in keys}
            fragments.append(add_constant_columns(fragment, constants))
    if not fragments and not empty_fragments:
        raise EmptyFileError.from_path(files[0])
    first, *others = unify_columns(fragments) if fragments else empty_fragments[:1]
    return Table([replace(first, warnings=(*warnings, *first.warnings)), *others], files)


def _open_fragments(
    files: list[Path], options: ReadOptions, store: FeatureStore
) -> dict[int, list[Fragment]]:
    """Return the fragments by file index. An empty file has none."""
    fragments, to_parse = {}, {}

    def open_file(path: Path, index: int) -> None:
        with suppress(EmptyFileError):
            if (file_format := detect_file_format(path)) == "parquet":
                from gpu_sampling.io.readers.parquet import open_parquet_fragment

                fragments[index] = [open_parquet_fragment(path, options)]
            elif file_format == "npy":
                fragments[index] = [frames.open_npy_fragment(path, options)]
            else:
                get_file_version(path)  # an object's version costs a request, and is then cached
                to_parse[index] = path, _make_parser(file_format, options)

    map_paths(open_file, files, range(len(files)))
    return fragments | load_fragments(store, dict(sorted(to_parse.items())), options)


def _make_parser(file_format: str, options: ReadOptions) -> Parser:
    if file_format == "text":
        return partial(parsing.parse_text, delimited.read_delimited, options)
    if file_format == "workbook":
        from gpu_sampling.io.readers.workbook import read_workbook

        return partial(parsing.parse_text, read_workbook, options)
    from gpu_sampling.io.readers.records import READERS

    is_json = file_format == "json"
    return partial(parsing.parse_records, READERS[file_format], options, allows_missing_columns=is_json)
