"""File format detection, decompression and decoding."""

from __future__ import annotations

import codecs
import io
import lzma
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpu_sampling.io.options import ReadOption
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.object_storage import ObjectPath

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}  # supported by Arrow
COMPRESSIONS = (*CODECS, ".xz", ".zip")
SUPPORTED_FORMATS = "CSV, TSV, Parquet, Feather, JSON Lines, xlsx or .npy"
FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "text"),
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".feather", ".arrow", ".arrows", ".ipc"), "feather"),
    **dict.fromkeys((".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
    ".npy": "npy",
}
_UNSUPPORTED_SUFFIXES = (".npz", ".pkl", ".pickle", ".h5", ".tar", ".html")
_SIGNATURES = {  # the magic bytes of each file format and compression
    "parquet": rb"PAR1[\x00-\x08\x14-\x1f]",
    "feather": rb"ARROW1\x00|FEA1\x00|\xff\xff\xff\xff",
    "npy": rb"\x93NUMPY",
    "workbook": rb"\xd0\xcf\x11\xe0",
    ".gz": rb"\x1f\x8b",
    ".bz2": rb"BZh\d1AY",
    ".zst": rb"\x28\xb5\x2f\xfd",
    ".lz4": rb"\x04\x22\x4d\x18",
    ".xz": rb"\xfd7zXZ",
    ".zip": rb"PK\x03\x04",
}
_JSON_RECORD = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"(\\.|[^"\\])*"\s*:')


class EmptyFileError(InputError):
    """An error for a single input. Among several files, an empty one is a partition with no rows."""

    @classmethod
    def from_path(cls, source_name: object) -> EmptyFileError:
        return cls(f"{source_name} is empty. Export it again.")


def infer_format_from_name(path: Path) -> str:
    """An unknown suffix, such as .txt or .data, means text."""
    suffix = get_format_suffix(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path} is a {suffix} file. Save it as {SUPPORTED_FORMATS}.")
    return "json" if suffix == ".json" else FORMAT_BY_SUFFIX.get(suffix, "text")


def detect_file_format(path: Path) -> str:
    """Detect the format from the magic bytes, or else from the name."""
    with translate_read_errors(path, "a table"):
        if not path.stat().st_size:
            raise EmptyFileError.from_path(path)
        if isinstance(path, ObjectPath) and get_format_suffix(path) in FORMAT_BY_SUFFIX:  # saves 2 requests
            return infer_format_from_name(path)
        if (signature := read_signature(path)) and signature not in COMPRESSIONS:
            return signature
        if (file_format := infer_format_from_name(path)) != "text":
            return file_format
        with open_bytes(path) as file:
            return "json" if _JSON_RECORD.match(file.read(4096)) else file_format


def read_signature(path: Path) -> str:
    """Return the file format or compression that the magic bytes indicate, or ""."""
    with path.open("rb", buffering=0) as file:
        start = file.read(8)
    signature = next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, start)), "")
    if signature == ".zip":
        with zipfile.ZipFile(path) as archive:
            if any(re.match(r"xl/workbook\.|content\.xml", name) for name in archive.namelist()):
                return "workbook"
    return signature


def get_format_suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def open_input_file(path: Path) -> Any:
    """Open a seekable Arrow file."""
    import pyarrow as pa

    return path.open("rb") if isinstance(path, ObjectPath) else pa.OSFile(str(path))


@contextmanager
def use_local_copy(path: Path) -> Iterator[None]:
    """Within the block, an object in object storage is read from one temporary download."""
    with translate_read_errors(path, "a table"):
        copy = Path(os.fspath(path))
    try:
        yield
    finally:
        if isinstance(path, ObjectPath):
            copy.unlink(missing_ok=True)


def open_bytes(path: Path) -> Any:
    """Open a decompressed byte stream. The magic bytes take precedence over the suffix."""
    import pyarrow as pa

    compression = read_signature(path) or path.suffix.lower()
    if compression == ".xz":
        return lzma.open(path)
    if compression != ".zip":
        return pa.input_stream(open_input_file(path), compression=CODECS.get(compression))
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/", name)]
        if len(members) != 1:
            raise InputError(f"{path} holds {len(members)} files; expected one. Unzip it first.")
        return archive.open(members[0])


@contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
    try:
        with io.TextIOWrapper(open_bytes(path), encoding, newline=newline) as file:
            yield file
    except UnicodeError:
        raise make_decoding_error(path, encoding) from None


def make_decoding_error(path: Path, encoding: str) -> InputError:
    """The error names the first undecodable line, and suggests encodings other than `encoding`."""
    line_number, line = 1, ""
    with suppress(UnicodeError), io.TextIOWrapper(open_bytes(path), encoding, "replace") as file:
        while (line := file.readline(1 << 20)) and "\ufffd" not in line and "\0" not in line:
            line_number += line.endswith("\n")
    encodings = {
        "utf-8": "most programs write",
        "cp1252": "Excel's plain CSV is often",
        "utf-16": "Excel's Unicode text is",
    }
    hints = [f"{hint} {name}" for name, hint in encodings.items() if name != codecs.lookup(encoding).name]
    return InputError(
        f"{path} is not {encoding} text: see line {line_number:,}. Give its encoding with ",
        ReadOption("encoding"),
        f": {'; '.join(hints)}. If it is not a text file, save it as {SUPPORTED_FORMATS}.",
    )


@contextmanager
def translate_read_errors(path: Path, file_format: str) -> Iterator[None]:
    """Re-raise any error as an InputError that names `path`. Each library has its own error types."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: permission is denied.") from error
    except FileNotFoundError as error:
        raise InputError(f"{path} no longer exists. Restore it, or run the command again.") from error
    except Exception as error:
        if isinstance(path, ObjectPath) and re.search("AWS Error|google::cloud|Azure", str(error)):
            raise path.make_error(error) from None
        raise InputError(
            f"{path} cannot be read as {file_format}: {str(error).strip().rstrip('.')}. "
            "If it is damaged or truncated, export it again."
        ) from error
