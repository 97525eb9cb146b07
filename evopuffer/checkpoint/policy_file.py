"""A policy as one safetensors file, with its description as JSON in the header. docs/runs.md has the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from evopuffer.checkpoint.formats import DAMAGE, check_version
from evopuffer.checkpoint.members import Arrays, shaped, tensor_bytes
from evopuffer.checkpoint.stored_spaces import decode_codecs, encode_codecs
from evopuffer.config.schema import EnvConfig, NetworkConfig
from evopuffer.errors import EvopufferError
from evopuffer.policy.member import SOLE_GROUP, Learner, Member
from evopuffer.policy.network import NetworkSpec, at_rest
from evopuffer.policy.normalizer import Moments
from evopuffer.spaces.codecs import Codecs

FORMAT_VERSION = 2
_HEADER_KEY = "evopuffer.policy"
# What `make_env` needs. The rest of the section is about training.
_ENV_KEYS = {"id", "kwargs", "backend", "wrappers", "action_bounds", "action_mask", "evaluation"}


class StoredPolicy(NamedTuple):
    learner: Learner
    codecs: Codecs
    env: EnvConfig


def policy_bytes(member: Member, codecs: Codecs, env: EnvConfig) -> bytes:
    tensors: Arrays = {}
    groups = {}
    for group, learner in member.learners.items():
        description, own = encode_codecs(codecs)
        own |= learner.network.weights
        if (moments := learner.observation_moments) is not None:
            own |= {"observations.mean": moments.mean, "observations.variance": moments.variance}
        network = learner.network.spec.describe()
        groups[group] = {"network": network, "observation_count": moments and moments.count, **description}
        tensors |= {f"{group}/{name}": tensor for name, tensor in own.items()}
    header = {"format_version": FORMAT_VERSION, "env": env.model_dump(mode="json", include=_ENV_KEYS), "groups": groups}
    return tensor_bytes(tensors, {_HEADER_KEY: json.dumps(header)})


def read_policy(path: Path) -> StoredPolicy:
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()[_HEADER_KEY])
            check_version(path, "policy", header["format_version"], FORMAT_VERSION)
            prefix, names = f"{SOLE_GROUP}/", file.keys()
            tensors = {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}
        group = header["groups"][SOLE_GROUP]
        codecs = decode_codecs(group, tensors)
        return StoredPolicy(_learner(group, tensors, codecs), codecs, EnvConfig.model_validate(header["env"]))
    except DAMAGE as error:
        raise EvopufferError(f"{path} is damaged or is not a policy ({type(error).__name__}: {error})") from error


def _learner(group: Mapping[str, Any], tensors: Arrays, codecs: Codecs) -> Learner:
    spec = NetworkSpec.of(NetworkConfig.model_validate(group["network"]), codecs.observations.size, codecs.head)
    weights = {name: shaped(tensors, name, shape) for name, shape in spec.shapes().items()}
    moments = None
    if group["observation_count"] is not None:
        shape = (codecs.observations.box_size,)
        mean, variance = (shaped(tensors, f"observations.{name}", shape) for name in ("mean", "variance"))
        moments = Moments(mean, variance, group["observation_count"])
    return Learner(at_rest(spec, weights), moments, None)
