"""Plays a policy one step at a time on its own env, to show or record episodes, or to compare it with a baseline."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evopuffer import seeding
from evopuffer.config.schema import Config
from evopuffer.envs.adapters.masks import read_mask
from evopuffer.envs.buffers import reported_value
from evopuffer.envs.episodes import evaluation_scorings
from evopuffer.envs.failures import cause_of, scalar_reward
from evopuffer.envs.rules import Rule
from evopuffer.envs.spaces.actions import MASK_METHOD, forced_action
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.envs.wrappers.chain import RawRewards, layer_of
from evopuffer.errors import EnvError, EvopufferError
from evopuffer.networks.policy import Policy
from evopuffer.ppo.evaluate import EvaluationResult
from evopuffer.run.budget import episode_cap
from evopuffer.seeding import Stream


@dataclass
class RecordedEpisode:
    """An episode as the policy saw it, through the wrappers. It has one more observation than it has steps."""

    seed: int
    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminations: list[bool] = field(default_factory=list)
    truncations: list[bool] = field(default_factory=list)
    raw_return: float = 0.0
    is_capped: bool = False
    info: dict[str, float] = field(default_factory=dict)


class EpisodeRunner:
    def __init__(
        self,
        policy: Policy,
        agent_spec: AgentSpec,
        config: Config,
        env: Any,
        greedy: bool,
        show: Callable[[Any], None] = lambda _: None,
    ) -> None:
        """`show` is called with the env after the first reset, and after every step."""
        self.policy, self.agent_spec, self.env = policy, agent_spec, env
        self.greedy = greedy
        self.show = show
        self.cap = episode_cap(config, getattr(getattr(env, "spec", None), "max_episode_steps", None))
        self.logged = evaluation_scorings(config)[1:]

    def episode(self, seed: int, keeps_steps: bool, baseline: Rule | None = None) -> RecordedEpisode:
        """Play a whole episode. If a wrapper ends an episode at each lost life, play through all the lives."""
        env = self.env
        observation, info = env.reset(seed=seed)
        raw_rewards = layer_of(env, RawRewards)
        has_mask_method = self.agent_spec.first_codecs.mask_origin == "method"
        trajectory = RecordedEpisode(seed, [copy.deepcopy(observation)])
        self.policy.reset(seed)
        self.show(env)
        rng = seeding.env_generator(seed, seeding.EnvStream.OPPONENT)
        info_values = [np.array(np.nan)] * len(self.logged)
        for step in range(1, self.cap + 1):
            mask = env.get_wrapper_attr(MASK_METHOD)() if has_mask_method else None
            if baseline:
                action = self._baseline_action(baseline, observation, mask, {"info": info, "env": env, "rng": rng})
            else:
                action = self.policy.act(observation, mask, self.greedy, info=info)
            observation, reward, terminated, truncated, info = env.step(action)
            for i, scoring in enumerate(self.logged):
                value = np.array(reported_value(info, str(scoring.info_key)))
                info_values[i] = scoring.accumulate(info_values[i], value)
            trajectory.raw_return += raw_rewards.take() if raw_rewards else scalar_reward(reward)
            next_obs = copy.deepcopy(observation) if keeps_steps else None
            is_over = terminated or truncated
            self.show(env)
            if is_over and raw_rewards:
                resets = raw_rewards.resets
                observation, info = env.reset()
                is_over, next_obs = (
                    (True, next_obs) if raw_rewards.resets > resets else (False, copy.deepcopy(observation))
                )
                self.policy.reset()
            trajectory.is_capped = step == self.cap and not is_over
            if keeps_steps:
                trajectory.observations.append(next_obs)
                trajectory.actions.append(action)
                trajectory.rewards.append(scalar_reward(reward))
                trajectory.terminations.append(bool(terminated and is_over))
                trajectory.truncations.append(bool(truncated and is_over) or trajectory.is_capped)
            if is_over:
                break
        trajectory.info = {str(scoring.info_key): float(info_values[i]) for i, scoring in enumerate(self.logged)}
        return trajectory

    def _baseline_action(self, baseline: Rule, observation: Any, mask: Any, context: dict[str, Any]) -> Any:
        codecs, info = self.agent_spec.first_codecs, context["info"]
        if (forced := forced_action(info)) is not None:
            return forced
        legal = read_mask(codecs, observation, info, lambda: mask) if codecs.mask_size else None
        return baseline.act(codecs.actions, observation, legal, context)

    def multi_agent_episode(self, seed: int, own_team: int, opponent: Rule) -> None:
        # The import is lazy, because it loads PettingZoo.
        from evopuffer.envs.adapters.turns import as_multi_agent_env

        env = as_multi_agent_env(self.env)
        rng = seeding.env_generator(seed, seeding.EnvStream.OPPONENT)
        agent_spec = self.agent_spec
        rivals = {agent for agent, team in zip(agent_spec.agents, agent_spec.teams, strict=False) if team != own_team}
        observations, infos = env.reset(seed)
        self.policy.reset(seed)
        self.show(env.env)
        for _ in range(self.cap):
            own_observations = {agent: obs for agent, obs in observations.items() if str(agent) not in rivals}
            actions = self.policy.act(own_observations, deterministic=self.greedy, info=infos)
            for agent in (agent for agent in observations if agent not in own_observations):
                codecs = agent_spec.codecs[agent_spec.agents[str(agent)]]
                info = infos.get(agent) or {}
                mask = read_mask(codecs, observations[agent], info, list) if codecs.mask_size else None
                arguments = {"agent": agent, "info": info, "env": env.env, "rng": rng}
                actions[agent] = opponent.act(codecs.actions, observations[agent], mask, arguments)
            observations, infos, _, terminated, truncated, is_over = env.step(actions)
            self.policy.reset(agents=[*terminated, *truncated])
            self.show(env.env)
            if is_over:
                return


def episode_seeds(seed: int, episodes: int) -> list[int]:
    return seeding.env_seeds(seeding.generator(seed, Stream.RECORD), episodes).tolist()


def score(
    policy: Policy,
    agent_spec: AgentSpec,
    config: Config,
    seeds: Sequence[int],
    greedy: bool,
    baseline: Rule | None = None,
) -> EvaluationResult:
    """Play an episode from each seed with the policy, or with a baseline in its place."""
    with closing(policy.make_env()) as env, as_env_error("played"):
        runner = EpisodeRunner(policy, agent_spec, config, env, greedy)
        return result_of([runner.episode(seed, False, baseline) for seed in seeds])


def result_of(episodes: Sequence[RecordedEpisode]) -> EvaluationResult:
    info = {key: [episode.info[key] for episode in episodes] for key in episodes[0].info}
    capped = sum(episode.is_capped for episode in episodes)
    return EvaluationResult([episode.raw_return for episode in episodes], capped=capped, info=info)


@contextmanager
def as_env_error(verb: str = "recorded") -> Iterator[None]:
    try:
        yield
    except EvopufferError:
        raise
    except Exception as error:
        raise EnvError(f"an episode could not be {verb}: {cause_of(error)}") from error
