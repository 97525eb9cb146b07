"""What an env pays, before any wrapper changes it."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np


class RawRewards(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sits under the config's wrappers, and changes nothing."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.resets = 0
        self._reward = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.resets += 1
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        outcome = self.env.step(action)
        self._reward += np.asarray(outcome[1], np.float64).item()
        return outcome

    def take(self) -> float:
        """The sum since this was last called."""
        reward, self._reward = self._reward, 0.0
        return reward
