"""The pool statistics in a detector: empirical CDFs and a baseline row. They hold no category or token."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpu_sampling.backends.hashing import hash_rows
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder
from gpu_sampling.utils.serialization import StateDict, read_finite_array

_QUANTILES = np.array([0, 0.01, 0.03, 0.07, 0.15, 0.25, 0.37, 0.5, 0.63, 0.75, 0.85, 0.93, 0.97, 0.99, 1])
N_EDGES = len(_QUANTILES) + 1

_VALUE_RTOL, _SCORE_ATOL = 1e-6, 1e-3  # values within these tolerances may differ only by rounding
_EDGE_TOLERANCE = 0.02  # of the median distance between a column's edges
_MIN_MARGIN, _MAX_MAGNITUDE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float64).max / 4)

_MAX_BASELINE_QUANTILE = 0.9  # rows with higher scores are excluded from the baseline row
_NEIGHBOUR_FRACTION, _MIN_NEIGHBOURS = 0.25, 25  # of the other rows, those that it is computed from
_MIN_MODE_COUNT = 5
_TIMESTAMP_ROWS = 1024


class InputVariable(NamedTuple):
    """An input column, and its outputs in the encoded matrix."""

    name: str
    output_slice: slice
    column: ColumnEncoder | None  # None for a matrix column that is passed through

    @property
    def is_numeric(self) -> bool:
        return self.column is None or self.column.is_scalar


def list_input_variables(columns: TableEncoding | None, width: int) -> list[InputVariable]:
    if columns is None:
        return [InputVariable(str(j), slice(j, j + 1), None) for j in range(width)]
    variables = []
    for column, outputs in columns.iter_output_slices():
        names = column.output_names[: column.n_passthrough_outputs]
        for j, name in enumerate(names, outputs.start):
            variables.append(InputVariable(name, slice(j, j + 1), None))
        if len(names) < column.width:
            encoded = slice(outputs.start + len(names), outputs.stop)
            variables.append(InputVariable(column.name, encoded, column))
    return variables


@dataclass(frozen=True)
class EmpiricalCdf:
    """For each of a matrix's D columns, the number of values at or below each edge."""

    edges: np.ndarray  # (D, N_EDGES)
    cumulative_counts: np.ndarray  # (D, N_EDGES)
    non_missing_counts: np.ndarray  # (D,)
    medians: np.ndarray  # (D,)

    @classmethod
    def from_rows(cls, X: np.ndarray, edges: np.ndarray | None = None, atol: float = 0.0) -> EmpiricalCdf:
        clipped = X.T.astype(np.float64, order="C").clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        columns = [column[: np.searchsorted(column, np.nan)] for column in np.sort(clipped, axis=1)]
        if edges is None:
            edges = np.array([_choose_edges(column, atol) for column in columns])
        counts = [np.searchsorted(column, edges[j], side="right") for j, column in enumerate(columns)]
        medians = [column[len(column) // 2] if len(column) else 0.0 for column in columns]
        return cls(edges, np.array(counts), np.array(list(map(len, columns))), np.array(medians))

    def compute_nearest_cdf(self, X: np.ndarray) -> EmpiricalCdf:
        """Return the CDF of X at these edges, each moved within a small tolerance to agree best with self.

        A tiny shift of a frequent value would otherwise carry all its rows across an edge.
        """
        gaps = [np.diff(np.unique(edges)) for edges in self.edges]
        tolerances = _EDGE_TOLERANCE * np.array([[np.median(gap) if len(gap) else 0] for gap in gaps])
        cdf = EmpiricalCdf.from_rows(X, np.hstack([self.edges - tolerances, self.edges + tolerances]))
        ratios = cdf.non_missing_counts / np.maximum(self.non_missing_counts, 1)
        counts = (self.cumulative_counts * ratios[:, None]).clip(*np.hsplit(cdf.cumulative_counts, 2))
        return replace(cdf, edges=self.edges, cumulative_counts=counts)

    def to_dict(self) -> StateDict:
        return {
            "cuts": self.edges,
            "under": self.cumulative_counts,
            "filled": self.non_missing_counts,
            "medians": self.medians,
        }

    @classmethod
    def from_dict(cls, state: StateDict, width: int) -> EmpiricalCdf:
        edges, counts = (read_finite_array(state, key, (width, N_EDGES)) for key in ("cuts", "under"))
        totals, medians = (read_finite_array(state, key, (width,)) for key in ("filled", "medians"))
        return cls(edges, counts, totals, medians)


@dataclass(frozen=True)
class PoolSummary:
    """Statistics of a uniform sample of the pool."""

    n_rows: int
    values: EmpiricalCdf
    singleton_counts: np.ndarray  # per variable, the rows whose value occurs once
    unseen_counts: np.ndarray  # per variable, the rows of added parts whose category is not in the encoding
    baseline_row: np.ndarray  # encoded; may have missing values
    scores: EmpiricalCdf
    flagged: tuple[int, int]  # (flagged count, row count), of the sample or of the whole pool
    timestamp_rows: np.ndarray | None = None  # the outputs of the timestamp columns, for a few rows

    @classmethod
    def from_sample(
        cls, values: np.ndarray, features: np.ndarray, scores: np.ndarray, columns: TableEncoding | None
    ) -> PoolSummary:
        variables = list_input_variables(columns, values.shape[1])
        singletons = [
            0 if v.is_numeric else np.sum(_count_distinct(values[:, v.output_slice])[1] == 1)
            for v in variables
        ]
        counts = np.array(singletons), count_unseen(values, variables)
        baseline = _compute_baseline_row(values[_select_central_rows(features, scores)], variables)
        cdf, outputs = EmpiricalCdf.from_rows(values), list_timestamp_outputs(variables)
        timestamps = values[:_TIMESTAMP_ROWS, outputs] if outputs else None
        return cls(len(values), cdf, *counts, baseline, *_summarize_scores(scores), timestamps)

    def replace_scores(self, scores: np.ndarray) -> PoolSummary:
        cdf, flagged = _summarize_scores(scores)
        return replace(self, scores=cdf, flagged=flagged)

    def to_dict(self) -> StateDict:
        return {
            "n_rows": self.n_rows,
            "values": self.values.to_dict(),
            "singletons": self.singleton_counts,
            "unseen": self.unseen_counts,
            "typical": self.baseline_row,
            "scores": self.scores.to_dict(),
            "flagged": self.flagged,
            **({} if self.timestamp_rows is None else {"times": self.timestamp_rows}),
        }

    @classmethod
    def from_dict(cls, state: StateDict, columns: TableEncoding | None, width: int) -> PoolSummary:
        flagged_count, row_count = map(int, state["flagged"])
        variables, times = list_input_variables(columns, width), state.get("times")
        n_variables, n_times = len(variables), len(list_timestamp_outputs(variables))
        return cls(
            int(state["n_rows"]),
            EmpiricalCdf.from_dict(state["values"], width),
            read_finite_array(state, "singletons", (n_variables,)),
            read_finite_array(state, "unseen", (n_variables,)),
            np.array(state["typical"], np.float64).reshape(width),
            EmpiricalCdf.from_dict(state["scores"], 1),
            (flagged_count, row_count),
            None if times is None else np.array(times, np.float64).reshape(len(times), n_times),
        )


def list_timestamp_outputs(variables: list[InputVariable]) -> list[int]:
    slices = (v.output_slice for v in variables if v.column and v.column.column_type == "timestamp")
    return [j for outputs in slices for j in range(outputs.start, outputs.stop)]


def count_unseen(values: np.ndarray, variables: list[InputVariable]) -> np.ndarray:
    return np.array(
        [v.column.find_unseen_rows(values[:, v.output_slice]).sum() if v.column else 0 for v in variables]
    )


def _summarize_scores(scores: np.ndarray) -> tuple[EmpiricalCdf, tuple[int, int]]:
    return EmpiricalCdf.from_rows(scores[:, None], atol=_SCORE_ATOL), (int((scores > 0).sum()), len(scores))


def _choose_edges(column: np.ndarray, atol: float) -> np.ndarray:
    """Put edges between and just outside the values of a sorted `column`, so that rounding crosses none."""
    if not len(column):
        return np.zeros(N_EDGES)
    values = column[(_QUANTILES * (len(column) - 1)).astype(np.intp)]
    margins = np.maximum(_VALUE_RTOL * abs(values), max(atol, _MIN_MARGIN))
    successors = column[np.searchsorted(column, values + margins, side="right").clip(max=len(column) - 1)]
    return np.append(values[0] - margins[0], np.maximum((values + successors) / 2, values + margins))


def _select_central_rows(features: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Select the neighbours of the most central low-scoring row. Their medians form a realistic row."""
    rows = np.flatnonzero(scores <= np.quantile(scores, _MAX_BASELINE_QUANTILE))
    features = features[rows]
    centre = features[np.square(features - features.mean(axis=0)).sum(axis=1).argmin()]
    nearest = np.argsort(np.square(features - centre).sum(axis=1), kind="stable")
    return rows[nearest[: max(int(_NEIGHBOUR_FRACTION * len(rows)), _MIN_NEIGHBOURS)]]


def _compute_baseline_row(X: np.ndarray, variables: list[InputVariable]) -> np.ndarray:
    """Take each column's median, or for a non-numeric variable its mode, if that is frequent enough."""
    cdf = EmpiricalCdf.from_rows(X, np.zeros((X.shape[1], 0)))
    baseline = np.where(2 * cdf.non_missing_counts > len(X), cdf.medians, np.nan)
    for outputs in (variable.output_slice for variable in variables if not variable.is_numeric):
        first_rows, counts = _count_distinct(X[:, outputs])
        if counts.max() >= min(_MIN_MODE_COUNT, len(X) / 2):
            baseline[outputs] = X[first_rows[counts.argmax()], outputs]
    return baseline


def _count_distinct(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index and the count of each distinct row."""
    return np.unique(hash_rows(X), return_index=True, return_counts=True)[1:]
