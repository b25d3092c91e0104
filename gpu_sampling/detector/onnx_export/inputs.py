"""Writing a table as the inputs of a detector's ONNX model."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpu_sampling.detector.onnx_export.schema import InputSchema
from gpu_sampling.detector.serialization import load
from gpu_sampling.io.column_names import find_columns
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.output_formats import OutputBatch
from gpu_sampling.io.overwrite_policy import check_table_output, list_table_files
from gpu_sampling.io.writers import write_rows
from gpu_sampling.utils.object_storage import to_path

_BATCH_VALUES = 1 << 23


def write_onnx_inputs(
    detector_path: str,
    tables: Sequence[str],
    output: str | None,
    options: ReadOptions | None,
    history: Sequence[str] | None,
    device: str,
    *,
    force: bool,
) -> int:
    """Stream each row's ID, if the table has one, and its inputs to `output`. Return the row count."""
    sources = [*tables, *(history or ())]
    check_table_output(output, sources, detector_path, force=force)
    detector = load(detector_path, device=device)
    data, pool = detector.open_rows(tables, options=options, history=history)
    schema, step = InputSchema(detector.columns, pool, detector.kinds_), _BATCH_VALUES // pool.n_columns

    def make_batch(start: int) -> OutputBatch:
        assert data.table is not None
        rows, columns = np.arange(start, min(start + step, pool.n_rows)), {}
        if (index := find_columns([detector.id_column], data.table.names)[0]) is not None:
            columns[detector.id_column] = data.table.take_cells(rows).column(index)
        for name, values in schema.read_rows(data, pool, rows).items():
            columns[name] = pa.array(values if values.ndim == 1 else list(values))
        return {}, pa.table(columns)

    inputs = [*list_table_files(sources), to_path(detector_path)]
    write_rows(output, map(make_batch, range(0, pool.n_rows, step)), inputs=inputs)
    return pool.n_rows
