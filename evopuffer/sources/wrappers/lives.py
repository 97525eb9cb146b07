"""Episodes of one life each, in an Atari game that goes on."""

from typing import Any, SupportsFloat

import gymnasium


class EndAtLostLife(gymnasium.Wrapper[Any, Any, Any, Any]):
    """After a lost life, a reset with no seed takes the game up where it was."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._lives = 0
        self._paused: tuple[Any, dict[str, Any]] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        paused, self._paused = self._paused, None
        observation, info = paused if paused and seed is None else self.env.reset(seed=seed, options=options)
        self._lives = info["lives"]
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Some games count down to 0 a few frames before they end.
        lost = 0 < info["lives"] < self._lives and not (terminated or truncated)
        self._lives, self._paused = info["lives"], (observation, info) if lost else None
        return observation, reward, terminated or lost, truncated, info
