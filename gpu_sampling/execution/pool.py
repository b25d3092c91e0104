"""`Pool`: a source of rows, and the scans that run over it."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_sampling.backends import Backend, check_device, choose_backend, cpu, handle_gpu_failure
from gpu_sampling.backends.types import Array
from gpu_sampling.execution import progress
from gpu_sampling.execution.arrays import ArraySource, concatenate_blocks, to_device
from gpu_sampling.execution.block import Block, BlockResults, Merge, reduce_tree, run_blocks
from gpu_sampling.execution.dask.cluster import get_connected_client, is_collection
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.execution.gpu_fallback import run_with_cpu_fallback, skip_leading_rows
from gpu_sampling.execution.source import Partition, Source
from gpu_sampling.execution.threads import choose_partition_size, get_thread_count, map_in_order
from gpu_sampling.utils.errors import DeviceError

if TYPE_CHECKING:
    from gpu_sampling.execution.dask.workers import DaskRunner

_MAX_IN_PLACE_WIDTH = 16  # when an in-place pool sizes its partitions, a row counts as at most this wide


class Pool:
    """Runs scans on CPU threads, on a GPU, or on Dask workers.

    A scan's function must not modify its block or keep a view of it. It must be picklable and free of side
    effects, since workers call it in other processes, and it is retried if a worker or the GPU fails.
    """

    def __init__(self, source: Source, backend: Backend | None = None, device: str | None = None) -> None:
        """If `backend` is None, each process that runs a scan chooses one for `device`."""
        self.source, self._backend = source, backend
        self.device = device or (backend.name if backend else "auto")
        self.n_rows, self.n_columns, self.dtype = source.n_rows, len(source.column_names), source.dtype
        self._n_values = self.n_rows * self.n_columns
        self.on_device: bool = getattr(source, "on_device", False)
        self._worker_backend_names: set[str] = set()
        self._id = uuid.uuid4()  # lets a worker record that its GPU failed on this pool

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_backend": None}  # a module cannot be pickled, so it is chosen again

    @property
    def backend(self) -> Backend:
        """This process's back end. It is the CPU if workers run the scans, as the client may have no GPU."""
        if self._uses_workers:
            return cpu
        if self._backend is None:
            self._backend = choose_backend(self.device, self._n_values, on_device=self.on_device)
        return self._backend

    @property
    def device_used(self) -> str:
        """The name of the back end that ran the last reduction, locally or on the workers."""
        return "+".join(sorted(self._worker_backend_names)) or self.backend.name

    @property
    def is_streamed(self) -> bool:
        """Whether the rows may exceed memory, in which case a scan's results must have bounded size."""
        return self.source.storage != "memory"

    @property
    def is_array(self) -> bool:
        """Whether the rows are one array in memory, in which case `take_rows` is cheap."""
        return isinstance(self.source, ArraySource) and not self.is_streamed

    def take_rows(self, rows: np.ndarray) -> FeatureBatch:
        return self._make_runner().take_rows(rows) if self._uses_workers else self.source.take_rows(rows)

    def map_blocks[T](self, function: Callable[[Block], T]) -> Iterator[T]:
        """Lazily apply `function` to each block, and yield the results in row order."""
        if self._uses_workers:
            results = self._make_runner().map_blocks(function)
        elif self.backend is cpu:
            results = self._scan_on_cpu(function, 0)
        else:
            scan_on_cpu = partial(self._scan_on_cpu, function)
            results = run_with_cpu_fallback(self._scan_on_gpu(function), scan_on_cpu, 0, self.disable_gpu)
        return self._report_progress(results)

    def reduce_blocks[T](self, function: Callable[[Block], T], merge: Merge[T]) -> T:
        """Apply `function` to each block, and combine the results with a tree reduction."""
        self._worker_backend_names = set()
        if not self._uses_workers:
            return reduce_tree(self.map_blocks(function), merge)
        result, self._worker_backend_names = self._make_runner().reduce_blocks(function, merge)
        return result

    def map_rows(self, function: Callable[[Block], Array]) -> Array:
        """Concatenate the blocks' (m, ...) results on the input's device, or lazily for a Dask input."""
        if self.source.storage == "dask":
            return self._make_runner().map_rows(function)
        on_device = self.on_device and not self._uses_workers
        results = self.map_blocks(function if on_device else partial(apply_and_copy_to_host, function))
        return concatenate_blocks(results, self.n_rows, on_device)

    def to_input_device(self, array: Array) -> Array:
        """Move `array` to the GPU if the input is on this process's GPU, and otherwise to the host."""
        return to_device(array) if self.on_device and not self._uses_workers else cpu.to_host(array)

    def to_scan_device(self, array: np.ndarray) -> Array:
        """Copy `array` to this process's GPU for repeated scans, if they run there and it fits."""
        with suppress(DeviceError):
            return array if self.backend is cpu else to_device(array)
        return array

    @property
    def _uses_workers(self) -> bool:
        storage = self.source.storage
        return storage == "dask" or (storage == "files" and get_connected_client() is not None)

    def _make_runner(self) -> DaskRunner:
        from gpu_sampling.execution.dask.workers import DaskRunner

        return DaskRunner(self.source, self.device, self._id)

    def _scan_on_cpu[T](self, function: Callable[[Block], T], start: int) -> BlockResults[T]:
        _raise_mmap_threshold()
        partitions = skip_leading_rows(start, self._make_partitions()) if start else self._make_partitions()
        return _scan_on_threads(partial(_scan_partition, function, cpu, self.dtype), partitions)

    def _scan_on_gpu[T](self, function: Callable[[Block], T]) -> BlockResults[T]:
        from gpu_sampling.backends.cuda.memory import bind_device_context

        partitions = self.source.make_partitions(self._n_values) if self.is_array else self._make_partitions()
        if self.is_array or self.on_device:
            # The CUDA back end splits these rows into blocks that fit its free memory.
            yield from run_blocks(function, self.backend, self.dtype, partitions)
            return
        # Decoding is the bottleneck, so every thread decodes a partition into pinned memory for the GPU.
        scan = partial(_scan_partition, function, self.backend, self.dtype)
        thread_count = min(len(partitions), get_thread_count())
        yield from _scan_on_threads(bind_device_context(scan, thread_count), partitions)

    def _make_partitions(self) -> Sequence[Partition]:
        return self.source.make_partitions(choose_partition_size(self._n_values))

    def disable_gpu(self, failure: Exception) -> None:
        handle_gpu_failure(self.device, failure)
        self._backend = cpu

    def _report_progress[T](self, results: BlockResults[T]) -> Iterator[T]:
        for stop, result in results:
            progress.report_progress(stop, self.n_rows)
            yield result


class _InPlacePool(Pool):
    def _make_partitions(self) -> Sequence[Partition]:
        """No partition-sized temporary is allocated, so wide rows do not require short partitions."""
        width = min(self.n_columns, _MAX_IN_PLACE_WIDTH)
        partition_size = choose_partition_size(self.n_rows * width) * self.n_columns // width
        return self.source.make_partitions(partition_size)


def make_in_place_pool(pool: Pool) -> Pool:
    """Return a pool that the CPU scans in long blocks without copying, or else `pool` itself.

    Its scans must accept a `ColumnarBlock`, and allocate only a few values per row.
    """
    source: Any = pool.source
    if pool.is_streamed or pool.on_device or pool.backend is not cpu:
        return pool
    if isinstance(source, ArraySource):
        return _InPlacePool(source, cpu) if source.array.dtype == source.dtype else pool
    return _InPlacePool(source.to_columnar(), cpu) if hasattr(source, "to_columnar") else pool


def open_pool(data: Any, device: str = "auto") -> Pool:
    """Open an array, a Dask collection or a `Source`. A `Pool` is returned unchanged."""
    if isinstance(data, Pool):
        return data
    check_device(device)
    if is_collection(data):
        from gpu_sampling.execution.dask.partitions import open_collection

        data = open_collection(data)
    is_source = hasattr(data, "storage") and hasattr(data, "column_names")
    pool = Pool(data if is_source else ArraySource(data), device=device)
    _ = pool.backend  # reports an unusable GPU before any work is done
    return pool


def apply_and_copy_to_host(function: Callable[[Block], Array], block: Block) -> np.ndarray:
    """The copy is part of the scan, since a kernel's failure may surface only when its result is read."""
    return cpu.to_host(function(block))


def _scan_on_threads[T](
    scan: Callable[[Partition], list[tuple[int, T]]], partitions: Sequence[Partition]
) -> BlockResults[T]:
    return chain.from_iterable(map_in_order(scan, partitions, get_thread_count()))


def _scan_partition[T](
    function: Callable[[Block], T], backend: Backend, dtype: np.dtype, partition: Partition
) -> list[tuple[int, T]]:
    return list(run_blocks(function, backend, dtype, [partition]))


@cache
def _raise_mmap_threshold() -> None:
    """glibc serves each large allocation with mmap, faulting in every page, until one of that size is freed.

    Freeing an untouched array costs nothing, and saves a third of a fast scan.
    """
    np.empty(30 << 20, np.uint8)
