"""The table of activation functions for an MLP's hidden layers.

The config, NumPy's forward pass, the torch learner, the imports and the exports read this table. The fused learner
compiles each function and its derivative, in learners/fused/mlp.py.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Activation(NamedTuple):
    numpy: Callable[[Any], Any]
    torch_name: str
    """The function's name in `torch.nn.functional`."""
    onnx_name: str
    class_name: str
    """The module's name in `torch.nn`, by which Stable-Baselines3 and AgileRL know it too."""
    is_idempotent: bool
    """Whether f(f(x)) = f(x). If so, a new layer with identity weights changes no output."""


ACTIVATIONS = {
    "tanh": Activation(np.tanh, "tanh", "Tanh", "Tanh", is_idempotent=False),
    "relu": Activation(lambda sums: np.maximum(sums, 0), "relu", "Relu", "ReLU", is_idempotent=True),
}

ACTIVATION_BY_CLASS_NAME = {activation.class_name: name for name, activation in ACTIVATIONS.items()}
