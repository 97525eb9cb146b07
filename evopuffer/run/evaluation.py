"""Plays members on one process's evaluation envs: for their fitness, a target, the pick or the score."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.envs.vec_env import IndexMap, VecEnv
from evopuffer.multiagent.matches import MatchRunner
from evopuffer.networks.member import Member
from evopuffer.ppo.evaluate import EvaluationResult, Evaluator
from evopuffer.ppo.policy import BatchedPolicy
from evopuffer.run.budget import EpisodeQuota
from evopuffer.run.training import Training
from evopuffer.seeding import Stream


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
    info: Mapping[str, Sequence[float]]
    """Each episode's value under every logged name."""
    variant_scores: Sequence[tuple[int, float]] = ()
    """The variant and the gate's score of each training episode that was a variant of the curriculum's stage."""

    @classmethod
    def of(cls, trained: list[float], unread: list[float], evaluated: EvaluationResult) -> "Measurement":
        """Join the scores of training episodes, and those that the gate has not read, with evaluation episodes."""
        scores = trained + evaluated.returns, unread + evaluated.gate_scores
        counts = len(evaluated.returns), evaluated.steps, evaluated.capped
        lengths = evaluated.longest_ended, evaluated.longest_capped
        return cls(*scores, *counts, evaluated.group_returns, *lengths, evaluated.info)


def measure_members(
    config: Config, training: Training, members: Sequence[Member], quota: EpisodeQuota, longest: int
) -> dict[int, Measurement]:
    """Return the training episodes of each member of a snapshot, topped up or replaced by evaluation episodes."""
    if not members:
        return {}
    vec_env, episodes = training.vec_env, training.collector.episodes
    only_evaluates = config.fitness.source == "evaluation"
    greedy = only_evaluates and not config.agents.mixed_play
    trained = {
        p: [] if only_evaluates else episodes.for_fitness.sample(episodes.envs[p], longest)
        for p, member in enumerate(members)
        if not member.diverged
    }
    missing = {p: max(quota.episodes - len(scores), 0) for p, scores in trained.items()}
    # A top-up is sampled, like the training episodes that it stands beside.
    evaluator = _evaluator(config, vec_env, training.policies, vec_env.validation if only_evaluates else vec_env.top_up)
    results = {member.number: Measurement.of([], [], EvaluationResult()) for member in members}
    for p, evaluated in evaluator.evaluate(missing, quota.cap, training.rng(Stream.TOP_UP), greedy).items():
        unread = episodes.for_gate.take_unread(episodes.envs[p]) if trained[p] else []
        # Whole training episodes say more alone than beside episodes that the clock cut off.
        is_left_out = evaluated.is_cut_by_clock and trained[p]
        evaluated = (
            EvaluationResult(steps=evaluated.steps) if is_left_out else _with_scores_only(vec_env, evaluated, quota)
        )
        if not only_evaluates:
            for recent, joined in ((episodes.by_group, evaluated.groups), (episodes.by_info_key, evaluated.info)):
                for name, kept in recent.items():
                    joined[name] = kept.sample(episodes.envs[p], longest) + joined.get(name, [])
        measurement = Measurement.of(trained[p], unread, evaluated)
        results[members[p].number] = measurement._replace(variant_scores=episodes.variants.latest(episodes.envs[p]))
    return results


def play(
    config: Config,
    training: Training,
    members: Sequence[Member],
    quota: EpisodeQuota,
    rng: np.random.Generator,
    envs: IndexMap,
    greedy: bool | None = None,
) -> dict[int, EvaluationResult]:
    """Play any members on the evaluation or the validation envs. By default they are greedy, except in mixed play."""
    greedy = not config.agents.mixed_play if greedy is None else greedy
    evaluator = _evaluator(config, training.vec_env, training.engine.policies(members), envs)
    episodes = dict.fromkeys(range(len(members)), quota.episodes)
    results = evaluator.evaluate(episodes, quota.cap, rng, greedy)
    return {members[p].number: result for p, result in results.items()}


def _with_scores_only(vec_env: VecEnv, result: EvaluationResult, quota: EpisodeQuota) -> EvaluationResult:
    """Drop the episodes that the clock cut off before they gave `fitness.info_key`. Any other lack is an error."""
    if any(map(math.isnan, result.returns)) and not result.is_cut_by_clock:
        remedy = "see fitness.max_episode_steps, or raise train.total_steps"
        raise vec_env.scorings[0].missing(f"was cut off after {quota.cap} steps; {remedy}")
    return scored_only(result)


def _evaluator(
    config: Config, vec_env: VecEnv, policies: Mapping[str, BatchedPolicy], index_map: IndexMap
) -> Evaluator:
    kind = MatchRunner if vec_env.agent_spec.is_multi_agent else Evaluator
    return kind(policies, vec_env, index_map, config.agents.reduce)


def scored_only(result: EvaluationResult) -> EvaluationResult:
    """Drop the episodes that were cut off before they gave `fitness.info_key`."""
    kept = [i for i, score in enumerate(result.returns) if not math.isnan(score)]
    returns, gate_scores = ([scores[i] for i in kept] for scores in (result.returns, result.gate_scores))
    return replace(result, returns=returns, gate_scores=gate_scores)
