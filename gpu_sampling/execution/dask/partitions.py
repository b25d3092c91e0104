"""Dask collections as sources of rows. A partition is opened only on the worker that holds it."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import Array
from gpu_sampling.execution.arrays import ArraySource, check_matrix, choose_working_dtype, is_on_device
from gpu_sampling.execution.dask.graphs import TaskGraph
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.utils.errors import InputError

# (partition, pool index of its first row, suggested values per chunk) -> batches of features.
type Decoder = Callable[[Any, int, int], Iterator[FeatureBatch]]

_CHECKSUM_ROWS = 8


class PartitionSignature(NamedTuple):
    """Must be the same each time Dask computes a partition, since rows are identified by position."""

    n_rows: int
    checksum: int | None = None  # of up to `_CHECKSUM_ROWS` rows of a data frame

    @classmethod
    def from_partition(cls, partition: Any) -> PartitionSignature:
        if not hasattr(partition, "iloc"):
            return cls(len(partition))
        sample = partition.iloc[:: len(partition) // _CHECKSUM_ROWS + 1]
        sample = sample.to_pandas() if hasattr(sample, "to_pandas") else sample
        text = ",".join(map(_format_cell, sample.to_numpy().flat))
        return cls(len(partition), zlib.crc32(text.encode(errors="replace")))


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.4g}"  # a sum over partitions may differ in its last digits between runs
    # The text of any other object may contain its address, which differs between workers.
    return str(cell) if isinstance(cell, str | int | np.number) else ""


def validate_partition(partition: Any, signature: PartitionSignature) -> Any:
    if len(partition) != signature.n_rows or (
        signature.checksum is not None and PartitionSignature.from_partition(partition) != signature
    ):
        raise InputError(
            "The rows of a Dask partition, or their order, changed when it was recomputed, as happens after "
            "a shuffle or a merge. Rows are identified by position: call .persist() on the collection first."
        )
    return partition


@dataclass(frozen=True)
class _DaskPartition:
    start: int
    read_chunks: Callable[[], Iterator[FeatureBatch]]


@dataclass(frozen=True)
class PartitionedSource:
    partitions: TaskGraph
    signatures: Sequence[PartitionSignature]
    decode: Decoder
    column_names: Sequence[str]
    dtype: np.dtype
    device_meta: Any = None  # an empty GPU array, if the partitions are on the GPU

    storage = "dask"

    @property
    def on_device(self) -> bool:
        return self.device_meta is not None

    @property
    def n_rows(self) -> int:
        return sum(signature.n_rows for signature in self.signatures)

    @property
    def offsets(self) -> list[int]:
        """The first row of each partition, followed by `n_rows`."""
        return [0, *accumulate(signature.n_rows for signature in self.signatures)]

    def build_task_graph(self, chunk_size: int) -> TaskGraph:
        """Return one `Partition` for each Dask partition, including empty ones."""
        metadata = dict(enumerate(zip(self.offsets, self.signatures, strict=False)))
        return self.partitions.pair_items(partial(_open_partition, self.decode, chunk_size), metadata)


def _open_partition(
    decode: Decoder, chunk_size: int, partition: Any, metadata: tuple[int, PartitionSignature]
) -> _DaskPartition:
    start, signature = metadata
    validate_partition(partition, signature)
    return _DaskPartition(start, lambda: decode(partition, start, chunk_size) if len(partition) else iter(()))


def open_collection(data: Any) -> PartitionedSource:
    """Open a Dask array, or a Dask data frame with only numeric columns."""
    if data.ndim != 2:
        raise InputError(f"X must be 2-D, rows by features; got a {data.ndim}-D Dask collection.")
    if is_frame := hasattr(data, "columns"):
        dtype, names = _choose_frame_dtype(data), [str(name) for name in data.columns]
    else:
        stored_dtype = np.dtype(np.float64) if data.dtype == object else data.dtype
        if math.isnan(data.shape[1]):
            data = data.copy().compute_chunk_sizes()
        check_matrix(data.shape, stored_dtype)
        dtype, names = choose_working_dtype(stored_dtype), [str(column) for column in range(data.shape[1])]
        if data.numblocks[1] > 1:
            data = data.rechunk({1: -1})
    partitions = TaskGraph.from_collection(data)
    if is_frame or math.isnan(data.shape[0]):
        signatures = partitions.gather_results(PartitionSignature.from_partition)
    else:
        signatures = [PartitionSignature(int(size)) for size in data.chunks[0]]
    decode = partial(iter_numeric_chunks, dtype)
    source = PartitionedSource(partitions, signatures, decode, names, dtype, get_device_meta(data))
    check_matrix((source.n_rows, len(names)), dtype)
    return source


def _choose_frame_dtype(frame: Any) -> np.dtype:
    for name, dtype in frame.dtypes.items():
        if getattr(dtype, "kind", "O") not in "biuf":
            raise InputError(f"Column {name!r} contains {dtype}, not numbers. Exclude it, or use gs.Job.")
    fits_float32 = all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in frame.dtypes)
    return np.dtype(np.float32 if fits_float32 else np.float64)


def get_device_meta(collection: Any) -> Array | None:
    meta = collection._meta
    if hasattr(meta, "to_cupy"):
        return meta.iloc[:, :0].to_cupy()
    return meta if is_on_device(meta) else None


def map_vector(values: Any, function: Callable[[np.ndarray], Any]) -> list[Any]:
    """Apply `function` to each partition of a Dask series or 1-D array, converted to a NumPy array."""
    return TaskGraph.from_collection(to_dask_vector(values)).gather_results(function)


def to_dask_vector(values: Any, chunks: tuple[int, ...] | None = None) -> Any:
    """Convert any series or array to a 1-D Dask array of NumPy chunks, with the sizes `chunks` if given."""
    import dask.array as da

    vector = values.to_dask_array() if hasattr(values, "to_dask_array") else da.asarray(values)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise InputError(f"Labels and weights must be 1-D, one for each row; got shape {vector.shape}.")
    vector = vector.map_blocks(cpu.to_host, meta=np.empty(0, cpu.to_host(vector._meta).dtype))
    if chunks is None:
        return vector
    if math.isnan(vector.shape[0]):
        vector.compute_chunk_sizes()
    if len(vector) != sum(chunks):
        raise InputError(f"X has {sum(chunks):,} rows, but there are {len(vector):,} labels or weights.")
    return vector.rechunk((chunks,))


def iter_numeric_chunks(dtype: np.dtype, data: Any, start: int, chunk_size: int) -> Iterator[FeatureBatch]:
    """The `Decoder` of numeric partitions, once `dtype` is bound."""
    if hasattr(data, "to_cupy"):
        data = data.astype(dtype).to_cupy(na_value=np.nan)
    elif hasattr(data, "iloc"):
        data = data.to_numpy(dtype, na_value=np.nan)
    source = ArraySource(data)
    # The CUDA back end splits device arrays into blocks that fit its free memory.
    for partition in source.make_partitions(source.array.size if source.on_device else chunk_size):
        yield from partition.read_chunks()
