"""Encodes an env's observations as rows of floats, and their images as rows of bytes in [channels, height, width]."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from evopuffer.envs.spaces.structure import (
    MAX_CATEGORIES,
    LeafPath,
    categories_of,
    has_both_bounds,
    leaves,
    path_name,
    pick,
)
from evopuffer.errors import ConfigError
from evopuffer.text import format_number

ImageLayout = Literal["auto", "channels_first", "channels_last", "flat"]

Pixels = NDArray[np.uint8]
"""Each row holds the bytes of every image of an observation, each image in its own dtype."""

# A board with a shorter side gains little from convolutions, and trains far faster flat.
_SMALLEST_SIDE = 10

_ROOT = "observation"


@dataclass(frozen=True)
class Image:
    """The shape and dtype of an image as the network sees it. Stacked frames count as further channels."""

    channels: int
    height: int
    width: int
    dtype: str
    scale: float
    """Multiplying by this factor brings the values within [-1, 1]."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class ImageField:
    """An image leaf of the observation, and its place in a row of bytes."""

    def __init__(self, path: LeafPath, space: spaces.Box, channels_last: bool, start: int) -> None:
        self.path, self.space, self.name = path, space, path_name("observation", path)
        self.channels_last = channels_last and len(space.shape) > 2
        *stack, height, width, channels = space.shape if self.channels_last else (*space.shape, 1)
        self._stored_shape = (*stack, channels, height, width) if self.channels_last else space.shape
        largest = max(abs(float(space.low.min())), abs(float(space.high.max())))
        dtype = np.dtype(np.uint8) if space.dtype == np.bool_ else np.dtype(space.dtype)
        scale = 1 / largest if largest and has_both_bounds(space).all() else 1.0
        self.image = Image(math.prod(stack) * channels, height, width, dtype.name, scale)
        self._bytes = slice(start, start + self.image.nbytes)

    def write(self, value: Any, pixels: Pixels) -> None:
        values = np.asarray(value)
        batch = pixels.shape[:-1]
        if values.shape != (*batch, *self.space.shape):
            raise ValueError(f"{self.name} of shape {values.shape[len(batch) :]} does not fit {self.space.shape}")
        if values.dtype.kind == "f":
            if not np.isfinite(values).all():
                raise ValueError(f"{self.name} holds NaN or inf")
            if np.dtype(self.image.dtype).kind != "f" and (values % 1).any():
                raise ValueError(f"{self.name} holds fractions, but its space has the dtype {self.space.dtype}")
        if not np.can_cast(values.dtype, self.image.dtype):
            self._check_range(values)
        target = pixels[..., self._bytes].view(self.image.dtype).reshape(*batch, *self._stored_shape)
        target[...] = np.moveaxis(values, -1, -3) if self.channels_last else values

    def read(self, pixels: Pixels) -> NDArray[Any]:
        """Return the images in rows of bytes, undoing `write`."""
        values = np.ascontiguousarray(pixels[:, self._bytes]).view(self.image.dtype).reshape(-1, *self._stored_shape)
        return np.moveaxis(values, -3, -1) if self.channels_last else values

    def _check_range(self, values: NDArray[Any]) -> None:
        """Refuse values outside the dtype's range. A copy would silently wrap an integer or turn a float into inf."""
        dtype = np.dtype(self.image.dtype)
        limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        for value in (float(values.min()), float(values.max())):
            if not float(limits.min) <= value <= float(limits.max):
                raise ValueError(
                    f"{self.name} holds {format_number(value)}, which its space's dtype {self.space.dtype} cannot "
                    "hold; declare a dtype and bounds that fit the values"
                )


def has_channels_last(path: LeafPath, space: Space[Any], layout: ImageLayout) -> bool | None:
    """Return whether an image has its channels last, or None for other leaves. A fourth, leading axis stacks frames."""
    if layout == "flat" or not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return None
    if len(space.shape) == 2:
        # The bounds tell an image from a table of numbers, such as stacked vectors.
        has_pixel_range = np.isin(space.low, (0, -1)).all() and np.isin(space.high, (1, 255)).all()
        return False if has_pixel_range and min(space.shape) >= _SMALLEST_SIDE else None
    if layout != "auto":
        return layout == "channels_last"
    first, middle, last = space.shape[-3:]
    # Unbounded values need running normalization, which images do not get.
    if middle < _SMALLEST_SIDE or max(first, last) < _SMALLEST_SIDE or not has_both_bounds(space).all():
        return None
    if min(first, last) < _SMALLEST_SIDE:
        return last < first
    could_be_first = middle == last != first or 2 * first <= min(middle, last)
    could_be_last = middle == first != last or 2 * last <= min(middle, first)
    if could_be_first == could_be_last:
        raise ConfigError(
            f"{path_name('observation', path)} has the shape {space.shape}, whose channels could be first or last; "
            "set env.image_layout to channels_first, channels_last or flat"
        )
    return could_be_last


def unpack_images(images: tuple[Image, ...], pixels: Pixels) -> list[NDArray[np.float32]]:
    """Split rows of bytes into scaled float32 images, each of shape [rows, channels, height, width]."""
    parts = np.split(pixels, np.cumsum([image.nbytes for image in images]), axis=1)
    return [
        np.ascontiguousarray(part).view(image.dtype).reshape(-1, *image.shape).astype(np.float32) * image.scale
        for image, part in zip(images, parts, strict=False)
    ]


class Field:
    """A non-image leaf of the observation, and its columns. Discrete and MultiDiscrete leaves become one-hot."""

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
        if self.one_hot and self.size > MAX_CATEGORIES:
            raise ConfigError(too_many_inputs(self))
        self.columns = slice(start, start + self.size)
        if self.one_hot:
            self._starts = start + np.cumsum(self.one_hot.counts) - self.one_hot.counts
            self._first = int(self.one_hot.firsts[0])

    def write(self, value: Any, rows: NDArray[np.float32]) -> None:
        if self.one_hot and rows.ndim == 1 and not self._shape and isinstance(value, int | np.integer):
            # A lone Discrete is common, and NumPy takes ten times as long to encode it.
            if not 0 <= (index := int(value) - self._first) < self.size:
                raise self._outside(value)
            rows[self.columns] = 0
            rows[self.columns.start + index] = 1
            return
        if value is None:
            raise ValueError(f"{self.name} is None, which does not fit the space {self.space}")
        values = np.asarray(value)
        batch = rows.shape[:-1]
        if values.dtype.kind == "c" or isinstance(value, Mapping | set):
            given = "complex" if values.dtype.kind == "c" else f"a {type(value).__name__}"
            raise ValueError(f"{self.name} is {given}, which does not fit the space {self.space}")
        # Axes of length 1 may come or go: envs often return a scalar for shape (1,), and it means the same.
        expected = (*batch, *self._shape)
        if values.shape != expected and values.squeeze().shape != tuple(length for length in expected if length != 1):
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


def too_many_inputs(field: Field) -> str:
    return (
        f"{field.name} is a {type(field.space).__name__} that is read as {field.size:,} one-hot inputs; give the parts "
        "that make up a state as a MultiDiscrete of small entries, or as a Box"
    )


class ObservationCodec:
    """Writes an observation's images to a row of bytes, and its other leaves to a row of floats.

    Box leaves come first among the floats, since only they are normalized: normalizing a one-hot column would inflate
    its rare states. The top-level keys `unread` are left out. Those of `critic_only` come before all others, where an
    actor can skip them, and so are normalized whatever they are.
    """

    def __init__(
        self,
        space: Space[Any],
        layout: ImageLayout = "auto",
        unread: Collection[str] = (),
        critic_only: Collection[str] = (),
    ) -> None:
        def order(item: tuple[LeafPath, Space[Any]]) -> int:
            path, leaf = item
            return 0 if path and path[0] in critic_only else 1 if isinstance(leaf, spaces.Box) else 2

        self.space, self.layout, self.read_space = space, layout, space
        if unread and isinstance(space, spaces.Dict):
            self.read_space = spaces.Dict([(key, child) for key, child in space.spaces.items() if key not in unread])
        self.fields: list[Field] = []
        self.image_fields: list[ImageField] = []
        self.size = self.pixel_bytes = 0
        for path, leaf in sorted(leaves(self.read_space), key=order):
            if isinstance(leaf, spaces.Box) and (last := has_channels_last(path, leaf, layout)) is not None:
                self.image_fields.append(ImageField(path, leaf, last, self.pixel_bytes))
                self.pixel_bytes += self.image_fields[-1].image.nbytes
            else:
                self.fields.append(Field(path, leaf, self.size))
                self.size += self.fields[-1].size
        if not self.size + self.pixel_bytes:
            raise ConfigError(f"the observation space {space} has nothing in it to read")
        self.images = tuple(field.image for field in self.image_fields)
        self.normalized_size = sum(field.size for field in self.fields if order((field.path, field.space)) < 2)
        self.vector_shape = space.shape if isinstance(space, spaces.Box) and len(space.shape) == 1 else None
        """An observation of this shape is copied straight into a row."""

    def write(self, observation: Any, floats: NDArray[np.float32], pixels: Pixels, rows: int | slice) -> None:
        """Copy an observation into a row, or a batch into rows. Raises ValueError if it does not fit the space."""
        is_real_array = type(observation) is np.ndarray and observation.dtype.kind != "c"
        if is_real_array and type(rows) is int and observation.shape == self.vector_shape:
            floats[rows] = observation
            return
        for field in self.fields:
            field.write(pick(observation, field.path, _ROOT), floats[rows])
        for image in self.image_fields:
            image.write(pick(observation, image.path, _ROOT), pixels[rows])
