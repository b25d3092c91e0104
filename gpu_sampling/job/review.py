"""A review to a recall target: its evidence, its next step and its queries. See docs/method/review.md."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpu_sampling.evaluation.audit_design import rank_within_groups
from gpu_sampling.evaluation.estimates import Interval
from gpu_sampling.evaluation.recall_bound import SequentialSample, count_failing_misses
from gpu_sampling.evaluation.review_plan import MIN_NEGATIVE_RUN, ReviewPlan, plan_review
from gpu_sampling.evaluation.review_status import ReviewStatus, ReviewStep
from gpu_sampling.evaluation.strata import Audit, Strata
from gpu_sampling.job.equal_rows import EqualRows
from gpu_sampling.job.evaluator import Evaluator
from gpu_sampling.job.state import JobState
from gpu_sampling.query_strategies.relevance import query_relevant_rows, select_distinct_rows
from gpu_sampling.sampling.draw import draw_two_stage_sample
from gpu_sampling.sampling.methods import SingleCellGrid
from gpu_sampling.training.trained_model import TrainedModel
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.formatting import format_count, join_items
from gpu_sampling.utils.randomness import make_stream

DEFAULT_TARGET_RECALL = 0.95
STRATEGIES = ("uncertainty", "relevance")

_MAX_RANKED_ROWS = 1 << 17  # stored with each audit

# A round also explores if the last `_YIELD_WINDOW` picked rows had a smaller fraction of positives. It gives
# that `_EXPLORATION_ROWS` / (negatives picked) of its rows, and at most half.
_YIELD_WINDOW, _MIN_YIELD, _EXPLORATION_ROWS = 50, 0.2, 100


def validate_target_recall(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        message = f" must be above 0 and at most 1, such as 0.95 for 95%; got {value!r}."
        raise InputError(Option("target_recall"), message)
    return float(value)


def apply_strategy(state: JobState, strategy: Any) -> JobState:
    """Start or end the review. None keeps the job's strategy."""
    if strategy is None:
        return state
    if strategy not in STRATEGIES:
        raise InputError(Option("strategy"), f" must be 'uncertainty' or 'relevance'; got {strategy!r}.")
    target_recall = (state.target_recall or DEFAULT_TARGET_RECALL) if strategy == "relevance" else None
    return replace(state, target_recall=target_recall)


class _Evidence(NamedTuple):
    sample: SequentialSample
    pending_count: int  # the draws after the last labelled one
    blocking_rows: list[np.ndarray]  # for each hit that reading can remove, the rows to read; shortest first


class Review:
    """The review of one job state. A row is read once it has a label, or a row equal to it has."""

    def __init__(self, state: JobState, equal_rows: EqualRows, row_count: int) -> None:
        self._state, self.equal_rows, self._row_count = state, equal_rows, row_count
        self._rows = np.fromiter(state.labels, np.int64, len(state.labels))  # in labelling order
        self._is_positive = np.fromiter(state.labels.values(), bool, len(self._rows))
        self._read_rows, self.excluded_rows = map(equal_rows.add_copies, (self._rows, state.queried))
        self._unanswered_rows = np.setdiff1d(self.excluded_rows, self._read_rows, assume_unique=True)
        self.found_rows = equal_rows.add_copies(self._rows[self._is_positive])

    def compute_status(self, target_recall: float) -> ReviewStatus:
        found_count, unread_count = len(self.found_rows), self._row_count - len(self._read_rows)
        miss_count = count_failing_misses(found_count, target_recall)
        max_misses = self._evidence.sample.bound_misses(unread_count)
        step: ReviewStep = "stop"
        plan = ReviewPlan(0, 0)
        if max_misses >= miss_count:
            step, plan = self._plan_step(miss_count)
        return ReviewStatus(
            target_recall=target_recall,
            found_count=found_count,
            found_rows=self.found_rows,
            read_count=len(self._rows),
            row_count=self._row_count,
            recall=self._estimate_recall(max_misses),
            can_stop=max_misses < miss_count,
            next_step=step,
            audit_size=plan.audit_size,
            expected_reads=plan.expected_reads,
            unanswered_count=self._count_unanswered(),
        )

    def compute_curve(self) -> np.ndarray:
        """The number of positives found after each row read, in labelling order."""
        is_first = rank_within_groups(self.equal_rows.get_first_rows(self._rows)) == 0
        counts = self.equal_rows.count_rows(self._rows) * (is_first & self._is_positive)
        return counts.cumsum()

    def query_rows(
        self, model: TrainedModel, n: int, explore: Callable[[np.ndarray, int], np.ndarray]
    ) -> np.ndarray:
        """Select `n` rows. `explore` is the default strategy, given the queried rows and a count."""
        rows, drop_copies = np.zeros(0, np.int64), self.equal_rows.drop_copies
        explored_count, recent_labels = 0, self._picked_labels[-_YIELD_WINDOW:]
        if not model.labels.positive.any():
            explored_count = n
        elif not self._picked_labels[-MIN_NEGATIVE_RUN:].any() and self._evidence.blocking_rows:
            rows = drop_copies(np.setdiff1d(self._evidence.blocking_rows[0], self.excluded_rows, True))[:n]
        elif recent_labels.sum() < _MIN_YIELD * len(recent_labels):
            explored_count = round(n * min(0.5, _EXPLORATION_ROWS / (~self._picked_labels).sum()))

        def add_copies(rows: np.ndarray) -> np.ndarray:
            return self.equal_rows.add_copies(np.append(self._state.queried, rows))

        def fill_rows(rows: np.ndarray, total: int) -> np.ndarray:
            return np.append(
                rows, query_relevant_rows(model, add_copies(rows), drop_copies, total - len(rows))
            )

        rows = fill_rows(rows, n - explored_count)
        if explored_count:
            explored = explore(np.append(self._state.queried, rows), explored_count)
            rows = np.append(rows, drop_copies(explored[~np.isin(explored, add_copies(rows))]))
        return fill_rows(rows, n)

    def check_all_answered(self) -> None:
        """Call when no row is left to query, so that a loop that waits for `can_stop` ends."""
        if rows := list(map(str, self._unanswered_rows)):
            raise InputError(
                f"No row is left to pick. To finish the review, label the {format_count(len(rows), 'row')} "
                f"with no label: {join_items(rows)}."
            )

    def draw_audit(self, evaluator: Evaluator, n: int) -> Audit:
        """Draw at most `n` unread rows uniformly, and record the ranking that precedes the draw.

        Successive audits continue one random order, so the rows that a shortened audit returned come first.
        """
        state, equal_rows, excluded = self._state, self.equal_rows, self.excluded_rows
        scores = evaluator.get_scores()
        stream = make_stream(state.seed, f"review {self._row_count} {len(state.identities.former_rows)}")

        def draw_rows(count: int) -> np.ndarray:
            return draw_two_stage_sample(scores.pool, SingleCellGrid(), count, stream, excluded).rows

        rows = select_distinct_rows(draw_rows, equal_rows.drop_copies, n)
        sizes = equal_rows.count_rows(rows)
        design = {
            "population": equal_rows.population_key,
            "sizes": self._row_count - len(excluded) - (sizes.cumsum() - sizes),
            "unanswered": self._unanswered_rows,
            "ranking": equal_rows.drop_copies(scores.find_top_rows(_MAX_RANKED_ROWS, excluded)),
            "skips_copies": bool(len(equal_rows.rows)),
        }
        strata = Strata(evaluator.get_portable_scorer(), np.zeros(0, np.int64))
        return Audit(rows.tolist(), strata, state.queried.tolist(), scores.compute_mean(), design)

    @cached_property
    def _evidence(self) -> _Evidence:
        """A drawn positive stops being a hit once every row that its audit ranked higher is read."""
        negative_rows = np.setdiff1d(self._read_rows, self.found_rows, assume_unique=True)
        draws, blocking_rows = [np.zeros((4, 0), np.int64)], []
        for batch, design in self._state.iter_designs(b for b in self._state.audits if b.is_review):
            record, rows = design["review"], np.array(batch.rows, np.int64)
            if record["population"] != self.equal_rows.population_key:
                continue
            ranking, is_hit = record["ranking"], ~np.isin(rows, negative_rows)
            is_unread = ~np.isin(ranking, self._read_rows)
            unread_rows, depths = ranking[is_unread], is_unread.cumsum()
            max_depth = np.flatnonzero(np.isin(unread_rows, self._skipped_rows)).min(initial=len(ranking))
            for rank in np.flatnonzero(np.isin(ranking, rows[is_hit]) & ~is_unread):
                if not depths[rank]:
                    is_hit[rows == ranking[rank]] = False
                elif depths[rank] <= max_depth:
                    blocking_rows.append(unread_rows[: depths[rank]])
            is_read = np.isin(rows, self._read_rows)
            # A skipped row cannot be drawn again. Those after the last label are pending, and are all hits.
            is_skipped = ~is_read & (np.arange(len(rows)) < len(np.trim_zeros(is_read, "b")))
            skipped_counts = is_skipped * self.equal_rows.count_rows(rows)
            earlier_count = (~np.isin(record["unanswered"], self._read_rows)).sum()
            outside_counts = earlier_count + skipped_counts.cumsum() - skipped_counts
            draws.append(np.array([record["sizes"][: len(rows)], outside_counts, is_hit, is_read]))
        populations, outside_counts, hits, reads = np.hstack(draws)
        sample = SequentialSample(populations, outside_counts, hits > 0)
        return _Evidence(sample, len(reads) - len(np.trim_zeros(reads, "b")), sorted(blocking_rows, key=len))

    def _plan_step(self, miss_count: int) -> tuple[ReviewStep, ReviewPlan]:
        """The forecast assumes that an audit's pending rows are negative, and skipped rows positive."""
        sample, pending_count, blocking_rows = self._evidence
        is_hit = sample.is_hit & (np.arange(len(sample.is_hit)) < len(sample.is_hit) - pending_count)
        unqueried_count = self._row_count - len(self.excluded_rows)
        if not unqueried_count:
            step: ReviewStep = "learn" if self._count_unanswered() else "pick"
            return step, ReviewPlan(0, len(self._unanswered_rows))
        pending_rows = np.array(self._state.pending_audit_rows, np.int64)[::-1][:pending_count]
        miss_count -= len(np.setdiff1d(self._skipped_rows, self.equal_rows.add_copies(pending_rows), True))
        audit_size, expected_reads = plan_review(
            replace(sample, is_hit=is_hit),
            max(miss_count, 1),
            unqueried_count - self.equal_rows.count_copies(self.excluded_rows),
            list(map(len, blocking_rows)),
            self._picked_labels,
        )
        if self._state.target_recall is None or not len(self.found_rows):
            audit_size = 0  # outside a review, an audit would be stratified
        if pending_count or (audit_size and miss_count < 1):
            return "learn", ReviewPlan(audit_size if miss_count > 0 else 0, expected_reads + pending_count)
        return "audit" if audit_size else "pick", ReviewPlan(audit_size, expected_reads)

    def _estimate_recall(self, max_misses: int) -> Interval:
        found_count, (sample, pending_count, _) = len(self.found_rows), self._evidence
        if not found_count:
            return Interval(math.nan, 0.0, 1.0)
        sample = sample.select_prefix(len(sample.is_hit) - pending_count)
        misses = math.nan if max_misses else 0.0
        if sample.exposure:
            misses = min(int(sample.is_hit.sum()) / sample.exposure, max_misses)
        return Interval(found_count / (found_count + misses), found_count / (found_count + max_misses), 1.0)

    def _count_unanswered(self) -> int:
        return len(self.equal_rows.drop_copies(self._skipped_rows))

    @cached_property
    def _skipped_rows(self) -> np.ndarray:
        """The unanswered rows, but for those on the labelling page, which are about to be answered."""
        state, rows = self._state, self._unanswered_rows
        page_rows = {row for batch in state.batches if batch.is_interactive for row in batch.rows}
        displayed_rows = np.array(list(page_rows - state.answered_rows), np.int64)
        return np.setdiff1d(rows, self.equal_rows.add_copies(displayed_rows), assume_unique=True)

    @cached_property
    def _picked_labels(self) -> np.ndarray:
        """Whether each picked row is positive, in labelling order. An audit's positives are included."""
        picked = [row for batch in self._state.batches if not batch.audit for row in batch.rows]
        return self._is_positive[self._is_positive | np.isin(self._rows, picked)]
