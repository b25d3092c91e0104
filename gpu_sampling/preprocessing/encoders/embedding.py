"""Embedding columns: every cell is a list of numbers of the same length."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.execution.feature_batch import ColumnGroup
from gpu_sampling.io import arrow
from gpu_sampling.io.arrow import is_list_type, is_numeric_type, to_arrow, to_numpy
from gpu_sampling.io.cell_format import NUMBER_PATTERN
from gpu_sampling.preprocessing.column_profile import ColumnChunk, ColumnProfile
from gpu_sampling.preprocessing.encoders.base import UNUSUAL_FRACTION, ColumnEncoder, format_percent
from gpu_sampling.preprocessing.onnx_inputs import OnnxBlock, OnnxInput
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.formatting import quote_text
from gpu_sampling.utils.serialization import declare_field

if TYPE_CHECKING:
    from gpu_sampling.utils.onnx_graph import Tensor

_MAX_LENGTH = 4096
_N_SAMPLE_CELLS = 64

_NUMBER = r"(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|NaN|-?inf)"
_CALL = r"[A-Za-z][\w.]*\("  # as in array([0.1]) or np.float32(0.1)
_ITEM = rf"(?:{_NUMBER}|{_CALL}{_NUMBER}\))"
_NEXT_ITEM = rf"(?:(?:\s*,\s*|\s+){_ITEM})"
_ITEMS = rf"\s*(?:{_ITEM}(?:{_NEXT_ITEM}*,?|(?:\s*;\s*{_ITEM})*))?\s*"
# A list as text: in brackets, parentheses or braces, or three or more bare decimals.
_LIST_PATTERN = (
    rf"^(?:(?:{_CALL})?\[+{_ITEMS}\]+(?:,\s*\w+=.*)?\)?|c?\({_ITEMS}\)|\{{{_ITEMS}\}}"
    rf"|-?\d+\.\d[\deE+-]*(?:(?:\s*[,;|]\s*|\s+){_NUMBER}){{2,}})$"
)
_TRUNCATED_PATTERN = rf"^(?:{_CALL})?[\[({{]+\s*{_ITEM}{_NEXT_ITEM}+(?:[\s,-]*(?:\.\.\.|…)|[\s,eE-]*$)"


@dataclass(frozen=True)
class EmbeddingEncoder(ColumnEncoder):
    length: int = declare_field("length")

    column_type = "embedding"
    heading = "Embeddings"
    is_vector, is_displayable = True, False

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        """Integer lists of varying length are probably item IDs, so they are excluded without an error."""
        if (lists := _sample_lists(profile)) is None or not is_numeric_type(lists.type.value_type):
            return False
        lengths, values = to_numpy(pc.list_value_length(lists)), to_numpy(lists.flatten()).astype(np.float64)
        is_regular = np.bincount(lengths.astype(int), minlength=3)[2:].max() > 0.9 * np.count_nonzero(lengths)
        return bool(is_regular or (values != np.floor(values)).any())

    @classmethod
    def fit(cls, profile: ColumnProfile) -> ColumnEncoder:
        length_counts = np.bincount(to_numpy(pc.list_value_length(_sample_lists(profile))))
        if (length := 1 + int(length_counts[1:].argmax())) > _MAX_LENGTH:
            problem = f"The embedding column {profile.name!r} has {length:,} numbers"
            remedy = f"the limit is {_MAX_LENGTH:,}. Reduce its dimension, or exclude it with "
            raise InputError(f"{problem}; {remedy}", Option("ignore", [profile.name]), ".")
        return cls(profile.name, length)

    @cached_property
    def output_names(self) -> list[str]:
        return [f"{self.name}[{j}]" for j in range(self.length)]

    def encode_chunks(self, *chunks: ColumnChunk) -> np.ndarray:
        (chunk,) = chunks
        lists = to_arrow(chunk.cells)
        if not (is_list_type(lists.type) and is_numeric_type(lists.type.value_type)):
            lists = _parse_text_chunk(chunk)
        lengths = to_numpy(pc.list_value_length(lists))
        is_present = lengths > 0  # an empty list is a missing value
        if len(ragged := np.flatnonzero(is_present & (lengths != self.length))):
            problem = chunk.describe_cell(int(ragged[0]), "embedding", f"{lengths[ragged[0]]:,.0f} numbers")
            remedy = f"{self.length:,} are needed. Give every row that length, or exclude the column with "
            raise InputError(f"{problem}, but {remedy}", Option("ignore", [self.name]), ".")
        values = to_numpy(lists.flatten()).astype(np.float32, copy=False).reshape(-1, self.length)
        if is_present.all():
            return values.T
        padded = np.full((len(lists), self.length), np.nan, np.float32)
        padded[is_present] = values
        return padded.T

    def get_column_group(self, start: int) -> ColumnGroup:
        columns = slice(start, start + self.length)
        return ColumnGroup(columns, columns)

    @property
    def onnx_inputs(self) -> list[OnnxInput]:
        return [OnnxInput(self.name, "A vector. All NaN is a missing value.", np.float32, (self.length,))]

    def build_onnx(self, block: OnnxBlock) -> Tensor:
        return block.take_cells(self.name).astype(np.float64)

    def explain_value(self, row: np.ndarray, pool: np.ndarray) -> str | None:
        if np.isnan(row).any():
            return super().explain_value(row[:1], pool[:, :1])
        pool = pool[np.isfinite(pool).all(axis=1)]
        centre = pool.sum(axis=0) / max(len(pool), 1)
        n_farther = np.count_nonzero(np.square(pool - centre).sum(axis=1) >= np.square(row - centre).sum())
        if (fraction := n_farther / max(len(pool), 1)) > UNUSUAL_FRACTION:
            return None
        return f"among the {format_percent(fraction)} farthest from the typical row"

    def describe_column(self) -> str:
        return f"{self.name!r} ({self.length:,} numbers)"

    def is_valid(self) -> bool:
        return type(self.length) is int and 0 < self.length <= _MAX_LENGTH


def _sample_lists(profile: ColumnProfile) -> pa.Array | None:
    """Return the first non-missing cells as lists, or None if they are not lists."""
    if isinstance(profile.sample, np.ndarray):
        return None
    if is_list_type(profile.sample.type):
        return profile.sample.drop_null()[:_N_SAMPLE_CELLS]
    if not profile.has_non_numeric:
        return None
    cells = pc.utf8_trim_whitespace(profile.sample.take(to_arrow(profile.parsed[1][:_N_SAMPLE_CELLS])))
    if 2 * len(truncated := cells.filter(pc.match_substring_regex(cells, _TRUNCATED_PATTERN))) > len(cells):
        problem = f"The embedding column {profile.name!r} is truncated: {quote_text(truncated[0].as_py())}. "
        remedy = "Save it as Parquet, or as lists rather than NumPy arrays, or exclude it with "
        raise InputError(problem, remedy, Option("ignore", [profile.name]), ".")
    lists = cells.filter(pc.match_substring_regex(cells, _LIST_PATTERN))
    if 2 * len(lists) <= len(cells) or all(map(NUMBER_PATTERN.fullmatch, lists.to_pylist())):
        return None  # (1,200.50) is a negative amount
    return _parse_lists(lists).drop_null()


def _parse_text_chunk(chunk: ColumnChunk) -> pa.Array:
    """Return the cells as lists, with null for a missing value."""
    texts, indices = chunk.cell_format.parse_categories(arrow.cast_to_string(chunk.cells))
    cells = texts.take(to_arrow(indices))
    if len(invalid := np.flatnonzero(~to_numpy(pc.match_substring_regex(cells, f"^$|{_LIST_PATTERN}")))):
        raise chunk.make_cell_error(int(invalid[0]), "embedding", "It must be a complete list of numbers.")
    return _parse_lists(cells)


def _parse_lists(cells: pa.Array) -> pa.Array:
    if arrow.has_any_byte(cells, b"(;|"):
        cells = pc.replace_substring_regex(cells, rf"{_CALL}|,\s*\w+=.*|[();|]", " ")
    stripped = pc.utf8_trim(pc.replace_substring(cells, ",", " "), "[]{} \t\r\n")
    is_empty = pc.equal(stripped, arrow.to_string_scalar(""))
    items = pc.ascii_split_whitespace(pc.if_else(is_empty, pa.nulls(1, pa.string())[0], stripped))
    return items.cast(pa.list_(pa.float32()))
