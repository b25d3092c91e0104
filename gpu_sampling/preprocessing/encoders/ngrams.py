"""Feature hashing of text: n-grams of 2 to 4 characters and of 1 or 2 words, vectorised over a tile of rows.

Case, compatibility forms and runs of white space are normalised. Saved detectors depend on every constant.
"""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.backends.hashing import compute_splitmix64
from gpu_sampling.execution.feature_batch import CsrRows, split_rows_by_size
from gpu_sampling.io.arrow import (
    get_string_buffers,
    get_string_bytes,
    has_any_byte,
    to_arrow,
    to_string_array,
    to_string_scalar,
)

_CHARACTER_STATISTICS = "share of digits", "share of capitals", "share beyond ASCII"
TEXT_STATISTICS = ("length", "words per character", *_CHARACTER_STATISTICS)
SKETCH_WIDTH = 16

_FEATURE_BITS = 17
_WORD_WEIGHT, _BIGRAM_WEIGHT = 2.0, 1.3  # or a word's many character n-grams would outweigh it
_TILE_BYTES = 1 << 18
_PRIME_1, _PRIME_2 = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)
_COUNT_BITS = 21  # enough for the number of characters in a cell

# The low bits of a character's hash. An ideograph or a kana is a word by itself.
_SPACE, _LETTER, _IDEOGRAPH, _SYMBOL, _CLASS_MASK, _NEEDS_NFC = 0, 1, 2, 3, 3, 4
_IDEOGRAPH_RANGES = "\u3041-\u30ff\u3400-\u9fff\uf900-\ufaff"
_MAX_TOKEN_LENGTH = 30
_EMPTY_STRING, _ROW_SEPARATOR = to_string_scalar(""), to_string_scalar("\0")


@dataclass(frozen=True)
class NgramFeatures:
    """The `SparseFeatures` of a text column."""

    cells: pa.Array  # strings, none of them null

    n_features = 1 << _FEATURE_BITS

    @property
    def size(self) -> int:
        return int(np.ptp(get_string_buffers(self.cells)[1]))

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, rows: slice | np.ndarray) -> NgramFeatures:
        return NgramFeatures(self.cells[rows] if isinstance(rows, slice) else self.cells.take(to_arrow(rows)))

    def concatenate_rows(self, others: Sequence[NgramFeatures]) -> NgramFeatures:
        if not others:
            return self
        return NgramFeatures(pa.concat_arrays([self.cells, *(other.cells for other in others)]))

    def iter_tiles(self) -> Iterator[list[CsrRows]]:
        return (tile.hash_ngrams() for tile in self._split_tiles())

    def tokenize_row(self, row: int) -> tuple[list[str], NgramFeatures]:
        """Return the distinct words as first written, or character bigrams for a script without spaces."""
        tokens: dict[str, str] = {}
        for word in re.split(rf"\s+|([{_IDEOGRAPH_RANGES}]+)", self.cells[row].as_py()):
            word = (word or "").strip(".,;:!?\"'()[]{}«»“”„，。、！？：；")
            if len(word) > 2 and re.match(f"[{_IDEOGRAPH_RANGES}]", word):
                for bigram in map(str.__add__, word, word[1:]):
                    tokens.setdefault(bigram.casefold(), bigram)
            elif token := word[:_MAX_TOKEN_LENGTH]:
                tokens.setdefault(token.casefold(), token)
        return [f"“{token}”" for token in tokens.values()], NgramFeatures(to_string_array(tokens.values()))

    def hash_texts(self) -> list[int]:
        """Return a 48-bit hash of each text, which ignores case, spacing and final punctuation."""
        folded = (" ".join(text.casefold().split()) for text in self.cells.to_pylist())
        texts = (text.rstrip(" .,;:!?…。！？") for text in folded)
        return [int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) for text in texts]

    def compute_dense_projection(self) -> np.ndarray:
        """Return (5 + SKETCH_WIDTH, m): the `TEXT_STATISTICS`, then a count sketch of the words."""
        projections = (tile.compute_dense_projection() for tile in self._split_tiles())
        return np.hstack([np.empty((len(TEXT_STATISTICS) + SKETCH_WIDTH, 0), np.float32), *projections])

    @cached_property
    def _single_row_tile(self) -> _Tile:
        """The projection and the n-grams share the tile of a single row. Longer tiles are not kept."""
        return _Tile(self.cells)

    def _split_tiles(self) -> Iterable[_Tile]:
        if len(self) == 1:
            return [self._single_row_tile]
        offsets = get_string_buffers(self.cells)[1] + np.arange(len(self) + 1)  # each row has a separator
        return (_Tile(self.cells[rows]) for rows in split_rows_by_size(offsets, _TILE_BYTES))


class _Tile:
    """The rows' characters in one array, with a separator before, between and after the rows.

    A character is a UTF-16 code unit, so that one small table covers every script. An emoji is two units.
    """

    def __init__(self, cells: pa.Array) -> None:
        cells = pc.replace_substring(cells, "\0", " ") if has_any_byte(cells, b"\0") else cells
        joined = (
            pc.binary_join_element_wise(cells, _EMPTY_STRING, _ROW_SEPARATOR) if len(cells) > 1 else cells
        )
        text = (
            "\0" + str(get_string_bytes(joined).data, "utf-8", "replace") + ("" if len(cells) > 1 else "\0")
        )
        hash_table, self._count_table = _build_character_tables()
        self._units = _to_code_units(text)
        self._hashes = hash_table.take(self._units)
        if np.bitwise_or.reduce(self._hashes) & _NEEDS_NFC:
            self._units = _to_code_units(unicodedata.normalize("NFC", text))
            self._hashes = hash_table.take(self._units)
        self._offsets = np.flatnonzero(self._units == 0)
        self._bigrams = (self._hashes[:-1] * _PRIME_2 ^ self._hashes[1:]) * _PRIME_1

    def hash_ngrams(self) -> list[CsrRows]:
        """Return the feature indices of the character 2-, 3- and 4-grams, the words and the word bigrams."""
        matrices, hashes = [CsrRows(_to_feature_indices(self._bigrams), self._offsets)], self._bigrams.copy()
        for size in (3, 4):
            hashes[: 2 - size] ^= self._hashes[size - 1 :]
            hashes *= _PRIME_1
            indices = _to_feature_indices(hashes)
            for distance in range(1, size - 1):  # these n-grams extend into the next row
                indices[np.maximum(self._offsets[1:] - distance, 0)] = 0
            matrices.append(CsrRows(indices, self._offsets))
        words, _ = self._words
        for hashes, weight in ((words.indices, _WORD_WEIGHT), (self._word_bigrams, _BIGRAM_WEIGHT)):
            matrices.append(CsrRows(_to_feature_indices(hashes), words.offsets, weight=weight))
        return matrices

    def compute_dense_projection(self) -> np.ndarray:
        """Use only exact arithmetic, since a job identifies its rows by these values."""
        (words, word_lengths), lengths = self._words, np.diff(self._offsets)
        counts = np.add.reduceat(self._count_table.take(self._units), self._offsets[:-1])
        fractions = (counts >> _COUNT_BITS * np.arange(3)[:, None] & (1 << _COUNT_BITS) - 1) / lengths
        # Long words are more informative. The jitter separates rows with the same words in another order.
        jitter = (self._word_bigrams >> 20).astype(np.float32) * np.float32(2**-14)
        weights = np.minimum(word_lengths, 8).astype(np.float32) + jitter
        sketch = words.compute_sketch(weights, words.indices, SKETCH_WIDTH)
        length = np.where(lengths > 1, lengths - 1, np.nan)
        return np.concatenate(
            [[length, np.diff(words.offsets) / lengths], fractions, sketch], dtype=np.float32
        )

    @cached_property
    def _words(self) -> tuple[CsrRows, np.ndarray]:
        """Each word's 32-bit hash, computed from its first character and its bigrams; and its length."""
        classes = self._hashes.astype(np.uint8) & _CLASS_MASK
        is_letter, is_ideograph = classes == _LETTER, classes[1:-1] == _IDEOGRAPH
        starts = np.flatnonzero((is_letter[1:-1] > is_letter[:-2]) | is_ideograph)
        ends = np.flatnonzero((is_letter[1:-1] > is_letter[2:]) | is_ideograph)
        sums = np.cumsum(self._bigrams, dtype=np.uint32)
        hashes = (sums.take(ends) - sums.take(starts) + self._hashes.take(starts + 1)) * _PRIME_2
        return CsrRows(hashes, np.searchsorted(starts, self._offsets)), ends - starts + 1

    @cached_property
    def _word_bigrams(self) -> np.ndarray:
        """The hash of each word with the preceding word, or 0 for the first word of a row."""
        (words, offsets, *_), _ = self._words
        bigrams = (np.concatenate([words[:1], words[:-1]]) * _PRIME_2 ^ words) * _PRIME_1
        bigrams[offsets[offsets < len(words)]] = 0
        return bigrams


def _to_feature_indices(hashes: np.ndarray) -> np.ndarray:
    return hashes >> (32 - _FEATURE_BITS)


def _to_code_units(text: str) -> np.ndarray:
    """Return the UTF-16 code units, with each run of ASCII white space collapsed to one unit."""
    units = np.frombuffer(text.encode("utf-16-le"), "<u2")
    is_redundant = (units - np.uint16(1) < 32) & (np.concatenate([units[1:], units[:1]]) <= 32)
    return units[~is_redundant] if is_redundant.any() else units


@cache
def _build_character_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return each code unit's hash; and three bit fields: is a digit, is upper case, is not ASCII."""
    characters = list(map(chr, range(1 << 16)))
    normalized = (unicodedata.normalize("NFKC", character).casefold() for character in characters)
    pairs = zip(characters, normalized, strict=True)
    folded = np.array([ord(new if len(new) == 1 else old) for old, new in pairs])
    categories = np.array(list(map(unicodedata.category, characters)))
    major_categories, units = categories.astype("U1"), np.arange(1 << 16)
    is_space = (major_categories == "Z") | (categories == "Cc")
    classes = np.select([is_space, np.isin(major_categories, ["L", "M", "N"])], [_SPACE, _LETTER], _SYMBOL)
    for first, last in zip(_IDEOGRAPH_RANGES[::3], _IDEOGRAPH_RANGES[2::3], strict=True):
        classes[ord(first) : ord(last) + 1] = _IDEOGRAPH
    needs_nfc = np.array([not unicodedata.is_normalized("NFC", character) for character in characters])
    needs_nfc |= (major_categories == "M") | ((units >= 0x1160) & (units < 0x1200))  # marks and Hangul jamo
    classes = classes[folded.clip(None, 0xFFFF)]
    hashes = compute_splitmix64(0, folded).astype(np.uint32) << 3 | classes | needs_nfc * _NEEDS_NFC
    counts = (categories == "Nd") | (categories == "Lu") << _COUNT_BITS | (units > 127) << 2 * _COUNT_BITS
    return np.where(classes == _SPACE, _SPACE, hashes).astype(np.uint32), counts * (classes != _SPACE)
