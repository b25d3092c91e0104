"""The interface of a pool's data: a numeric matrix that can be read in partitions."""

from collections.abc import Iterator, Sequence
from typing import Literal, Protocol

import numpy as np

from gpu_sampling.execution.feature_batch import FeatureBatch

type Storage = Literal["memory", "memmap", "files", "dask"]


class Partition(Protocol):
    """Consecutive rows that one thread or worker reads. A file's partition must be small when pickled."""

    @property
    def start(self) -> int:
        """The pool index of the first row."""

    def read_chunks(self) -> Iterator[FeatureBatch]:
        """Yield the rows in order, in bounded batches of any memory layout. Projections may be deferred."""


class Source(Protocol):
    """An (n_rows, n_columns) matrix of real numbers. NaN marks a missing value."""

    @property
    def n_rows(self) -> int: ...

    @property
    def storage(self) -> Storage:
        """Any storage but "memory" may exceed memory. Dask workers read "files" directly."""

    @property
    def column_names(self) -> Sequence[str]:
        """One name per column, for messages and reports."""

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64. Chunks are converted to it before a scan's function receives them."""

    def make_partitions(self, partition_size: int, /) -> Sequence[Partition]:
        """Split all rows in order. `partition_size`, in values, is a hint that a file layout may override."""

    def take_rows(self, rows: np.ndarray) -> FeatureBatch:
        """Return `rows` in the given order, on the host, as `dtype`, with projections computed."""


def partition_rows(rows: np.ndarray, offsets: Sequence[int]) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Return the distinct `rows` as ascending local indices by partition, and the inverse index."""
    unique_rows, order = np.unique(np.asarray(rows, dtype=np.int64), return_inverse=True)
    if len(order) and not 0 <= unique_rows[0] <= unique_rows[-1] < offsets[-1]:
        raise IndexError(f"rows must be in [0, {offsets[-1]}); got {unique_rows[0]} to {unique_rows[-1]}.")
    starts = np.searchsorted(unique_rows, offsets)
    non_empty = np.flatnonzero(np.diff(starts)).tolist()
    return {i: unique_rows[starts[i] : starts[i + 1]] - offsets[i] for i in non_empty}, order
