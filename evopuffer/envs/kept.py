"""The envs that start-up has opened, and that training or evaluation goes on to use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium

from evopuffer.config.schema import Config
from evopuffer.envs.buffers import close_env


class KeptEnvs:
    """Keeps envs open from start-up into training, because closing one may end the server behind it.

    This applies to single Gymnasium envs from a factory that takes `env_index`.
    """

    def __init__(self) -> None:
        self.is_keeping = False
        """While this is set, the close() of a new env does nothing, and the next request for its index gets it."""
        self._envs: dict[int, tuple[object, Any]] = {}

    @property
    def indices(self) -> list[int]:
        return list(self._envs)

    def get(self, factory: object, index: int, build: Callable[[], Any]) -> Any:
        if index in self._envs and self._envs[index][0] is not factory:
            close_env(self._release(index))
        if index in self._envs:
            return self._envs[index][1] if self.is_keeping else self._release(index)
        env = build()
        # PufferLib's emulation is unwrapped before it is used, so its own close() is never the one that is called.
        if self.is_keeping and isinstance(env, gymnasium.Env) and not hasattr(env, "is_obs_emulated"):
            vars(env)["close"] = lambda: None
            self._envs[index] = factory, env
        return env

    def close(self) -> None:
        self.is_keeping = False
        for index in self.indices:
            close_env(self._release(index))

    def _release(self, index: int) -> Any:
        _, env = self._envs.pop(index)
        del env.close
        return env


kept_envs = KeptEnvs()


@contextmanager
def keeping_envs_open(config: Config) -> Iterator[None]:
    """Keep the envs that start-up opens, unless training needs new ones or has to keep them out of this process."""
    env = config.env
    is_isolated = env.least_workers or (env.workers not in ("auto", 0) and not env.evaluates_on_training_envs)
    kept_envs.is_keeping = not (is_isolated or config.curriculum.resolved_stages())
    try:
        yield
    finally:
        kept_envs.close()
