"""The emulated GPU: its memory, its streams, and counters of the operations that it ran."""

import threading
import weakref
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np


class OutOfMemoryError(MemoryError):
    pass


def get_base_array(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class EmulatedGpu:
    def __init__(self):
        self._allocations = {}
        self._pinned = weakref.WeakValueDictionary()
        self.used_bytes, self.lock = 0, threading.RLock()
        self.reset()

    def reset(self):
        # Few multiprocessors, so that grid-stride kernels loop on small inputs.
        self.n_multiprocessors = 2
        self.max_shared_bytes = 227 << 10
        self.total_bytes = 1 << 40
        self.pool_limit = 0
        self.current_device = 0
        self.max_executed_blocks = 1 << 31  # only this many blocks at the end of each grid are executed
        self.mutate_source = str  # applied to a kernel's source
        self.before_operation = lambda operation: None  # gets a function or kernel name, "allocate" or "get"
        self.allocator = memory_pool.malloc
        self.used_allocators = set()
        self.peak_bytes = self.used_bytes
        self.launches, self.uploads = [], []
        self.n_atomics = self.n_synchronizations = 0

    def track_allocation(self, array):
        base_array = get_base_array(array)
        with self.lock:
            if id(base_array) in self._allocations:
                return
            self.allocate_temporary(base_array.nbytes)
            self._allocations[id(base_array)] = base_array.nbytes
            self.used_bytes += base_array.nbytes
        weakref.finalize(base_array, self._free_allocation, id(base_array))

    def allocate_temporary(self, n_bytes):
        """Account for `n_bytes` that are freed immediately."""
        self.before_operation("allocate")
        if self.used_bytes + n_bytes > (self.pool_limit or self.total_bytes):
            raise OutOfMemoryError(f"Out of memory allocating {n_bytes:,} bytes")
        self.peak_bytes = max(self.peak_bytes, self.used_bytes + n_bytes)
        self.used_allocators.add(get_allocator())

    def _free_allocation(self, key):
        with self.lock:
            self.used_bytes -= self._allocations.pop(key)

    def pin_array(self, array):
        with self.lock:
            self._pinned[array.ctypes.data] = array
        return array

    def is_pinned(self, address):
        with self.lock:
            return any(0 <= address - start < array.nbytes for start, array in list(self._pinned.items()))


class MemoryPool:
    def malloc(self, size):
        raise NotImplementedError("MemoryPool.malloc only identifies the allocator")

    def free_bytes(self):
        return 0

    def used_bytes(self):
        return gpu.used_bytes

    def get_limit(self):
        return gpu.pool_limit

    def free_all_blocks(self):
        pass


def get_allocator():
    return getattr(_thread_state, "allocator", None) or gpu.allocator


def set_allocator(allocator):
    if getattr(_thread_state, "allocator", None):
        raise ValueError("Can't change the global allocator inside `using_allocator` context manager")
    gpu.allocator = allocator


@contextmanager
def using_allocator(allocator):
    previous = getattr(_thread_state, "allocator", None)
    _thread_state.allocator = allocator
    try:
        yield
    finally:
        _thread_state.allocator = previous


class _NullContext:
    """`with` makes a device or a stream current. The emulation has only one of each, so it does nothing."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


_thread_state, memory_pool = threading.local(), MemoryPool()
gpu = EmulatedGpu()


class Stream(_NullContext):
    """Copies are deferred until the host synchronises, so a missing synchronisation changes the result."""

    ptr = 0

    def __init__(self, *, non_blocking=False):
        self._queue = deque()

    def enqueue_copy(self, target, source):
        assert gpu.is_pinned(source.ctypes.data), "source must be pinned for the copy to be asynchronous"
        gpu.uploads.append(source.ctypes.data)
        # Weak references, because a pending CUDA copy does not prevent its memory from being freed.
        endpoints = [
            (weakref.ref(get_base_array(array)), array.__array_interface__) for array in (target, source)
        ]
        self._queue.append(endpoints)

    def record(self):
        return Event(self)

    def wait_event(self, event):
        assert isinstance(event, Event)

    def synchronize(self):
        self.record().synchronize()


class Event:
    def __init__(self, stream):
        self._stream, self._token = stream, object()
        stream._queue.append(self._token)

    def synchronize(self):
        gpu.n_synchronizations += 1
        queue = self._stream._queue
        while any(entry is self._token for entry in queue):
            if isinstance(entry := queue.popleft(), list):
                references, interfaces = zip(*entry, strict=True)
                assert all(reference() is not None for reference in references), "memory freed during a copy"
                np.copyto(*(np.asarray(SimpleNamespace(__array_interface__=item)) for item in interfaces))


class Device(_NullContext):
    def __init__(self, device=None):
        self.id = gpu.current_device if device is None else device

    @property
    def attributes(self):
        return {
            "MultiProcessorCount": gpu.n_multiprocessors,
            "MaxSharedMemoryPerBlockOptin": gpu.max_shared_bytes,
        }

    def synchronize(self):
        gpu.n_synchronizations += 1
