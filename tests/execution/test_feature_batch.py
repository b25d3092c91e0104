"""`FeatureBatch` against NumPy and SciPy, on random inputs."""

import ast
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import gpu_sampling as gs
from gpu_sampling.backends import cpu
from gpu_sampling.execution import open_pool
from gpu_sampling.execution.block import run_blocks
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.preprocessing.encoders.ngrams import NgramFeatures
from gpu_sampling.preprocessing.encoders.sparse_matrix import SparseMatrixEncoder
from gpu_sampling.preprocessing.inputs import open_input

ROW_COUNT = 40
ENCODER = SparseMatrixEncoder("X", 300, (3, 7))


@pytest.fixture(params=range(10))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def matrix(rng):
    return sparse.random_array((ROW_COUNT, ENCODER.n_columns), density=0.02, format="csr", rng=rng)


def encode_matrix(matrix):
    return ENCODER.encode_matrix(matrix, np.dtype(np.float64))


def assert_batch_encodes(batch, matrix):
    assert_array_equal(batch.sparse[0].matrix.toarray(), matrix.toarray())
    assert_array_equal(batch.fill_projections().dense, encode_matrix(matrix).fill_projections().dense)


def draw_selections(rng):
    start, stop = sorted(rng.integers(0, ROW_COUNT + 5, 2).tolist())
    indices = rng.integers(-ROW_COUNT, ROW_COUNT, 60)
    return [slice(start, stop), slice(None, None, -3), indices, indices[:0], rng.random(ROW_COUNT) < 0.3]


def split_rows(rng):
    """Consecutive slices that cover all rows. The first is empty."""
    boundaries = [0, 0, *sorted(rng.integers(0, ROW_COUNT, 4).tolist()), ROW_COUNT]
    return list(map(slice, boundaries, boundaries[1:]))


@pytest.fixture
def text_frame(rng):
    notes = [
        " ".join(map(str, rng.choice(["red", "ox", "tea", "café", "北京"], 12))) for _ in range(ROW_COUNT)
    ]
    return pd.DataFrame({"x": rng.normal(size=ROW_COUNT), "note": notes})


def test_row_selection_matches_numpy_and_scipy(rng, matrix):
    batch = encode_matrix(matrix).fill_projections()
    for rows in draw_selections(rng):
        assert_array_equal(batch[rows].dense, batch.dense[rows])
        assert_batch_encodes(batch[rows], matrix[rows])


def test_row_selection_keeps_text_with_its_row(rng, text_frame):
    batch = open_input(text_frame).source.take_rows(np.arange(ROW_COUNT))
    for rows in draw_selections(rng):
        assert batch[rows].sparse[0].cells.to_pylist() == text_frame["note"].to_numpy()[rows].tolist()


def test_concatenation_inverts_split(rng, matrix):
    batches = [encode_matrix(matrix[rows]) for rows in split_rows(rng)]
    batches = [batch.fill_projections() if rng.random() < 0.5 else batch for batch in batches]
    assert_batch_encodes(FeatureBatch.concatenate_batches(batches), matrix)


def test_concatenation_promotes_dtypes_like_numpy(rng):
    arrays = [rng.random((3, 2), np.float32), np.asfortranarray(rng.random((4, 2)))]
    result = FeatureBatch.concatenate_batches(list(map(FeatureBatch, arrays)))
    assert_array_equal(result.dense, np.concatenate(arrays), strict=True)


def test_concatenation_ignores_empty_dense_only_batches(matrix):
    empty = FeatureBatch(np.empty((0, ENCODER.width)))
    assert_batch_encodes(FeatureBatch.concatenate_batches([empty, encode_matrix(matrix), empty]), matrix)
    assert FeatureBatch.concatenate_batches([empty, empty]).shape == (0, ENCODER.width)


def test_pickling_keeps_sparse_features_and_deferred_projection(matrix):
    assert_batch_encodes(pickle.loads(pickle.dumps(encode_matrix(matrix))), matrix)


def test_sparse_features_stay_aligned_when_backend_resizes_blocks(rng, matrix):
    def stage_chunks(chunks, dtype):
        dense = np.concatenate(list(chunks))
        return filter(len, (dense[rows] for rows in split_rows(rng)))

    partition = SimpleNamespace(
        start=0, read_chunks=lambda: (encode_matrix(matrix[rows]) for rows in split_rows(rng))
    )
    results = list(
        run_blocks(lambda block: block, SimpleNamespace(stage_chunks=stage_chunks), np.float64, [partition])
    )
    assert results[-1][0] == ROW_COUNT
    for stop, block in results:
        assert_batch_encodes(block.batch, matrix[block.start : stop])


def test_dense_projection_is_computed_lazily_and_once(text_frame, monkeypatch):
    pool = open_pool(open_input(text_frame).source, cpu.name)
    row_counts = []
    compute_dense_projection = NgramFeatures.compute_dense_projection

    def count_rows(texts):
        row_counts.append(len(texts))
        return compute_dense_projection(texts)

    monkeypatch.setattr(NgramFeatures, "compute_dense_projection", count_rows)
    list(pool.map_blocks(lambda block: block.batch.sparse))
    assert row_counts == []
    list(pool.map_blocks(lambda block: block.take_values(np.array([1, 2]))))
    assert row_counts == [2]
    list(pool.map_blocks(lambda block: (block.values, block.values, block.slice_rows(0, 5).values)))
    assert row_counts == [2, ROW_COUNT]


def test_no_source_class_subclasses_ndarray():
    subclasses = [
        f"{path.name}: {node.name}"
        for path in Path(gs.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ClassDef) and any("ndarray" in ast.unparse(base) for base in node.bases)
    ]
    assert subclasses == []
