"""A policy as one safetensors file, with its description as JSON in the header. docs/runs.md has the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from gymnasium import Space, spaces
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from evopuffer.checkpoint.files import write_whole
from evopuffer.config.schema import EnvConfig, NetworkConfig
from evopuffer.errors import EvopufferError
from evopuffer.policy.member import SOLE_GROUP, Member
from evopuffer.policy.network import NetworkSpec
from evopuffer.policy.normalizer import Moments, Scaler
from evopuffer.policy.trained import Policy
from evopuffer.sources.batch import EnvSource
from evopuffer.spaces.actions import ActionCodec
from evopuffer.spaces.observations import ObservationCodec

FORMAT_VERSION = 1
_HEADER_KEY = "evopuffer.policy"

Arrays = dict[str, NDArray[Any]]


def write_policy(path: Path, member: Member, source: EnvSource, env: EnvConfig) -> None:
    tensors: Arrays = {}
    groups = {}
    for group, learner in member.learners.items():
        own: Arrays = dict(learner.network.weights)
        if (moments := learner.observation_moments) is not None:
            own |= {"observations.mean": moments.mean, "observations.variance": moments.variance}
        groups[group] = {
            "network": learner.network.spec.describe(),
            "observation_count": moments and moments.count,
            "observation_space": _describe_space(source.observation_codec.space, "observation_space", own),
            "action_space": _describe_space(source.action_codec.space, "action_space", own),
        }
        # safetensors writes an array's memory as it lies, whatever its strides.
        tensors |= {f"{group}/{name}": np.array(tensor, order="C") for name, tensor in own.items()}
    header = {"format_version": FORMAT_VERSION, "env": {"id": env.id, "kwargs": env.kwargs}, "groups": groups}
    write_whole(path, safetensors.numpy.save(tensors, {_HEADER_KEY: json.dumps(header)}))


def read_policy(path: Path) -> Policy:
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()[_HEADER_KEY])
            if header["format_version"] > FORMAT_VERSION:
                raise EvopufferError(
                    f"{path} has policy format {header['format_version']}, and this version of evopuffer reads "
                    f"up to {FORMAT_VERSION}; upgrade it"
                )
            prefix, names = f"{SOLE_GROUP}/", file.keys()
            tensors = {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}
        return _policy(header["groups"][SOLE_GROUP], tensors, EnvConfig.model_validate(header["env"]))
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, AssertionError) as error:
        raise EvopufferError(f"{path} is damaged or is not a policy ({type(error).__name__}: {error})") from error


def _policy(group: Mapping[str, Any], tensors: Arrays, env: EnvConfig) -> Policy:
    observations = ObservationCodec(_read_space(group["observation_space"], "observation_space", tensors))
    actions = ActionCodec(_read_space(group["action_space"], "action_space", tensors))
    spec = NetworkSpec.of(NetworkConfig.model_validate(group["network"]), observations.size, actions.head)
    shapes, moments = spec.shapes(), None
    if group["observation_count"] is not None:
        moments = Moments(tensors["observations.mean"], tensors["observations.variance"], group["observation_count"])
        shapes |= dict.fromkeys(("observations.mean", "observations.variance"), (spec.inputs,))
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise ValueError(f"{name} has shape {tensors[name].shape}, not {shape}")
    return Policy(spec, tensors, Scaler.of(moments, spec.inputs), (observations, actions), env)


def _describe_space(space: Space[Any], name: str, tensors: Arrays) -> dict[str, Any]:
    """A Box's bounds go to `tensors`, because JSON has no inf."""
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    assert isinstance(space, spaces.Box)
    tensors |= {f"{name}.low": space.low, f"{name}.high": space.high}
    return {"type": "Box"}


def _read_space(description: Mapping[str, Any], name: str, tensors: Arrays) -> Space[Any]:
    if description["type"] == "Discrete":
        return spaces.Discrete(description["n"], start=description["start"])
    low, high = tensors[f"{name}.low"], tensors[f"{name}.high"]
    return spaces.Box(low, high, low.shape, low.dtype.type)
