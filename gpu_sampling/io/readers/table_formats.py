"""Table formats whose directory also holds superseded files. Only their metadata says which are live."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gpu_sampling.utils.atomic import get_file_version
from gpu_sampling.utils.errors import InputError

_LOG = "_delta_log"
_LOG_FILE = re.compile(r"\d{20}\.(json|checkpoint\.(.+\.)?(json|parquet))")
_UNSUPPORTED = {"Iceberg": "metadata/[v0-9]*.metadata.json*", "Hudi": ".hoodie", "Paimon": "schema/schema-0"}
_REMEDY = "Export its current rows to Parquet, with the program that wrote it."
# The first two are rejected only where they are in use. The others do not change how files are read.
_READER_FEATURES = "columnMapping|deletionVectors|timestampNtz|typeWidening|v2Checkpoint|vacuum|variant"


def find_delta_root(directory: Path) -> Path | None:
    return next((root for root in _iter_possible_roots(directory) if (root / _LOG).is_dir()), None)


def find_live_files(directory: Path) -> set[Path] | None:
    """Return the current files of the table that `directory` is part of, or None for a plain directory."""
    if delta_root := find_delta_root(directory):
        return {delta_root / path for path in _replay_log(delta_root, get_file_version(delta_root / _LOG))}
    for root in _iter_possible_roots(directory):
        if names := [name for name, marker in _UNSUPPORTED.items() if any(root.glob(marker))]:
            raise InputError(f"{root} is an Apache {names[0]} table, which is not supported. {_REMEDY}")
    return None


def _iter_possible_roots(directory: Path) -> Iterator[Path]:
    yield directory
    if "=" in directory.name or directory.name in (_LOG, "data"):  # Iceberg's files are in `data`
        yield from _iter_possible_roots(directory.parent)


@lru_cache(maxsize=4)
def _replay_log(root: Path, log_version: tuple[int, ...]) -> set[str]:
    """Apply the last complete checkpoint, then each later commit, as in Delta Lake's PROTOCOL.md."""
    names = sorted(path.name for path in (root / _LOG).iterdir() if _LOG_FILE.fullmatch(path.name))
    checkpoint, files, latest = list[str](), dict[str, Any](), dict[str, Any]()
    for _, group in groupby((name for name in names if "checkpoint" in name), lambda name: name[:20]):
        count = re.search(r"\.(\d{10})\.parquet", (parts := list(group))[-1])
        if not count or int(count[1]) <= len(parts):
            checkpoint = parts
    versions = range(int(checkpoint[0][:20]) + 1 if checkpoint else 0, int(max(names, default="0")[:20]) + 1)
    for commit in [checkpoint, *([f"{version:020}.json"] for version in versions)]:
        actions = [action for name in commit for action in _iter_actions(root / _LOG / name)]
        latest |= dict(actions)
        for path in (fields["path"] for kind, fields in actions if kind == "remove"):
            files.pop(unquote(path), None)
        files |= {unquote(fields["path"]): fields for kind, fields in actions if kind == "add"}
    if features := _list_unsupported_features(latest.get("protocol", {}), latest.get("metaData", {}), files):
        raise InputError(f"The Delta table {root} uses {features[0]}, which cannot be read. {_REMEDY}")
    return set(files)


def _iter_actions(path: Path) -> Iterator[tuple[str, Any]]:
    if not path.is_file():
        raise InputError(f"The Delta log lacks {path}, so the table's current files are unknown. Restore it.")
    if path.suffix == ".json":
        rows = list(map(json.loads, filter(bytes.strip, path.read_bytes().splitlines())))
    else:
        from pyarrow.parquet import ParquetFile

        rows = ParquetFile(path).read().to_pylist(maps_as_pydicts="strict")
    for kind, fields in (action for row in rows for action in row.items() if action[1]):
        yield kind, fields
        if kind == "sidecar":
            yield from _iter_actions(path.parent / "_sidecars" / Path(unquote(fields["path"])).name)


def _list_unsupported_features(protocol: Any, metadata: Any, files: dict[str, Any]) -> list[str]:
    keys = [f"/{key}=" for key in metadata.get("partitionColumns") or ()]
    mapping_mode = (metadata.get("configuration") or {}).get("delta.columnMapping.mode", "none")
    is_used = {
        **{name: not re.match(_READER_FEATURES, name) for name in protocol.get("readerFeatures") or ()},
        "column mapping": mapping_mode != "none",
        "deletion vectors": any(fields.get("deletionVector") for fields in files.values()),
        "files outside its directory": any(re.match(r"/|\w+:/|\.\./", path) for path in files),
        "random file prefixes": any(key not in unquote(f"/{path}") for path in files for key in keys),
    }
    return [name for name in is_used if is_used[name]]
