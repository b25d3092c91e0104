"""The feature store: costly results, materialised once and keyed by a digest of their inputs.

An entry has a name and a key. A name holds one version at a time, so stale entries do not accumulate.
An entry that is missing, corrupt or stored under another key loads as None, and the caller computes it
again. No entry is more readable than its `sources`, the files from which it was computed.
"""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from gpu_sampling.utils.atomic import SourcePaths, get_file_version, make_directory, write_atomically
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.serialization import DESERIALIZATION_ERRORS, StateDict, read_archive, write_archive
from gpu_sampling.utils.temporary import make_temporary_directory


def compute_key(*inputs: Any) -> str:
    """Return a digest of `inputs`, each of which is bytes, or JSON-serialisable but for its arrays."""
    digest = hashlib.blake2b(digest_size=16)
    for value in inputs:
        content = value if isinstance(value, bytes) else json.dumps(value, default=_describe_array).encode()
        digest.update(b"%d:%b" % (len(content), content))
    return digest.hexdigest()


def _describe_array(array: np.ndarray) -> list[Any]:
    return [array.dtype.str, array.shape, compute_key(array.tobytes())]


class FeatureStore:
    """A directory of entries. With `directory=None` it is temporary, and lives as long as this object."""

    def __init__(self, directory: str | Path | None = None) -> None:
        self.is_persistent = directory is not None
        if directory is None:
            directory = (stack := ExitStack()).enter_context(make_temporary_directory())
            weakref.finalize(self, stack.close)
        self.directory = Path(directory).absolute()

    def load_state(self, name: str, key: str) -> StateDict | None:
        """Return the state that `save_state` stored under this name and key, or None."""
        with suppress(OSError, *DESERIALIZATION_ERRORS):
            state = read_archive(self.directory / f"{name}.npz")
            if state.pop("key") == key:
                return state
        return None

    def save_state(self, name: str, key: str, state: StateDict, sources: SourcePaths) -> None:
        """Store a state that fits in memory. A failed write is ignored: it only costs a recomputation."""
        with suppress(OSError, InputError):
            make_directory(self.directory, sources)
            write_archive(self.directory / f"{name}.npz", {**state, "key": key}, sources)

    def reset_entries(self, entries: Sequence[PartitionedEntry]) -> None:
        """Create the directory, and delete the entries' files."""
        make_directory(self.directory, [source for entry in entries for source in entry.sources])
        names = {entry.name for entry in entries}
        for path in self.directory.iterdir():
            if not names.isdisjoint(accumulate(path.stem.split("-"), "{}-{}".format)):
                path.unlink(missing_ok=True)

    def delete_files(self, pattern: str, retained_prefixes: tuple[str, ...] = ()) -> None:
        """Errors are ignored: the store may be read-only, and Windows cannot delete a mapped file."""
        for path in self.directory.glob(pattern):
            if not path.name.startswith(retained_prefixes):
                with suppress(OSError):
                    path.unlink()


@dataclass(frozen=True)
class PartitionedEntry:
    """An entry that may exceed memory: files that threads or workers write, then a JSON index.

    The index is written last, and its checksum covers the key and the version of every partition.
    """

    store: FeatureStore
    name: str
    key: str
    sources: SourcePaths
    suffix: str = ".arrow"

    def get_path(self, partition: str) -> Path:
        return self.store.directory / f"{self.name}-{partition}{self.suffix}"

    def write_partition(self, partition: str) -> AbstractContextManager[Path]:
        """Yield the path to write. No other process reads a temporary store, so it needs no rename."""
        path, is_shared = self.get_path(partition), self.store.is_persistent
        return write_atomically(path, self.sources, is_cache=True) if is_shared else nullcontext(path)

    def delete_partitions(self) -> None:
        self.store.delete_files(self.get_path("*").name)

    def load_metadata(self) -> Any:
        """Return the metadata that `commit_partitions` stored, or None if the entry is invalid."""
        with suppress(OSError, *DESERIALIZATION_ERRORS):
            index = json.loads(self._index_path.read_bytes())
            if index["checksum"] == self._compute_checksum(index["metadata"], index["partitions"]):
                return index["metadata"]
        return None

    def commit_partitions(self, metadata: Any, partitions: Iterable[str]) -> None:
        """Make the written `partitions` and their JSON-serialisable `metadata` valid for later processes."""
        if self.store.is_persistent:
            names = sorted(set(partitions))
            index = {"metadata": metadata, "partitions": names}
            index["checksum"] = self._compute_checksum(metadata, names)
            with write_atomically(self._index_path, self.sources, is_cache=True) as temporary_path:
                temporary_path.write_text(json.dumps(index))

    @property
    def _index_path(self) -> Path:
        return self.store.directory / f"{self.name}.json"

    def _compute_checksum(self, metadata: Any, partitions: list[str]) -> str:
        return compute_key(self.key, metadata, [get_file_version(self.get_path(name)) for name in partitions])
