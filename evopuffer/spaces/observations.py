"""An env's observations as flat float32 rows."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from evopuffer.errors import ConfigError


class ObservationCodec:
    """A Box is flattened and a Discrete becomes one-hot."""

    def __init__(self, space: Space[Any]) -> None:
        if isinstance(space, spaces.Box):
            self.size = int(np.prod(space.shape))
        elif isinstance(space, spaces.Discrete):
            self.size = int(space.n)
        else:
            raise ConfigError(f"the observation space {space} is not supported; use a Box or a Discrete")
        self.space = space
        self._long_axes = tuple(length for length in space.shape or () if length != 1)
        self.one_hot = isinstance(space, spaces.Discrete)

    def write(self, observation: Any, row: NDArray[np.float32]) -> None:
        """Copy one observation into `row`. Raises ValueError if it does not fit the space."""
        values = np.asarray(observation)
        # Axes of length 1 may come or go: envs often return a scalar for shape (1,), and it means the same.
        if values.shape != self.space.shape and values.squeeze().shape != self._long_axes:
            raise ValueError(f"an observation of shape {values.shape} does not fit the space {self.space}")
        if isinstance(self.space, spaces.Discrete):
            index = int(values.item()) - int(self.space.start)
            if not 0 <= index < self.size:
                raise ValueError(f"the observation {observation} is outside the space {self.space}")
            row[:] = 0
            row[index] = 1
        else:
            row[:] = values.ravel()
