"""Hashed n-grams, compared with scikit-learn's analyzers."""

import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from messages import make_messages
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import CountVectorizer

from gpu_sampling.io.arrow import to_string_array
from gpu_sampling.models.sparse.model import SparseLinearModel, build_sparse_matrix, compute_idf_weights
from gpu_sampling.preprocessing.encoders import ngrams
from gpu_sampling.preprocessing.encoders.ngrams import NgramFeatures


def hash_ngrams(texts):
    """Return, for each row, the feature indices of each of the five n-gram types."""
    return [
        [[j for j in csr.indices[csr.offsets[i] : csr.offsets[i + 1]].tolist() if j] for csr in tile]
        for tile in NgramFeatures(to_string_array(texts)).iter_tiles()
        for i in range(len(tile[0].offsets) - 1)
    ]


@pytest.mark.parametrize("script", ["Latin", "Cyrillic", "Chinese"])
def test_hashes_correspond_to_scikit_learn_ngrams(script):
    texts = [*make_messages(30, script=script)[0], "It's 10:30, OK?", "a", "", "x  y\r\nz"]
    vectorizers = [CountVectorizer(analyzer="char", ngram_range=(n, n)) for n in (2, 3, 4)] + [
        CountVectorizer(ngram_range=(n, n), token_pattern="[一-鿿]|\\w+") for n in (1, 2)
    ]
    for ngram_type, vectorizer in enumerate(vectorizers):
        expected = [vectorizer.build_analyzer()(f" {sentence} " if sentence else "") for sentence in texts]
        rows = [
            (ngram_texts, indices[ngram_type])
            for sentence, ngram_texts, indices in zip(texts, expected, hash_ngrams(texts), strict=True)
            if sentence
        ]
        pairs = {pair for ngram_texts, indices in rows for pair in zip(ngram_texts, indices, strict=True)}
        n_ngrams = len({ngram for ngram, _ in pairs})
        n_features = len({index for _, index in pairs})
        assert len(pairs) == n_ngrams
        assert n_features > 0.98 * n_ngrams


@pytest.mark.parametrize(
    ("text", "equivalent"),
    [
        ("Crème BRÛLÉE", unicodedata.normalize("NFD", "crème brûlée")),
        ("한국어 문장", unicodedata.normalize("NFD", "한국어 문장")),
        ("ＡＢＣ１２３ ΟΔΟΣ", "abc123 οδος"),
        ("two \t\r\n words\0here", "two words here"),
    ],
)
def test_equivalent_texts_have_equal_features(text, equivalent):
    assert hash_ngrams([text]) == hash_ngrams([equivalent])


@given(st.lists(st.text(max_size=12), min_size=1, max_size=8), st.integers(1, 40))
def test_row_encoding_is_independent_of_other_rows(texts, tile_bytes):
    column = NgramFeatures(to_string_array(texts))
    weights = np.sin(np.arange(NgramFeatures.n_features, dtype=np.float32))
    model = SparseLinearModel((compute_idf_weights(column),), (weights,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngrams, "_TILE_BYTES", tile_bytes)
        batch_indices = hash_ngrams(texts)
        projection = column.compute_dense_projection()
        scores = model.score_column(0, column)
    for i, sentence in enumerate(texts):
        assert hash_ngrams([sentence]) == [batch_indices[i]]
        assert_array_equal(column[i : i + 1].compute_dense_projection()[:, 0], projection[:, i])
        assert model.score_column(0, column[np.array([i])]) == scores[i]
    assert_allclose(build_sparse_matrix([column], model.idf_weights) @ model.weights[0], scores, atol=1e-5)


def test_projection_has_text_statistics_and_depends_on_word_order():
    cells = to_string_array(["Dog bites 12 mén", "Mén bites 12 dog", ""])
    projection = NgramFeatures(cells).compute_dense_projection()
    assert_allclose(projection[:5, 0], [16, 4 / 17, 2 / 17, 1 / 17, 1 / 17])
    assert_array_equal(projection[:5, 0], projection[:5, 1])
    assert projection[5:, 0] @ projection[5:, 1] > 0.99
    assert (projection[5:, 0] != projection[5:, 1]).any()
    assert np.isnan(projection[0, 2])
    assert not projection[1:, 2].any()
