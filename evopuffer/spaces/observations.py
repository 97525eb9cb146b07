"""An env's observations as flat float32 rows."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from evopuffer.errors import ConfigError
from evopuffer.spaces.categories import categories_of
from evopuffer.spaces.leaves import LeafPath, leaves, path_name, pick

_ROOT = "observation"


class Field:
    """A leaf of the observation and its columns. Discrete and MultiDiscrete become one-hot; the rest are copied."""

    def __init__(self, path: LeafPath, space: Space[Any], start: int) -> None:
        self.path, self.space, self.name = path, space, path_name(_ROOT, path)
        if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            hint = "; the filter_keys wrapper can drop it" if path else ""
            raise ConfigError(
                f"{self.name} is a {type(space).__name__}, and only Box, Discrete, MultiDiscrete and MultiBinary "
                f"can be read{hint}"
            )
        self._shape = tuple(space.shape or ())
        self.one_hot = None if isinstance(space, spaces.MultiBinary) else categories_of(space)
        self.size = sum(self.one_hot.counts.tolist()) if self.one_hot else math.prod(self._shape)
        self.columns = slice(start, start + self.size)
        if self.one_hot:
            self._starts = start + np.cumsum(self.one_hot.counts) - self.one_hot.counts
            self._first = int(self.one_hot.firsts[0])

    def write(self, value: Any, rows: NDArray[np.float32]) -> None:
        if self.one_hot and rows.ndim == 1 and not self._shape and isinstance(value, int | np.integer):
            # A lone Discrete is common, and NumPy takes ten times as long over it.
            if not 0 <= (index := int(value) - self._first) < self.size:
                raise self._outside(value)
            rows[self.columns] = 0
            rows[self.columns.start + index] = 1
            return
        values, batch = np.asarray(value), rows.shape[:-1]
        # Axes of length 1 may come or go: envs often return a scalar for shape (1,), and it means the same.
        expected = (*batch, *self._shape)
        if values.shape != expected and values.squeeze().shape != tuple(n for n in expected if n != 1):
            raise ValueError(f"{self.name} of shape {values.shape[len(batch) :]} does not fit the space {self.space}")
        values = values.reshape(*batch, -1)
        if not self.one_hot:
            rows[..., self.columns] = values
            return
        indices = values - self.one_hot.firsts
        if not ((indices >= 0) & (indices < self.one_hot.counts) & (indices % 1 == 0)).all():
            raise self._outside(value)
        rows[..., self.columns] = 0
        np.put_along_axis(rows, self._starts + indices.astype(np.int64), 1, axis=-1)

    def _outside(self, value: Any) -> ValueError:
        return ValueError(f"{self.name} is {value}, which is outside the space {self.space}")


class ObservationCodec:
    """Box leaves come first, since only those columns are standardized: doing that to a one-hot column would only
    blow up its rare states. The top-level keys in `unread` are left out."""

    def __init__(self, space: Space[Any], unread: Collection[str] = ()) -> None:
        self.space = space
        self.fields: list[Field] = []
        self.size = 0
        read = [(path, leaf) for path, leaf in leaves(space) if not (path and path[0] in unread)]
        for path, leaf in sorted(read, key=lambda each: not isinstance(each[1], spaces.Box)):
            self.fields.append(Field(path, leaf, self.size))
            self.size += self.fields[-1].size
        if not self.size:
            raise ConfigError(f"the observation space {space} has nothing in it to read")
        self.box_size = sum(field.size for field in self.fields if isinstance(field.space, spaces.Box))
        self._is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1

    def write(self, observation: Any, rows: NDArray[np.float32]) -> None:
        """Copy an observation into a row, or a batch into rows. Raises ValueError if it does not fit the space."""
        if self._is_vector and type(observation) is np.ndarray and observation.shape == rows.shape:
            rows[:] = observation
            return
        for field in self.fields:
            field.write(pick(observation, field.path, _ROOT), rows)
