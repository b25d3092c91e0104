"""History features as the last outputs of a table's encoding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from gpu_sampling.preprocessing.encoders.base import ColumnEncoder
from gpu_sampling.preprocessing.onnx_inputs import OnnxInput

if TYPE_CHECKING:
    from gpu_sampling.preprocessing.column_profile import ColumnChunk

type HistoryReader = Callable[[np.ndarray], np.ndarray]  # row indices -> (m, width) features


@dataclass(frozen=True)
class HistoryEncoder(ColumnEncoder):
    """Looks up materialised features by row index. `name` is the time column, whose chunks give the rows."""

    names: tuple[str, ...] = ()
    read_features: HistoryReader | None = None  # None outputs missing values

    column_type = "history"
    accepts_numbers = True

    @property
    def output_names(self) -> list[str]:
        return list(self.names)

    @property
    def n_passthrough_outputs(self) -> int:
        return self.width

    @property
    def onnx_inputs(self) -> list[OnnxInput]:
        return [OnnxInput(name, "A history feature, from `make_onnx_inputs`.") for name in self.names]

    def encode_chunks(self, *chunks: ColumnChunk) -> np.ndarray:
        rows = chunks[0].rows
        rows = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        return self.read_features(rows).T if self.read_features else np.full((self.width, len(rows)), np.nan)
