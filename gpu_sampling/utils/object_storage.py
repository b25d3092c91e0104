"""Paths in object storage, on `pyarrow.fs`. See docs/object-storage.md."""

from __future__ import annotations

import glob
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from gpu_sampling.utils.errors import InputError, TableChangedError
from gpu_sampling.utils.temporary import get_process_directory

SCHEMES = "s3|gs|gcs|abfs|abfss"
# `Path` reduces "//" to "/". A secret key may have an unescaped "/", and an object's key may have "@" or "?".
_URI = re.compile(
    r"(?s)([a-zA-Z][\w+.-]+)://?(?:([^/:?]*:.*?)@(?![^/?]*@))?([^/?]*)(.*?)(?:\?([\w.&-]+=.*))?"
)
_PUBLIC_OPTIONS = (
    r"region|scheme|endpoint_override|\w*tls\w*|project_id|retry_\w+|credential_kind|\w+_authority"
)
_DENIED = r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|(Expired|Invalid)Token|PERMISSION_|UNAUTHENTICATED|\b40[13] "
_UNREACHABLE = r"NETWORK_CONNECTION|CURL error|Fail to get a new connection"
_SIGNED_CONTENT_TYPE = b"application/octet-stream; producer=gpu_sampling"  # Arrow writes no custom metadata
_MAX_CLOCK_SKEW_SECONDS = 900  # S3 refuses requests beyond it
_THREAD_COUNT, _MAX_SINGLE_LOOKUPS, _TRANSFER_BYTES = 16, 8, 1 << 26
_SMALL_BYTES, _MAX_SMALL_OBJECTS = 1 << 16, 2048  # Arrow requests that many bytes for any Parquet footer

_private_uris: dict[str, str] = {}  # by public URI, so that a job finds the credentials that it cannot store


def to_path(path: str | os.PathLike[str]) -> Path:
    """Return an `ObjectPath` for a URI, or else a local path. Show the result: it has no credentials."""
    if isinstance(path, ObjectPath) or not (match := _URI.fullmatch(os.fspath(path))):
        return path if isinstance(path, Path) else Path(path)
    scheme, userinfo, host, key, query = match[1].lower(), *match.groups("")[1:]
    if not re.fullmatch(SCHEMES, scheme):
        raise InputError(f"The URI scheme {scheme}:// is not supported. Expected a path, s3, gs or abfs.")
    options = "&".join(filter(re.compile(rf"({_PUBLIC_OPTIONS})=((?!@|%40).)*").fullmatch, query.split("&")))
    uri = f"{scheme}://{host}?{options}"
    if userinfo or query != options:
        _private_uris[uri] = f"{scheme}://{userinfo and quote(unquote(userinfo), ':') + '@'}{host}?{query}"
    return ObjectPath(f"{scheme}:{host}{key}", _Bucket(uri, _private_uris.get(uri, uri)))


def to_paths(items: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Like `to_path`, with new metadata. Many objects are looked up by listing their tables' directories."""
    paths, buckets, is_partitioned = list(map(to_path, items)), dict[str, _Bucket](), dict[Any, bool]()
    for index, path in enumerate(paths):
        if isinstance(path, ObjectPath):
            bucket = buckets.setdefault(path.bucket.uri, _Bucket(path.bucket.uri, path.bucket.private_uri))
            paths[index] = path = ObjectPath(path, bucket)
            root = next(parent for parent in path.parents if "=" not in parent.name)
            if len(paths) > _MAX_SINGLE_LOOKUPS and root.parts:
                is_partitioned[root] = is_partitioned.get(root) or root != path.parent
    with suppress(AccessDeniedError):
        map_paths(ObjectPath.list_objects, list(is_partitioned), is_partitioned.values())
    return paths


def format_uri(path: Path) -> str:
    """Return the text from which `to_path` restores `path`: with connection options, without credentials."""
    options = path.bucket.uri.partition("?")[2] if isinstance(path, ObjectPath) else ""
    return f"{path}?{options}" if options else str(path)


def map_paths[T](function: Callable[..., T], paths: Sequence[Path], *others: Iterable[Any]) -> list[T]:
    """Like `map`, but on threads if a path is in object storage, where each request has a long latency."""
    if not any(isinstance(path, ObjectPath) for path in paths):
        return list(map(function, paths, *others))
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        return list(executor.map(function, paths, *others))


class AccessDeniedError(InputError):
    """Optional lookups ignore it, because credentials may allow reading objects but not listing them."""


@dataclass
class _Bucket:
    """The metadata that was read from a bucket. The paths that derive from one URI share it."""

    uri: str
    private_uri: str = field(repr=False)  # with any credentials
    versions: dict[str, tuple[int, int]] = field(default_factory=dict)
    infos: dict[Path, Any] = field(default_factory=dict)  # `pyarrow.fs.FileInfo`, or None if it is absent
    contents: dict[Path, Any] = field(default_factory=dict)  # of small objects
    children: dict[Path, set[Path]] = field(default_factory=dict)
    is_recursive: dict[Path, bool] = field(default_factory=dict)  # for each listed prefix


@lru_cache(maxsize=16)
def _open_file_system(uri: str, pid: int, environment: frozenset) -> tuple[Any, str, dict]:
    """Return the file system, the bucket's path in it, and the cache of `ObjectPath.get_version`."""
    from pyarrow.fs import FileSystem

    if uri.startswith("g") and "retry_limit_seconds" not in uri:  # the default is 15 minutes
        uri = uri.replace("?", "?retry_limit_seconds=15&", 1)
    file_system, root = FileSystem.from_uri(uri.rstrip("?&"))
    return file_system, root, {}


class ObjectPath(Path):
    """An object or a prefix, with the methods of `Path` that read. `os.fspath` downloads a temporary copy.

    Its first part is the scheme and the bucket, as in "s3:bucket". Metadata is read once, and opening an
    object that has changed since raises TableChangedError.
    """

    def __init__(self, path: str | Path, bucket: _Bucket) -> None:
        super().__init__(path)
        self.bucket = bucket

    def with_segments(self, *segments: Any) -> Any:
        path = Path(*segments)  # the result of `relative_to` is outside the bucket
        return ObjectPath(path, self.bucket) if path.parts[:1] == self.parts[:1] else path

    def __str__(self) -> str:
        return "/".join(self.parts).replace(":", "://", 1)

    def __reduce__(self) -> tuple:
        versions = {str(self): version} if (version := self.bucket.versions.get(str(self))) else {}
        return ObjectPath, (Path(self), _Bucket(self.bucket.uri, self.bucket.private_uri, versions))

    def __fspath__(self) -> str:
        if not (copy := self.get_copy_path()).exists():
            partial = copy.with_name(os.urandom(8).hex())
            with self._connect(), self.open("rb") as file, partial.open("wb") as target:
                target.writelines(iter(lambda: file.read(_TRANSFER_BYTES), b""))
            self._open_object()  # raises if the object changed during the download
            partial.replace(copy)
        return str(copy)

    def get_copy_path(self) -> Path:
        return get_process_directory() / f"{hash((self, self.get_version())):x}"

    def resolve(self, *_: Any) -> Any:
        return self

    absolute = expanduser = resolve

    def exists(self, **_: Any) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self, **_: Any) -> bool:
        return bool(info := self._get_info()) and info.is_file

    def is_dir(self, **_: Any) -> bool:
        with suppress(AccessDeniedError):
            return self in self.bucket.children or (bool(info := self._get_info()) and not info.is_file)
        return False

    def stat(self, **_: Any) -> os.stat_result:
        if not (info := self._get_info()) or not info.is_file:
            raise FileNotFoundError(2, "No such object", str(self))
        return os.stat_result((0,) * 6 + (info.size, 0, info.mtime.timestamp(), 0))

    def iterdir(self) -> Any:
        self.list_objects(is_recursive=True)
        return iter(self.bucket.children.get(self, ()))

    def glob(self, pattern: Any, **_: Any) -> Any:
        prefix, rest = re.findall(r"([^*?[]*/)?(.+)", pattern)[0]
        with suppress(AccessDeniedError):
            (self / prefix).list_objects(is_recursive="/" in rest or rest == "**")
        match = re.compile(glob.translate(f"{glob.escape(str(self))}/{pattern}", recursive=True)).match
        return [path for paths in self.bucket.children.values() for path in paths if match(str(path))]

    def open(self, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """In binary mode, return an Arrow file that makes ranged requests, unless there is a local copy."""
        import pyarrow as pa

        if mode == "r":
            return super().open(mode, *args, **kwargs)
        if str(self) in self.bucket.versions and (copy := self.get_copy_path()).exists():
            return pa.OSFile(str(copy))
        if self not in (contents := self.bucket.contents):
            if (file := self._open_object()).size() > _SMALL_BYTES or len(contents) >= _MAX_SMALL_OBJECTS:
                return file
            with self._connect():
                contents[self] = file.read_buffer()
        return pa.BufferReader(contents[self])

    def _open_object(self) -> Any:
        """It requests only the metadata."""
        with self._connect() as (file_system, key, _):
            file = file_system.open_input_file(key)
        version = file.size(), zlib.crc32(file.metadata().get("ETag") or file.metadata()["etag"])
        if self.bucket.versions.setdefault(str(self), version) != version:
            raise TableChangedError(f"{self} changed while it was being read. Run the command again.")
        return file

    def get_version(self) -> tuple[int, int]:
        """Return the size and the CRC-32 of the ETag. For a prefix, a hash of its objects' metadata."""
        if version := self.bucket.versions.get(str(self)):
            return version
        if self.is_dir():
            return 0, hash(frozenset((path, path.stat()) for path in self.iterdir() if path.is_file()))
        # A listing has no ETag, but a time in whole seconds, which identifies it once that second is over.
        with self._connect() as (_, key, cache):
            first_seen, version = cache.get((key, status := self.stat()), (now := time.time(), None))
            if version is None:
                self._open_object()
                is_final = now > min(first_seen, status.st_mtime + _MAX_CLOCK_SKEW_SECONDS) + 1
                cache[key, status] = first_seen, self.bucket.versions[str(self)] if is_final else None
        return self.bucket.versions.setdefault(str(self), version)

    def is_signed(self) -> bool:
        return self._open_object().metadata().get("Content-Type") == _SIGNED_CONTENT_TYPE

    def upload_file(self, source: Path, signed: bool) -> None:
        """Call it on a thread: closing an Arrow stream commits it, even after a KeyboardInterrupt."""
        metadata = {"Content-Type": _SIGNED_CONTENT_TYPE} if signed else None
        with source.open("rb") as file, self._connect() as (file_system, key, _), ExitStack() as stack:
            staged = key
            if file_system.type_name == "abfs":  # its streams truncate the target, and commit each flush
                staged = re.sub("[^/]+$", f".partial-{os.urandom(6).hex()}", key)
                stack.callback(file_system.delete_file, staged)
            with file_system.open_output_stream(staged, compression=None, metadata=metadata) as sink:
                while sink.write(file.read(_TRANSFER_BYTES)):
                    sink.flush()  # bounds memory. After a part has failed, closing commits nothing.
            if staged != key:
                file_system.copy_file(staged, key)

    def list_objects(self, is_recursive: bool) -> None:
        from pyarrow.fs import FileSelector

        if any(map(self.bucket.is_recursive.get, (self, *self.parents))):
            return
        with self._connect() as (file_system, key, _):
            infos = file_system.get_file_info(FileSelector(key, allow_not_found=True, recursive=is_recursive))
        for info in infos:
            self.bucket.infos[path := self / info.path.removeprefix(key).strip("/")] = info
            while path != self and path not in self.bucket.children.setdefault(path.parent, set()):
                self.bucket.children[path.parent].add(path)
                path = path.parent
        self.bucket.is_recursive[self] = is_recursive

    def _get_info(self) -> Any:
        infos, listed = self.bucket.infos, self.bucket.is_recursive
        if self not in infos and self.parent not in listed and not any(map(listed.get, self.parents)):
            with self._connect() as (file_system, key, _):
                if (info := file_system.get_file_info(key)).type.name == "NotFound":
                    if len(self.parts) == 1:
                        raise InputError(f"The bucket {self} does not exist. Check its name and endpoint.")
                    self.parents[-2].is_dir()
                infos[self] = None if info.type.name == "NotFound" else info
        return infos.get(self)

    @contextmanager
    def _connect(self) -> Iterator[tuple[Any, str, dict]]:
        environment = frozenset(item for item in os.environ.items() if re.match("AWS|GOOGLE|AZURE", item[0]))
        try:
            file_system, root, cache = _open_file_system(self.bucket.private_uri, os.getpid(), environment)
            yield file_system, "/".join([root, *self.parts[1:]]).lstrip("/"), cache
            _private_uris.setdefault(self.bucket.uri, self.bucket.private_uri)  # `make_error` may drop them
        except InputError:
            raise
        except FileNotFoundError:
            raise FileNotFoundError(2, "No such object", str(self)) from None
        except (OSError, ValueError) as error:
            raise self.make_error(error) from None

    def make_error(self, error: Exception) -> InputError:
        """Raise the result `from None`, because the library's message may quote credentials."""
        secrets = [value for name, value in os.environ.items() if re.search("SECRET|TOKEN|_KEY$", name)]
        uri_values = re.findall(r"[:=]([^/@&][^@&]*)", self.bucket.private_uri)
        secrets += [unquote(value) for value in uri_values if value not in self.bucket.uri]
        detail = re.sub("|".join([r"\w+://\S+", *map(re.escape, filter(None, secrets))]), "***", str(error))
        if not any(self.bucket.infos.values()):  # a later URI must not inherit credentials that do not work
            _private_uris.pop(self.bucket.uri, None)
        if re.search(_DENIED, str(error)):
            return AccessDeniedError(f"Access to {self} is denied. Check the credentials. ({detail})")
        cause = "its endpoint is unreachable" if re.search(_UNREACHABLE, str(error)) else "a request failed"
        return InputError(f"{self} cannot be accessed: {cause}. ({detail})")
