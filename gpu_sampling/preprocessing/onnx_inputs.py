"""The inputs of an exported ONNX model, as the encoders declare and read them. See docs/onnx.md."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor


class OnnxInput(NamedTuple):
    column: str  # the name of a table's column, or of a history feature
    description: str
    dtype: type = np.float64  # `object` for strings
    shape: tuple[int, ...] = ()  # of one cell
    time_zone: str = ""  # set if the cells are instants, and not local times
    number_format: str = ""  # set if the cells are times, but not in seconds


class OnnxLookup(NamedTuple):
    """Encodes a string input: `keys[i]` gives `table[rows[i]]`, and any other string gives zeros."""

    column: str
    keys: np.ndarray
    rows: np.ndarray
    table: np.ndarray


@dataclass(frozen=True)
class OnnxBlock:
    """A block of rows of the graph's inputs. Each mapping is by `OnnxInput.column`."""

    inputs: Mapping[str, OnnxInput]
    tensors: Mapping[str, Tensor]  # all the rows
    rows: Tensor  # (m,) the block's indices in them
    spellings: Mapping[str, Collection[str]]  # the distinct cells of each string input in the pool
    missing_tokens: tuple[str, ...]  # those that the user declared

    def take_cells(self, column: str) -> Tensor:
        """Return (m, *shape)."""
        return self.rows.look_up(self.tensors[column])

    def take_columns(self, columns: Sequence[str]) -> Tensor:
        """Return (m, len(columns)), of inputs that have one type."""
        first, *others = (self.tensors[column] for column in columns)
        stacked = first.apply("Concat", *others, axis=0).reshape(len(columns), -1)
        # Along axis 0, ONNX Runtime's Gather would copy only the first string of each row.
        return self.rows.look_up(stacked, axis=1).apply("Transpose")
