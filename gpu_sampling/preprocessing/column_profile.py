"""The inputs of an encoder: a chunk of cells to encode, and a profile for inferring the column type."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.io.arrow import Cells, cast_to_string, is_numeric, to_arrow, to_numpy, to_string_scalar
from gpu_sampling.io.cell_format import CellFormat, NumberFormat
from gpu_sampling.io.options import MAX_CATEGORIES, ReadOption
from gpu_sampling.utils.errors import InputError, MessagePart, Option
from gpu_sampling.utils.formatting import quote_text

MIN_PROFILE_ROWS = 8  # with fewer rows, unique or consecutive values are not informative
LOW_CARDINALITY = 12  # up to this many distinct numbers lose nothing as a category
HIGH_CARDINALITY = 32  # more distinct strings than this are not just occasional notes

# In a sample this large, a column within MAX_CATEGORIES has a smaller fraction of distinct values.
_MIN_UNIQUE_SAMPLE, _MIN_UNIQUE_FRACTION = 4096, 0.9

_ID_TOKENS = {"id", "uid", "uuid", "guid"}
_KEY_NAME = re.compile(r"index|idx|key|row|unnamed 0|index level \d+|.+ (no|nr|key)")


def is_id_name(name: str) -> bool:
    tokens = _tokenize_name(name)
    return not _ID_TOKENS.isdisjoint(tokens[:1] + tokens[-1:])


def _tokenize_name(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def suggest_repair(name: str) -> list[MessagePart]:
    """Return the remedy for an invalid cell in the column `name`."""
    missing, ignore = ReadOption("missing", ...), Option("ignore", [name])
    return ["Correct the cell, or use ", missing, " if it means a missing value, or ", ignore, "."]


@dataclass(slots=True)
class ColumnChunk:
    """Some rows of one column of one file or frame."""

    name: str
    cells: Cells
    cell_format: CellFormat
    source_name: str  # the file or frame, for messages
    rows: range | np.ndarray  # indices in the pool

    def describe_cell(self, index: int, column_type: str, content: str) -> str:
        return (
            f"In {self.source_name}, the {column_type} column {self.name!r} has {content} "
            f"in row {self.rows[index]:,} (counting the pool's data rows from 0)"
        )

    def make_cell_error(self, index: int, column_type: str, *remedy: MessagePart) -> InputError:
        cell = quote_text(cast_to_string(self.cells[index : index + 1])[0].as_py())
        return InputError(f"{self.describe_cell(index, column_type, cell)}. ", *remedy)

    def count_categories(self) -> Counter[str]:
        """Count the rows of the first MAX_CATEGORIES + 1 categories. "" is the missing value."""
        categories, indices = self.cell_format.parse_categories(self.cells)
        encoded = categories.dictionary_encode()  # several strings may normalise to one category
        counts = np.bincount(to_numpy(encoded.indices)[indices]).tolist()
        return Counter(dict(zip(encoded.dictionary[: MAX_CATEGORIES + 1].to_pylist(), counts, strict=False)))


@dataclass
class ColumnProfile:
    """The statistics from which a column's type is inferred."""

    name: str
    sample: Cells  # in the pool's order
    cell_format: CellFormat
    rows: np.ndarray  # the sample's indices in the pool
    has_header: bool
    is_requested: bool = False  # named as a feature, so an unusable column is an error and is not excluded
    forced_type: str | None = None  # the `column_type` that the user specified
    category_counts: Counter[str] | None = None  # over all rows, once they have been counted

    @cached_property
    def name_tokens(self) -> list[str]:
        return _tokenize_name(self.name)

    def has_name_token(self, tokens: set[str]) -> bool:
        return not tokens.isdisjoint(self.name_tokens)

    def matches_name(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.fullmatch(" ".join(self.name_tokens)))

    @cached_property
    def has_id_name(self) -> bool:
        return is_id_name(self.name)

    @property
    def has_key_name(self) -> bool:
        return self.has_id_name or self.matches_name(_KEY_NAME)

    @cached_property
    def is_text(self) -> bool:
        return not is_numeric(self.sample) and to_arrow(self.sample).type == pa.string()

    @cached_property
    def parsed(self) -> tuple[np.ndarray, np.ndarray]:
        """The sample's values, NaN where missing or non-numeric, and the indices of the non-numeric cells.

        An amount such as $1,335 is numeric with either decimal mark. `adapt_to_format` chooses the mark.
        """
        return self.cell_format.parse_numbers(self.sample, NumberFormat(decimal="."))

    @cached_property
    def numbers(self) -> np.ndarray:
        """The non-missing values if all are numeric, and otherwise an empty array."""
        if not (self.is_text or is_numeric(self.sample)) or len(self.parsed[1]):
            return np.empty(0)
        is_present = self.parsed[0] == self.parsed[0]
        return self.parsed[0] if is_present.all() else self.parsed[0][is_present]

    @cached_property
    def has_integers(self) -> bool:
        values = self.numbers
        if len(values) < MIN_PROFILE_ROWS or not float(values[0]).is_integer():
            return False
        return not np.any(values != np.floor(values))

    @cached_property
    def has_integer_codes(self) -> bool:
        """Whether the integers are nominal: the column has an ID name, or they are zero-padded or long."""
        if not self.is_inferable or not self.has_integers:
            return False
        if self.has_id_name and len(self.distinct) > HIGH_CARDINALITY:
            return True
        # Only its text distinguishes a long integer from a large float.
        if not self.is_text and abs(self.numbers[0]) < 1e15:
            return False
        return self.compute_match_fraction(r"^(0\d{4}|-?\d{16})") > 0.5

    @property
    def has_non_numeric(self) -> bool:
        return self.is_text and len(self.parsed[1]) > 0

    @property
    def is_inferable(self) -> bool:
        """In a matrix without column names, every numeric column is a feature, whatever its values."""
        return not self.is_requested and (self.has_header or not is_numeric(self.sample))

    @cached_property
    def non_missing(self) -> pa.Array:
        """The non-missing cells of the sample, as normalised strings."""
        categories, indices = self.cell_format.parse_categories(self.sample)
        texts = categories.take(to_arrow(indices))
        return texts.filter(pc.not_equal(texts, to_string_scalar("")))

    @cached_property
    def distinct(self) -> pa.Array:
        return pc.unique(self.non_missing)

    @property
    def is_mostly_unique(self) -> bool:
        """Whether the pool has under two rows per value. A sample shows that only in clear cases."""
        counts = self.category_counts
        if counts is None or len(counts) > MAX_CATEGORIES:
            n_cells = len(self.non_missing)
            return n_cells >= _MIN_UNIQUE_SAMPLE and len(self.distinct) > _MIN_UNIQUE_FRACTION * n_cells
        return 2 * len(counts.keys() - {""}) > counts.total() - counts[""]

    def is_mostly_parsed(self, is_parsed: np.ndarray, is_invalid: np.ndarray) -> bool:
        """Whether to use an encoder, given its masks over `non_missing`. It reads other cells as missing."""
        others = self.non_missing.filter(to_arrow(~is_parsed & ~is_invalid)).unique()
        return bool(is_parsed.sum() > 9 * is_invalid.sum() and (len(others) <= 3 or is_parsed.mean() > 0.9))

    def compute_match_fraction(self, pattern: str) -> float:
        matches = pc.match_substring_regex(cast_to_string(self.non_missing), pattern)
        return matches.true_count / max(len(self.non_missing), 1)
