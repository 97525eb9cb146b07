"""Export an actor as an ONNX model from raw observations to actions. docs/exporting.md names its inputs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from gymnasium import Space, spaces
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from evopuffer.activations import ACTIVATIONS
from evopuffer.envs.spaces.actions import MASK_KEY, BoxDecoder, DiscreteDecoder
from evopuffer.envs.spaces.agents import Codecs
from evopuffer.envs.spaces.observations import Field, ImageField
from evopuffer.envs.spaces.structure import LeafPath, leaves
from evopuffer.networks.member import Model, Network
from evopuffer.networks.spec import LOG_STD, LSTM_GATES, TrunkSpec

if TYPE_CHECKING:
    from evopuffer.networks.encoder import Encoder

# These versions are old enough for any runtime of the last few years.
_OPSET, _IR_VERSION = 17, 8
_BATCH = "batch"
Weights = dict[str, Any]


def onnx_bytes(model: Model, codecs: Codecs, encoder: "Encoder | None" = None, is_greedy: bool = True) -> bytes:
    graph = Graph()
    network = model.network
    trunk = model.network.spec.trunk
    obs_leaves = leaves(codecs.actor_observations.read_space)
    inputs = {
        path: graph.input(_name("observation", path), _dtype(leaf), leaf.shape or ()) for path, leaf in obs_leaves
    }
    mask = graph.input(MASK_KEY, np.bool_, [codecs.mask_size]) if codecs.mask_size else None
    values = [_features(graph, model, codecs, inputs)] if codecs.actor_observations.size else []
    recurrent_state = None
    if trunk:
        weights = {
            name.partition(".")[2]: tensor
            for name, tensor in network.weights.items()
            if name.startswith(trunk.prefixes[0])
        }
        images = [_image(graph, field, inputs[field.path]) for field in codecs.observations.image_fields]
        if encoder:
            traced = encoder.to_onnx(network.weights, trunk.prefixes[0], _OPSET)
            values = [graph.inline(onnx.load_from_string(traced), [*values, *images])]
        else:
            values = _encoded(graph, trunk, weights, values, images)
        if trunk.lstm:
            values, recurrent_state = _lstm(graph, trunk.lstm, weights, graph.joined(values))
    outputs = _mlp(graph, network, graph.joined(values))
    _add_actions(graph, codecs, outputs if is_greedy else _with_noise(graph, network, outputs), mask)
    if trunk and recurrent_state:
        graph.output("next_memory", recurrent_state, np.float32, (2, trunk.lstm))
    return graph.model()


class Graph:
    """A builder of ONNX graphs, in which a value is a name. Every `shape` leaves out the batch axis."""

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


def _name(root: str, path: LeafPath) -> str:
    return ".".join([root, *map(str, path)])


def _dtype(space: Space[Any]) -> np.dtype[Any]:
    dtype = np.dtype(np.int64 if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else space.dtype)
    return np.dtype(np.float32) if dtype.kind == "f" else dtype


def _features(graph: Graph, model: Model, codecs: Codecs, inputs: dict[LeafPath, str]) -> str:
    def columns(field: Field) -> str:
        if not field.one_hot:
            return graph.cast(graph.reshape(inputs[field.path], [field.size]), np.float32)
        entries, categories = field.one_hot.one_hot_columns()
        values = graph.op("Gather", graph.reshape(inputs[field.path], [len(field.one_hot.counts)]), entries, axis=1)
        return graph.cast(graph.op("Equal", values, categories), np.float32)

    scaler = model.scaler
    for_actor = slice(codecs.critic_size, None)
    features = graph.joined([columns(field) for field in codecs.actor_observations.fields])
    shifted = graph.op("Sub", features, scaler.shift[for_actor])
    scaled = graph.op("Mul", shifted, scaler.scale[for_actor])
    if model.observation_moments is None:
        return scaled
    terms = [graph.op("Mul", graph.op("Clip", scaled, -limit, limit), weight) for limit, weight in scaler.terms]
    return graph.op("Sum", *terms)


def _image(graph: Graph, field: ImageField, value: str) -> str:
    value = graph.op("Mul", graph.cast(value, np.float32), field.image.scale)
    if field.channels_last:
        *before, height, width, channels = range(len(field.space.shape) + 1)
        value = graph.op("Transpose", value, perm=[*before, channels, height, width])
    return graph.reshape(value, field.image.shape)


def _encoded(graph: Graph, trunk: TrunkSpec, weights: Weights, vector: list[str], images: list[str]) -> list[str]:
    if not trunk.latent:
        return vector
    sums = [] if trunk.convs else [graph.linear(vector[0], weights["latent.weight"])]
    for image, (maps, convs) in enumerate(zip(images, trunk.convs, strict=True)):
        for layer, conv in enumerate(convs):
            tensors = (weights[f"conv.{image}.{layer}.{kind}"] for kind in ("weight", "bias"))
            maps = graph.op(
                "Relu", graph.op("Conv", maps, *tensors, strides=[conv.stride] * 2, pads=[conv.padding] * 4)
            )
        sums.append(
            graph.linear(graph.op("Flatten", maps), weights[f"latent.{image}.weight"].reshape(trunk.latent, -1))
        )
    latent = graph.op("Relu", graph.op("Sum", *sums, weights["latent.bias"]))
    return [*vector, latent] if trunk.convs else [latent]


def _lstm(graph: Graph, units: int, weights: Weights, value: str) -> tuple[list[str], str]:
    recurrent_state = graph.reshape(graph.input("memory", np.float32, (2, units)), [2 * units])
    hidden, cell = graph.columns(recurrent_state, 0, units), graph.columns(recurrent_state, units, 2 * units)
    weight = np.concatenate([weights["lstm.input.weight"], weights["lstm.hidden.weight"]], axis=2)
    inputs = graph.joined([value, hidden])
    gates = [graph.linear(inputs, weight[gate], weights["lstm.bias"][gate]) for gate in range(LSTM_GATES)]
    input_gate, forget_gate, output_gate = (graph.op("Sigmoid", gates[gate]) for gate in (0, 1, 3))
    cell = graph.op("Add", graph.op("Mul", forget_gate, cell), graph.op("Mul", input_gate, graph.op("Tanh", gates[2])))
    hidden = graph.op("Mul", output_gate, graph.op("Tanh", cell))
    return [hidden], graph.joined([hidden, cell])


def _mlp(graph: Graph, network: Network, value: str) -> str:
    for number, (weight, bias) in enumerate(network.layers("actor")):
        value = graph.linear(
            graph.op(ACTIVATIONS[network.spec.activation].onnx_name, value) if number else value, weight, bias
        )
    return value


def _with_noise(graph: Graph, network: Network, outputs: str) -> str:
    """Add the noise under which the most likely action is a sample: Gumbel to the logits, and normal to the means."""
    head, parts = network.spec.head, []
    if head.logits:
        logits = graph.columns(outputs, 0, head.logits)
        uniform = graph.op("Clip", graph.op("RandomUniformLike", logits), 1e-20, 1 - 1e-7)
        parts.append(graph.op("Sub", logits, graph.op("Log", graph.op("Neg", graph.op("Log", uniform)))))
    if head.dimensions:
        means = graph.columns(outputs, head.logits, head.size)
        noise = graph.op("Mul", graph.op("RandomNormalLike", means), np.exp(network.weights[LOG_STD]))
        parts.append(graph.op("Add", means, noise))
    return graph.joined(parts)


def _add_actions(graph: Graph, codecs: Codecs, outputs: str, mask: str | None) -> None:
    head = codecs.head
    logits = graph.op("Where", mask, graph.columns(outputs, 0, head.logits), -np.inf) if mask else outputs

    def discrete(part: DiscreteDecoder) -> str:
        ends = head.starts[part.columns.start : part.columns.stop + 1]
        best = [graph.op("ArgMax", graph.columns(logits, start, stop), axis=1) for start, stop in pairwise(ends)]
        return graph.op("Add", graph.joined(best), part.firsts)

    def continuous(part: BoxDecoder) -> str:
        offset = head.logits - len(head.choices)
        values = graph.columns(outputs, offset + part.columns.start, offset + part.columns.stop)
        if part.squashed.any():
            # A Where would need a constant of bools, which OpenCV cannot load.
            squashed = graph.op("Mul", graph.op("Tanh", values), part.squashed.astype(float))
            values = graph.op("Add", squashed, graph.op("Mul", values, (~part.squashed).astype(float)))
        values = graph.op("Add", graph.op("Mul", values, part.scale), part.centre)
        values = graph.op("Min", graph.op("Max", values, part.low), part.high)
        return graph.op("Round", values) if part.is_whole else values

    for path, leaf in leaves(codecs.actions.space):
        part = codecs.actions.parts[path]
        action = discrete(part) if isinstance(part, DiscreteDecoder) else continuous(part)
        graph.output(_name("action", path), action, _dtype(leaf), leaf.shape or ())
