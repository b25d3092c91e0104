"""The ONNX model of a detector, assembled from the parts that its encoders and models build."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gpu_sampling.detector.detector import Detector
from gpu_sampling.detector.onnx_export.schema import InputSchema
from gpu_sampling.io.arrow import to_string_array
from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.preprocessing.column_encoding import TableEncoding
from gpu_sampling.preprocessing.onnx_inputs import OnnxBlock, OnnxLookup
from gpu_sampling.utils.onnx_graph import Graph, Tensor


def build_model(
    detector: Detector, schema: InputSchema, spellings: Mapping[str, Collection[str]], kinds: bool
) -> bytes:
    """For `spellings`, see `OnnxBlock`. With `kinds`, the model also has the outputs of the subclasses."""
    graph = Graph("_" * (1 + max(len(name) - len(name.lstrip("_")) for name in schema.inputs)))
    columns, inputs = schema.columns, {spec.column: spec for spec in schema.inputs.values()}
    tensors = {
        spec.column: graph.add_input(name, spec.dtype, ("n", *spec.shape), spec.description)
        for name, spec in schema.inputs.items()
    }

    def build_block(rows: Tensor) -> list[Tensor]:
        assert detector.calibration is not None
        block = OnnxBlock(inputs, tensors, rows, spellings, columns.missing_tokens if columns else ())
        values = (_build_encoding(columns, block) if columns else block.take_cells("X")).astype(schema.dtype)
        scores = detector.scorer.build_onnx(values)
        probabilities = detector.calibration.build_onnx(scores)
        outputs = [scores, probabilities, detector.range_check.build_onnx(values)]
        if kinds and detector.subclasses:
            calibration = detector.calibration.apply_offset(-(threshold := detector.scorer.threshold))
            outputs += detector.subclasses.build_onnx(values, scores + threshold, calibration)
        return outputs

    results = graph.map_blocks(build_block, next(iter(tensors.values())))
    results.insert(2, results[0] > 0)
    for name, tensor in zip(schema.output_names, results, strict=False):
        graph.add_output(name, tensor, ("n",))
    descriptions = json.dumps({name: spec.description for name, spec in schema.inputs.items()})
    return graph.make_model({"description": detector.describe(), "inputs": descriptions})


def _build_encoding(columns: TableEncoding, block: OnnxBlock) -> Tensor:
    """Return the encoded rows. All numbers share their nodes, as do all strings: each node adds latency."""
    parts, lookups, numbers, has_sentinels, groups = [], [], [], [], []
    for column in columns.features:
        part = column.build_onnx(block)
        if part is None:
            numbers += [spec.column for spec in column.onnx_inputs]
            has_sentinels += [column.is_scalar] * column.width
        elif isinstance(part, OnnxLookup):
            lookups.append(part)
        else:
            parts.append(part)
        groups += [2 if part is None else isinstance(part, OnnxLookup)] * column.width
    if lookups:
        parts.append(_build_lookups(lookups, block))
    if numbers:
        matrix = block.take_columns(numbers)
        tokens = (token.replace(",", ".") for token in columns.missing_tokens)
        for sentinel in filter(np.isfinite, CellFormat().parse_numbers(to_string_array(tokens))[0]):
            matrix = matrix.replace_where(matrix == np.where(has_sentinels, sentinel, np.nan), np.nan)
        parts.append(matrix)
    values, order = parts[0].append_columns(*parts[1:]), np.argsort(np.argsort(groups, kind="stable"))
    return values.take_columns(order) if (np.diff(order) < 0).any() else values


def _build_lookups(lookups: list[OnnxLookup], block: OnnxBlock) -> Tensor:
    """Map each string to a number, and each pair of that and a column to an offset in one flat table."""
    encoder: dict[str, Any] = {"operator": "ai.onnx.ml.LabelEncoder", "dtype": np.int64, "default_int64": 0}
    words, count = np.unique(np.concatenate([lookup.keys for lookup in lookups])), len(lookups)
    widths, keys, offsets = [lookup.table.shape[1] for lookup in lookups], [], []
    flat = np.zeros(max(widths))
    for index, (_, strings, rows, table) in enumerate(lookups):
        keys += list((1 + words.searchsorted(strings)) * count + index)
        offsets += list(len(flat) + rows * table.shape[1])
        flat = np.append(flat, table)
    cells = block.take_columns([lookup.column for lookup in lookups])
    numbers = cells.apply(**encoder, keys_strings=words, values_int64s=count * np.arange(1, len(words) + 1))
    starts = (numbers + np.arange(count)).apply(**encoder, keys_int64s=keys, values_int64s=offsets)
    local_indices = np.concatenate([np.arange(width) for width in widths])
    return (starts.take_columns(np.arange(count).repeat(widths)) + local_indices).look_up(flat)
