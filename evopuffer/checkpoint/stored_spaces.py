"""An env's two spaces as JSON and tensors. A Box's bounds are tensors, because JSON has no inf."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space, spaces

from evopuffer.checkpoint.members import Arrays
from evopuffer.sources.batch import EnvSource

Spaces = dict[str, Space[Any]]

OBSERVATION_SPACE, ACTION_SPACE = "observation_space", "action_space"


def spaces_of(source: EnvSource) -> Spaces:
    return {OBSERVATION_SPACE: source.observation_codec.space, ACTION_SPACE: source.action_codec.space}


def encode_spaces(named: Spaces) -> tuple[dict[str, Any], Arrays]:
    descriptions: dict[str, Any] = {}
    tensors: Arrays = {}
    for name, space in named.items():
        if isinstance(space, spaces.Discrete):
            descriptions[name] = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        else:
            assert isinstance(space, spaces.Box)
            descriptions[name] = {"type": "Box"}
            tensors |= {f"{name}.low": space.low, f"{name}.high": space.high}
    return descriptions, tensors


def decode_spaces(descriptions: Mapping[str, Any], tensors: Arrays) -> Spaces:
    named: Spaces = {}
    for name in (OBSERVATION_SPACE, ACTION_SPACE):
        if descriptions[name]["type"] == "Discrete":
            named[name] = spaces.Discrete(descriptions[name]["n"], start=descriptions[name]["start"])
        else:
            low, high = tensors[f"{name}.low"], tensors[f"{name}.high"]
            named[name] = spaces.Box(low, high, low.shape, low.dtype.type)
    return named


def same_space(one: Space[Any], other: Space[Any]) -> bool:
    """A Discrete's dtype is not stored, and makes no difference to a network."""
    if isinstance(one, spaces.Discrete) and isinstance(other, spaces.Discrete):
        return bool(one.n == other.n and one.start == other.start)
    return one == other
