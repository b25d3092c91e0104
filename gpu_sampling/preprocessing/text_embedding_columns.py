"""Storing the vectors of a table's free-text columns, before any scan reads them."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from gpu_sampling.backends.array_utils import find_rows
from gpu_sampling.io.arrow import to_arrow
from gpu_sampling.io.table import Span, Table
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.encoders.free_text import TextEncoder
from gpu_sampling.preprocessing.feature_store import FeatureStore
from gpu_sampling.preprocessing.table_source import RowGroupEncoder, match_features
from gpu_sampling.preprocessing.text_embedding import add_texts, find_new_keys, hash_texts, list_segments

_MAX_SCRATCH_SEGMENTS = 16
_scratch_stores: list[FeatureStore] = []  # the last has recently scored texts, which are often scored again


def store_embeddings(
    encoding: TableEncoding, table: Table, open_job_store: Callable[[], FeatureStore] | None, device: str
) -> TableEncoding:
    """Encode the texts that are not yet stored, and return an encoding that reads the stored vectors.

    Without `open_job_store` the rows are being scored, so the store of the encoding's job is only read.
    """
    model = encoding.embedding_model
    assert model is not None
    if open_job_store is None:
        model.verify_directory()
    stores = model.stores[:1] or ((open_job_store(),) if open_job_store else ())
    is_scratch = open_job_store is None or not os.access(stores[0].directory.parent, os.W_OK)
    scratch = (_scratch_stores[:] or [FeatureStore()]) if is_scratch else []
    model = replace(model, device=device, stores=(*stores, *scratch))
    indices = dict(zip(encoding.input_names, match_features(encoding, table), strict=True))
    read_texts = partial(_iter_texts, [c for c in encoding.features if isinstance(c, TextEncoder)], indices)
    keys = table.reduce_spans(lambda span: _merge_keys(map(hash_texts, read_texts(span))), _merge_keys)
    if len(new_keys := find_new_keys(model, keys)):
        if len(list_segments(replace(model, stores=tuple(scratch)))) > _MAX_SCRATCH_SEGMENTS:
            model = replace(model, stores=(*stores, *(scratch := [FeatureStore()])))
            new_keys = find_new_keys(model, keys)
        _scratch_stores[:] = scratch or _scratch_stores
        chunks = (cells for span in table.spans for cells in read_texts(span))
        add_texts(model, _select_texts(chunks, new_keys), len(new_keys), table.paths)
    return encoding.replace_embedding_model(model)


def _iter_texts(columns: list[TextEncoder], indices: dict[str, int], span: Span) -> Iterator[pa.Array]:
    """Yield the distinct texts of each chunk of each column."""
    for chunks in RowGroupEncoder.from_span(span, columns, indices).iter_chunks():
        yield from (column.encode_sparse(chunks[column.name]).cells.unique() for column in columns)


def _merge_keys(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, np.int64), *arrays]))


def _select_texts(chunks: Iterable[pa.Array], sorted_keys: np.ndarray) -> Iterator[tuple[int, str]]:
    """Yield each of `sorted_keys` once, with its text."""
    is_pending = np.ones(len(sorted_keys) + 1, bool)
    for cells in chunks:
        indices, is_selected = find_rows(sorted_keys, keys := hash_texts(cells))
        is_selected &= is_pending[indices]
        is_pending[indices[is_selected]] = False
        texts = cells.filter(to_arrow(is_selected)).to_pylist()
        yield from zip(keys[is_selected].tolist(), texts, strict=True)
