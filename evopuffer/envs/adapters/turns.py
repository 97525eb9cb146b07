"""One stepping interface for PettingZoo's parallel and turn-based envs, with wrappers for raw rewards and stages."""

import reprlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import Space
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import aec_to_parallel_wrapper
from pettingzoo.utils.wrappers import AssertOutOfBoundsWrapper, BaseParallelWrapper, BaseWrapper, OrderEnforcingWrapper

from evopuffer.envs.adapters.stages import StageDraws
from evopuffer.envs.failures import scalar_reward

if TYPE_CHECKING:
    from evopuffer.envs.adapters.native import NativeCopy

Agent = Any
Observations = Mapping[Agent, Any]
Infos = Mapping[Agent, Mapping[str, Any]]


class Turn(NamedTuple):
    """The outcome of one step. Only the agents whose turn it is act, but any agent may get a reward."""

    acting: Observations
    """These are the observations of the agents that act in the next step."""
    infos: Infos
    rewards: Mapping[Agent, Any]
    terminated: Collection[Agent]
    truncated: Observations
    """This maps each truncated agent to its final observation, or to None if the env gave none."""
    is_over: bool


class MultiAgentEnv(ABC):
    def __init__(self, env: Any, draws: StageDraws | None) -> None:
        self.env, self._draws = env, draws

    def reset(self, seed: int | None = None) -> tuple[Observations, Infos]:
        options = self._draws.apply(seed, None) if self._draws else None
        acting, infos = self._reset({"seed": seed} | ({"options": options} if options else {}))
        if not acting:
            raise ValueError(f"after the reset, none of its agents ({list(self.env.agents)}) has an observation")
        return acting, infos

    def close(self) -> None:
        self.env.close()

    @abstractmethod
    def step(self, actions: dict[Agent, Any]) -> Turn: ...

    @abstractmethod
    def _reset(self, arguments: dict[str, Any]) -> tuple[Observations, Infos]: ...


def as_multi_agent_env(env: Any, draws: StageDraws | None = None) -> MultiAgentEnv:
    if is_turn_based(env):
        return _TurnBased(_without_checks(env), draws)
    if type(env) is aec_to_parallel_wrapper:
        env.aec_env = _without_checks(env.aec_env)
        return _ConvertedToParallel(env, draws)
    return _Parallel(env, draws)


def is_turn_based(env: Any) -> bool:
    return hasattr(env, "agent_iter")


def agent_reward(agent: Agent, reward: Any) -> float:
    try:
        return scalar_reward(reward)
    except (TypeError, ValueError):
        raise ValueError(f"the reward of agent '{agent}' should be one number, not {reprlib.repr(reward)}") from None


class RawAgentRewards:
    """Sums the rewards that an env gives each agent, before any wrapper changes them."""

    def __init__(self) -> None:
        self._totals: dict[Agent, float] = defaultdict(float)

    def around(self, env: Any) -> Any:
        return (_TappedTurns if is_turn_based(env) else _TappedParallel)(env, self)

    def add(self, rewards: Mapping[Agent, Any]) -> None:
        for agent, reward in rewards.items():
            self._totals[agent] += agent_reward(agent, reward)

    def take(self) -> Mapping[Agent, float]:
        """Return each agent's sum since this was last called."""
        totals, self._totals = self._totals, defaultdict(float)
        return totals


def on_stage(env: Any, draws: StageDraws) -> Any:
    return (_StagedTurns if is_turn_based(env) else _StagedParallel)(env, draws)


def pettingzoo_layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers from the outermost inwards, and then the env itself."""
    core = getattr(env, "unwrapped", env)
    while env is not None and env is not core:
        yield env
        env = vars(env).get("aec_env", vars(env).get("env"))
    yield core


class _Parallel(MultiAgentEnv):
    def step(self, actions: dict[Agent, Any]) -> Turn:
        before = list(self.env.agents)
        observations, rewards, terminations, truncations, infos = self._step(actions)
        live = self.env.agents
        truncated = {
            agent: observations.get(agent)
            for agent, flag in truncations.items()
            if flag and not terminations.get(agent)
        }
        # An agent that leaves without a done flag counts as terminated.
        terminated = {agent for agent, flag in terminations.items() if flag} | set(before).difference(live, truncated)
        is_over = all(agent in terminated or agent in truncated for agent in live)
        return Turn(self._acting(observations), infos, rewards, terminated, truncated, is_over)

    def _step(self, actions: dict[Agent, Any]) -> tuple[Any, ...]:
        return _checked_outcome(
            self.env.step(actions), "step", "observations, rewards, terminations, truncations, infos"
        )

    def _reset(self, arguments: dict[str, Any]) -> tuple[Observations, Infos]:
        observations, infos = _checked_outcome(self.env.reset(**arguments), "reset", "observations, infos")
        return self._acting(observations), infos

    def _acting(self, observations: Observations) -> Observations:
        return {agent: obs for agent in self.env.agents if (obs := observations.get(agent)) is not None}


class _ConvertedToParallel(_Parallel):
    """Steps as PettingZoo's aec_to_parallel_wrapper does, but skips the observation it discards before each action."""

    def _step(self, actions: dict[Agent, Any]) -> tuple[Any, ...]:
        inner, rewards = self.env.aec_env, dict.fromkeys(actions, 0.0)
        for agent in list(inner.agents):
            if agent != inner.agent_selection:
                raise ValueError(f"it is {inner.agent_selection}'s turn, not {agent}'s; use the env's turn-based form")
            inner.step(actions[agent])
            for recipient, reward in inner.rewards.items():
                rewards[recipient] = rewards.get(recipient, 0.0) + reward
        observations = {agent: inner.observe(agent) for agent in inner.agents}
        outcome = observations, rewards, dict(inner.terminations), dict(inner.truncations), dict(inner.infos)
        while inner.agents and _has_ended(inner, inner.agent_selection):
            inner.step(None)
        self.env.agents = inner.agents
        return outcome


class _TurnBased(MultiAgentEnv):
    def step(self, actions: dict[Agent, Any]) -> Turn:
        env, before = self.env, list(self.env.agents)
        env.step(actions[env.agent_selection])
        # These are read now, because the step that removes an ended agent clears them.
        rewards, infos = dict(env.rewards), dict(env.infos)
        ended = [agent for agent in env.agents if _has_ended(env, agent)]
        truncated = {agent: env.observe(agent) for agent in ended if not env.terminations[agent]}
        terminated = set(ended).union(set(before).difference(env.agents)).difference(truncated)
        if len(ended) < len(env.agents):
            self._remove_ended_agents()
        is_over = all(_has_ended(env, agent) for agent in env.agents)
        return Turn({} if is_over else self._acting(), infos, rewards, terminated, truncated, is_over)

    def _reset(self, arguments: dict[str, Any]) -> tuple[Observations, Infos]:
        self.env.reset(**arguments)
        self._remove_ended_agents()
        return self._acting(), self.env.infos

    def _remove_ended_agents(self) -> None:
        env = self.env
        while env.agents and _has_ended(env, env.agent_selection):
            env.step(None)

    def _acting(self) -> Observations:
        return {self.env.agent_selection: self.env.observe(self.env.agent_selection)} if self.env.agents else {}


class _TappedTurns(BaseWrapper):  # type: ignore[misc]
    def __init__(self, env: Any, raw_rewards: RawAgentRewards) -> None:
        super().__init__(env)
        self._raw_rewards = raw_rewards

    def step(self, action: Any) -> None:
        self.env.step(action)
        if action is not None:
            self._raw_rewards.add(self.env.rewards)


class _TappedParallel(BaseParallelWrapper):  # type: ignore[misc]
    def __init__(self, env: Any, raw_rewards: RawAgentRewards) -> None:
        super().__init__(env)
        self._raw_rewards = raw_rewards

    def step(self, actions: Any) -> Any:
        outcome = self.env.step(actions)
        self._raw_rewards.add(outcome[1])
        return outcome


class _Staged:
    def __init__(self, env: Any, draws: StageDraws) -> None:
        self.env, self._draws = env, draws

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=self._draws.apply(seed, options))


class _StagedTurns(_Staged, BaseWrapper):  # type: ignore[misc]
    pass


class _StagedParallel(_Staged, BaseParallelWrapper):  # type: ignore[misc]
    pass


def _without_checks(env: Any) -> Any:
    """Strip two wrappers that only assert what is certain here. Lookups through them can cost more than a step."""
    while type(env) in (OrderEnforcingWrapper, AssertOutOfBoundsWrapper):
        env = env.env
    return env


def _checked_outcome(outcome: Any, call: str, parts: str) -> tuple[Any, ...]:
    has_parts = isinstance(outcome, tuple | list) and len(outcome) == parts.count(",") + 1
    if not (has_parts and all(isinstance(part, dict | Mapping) for part in outcome)):
        raise ValueError(f"{call} should return ({parts}), each a dict by agent, not {reprlib.repr(outcome)}")
    return tuple(outcome)


def _has_ended(env: Any, agent: Agent) -> bool:
    return bool(env.terminations[agent] or env.truncations[agent])


class NativeParallelEnv(ParallelEnv):  # type: ignore[misc]
    """Shows a native env as a PettingZoo parallel env. Its parameters are attributes, which are read at each reset."""

    render_mode = None

    def __init__(self, copy: "NativeCopy", names: list[str]) -> None:
        self._copy, self._rng = copy, np.random.default_rng()
        self.metadata = {"name": type(copy.env).__name__, "render_modes": []}
        self.possible_agents, self.agents = names, list[str]()
        self.max_cycles = copy.env.max_episode_steps
        copy.set_default_parameters(self)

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
