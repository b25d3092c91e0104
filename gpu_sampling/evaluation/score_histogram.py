"""One scan of the stored scores that counts rows by score bin, in each part and in each audit's strata."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_sampling.backends.array_utils import take_rows
from gpu_sampling.backends.types import Array, CellCounts, choose_key_dtype
from gpu_sampling.detector.score_bins import N_BINS
from gpu_sampling.evaluation.pool_scores import PoolScores
from gpu_sampling.evaluation.strata import Strata
from gpu_sampling.execution import Block
from gpu_sampling.sampling.counts import merge_counts


class ScoreHistogram(NamedTuple):
    counts: np.ndarray  # (strata + 1, N_BINS). The last row is for rows in no stratum, and is not meaningful.
    strata: np.ndarray  # of each tracked row
    bins: np.ndarray

    def count_rows(self, mask: np.ndarray) -> np.ndarray:
        """Return the histogram of the tracked rows that `mask` selects."""
        counts = np.zeros_like(self.counts)
        np.add.at(counts, (self.strata[mask], self.bins[mask]), 1)
        return counts

    def reassign_bins(self, bins: np.ndarray) -> ScoreHistogram:
        """Return the histogram with the tracked rows moved to `bins`."""
        moved, changed = self._replace(bins=bins), bins != self.bins
        return moved._replace(counts=self.counts - self.count_rows(changed) + moved.count_rows(changed))


def compute_score_histograms(
    scores: PoolScores, audits: Sequence[tuple[Strata, PoolScores]], rows: np.ndarray
) -> list[ScoreHistogram]:
    """Return histograms of `scores` that track the ascending `rows`.

    The first has one stratum for each part. One follows for each audit's strata and the scores that define
    them, in which case `scores` must cover the whole pool.
    """
    starts = np.cumsum([0, len(scores.parts), *(len(strata) + 1 for strata, _ in audits)])
    scan = _HistogramScan(scores, audits, starts, rows)
    result = scores.pool.reduce_blocks(scan.count_block, _merge_results)
    counts = np.zeros((starts[-1], N_BINS), np.int64)
    counts.put(*result.cells)
    tables = np.split(counts, starts[1:-1])
    return [ScoreHistogram(table, result.strata[i], result.bins) for i, table in enumerate(tables)]


class _ScanResult(NamedTuple):
    cells: CellCounts  # indexed into the stacked histograms; sparse, since a block lies in one part
    strata: np.ndarray  # (histograms, tracked rows)
    bins: np.ndarray


@dataclass(frozen=True)
class _HistogramScan:
    scores: PoolScores
    audits: Sequence[tuple[Strata, PoolScores]]
    starts: np.ndarray  # each histogram's first row in the stacked histograms
    rows: np.ndarray

    def count_block(self, block: Block) -> _ScanResult:
        backend, rows, part = block.backend, block.to_local_rows(self.rows), self.scores.find_part(block)

        def count_keys(keys: Array, n_strata: int, first_stratum: int) -> CellCounts:
            occupied, counts = backend.count_keys_by_histogram(keys, n_strata * N_BINS)
            return CellCounts(occupied.astype(np.uint32) + int(first_stratum) * N_BINS, counts)

        bins = backend.look_up_score_bins(self.scores.read_block(block), np.arange(N_BINS, dtype=np.uint16))
        cells = [count_keys(bins, 1, part)]
        row_strata = np.repeat(np.diff(self.starts)[:, None] - 1, len(rows), axis=1)
        row_strata[0] = part
        for index, (design, scores) in enumerate(self.audits, 1):
            if part in design.parts:
                key_dtype = choose_key_dtype(len(design) * N_BINS)
                first_keys = (design.assign_bins(part) * N_BINS).astype(key_dtype)
                block_scores = scores.read_block(block, scores.parts[0].start)
                keys = backend.look_up_score_bins(block_scores, first_keys, bins)
                cells.append(count_keys(keys, len(design), self.starts[index]))
                row_strata[index] = backend.to_host(take_rows(keys, rows)) // N_BINS
        row_bins = backend.to_host(take_rows(bins, rows)).astype(np.int32)
        return _ScanResult(merge_counts(cells), row_strata, row_bins)


def _merge_results(results: Sequence[_ScanResult]) -> _ScanResult:
    cells, strata, bins = zip(*results, strict=True)
    return _ScanResult(merge_counts(cells), np.hstack(strata), np.hstack(bins))
