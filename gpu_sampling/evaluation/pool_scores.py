"""One model's stored scores, and the queries that scan them instead of the pool."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import Array
from gpu_sampling.execution import Block, Pool, memmap
from gpu_sampling.execution.arrays import ArrayPartition, ArraySource, is_on_device
from gpu_sampling.execution.concatenated_pool import ConcatenatedPool
from gpu_sampling.execution.ranking import select_lowest_filtered

_HOST_BLOCK_ROWS = 1 << 18  # so that a block's temporaries fit the CPU cache
_CHUNK_VALUES = 1 << 20  # feature values in a chunk of `iter_rows_above`


@dataclass(frozen=True, eq=False)
class PoolScores:
    """The scores of consecutive `parts` of `source`. Row indices count from the first of those parts."""

    source: Pool
    parts: Sequence[range]
    values: Array  # before the threshold is subtracted; on the GPU, in memory, or a memmap
    threshold: float
    device: str  # the back end that computed `values`

    def select_parts(self, parts: Sequence[range]) -> PoolScores:
        offset = self.parts[0].start
        values = self.values[parts[0].start - offset : parts[-1].stop - offset]
        return replace(self, parts=parts, values=values)

    @cached_property
    def pool(self) -> ConcatenatedPool:
        """`values` as a pool of one column. It is scanned in this process, and no block spans two parts."""
        backend = self.source.backend if is_on_device(self.values) else cpu
        sources = (_ScoreSource(self.select_parts([part]).values[:, None]) for part in self.parts)
        return ConcatenatedPool([Pool(source, backend, self.source.device) for source in sources])

    def find_part(self, block: Block) -> int:
        """Return the index in `parts` of a block of `pool`."""
        return bisect(self.pool.offsets, block.start) - 1

    def read_block(self, block: Block, offset: int = 0) -> Array:
        """Return the scores of `block`'s rows, on its device. `offset` is subtracted from its indices."""
        values = self.values[block.start - offset : block.stop - offset]
        to_block_device = cpu.to_host if block.backend is cpu else block.backend.xp.asarray
        scores = to_block_device(values) + -self.threshold
        memmap.release_pages(values)
        return scores

    def take_scores(self, rows: np.ndarray) -> np.ndarray:
        return self.pool.take_rows(rows).dense[:, 0] - self.threshold

    def compute_mean(self) -> float:
        sums = self.pool.map_blocks(lambda block: float(self.read_block(block).sum()))
        return sum(sums) / self.pool.n_rows

    def find_top_rows(self, count: int, excluded: np.ndarray, *, distinct: bool = False) -> np.ndarray:
        """Highest first. If `distinct`, only the first row with each score is returned."""
        return select_lowest_filtered(self.pool, _filter_highest, count, excluded, distinct=distinct)

    def iter_rows_above(self, limit: float) -> Iterator[np.ndarray]:
        """Yield the rows that score above `limit`, ascending, in chunks whose features fit in memory."""

        def filter_block(block: Block) -> np.ndarray:
            rows, _ = block.backend.filter_scores(self.read_block(block), None, -limit)
            return block.backend.to_host(rows) + block.start

        pending, chunk_size = np.zeros(0, np.int64), 1 + _CHUNK_VALUES // self.source.n_columns
        for rows in self.pool.map_blocks(filter_block):
            rows = np.append(pending, rows)
            *chunks, pending = np.split(rows, range(chunk_size, len(rows), chunk_size))
            yield from chunks
        if len(pending):
            yield pending


class _ScoreSource(ArraySource):
    def make_partitions(self, partition_size: int) -> list[ArrayPartition]:
        size = partition_size if self.on_device else min(partition_size, _HOST_BLOCK_ROWS)
        return super().make_partitions(size)


def _filter_highest(block: Block, limit: float) -> tuple[Array, Array]:
    return block.backend.filter_scores(block.values[:, 0], None, limit)
