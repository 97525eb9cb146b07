"""Checks `env.wrappers` and puts them around an env, while recording the raw rewards from below them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, SupportsFloat, TypeVar

import gymnasium
from pydantic import ValidationError, validate_call

from evopuffer.config import names
from evopuffer.config.arguments import fresh_copy
from evopuffer.config.values import WrapperEntry, wrapper_parts
from evopuffer.envs.failures import cause_of, scalar_reward
from evopuffer.envs.importing import Reference
from evopuffer.envs.wrappers.catalogue import BUILT_IN
from evopuffer.errors import ConfigError, suggestion

Env = gymnasium.Env[Any, Any]
Layer = TypeVar("Layer")

_VALIDATED_BUILT_INS = {name: validate_call(wrapper) for name, wrapper in BUILT_IN.items()}


class NoRawReward(ValueError):
    """Neither the env nor any wrapper that is being followed gave a number as its reward."""


class RawRewards(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sums an env's raw rewards and counts its resets. It sits under the config's wrappers, and changes nothing.

    If the env's reward is a vector, the raw reward is that of the first wrapper above that makes one number of it.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.resets = 0
        self.last_step: Any = None
        """This is what the env last returned, which may explain why a wrapper above has failed."""
        self._env_rewards = _RewardSum()
        self._above: list[_WatchedStep] = []

    def watch(self, wrappers: Sequence[Any]) -> None:
        """Follow the wrappers above, innermost first, until a step shows that the env's own reward is a number."""
        self._above = [_WatchedStep(wrapper) for wrapper in wrappers]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.resets += 1
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self.last_step = outcome = self.env.step(action)
        self._env_rewards.add(outcome)
        while self._above and self._env_rewards.is_scalar:
            self._above.pop().remove()
        return outcome

    def take(self) -> float:
        """Return the sum of the raw rewards since this was last called."""
        env_rewards = self._env_rewards
        if env_rewards.is_scalar:
            total, env_rewards.total = env_rewards.total, 0.0
            return total
        totals = [rewards.total for rewards in self._above if rewards.is_scalar]
        if not totals:
            raise NoRawReward("the env's own reward is a number in some steps and not in others")
        for rewards in self._above:
            rewards.total = 0.0
        return totals[0]


class WrapperChain:
    def __init__(self, entries: Sequence[WrapperEntry], scored_wrappers: int = 0, for_pettingzoo: bool = False) -> None:
        """The first `scored_wrappers` entries count as part of the env, so the rewards they return are the raw ones."""
        self._wrappers = [_ConfiguredWrapper(*wrapper_parts(entry), for_pettingzoo) for entry in entries]
        self._scored_wrappers = scored_wrappers
        self.hides_rewards = scored_wrappers < len(entries)

    def around(self, env: Any, tap: Callable[[Any], Any] = RawRewards) -> Any:
        for depth, wrapper in enumerate(self._wrappers):
            env = wrapper.around(tap(env) if depth == self._scored_wrappers else env)
        return env


def wrapper_reference(name: str) -> str | None:
    """Return a wrapper's name as `Reference` takes it, or None if it names no code, as a built-in one does."""
    if ":" in name or name.startswith(names.GIVEN):
        return name
    return ":".join(name.rsplit(".", 1)) if "." in name else None


def layers(env: Env) -> Iterator[Env]:
    """Yield the wrappers from the outermost inwards, and then the env itself."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


def layer_of(env: Env, kind: type[Layer]) -> Layer | None:
    return next((layer for layer in layers(env) if isinstance(layer, kind)), None)


def spaces_of(env: Env) -> tuple[Any, Any]:
    return getattr(env, "observation_space", None), getattr(env, "action_space", None)


class _ConfiguredWrapper:
    def __init__(self, name: str, arguments: Any, for_pettingzoo: bool) -> None:
        self._name, self._arguments, self._for_pettingzoo = name, arguments, for_pettingzoo
        self._reference = None
        if name in BUILT_IN and for_pettingzoo:
            raise ConfigError(
                f"env.wrappers: {name} is for one agent; for several, give a PettingZoo wrapper, "
                "as in supersuit.frame_stack_v2 or file.py:Name"
            )
        if reference := wrapper_reference(name):
            self._reference = Reference(reference)
        elif name not in BUILT_IN:
            raise ConfigError(
                f"env.wrappers: unknown wrapper '{name}'.{suggestion(name, BUILT_IN)} Give a module:Name, a "
                f"file.py:Name, or one of: {', '.join(BUILT_IN)}"
            )

    def around(self, env: Env) -> Env:
        wrap = self._reference.load() if self._reference else _VALIDATED_BUILT_INS[self._name]
        arguments = fresh_copy(self._arguments)
        if not self._reference and not isinstance(arguments, Mapping | None) and self._parameters():
            arguments = {self._parameters()[0]: arguments}
        try:
            wrapped = wrap(env, **arguments or {}) if isinstance(arguments, Mapping | None) else wrap(env, arguments)
        except Exception as error:
            is_bad_argument = isinstance(error, ValidationError) and not self._reference
            cause = self._explain(error) if is_bad_argument else cause_of(error).removeprefix("ValueError: ")
            raise ConfigError(f"env.wrappers: {self._name}: {cause}") from error
        if not (hasattr(wrapped, "possible_agents") if self._for_pettingzoo else isinstance(wrapped, gymnasium.Env)):
            kind = "PettingZoo" if self._for_pettingzoo else "Gymnasium"
            raise ConfigError(f"env.wrappers: {self._name} gave a {type(wrapped).__name__}, not a {kind} env")
        return wrapped

    def _parameters(self) -> list[str]:
        return list(inspect.signature(BUILT_IN[self._name]).parameters)[1:]

    def _explain(self, error: Any) -> str:
        # A misspelt argument also leaves one missing, and the misspelling is the more useful error.
        problem = max(error.errors(), key=lambda detail: detail["type"].startswith("unexpected"))
        argument = problem["loc"][0]
        takes = f"it takes {', '.join(self._parameters()) or 'no arguments'}"
        if problem["type"].startswith("unexpected"):
            return f"unknown argument '{argument}'; {takes}" if isinstance(argument, str) else takes
        if problem["type"] == "missing_argument":
            return f"needs '{argument}'"
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        return f"{argument} {reason} (got {problem['input']!r})"


class _RewardSum:
    """Adds up the rewards that a step function returns, for as long as they are numbers."""

    def __init__(self) -> None:
        self.total = 0.0
        self.is_scalar = True

    def add(self, outcome: Any) -> None:
        try:
            self.total += scalar_reward(outcome[1])
        except (TypeError, ValueError, LookupError):
            self.is_scalar = False


class _WatchedStep(_RewardSum):
    """Stands in for a wrapper's step method, and sums what it returns."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__()
        self._wrapper, self._step = wrapper, wrapper.step
        wrapper.step = self

    def __call__(self, action: Any) -> Any:
        self.add(outcome := self._step(action))
        return outcome

    def remove(self) -> None:
        self._wrapper.step = self._step
