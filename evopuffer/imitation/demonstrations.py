"""Gathers observations with the actions to clone, from an expert on the env or from a Minari dataset."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer import seeding
from evopuffer.clock import Clock
from evopuffer.config.sections import ImitationConfig
from evopuffer.envs.buffers import CHOSEN
from evopuffer.envs.failures import cause_of
from evopuffer.envs.spaces.actions import MASK_KEY, ActionCodec, BoxDecoder, flat_mask
from evopuffer.envs.spaces.agents import Codecs, is_same_space
from evopuffer.envs.spaces.observations import Pixels
from evopuffer.envs.spaces.structure import LeafPath, assemble, index_batch, pick
from evopuffer.envs.vec_env import VecEnv
from evopuffer.errors import ConfigError, warn
from evopuffer.networks.spec import Floats
from evopuffer.ppo.policy import BatchedPolicy

if TYPE_CHECKING:
    from minari import MinariDataset

# In an env with no time limit, the expert starts anew after this many steps, so that it also sees early states.
_LONGEST_EPISODE = 1000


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


def steps_to_clone(config: ImitationConfig) -> int:
    if config.dataset:
        return min(config.steps, open_dataset(config.dataset).total_steps)
    return config.steps if config.expert else 0


def ask_expert(
    vec_env: VecEnv,
    player: BatchedPolicy | None,
    into: Demonstrations,
    time_limit: int | None,
    rng: np.random.Generator,
) -> int:
    """Take a step for each row of `into`, with `player`, or with the expert of a single env if that is None.

    Fill the first rows with the expert's actions, and return their number. Steps that the env forces have none.
    """
    buffers, index_map = vec_env.buffers, vec_env.evaluation
    (group,) = index_map.buffer_groups
    noises = vec_env.agent_spec.draw_noise(rng, len(into.actions), 1)
    no_state, log_probs = np.zeros((1, 0), np.float32), np.zeros(1, np.float32)
    buffers.scripted[:] = player is None
    length = cap = time_limit or _LONGEST_EPISODE
    count = 0
    for noise in noises:
        if length >= cap:
            vec_env.reset(index_map, group.rows, seeding.env_seeds(rng, 1))
            length = 0
        is_asked = buffers.kinds[0] == CHOSEN
        into.observations[count], into.pixels[count] = buffers.observations[0], buffers.pixels[0]
        into.masks[count] = buffers.masks[0]
        if player:
            player.act(group.row_map, buffers, no_state, noise, log_probs)
        vec_env.step(group)
        is_dropped = vec_env.wait(group) is not None
        into.actions[count] = buffers.actions[0]
        count += bool(is_asked and not is_dropped)
        length = 0 if buffers.raw_ended[0] or is_dropped else length + 1
        vec_env.clock.steps += 1
    return count


def open_dataset(name: str) -> "MinariDataset":
    """Nothing is downloaded."""
    import minari

    try:
        return minari.load_dataset(name)
    except (OSError, ValueError, TypeError) as error:
        hint = "`minari list local` shows those that there are"
        raise ConfigError(f"imitation.dataset: cannot open '{name}'; {hint} ({cause_of(error)})") from None


def draw_from_dataset(
    dataset: "MinariDataset", codecs: Codecs, env_id: str, most_steps: int, rng: np.random.Generator, clock: Clock
) -> Demonstrations:
    """Return all of the dataset's steps or, if there are too many, a uniform sample of them."""
    name, total = dataset.id, int(dataset.total_steps)
    env_spaces = {"observation": codecs.observations.space, "action": codecs.actions.space}
    for kind, space in env_spaces.items():
        if not is_same_space(stored := getattr(dataset, f"{kind}_space"), space):
            raise ConfigError(f"the dataset '{name}' is for the {kind} space {stored}, but '{env_id}' has {space}")
    if not total:
        raise ConfigError(f"the dataset '{name}' has no steps")
    drawn = np.sort(rng.choice(total, min(total, most_steps), replace=False))
    result, first_step, clipped = Demonstrations.empty(codecs, len(drawn)), 0, 0
    for episode in dataset.iterate_episodes():
        start, stop = np.searchsorted(drawn, [first_step, first_step + len(episode)]).tolist()
        try:
            if stop > start:
                clipped += _copy_steps(episode, drawn[start:stop] - first_step, codecs, result.part(start, stop))
        except ValueError as error:
            raise ConfigError(f"in episode {episode.id} of the dataset '{name}', {error}") from None
        clock.steps = first_step = first_step + len(episode)
    if clipped:
        warn(f"{clipped:,} of {len(drawn):,} actions from '{name}' are clipped to {codecs.actions.space}")
    return result


def _copy_steps(episode: Any, steps: NDArray[np.int64], codecs: Codecs, into: Demonstrations) -> int:
    """Return the number of steps whose action was clipped."""
    observations = index_batch(episode.observations, steps)
    codecs.observations.write(observations, into.observations, into.pixels, slice(None))
    if not np.isfinite(into.observations).all():
        raise ValueError("an observation holds NaN or inf")
    actions, is_clipped = _within_bounds(index_batch(episode.actions, steps), len(steps), codecs.actions)
    into.actions[:] = codecs.actions.encode(actions)
    if codecs.mask_origin == "observation":
        masks = (index_batch(observations[MASK_KEY], step) for step in range(len(into.masks)))
        into.masks[:] = [flat_mask(mask, codecs.actions.space) for mask in masks]
        chosen = codecs.head.starts[:-1] + into.actions[:, : len(codecs.head.choices)].astype(int)
        if not np.take_along_axis(into.masks, chosen, axis=1).all():
            raise ValueError("an action is one that its mask rules out")
    return int(is_clipped.sum())


def _within_bounds(actions: Any, count: int, codec: ActionCodec) -> tuple[Any, NDArray[np.bool_]]:
    """Clip each Box of a batch, since logs often hold a command from before the env clipped it. Mark those rows."""
    is_clipped = np.zeros(count, np.bool_)

    def clip(path: LeafPath) -> Any:
        part, values = codec.parts[path], pick(actions, path, "action")
        if not isinstance(part, BoxDecoder) or np.size(values) != count * len(part.low):
            return values
        values = np.reshape(values, (count, -1))
        bounded = np.clip(values, part.low, part.high)
        is_clipped[~np.isclose(bounded, values).all(axis=1)] = True
        return bounded

    return assemble(codec.space, clip), is_clipped
