"""The fixed opponent: random play, or a user's function."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.config import names
from evopuffer.config.agents import RANDOM
from evopuffer.errors import ConfigError
from evopuffer.sources.importing import Reference
from evopuffer.spaces.codecs import Codecs

_OFFERED = ("agent", "mask", "info", "env", "rng")


class Opponent:
    def __init__(self, name: str) -> None:
        self._name, self._reference = name, None
        if name.lower() == RANDOM:
            return
        if not name.startswith(names.GIVEN) and not all(names.split_name(name)):
            raise ConfigError(f"the opponent '{name}' should be {RANDOM}, module:function or file.py:function")
        self._reference = Reference(name)
        try:
            signature = inspect.signature(self._reference.load())
            self._wanted = [each for each in list(signature.parameters)[1:] if each in _OFFERED]
            signature.bind(None, **dict.fromkeys(self._wanted))
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"the opponent '{name}' should be a function of an observation and any of {', '.join(_OFFERED)} "
                f"({error})"
            ) from None

    def act(self, codecs: Codecs, observation: Any, mask: NDArray[np.bool_] | None, offered: Mapping[str, Any]) -> Any:
        """`offered` has `agent`, `info`, `env` and `rng`."""
        if self._reference is None:
            noise = offered["rng"].uniform(-1, 1, (1, codecs.head.size))
            return codecs.actions.for_env(codecs.head.most_likely(noise, mask))[0]
        everything = {"mask": None if mask is None else mask.copy(), **offered}
        action = self._reference.load()(observation, **{name: everything[name] for name in self._wanted})
        space = codecs.actions.space
        if not space.contains(np.asarray(action, space.dtype) if space.shape else action):
            raise ValueError(f"the opponent '{self._name}' chose {action!r}, which is not in {space}")
        if mask is not None and not space.shape and space.dtype and not mask[action - getattr(space, "start", 0)]:
            raise ValueError(f"the opponent '{self._name}' chose {action}, which the mask rules out")
        return action
