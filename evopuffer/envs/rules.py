"""A user's function from an observation to an action: an expert to clone, a baseline, or a fixed opponent."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from evopuffer.config import names
from evopuffer.config.sections import RANDOM
from evopuffer.envs.importing import Reference
from evopuffer.envs.spaces.actions import ActionCodec
from evopuffer.envs.spaces.structure import LeafPath, assemble, pick
from evopuffer.errors import ConfigError, EnvError

_ARGUMENTS = ("mask", "info", "env", "rng")


class RuleError(ConfigError, EnvError):
    """A rule raised, or chose an illegal action. It is bad input, and like an env's failure may have a traceback."""


class Rule:
    """Plays at random, or calls a function with the observation and whichever other arguments it names."""

    def __init__(self, name: str, role: str, arguments: Sequence[str] = _ARGUMENTS) -> None:
        self.title, self._reference = f"the {role} '{names.short_name(name)}'", None
        self.is_object = name.startswith((names.GIVEN, "__main__:"))
        """Whether the function was given in Python, and has no name by which a worker could import it."""
        if name.lower() == RANDOM:
            return
        if not name.startswith(names.GIVEN) and not all(names.split_name(name)):
            raise ConfigError(f"{self.title} should be {RANDOM}, module:function or file.py:function")
        self._reference = Reference(name)
        try:
            signature = inspect.signature(self._reference.load())
            self._argument_names = [key for key in list(signature.parameters)[1:] if key in arguments]
            signature.bind(None, **dict.fromkeys(self._argument_names))
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"{self.title} should be a function of an observation and any of {', '.join(arguments)} ({error})"
            ) from None

    def act(
        self, codec: ActionCodec, observation: Any, mask: NDArray[np.bool_] | None, context: Mapping[str, Any]
    ) -> Any:
        """Return a legal action, or raise RuleError. `context` holds what else the function may ask for."""
        head = codec.head
        if self._reference is None:
            return codec.for_env(head.most_likely(context["rng"].uniform(-1, 1, (1, head.size)), mask))[0]
        available = {"mask": None if mask is None else mask.copy(), **context}
        action = self._reference.load()(observation, **{name: available[name] for name in self._argument_names})
        try:
            raw = encode_action(codec, action)
        except (TypeError, ValueError):
            raise RuleError(f"{self.title} chose {action!r}, which is not in {codec.space}") from None
        if mask is not None and not mask[head.starts[:-1] + raw[: len(head.choices)].astype(int)].all():
            raise RuleError(f"{self.title} chose {action}, which the mask rules out")
        return _with_env_types(codec, action)


def encode_action(codec: ActionCodec, action: Any) -> NDArray[np.float32]:
    """Return the raw action that stands for one action of the env."""
    return codec.encode(assemble(codec.space, lambda path: [pick(action, path, "action")]))[0]


def _with_env_types(codec: ActionCodec, action: Any) -> Any:
    """Return a legal action as Gymnasium's envs expect it: an int for a Discrete, and otherwise an array."""

    def leaf(path: LeafPath) -> Any:
        space = codec.parts[path].space
        array = np.asarray(pick(action, path, "action"), space.dtype).reshape(space.shape or ())
        return int(array) if isinstance(space, spaces.Discrete) else array

    return assemble(codec.space, leaf)
