"""Decides when a job's candidate set is drawn again.

The set is drawn with the default learner's model of the labels up to one round, the anchor. The anchor moves
to each round in which the labels double, or a positive is the first or lies outside the set.
That depends only on the label log, so a lost cache gives the same set again.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_sampling.job.directory import JobDirectory
from gpu_sampling.job.state import JobState
from gpu_sampling.preprocessing.feature_store import compute_key
from gpu_sampling.query_strategies.candidate_set import CandidateRule
from gpu_sampling.training.train import train_detector
from gpu_sampling.training.trained_model import TrainedModel, TrainingLabels, compute_subclass_weights
from gpu_sampling.utils.serialization import DESERIALIZATION_ERRORS

_ENTRY = "candidates"


class _Anchor(NamedTuple):
    round_number: int
    label_key: str
    rule: CandidateRule
    rows: np.ndarray | None = None  # None until they are drawn


class CandidateCache:
    """`key` identifies the pool, its columns and the device."""

    def __init__(self, directory: JobDirectory | None, key: str) -> None:
        self._directory, self._key = directory, key
        self._anchor: _Anchor | None = None

    def get_or_draw(self, model: TrainedModel, state: JobState) -> np.ndarray:
        """The candidate rows for `model`, which was trained on `state` and has a positive label."""
        history, anchor = _RoundHistory(model, state), self._anchor or self._load_anchor()
        first_round = history.find_last_doubling()
        if not (anchor and anchor.round_number >= first_round and history.is_prefix(anchor)):
            anchor = history.fit_anchor(first_round)
        while (round_number := history.find_outside_round(anchor)) is not None:
            anchor = history.fit_anchor(round_number)
        if (rows := anchor.rows) is None:
            rows = anchor.rule.draw_rows(model.statistics)
            anchor = anchor._replace(rows=rows)
            if directory := self._directory:
                stored = {"anchor": [anchor.round_number, anchor.label_key, anchor.rule.to_dict(), rows]}
                directory.feature_store.save_state(_ENTRY, self._key, stored, directory.sources)
        self._anchor, model.statistics.retained_rows = anchor, rows
        return rows

    def _load_anchor(self) -> _Anchor | None:
        with suppress(*DESERIALIZATION_ERRORS):
            if self._directory and (state := self._directory.feature_store.load_state(_ENTRY, self._key)):
                round_number, label_key, rule, rows = state["anchor"]
                return _Anchor(round_number, label_key, CandidateRule.from_dict(rule), rows)
        return None


class _RoundHistory:
    """A model's training labels, with the round in which each was given."""

    def __init__(self, model: TrainedModel, state: JobState) -> None:
        self._model, self._labels, self._subclass_by_row = model, model.labels, state.subclass_by_row
        entries = state.effective_entries  # those from format 1 have no round
        self._rounds = np.array([entries[row].round or 0 for row in model.labels.rows.tolist()])

    def find_last_doubling(self) -> int:
        """The last round in which the label count reached a power of 2, or the first positive came."""
        doubling_round = np.sort(self._rounds)[2 ** (len(self._rounds).bit_length() - 1) - 1]
        return int(max(doubling_round, self._rounds[self._labels.positive].min()))

    def find_outside_round(self, anchor: _Anchor) -> int | None:
        """The first later round with a positive outside the anchor's set."""
        is_new = self._labels.positive & (self._rounds > anchor.round_number)
        is_outside = anchor.rule.is_outside(self._model.statistics, self._labels.rows[is_new])
        return min(self._rounds[is_new][is_outside].tolist(), default=None)

    def is_prefix(self, anchor: _Anchor) -> bool:
        return anchor.label_key == self._compute_label_key(anchor.round_number)

    def fit_anchor(self, round_number: int) -> _Anchor:
        model, labels = self._model, self._select_labels(round_number)
        if labels != model.labels or model.config.learner is not None:
            model = train_detector(model.statistics, labels, replace(model.config, learner=None))
        rule = CandidateRule.fit(model.statistics, model.scorer.first_stage)
        return _Anchor(round_number, self._compute_label_key(round_number), rule)

    def _select_labels(self, round_number: int) -> TrainingLabels:
        labels = self._labels.select_rows(self._labels.rows[self._rounds <= round_number])
        weights = compute_subclass_weights(labels.rows, labels.positive, self._subclass_by_row)
        return replace(labels, weights=weights)

    def _compute_label_key(self, round_number: int) -> str:
        rounds = self._rounds[self._rounds <= round_number]
        return compute_key(self._select_labels(round_number).to_bytes(), rounds)
