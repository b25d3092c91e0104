"""`FeatureBatch`, which carries the dense and the sparse features of some rows.

A row's sparse features are its text's hashed n-grams, or the nonzero columns of a sparse matrix. They stay
on the host in their compact form, and are expanded one tile at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from gpu_sampling.backends.types import Array


class CsrRows(NamedTuple):
    """Sparse features of m consecutive rows. An index may repeat within a row, and index 0 is padding."""

    indices: np.ndarray
    offsets: np.ndarray  # (m + 1,) row i has the entries offsets[i]:offsets[i + 1]
    values: np.ndarray | None = None  # float32; None if all are 1
    weight: float = 1.0  # multiplies all values

    def sum_rows(self, addends: np.ndarray) -> np.ndarray:
        """Sum `addends`, one per entry, within each row. A row's sum does not depend on other rows."""
        if len(self.offsets) == 2 and len(addends):
            return np.add.reduceat(addends, self.offsets[:1])
        non_empty = np.flatnonzero(self.offsets[1:] > self.offsets[:-1])
        sums = np.zeros(len(self.offsets) - 1, addends.dtype)
        sums[non_empty] = np.add.reduceat(addends, self.offsets[non_empty])
        return sums

    def compute_sketch(self, addends: np.ndarray, hashes: np.ndarray, width: int) -> np.ndarray:
        """(width, m) count sketch, L2-normalised per row. `hashes` gives each addend's bucket and sign."""
        n_rows = len(self.offsets) - 1
        signs = np.float32(1) - ((hashes >> 15) & 2).astype(np.float32)
        row_starts = np.arange(0, n_rows * width, width)
        buckets = np.repeat(row_starts, np.diff(self.offsets)) + (hashes >> 17) % width
        sums = np.bincount(buckets, addends * signs, n_rows * width).reshape(n_rows, width)
        return (sums / np.sqrt(np.square(sums).sum(axis=1, keepdims=True)).clip(1e-30)).T


class SparseFeatures(Protocol):
    """The sparse features of one input column, for m rows."""

    @property
    def n_features(self) -> int: ...

    @property
    def size(self) -> int:
        """The number of bytes of text, or of stored matrix entries."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | np.ndarray) -> Self: ...

    def concatenate_rows(self, others: Sequence[Any]) -> Self: ...

    def iter_tiles(self) -> Iterator[list[CsrRows]]:
        """Yield tiles of a bounded number of rows, in order. All `CsrRows` of a tile cover the same rows."""

    def compute_dense_projection(self) -> np.ndarray:
        """(width, m): a few dense columns that summarise each row."""

    def tokenize_row(self, row: int) -> tuple[list[str], Self]:
        """Return the display names of a row's tokens, such as words, and their features, one row each."""


class ColumnGroup(NamedTuple):
    """The dense columns that encode one vector-valued input column: text, an embedding or a sparse matrix."""

    columns: slice
    coordinates: slice  # those of `columns` that are the vector's coordinates, and so share one scale
    is_projection: bool = False  # True if `columns` hold the dense projection of sparse features
    embedding: slice | None = None  # further columns, with a pretrained model's vector of a text


@dataclass(frozen=True, eq=False)
class FeatureBatch:
    """The features of m rows."""

    dense: Array  # (m, D), on the host or on the GPU
    sparse: tuple[SparseFeatures, ...] = ()  # one for each of `projection_columns`, on the host
    column_groups: tuple[ColumnGroup, ...] = ()
    # The dense projection costs more than hashing, so `read_chunks` leaves it to `fill_projections`.
    is_projection_deferred: bool = False

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: slice | np.ndarray) -> FeatureBatch:
        """Select rows by a slice, an array of indices or a boolean mask."""
        dense = self.dense[rows]
        if self.sparse and not isinstance(rows, slice):
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows % max(len(self), 1)
        return replace(self, dense=dense, sparse=tuple(features[rows] for features in self.sparse))

    @property
    def shape(self) -> tuple[int, int]:
        return self.dense.shape

    @property
    def projection_columns(self) -> list[slice]:
        """For each of `sparse`, the columns of `dense` that hold its dense projection."""
        return [group.columns for group in self.column_groups if group.is_projection]

    @property
    def projection_mask(self) -> np.ndarray:
        """(D,) bool: which columns of `dense` belong to a dense projection."""
        mask = np.zeros(self.shape[1], bool)
        for columns in self.projection_columns:
            mask[columns] = True
        return mask

    @property
    def embedding_columns(self) -> list[slice]:
        """The vectors that a pretrained model computed. Their rounding depends on its batches and device."""
        return [group.embedding for group in self.column_groups if group.embedding]

    @property
    def exact_columns(self) -> slice | np.ndarray:
        """The columns of `dense` other than `embedding_columns`, for a checksum."""
        vectors = self.embedding_columns
        return np.delete(np.arange(self.shape[1]), list_indices(vectors)) if vectors else slice(None)

    @staticmethod
    def concatenate_batches(batches: Sequence[FeatureBatch]) -> FeatureBatch:
        """Join one or more batches on the host. A single non-empty batch is returned without a copy.

        Empty batches are ignored, so they need no sparse features or column groups.
        """
        first, *others = [batch for batch in batches if len(batch)] or batches[-1:]
        if not others:
            return first
        arrays = [batch.dense for batch in (first, *others)]
        # C order, since the caller usually gathers rows from the result.
        dense = np.empty((sum(map(len, arrays)), first.shape[1]), np.result_type(*arrays))
        np.concatenate(arrays, out=dense)
        by_column = zip(first.sparse, *(batch.sparse for batch in others), strict=True)
        sparse = tuple(features.concatenate_rows(rest) for features, *rest in by_column)
        is_deferred = any(batch.is_projection_deferred for batch in (first, *others))
        return FeatureBatch(dense, sparse, first.column_groups, is_deferred)

    def astype(self, dtype: np.dtype) -> FeatureBatch:
        """The batch with `dense` converted to `dtype`, which is copied only if its type differs."""
        return replace(self, dense=self.dense.astype(dtype, copy=False))

    def fill_projections(self, xp: Any = np) -> FeatureBatch:
        """Write any deferred dense projections into `dense`, in place. `xp` is its array namespace."""
        if not self.is_projection_deferred:
            return self
        for features, columns in zip(self.sparse, self.projection_columns, strict=True):
            projection = np.ascontiguousarray(features.compute_dense_projection().T, self.dense.dtype)
            self.dense[:, columns] = xp.asarray(projection)
        return replace(self, is_projection_deferred=False)


def split_rows_by_size(offsets: np.ndarray, size: int) -> Iterator[slice]:
    """Split m rows into slices of about `size` entries, given the rows' m + 1 entry `offsets`."""
    starts = np.searchsorted(offsets, np.arange(offsets[0], offsets[-1], size))
    boundaries = np.unique([0, *starts, len(offsets) - 1]).tolist()
    return map(slice, boundaries, boundaries[1:])


def list_indices(slices: Sequence[slice]) -> np.ndarray:
    return np.concatenate([np.arange(span.start, span.stop) for span in slices])
