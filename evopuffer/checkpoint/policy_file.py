"""A policy as one safetensors file, with its description as JSON in the header. docs/runs.md has the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from evopuffer.checkpoint.formats import DAMAGE, check_version
from evopuffer.checkpoint.members import Arrays, shaped, tensor_bytes
from evopuffer.checkpoint.stored_spaces import ACTION_SPACE, OBSERVATION_SPACE, Spaces, decode_spaces, encode_spaces
from evopuffer.config.schema import EnvConfig, NetworkConfig
from evopuffer.errors import EvopufferError
from evopuffer.policy.member import SOLE_GROUP, Member
from evopuffer.policy.network import NetworkSpec
from evopuffer.policy.normalizer import Moments, Scaler
from evopuffer.policy.trained import Policy
from evopuffer.spaces.actions import ActionCodec
from evopuffer.spaces.observations import ObservationCodec

FORMAT_VERSION = 1
_HEADER_KEY = "evopuffer.policy"


def policy_bytes(member: Member, spaces: Spaces, env: EnvConfig) -> bytes:
    tensors: Arrays = {}
    groups = {}
    for group, learner in member.learners.items():
        descriptions, own = encode_spaces(spaces)
        own |= learner.network.weights
        if (moments := learner.observation_moments) is not None:
            own |= {"observations.mean": moments.mean, "observations.variance": moments.variance}
        network = learner.network.spec.describe()
        groups[group] = {"network": network, "observation_count": moments and moments.count, **descriptions}
        tensors |= {f"{group}/{name}": tensor for name, tensor in own.items()}
    header = {"format_version": FORMAT_VERSION, "env": {"id": env.id, "kwargs": env.kwargs}, "groups": groups}
    return tensor_bytes(tensors, {_HEADER_KEY: json.dumps(header)})


def read_policy(path: Path) -> Policy:
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()[_HEADER_KEY])
            check_version(path, "policy", header["format_version"], FORMAT_VERSION)
            prefix, names = f"{SOLE_GROUP}/", file.keys()
            tensors = {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}
        return _policy(header["groups"][SOLE_GROUP], tensors, EnvConfig.model_validate(header["env"]))
    except DAMAGE as error:
        raise EvopufferError(f"{path} is damaged or is not a policy ({type(error).__name__}: {error})") from error


def _policy(group: Mapping[str, Any], tensors: Arrays, env: EnvConfig) -> Policy:
    spaces = decode_spaces(group, tensors)
    observations, actions = ObservationCodec(spaces[OBSERVATION_SPACE]), ActionCodec(spaces[ACTION_SPACE])
    spec = NetworkSpec.of(NetworkConfig.model_validate(group["network"]), observations.size, actions.head)
    weights = {name: shaped(tensors, name, shape) for name, shape in spec.shapes().items()}
    moments = None
    if group["observation_count"] is not None:
        mean, variance = (shaped(tensors, f"observations.{name}", (spec.inputs,)) for name in ("mean", "variance"))
        moments = Moments(mean, variance, group["observation_count"])
    return Policy(spec, weights, Scaler.of(moments, spec.inputs), (observations, actions), env)
