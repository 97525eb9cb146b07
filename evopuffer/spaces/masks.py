"""What an env says about the next action: which are legal, or which it must be."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from evopuffer.spaces.categories import categories_of
from evopuffer.spaces.leaves import children, leaves

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"
DICTATED_KEY = "env_defined_actions"


def flat_mask(mask: Any, space: Space[Any]) -> NDArray[np.bool_]:
    """A flag for each logit. A mask is flat already, or has the structure of the space; None allows everything."""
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
        return np.concatenate([flat_mask(each, child) for each, child in zip(mask, space.spaces, strict=True)])
    if isinstance(space, spaces.Dict) and len(sizes) > 1:
        raise ValueError("the action mask should be a dict with the keys of the action space")
    flags = _flattened(mask) != 0
    if len(flags) != sum(sizes):
        raise ValueError(f"the action mask has {len(flags)} entries, but there are {sum(sizes)} actions to mask")
    return flags


def dictated_action(info: Mapping[str, Any]) -> Any:
    """None where the policy chooses, which an env says with None or with NaN."""
    action = info.get(DICTATED_KEY)
    if action is None:
        return None
    unset = np.isnan(_flattened(action))
    if unset.any() and not unset.all():
        raise ValueError(f"info['{DICTATED_KEY}'] is partly NaN; an env dictates a whole action or none")
    return None if unset.any() else action


def _flattened(value: Any) -> NDArray[np.float64]:
    """None becomes NaN."""
    parts = list(value.values()) if isinstance(value, Mapping) else value
    if isinstance(parts, tuple | list) and not all(map(np.isscalar, parts)):
        return np.concatenate([_flattened(each) for each in parts])
    return np.asarray(parts, np.float64).ravel()
