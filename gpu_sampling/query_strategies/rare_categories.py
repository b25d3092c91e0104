"""One row of each rare category, about which the labels of other categories carry no information."""

from itertools import zip_longest

import numpy as np

from gpu_sampling.backends.hashing import hash_rows
from gpu_sampling.query_strategies.query_batch import QueryBatch


def query_rare_categories(batch: QueryBatch, count: int) -> None:
    """Add one row per rare category that has not been queried, alternating between the columns.

    The most frequent categories come first, since their label is informative about the most rows.
    """
    outputs = batch.model.config.columns.iter_output_slices() if batch.model.config.columns else []
    columns = [(codes, span) for encoder, span in outputs if len(codes := encoder.rare_categories)]
    if not columns:
        return
    rows = np.append(batch.get_adaptive_sample(), batch.uniform_sample)
    rows = np.append(batch.queried, rows[~np.isin(rows, batch.excluded)])
    values, rows_by_column = batch.statistics.get_values(rows), []
    for codes, span in columns:
        hashes, first_indices = np.unique(hash_rows(values[:, span]), return_index=True)
        index_by_hash = dict(zip(hashes.tolist(), first_indices.tolist(), strict=True))
        indices = (index_by_hash.get(key, -1) for key in hash_rows(codes.astype(values.dtype)).tolist())
        rows_by_column.append([rows[index] for index in indices if index >= len(batch.queried)])
    interleaved = [row for group in zip_longest(*rows_by_column) for row in group if row is not None]
    batch.add_first_rows(np.array(interleaved, np.int64), count)
