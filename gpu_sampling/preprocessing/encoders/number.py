"""Numeric columns, stored as numbers or as text."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from gpu_sampling.io.arrow import cast_to_string, has_other_bytes, is_numeric, to_arrow
from gpu_sampling.io.cell_format import (
    CURRENCY,
    NUMBER_PATTERN,
    NUMERAL,
    CellFormat,
    NumberFormat,
    infer_amount_decimal,
)
from gpu_sampling.io.options import ReadOption, ReadOptions
from gpu_sampling.preprocessing.column_profile import (
    HIGH_CARDINALITY,
    LOW_CARDINALITY,
    MIN_PROFILE_ROWS,
    ColumnChunk,
    ColumnProfile,
)
from gpu_sampling.preprocessing.encoders.base import UNUSUAL_FRACTION, ColumnEncoder, format_percent
from gpu_sampling.preprocessing.onnx_inputs import OnnxInput
from gpu_sampling.utils.errors import InputError, MessagePart, Option
from gpu_sampling.utils.formatting import format_list, quote_text
from gpu_sampling.utils.serialization import declare_field

_NUMBER_WITH_UNIT = re.compile(rf"{NUMERAL}\s?(?P<unit>[^\d\s.,][^\d]{{0,11}})?")
_CURRENCY_ALIASES = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "INR": "₹", "BRL": "R$"}


@dataclass(frozen=True)
class ScalarEncoder(ColumnEncoder):
    """A column with one output, in the units of the input."""

    is_scalar = True
    onnx_description = "A number. NaN is a missing value."

    @property
    def output_names(self) -> list[str]:
        return [self.name]

    @property
    def onnx_inputs(self) -> list[OnnxInput]:
        return [OnnxInput(self.name, self.onnx_description)]

    def explain_value(self, row: np.ndarray, pool: np.ndarray) -> str | None:
        if np.isnan(row[0]):
            return super().explain_value(row, pool)
        return explain_tail_value(row[0], pool[:, 0])


@dataclass(frozen=True)
class NumberEncoder(ScalarEncoder):
    lenient: bool = declare_field("lenient", default=False)  # drop units, and read other text as missing
    decimal: str = declare_field("decimal", default="")  # this and the next are as in `NumberFormat`
    percent_as_points: bool = declare_field("percent_is_one", default=False)
    # For a table with no known decimal mark, such as a frame of strings. It varies with the table.
    table_decimal: str = declare_field("table_decimal", default="", compare=False)

    column_type = "number"
    heading = "Numbers"
    accepts_numbers = adapts_to_format = True

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        """The column may have a few non-numeric cells: encoding reports them by row."""
        if not profile.has_non_numeric:
            return len(profile.numbers) > 0 and not profile.has_integer_codes
        return _is_mostly_numeric(profile) or _find_measurement_example(profile) is not None

    @classmethod
    def fit(cls, profile: ColumnProfile) -> ColumnEncoder:
        name, cell_format = profile.name, profile.cell_format
        decimal = cell_format.decimal if cell_format.is_decimal_known else ""
        if profile.forced_type:
            return cls(name, lenient=True, table_decimal=decimal)
        is_measurement = profile.has_non_numeric and not _is_mostly_numeric(profile)
        if is_measurement and (example := _find_measurement_example(profile)):
            problem = f"The column {name!r} holds numbers, but has cells such as {quote_text(example)}. "
            raise InputError(problem, *_suggest_number_options(name))
        if len(currencies := _list_currencies(profile)) > 1:
            problem = f"The column {name!r} holds amounts in several currencies ({format_list(currencies)})."
            remedy = "Convert them to one, or ignore the currency with "
            raise InputError(f"{problem} {remedy}", ReadOption("numeric", [name]), ".")
        return cls(name, table_decimal=decimal)

    def adapt_to_format(self, profile: ColumnProfile, options: ReadOptions) -> ColumnEncoder:
        if not (profile.is_text and (self.lenient or _list_currencies(profile))):
            return self
        inferred = infer_amount_decimal(profile.distinct, self.lenient)
        return replace(self, decimal=inferred or options.decimal or self.decimal)

    def mask_text(self, text: str) -> str:
        return re.sub(r"(?<=[\d.,])\d|[1-9]", "1", text)

    def encode_chunks(self, *chunks: ColumnChunk) -> np.ndarray:
        (chunk,) = chunks
        if isinstance(chunk.cells, np.ndarray) and not chunk.cell_format.missing_tokens:
            return chunk.cells[None]
        number_format = NumberFormat(self.lenient, self.decimal, self.percent_as_points)
        cell_format = chunk.cell_format
        if self.table_decimal and not (cell_format.is_decimal_known or is_numeric(chunk.cells)):
            cell_format = CellFormat(self.table_decimal, True, cell_format.missing_tokens)
        values, invalid_indices = cell_format.parse_numbers(chunk.cells, number_format)
        if len(invalid_indices):
            raise chunk.make_cell_error(invalid_indices[0], "numeric", *_suggest_number_options(self.name))
        return values[None]

    def is_valid(self) -> bool:
        return isinstance(self.lenient, bool) and {self.decimal, self.table_decimal} <= {"", ".", ","}


def explain_tail_value(value: float, pool: np.ndarray) -> str | None:
    present = pool[~np.isnan(pool)]
    for tail, is_as_extreme in (("highest", present >= value), ("lowest", present <= value)):
        if len(present) and not np.isnan(value) and is_as_extreme.mean() <= UNUSUAL_FRACTION:
            return f"in the {tail} {format_percent(is_as_extreme.mean())}"
    return None


def _list_currencies(profile: ColumnProfile) -> list[str]:
    if not profile.is_text or not has_other_bytes(cast_to_string(profile.sample), b"0123456789.,+-e"):
        return []
    matches = pc.extract_regex(to_arrow(profile.sample), f"(?P<symbol>{CURRENCY})")
    symbols = matches.drop_null().field(0).unique()
    return sorted({_CURRENCY_ALIASES.get(symbol, symbol) for symbol in symbols.to_pylist()})


def _is_mostly_numeric(profile: ColumnProfile) -> bool:
    """Frequent text implies a category if it is varied, as in codes, or the values are few: 1, 2, 3+."""
    values, text_indices = profile.parsed
    if np.count_nonzero(~np.isnan(values)) < len(text_indices) or profile.has_key_name:
        return False
    is_varied = len(cast_to_string(profile.sample).take(to_arrow(text_indices)).unique()) > HIGH_CARDINALITY
    is_frequent = len(text_indices) > max(len(profile.non_missing) / 10, MIN_PROFILE_ROWS)
    return not (is_frequent and (is_varied or len(profile.distinct) <= LOW_CARDINALITY))


def _find_measurement_example(profile: ColumnProfile) -> str | None:
    """Return a cell for the error message if the column has numbers with a unit, or among a few words."""
    counts = profile.category_counts
    texts = profile.distinct[:1000].to_pylist() if counts is None else sorted(counts)
    matches = list(map(_NUMBER_WITH_UNIT.fullmatch, texts))
    units = {match["unit"] for match in matches if match}
    words = [text for text, match in zip(texts, matches, strict=True) if text and not match]
    numbers = [match for match in matches if match and (match["unit"] or NUMBER_PATTERN.fullmatch(match[0]))]
    if len(numbers) <= LOW_CARDINALITY or len(words) > 3 or len(units) > 3 or profile.has_key_name:
        return None
    return words[0] if words and units == {None} else numbers[0][0]


def _suggest_number_options(name: str) -> list[MessagePart]:
    parts: list[MessagePart] = ["Correct the cell, or use "]
    parts += [ReadOption("missing", ...), " for text that means a missing value, "]
    parts += [ReadOption("numeric", [name]), " to drop units and read all other text as missing, "]
    parts += [ReadOption("categorical", [name]), " or ", Option("ignore", [name]), ". "]
    return [*parts, "If it is a number with another decimal mark, use ", ReadOption("decimal"), "."]
