"""The results of one job state: its calibrated detector, estimates, subclasses and top-scoring rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpu_sampling.detector.calibration import Calibration, LabelledScores, fit_calibration
from gpu_sampling.detector.detector import Detector
from gpu_sampling.detector.score_bins import BIN_SCORES, BINS_PER_SIDE
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.detector.subclasses import SubclassModel
from gpu_sampling.detector.summary import PoolSummary
from gpu_sampling.evaluation.audit_design import draw_audit
from gpu_sampling.evaluation.audit_statistics import AuditStatistics
from gpu_sampling.evaluation.estimates import Estimate, compute_estimate
from gpu_sampling.evaluation.pool_scores import PoolScores
from gpu_sampling.evaluation.score_store import ScoreStore
from gpu_sampling.evaluation.strata import Audit
from gpu_sampling.evaluation.threshold_selector import (
    AuditStatisticsCache,
    ThresholdSelector,
    ThresholdSetting,
)
from gpu_sampling.evaluation.thresholds import ThresholdTarget
from gpu_sampling.job.duplicates import find_distinct_top_rows
from gpu_sampling.job.state import JobState
from gpu_sampling.job.stored_learner import make_portable_scorer
from gpu_sampling.job.subclasses import KindReview, review_subclasses
from gpu_sampling.training.trained_model import TrainedModel, build_detector

_MIN_FLAGGED = 20  # rows of the uniform subsample, for it to resolve the ranks near the threshold


def may_be_guaranteed(state: JobState, parts: Sequence[range]) -> bool:
    """The part of `Evaluator.is_guaranteed` that needs no model."""
    guarantee = ThresholdSetting.from_dict(state.threshold).guarantee
    return guarantee is not None and guarantee.counts == _get_guarantee_counts(state, parts)


def _get_guarantee_counts(state: JobState, parts: Sequence[range]) -> list[int]:
    corrections = sum(round_.corrected for round_ in state.rounds) + len(state.disputes)
    return [parts[-1].stop, len(state.get_training_labels()[0]), corrections]


class Evaluator:
    """Each result is computed by the first call that needs it, which may scan the pool."""

    def __init__(
        self,
        model: TrainedModel,
        store: ScoreStore,
        state: JobState,
        parts: Sequence[range],
        get_subclass_model: Callable[[TrainedModel, JobState], SubclassModel | None],
        cache: AuditStatisticsCache | None = None,
    ) -> None:
        self._get_subclass_model = get_subclass_model
        self.model, self._store, self.state, self._parts = model, store, state, parts
        self._cache = cache or AuditStatisticsCache(model, store, parts, lambda: state.history)
        setting = ThresholdSetting.from_dict(state.threshold)
        self._selector = ThresholdSelector(self._cache, setting, _get_guarantee_counts(state, parts))
        self._uncalibrated_detector: Detector | None = None
        self._detector: Detector | None = None
        self._subclass_review: KindReview | None = None

    def replace_state(self, state: JobState) -> Evaluator:
        """An evaluator of the same model, which keeps the results that `state` leaves valid."""
        has_same_labels = replace(state, threshold=self.state.threshold) == self.state
        cache = self._cache if has_same_labels else None
        evaluator = Evaluator(self.model, self._store, state, self._parts, self._get_subclass_model, cache)
        evaluator._uncalibrated_detector = self._uncalibrated_detector
        return evaluator

    @property
    def target_metric(self) -> str:
        """The metric that the next audit should estimate best."""
        return self._selector.target.metric if self._selector.target else "flags"

    def is_guaranteed(self) -> bool:
        return self._selector.is_guaranteed()

    def apply_target(self, target: ThresholdTarget | None, guaranteed: bool) -> JobState:
        """The state with this threshold. Raises InputError if the target cannot be met."""
        return replace(self.state, threshold=self._selector.create_setting(target, guaranteed).to_dict())

    def get_scorer(self) -> Scorer:
        return self._selector.get_scorer()

    def get_scores(self) -> PoolScores:
        return self._cache.get_scores(self._selector.get_offset())

    def get_portable_scorer(self) -> Scorer:
        return make_portable_scorer(self.get_scorer(), self.get_scores(), self.model.statistics)

    def draw_audit(self, n: int, part: int | None) -> Audit:
        state, scorer = self.state, self.get_portable_scorer()
        store, metric = self._cache.score_store, self.target_metric
        return draw_audit(store, self._parts, scorer, state.queried, n, state.seed, part, metric)

    def get_audit_statistics(self) -> AuditStatistics:
        return self._cache.get_or_scan(self._selector.get_offset())

    def get_detector(self) -> Detector:
        if self._uncalibrated_detector is None:
            self._uncalibrated_detector = build_detector(self.model)
        if self._detector is None:
            is_tested = self.model.scorer.has_positives and len(self._cache.history.audited_rows)
            self._detector = replace(
                self._uncalibrated_detector,
                scorer=self.get_scorer(),
                calibration=self._fit_calibration().apply_offset(self._selector.get_offset()),
                target=str(self._selector.target or ""),
                performance=self.compute_estimate().out_of_sample_text if is_tested else "",
                id_column=self.state.identities.id_column or "",
                summary=self._rescore_summary(self._uncalibrated_detector.summary),
                subclasses=self._get_subclass_model(self.model, self.state),
            )
        return self._detector

    def compute_estimate(self, part: int | None = None) -> Estimate:
        history = self._cache.history
        if part is not None:
            history = history.select_rows(self._parts[part])
        result = compute_estimate(self.get_audit_statistics(), history, part)
        if part is not None and len(self._parts) > 1:
            return result  # A target applies to the whole pool.
        description = self._selector.describe_threshold(result)
        return replace(result, threshold=description, guaranteed=self.is_guaranteed())

    def review_subclasses(self) -> KindReview:
        if self._subclass_review is None:
            pool, model = self.model.statistics.pool, self._get_subclass_model(self.model, self.state)
            self._subclass_review = review_subclasses(pool, model, self.get_scores, self.state)
        return self._subclass_review

    def find_top_rows(self, n: int) -> np.ndarray:
        answered_rows = np.array(sorted(self.state.answered_rows), np.int64)
        return find_distinct_top_rows(self.model, self._cache.get_scores(), n, answered_rows)

    def find_flagged_rows(self) -> np.ndarray:
        """Highest score first, including labelled rows and duplicates."""
        scores = self.get_scores()
        rows = np.concatenate([np.zeros(0, np.int64), *scores.iter_rows_above(0)])
        return rows[np.argsort(-scores.take_scores(rows), kind="stable")]

    def _fit_calibration(self) -> Calibration:
        model, history = self.model, self._cache.history
        audit_rows = np.setdiff1d(history.audited_rows, history.disputed_rows).astype(np.int64)
        audit_labels = np.array([self.state.labels[row] for row in audit_rows.tolist()], bool)
        audited = LabelledScores(model.score_rows(audit_rows), audit_labels)
        queried = LabelledScores(
            model.get_out_of_fold_scores(), model.labels.positive, model.labels.is_imported
        )
        if self._needs_exact_counts(model.sample_scores):
            bin_counts = -np.diff(self._cache.get_or_scan().cumulative_rows)
            return Calibration.fit(BIN_SCORES, bin_counts, audited, queried)
        return fit_calibration(model.sample_scores, audited, queried)

    def _rescore_summary(self, summary: PoolSummary | None) -> PoolSummary:
        assert summary is not None
        sample_scores = self.model.sample_scores - self._selector.get_offset()
        summary = summary.replace_scores(sample_scores)
        if not self._needs_exact_counts(sample_scores):
            return summary
        flagged_count = self.get_audit_statistics().aggregate_bins(BINS_PER_SIDE).row_count
        return replace(summary, flagged=(flagged_count, self._parts[-1].stop))

    def _needs_exact_counts(self, sample_scores: np.ndarray) -> bool:
        """Whether the subsample flags too few rows, and an audit justifies a scan of the pool."""
        is_subsample = len(sample_scores) < self._parts[-1].stop
        has_few_flags = np.count_nonzero(sample_scores > 0) < _MIN_FLAGGED
        return bool(is_subsample and has_few_flags and len(self._cache.history.audited_rows))
