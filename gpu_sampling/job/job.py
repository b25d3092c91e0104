"""The active learning loop: query rows, learn their labels, and evaluate the detector."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_sampling.backends.types import Array
from gpu_sampling.detector.detector import Detector
from gpu_sampling.evaluation.audit_planning import AuditPlan, forecast_audits
from gpu_sampling.evaluation.estimates import Estimate
from gpu_sampling.evaluation.review_status import ReviewStatus
from gpu_sampling.evaluation.thresholds import ThresholdTarget
from gpu_sampling.evaluation.workload import Workload, compute_workload
from gpu_sampling.execution.arguments import validate_count, validate_rows
from gpu_sampling.io.column_names import find_columns
from gpu_sampling.io.options import ReadOptions, to_name_tuple
from gpu_sampling.job.context import JobContext
from gpu_sampling.job.dataset.adding import Addition, add_categories, create_part, discard_failed_part
from gpu_sampling.job.dataset.opening import OpenRequest, keep_columns, reopen_parts
from gpu_sampling.job.dataset.parts import exclude_files
from gpu_sampling.job.dataset.snapshots import snapshot_database
from gpu_sampling.job.directory import JobDirectory
from gpu_sampling.job.evaluator import Evaluator
from gpu_sampling.job.identity import check_id_column, check_not_ids
from gpu_sampling.job.label_log import parse_answers
from gpu_sampling.job.learning import RELEASE_WARNING, record_answers
from gpu_sampling.job.review import DEFAULT_TARGET_RECALL, apply_strategy, validate_target_recall
from gpu_sampling.job.state import Batch, LabelColumn, Round, RowIdentities
from gpu_sampling.job.stored_learner import check_learner, make_learner
from gpu_sampling.job.subclasses import KindReview
from gpu_sampling.preprocessing.history.request import HistoryRequest
from gpu_sampling.preprocessing.inputs import delete_stale_history
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.formatting import format_list
from gpu_sampling.utils.randomness import RandomState

log = logging.getLogger("gpu_sampling")


class Job:
    """Pool-based active learning: train a rare-class detector on a few hundred labels, and evaluate it.

    Methods take and return rows as 0-based positions in the pool. Labels are also stored by ID.

    Parameters
    ----------
    X : array, data frame, Dask collection, SqlSource, or path or list of paths
        The pool, which must not change while the job is open; `add` appends rows. To resume a stored job,
        pass its table, or nothing if that was files. With IDs, the table may have been sorted or converted.
    random_state : int, optional
        The seed of every draw. The same seed and labels give the same results.
    directory : path, optional
        The directory in which every step is saved. The same call resumes the job.
    learner : scikit-learn classifier, optional
        The classifier to train instead of the default ensemble.
    device : {"auto", "cpu", "cuda"}
    features, ignore, keep : list of column names, optional
        As for `choose_columns`. Given to a stored job, they change its columns and keep its labels.
    entity_columns, time_column, windows : optional
        History features for event data, also as for `choose_columns`.
    embedding_model : str or path, optional
        A pretrained model for the free-text columns, also as for `choose_columns`.
    id_column : str, optional
        The column that identifies a row. By default it is a frame's named index, or a unique identifier.
    label_column : str, optional
        A column with existing labels for some rows. They are imported, also from added parts.
    positive, negative : str, optional
        The words in `label_column`, as for `import_labels`.
    options : ReadOptions, optional
        How to read files that are ambiguous.

    Examples
    --------
    >>> X, y = gs.paper_pool(2000)  # y simulates the labeller
    >>> job = gs.Job(X, random_state=0)
    >>> for n in (40, 20):
    ...     rows = job.pick(n)
    ...     _ = job.learn(rows, y[rows])
    >>> job.detector.predict([[2.9, 0.0], [0.0, 0.0]])
    array([1, 0])
    """

    def __init__(
        self,
        X: Any = None,
        *,
        random_state: RandomState = None,
        directory: str | os.PathLike[str] | None = None,
        learner: Any = None,
        device: str = "auto",
        features: Sequence[str] | None = None,
        ignore: Sequence[str] | None = None,
        keep: Sequence[str] | None = None,
        entity_columns: Sequence[str] | None = None,
        time_column: str | None = None,
        windows: str | Sequence[str] | None = None,
        embedding_model: str | os.PathLike[str] | None = None,
        id_column: str | None = None,
        label_column: str | None = None,
        positive: str | None = None,
        negative: str | None = None,
        options: ReadOptions | None = None,
    ) -> None:
        make_learner(learner, seed=0)  # rejects an invalid learner before any file is read or written
        job_directory = None if directory is None else JobDirectory(directory)
        is_resumed = job_directory and job_directory.has_job
        history = HistoryRequest(entity_columns, time_column, windows)
        id_column, label_column = (None if name is None else str(name) for name in (id_column, label_column))
        with snapshot_database(X, job_directory) as X:
            selection = features, ignore, options, history, id_column, label_column, embedding_model
            request = OpenRequest(X, random_state, device, *selection)
            self._context = JobContext(request, job_directory, learner)
        columns = self._context.config.columns
        if bool(embedding_model) == bool(columns and columns.embedding_model):
            embedding_model = None  # opening the job has checked it
        if keep or (is_resumed and (features or ignore or history or embedding_model is not None)):
            settings: dict[str, Any] = history._asdict() | {"embedding_model": embedding_model}
            self.choose_columns(features=features, ignore=ignore, keep=keep, **settings)
        check_learner(learner, self._context.statistics)
        if is_resumed and id_column is not None:
            self._set_id_column(id_column)
        stored_column, names = self._context.state.label_column, self._context.row_index.names
        if label_column is not None:
            self._set_label_column(LabelColumn(label_column, positive, negative))
        elif stored_column and self._context.has_followed and stored_column.name in names:
            self._set_label_column(stored_column)
        if learner is not None and job_directory:  # last, so that a rejected call stores no learner
            self._context.save_learner(learner)

    def __copy__(self) -> Job:
        """A copy of an in-memory job shares the pool, but has its own labels from then on."""
        job, context = Job.__new__(Job), copy(self._context)
        context.store, context.model_cache = copy(context.store), copy(context.model_cache)
        job._context = context
        return job

    def pick(self, n: int, like: Any = None, *, strategy: str | None = None) -> Array:
        """Choose the next rows to label.

        Parameters
        ----------
        n : int
        like : str, or positions in the pool, optional
            Return the rows that are most similar to this phrase, or to any of these rows. A search can be
            guided by an audit's errors, so it ends the audits, unless its examples are rows outside
            them that were picked or labelled.
        strategy : {"uncertainty", "relevance"}, optional
            "uncertainty" queries the rows that teach the detector most. "relevance" queries the likeliest
            positives, for a review: see `get_review_status`. The job keeps the last one given, and starts
            with "uncertainty".

        Returns
        -------
        (n,) positions in the pool. There are fewer only if all other rows were queried or are duplicates.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> job.pick(40).shape
        (40,)
        """
        n, context = validate_count(n), self._context
        with context.hold_command_lock():
            if not isinstance(like, str | None):
                like = validate_rows(like, context.pool.n_rows, "like").tolist()
            before, rows = context.state, context.propose_rows(n, like, strategy)
            state = apply_strategy(before, strategy).prepare_query(like)
            if state.target_recall and n and like is None and not len(rows):
                context.get_review(state).check_all_answered()
            with context.transaction() as transaction:
                rows = rows[~np.isin(rows, transaction.state.queried)]  # the page may have queried some since
                if len(rows):
                    picked = replace(state, batches=[*state.batches, Batch(rows.tolist())])
                    transaction.state = picked.merge_state(transaction.state)
                elif strategy:
                    transaction.state = apply_strategy(transaction.state, strategy)
            context.change_detector.track_rows(rows)
            if not all(audit.is_review for audit in before.test_audits) and not context.state.test_audits:
                log.warning(RELEASE_WARNING, "The audit may have guided this pick")
            is_new_review = state.target_recall and not before.target_recall
            if is_new_review and (warning := self.get_review_status().cost_warning):
                log.warning("%s", warning)
        if len(rows) < n:
            cause = "queried or duplicates" + (", or do not match" if isinstance(like, str) else "")
            log.warning("Only %d of %d rows were picked: the rest are %s.", len(rows), n, cause)
        return context.pool.to_input_device(rows)

    def learn(
        self, rows: Any, labels: Any, kinds: Any = None, by: str | None = None, *, decide: bool = False
    ) -> Round:
        """Record labels. A new label for a row replaces its old one.

        Parameters
        ----------
        rows : positions in the pool
            Picked, audited or any others. Other rows end the audits if they were evidently chosen because
            the detector gets them wrong. Suspects, flagged rows and random rows do not.
        labels : one for each row
            1 or True is the rare class, 0 or False normal, and None or NaN a skipped row. A Series is aligned
            by its index, unless that is just 0 to n − 1.
        kinds : a name or None for each row, optional
            The subclass of each positive. A subclass with few labels gets a larger sample weight.
        by : str, optional
            The labeller's name. If another named labeller gave a different label, that one stays in effect
            and both are recorded: see `disputes`.
        decide : bool
            Override other labellers' labels, and resolve any dispute over these rows.

        Returns
        -------
        Round
            The counts of labels and positives, and whether more labels would help.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> job.learn([5, 8, 13], [1, 0, None]).labelled
        2
        """
        context = self._context
        with context.hold_command_lock():
            check_not_ids(rows, context.row_index, context.id_column)
            answers = parse_answers(rows, labels, kinds, by, context.pool.n_rows, context.input.index)
            return record_answers(context, answers, decide)

    def import_labels(
        self,
        table: Any,
        label_column: str = "label",
        kind_column: str | None = None,
        *,
        positive: str | None = None,
        negative: str | None = None,
        correct: bool = False,
        skip_unknown: bool = False,
        options: ReadOptions | None = None,
    ) -> Round:
        """Record existing labels, matched by ID, or else by the rows' cells. It imports all or nothing.

        They train the detector, and are never queried. Import them before an audit: see `learn`.

        Parameters
        ----------
        table : data frame, path or SqlSource
        label_column : str
            It holds 1/0, yes/no, true/false or the job's class names. A blank is no label.
        kind_column : str, optional
            The subclass of each positive. By default it is `kind`, if there is one.
        positive, negative : str, optional
            Other words for the classes. With `negative` alone, every other value is a rare subclass.
        correct : bool
            Replace the job's labels where they differ, which is otherwise an error.
        skip_unknown : bool
            Skip the labels of rows that the pool lacks, which are otherwise an error.
        options : ReadOptions, optional

        Returns
        -------
        Round

        Examples
        --------
        >>> import pandas as pd
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(pd.DataFrame(X, pd.RangeIndex(1000, 3000, name="order_id"), ["a", "b"]))
        >>> _ = job.import_labels(pd.DataFrame({"order_id": [1007, 1002], "label": ["yes", "no"]}))
        >>> job.labels
        {7: True, 2: False}
        """
        from gpu_sampling.job.label_exchange import check_conflicts, read_label_table

        context, column = self._context, LabelColumn(label_column, positive, negative)
        with context.hold_command_lock():
            entries = read_label_table(context, table, column, kind_column, options, skip_unknown)
            check_conflicts(context, entries, correct)
            return record_answers(context, entries, correct, is_import=True)

    def export_labels(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write every label with its ID, kind, note, labeller, time, audit marker and cells.

        Parameters
        ----------
        path : path
            A .csv, .tsv, .parquet or .xlsx file, which `import_labels` reads back.
        force : bool
            Replace a file that is not an unedited output.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> _ = job.learn([0, 1], [True, False])
        >>> job.export_labels("labels.csv")
        >>> gs.Job(X[::-1]).import_labels("labels.csv").labelled
        2
        """
        from gpu_sampling.job.label_exchange import write_labels

        with self._context.hold_snapshot():
            self._context.change_detector.check_unchanged()
            write_labels(self._context, path, force=force)

    def export_onnx(self, path: str | os.PathLike[str], *, kinds: bool = False, force: bool = False) -> None:
        """Write the detector as an ONNX model, from raw columns to score, probability, flagged and in_range.

        It has an input for each column, by name, and holds category names and some rows' values. Nothing is
        written unless ONNX Runtime reproduces the detector on rows of the pool. It needs the `onnx` extra.

        Parameters
        ----------
        path : path or URI
        kinds : bool
            Also output `kind` and each kind's probability. Each kind takes about as long as the score.
        force : bool
            Replace a file that is not an unedited output.
        """
        from gpu_sampling.job.onnx_export import export_onnx

        with self._context.hold_snapshot():
            export_onnx(self._context, path, kinds=kinds, force=force)

    def audit(self, n: int, part: int | None = None) -> Array:
        """Draw a stratified test sample, whose labels evaluate the detector and do not train it.

        The sample is allocated for the current threshold and target: see `set_threshold`. During a review,
        an audit of the whole pool is instead a simple random sample of the unread rows.

        Parameters
        ----------
        n : int
        part : int, optional
            Sample only this part of the pool.

        Returns
        -------
        (n,) positions in the pool. Label them in this order, so that any prefix is an unbiased sample.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> _ = job.learn(range(300), y[:300])
        >>> rows = job.audit(100)
        >>> job.learn(rows, y[rows]).audited
        100
        """
        n, context = validate_count(n), self._context
        with context.hold_command_lock():
            context.check_leakage()
            state, rows = context.state, []
            part = context.validate_part(part)
            is_review = state.target_recall is not None and part is None
            pool, queried = context.pool, state.queried
            population = range(pool.n_rows) if part is None else context.parts[part]
            count = min(n, len(population) - sum(row in population for row in queried.tolist()))
            if count:
                evaluator = context.get_evaluator()
                if is_review:
                    audit = context.get_review(state).draw_audit(evaluator, count)
                else:
                    audit = evaluator.draw_audit(count, part)
                rows = audit.rows
            if rows:
                context.commit_state(state.add_audit(audit, context.input.columns, part))
                context.change_detector.track_rows(np.array(rows, np.int64))
            if len(rows) < n:
                log.warning(
                    "Only %d of %d audit rows were drawn: the rest were already queried.", len(rows), n
                )
        return pool.to_input_device(np.array(rows, np.int64))

    def get_review_status(self, target_recall: float | None = None) -> ReviewStatus:
        """Tell whether a review has found enough of the positives, and if not, what to read next.

        It may be called at any time and any number of times, and changes nothing.

        Parameters
        ----------
        target_recall : float, optional
            The fraction of the pool's positives to find. By default it is the job's, at first 0.95.

        Returns
        -------
        ReviewStatus
            `found_count`, the interval `recall`, and `can_stop`. Until that is True, `audit_size` is the size
            of the next audit, or 0 if `pick(n, strategy="relevance")` is the better step.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> while not (status := job.get_review_status(target_recall=0.8)).can_stop:
        ...     n = status.audit_size
        ...     rows = job.audit(n) if n else job.pick(50, strategy="relevance")
        ...     _ = job.learn(rows, y[rows])
        >>> bool(status.found_count >= 0.8 * y.sum()), status.read_count < 1000
        (True, True)
        """
        context = self._context
        with context.hold_snapshot():
            context.change_detector.check_unchanged()
            if target_recall is None:
                target_recall = context.state.target_recall or DEFAULT_TARGET_RECALL
            return context.get_review(context.state).compute_status(validate_target_recall(target_recall))

    def estimate(self, part: int | None = None) -> Estimate:
        """Estimate the number of positives, the precision and the recall from the audits.

        Parameters
        ----------
        part : int, optional
            Estimate for this part of the pool only.

        Returns
        -------
        Estimate
            Its `positives`, `precision` and `recall` have a `value` and a 95% interval, `low` to `high`.
            So do `out_of_sample_precision` and `out_of_sample_recall`, which apply to other tables.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> _ = job.learn(range(300), y[:300])
        >>> rows = job.audit(100)
        >>> _ = job.learn(rows, y[rows])
        >>> positives = job.estimate().positives
        >>> bool(positives.low <= y.sum() <= positives.high)
        True
        """
        with self._hold_evaluator() as evaluator:
            return evaluator.compute_estimate(self._context.validate_part(part))

    def workload(self, rows: Sequence[int] | None = None, part: int | None = None) -> Workload:
        """Estimate the precision and recall of reviewing the top-scoring rows.

        Parameters
        ----------
        rows : list of int, optional
            How many rows to review. By default 10, 20, 30, 50, 100 and so on.
        part : int, optional

        Returns
        -------
        Workload
            One step for each size, and one for the current threshold. Each has `rows`, and the confidence
            intervals `caught`, `precision` and `recall`. It prints as a table.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> for step in (job.pick, job.audit):
        ...     rows = step(100)
        ...     _ = job.learn(rows, y[rows])
        >>> everything = job.workload()[-1]
        >>> everything.rows, everything.recall.low
        (2000, 1.0)
        """
        with self._hold_evaluator() as evaluator:
            sizes = None if rows is None else _validate_counts(rows)
            statistics = evaluator.get_audit_statistics().select_part(self._context.validate_part(part))
            return compute_workload(statistics, sizes)

    def plan_audit(self, labels: Sequence[int] = (100, 300, 1000), part: int | None = None) -> AuditPlan:
        """Forecast the confidence intervals after another audit.

        Parameters
        ----------
        labels : list of int
            The audit sizes to compare.
        part : int, optional

        Returns
        -------
        AuditPlan
            The current intervals, and a forecast for each size. Each has `labels`, `positives`, `precision`
            and `recall`. It prints as a table.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> for step in (job.pick, job.audit):
        ...     rows = step(100)
        ...     _ = job.learn(rows, y[rows])
        >>> now, later = job.plan_audit([300])
        >>> later.positives.high < now.positives.high
        True
        """
        with self._hold_evaluator() as evaluator:
            statistics, part = evaluator.get_audit_statistics(), self._context.validate_part(part)
            return forecast_audits(statistics, _validate_counts(labels), evaluator.target_metric, part)

    def set_threshold(
        self,
        *,
        flags: int | None = None,
        precision: float | None = None,
        recall: float | None = None,
        guaranteed: bool = False,
    ) -> Estimate:
        """Shift the scores so that the rows above 0 meet a target, over the whole pool and its labelled rows.

        The job stores the target, and selects the threshold again after new labels. Later audits are
        allocated for it.

        Parameters
        ----------
        flags : int, optional
        precision, recall : float, optional
            The target; give one. With none, the model's default threshold is restored.
        guaranteed : bool
            Meet a precision or recall with 95% confidence, instead of by its point estimate. If the audits
            are too small for that, InputError gives the number of labels needed, and nothing changes.
            Retraining, a corrected or disputed label or new rows withdraw the guarantee.

        Returns
        -------
        Estimate
            At the new threshold.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> for step in (job.pick, job.audit):
        ...     rows = step(100)
        ...     _ = job.learn(rows, y[rows])
        >>> job.set_threshold(flags=50).flagged
        50
        >>> job.set_threshold(precision=0.8, guaranteed=True).precision.low >= 0.8
        True
        """
        target = ThresholdTarget.from_arguments(flags, precision, recall)
        context = self._context
        with context.hold_command_lock():
            state = context.get_evaluator().apply_target(target, bool(guaranteed))
            estimate = context.model_cache.get_evaluator(state, context.parts).compute_estimate()
            context.commit_state(state)
        return estimate

    def suspects(self, n: int) -> Array:
        """Find the unlabelled rows that score highest.

        Parameters
        ----------
        n : int

        Returns
        -------
        (n,) positions in the pool, highest score first. Duplicates are returned once. Those of a positive
        recur in later calls, and those of a negative come last.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> _ = job.learn(range(300), y[:300])
        >>> int(y[job.suspects(5)].sum())
        5
        """
        with self._hold_evaluator() as evaluator:
            return self._context.pool.to_input_device(evaluator.find_top_rows(validate_count(n)))

    def review_kinds(self) -> KindReview:
        """Summarise the labelled subclasses, and whether new ones still appear.

        Returns
        -------
        KindReview
            Each of its `kinds` has its labels, examples and likely rows. It prints as a table.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> _ = job.learn(range(600), y[:600], kinds=np.where(X[:600, 0] > 0, "high", "low"))
        >>> review = job.review_kinds()
        >>> sorted(kind.name for kind in review.kinds), review.still_turning_up
        (['high', 'low'], False)
        """
        with self._hold_evaluator() as evaluator:
            return evaluator.review_subclasses()

    def add(self, X: Any, *, options: ReadOptions | None = None) -> Addition:
        """Append a table to the pool as its next part. Labels and audits are kept.

        A row with the ID and the features of a pool row is skipped. Without IDs, repeating many is an error.
        Later picks favour regions where the new rows have drifted. A threshold's guarantee is withdrawn.

        Parameters
        ----------
        X : array, data frame, Dask collection, SqlSource, or path or list of paths
            It must have the pool's columns. A job with a directory saves a copy of in-memory data.
        options : ReadOptions, optional
            Overrides of the first part's options, for these files.

        Returns
        -------
        Addition
            The `part`'s number, its `rows`, the count of `skipped` rows, and its drift.

        Examples
        --------
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(X, random_state=0)
        >>> _ = job.learn(range(300), y[:300])
        >>> added = job.add(X[:500] * [1, 10])
        >>> added.part, added.rows, added.columns
        (1, range(2000, 2500), ['1'])
        """
        context = self._context
        with (
            snapshot_database(X, context.directory, is_addition=True) as X,
            context.hold_command_lock(),
            discard_failed_part(context.store, len(context.parts)),
        ):
            config, directory = context.config, context.directory
            evaluator = context.model_cache.get_evaluator(context.state, context.parts)
            detector, parts = evaluator.get_detector(), config.parts
            part, opened, addition, identities, entries = create_part(X, options, detector, context)
            if directory:
                parts = [exclude_files(existing, opened.files, directory.path) for existing in parts]
                directory.restrict_permissions([*context.sources, *opened.files])
            config = replace(config, parts=[*parts, part])
            open_parts = [*context.open_parts, opened]
            open_parts, config, state = add_categories(open_parts, config, context.state)
            state = replace(state, identities=identities)
            context.commit_state(state, config)
            context.set_dataset(open_parts, config)
            context.change_detector.track_rows(context.state.queried)
            if entries:
                log.info(record_answers(context, entries, decide=False, is_import=True))
        if addition.drifted:
            log.warning(
                "Part %d has drifted, in %s.", len(parts), format_list(addition.columns) or "its scores"
            )
        if evaluator.is_guaranteed():
            log.warning("The new rows withdraw the threshold's guarantee. It still follows its target.")
        return addition

    def choose_columns(
        self,
        *,
        features: Sequence[str] | None = None,
        ignore: Sequence[str] | None = None,
        keep: Sequence[str] | None = None,
        entity_columns: Sequence[str] | None = None,
        time_column: str | None = None,
        windows: str | Sequence[str] | None = None,
        embedding_model: str | os.PathLike[str] | None = None,
    ) -> None:
        """Change which columns are features. Every label is kept, and the detector is retrained.

        If the features change, existing audit labels become training labels, so estimates need a new audit.

        Parameters
        ----------
        features : list of column names, optional
            Use only these.
        ignore : list of column names, optional
            Exclude these.
        keep : list of column names, optional
            Use these too. A column named here or in `features` is exempt from the target leakage check.
        entity_columns : list of column names, optional
            The IDs whose earlier events describe a row, such as a customer. They stop being features.
        time_column : str, optional
            Add history features, computed from earlier rows. Without `entity_columns` the table is one
            series. "" removes them.
        windows : str or list of str, optional
            Their durations, such as "1h,1d,30d". By default, or with "", they follow from the event rate.
        embedding_model : str or path, optional
            The name or directory of a sentence-transformers model, whose vectors of the free-text columns
            become features. It needs the `embeddings` extra. "" removes it, and must precede another model.

        Examples
        --------
        >>> import pandas as pd
        >>> X, y = gs.paper_pool(2000)
        >>> job = gs.Job(pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "outcome": y}))
        >>> _ = job.learn(range(300), y[:300])
        >>> job.choose_columns(ignore=["outcome"])
        >>> job.detector.feature_names_in_.tolist()
        ['a', 'b']
        """
        exempt_columns = to_name_tuple(features) + to_name_tuple(keep)
        if conflicts := sorted(set(to_name_tuple(keep)) & set(to_name_tuple(ignore))):
            names = format_list(conflicts)
            raise InputError(f"{names} cannot be in both ", Option("ignore"), " and ", Option("keep"), ".")
        context = self._context
        with context.hold_command_lock():
            before, state = context.config, context.state
            if keep and not features:
                features = (
                    before.columns.selected_names if before.columns else context.pool.source.column_names
                )
            selected = to_name_tuple(features) + to_name_tuple(keep)
            history = HistoryRequest(entity_columns, time_column, windows)
            request = replace(context.request, features=selected, ignore=ignore, history=history)
            request = replace(request, embedding_model=embedding_model)
            open_parts, config = reopen_parts(request, before, context.open_parts, context.directory)
            config = keep_columns(config, exempt_columns)
            changed = config.columns != before.columns
            if changed and state.test_audits:
                log.warning(RELEASE_WARNING, "The features changed")
                state = state.release_audits()
            if config != before:
                context.commit_state(state, config)
            if changed:
                context.set_dataset(open_parts, config)
                if context.directory:
                    delete_stale_history(context.directory.feature_store, open_parts[0].input)

    @property
    def detector(self) -> Detector:
        """The detector, trained on every label outside the audits. It flags nothing until one is positive.

        Raises InputError while a column shows target leakage: see `choose_columns`.
        """
        with self._context.hold_snapshot():
            return self._context.get_evaluator().get_detector()

    @property
    def parts(self) -> list[range]:
        """The rows of each part of the pool."""
        return self._context.store.read_snapshot().config.row_ranges

    @property
    def id_column(self) -> str | None:
        """The column that identifies a row, if there is one."""
        with self._context.hold_snapshot():
            return self._context.id_column or None

    @property
    def labels(self) -> dict[int, bool]:
        """Every label by its row; True is the rare class."""
        return dict(self._context.store.read_snapshot().state.labels)

    @property
    def disputes(self) -> dict[int, dict[str | None, bool]]:
        """Each row on which named labellers disagree, with their labels by name."""
        disputes = self._context.store.read_snapshot().state.disputes.items()
        return {row: {entry.annotator: bool(entry.label) for entry in entries} for row, entries in disputes}

    @property
    def kinds(self) -> dict[str, int]:
        """The number of positive labels in each subclass, most frequent first."""
        return self._context.store.read_snapshot().state.subclass_counts

    @property
    def rounds(self) -> list[Round]:
        """The result of each `learn` that changed a label."""
        return list(self._context.store.read_snapshot().state.rounds)

    @property
    def index(self) -> Any:
        """A pandas frame's index, so that `job.index[rows]` names picked rows; otherwise None."""
        with self._context.hold_snapshot():
            return self._context.input.index

    def describe(self) -> str:
        """Describe the inferred column types and the pool's size. For event data, propose history features.

        Returns
        -------
        A few lines of text.

        Examples
        --------
        >>> gs.Job(gs.paper_pool(2000)[0]).describe()
        '2,000 rows, 2 features'
        """
        return self._context.describe_pool(lambda options: ", ".join(map(str, options)))

    def _set_id_column(self, name: str) -> None:
        context = self._context
        with context.hold_command_lock():
            known = context.state.identities
            if known.is_explicit and known.id_column == name:
                return
            name = check_id_column(name, context.input.table)
            self._exclude_column(name)
            identities = RowIdentities(name, is_explicit=True, former_rows=known.former_rows)
            context.commit_state(replace(context.state, identities=identities))

    def _set_label_column(self, column: LabelColumn) -> None:
        from gpu_sampling.job.label_exchange import read_label_column

        context = self._context
        with context.hold_command_lock():
            if (table := context.input.table) is None:
                raise InputError(Option("label_column"), " needs a table with named columns, not an array.")
            entries = read_label_column(context, table, column)
            self._exclude_column(column.name)
            if column != context.state.label_column:
                context.commit_state(replace(context.state.clear_identities(), label_column=column))
            if entries:
                log.info(record_answers(context, entries, decide=False, is_import=True))

    def _exclude_column(self, name: str) -> None:
        columns = self._context.input.columns
        if columns and find_columns([name], columns.input_names) != [None]:
            self.choose_columns(ignore=[name])

    @contextmanager
    def _hold_evaluator(self) -> Iterator[Evaluator]:
        with self._context.hold_snapshot():
            self._context.change_detector.check_unchanged()
            yield self._context.get_evaluator()


def get_context(job: Job) -> JobContext:
    """The job's internals, for this package's page, sheets, reports and CLI. It is not public API."""
    return job._context


def _validate_counts(counts: Any) -> list[int]:
    return [validate_count(n) for n in (counts if np.iterable(counts) else [counts])]
