"""Action distributions, the decoding of raw float32 actions for an env, and action masks and forced actions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from evopuffer.envs.spaces.structure import (
    MAX_CATEGORIES,
    Categories,
    LeafPath,
    assemble,
    categories_of,
    children,
    has_both_bounds,
    leaves,
    path_name,
    pick,
)
from evopuffer.errors import ConfigError

ActionBounds = Literal["rescale", "clip", "tanh"]

# These are the columns of the table that `DiscreteDecoder.mapping` and `BoxDecoder.mapping` return.
CENTRE, SCALE, LOW, HIGH, IS_SQUASHED, IS_ROUNDED = range(6)

_LARGEST_INTEGER = 2.0**53
_NEARLY_ONE = 0.9999
# This stands for an infinite raw bound, which JSON could not hold.
_NO_BOUND = 1e30

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"
FORCED_ACTION_KEY = "env_defined_actions"


@dataclass(frozen=True)
class Head:
    """The action distribution: independent categoricals followed by a diagonal Gaussian. Either may be absent.

    The actor outputs every categorical's logits and then the means. A raw action holds every categorical's index and
    then the Gaussian sample, before any squashing or clipping.
    """

    choices: tuple[int, ...] = ()
    """The size of each categorical."""
    dimensions: int = 0
    squashed: tuple[int, ...] = ()
    """The dimensions whose sample goes through tanh."""
    bounds: tuple[tuple[int, float, float], ...] = field(default=(), compare=False)
    """Each dimension whose sample is clipped, with the raw values at which it is. Only training reads these."""

    @cached_property
    def logits(self) -> int:
        return sum(self.choices)

    @cached_property
    def size(self) -> int:
        return self.logits + self.dimensions

    @cached_property
    def output_size(self) -> int:
        """The width of an engine's outputs: the actor's, followed by a log standard deviation for each mean."""
        return self.size + self.dimensions

    @property
    def action_size(self) -> int:
        return len(self.choices) + self.dimensions

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """The offset of each categorical's logits, followed by the offset of the means."""
        return np.cumsum([0, *self.choices], dtype=np.int64)

    @cached_property
    def is_squashed(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(self.dimensions), self.squashed)

    @cached_property
    def limits(self) -> NDArray[np.float32]:
        """[2, dimensions]: the lower and the upper bounds, which are very large where there is none."""
        limits = np.tile(np.array([[-_NO_BOUND], [_NO_BOUND]], np.float32), self.dimensions)
        for dimension, low, high in self.bounds:
            limits[:, dimension] = low, high
        return limits

    @property
    def has_all_bounds(self) -> bool:
        return bool((np.abs(self.limits) < np.float32(_NO_BOUND)).all())

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Draw the noise for `shape` actions. Engines hold no generator, so they all sample from the same noise."""
        uniform = rng.random((*shape, len(self.choices)), dtype=np.float32)
        return np.concatenate([uniform, rng.standard_normal((*shape, self.dimensions), dtype=np.float32)], axis=-1)

    def encoded(self, actions: NDArray[np.floating]) -> NDArray[np.float32]:
        """Return raw actions as a network's inputs: a one-hot for each categorical, and then the clipped samples."""
        inputs = np.zeros((len(actions), self.size), np.float32)
        choices, samples = np.split(actions, [len(self.choices)], axis=1)
        np.put_along_axis(inputs, self.starts[:-1] + choices.astype(np.int64), 1, axis=1)
        inputs[:, self.logits :] = np.clip(samples, *self.limits)
        return inputs

    def most_likely(self, outputs: NDArray[np.floating], masks: NDArray[np.bool_] | None) -> NDArray[np.float32]:
        """Return the most likely raw action for each row of outputs. With noise added to the outputs, this samples."""
        logits = outputs[:, : self.logits] if masks is None else np.where(masks, outputs[:, : self.logits], -np.inf)
        chosen = [part.argmax(axis=1) for part in np.split(logits, self.starts[1:], axis=1)[:-1]]
        return np.column_stack([*chosen, outputs[:, self.logits :]]).astype(np.float32)


class DiscreteDecoder:
    def __init__(self, space: Space[Any], categories: Categories, start: int) -> None:
        self.space = space
        self.counts, self.firsts = categories
        self.columns = slice(start, start + len(categories.counts))

    def decode(self, raw: NDArray[np.float32]) -> NDArray[Any]:
        return raw[:, self.columns].astype(np.int64) + self.firsts

    def encode(self, actions: NDArray[np.float64]) -> NDArray[np.float64]:
        return actions - self.firsts

    def mapping(self) -> NDArray[np.float64]:
        return np.array([(first, 1, -np.inf, np.inf, False, False) for first in self.firsts], np.float64)


class BoxDecoder:
    """Decodes a Box action. Only a dimension with two finite bounds is rescaled or squashed; others are clipped."""

    def __init__(self, space: spaces.Box, bounds: ActionBounds, start: int, scale: float | None = None) -> None:
        """With `scale`, raw actions of -1 to 1 cover only that much on either side of the action nearest to 0."""
        self.space = space
        self.low, self.high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        self.columns = slice(start, start + len(self.low))
        self.is_whole = not np.issubdtype(space.dtype, np.floating)
        if self.is_whole:
            self.low, self.high = np.clip([self.low, self.high], -_LARGEST_INTEGER, _LARGEST_INTEGER)
        mapped = has_both_bounds(space).ravel() & (bounds != "clip")
        # An integer range gains half a unit at each end, so that rounding gives every integer an equal interval.
        margin = 0.5 * self.is_whole
        low, high = np.where(mapped, self.low - margin, -1), np.where(mapped, self.high + margin, 1)
        self.centre, self.scale = (high + low) / 2, (high - low) / 2
        if scale is not None:
            low, high = self.low - margin, self.high + margin
            self.scale = np.minimum((high - low) / 2, scale)
            self.centre = np.minimum(np.maximum(low + self.scale, 0), high - self.scale)
        self.squashed = mapped & (bounds == "tanh")
        self._squashes = bool(self.squashed.any())

    def decode(self, raw: NDArray[np.float32]) -> NDArray[Any]:
        values = raw[:, self.columns]
        if self._squashes:
            values = np.where(self.squashed, np.tanh(values), values)
        bounded = np.minimum(np.maximum(self.centre + self.scale * values, self.low), self.high)
        return np.rint(bounded) if self.is_whole else bounded

    def encode(self, actions: NDArray[np.float64]) -> NDArray[np.float64]:
        """Undo `decode`. No finite sample is squashed to a bound, so one that comes close stands for it."""
        values = (actions - self.centre) / np.where(self.scale, self.scale, 1)
        return np.where(self.squashed, np.arctanh(values.clip(-_NEARLY_ONE, _NEARLY_ONE)), values)

    def raw_bounds(self) -> list[tuple[float, float] | None]:
        """Return the raw values at which each dimension is clipped, or None if it is not."""
        scale = np.where(self.scale, self.scale, 1)
        lows, highs = (((bound - self.centre) / scale).clip(-_NO_BOUND, _NO_BOUND) for bound in (self.low, self.high))
        is_clipped = ~self.squashed & (self.low < self.high) & (np.isfinite(self.low) | np.isfinite(self.high))
        return [
            pair if is_clipped[i] else None for i, pair in enumerate(zip(lows.tolist(), highs.tolist(), strict=True))
        ]

    def mapping(self) -> NDArray[np.float64]:
        """Return `decode` as a table for compiled code: one row per dimension, with columns CENTRE to IS_ROUNDED."""
        is_whole = np.full(len(self.low), self.is_whole)
        return np.column_stack([self.centre, self.scale, self.low, self.high, self.squashed, is_whole])


def too_many_outputs(head: Head) -> str:
    return (
        f"the action space has {head.logits:,} choices, and the network an output for each; give the parts that make "
        "up an action as a MultiDiscrete of small entries"
    )


class ActionCodec:
    def __init__(self, space: Space[Any], bounds: ActionBounds = "rescale", scale: float | None = None) -> None:
        self.space, self.bounds, self.scale = space, bounds, scale
        self.parts: dict[LeafPath, DiscreteDecoder | BoxDecoder] = {}
        choices: list[int] = []
        squashed: list[bool] = []
        raw_bounds: list[tuple[float, float] | None] = []
        for path, leaf in leaves(space):
            if categories := categories_of(leaf):
                self.parts[path] = DiscreteDecoder(leaf, categories, len(choices))
                choices += categories.counts.tolist()
            elif not isinstance(leaf, spaces.Box):
                raise ConfigError(
                    f"{path_name('action', path)} is a {type(leaf).__name__}, and only Box, Discrete, MultiDiscrete "
                    "and MultiBinary can be chosen"
                )
        for path, leaf in leaves(space):
            if isinstance(leaf, spaces.Box):
                self.parts[path] = part = BoxDecoder(leaf, bounds, len(choices) + len(squashed), scale)
                squashed += part.squashed.tolist()
                raw_bounds += part.raw_bounds()
        clipped = tuple((dimension, *pair) for dimension, pair in enumerate(raw_bounds) if pair)
        self.head = Head(tuple(choices), len(squashed), tuple(np.flatnonzero(squashed).tolist()), clipped)
        if self.head.logits > MAX_CATEGORIES:
            raise ConfigError(too_many_outputs(self.head))
        if not self.head.size:
            raise ConfigError(f"the action space {space} has nothing in it to choose")

    def decode(self, raw: NDArray[np.float32]) -> Any:
        """Decode rows of raw actions into one batch, laid out as for a Gymnasium vector env."""
        return assemble(self.space, lambda path: self._batch(path, raw))

    def encode(self, actions: Any) -> NDArray[np.float32]:
        """Return the rows of raw actions that decode to this batch. Raise ValueError if one is outside the space."""
        columns = []
        for path, part in self.parts.items():
            values = np.asarray(pick(actions, path, "action"), np.float64)
            width = part.columns.stop - part.columns.start
            if not values.ndim or values.size != len(values) * width:
                raise ValueError(f"{path_name('action', path)} of shape {values.shape[1:]} does not fit {part.space}")
            values = values.reshape(-1, width)
            if not (is_inside := _is_inside(values, part).all(axis=1)).all():
                outside = values[np.argmin(is_inside)].squeeze()
                shown = np.array2string(outside, formatter={"float": "{:g}".format}, threshold=8)
                raise ValueError(f"{path_name('action', path)} is {shown}, which is not in {part.space}")
            columns.append(part.encode(values))
        return np.hstack(columns).astype(np.float32)

    def for_env(self, raw: NDArray[np.float32]) -> list[Any]:
        """Decode rows of raw actions into a list of single actions, in the types that Gymnasium envs expect."""
        singles = {}
        for path, part in self.parts.items():
            batch = self._batch(path, raw)
            # Indexing with an ellipsis keeps an action of shape () an array.
            is_number = isinstance(part.space, spaces.Discrete)
            singles[path] = batch.tolist() if is_number else [batch[i, ...] for i in range(len(raw))]
        if () in singles:
            return singles[()]
        return [
            assemble(self.space, dict(zip(singles, values, strict=True)).__getitem__)
            for values in zip(*singles.values(), strict=True)
        ]

    def _batch(self, path: LeafPath, raw: NDArray[np.float32]) -> NDArray[Any]:
        part = self.parts[path]
        return part.decode(raw).astype(part.space.dtype, copy=False).reshape(len(raw), *(part.space.shape or ()))


def _is_inside(values: NDArray[np.float64], part: DiscreteDecoder | BoxDecoder) -> NDArray[np.bool_]:
    if isinstance(part, BoxDecoder):
        # A bound that was stored as float32 may lie just inside the number that the user meant.
        is_at_bound = np.isclose(values, part.low) | np.isclose(values, part.high)
        return np.isfinite(values) & (is_at_bound | ((part.low <= values) & (values <= part.high)))
    return (values % 1 == 0) & (part.firsts <= values) & (values < part.firsts + part.counts)


def flat_mask(mask: Any, space: Space[Any]) -> NDArray[np.bool_]:
    """Return one flag per logit. `mask` may be flat or have the structure of the space; None allows every action."""
    if isinstance(space, spaces.Discrete) and type(mask) is np.ndarray and mask.shape == (space.n,):
        return mask != 0
    sizes = [int(categories.counts.sum()) for _, leaf in leaves(space) if (categories := categories_of(leaf))]
    if mask is None or not sizes:
        return np.ones(sum(sizes), np.bool_)
    parts = children(space)
    if parts and isinstance(mask, Mapping):
        if unknown := set(mask) - {key for key, _ in parts}:
            raise ValueError(f"the action mask has the key {unknown.pop()!r}, which the action space lacks")
        return np.concatenate([flat_mask(mask.get(key), child) for key, child in parts])
    if isinstance(space, spaces.Tuple) and isinstance(mask, tuple | list) and not np.isscalar(mask[0]):
        if len(mask) != len(space):
            raise ValueError(f"the action mask has {len(mask)} parts, but the action space has {len(space)}")
        return np.concatenate([flat_mask(part, child) for part, child in zip(mask, space.spaces, strict=True)])
    if isinstance(space, spaces.Dict) and len(sizes) > 1:
        raise ValueError("the action mask should be a dict with the keys of the action space")
    flags = _flattened(mask) != 0
    if len(flags) != sum(sizes):
        raise ValueError(f"the action mask has {len(flags)} entries, but there are {sum(sizes)} actions to mask")
    return flags


def forced_action(info: Mapping[str, Any]) -> Any:
    """Return the action that the env forces, or None if it lets the policy choose by giving None or NaN."""
    action = info.get(FORCED_ACTION_KEY)
    if action is None:
        return None
    unset = np.isnan(_flattened(action))
    if unset.any() and not unset.all():
        raise ValueError(f"info['{FORCED_ACTION_KEY}'] is partly NaN; an env forces a whole action or none")
    return None if unset.any() else action


def _flattened(value: Any) -> NDArray[np.float64]:
    """Flatten a nested value into one vector, in which None becomes NaN."""
    parts = list(value.values()) if isinstance(value, Mapping) else value
    if isinstance(parts, tuple | list) and not all(map(np.isscalar, parts)):
        return np.concatenate([_flattened(part) for part in parts])
    return np.asarray(parts, np.float64).ravel()
