"""Reading a table's rows as event records: a time, hashed keys and values."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.backends.hashing import compute_splitmix64
from gpu_sampling.io.arrow import is_numeric, to_arrow, to_numpy
from gpu_sampling.io.cell_hashes import hash_strings
from gpu_sampling.io.column_names import require_columns
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.table import Span, Table
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.column_profile import ColumnChunk
from gpu_sampling.preprocessing.encoders.base import ColumnEncoder
from gpu_sampling.preprocessing.encoders.timestamp import TimestampEncoder
from gpu_sampling.preprocessing.fitting import adapt_encoding
from gpu_sampling.preprocessing.history.spec import HistorySpec
from gpu_sampling.preprocessing.table_source import RowGroupEncoder


class EventReader:
    """Reads the events of one table. It is cheap to pickle."""

    def __init__(self, spec: HistorySpec, table: Table, options: ReadOptions) -> None:
        indices = require_columns(spec.input_names, table.names, "The history")
        table.check_columns_present(indices)
        encoding = TableEncoding(spec.encoders, table.n_rows)
        self._encoders = adapt_encoding(encoding, table, indices[: len(spec.encoders)], options).columns
        self._keys, self._indices = spec.key_columns, dict(zip(spec.input_names, indices, strict=True))
        keys, values = ("keys", np.uint64, (len(self._keys),)), ("values", float, (len(spec.value_columns),))
        self.dtype = np.dtype([("row", np.int64), ("time", float), keys, values])

    def iter_events(self, span: Span) -> Iterator[np.ndarray]:
        """Yield chunks of records. A row without a finite time is not an event."""
        time_encoder, *value_encoders = self._encoders
        columns = [*self._encoders, *map(ColumnEncoder, self._keys)]
        for chunks in RowGroupEncoder.from_span(span, columns, self._indices).iter_chunks():
            chunk = chunks[time_encoder.name]
            events = np.empty(len(chunk.rows), self.dtype)
            events["row"] = chunk.rows[0] + np.arange(len(events))
            if isinstance(time_encoder, TimestampEncoder):
                events["time"] = time_encoder.parse_unix_times(chunk)
            else:
                events["time"] = time_encoder.encode_chunks(chunk)[0]
            for j, name in enumerate(self._keys):
                events["keys"][:, j] = hash_keys(chunks[name])
            for j, encoder in enumerate(value_encoders):
                events["values"][:, j] = encoder.encode_chunks(chunks[encoder.name])[0]
            has_time = np.isfinite(events["time"])
            yield events if has_time.all() else events.compress(has_time)


def get_entity_keys(events: np.ndarray, spec: HistorySpec, entity: str) -> np.ndarray:
    return events["keys"][:, spec.key_columns.index(entity)] if entity else np.ones(len(events), np.uint64)


def hash_keys(chunk: ColumnChunk) -> np.ndarray:
    """Return a 64-bit hash of each cell, or 0 if it is missing. 1167, 1167.0 and "1167" have one hash."""
    cells = to_arrow(chunk.cells)
    if is_numeric(cells):
        with suppress(pa.ArrowInvalid):  # a fraction, or an overflow
            cells = cells.cast(pa.int64())
            if not chunk.cell_format.missing_tokens and (abs(to_numpy(cells)) < 10**18).all():
                return compute_splitmix64(0, to_numpy(cells))
    texts, codes = chunk.cell_format.parse_categories(cells)
    hashes = hash_strings(texts)
    is_integer = pc.match_substring_regex(texts, r"^-?0*\d{1,18}$")
    hashes[to_numpy(is_integer)] = compute_splitmix64(0, to_numpy(texts.filter(is_integer).cast(pa.int64())))
    return hashes[codes]


@np.errstate(over="ignore")
def merge_events(tables: list[np.ndarray]) -> np.ndarray:
    """Return the multiset union: an event occurs as often as in any one table. The first table's is kept."""
    if len(tables) == 1:
        return tables[0]
    identities = []
    for events in tables:
        hashes = np.zeros(len(events), np.uint64)
        values = np.nan_to_num(events["values"].astype(np.float32) + 0)  # a format may have rounded them
        for column in (events["time"].view(np.uint64), *events["keys"].T, *values.view(np.uint32).T):
            hashes = compute_splitmix64(0, hashes + column)
        ordered = hashes[order := np.argsort(hashes)]
        hashes[order] += (np.arange(len(order)) - np.searchsorted(ordered, ordered)).view(np.uint64)
        identities.append(hashes)
    return np.concatenate(tables).take(np.unique(np.concatenate(identities), return_index=True)[1])
