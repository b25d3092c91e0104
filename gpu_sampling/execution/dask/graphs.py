"""Maps and tree reductions as Dask graphs, run by the active scheduler."""

from __future__ import annotations

import operator
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.threaded
from dask.base import get_scheduler
from dask.core import get_dependencies
from dask.task_spec import DataNode, List, Task, TaskRef

from gpu_sampling.execution.block import FAN_IN, Merge
from gpu_sampling.execution.dask.cluster import get_connected_client, translate_missing_file_errors
from gpu_sampling.execution.threads import get_thread_count, use_one_thread
from gpu_sampling.utils.errors import InputError

_MAX_PROGRESS_KEYS = 64  # the results of a reduction that are tracked for progress, and so stay in memory


@dataclass(frozen=True)
class TaskGraph:
    """A sequence of items, each of which is materialised on the worker that needs it."""

    items: Sequence[Any]  # literal values, or nodes that refer to `graph`
    graph: Mapping[Any, Any]

    @classmethod
    def from_collection(cls, collection: Any) -> TaskGraph:
        partitions = collection.to_delayed()
        partitions = partitions if isinstance(partitions, list) else partitions.ravel().tolist()
        graph = dict(partitions[0].__dask_graph__())
        # Graph optimisation drops a persisted array's futures, which are what keeps its data alive.
        graph |= {key: node for key, node in collection.__dask_graph__().items() if isinstance(node, TaskRef)}
        return cls([TaskRef(partition.key) for partition in partitions], graph)

    def pair_items(self, function: Callable[[Any, Any], Any], arguments: Mapping[int, Any]) -> TaskGraph:
        """Return the items `function(items[i], arguments[i])`, only for the indices i in `arguments`."""
        tasks = [Task(None, function, self.items[i], argument) for i, argument in arguments.items()]
        return TaskGraph(tasks, self.graph)

    def gather_results[T](self, function: Callable[[Any], T]) -> list[T]:
        """Apply `function` to every item and fetch all results at once, so they must be small."""
        graph, keys = self.build_map_graph(function)
        with _translate_cluster_errors():
            return list(_get_scheduler()(graph, keys)) if keys else []

    def stream_results[T](self, function: Callable[[Any], T]) -> Iterator[T]:
        """Yield the results of `function` in order. Workers run only a few items ahead of the consumer."""
        scheduler = _get_scheduler()
        if client := _get_client(scheduler):
            return self._stream_from_client(client, function)
        batches = self._iter_batches(get_thread_count())
        return (result for batch in batches for result in scheduler(*batch.build_map_graph(function)))

    def reduce_results[T](
        self,
        function: Callable[[Any], T],
        merge: Merge[T],
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> T:
        """Run a tree reduction on the workers. `on_progress` receives the completed fraction."""
        graph, keys = self.build_map_graph(function)
        merge_ref, progress_keys = _add_function_node(graph, merge), keys
        while len(keys) > 1:
            name = _make_task_name("merge")
            groups = [List(*map(TaskRef, keys[i : i + FAN_IN])) for i in range(0, len(keys), FAN_IN)]
            keys = [(name, i) for i in range(len(groups))]
            for key, group in zip(keys, groups, strict=True):
                graph[key] = Task(key, operator.call, merge_ref, group)
            if len(progress_keys) > _MAX_PROGRESS_KEYS:
                progress_keys = keys
        scheduler = _get_scheduler()
        with _translate_cluster_errors():
            if client := _get_client(scheduler):
                result = _compute_with_progress(client, graph, [*progress_keys, *keys], on_progress)
            else:
                result = scheduler(graph, keys)[0]
        on_progress(1)
        return result

    def build_map_graph(
        self, function: Callable[[Any], Any], suffix: tuple[int, ...] = ()
    ) -> tuple[dict[Any, Any], list[Any]]:
        """Return a graph that applies `function` to each item, and its keys: (name, index, *suffix)."""
        nodes = List(*(item for item in self.items if isinstance(item, Task | TaskRef)))
        graph = _prune_graph(self.graph, nodes.dependencies)
        name, function_ref = _make_task_name("scan"), _add_function_node(graph, function)
        keys = [(name, i, *suffix) for i in range(len(self.items))]
        for key, item in zip(keys, self.items, strict=True):
            graph[key] = Task(key, operator.call, function_ref, item)
        return graph, keys

    def _iter_batches(self, size: int) -> Iterator[TaskGraph]:
        return (TaskGraph(self.items[i : i + size], self.graph) for i in range(0, len(self.items), size))

    def _stream_from_client[T](self, client: Any, function: Callable[[Any], T]) -> Iterator[T]:
        thread_count = max(1, sum(client.nthreads().values()))
        pending: deque[Any] = deque()
        try:
            with _translate_cluster_errors():
                for batch in self._iter_batches(thread_count):
                    pending += client.get(*batch.build_map_graph(function), sync=False)
                    while len(pending) > 2 * thread_count:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
        finally:
            _release_futures(pending)


def _prune_graph(graph: Mapping[Any, Any], keys: Iterable[Any]) -> dict[Any, Any]:
    """Return the subgraph that computes `keys`. A key that is not in `graph` is already on the cluster."""
    subgraph, stack = {}, list(keys)
    while stack:
        if (key := stack.pop()) in graph and key not in subgraph:
            subgraph[key] = graph[key]
            stack += get_dependencies(graph, key)
    return subgraph


def _compute_with_progress(client: Any, graph: Any, keys: list[Any], callback: Callable[..., None]) -> Any:
    """Return the result of the last of `keys`. `callback` receives the fraction of them that is complete."""
    from distributed import as_completed

    futures = client.get(graph, list(dict.fromkeys(keys)), sync=False)
    try:
        for done_count, future in enumerate(as_completed(futures, loop=client.loop), 1):
            if future.status in ("error", "cancelled"):
                future.result()
            if done_count < len(futures):
                callback(done_count / len(futures))
        return futures[-1].result()
    finally:
        _release_futures(futures)


def _release_futures(futures: Iterable[Any]) -> None:
    """Dask cancels tasks that no future refers to, so a failed scan stops immediately."""
    for future in futures:
        future.release()


def _get_scheduler() -> Callable[..., Any]:
    scheduler = get_scheduler(scheduler=get_connected_client())
    return scheduler or partial(dask.threaded.get, num_workers=get_thread_count())


def _get_client(scheduler: Callable[..., Any]) -> Any:
    """Return the distributed client that `scheduler` is a method of, or None."""
    return getattr(scheduler, "__self__", None)


def _add_function_node(graph: dict[Any, Any], function: Callable[..., Any]) -> TaskRef:
    """`function` may hold a model. As a separate node it is sent once per worker, not once per task."""
    key = _make_task_name("function")
    graph[key] = DataNode(key, function)
    return TaskRef(key)


def _make_task_name(prefix: str) -> str:
    return f"gpu_sampling_{prefix}-{uuid.uuid4().hex}"


@contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    """Errors are matched by class name, because `distributed` is not required without a cluster."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "KilledWorker":
            raise InputError(
                "Workers died repeatedly on the same partition of the pool, most likely for lack of memory. "
                "Give each worker more memory or fewer threads, or use smaller partitions."
            ) from error
        if type(error).__name__ in ("FutureCancelledError", "FuturesCancelledError", "ClosedClientError"):
            raise InputError(f"The cluster cancelled the scan. Check it and retry. Cause: {error}") from error
        raise


def reduce_on_workers[T](function: Callable[[Any], T], items: Sequence[Any], merge: Merge[T]) -> T:
    """Reduce file fragments that are not yet a pool, on the connected cluster."""
    return TaskGraph(items, {}).reduce_results(partial(_run_file_task, function), merge)


def map_on_workers[T](function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """Like `reduce_on_workers`, but yield the results in order. They must be small."""
    return TaskGraph(items, {}).stream_results(partial(_run_file_task, function))


def _run_file_task[T](function: Callable[[Any], T], item: Any) -> T:
    with translate_missing_file_errors(), use_one_thread():
        return function(item)
