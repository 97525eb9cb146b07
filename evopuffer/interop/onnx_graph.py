"""Building an ONNX graph, one named value at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

# Old enough for any runtime of the last few years.
_OPSET, _IR_VERSION = 17, 8
_BATCH = "batch"


class Graph:
    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> str:
        """`shape` is without the batch, here and below."""
        self._inputs.append(helper.make_tensor_value_info(name, _type(dtype), [_BATCH, *shape]))
        return name

    def output(self, name: str, value: str, dtype: DTypeLike, shape: Sequence[int]) -> None:
        self._nodes.append(helper.make_node("Identity", [self.reshape(self.cast(value, dtype), shape)], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, _type(dtype), [_BATCH, *shape]))

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a value's name is a constant: float32, unless it is an array of another kind."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self._nodes.append(helper.make_node(kind, names, [f"{kind}_{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.op("Cast", value, to=_type(dtype))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", value, np.array([0, *shape], np.int64))

    def columns(self, value: str, start: int, stop: int) -> str:
        return self.op("Slice", value, *(np.array([each], np.int64) for each in (start, stop, 1)))

    def joined(self, values: Sequence[str]) -> str:
        return self.op("Concat", *values, axis=1)

    def linear(self, value: str, weight: Any, bias: Any = None) -> str:
        product = self.op("MatMul", value, np.ascontiguousarray(weight.T))
        return product if bias is None else self.op("Add", product, bias)

    def model(self) -> bytes:
        graph = helper.make_graph(self._nodes, "policy", self._inputs, self._outputs, self._constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, producer_name="evopuffer", opset_imports=opsets, ir_version=_IR_VERSION)
        onnx.checker.check_model(model)
        return model.SerializeToString()

    def _constant(self, value: Any) -> str:
        array = value if isinstance(value, np.ndarray) and value.dtype.kind != "f" else np.asarray(value, np.float32)
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return self._constants[-1].name


def _type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
