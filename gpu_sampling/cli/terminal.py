"""Log messages and progress bars. They go to standard error, so that results can be piped."""

import logging
import os
import shlex
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpu_sampling.cli.arguments import format_flag
from gpu_sampling.execution.progress import track_progress
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.object_storage import format_uri, to_path

_DELAY_SECONDS = 0.5  # a shorter scan shows no bar


def print_message(text: str) -> None:
    sys.stdout.flush()  # keeps the order of the two streams when they share a terminal or file
    _progress_bar.close()
    print(text, file=sys.stderr)


def format_path(path: str | Path) -> str:
    """Return `path` relative to the working directory if it is inside it, and otherwise absolute."""
    path = to_path(path).absolute()
    return format_uri(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def format_command(*args: str | Path) -> str:
    """Return a command line, quoted for the platform's shell."""
    texts = ["gpu-sampling", *(arg if isinstance(arg, str) else format_path(arg) for arg in args)]
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)


class _DeduplicatingHandler(logging.Handler):
    """Prints each distinct message once, even if a command opens several pools."""

    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if isinstance(record.msg, InputError):
            message = record.msg.format_message(format_flag)
        if message not in self._printed:
            self._printed.add(message)
            print_message(message)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    log, handler = logging.getLogger("gpu_sampling"), _DeduplicatingHandler()
    previous_level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)


class _ProgressBar:
    """One bar per scan, erased when the scan ends."""

    def __init__(self) -> None:
        self._bar: Any = None

    def update_progress(self, done: int, total: int) -> None:
        """A `total` of 0 means unknown, and shows a counter without a bar."""
        is_finished = 0 < total <= done
        if self._bar is not None and (is_finished or done < self._bar.n or total != self._bar.total):
            self.close()
        if is_finished:
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(total=total, unit=" rows", unit_scale=True, leave=False, delay=_DELAY_SECONDS)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


_progress_bar = _ProgressBar()  # a singleton, because only one bar can occupy the terminal's last line


@contextmanager
def show_progress() -> Iterator[None]:
    callback = _progress_bar.update_progress if sys.stderr.isatty() else lambda done, total: None
    try:
        with track_progress(callback):
            yield
    finally:
        _progress_bar.close()
