"""Measures the fitness of the members that one process holds, and plays any member on its evaluation envs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.envs.episodes import known_means
from evopuffer.envs.vec_env import IndexMap
from evopuffer.multiagent.matches import MatchRunner
from evopuffer.networks.member import Member
from evopuffer.ppo.collect import Collector
from evopuffer.ppo.evaluate import EvaluationResult, Evaluator
from evopuffer.ppo.policy import BatchedPolicy
from evopuffer.run.budget import EpisodeQuota
from evopuffer.run.training import Training
from evopuffer.seeding import Stream
from evopuffer.storage.state import RunState


class Measurement(NamedTuple):
    """A member's episodes in one generation. A diverged member has none."""

    scores: list[float]
    gate_scores: list[float]
    """The scores of those episodes that the curriculum's gate has not been given before."""
    evaluation_episodes: int
    evaluation_steps: int
    capped: int
    group_returns: Mapping[str, float]
    longest_ended: int
    longest_capped: int
    info: Mapping[str, float]

    @classmethod
    def of(cls, trained: list[float], unread: list[float], evaluated: EvaluationResult) -> "Measurement":
        """Join the scores of training episodes, and those that the gate has not read, with evaluation episodes."""
        scores = trained + evaluated.returns, unread + evaluated.gate_scores
        counts = len(evaluated.returns), evaluated.steps, evaluated.capped
        lengths = evaluated.longest_ended, evaluated.longest_capped
        return cls(*scores, *counts, evaluated.group_returns, *lengths, known_means(evaluated.info))


class TrainingSummary(NamedTuple):
    """What a process has seen of its training episodes in one generation."""

    longest_ended: int = 0
    longest_unfinished: int = 0
    has_reward: bool = False
    first_scores: Sequence[float] = ()


class RankTrainer:
    def __init__(self, config: Config, state: RunState, training: Training) -> None:
        self._config, self._state, self.training = config, state, training
        self.vec_env, self.rng = training.vec_env, training.rng

    @property
    def members(self) -> Sequence[Member]:
        return self.training.members

    @property
    def collector(self) -> Collector:
        return self.training.collector

    def ended_episodes(self) -> dict[int, list[tuple[float, int, dict[str, float]]]]:
        """Return the score, the length and the logged `info` of each episode that ended in the rollout, by member."""
        self.collector.read_back()
        episodes, sign, ended = self.collector.episodes, self._config.fitness.sign, {}
        for member, envs in zip(self.members, episodes.envs, strict=True):
            info = {key: recent.just_ended(envs) for key, recent in episodes.by_info_key.items()}
            ended[member.number] = [
                (sign * score, length, {key: pairs[i][0] for key, pairs in info.items() if not math.isnan(pairs[i][0])})
                for i, (score, length) in enumerate(episodes.for_fitness.just_ended(envs))
            ]
        return ended

    def training_means(self) -> dict[int, dict[str, float]]:
        """Return each member's episode length and explained variance in this generation, under their logged names."""
        episodes = self.collector.episodes
        return {
            member.number: {
                "episode_length": episodes.for_fitness.mean_length(episodes.envs[p]),
                "explained_variance": self.training.explained_variance(p),
            }
            for p, member in enumerate(self.members)
        }

    def training_summary(self) -> TrainingSummary:
        episodes = self.collector.episodes.for_fitness
        first = episodes.first_scores[~np.isnan(episodes.first_scores)] if self._state.generation == 0 else []
        return TrainingSummary(
            episodes.longest_ended, episodes.longest_unfinished, self.training.has_reward, list(first)
        )

    def awaits_episodes(self, longest: int) -> bool:
        """Return whether some member has no training episodes for its fitness, and may yet get them.

        A pooled member needs one from each of its envs, since an older episode says nothing of its present genes.
        """
        episodes, pools = self.collector.episodes.for_fitness, self._config.pools
        return any(
            not (self.training.has_diverged(p) or episodes.has_overlong(envs, longest))
            and not (episodes.all_have_ended(envs) if pools else episodes.sample(envs, longest))
            for p, envs in enumerate(self.collector.episodes.envs)
        )

    def measure(self, members: Sequence[Member], quota: EpisodeQuota, longest: int) -> dict[int, Measurement]:
        """Return the training episodes of each member of a snapshot, topped up or replaced by evaluation episodes."""
        episodes, greedy = self.collector.episodes, self._config.fitness.source == "evaluation"
        trained = {
            p: [] if greedy else episodes.for_fitness.sample(episodes.envs[p], longest, self._config.pools)
            for p, member in enumerate(members)
            if not member.diverged
        }
        missing = {p: max(quota.episodes - len(scores), 0) for p, scores in trained.items()}
        # A top-up is sampled, like the training episodes that it stands beside.
        evaluator = self._evaluator(self.training.policies, self.vec_env.evaluation if greedy else self.vec_env.top_up)
        results = {member.number: Measurement.of([], [], EvaluationResult()) for member in members}
        for p, evaluated in evaluator.evaluate(missing, quota.cap, self.rng(Stream.TOP_UP), greedy).items():
            unread = episodes.for_gate.take_unread(episodes.envs[p]) if trained[p] else []
            # Whole training episodes say more alone than beside episodes that the clock cut off.
            is_left_out = evaluated.is_cut_by_clock and trained[p]
            evaluated = (
                EvaluationResult(steps=evaluated.steps) if is_left_out else self._with_scores_only(evaluated, quota)
            )
            for recent, joined in ((episodes.by_group, evaluated.groups), (episodes.by_info_key, evaluated.info)):
                for name, kept in () if greedy else recent.items():
                    joined[name] = kept.sample(episodes.envs[p], longest, self._config.pools) + joined.get(name, [])
            results[members[p].number] = Measurement.of(trained[p], unread, evaluated)
        return results

    def evaluate(
        self, members: Sequence[Member], quota: EpisodeQuota, stream: Stream, wave: int = 0, greedy: bool = True
    ) -> dict[int, EvaluationResult]:
        """Play any members on the evaluation envs. Each `wave` of a stream has seeds of its own."""
        evaluator = self._evaluator(self.training.engine.policies(members), self.vec_env.evaluation)
        episodes = dict.fromkeys(range(len(members)), quota.episodes)
        results = evaluator.evaluate(episodes, quota.cap, self.rng(stream, wave), greedy)
        return {members[p].number: result for p, result in results.items()}

    def _with_scores_only(self, result: EvaluationResult, quota: EpisodeQuota) -> EvaluationResult:
        """Drop the episodes that the clock cut off before they gave `fitness.info_key`. Any other lack is an error."""
        if any(map(math.isnan, result.returns)) and not result.is_cut_by_clock:
            remedy = "see fitness.max_episode_steps, or raise train.total_steps"
            raise self.vec_env.scorings[0].missing(f"was cut off after {quota.cap} steps; {remedy}")
        return scored_only(result)

    def _evaluator(self, policies: Mapping[str, BatchedPolicy], index_map: IndexMap) -> Evaluator:
        kind = MatchRunner if self.vec_env.agent_spec.is_multi_agent else Evaluator
        return kind(policies, self.vec_env, index_map, self._config.agents.reduce)


def scored_only(result: EvaluationResult) -> EvaluationResult:
    """Drop the episodes that were cut off before they gave `fitness.info_key`."""
    kept = [i for i, score in enumerate(result.returns) if not math.isnan(score)]
    returns, gate_scores = ([scores[i] for i in kept] for scores in (result.returns, result.gate_scores))
    return replace(result, returns=returns, gate_scores=gate_scores)
