"""Temporary files and directories, which a later process deletes if this one is killed.

Each has a lock file beside it. The operating system releases the lock when the process that took it, and
every forked child, has closed it or died. The data is not locked itself, since SMB would then refuse writes.
"""

import atexit
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

_LOCK_SUFFIX = "_lock"  # sorts after any file extension, so a lock file is deleted after its data
_NAME_PATTERN = re.compile(rf"((?:\.partial|gpu-sampling)-[0-9a-f]{{12}})(?:\.[^.]*|{_LOCK_SUFFIX})?")
_MAX_UNLOCKED_AGE_SECONDS = 24 * 3600  # of a partial file from an earlier release, which has no lock file


@contextmanager
def reserve_temporary_path(directory: Path | None, suffix: str = "") -> Iterator[Path]:
    """Yield an unused path in `directory`, or else in TMPDIR. The last process to exit deletes it."""
    stem = f"{'.partial' if directory else 'gpu-sampling'}-{os.urandom(6).hex()}"
    path, pid = Path(directory or tempfile.gettempdir(), stem + suffix), os.getpid()
    lock_path = path.with_name(stem + _LOCK_SUFFIX)
    try:
        with os.fdopen(os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "rb") as file:
            with suppress(OSError, ImportError):  # not every file system or platform has flock
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX)
            yield path
    finally:
        if not _is_locked(lock_path, default=os.getpid() != pid):
            _delete_path(path)
            _delete_path(lock_path)


@contextmanager
def make_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private directory in `parent`, or else in TMPDIR."""
    delete_abandoned_paths(parent)
    with reserve_temporary_path(parent) as path:
        path.mkdir(0o700)
        yield path


@cache
def get_process_directory() -> Path:
    """Return a private directory in TMPDIR that is deleted when the process exits."""
    atexit.register((stack := ExitStack()).close)
    return stack.enter_context(make_temporary_directory())


def delete_abandoned_paths(directory: Path | None) -> None:
    """Delete the temporary paths that killed processes left in `directory`, or else in TMPDIR."""
    with suppress(OSError):
        directory = directory or Path(tempfile.gettempdir())
        names = sorted(os.listdir(directory))  # noqa: PTH208 (a Path for each entry of TMPDIR is slow)
        for match in filter(None, map(_NAME_PATTERN.fullmatch, names)):
            path, lock_path = directory / match[0], directory / (match[1] + _LOCK_SUFFIX)
            with suppress(OSError):  # another process has deleted it
                is_old = time.time() - path.stat().st_mtime > _MAX_UNLOCKED_AGE_SECONDS
                is_expired = is_old and path.name.startswith(".") and not lock_path.exists()
                if is_expired or not _is_locked(lock_path, default=True):
                    _delete_path(path)


def _is_locked(lock_path: Path, default: bool) -> bool:
    """Return `default` if the lock file is missing or unreadable, or if flock is unavailable."""
    try:
        import fcntl

        with lock_path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (OSError, ImportError) as error:
        return default or isinstance(error, BlockingIOError)
    return False


def _delete_path(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
