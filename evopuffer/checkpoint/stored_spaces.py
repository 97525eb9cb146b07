"""An env's spaces, and how they are read, as JSON and tensors. A Box's bounds are tensors, because JSON has no inf."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space, spaces

from evopuffer.checkpoint.members import Arrays, under
from evopuffer.spaces.codecs import Codecs
from evopuffer.spaces.roster import SOLE_GROUP, Roster

_OBSERVATION_SPACE, _ACTION_SPACE = "observation_space", "action_space"


def encode_codecs(codecs: Codecs) -> tuple[dict[str, Any], Arrays]:
    tensors: Arrays = {}
    description = {
        _OBSERVATION_SPACE: _encode(codecs.observations.space, _OBSERVATION_SPACE, tensors),
        _ACTION_SPACE: _encode(codecs.actions.space, _ACTION_SPACE, tensors),
        "action_bounds": codecs.actions.bounds,
        "action_mask": codecs.mask_origin,
        "image_layout": codecs.observations.layout,
        "state_size": codecs.state_size,
    }
    return description, tensors


def decode_codecs(description: Mapping[str, Any], tensors: Arrays) -> Codecs:
    observations, actions = (_decode(description[name], name, tensors) for name in (_OBSERVATION_SPACE, _ACTION_SPACE))
    # Format 1 has none of these keys.
    bounds, origin = description.get("action_bounds", "rescale"), description.get("action_mask", "none")
    layout, state_size = description.get("image_layout", "flat"), description.get("state_size", 0)
    return Codecs(observations, actions, bounds, origin, layout, state_size)


def encode_roster(roster: Roster) -> tuple[dict[str, Any], Arrays]:
    groups, tensors = {}, Arrays()
    for group, codecs in roster.codecs.items():
        groups[group], own = encode_codecs(codecs)
        tensors |= {f"spaces/{group}/{name}": each for name, each in own.items()}
    return {"groups": groups, "agents": dict(roster.agents)}, tensors


def decode_roster(description: Mapping[str, Any], tensors: Arrays) -> Roster:
    if "groups" not in description:  # Up to checkpoint format 3.
        return Roster({SOLE_GROUP: decode_codecs(description, tensors)})
    groups = description["groups"].items()
    codecs = {group: decode_codecs(own, under(tensors, f"spaces/{group}/")) for group, own in groups}
    return Roster(codecs, description["agents"])


def _encode(space: Space[Any], name: str, tensors: Arrays) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        parts = [_encode(each, f"{name}.{i}", tensors) for i, each in enumerate(space.spaces.values())]
        return {"type": "Dict", "keys": list(space.spaces), "spaces": parts}
    if isinstance(space, spaces.Tuple):
        return {
            "type": "Tuple",
            "spaces": [_encode(each, f"{name}.{i}", tensors) for i, each in enumerate(space.spaces)],
        }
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


def _decode(description: Mapping[str, Any], name: str, tensors: Arrays) -> Space[Any]:
    parts = [_decode(each, f"{name}.{i}", tensors) for i, each in enumerate(description.get("spaces", ()))]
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
    box.bounded_below = tensors.get(f"{name}.bounded_below", box.bounded_below)
    box.bounded_above = tensors.get(f"{name}.bounded_above", box.bounded_above)
    return box
