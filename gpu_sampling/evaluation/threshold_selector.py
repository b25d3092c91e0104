"""Apply a job's threshold target to a model, and issue or verify its guarantee."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpu_sampling.detector.calibration import LabelledScores
from gpu_sampling.detector.score_bins import BINS_PER_SIDE
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.evaluation import thresholds
from gpu_sampling.evaluation.audit_statistics import AuditStatistics, compute_audit_statistics
from gpu_sampling.evaluation.estimates import Estimate
from gpu_sampling.evaluation.pool_scores import PoolScores
from gpu_sampling.evaluation.score_store import ScoreStore
from gpu_sampling.evaluation.strata import LabelHistory
from gpu_sampling.evaluation.thresholds import ThresholdTarget
from gpu_sampling.training.trained_model import TrainedModel
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.serialization import StateDict

_PROBE_ROWS, _PROBE_TOLERANCE = 16, 1e-4  # a model is identified by its scores of a few rows
_TARGET_TOLERANCE = 0.02  # a point estimate further than this below its target gets a note

_WITHDRAWN = "Its guarantee is withdrawn, since the model, the pool or a label has changed."
_CONTRADICTED = "But later audit labels contradict that, so set it again."
_UNAUDITED = "Without an audit of these rows, that is rough."
_UNREACHABLE = "No threshold seems to reach that, so this is the nearest."
_TIED = "Rows with equal scores stay together."


@dataclass(frozen=True)
class Guarantee:
    """The threshold offset that passed the test, and what identifies the job and the model at that time."""

    offset: float
    counts: list[int]  # pool rows, training labels and corrected labels; audit labels change none of them
    probe_scores: list[float]


@dataclass(frozen=True)
class ThresholdSetting:
    """The stored result of `Job.set_threshold`."""

    target: ThresholdTarget | None = None
    guarantee: Guarantee | None = None

    @classmethod
    def from_dict(cls, record: StateDict | None) -> ThresholdSetting:
        if record is None:
            return cls()
        basis = record.get("basis")
        guarantee = Guarantee(float(record["shift"]), basis["counts"], basis["scores"]) if basis else None
        return cls(ThresholdTarget(record["measure"], record["level"]), guarantee)

    def to_dict(self) -> StateDict | None:
        if self.target is None:
            return None
        record: StateDict = {"measure": self.target.metric, "level": self.target.value}
        if self.guarantee:
            record["shift"] = self.guarantee.offset
            record["basis"] = {"counts": self.guarantee.counts, "scores": self.guarantee.probe_scores}
        return record


class AuditStatisticsCache:
    """One model's audit statistics by threshold offset. Each cache miss scans the stored scores once."""

    def __init__(
        self,
        model: TrainedModel,
        store: ScoreStore,
        parts: Sequence[range],
        load_history: Callable[[], LabelHistory],
    ) -> None:
        self.model, self._store, self._parts, self._load_history = model, store, parts, load_history
        self._by_offset: dict[float, AuditStatistics] = {}

    @cached_property
    def history(self) -> LabelHistory:
        """Deferred, because it reads each audit's model from disk."""
        return self._load_history()

    @cached_property
    def score_store(self) -> ScoreStore:
        """The store, without the scores that neither this model nor an audit needs."""
        designs = (audit.strata for audit in self.history.audits)
        required = [(strata.scorer, self._parts[strata.part_slice]) for strata in designs]
        self._store.retain_scores([(self.model.scorer, self._parts), *required])
        return self._store

    def get_scores(self, offset: float = 0.0) -> PoolScores:
        """The model's scores, lowered by `offset`. It scans the pool unless they are stored."""
        return self.score_store.get_or_compute(_apply_offset(self.model.scorer, offset), self._parts)

    def get_or_scan(self, offset: float = 0.0) -> AuditStatistics:
        """Only the results for offset 0 and for the latest other offset are retained."""
        if offset not in self._by_offset:
            labels, scores = self.model.labels, self.model.get_out_of_fold_scores()
            scorer = _apply_offset(self.model.scorer, offset)
            training = LabelledScores(scores, labels.positive, labels.is_imported)
            statistics = compute_audit_statistics(
                self.score_store, self._parts, scorer, self.history, labels.rows, training, offset
            )
            if offset:
                statistics = replace(statistics, default=self.get_or_scan())
                self._by_offset = {0.0: self.get_or_scan()}
            self._by_offset[offset] = statistics
        return self._by_offset[offset]


class ThresholdSelector:
    """`counts` holds the job's current values of `Guarantee.counts`."""

    def __init__(self, cache: AuditStatisticsCache, setting: ThresholdSetting, counts: list[int]) -> None:
        self._cache, self._model, self._counts = cache, cache.model, counts
        # A stored target is suspended if the last positive label has been corrected.
        self.target = setting.target if self._model.scorer.has_positives else None
        self._guarantee = setting.guarantee

    def is_guaranteed(self) -> bool:
        if self._guarantee is None or self._guarantee.counts != self._counts:
            return False
        return np.allclose(self._guarantee.probe_scores, self._probe_scores, atol=_PROBE_TOLERANCE)

    def get_offset(self) -> float:
        """Return the value subtracted from the model's scores. The first call may scan the pool."""
        return self._offset

    def get_scorer(self) -> Scorer:
        return _apply_offset(self._model.scorer, self.get_offset())

    def create_setting(self, target: ThresholdTarget | None, guaranteed: bool) -> ThresholdSetting:
        """Raises InputError if the model cannot have this target, or the audits cannot guarantee it."""
        if guaranteed and (target is None or target.metric == "flags"):
            precision, recall = Option("precision"), Option("recall")
            raise InputError(Option("guaranteed", True), " needs ", precision, " or ", recall, ".")
        if target and not self._model.scorer.has_positives:
            raise InputError(
                f"The detector has not learnt from a positive, so no threshold gives {target}. "
                "Pick and label more rows."
            )
        if target is None or not guaranteed:
            return ThresholdSetting(target)
        offset = self._find_guaranteed_offset(target)
        return ThresholdSetting(target, Guarantee(offset, self._counts, self._probe_scores))

    def describe_threshold(self, estimate: Estimate) -> str:
        if (target := self.target) is None:
            return ""
        sentences = [f"The threshold is set for {target}."]
        if target.metric == "flags":
            if estimate.flagged != min(target.value, estimate.rows):
                sentences.append(_TIED)
            return " ".join(sentences)
        interval = estimate.precision if target.metric == "precision" else estimate.recall
        if self.is_guaranteed():
            claim = f"The threshold is guaranteed to give {target} on this pool, with 95% confidence."
            return f"{claim} {_CONTRADICTED}" if interval.high < target.value else claim
        if self._guarantee:
            sentences.append(_WITHDRAWN)
        if math.isnan(interval.value):
            sentences.append(_UNAUDITED)
        if interval.value < target.value - _TARGET_TOLERANCE - 1e-9:
            sentences.append(_UNREACHABLE)
        return " ".join(sentences)

    @cached_property
    def _offset(self) -> float:
        if (target := self.target) is None:
            return 0.0
        if self._guarantee and self.is_guaranteed():
            return self._guarantee.offset
        if target.metric == "flags":
            return thresholds.compute_top_k_offset(self._cache.get_scores(), int(target.value))
        statistics = self._cache.get_or_scan()
        threshold_bin = thresholds.estimate_threshold_bin(statistics, target)
        return thresholds.compute_bin_offset(statistics, threshold_bin)

    def _find_guaranteed_offset(self, target: ThresholdTarget) -> float:
        statistics = self._cache.get_or_scan()
        current_bin = BINS_PER_SIDE
        if self.target and self.target.metric == "flags":
            current_bin = statistics.find_threshold_bin(self.target.value)
        if (threshold_bin := thresholds.find_guaranteed_bin(statistics, target, current_bin)) is not None:
            return thresholds.compute_bin_offset(statistics, threshold_bin)
        if len(self._cache.history.audited_rows):
            reason = f"The audit cannot guarantee {target}"
            if self.target not in (None, target) and current_bin == BINS_PER_SIDE:
                reason += " (it selected the current threshold, so the interval there is no proof)"
        else:
            reason = f"A guarantee of {target} needs an audit"
        if (label_count := thresholds.estimate_audit_size(statistics, target)) is None:
            within = " within half of the pool" if target.metric == "recall" else ""
            raise InputError(
                f"{reason}, and no number of further audit labels is likely to be enough: the detector seems "
                f"not to reach it{within}. Train it further, or lower the target."
            )
        raise InputError(
            f"{reason}. About {label_count:,} more audit labels should do. Set ",
            Option(target.metric, target.value),
            " with no guarantee, which aims the next audit at it; label that audit; and ask again.",
        )

    @cached_property
    def _probe_scores(self) -> list[float]:
        model = self._model
        rows = np.append(model.labels.rows[:_PROBE_ROWS], model.statistics.uniform_sample[:_PROBE_ROWS])
        return model.score_rows(rows).tolist()


def _apply_offset(scorer: Scorer, offset: float) -> Scorer:
    return replace(scorer, threshold=scorer.threshold + offset)
