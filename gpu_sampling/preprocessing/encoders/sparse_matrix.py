"""A SciPy or CuPy sparse matrix as a pool. Importing this module loads neither SciPy nor Arrow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_sampling.backends.hashing import compute_splitmix64
from gpu_sampling.execution.arguments import to_host_values
from gpu_sampling.execution.arrays import ArraySource, check_matrix, choose_working_dtype
from gpu_sampling.execution.feature_batch import ColumnGroup, CsrRows, FeatureBatch, split_rows_by_size
from gpu_sampling.execution.source import Storage
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.randomness import subsample_rows
from gpu_sampling.utils.serialization import declare_field

if TYPE_CHECKING:
    from scipy import sparse

MAX_DENSE_COLUMNS = 256  # a matrix up to this width is treated exactly like its dense form

_SKETCH_WIDTH = 32
_MAX_PASSTHROUGH_COLUMNS, _MIN_PASSTHROUGH_DENSITY, _N_SAMPLE_ROWS = 32, 0.9, 4096
_MAX_FEATURES = 1 << 20  # the column indices of a wider matrix wrap around
_TILE_VALUES = 1 << 18
_MAX_VALUE = 1e15  # its square, summed over a row, still fits in a float32


@dataclass(frozen=True)
class SparseMatrixFeatures:
    """The `SparseFeatures` of a sparse matrix."""

    matrix: sparse.csr_array

    @property
    def n_features(self) -> int:
        return 1 + min(self.matrix.shape[1], _MAX_FEATURES)

    @property
    def size(self) -> int:
        return int(self.matrix.nnz)

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def __getitem__(self, rows: slice | np.ndarray) -> SparseMatrixFeatures:
        return SparseMatrixFeatures(self.matrix[rows])

    def concatenate_rows(self, others: Sequence[SparseMatrixFeatures]) -> SparseMatrixFeatures:
        from scipy import sparse

        matrices = [self.matrix, *(other.matrix for other in others)]
        return SparseMatrixFeatures(sparse.vstack(matrices, "csr")) if others else self

    def iter_tiles(self) -> Iterator[list[CsrRows]]:
        for rows in split_rows_by_size(self.matrix.indptr + np.arange(len(self) + 1), _TILE_VALUES):
            tile = self.matrix[rows]  # a copy, so the caller's matrix is never modified
            tile.sum_duplicates()
            values = np.nan_to_num(tile.data.astype(np.float64))
            tile.data = values.clip(-_MAX_VALUE, _MAX_VALUE).astype(np.float32)
            tile.eliminate_zeros()
            yield [CsrRows(tile.indices % _MAX_FEATURES + 1, tile.indptr, tile.data)]

    def tokenize_row(self, row: int) -> tuple[list[str], SparseMatrixFeatures]:
        vector = self.matrix[[row]]
        shape = (vector.nnz, vector.shape[1])  # one row for each stored entry
        entries = type(vector)((vector.data, vector.indices, np.arange(vector.nnz + 1)), shape)
        return [f"column {j}" for j in vector.indices], SparseMatrixFeatures(entries)

    def compute_dense_projection(self) -> np.ndarray:
        """Return (1 + _SKETCH_WIDTH, m): each row's non-zero count, and a sketch of signed square roots."""
        projections = [np.empty((1 + _SKETCH_WIDTH, 0))]
        for (tile,) in self.iter_tiles():
            assert tile.values is not None
            hashes = compute_splitmix64(0, tile.indices).astype(np.uint32)
            # Without the jitter, a hash collision of two columns could make two rows look like duplicates.
            roots = np.copysign(np.sqrt(abs(tile.values)), tile.values) * (1 + (hashes & 0xFFFF) / 2**19)
            sketch = tile.compute_sketch(roots, hashes, _SKETCH_WIDTH)
            projections.append(np.vstack([np.diff(tile.offsets), sketch]))
        return np.hstack(projections)


@dataclass(frozen=True)
class SparseMatrixEncoder(ColumnEncoder):
    """Encodes an entire wide sparse matrix. Columns that are nearly always non-zero also pass through."""

    n_columns: int = declare_field("n_columns")
    dense_columns: tuple[int, ...] = declare_field("kept")

    column_type = "sparse matrix"
    heading = "Sparse matrix"
    is_vector = True

    @classmethod
    def from_matrix(cls, matrix: sparse.csr_array) -> SparseMatrixEncoder:
        sample = matrix[subsample_rows(matrix.shape[0], _N_SAMPLE_ROWS, 0, "columns")]
        columns, counts = np.unique(sample.indices[sample.data != 0], return_counts=True)
        densest = np.argsort(-counts, kind="stable")[:_MAX_PASSTHROUGH_COLUMNS]
        densest = densest[counts[densest] >= _MIN_PASSTHROUGH_DENSITY * sample.shape[0]]
        return cls("X", matrix.shape[1], tuple(np.sort(columns[densest]).tolist()), n_missing=0)

    @cached_property
    def output_names(self) -> list[str]:
        return [*map(str, self.dense_columns), "entries", *(f"X#{j}" for j in range(_SKETCH_WIDTH))]

    @property
    def n_passthrough_outputs(self) -> int:
        return len(self.dense_columns)

    def encode_matrix(self, matrix: sparse.csr_array, dtype: np.dtype) -> FeatureBatch:
        values, stop = np.zeros((matrix.shape[0], self.width), dtype), self.width
        for output, j in enumerate(self.dense_columns):  # fancy indexing allocates memory for every column
            values[:, output] = matrix[:, j : j + 1].toarray()[:, 0]
        start = len(self.dense_columns)
        group = ColumnGroup(slice(start, stop), slice(stop - _SKETCH_WIDTH, stop), is_projection=True)
        return FeatureBatch(values, (SparseMatrixFeatures(matrix),), (group,), is_projection_deferred=True)

    def explain_value(self, row: np.ndarray, pool: np.ndarray) -> str | None:
        return None

    def describe_column(self) -> str:
        return f"{self.n_columns:,} columns"

    def is_valid(self) -> bool:
        return all(type(j) is int and 0 <= j <= self.n_columns for j in (*self.dense_columns, self.n_columns))


@dataclass(frozen=True)
class _SparsePartition:
    source: SparseSource
    start: int
    stop: int

    def read_chunks(self) -> Iterator[FeatureBatch]:
        yield self.source.read_rows(slice(self.start, self.stop))


@dataclass(frozen=True)
class SparseSource:
    matrix: sparse.csr_array
    encoder: SparseMatrixEncoder | None  # None if each partition is just densified
    on_device: bool  # the input was on the GPU, so results are returned there

    storage: Storage = "memory"

    @property
    def n_rows(self) -> int:
        return int(self.matrix.shape[0])

    @property
    def column_names(self) -> list[str]:
        return self.encoder.output_names if self.encoder else list(map(str, range(self.matrix.shape[1])))

    @property
    def dtype(self) -> np.dtype:
        return choose_working_dtype(self.matrix.dtype)

    def make_partitions(self, values_per_partition: int) -> list[_SparsePartition]:
        offsets = self.matrix.indptr + np.arange(self.n_rows + 1) * len(self.column_names)
        slices = split_rows_by_size(offsets, values_per_partition)
        return [_SparsePartition(self, rows.start, rows.stop) for rows in slices]

    def take_rows(self, rows: np.ndarray) -> FeatureBatch:
        return self.read_rows(rows).fill_projections()

    def read_rows(self, rows: np.ndarray | slice) -> FeatureBatch:
        if self.encoder:
            return self.encoder.encode_matrix(self.matrix[rows], self.dtype)
        return FeatureBatch(self.matrix[rows].toarray()).astype(self.dtype)


def open_sparse_source(data: Any, encoder: ColumnEncoder | None) -> SparseSource:
    """`encoder` is the first column of a job's or a detector's fitted encoding, if there is one."""
    from scipy import sparse

    on_device = hasattr(data, "tocsr") and not sparse.issparse(data)
    if not sparse.issparse(data):
        data = data.get() if on_device else ArraySource(to_host_values(data)).array
    check_matrix(data.shape, data.dtype)
    matrix = sparse.csr_array(data)
    if encoder is None and matrix.shape[1] > MAX_DENSE_COLUMNS:
        encoder = SparseMatrixEncoder.from_matrix(matrix)
    if not isinstance(encoder, SparseMatrixEncoder):
        return SparseSource(matrix, None, on_device)
    if matrix.shape[1] != encoder.n_columns:
        raise InputError(f"X has {matrix.shape[1]:,} columns, but the pool had {encoder.n_columns:,}.")
    return SparseSource(matrix, encoder, on_device)
