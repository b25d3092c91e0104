"""Thread and partition counts, and an ordered parallel map with a bounded number of pending results."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain, islice

from threadpoolctl import ThreadpoolController

from gpu_sampling.utils.errors import InputError

# In values. A partition must amortise its merge, and each thread allocates a few temporaries of its size.
_MIN_PARTITION_SIZE, _MAX_PARTITION_SIZE = 1 << 17, 1 << 23

_is_single_threaded: ContextVar[bool] = ContextVar("is_single_threaded", default=False)

_get_controller = cache(lambda pid: ThreadpoolController())
_IMPORT_PID = os.getpid()


def reset_after_fork(reset: Callable[[], None]) -> None:
    """Call the bound method `reset` now and in each forked child, where an inherited lock may be held."""
    reset()
    if hasattr(os, "register_at_fork"):
        reference = weakref.WeakMethod(reset)
        os.register_at_fork(after_in_child=lambda: (method := reference()) and method())


class RefCountedContext:
    """A process-wide context, entered by its first concurrent user and exited by its last."""

    def __init__(self, make_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._make_context = make_context
        self._reference_count, self._exit_stack = 0, ExitStack()
        reset_after_fork(self._create_lock)

    def _create_lock(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._exit_stack.enter_context(self._make_context())
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._exit_stack.close()


def _limit_native_threads() -> AbstractContextManager[object]:
    """BLAS threads inside scan threads would oversubscribe the cores. OpenMP's would hang after a fork."""
    pid = os.getpid()
    return _get_controller(pid).limit(limits=1, user_api="blas" if pid == _IMPORT_PID else None)


single_threaded_blas = RefCountedContext(_limit_native_threads)


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    remaining = iter(items)
    first_items = list(islice(remaining, min(thread_count, 2)))
    items, is_serial = chain(iter(first_items), remaining), len(first_items) < 2
    del first_items  # items may be large, so no reference to them outlives their use
    with single_threaded_blas:
        if is_serial:
            yield from map(function, items)
            return
        pending: deque[Future[Result]] = deque()
        executor = ThreadPoolExecutor(thread_count)
        try:
            for item in items:
                pending.append(executor.submit(function, item))
                if len(pending) > 2 * thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)


@contextmanager
def use_one_thread() -> Iterator[None]:
    """Make `get_thread_count` return 1, for a task that runs in parallel with others."""
    token = _is_single_threaded.set(True)
    try:
        yield
    finally:
        _is_single_threaded.reset(token)


def get_thread_count() -> int:
    if _is_single_threaded.get():
        return 1
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return _read_environment_count("GPU_SAMPLING_THREADS") or core_count


def choose_partition_size(n_values: int) -> int:
    """Return the values per partition that give the fewest partitions, an equal number for each thread."""
    thread_count = get_thread_count()
    n_partitions = thread_count * -(-n_values // (thread_count * _MAX_PARTITION_SIZE))
    # A small margin, so that rounding down to whole rows does not leave a tiny last partition.
    partition_size = n_values // max(n_partitions, 1) * 513 // 512
    return _read_environment_count("GPU_SAMPLING_BLOCK_VALUES") or max(partition_size, _MIN_PARTITION_SIZE)


def _read_environment_count(name: str) -> int | None:
    text = os.environ.get(name)
    if not text:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"{name} must be a whole number, 1 or more; got {text!r}.")
    return int(text)
