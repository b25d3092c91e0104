"""The samples of cells from which column types are inferred."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_sampling.io.arrow import Cells, cast_to_string, is_numeric, to_arrow, to_numpy
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.parallel import concatenate_lists
from gpu_sampling.io.table import Span, Table, read_rows
from gpu_sampling.utils.randomness import subsample_rows

HEAD_ROWS = 5_000
_UNIFORM_ROWS = 8_192
_SUFFICIENT_VALUES = 100


class ColumnSample(NamedTuple):
    cells: Cells
    cell_format: CellFormat
    rows: np.ndarray  # indices in the pool, up to a constant offset


def sample_head_rows(table: Table, indices: list[int]) -> dict[int, ColumnSample]:
    """Return each column's first cells, starting at its first non-missing value. This needs no scan."""
    return {j: _concatenate_samples(chunks) for j, chunks in _read_heads(table.get_head(), indices).items()}


def sample_uniform_rows(table: Table, heads: dict[int, ColumnSample]) -> dict[int, ColumnSample]:
    """Sample the entire pool. A mostly missing column keeps its head sample if that has more values."""
    if table.n_rows <= HEAD_ROWS or not heads:
        return heads
    rows = subsample_rows(table.n_rows, _UNIFORM_ROWS, 0, "columns")
    chunks = table.reduce_spans(partial(_sample_span, list(heads), rows), concatenate_lists)
    samples = map(_concatenate_samples, zip(*chunks, strict=True))
    return {
        j: sample if _count_values(sample) >= max(_count_values(head), 1) else head
        for (j, head), sample in zip(heads.items(), samples, strict=True)
    }


def _sample_span(indices: list[int], rows: np.ndarray, span: Span) -> list[list[ColumnSample]]:
    start, fragment, row_group = span
    local_rows = rows[slice(*np.searchsorted(rows, (start, start + row_group.n_rows)))] - start
    fields, cell_format = [fragment.columns[j].field for j in indices], fragment.cell_format
    chunks = read_rows(row_group, fields, local_rows) if len(local_rows) else ()
    return [[ColumnSample(cells, cell_format, start + rows) for cells in chunk] for rows, chunk in chunks]


def _count_values(sample: ColumnSample) -> int:
    """Count the non-missing cells, up to `_SUFFICIENT_VALUES`."""
    values, text_indices = sample.cell_format.parse_numbers(sample.cells)
    return min(int(np.count_nonzero(values == values)) + len(text_indices), _SUFFICIENT_VALUES)


def _read_heads(table: Table, pending: list[int]) -> dict[int, list[ColumnSample]]:
    heads: dict[int, list[ColumnSample]] = {j: [] for j in pending}
    n_remaining, head_rows = dict.fromkeys(pending, HEAD_ROWS), np.arange(HEAD_ROWS)
    for _, fragment, row_group in table.spans:
        pending = [j for j in pending if n_remaining[j]]
        for chunk in row_group.read_chunks([fragment.columns[j].field for j in pending]) if pending else ():
            for j, cells in zip(pending, chunk, strict=True):
                start = 0 if heads[j] else find_first_value(cells, fragment.cell_format)
                if len(cells := cells[start : start + n_remaining[j]]):
                    rows = head_rows[-n_remaining[j] :][: len(cells)]
                    heads[j].append(ColumnSample(cells, fragment.cell_format, rows))
                    n_remaining[j] -= len(cells)
            if not any(n_remaining.values()):
                return heads
    return heads


def find_first_value(cells: Cells, cell_format: CellFormat) -> int:
    """Return the index of the first non-missing cell, or `len(cells)` if there is none."""
    for prefix in (cells[:1], cells):
        values, text_indices = cell_format.parse_numbers(prefix)
        if len(values) and values[0] == values[0]:
            return 0
        if len(indices := np.concatenate([np.flatnonzero(values == values)[:1], text_indices[:1]])):
            return int(indices.min())
    return len(cells)


def _concatenate_samples(samples: Sequence[ColumnSample]) -> ColumnSample:
    """The files of one pool may differ in a column's type and in their decimal mark."""
    if not samples:
        return ColumnSample(np.empty(0), CellFormat(), np.arange(0))
    samples = list(map(_cast_long_integers_to_string, samples))
    if len(samples) == 1 and is_numeric(samples[0].cells):
        return samples[0]._replace(cells=to_numpy(samples[0].cells))
    columns, formats, sample_rows = zip(*samples, strict=True)
    common_format = max(formats, key=lambda cell_format: cell_format.is_decimal_known)
    if all(map(is_numeric, columns)):
        cells = np.concatenate(list(map(to_numpy, columns)))
    elif len(types := {to_arrow(column).type for column in columns}) == 1 and types != {pa.string()}:
        cells = pa.concat_arrays(columns)
    else:
        cells = pa.concat_arrays([_convert_decimal_mark(sample, common_format.decimal) for sample in samples])
    return ColumnSample(cells, common_format, np.concatenate(sample_rows))


def _cast_long_integers_to_string(sample: ColumnSample) -> ColumnSample:
    """With a null, integers become floats, which would round long IDs. As text they stay exact."""
    cells = sample.cells
    if isinstance(cells, pa.IntegerArray) and cells.null_count and (abs(to_numpy(cells)) >= 1e15).any():
        return sample._replace(cells=cast_to_string(cells))
    return sample


def _convert_decimal_mark(sample: ColumnSample, decimal: str) -> pa.Array:
    cells, cell_format = cast_to_string(sample.cells), sample.cell_format
    if cell_format.decimal == decimal or len(cell_format.parse_numbers(cells)[1]):
        return cells
    return pc.replace_substring(pc.replace_substring(cells, decimal, ""), cell_format.decimal, decimal)
