"""Measures every member's fitness, from the episodes of all processes. They all have to make the same calls."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from evopuffer.callbacks import Episode
from evopuffer.config.schema import Config
from evopuffer.networks.member import Member
from evopuffer.pbt.fitness import Fitness
from evopuffer.run.budget import Budget
from evopuffer.run.cluster import Cluster
from evopuffer.run.distributed import exchange_by_member
from evopuffer.run.evaluation import Measurement, measure_members
from evopuffer.run.final_evaluation import TIME_FRACTION
from evopuffer.run.league import League
from evopuffer.run.training import Training


class Measurements(NamedTuple):
    """What a generation has shown of each member."""

    fitness: dict[int, Fitness]
    episodes: dict[int, Measurement]
    training_means: dict[int, dict[str, float]]
    """Means over the generation's training episodes and updates, under their logged names."""
    is_stale: bool
    """Whether some of the fitness comes from episodes that ended before this generation."""
    lengths: list[tuple[int, int]]
    """Each pair is the length of a longest episode that ended, and of one that was cut off or is still going."""

    @property
    def outdated(self) -> set[int]:
        """The members whose fitness is from earlier generations' episodes alone."""
        return {
            number
            for number, measured in self.episodes.items()
            if measured.scores
            and not measured.evaluation_episodes
            and math.isnan(self.training_means[number]["episode_length"])
        }

    @property
    def evaluation_steps(self) -> int:
        return sum(measurement.evaluation_steps for measurement in self.episodes.values())


class _TrainingSummary(NamedTuple):
    """What a process has seen of its training episodes in one generation."""

    longest_ended: int = 0
    longest_unfinished: int = 0
    has_reward: bool = False
    first_scores: Sequence[float] = ()


class FitnessMeter:
    def __init__(
        self, config: Config, cluster: Cluster, budget: Budget, training: Training, league: League | None
    ) -> None:
        self._config, self._cluster, self._budget, self._training = config, cluster, budget, training
        self._state, self._clock = budget.run_state, training.vec_env.clock
        self._rated_league = league if config.agents.is_rated else None
        self._earlier_restarts = self._state.worker_restarts

    def ended_episodes(self) -> list[Episode]:
        """Return the training episodes that ended in the latest rollout."""
        own = {member.number: self._ended_episodes(position) for position, member in enumerate(self._training.members)}
        ended = exchange_by_member(self._cluster, own)
        return [Episode(number, *fields) for number, episodes in ended.items() for fields in episodes]

    def lacks_episodes(self) -> bool:
        """Return whether some env has not ended an episode in this generation, and may yet.

        An older episode says nothing of what its member has learned since.
        """
        if self._config.fitness.source != "training":
            return False
        return any(self._cluster.exchange(any(map(self._awaits_episodes, range(len(self._training.members))))))

    def measure(self, everyone: Sequence[Member], own_members: Sequence[Member]) -> Measurements:
        """Score the training episodes, and play evaluation episodes or matches where those do not do."""
        state, budget, config = self._state, self._budget, self._config
        assert state.unfinished is not None
        is_stale = self.lacks_episodes()
        lengths = self._note_training_episodes()
        steps = state.steps - sum(state.unfinished.idle_steps.values())
        self._clock.begin("measuring fitness", steps, budget.evaluation_deadline(self._clock.seconds, TIME_FRACTION))
        if self._rated_league:
            fitness, episodes = self._rated_league.rate(everyone, own_members, budget.fitness_quota)
        else:
            own = measure_members(config, self._training, own_members, budget.fitness_quota, budget.episode_cap)
            episodes = {n: Measurement(*fields) for n, fields in exchange_by_member(self._cluster, own).items()}
            least_variance = state.least_variance(config.fitness.info_key)
            fitness = {number: Fitness.of(measured.scores, least_variance) for number, measured in episodes.items()}
        lengths += [(measured.longest_ended, measured.longest_capped) for measured in episodes.values()]
        means = {member.number: self._training_means(position) for position, member in enumerate(own_members)}
        return Measurements(fitness, episodes, exchange_by_member(self._cluster, means), is_stale, lengths)

    def close_generation(self, measurements: Measurements) -> None:
        """Enter the generation in the run's counts. One whose measuring a signal has cut short stays open."""
        state = self._state
        assert state.unfinished is not None
        self._note_lengths(measurements.lengths)
        state.seconds = max(self._cluster.exchange(self._clock.seconds))
        state.worker_restarts = self._earlier_restarts + sum(self._cluster.exchange(self._training.vec_env.restarts))
        state.evaluated_steps += measurements.evaluation_steps
        # Padding is refunded to the budget only now, so that the moment of a checkpoint changes no schedule.
        state.trained_steps -= sum(state.unfinished.idle_steps.values())
        state.generation += 1
        state.unfinished = None

    def _ended_episodes(self, position: int) -> list[tuple[float, int, dict[str, float]]]:
        episodes, sign = self._training.collector.episodes, self._config.fitness.sign
        envs = episodes.envs[position]
        info = {key: recent.just_ended(envs) for key, recent in episodes.by_info_key.items()}
        return [
            (sign * score, length, {key: pairs[i][0] for key, pairs in info.items() if not math.isnan(pairs[i][0])})
            for i, (score, length) in enumerate(episodes.for_fitness.just_ended(envs))
        ]

    def _awaits_episodes(self, position: int) -> bool:
        episodes = self._training.collector.episodes
        recent, envs = episodes.for_fitness, episodes.envs[position]
        is_hopeless = self._training.has_diverged(position) or recent.has_overlong(envs, self._budget.episode_cap)
        return not (is_hopeless or recent.all_have_ended(envs))

    def _training_means(self, position: int) -> dict[str, float]:
        episodes = self._training.collector.episodes
        length = episodes.for_fitness.mean_length(episodes.envs[position])
        return {"episode_length": length, **self._training.update_means(position)}

    def _note_training_episodes(self) -> list[tuple[int, int]]:
        """Record what the training episodes say of the env, since evaluation is planned by that. Return the lengths."""
        state, own = self._state, _TrainingSummary()
        if self._training.members:
            recent = self._training.collector.episodes.for_fitness
            first = recent.first_scores[~np.isnan(recent.first_scores)].tolist() if state.generation == 0 else []
            own = _TrainingSummary(recent.longest_ended, recent.longest_unfinished, self._training.has_reward, first)
        summaries = [_TrainingSummary(*fields) for fields in self._cluster.exchange(own)]
        state.has_seen_reward |= any(summary.has_reward for summary in summaries)
        first_scores = [score for summary in summaries for score in summary.first_scores]
        if len(first_scores) > 1:
            state.first_episodes = astuple(Fitness.of(first_scores))
        lengths = [(summary.longest_ended, summary.longest_unfinished) for summary in summaries]
        self._note_lengths(lengths)
        return lengths

    def _note_lengths(self, lengths: Sequence[tuple[int, int]]) -> None:
        state, (ended, unfinished) = self._state, map(max, zip(*lengths, strict=True))
        state.recent_episode = max(ended, unfinished) if ended else 0
        if ended or state.longest_episode:
            state.longest_episode = max(state.longest_episode, ended, unfinished)
