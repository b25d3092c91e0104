"""The encoder interface. A new column type subclasses `ColumnEncoder` and is added to `ENCODER_TYPES`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from gpu_sampling.backends.types import Array
from gpu_sampling.execution.feature_batch import ColumnGroup, SparseFeatures
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.utils.serialization import StateDict, declare_field, dump_fields, load_fields

if TYPE_CHECKING:
    from gpu_sampling.io.arrow import Cells
    from gpu_sampling.io.cell_format import CellFormat
    from gpu_sampling.preprocessing.column_profile import ColumnChunk, ColumnProfile
    from gpu_sampling.preprocessing.onnx_inputs import OnnxBlock, OnnxInput, OnnxLookup
    from gpu_sampling.utils.onnx_graph import Tensor

UNUSUAL_FRACTION = 0.1  # a value is unusual if at most this fraction of the pool is as extreme
# The stored fields that format 2 lacks, with their defaults.
# The keys that format 2 lacks are omitted while they have these values.
_OPTIONAL_ITEMS: list[tuple[str, object]] = [("zone", None), ("days", 0), ("naive", False), ("numbers", "")]
_OPTIONAL_ITEMS += [("variants", False), ("table_decimal", "")]


@dataclass(frozen=True)
class ColumnEncoder:
    """The fitted encoding of one input column. It is serialisable, and has no reference to the table."""

    name: str = declare_field("name")
    n_missing: int | None = field(default=None, kw_only=True, metadata={"key": "gaps"})  # None if not counted

    column_type: ClassVar[str]  # its name in stored files
    heading: ClassVar[str]  # its section in `describe_columns`
    needs_category_counts: ClassVar[bool] = False  # inference needs counts over all rows, not just a sample
    is_scalar: ClassVar[bool] = False  # its only output is the input value
    is_vector: ClassVar[bool] = False  # its outputs are not interpretable individually
    is_displayable: ClassVar[bool] = True  # its cells are human-readable
    adapts_to_format: ClassVar[bool] = False  # it infers the cell format of each new table
    accepts_numbers: ClassVar[bool] = False  # it accepts parsed numbers instead of their text

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        """Called on each of `ENCODER_TYPES` in order, and again once the categories have been counted."""
        raise NotImplementedError

    @classmethod
    def fit(cls, profile: ColumnProfile) -> ColumnEncoder:
        return cls(profile.name)

    def adapt_to_format(self, profile: ColumnProfile, options: ReadOptions) -> ColumnEncoder:
        """Return an encoder with the same outputs that parses cells in the format of `profile`."""
        return self

    def mask_text(self, text: str) -> str:
        """Return a cache key: a cell from which `adapt_to_format` infers the same format as from `text`."""
        return text

    def resolve_references(self, columns: Sequence[ColumnEncoder]) -> ColumnEncoder:
        """Return this encoder updated for `columns`, which include it. Called whenever they change."""
        return self

    @property
    def input_names(self) -> tuple[str, ...]:
        """The table columns that are passed to `encode_chunks`."""
        return (self.name,)

    @property
    def output_names(self) -> list[str]:
        return []

    @cached_property
    def width(self) -> int:
        return len(self.output_names)

    @property
    def n_passthrough_outputs(self) -> int:
        """The number of leading outputs that are unchanged input columns, under their original names."""
        return 0

    @property
    def rare_categories(self) -> np.ndarray:
        """(n_rare, width): the outputs of each rare category, in descending order of frequency."""
        return np.zeros((0, self.width), bool)

    def encode_chunks(self, *chunks: ColumnChunk) -> np.ndarray:
        """Return (width, n_rows), with NaN for a missing value. An invalid cell raises `InputError`."""
        raise NotImplementedError

    def get_column_group(self, start: int) -> ColumnGroup | None:
        """Return None unless the outputs, which begin at the dense column `start`, are one vector."""
        return None

    def encode_sparse(self, *chunks: ColumnChunk) -> SparseFeatures:
        """Called only if the column group is a dense projection."""
        raise NotImplementedError

    def find_unseen_rows(self, X: Array) -> Array:
        """Return a mask of the rows of X, this column's outputs, with a category that the pool lacked."""
        return X[:, :0].any(axis=1)

    def compute_cycle_biases(self, cells: Cells, cell_format: CellFormat) -> np.ndarray:
        """For each output, bound the drift in a proportion that an incomplete day or week can explain."""
        return np.zeros(self.width)

    def explain_value(self, row: np.ndarray, pool: np.ndarray) -> str | None:
        """Describe how the outputs `row` are unusual in `pool`, a sample of outputs. None if they are not."""
        fraction = ((pool == row) | (np.isnan(pool) & np.isnan(row))).all(axis=1).mean()
        return f"as in only {format_percent(fraction)} of rows" if fraction <= UNUSUAL_FRACTION else None

    @property
    def onnx_inputs(self) -> list[OnnxInput]:
        """Its inputs in an exported ONNX model. With none, the export refuses the column."""
        return []

    def convert_to_onnx_inputs(self, chunk: ColumnChunk) -> np.ndarray | None:
        """Return the values of its one input, or None if `onnx_inputs` are its outputs."""
        return None

    def build_onnx(self, block: OnnxBlock) -> Tensor | OnnxLookup | None:
        """Add `encode_chunks` to an ONNX graph: (m, width) float64, or None if it outputs its inputs."""
        return None

    def describe_column(self) -> str:
        return repr(self.name)

    def anonymize_categories(self) -> ColumnEncoder:
        """Return an equivalent encoder that contains no text from the pool, for a file that is shared."""
        return self

    def to_dict(self) -> StateDict:
        stored = (item for item in dump_fields(self).items() if item not in _OPTIONAL_ITEMS)
        return {"kind": self.column_type, **dict(stored)}

    @classmethod
    def from_dict(cls, state: StateDict) -> Self:
        """Raise one of `DESERIALIZATION_ERRORS` if `to_dict` cannot have returned `state`."""
        record = {key: tuple(value) if isinstance(value, list) else value for key, value in state.items()}
        del record["kind"]
        column = load_fields(cls, record)
        if isinstance(column.name, str) and isinstance(column.n_missing, int | None) and column.is_valid():
            return column
        raise ValueError(f"the stored encoder of column {column.name!r} has an invalid field")

    def is_valid(self) -> bool:
        return True


@dataclass(frozen=True)
class ExcludedColumn(ColumnEncoder):
    """A column that is not a feature. Subclasses only detect one; `fit` returns this class."""

    reason: str = declare_field("reason", default="")

    column_type = "left out"
    heading = "Left out"

    @classmethod
    def fit(cls, profile: ColumnProfile) -> ColumnEncoder:
        return ExcludedColumn(profile.name, cls.reason)

    def describe_column(self) -> str:
        return f"{self.name!r} ({self.reason})"

    def is_valid(self) -> bool:
        return isinstance(self.reason, str)


def format_percent(fraction: float) -> str:
    """Round up, since `fraction` is estimated from a subsample."""
    if fraction > 0.009:
        return f"{math.ceil(100 * fraction - 1e-9)}%"
    return f"0.{max(1, math.ceil(1000 * fraction))}%"
