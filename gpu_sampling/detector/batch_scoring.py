"""Batch scoring: read table files, and write their rows with score columns."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from gpu_sampling.detector.detector import (
    NO_CALIBRATION_MESSAGE,
    NO_SUMMARY_MESSAGE,
    PROVISIONAL_CALIBRATION_WARNING,
    Detector,
)
from gpu_sampling.detector.drift import Drift, DriftSample, DriftTest
from gpu_sampling.execution import Block, Pool, threads
from gpu_sampling.execution.dask.cluster import get_connected_client
from gpu_sampling.io.arrow import to_arrow
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.output_formats import OutputBatch, ResultColumns, move_column_first
from gpu_sampling.io.overwrite_policy import check_table_output, list_table_files
from gpu_sampling.io.table import Table
from gpu_sampling.io.writers import write_rows, write_rows_on_workers, zip_with_cells
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.inputs import InputData
from gpu_sampling.preprocessing.table_source import TableSource, match_features
from gpu_sampling.utils.object_storage import to_path

log = logging.getLogger("gpu_sampling")


@dataclass
class ScoringTotals:
    row_count: int = 0
    flagged_count: int = 0
    ood_count: int = 0
    drift_samples: list[DriftSample] = field(default_factory=list)
    drift: Drift | None = None

    def add_totals(self, other: ScoringTotals) -> None:
        self.row_count += other.row_count
        self.flagged_count += other.flagged_count
        self.ood_count += other.ood_count
        self.drift_samples += other.drift_samples


def write_scores(
    detector: Detector,
    detector_path: str,
    tables: Sequence[str],
    output: str | None,
    options: ReadOptions | None,
    *,
    force: bool,
    explain: bool,
    only_flagged: bool,
    history: Sequence[str] | None = None,
) -> ScoringTotals:
    """Stream the scores of `tables` to `output`. Memory use does not grow with the row count."""
    check_table_output(output, [*tables, *(history or ())], detector_path, force=force)
    data, pool = detector.open_rows(tables, options=options, history=history)
    assert data.table is not None
    assert data.columns is not None
    if not detector.training.positive_count:
        log.warning("This detector has seen no positive label: it flags no row, and gives outlier scores.")
    if detector.calibration is None or detector.calibration.is_provisional:
        log.warning(PROVISIONAL_CALIBRATION_WARNING if detector.calibration else NO_CALIBRATION_MESSAGE)
    if detector.performance:
        log.info(detector.performance)
    if detector.summary is None:
        log.warning(NO_SUMMARY_MESSAGE)
    drift_test = DriftTest(detector.summary, detector.columns, pool) if detector.summary else None
    scorer, totals = _BatchScorer(detector, drift_test, explain, only_flagged), ScoringTotals()
    inputs = [*data.table.paths, to_path(detector_path), *(list_table_files(history) if history else ())]
    if get_connected_client() is None:
        write_rows(output, scorer.iter_batches(data, pool, totals), inputs=inputs)
    else:
        partition_size = threads.choose_partition_size(pool.n_rows * len(data.table.names))
        partitions = list(data.table.iter_partitions(partition_size))
        score_partition = partial(
            scorer.score_partition, replace(data.columns, read_history=data.read_history), pool.dtype
        )
        for partition_totals in write_rows_on_workers(output, partitions, score_partition, inputs=inputs):
            totals.add_totals(partition_totals)
    if drift_test:
        sample = DriftSample.from_samples(totals.drift_samples)
        totals.drift = drift_test.compute_drift(sample, data, detector.scorer)
    return totals


@dataclass(frozen=True)
class _BatchScorer:
    detector: Detector
    drift_test: DriftTest | None
    explain: bool
    only_flagged: bool

    def iter_batches(self, data: InputData, pool: Pool, totals: ScoringTotals) -> Iterator[OutputBatch]:
        """`totals` is updated as the batches are consumed."""
        assert data.table is not None
        for results, cells in zip_with_cells(self._iter_results(pool, totals), data.table):
            if self.only_flagged and cells is not None:
                cells = cells.filter(to_arrow(results["flagged"]))
                results = {name: values[results["flagged"]] for name, values in results.items()}
            if self.explain:
                results = {**results, "reasons": self.detector.explain_rows(data, pool, results["row"])}
            yield results, move_column_first(cells, self.detector.id_column)

    def score_partition(
        self, columns: TableEncoding, dtype: np.dtype, partition: Table
    ) -> tuple[Iterator[OutputBatch], ScoringTotals]:
        """Runs on a worker. `dtype` is the whole table's, so scores do not depend on the partitioning."""
        source = TableSource(partition, columns, match_features(columns, partition))
        source.dtype = dtype
        pool, totals = Pool(source, device=self.detector.device), ScoringTotals()
        return self.iter_batches(InputData(source, partition, columns), pool, totals), totals

    def _iter_results(self, pool: Pool, totals: ScoringTotals) -> Iterator[ResultColumns]:
        for results, block_totals in pool.map_blocks(self._score_block):
            totals.add_totals(block_totals)
            yield results

    def _score_block(self, block: Block) -> tuple[ResultColumns, ScoringTotals]:
        scores = self.detector.scorer.score_block(block)
        in_range = self.detector.range_check.compute_in_range(block)
        drift_samples = [self.drift_test.sample_block(block, scores)] if self.drift_test else []
        scores, in_range = block.backend.to_host(scores), block.backend.to_host(in_range)
        rows = np.arange(block.start, block.stop)
        results = {"row": rows, "score": scores, "flagged": scores > 0, "in_range": in_range}
        if calibration := self.detector.calibration:
            results["probability"] = calibration.compute_probabilities(scores).astype(np.float32)
        if self.detector.subclasses:
            results |= self._score_kinds(block, scores)
        flagged_count, ood_count = np.count_nonzero(results["flagged"]), np.count_nonzero(~in_range)
        return results, ScoringTotals(len(scores), int(flagged_count), int(ood_count), drift_samples)

    def _score_kinds(self, block: Block, scores: np.ndarray) -> ResultColumns:
        """Each kind costs as much as the score, so rows that will not be written are skipped."""
        names, backend = self.detector.kinds_.tolist(), block.backend
        probabilities = np.zeros((len(block), len(names)))
        rows = np.flatnonzero(scores > 0) if self.only_flagged else slice(None)
        if len(selected := replace(block, batch=block.batch[rows])):
            results = self.detector.compute_kind_probabilities(selected, backend.xp.asarray(scores[rows]))
            probabilities[rows] = backend.to_host(results)
        columns = {f"probability_{n}": probabilities[:, j].astype(np.float32) for j, n in enumerate(names)}
        return {"kind": self.detector.kinds_[probabilities.argmax(axis=1)], **columns}
