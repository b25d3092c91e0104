"""A logistic regression on sparse features, and its weight in a blend with a model of the dense features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpu_sampling.backends.hashing import compute_splitmix64
from gpu_sampling.execution.feature_batch import CsrRows, SparseFeatures
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.serialization import StateDict, read_finite_array

WeightTables = tuple[np.ndarray, ...]  # for each sparse column, one float32 per feature

_SKETCH_WIDTH = 1024


def compute_idf_weights(sample: SparseFeatures) -> np.ndarray:
    """Return each feature's inverse document frequency, divided by its geometric mean magnitude.

    Features that occur at most twice get the same frequency, so it cannot reveal that one occurred.
    """
    counts, log_sums = np.zeros((2, sample.n_features))
    for csr in (csr for tile in sample.iter_tiles() for csr in tile):
        counts += np.bincount(csr.indices, minlength=sample.n_features)
        if csr.values is not None:
            log_sums += np.bincount(csr.indices, np.log(abs(csr.values)), sample.n_features)
    log_means = np.where(counts > 0, log_sums / counts.clip(1), log_sums.sum() / max(counts.sum(), 1))
    weights = np.log1p(len(sample) / counts.clip(2)) / np.exp(log_means)
    weights[0] = 0
    return weights.astype(np.float32)


def build_sparse_matrix(columns: Sequence[SparseFeatures], idf_weights: WeightTables) -> Any:
    """Return the (m, total feature count) float32 TF-IDF matrix to which a model's weights apply, as CSR."""
    from scipy import sparse

    def build_tile(tile: Sequence[CsrRows], weights: np.ndarray) -> Any:
        shape, matrices, squares = (len(tile[0].offsets) - 1, len(weights)), [], []
        for csr in tile:
            values = weights[csr.indices] * csr.weight
            if csr.values is not None:
                values = values * csr.values
            squares.append(csr.sum_rows(np.square(values)))
            indices, offsets = csr.indices.astype(np.int32), csr.offsets.astype(np.int32)
            matrices.append(sparse.csr_array((values, indices, offsets), shape))
        # One product normalises the rows, sums the matrices and merges repeated indices, without a sort.
        normalizer = sparse.diags_array(1 / _compute_norms(sum(squares)), format="csr").astype(np.float32)
        return sparse.hstack([normalizer] * len(tile)) @ sparse.vstack(matrices)

    blocks = [
        sparse.vstack([build_tile(tile, weights) for tile in column.iter_tiles()], "csr")
        for column, weights in zip(columns, idf_weights, strict=True)
    ]
    return sparse.hstack(blocks, "csr")


def compute_sparse_sketch(matrix: Any) -> np.ndarray:
    """Return dense unit rows that approximately preserve the cosines of `build_sparse_matrix`'s rows."""
    hashes = compute_splitmix64(0, matrix.indices).astype(np.uint32)
    return CsrRows(matrix.indices, matrix.indptr).compute_sketch(matrix.data, hashes, _SKETCH_WIDTH).T


@dataclass(frozen=True)
class SparseLinearModel:
    """For each column, Σ weight × x / √(Σ x²) over a row's features, where x is IDF weight × value.

    A repeated feature is added once per occurrence in both sums, because merging repeats would need a sort.
    """

    idf_weights: WeightTables
    weights: WeightTables
    intercept: float = 0.0
    dense_weight: float = 1.0  # the weight of the dense model's scores in the blend

    @classmethod
    def from_coefficients(
        cls, idf_weights: WeightTables, coefficients: np.ndarray, intercept: float = 0.0
    ) -> SparseLinearModel:
        """`coefficients` has one entry per column of `build_sparse_matrix`'s result."""
        ends = np.cumsum(list(map(len, idf_weights)))
        return cls(idf_weights, tuple(np.split(coefficients.astype(np.float32), ends[:-1])), intercept)

    def score_rows(self, columns: Sequence[SparseFeatures], n_rows: int) -> np.ndarray:
        """Return (m,) float64 on the host. Synthetic rows, which have no `columns`, get the intercept."""
        scores = (self.score_column(index, column) for index, column in enumerate(columns))
        return sum(scores, np.full(n_rows, self.intercept))

    def score_column(self, index: int, column: SparseFeatures) -> np.ndarray:
        weighted_sums, squares = self.compute_row_sums(index, column)
        return weighted_sums / _compute_norms(squares)

    def compute_row_sums(self, index: int, column: SparseFeatures) -> tuple[np.ndarray, np.ndarray]:
        """Return Σ weight × x and Σ x² for each row of `column`, the sparse column at `index`."""
        if (n_weights := len(self.idf_weights[index])) != column.n_features:
            raise InputError(
                f"The detector has {n_weights} weights for {column.n_features} features. Save it again."
            )
        table, tile_sums = self._lookup_tables[index], [np.zeros(0, np.complex64)]
        for tile in column.iter_tiles():
            tile_sums.append(np.zeros(len(tile[0].offsets) - 1, np.complex64))
            for csr in tile:
                addends = table.take(csr.indices)
                if csr.values is not None:
                    addends.real *= csr.values
                    addends.imag *= np.square(csr.values)
                csr_sums = csr.sum_rows(addends)
                if csr.weight != 1:
                    csr_sums = csr_sums.real * csr.weight + csr_sums.imag * (1j * csr.weight**2)
                tile_sums[-1] += csr_sums
        sums = np.concatenate(tile_sums)
        return sums.real, sums.imag

    @cached_property
    def _lookup_tables(self) -> list[np.ndarray]:
        """The addends of both sums as one complex number, so that they need one look-up and one addition."""
        pairs = zip(self.idf_weights, self.weights, strict=True)
        return [(idf * weights + 1j * idf * idf).astype(np.complex64) for idf, weights in pairs]

    def scale_scores(self, factor: float) -> SparseLinearModel:
        weights = tuple(table * np.float32(factor) for table in self.weights)
        return replace(self, weights=weights, intercept=self.intercept * factor)

    def to_dict(self) -> StateDict:
        columns = [{"factors": f, "weights": w} for f, w in zip(self.idf_weights, self.weights, strict=True)]
        return {"columns": columns, "intercept": self.intercept, "dense_weight": self.dense_weight}

    @classmethod
    def from_dict(cls, state: StateDict) -> SparseLinearModel:
        idf_weights, weights = [], []
        for column in state["columns"]:
            shape = (len(column["factors"]),)
            idf_weights.append(read_finite_array(column, "factors", shape).astype(np.float32))
            weights.append(read_finite_array(column, "weights", shape).astype(np.float32))
        intercept = float(read_finite_array(state, "intercept", ()))
        dense_weight = float(read_finite_array(state, "dense_weight", ()))
        return cls(tuple(idf_weights), tuple(weights), intercept, dense_weight)


class SparseFitResult(NamedTuple):
    model: SparseLinearModel
    held_out_scores: np.ndarray  # of the labelled rows, followed by the unlabelled rows


def _compute_norms(squares: Any) -> np.ndarray:
    return np.sqrt(squares, dtype=np.float64).clip(1e-20)
