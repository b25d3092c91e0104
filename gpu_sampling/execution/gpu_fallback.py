"""Resuming a scan on the CPU after the GPU fails."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from gpu_sampling.backends import to_device_error
from gpu_sampling.execution.block import BlockResults
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.execution.source import Partition
from gpu_sampling.utils.errors import DeviceError, InputError


def run_with_cpu_fallback[T](
    gpu_results: BlockResults[T],
    scan_on_cpu: Callable[[int], BlockResults[T]],
    start: int,
    on_failure: Callable[[Exception], None],
) -> BlockResults[T]:
    """Yield `gpu_results` until an error, then `scan_on_cpu(first unscanned row)` unless `on_failure` raises.

    CuPy, NVRTC and RMM raise arbitrary exception types, so an error is attributed to the GPU only if the CPU
    succeeds on the same block.
    """
    from gpu_sampling.backends.cuda.memory import iter_in_memory_pool

    try:
        for start, result in iter_in_memory_pool(gpu_results):
            yield start, result
        return
    except InputError:
        raise
    except Exception as error:
        failure = error.with_traceback(None) if isinstance(error, MemoryError) else error  # frees its blocks
    cpu_results = scan_on_cpu(start)
    try:
        first_results = list(islice(cpu_results, 1))
    except DeviceError as error:
        raise DeviceError(f"{to_device_error(failure)} {error}") from failure
    on_failure(failure)
    yield from first_results
    yield from cpu_results


def skip_leading_rows(start: int, partitions: Sequence[Partition]) -> list[Partition]:
    """Return `partitions` without the rows before pool index `start`."""
    first = max(i for i, partition in enumerate(partitions) if partition.start <= start)
    return [_PartitionSuffix(start, partitions[first]), *partitions[first + 1 :]]


@dataclass(frozen=True)
class _PartitionSuffix:
    start: int
    partition: Partition

    def read_chunks(self) -> Iterator[FeatureBatch]:
        skip_count = self.start - self.partition.start
        for batch in self.partition.read_chunks():
            yield batch[skip_count:] if skip_count else batch
            skip_count = max(0, skip_count - len(batch))
