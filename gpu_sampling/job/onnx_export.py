"""Export of a job's detector as an ONNX model, which is verified on rows of the pool. See docs/onnx.md."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from gpu_sampling.detector.detector import PROVISIONAL_CALIBRATION_WARNING, Detector
from gpu_sampling.detector.onnx_export.schema import InputSchema
from gpu_sampling.execution import Block
from gpu_sampling.execution.source import partition_rows
from gpu_sampling.io.arrow import cast_to_string
from gpu_sampling.io.overwrite_policy import check_table_output
from gpu_sampling.io.table import Span
from gpu_sampling.job.context import JobContext
from gpu_sampling.preprocessing.table_source import match_features
from gpu_sampling.utils.atomic import write_atomically
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.object_storage import to_path

type _Spellings = dict[str, set[str]]

_TOLERANCE, _MIN_AGREEMENT, _TOP_ROWS = 0.001, 0.999, 500
_PRIVACY_WARNING = "%s holds category names and the values of some rows, so share it as you would the table."

log = logging.getLogger("gpu_sampling")


def export_onnx(context: JobContext, path: Any, *, kinds: bool, force: bool) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it when it is imported
    try:
        from gpu_sampling.detector.onnx_export.graph import build_model
        from gpu_sampling.utils.onnx_graph import run_model
    except ImportError as error:
        message = f"An ONNX export needs {error.name}. Install it: pip install 'gpu_sampling[onnx]'"
        raise InputError(message) from error
    tables = [table for part in context.config.parts for table in part.paths] or context.request.paths
    check_table_output(path, tables, *map(str, context.sources), force=force, allows_any_suffix=True)
    context.change_detector.check_unchanged()
    evaluator, pool, parts = context.get_evaluator(), context.pool, context.open_parts
    detector = evaluator.get_detector()
    if kinds and not detector.subclasses:
        raise InputError(Option("kinds"), " needs positive labels with a kind, outside the audits.")
    schema = InputSchema(detector.columns, pool, detector.kinds_)
    model = build_model(detector, schema, _list_spellings(context, schema), kinds)
    top_rows = evaluator.get_scores().find_top_rows(min(_TOP_ROWS, pool.n_rows), np.zeros(0, np.int64))
    rows = np.unique([*context.statistics.uniform_sample, *top_rows, *context.state.labels])
    rows_by_part, _ = partition_rows(rows, [0, *(part.stop for part in context.parts)])
    batches = [schema.read_rows(parts[i].input, parts[i].pool, local) for i, local in rows_by_part.items()]
    outputs = run_model(model, {name: np.concatenate([b[name] for b in batches]) for name in schema.inputs})
    _check_outputs(detector, Block.from_host(pool.take_rows(rows)), outputs)
    with write_atomically(to_path(path).expanduser(), context.sources, signed=True) as temporary_path:
        temporary_path.write_bytes(model)
    if detector.calibration and detector.calibration.is_provisional:
        log.warning(PROVISIONAL_CALIBRATION_WARNING)
    if detector.subclasses and not kinds:
        log.warning(InputError("The kinds are omitted for speed. Add them with ", Option("kinds", True), "."))
    log.warning(_PRIVACY_WARNING, path)


def _check_outputs(detector: Detector, block: Block, outputs: dict[str, np.ndarray]) -> None:
    """Flags and probabilities are derived from the model's scores, since a step would magnify any error."""
    assert detector.calibration is not None
    flags, probabilities = outputs["score"] > 0, detector.calibration.compute_probabilities(outputs["score"])
    in_range = detector.range_check.compute_in_range(block)
    results = [detector.scorer.score_block(block), probabilities, flags, in_range]
    if "kind" in outputs and detector.subclasses:
        columns = detector.compute_kind_probabilities(block, outputs["score"]).T
        results += [detector.kinds_[columns.argmax(axis=0)], *columns]
    for (name, actual), expected in zip(outputs.items(), results, strict=True):
        is_close = actual == expected if name == "kind" else np.isclose(actual, expected, 0, _TOLERANCE, True)
        if is_close.mean() < _MIN_AGREEMENT:
            raise InputError(
                f"Nothing was written: the ONNX model's {name!r} is within {_TOLERANCE} of the detector's on "
                f"{is_close.mean():.2%} of {len(block):,} rows; expected {_MIN_AGREEMENT:.1%}. The learner "
                f"is {detector.training.solver}."
            )


def _list_spellings(context: JobContext, schema: InputSchema) -> _Spellings:
    """Scan the pool for the distinct cells of the string inputs, which the encoders store only normalised."""
    names, results = [spec.column for spec in schema.inputs.values() if spec.dtype is object], []
    for data in (part.input for part in context.open_parts):
        if names and data.table and data.columns:
            pairs = zip(data.columns.input_names, match_features(data.columns, data.table), strict=True)
            read_span = partial(_list_span_spellings, {name: j for name, j in pairs if name in names})
            results.append(data.table.reduce_spans(read_span, _merge_spellings))
    return _merge_spellings(results)


def _list_span_spellings(indices: dict[str, int], span: Span) -> _Spellings:
    chunks = span.row_group.read_chunks([span.fragment.columns[j].field for j in indices.values()])
    return _merge_spellings(
        {name: set(cast_to_string(cells).unique().drop_null().to_pylist())}
        for chunk in chunks
        for name, cells in zip(indices, chunk, strict=True)
    )


def _merge_spellings(results: Iterable[_Spellings]) -> _Spellings:
    merged: _Spellings = defaultdict(set)
    for result in results:
        for name, spellings in result.items():
            merged[name] |= spellings
    return merged
