"""The only writer of a job's state. See docs/formats.md.

A commit replaces job.json in one rename or, in a long job, appends one checksummed line to its log tail.
So a crash or a full disk leaves the job as it was before the transaction or after it, and readers need no
lock. Archives are written before the commit, and labels.csv after it.

There are two locks. A command holds the command lock while it trains or scans, which excludes other commands
but not the labelling page. A transaction holds the write lock, which excludes every other writer. A caller
that needs both takes the command lock first.
"""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpu_sampling.execution.threads import reset_after_fork
from gpu_sampling.io.job_layout import (
    ARCHIVES_DIRECTORY,
    COMMAND_LOCK_FILE,
    JOB_FILE,
    LABELS_FILE,
    LOCK_FILE,
    LOG_TAIL_PREFIX,
    SHEET_INDEX_FILE,
)
from gpu_sampling.job.directory import JobDirectory
from gpu_sampling.job.labels_file import is_labels_file_stale, update_labels
from gpu_sampling.job.log_tail import apply_commits, encode_commit
from gpu_sampling.job.migrations import decode_any_job_format
from gpu_sampling.job.serialization import decode_sheet_metadata, encode_job, encode_sheet_metadata
from gpu_sampling.job.state import JobConfig, JobState, SheetMetadata, Snapshot
from gpu_sampling.utils.atomic import UNSUPPORTED_ERRNOS, append_durably, make_directory, write_atomically
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.serialization import JOB_FORMAT, write_archive

_UPGRADE_WARNING = "The job in %s was upgraded from format %d to %d, which earlier releases cannot open."
_NO_LABELS = b"row,label\n"
_MIN_TAIL_ROWS, _MAX_TAIL_FRACTION = 500, 0.25  # of queried rows; of the size of job.json

log = logging.getLogger("gpu_sampling")


@dataclass
class Transaction:
    """Assign to a field to commit it. The config and the state themselves are immutable."""

    config: JobConfig
    state: JobState
    sheet_metadata: SheetMetadata | None = None  # None leaves sheets.json unchanged
    on_rollback: list[Callable[[], None]] = field(default_factory=list)  # called under the write lock


class _StoredState(NamedTuple):
    """A snapshot, and the files as they were when it was read or written."""

    snapshot: Snapshot
    version: object = None  # of job.json
    content: bytes = b""
    tail_path: Path | None = None
    tail: bytes = b""
    tail_end: int = 0  # less than the length of `tail` if its last line is torn


class JobStore:
    """Holds the state in `directory`, or in memory if that is None.

    `pool_paths` is the pool's location as the user gave it, which a migration may need.
    """

    def __init__(self, directory: JobDirectory | None, pool_paths: Sequence[Any] | None = None) -> None:
        self.directory, self._pool_paths = directory, pool_paths
        self.lock_timeout_seconds = 2.0
        self.identify_rows: Callable[[JobState, JobState], JobState] | None = None  # completes a new state
        self._labels_text = JobState("", 0), _NO_LABELS
        self._stored_version = JOB_FORMAT.version
        reset_after_fork(self._create_locks)
        self._latest: _StoredState | None = None

    def _create_locks(self) -> None:
        self._thread_lock, self._in_transaction = threading.RLock(), False
        self._held_locks: set[tuple[str, int]] = set()  # each file lock's name and thread

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has its own locks."""
        return JobStore, (self.directory, self._pool_paths), {"_latest": self._latest}

    def read_snapshot(self) -> Snapshot:
        """The latest committed snapshot. It takes no lock, and reads no file if nothing has changed.

        If job.json has been deleted, the last snapshot stays readable.
        """
        latest = self._latest
        if latest and (version := self._stat_job_file()) in (latest.version, None):
            with suppress(OSError):  # a tail only grows, so its size is its version
                if not (version and latest.tail_path) or latest.tail_path.stat().st_size == len(latest.tail):
                    return latest.snapshot
        return self._reload_state().snapshot

    @contextmanager
    def transaction(self, initial: Snapshot | None = None) -> Iterator[Transaction]:
        """Acquire the write lock, reload, and yield the latest config and state. Commit unless that raises.

        Each key press on the labelling page waits for the write lock, so never train or scan in here.
        `initial` creates a new job.
        """
        with self._thread_lock, self._hold_file_lock(LOCK_FILE):
            if self._in_transaction:
                raise RuntimeError("Transactions cannot be nested: the outer commit would undo the inner.")
            stored = _StoredState(initial) if initial else self._reload_state()
            before = stored.snapshot
            if not initial:
                self._repair_labels_file(before.state)
            transaction = Transaction(before.config, before.state)
            self._in_transaction = True
            try:
                yield transaction
                if self.directory and self.identify_rows and transaction.state is not before.state:
                    transaction.state = self.identify_rows(transaction.state, before.state)
                self._commit_transaction(transaction, None if initial else stored)
            except BaseException:
                for callback in transaction.on_rollback:
                    callback()
                raise
            finally:
                self._in_transaction = False

    def lock_commands(self) -> AbstractContextManager[None]:
        """Acquire the command lock, which is reentrant."""
        return self._hold_file_lock(COMMAND_LOCK_FILE)

    def verify_labels_file(self) -> None:
        """Rewrite labels.csv if it is stale, and raise InputError if it was edited."""
        if self._read_labels_file() != self._format_labels(self.read_snapshot().state):
            with self.transaction():  # checks again, since another writer may have been between its renames
                pass

    def read_sheet_metadata(self) -> SheetMetadata:
        if self.directory is None or not (path := self.directory.path / SHEET_INDEX_FILE).exists():
            return SheetMetadata()
        try:
            return decode_sheet_metadata(json.loads(path.read_bytes()))
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Delete it: it holds no label.") from error

    @contextmanager
    def _hold_file_lock(self, name: str) -> Iterator[None]:
        """The OS releases it if the process dies. A read-only directory needs none: no commit succeeds."""
        directory, key = self.directory, (name, threading.get_ident())
        if directory is None or key in self._held_locks or not directory.is_writable:
            yield
            return
        with directory.translate_os_errors("locked"):
            try:
                lock = _acquire_file_lock(directory.path / name, self.lock_timeout_seconds)
            except TimeoutError:
                message = f"Another command is using the job in {directory.path}. Wait for it to finish."
                raise InputError(message) from None
        try:
            self._held_locks.add(key)
            yield
        finally:
            self._held_locks.discard(key)
            lock.release()

    def _stat_job_file(self) -> object:
        """Each rewrite renames a new file into place, which changes this. None if there is no file."""
        if self.directory:
            with self.directory.translate_os_errors("read"), suppress(FileNotFoundError):
                status = (self.directory.path / JOB_FILE).stat()
                return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None

    def _reload_state(self) -> _StoredState:
        """Compares content, so a coarse timestamp can never make a transaction lose an update."""
        directory, latest = self.directory, self._latest
        if directory is None:
            assert latest is not None
            return latest
        with directory.translate_os_errors("read"), directory.translate_parse_errors():
            version = self._stat_job_file()  # before the read, so that a commit in between is seen next time
            content = (directory.path / JOB_FILE).read_bytes()
            stored = latest if latest and content == latest.content else self._decode_job_file(content)
            if latest and stored.snapshot.state.job_id != latest.snapshot.state.job_id:
                problem = "now holds another job, or its job has followed a changed table"
                raise InputError(f"{directory.path} {problem}: its ID is different. Reopen it.")
            try:
                tail = stored.tail_path.read_bytes() if stored.tail_path else b""
            except FileNotFoundError as error:
                if (directory.path / JOB_FILE).read_bytes() == content:
                    raise ValueError(f"its log tail {error.filename} is missing") from None
                return self._reload_state()  # another writer has merged it into job.json
            if not tail.startswith(stored.tail[: stored.tail_end]):  # it was restored from a backup
                stored = self._decode_job_file(content)
            state, tail_end = apply_commits(stored.snapshot.state, tail, stored.tail_end, directory.path)
        snapshot = stored.snapshot._replace(state=state)
        self._latest = stored = _StoredState(snapshot, version, content, stored.tail_path, tail, tail_end)
        return stored

    def _decode_job_file(self, content: bytes) -> _StoredState:
        assert self.directory is not None
        path, record = self.directory.path, json.loads(content)
        snapshot = decode_any_job_format(record, path, self._pool_paths)
        self._stored_version, name = record["version"], record.get("log_tail")
        return _StoredState(snapshot, None, content, name and path / Path(name).name)

    def _commit_transaction(self, transaction: Transaction, stored: _StoredState | None) -> None:
        config, state, before = transaction.config, transaction.state, stored.snapshot if stored else None
        if transaction.sheet_metadata is not None:
            self._write_file(SHEET_INDEX_FILE, encode_sheet_metadata(transaction.sheet_metadata))
        if before and config is before.config and state is before.state:
            return
        if self.directory is None:
            self._latest = _StoredState(Snapshot(config, state))
            return
        self._write_archives(self.directory, state)
        with self.directory.translate_os_errors("written"):
            if not (stored and self._append_commit(self.directory, stored, transaction)):
                self._rewrite_job_file(self.directory, config, state)
        if self._stored_version != JOB_FORMAT.version:
            log.warning(_UPGRADE_WARNING, self.directory.path, self._stored_version, JOB_FORMAT.version)
            self._stored_version = JOB_FORMAT.version
        if before and state.log and (before.requires_rewrite or self._has_new_labels(before.state, state)):
            self._write_labels_file(state)

    def _append_commit(self, directory: JobDirectory, stored: _StoredState, new: Transaction) -> bool:
        """Return False, with nothing written, if job.json must be rewritten instead."""
        (config, old, _), version, content, path, tail, end = stored
        if not (path and new.config is config and end == len(tail) < _MAX_TAIL_FRACTION * len(content)):
            return False
        # Another user may own the tail, and a hard link to it belongs to a copy of the job.
        is_writable = directory.is_writable and os.access(path, os.W_OK) and path.stat().st_nlink == 1
        if not (is_writable and (line := encode_commit(old, new.state, end, directory.path))):
            return False
        append_durably(path, line)
        tail += line
        self._latest = _StoredState(Snapshot(config, new.state), version, content, path, tail, len(tail))
        return True

    def _rewrite_job_file(self, directory: JobDirectory, config: JobConfig, state: JobState) -> None:
        """Each job.json names a new tail, so that no reader can combine it with another's."""
        is_long = len(state.identities.rows) >= _MIN_TAIL_ROWS
        tail_path = directory.path / f"{LOG_TAIL_PREFIX}{os.urandom(6).hex()}" if is_long else None
        content = encode_job(config, state, tail_path.name if tail_path else None)
        if tail_path:
            self._write_file(tail_path.name, b"")
        self._write_file(JOB_FILE, content)
        self._latest = _StoredState(Snapshot(config, state), self._stat_job_file(), content, tail_path)
        for path in set(directory.path.glob(f"{LOG_TAIL_PREFIX}*")) - {tail_path}:
            with suppress(OSError):  # Windows refuses while a reader has it open
                path.unlink()

    def _write_file(self, name: str, content: bytes) -> None:
        assert self.directory is not None
        path, sources = self.directory.path / name, self.directory.sources
        with self.directory.translate_os_errors("written"), write_atomically(path, sources) as temporary_path:
            temporary_path.write_bytes(content)

    def _write_archives(self, directory: JobDirectory, state: JobState) -> None:
        for archive in (batch.audit for batch in state.batches):
            if archive and archive.path is None:
                path = directory.path / ARCHIVES_DIRECTORY / archive.name
                with directory.translate_os_errors("written"):
                    make_directory(path.parent, directory.sources)
                    write_archive(path, archive.read_content(), directory.sources)
                archive.path = path

    def _format_labels(self, state: JobState) -> bytes:
        """Each transaction compares labels.csv with this, so it is cached."""
        old, content = self._labels_text
        if self._has_new_labels(old, state):
            content = update_labels(content, old, state) if state.labels else _NO_LABELS
            self._labels_text = state, content
        return content

    @staticmethod
    def _has_new_labels(old: JobState, new: JobState) -> bool:
        return new.log is not old.log or new.identities.id_column != old.identities.id_column

    def _read_labels_file(self) -> bytes:
        assert self.directory is not None
        path = self.directory.path / LABELS_FILE
        with self.directory.translate_os_errors("read"):
            return path.read_bytes() if path.exists() else _NO_LABELS

    def _write_labels_file(self, state: JobState) -> None:
        """A failure is only logged: the labels are committed, and the next transaction tries again."""
        try:
            self._write_file(LABELS_FILE, self._format_labels(state))
        except InputError as error:
            log.warning("%s is out of date, as it cannot be written: %s.", LABELS_FILE, error.__cause__)

    def _repair_labels_file(self, state: JobState) -> None:
        if self.directory is None:
            return
        path, content = self.directory.path / LABELS_FILE, self._read_labels_file()
        if content != self._format_labels(state) and is_labels_file_stale(path, content, state):
            log.warning("%s was missing or out of date, and is written again from the job's log.", path)
            self._write_labels_file(state)


def _acquire_file_lock(path: Path, timeout_seconds: float) -> Any:
    """Where the file system refuses flock, the lock is a marker file that names the holder's process."""
    from filelock import FileLock, SoftFileLock

    try:
        return FileLock(path, fallback_to_soft=False).acquire(timeout_seconds, poll_interval=0.002).lock
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRNOS:
            raise
    return SoftFileLock(f"{path}-holder").acquire(timeout_seconds, poll_interval=0.002).lock
