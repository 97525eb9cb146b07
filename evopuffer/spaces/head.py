"""The distribution that an actor's outputs parameterize."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Head:
    """Independent categoricals, and then a diagonal Gaussian. Either may be absent.

    The outputs are every categorical's logits and then the means. A raw action is every categorical's index and
    then the Gaussian's draw, before any squashing or clipping.
    """

    choices: tuple[int, ...] = ()
    """The size of each categorical."""
    dimensions: int = 0
    squashed: tuple[int, ...] = ()
    """The dimensions whose draw goes through tanh."""

    @property
    def logits(self) -> int:
        return sum(self.choices)

    @property
    def size(self) -> int:
        return self.logits + self.dimensions

    @property
    def action_size(self) -> int:
        return len(self.choices) + self.dimensions

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """Where each categorical's logits start, and last where the means do."""
        return np.cumsum([0, *self.choices], dtype=np.int64)

    @cached_property
    def is_squashed(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(self.dimensions), self.squashed)

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """All the randomness of `shape` actions. Engines hold no generator, so they agree on every draw."""
        uniform = rng.random((*shape, len(self.choices)), dtype=np.float32)
        return np.concatenate([uniform, rng.standard_normal((*shape, self.dimensions), dtype=np.float32)], axis=-1)

    def most_likely(self, outputs: NDArray[np.floating], masks: NDArray[np.bool_] | None) -> NDArray[np.float32]:
        """Raw actions for rows of outputs. With noise added to the outputs, this samples."""
        logits = outputs[:, : self.logits] if masks is None else np.where(masks, outputs[:, : self.logits], -np.inf)
        chosen = [part.argmax(axis=1) for part in np.split(logits, self.starts[1:], axis=1)[:-1]]
        return np.column_stack([*chosen, outputs[:, self.logits :]]).astype(np.float32)
