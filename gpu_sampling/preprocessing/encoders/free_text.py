"""Free-text columns in any script. Feature hashing needs no vocabulary, so nothing is fitted.

With an embedding model, the text's vector follows the dense projection of its n-grams.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow.compute as pc

from gpu_sampling.execution.feature_batch import ColumnGroup
from gpu_sampling.io.arrow import fill_null_strings, get_string_buffers, to_arrow, to_numpy, to_string_array
from gpu_sampling.io.options import MAX_CATEGORIES, MAX_COLUMNS
from gpu_sampling.preprocessing.column_profile import HIGH_CARDINALITY, ColumnChunk, ColumnProfile
from gpu_sampling.preprocessing.embedding_model import EmbeddingModel
from gpu_sampling.preprocessing.encoders.base import UNUSUAL_FRACTION, ColumnEncoder, format_percent
from gpu_sampling.preprocessing.encoders.ngrams import SKETCH_WIDTH, TEXT_STATISTICS, NgramFeatures
from gpu_sampling.preprocessing.text_embedding import embed_texts
from gpu_sampling.utils.serialization import StateDict, declare_field

_PROJECTION_WIDTH = len(TEXT_STATISTICS) + SKETCH_WIDTH
_MAX_CATEGORY_LENGTH = 200  # the mean, in characters
_MAX_CATEGORY_SENTENCES = 200  # up to this many distinct sentences that repeat are a category
_MAX_MISSING_TOKEN_BYTES = 7
_TOKEN_BOUNDARY = (  # the listed scripts put no space between words
    r"[\s,;|/\[\]{}]+|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
_WORD_BOUNDARY = r"[\s=:]+|\p{Ll}\p{Lu}\p{Ll}"  # also within the identifiers of a log message
_MESSAGE = r"^\p{Ll}{2}.*\s|\s\p{Ll}{2}|\pL=[^=]"  # a lower-case word among others, or key=value
_LOG_TERM = r"(?i)\b(err(or)?|warn(ing)?|fatal|fail(ed|ure)?|exception|timeout|refused|denied|HTTP/\d)\b"
_MESSAGE_NAME_TOKENS = {"message", "msg", "content", "log", "text"}


@dataclass(frozen=True)
class TextEncoder(ColumnEncoder):
    model: EmbeddingModel | None = declare_field("embedding", default=None)

    column_type = "text"
    heading = "Free text"
    is_vector = True

    @classmethod
    def is_applicable(cls, profile: ColumnProfile) -> bool:
        if not profile.has_non_numeric:
            return False
        if pc.mean(pc.utf8_length(profile.distinct)).as_py() > _MAX_CATEGORY_LENGTH:
            return True
        boundaries = to_numpy(pc.count_substring_regex(values := profile.distinct[:1000], _TOKEN_BOUNDARY))
        is_message = 2 * pc.match_substring_regex(values, _MESSAGE).true_count > len(values)
        is_message = is_message and to_numpy(pc.count_substring_regex(values, _WORD_BOUNDARY)).mean() >= 2
        is_log = 10 * pc.match_substring_regex(values, _LOG_TERM).true_count > len(values)  # in any case
        is_message |= (is_log or profile.has_name_token(_MESSAGE_NAME_TOKENS)) and boundaries.mean() > 0.9
        if profile.is_mostly_unique or len(profile.category_counts or ()) > MAX_CATEGORIES:
            # A requested ID becomes a category, so a requested column needs fewer tokens to be text.
            return bool(is_message or boundaries.mean() >= (0.5 if profile.is_requested else 2))
        # Among values that repeat, long names are capitalised and have similar token counts.
        is_varied = boundaries.mean() >= 5 and boundaries.std() >= 2
        return len(values) > _MAX_CATEGORY_SENTENCES and bool(is_message or is_varied)

    @cached_property
    def output_names(self) -> list[str]:
        statistics = [f"{self.name}: {statistic}" for statistic in TEXT_STATISTICS]
        coordinates = [f"{self.name}[{j}]" for j in range(self.model.dimension if self.model else 0)]
        return statistics + [f"{self.name}#{j}" for j in range(SKETCH_WIDTH)] + coordinates

    def encode_chunks(self, *chunks: ColumnChunk) -> np.ndarray:
        """The dense projection of `encode_sparse` is deferred, so its outputs only mark missing values."""
        outputs = np.zeros((self.width, len(chunks[0].cells)), np.float32)
        _, offsets = get_string_buffers(cells := self.encode_sparse(*chunks).cells)
        outputs[0, np.diff(offsets) == 0] = np.nan
        if self.model:
            outputs[_PROJECTION_WIDTH:] = embed_texts(self.model, cells).T
        return outputs

    def get_column_group(self, start: int) -> ColumnGroup:
        stop = start + _PROJECTION_WIDTH
        embedding = slice(stop, start + self.width) if self.model else None
        return ColumnGroup(slice(start, stop), slice(stop - SKETCH_WIDTH, stop), True, embedding)

    def encode_sparse(self, *chunks: ColumnChunk) -> NgramFeatures:
        """Missing values become "", and the apostrophe that escapes a formula in our output is removed."""
        (chunk,) = chunks
        cells, tokens = fill_null_strings(chunk.cells), chunk.cell_format.missing_tokens
        max_token_bytes = max([_MAX_MISSING_TOKEN_BYTES, *(len(token.encode()) for token in tokens)])
        if len(cells) == 1:
            if len((text := cells.to_pylist()[0].strip()).encode()) <= max_token_bytes or text[0] == "'":
                (text,), _ = chunk.cell_format.list_categories(to_string_array([text]))
            return NgramFeatures(to_string_array([text]))
        data, offsets = get_string_buffers(cells := pc.utf8_trim_whitespace(cells))
        needs_parsing = np.diff(offsets) <= max_token_bytes
        if len(data):
            needs_parsing |= data.take(offsets[:-1], mode="clip") == ord("'")
        if needs_parsing.any():
            mask = to_arrow(needs_parsing)
            texts, indices = chunk.cell_format.parse_categories(cells.filter(mask))
            cells = pc.replace_with_mask(cells, mask, texts.take(to_arrow(indices)))
        return NgramFeatures(cells)

    def explain_value(self, row: np.ndarray, pool: np.ndarray) -> str | None:
        """The fallback for a row that has no token attributions."""
        if np.isnan(row[0]):
            return super().explain_value(row, pool)
        fractions = (pool[:, : len(TEXT_STATISTICS)] >= row[: len(TEXT_STATISTICS)]).mean(axis=0)
        if fractions.min() > UNUSUAL_FRACTION / len(TEXT_STATISTICS):
            return None
        statistic = TEXT_STATISTICS[fractions.argmin()]
        return f"in the highest {format_percent(fractions.min())} by its {statistic}"

    def describe_column(self) -> str:
        return f"{self.name!r} (embedded by {self.model.name})" if self.model else repr(self.name)

    def to_dict(self) -> StateDict:
        state = super().to_dict()
        if model := state.pop("embedding"):
            state["embedding"] = model.to_dict()
        return state

    @classmethod
    def from_dict(cls, state: StateDict) -> Self:
        if entry := state.get("embedding"):
            state = state | {"embedding": EmbeddingModel.from_dict(entry)}
        return super().from_dict(state)

    def is_valid(self) -> bool:
        return self.model is None or 0 < self.model.dimension <= MAX_COLUMNS


def has_phrases(profile: ColumnProfile) -> bool:
    """Whether values that are too short or too few to be free text are still worth an embedding model."""
    has_words = to_numpy(pc.match_substring_regex(values := profile.distinct[:1000], r"\pL{2}"))
    boundaries = to_numpy(pc.count_substring_regex(values, _TOKEN_BOUNDARY)) * has_words
    return bool(boundaries.mean() >= (0.5 if len(values) > HIGH_CARDINALITY else 2))
