"""Export an actor as an ONNX model from raw observations to actions. docs/deploying.md names its inputs."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from gymnasium import Space, spaces

from evopuffer.activations import ACTIVATIONS
from evopuffer.envs.spaces.actions import MASK_KEY, BoxDecoder, DiscreteDecoder, Head
from evopuffer.envs.spaces.agents import Codecs
from evopuffer.envs.spaces.observations import Field, ImageField
from evopuffer.envs.spaces.structure import LeafPath, leaves
from evopuffer.export.onnx_graph import OPSET, Graph
from evopuffer.export.onnx_history import HistoryGraph
from evopuffer.networks.member import Model, Network
from evopuffer.networks.spec import LOG_STD, LSTM_GATES, TrunkSpec

if TYPE_CHECKING:
    from evopuffer.networks.encoder import Encoder

Weights = dict[str, Any]


def onnx_model(model: Model, codecs: Codecs, encoder: "Encoder | None" = None, is_greedy: bool = True) -> Any:
    graph = Graph()
    network = model.network
    trunk = model.network.spec.trunk
    obs_leaves = leaves(codecs.actor_observations.read_space)
    inputs = {
        path: graph.input(port_name("observation", path), _dtype(leaf), leaf.shape or ()) for path, leaf in obs_leaves
    }
    mask = graph.input(MASK_KEY, np.bool_, [codecs.mask_size]) if codecs.mask_size else None
    values, history = [], None
    if codecs.actor_observations.size:
        features = _raw_features(graph, codecs, inputs)
        if network.spec.history:
            history = HistoryGraph(graph, network.spec.history, features)
            features = history.features()
        values = [_scaled(graph, model, features)]
    recurrent_state = None
    if trunk:
        weights = {
            name.partition(".")[2]: tensor
            for name, tensor in network.weights.items()
            if name.startswith(trunk.prefixes[0])
        }
        images = [_image(graph, field, inputs[field.path]) for field in codecs.observations.image_fields]
        if encoder:
            traced = encoder.to_onnx(network.weights, trunk.prefixes[0], OPSET)
            values = [graph.inline(onnx.load_from_string(traced), [*values, *images])]
            if encoder.spec.logits:
                values = [graph.columns(values[0], encoder.spec.outputs, encoder.spec.outputs + encoder.spec.logits)]
        else:
            values = _encoded(graph, trunk, weights, values, images)
        if trunk.lstm:
            values, recurrent_state = _lstm(graph, trunk.lstm, weights, graph.joined(values))
    outputs = _mlp(graph, network, graph.joined(values))
    actions = _most_likely(graph, codecs.head, outputs if is_greedy else _with_noise(graph, network, outputs), mask)
    next_history = None
    if history:
        actions, next_history = history.step(actions)
    _add_actions(graph, codecs, actions)
    if history and next_history:
        graph.output("next_memory", next_history, np.float32, [history.state_size])
    if trunk and recurrent_state:
        graph.output("next_memory", recurrent_state, np.float32, (2, trunk.lstm))
    return graph.model()


def port_name(root: str, path: LeafPath) -> str:
    return ".".join([root, *map(str, path)])


def _dtype(space: Space[Any]) -> np.dtype[Any]:
    dtype = np.dtype(np.int64 if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else space.dtype)
    return np.dtype(np.float32) if dtype.kind == "f" else dtype


def _raw_features(graph: Graph, codecs: Codecs, inputs: dict[LeafPath, str]) -> str:
    def columns(field: Field) -> str:
        if not field.one_hot:
            return graph.cast(graph.reshape(inputs[field.path], [field.size]), np.float32)
        entries, categories = field.one_hot.one_hot_columns()
        values = graph.op("Gather", graph.reshape(inputs[field.path], [len(field.one_hot.counts)]), entries, axis=1)
        return graph.cast(graph.op("Equal", values, categories), np.float32)

    return graph.joined([columns(field) for field in codecs.actor_observations.fields])


def _scaled(graph: Graph, model: Model, features: str) -> str:
    scaler, for_actor = model.scaler, slice(model.network.spec.critic_only_inputs, None)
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


def _most_likely(graph: Graph, head: Head, outputs: str, mask: str | None) -> str:
    """Return the raw action, as `Head.most_likely` does."""
    logits = graph.op("Where", mask, graph.columns(outputs, 0, head.logits), -np.inf) if mask else outputs
    best = [graph.op("ArgMax", graph.columns(logits, start, stop), axis=1) for start, stop in pairwise(head.starts)]
    means = [graph.columns(outputs, head.logits, head.size)] if head.dimensions else []
    return graph.joined([*(graph.cast(choice, np.float32) for choice in best), *means])


def _add_actions(graph: Graph, codecs: Codecs, actions: str) -> None:
    def discrete(part: DiscreteDecoder) -> str:
        choices = graph.cast(graph.columns(actions, part.columns.start, part.columns.stop), np.int64)
        return graph.op("Add", choices, part.firsts)

    def continuous(part: BoxDecoder) -> str:
        values = graph.columns(actions, part.columns.start, part.columns.stop)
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
        graph.output(port_name("action", path), action, _dtype(leaf), leaf.shape or ())
