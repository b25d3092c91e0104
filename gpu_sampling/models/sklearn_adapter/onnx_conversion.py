"""Conversion to ONNX, with skl2onnx, of a classifier that scores with its own code."""

import warnings
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from gpu_sampling.models.odds import apply_softsign, compute_logit
from gpu_sampling.models.sklearn_adapter.fitted_serialization import Member
from gpu_sampling.models.sklearn_adapter.predictions import compute_native_scores
from gpu_sampling.utils.errors import InputError, Option
from gpu_sampling.utils.onnx_graph import OPSETS, Graph, Tensor, run_model

_TOLERANCE, _MIN_AGREEMENT = 0.001, 0.9  # on the probe rows; the export has a stricter test on real rows


def build_estimator(estimator: Any, probes: np.ndarray, X: Tensor) -> Tensor:
    """Add `compute_native_scores` to the graph of `X`, in float64 if skl2onnx and ONNX Runtime support it."""
    for dtype in (np.float64, np.float32):
        try:
            graph = Graph()
            rows = graph.add_input("X", np.float64, (None, probes.shape[1]))
            graph.add_output("scores", _build_scores(estimator, probes, rows.astype(dtype)), (None, 1))
            scores = run_model(graph.make_model(), {"X": probes})["scores"][:, 0]
            errors = abs(scores - compute_native_scores(estimator, probes))
            if np.mean(errors <= _TOLERANCE) >= _MIN_AGREEMENT:
                return _build_scores(estimator, probes, X.astype(dtype))
            reason = "skl2onnx's model gives different scores"
        except Exception as error:  # each converter raises its own types
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    problem = f"The learner, {type(estimator).__name__}, cannot be converted to ONNX ({reason})."
    raise InputError(f"{problem} Choose another ", Option("learner"), ".")


def _build_scores(estimator: Any, probes: np.ndarray, X: Tensor) -> Tensor:
    import skl2onnx
    from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes as infer_shapes

    allowed = {option: [True, False] for option in ("raw_scores", "zipmap", "nocl", "output_class_labels")}
    skl2onnx.update_registered_converter(Member, "Member", infer_shapes, _convert_member, options=allowed)
    classifier, has_margin = estimator, hasattr(estimator, "decision_function")
    while isinstance(classifier, Pipeline):
        classifier = classifier[-1]
    options = {id(classifier): {"zipmap": False} | ({"raw_scores": True} if has_margin else {})}
    with warnings.catch_warnings(action="ignore"):
        model = skl2onnx.to_onnx(estimator, probes[:1].astype(X.dtype), target_opset=OPSETS, options=options)
    labels, scores = X.graph.add_model(model, X)
    if has_margin or hasattr(estimator, "predict_proba"):
        scores = scores.apply("Flatten").take_columns([-1]).astype(np.float64)
        return scores if has_margin else apply_softsign(compute_logit(scores))
    return labels.reshape(-1, 1).astype(np.float64) * 2 - 1


def _convert_member(scope: Any, operator: Any, container: Any) -> None:
    """A skl2onnx converter for a classifier in an ensemble or a pipeline, which is stored as a `Model`."""
    from skl2onnx.common.data_types import guess_numpy_type

    member, graph = operator.raw_operator, Graph(scope.get_unique_variable_name("member") + "/")
    X = graph.get_tensor(operator.inputs[0].full_name, guess_numpy_type(operator.inputs[0].type))
    scores = member.model.build_onnx(X.astype(np.float64))
    is_raw = container.get_options(member, {"raw_scores": False})["raw_scores"]
    if member.calibration is None or (is_raw and member.has_decision_function):
        columns = scores * np.array([-1, 1])
    else:
        slope, offset, _ = member.calibration
        log_odds = slope * scores + offset
        if not member.has_decision_function:
            log_odds = 2 * log_odds / (2 - abs(log_odds)).clip(1e-9)
        columns = (log_odds * np.array([-1, 1])).apply("Sigmoid")
    outputs = (scores > 0).astype(np.int64).reshape(-1), columns.astype(X.dtype)
    for variable, tensor in zip(operator.outputs, outputs, strict=True):
        graph.add_output(variable.full_name, tensor, ())
    container.nodes += graph.nodes
