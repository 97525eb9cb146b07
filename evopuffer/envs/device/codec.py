"""Encodes a device env's observations and decodes its actions, as envs/spaces/ does for arrays on the host."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from evopuffer.envs.failures import described
from evopuffer.envs.spaces.actions import BoxDecoder
from evopuffer.envs.spaces.agents import Codecs
from evopuffer.envs.spaces.structure import LeafPath, assemble, pick


class TensorCodec:
    """Its checks read only shapes and devices, never values, so the host does not wait for the device."""

    def __init__(self, codecs: Codecs, size: int, device: torch.device) -> None:
        self._codecs, self._size, self._device = codecs, size, device
        self._one_hot = {
            field: [torch.tensor(array, device=device) for array in field.one_hot.one_hot_columns()]
            for field in codecs.observations.fields
            if field.one_hot
        }
        self._mappings = {
            path: torch.tensor(part.mapping().T, dtype=torch.float32, device=device)
            for path, part in codecs.actions.parts.items()
        }

    def checked(self, value: Any, name: str, shape: tuple[int, ...] = ()) -> Tensor:
        """Return the value as [envs, *shape]. Axes of length 1 may come or go."""
        expected = (self._size, *shape)
        if not isinstance(value, Tensor):
            raise ValueError(
                f"{name} should be a tensor of shape {expected}, not {described(value)}; check env.backend"
            )
        if value.device != self._device:
            raise ValueError(
                f"{name} is on {value.device}, and the run is on {self._device}; make the env's tensors on the "
                f"`device` that it is given, or set train.device to {value.device}"
            )
        if value.shape != expected and [n for n in value.shape if n != 1] != [n for n in expected if n != 1]:
            raise ValueError(
                f"{name} has the shape {tuple(value.shape)}, and should have {expected}: one entry for each of the "
                "`num_envs` that the env is given" + ", in the shape of its single space" * bool(shape)
            )
        return value.detach().reshape(expected)

    def write(self, observations: Any, floats: Tensor, pixels: Tensor) -> None:
        for field in self._codecs.observations.fields:
            shape = tuple(field.space.shape or ())
            values = self.checked(pick(observations, field.path, "observation"), field.name, shape)
            values = values.reshape(self._size, -1)
            if field.one_hot:
                entries, categories = self._one_hot[field]
                is_hot = values[:, entries] == categories
                # A value outside the space becomes NaN, and is reported with those.
                values = torch.where(is_hot.sum(1, keepdim=True) == values.shape[1], is_hot.float(), math.nan)
            floats[:, field.columns] = values
        start = 0
        for image in self._codecs.observations.image_fields:
            values = self.checked(pick(observations, image.path, "observation"), image.name, image.space.shape)
            values = (values.movedim(-1, -3) if image.channels_last else values).to(getattr(torch, image.image.dtype))
            pixels[:, start : start + image.image.nbytes] = values.contiguous().flatten(1).view(torch.uint8)
            start += image.image.nbytes

    def legal(self, raw: Tensor, masks: Tensor) -> Tensor:
        """Replace each masked choice by the first legal one. Only envs that no member acts in can have one."""
        raw = raw.clone()
        for part, (start, stop) in enumerate(pairwise(self._codecs.head.starts.tolist())):
            part_masks = masks[:, start:stop]
            is_legal = part_masks.gather(1, raw[:, part, None].long())[:, 0]
            raw[:, part] = torch.where(is_legal, raw[:, part], part_masks.byte().argmax(1))
        return raw

    def decode(self, raw: Tensor) -> Any:
        """Return new tensors, laid out as for a Gymnasium vector env: float32 for a Box of floats, and else int64."""

        def decoded(path: LeafPath) -> Tensor:
            part = self._codecs.actions.parts[path]
            centre, scale, low, high, is_squashed, _ = self._mappings[path]
            values = raw[:, part.columns]
            if isinstance(part, BoxDecoder):
                values = torch.where(is_squashed != 0, values.tanh(), values) if part.squashed.any() else values
                values = torch.addcmul(centre, scale, values).clamp_(low, high)
                values = values.round().long() if part.is_whole else values
            else:
                values = (values + centre).long()
            return values.reshape(self._size, *(part.space.shape or ()))

        return assemble(self._codecs.actions.space, decoded)
