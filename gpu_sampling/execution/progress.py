"""Progress reporting for scans, through a context variable so that algorithms take no callback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Receives the rows scanned so far and the pool's row count, which is 0 while a text file is first parsed.
type ProgressCallback = Callable[[int, int], None]

_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)


@contextmanager
def track_progress(callback: ProgressCallback) -> Iterator[None]:
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def report_progress(done: int, total: int) -> None:
    if callback := _callback.get():
        callback(done, total)
