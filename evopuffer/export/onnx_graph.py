"""A builder of ONNX graphs.

A member is plain arrays, so there is no module to trace, and an export needs no PyTorch.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

# These versions are old enough for any runtime of the last few years.
OPSET, _IR_VERSION = 17, 8
_BATCH = "batch"


class Graph:
    """A value is a name. Every `shape` leaves out the batch axis."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, _type(dtype), [_BATCH, *shape]))
        return name

    def output(self, name: str, value: str, dtype: DTypeLike, shape: Sequence[int]) -> None:
        self._nodes.append(helper.make_node("Identity", [self.reshape(self.cast(value, dtype), shape)], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, _type(dtype), [_BATCH, *shape]))

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input that is not a name becomes a constant: float32, unless it is a non-float array."""
        names = [operand if isinstance(operand, str) else self._constant(operand) for operand in inputs]
        # ONNX Runtime 1.20 derives the names of fused nodes from these, and fails if two are empty.
        name = f"{kind}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return self._nodes[-1].output[0]

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.op("Cast", value, to=_type(dtype))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", value, np.array([0, *shape], np.int64))

    def columns(self, value: str, start: int, stop: int) -> str:
        return self.op("Slice", value, *(np.array([index], np.int64) for index in (start, stop, 1)))

    def joined(self, values: Sequence[str]) -> str:
        return self.op("Concat", *values, axis=1)

    def linear(self, value: str, weight: Any, bias: Any = None) -> str:
        product = self.op("MatMul", value, np.ascontiguousarray(weight.T))
        return product if bias is None else self.op("Add", product, bias)

    def inline(self, model: Any, values: Sequence[str]) -> str:
        """Add the nodes of a model with one output, whose inputs are named by their position in `values`."""
        inner = onnx.compose.add_prefix_graph(model.graph, "encoder.")
        for given in inner.input:
            self._nodes.append(helper.make_node("Identity", [values[int(given.name.rpartition("_")[2])]], [given.name]))
        self._nodes += inner.node
        self._constants += inner.initializer
        return inner.output[0].name

    def model(self) -> Any:
        graph = helper.make_graph(self._nodes, "policy", self._inputs, self._outputs, self._constants)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, producer_name="evopuffer", opset_imports=opsets, ir_version=_IR_VERSION)
        onnx.checker.check_model(model)
        return model

    def _constant(self, value: Any) -> str:
        array = value if isinstance(value, np.ndarray) and value.dtype.kind != "f" else np.asarray(value, np.float32)
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return self._constants[-1].name


def _type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
