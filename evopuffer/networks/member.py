"""A member of the population as plain data (genes, networks, normalizers), and how new networks are initialized.

Nothing here is ever changed in place, so a copy of a member can share its parent's arrays.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.sections import NetworkConfig
from evopuffer.networks.normalizer import Moments, Scaler
from evopuffer.networks.q_critic import QCritic
from evopuffer.networks.spec import (
    LOG_STD,
    LSTM_GATES,
    PARTS,
    Floats,
    Layer,
    NetworkSpec,
    Part,
    Tensors,
    bias_name,
    weight_name,
)

if TYPE_CHECKING:
    from evopuffer.networks.encoder import Encoder

OPTIMIZER_SLOTS = {"first_moments": np.float32, "second_moments": np.float32, "steps": np.int64}
"""Adam keeps these for each weight. Surgery and checkpoints carry whichever slots are listed here.

Steps are counted for each weight, so one that a mutation adds gets its own bias correction. With one shared count,
its first steps would be several times the learning rate.
"""

# Engstrom et al. (2020): a small last actor layer starts the policy near uniform.
_OUTPUT_GAIN = {"actor": 0.01, "critic": 1.0}
_HIDDEN_GAIN = 2**0.5
# Under `first_layer_init: fan_in`, this is the deviation of a unit's weighted sum of standardized inputs.
_INPUT_DEVIATION = {"actor": 0.7, "critic": 1.0}
_BIAS_FRACTION = 0.7
# Under `log_std_init: auto`, the noise of a whole action starts at about this length, and none is above 1 by itself.
_NOISE_NORM = 1.2

Genes = Mapping[str, float]


@dataclass(frozen=True)
class Network:
    spec: NetworkSpec
    weights: Tensors
    optimizer: Mapping[str, Mapping[str, NDArray[Any]]]
    """Each of OPTIMIZER_SLOTS maps every weight's name to a tensor of the same shape."""

    @classmethod
    def from_tensor_sets(cls, spec: NetworkSpec, sets: Mapping[str, Mapping[str, NDArray[Any]]]) -> Self:
        return cls(spec, sets["weights"], {slot: sets[slot] for slot in OPTIMIZER_SLOTS})

    @property
    def tensor_sets(self) -> dict[str, Mapping[str, NDArray[Any]]]:
        return {"weights": self.weights, **self.optimizer}

    def layers(self, part: Part) -> list[tuple[Floats, Floats]]:
        """Return each linear layer's weight and bias."""
        numbers = range(len(self.spec.layers(part)))
        return [(self.weights[weight_name(part, layer)], self.weights[bias_name(part, layer)]) for layer in numbers]


@dataclass(frozen=True)
class Model:
    """The network and normalizers of one agent group. A normalizer that is switched off has no moments."""

    network: Network
    observation_moments: Moments | None
    return_moments: Moments | None
    q_critic: QCritic | None = None
    """A member that learns by a Q-critic has one from its first update on."""

    @property
    def scaler(self) -> Scaler:
        return Scaler.of(self.observation_moments, self.network.spec.row_size)


@dataclass(frozen=True)
class Member:
    number: int
    """The member's place in the population. A child takes the number of the member that it replaces."""
    genes: Genes
    models: Mapping[str, Model]
    diverged: bool = False

    @property
    def specs(self) -> dict[str, NetworkSpec]:
        return {group: model.network.spec for group, model in self.models.items()}

    @property
    def has_q_critic(self) -> bool:
        return any(model.q_critic for model in self.models.values())

    def with_network(self, group: str, network: Network) -> Self:
        return replace(self, models={**self.models, group: replace(self.models[group], network=network)})

    @property
    def first_spec(self) -> NetworkSpec:
        """The first agent group's spec, for callers that need one shape to stand for all groups."""
        return next(iter(self.specs.values()))


def new_network(
    spec: NetworkSpec, config: NetworkConfig, rng: np.random.Generator, encoder: "Encoder | None" = None
) -> Network:
    """Return a network of the shape `spec`, initialized as `config` says."""
    weights = {name: np.zeros(shape, np.float32) for name, shape in spec.shapes().items()}
    if spec.head.dimensions:
        weights[LOG_STD][:] = initial_log_std(spec, config)
    for part in PARTS:
        for layer, (inputs, outputs) in enumerate(spec.layers(part)):
            gain = _HIDDEN_GAIN if layer < len(spec.hidden(part)) else _OUTPUT_GAIN[part]
            weights[weight_name(part, layer)] = (gain * _orthogonal(outputs, inputs, rng)).astype(np.float32)
        if config.first_layer_init == "fan_in" and spec.is_mlp:
            weights[weight_name(part, 0)], weights[bias_name(part, 0)] = _fan_in_layer(spec, part, rng)
    if spec.trunk:
        names = [name for name in spec.trunk.shapes(spec.inputs) if ".encoder." not in name]
        weights |= {name: initial_tensor(name, weights[name].shape, rng) for name in names}
        for prefix in spec.trunk.prefixes:
            encoder_weights = encoder.new_weights(rng) if encoder else {}
            weights |= {f"{prefix}.encoder.{name}": tensor for name, tensor in encoder_weights.items()}
    return with_fresh_optimizer(spec, weights)


def initial_log_std(spec: NetworkSpec, config: NetworkConfig) -> float:
    auto = min(math.log(_NOISE_NORM / math.sqrt(max(spec.head.dimensions, 1))), 0)
    return auto if config.log_std_init == "auto" else config.log_std_init


def with_fresh_optimizer(spec: NetworkSpec, weights: Tensors) -> Network:
    optimizer = {
        slot: {name: np.zeros(shape, dtype) for name, shape in spec.shapes().items()}
        for slot, dtype in OPTIMIZER_SLOTS.items()
    }
    return Network(spec, weights, optimizer)


def initial_tensor(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    """Return the initial value of a trunk's tensor. A user's encoder initializes its own."""
    if name.endswith("lstm.bias"):
        # The forget gate's bias starts at 1, so that the LSTM keeps its state early in training (Gers et al., 2000).
        return np.outer(np.arange(LSTM_GATES) == 1, np.ones(shape[1])).astype(np.float32)
    if name.endswith("bias"):
        return np.zeros(shape, np.float32)
    if ".lstm." in name:
        return np.stack([_orthogonal(shape[1], shape[2], rng) for _ in range(LSTM_GATES)]).astype(np.float32)
    return (_HIDDEN_GAIN * _orthogonal(shape[0], math.prod(shape[1:]), rng)).reshape(shape).astype(np.float32)


def _fan_in_layer(spec: NetworkSpec, part: Part, rng: np.random.Generator) -> Layer:
    """Return a first layer whose units each bend at another place within the range of the inputs.

    An orthogonal matrix spreads a few inputs so thinly over many units that tanh stays linear, and with biases of 0
    the network is an odd function. It would spend much of a short run on growing out of both.
    """
    (inputs, outputs), deviation = spec.layers(part)[0], _INPUT_DEVIATION[part]
    weight = deviation * math.sqrt(max(outputs / inputs, 1)) * _orthogonal(outputs, inputs, rng)
    return weight.astype(np.float32), _BIAS_FRACTION * deviation * rng.standard_normal(outputs, np.float32)


def _orthogonal(rows: int, columns: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Draw an orthogonal matrix (Saxe et al., 2014). The sign fix of Mezzadri (2007) makes the draw uniform."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return np.ascontiguousarray(q if rows >= columns else q.T)
