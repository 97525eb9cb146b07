"""An actor and a critic as plain data: a spec, named tensors and Adam's state.

Nothing here is ever changed in place, so a copy of a member can share its parent's arrays.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from evopuffer.policy.trunk import LSTM_GATES, TrunkSpec
from evopuffer.spaces.head import Head

Floats = NDArray[np.float32]
Tensors = Mapping[str, Floats]
Part = Literal["actor", "critic"]
Activation = Literal["tanh", "relu"]

PARTS: tuple[Part, Part] = ("actor", "critic")
LOG_STD = "log_std"
TENSOR_SETS = ("weights", "first_moments", "second_moments", "steps")
"""A Network's fields after its spec."""

# Engstrom et al. (2020): a small last actor layer starts the policy near uniform.
_OUTPUT_GAIN = {"actor": 0.01, "critic": 1.0}
_HIDDEN_GAIN = 2**0.5


def weight_name(part: Part, layer: int) -> str:
    return f"{part}.{layer}.weight"


def bias_name(part: Part, layer: int) -> str:
    return f"{part}.{layer}.bias"


@dataclass(frozen=True)
class NetworkSpec:
    inputs: int
    """The floats of an observation, without its images."""
    head: Head
    actor: tuple[int, ...]
    critic: tuple[int, ...]
    activation: Activation
    trunk: TrunkSpec | None = None
    state: int = 0
    """For a central critic: the floats that come before an observation's. Only the critic's MLP reads them."""

    @property
    def row_size(self) -> int:
        return self.state + self.inputs

    @property
    def mlp_inputs(self) -> int:
        return self.trunk.outputs(self.inputs) if self.trunk else self.inputs

    def hidden(self, part: Part) -> tuple[int, ...]:
        return self.actor if part == "actor" else self.critic

    def layers(self, part: Part) -> list[tuple[int, int]]:
        """Inputs and outputs of each linear layer, the output layer last."""
        inputs, outputs = (self.mlp_inputs, self.head.size) if part == "actor" else (self.state + self.mlp_inputs, 1)
        return list(pairwise((inputs, *self.hidden(part), outputs)))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor's shape, in a fixed order. Weights are [outputs, inputs], as in PyTorch."""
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
        """The shape under the config's names."""
        mlps = {"hidden": list(self.actor), "critic_hidden": list(self.critic), "activation": self.activation}
        return {**mlps, **(self.trunk.describe() if self.trunk else {})}


@dataclass(frozen=True)
class Network:
    spec: NetworkSpec
    weights: Tensors
    first_moments: Tensors
    second_moments: Tensors
    steps: Mapping[str, NDArray[np.int64]]
    """Adam steps taken by each weight. One added by a mutation starts at 0 and gets its own bias
    correction; under the old count its first steps would be several times the learning rate."""

    def layers(self, part: Part) -> list[tuple[Floats, Floats]]:
        """Each linear layer's weight and bias."""
        numbers = range(len(self.spec.layers(part)))
        return [(self.weights[weight_name(part, layer)], self.weights[bias_name(part, layer)]) for layer in numbers]


def new_network(
    spec: NetworkSpec, rng: np.random.Generator, new_encoder: Callable[[np.random.Generator], Tensors] | None = None
) -> Network:
    weights = {name: np.zeros(shape, np.float32) for name, shape in spec.shapes().items()}
    for part in PARTS:
        for layer, (inputs, outputs) in enumerate(spec.layers(part)):
            gain = _HIDDEN_GAIN if layer < len(spec.hidden(part)) else _OUTPUT_GAIN[part]
            weights[weight_name(part, layer)] = (gain * _orthogonal(outputs, inputs, rng)).astype(np.float32)
    if spec.trunk:
        own = [name for name in spec.trunk.shapes(spec.inputs) if ".encoder." not in name]
        weights |= {name: initial_tensor(name, weights[name].shape, rng) for name in own}
        for owner in spec.trunk.owners:
            weights |= {
                f"{owner}.encoder.{name}": each for name, each in (new_encoder(rng) if new_encoder else {}).items()
            }
    return at_rest(spec, weights)


def at_rest(spec: NetworkSpec, weights: Tensors) -> Network:
    """With Adam yet to take a step."""
    zeros = {name: np.zeros(shape, np.float32) for name, shape in spec.shapes().items()}
    steps = {name: np.zeros(shape, np.int64) for name, shape in spec.shapes().items()}
    return Network(spec, weights, zeros, zeros, steps)


def initial_tensor(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    """For one of a trunk's own layers."""
    if name.endswith("lstm.bias"):
        # The forget gate starts open, so that early on something is remembered to learn from (Gers et al., 2000).
        return np.outer(np.arange(LSTM_GATES) == 1, np.ones(shape[1])).astype(np.float32)
    if name.endswith("bias"):
        return np.zeros(shape, np.float32)
    if ".lstm." in name:
        return np.stack([_orthogonal(shape[1], shape[2], rng) for _ in range(LSTM_GATES)]).astype(np.float32)
    return (_HIDDEN_GAIN * _orthogonal(shape[0], math.prod(shape[1:]), rng)).reshape(shape).astype(np.float32)


def _orthogonal(rows: int, columns: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Saxe et al. (2014), with the sign fix of Mezzadri (2007) that makes the draw uniform."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return np.ascontiguousarray(q if rows >= columns else q.T)
