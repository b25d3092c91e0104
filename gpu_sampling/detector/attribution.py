"""Model-agnostic feature attributions.

A column's attribution is the mean of two score differences: replacing the row's value with the baseline
row's, and replacing the baseline row's value with the row's. The first alone misses redundant causes, and the
second alone misses interactions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.detector.drift import format_number
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.detector.summary import list_input_variables
from gpu_sampling.execution import Block
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.preprocessing.column_encoding import TableEncoding

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_COLUMNS, _MAX_TOKENS = 3, 4  # reported per row, and per sparse column
_MAX_CANDIDATES = 48  # columns evaluated per row: those farthest from the baseline row in feature space
_MIN_FRACTION, _MIN_TOKEN_FRACTION = 0.2, 0.25  # of the largest attribution in the row, and in the column
_MIN_ATTRIBUTION = 1e-4  # smaller values may be rounding error
_MIN_SPARSE_SCORE = 0.2  # a sparse column must add this much to the score for its tokens to be reported
_BATCH_VALUES = 1 << 21
_MAX_CELL_LENGTH = 40


class Attribution(NamedTuple):
    column: str
    cell: str | None  # None if the value is not displayable, such as a vector
    description: str

    def __str__(self) -> str:
        name = f"column {self.column}" if self.column.isdecimal() else self.column
        if self.cell is None:
            return f"{name} ({self.description})"
        cell = " ".join(self.cell.split()) or "blank"
        if len(cell) > _MAX_CELL_LENGTH:
            cell = cell[: _MAX_CELL_LENGTH - 3] + "..."
        return f"{name} = {cell} ({self.description})"


def format_attributions(attributions: Sequence[Attribution]) -> str:
    return "; ".join(map(str, attributions)) or "scored as a typical row is"


@dataclass(frozen=True)
class Explainer:
    scorer: Scorer
    columns: TableEncoding | None
    baseline_row: np.ndarray  # encoded

    def explain_rows(
        self, rows: FeatureBatch, cells: pa.Table | None = None, sample: np.ndarray | None = None
    ) -> list[list[Attribution]]:
        """List each row's largest attributions: by value if the row is flagged, otherwise by magnitude.

        `cells` holds the raw values of `rows`, under the encoding's column names. With an encoded `sample`
        of the pool, each description also says how unusual the value is.
        """
        if not len(rows):
            return []
        variables = list_input_variables(self.columns, rows.shape[1])
        attributions, token_descriptions = self.compute_attributions(rows), self._describe_tokens(rows)
        flagged = self.scorer.score_block(Block.from_host(rows)) > 0
        is_signed = flagged & (attributions.max(axis=1) > _MIN_ATTRIBUTION)
        importances = np.where(is_signed[:, None], attributions, abs(attributions))
        top = np.argsort(-importances, axis=1, kind="stable")[:, :_MAX_COLUMNS]
        minimum = np.maximum(_MIN_FRACTION * importances.max(axis=1), _MIN_ATTRIBUTION)
        history = self.columns.history if self.columns else None

        @cache
        def format_cells(name: str) -> list[str | None]:
            from gpu_sampling.io.arrow import cast_to_string

            assert cells is not None
            return cast_to_string(cells.column(name).combine_chunks()).to_pylist()

        def explain_cell(i: int, j: int) -> Attribution:
            name, outputs, column = variable = variables[j]
            value, phrases = rows.dense[i, outputs], [token_descriptions.get((i, name))]
            if column and sample is not None and not phrases[0]:
                phrases.append(column.explain_value(value, sample[:, outputs]))
            contribution = format(attributions[i, j], "+.2f" if abs(attributions[i, j]) >= 0.01 else "+.4f")
            if history and (index := outputs.start - rows.shape[1] + len(history.output_names)) >= 0:
                return Attribution(history.explain_output(index, float(value[0])), None, contribution)
            if variable.is_numeric and not np.isnan(baseline := self.baseline_row[outputs.start]):
                phrases.append(f"usually {format_number(baseline)}")
            phrases.append(contribution)
            if cells is not None and column and column.is_displayable:
                cell: str | None = format_cells(name)[i] or ""
            else:
                cell = f"{value[0]:.6g}".replace("nan", "") if variable.is_numeric else None
            return Attribution(name, cell, ", ".join(filter(None, phrases)))

        return [
            [explain_cell(i, j) for j in top[i] if importances[i, j] >= minimum[i]] for i in range(len(rows))
        ]

    def compute_attributions(self, rows: FeatureBatch) -> np.ndarray:
        """Return (n, variables): the contribution of each input variable to each row's score."""
        slices = [variable.output_slice for variable in list_input_variables(self.columns, rows.shape[1])]
        variable_indices = np.repeat(np.arange(len(slices)), [s.stop - s.start for s in slices])
        batch_size = 1 + _BATCH_VALUES // (min(len(slices), _MAX_CANDIDATES) * rows.shape[1])
        X = rows.dense.astype(np.float64, copy=False)
        batches = np.split(X, range(batch_size, len(X), batch_size))
        attributions = np.vstack([self._attribute_dense(batch, variable_indices) for batch in batches])
        if model := self.scorer.sparse_model:  # which is additive over columns
            for index, outputs in enumerate(rows.projection_columns):
                column_scores = model.score_column(index, rows.sparse[index])
                attributions[:, variable_indices[outputs.start]] += column_scores
        return attributions

    def _attribute_dense(self, X: np.ndarray, variable_indices: np.ndarray) -> np.ndarray:
        """`variable_indices` maps each column of `X` to its input variable."""
        scaling, with_baseline = self.scorer.scaling, np.vstack([X, self.baseline_row])
        features = scaling.transform(with_baseline, cpu)
        attributions = np.zeros((len(X), variable_indices[-1] + 1))
        distances, squared = np.zeros(attributions.shape[::-1]), np.square(features[:-1] - features[-1])
        np.add.at(distances, variable_indices[scaling.source_columns], squared.T)
        farthest = np.argsort(-distances.T, axis=1, kind="stable")[:, :_MAX_CANDIDATES]
        rows, ranks = np.nonzero(np.take_along_axis(distances.T, farthest, axis=1))
        if len(rows):
            candidates = farthest[rows, ranks]
            is_swapped = variable_indices == candidates[:, None]
            scores = self._score_dense(with_baseline)
            ablated = self._score_dense(np.where(is_swapped, self.baseline_row, X[rows]))
            inserted = self._score_dense(np.where(is_swapped, X[rows], self.baseline_row))
            attributions[rows, candidates] = (scores[rows] - ablated + inserted - scores[-1]) / 2
        return attributions

    def _score_dense(self, X: np.ndarray) -> np.ndarray:
        return self.scorer.score_block(Block.from_host(FeatureBatch(X)))

    def _describe_tokens(self, rows: FeatureBatch) -> dict[tuple[int, str], str]:
        """Map (row index, sparse column name) to a phrase with the tokens that raise the score most."""
        model, descriptions = self.scorer.sparse_model, {}
        if model is None or self.columns is None:
            return {}
        for index, (outputs, features) in enumerate(zip(rows.projection_columns, rows.sparse, strict=True)):
            name = self.columns.output_sources[outputs.start]
            for row in np.flatnonzero(model.score_column(index, features) >= _MIN_SPARSE_SCORE).tolist():
                tokens, token_features = features.tokenize_row(row)
                scores = model.compute_row_sums(index, token_features)[0]
                top = np.argsort(-scores, kind="stable")[:_MAX_TOKENS]
                minimum = max(0, _MIN_TOKEN_FRACTION * scores.max(initial=0))
                if quoted := [tokens[j] for j in top if scores[j] > minimum]:
                    descriptions[row, name] = "has " + ", ".join(quoted)
        return descriptions
