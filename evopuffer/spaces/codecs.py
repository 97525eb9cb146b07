"""All that stands between an env and a network. A policy is saved with it."""

from typing import Any, Literal

from gymnasium import Space, spaces

from evopuffer.spaces.actions import ActionBounds, ActionCodec
from evopuffer.spaces.images import ImageLayout
from evopuffer.spaces.leaves import leaves
from evopuffer.spaces.masks import MASK_KEY
from evopuffer.spaces.observations import ObservationCodec

MaskOrigin = Literal["observation", "info", "method", "none"]


class Codecs:
    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        bounds: ActionBounds = "rescale",
        mask_origin: MaskOrigin = "none",
        layout: ImageLayout = "auto",
        state_size: int = 0,
    ) -> None:
        """`state_size` is for a central critic: so many floats of the env's state come before an observation's."""
        self.mask_origin = mask_origin
        # A mask seldom says more than the rest of the observation, and can be far wider.
        has_more = isinstance(observation_space, spaces.Dict) and len(observation_space) > 1
        unread = MASK_KEY if mask_origin == "observation" and has_more else None
        self.observations = ObservationCodec(observation_space, layout, unread)
        self.actions = ActionCodec(action_space, bounds)
        self.head = self.actions.head
        self.mask_size = 0 if mask_origin == "none" else self.head.logits
        self.state_size, self.row_size = state_size, state_size + self.observations.size

    def difference(self, other: "Codecs") -> tuple[str, object, object] | None:
        """Why a network for these would be of no use with the other: what differs, ours and theirs."""
        if not _same_space(self.observations.space, other.observations.space):
            return "observation space", self.observations.space, other.observations.space
        if not _same_space(self.actions.space, other.actions.space):
            return "action space", self.actions.space, other.actions.space
        if self.head.dimensions and self.actions.bounds != other.actions.bounds:
            return "env.action_bounds", self.actions.bounds, other.actions.bounds
        if self.mask_origin != other.mask_origin:
            return "env.action_mask", self.mask_origin, other.mask_origin
        if self.state_size != other.state_size:
            return "central critic's state size", self.state_size, other.state_size
        ours, theirs = (
            [(each.path, each.channels_last) for each in codecs.observations.image_fields] for codecs in (self, other)
        )
        return ("env.image_layout", self.observations.layout, other.observations.layout) if ours != theirs else None


def _same_space(one: Space[Any], other: Space[Any]) -> bool:
    def identity(space: Space[Any]) -> list[Any]:
        # A Discrete's dtype is not stored, and makes no difference to a network.
        return [
            (path, (int(leaf.n), int(leaf.start)) if isinstance(leaf, spaces.Discrete) else leaf)
            for path, leaf in leaves(space)
        ]

    return identity(one) == identity(other)
