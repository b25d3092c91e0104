"""The inputs of a detector's ONNX model, and their values for a table. This needs no ONNX library."""

from collections.abc import Collection

import numpy as np

from gpu_sampling.execution import Pool
from gpu_sampling.io.column_names import ORIGINAL_SUFFIX
from gpu_sampling.preprocessing.column_encoding import TableEncoding, list_inputs
from gpu_sampling.preprocessing.column_profile import ColumnChunk
from gpu_sampling.preprocessing.inputs import InputData
from gpu_sampling.preprocessing.onnx_inputs import OnnxInput
from gpu_sampling.utils.errors import InputError, Option


class InputSchema:
    def __init__(self, columns: TableEncoding | None, pool: Pool, kinds: Collection[str]) -> None:
        """Raise InputError if a column has no ONNX input. Numbers without names are one input, X."""
        self.dtype, self.output_names = pool.dtype, ["score", "probability", "flagged", "in_range"]
        self.output_names += ["kind", *(f"probability_{name}" for name in kinds)] if len(kinds) else []
        matrix = OnnxInput("X", "The rows. NaN is a missing value.", pool.dtype.type, (pool.n_columns,))
        self.columns, self.inputs = None, {"X": matrix}
        if columns is None or (
            columns.is_passthrough and not columns.has_header and columns.features == columns.columns
        ):
            return
        names = set(list_inputs(columns.cell_features))  # with a date that is only another date's reference
        encoders = [c for c in columns.columns if c.name in names]
        encoders += columns.features[len(columns.cell_features) :]
        if refused := [encoder for encoder in encoders if not encoder.onnx_inputs]:
            listed = ", ".join(f"{encoder.name!r} ({encoder.heading.lower()})" for encoder in refused)
            raise InputError(
                f"ONNX has no standard operators to encode {listed}. Supply dense vectors instead, or "
                "leave the column out with ",
                Option("ignore", [encoder.name for encoder in refused]),
                ". That turns any audit into training labels, so try it on a copy of the job.",
            )
        self.columns, self.inputs = columns, {}
        for spec in (spec for encoder in encoders for spec in encoder.onnx_inputs):
            name = spec.column
            while name in (*self.output_names, *self.inputs) or (name != spec.column and name in names):
                name += ORIGINAL_SUFFIX
            self.inputs[name] = spec

    def read_rows(self, data: InputData, pool: Pool, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the inputs of `rows`. `data` may be in another file format than the training pool."""
        dense = pool.take_rows(rows).dense
        if self.columns is None:
            return {"X": dense.astype(self.inputs["X"].dtype)}
        values: dict[str, np.ndarray] = {}
        for column, outputs in self.columns.iter_output_slices():
            arrays = [dense[:, outputs]] if column.is_vector else dense[:, outputs].T
            values |= dict(zip((spec.column for spec in column.onnx_inputs), arrays, strict=False))
        if data.table and data.columns and (cells := data.take_input_cells(rows)):
            fragment, names = data.table.fragments[0], set(list_inputs(self.columns.cell_features))
            for column in data.columns.columns:
                if column.name in names:
                    array = cells[column.name].combine_chunks()
                    chunk = ColumnChunk(column.name, array, fragment.cell_format, fragment.source_name, rows)
                    if (converted := column.convert_to_onnx_inputs(chunk)) is not None:
                        values[column.name] = converted
        inputs = self.inputs.items()
        return {name: np.ascontiguousarray(values[spec.column], spec.dtype) for name, spec in inputs}
