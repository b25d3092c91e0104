"""`Block`, and the two steps of a scan: mapping a function over blocks, and merging the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpu_sampling.backends import Backend, cpu
from gpu_sampling.backends.types import Array
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.execution.source import Partition

# The number of results per merge. A tree reduction keeps the cost of merging growing tables near linear.
FAN_IN = 8

type BlockResults[T] = Iterator[tuple[int, T]]  # (block.stop, result) for each block
type Merge[T] = Callable[[Sequence[T]], T]  # receives adjacent results, in row order


@dataclass
class Block:
    """Consecutive rows, whose dense features are on the back end's device."""

    start: int
    batch: FeatureBatch
    backend: Backend

    @classmethod
    def from_host(cls, batch: FeatureBatch) -> Block:
        return cls(0, batch, cpu)

    def __len__(self) -> int:
        return len(self.batch)

    @property
    def values(self) -> Array:
        """(m, D): `batch.dense`, with any deferred dense projections computed on first use."""
        self.batch = self.batch.fill_projections(self.backend.xp)
        return self.batch.dense

    @property
    def stop(self) -> int:
        return self.start + len(self)

    def slice_rows(self, start: int, stop: int) -> Block:
        return Block(self.start + start, self.batch[start:stop], self.backend)

    def take_values(self, indices: np.ndarray) -> Array:
        """Return `values[indices]` without computing the dense projection of any other row."""
        return self.batch[indices].fill_projections(self.backend.xp).dense

    def to_local_rows(self, rows: np.ndarray) -> np.ndarray:
        """Convert ascending pool indices to indices in this block, dropping those outside it."""
        first, last = np.searchsorted(rows, (self.start, self.stop))
        return rows[first:last] - self.start


def reduce_tree[T](results: Iterable[T], merge: Merge[T]) -> T:
    levels: list[list[T]] = [[]]
    for result in results:
        levels[0].append(result)
        for depth, level in enumerate(levels):
            if len(level) < FAN_IN:
                break
            if depth + 1 == len(levels):
                levels.append([])
            levels[depth + 1].append(merge(level))
            levels[depth] = []
    remaining = [result for level in reversed(levels) for result in level]
    return remaining[0] if len(remaining) == 1 else merge(remaining)


def run_blocks[T](
    function: Callable[[Block], T], backend: Backend, dtype: np.dtype, partitions: Sequence[Partition]
) -> BlockResults[T]:
    """Apply `function` to each block of the consecutive `partitions`.

    The back end may split and join chunks. It sees only their dense features, so `pending` queues the rest.
    """
    pending: list[FeatureBatch] = []

    def read_dense_chunks() -> Iterator[Array]:
        for partition in partitions:
            for batch in partition.read_chunks():
                pending.append(replace(batch, dense=np.empty((len(batch), 0))))
                yield batch.dense

    start = partitions[0].start
    for dense in backend.stage_chunks(read_dense_chunks(), dtype):
        block = Block(start, replace(_pop_rows(pending, len(dense)), dense=dense), backend)
        start = block.stop
        yield start, function(block)


def _pop_rows(pending: list[FeatureBatch], row_count: int) -> FeatureBatch:
    """Remove the first `row_count` rows from `pending`, and return them as one batch."""
    batch = FeatureBatch.concatenate_batches(pending)
    pending.clear()
    if len(batch) == row_count:
        return batch
    pending.append(batch[row_count:])
    return batch[:row_count]
