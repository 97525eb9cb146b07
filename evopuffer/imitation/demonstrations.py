"""Gathers observations with the actions to clone, from an expert on the env or from a Minari dataset."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer import seeding
from evopuffer.envs.adapters.masks import read_mask
from evopuffer.envs.failures import cause_of
from evopuffer.envs.rules import Rule, encode_action
from evopuffer.envs.spaces.actions import MASK_KEY, MASK_METHOD, flat_mask, forced_action
from evopuffer.envs.spaces.agents import Codecs, is_same_space
from evopuffer.envs.spaces.observations import Pixels
from evopuffer.envs.spaces.structure import index_batch
from evopuffer.errors import ConfigError
from evopuffer.networks.spec import Floats

Player = Callable[[Any, NDArray[np.bool_] | None], Any]
"""A player maps an observation and its mask to an action."""


class Demonstrations(NamedTuple):
    observations: Floats
    pixels: Pixels
    masks: NDArray[np.bool_]
    actions: Floats

    @classmethod
    def empty(cls, codecs: Codecs, steps: int) -> "Demonstrations":
        return cls(
            np.zeros((steps, codecs.row_size), np.float32),
            np.zeros((steps, codecs.observations.pixel_bytes), np.uint8),
            np.ones((steps, codecs.mask_size), np.bool_),
            np.zeros((steps, codecs.head.action_size), np.float32),
        )

    def part(self, start: int, stop: int) -> "Demonstrations":
        return Demonstrations._make(field[start:stop] for field in self)


def ask_expert(
    expert: Rule,
    player: Player | None,
    env: Any,
    codecs: Codecs,
    into: Demonstrations,
    episode_cap: int,
    rng: np.random.Generator,
) -> None:
    """Fill `into` with the expert's actions, in the states that `player` reaches, or the expert itself if None."""
    length = episode_cap
    try:
        for row in range(len(into.actions)):
            if length >= episode_cap:
                (observation, info), length = env.reset(seed=int(seeding.env_seeds(rng, 1)[0])), 0
            mask = None
            if codecs.mask_size:
                mask = read_mask(codecs, observation, info, lambda: env.get_wrapper_attr(MASK_METHOD)())
                into.masks[row] = mask
            codecs.observations.write(observation, into.observations, into.pixels, row)
            # The expert may change what it is given, and the player has yet to see it.
            context = {"info": info, "env": env, "rng": rng}
            action = expert.act(codecs.actions, copy.deepcopy(observation) if player else observation, mask, context)
            into.actions[row] = encode_action(codecs.actions, action)
            action = player(observation, mask) if player else action
            forced = forced_action(info)
            observation, _, terminated, truncated, info = env.step(action if forced is None else forced)
            length = episode_cap if terminated or truncated else length + 1
    except Exception as error:
        raise ConfigError(f"imitation.expert: {cause_of(error).removeprefix('ValueError: ')}") from error


def read_dataset(name: str, codecs: Codecs, env_id: str, most_steps: int) -> Demonstrations:
    """Return the steps of the dataset's first episodes. Nothing is downloaded."""
    import minari

    try:
        dataset = minari.load_dataset(name)
    except (OSError, ValueError, TypeError) as error:
        hint = "`minari list local` shows those that there are"
        raise ConfigError(f"imitation.dataset: cannot open '{name}'; {hint} ({cause_of(error)})") from None
    env_spaces = {"observation": codecs.observations.space, "action": codecs.actions.space}
    for kind, space in env_spaces.items():
        if not is_same_space(stored := getattr(dataset, f"{kind}_space"), space):
            raise ConfigError(f"the dataset '{name}' is for the {kind} space {stored}, but '{env_id}' has {space}")
    if not dataset.total_steps:
        raise ConfigError(f"the dataset '{name}' has no steps")
    result, start = Demonstrations.empty(codecs, min(dataset.total_steps, most_steps)), 0
    for episode in dataset.iterate_episodes():
        if not (count := min(len(episode), len(result.actions) - start)):
            break
        try:
            _copy_steps(episode, codecs, result.part(start, start + count))
        except ValueError as error:
            raise ConfigError(f"in episode {episode.id} of the dataset '{name}', {error}") from None
        start += count
    return result


def _copy_steps(episode: Any, codecs: Codecs, into: Demonstrations) -> None:
    steps = slice(len(into.actions))
    observations = index_batch(episode.observations, steps)
    codecs.observations.write(observations, into.observations, into.pixels, steps)
    if not np.isfinite(into.observations).all():
        raise ValueError("an observation holds NaN or inf")
    into.actions[:] = codecs.actions.encode(index_batch(episode.actions, steps))
    if codecs.mask_origin == "observation":
        masks = (index_batch(observations[MASK_KEY], step) for step in range(len(into.masks)))
        into.masks[:] = [flat_mask(mask, codecs.actions.space) for mask in masks]
        chosen = codecs.head.starts[:-1] + into.actions[:, : len(codecs.head.choices)].astype(int)
        if not np.take_along_axis(into.masks, chosen, axis=1).all():
            raise ValueError("an action is one that its mask rules out")
