"""A native env with several agents as a PettingZoo parallel env."""

from typing import Any

import numpy as np
from gymnasium import Space
from pettingzoo import ParallelEnv

from evopuffer.sources.native_copy import NativeCopy


class NativeParallelEnv(ParallelEnv):  # type: ignore[misc]
    """The env's parameters are its attributes, and are read at each reset."""

    render_mode = None

    def __init__(self, copy: NativeCopy, names: list[str]) -> None:
        self._copy, self._rng = copy, np.random.default_rng()
        self.metadata = {"name": type(copy.env).__name__, "render_modes": []}
        self.possible_agents, self.agents, self.max_cycles = names, list[str](), copy.env.max_episode_steps
        copy.lend_parameters(self)

    def observation_space(self, agent: str) -> Space[Any]:
        return self._copy.env.observation_space

    def action_space(self, agent: str) -> Space[Any]:
        return self._copy.env.action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        return tuple(map(self._by_agent, (self._copy.reset(self._rng, self), self._copy.infos())))

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        outcome = self._copy.step([actions[agent] for agent in self.possible_agents])
        if outcome[2][0] or outcome[3][0]:
            self.agents = []
        return tuple(map(self._by_agent, (*outcome, self._copy.infos())))

    def state(self) -> Any:
        return self._copy.state()

    def _by_agent(self, values: list[Any]) -> dict[str, Any]:
        return dict(zip(self.possible_agents, values, strict=True))
