"""Device memory: the allocator that a scan uses, and the memory budget of each of its threads."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any

import cupy

# The remainder is reserved for the model, the cell tables and the memory pool's rounding.
_USABLE_FRACTION = 0.9

# With less free device memory than this, blocks would be so small that the CPU is faster.
_MIN_FREE_FRACTION = 1e-3

# The number of threads that run the current scan.
scan_thread_count: ContextVar[int] = ContextVar("scan_thread_count", default=1)


def iter_in_memory_pool[T](iterator: Iterator[T]) -> Iterator[T]:
    """Advance `iterator` with CuPy's memory pool as the allocator, restoring the user's between items.

    Importing cuML or cuDF installs RMM's allocator, which has no pool: every free would synchronise the GPU.
    """
    pool = cupy.get_default_memory_pool()
    has_other_allocator = cupy.cuda.get_allocator() != pool.malloc
    try:
        with closing(iterator):  # type: ignore[type-var]
            while True:
                with cupy.cuda.using_allocator(pool.malloc):
                    item = next(iterator, None)
                if item is None:
                    return
                yield item
    finally:
        if has_other_allocator:
            pool.free_all_blocks()  # the user's allocator cannot use the pool's cached blocks


@contextmanager
def divide_memory_budget(threads: int) -> Iterator[None]:
    token = scan_thread_count.set(threads)
    try:
        yield
    finally:
        scan_thread_count.reset(token)


def bind_device_context[T](function: Callable[[Any], T], threads: int) -> Callable[[Any], T]:
    """Bind `function` to the caller's device and stream, for `threads` concurrent threads."""
    device, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
    allocator = cupy.get_default_memory_pool().malloc

    def call_on_device(argument: Any) -> T:
        budget = divide_memory_budget(threads)
        with cupy.cuda.Device(device), stream, cupy.cuda.using_allocator(allocator), budget:
            return function(argument)

    return call_on_device


def get_memory_budget(requested_bytes: int) -> int:
    """The bytes that this thread may allocate, up to `requested_bytes` and the limit of CuPy's pool."""
    pool, (free, total) = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()
    free += pool.free_bytes()
    if limit := pool.get_limit():
        free, total = min(free, limit - pool.used_bytes()), min(total, limit)
    thread_budget = int(_USABLE_FRACTION * free / scan_thread_count.get())
    if thread_budget < requested_bytes and free < _MIN_FREE_FRACTION * total:
        raise MemoryError(f"only {free:,} of the GPU's {total:,} bytes are free")
    return min(requested_bytes, thread_budget)
