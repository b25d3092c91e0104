"""Nearest-neighbour search by a phrase or by example rows, for finding a first positive."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.types import Array, Gaussians
from gpu_sampling.execution import Block
from gpu_sampling.execution.arguments import validate_rows
from gpu_sampling.execution.feature_batch import SparseFeatures, list_indices
from gpu_sampling.execution.ranking import select_lowest_rows
from gpu_sampling.models.sparse.model import SparseLinearModel, build_sparse_matrix
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.embedding_model import EmbeddingModel
from gpu_sampling.preprocessing.scaling import RobustScaler
from gpu_sampling.query_strategies.query_batch import DistinctRows
from gpu_sampling.training.dataset_statistics import DatasetStatistics
from gpu_sampling.utils.errors import InputError

MAX_EXAMPLES = 1000

_NORM_SAMPLE_ROWS = 500
_MIN_SLICE_ROWS = 4096
_NGRAM_WEIGHT = 0.5  # in a search by meaning
_MIN_STEM_LENGTH, _MAX_SUFFIX_LENGTH = 5, 3
_STOP_WORD_FREQUENCY = 0.05  # a word in a larger fraction of rows is no match, unless the phrase has no rarer


def query_similar_rows(
    statistics: DatasetStatistics,
    queried: np.ndarray,
    n: int,
    like: Any,
    held_out: Collection[int] = (),
    columns: TableEncoding | None = None,
) -> np.ndarray:
    """Return the nearest rows first, excluding duplicates of `queried`, of the examples and of each other."""
    if isinstance(like, str):
        query = _Query.from_phrase(statistics, like, columns.embedding_model if columns else None)
    else:
        example_rows = np.unique(validate_rows(like, statistics.pool.n_rows, "like"))
        query, queried = _Query.from_rows(statistics, example_rows), np.append(queried, example_rows)
    batch, depth = DistinctRows(statistics, queried, held_out), 2 * n + len(queried)
    while len(batch.selected) < n:
        rows = select_lowest_rows(statistics.pool, query.compute_distances, depth, batch.excluded)
        # Recomputed on the host, since rounding depends on the block shape and the device.
        distances = np.zeros(0)
        if len(rows):
            distances = query.compute_distances(Block.from_host(statistics.get_batch(rows))).round(9)
        batch.add_first_rows(rows[np.lexsort((rows, distances))], n - len(batch.selected))
        if len(rows) < depth:
            break
        depth *= 8  # the nearest rows were mostly duplicates
    if query.pattern and not len(batch.selected):
        raise InputError(f"No new row matches {like.strip()!r}. Try other words.")
    return batch.selected


@dataclass(frozen=True)
class _Query:
    """The distance is the squared distance to the nearest example, minus the sparse cosine similarity."""

    scaling: RobustScaler  # scaled so that two random rows are about 1 apart
    examples: np.ndarray  # their dense features; empty if only sparse features are compared
    sparse_model: SparseLinearModel
    norm_offsets: list[float]  # added to each row's squared norm, or the shortest texts would rank first
    pattern: str = ""  # a row whose text does not match this regular expression is infinitely distant

    @classmethod
    def from_rows(cls, statistics: DatasetStatistics, rows: np.ndarray) -> _Query:
        if not 0 < len(rows) <= MAX_EXAMPLES:
            raise InputError(f"Name 1 to {MAX_EXAMPLES:,} rows to pick others like; got {len(rows):,}.")
        weights, examples = _compute_weights(statistics, ~statistics.projection_mask), np.zeros(0)
        if weights.any():
            examples = (statistics.get_features(rows) * weights).astype(np.float64)
        sparse_model, norm_offsets = _build_sparse_model(statistics, statistics.get_batch(rows).sparse)
        return cls(statistics.scaling.apply_weights(weights), examples, sparse_model, norm_offsets)

    @classmethod
    def from_phrase(cls, statistics: DatasetStatistics, phrase: str, model: EmbeddingModel | None) -> _Query:
        """With a `model`, rows are compared by meaning too, and need not contain a word of the phrase."""
        from gpu_sampling.io.arrow import to_string_array
        from gpu_sampling.preprocessing.encoders.ngrams import NgramFeatures

        sample = statistics.get_batch(statistics.uniform_sample[:_NORM_SAMPLE_ROWS])
        if not (columns := sample.sparse) or not isinstance(columns[0], NgramFeatures):
            raise InputError(
                "No feature is free text, so a phrase cannot be searched for. Name some rows instead."
            )
        if not phrase.strip():
            raise InputError("The phrase to search for is empty.")
        features = NgramFeatures(to_string_array([phrase.strip()]))
        sparse_model, norm_offsets = _build_sparse_model(statistics, [features] * len(columns))
        if model:
            values, coordinates = sample.dense[:1].copy(), list_indices(sample.embedding_columns)
            values[0, coordinates] = np.tile(model.encode_texts([phrase.strip()])[0], len(columns))
            is_used = np.isin(np.arange(len(statistics.variances)), coordinates)
            scaling = statistics.scaling.apply_weights(_compute_weights(statistics, is_used))
            example = scaling.transform(values, cpu).astype(np.float64)
            return cls(scaling, example, sparse_model.scale_scores(_NGRAM_WEIGHT), norm_offsets)
        words = features.tokenize_row(0)[1].cells.to_pylist() or [phrase.strip()]
        patterns = list(map(_build_word_pattern, words))
        frequencies = np.array([_match_rows(columns, pattern).mean() for pattern in patterns])
        pattern = "|".join(compress(patterns, frequencies <= max(_STOP_WORD_FREQUENCY, frequencies.min())))
        return cls(statistics.scaling, np.zeros(0), sparse_model, norm_offsets, pattern)

    def compute_distances(self, block: Block) -> Array:
        distances = self._compute_dense_distances(block)
        for index, sparse in enumerate(block.batch.sparse):
            products, squared_norms = self.sparse_model.compute_row_sums(index, sparse)
            similarities = products / np.sqrt(squared_norms + self.norm_offsets[index])
            distances -= block.backend.xp.asarray(similarities.astype(distances.dtype))
        if self.pattern:
            penalties = np.where(_match_rows(block.batch.sparse, self.pattern), 0, -np.inf)
            distances -= block.backend.xp.asarray(penalties.astype(distances.dtype))
        return distances

    def _compute_dense_distances(self, block: Block) -> Array:
        backend = block.backend
        distances = backend.xp.zeros(len(block), backend.min_stable_dtype)
        if not len(self.examples):
            return distances
        # Their log densities are −‖x − example‖², which a GPU sums from differences, without cancellation.
        shape = self.examples.shape
        gaussians = Gaussians(self.examples, np.full(shape, 2**0.5), np.zeros(shape[0]))
        # This bounds the temporary arrays of a slice to about one value per row of the block.
        step = max(_MIN_SLICE_ROWS, len(distances) // sum(self.examples.shape))
        for rows in (slice(start, start + step) for start in range(0, len(distances), step)):
            features = self.scaling.transform(block.values[rows], backend).astype(distances.dtype, copy=False)
            distances[rows] = -backend.compute_log_densities(features, gaussians).max(axis=0)
        return distances


def _compute_weights(statistics: DatasetStatistics, is_used: np.ndarray) -> np.ndarray:
    return is_used / np.sqrt(2 * statistics.variances[is_used].sum() + 1e-9)


def _build_word_pattern(word: str) -> str:
    """Return an RE2 pattern for the word's stem, and for a long word also in compounds or with one typo."""
    word, start, end = unicodedata.normalize("NFKD", word), "(?:^|[^a-z])", "s?(?:$|[^a-z])"
    if not word.isalpha() or len(word) < _MIN_STEM_LENGTH:
        return (start if word.isascii() else "") + re.escape(word)
    typos = [rf"{word[:i]}\S?{word[i]}?{word[i + 1 :]}" for i in range(len(word))]
    typos += [word[:i] + word[i + 1] + word[i] + word[i + 2 :] for i in range(len(word) - 1)]
    stem = word[: max(_MIN_STEM_LENGTH, len(word) - _MAX_SUFFIX_LENGTH)]
    return f"{word}|{start}(?:{stem}|(?:{'|'.join(typos)}){end})"


def _match_rows(columns: Sequence[Any], pattern: str) -> np.ndarray:
    """Mask the rows in which any of the `NgramFeatures` in `columns` matches `pattern`."""
    import pyarrow.compute as pc

    from gpu_sampling.io.arrow import to_numpy

    texts = (pc.utf8_normalize(column.cells, "NFKD") for column in columns)
    return np.any([to_numpy(pc.match_substring_regex(text, f"(?i){pattern}")) for text in texts], axis=0)


def _build_sparse_model(
    statistics: DatasetStatistics, sparse: Sequence[SparseFeatures]
) -> tuple[SparseLinearModel, list[float]]:
    """Return a model of the dot product with the mean of `sparse`, and each column's median squared norm."""
    if not sparse:
        return SparseLinearModel((), ()), []
    centroid = build_sparse_matrix(sparse, statistics.idf_weights).mean(axis=0)
    model = SparseLinearModel.from_coefficients(statistics.idf_weights, centroid)
    sample = statistics.get_batch(statistics.uniform_sample[:_NORM_SAMPLE_ROWS]).sparse
    squared_norms = (model.compute_row_sums(index, column)[1] for index, column in enumerate(sample))
    return model, [float(np.median(norms)) + 1e-9 for norms in squared_norms]
