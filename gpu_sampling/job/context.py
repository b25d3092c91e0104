"""The internals of an open job, shared by `Job`, the labelling page, sheets, reports and the CLI."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_sampling.evaluation.stopping_rule import PredictionChange, measure_model_change
from gpu_sampling.execution import Pool
from gpu_sampling.execution.threads import reset_after_fork, single_threaded_blas
from gpu_sampling.job.audit_guard import follows_audit_errors, mask_low_ranked_rows
from gpu_sampling.job.dataset.change_detection import DatasetChangeDetector
from gpu_sampling.job.dataset.opening import (
    OpenPart,
    OpenRequest,
    concatenate_parts,
    create_job,
    prepare_directory,
    reopen_parts,
)
from gpu_sampling.job.dataset.resuming import resume_job
from gpu_sampling.job.directory import JobDirectory
from gpu_sampling.job.equal_rows import EqualRows
from gpu_sampling.job.evaluator import Evaluator
from gpu_sampling.job.identity import RowIndex
from gpu_sampling.job.leakage import ColumnOption, find_leaking_columns, make_leakage_error
from gpu_sampling.job.model_cache import ModelCache, get_training_labels
from gpu_sampling.job.review import Review, apply_strategy, validate_target_recall
from gpu_sampling.job.state import JobConfig, JobState
from gpu_sampling.job.store import JobStore, Transaction
from gpu_sampling.job.stored_learner import dump_learner, make_learner, restore_learner
from gpu_sampling.models.learner import FitError
from gpu_sampling.preprocessing.feature_store import compute_key
from gpu_sampling.preprocessing.inputs import InputData
from gpu_sampling.query_strategies.budget_allocation import query_rows
from gpu_sampling.query_strategies.similarity_search import query_similar_rows
from gpu_sampling.training.dataset_statistics import DatasetStatistics
from gpu_sampling.training.trained_model import TrainedModel, TrainingConfig
from gpu_sampling.utils.errors import InputError, Option

if TYPE_CHECKING:
    from gpu_sampling.io.table import Table

log = logging.getLogger("gpu_sampling")


class JobContext:
    """A job's store, open pool and model cache. `get_context(job)` returns it.

    `config` and `state` are a snapshot that matches the open pool. `hold_snapshot` and `hold_command_lock`
    refresh them, and `transaction` and `commit_state` advance them.
    """

    input: InputData
    pool: Pool
    row_index: RowIndex
    has_followed = False  # opening the job found that its table had changed
    statistics: DatasetStatistics
    model_cache: ModelCache
    change_detector: DatasetChangeDetector
    open_parts: list[OpenPart]
    sources: list[Path]  # the pool's files. Nothing that the job writes is more readable than they are.
    _leakage_cache: tuple[dict[int, bool], list[str], list[str]] | None  # labels, kept and leaking columns
    _equal_rows: dict[str, EqualRows]  # by the key of its columns
    _has_conflict = False  # equal rows had different labels in the last review

    def __init__(self, request: OpenRequest, directory: JobDirectory | None, learner: Any) -> None:
        self.request = request.clear_selection()
        self.directory, self.store = directory, JobStore(directory, request.paths)
        reset_after_fork(self._create_lock)
        prepare_directory(request, directory)
        with self.store.lock_commands():
            if directory and directory.has_job:
                job_id = self.store.read_snapshot().state.job_id
                open_parts = resume_job(request, self.store, directory)
                self.has_followed = job_id != self.store.read_snapshot().state.job_id
            else:
                open_parts = create_job(request, self.store)
            self.config, self.state, _ = self.store.read_snapshot()
            if learner is None:
                self._learner = restore_learner(self.config.learner, self.state.seed)
            else:
                self._learner = make_learner(learner, self.state.seed)
            self.set_dataset(open_parts, self.config)

    def save_learner(self, learner: Any) -> None:
        """Store the user's classifier in the job directory, unless it is already there."""
        with self.hold_command_lock():
            if (stored := dump_learner(learner)) != self.config.learner:
                self.commit_state(self.state, replace(self.config, learner=stored))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self.store.identify_rows = self.row_index.identify_rows
        reset_after_fork(self._create_lock)

    def _create_lock(self) -> None:
        self._lock, self._is_pinned = threading.RLock(), False

    @contextmanager
    def hold_snapshot(self) -> Iterator[None]:
        """Load the latest state and exclude other threads. It takes no file lock.

        A nested call keeps the outer one's state, so several results can describe the same labels.
        """
        with self._lock, single_threaded_blas:  # the number of BLAS threads would change the rounding
            was_pinned = self._is_pinned
            if not was_pinned:
                self.refresh_state()
            self._is_pinned = True
            try:
                yield
            finally:
                self._is_pinned = was_pinned

    @contextmanager
    def hold_command_lock(self) -> Iterator[None]:
        """A snapshot that also holds the command lock. The labelling page can still record labels."""
        with self._lock, self.store.lock_commands():
            self.change_detector.check_unchanged()
            self.refresh_state()
            with self.hold_snapshot():
                yield

    def refresh_state(self) -> None:
        """Load the latest state, and reopen the pool if another process changed its parts or columns."""
        config, state, _ = self.store.read_snapshot()
        if config is not self.config and (
            config.columns != self.config.columns or len(config.parts) != len(self.config.parts)
        ):
            self.set_dataset(*reopen_parts(self.request, config, self.open_parts, self.directory))
        self.config, self.state = config, state

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """The store's transaction, inside `hold_command_lock`. Its state includes the page's later writes."""
        self.change_detector.check_unchanged()
        with self.store.transaction() as transaction:
            self._check_write_conflict(transaction)
            yield transaction
        self.config, self.state = transaction.config, transaction.state
        self.model_cache.save_entries()

    def commit_state(self, state: JobState, config: JobConfig | None = None) -> None:
        """Commit a state derived from the snapshot, merged with the page's later writes."""
        with self.transaction() as transaction:
            latest = transaction.state
            transaction.state = state if latest is self.state else state.merge_state(latest)
            transaction.config = config or transaction.config

    def _check_write_conflict(self, transaction: Transaction) -> None:
        """`refresh_state` trusts a stat, which a network file system may answer from its cache."""
        expected, actual = (
            (config, state.threshold, sum(not batch.is_interactive for batch in state.batches))
            for config, state in ((self.config, self.state), (transaction.config, transaction.state))
        )
        if actual != expected:
            raise InputError("Another command changed the job during this one. Nothing was saved: try again.")

    def set_dataset(self, open_parts: list[OpenPart], config: JobConfig) -> None:
        """Rebuild everything that depends on the pool's parts and columns."""
        self.change_detector = DatasetChangeDetector(open_parts, config.parts)
        self.input, self.pool = concatenate_parts(open_parts)
        self.config, self.open_parts = config, open_parts
        self.sources = [path for part in open_parts for path in part.files]
        if self.directory:
            self.directory.sources = self.sources
        self.row_index = RowIndex(self.input, self.pool)
        self.store.identify_rows = self.row_index.identify_rows
        self._leakage_cache, self._equal_rows = None, {}
        self.statistics = DatasetStatistics(self.pool, self.state.seed)
        training_config = TrainingConfig(self.input.columns, self.request.device, self._learner, self.sources)
        self.model_cache = ModelCache(self.statistics, training_config, self.directory, self.state.job_id)

    @property
    def parts(self) -> list[range]:
        return self.config.row_ranges

    @property
    def id_column(self) -> str:
        return self.row_index.get_id_column(self.state)

    @property
    def part_drift(self) -> dict[int, list[str]]:
        """The drift findings of each added part, by part number."""
        return {number: part.drift for number, part in enumerate(self.config.parts) if number}

    def validate_part(self, part: Any) -> int | None:
        """The number of a part, or None for the whole pool. Anything else raises InputError."""
        last = len(self.config.parts) - 1
        if part is not None and (isinstance(part, bool) or part not in range(last + 1)):
            parts = f"parts 0 to {last}" if last else "only part 0"
            raise InputError(Option("part", part), f" is out of range: the pool has {parts}.")
        return None if part is None else int(part)

    def get_directory_and_table(self) -> tuple[JobDirectory, Table]:
        if self.directory is None or self.input.table is None:
            raise InputError("Sheets and reports need a job with a directory, on files or a data frame.")
        return self.directory, self.input.table

    def describe_pool(self, format_options: Callable[[list[Option]], str] | None = None) -> str:
        """The text of `Job.describe`. Without `format_options`, it proposes no history features."""
        with self.hold_snapshot():
            pool, table, columns, parts = self.pool, self.input.table, self.input.columns, self.parts
            id_column = self.id_column
        if columns is None:
            return f"{pool.n_rows:,} rows, {pool.n_columns:,} features"
        lines = [columns.describe_columns(), *([f"Row ID: {id_column!r}"] if id_column else [])]
        if added := [f"part {number} ({len(rows):,} rows)" for number, rows in enumerate(parts) if number]:
            lines.append(f"Added since: {', '.join(added)}")
        if table and format_options:
            from gpu_sampling.preprocessing.history_proposal import propose_history

            if options := propose_history(table, columns):
                lines.append(
                    f"These rows look like events. To use their history, add {format_options(options)}"
                )
        return "\n".join(lines)

    def find_leakage(self) -> InputError | None:
        """The error that `Job.detector` would raise for columns that leak the labels, if there are any."""
        labels, kept, cached = self.state.labels, self.config.kept_columns, self._leakage_cache
        if cached is None or cached[0] is not labels or cached[1] != kept:
            cached = labels, kept, find_leaking_columns(self.input, self.statistics, labels, kept)
            self._leakage_cache = cached
        if names := cached[2]:
            return make_leakage_error(names, ColumnOption("ignore", names), ColumnOption("keep", names))
        return None

    def check_leakage(self) -> None:
        if leakage := self.find_leakage():
            raise leakage

    def get_evaluator(self) -> Evaluator:
        """The evaluator of the snapshot. It trains if the model is stale."""
        self.check_leakage()
        return self.model_cache.get_evaluator(self.state, self.parts)

    def get_or_train_model(self, state: JobState) -> TrainedModel:
        return self.model_cache.get_or_train(get_training_labels(state))

    def get_review(self, state: JobState) -> Review:
        """The first call for a table compares all its rows."""
        key = compute_key(
            state.job_id, self.pool.n_rows, self.id_column, self.row_index.get_hashed_names(state)
        )
        if key not in self._equal_rows:
            self._equal_rows = {key: EqualRows.get_or_compute(self.row_index, state, self.directory, key)}
        equal_rows = self._equal_rows[key]
        had_conflict, self._has_conflict = self._has_conflict, equal_rows.has_conflict(state.labels)
        if self._has_conflict and not had_conflict:
            log.warning("Rows that are equal in every cell have different labels, so each copy is read.")
        return Review(
            state, equal_rows.dissolve_groups() if self._has_conflict else equal_rows, self.pool.n_rows
        )

    def set_target_recall(self, target_recall: float | None) -> None:
        """Start a review or change its target. None ends it."""
        target_recall = None if target_recall is None else validate_target_recall(target_recall)
        with self.hold_command_lock():
            self.commit_state(replace(self.state, target_recall=target_recall))

    def propose_rows(self, n: int, like: Any = None, strategy: str | None = None) -> np.ndarray:
        """The rows that `pick` would return. They are not recorded as queried."""
        state = apply_strategy(self.state, strategy).prepare_query()
        n = min(n, self.pool.n_rows - len(state.queried))
        if like is not None:
            rows = query_similar_rows(
                self.statistics, state.queried, n, like, state.held_out_rows, self.input.columns
            )
        else:
            model = self.get_or_train_model(state)
            get_candidates = partial(self.model_cache.candidates.get_or_draw, model, state)
            query = partial(query_rows, model, get_candidates=get_candidates, held_out=state.held_out_rows)
            is_review = state.target_recall is not None
            rows = (
                self.get_review(state).query_rows(model, n, query) if is_review else query(state.queried, n)
            )
        if self.directory:
            self.row_index.preload_rows(state, rows.tolist())
        return rows

    def may_follow_audit(self, after: JobState) -> bool:
        """Whether the unqueried rows that `after` labels may have been chosen from an audit's errors."""
        state = self.state
        if not state.test_audits or not after.imported_rows:
            return False
        if after.held_out_rows.isdisjoint(after.labels.keys() - state.labels.keys()):
            rows = np.setdiff1d(after.imported_rows, state.queried).astype(np.int64)
            if not len(rows):
                return False
            with suppress(FitError):  # the current model's suspects need no test
                model, label_count = self.get_or_train_model(state), len(after.get_training_labels()[0])
                scores = model.score_rows(rows)
                if not mask_low_ranked_rows(scores, model.sample_scores, label_count, self.pool.n_rows).any():
                    return False
        return follows_audit_errors(self.statistics, after, self.parts)

    def measure_change(self, before: JobState, after: JobState) -> PredictionChange | None:
        """How much the two states' detectors differ, or None if that cannot be measured."""
        if after.target_recall:  # a detector that no longer changes is no reason to end a review
            return None
        old_labels, new_labels = get_training_labels(before), get_training_labels(after)
        if not old_labels.positive.any() or old_labels == new_labels:
            return None
        try:
            old, new = self.model_cache.get_or_train(old_labels), self.model_cache.get_or_train(new_labels)
            return measure_model_change(old, new, list(after.labels))
        except FitError as error:
            log.warning("The labels are kept. %s", error)
            return None
