"""Encoding records (dicts, one for each row) without building a table. Each is read as a one-row table is."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.readers import frames
from gpu_sampling.io.table import Table
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.column_profile import ColumnChunk
from gpu_sampling.preprocessing.fitting import adapt_encoding, adapt_options
from gpu_sampling.preprocessing.table_source import choose_dtype, encode_columns, match_features
from gpu_sampling.utils.errors import InputError

type Record = Mapping[Any, Any]
type _Plan = tuple[dict[str, Any], TableEncoding]  # the record's key for each input, and the adapted encoding

_MAX_PLANS = 1024
# Text that adapts no encoder, unless the pool has decimal commas: a plain numeral, an ISO date, or no digit.
_STANDARD_TEXT = re.compile(r"-?\d+(\.\d+)?|\d{4}-\d\d-\d\d.*|\D*")


class RecordEncoder:
    """Caches plans, which depend only on a record's keys and on the formats of its text cells."""

    def __init__(self, encoding: TableEncoding) -> None:
        self._encoding, self._options = encoding, adapt_options(ReadOptions(), encoding)
        self._cell_format, self._plans = CellFormat.from_options(self._options), dict[Hashable, _Plan]()
        self._adaptive = [
            c for c in encoding.columns if c.adapts_to_format and c.name in encoding.input_names
        ]
        marks = (getattr(c, name, "") for c in self._adaptive for name in ("decimal", "table_decimal"))
        self._has_decimal_commas = "," in marks

    def encode_records(self, records: Sequence[Record]) -> FeatureBatch:
        """Records with equal keys, formats and types are encoded together, so none affects another."""
        if len(records) == 1:
            return self._encode_group(records, np.arange(1), self._find_plan(records[0]))
        groups = defaultdict[Hashable, list[int]](list)
        plans = []
        for index, record in enumerate(records):
            try:
                plans.append(plan := self._find_plan(record))
            except InputError as error:
                raise InputError(f"The dict at index {index} is invalid. ", *error.parts) from error
            groups[id(plan), *(frames.classify_value(record[key]) for key in plan[0].values())].append(index)
        batches = [
            self._encode_group([records[i] for i in g], np.array(g), plans[g[0]]) for g in groups.values()
        ]
        return FeatureBatch.concatenate_batches(batches)[np.concatenate([*groups.values()]).argsort()]

    def _encode_group(self, records: Sequence[Record], rows: np.ndarray, plan: _Plan) -> FeatureBatch:
        (keys, encoding), chunks = plan, {}
        for name, key in keys.items():
            cells = frames.convert_values([record[key] for record in records])
            chunks[name] = ColumnChunk(name, cells, self._cell_format, frames.DICT_SOURCE_NAME, rows)
        dtype = choose_dtype(encoding, lambda name: [frames.get_arrow_type(chunks[name].cells)])
        return encode_columns(encoding.features, chunks, dtype)

    def _find_plan(self, record: Record) -> _Plan:
        keys, _ = plan = self._get_plan(all_keys := tuple(record), ())
        texts = [(c, text) for c in self._adaptive if isinstance(text := record[keys[c.name]], str)]
        if not self._has_decimal_commas and all(_STANDARD_TEXT.fullmatch(text) for _, text in texts):
            return plan
        return self._get_plan(all_keys, tuple((keys[c.name], c.mask_text(text)) for c, text in texts))

    def _get_plan(self, keys: tuple[Any, ...], texts: tuple[tuple[Any, str], ...]) -> _Plan:
        if (plan := self._plans.get((keys, texts))) is None:
            table = Table([frames.make_record_fragment([dict.fromkeys(keys) | dict(texts)], self._options)])
            indices = match_features(self._encoding, table)
            ordered, names = frames.sort_index_keys(list(keys)), self._encoding.input_names
            input_keys = {name: ordered[j] for name, j in zip(names, indices, strict=True)}
            plan = input_keys, adapt_encoding(self._encoding, table, indices, self._options)
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[keys, texts] = plan
        return plan
