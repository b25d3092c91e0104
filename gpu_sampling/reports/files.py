"""Writes a job's report files: the HTML page, the top-scoring rows and the detector."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpu_sampling.detector.attribution import format_attributions
from gpu_sampling.detector.calibration import MIN_AUDITED_ROWS
from gpu_sampling.io.arrow import to_text_columns
from gpu_sampling.io.job_layout import DETECTOR_FILE, FOUND_FILE, REPORT_FILE, SUSPECTS_FILE
from gpu_sampling.io.output_formats import OutputBatch, move_column_first
from gpu_sampling.io.overwrite_policy import check_output_path
from gpu_sampling.io.writers import write_rows
from gpu_sampling.job.agreement import describe_agreement
from gpu_sampling.job.context import JobContext
from gpu_sampling.job.duplicates import count_duplicates
from gpu_sampling.job.job import Job, get_context
from gpu_sampling.job.state import Round
from gpu_sampling.job.subclasses import predict_likely_subclasses
from gpu_sampling.preprocessing.column_profile import is_id_name
from gpu_sampling.preprocessing.encoders.excluded import ID_REASON
from gpu_sampling.reports.html import ReportPage, TopRow, render_template
from gpu_sampling.reports.pool_map import project_pool
from gpu_sampling.utils.atomic import check_replaceable, compute_file_checksum, write_atomically
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.serialization import dump_fields

if TYPE_CHECKING:
    import pyarrow as pa

    from gpu_sampling.backends.types import Array
    from gpu_sampling.evaluation.estimates import Estimate
    from gpu_sampling.evaluation.review_status import ReviewStatus
    from gpu_sampling.evaluation.workload import Workload
    from gpu_sampling.execution.feature_batch import FeatureBatch
    from gpu_sampling.io.table import Table

PAGE_TOP_ROW_COUNT = 20
_MAX_ID_COLUMNS, _BATCH_ROWS = 3, 1 << 16
_CHECKSUM_KEY = "crc32"  # of the feature store entry that identifies a CSV file in a copied job

log = logging.getLogger("gpu_sampling")


@dataclass(frozen=True)
class Report:
    estimate: Estimate
    row_count: int
    rounds: list[Round]
    review: ReviewStatus | None
    page: Path
    suspects: Path
    detector: Path | None  # None if the learner cannot be serialized
    found: Path | None = None  # only in a review

    def to_json(self) -> dict[str, Any]:
        paths = {"report": self.page, "suspects": self.suspects, "detector": self.detector}
        paths |= {"found": self.found} if self.review else {}
        files = {name: str(path) if path else None for name, path in paths.items()}
        rounds = [dump_fields(round_) for round_ in self.rounds]
        record = self.estimate.to_json() | {"rows": self.row_count, "rounds": rounds, "files": files}
        return record | ({"review": self.review.to_json()} if self.review else {})


class _Ranking(NamedTuple):
    """Top-scoring rows, in descending order of score."""

    rows: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray
    duplicate_counts: np.ndarray
    batch: FeatureBatch
    cells: pa.Table


def check_report_paths(context: JobContext, *, force: bool) -> list[Path]:
    """Return the paths of the page, the suspects, the detector and a review's positives, if writable."""
    directory, table = context.get_directory_and_table()
    names = [
        REPORT_FILE,
        SUSPECTS_FILE,
        DETECTOR_FILE,
        *([FOUND_FILE] if context.state.target_recall else []),
    ]
    paths = [check_output_path(directory.path / name, table.paths) for name in names]
    for path in (path for path in paths if path.suffix == ".csv" and not force):
        record = directory.feature_store.load_state(path.name, _CHECKSUM_KEY) or {}
        check_replaceable(path, record.get("checksum"))
    return paths


def write_report(job: Job, n_suspects: int, audit_command: str, *, force: bool = False) -> Report:
    """Compute all results before writing any, so that an error leaves every file unchanged.

    Call it inside `JobContext.hold_snapshot`, so that all results describe the same labels.
    """
    context = get_context(job)
    directory, paths = context.get_directory_and_table()[0], check_report_paths(context, force=force)
    ranking = _rank_rows(job, job.suspects(n_suspects))
    page = _build_page(job, job.estimate(), job.workload(), ranking)
    report = Report(page.estimate, context.pool.n_rows, context.state.rounds, page.review, *paths)
    tables = {report.suspects: _build_output_batch(job, ranking)}
    if report.found:
        tables[report.found] = build_found_batch(context)
    html = render_template("report.html", page=page, audit_command=audit_command)
    with directory.translate_os_errors("written"):
        try:
            job.detector.save(directory.path / DETECTOR_FILE, force=True)
        except InputError as error:
            log.warning("%s was not written, and any existing one is out of date. %s", DETECTOR_FILE, error)
            report = replace(report, detector=None)
        for path, batch in tables.items():
            write_rows(path, [batch], inputs=context.sources)
            record = {"checksum": compute_file_checksum(path)}
            directory.feature_store.save_state(path.name, _CHECKSUM_KEY, record, context.sources)
        with write_atomically(report.page, context.sources) as temporary_path:
            temporary_path.write_text(html, "utf-8", errors="replace")
    context.model_cache.save_entries()
    return report


def build_found_batch(context: JobContext) -> OutputBatch:
    """The positives of a review, with their cells. A copy that was not read has its original's kind."""
    state, review = context.state, context.get_review(context.state)
    rows, first_rows = review.found_rows, review.equal_rows.get_first_rows
    named_rows = np.array(list(state.subclass_by_row), np.int64)
    subclasses = dict(zip(first_rows(named_rows).tolist(), state.subclass_by_row.values(), strict=True))
    kinds = np.array([subclasses.get(row, "") for row in first_rows(rows).tolist()], object)
    cells = context.get_directory_and_table()[1].take_cells(rows)
    return {"row": rows, "kind": kinds}, move_column_first(cells, context.id_column)


def write_ranked_rows(job: Job, rows: Array, path: Path) -> None:
    """Write `rows`, which descend in score, with their labels and the columns of suspects.csv."""
    labels = get_context(job).state.labels

    def build_batch(start: int) -> OutputBatch:
        columns, cells = _build_output_batch(job, _rank_rows(job, rows[start : start + _BATCH_ROWS]))
        texts = [f"{labels[row]:d}" if row in labels else "" for row in columns["row"].tolist()]
        return {**columns, "label": np.array(texts, str)}, cells

    write_rows(path, map(build_batch, range(0, max(len(rows), 1), _BATCH_ROWS)))


def build_report_page(job: Job, row_counts: list[int] | None = None) -> ReportPage:
    """Build the page's content without writing a file. The workload is evaluated at `row_counts`."""
    ranking = _rank_rows(job, job.suspects(PAGE_TOP_ROW_COUNT))
    return _build_page(job, job.estimate(), job.workload(row_counts), ranking)


def _rank_rows(job: Job, rows: Array) -> _Ranking:
    """The scan ranks in float32, so the rows are rescored on the host to order near ties."""
    context = get_context(job)
    rows, detector = context.pool.backend.to_host(rows), job.detector
    scores = detector.scorer.score_on_host(context.statistics.get_batch(rows))
    order = np.argsort(-scores, kind="stable")
    rows, scores = rows[order], scores[order]
    assert detector.calibration is not None
    probabilities = detector.calibration.compute_probabilities(scores)
    cells, batch = context.get_directory_and_table()[1].take_cells(rows), context.statistics.get_batch(rows)
    duplicate_counts = count_duplicates(context.statistics, context.get_evaluator().get_scores(), rows)
    return _Ranking(rows, scores, probabilities, duplicate_counts, batch, cells)


def _build_output_batch(job: Job, ranking: _Ranking) -> OutputBatch:
    """Return the computed columns of suspects.csv, and the input columns that follow them."""
    context, detector = get_context(job), job.detector
    _, table = context.get_directory_and_table()
    columns = {"row": ranking.rows, "score": ranking.scores.astype(np.float32), "flagged": ranking.scores > 0}
    columns |= {"probability": ranking.probabilities.astype(np.float32), "copies": ranking.duplicate_counts}
    if len(table.paths) > 1:
        columns["file"] = np.array(_get_file_names(table, ranking.rows), str)
    if context.state.subclass_counts:
        columns["likely_kind"] = predict_likely_subclasses(detector.subclasses, ranking.batch)
    attributions = detector.explainer.explain_rows(ranking.batch, ranking.cells)
    columns["reasons"] = np.array(list(map(format_attributions, attributions)), object)
    return columns, move_column_first(ranking.cells, context.id_column)


def _get_file_names(table: Table, rows: np.ndarray) -> list[str]:
    """Return each row's file, relative to the common parent directory of the table's files."""
    if not table.paths:
        return [""] * len(rows)
    names = [str(Path(span.fragment.source_name).absolute()) for span in table.spans]
    with suppress(ValueError):  # the files are on several Windows drives
        parent = os.path.commonpath(list(map(os.path.dirname, names)))
        names = [os.path.relpath(name, parent) for name in names]
    return [names[i - 1] for i in np.searchsorted([span.start for span in table.spans], rows, side="right")]


def _build_page(job: Job, estimate: Estimate, workload: Workload, ranking: _Ranking) -> ReportPage:
    context = get_context(job)
    directory, table = context.get_directory_and_table()
    review, id_columns = job.review_kinds(), _find_id_columns(context)
    example_rows = [row for subclass in review.kinds for row in subclass.examples + subclass.likely_rows]
    rows, n_parts = ranking.rows[:PAGE_TOP_ROW_COUNT], len(context.parts)
    is_review = context.state.target_recall is not None
    return ReportPage(
        name=directory.path.name,
        class_names=context.store.read_sheet_metadata().class_names or ("rare", "normal"),
        sources=[path.name for path in table.paths],
        n_rows=context.pool.n_rows,
        column_description=context.describe_pool(),
        estimate=estimate,
        has_positives=job.detector.training.positive_count > 0,
        training_description=job.detector.describe(),
        device=context.get_evaluator().get_scores().device,
        rounds=context.state.rounds,
        agreement=describe_agreement(context.state),
        n_labels=len(context.state.labels),
        unanswered_count=sum(context.state.unanswered_counts.values()),
        projection=project_pool(context.statistics, job.detector.scorer.scaling, context.state.labels, rows),
        top_rows=_build_top_rows(job, ranking, _get_file_names(table, rows), id_columns),
        is_calibration_provisional=estimate.audited < MIN_AUDITED_ROWS,
        workload=workload,
        plan=job.plan_audit(),
        parts={part: job.estimate(part) for part in range(n_parts) if n_parts > 1},
        drift=context.part_drift,
        subclass_review=review,
        review=job.get_review_status() if is_review else None,
        found_counts=context.get_review(context.state).compute_curve() if is_review else np.zeros(0),
        row_ids=_read_row_ids(table, example_rows, id_columns),
    )


def _find_id_columns(context: JobContext) -> list[str]:
    assert context.input.columns is not None
    names = context.get_directory_and_table()[1].names  # a followed table may have lost a column
    columns = context.input.columns.columns
    by_values = [column.name for column in columns if getattr(column, "reason", "") == ID_REASON]
    by_name = [column.name for column in columns if is_id_name(column.name)]  # even if ignored or categorical
    candidates = dict.fromkeys([context.id_column, *by_values, *by_name])
    return [name for name in candidates if name in names][:_MAX_ID_COLUMNS]


def _read_row_ids(table: Table, rows: list[int], id_columns: list[str]) -> dict[int, str]:
    cells = table.take_cells(np.array(rows, np.int64)).select(id_columns[:1])
    return dict.fromkeys(rows, "") | dict(zip(rows, chain(*to_text_columns(cells)), strict=False))


def _build_top_rows(job: Job, ranking: _Ranking, files: list[str], id_columns: list[str]) -> list[TopRow]:
    texts = to_text_columns(ranking.cells.slice(0, PAGE_TOP_ROW_COUNT).select(id_columns))
    statistics, rows = get_context(job).statistics, ranking.rows[:PAGE_TOP_ROW_COUNT]
    pool_sample = statistics.get_values(statistics.uniform_sample)
    attributions = job.detector.explainer.explain_rows(statistics.get_batch(rows), ranking.cells, pool_sample)
    return [
        TopRow(
            row=int(row),
            score=float(ranking.scores[index]),
            duplicate_count=int(ranking.duplicate_counts[index]),
            attributions=attributions[index],
            probability=float(ranking.probabilities[index]),
            identifiers={name: column[index] for name, column in zip(id_columns, texts, strict=True)},
            file=files[index],
        )
        for index, row in enumerate(rows)
    ]
