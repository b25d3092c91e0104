"""The row-wise concatenation of several pools."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from gpu_sampling.backends import Backend
from gpu_sampling.execution.block import Block, Merge, reduce_tree
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.execution.pool import Pool, apply_and_copy_to_host
from gpu_sampling.execution.source import partition_rows


class ConcatenatedPool(Pool):
    """Each pool scans its own rows, so arrays, files and Dask collections may be mixed.

    `source`, `backend` and the device of the results are those of the first pool.
    """

    def __init__(self, pools: Sequence[Pool]) -> None:
        super().__init__(pools[0].source, device=pools[0].device)
        self.pools, self.offsets = pools, [0, *accumulate(pool.n_rows for pool in pools)]
        self.n_rows, self.dtype = self.offsets[-1], np.result_type(*(pool.dtype for pool in pools))

    @property
    def backend(self) -> Backend:
        return self.pools[0].backend

    @property
    def device_used(self) -> str:
        return "+".join(sorted({name for pool in self.pools for name in pool.device_used.split("+")}))

    @property
    def is_streamed(self) -> bool:
        return any(pool.is_streamed for pool in self.pools)

    @property
    def is_array(self) -> bool:
        return all(pool.is_array for pool in self.pools)

    def disable_gpu(self, failure: Exception) -> None:
        self.pools[0].disable_gpu(failure)

    def take_rows(self, rows: np.ndarray) -> FeatureBatch:
        rows_by_part, order = partition_rows(rows, self.offsets)
        batches = [self.pools[i].take_rows(local).astype(self.dtype) for i, local in rows_by_part.items()]
        empty = FeatureBatch(np.empty((0, self.n_columns), self.dtype))
        return FeatureBatch.concatenate_batches([empty, *batches])[order]

    def map_blocks[T](self, function: Callable[[Block], T]) -> Iterator[T]:
        for pool, offset in zip(self.pools, self.offsets, strict=False):
            yield from pool.map_blocks(partial(_apply_with_offset, function, offset))

    def reduce_blocks[T](self, function: Callable[[Block], T], merge: Merge[T]) -> T:
        results = (
            pool.reduce_blocks(partial(_apply_with_offset, function, offset), merge)
            for pool, offset in zip(self.pools, self.offsets, strict=False)
        )
        return reduce_tree(results, merge)

    def map_rows(self, function: Callable[[Block], np.ndarray]) -> np.ndarray:
        results = self.map_blocks(partial(apply_and_copy_to_host, function))
        return self.to_input_device(np.concatenate(list(results)))


def _apply_with_offset[T](function: Callable[[Block], T], offset: int, block: Block) -> T:
    return function(Block(block.start + offset, block.batch, block.backend))
