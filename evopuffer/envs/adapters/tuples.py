"""Presents a Gymnasium env that holds several agents as tuples, such as lbforaging, as a parallel PettingZoo env."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from evopuffer.envs.spaces.actions import MASK_KEY


def holds_agents_as_tuples(env: Any) -> bool:
    """One agent may have Tuple spaces too. What tells them apart is a reward for each agent, so this takes a step."""
    both = [getattr(env, f"{kind}_space", None) for kind in ("observation", "action")]
    sizes = {len(space) if isinstance(space, spaces.Tuple) else 0 for space in both}
    if isinstance(env, gymnasium.Env) and len(sizes) == 1 and (agents := sizes.pop()) > 1:
        # An env that fails here is treated as one agent, and that adapter explains the failure.
        with suppress(Exception):
            env.reset(seed=0)
            env.action_space.seed(0)
            return np.asarray(env.step(env.action_space.sample())[1]).shape == (agents,)
    return False


class TupleAgents:
    """The agents are `agent_0`, `agent_1` and so on. All of them act until the whole episode ends."""

    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped, self.metadata = env, env.unwrapped, env.metadata
        self.possible_agents = [f"agent_{number}" for number in range(len(env.action_space))]
        self.agents: list[str] = []

    def observation_space(self, agent: str) -> Space[Any]:
        return self.env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> Space[Any]:
        return self.env.action_space[self.possible_agents.index(agent)]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, ...]:
        self._observations, info = self.env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._by_agent(self._observations), self._infos(info)

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, ...]:
        joint = tuple(actions[agent] for agent in self.possible_agents)
        self._observations, rewards, terminated, truncated, info = self.env.step(joint)
        is_over = np.all(np.logical_or(terminated, truncated))
        self.agents = [] if is_over else self.agents
        flags = (np.broadcast_to(flag, len(joint)) & is_over for flag in map(np.bool_, (terminated, truncated)))
        return *map(self._by_agent, (self._observations, rewards, *flags)), self._infos(info)

    def state(self) -> Any:
        """A central critic reads every agent's observation."""
        return spaces.flatten(self.env.observation_space, tuple(self._observations))

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _by_agent(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.possible_agents, values, strict=True))

    def _infos(self, info: Mapping[str, Any]) -> dict[str, Any]:
        if MASK_KEY not in info:
            return dict.fromkeys(self.possible_agents, info)
        return {agent: {**info, MASK_KEY: mask} for agent, mask in self._by_agent(info[MASK_KEY]).items()}
