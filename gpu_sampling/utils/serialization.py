"""State dicts, and the pickle-free archives that store them. See docs/formats.md."""

import io
import json
import os
import tokenize
import zipfile
import zlib
from dataclasses import field, fields
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from gpu_sampling.utils.atomic import SourcePaths, write_atomically
from gpu_sampling.utils.errors import InputError

# JSON-serializable data, with numeric NumPy arrays at any depth.
type StateDict = dict[str, Any]

MAX_ARCHIVE_BYTES = 1 << 30  # uncompressed; over twice the detector of the widest allowed table

_ARCHIVE_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError
_ARRAY_HEADER_ERRORS = SyntaxError, tokenize.TokenError, MemoryError
_RECORD_ERRORS = ValueError, LookupError, TypeError, AttributeError
# Raised by reading a file that is corrupt, truncated or of another format.
DESERIALIZATION_ERRORS = (*_ARCHIVE_ERRORS, *_ARRAY_HEADER_ERRORS, *_RECORD_ERRORS)


class StorageFormat(NamedTuple):
    name: str
    version: int

    @property
    def header(self) -> StateDict:
        return {"format": f"gpu_sampling {self.name}", "version": self.version}

    def is_format_of(self, path: Path) -> bool:
        """Return whether `path` is an archive of this format, in any version."""
        try:
            with path.open("rb") as file, zipfile.ZipFile(file) as archive:
                header = json.loads(bytes(_read_member(archive, "header.npy")))
            return header["format"] == self.header["format"]
        except (OSError, *DESERIALIZATION_ERRORS):
            return False

    def check_header(self, record: StateDict, path: object) -> None:
        """Raise ValueError for another format, so that each caller can add its own remedy."""
        if record["format"] != self.header["format"]:
            raise ValueError(f"expected the format {self.header['format']!r}, got {record['format']!r}")
        if record["version"] != self.version:
            raise InputError(
                f"{path} has {self.name} format {record['version']}, and this release reads formats up to "
                f"{self.version}. Upgrade gpu_sampling."
            )


JOB_FORMAT = StorageFormat("job", 3)
DETECTOR_FORMAT = StorageFormat("detector", 3)


def write_archive(path: str | os.PathLike[str], state: StateDict, sources: SourcePaths = ()) -> None:
    """Write an .npz file whose `header` member is `state` as JSON, with {"array": name} for each array."""
    arrays: dict[str, Any] = {}

    def extract_array(array: np.ndarray) -> StateDict:
        arrays[name := f"array_{len(arrays)}"] = array
        return {"array": name}

    header = np.frombuffer(json.dumps(state, default=extract_array).encode(), np.uint8)
    if (n_bytes := header.nbytes + sum(array.nbytes for array in arrays.values())) > MAX_ARCHIVE_BYTES:
        raise InputError(
            f"{path} would be too large to load: {n_bytes >> 20} MiB. Use fewer kinds or columns."
        )
    with write_atomically(path, sources) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, header=header, allow_pickle=False, **arrays)


def read_archive(path: str | os.PathLike[str]) -> StateDict:
    """Unreferenced arrays become top-level keys. Raises OSError or one of `DESERIALIZATION_ERRORS`."""
    with zipfile.ZipFile(path) as archive:
        n_bytes = sum(member.file_size for member in archive.infolist())
        if n_bytes > MAX_ARCHIVE_BYTES:
            raise ValueError(f"it unpacks to {n_bytes >> 20} MiB; the limit is {MAX_ARCHIVE_BYTES >> 20} MiB")
        arrays = {name.removesuffix(".npy"): _read_member(archive, name) for name in archive.namelist()}

    def restore_array(record: StateDict) -> Any:
        return arrays.pop(record["array"]) if record.keys() == {"array"} else record

    return json.loads(bytes(arrays.pop("header")), object_hook=restore_array) | arrays


def _read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Verify the CRC-32 first. `np.load` parses a corrupt array header, and may never reach the checksum."""
    return np.lib.format.read_array(io.BytesIO(archive.read(name)))


def read_finite_array(state: StateDict, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return `state[name]` as float64. Kernels do no bounds checks, so stored shapes are validated here."""
    array = np.array(state[name], np.float64)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"its array {name!r} must be finite with shape {shape}; its shape is {array.shape}")
    return array


def declare_field(key: str, **arguments: Any) -> Any:
    """Return a dataclass field that is stored under `key`, so that renaming it never changes a file."""
    return field(metadata={"key": key}, **arguments)


def dump_fields(instance: Any) -> StateDict:
    """Return the values of a dataclass whose fields all use `declare_field`, by stored key."""
    return {member.metadata["key"]: getattr(instance, member.name) for member in fields(instance)}


def load_fields[T](cls: type[T], record: StateDict) -> T:
    """The inverse of `dump_fields`. A missing key takes the default, and an unknown key raises KeyError."""
    names = {member.metadata["key"]: member.name for member in fields(cast(Any, cls))}
    return cls(**{names[key]: value for key, value in record.items()})
