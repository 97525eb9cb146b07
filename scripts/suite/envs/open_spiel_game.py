"""A turn-based OpenSpiel game as a PettingZoo env. Each player observes its information state."""

from typing import Any

import numpy as np
import pyspiel
from gymnasium import spaces
from pettingzoo import AECEnv


def observation_of(state: Any, player: int) -> dict[str, Any]:
    return {
        "observation": np.array(state.information_state_tensor(player), np.float32),
        "action_mask": np.array(state.legal_actions_mask(player), np.int8),
    }


class Game(AECEnv):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        self._game, self._rng, self.metadata = pyspiel.load_game(name), np.random.default_rng(), {"name": name}
        self.possible_agents = [f"player_{player}" for player in range(self._game.num_players())]
        self._actions: spaces.Space[Any] = spaces.Discrete(self._game.num_distinct_actions())
        self._observations = spaces.Dict(
            observation=spaces.Box(0, 1, (self._game.information_state_tensor_size(),)),
            action_mask=spaces.MultiBinary(self._game.num_distinct_actions()),
        )

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self._observations

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self._actions

    def observe(self, agent: str) -> dict[str, Any]:
        return observation_of(self._state, self.possible_agents.index(agent))

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._state, self.agents = self._game.new_initial_state(), list(self.possible_agents)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0.0), dict.fromkeys(self.agents, 0.0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos: dict[str, dict[str, Any]] = {agent: {} for agent in self.agents}
        self._go_to_next_turn()

    def step(self, action: int | None) -> None:
        if self._state.is_terminal():
            self._was_dead_step(action)
            return
        self._state.apply_action(action)
        self._go_to_next_turn()

    def _go_to_next_turn(self) -> None:
        state = self._state
        while state.is_chance_node():
            cards, odds = zip(*state.chance_outcomes(), strict=True)
            state.apply_action(cards[np.searchsorted(np.cumsum(odds[:-1]), self._rng.random())])
        if state.is_terminal():
            self.rewards = dict(zip(self.agents, state.returns(), strict=True))
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        else:
            self.agent_selection: str = self.possible_agents[state.current_player()]
