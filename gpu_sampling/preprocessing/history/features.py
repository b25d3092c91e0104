"""Computing history features out of core, in three parallel stages that exchange files.

1. Each chunk of rows is read as events, which are bucketed by entity.
2. Each bucket's features are computed, and are bucketed by row.
3. Each block of rows is assembled in the feature store.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpu_sampling.backends import Backend, choose_backend, cpu, handle_gpu_failure
from gpu_sampling.backends.hashing import HASH_MULTIPLIER
from gpu_sampling.execution.gpu_fallback import run_with_cpu_fallback
from gpu_sampling.execution.source import partition_rows
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.parallel import concatenate_lists, map_in_parallel
from gpu_sampling.io.table import Span, Table
from gpu_sampling.preprocessing.feature_store import FeatureStore, PartitionedEntry, compute_key
from gpu_sampling.preprocessing.history.events import EventReader, get_entity_keys, merge_events
from gpu_sampling.preprocessing.history.spec import HistorySpec
from gpu_sampling.preprocessing.history.statistics import WindowStatistics
from gpu_sampling.utils.atomic import get_file_version
from gpu_sampling.utils.temporary import make_temporary_directory

_BLOCK_ROWS = 1 << 18
# Small buckets stay in the CPU cache. In a large table they are larger, to limit the number of reads.
_MIN_BUCKET_EVENTS, _MAX_BUCKET_EVENTS, _PREFERRED_BUCKETS = 1 << 16, 1 << 18, 256
_MAX_FILTER_ROWS = 1 << 12  # for a table up to this size, irrelevant past events are dropped
_TIME_SAMPLE_SIZE, _OUTLIER_FRACTION = 1024, 0.01
_PERIOD_WINDOWS = 32  # an entity's events are split into periods of this many times the longest window


@dataclass(frozen=True)
class HistoryFeatures:
    """An (n_rows, n_features) float32 matrix in the feature store. It is cheap to pickle."""

    entry: PartitionedEntry
    n_rows: int
    n_features: int
    n_short_rows: int = 0  # their longest window starts before the events do, and these are not the pool's
    n_first_rows: int = 0  # one of their entities has no earlier event in the longest window
    n_unseen_rows: int = 0  # of those in the table's first such window: an entity is in no past table

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        blocks = [np.empty((0, self.n_features), np.float32)]
        for first in range(start - start % _BLOCK_ROWS, stop, _BLOCK_ROWS):
            blocks.append(self._map_block(first // _BLOCK_ROWS)[max(start - first, 0) : stop - first])
        return np.concatenate(blocks)

    def take_rows(self, rows: np.ndarray) -> np.ndarray:
        if (np.diff(rows) == 1).all():  # as in a scan
            return self.read_rows(start := int(rows[0]) if len(rows) else 0, start + len(rows))
        rows_by_block, order = partition_rows(rows, [*range(0, self.n_rows, _BLOCK_ROWS), self.n_rows])
        return np.concatenate([self._map_block(i)[local] for i, local in rows_by_block.items()])[order]

    def _map_block(self, block: int) -> np.ndarray:
        return np.memmap(self.entry.get_path(str(block)), np.float32, "r").reshape(-1, self.n_features)


def compute_history_features(
    spec: HistorySpec,
    tables: Sequence[Table],
    store: FeatureStore | None = None,
    *,
    name: str = "history",
    device: str = "auto",
    options: ReadOptions | None = None,
) -> HistoryFeatures:
    """Return the features of the rows of `tables[-1]`. The other tables supply further events.

    If all tables are files, the result is kept in `store` under `name`, and is reused until they change.
    """
    options, paths = options or ReadOptions(), [path for table in tables for path in table.paths]
    if store is None or not all(table.paths for table in tables):
        store = FeatureStore()
    versions = [[(str(path), get_file_version(path)) for path in table.paths] for table in tables]
    entry = PartitionedEntry(store, name, compute_key(spec.to_dict(), versions, repr(options)), paths, ".f32")
    features = HistoryFeatures(entry, tables[-1].n_rows, len(spec.features))
    if (counts := entry.load_metadata()) is None:
        with ExitStack() as stack:
            try:
                store.reset_entries([entry])
                directory = stack.enter_context(make_temporary_directory(store.directory))
            except OSError:  # the store may be read-only
                if not store.is_persistent:
                    raise
                return compute_history_features(spec, tables, device=device, options=options)
            n_events = sum(table.n_rows for table in tables)
            counts = _Shuffle(spec, features, directory, n_events, device).run_stages(tables, options)
        entry.commit_partitions(counts, map(str, range(-(-features.n_rows // _BLOCK_ROWS))))
    return replace(features, n_short_rows=counts[0], n_unseen_rows=counts[1], n_first_rows=counts[2])


class _Shard(NamedTuple):
    """A file of records, sorted by bucket."""

    path: Path
    dtype: np.dtype
    offsets: np.ndarray


def _read_bucket(shards: list[_Shard], bucket: int) -> np.ndarray:
    dtype = shards[0].dtype
    ranges = [(shard.offsets[bucket : bucket + 2] * dtype.itemsize).tolist() for shard in shards]
    remainder = memoryview(content := np.empty(sum(stop - start for start, stop in ranges), np.uint8))
    for shard, (start, stop) in zip(shards, ranges, strict=True):
        with io.FileIO(shard.path) as file:
            file.seek(start)
            if file.readinto(remainder[: stop - start]) != stop - start:
                raise OSError(f"{shard.path} is truncated")
        remainder = remainder[stop - start :]
    return content.view(dtype)


def _write_shard(path: Path, records: np.ndarray, buckets: np.ndarray, n_buckets: int) -> _Shard:
    """A record whose bucket is `n_buckets` is dropped."""
    order = np.argsort(buckets := buckets.astype(np.min_scalar_type(n_buckets)), kind="stable")
    offsets = np.searchsorted(buckets[order], np.arange(n_buckets + 1, dtype=buckets.dtype))
    path.write_bytes(records.take(order[: offsets[-1]]).data)
    return _Shard(path, records.dtype, offsets)


class _Chunk(NamedTuple):
    sampled_times: np.ndarray
    boundary_times: np.ndarray  # the first and the last in each short interval, which show any gap
    shards: list[_Shard]  # by entity column
    scored_events: np.ndarray  # the events, if they need features and are few; otherwise empty


@dataclass(frozen=True)
class _Shuffle:
    spec: HistorySpec
    features: HistoryFeatures
    directory: Path
    n_events: int
    device: str

    def run_stages(self, tables: Sequence[Table], options: ReadOptions) -> list[int]:
        """Write the features, and return `n_short_rows`, `n_unseen_rows` and `n_first_rows`."""
        by_table: list[list[_Chunk]] = []
        for age, table in enumerate(reversed(tables)):
            scored = (
                np.concatenate([chunk.scored_events for chunk in by_table[0]]) if by_table else np.empty(0)
            )
            bucket_events = partial(self._bucket_events, EventReader(self.spec, table, options), age, scored)
            if chunks := table.reduce_spans(bucket_events, concatenate_lists):
                by_table.append(chunks)
        buckets = []
        if by_table:
            shards = [[chunk.shards for chunk in chunks] for chunks in by_table]
            compute_bucket = partial(self._compute_bucket, shards, *self._find_time_limits(by_table))
            buckets = list(map_in_parallel(compute_bucket, range(self._n_buckets)))
        assemble_block = partial(self._assemble_block, [results for _, results in buckets])
        n_first_rows = sum(map_in_parallel(assemble_block, range(self._n_blocks)))
        totals = sum((counts for counts, _ in buckets), np.zeros((2, len(self.spec.output_slices)), np.int64))
        return [*totals.max(axis=1).tolist(), n_first_rows]

    @property
    def _n_buckets(self) -> int:
        size = min(max(self.n_events // _PREFERRED_BUCKETS, _MIN_BUCKET_EVENTS), _MAX_BUCKET_EVENTS)
        return -(-self.n_events // size)

    @property
    def _n_blocks(self) -> int:
        return -(-self.features.n_rows // _BLOCK_ROWS)

    def _find_time_limits(self, by_table: list[list[_Chunk]]) -> tuple[float, float]:
        """Return the time before which a row's history is short, and the end of the table's first window.

        A gap in the events ends the history. A few rows before such a gap do not start the table.
        """
        sample, longest = (
            np.concatenate([chunk.sampled_times for chunk in by_table[0]]),
            self.spec.windows[-1],
        )
        first = np.quantile(sample, _OUTLIER_FRACTION, method="higher")
        tables = [np.sort(np.concatenate([chunk.boundary_times for chunk in chunks])) for chunks in by_table]
        usual_gap = np.quantile(
            np.concatenate(list(map(np.diff, tables))), 1 - _OUTLIER_FRACTION, method="lower"
        )
        times, max_gap = np.sort(np.concatenate(tables)), np.clip(2 * usual_gap, longest / 20, longest)
        start = times[(np.diff(times, prepend=-np.inf) > max_gap) & (times <= first)][-1]
        is_pool = abs(start - self.spec.start_time) <= (longest + times[-1] - start) / 20
        return -np.inf if is_pool else start + longest, first + longest

    def _bucket_events(self, reader: EventReader, age: int, scored: np.ndarray, span: Span) -> list[_Chunk]:
        """An event that needs no features gets the row −1. One without an entity is in no bucket."""
        chunks, longest = [], self.spec.windows[-1]
        for events in filter(len, reader.iter_events(span)):
            path, shards, times = self.directory / f"events-{age}-{events['row'][0]}", [], events["time"]
            if age:
                events["row"] = -1
            few_events = events if not age and self.features.n_rows <= _MAX_FILTER_ROWS else events[:0].copy()
            # The features of a period's first events depend on the last two windows of the previous period.
            periods = np.floor(times / longest / _PERIOD_WINDOWS)
            last = np.flatnonzero(times / longest + 2.01 >= (periods + 1) * _PERIOD_WINDOWS)
            for j, entity in enumerate(self.spec.output_slices):
                keys = get_entity_keys(events, self.spec, entity)
                records, buckets = events, self._choose_buckets(keys, periods)
                next_buckets = self._choose_buckets(keys[last], periods[last] + 1)
                if (is_copied := next_buckets != buckets[last]).any():
                    records = np.append(events, events.take(last[is_copied]))
                    records["row"][len(events) :], buckets = -1, np.append(buckets, next_buckets[is_copied])
                if len(scored):
                    buckets[~self._find_relevant(records, buckets, scored, entity)] = self._n_buckets
                shards.append(_write_shard(path.with_suffix(f".{j}"), records, buckets, self._n_buckets))
            times = np.sort(times)
            starts = np.flatnonzero(np.diff(np.floor(times * (20 / longest)), prepend=-np.inf))
            sample = times[:: 1 + len(times) // _TIME_SAMPLE_SIZE].copy()
            chunks.append(_Chunk(sample, times[np.append(starts, starts - 1)], shards, few_events))
        return chunks

    def _find_relevant(
        self, past: np.ndarray, buckets: np.ndarray, scored: np.ndarray, entity: str
    ) -> np.ndarray:
        """Mask the `past` events of the entities of `scored` that are at most two windows before them."""
        keys, scored_keys = (get_entity_keys(events, self.spec, entity) for events in (past, scored))
        indices = np.flatnonzero(is_relevant := np.isin(keys, scored_keys))
        start, stop = scored["time"].min() - 2.01 * self.spec.windows[-1], scored["time"].max()
        is_relevant &= (start <= past["time"]) & (past["time"] <= stop)
        # An event at any time shows that its entity is not unseen, so each bucket keeps one.
        is_relevant[indices[np.unique(keys[indices] + buckets[indices], return_index=True)[1]]] = True
        return is_relevant

    def _choose_buckets(self, keys: np.ndarray, periods: np.ndarray) -> np.ndarray:
        hashes = (keys + periods.astype(np.int64).view(np.uint64)) * HASH_MULTIPLIER
        return np.where(keys == 0, self._n_buckets, (hashes >> 32) * self._n_buckets >> 32)

    def _compute_bucket(
        self, by_table: list[list[list[_Shard]]], short_limit: float, early_limit: float, bucket: int
    ) -> tuple[np.ndarray, dict[str, _Shard]]:
        """For each entity column, return the counts of short and of unseen rows, and the features."""
        backend = choose_backend(self.device, self.n_events * self.features.n_features)
        counts, shards = np.zeros((2, len(self.spec.output_slices)), np.int64), {}
        for j, entity in enumerate(self.spec.output_slices):
            tables = [_read_bucket([chunk[j] for chunk in chunks], bucket) for chunks in by_table]
            if not len(events := merge_events(tables)):
                continue
            counts[0, j] = np.count_nonzero((events["time"] < short_limit) & (events["row"] >= 0))
            if len(tables) > 1:
                keys, *past_keys = (get_entity_keys(table, self.spec, entity) for table in tables)
                is_early = (tables[0]["time"] < early_limit) & (tables[0]["row"] >= 0)
                counts[1, j] = np.isin(keys[is_early], np.concatenate(past_keys), invert=True).sum()
            order, features = self._compute_on_device(events, entity, backend)
            rows = events["row"][order]
            results = np.empty(len(rows), [("row", np.int32), ("features", np.float32, features.shape[1:])])
            results["row"], results["features"] = rows & _BLOCK_ROWS - 1, features
            blocks = np.where(rows < 0, self._n_blocks, rows // _BLOCK_ROWS)
            path = self.directory / f"features-{bucket}.{j}"
            shards[entity] = _write_shard(path, results, blocks, self._n_blocks)
        return counts, shards

    def _compute_on_device(self, events: np.ndarray, entity: str, backend: Backend) -> list[np.ndarray]:
        def compute_features(backend: Backend) -> Iterator[tuple[int, list[np.ndarray]]]:
            statistics = WindowStatistics(backend.xp, self.spec, events, entity)
            yield 0, list(map(backend.to_host, statistics.compute_features()))

        results, on_failure = compute_features(backend), partial(handle_gpu_failure, self.device)
        if backend is not cpu:
            results = run_with_cpu_fallback(results, lambda _: compute_features(cpu), 0, on_failure)
        return dict(results)[0]

    def _assemble_block(self, buckets: list[dict[str, _Shard]], block: int) -> int:
        """Return the number of rows for which an entity has no earlier event."""
        n_rows = min(_BLOCK_ROWS, self.features.n_rows - block * _BLOCK_ROWS)
        features = np.full((n_rows, self.features.n_features), np.nan, np.float32)
        for entity in set().union(*buckets):
            results = _read_bucket([shards[entity] for shards in buckets if entity in shards], block)
            row_type = np.dtype((np.void, results.dtype["features"].itemsize))  # one copy for each row
            outputs = features[:, self.spec.output_slices[entity]].view(row_type)[:, 0]
            outputs[results["row"]] = results["features"].view(row_type)[:, 0]
        with self.features.entry.write_partition(str(block)) as path:
            path.write_bytes(features.data)
        gaps = features[:, [outputs.start for outputs in self.spec.output_slices.values()]]
        return int(np.count_nonzero(~(gaps <= np.log(self.spec.windows[-1]) - 1e-5).all(axis=1)))
