"""A Q-critic as plain data. learners/torch/q_learning.py trains it.

It is an MLP with layer normalization, from a row of features and an action to the logits of BINS values. The values
are evenly spaced, in units of the largest return that the rewards in the replay allow.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from evopuffer.networks.spec import NetworkSpec, Shape, Tensors

BINS = 51
TENSOR_SETS = ("weights", "target", "first_moments", "second_moments")
"""These are the weights, their slow copy that the targets come from, and Adam's moments."""

_HIDDEN = (128, 128)
_OUTPUT_GAIN = 0.1


@dataclass(frozen=True)
class QCritic:
    tensor_sets: Mapping[str, Tensors]
    updates: int = 0


def q_shapes(spec: NetworkSpec) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for layer, (inputs, outputs) in enumerate(pairwise((spec.row_size + spec.head.dimensions, *_HIDDEN, BINS))):
        shapes |= {f"{layer}.weight": (outputs, inputs), f"{layer}.bias": (outputs,)}
    return shapes


def new_q_critic(spec: NetworkSpec, rng: np.random.Generator) -> QCritic:
    zeros = {name: np.zeros(shape, np.float32) for name, shape in q_shapes(spec).items()}
    weights = dict(zeros)
    for layer, gain in enumerate([*[1.0] * len(_HIDDEN), _OUTPUT_GAIN]):
        shape = zeros[f"{layer}.weight"].shape
        weights[f"{layer}.weight"] = rng.normal(0, gain / math.sqrt(shape[1]), shape).astype(np.float32)
    return QCritic(dict(zip(TENSOR_SETS, (weights, weights, zeros, zeros), strict=True)))
