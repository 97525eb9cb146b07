"""A policy played one step at a time, on an env of its own, for whoever wants to see or keep each step."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evopuffer.policy.trained import Policy
from evopuffer.sources.batch import scalar_reward
from evopuffer.sources.cues import read_mask
from evopuffer.sources.games.opponents import Opponent
from evopuffer.sources.wrappers.chain import layer_of
from evopuffer.sources.wrappers.raw_rewards import RawRewards
from evopuffer.spaces.masks import MASK_METHOD
from evopuffer.spaces.roster import Roster


@dataclass
class Trajectory:
    """As the policy met it, so under the wrappers. There is one more observation than there are steps."""

    seed: int
    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminations: list[bool] = field(default_factory=list)
    truncations: list[bool] = field(default_factory=list)
    raw_return: float = 0.0
    is_capped: bool = False


@dataclass(frozen=True)
class Replayer:
    policy: Policy
    roster: Roster
    env: Any
    greedy: bool
    cap: int
    show: Callable[[Any], None]
    """Called with the env at the start, and after every step."""

    def episode(self, seed: int, keeps_steps: bool) -> Trajectory:
        """A whole one: under a wrapper that ends an episode at each lost life, it runs through them all."""
        env, (observation, info) = self.env, self.env.reset(seed=seed)
        raw, has_method = layer_of(env, RawRewards), self.roster.sole.mask_origin == "method"
        trajectory = Trajectory(seed, [copy.deepcopy(observation)])
        self.policy.reset(seed)
        self.show(env)
        for step in range(1, self.cap + 1):
            mask = env.get_wrapper_attr(MASK_METHOD)() if has_method else None
            action = self.policy.act(observation, mask, self.greedy, info=info)
            observation, reward, terminated, truncated, info = env.step(action)
            trajectory.raw_return += raw.take() if raw else scalar_reward(reward)
            last, is_over = copy.deepcopy(observation) if keeps_steps else None, terminated or truncated
            self.show(env)
            if is_over and raw:
                resets, (observation, info) = raw.resets, env.reset()
                is_over, last = (True, last) if raw.resets > resets else (False, copy.deepcopy(observation))
                self.policy.reset()
            trajectory.is_capped = step == self.cap and not is_over
            if keeps_steps:
                trajectory.observations.append(last)
                trajectory.actions.append(action)
                trajectory.rewards.append(scalar_reward(reward))
                trajectory.terminations.append(bool(terminated and is_over))
                trajectory.truncations.append(bool(truncated and is_over) or trajectory.is_capped)
            if is_over:
                break
        return trajectory

    def game(self, seed: int, seat: int, opponent: Opponent) -> None:
        # Imported only now: it brings in PettingZoo.
        from evopuffer.sources.games.turns import game_of

        game, rng, roster = game_of(self.env), np.random.default_rng(seed), self.roster
        rivals = {agent for agent, team in zip(roster.agents, roster.teams, strict=False) if team != seat}
        acting, infos = game.reset(seed)
        self.policy.reset(seed)
        self.show(game.env)
        for _ in range(self.cap):
            own = {agent: seen for agent, seen in acting.items() if str(agent) not in rivals}
            actions = self.policy.act(own, deterministic=self.greedy, info=infos)
            for agent in (agent for agent in acting if agent not in own):
                codecs, info = roster.codecs[roster.agents[str(agent)]], infos.get(agent) or {}
                mask = read_mask(codecs, acting[agent], info, list) if codecs.mask_size else None
                offered = {"agent": agent, "info": info, "env": game.env, "rng": rng}
                actions[agent] = opponent.act(codecs, acting[agent], mask, offered)
            acting, infos, _, terminated, truncated, is_over = game.step(actions)
            self.policy.reset(agents=[*terminated, *truncated])
            self.show(game.env)
            if is_over:
                return
