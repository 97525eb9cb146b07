"""Gymnasium's observation wrappers take one Box. This puts one on every Box of a kind inside a Dict or Tuple."""

from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium import Space
from gymnasium.wrappers import TransformObservation

from evopuffer.spaces.leaves import LeafPath, assemble, leaves, pick, with_leaves
from evopuffer.spaces.masks import MASK_KEY


class _StandIn(gymnasium.Env[Any, Any]):
    def __init__(self, space: Space[Any]) -> None:
        self.observation_space = space


def on_leaves(
    env: gymnasium.Env[Any, Any], applies: Callable[[Space[Any]], bool], kind: str, wrap: Callable[[Any], Any]
) -> gymnasium.Env[Any, Any]:
    structure = env.observation_space
    before = dict(leaves(structure))
    changes = {path: wrap(_StandIn(leaf)) for path, leaf in before.items() if path[:1] != (MASK_KEY,) and applies(leaf)}
    if not changes:
        raise ValueError(f"the observation has no {kind}; its space is {structure}")

    def changed(observation: Any) -> Any:
        def value_at(path: LeafPath) -> Any:
            value = pick(observation, path, "observation")
            return changes[path].observation(value) if path in changes else value

        return assemble(structure, value_at)

    after = before | {path: wrapper.observation_space for path, wrapper in changes.items()}
    return TransformObservation(env, changed, with_leaves(structure, after.__getitem__))
