"""Drift detection: two-sample tests of new rows against a detector's pool. See docs/method/drift.md.

Every test compares a proportion of rows: below an edge, missing, with an unseen category, or flagged.
A proportion has drifted if the difference is statistically significant and its effect size is large enough.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import truediv
from typing import NamedTuple

import numpy as np

from gpu_sampling.backends.array_utils import take_rows
from gpu_sampling.backends.types import Array
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.detector.summary import (
    N_EDGES,
    EmpiricalCdf,
    PoolSummary,
    count_unseen,
    list_input_variables,
    list_timestamp_outputs,
)
from gpu_sampling.execution import Block, Pool
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.inputs import InputData
from gpu_sampling.utils.formatting import join_items
from gpu_sampling.utils.randomness import subsample_rows

# Significance levels: for all columns together, for the scores, and for the flagged fraction.
_COLUMNS_ALPHA, _SCORES_ALPHA, _FLAGS_ALPHA = 0.05, 0.02, 0.02

_MIN_EFFECT_SIZE = 0.15  # Cohen's h, as from 50% to 57%, or from 1% to 3%
# For history features and their scores, which differ in the pool's first rows because their history is short.
_MIN_HISTORY_EFFECT_SIZE = 0.8
_MIN_FLAGGED_RATIO = 1.5  # a ratio, because the flagged fraction matters however small it is

# A larger sample of new rows would add little power, since the pool's sample has 8,192 rows.
_MAX_ROWS, _MIN_ROWS, _MAX_VALUES = 1 << 15, 1 << 10, 1 << 21
_MAX_DESCRIBED_COLUMNS, _MAX_LISTED_COLUMNS = 8, 30


@dataclass(frozen=True)
class Drift:
    """How new rows differ from a detector's pool. It prints as a few sentences.

    Attributes
    ----------
    changes : dict
        A description of each drifted column, by name, in descending order of effect size.
    scores_moved, flags_moved : bool
        Whether the score distribution drifted, and whether the flagged fraction did.
    flagged_share, pool_flagged_share : float
        The flagged fraction of the new rows, and of the pool.
    """

    changes: dict[str, str]
    scores_moved: bool
    flags_moved: bool
    flagged_share: float
    pool_flagged_share: float

    @property
    def drifted(self) -> bool:
        return bool(self.changes) or self.scores_moved or self.flags_moved

    @property
    def columns(self) -> list[str]:
        """The names of the drifted columns. An array's columns are named "0", "1" and so on."""
        return list(self.changes)

    @property
    def findings(self) -> list[str]:
        lines = [f"Column {name!r}: {self.changes[name]}." for name in self.columns[:_MAX_DESCRIBED_COLUMNS]]
        if others := self.columns[_MAX_DESCRIBED_COLUMNS:]:
            lines.append(f"These moved too: {join_items(list(map(repr, others)), _MAX_LISTED_COLUMNS)}.")
        if self.scores_moved:
            lines.append("The scores are spread differently.")
        if self.flags_moved:
            lines.append(f"{_format_change('are flagged', self.pool_flagged_share, self.flagged_share)}.")
        return lines

    def __str__(self) -> str:
        if not self.drifted:
            return "No drift: the columns, the scores and the flagged share are like the pool's."
        return "\n  ".join(["Drift: these rows differ from the detector's pool.", *self.findings])


class DriftSample(NamedTuple):
    """The sampled rows of one or more consecutive blocks."""

    values: np.ndarray
    scores: np.ndarray
    flagged_count: int  # over all rows of the blocks, sampled or not

    @classmethod
    def from_samples(cls, samples: Sequence[DriftSample]) -> DriftSample:
        values, scores, flagged_counts = zip(*samples, strict=True)
        return cls(np.concatenate(values), np.concatenate(scores), sum(flagged_counts))


class DriftTest:
    """Runs within a scoring scan of `pool`. It keeps a bounded uniform sample, and counts every flag."""

    def __init__(self, summary: PoolSummary, columns: TableEncoding | None, pool: Pool) -> None:
        self._summary, self._variables = summary, list_input_variables(columns, pool.n_columns)
        self._history = columns.history.features if columns and columns.history else ()
        size = min(_MAX_ROWS, max(_MIN_ROWS, _MAX_VALUES // pool.n_columns))
        self._n_rows, self._rows = pool.n_rows, subsample_rows(pool.n_rows, size, 0, "drift")

    def sample_block(self, block: Block, scores: Array) -> DriftSample:
        to_host, rows = block.backend.to_host, block.to_local_rows(self._rows)
        flagged_count = len(block.backend.filter_scores(scores, None, 0.0)[0])
        return DriftSample(to_host(block.take_values(rows)), to_host(take_rows(scores, rows)), flagged_count)

    def compute_drift(self, sample: DriftSample, data: InputData, scorer: Scorer) -> Drift:
        """A difference that an incomplete day or week explains, as in a short table, is not drift."""
        values, scores, flagged_count = sample
        moved = self._test_scores(scores, flagged_count)
        changes = list(self._iter_changes(values, np.zeros(values.shape[1])))
        if (outputs := list_timestamp_outputs(self._variables)) and (changes or moved.any()):
            biases = self._compute_cycle_biases(data)
            changes = list(self._iter_changes(values, biases))
            if moved.any() and (times := self._summary.timestamp_rows) is not None:
                X = values.copy()  # the same rows, at the pool's times
                X[:, outputs] = np.resize(times, (len(X), len(outputs)))
                X = np.where(biases > _MIN_EFFECT_SIZE, X, values)
                rescored = scores + scorer.score_on_host(FeatureBatch(X))
                rescored -= scorer.score_on_host(FeatureBatch(values))  # `scores` include sparse features
                count = flagged_count + (np.mean(rescored > 0) - np.mean(scores > 0)) * self._n_rows
                moved &= self._test_scores(rescored, np.clip(count, 0, self._n_rows))
        ranked = {name: text for _, name, text in sorted(changes, key=lambda change: -change[0])}
        fractions = flagged_count / self._n_rows, truediv(*self._summary.flagged)
        return Drift(ranked, bool(moved[0]), bool(moved[1]), *fractions)

    def _test_scores(self, scores: np.ndarray, flagged_count: float) -> np.ndarray:
        """Return whether the score distribution drifted, and whether the flagged fraction did."""
        old = self._summary.scores
        below = _ProportionTest.from_cdfs(old, old.compute_nearest_cdf(scores[:, None]))
        flags = _ProportionTest(*self._summary.flagged, flagged_count, self._n_rows)
        smaller, larger = sorted([flags.old, flags.new])
        flags_moved = larger > _MIN_FLAGGED_RATIO * smaller and flags.is_significant(_FLAGS_ALPHA)
        effect_size = below.compute_effect_sizes(_SCORES_ALPHA / N_EDGES).max()
        min_effect_size = _MIN_HISTORY_EFFECT_SIZE if self._history else 0
        return np.array([effect_size > min_effect_size, flags_moved], bool)

    def _iter_changes(self, values: np.ndarray, biases: np.ndarray) -> Iterator[tuple[float, str, str]]:
        """Yield the effect size, name and description of each drifted column."""
        summary, old_total, new_total = self._summary, self._summary.n_rows, len(values)
        old, new = summary.values, summary.values.compute_nearest_cdf(values)
        below = _ProportionTest.from_cdfs(old, new)
        old_missing, new_missing = old_total - old.non_missing_counts, new_total - new.non_missing_counts
        missing = _ProportionTest(old_missing, old_total, new_missing, new_total)
        # Good-Turing estimate: the expected rate of unseen categories is the rate of singletons in the pool.
        expected = np.minimum(summary.singleton_counts + summary.unseen_counts, old_total)
        unseen = _ProportionTest(expected, old_total, count_unseen(values, self._variables), new_total)
        alpha = _COLUMNS_ALPHA / (values.shape[1] * (N_EDGES + 1))
        edge_effects, missing_effects = below.compute_effect_sizes(alpha), missing.compute_effect_sizes(alpha)
        # `biases` explain no row beyond the pool's range, such as a first Saturday.
        edge_effects *= abs(below.new - below.old) > biases[:, None] * ((below.old > 0) & (below.old < 1))
        unseen_effects = np.where(unseen.new > unseen.old, unseen.compute_effect_sizes(alpha), 0)
        for index, (name, outputs, _) in enumerate(self._variables):
            missing_effect, edge_effect = missing_effects[outputs].max(), edge_effects[outputs].max()
            offset = outputs.start - values.shape[1]
            is_history = offset >= -len(self._history)
            if is_history and (edge_effect < _MIN_HISTORY_EFFECT_SIZE or self._history[offset].is_cumulative):
                edge_effect = 0
            if unseen_effects[index]:
                text = f"{_format_percent(unseen.new[index])} of rows have a value that the pool did not"
            elif missing_effect > edge_effect:
                j = outputs.start + missing_effects[outputs].argmax()
                text = _format_change("are blank", missing.old[j], missing.new[j])
            elif edge_effect:
                j, k = divmod(outputs.start * N_EDGES + int(edge_effects[outputs].argmax()), N_EDGES)
                if is_history:
                    text = _describe_rank_shift(below.old[j, k], below.new[j, k])
                elif self._variables[index].is_numeric:
                    text = _describe_numeric_shift(old.edges[j, k], below.old[j, k], below.new[j, k])
                    old_median, new_median = format_number(old.medians[j]), format_number(new.medians[j])
                    if old_median != new_median:
                        text += f"; the median went from {old_median} to {new_median}"
                else:
                    text = self._describe_encoded_shift(index, j, below.old[j, k], below.new[j, k])
            else:
                continue
            yield max(unseen_effects[index], missing_effect, edge_effect), name, text

    def _compute_cycle_biases(self, data: InputData) -> np.ndarray:
        """Encoded rows have no dates, so this reads a sample of cells, which may cost a scan."""
        cells = data.take_input_cells(subsample_rows(self._n_rows, _MIN_ROWS, 0, "drift"))
        assert cells is not None and data.table is not None and data.columns is not None
        cell_format = data.table.fragments[0].cell_format
        inputs = ((column, cells[column.name].combine_chunks()) for column in data.columns.features)
        return np.concatenate([column.compute_cycle_biases(array, cell_format) for column, array in inputs])

    def _describe_encoded_shift(self, variable_index: int, output_index: int, old: float, new: float) -> str:
        """`old` and `new` are the fractions of rows at or below one edge of the output."""
        name, outputs, column = self._variables[variable_index]
        assert column is not None
        output_name = column.output_names[output_index - outputs.stop]
        if output_name.startswith(f"{name}="):
            return _format_change(f"are {output_name.removeprefix(f'{name}=')!r}", 1 - old, 1 - new)
        if column.column_type == "timestamp":
            component = output_name.removeprefix(f"{name} (")[:-1].removesuffix(", cos").removesuffix(", sin")
            return f"the rows are spread differently by {component}"
        if old >= 0.5:
            old, new = 1 - old, 1 - new
        subject = "some values" if column.needs_category_counts else "values of a sort"
        old_text, new_text = _format_percent(old), _format_percent(new)
        return f"{subject} that {old_text} of the pool's rows had are now in {new_text}"


class _ProportionTest:
    """Compares proportions in the pool's sample (`old`) and in the new sample (`new`), elementwise."""

    def __init__(self, old_count: Array, old_total: Array, new_count: Array, new_total: Array) -> None:
        self._old_total, self._new_total = old_total, new_total
        self.old, self.new = old_count / np.maximum(old_total, 1), new_count / np.maximum(new_total, 1)
        self._pooled = (old_count + new_count) / np.maximum(old_total + new_total, 1)

    @classmethod
    def from_cdfs(cls, old: EmpiricalCdf, new: EmpiricalCdf) -> _ProportionTest:
        old_totals, new_totals = old.non_missing_counts[:, None], new.non_missing_counts[:, None]
        return cls(old.cumulative_counts, old_totals, new.cumulative_counts, new_totals)

    def is_significant(self, alpha: float) -> Array:
        """Test whether the likelihood ratio against equal proportions exceeds 1 / `alpha`."""
        old_term = self._old_total * _compute_bernoulli_kl(self.old, self._pooled)
        return old_term + self._new_total * _compute_bernoulli_kl(self.new, self._pooled) > -math.log(alpha)

    def compute_effect_sizes(self, alpha: float) -> np.ndarray:
        """Return Cohen's h for the proportions that drifted, and 0 for the others."""
        sizes = 2 * abs(np.arcsin(np.sqrt(self.new)) - np.arcsin(np.sqrt(self.old)))
        return np.where((sizes > _MIN_EFFECT_SIZE) & self.is_significant(alpha), sizes, 0)


def _compute_bernoulli_kl(p: Array, q: Array) -> Array:
    tiny = np.finfo(np.float64).tiny
    return sum(a * (np.log(a + tiny) - np.log(b + tiny)) for a, b in ((p, q), (1 - p, 1 - q)))


def _describe_numeric_shift(edge: float, old: float, new: float) -> str:
    if new > old:
        return _format_change(f"are under {format_number(edge)}", old, new)
    return _format_change(f"are over {format_number(edge)}", 1 - old, 1 - new)


def _describe_rank_shift(old: float, new: float) -> str:
    """For a feature whose values are not in the table's units."""
    side, old, new = ("low", old, new) if new > old else ("high", 1 - old, 1 - new)
    return _format_change(f"have a {side} value", old, new)


def format_number(value: float) -> str:
    """Format to about four significant digits, with no exponent for magnitudes from 1,000 to 1e15."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value if abs(value) > 1e-37 else 0:.4g}"


def _format_change(predicate: str, old: float, new: float) -> str:
    return f"{_format_percent(new)} of rows {predicate}, against {_format_percent(old)} in the pool"


def _format_percent(fraction: float) -> str:
    digits = 2 if fraction < 0.99 else 3
    return np.format_float_positional(100 * fraction, digits, fractional=False, trim="-") + "%"
