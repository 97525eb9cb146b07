"""An actor as an ONNX model, from raw observations to greedy actions. docs/exporting.md names its inputs."""

from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from evopuffer.errors import ConfigError
from evopuffer.interop.onnx_graph import Graph
from evopuffer.policy.member import Learner
from evopuffer.policy.network import Network
from evopuffer.policy.trunk import LSTM_GATES, TrunkSpec
from evopuffer.spaces.actions import Choices, Dimensions
from evopuffer.spaces.codecs import Codecs
from evopuffer.spaces.images import ImageField
from evopuffer.spaces.leaves import LeafPath, leaves
from evopuffer.spaces.masks import MASK_KEY
from evopuffer.spaces.observations import Field

Weights = dict[str, Any]


def onnx_bytes(learner: Learner, codecs: Codecs) -> bytes:
    graph, network, trunk = Graph(), learner.network, learner.network.spec.trunk
    if trunk and trunk.encoder:
        raise ConfigError(f"the encoder '{trunk.encoder.name}' is your own code, which cannot be exported to ONNX")
    read = leaves(codecs.observations.read_space)
    inputs = {path: graph.input(_name("observation", path), _dtype(leaf), leaf.shape or ()) for path, leaf in read}
    mask = graph.input(MASK_KEY, np.bool_, [codecs.mask_size]) if codecs.mask_size else None
    values = [_features(graph, learner, codecs, inputs)] if codecs.observations.size else []
    memory = None
    if trunk:
        own = {
            name.partition(".")[2]: each for name, each in network.weights.items() if name.startswith(trunk.owners[0])
        }
        images = [_image(graph, field, inputs[field.path]) for field in codecs.observations.image_fields]
        values = _encoded(graph, trunk, own, values, images)
        if trunk.lstm:
            values, memory = _lstm(graph, trunk.lstm, own, graph.joined(values))
    _add_actions(graph, codecs, _mlp(graph, network, graph.joined(values)), mask)
    if trunk and memory:
        graph.output("next_memory", memory, np.float32, (2, trunk.lstm))
    return graph.model()


def _name(root: str, path: LeafPath) -> str:
    return ".".join([root, *map(str, path)])


def _dtype(space: Space[Any]) -> np.dtype[Any]:
    dtype = np.dtype(np.int64 if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else space.dtype)
    return np.dtype(np.float32) if dtype.kind == "f" else dtype


def _features(graph: Graph, learner: Learner, codecs: Codecs, inputs: dict[LeafPath, str]) -> str:
    def columns(field: Field) -> str:
        if not field.one_hot:
            return graph.cast(graph.reshape(inputs[field.path], [field.size]), np.float32)
        counts, firsts = field.one_hot
        entries = graph.op(
            "Gather", graph.reshape(inputs[field.path], [len(counts)]), np.arange(len(counts)).repeat(counts), axis=1
        )
        meanings = np.concatenate([first + np.arange(count) for count, first in zip(counts, firsts, strict=True)])
        return graph.cast(graph.op("Equal", entries, meanings), np.float32)

    scaler, own = learner.scaler, slice(codecs.state_size, None)
    shifted = graph.op("Sub", graph.joined([columns(field) for field in codecs.observations.fields]), scaler.shift[own])
    scaled = graph.op("Mul", shifted, scaler.scale[own])
    return graph.op("Clip", scaled, -scaler.limit, scaler.limit) if np.isfinite(scaler.limit) else scaled


def _image(graph: Graph, field: ImageField, value: str) -> str:
    value = graph.op("Mul", graph.cast(value, np.float32), field.image.scale)
    if field.channels_last:
        *before, height, width, channels = range(len(field.space.shape) + 1)
        value = graph.op("Transpose", value, perm=[*before, channels, height, width])
    return graph.reshape(value, field.image.shape)


def _encoded(graph: Graph, trunk: TrunkSpec, own: Weights, vector: list[str], images: list[str]) -> list[str]:
    if not trunk.latent:
        return vector
    sums = [] if trunk.convs else [graph.linear(vector[0], own["latent.weight"])]
    for image, (maps, convs) in enumerate(zip(images, trunk.convs, strict=True)):
        for layer, conv in enumerate(convs):
            tensors = (own[f"conv.{image}.{layer}.{kind}"] for kind in ("weight", "bias"))
            maps = graph.op(
                "Relu", graph.op("Conv", maps, *tensors, strides=[conv.stride] * 2, pads=[conv.padding] * 4)
            )
        sums.append(graph.linear(graph.op("Flatten", maps), own[f"latent.{image}.weight"].reshape(trunk.latent, -1)))
    latent = graph.op("Relu", graph.op("Sum", *sums, own["latent.bias"]))
    return [*vector, latent] if trunk.convs else [latent]


def _lstm(graph: Graph, units: int, own: Weights, value: str) -> tuple[list[str], str]:
    memory = graph.reshape(graph.input("memory", np.float32, (2, units)), [2 * units])
    hidden, cell = graph.columns(memory, 0, units), graph.columns(memory, units, 2 * units)
    weight = np.concatenate([own["lstm.input.weight"], own["lstm.hidden.weight"]], axis=2)
    both = graph.joined([value, hidden])
    gates = [graph.linear(both, weight[gate], own["lstm.bias"][gate]) for gate in range(LSTM_GATES)]
    admit, keep, show = (graph.op("Sigmoid", gates[gate]) for gate in (0, 1, 3))
    cell = graph.op("Add", graph.op("Mul", keep, cell), graph.op("Mul", admit, graph.op("Tanh", gates[2])))
    hidden = graph.op("Mul", show, graph.op("Tanh", cell))
    return [hidden], graph.joined([hidden, cell])


def _mlp(graph: Graph, network: Network, value: str) -> str:
    for number, (weight, bias) in enumerate(network.layers("actor")):
        value = graph.linear(graph.op(network.spec.activation.capitalize(), value) if number else value, weight, bias)
    return value


def _add_actions(graph: Graph, codecs: Codecs, outputs: str, mask: str | None) -> None:
    head = codecs.head
    logits = graph.op("Where", mask, graph.columns(outputs, 0, head.logits), -np.inf) if mask else outputs

    def chosen(part: Choices) -> str:
        ends = head.starts[part.columns.start : part.columns.stop + 1]
        best = [graph.op("ArgMax", graph.columns(logits, start, stop), axis=1) for start, stop in pairwise(ends)]
        return graph.op("Add", graph.joined(best), part.firsts)

    def bounded(part: Dimensions) -> str:
        offset = head.logits - len(head.choices)
        values = graph.columns(outputs, offset + part.columns.start, offset + part.columns.stop)
        values = graph.op("Where", part.squashed, graph.op("Tanh", values), values)
        values = graph.op("Add", graph.op("Mul", values, part.reach), part.centre)
        values = graph.op("Min", graph.op("Max", values, part.low), part.high)
        return graph.op("Round", values) if part.is_whole else values

    for path, leaf in leaves(codecs.actions.space):
        part = codecs.actions.parts[path]
        graph.output(
            _name("action", path),
            chosen(part) if isinstance(part, Choices) else bounded(part),
            _dtype(leaf),
            leaf.shape or (),
        )
