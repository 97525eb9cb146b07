"""Encodes members and env spaces as JSON plus named tensors, for saving and for sending to other processes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import safetensors.numpy
from gymnasium import Space, spaces
from numpy.typing import NDArray
from pydantic import TypeAdapter

from evopuffer.config.ppo import HYPERPARAMETERS
from evopuffer.config.sections import NetworkConfig
from evopuffer.envs.spaces.actions import Head
from evopuffer.envs.spaces.agents import AgentSpec, Codecs
from evopuffer.networks.member import OPTIMIZER_SLOTS, Member, Model, Network
from evopuffer.networks.normalizer import Moments
from evopuffer.networks.q_critic import TENSOR_SETS, QCritic, q_shapes
from evopuffer.networks.spec import NetworkSpec, Shape, TrunkSpec

Arrays = dict[str, NDArray[Any]]

_TRUNK = TypeAdapter(TrunkSpec)
_NORMALIZERS = ("observation_moments", "return_moments")
_OBSERVATION_SPACE, _ACTION_SPACE = "observation_space", "action_space"


def tensor_bytes(tensors: Arrays, metadata: dict[str, str] | None = None) -> bytes:
    # safetensors ignores strides and writes an array's raw memory, so each array is made contiguous first.
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in tensors.items()}, metadata)


def strip_prefix(tensors: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def checked_tensor(tensors: Arrays, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return a stored tensor if it has the expected shape. The kernels check no bounds, so this has to."""
    if tensors[name].shape != shape:
        raise ValueError(f"{name} has shape {tensors[name].shape}, not {shape}")
    return tensors[name]


def encode_shape(spec: NetworkSpec) -> dict[str, Any]:
    """Describe the part of a network spec that cannot be derived from the env's spaces."""
    return {"network": replace(spec, trunk=None).describe(), "trunk": spec.trunk and asdict(spec.trunk)}


def decode_shape(
    description: Mapping[str, Any], observation_size: int, head: Head, critic_only_inputs: int
) -> NetworkSpec:
    mlps = NetworkConfig.model_validate(description["network"])
    trunk = _TRUNK.validate_python(description["trunk"]) if description["trunk"] else None
    actor, critic = tuple(mlps.hidden), tuple(mlps.critic_hidden or ())
    spec = NetworkSpec(observation_size, head, actor, critic, mlps.activation, trunk, critic_only_inputs)
    if trunk and mlps.frame_stack * mlps.action_repeat > 1:
        raise ValueError("it has both a trunk and a history")
    return spec.with_history(mlps.frame_stack, mlps.action_repeat)


def encode_member(member: Member, tensors: Arrays, prefix: str = "") -> dict[str, Any]:
    """Describe a member as JSON, and add its arrays to `tensors`, under names that start with `prefix`."""
    groups = {
        group: _encode_model(model, tensors, f"{prefix}{member.number}/{group}")
        for group, model in member.models.items()
    }
    return {"number": member.number, "genes": dict(member.genes), "diverged": member.diverged, "groups": groups}


def decode_member(description: Mapping[str, Any], tensors: Arrays, prefix: str = "") -> Member:
    number, groups = description["number"], description["groups"]
    genes = {name: description["genes"][name] for name in HYPERPARAMETERS if name in description["genes"]}
    models = {group: _decode_model(model, tensors, f"{prefix}{number}/{group}") for group, model in groups.items()}
    return Member(number, genes, models, description["diverged"])


def pack_members(members: Sequence[Member], extras: Arrays | None = None) -> bytes:
    """Encode members, and any `extras` arrays, as one message for another process."""
    tensors = {f"extra/{name}": array for name, array in (extras or {}).items()}
    descriptions = [encode_member(member, tensors) for member in members]
    return tensor_bytes(tensors | {"header": np.frombuffer(json.dumps(descriptions).encode(), np.uint8)})


def unpack_members(message: bytes) -> tuple[list[Member], Arrays]:
    tensors = safetensors.numpy.load(message)
    members = [decode_member(description, tensors) for description in json.loads(tensors["header"].tobytes())]
    return members, strip_prefix(tensors, "extra/")


def encode_codecs(codecs: Codecs) -> tuple[dict[str, Any], Arrays]:
    tensors: Arrays = {}
    description = {
        _OBSERVATION_SPACE: _encode_space(codecs.observations.space, _OBSERVATION_SPACE, tensors),
        _ACTION_SPACE: _encode_space(codecs.actions.space, _ACTION_SPACE, tensors),
        "action_bounds": codecs.actions.bounds,
        "action_scale": codecs.actions.scale,
        "action_mask": codecs.mask_origin,
        "image_layout": codecs.observations.layout,
        "state_size": codecs.state_size,
        "critic_only": list(codecs.critic_only),
    }
    return description, tensors


def decode_codecs(description: Mapping[str, Any], tensors: Arrays) -> Codecs:
    observations = _decode_space(description[_OBSERVATION_SPACE], _OBSERVATION_SPACE, tensors)
    actions = _decode_space(description[_ACTION_SPACE], _ACTION_SPACE, tensors)
    codecs = Codecs(
        observations,
        actions,
        bounds=description["action_bounds"],
        mask_origin=description["action_mask"],
        layout=description["image_layout"],
        state_size=description["state_size"],
        action_scale=description["action_scale"],
    )
    codecs.hide_from_actor(description["critic_only"])
    return codecs


def encode_agent_spec(agent_spec: AgentSpec, tensors: Arrays) -> dict[str, Any]:
    groups = {}
    for group, codecs in agent_spec.codecs.items():
        groups[group], group_tensors = encode_codecs(codecs)
        tensors |= {f"spaces/{group}/{name}": tensor for name, tensor in group_tensors.items()}
    return {"groups": groups, "agents": dict(agent_spec.agents)}


def decode_agent_spec(description: Mapping[str, Any], tensors: Arrays) -> AgentSpec:
    groups = description["groups"].items()
    codecs = {group: decode_codecs(stored, strip_prefix(tensors, f"spaces/{group}/")) for group, stored in groups}
    return AgentSpec(codecs, description["agents"])


def _encode_model(model: Model, tensors: Arrays, prefix: str) -> dict[str, Any]:
    spec = model.network.spec
    description = encode_shape(spec)
    description |= {"inputs": spec.observation_size, "state": spec.critic_only_inputs, "head": asdict(spec.head)}
    for field, tensor_set in model.network.tensor_sets.items():
        tensors |= {f"{prefix}/{field}/{name}": tensor for name, tensor in tensor_set.items()}
    for field in _NORMALIZERS:
        moments = getattr(model, field)
        description[field] = moments and asdict(moments)
        if moments:
            tensors |= {f"{prefix}/{field}/{name}": description[field].pop(name) for name in ("mean", "variance")}
    if model.q_critic:
        description["q_updates"] = model.q_critic.updates
        for field, tensor_set in model.q_critic.tensor_sets.items():
            tensors |= {f"{prefix}/q_critic/{field}/{name}": tensor for name, tensor in tensor_set.items()}
    return description


def _decode_model(description: Mapping[str, Any], tensors: Arrays, prefix: str) -> Model:
    head = _decode_head(description["head"])
    spec = decode_shape(description, description["inputs"], head, description["state"])

    def tensor_sets(owner: str, fields: Sequence[str], shapes: Mapping[str, Shape]) -> dict[str, Arrays]:
        return {
            field: {name: checked_tensor(tensors, f"{owner}/{field}/{name}", shape) for name, shape in shapes.items()}
            for field in fields
        }

    def moments(field: str, max_size: int) -> Moments | None:
        if description[field] is None:
            return None
        size = min(tensors[f"{prefix}/{field}/mean"].size, max_size)
        mean, variance = (checked_tensor(tensors, f"{prefix}/{field}/{name}", (size,)) for name in ("mean", "variance"))
        return Moments(mean, variance, **description[field])

    network = Network.from_tensor_sets(spec, tensor_sets(prefix, ("weights", *OPTIMIZER_SLOTS), spec.shapes()))
    q_critic = None
    if "q_updates" in description:
        q_critic = QCritic(tensor_sets(f"{prefix}/q_critic", TENSOR_SETS, q_shapes(spec)), description["q_updates"])
    return Model(network, moments("observation_moments", spec.row_size), moments("return_moments", 1), q_critic)


def _decode_head(description: Mapping[str, Any]) -> Head:
    bounds = tuple((int(i), float(low), float(high)) for i, low, high in description["bounds"])
    return Head(tuple(description["choices"]), description["dimensions"], tuple(description["squashed"]), bounds)


def _encode_space(space: Space[Any], name: str, tensors: Arrays) -> dict[str, Any]:
    """Describe a space as JSON, and add its arrays to `tensors`. Bounds are tensors because JSON has no inf."""
    if isinstance(space, spaces.Dict):
        parts = [_encode_space(part, f"{name}.{i}", tensors) for i, part in enumerate(space.spaces.values())]
        return {"type": "Dict", "keys": list(space.spaces), "spaces": parts}
    if isinstance(space, spaces.Tuple):
        parts = [_encode_space(part, f"{name}.{i}", tensors) for i, part in enumerate(space.spaces)]
        return {"type": "Tuple", "spaces": parts}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    if isinstance(space, spaces.MultiDiscrete):
        tensors |= {f"{name}.nvec": space.nvec, f"{name}.start": space.start}
        return {"type": "MultiDiscrete"}
    assert isinstance(space, spaces.Box)
    tensors |= {f"{name}.low": space.low, f"{name}.high": space.high}
    # An integer Box keeps its dtype's limits where it was given inf.
    tensors |= {f"{name}.bounded_below": space.bounded_below, f"{name}.bounded_above": space.bounded_above}
    return {"type": "Box"}


def _decode_space(description: Mapping[str, Any], name: str, tensors: Arrays) -> Space[Any]:
    parts = [_decode_space(part, f"{name}.{i}", tensors) for i, part in enumerate(description.get("spaces", ()))]
    match description["type"]:
        case "Dict":
            return spaces.Dict(list(zip(description["keys"], parts, strict=True)))
        case "Tuple":
            return spaces.Tuple(parts)
        case "Discrete":
            return spaces.Discrete(description["n"], start=description["start"])
        case "MultiBinary":
            return spaces.MultiBinary(description["n"])
        case "MultiDiscrete":
            counts = tensors[f"{name}.nvec"]
            return spaces.MultiDiscrete(counts, counts.dtype.type, start=tensors[f"{name}.start"])
    low, high = tensors[f"{name}.low"], tensors[f"{name}.high"]
    box = spaces.Box(low, high, low.shape, low.dtype.type)
    box.bounded_below, box.bounded_above = tensors[f"{name}.bounded_below"], tensors[f"{name}.bounded_above"]
    return box
