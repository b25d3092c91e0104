"""Categorical columns: one-hot encoding, with multi-hot digit codes at high cardinality."""

from __future__ import annotations

import hashlib
import math
import re
import secrets
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from functools import cached_property

import numpy as np

from gpu_sampling.backends.types import Array
from gpu_sampling.io.arrow import to_string_array
from gpu_sampling.io.cell_format import MISSING_TOKENS, CellFormat
from gpu_sampling.io.options import MAX_CATEGORIES
from gpu_sampling.preprocessing.column_profile import ColumnChunk, ColumnProfile
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder, ExcludedColumn
from gpu_sampling.preprocessing.onnx_inputs import OnnxBlock, OnnxInput, OnnxLookup
from gpu_sampling.utils.formatting import format_count
from gpu_sampling.utils.serialization import declare_field

_MAX_ONE_HOT = 32
_FREQUENT_FRACTION = 1 / 64  # a category with a larger fraction of the rows is always one-hot encoded
_BULK_FRACTION = 0.9  # of the rows; rare categories are among the remainder
_N_RAREST = 8  # of many rare categories, this many are one-hot encoded, and so get adaptive grid cells
_DIGIT_BASE = 8  # the approximate number of outputs for each digit of a category's index
_MAX_OUTPUTS = 1024
_NUMERAL = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+([.,]\d+)?")  # 1,000 is ambiguous
_MIXED_CASE_CODE = re.compile(r"(?=.*[a-z])\S+[A-Z]\S*")
_ALIASES = {"true": "1", "false": "0", "none": ""}  # what a data frame library may turn these into


@dataclass(frozen=True)
class CategoryEncoder(ColumnEncoder):
    categories: tuple[str, ...] = declare_field("levels")  # "" is the missing value
    codes: tuple[int, ...] = declare_field("codes")  # for each category: bit j is set if output j is 1
    rare_codes: tuple[int, ...] = declare_field("rare", default=())  # in descending order of frequency
    salt: str = declare_field("salt", default="")  # if set, `categories` holds salted hashes
    matches_variants: bool = declare_field("variants", default=False)  # see `_fold_category`; not in format 2

    column_type = "category"
    heading = "Categories"
    needs_category_counts = True

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        return True

    @classmethod
    def fit(cls, profile: ColumnProfile) -> ColumnEncoder:
        counts = profile.category_counts
        assert counts is not None
        if len(counts) > MAX_CATEGORIES:
            return ExcludedColumn(profile.name, f"over {MAX_CATEGORIES:,} different values")
        return cls(profile.name, (), (), matches_variants=True, n_missing=counts[""]).add_categories(counts)

    def add_categories(self, counts: Counter[str]) -> CategoryEncoder:
        """Append outputs for the unseen categories in `counts`, as far as the limits allow."""
        unseen = Counter({text: count for text, count in counts.items() if not self._find_pattern(text)})
        merged = _merge_variants(unseen) if self.matches_variants else unseen
        if not (added := sorted(dict(merged.most_common(MAX_CATEGORIES - len(self.categories))))):
            return self
        codes, rare_codes = _assign_codes(np.array([merged[category] for category in added]))
        offset = max(self.codes, default=0).bit_length()
        if offset + max(codes).bit_length() > _MAX_OUTPUTS:
            return self
        return replace(
            self,
            categories=(*self.categories, *added),
            codes=(*self.codes, *(code << offset for code in codes)),
            rare_codes=(*self.rare_codes, *(code << offset for code in rare_codes)),
        )

    @cached_property
    def output_names(self) -> list[str]:
        category_counts = Counter(self._patterns.nonzero()[1].tolist())
        names = [f"{self.name}#{j}" for j in range(len(category_counts))]
        by_code = {} if self.salt else dict(zip(self.codes, self.categories, strict=True))
        for j in range(len(names)):
            if 1 << j in by_code and category_counts[j] == 1:
                names[j] = f"{self.name}={by_code[1 << j] or '(gap)'}"
        return names

    @property
    def rare_categories(self) -> np.ndarray:
        indices = {code: index for index, code in enumerate(self.codes, 1)}
        return self._patterns[[indices[code] for code in self.rare_codes]]

    def encode_chunks(self, *chunks: ColumnChunk) -> np.ndarray:
        (chunk,) = chunks
        categories, indices = chunk.cell_format.list_categories(chunk.cells)
        rows = [self._pattern_indices.get(s) or self._find_pattern(s) for s in categories]
        return self._patterns.take(rows, axis=0).T.take(indices, axis=1)

    def find_unseen_rows(self, X: Array) -> Array:
        return ~X.any(axis=1)

    @property
    def onnx_inputs(self) -> list[OnnxInput]:
        return [OnnxInput(self.name, 'A category, as the table spells it. "" is a missing value.', object)]

    def convert_to_onnx_inputs(self, chunk: ColumnChunk) -> np.ndarray:
        """A variant is given in its folded form, which the model knows."""
        texts, indices = chunk.cell_format.list_categories(chunk.cells)
        for index, text in enumerate(texts):
            if _hash_category(text, self.salt) not in self._pattern_indices and self._find_pattern(text):
                texts[index] = _fold_category(text)
        return np.array(texts, object)[indices]

    def build_onnx(self, block: OnnxBlock) -> OnnxLookup:
        """No portable operator normalises strings, so each likely spelling is a key of one lookup table."""
        words = {*self.categories, *block.spellings[self.name], *MISSING_TOKENS, *block.missing_tokens}
        words |= {"NaN", *_ALIASES, *_ALIASES.values(), *map(_fold_category, self.categories)}
        words |= {case(word) for word in words for case in (str.lower, str.upper, str.title, str.capitalize)}
        words |= {form.format(word) for word in words for form in ("{}.0", " {}", "{} ", "'{}")}
        spellings, cell_format = sorted(words), CellFormat(missing_tokens=block.missing_tokens)
        categories, indices = cell_format.parse_categories(to_string_array(spellings))
        rows = np.array(list(map(self._find_pattern, categories.to_pylist())))[indices]
        return OnnxLookup(self.name, np.array(spellings, object)[rows > 0], rows[rows > 0], self._patterns)

    def describe_column(self) -> str:
        return f"{self.name!r} ({format_count(len(set(self.codes)), 'level')})"

    def anonymize_categories(self) -> ColumnEncoder:
        if self.salt:
            return self
        salt = secrets.token_hex(16)
        indices = self._pattern_indices.items()
        pairs = sorted((_hash_category(text, salt), self.codes[index - 1]) for text, index in indices)
        hashes, codes = zip(*pairs, strict=True)
        return replace(self, categories=hashes, codes=codes, salt=salt)

    def is_valid(self) -> bool:
        return (
            all(isinstance(text, str) for text in (*self.categories, self.salt))
            and 0 < len(set(self.categories)) == len(self.categories) == len(self.codes) <= 2 * MAX_CATEGORIES
            and all(isinstance(code, int) and 0 < code < 1 << _MAX_OUTPUTS for code in self.codes)
            and isinstance(self.rare_codes, tuple)
            and set(self.rare_codes) <= set(self.codes)
        )

    def _find_pattern(self, text: str) -> int:
        """Return the row of `_patterns` for an exact match, else for a variant, else 0."""
        index = self._pattern_indices.get(_hash_category(text, self.salt), 0)
        if index or not self.matches_variants:
            return index
        return self._pattern_indices.get(_hash_category(_fold_category(text), self.salt), 0)

    @cached_property
    def _pattern_indices(self) -> dict[str, int]:
        """It includes the folded categories, which a salted encoder has among its `categories`."""
        indices = {category: index for index, category in enumerate(self.categories, 1)}
        if self.salt or not self.matches_variants:
            return indices
        return {_fold_category(text): index for text, index in reversed(indices.items())} | indices

    @cached_property
    def _patterns(self) -> np.ndarray:
        """(1 + n_categories, width) booleans. Row 0, for an unseen category, is the only all-zero row."""
        packed = b"".join(code.to_bytes(_MAX_OUTPUTS // 8, "little") for code in (0, *self.codes))
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").reshape(-1, _MAX_OUTPUTS)
        return bits[:, : max(self.codes).bit_length()] == 1


def _hash_category(text: str, salt: str) -> str:
    return hashlib.blake2b((salt + text).encode(), digest_size=12).hexdigest() if salt else text


def _fold_category(text: str) -> str:
    """Return the form shared by variants in case, spacing and number format, such as 00501 and 501."""
    if _NUMERAL.fullmatch(text := " ".join(unicodedata.normalize("NFKC", text).casefold().split())):
        return format(Decimal(text.replace(",", ".")).normalize(Context(len(text))), "f")
    return _ALIASES.get(text, text)


def _merge_variants(counts: Counter[str]) -> Counter[str]:
    """Count a word's variants as its most frequent one. Codes such as mW, MW or aB3x stay distinct."""
    merged, spellings = Counter[str](), dict[str, str]()
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        first = spellings.setdefault(folded := _fold_category(text), text)
        is_code = sum(map(str.isalpha, folded)) <= 2 or all(map(_MIXED_CASE_CODE.fullmatch, (first, text)))
        merged[text if is_code else first] += counts[text]
    return merged


def _assign_codes(counts: np.ndarray) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return `codes` and `rare_codes` for categories with these row counts."""
    is_rare, is_one_hot = _find_rare_categories(counts), counts > _FREQUENT_FRACTION * counts.sum()
    if is_rare.sum() > _MAX_ONE_HOT or not is_rare.any():
        rarest = np.argsort(counts, kind="stable")[:_N_RAREST]
        is_one_hot[rarest] |= counts[rarest] <= np.median(counts) / 4
    # Rare categories share outputs only with each other, so that the adaptive grid gives those outputs cells.
    for group in (is_rare, ~is_rare):
        if (group & ~is_one_hot).sum() <= _MAX_ONE_HOT:
            is_one_hot |= group
    width = int(is_one_hot.sum())
    codes = np.zeros(len(counts), object)
    codes[is_one_hot] = [1 << j for j in range(width)]
    for group in (is_rare & ~is_one_hot, ~is_rare & ~is_one_hot):
        if group.any():
            codes[group] = [code << width for code in _make_digit_codes(int(group.sum()))]
            width = codes.max().bit_length()
    return tuple(codes), tuple(codes[is_rare][np.argsort(-counts[is_rare], kind="stable")])


def _find_rare_categories(counts: np.ndarray) -> np.ndarray:
    """Mask the categories significantly below half the bulk's median count. A long tail is not rare."""
    descending = np.sort(counts)[::-1]
    median = np.median(descending[: 1 + np.searchsorted(descending.cumsum(), _BULK_FRACTION * counts.sum())])
    is_small = counts < min(median / 2, median - 5 * math.sqrt(median), _FREQUENT_FRACTION * counts.sum())
    return is_small & (counts[is_small].sum() <= (1 - _BULK_FRACTION) * counts.sum())


def _make_digit_codes(n_categories: int) -> list[int]:
    """Write each category's index in a small base, and one-hot encode each digit.

    Binary digits would need fewer outputs, but half of all categories would set each, and no learner could
    isolate one category from a few labels.
    """
    n_digits = math.ceil(math.log(n_categories - 0.5, _DIGIT_BASE))
    base = math.ceil((n_categories - 0.5) ** (1 / n_digits))
    return [
        sum(1 << digit * base + index // base**digit % base for digit in range(n_digits))
        for index in range(n_categories)
    ]
