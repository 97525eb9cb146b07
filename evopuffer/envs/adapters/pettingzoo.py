"""The adapter for PettingZoo envs, in which each env copy has a buffer row for each possible agent.

A row is IDLE if its agent does not act in the coming step: it waits for its turn, has left or has not yet joined. It
may still get a reward in that step, or be terminated in it. `raw_ended` marks the end of the whole episode.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from evopuffer.config.curriculum import Stage
from evopuffer.config.genes import EnvGeneValues
from evopuffer.config.sections import RANDOM, AgentsConfig, EnvConfig
from evopuffer.envs.adapters.instance import Built, EnvCopy, StagedCopy
from evopuffer.envs.adapters.masks import MaskReader, find_codecs
from evopuffer.envs.adapters.stages import StageDraws
from evopuffer.envs.adapters.turns import (
    Agent,
    Infos,
    Observations,
    RawAgentRewards,
    Turn,
    agent_reward,
    as_multi_agent_env,
    is_turn_based,
    on_stage,
    pettingzoo_layers,
)
from evopuffer.envs.buffers import (
    CHOSEN,
    FORCED,
    IDLE,
    Buffers,
    Rows,
    StageAdapter,
    StageEnv,
    closing_env,
    failure,
    reported_value,
)
from evopuffer.envs.factories import EnvFactory
from evopuffer.envs.failures import cause_of
from evopuffer.envs.rules import Rule
from evopuffer.envs.spaces.actions import MASK_KEY
from evopuffer.envs.spaces.agents import AgentSpec, Codecs, agent_spec_of
from evopuffer.envs.wrappers.chain import WrapperChain
from evopuffer.errors import ConfigError, StageError
from evopuffer.seeding import EnvStream, env_generator

_MAX_AGENTS = 1024
_MAX_STATE_SIZE = 65_536


def fixed_opponent(config: AgentsConfig) -> Rule:
    return Rule(config.yardstick or RANDOM, "opponent", ("agent", "mask", "info", "env", "rng"))


class _AgentGroup:
    """Holds the rows and the views of the buffers that one group of agents uses."""

    def __init__(self, codecs: Codecs, detects_masks: bool, buffers: Buffers, rows: Rows) -> None:
        self.codecs, self.rows = codecs, rows
        self.mask_reader = MaskReader(codecs, detects_masks, buffers)
        columns, pixels = slice(codecs.state_size, codecs.row_size), slice(codecs.observations.pixel_bytes)
        self.current = buffers.observations[:, columns], buffers.pixels[:, pixels]
        self.final = buffers.final_observations[:, columns], buffers.final_pixels[:, pixels]


class PettingZooBatch:
    def __init__(
        self,
        make: Callable[[int], EnvCopy],
        agent_spec: AgentSpec,
        detects_masks: bool,
        opponent: Rule,
        buffers: Buffers,
        rows: Rows,
    ) -> None:
        self._make, self._opponent = make, opponent
        self._buffers, self._rows = buffers, rows
        self._first_rows = rows[:: agent_spec.size]
        self._num_agents = agent_spec.size
        self._state_size = agent_spec.first_codecs.state_size
        self._groups = {
            name: _AgentGroup(codecs, detects_masks, buffers, agent_spec.rows_of(name, rows))
            for name, codecs in agent_spec.codecs.items()
        }
        self._slots = {
            name: (offset, self._groups[group]) for offset, (name, group) in enumerate(agent_spec.agents.items())
        }
        self._copies: dict[int, EnvCopy] = {}
        self._acting: dict[int, dict[Agent, tuple[int, _AgentGroup]]] = {}
        self._rngs: dict[int, np.random.Generator] = {}

    def reset(self) -> None:
        buffers = self._buffers
        for first in self._first_rows[buffers.active[self._first_rows]].tolist():
            buffers.busy[first] = True
            buffers.kinds[first : first + self._num_agents] = IDLE
            if first not in self._copies:
                self._copies[first] = self._make(int(buffers.indices[first]))
            copy, start = self._copies[first], buffers.reset_arguments(first)
            self._rngs[first] = env_generator(start[0], EnvStream.OPPONENT)
            try:
                self._observe(first, *copy.start(*start))
            except (Exception, SystemExit) as error:
                call = "its constructor" if copy.env is None else "reset"
                raise failure(buffers.running_env(self._rows), call, error) from error
            buffers.busy[first] = False

    def step(self) -> None:
        buffers, chosen = self._buffers, self._chosen_actions()
        rows = self._rows[buffers.active[self._rows]]
        buffers.kinds[rows], buffers.info_values[rows] = IDLE, np.nan
        buffers.rewards[rows] = buffers.raw_rewards[rows] = buffers.variants[rows] = 0
        buffers.terminated[rows] = buffers.truncated[rows] = buffers.raw_ended[rows] = False
        for first in rows[:: self._num_agents].tolist():
            buffers.busy[first] = True
            copy, call = self._copies[first], "step"
            try:
                turn: Turn = copy.env.step(
                    {
                        agent: chosen[row] if row in chosen else group.mask_reader.forced[row]
                        for agent, (row, group) in self._acting[first].items()
                    }
                )
                self._record(first, turn, copy)
                acting, infos = turn.acting, turn.infos
                if turn.is_over:
                    buffers.raw_ended[first : first + self._num_agents] = True
                    call = "reset"
                    acting, infos, _ = copy.next_episode()
                self._observe(first, acting, infos)
            except (Exception, SystemExit) as error:
                raise failure(buffers.running_env(self._rows), call, error) from error
            buffers.busy[first] = False

    def close(self) -> None:
        while self._copies:
            self._copies.popitem()[1].close()

    def _chosen_actions(self) -> dict[int, Any]:
        buffers, chosen = self._buffers, dict[int, Any]()
        for group in self._groups.values():
            rows = group.rows[buffers.active[group.rows] & (buffers.kinds[group.rows] == CHOSEN)]
            if len(rows):
                chosen.update(zip(rows.tolist(), group.codecs.actions.for_env(buffers.actions[rows]), strict=True))
        return chosen

    def _record(self, first: int, turn: Turn, copy: EnvCopy) -> None:
        buffers = self._buffers
        for agent, reward in turn.rewards.items():
            buffers.rewards[self._row(first, agent)] = agent_reward(agent, reward)
        for agent, reward in copy.raw.take().items() if copy.raw else ():
            buffers.raw_rewards[self._row(first, agent)] = reward
        if not copy.raw:
            buffers.raw_rewards[first : first + self._num_agents] = buffers.rewards[first : first + self._num_agents]
        if copy.variant:
            buffers.variants[first : first + self._num_agents] = copy.variant
        for agent, info in turn.infos.items() if buffers.shape.info_keys else ():
            if str(agent) in self._slots:
                values = [reported_value(info, key) for key in buffers.shape.info_keys]
                buffers.info_values[self._row(first, agent)] = values
        for agent in turn.terminated:
            buffers.terminated[self._row(first, agent)] = True
        for agent, observation in turn.truncated.items():
            row, group = self._row(first, agent), self._slots[str(agent)][1]
            buffers.truncated[row] = True
            # If the env gives no final observation, the previous one is the best stand-in.
            buffers.final_observations[row], buffers.final_pixels[row] = buffers.observations[row], buffers.pixels[row]
            if observation is not None:
                group.codecs.observations.write(observation, *group.final, row)
            if self._state_size:
                buffers.final_observations[row, : self._state_size] = self._state(copy)

    def _observe(self, first: int, acting: Observations, infos: Infos) -> None:
        buffers, copy = self._buffers, self._copies[first]
        self._acting[first] = {}
        if self._state_size:
            state = self._state(copy)
        for agent, observation in acting.items():
            row, group = self._row(first, agent), self._slots[str(agent)][1]
            info = infos.get(agent) or {}
            self._acting[first][agent] = row, group
            buffers.kinds[row] = CHOSEN
            try:
                group.codecs.observations.write(observation, *group.current, row)
                if group.mask_reader.needs_reading(info):
                    group.mask_reader.read(row, observation, info, list)
            except ValueError as error:
                raise ValueError(f"for agent '{agent}', {error}") from error
            if self._state_size:
                buffers.observations[row, : self._state_size] = state
            if buffers.scripted[row] and buffers.kinds[row] == CHOSEN:
                context = {"agent": agent, "info": info, "env": copy.env.env, "rng": self._rngs[first]}
                self._force_opponent_action(row, group, observation, context)

    def _force_opponent_action(
        self, row: int, group: _AgentGroup, observation: Any, context: Mapping[str, Any]
    ) -> None:
        mask = self._buffers.masks[row, : group.codecs.mask_size] if group.codecs.mask_size else None
        group.mask_reader.forced[row] = self._opponent.act(group.codecs.actions, observation, mask, context)
        self._buffers.kinds[row] = FORCED

    def _state(self, copy: EnvCopy) -> Any:
        state = np.ravel(copy.env.env.state())
        if len(state) != self._state_size:
            raise ValueError(f"state() has {len(state)} numbers, and had {self._state_size} at the first reset")
        return state

    def _row(self, first: int, agent: Agent) -> int:
        if (slot := self._slots.get(str(agent))) is None:
            raise ValueError(f"the agent '{agent}' is not one of possible_agents")
        return first + slot[0]


class PettingZooAdapter(StageAdapter):
    takes_options = takes_env_genes = takes_variants = True

    def __init__(
        self, config: EnvConfig, agents: AgentsConfig, make: EnvFactory, sample: Any, index: int, scored_wrappers: int
    ) -> None:
        """`sample` is an env that `make` built, for inspection. `scored_wrappers` is as in WrapperChain."""
        self._make, self._chain = make, WrapperChain(config.wrappers, scored_wrappers, for_pettingzoo=True)
        self._detects_masks = config.action_mask == "auto"
        self._opponent = fixed_opponent(agents)
        _possible_agents(sample, config.id)
        env = self._chain.around(sample, RawAgentRewards().around)
        possible = _possible_agents(env, config.id)
        try:
            multi_agent_env = as_multi_agent_env(env)
            _, infos = multi_agent_env.reset(seed=0)
            # An agent that is not there yet, or whose turn it is not, may have no mask to show.
            info = {MASK_KEY: None} if any(MASK_KEY in (entry or {}) for entry in infos.values()) else {}
        except (Exception, SystemExit) as error:
            raise failure(f"env {index}", "reset", error) from error
        state_size = _state_size(multi_agent_env.env) if agents.central_critic else 0
        codecs_by_agent = {str(agent): _codecs(config, env, agent, info, state_size) for agent in possible}
        self.agent_spec = agent_spec_of(codecs_by_agent, agents)
        self.rows_per_instance = len(possible)
        self.time_limit = _time_limit(env)
        self._index = index

    def make_env(self, index: int = 0, stage: Stage | None = None) -> Any:
        env = self._make(index)
        return self._chain.around(on_stage(env, _stage_draws(env, stage)) if stage else env, lambda inner: inner)

    def build(self, index: int, stage: Stage | None, genes: EnvGeneValues) -> Built:
        env, raw_rewards = self._make(index, **genes), RawAgentRewards()
        draws = _stage_draws(env, stage) if stage else None
        multi_agent_env = as_multi_agent_env(self._chain.around(env, raw_rewards.around), draws)
        return Built(multi_agent_env, raw_rewards if self._chain.hides_rewards else None, draws)

    def open_batch(self, buffers: Buffers, rows: Rows, stage_envs: Sequence[StageEnv] = ()) -> PettingZooBatch:
        make = partial(StagedCopy, stage_envs) if stage_envs else partial(EnvCopy, self)
        return PettingZooBatch(make, self.agent_spec, self._detects_masks, self._opponent, buffers, rows)

    def check_stage(self, stage: Stage) -> int | None:
        if stage.options and not self.takes_options:
            raise StageError("this kind of env takes no reset options")
        limits = [
            self._probe(stage.at_bound(end)) for end in ((0, 1) if stage.has_ranges else (0,)) if stage.parameters
        ]
        return max(filter(None, limits), default=self.time_limit)

    def _probe(self, stage: Stage) -> int | None:
        """Reset an env on the stage, refuse parameters that change its agents or spaces, and return its time limit."""
        with closing_env(self.build(self._index, stage, {}).env) as multi_agent_env:
            before = _spaces(multi_agent_env.env)
            try:
                multi_agent_env.reset(seed=0)
            except (Exception, SystemExit) as error:
                raise failure(f"env {self._index}", "reset", error) from error
            for old, new in zip_longest(before, _spaces(multi_agent_env.env)):
                if old != new:
                    raise StageError(f"it changes an agent or its spaces from {old} to {new}")
            return _time_limit(multi_agent_env.env)


def _spaces(env: Any) -> list[tuple[Any, ...]]:
    return [(agent, env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents]


def _time_limit(env: Any) -> int | None:
    cycles = getattr(getattr(env, "unwrapped", env), "max_cycles", None)
    if type(cycles) is not int or cycles < 1:
        return None
    return cycles * len(env.possible_agents) if is_turn_based(env) else cycles


def _stage_draws(env: Any, stage: Stage) -> StageDraws:
    return StageDraws(list(pettingzoo_layers(env))[::-1], stage)


def _possible_agents(env: Any, env_id: str) -> list[Any]:
    possible = getattr(env, "possible_agents", None)
    if not isinstance(possible, Sequence) or not possible:
        raise ConfigError(f"'{env_id}' has no fixed list of possible_agents, and each agent needs a place of its own")
    if len(possible) > _MAX_AGENTS:
        raise ConfigError(f"'{env_id}' has {len(possible):,} possible_agents, and the most is {_MAX_AGENTS:,}")
    if len(set(map(str, possible))) < len(possible):
        raise ConfigError(f"'{env_id}' has the same name twice in possible_agents")
    return list(possible)


def _codecs(config: EnvConfig, env: Any, agent: Any, info: dict[str, Any], state_size: int) -> Codecs:
    try:
        spaces = env.observation_space(agent), env.action_space(agent)
    except Exception as error:
        raise ConfigError(f"'{config.id}' gives no spaces for agent '{agent}': {cause_of(error)}") from error
    try:
        return find_codecs(config, *spaces, info, has_method=False, state_size=state_size)
    except ConfigError as error:
        raise ConfigError(f"for agent '{agent}', {error}") from error


def _state_size(env: Any) -> int:
    try:
        size = np.asarray(env.state(), np.float32).size
    except Exception as error:
        raise ConfigError(f"agents.central_critic needs a state() that gives an array ({cause_of(error)})") from error
    if not 0 < size <= _MAX_STATE_SIZE:
        raise ConfigError(f"agents.central_critic reads up to {_MAX_STATE_SIZE:,} numbers, and state() has {size:,}")
    return size
