"""An env shaped like PufferLib's PufferEnv, as a block. It is known by its attributes, so PufferLib is not needed."""

from typing import Any

import numpy as np

from evopuffer.sources.blocks.protocol import BlockStep, Info
from evopuffer.sources.stages.setting import set_parameter


def is_puffer_env(env: Any) -> bool:
    return all(hasattr(env, name) for name in ("single_observation_space", "single_action_space", "num_agents"))


class PufferBlock:
    """Such an env resets its agents itself and overwrites their last observations, so none is known."""

    time_limit: int | None = None
    has_mask_method = False

    def __init__(self, env: Any) -> None:
        self._env = env
        self.size = int(env.num_agents)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space

    def set_parameter(self, name: str, value: Any) -> None:
        set_parameter([self._env], name, value)

    def reset(self, seed: int) -> tuple[Any, Info]:
        # Its infos are a list of reports, which belong to no agent.
        return self._env.reset(seed=seed)[0], {}

    def send(self, actions: Any) -> None:
        self._outcome = self._env.step(actions)

    def receive(self) -> BlockStep:
        observations, rewards, terminated, truncated, _ = self._outcome
        return BlockStep(observations, {}, rewards, np.asarray(terminated, bool), np.asarray(truncated, bool), {})

    def action_masks(self) -> Any:
        return None

    def close(self) -> None:
        try:  # noqa: SIM105 (the comment needs a place)
            self._env.close()
        except (AttributeError, NotImplementedError):
            pass  # PufferEnv's own `close` raises, and envs with nothing to free leave it so.
