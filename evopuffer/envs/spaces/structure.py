"""Helpers that treat Dict and Tuple spaces as trees, and that describe the bounds or categories of their leaves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from evopuffer.errors import ConfigError

LeafPath = tuple[Any, ...]

# Envs write "unbounded" as the largest float about as often as they write inf.
_UNBOUNDED = 1e30

# A choice's index is held in a float32, which is exact only up to here. No network that wide would fit in memory.
MAX_CATEGORIES = 2**24


def children(space: Space[Any]) -> list[tuple[Any, Space[Any]]] | None:
    """Return (key, subspace) pairs, or None for a leaf. A Dict's keys are sorted, so the env's order never matters."""
    if isinstance(space, spaces.Dict):
        if bad_keys := [key for key in space.spaces if type(key) not in (str, int)]:
            raise ConfigError(
                f"a Dict space has the key {bad_keys[0]!r}; to be saved with a policy it must be a str or an int"
            )
        return sorted(space.spaces.items(), key=lambda item: str(item[0]))
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def leaves(space: Space[Any], path: LeafPath = ()) -> Iterator[tuple[LeafPath, Space[Any]]]:
    subspaces = children(space)
    if subspaces is None:
        yield path, space
    for key, child in subspaces or ():
        yield from leaves(child, (*path, key))


def check_spaces(observation_space: Any, action_space: Any) -> None:
    """Refuse spaces that are missing, or that are not Gymnasium's."""
    for root, space in (("observation", observation_space), ("action", action_space)):
        if space is None:
            raise ConfigError(f"the env has no {root}_space; set it in __init__ to a space from gymnasium.spaces")
        for path, leaf in leaves(space):
            if not isinstance(leaf, Space):
                is_old = any(kind.__module__.startswith("gym.") for kind in type(leaf).__mro__)
                raise ConfigError(
                    f"the env's {path_name(f'{root}_space', path)} is a {type(leaf).__name__}"
                    f"{' from the old gym package' * is_old}, and has to be a space from gymnasium.spaces"
                )


def path_name(root: str, path: LeafPath) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def pick(value: Any, path: LeafPath, root: str) -> Any:
    try:
        for key in path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"{path_name(root, path)} is missing") from None
    return value


def assemble(space: Space[Any], value_at: Callable[[LeafPath], Any], path: LeafPath = ()) -> Any:
    """Build a value with the structure of `space`, taking each leaf's value from `value_at`."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, value_at, (*path, key)) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, value_at, (*path, key)) for key, child in enumerate(space.spaces))
    return value_at(path)


def with_leaves(space: Space[Any], space_at: Callable[[LeafPath], Space[Any]], path: LeafPath = ()) -> Space[Any]:
    """Build a space with the structure of `space`, taking each leaf from `space_at`."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_leaves(child, space_at, (*path, key))) for key, child in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(with_leaves(child, space_at, (*path, key)) for key, child in enumerate(space.spaces))
    return space_at(path)


def batch_of(space: Space[Any], values: Sequence[Any]) -> Any:
    """Stack values of a space into one value, whose leaves have the batch as their first axis."""
    dtypes = {path: leaf.dtype for path, leaf in leaves(space)}
    return assemble(space, lambda path: np.array([pick(value, path, "value") for value in values], dtypes[path]))


def index_batch(batch: Any, index: Any) -> Any:
    """Index the first axis of every leaf of a batch. `index` selects one env, or is an array of envs."""
    if isinstance(batch, Mapping):
        return {key: index_batch(child, index) for key, child in batch.items()}
    return tuple(index_batch(child, index) for child in batch) if isinstance(batch, tuple) else batch[index]


def has_both_bounds(box: spaces.Box) -> NDArray[np.bool_]:
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    return box.bounded_below & box.bounded_above & (low > -_UNBOUNDED) & (high < _UNBOUNDED)


class Categories(NamedTuple):
    counts: NDArray[np.int64]
    firsts: NDArray[np.int64]
    """Index 0 of each categorical stands for this value in the env."""

    def one_hot_columns(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return, for each column of a one-hot encoding, which entry it reads and the value that turns it on."""
        values = [first + np.arange(count) for count, first in zip(self.counts, self.firsts, strict=True)]
        return np.repeat(np.arange(len(self.counts)), self.counts), np.concatenate(values)


def categories_of(space: Space[Any]) -> Categories | None:
    if isinstance(space, spaces.Discrete):
        return Categories(np.array([space.n], np.int64), np.array([space.start], np.int64))
    if isinstance(space, spaces.MultiDiscrete):
        return Categories(space.nvec.ravel().astype(np.int64), space.start.ravel().astype(np.int64))
    if isinstance(space, spaces.MultiBinary):
        bits = int(np.prod(space.shape))
        return Categories(np.full(bits, 2), np.zeros(bits, np.int64))
    return None


def gymnasium_space(space: Any, box_dtype: Any = None) -> Space[Any]:
    """Convert a space of gymnax or of the old gym package. A Box keeps its dtype, unless `box_dtype` is given."""
    if isinstance(parts := getattr(space, "spaces", None), dict):
        return spaces.Dict({key: gymnasium_space(part, box_dtype) for key, part in parts.items()})
    if parts is not None:
        return spaces.Tuple(gymnasium_space(part, box_dtype) for part in parts)
    if hasattr(space, "low"):
        dtype = box_dtype or space.dtype
        low, high = (np.broadcast_to(bound, space.shape).astype(dtype) for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=dtype)
    return spaces.MultiDiscrete(space.nvec) if hasattr(space, "nvec") else spaces.Discrete(int(space.n))
