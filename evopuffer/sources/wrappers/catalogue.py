"""The wrappers that have a short name, on Gymnasium's own wherever it has one. docs/wrappers.md lists them."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from gymnasium import Space, spaces, wrappers
from gymnasium.vector.utils import batch_space
from pydantic import BeforeValidator, Field, StrictBool

from evopuffer.config.values import Count, Integer, Number, Positive
from evopuffer.sources.wrappers.last_actions import LastActions
from evopuffer.sources.wrappers.leafwise import on_leaves
from evopuffer.sources.wrappers.lives import EndAtLostLife
from evopuffer.spaces.bounds import has_both_bounds
from evopuffer.spaces.leaves import LeafPath, assemble, leaves, pick, with_leaves
from evopuffer.spaces.masks import MASK_KEY

AnyEnv = Any
_Few = Annotated[Count, Field(le=256)]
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


def frame_stack(env: AnyEnv, size: _Few, dilation: _Few = 1) -> AnyEnv:
    single = dict(leaves(env.observation_space))
    structure = env.observation_space

    def kept(stack: Any, path: LeafPath) -> Any:
        # Only the newest mask says what is legal.
        return pick(stack, path, "observation")[-1 if path[:1] == (MASK_KEY,) else slice(None, None, dilation)]

    # Gymnasium keeps the arrays that it is given, and an env may go on overwriting them.
    env = wrappers.TransformObservation(env, copy.deepcopy, structure)
    env = wrappers.FrameStackObservation(env, (size - 1) * dilation + 1)
    space = with_leaves(
        structure, lambda path: single[path] if path[:1] == (MASK_KEY,) else batch_space(single[path], size)
    )
    return wrappers.TransformObservation(env, lambda stack: assemble(structure, partial(kept, stack)), space)


def action_repeat(env: AnyEnv, times: _Few) -> AnyEnv:
    return wrappers.RepeatAction(env, times)


def last_actions(env: AnyEnv, count: _Few = 1) -> AnyEnv:
    return LastActions(env, count)


def scale_observation(env: AnyEnv, low: Number = 0.0, high: Number = 1.0) -> AnyEnv:
    if low >= high:
        raise ValueError(f"low ({low:g}) should be less than high ({high:g})")

    def spans(box: Any) -> Any:
        return has_both_bounds(box) & (box.low < box.high)

    def wrap(inner: AnyEnv) -> AnyEnv:
        box = inner.observation_space
        # Not Gymnasium's RescaleObservation, which keeps an integer dtype and so would round every pixel to 0 or 1.
        old_low, old_high = np.where(spans(box), box.low, low), np.where(spans(box), box.high, high)
        factor = (high - low) / (old_high.astype(np.float64) - old_low)

        def scaled(values: Any) -> Any:
            return np.asarray(low + (values - old_low.astype(np.float64)) * factor, np.float32)

        return wrappers.TransformObservation(inner, scaled, spaces.Box(scaled(box.low), scaled(box.high)))

    return on_leaves(env, lambda space: _is_box(space) and spans(space).any(), "Box with finite bounds", wrap)


def one_hot(env: AnyEnv, counts: _Counts) -> AnyEnv:
    def holds_codes(space: Space[Any]) -> bool:
        return (
            _is_box(space) and np.issubdtype(space.dtype, np.integer) and len(counts) in (1, *(space.shape or ())[-1:])
        )

    def wrap(inner: AnyEnv) -> AnyEnv:
        # Only the space changes: a MultiDiscrete is read one-hot.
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
    frame_skip: _Few = 4,
    stack: _Few = 4,
    noop_max: Annotated[Integer, Field(ge=0)] = 30,
    clip_rewards: StrictBool = True,
    end_at_lost_life: StrictBool = False,
) -> AnyEnv:
    """Mnih et al. (2015)."""
    if not hasattr(env.unwrapped, "ale"):
        raise ValueError("the env is not an Atari game of ale-py")
    env = wrappers.AtariPreprocessing(env, noop_max, frame_skip, size)
    # Not Gymnasium's own option, which starts the whole game again at each lost life.
    env = EndAtLostLife(env) if end_at_lost_life else env
    return wrappers.FrameStackObservation(clip_reward(env) if clip_rewards else env, stack)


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
