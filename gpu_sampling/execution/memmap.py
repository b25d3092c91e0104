"""Memory-mapped arrays. A page that has been read counts as resident memory until it is released."""

import mmap
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import Array

_FAULT_AROUND_BYTES = 1 << 21  # a page fault also maps adjacent pages, up to one huge page
_SMALL_FILE_BYTES = 1 << 26  # a file up to this size stays mapped, since remapping slows each scan
_MAX_MAPPED_VALUES = 1 << 22  # resident at once in `take_rows`


def find_base_memmap(array: Any) -> np.memmap | None:
    """Return the memmap that `array` is a view of, if any."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def release_pages(view: Any) -> None:
    """Unmap the pages under a `view` of a memmap. They stay in the operating system's page cache."""
    base = find_base_memmap(view)
    if base is None or base.mode == "c":  # a copy-on-write map stores the user's changes in these pages
        return
    if base.nbytes <= _SMALL_FILE_BYTES or not hasattr(mmap, "MADV_DONTNEED"):
        return
    mapping: Any = base.base
    origin = base.ctypes.data - base.offset % mmap.ALLOCATIONGRANULARITY
    low, high = byte_bounds(view)
    start = max(0, low - origin - _FAULT_AROUND_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE
    mapping.madvise(mmap.MADV_DONTNEED, start, high - origin + _FAULT_AROUND_BYTES - start)


def take_rows(array: Array, rows: np.ndarray) -> np.ndarray:
    """Return `array[rows]` on the host, with at most `_MAX_MAPPED_VALUES` of `array` resident at once."""
    window_rows = max(1, _MAX_MAPPED_VALUES // array.shape[1])
    out = np.empty((len(rows), array.shape[1]), array.dtype)
    order = np.argsort(rows)
    for indices in np.split(order, np.flatnonzero(np.diff(rows[order] // window_rows)) + 1):
        if len(indices):
            start = rows[indices[0]]
            window = array[start : rows[indices[-1]] + 1]
            out[indices] = cpu.to_host(window)[rows[indices] - start]
            release_pages(window)
    return out
