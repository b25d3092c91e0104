"""Scores the pool once for each model, and keeps the scores in the feature store."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import Array
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.evaluation.pool_scores import PoolScores
from gpu_sampling.execution import Block, Pool
from gpu_sampling.execution.arrays import allocate_on_device, to_device
from gpu_sampling.execution.concatenated_pool import ConcatenatedPool
from gpu_sampling.preprocessing.feature_store import FeatureStore, PartitionedEntry, compute_key
from gpu_sampling.utils.atomic import SourcePaths
from gpu_sampling.utils.errors import InputError

MEMORY_BUDGET_BYTES = 1 << 27  # for all models' scores. A pool in memory adds half of its own size.

_DTYPE = np.dtype(np.float32)
_PREFIX, _SUFFIX, _PARTITION = "scores-", ".scores", "0"


class _Entry(NamedTuple):
    scorer: Scorer  # keeps an `id` in `model_key` from being reused
    model_key: str
    scores: PoolScores


class ScoreStore:
    """Scores stay on the GPU if the pool is there. Otherwise they go to the persistent `store`, if any.

    Failing that they stay in memory, and past `MEMORY_BUDGET_BYTES` they go to a temporary file.
    `pool_key` identifies the pool's features, and must not change when a part is added.
    """

    def __init__(
        self, pool: Pool, store: FeatureStore | None = None, pool_key: str = "", sources: SourcePaths = ()
    ) -> None:
        self._pool, self._store, self._pool_key, self._sources = pool, store, pool_key, sources
        self._entries: dict[str, _Entry] = {}

    def get_or_compute(self, scorer: Scorer, parts: Sequence[range]) -> PoolScores:
        """Return the scores of consecutive `parts`, which are scanned unless the scores are stored."""
        model_key = self._compute_model_key(scorer)
        for entry in self._entries.values():
            if entry.model_key == model_key and set(parts) <= set(entry.scores.parts):
                return replace(entry.scores.select_parts(parts), threshold=scorer.threshold)
        name = _make_entry_name(model_key, parts)
        values, device = self._load_or_compute(name, _ScoringScan(self._pool, scorer, parts))
        scores = PoolScores(self._pool, parts, values, scorer.threshold, device)
        self._entries[name] = _Entry(scorer, model_key, scores)
        return scores

    def retain_scores(self, required: Iterable[tuple[Scorer, Sequence[range]]]) -> None:
        """Delete the scores of every other model, and of every other range of parts."""
        names = {_make_entry_name(self._compute_model_key(scorer), parts) for scorer, parts in required}
        self._entries = {name: entry for name, entry in self._entries.items() if name in names}
        if self._store:
            self._store.delete_files(f"{_PREFIX}*", retained_prefixes=tuple(names))

    def _compute_model_key(self, scorer: Scorer) -> str:
        if not scorer.model.is_array_only:  # it may be impossible to serialise, so no other process reads it
            return f"object {id(scorer.model)}"
        return compute_key(self._pool_key, replace(scorer, threshold=0.0).to_dict())

    def _load_or_compute(self, name: str, scan: _ScoringScan) -> tuple[Array, str]:
        pool = self._pool
        if self._store and scan.scorer.model.is_array_only and not pool.on_device:
            with suppress(OSError):  # such as a read-only job directory
                return self._open_file(self._store, name, scan)
        uses_gpu = pool.on_device and pool.backend is not cpu
        if uses_gpu and (values := allocate_on_device(scan.row_count, _DTYPE)) is not None:
            return scan.fill_array(values)
        budget = MEMORY_BUDGET_BYTES
        if not pool.is_streamed:
            budget += pool.n_rows * pool.n_columns * pool.dtype.itemsize // 2
        arrays = (entry.scores.values for entry in self._entries.values())
        used_bytes = sum(array.nbytes for array in arrays if type(array) is np.ndarray)
        if used_bytes + scan.row_count * _DTYPE.itemsize <= budget:
            return scan.fill_array(np.empty(scan.row_count, _DTYPE))
        try:
            with tempfile.TemporaryFile() as file:  # it has no name, so not even SIGKILL leaves it behind
                scan.write_scores(file)
                return np.memmap(file, _DTYPE, "r"), scan.device
        except OSError as error:
            raise InputError(
                f"The scores of {scan.row_count:,} rows cannot be written to a temporary file: {error}. "
                "Free some disk space, or set TMPDIR to another directory."
            ) from error

    def _open_file(self, store: FeatureStore, name: str, scan: _ScoringScan) -> tuple[Array, str]:
        entry = PartitionedEntry(store, name, name, self._sources, _SUFFIX)
        if (device := entry.load_metadata()) is None:
            store.reset_entries([entry])
            with entry.write_partition(_PARTITION) as path, path.open("wb") as file:
                scan.write_scores(file)
            entry.commit_partitions(device := scan.device, [_PARTITION])
        return np.memmap(entry.get_path(_PARTITION), _DTYPE, "r"), device


class _ScoringScan:
    """Scores `parts` of `pool` with no threshold. No other part is read."""

    def __init__(self, pool: Pool, scorer: Scorer, parts: Sequence[range]) -> None:
        start, stop = parts[0].start, parts[-1].stop
        self.scorer, self.row_count = replace(scorer, threshold=0.0), stop - start
        self._pools: Sequence[Pool] = [pool]
        self._backend_names: set[str] = set()
        if isinstance(pool, ConcatenatedPool):
            self._pools = pool.pools[pool.offsets.index(start) : pool.offsets.index(stop)]

    @property
    def device(self) -> str:
        return "+".join(sorted(self._backend_names))

    def iter_scores(self, on_device: bool) -> Iterator[Array]:
        for pool in self._pools:
            for scores, backend_name in pool.map_blocks(partial(_score_block, self.scorer, on_device)):
                self._backend_names.add(backend_name)
                yield scores

    def write_scores(self, file: IO[bytes]) -> None:
        file.writelines(np.ascontiguousarray(scores, _DTYPE).data for scores in self.iter_scores(False))

    def fill_array(self, values: Array) -> tuple[Array, str]:
        start, on_device = 0, not isinstance(values, np.ndarray)
        for scores in self.iter_scores(on_device):
            values[start : start + len(scores)] = to_device(scores) if on_device else scores
            start += len(scores)
        return values, self.device


def _score_block(scorer: Scorer, on_device: bool, block: Block) -> tuple[Array, str]:
    scores = scorer.score_block(block)
    return scores if on_device else block.backend.to_host(scores), block.backend.name


def _make_entry_name(model_key: str, parts: Sequence[range]) -> str:
    return _PREFIX + compute_key(model_key, parts[0].start, parts[-1].stop)
