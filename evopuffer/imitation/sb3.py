"""Reads the MLPs of a Stable-Baselines3 PPO model from its zip file, and runs none of the file's pickles.

The file's `data` is JSON, which has a printed form of each object beside its pickle. Only those forms are read. The
weights go through PyTorch's `weights_only` loader, which builds tensors and refuses everything else.
"""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from evopuffer.activations import ACTIVATION_BY_CLASS_NAME
from evopuffer.envs.spaces.actions import BoxDecoder
from evopuffer.envs.spaces.agents import AgentSpec, Codecs
from evopuffer.envs.spaces.observations import Field
from evopuffer.envs.spaces.structure import LeafPath
from evopuffer.errors import ConfigError, warn
from evopuffer.networks.member import Learner, with_fresh_optimizer
from evopuffer.networks.spec import LOG_STD, PARTS, Floats, Layer, NetworkSpec, bias_name, weight_name

_MOST_BYTES = 500_000_000
_PREFIXES = {"actor": ("mlp_extractor.policy_net", "action_net"), "critic": ("mlp_extractor.value_net", "value_net")}
_MLP_TENSOR = re.compile(r"(mlp_extractor\.(policy|value)_net\.\d+|action_net|value_net)\.(weight|bias)|log_std")
_SPACE_FIELDS = ("_shape", "n", "nvec", "low_repr", "high_repr")
# gSDE's noise is not a deviation for each action, so such a model goes on with this one.
_SDE_LOG_STD = -1.0


def read_sb3_model(path: Path, agent_spec: AgentSpec, env_id: str) -> Learner:
    """Return a learner whose greedy action is that of the model's `predict(deterministic=True)`."""
    data, tensors = _read(path)
    codecs, options = agent_spec.first_codecs, data.get("policy_kwargs") or {}
    activation = _class_name(options.get("activation_fn", "Tanh"))
    supported = " and ".join(ACTIVATION_BY_CLASS_NAME)
    problems = {
        "it is not a PPO model with an MLP alone, but has other layers too": (
            not all(map(_MLP_TENSOR.fullmatch, tensors)) or "features_extractor_class" in options
        ),
        "its actor or its critic has no hidden layer": any(
            f"{prefix}.0.bias" not in tensors for prefix, _ in _PREFIXES.values()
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
    _check_spaces(path, data, codecs, env_id)
    paths = _input_paths(path, data, codecs.observations.space, env_id)
    try:
        weights, spec = _weights(tensors, codecs, ACTIVATION_BY_CLASS_NAME[activation], paths)
    except (KeyError, ValueError, IndexError) as error:
        raise ConfigError(f"the layers of {path} do not fit the spaces of '{env_id}' ({error})") from None
    if data.get("_last_original_obs") is not None:
        warn(
            f"{path} was trained under VecNormalize, whose file is a pickle and is not read. If that normalized the "
            "observations, the model acts as it did only if one of env.wrappers applies the same mean and variance"
        )
    return Learner(with_fresh_optimizer(spec, weights), None, None)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Floats]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if max(archive.getinfo(name).file_size for name in ("data", "policy.pth")) > _MOST_BYTES:
                raise ConfigError(f"{path} holds more than the limit of {_MOST_BYTES // 10**6} MB for a model")
            state = torch.load(io.BytesIO(archive.read("policy.pth")), map_location="cpu", weights_only=True)
            data = dict(json.loads(archive.read("data")))
            return data, {name: tensor.float().numpy() for name, tensor in state.items()}
    except pickle.UnpicklingError:
        raise ConfigError(f"the weights in {path} hold more than tensors, so they are not read") from None
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise ConfigError(f"{path} is not a Stable-Baselines3 model ({type(error).__name__}: {error})") from None


def _class_name(printed: Any) -> str:
    return str(printed).removesuffix("'>").rpartition(".")[2]


def _check_spaces(path: Path, data: Mapping[str, Any], codecs: Codecs, env_id: str) -> None:
    for kind, space in {"observation": codecs.observations.space, "action": codecs.actions.space}.items():
        stored = data.get(f"{kind}_space") or {}
        theirs = {key: str(stored.get(key)) for key in _printed(space, kind)}
        if _class_name(stored.get(":type:")) != type(space).__name__ or theirs != _printed(space, kind):
            known = [f"{key.strip('_')} {stored[key]}" for key in _SPACE_FIELDS if stored.get(key)]
            shown = f"{_class_name(stored.get(':type:'))} ({', '.join(known)[:200]})"
            raise ConfigError(f"{path} is for the {kind} space {shown}, but '{env_id}' has {space}")


def _is_image(field: Field) -> bool:
    """SB3 divides such a Box by 255, even under its MlpPolicy."""
    return field.space.dtype == np.uint8 and len(field.space.shape or ()) == 3


def _input_paths(path: Path, data: Mapping[str, Any], space: Space[Any], env_id: str) -> list[LeafPath]:
    """Return the observation's parts in the order in which the model joins them."""
    if not isinstance(space, spaces.Dict):
        return [()]
    printed = str(data["observation_space"].get("spaces"))
    places = {
        key: re.search(f"{re.escape(repr(key))}[:,] {re.escape(str(part))}", printed) for key, part in space.items()
    }
    starts = {key: place.start() for key, place in places.items() if place}
    if len(starts) < len(space):
        raise ConfigError(f"{path} is for the observation space Dict({printed[:300]}), but '{env_id}' has {space}")
    return [(key,) for key in sorted(starts, key=starts.__getitem__)]


def _printed(space: Space[Any], kind: str) -> dict[str, str]:
    """Return the fields that have to match, as SB3 prints them. An observation's bounds change no action."""
    if isinstance(space, spaces.Box):
        bounds = {"low_repr": str(space.low_repr), "high_repr": str(space.high_repr)} if kind == "action" else {}
        return {"_shape": str(list(space.shape))} | bounds
    return {name: str(getattr(space, name)) for name in ("n", "nvec") if hasattr(space, name)}


def _weights(
    tensors: Mapping[str, Floats], codecs: Codecs, activation: str, paths: list[LeafPath]
) -> tuple[dict[str, Floats], NetworkSpec]:
    weights: dict[str, Floats] = {}
    hidden, columns = {}, _input_columns(codecs.observations.fields, paths)
    for part in PARTS:
        prefix, output = _PREFIXES[part]
        # The activations between the linear layers have the odd numbers.
        depth = sum(name.startswith(prefix) for name in tensors) // 2
        names = [*(f"{prefix}.{2 * layer}" for layer in range(depth)), output]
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
    return {name: np.ascontiguousarray(weights[name], np.float32) for name in spec.shapes()}, spec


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
