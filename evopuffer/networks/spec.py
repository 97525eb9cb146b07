"""Describes the shape of a network, and derives that shape from a config and an env's spaces.

A network is an actor MLP and a critic MLP, with an optional trunk in front of them:

    images -> convolutions -> latent layer --+
    the rest of the observation -------------+-> LSTM -> MLP

A user's encoder replaces everything before the LSTM, and the actor's MLP too if it gives the logits. A shared trunk
that has no convolutions, LSTM or encoder is a latent layer alone. Convolutions and the latent layer use ReLU.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.sections import NetworkConfig
from evopuffer.envs.importing import Reference
from evopuffer.envs.spaces.actions import Head
from evopuffer.envs.spaces.agents import AgentSpec, Codecs
from evopuffer.envs.spaces.observations import Image, ImageField
from evopuffer.errors import ConfigError
from evopuffer.networks.encoder_spec import EncoderSpec
from evopuffer.networks.history import History

if TYPE_CHECKING:
    from evopuffer.networks.encoder import Encoder

Shape = tuple[int, ...]
NO_RECURRENT_STATE: Shape = (0, 2, 0)

LSTM_GATES = 4
"""The gates are in PyTorch's order: input, forget, cell and output."""

Floats = NDArray[np.float32]
Tensors = Mapping[str, Floats]
Layer = tuple[Floats, Floats]
"""A weight and a bias."""

Part = Literal["actor", "critic"]
PARTS: tuple[Part, Part] = ("actor", "critic")

LOG_STD = "log_std"


class Conv(NamedTuple):
    channels: int
    kernel: int
    stride: int = 1
    padding: int = 0

    def side_after(self, side: int) -> int:
        return (side + 2 * self.padding - self.kernel) // self.stride + 1


@dataclass(frozen=True)
class TrunkSpec:
    shared: bool
    images: tuple[Image, ...] = ()
    convs: tuple[tuple[Conv, ...], ...] = ()
    """Each image has its own convolutions. With an encoder there are none."""
    latent: int = 0
    lstm: int = 0
    encoder: EncoderSpec | None = None

    @property
    def prefixes(self) -> tuple[str, ...]:
        """The name prefix of each copy of the trunk. The first copy feeds the actor, and the last the critic."""
        return ("trunk",) if self.shared else ("actor_trunk", "critic_trunk")

    @property
    def recurrent_shape(self) -> Shape:
        """The shape of the recurrent state, which is a hidden state and a cell state for each copy of the trunk."""
        return len(self.prefixes), 2, self.lstm

    def feature_map_shapes(self, image: int) -> list[tuple[int, int, int]]:
        """Return the shape of an image, and of the feature maps after each convolution."""
        maps = [self.images[image].shape]
        for conv in self.convs[image]:
            maps.append((conv.channels, conv.side_after(maps[-1][1]), conv.side_after(maps[-1][2])))
        return maps

    def encoded(self, inputs: int) -> int:
        """Return the width before the LSTM. Vector features precede the latent units, so new units go at the end."""
        if self.encoder:
            return self.encoder.outputs
        return inputs + self.latent if self.convs else self.latent or inputs

    def outputs(self, inputs: int) -> int:
        return self.lstm or self.encoded(inputs)

    def shapes(self, inputs: int) -> dict[str, Shape]:
        encoder_shapes = self.encoder.shapes if self.encoder else ()
        shapes: dict[str, Shape] = {f"encoder.{name}": shape for name, shape in encoder_shapes}
        for image, convs in enumerate(self.convs):
            maps = self.feature_map_shapes(image)
            for layer, conv in enumerate(convs):
                shapes[f"conv.{image}.{layer}.weight"] = (conv.channels, maps[layer][0], conv.kernel, conv.kernel)
                shapes[f"conv.{image}.{layer}.bias"] = (conv.channels,)
            shapes[f"latent.{image}.weight"] = (self.latent, *maps[-1])
        if self.latent:
            shapes |= {} if self.convs else {"latent.weight": (self.latent, inputs)}
            shapes["latent.bias"] = (self.latent,)
        if self.lstm:
            shapes["lstm.input.weight"] = (LSTM_GATES, self.lstm, self.encoded(inputs))
            shapes["lstm.hidden.weight"] = (LSTM_GATES, self.lstm, self.lstm)
            shapes["lstm.bias"] = (LSTM_GATES, self.lstm)
        return {f"{prefix}.{name}": shape for prefix in self.prefixes for name, shape in shapes.items()}

    def describe(self) -> dict[str, object]:
        """Return the shape under the config's key names. Only the first image's convolutions are included."""
        parts: dict[str, object] = {"shared": self.shared}
        parts |= {"encoder": self.encoder.name} if self.encoder else {}
        parts |= {"convolutions": [list(conv) for conv in self.convs[0]]} if self.convs else {}
        parts |= {"latent": self.latent} if self.latent else {}
        return parts | ({"recurrent": "lstm", "lstm_size": self.lstm} if self.lstm else {})


def weight_name(part: Part, layer: int) -> str:
    return f"{part}.{layer}.weight"


def bias_name(part: Part, layer: int) -> str:
    return f"{part}.{layer}.bias"


def is_critics_own(name: str) -> bool:
    """Return whether a tensor belongs to the critic's MLP, or to a trunk that only the critic reads."""
    return name.startswith(("critic.", "critic_trunk."))


@dataclass(frozen=True)
class NetworkSpec:
    inputs: int
    """The number of floats that the actor reads of an observation and of a frame stack, not counting images."""
    head: Head
    actor: tuple[int, ...]
    critic: tuple[int, ...]
    activation: str
    """A key of ACTIVATIONS."""
    trunk: TrunkSpec | None = None
    critic_only_inputs: int = 0
    """How many floats precede the observation, for the critic's MLP alone: a global state, and privileged keys."""
    frame_stack: int = 1
    action_repeat: int = 1

    @cached_property
    def history(self) -> History | None:
        """What the policy keeps of earlier steps, if it has a frame stack or holds its actions."""
        if self.frame_stack == self.action_repeat == 1:
            return None
        return History(self.head, self.observation_size, self.critic_only_inputs, self.frame_stack, self.action_repeat)

    @property
    def observation_size(self) -> int:
        """How many of `inputs` are the present observation."""
        return (self.inputs + self.head.size) // self.frame_stack - self.head.size

    def with_history(self, frame_stack: int, action_repeat: int) -> Self:
        inputs = frame_stack * (self.observation_size + self.head.size) - self.head.size
        return replace(self, inputs=inputs, frame_stack=frame_stack, action_repeat=action_repeat)

    @property
    def state_shape(self) -> Shape:
        """The shape of what the policy carries from step to step: an LSTM's state, or else its history."""
        return (1, 1, self.history.state_size) if self.history else self.recurrent_shape

    @property
    def row_size(self) -> int:
        return self.critic_only_inputs + self.inputs

    @property
    def is_mlp(self) -> bool:
        return self.trunk is None

    @property
    def is_recurrent(self) -> bool:
        return bool(self.trunk and self.trunk.lstm)

    @property
    def recurrent_shape(self) -> Shape:
        return self.trunk.recurrent_shape if self.trunk else NO_RECURRENT_STATE

    @property
    def images(self) -> tuple[Image, ...]:
        return self.trunk.images if self.trunk else ()

    @property
    def pixel_bytes(self) -> int:
        return sum(image.nbytes for image in self.images)

    @property
    def mlp_inputs(self) -> int:
        return self.trunk.outputs(self.inputs) if self.trunk else self.inputs

    @property
    def has_actor_mlp(self) -> bool:
        return not (self.trunk and self.trunk.encoder and self.trunk.encoder.logits)

    def trunk_columns(self, part: Part) -> slice:
        """Return which of the trunk's outputs go to the actor, or to the critic."""
        if self.has_actor_mlp:
            return slice(None)
        return slice(self.mlp_inputs, None) if part == "actor" else slice(self.mlp_inputs)

    def hidden(self, part: Part) -> tuple[int, ...]:
        return self.actor if part == "actor" else self.critic

    def layers(self, part: Part) -> list[tuple[int, int]]:
        """Return the input and output size of each linear layer, with the output layer last."""
        if part == "actor" and not self.has_actor_mlp:
            return []
        inputs = self.mlp_inputs if part == "actor" else self.critic_only_inputs + self.mlp_inputs
        outputs = self.head.size if part == "actor" else 1
        return list(pairwise((inputs, *self.hidden(part), outputs)))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return every tensor's shape, in a fixed order. Weights are [outputs, inputs], as in PyTorch."""
        shapes = self.trunk.shapes(self.inputs) if self.trunk else {}
        for part in PARTS:
            for layer, (inputs, outputs) in enumerate(self.layers(part)):
                shapes[weight_name(part, layer)] = (outputs, inputs)
                shapes[bias_name(part, layer)] = (outputs,)
        if self.head.dimensions:
            shapes[LOG_STD] = (self.head.dimensions,)
        return shapes

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes().values())

    def describe(self) -> dict[str, object]:
        """Return the shape under the config's key names."""
        mlps = {"hidden": list(self.actor), "critic_hidden": list(self.critic), "activation": self.activation}
        history = {"frame_stack": self.frame_stack, "action_repeat": self.action_repeat} if self.history else {}
        return {**mlps, **history, **(self.trunk.describe() if self.trunk else {})}


# The default convolutions are keyed by the shortest image side that they suit. The first are from Mnih et al. (2015).
_DEFAULT_CONVOLUTIONS = {
    48: (Conv(32, 8, 4), Conv(64, 4, 2), Conv(64, 3, 1)),
    20: (Conv(16, 4, 2), Conv(32, 3, 2), Conv(32, 3, 1)),
    8: (Conv(16, 3, 1), Conv(32, 3, 2)),
    1: (Conv(16, 3, 1, 1), Conv(32, 3, 1, 1)),
}


@dataclass(frozen=True)
class NetworkTemplate:
    spec: NetworkSpec
    encoder: "Encoder | None" = None
    """The code behind `spec.trunk.encoder`, which is never stored."""
    has_masks: bool = False
    is_multi_agent: bool = False


Templates = Mapping[str, NetworkTemplate]
"""Each agent group has one template."""


def templates_for(config: NetworkConfig, agent_spec: AgentSpec) -> Templates:
    return {
        group: replace(_template(config, codecs), is_multi_agent=agent_spec.is_multi_agent)
        for group, codecs in agent_spec.codecs.items()
    }


def _template(config: NetworkConfig, codecs: Codecs) -> NetworkTemplate:
    observations, encoder = codecs.actor_observations, None
    if config.encoder:
        # The import is deferred because it loads torch.
        from evopuffer.networks.encoder import Encoder

        encoder = Encoder(Reference(config.encoder).load(), config.encoder, config.encoder_kwargs, observations)
    if config.convolutions and (encoder or not observations.images):
        reason = (
            "network.encoder takes their place" if encoder else "the observation has no image; see env.image_layout"
        )
        raise ConfigError(f"network.convolutions is set, but {reason}")

    convs = () if encoder else tuple(_convolutions(config.convolutions, field) for field in observations.image_fields)
    lstm = config.lstm_size if config.recurrent == "lstm" else 0
    shared = bool(observations.images) if config.shared == "auto" else config.shared
    latent = config.latent if convs or (shared and not lstm and not encoder) else 0
    trunk = TrunkSpec(shared, observations.images, convs, latent, lstm, encoder.spec if encoder else None)
    has_trunk = bool(latent or lstm or encoder)
    actor, critic = tuple(config.hidden), tuple(config.hidden if config.critic_hidden is None else config.critic_hidden)
    if not has_trunk and not (actor and critic):
        raise ConfigError("network.hidden needs a layer, unless a CNN, an LSTM or an encoder comes before it")
    if encoder and encoder.spec.logits:
        _check_logits(encoder.spec, codecs.head, lstm)
        actor = ()
    used_trunk = trunk if has_trunk else None
    spec = NetworkSpec(observations.size, codecs.head, actor, critic, config.activation, used_trunk, codecs.critic_size)
    template = NetworkTemplate(
        spec.with_history(config.frame_stack, config.action_repeat), encoder, bool(codecs.mask_size)
    )
    if template.spec.history and has_trunk:
        raise ConfigError(
            "network.frame_stack and network.action_repeat are for a network with no CNN, LSTM, encoder or shared "
            "trunk; use the wrappers of the same names"
        )
    if config.action_repeat > 1 and template.has_masks:
        raise ConfigError("network.action_repeat would hold an action after the env's mask has ruled it out")
    return template


def _check_logits(encoder: EncoderSpec, head: Head, lstm: int) -> None:
    if encoder.logits != head.size:
        raise ConfigError(
            f"the encoder '{encoder.name}' gives {encoder.logits} logits, and the actions need {head.size}"
        )
    if lstm:
        raise ConfigError(f"the encoder '{encoder.name}' gives the logits, so no LSTM can follow it")


def _convolutions(configured: Sequence[Sequence[int]] | None, field: ImageField) -> tuple[Conv, ...]:
    side = min(field.image.height, field.image.width)
    if configured is None:
        return next(convs for min_side, convs in _DEFAULT_CONVOLUTIONS.items() if side >= min_side)
    convs = tuple(Conv(*sizes) for sizes in configured)
    for number, conv in enumerate(convs, 1):
        if conv.side_after(side) < 1:
            raise ConfigError(
                f"{field.name}, {field.image.height} by {field.image.width}, is too small for network.convolutions: "
                f"layer {number} has a kernel of {conv.kernel} for a side of {side}"
            )
        side = conv.side_after(side)
    return convs
