"""A pool's scans on Dask workers. Each worker reads its partitions and chooses its back end."""

import math
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np

from gpu_sampling.backends import choose_backend, cpu, handle_gpu_failure
from gpu_sampling.backends.types import Array
from gpu_sampling.execution import progress, threads
from gpu_sampling.execution.arrays import concatenate_blocks, is_on_device, take_host_rows
from gpu_sampling.execution.block import Block, BlockResults, Merge, reduce_tree, run_blocks
from gpu_sampling.execution.dask.cluster import get_connected_client, translate_missing_file_errors
from gpu_sampling.execution.dask.graphs import TaskGraph
from gpu_sampling.execution.dask.partitions import PartitionedSource
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.execution.gpu_fallback import run_with_cpu_fallback, skip_leading_rows
from gpu_sampling.execution.source import Partition, partition_rows

# Bounds the scheduler's load. A reduction merges blocks as it reads them, so its partitions may be any size.
MAX_TASKS = 4096

# A block of a partition on the GPU may use all free device memory, so one thread runs at a time.
_device_lock = threading.Lock()

_failed_pool_ids: set[uuid.UUID] = set()  # the pools on which this worker's GPU has failed

type _Reduction[T] = tuple[T, set[str]]  # a merged result, and the names of the back ends that computed it


class DaskRunner:
    def __init__(self, source: Any, device: str, pool_id: uuid.UUID) -> None:
        self._source, self._n_columns = source, len(source.column_names)
        on_device = getattr(source, "on_device", False)
        n_values, thread_count = source.n_rows * self._n_columns, _count_threads_per_partition(source)
        self._tasks = _PartitionTasks(device, n_values, on_device, source.dtype, pool_id, thread_count)

    def take_rows(self, rows: np.ndarray) -> FeatureBatch:
        partitions, offsets = self._make_partitions()
        local_rows, order = partition_rows(rows, offsets)
        batches = partitions.pair_items(_make_pair, local_rows).gather_results(self._tasks.take_rows)
        empty = FeatureBatch(np.empty((0, self._n_columns), self._source.dtype))
        return FeatureBatch.concatenate_batches([empty, *batches])[order]

    def map_blocks[T](self, function: Callable[[Block], T]) -> BlockResults[T]:
        """Like `Pool.map_blocks`. Results are copied to the host."""
        partitions = _drop_empty_partitions(*self._make_partitions())
        return chain.from_iterable(partitions.stream_results(partial(self._tasks.map_blocks, function)))

    def reduce_blocks[T](self, function: Callable[[Block], T], merge: Merge[T]) -> _Reduction[T]:
        n_rows = self._source.n_rows
        return _drop_empty_partitions(*self._make_partitions(MAX_TASKS)).reduce_results(
            partial(self._tasks.reduce_blocks, function, merge),
            partial(_merge_reductions, merge),
            lambda fraction: progress.report_progress(round(fraction * n_rows), n_rows),
        )

    def map_rows(self, function: Callable[[Block], Array]) -> Any:
        """Return a lazy Dask array with the same partitions as the collection."""
        import dask.array as da

        with np.errstate(all="ignore"):  # one dummy row gives the result's dtype and shape
            row = FeatureBatch(np.zeros((1, self._n_columns), self._source.dtype))
            empty = function(Block.from_host(row))[:0]
        partitions, offsets = self._make_partitions()
        task = partial(self._tasks.map_rows, function, empty)
        graph, keys = partitions.build_map_graph(task, (0,) * (empty.ndim - 1))
        chunks = (tuple(np.diff(offsets).tolist()), *((size,) for size in empty.shape[1:]))
        meta = np.asarray(empty, like=self._source.device_meta) if self._tasks.on_device else empty
        return da.Array(graph, keys[0][0], chunks, meta=meta)

    def _make_partitions(self, max_count: float = math.inf) -> tuple[TaskGraph, list[int]]:
        """Return the partitions and their row offsets. A Dask collection keeps its partitioning."""
        source, n_values = self._source, self._tasks.n_values
        size = threads.choose_partition_size(n_values)
        if isinstance(source, PartitionedSource):
            return source.build_task_graph(size), source.offsets
        partitions = source.make_partitions(max(size, int(n_values / max_count)))
        return TaskGraph(partitions, {}), [*(partition.start for partition in partitions), source.n_rows]


def _count_threads_per_partition(source: Any) -> int:
    """Dask runs a partition on one thread. Without a cluster, idle cores are divided among partitions."""
    if not isinstance(source, PartitionedSource) or get_connected_client():
        return 1
    return -(-threads.get_thread_count() // sum(signature.n_rows > 0 for signature in source.signatures))


def _drop_empty_partitions(partitions: TaskGraph, offsets: list[int]) -> TaskGraph:
    return TaskGraph(list(compress(partitions.items, np.diff(offsets))), partitions.graph)


@dataclass(frozen=True)
class _PartitionTasks:
    """The worker's side of each `DaskRunner` method, for one partition."""

    device: str
    n_values: int
    on_device: bool
    dtype: np.dtype
    pool_id: uuid.UUID
    thread_count: int

    def take_rows(self, request: tuple[Partition, np.ndarray]) -> FeatureBatch:
        partition, rows = request
        batches, start = [], 0
        with translate_missing_file_errors():
            for batch in partition.read_chunks():
                first, last = np.searchsorted(rows, (start, start + len(batch)))
                batches.append(take_host_rows(batch, rows[first:last] - start).astype(self.dtype))
                start += len(batch)
                if last == len(rows):
                    break
        return FeatureBatch.concatenate_batches(batches).fill_projections()

    def map_blocks[T](self, function: Callable[[Block], T], partition: Partition) -> list[tuple[int, T]]:
        with self._open_scan(lambda block: _to_host(function(block)), partition) as (results, _):
            return list(results)

    def reduce_blocks[T](
        self, function: Callable[[Block], T], merge: Merge[T], partition: Partition
    ) -> _Reduction[T]:
        with self._open_scan(function, partition) as (results, backend_names):
            return reduce_tree((result for _, result in results), merge), backend_names

    def map_rows(self, function: Callable[[Block], Array], empty: np.ndarray, partition: Partition) -> Array:
        block_function = function if self.on_device else lambda block: cpu.to_host(function(block))
        with self._open_scan(block_function, partition) as (results, _):
            arrays = [result for _, result in results] or [empty]
            return concatenate_blocks(arrays, sum(map(len, arrays)), self.on_device)

    @contextmanager
    def _open_scan[T](
        self, function: Callable[[Block], T], partition: Partition
    ) -> Iterator[tuple[BlockResults[T], set[str]]]:
        """Yield the lazy results, and a set with the name of the back end, which a fallback updates."""
        device = "cpu" if self.pool_id in _failed_pool_ids else self.device
        backend = choose_backend(device, self.n_values, on_device=self.on_device)
        backend_names = {backend.name}

        def scan_on_cpu(start: int) -> BlockResults[T]:
            blocks = run_blocks(lambda block: block, cpu, self.dtype, skip_leading_rows(start, [partition]))
            return threads.map_in_order(lambda pair: (pair[0], function(pair[1])), blocks, self.thread_count)

        def disable_gpu(failure: Exception) -> None:
            handle_gpu_failure(self.device, failure)
            _failed_pool_ids.add(self.pool_id)
            backend_names.clear()
            backend_names.add(cpu.name)

        with threads.single_threaded_blas, translate_missing_file_errors():
            if backend is cpu:
                yield scan_on_cpu(partition.start), backend_names
                return
            from gpu_sampling.backends.cuda.memory import divide_memory_budget

            with _device_lock if self.on_device else divide_memory_budget(threads.get_thread_count()):
                results = run_blocks(function, backend, self.dtype, [partition])
                yield run_with_cpu_fallback(results, scan_on_cpu, partition.start, disable_gpu), backend_names


def _make_pair(partition: Partition, rows: np.ndarray) -> tuple[Partition, np.ndarray]:
    return partition, rows


def _merge_reductions[T](merge: Merge[T], reductions: Sequence[_Reduction[T]]) -> _Reduction[T]:
    results, backend_names = zip(*reductions, strict=True)
    return merge(results) if len(results) > 1 else results[0], set().union(*backend_names)


def _to_host(result: Any) -> Any:
    """Copy the device arrays in `result` to the host, since the client may have no GPU."""
    if type(result) is tuple:
        return tuple(map(_to_host, result))
    return cpu.to_host(result) if is_on_device(result) else result
