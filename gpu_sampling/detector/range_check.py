"""`Detector.in_range`: the density, and the checks that a density cannot make. See docs/method/drift.md."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from gpu_sampling.backends.array_utils import has_nan
from gpu_sampling.backends.types import Array
from gpu_sampling.detector.out_of_distribution import OOD_FRACTION, OutOfDistributionDetector
from gpu_sampling.detector.scorer import Scorer
from gpu_sampling.detector.summary import PoolSummary, list_input_variables
from gpu_sampling.execution import Block
from gpu_sampling.preprocessing.column_encoding import TableEncoding

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor


@dataclass(frozen=True, eq=False)
class RangeCheck:
    scorer: Scorer
    ood_detector: OutOfDistributionDetector
    columns: TableEncoding | None
    summary: PoolSummary | None

    def compute_in_range(self, block: Block) -> Array:
        values, backend, scaling = block.values, block.backend, self.scorer.scaling
        in_range = self.ood_detector.is_in_distribution(scaling.transform(values, backend), backend)
        if self.summary and (levels := self.ood_detector.level_columns):
            # These may be within one span of the pool's range.
            low, high = backend.xp.asarray(self.summary.values.edges[levels][:, [0, -1]].T)
            X = values[:, backend.xp.asarray(levels)]
            in_range &= ~((2 * low - high > X) | (2 * high - low < X)).any(axis=1)
        if has_nan(values):
            is_missing = backend.xp.isnan(values)
            # In a column with no missing values in the pool, median imputation hides them from the density.
            is_missing[:, backend.xp.asarray(scaling.parameters.missing_columns)] = False
            in_range &= ~is_missing.any(axis=1)
        if self.columns is not None and self.columns.indicator_mask.any():
            in_range &= ~self.columns.find_unseen_rows(values, self._columns_with_added_categories)
        return in_range

    def build_onnx(self, values: Tensor) -> Tensor:
        """Add `compute_in_range` to an ONNX graph."""
        scaling, width = self.scorer.scaling, self.scorer.n_columns
        is_outside = np.isnan(values) & ~np.isin(np.arange(width), scaling.parameters.missing_columns)
        if self.summary and (levels := self.ood_detector.level_columns):
            low, high = self.summary.values.edges[levels][:, [0, -1]].T
            X = values.take_columns(levels)
            is_outside = is_outside.append_columns(2 * low - high > X, 2 * high - low < X)
        # A row has an unseen category if no output of that column is 1.
        memberships = [
            np.isin(np.arange(width), range(width)[outputs])
            for column, outputs in (self.columns.iter_output_slices() if self.columns else ())
            if column.name not in self._columns_with_added_categories
            and column.find_unseen_rows(np.zeros((1, column.width)))[0]
        ]
        if memberships:
            counts = (values == 1).astype(np.float32) @ np.transpose(memberships)
            is_outside = is_outside.append_columns(counts < 1)
        return self.ood_detector.build_onnx(scaling.build_onnx(values)) & (is_outside.count_true() < 1)

    @cached_property
    def _columns_with_added_categories(self) -> set[str]:
        """The columns in which categories outside the encoding are common in the pool itself."""
        if self.summary is None:
            return set()
        variables = list_input_variables(self.columns, self.scorer.n_columns)
        is_common = self.summary.unseen_counts > OOD_FRACTION * self.summary.n_rows
        return {variables[index].name for index in np.flatnonzero(is_common)}
