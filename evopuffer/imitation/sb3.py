"""Makes an actor and a critic of the MLPs of a Stable-Baselines3 PPO model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from evopuffer.activations import ACTIVATION_BY_CLASS_NAME
from evopuffer.envs.spaces.actions import BoxDecoder
from evopuffer.envs.spaces.agents import AgentSpec, Codecs, is_same_space
from evopuffer.envs.spaces.observations import Field
from evopuffer.envs.spaces.structure import LeafPath
from evopuffer.errors import ConfigError
from evopuffer.imitation.sb3_file import SB3File
from evopuffer.networks.member import Model, with_fresh_optimizer
from evopuffer.networks.spec import LOG_STD, PARTS, Floats, Layer, NetworkSpec, bias_name, weight_name

_PREFIXES = {"actor": ("mlp_extractor.policy_net", "action_net"), "critic": ("mlp_extractor.value_net", "value_net")}
# Before SB3 1.8, a list as `net_arch` gave layers that the actor and the critic shared. Each gets a copy here.
_SHARED_PREFIX = "mlp_extractor.shared_net"
_MLP_TENSOR = re.compile(r"(mlp_extractor\.(policy|value|shared)_net\.\d+|action_net|value_net)\.(weight|bias)|log_std")
# gSDE's noise is not a deviation for each action, so such a model goes on with this one.
_SDE_LOG_STD = -1.0


def sb3_model(archive: SB3File, path: Path, agent_spec: AgentSpec, env_id: str) -> Model:
    """Return a model whose greedy action is that of the SB3 model's `predict(deterministic=True)`."""
    codecs, tensors, options = agent_spec.first_codecs, archive.tensors, archive.policy_kwargs
    activation = _class_name(options.get("activation_fn", "Tanh"))
    supported = " and ".join(ACTIVATION_BY_CLASS_NAME)
    problems = {
        "it is not a PPO model with an MLP alone, but has other layers too": (
            not all(map(_MLP_TENSOR.fullmatch, tensors)) or "features_extractor_class" in options
        ),
        "its actor or its critic has no hidden layer": any(
            not _hidden_layers(tensors, prefix) for prefix, _ in _PREFIXES.values()
        ),
        f"its activation is {activation}, and evopuffer has only {supported}": activation
        not in ACTIVATION_BY_CLASS_NAME,
        "it squashes its actions": options.get("squash_output"),
        "env.action_bounds is tanh, and SB3 clips actions": codecs.head.squashed,
        f"'{env_id}' has several agents": agent_spec.is_multi_agent,
        "the observation has an image": codecs.observations.images or any(map(_is_image, codecs.observations.fields)),
        "network.critic_only is set, and the model's actor reads every key": codecs.critic_only,
    }
    for problem in filter(problems.get, problems):
        raise ConfigError(f"cannot start from {path}: {problem}")
    for kind, theirs, ours in (
        ("observation", archive.observation_space, codecs.observations.space),
        ("action", archive.action_space, codecs.actions.space),
    ):
        # An observation's bounds change no action.
        if not _fits(theirs, ours, compares_bounds=kind == "action"):
            raise ConfigError(f"{path} is for the {kind} space {theirs}, but '{env_id}' has {ours}")
    # The model joins the parts of an observation in the order of its own space.
    space = archive.observation_space
    paths: list[LeafPath] = [(key,) for key in space.spaces] if isinstance(space, spaces.Dict) else [()]
    try:
        weights, spec = _weights(tensors, codecs, ACTIVATION_BY_CLASS_NAME[activation], paths)
    except (KeyError, ValueError, IndexError) as error:
        raise ConfigError(f"the layers of {path} do not fit the spaces of '{env_id}' ({error})") from None
    return Model(with_fresh_optimizer(spec, weights), None, None)


def _class_name(printed: Any) -> str:
    return str(printed).removesuffix("'>").rpartition(".")[2]


def _fits(theirs: Space[Any], ours: Space[Any], compares_bounds: bool) -> bool:
    if isinstance(theirs, spaces.Dict) and isinstance(ours, spaces.Dict):
        return set(theirs) == set(ours) and all(_fits(theirs[key], ours[key], compares_bounds) for key in ours)
    if isinstance(theirs, spaces.Box) and isinstance(ours, spaces.Box):
        if theirs.shape != ours.shape:
            return False
        return not compares_bounds or np.allclose([theirs.low, theirs.high], [ours.low, ours.high], atol=0)
    return is_same_space(theirs, ours)


def _is_image(field: Field) -> bool:
    """SB3 divides such a Box by 255, even under its MlpPolicy."""
    return field.space.dtype == np.uint8 and len(field.space.shape or ()) == 3


def _hidden_layers(tensors: Mapping[str, Floats], prefix: str) -> list[str]:
    # Each layer has two tensors, and the activations between the layers have the odd numbers.
    counts = {start: sum(name.startswith(start) for name in tensors) for start in (_SHARED_PREFIX, prefix)}
    return [f"{start}.{number}" for start, count in counts.items() for number in range(0, count, 2)]


def _weights(
    tensors: Mapping[str, Floats], codecs: Codecs, activation: str, paths: list[LeafPath]
) -> tuple[dict[str, Floats], NetworkSpec]:
    weights: dict[str, Floats] = {}
    hidden, columns = {}, _input_columns(codecs.observations.fields, paths)
    for part in PARTS:
        prefix, output = _PREFIXES[part]
        names = [*_hidden_layers(tensors, prefix), output]
        layers = [(tensors[f"{name}.weight"], tensors[f"{name}.bias"]) for name in names]
        if layers[0][0].shape[1] != sum(field.size for field in codecs.observations.fields):
            raise ValueError(f"it reads {layers[0][0].shape[1]} numbers, and the env gives {len(columns)}")
        layers[0] = layers[0][0][:, columns], layers[0][1]
        if part == "actor":
            layers[-1], log_std = _output_layer(layers[-1], tensors.get(LOG_STD), codecs)
            weights |= {} if log_std is None else {LOG_STD: log_std}
        hidden[part] = tuple(len(bias) for _, bias in layers[:-1])
        for layer, (weight, bias) in enumerate(layers):
            weights |= {weight_name(part, layer): weight, bias_name(part, layer): bias}
    spec = NetworkSpec(len(columns), codecs.head, hidden["actor"], hidden["critic"], activation)
    if {name: tensor.shape for name, tensor in weights.items()} != spec.shapes():
        raise ValueError("their shapes do not follow one another")
    return {name: np.array(weights[name], np.float32, order="C") for name in spec.shapes()}, spec


def _input_columns(fields: list[Field], paths: list[LeafPath]) -> list[int]:
    """Return SB3's column for each of ours, which have the Boxes first."""
    sizes = {field.path: field.size for field in fields}
    starts = dict(zip(paths, np.cumsum([0, *(sizes[path] for path in paths)]).tolist(), strict=False))
    return [starts[field.path] + offset for field in fields for offset in range(field.size)]


def _output_layer(layer: Layer, log_std: Floats | None, codecs: Codecs) -> tuple[Layer, Floats | None]:
    (weight, bias), part = layer, codecs.actions.parts[()]
    if isinstance(part.space, spaces.MultiBinary):
        # SB3 has one logit for each bit, and we have one for each of its two values.
        before = np.arange(len(bias))
        return (np.insert(weight, before, 0, axis=0), np.insert(bias, before, 0)), None
    if not isinstance(part, BoxDecoder) or log_std is None:
        return layer, None
    # SB3's actions are in the env's units, and ours are rescaled to them.
    scale = np.where(part.scale, part.scale, 1)
    log_std = log_std - np.log(scale) if log_std.ndim == 1 else np.full(len(bias), _SDE_LOG_STD)
    return (np.divide(weight, scale[:, None], dtype=np.float32), (bias - part.centre) / scale), log_std
