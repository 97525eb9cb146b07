"""The built-in wrappers, which docs/envs.md lists. Each is built on Gymnasium's own wrapper if there is one."""

import copy
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import Space, spaces, wrappers
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import TransformObservation
from gymnasium.wrappers.utils import create_zero_array
from pydantic import BeforeValidator, Field, StrictBool

from evopuffer.config.values import Count, Integer, Number, Positive
from evopuffer.envs.spaces.actions import MASK_KEY
from evopuffer.envs.spaces.structure import LeafPath, assemble, batch_of, has_both_bounds, leaves, pick, with_leaves

_LAST_ACTIONS_KEY = "last_actions"

AnyEnv = Any
MOST_REPEATS = 256
_SmallCount = Annotated[Count, Field(le=MOST_REPEATS)]
_Side = Annotated[Count, Field(le=4096)]
_Size = Annotated[tuple[_Side, _Side], BeforeValidator(lambda size: size if np.ndim(size) else (size, size))]
_Counts = Annotated[list[_Side], Field(min_length=1), BeforeValidator(lambda n: n if np.ndim(n) else [n])]
_Keys = Annotated[list[str | int], BeforeValidator(lambda keys: keys if isinstance(keys, list | tuple) else [keys])]


def resize(env: AnyEnv, size: _Size) -> AnyEnv:
    return on_leaves(env, _is_image, "uint8 image", partial(wrappers.ResizeObservation, shape=size))


def grayscale(env: AnyEnv, keep_channel: StrictBool = False) -> AnyEnv:
    def is_colour(space: Space[Any]) -> bool:
        return _is_image(space) and (space.shape or ())[2:] == (3,)

    return on_leaves(env, is_colour, "RGB image", partial(wrappers.GrayscaleObservation, keep_dim=keep_channel))


def channel_order(env: AnyEnv, to: Literal["first", "last"]) -> AnyEnv:
    def move(array: Any) -> Any:
        return np.ascontiguousarray(np.moveaxis(array, *((-1, -3) if to == "first" else (-3, -1))))

    def wrap(inner: AnyEnv) -> AnyEnv:
        box = inner.observation_space
        return wrappers.TransformObservation(inner, move, spaces.Box(move(box.low), move(box.high), dtype=box.dtype))

    return on_leaves(env, lambda space: _is_box(space) and len(space.shape or ()) >= 3, "Box of 3 or more axes", wrap)


def frame_stack(env: AnyEnv, size: _SmallCount, dilation: _SmallCount = 1) -> AnyEnv:
    frame_spaces = dict(leaves(env.observation_space))
    structure = env.observation_space

    def kept_frames(stack: Any, path: LeafPath) -> Any:
        # Only the newest mask says what is legal.
        return pick(stack, path, "observation")[-1 if path[:1] == (MASK_KEY,) else slice(None, None, dilation)]

    # Gymnasium keeps the arrays that it is given, and an env may go on overwriting them.
    env = wrappers.TransformObservation(env, copy.deepcopy, structure)
    env = wrappers.FrameStackObservation(env, (size - 1) * dilation + 1)
    space = with_leaves(
        structure, lambda path: frame_spaces[path] if path[:1] == (MASK_KEY,) else batch_space(frame_spaces[path], size)
    )
    return wrappers.TransformObservation(env, lambda stack: assemble(structure, partial(kept_frames, stack)), space)


def action_repeat(env: AnyEnv, times: _SmallCount) -> AnyEnv:
    return wrappers.RepeatAction(env, times)


def last_actions(env: AnyEnv, count: _SmallCount = 1) -> AnyEnv:
    return LastActions(env, count)


def scale_observation(env: AnyEnv, low: Number = 0.0, high: Number = 1.0) -> AnyEnv:
    if low >= high:
        raise ValueError(f"low ({low:g}) should be less than high ({high:g})")

    def has_range(box: Any) -> Any:
        return has_both_bounds(box) & (box.low < box.high)

    def wrap(inner: AnyEnv) -> AnyEnv:
        box = inner.observation_space
        # Gymnasium's RescaleObservation keeps an integer dtype, and so would round every pixel to 0 or 1.
        old_low, old_high = np.where(has_range(box), box.low, low), np.where(has_range(box), box.high, high)
        factor = (high - low) / (old_high.astype(np.float64) - old_low)

        def scaled(values: Any) -> Any:
            return np.asarray(low + (values - old_low.astype(np.float64)) * factor, np.float32)

        return wrappers.TransformObservation(inner, scaled, spaces.Box(scaled(box.low), scaled(box.high)))

    return on_leaves(env, lambda space: _is_box(space) and has_range(space).any(), "Box with finite bounds", wrap)


def one_hot(env: AnyEnv, counts: _Counts) -> AnyEnv:
    def holds_codes(space: Space[Any]) -> bool:
        return (
            _is_box(space) and np.issubdtype(space.dtype, np.integer) and len(counts) in (1, *(space.shape or ())[-1:])
        )

    def wrap(inner: AnyEnv) -> AnyEnv:
        # Only the space changes, because networks one-hot encode a MultiDiscrete observation.
        space = spaces.MultiDiscrete(np.broadcast_to(counts, inner.observation_space.shape or (1,)))
        return wrappers.TransformObservation(inner, lambda codes: np.reshape(codes, space.shape), space)

    last_axis = f" whose last axis is {len(counts)} long" * (len(counts) > 1)
    return on_leaves(env, holds_codes, f"Box of whole numbers{last_axis}", wrap)


def filter_keys(env: AnyEnv, keys: _Keys) -> AnyEnv:
    space = env.observation_space
    has_mask = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces and MASK_KEY not in keys
    return wrappers.FilterObservation(env, [*keys, MASK_KEY] if has_mask else keys)


def clip_reward(env: AnyEnv, limit: Positive = 1.0) -> AnyEnv:
    return wrappers.ClipReward(env, -limit, limit)


def scale_reward(env: AnyEnv, factor: Number) -> AnyEnv:
    return wrappers.TransformReward(env, lambda reward: factor * reward)  # type: ignore[operator]


def time_limit(env: AnyEnv, steps: Annotated[Integer, Field(ge=1)]) -> AnyEnv:
    return wrappers.TimeLimit(env, steps)


def atari(
    env: AnyEnv,
    size: _Side = 84,
    frame_skip: _SmallCount = 4,
    stack: _SmallCount = 4,
    noop_max: Annotated[Integer, Field(ge=0)] = 30,
    clip_rewards: StrictBool = True,
    end_at_lost_life: StrictBool = False,
) -> AnyEnv:
    """Apply the standard Atari preprocessing of Mnih et al. (2015)."""
    if not hasattr(env.unwrapped, "ale"):
        raise ValueError("the env is not an Atari game of ale-py")
    env = wrappers.AtariPreprocessing(env, noop_max, frame_skip, size)
    # Gymnasium's own option is not used, because it restarts the whole game at each lost life.
    env = EndAtLostLife(env) if end_at_lost_life else env
    return wrappers.FrameStackObservation(clip_reward(env) if clip_rewards else env, stack)


def on_leaves(
    env: gymnasium.Env[Any, Any], applies: Callable[[Space[Any]], bool], kind: str, wrap: Callable[[Any], Any]
) -> gymnasium.Env[Any, Any]:
    """Apply a Gymnasium observation wrapper, which takes one Box, to each leaf of the observation that `applies` picks.

    The action mask is left alone. `kind` describes the leaves, for the error that is raised if there are none.
    """
    structure = env.observation_space
    before = dict(leaves(structure))
    leaf_wrappers = {
        path: wrap(_SpaceOnlyEnv(leaf)) for path, leaf in before.items() if path[:1] != (MASK_KEY,) and applies(leaf)
    }
    if not leaf_wrappers:
        raise ValueError(f"the observation has no {kind}; its space is {structure}")

    def transform(observation: Any) -> Any:
        def value_at(path: LeafPath) -> Any:
            value = pick(observation, path, "observation")
            return leaf_wrappers[path].observation(value) if path in leaf_wrappers else value

        return assemble(structure, value_at)

    after = before | {path: wrapper.observation_space for path, wrapper in leaf_wrappers.items()}
    return TransformObservation(env, transform, with_leaves(structure, after.__getitem__))


class LastActions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds the latest actions to the observation, oldest first, padded with zeros or the nearest valid action."""

    def __init__(self, env: gymnasium.Env[Any, Any], count: int) -> None:
        super().__init__(env)
        self._count = count
        self._actions: deque[Any] = deque(maxlen=count)
        inner = env.observation_space
        self._is_dict = isinstance(inner, spaces.Dict)
        parts = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"observation": inner}
        if _LAST_ACTIONS_KEY in parts:
            raise ValueError(f"the observation already has the key '{_LAST_ACTIONS_KEY}'")
        self.observation_space = spaces.Dict(parts | {_LAST_ACTIONS_KEY: batch_space(env.action_space, count)})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._actions.extend([create_zero_array(self.action_space)] * self._count)
        return self._with_actions(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._actions.append(copy.deepcopy(action))
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._with_actions(observation), reward, terminated, truncated, info

    def _with_actions(self, observation: Any) -> dict[str, Any]:
        actions = batch_of(self.action_space, self._actions)
        return {**(observation if self._is_dict else {"observation": observation}), _LAST_ACTIONS_KEY: actions}


class EndAtLostLife(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Ends an episode at each lost life of an Atari game. A reset with no seed then continues the same game."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._lives = 0
        self._paused: tuple[Any, dict[str, Any]] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        paused, self._paused = self._paused, None
        observation, info = paused if paused and seed is None else self.env.reset(seed=seed, options=options)
        self._lives = info["lives"]
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Some games count down to 0 a few frames before they end.
        lost_life = 0 < info["lives"] < self._lives and not (terminated or truncated)
        self._lives, self._paused = info["lives"], (observation, info) if lost_life else None
        return observation, reward, terminated or lost_life, truncated, info


class _SpaceOnlyEnv(gymnasium.Env[Any, Any]):
    def __init__(self, space: Space[Any]) -> None:
        self.observation_space = space


def _is_box(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box)


def _is_image(space: Space[Any]) -> bool:
    return _is_box(space) and space.dtype == np.uint8 and len(space.shape or ()) in (2, 3)


BUILT_IN: dict[str, Callable[..., Any]] = {
    "resize": resize,
    "grayscale": grayscale,
    "channel_order": channel_order,
    "frame_stack": frame_stack,
    "action_repeat": action_repeat,
    "last_actions": last_actions,
    "scale_observation": scale_observation,
    "one_hot": one_hot,
    "filter_keys": filter_keys,
    "clip_reward": clip_reward,
    "scale_reward": scale_reward,
    "time_limit": time_limit,
    "atari": atari,
}
