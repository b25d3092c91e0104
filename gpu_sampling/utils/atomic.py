"""Atomic file writes, with permissions no wider than those of the source files."""

import errno
import os
import stat
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from gpu_sampling.utils import temporary
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.object_storage import ObjectPath, map_paths, to_path

type SourcePaths = Sequence[str | os.PathLike[str]]  # the files that an output is derived from

# The errors with which a file system refuses an optional call, such as fsync or flock.
UNSUPPORTED_ERRNOS = errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, errno.EBADF
_NO_GROUP = -1  # a group ID that means only the owner may read
_SYNC_SECONDS = 0.25
_umask_lock = threading.Lock()


@contextmanager
def write_atomically(
    path: str | os.PathLike[str], sources: SourcePaths = (), *, signed: bool = False, is_cache: bool = False
) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`. It replaces `path` if the block does not raise.

    The temporary name keeps the suffix, which some writers require. Close the file inside the block.
    If `signed`, `check_replaceable` accepts the file until it is next modified. A cache may hold thousands
    of files, so with `is_cache` the directory is neither searched for abandoned ones nor synced.
    """
    target = to_path(path).resolve()  # write to the target of a symlink, and keep the link
    if isinstance(target, ObjectPath):  # staged in TMPDIR, then uploaded
        with temporary.make_temporary_directory() as directory:
            (temporary_path := directory / f"upload{target.suffix}").touch()
            yield temporary_path
            map_paths(ObjectPath.upload_file, [target], [temporary_path], [signed])
        return
    if not is_cache:
        temporary.delete_abandoned_paths(target.parent)
    target_exists = target.exists()
    groups = _get_required_groups([*sources, target] if target_exists else sources, target)
    with temporary.reserve_temporary_path(target.parent, target.suffix) as temporary_path:
        temporary_path.touch(0o600 if groups or target_exists else 0o666, exist_ok=False)
        yield temporary_path
        if groups or target_exists:
            mode = target.stat().st_mode | 0o600 if target_exists else 0o666 & ~_get_umask()
            _set_permissions(temporary_path, mode, groups)
        if signed:
            _sign_file(temporary_path)
        _sync_file(temporary_path)
        temporary_path.replace(target)
    if not is_cache:
        with suppress(PermissionError):  # a write-only directory cannot be opened, nor any on Windows
            _sync_file(target.parent, os.O_RDONLY)


def append_durably(path: Path, content: bytes) -> None:
    """Append to an existing file, and sync it. A crash may leave a prefix of `content`."""
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        file.write(content)
    _sync_file(path)


@contextmanager
def sync_in_background(temporary_path: Path) -> Iterator[None]:
    """Sync a large file periodically while it is written, so that the final fsync is short."""
    done = threading.Event()

    def sync_periodically() -> None:
        while not done.wait(_SYNC_SECONDS):
            _sync_file(temporary_path)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(sync_periodically)
        try:
            yield
        finally:
            done.set()
    future.result()  # re-raise: the kernel reports a write error to only one fsync


def make_directory(path: Path, sources: SourcePaths) -> None:
    """Create `path` and any missing parents, no more readable than `sources`."""
    if path.is_dir():
        return
    make_directory(path.parent, sources)
    groups = _get_required_groups(sources, path.resolve())
    path.mkdir(0o700 if groups else 0o777, exist_ok=True)
    if groups:
        _set_permissions(path, path.stat().st_mode | 0o777 & ~_get_umask(), groups)


def restrict_permissions(directory: Path, entries: Iterable[Path], sources: SourcePaths) -> None:
    """Remove from `directory` and `entries` any read access that `sources` do not grant."""
    if groups := _get_required_groups(sources, directory.resolve()):
        for path in (directory, *entries):
            with suppress(FileNotFoundError):  # another command's temporary file, since deleted
                if not path.is_symlink() or path == directory:
                    _set_permissions(path, path.stat().st_mode, groups)


def get_file_version(path: Path) -> tuple[int, ...]:
    """Return the size, modification time and change time. They differ after any write to the file."""
    if isinstance(path, ObjectPath):
        return path.get_version()
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def check_replaceable(path: Path, checksum: int | None = None) -> None:
    """Raise InputError unless `path` is absent, empty, or an unmodified output of this package.

    A copy loses the signature of `write_atomically`, so a caller may pass the CRC-32 that it recorded.
    """
    if not path.is_file() or not path.stat().st_size or _is_signed(path):
        return
    if checksum is None or checksum != compute_file_checksum(path):
        problem = "it is not gpu_sampling's own output, or has been changed or copied since"
        message = f"{path} is not overwritten: {problem}. Move it away, or replace it with "
        raise InputError(message, Option("force", True), ".")


def compute_file_checksum(path: Path) -> int:
    """Return the file's CRC-32. For an object, that of its ETag, which needs no download."""
    if isinstance(path, ObjectPath):
        return path.get_version()[1]
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _sign_file(path: Path) -> None:
    """Store a signature in the microseconds of the modification time, since CSV has no metadata.

    Unlike an extended attribute, this works on every system, and any edit invalidates it.
    """
    size, now = path.stat().st_size, time.time_ns()
    candidates = (now // 10**9, now // 10**9 - 1)
    mtimes = (seconds * 10**9 + 1000 * _compute_signature(seconds, size) for seconds in candidates)
    with suppress(OSError):  # some file systems do not allow setting times
        os.utime(path, ns=(now, next(mtime for mtime in mtimes if mtime <= now)))


def _is_signed(path: Path) -> bool:
    if isinstance(path, ObjectPath):
        return path.is_signed()
    seconds, microseconds = divmod(path.stat().st_mtime_ns // 1000, 10**6)
    return microseconds == _compute_signature(seconds, path.stat().st_size)


def _compute_signature(seconds: int, size: int) -> int:
    return 1 + zlib.crc32(b"gpu_sampling %d %d" % (seconds, size)) % 999_999


def _get_required_groups(sources: SourcePaths, target: Path) -> set[int]:
    """Return the groups that a user needs to read all `sources`. Empty if they are world-readable."""
    files = {Path(source).expanduser().resolve() for source in sources}
    directories = {directory for file in files for directory in file.parents}.difference(target.parents)
    groups = set()
    for path in files | directories:
        other_bit = stat.S_IXOTH if path in directories else stat.S_IROTH
        group_bit = other_bit << 3
        try:
            status = path.stat()
        except OSError:  # also for a URI: an object's readers are unknown
            return {_NO_GROUP}
        if not status.st_mode & group_bit:
            return {_NO_GROUP}
        if not status.st_mode & other_bit:
            groups.add(_NO_GROUP if _has_access_list(path) else status.st_gid)
    return groups


def _has_access_list(path: Path) -> bool:
    """With a POSIX ACL, the group bits of the mode are a mask, not the owning group's permissions."""
    with suppress(OSError, AttributeError):  # listxattr exists only on Linux
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def _set_permissions(path: Path, mode: int, groups: set[int]) -> None:
    """Set `mode`, without the bits that would grant access to a user outside `groups`."""
    status = path.stat()
    if groups:
        group = _NO_GROUP if len(groups) > 1 else min(groups)
        if group not in (_NO_GROUP, status.st_gid) and mode & stat.S_IRWXG:
            with suppress(OSError):  # this user is not in that group
                os.chown(path, -1, group)
        mode &= ~(stat.S_IRWXO if path.stat().st_gid == group else stat.S_IRWXO | stat.S_IRWXG)
    if stat.S_IMODE(mode) != stat.S_IMODE(status.st_mode):
        with suppress(OSError):  # another user's file, or a file system with fixed modes
            path.chmod(stat.S_IMODE(mode))


def _get_umask() -> int:
    with _umask_lock:  # the umask can only be read by setting it
        os.umask(mask := os.umask(0o077))
    return mask


def _sync_file(path: Path, flags: int = os.O_RDWR) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRNOS:
            raise
    finally:
        os.close(descriptor)
