"""Episode statistics: how an episode is scored, and the scores of each env's latest training episodes."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.schema import Config
from evopuffer.envs.buffers import DROPPED, IDLE, Buffers, Rows
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.errors import EnvError
from evopuffer.jit import kernel

Scores = NDArray[np.float64]

RETURN = "return"
"""The name under which the return is logged, where the fitness is an entry of `info`."""

Reduction = Literal["sum", "mean", "min", "max"]

_MOST_VARIANT_EPISODES = 1024


@dataclass(frozen=True)
class Scoring:
    """How an episode is scored: by its raw return, or by the last value or the sum of the values of an `info` key."""

    info_key: str | None = None
    takes_last: bool = False
    column: int = 0
    """The key's column in `Buffers.info_values`."""
    setting: str = "fitness.info_key"
    if_cut_off: float = math.nan
    """An episode gets this score if it is cut off before `info` has given a value."""
    sign: int = 1
    """A cost's is -1, so that a higher score is always better."""
    is_logged: bool = False
    """Whether the score is reported under its name, and is not the fitness or the gate's."""
    is_required: bool = True
    """Whether an episode that ends without it is an error."""

    @property
    def name(self) -> str:
        return self.info_key or RETURN

    def values(self, raw_rewards: NDArray[np.float64], info_values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return what each step contributes to its episode's score."""
        return self.sign * info_values[..., self.column] if self.info_key else raw_rewards

    @property
    def keeps_last_value(self) -> bool:
        return self.takes_last and self.info_key is not None

    def accumulate(self, scores: NDArray[np.float64], values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the scores after one more step. In both arrays, NaN means that there is no value."""
        return np.where(np.isnan(values), scores, values if self.keeps_last_value else np.nan_to_num(scores) + values)

    def missing(self, episode: str) -> EnvError:
        return EnvError(f"{self.description}, but no step's info had it in an episode that {episode}")

    @property
    def description(self) -> str:
        return f"{self.setting} {'has' if self.is_logged else 'is'} '{self.info_key}'"


def scorings_of(config: Config) -> list[Scoring]:
    """Return the run's scorings: that of the fitness, that of the gate if it has its own, and the logged ones."""
    fitness, gate_key = config.fitness, config.curriculum.info_key
    scorings = [Scoring(fitness.info_key, fitness.info_reduce == "last", sign=fitness.sign)]
    scorings += [Scoring(gate_key, True, setting="curriculum.info_key", if_cut_off=0.0)] if gate_key else []
    logged = _logged_scorings(config)
    if fitness.info_key:
        logged.setdefault(RETURN, Scoring(is_logged=True))
    return _with_columns([*scorings, *logged.values()])


def evaluation_scorings(config: Config) -> list[Scoring]:
    """Return the scorings of a saved policy: its return, and every `info` key that the run selected on or logged."""
    by_key = {key: replace(scoring, is_required=False) for key, scoring in _logged_scorings(config).items()}
    if key := config.fitness.info_key:
        selected_on = {key: Scoring(key, config.fitness.info_reduce == "last", is_logged=True, is_required=False)}
        # It comes first, and keeps its own reduction even if it is logged too.
        by_key = selected_on | by_key | selected_on
    return _with_columns([Scoring(), *by_key.values()])


def gate_position(scorings: Sequence[Scoring]) -> int:
    return sum(not scoring.is_logged for scoring in scorings) - 1


def known_means(values: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Return each key's mean over the episodes that had it, or NaN if none did."""
    known = {key: [value for value in by_episode if not math.isnan(value)] for key, by_episode in values.items()}
    return {key: fmean(by_episode) if by_episode else math.nan for key, by_episode in known.items()}


def _logged_scorings(config: Config) -> dict[str, Scoring]:
    """A constraint's entry is logged too, under its own reduction."""
    logged = {
        key: Scoring(key, True, setting="log.info_keys", is_logged=True, is_required=False)
        for key in config.log.info_keys
    }
    return logged | {
        key: Scoring(key, constraint.reduce == "last", setting="constraints", is_logged=True)
        for key, constraint in config.constraints.items()
    }


def _with_columns(scorings: Sequence[Scoring]) -> list[Scoring]:
    columns = itertools.count()
    return [replace(scoring, column=next(columns)) if scoring.info_key else scoring for scoring in scorings]


class RecentEpisodes:
    def __init__(self, rows: int, capacity: int, scoring: Scoring) -> None:
        self.scoring = scoring
        # Each row has a ring buffer of scores, counts of its finished episodes, and the totals of its current episode.
        self._scores = np.zeros((rows, capacity))
        self._counts = np.zeros(rows, np.int64)
        self._counts_before = np.zeros(rows, np.int64)
        self._counts_read = np.zeros(rows, np.int64)
        self._score_so_far = np.full(rows, np.nan)
        self._length_so_far = np.zeros(rows, np.int64)
        self._ended_steps = np.zeros(rows, np.int64)
        self.first_scores = np.full(rows, np.nan)
        """The score of each row's first episode, once that has ended."""
        self.longest_ended = 0
        """The length of the longest episode that has ended in this generation."""

    def add(self, values: NDArray[np.float64], ended: NDArray[np.bool_], kinds: NDArray[np.uint8]) -> None:
        state = self._scores, self._counts, self._score_so_far, self._length_so_far, self._ended_steps
        self.finished = np.full((2, *values.shape), np.nan)
        """The score and the length of each episode that ended in this rollout, at its last step."""
        _record_steps(values, ended, kinds, self.scoring.keeps_last_value, *state, self.finished)
        if self.scoring.is_required and np.isnan(self._scores).any():
            raise self.scoring.missing("ended")
        scores, lengths = self.finished
        self.longest_ended = int(np.fmax.reduce(lengths, axis=None, initial=self.longest_ended))
        if len(rows := np.flatnonzero(np.isnan(self.first_scores))):
            self.first_scores[rows] = scores[np.argmax(lengths[:, rows] > 0, axis=0), rows]

    @property
    def longest_unfinished(self) -> int:
        return int(self._length_so_far.max())

    @property
    def has_ended_episodes(self) -> bool:
        return bool(self._counts.any())

    @property
    def has_no_values(self) -> bool:
        """Whether neither an episode that has ended nor a running one has had a value."""
        return bool(np.isnan(self.first_scores).all() and np.isnan(self._score_so_far).all())

    def mean_length(self, rows: Rows) -> float:
        """Return the mean length of the episodes that have ended in this generation, or NaN if none has."""
        count = (self._counts[rows] - self._counts_before[rows]).sum()
        return float(self._ended_steps[rows].sum() / count) if count else math.nan

    def just_ended(self, rows: Rows) -> list[tuple[float, int]]:
        """Return the score and length of each episode that ended in the last `add`, earliest first."""
        scores, lengths = self.finished[:, :, rows].reshape(2, -1)
        has_ended = lengths > 0
        return list(zip(scores[has_ended].tolist(), lengths[has_ended].astype(int).tolist(), strict=True))

    def forget(self, rows: Rows) -> None:
        self._counts[rows] = self._counts_before[rows] = self._counts_read[rows] = self._length_so_far[rows] = 0
        self._score_so_far[rows], self._ended_steps[rows] = np.nan, 0

    def drop_unfinished(self, is_dropped: NDArray[np.bool_]) -> None:
        self._score_so_far[is_dropped], self._length_so_far[is_dropped] = np.nan, 0

    def begin_generation(self) -> None:
        self._counts_before[:] = self._counts
        self._ended_steps[:] = self.longest_ended = 0

    def sample(self, rows: Rows, longest: int) -> list[float]:
        """Return equally many recent scores per row: as many as every row finished this generation, or else one.

        Taking every finished episode would favour short ones, which end more often and sooner. The result is empty
        if a running episode is longer than `longest`, or if a row has ended none since it was reset.
        """
        if self.has_overlong(rows, longest):
            return []
        fresh = self._counts[rows] - self._counts_before[rows]
        return self._latest(rows, min(self._counts[rows].min(), max(fresh.min(), 1)))

    def take_unread(self, rows: Rows) -> list[float]:
        """Return equally many unread scores per row. There are none until every row has finished another episode."""
        if count := (self._counts[rows] - self._counts_read[rows]).min():
            self._counts_read[rows] = self._counts[rows]
        return self._latest(rows, count)

    def all_have_ended(self, rows: Rows) -> bool:
        """Return whether every row has ended an episode in this generation."""
        return bool((self._counts[rows] > self._counts_before[rows]).all())

    def has_overlong(self, rows: Rows, longest: int) -> bool:
        return bool(self._length_so_far[rows].max() > longest)

    def _latest(self, rows: Rows, count: int) -> list[float]:
        capacity = self._scores.shape[1]
        ages = np.arange(1, min(count, capacity) + 1)
        return self._scores[rows[:, None], (self._counts[rows, None] - ages) % capacity].ravel().tolist()


class VariantEpisodes:
    """The scores of this generation's reviews of earlier stages, or of its episodes at the ends of ranges."""

    def __init__(self, envs: int, scoring: Scoring) -> None:
        self._episodes = RecentEpisodes(envs, 1, scoring)
        self.is_outdated = np.zeros(envs, np.bool_)
        """Whether each env's episode began before the ranges last moved. Such an episode is not counted."""
        self.begin_generation()

    def begin_generation(self) -> None:
        self._found = np.zeros((3, 0))

    def add(
        self, values: Scores, ended: NDArray[np.bool_], kinds: NDArray[np.uint8], variants: NDArray[np.int16]
    ) -> None:
        self._episodes.add(values, ended, kinds)
        scores, lengths = self._episodes.finished
        has_ended = lengths > 0
        is_counted = has_ended & (variants > 0) & (has_ended.cumsum(axis=0) > self.is_outdated)
        self.is_outdated &= ~has_ended.any(axis=0)
        self._found = np.hstack([self._found, [is_counted.nonzero()[1], variants[is_counted], scores[is_counted]]])

    def forget(self, rows: Rows) -> None:
        self._episodes.forget(rows)
        self.is_outdated[rows] = False

    def latest(self, rows: Rows) -> list[tuple[int, float]]:
        """Return the variant and the score of the latest of these envs' episodes."""
        envs, variants, scores = self._found
        own = np.flatnonzero(np.isin(envs, rows))[-_MOST_VARIANT_EPISODES:]
        return list(zip(variants[own].astype(int).tolist(), scores[own].tolist(), strict=True))


class EpisodeStatistics:
    """Accumulates each agent's return and `info` values over its current episode.

    NaN means no value: the agent has neither acted nor received a reward, or `info` has not had the key.
    """

    def __init__(
        self, agent_spec: AgentSpec, scorings: Sequence[Scoring], reduction: Reduction, buffers: Buffers
    ) -> None:
        self._agent_count = agent_spec.size
        self._scorings, self._reduction = scorings, reduction
        self._buffers = buffers
        self._group_masks = [agent_spec.group_mask(group) for group in agent_spec.codecs]
        self._returns = np.full(buffers.shape.rows, np.nan)
        self._info_values = np.full((len(scorings), buffers.shape.rows), np.nan)

    def clear(self, rows: Rows) -> None:
        self._returns[rows] = self._info_values[:, rows] = np.nan

    def add(self, rows: Rows, acted: NDArray[np.bool_]) -> None:
        """Add the step that these rows have just taken."""
        _add_rewards(rows, acted, self._buffers.raw_rewards, self._returns)
        for position, scoring in enumerate(self._scorings):
            if scoring.info_key:
                info_values = self._info_values[position]
                values = scoring.values(self._buffers.raw_rewards[rows], self._buffers.info_values[rows])
                info_values[rows] = scoring.accumulate(info_values[rows], values)

    def team_returns(self, rows: Rows, team: NDArray[np.bool_] | bool) -> Scores:
        """Return the team's return in each env copy of `rows`. The mask `team` broadcasts to [copies, agents]."""
        return _reduced(self._returns[rows].reshape(-1, self._agent_count), team, self._reduction)

    def results(self, rows: Rows, team: NDArray[np.bool_] | bool = True) -> Scores:
        """Return [scorings + groups, copies]: the scores, then group returns. `info` values are means over agents."""
        scores = [
            _reduced(info_values[rows].reshape(-1, self._agent_count), team, "mean")
            if scoring.info_key
            else np.nan_to_num(self.team_returns(rows, team))
            for scoring, info_values in zip(self._scorings, self._info_values, strict=True)
        ]
        return np.array([*scores, *(self.team_returns(rows, group & team) for group in self._group_masks)])


class TrainingEpisodes:
    """The latest training episodes of each member, under each scoring and for each agent group."""

    def __init__(self, agent_spec: AgentSpec, scorings: Sequence[Scoring], rows: Rows, config: Config) -> None:
        self.envs = rows[:, :: agent_spec.size] // agent_spec.size
        """The numbers of each member's envs, as [members, envs]."""
        per_env = -(-config.fitness.episodes // config.env.num_envs)
        groups = agent_spec.codecs if agent_spec.is_multi_agent else {}
        by_scoring = [RecentEpisodes(self.envs.size, per_env, scoring) for scoring in scorings]
        self.for_fitness, self.for_gate = by_scoring[0], by_scoring[gate_position(scorings)]
        self.by_info_key = {recent.scoring.name: recent for recent in by_scoring if recent.scoring.is_logged}
        self.by_group = {group: RecentEpisodes(self.envs.size, per_env, Scoring()) for group in groups}
        self._all = [*by_scoring, *self.by_group.values()]
        self.variants = VariantEpisodes(self.envs.size, self.for_gate.scoring)
        self._has_stages = bool(config.curriculum.resolved_stages())

    def add(
        self,
        values: Iterable[Scores],
        ended: NDArray[np.bool_],
        kinds: NDArray[np.uint8],
        variants: NDArray[np.int16] | None = None,
    ) -> None:
        """Add a rollout. `values` has a [T, envs] array for each scoring, and then one for each group.

        An episode that is a variant of the curriculum's stage counts toward no fitness.
        """
        values = list(map(np.ascontiguousarray, values))
        if self._has_stages and variants is not None:
            self.variants.add(values[self._all.index(self.for_gate)], ended, kinds, variants)
            kinds = np.where(variants > 0, np.uint8(DROPPED), kinds)
        for episodes, step_values in zip(self._all, values, strict=True):
            episodes.add(step_values, ended, kinds)

    def begin_generation(self) -> None:
        for episodes in self._all:
            episodes.begin_generation()
        self.variants.begin_generation()

    def drop_unfinished(self, is_dropped: NDArray[np.bool_]) -> None:
        for episodes in self._all:
            episodes.drop_unfinished(is_dropped)

    def forget(self, position: int) -> None:
        for episodes in self._all:
            episodes.forget(self.envs[position])
        self.variants.forget(self.envs[position])


@kernel
def _add_rewards(rows: Rows, acted: NDArray[np.bool_], rewards: Scores, returns: Scores) -> None:
    for i, row in enumerate(rows):
        if math.isnan(returns[row]) and (acted[i] or rewards[row] != 0):
            returns[row] = 0.0
        returns[row] += rewards[row]


@kernel
def _record_steps(
    values: NDArray[np.float64],
    ended: NDArray[np.bool_],
    kinds: NDArray[np.uint8],
    keeps_last_value: bool,
    scores: NDArray[np.float64],
    counts: NDArray[np.int64],
    score_so_far: NDArray[np.float64],
    length_so_far: NDArray[np.int64],
    ended_steps: NDArray[np.int64],
    finished: NDArray[np.float64],
) -> None:
    for t in range(len(values)):
        for row in range(len(counts)):
            if kinds[t, row] == DROPPED:
                score_so_far[row], length_so_far[row] = math.nan, 0
            if kinds[t, row] >= IDLE:
                continue
            if not math.isnan(values[t, row]):
                overwrites = keeps_last_value or math.isnan(score_so_far[row])
                score_so_far[row] = values[t, row] + (0.0 if overwrites else score_so_far[row])
            length_so_far[row] += 1
            if ended[t, row]:
                scores[row, counts[row] % scores.shape[1]] = score_so_far[row]
                finished[0, t, row], finished[1, t, row] = score_so_far[row], length_so_far[row]
                counts[row] += 1
                ended_steps[row] += length_so_far[row]
                score_so_far[row], length_so_far[row] = math.nan, 0


def _reduced(scores: Scores, counted: NDArray[np.bool_] | bool, reduction: Reduction) -> Scores:
    scores = np.where(counted, scores, np.nan)
    if reduction in ("min", "max"):
        return (np.fmin if reduction == "min" else np.fmax).reduce(scores, axis=1)
    present = np.count_nonzero(~np.isnan(scores), axis=1)
    return np.where(present, np.nansum(scores, axis=1) / (np.maximum(present, 1) if reduction == "mean" else 1), np.nan)
