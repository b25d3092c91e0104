"""Parallel file I/O, on threads or on the workers of a connected cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from gpu_sampling.execution.dask.cluster import get_connected_client
from gpu_sampling.execution.threads import get_thread_count, map_in_order


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    return map_in_order(function, items, get_thread_count())


def reduce_in_parallel[T, R](
    function: Callable[[T], R], items: Sequence[T], merge: Callable[[Iterable[R]], R]
) -> R:
    """Map `function` over `items` and merge the results: on the connected cluster, or else on threads."""
    if get_connected_client() is None:
        return merge(map_in_threads(function, items))
    from gpu_sampling.execution.dask.graphs import reduce_on_workers

    return reduce_on_workers(function, items, merge)


def map_in_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `reduce_in_parallel`, but yield the results lazily, in order."""
    if get_connected_client() is None:
        return map_in_threads(function, items)
    from gpu_sampling.execution.dask.graphs import map_on_workers

    return map_on_workers(function, items)


def concatenate_lists[T](lists: Iterable[list[T]]) -> list[T]:
    return [item for items in lists for item in items]
