"""An ONNX graph builder. NumPy's operators and ufuncs, applied to a `Tensor`, append nodes to its graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import compose, helper, numpy_helper

# Those of ONNX 1.12, which ONNX Runtime has read since 2022. Earlier trees have no float64 thresholds.
OPSETS, _IR_VERSION = {"": 17, "ai.onnx.ml": 3}, 8
_BLOCK_ROWS, _MAX_BLOCKS = 256, 512

# The operator of each ufunc.
_ARITHMETIC = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "matmul": "MatMul"}
_ARITHMETIC |= {"negative": "Neg", "absolute": "Abs", "minimum": "Min", "power": "Pow"}
_ARITHMETIC |= {"log": "Log", "sqrt": "Sqrt", "floor": "Floor"}
_PREDICATES = {"greater": "Greater", "greater_equal": "GreaterOrEqual", "less": "Less", "equal": "Equal"}
_PREDICATES |= {"isnan": "IsNaN", "bitwise_and": "And", "bitwise_or": "Or"}

type Shape = Sequence[int | str | None]


@dataclass
class Graph:
    prefix: str = "_"  # of the generated names; no input's name may start with it
    counter: Iterator[int] = field(default_factory=count)  # shared with subgraphs
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    outputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    _names: dict[bytes, str] = field(default_factory=dict)  # of each node's output, by the node's content

    def make_name(self) -> str:
        return f"{self.prefix}{next(self.counter)}"

    def get_tensor(self, name: str, dtype: Any) -> Tensor:
        return Tensor(self, name, np.dtype(dtype))

    def add_input(self, name: str, dtype: Any, shape: Shape, description: str = "") -> Tensor:
        self.inputs.append(helper.make_tensor_value_info(name, _to_onnx_type(dtype), shape, description))
        return self.get_tensor(name, dtype)

    def add_output(self, name: str, tensor: Tensor, shape: Shape) -> None:
        self.nodes.append(helper.make_node("Identity", [tensor.name], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, _to_onnx_type(tensor.dtype), shape))

    def add_constant(self, value: Any, dtype: Any = None) -> Tensor:
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, dtype)
        return self.add_node("Constant", dtype=array.dtype, value=array)

    def add_node(self, operator: str, *operands: Any, dtype: Any, **attributes: Any) -> Tensor:
        """`operator` may start with a domain. An operand other than a `Tensor` becomes a constant."""
        domain, _, operator = operator.rpartition(".")
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):
                is_tensor = key.endswith(("value", "_as_tensor"))
                attributes[key] = numpy_helper.from_array(value) if is_tensor else value.tolist()
        names = [self.add_constant(operand).name for operand in operands]
        node = helper.make_node(operator, names, [], domain=domain, **attributes)
        if (content := node.SerializeToString()) not in self._names:  # a common subexpression is added once
            node.output.append(self._names.setdefault(content, self.make_name()))
            self.nodes.append(node)
        return self.get_tensor(self._names[content], dtype)

    def add_model(self, model: onnx.ModelProto, X: Tensor) -> list[Tensor]:
        """Inline a model whose only input is `X`, and return its outputs."""
        inner = compose.add_prefix(model, f"{self.make_name()}/").graph
        self.nodes.append(helper.make_node("Identity", [X.name], [inner.input[0].name]))
        self.nodes += [helper.make_node("Constant", [], [v.name], value=v) for v in inner.initializer]
        self.nodes += inner.node
        to_dtype = helper.tensor_dtype_to_np_dtype
        return [self.get_tensor(v.name, to_dtype(v.type.tensor_type.elem_type)) for v in inner.output]

    def map_blocks(self, function: Callable[[Tensor], list[Tensor]], column: Tensor) -> list[Tensor]:
        """Loop over the rows of `column` in blocks, which bounds the memory of intermediate tensors.

        `function` maps (m,) row indices to (m, 1) results, which are returned as (n,). Each block copies the
        earlier results, so blocks exceed `_BLOCK_ROWS` where there would be more than `_MAX_BLOCKS`.
        """
        shape = column.apply("Shape", dtype=np.int64, end=1)
        row_count = shape.apply("Squeeze")
        # ONNX Runtime caches a body's memory plan under the XOR of its inputs' dimensions, in which n may
        # cancel. A dimension of 2n keeps a batch's plan from displacing that of one row.
        rows = self.add_node("Range", 0, row_count * 2, 1, dtype=np.int64)
        block_count = np.minimum((row_count + (_BLOCK_ROWS - 1)) / _BLOCK_ROWS, _MAX_BLOCKS)  # Div truncates
        body, results, initial_names = Graph(self.prefix, self.counter), [], []
        index, condition = (body.add_input(self.make_name(), dtype, ()) for dtype in (np.int64, bool))
        body.add_output(self.make_name(), condition, ())
        start, stop = (bound / block_count for bound in (index * shape, index * shape + shape))
        for result in function(body.add_node("Slice", rows, start, stop, dtype=np.int64)):
            earlier = body.add_input(self.make_name(), result.dtype, (None,))
            body.add_output(self.make_name(), earlier.apply("Concat", result.reshape(-1), axis=0), (None,))
            initial_names.append(self.add_constant([], result.dtype).name)
            results.append(self.get_tensor(self.make_name(), result.dtype))
        inputs = [block_count.name, self.add_constant(True).name, *initial_names]
        outputs = [result.name for result in results]
        self.nodes.append(helper.make_node("Loop", inputs, outputs, body=body.make_graph("block")))
        return results

    def make_graph(self, name: str) -> onnx.GraphProto:
        return helper.make_graph(self.nodes, name, self.inputs, self.outputs)

    def make_model(self, metadata: dict[str, str] | None = None) -> bytes:
        """Return the serialised model, once ONNX's checker has accepted it."""
        opsets = [helper.make_opsetid(*item) for item in OPSETS.items()]
        fields = {"opset_imports": opsets, "ir_version": _IR_VERSION, "producer_name": "gpu_sampling"}
        model = helper.make_model(self.make_graph("detector"), **fields)
        helper.set_model_props(model, metadata or {})
        onnx.checker.check_model(content := model.SerializeToString(), full_check=True)
        return content


@dataclass(eq=False)
class Tensor(NDArrayOperatorsMixin):
    """A value in a graph. Reductions are over the last axis, and keep it."""

    graph: Graph
    name: str
    dtype: np.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> Tensor:
        """Constants take this tensor's dtype. `x += y` rebinds `x`."""
        name, tensors = ufunc.__name__, [self.graph.add_constant(operand, self.dtype) for operand in operands]
        dtype = bool if name in _PREDICATES else self.dtype
        return self.graph.add_node((_ARITHMETIC | _PREDICATES)[name], *tensors, dtype=dtype)

    def apply(self, operator: str, *operands: Any, dtype: Any = None, **attributes: Any) -> Tensor:
        """Add a node whose first operand is this tensor. By default its output has the same dtype."""
        return self.graph.add_node(operator, self, *operands, dtype=dtype or self.dtype, **attributes)

    def astype(self, dtype: Any) -> Tensor:
        return self if self.dtype == dtype else self.apply("Cast", dtype=dtype, to=_to_onnx_type(dtype))

    def reshape(self, *shape: int) -> Tensor:
        return self.apply("Reshape", shape)

    def clip(self, low: float, high: float = np.inf, **_: Any) -> Tensor:
        return self.apply("Clip", self.dtype.type(low), self.dtype.type(high))

    def take_columns(self, indices: Any) -> Tensor:
        return self.apply("Gather", np.asarray(indices, np.int64), axis=1)

    def append_columns(self, *others: Tensor) -> Tensor:
        return self.apply("Concat", *others, axis=1) if others else self

    def look_up(self, table: Any, axis: int = 0) -> Tensor:
        """Return `table.take(self, axis)`."""
        table = self.graph.add_constant(table)
        return self.graph.add_node("Gather", table, self, dtype=table.dtype, axis=axis)

    def replace_where(self, mask: Any, replacement: float) -> Tensor:
        return self.graph.add_node("Where", mask, self.dtype.type(replacement), self, dtype=self.dtype)

    def add_if(self, condition: Tensor, function: Callable[[Graph], Tensor]) -> Tensor:
        """Add to this (m, 1) tensor what `function` builds, which is computed only if `condition` holds."""
        graph = self.graph
        taken, skipped = Graph(graph.prefix, graph.counter), Graph(graph.prefix, graph.counter)
        taken.add_output(graph.make_name(), function(taken) + self, (None, 1))
        skipped.add_output(graph.make_name(), self, (None, 1))
        branches = {"then_branch": taken.make_graph("taken"), "else_branch": skipped.make_graph("skipped")}
        return condition.apply("If", dtype=self.dtype, **branches)

    def apply_affine(self, weights: np.ndarray, bias: Any) -> Tensor:
        """Return `self @ weights + bias` in float64. A vector of `weights` is one column."""
        operands = weights.reshape(len(weights), -1), np.array(bias, np.float64, ndmin=1)
        return self.astype(np.float64).apply("Gemm", *operands)

    def sum_squares(self, keepdims: bool = True) -> Tensor:
        return self.apply("ReduceSumSquare", axes=[-1], keepdims=keepdims)

    def count_true(self) -> Tensor:
        return self.astype(np.float32).apply("ReduceSum", [-1])


def _to_onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def run_model(model: bytes, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run a serialised model in ONNX Runtime, whose errors are raised and not logged."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))
