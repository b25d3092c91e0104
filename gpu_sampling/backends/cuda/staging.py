"""Conversion of input chunks to the C-contiguous, aligned device blocks that the kernels require.

Host chunks are transferred through pinned memory, with one block prefetched.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import cupy
import cupyx
import numpy as np

from gpu_sampling.backends.cpu.tiles import get_memory_order
from gpu_sampling.backends.cuda.launch import LOAD_BYTES, ceil_div, check_array_device, is_aligned_contiguous
from gpu_sampling.backends.cuda.memory import get_memory_budget, scan_thread_count
from gpu_sampling.backends.cuda.tuning import tuning
from gpu_sampling.backends.types import Array

# A scan's scratch memory per block: this many arrays of the block's size, and this many bytes per row.
_BLOCK_TEMPORARIES, _ROW_TEMPORARY_BYTES = 3, 48

# The blocks that staging keeps allocated. The caller holds the previous one while the next is built.
_IN_PLACE_BUFFERS, _CONVERSION_BUFFERS, _UPLOAD_BUFFERS = 0, 2, 4

# Threads divide the pinned memory, down to the smallest transfer that still saturates the bus.
_MIN_UPLOAD_BYTES = 1 << 24
# Below these value counts, a kernel launch or a thread costs more than it saves.
_MIN_TRANSPOSE_VALUES = 1 << 13
_VALUES_PER_THREAD = 1 << 20


def stage_chunks(chunks: Iterable[Array], dtype: np.dtype) -> Iterator[Array]:
    for on_device, group in groupby(filter(len, chunks), lambda chunk: isinstance(chunk, cupy.ndarray)):
        yield from (_split_device_chunks if on_device else _upload_host_chunks)(group, dtype)


def _upload_host_chunks(chunks: Iterator[np.ndarray], dtype: np.dtype) -> Iterator[Array]:
    first_chunk = next(chunks)
    row_bytes = first_chunk.shape[1] * dtype.itemsize
    thread_bytes = tuning.upload_bytes // scan_thread_count.get()
    upload_bytes = min(tuning.upload_bytes, max(thread_bytes, _MIN_UPLOAD_BYTES))
    max_rows = _choose_block_rows(upload_bytes // row_bytes, row_bytes, _UPLOAD_BUFFERS)
    return _stream_to_device(chain([first_chunk], chunks), dtype, max_rows)


def _split_device_chunks(chunks: Iterator[Array], dtype: np.dtype) -> Iterator[Array]:
    for chunk in chunks:
        check_array_device(chunk)
        in_place = chunk.dtype == dtype and is_aligned_contiguous(chunk)
        n_buffers = _IN_PLACE_BUFFERS if in_place else _CONVERSION_BUFFERS
        step = _choose_block_rows(len(chunk), chunk.shape[1] * dtype.itemsize, n_buffers)
        if LOAD_BYTES < step < len(chunk):
            step -= step % LOAD_BYTES  # so that every block starts aligned
        for start in range(0, len(chunk), step):
            block = chunk[start : start + step]
            yield block if in_place else block.astype(dtype, order="C")


def estimate_scratch_bytes(row_bytes: int) -> int:
    """The scratch memory that a scan's function may allocate per row of its block."""
    return _BLOCK_TEMPORARIES * row_bytes + _ROW_TEMPORARY_BYTES


def _choose_block_rows(n_rows: int, row_bytes: int, n_buffers: int) -> int:
    bytes_per_row = n_buffers * row_bytes + estimate_scratch_bytes(row_bytes)
    return max(1, get_memory_budget(min(n_rows, tuning.block_rows) * bytes_per_row) // bytes_per_row)


class _PinnedBuffer(NamedTuple):
    """Pinned rows. `column_major_slices` are left in Fortran order, since the GPU transposes much faster."""

    rows: np.ndarray
    column_major_slices: list[slice]


class _Upload:
    def __init__(self, buffer: _PinnedBuffer, stream: cupy.cuda.Stream) -> None:
        self._buffer = buffer  # keeps the pinned memory from being reused during the copy
        self._block = cupy.empty(buffer.rows.shape, buffer.rows.dtype)
        # The memory pool may have returned memory that enqueued kernels still use.
        stream.wait_event(cupy.cuda.get_current_stream().record())
        self._block.set(buffer.rows, stream=stream)
        self._copy_event = stream.record()

    def wait_for_block(self) -> Array:
        self._copy_event.synchronize()
        for rows in self._buffer.column_major_slices:
            segment = self._block[rows]
            segment[...] = segment.reshape(segment.shape[::-1]).T.copy(order="C")
        return self._block


def _stream_to_device(chunks: Iterable[np.ndarray], dtype: np.dtype, max_rows: int) -> Iterator[Array]:
    stream = cupy.cuda.Stream(non_blocking=True)
    uploads: list[_Upload] = []
    try:
        for buffer in _iter_pinned_buffers(chunks, dtype, max_rows):
            uploads.append(_Upload(buffer, stream))
            if len(uploads) == 2:
                yield uploads.pop(0).wait_for_block()
        if uploads:
            yield uploads.pop().wait_for_block()
    finally:
        stream.synchronize()  # a scan that stops early must not free memory during a transfer


def _iter_pinned_buffers(
    chunks: Iterable[np.ndarray], dtype: np.dtype, max_rows: int
) -> Iterator[_PinnedBuffer]:
    packer = _BufferPacker(dtype, max_rows)
    for chunk in chunks:
        if chunk.dtype == dtype and chunk.flags.c_contiguous and _is_pinned(chunk):
            yield from packer.flush_buffer()
            for start in range(0, len(chunk), max_rows):
                yield _PinnedBuffer(chunk[start : start + max_rows], [])
        else:
            yield from packer.add_chunk(chunk)
    yield from packer.flush_buffer()


def _is_pinned(array: np.ndarray) -> bool:
    runtime = cupy.cuda.runtime
    return runtime.pointerGetAttributes(array.ctypes.data).type == runtime.memoryTypeHost


class _BufferPacker:
    """Repacks chunks into pinned buffers, which start small and double, since pinning memory is slow."""

    def __init__(self, dtype: np.dtype, max_rows: int) -> None:
        self._dtype, self._max_rows = dtype, max_rows
        self._buffer: _PinnedBuffer | None = None
        self._n_filled = self._n_flushed = 0

    def add_chunk(self, chunk: np.ndarray) -> Iterator[_PinnedBuffer]:
        while len(chunk):
            if self._buffer is None:
                n_rows = min(self._max_rows, max(len(chunk), self._n_flushed))
                self._buffer = _PinnedBuffer(cupyx.empty_pinned((n_rows, chunk.shape[1]), self._dtype), [])
            segment = chunk[: len(self._buffer.rows) - self._n_filled]
            _pack_rows(segment, self._buffer, slice(self._n_filled, self._n_filled + len(segment)))
            self._n_filled += len(segment)
            chunk = chunk[len(segment) :]
            if self._n_filled == len(self._buffer.rows):
                yield from self.flush_buffer()

    def flush_buffer(self) -> Iterator[_PinnedBuffer]:
        if self._buffer is not None:
            buffer = self._buffer._replace(rows=self._buffer.rows[: self._n_filled])
            self._buffer, self._n_filled, self._n_flushed = None, 0, self._n_flushed + self._n_filled
            yield buffer


def _pack_rows(segment: np.ndarray, buffer: _PinnedBuffer, rows: slice) -> None:
    target = buffer.rows[rows]
    if get_memory_order(segment) == "F" and segment.size >= _MIN_TRANSPOSE_VALUES:
        target = target.reshape(segment.shape[::-1]).T
        buffer.column_major_slices.append(rows)
    max_threads = tuning.packing_threads // scan_thread_count.get()
    threads = min(max_threads, ceil_div(segment.size, _VALUES_PER_THREAD))
    if threads <= 1:
        target[...] = segment
        return
    with ThreadPoolExecutor(threads) as executor:
        copy_values = partial(np.copyto, casting="unsafe")
        list(executor.map(copy_values, np.array_split(target, threads), np.array_split(segment, threads)))
