"""Detecting a change to an open job's pool, which would misalign the labels with their rows."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from gpu_sampling.backends.hashing import hash_rows
from gpu_sampling.execution import open_pool
from gpu_sampling.execution.source import partition_rows
from gpu_sampling.job.dataset.opening import OpenPart
from gpu_sampling.job.dataset.parts import PoolPart, describe_files, verify_files
from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.randomness import subsample_rows

_RANDOM_ROWS, _MAX_TRACKED_ROWS = 128, 2048


class DatasetChangeDetector:
    """Compares files by timestamp and checksum.

    A checksum of in-memory data would cost a scan per command, so only random and queried rows are hashed.
    """

    def __init__(self, open_parts: Sequence[OpenPart], parts: Sequence[PoolPart]) -> None:
        self._parts = list(map(_PartChangeDetector, open_parts, parts))
        self._offsets = [0, *accumulate(part.n_rows for part in parts)]

    def track_rows(self, rows: np.ndarray) -> None:
        for part, local_rows in partition_rows(rows, self._offsets)[0].items():
            self._parts[part].track_rows(local_rows)

    def check_unchanged(self) -> None:
        for part in self._parts:
            part.check_unchanged()


class _PartChangeDetector:
    def __init__(self, open_part: OpenPart, part: PoolPart) -> None:
        data, opened, pool, files = open_part
        self._paths = files if part.files or pool.source.storage == "files" else []
        self._files = part.files or describe_files(self._paths)
        self._frame = None if opened.index is None or self._paths else data
        self._pool, self._options, self._columns = pool, part.options, opened.columns
        self._rows, self._hashes = np.zeros(0, np.int64), np.zeros(0, np.uint64)
        self._verified_cells: Any = None  # the frame's tracked rows, as of the last check
        self.track_rows(subsample_rows(pool.n_rows, _RANDOM_ROWS, 0, "watch"))

    def track_rows(self, rows: np.ndarray) -> None:
        if self._pool.source.storage in ("memory", "memmap"):
            self._rows = np.append(self._rows, rows)[-_MAX_TRACKED_ROWS:]
            self._hashes = np.append(self._hashes, self._compute_hashes(rows))[-_MAX_TRACKED_ROWS:]
            self._verified_cells = None

    def check_unchanged(self) -> None:
        self._files = verify_files(self._paths, self._files)
        is_resized = self._frame is not None and len(self._frame) != self._pool.n_rows
        if is_resized or (len(self._rows) and self._has_changed_rows()):
            raise InputError(
                "X has been reordered or changed since the job began, so its rows no longer match their "
                "labels. The job's labels are safe. Restore X, or start a new job."
            )

    def _has_changed_rows(self) -> bool:
        cells = None if self._frame is None else self._frame.iloc[self._rows]
        # Comparing cells is much faster than encoding them, but an object may have been changed in place.
        if cells is not None and np.all(cells.dtypes != "object") and cells.equals(self._verified_cells):
            return False
        has_changed = bool((self._compute_hashes(self._rows) != self._hashes).any())
        self._verified_cells = None if has_changed else cells
        return has_changed

    def _compute_hashes(self, rows: np.ndarray) -> np.ndarray:
        """Sorting a pandas frame in place gives it new arrays, and leaves the pool with the old ones."""
        pool = self._pool
        if self._frame is not None:
            cells = self._frame.iloc[rows]
            reopened = open_input(cells, options=self._options, columns=self._columns, past=None)
            pool, rows = open_pool(reopened.source, "cpu"), np.arange(len(rows))
        batch = pool.take_rows(rows)
        return hash_rows(batch.dense[:, batch.exact_columns])
