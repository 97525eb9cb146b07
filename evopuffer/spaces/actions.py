"""A policy's raw actions, as float32 rows, and what the env receives for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from evopuffer.errors import ConfigError

# Envs write "unbounded" as the largest float about as often as they write inf.
_UNBOUNDED = 1e30


@dataclass(frozen=True)
class Head:
    """The distribution that an actor's outputs parameterize: a categorical or a diagonal Gaussian."""

    discrete: bool
    size: int

    @property
    def action_size(self) -> int:
        return 1 if self.discrete else self.size

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """All the randomness of `shape` actions. Engines hold no generator, so they agree on every draw."""
        draw = rng.random if self.discrete else rng.standard_normal
        return draw((*shape, self.action_size), dtype=np.float32)


class ActionCodec:
    """Per dimension of a Box: a finite range is rescaled from [-1, 1], any other is only clipped."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        if isinstance(space, spaces.Discrete):
            self.head = Head(discrete=True, size=int(space.n))
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.head = Head(discrete=False, size=int(np.prod(space.shape)))
            self._low = space.low.astype(np.float64).ravel()
            self._high = space.high.astype(np.float64).ravel()
            finite = (self._low > -_UNBOUNDED) & (self._high < _UNBOUNDED)
            low, high = np.where(finite, self._low, -1), np.where(finite, self._high, 1)
            self._centre, self._reach = (high + low) / 2, (high - low) / 2
        else:
            raise ConfigError(f"the action space {space} is not supported; use a Discrete or a Box of floats")

    def decode(self, raw: NDArray[np.float32]) -> NDArray[Any]:
        """Rows of raw actions as a batch of actions that the space contains."""
        if isinstance(self.space, spaces.Discrete):
            return raw[:, 0].astype(np.int64) + int(self.space.start)
        bounded = np.minimum(np.maximum(self._centre + self._reach * raw, self._low), self._high)
        return bounded.astype(self.space.dtype).reshape(len(raw), *(self.space.shape or ()))

    def for_env(self, raw: NDArray[np.float32]) -> list[Any]:
        """The same, one action at a time, in the types that Gymnasium envs expect."""
        actions = self.decode(raw)
        # Indexing with an ellipsis keeps an action of shape () an array.
        return actions.tolist() if self.head.discrete else [actions[i, ...] for i in range(len(raw))]
