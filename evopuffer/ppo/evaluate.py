"""Evaluation: episodes that are played without learning, on seeds that all members share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer import seeding
from evopuffer.envs.buffers import IDLE, Flags, Rows
from evopuffer.envs.episodes import EpisodeStatistics, Reduction, gate_position
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.envs.vec_env import BufferGroup, IndexMap, VecEnv
from evopuffer.jit import kernel
from evopuffer.networks.spec import Floats
from evopuffer.ppo.policy import BatchedPolicy

FIXED_OPPONENT = -1
"""In place of a member's position, this stands for `agents.yardstick` or for random play."""


class Matchup(NamedTuple):
    """Who plays one episode. The players are positions in the batched policy."""

    player: int
    team: int = 0
    opponent: int = FIXED_OPPONENT
    """The player of every other team, if the env has several."""


@dataclass
class EvaluationResult:
    returns: list[float] = field(default_factory=list)
    """The episodes' returns, or their scores by `fitness.info_key`. One that was cut off without a score is NaN."""
    gate_scores: list[float] = field(default_factory=list)
    """The scores of the same episodes for the curriculum's gate."""
    steps: int = 0
    capped: int = 0
    """How many episodes the step cap ended before the env did."""
    longest_ended: int = 0
    longest_capped: int = 0
    is_cut_by_clock: bool = False
    """Whether a deadline or a signal ended the evaluation before all of its episodes were over."""
    groups: dict[str, list[float]] = field(default_factory=dict)
    """With several agents, each group's return in the episodes in which the member played that group."""
    margins: list[float] = field(default_factory=list)
    """In competition, the member's return less the mean of the other teams' returns."""
    info: dict[str, list[float]] = field(default_factory=dict)
    """Each episode's value of every logged `info` key, or NaN if it had none."""

    def __sub__(self, other: "EvaluationResult") -> "EvaluationResult":
        """Return the differences from a result on the same seeds: in steps, and in each episode's return and `info`."""
        info = {key: np.subtract(values, other.info[key]).tolist() for key, values in self.info.items()}
        returns = np.subtract(self.returns, other.returns).tolist()
        return EvaluationResult(returns, steps=self.steps - other.steps, info=info)

    @property
    def group_returns(self) -> dict[str, float]:
        return {group: fmean(returns) for group, returns in self.groups.items() if returns}

    @property
    def outcomes(self) -> dict[str, int]:
        signs = np.sign(np.round(self.margins, 9)).tolist()
        return {"wins": signs.count(1), "draws": signs.count(0), "losses": signs.count(-1)} if signs else {}


class Evaluator:
    """Plays episodes in rounds. An env plays one episode to its end in each round, so short ones are not favoured.

    The methods at the end are those that multiagent/matches.py overrides for envs with several agents.
    """

    def __init__(
        self, policies: Mapping[str, BatchedPolicy], vec_env: VecEnv, index_map: IndexMap, reduction: Reduction
    ) -> None:
        self._vec_env, self._buffers, self._agent_spec = vec_env, vec_env.buffers, vec_env.agent_spec
        self._statistics = EpisodeStatistics(self._agent_spec, vec_env.scorings, reduction, self._buffers)
        self._teams = np.array(self._agent_spec.teams or [0] * self._agent_spec.size)
        self._lengths = np.zeros(self._buffers.shape.rows, np.int64)
        self._ended = np.zeros_like(self._buffers.active)
        self._index_map = index_map
        self._load(policies)

    def evaluate(
        self, episodes: Mapping[int, int], cap: int, rng: np.random.Generator, greedy: bool
    ) -> dict[int, EvaluationResult]:
        """Play `episodes[p]` episodes with the member at position p, on each team in turn."""
        teams = self._agent_spec.team_count
        matchups = {p: [Matchup(p, episode % teams) for episode in range(count)] for p, count in episodes.items()}
        return self.play(matchups, cap, rng, greedy)

    def play(
        self, matchups: Mapping[int, Sequence[Matchup]], cap: int, rng: np.random.Generator, greedy: bool
    ) -> dict[int, EvaluationResult]:
        """Play `matchups[p]` on the envs of position p. The i-th episode of every position has the same seed and noise.

        A round that the clock cuts short counts only while there is not yet an episode for every team.
        """
        agents, teams = self._agent_spec.size, self._agent_spec.team_count
        env_rows = self._index_map.rows.reshape(len(self._index_map.rows), -1, agents)
        results = {p: EvaluationResult() for p in matchups}
        envs, most = env_rows.shape[1], max(map(len, matchups.values()), default=0)
        for done, (seeds, noise_rng) in zip(range(0, most, envs), self._rounds(rng, most, envs), strict=False):
            due = {p: np.array(games[done : done + envs]) for p, games in matchups.items() if len(games) > done}
            rows = {p: env_rows[p, : len(games)] for p, games in due.items()}
            for p, games in due.items():
                self._assign(rows[p], games)
            all_rows = np.concatenate([member_rows.ravel() for member_rows in rows.values()])
            all_seeds = np.concatenate([seeds[: len(games)].repeat(agents) for games in due.values()])
            self._clear(all_rows)
            self._vec_env.reset(self._index_map, all_rows, all_seeds)
            is_cut = self._play_round(cap, noise_rng, greedy)
            for p, games in due.items():
                results[p].steps += int(self._lengths[rows[p][:, 0]].sum())
                results[p].is_cut_by_clock |= is_cut
                if not is_cut or done < teams:
                    self._add(results[p], rows[p], games[:, 1])
            if is_cut and done + envs >= teams:
                break
        return results

    def _play_round(self, cap: int, rng: np.random.Generator, greedy: bool) -> bool:
        """Step the active rows until each has ended or reached the cap. Return whether the clock stopped any."""
        buffers, index_map, clock = self._buffers, self._index_map, self._vec_env.clock
        noise = np.zeros_like(buffers.actions)
        rows_of = {group: group.rows[buffers.active[group.rows]] for group in index_map.buffer_groups}
        playing = [group for group, rows in rows_of.items() if len(rows)]
        acted: dict[BufferGroup, NDArray[np.bool_]] = {}
        is_cut = False
        while playing:
            if not greedy:
                envs = index_map.rows.shape[1] // self._agent_spec.size
                noise[index_map.rows] = self._agent_spec.draw_noise(rng, 1, envs)
            for buffer_group in tuple(playing):
                rows = rows_of[buffer_group]
                if buffer_group in acted:
                    rows_of[buffer_group] = rows = self._finish_step(buffer_group, rows, acted[buffer_group], cap)
                    if not len(rows) or clock.must_stop():
                        buffers.active[rows] = False
                        is_cut |= bool(len(rows))
                        playing.remove(buffer_group)
                        continue
                self._act(buffer_group, rows, noise, greedy)
                acted[buffer_group] = buffers.kinds[rows] < IDLE
                self._vec_env.step(buffer_group)
        return is_cut

    def _finish_step(self, buffer_group: BufferGroup, rows: Rows, acted: NDArray[np.bool_], cap: int) -> Rows:
        """Wait for the step of `rows`, and return those of them that go on."""
        buffers, dropped = self._buffers, self._vec_env.wait(buffer_group)
        self._statistics.add(rows, acted)
        self._vec_env.clock.steps += len(rows) // self._agent_spec.size
        flags = buffers.terminated, buffers.truncated, buffers.raw_ended
        if _count_step(rows, *flags, self._lengths, cap) and dropped is None:
            return rows
        self._forget(rows[buffers.terminated[rows] | buffers.truncated[rows]])
        if dropped is not None:
            self._clear(dropped[buffers.active[dropped]])
        self._ended[rows] = buffers.raw_ended[rows]
        buffers.active[rows] = goes_on = ~self._ended[rows] & (self._lengths[rows] < cap)
        return rows[goes_on]

    def _clear(self, rows: Rows) -> None:
        self._statistics.clear(rows)
        self._forget(rows)
        self._lengths[rows], self._ended[rows] = 0, False

    def _add(self, result: EvaluationResult, rows: Rows, teams: NDArray[np.int64]) -> None:
        """Add a round's episodes to a member's result. `rows` is [episodes, agents], and `teams` are the member's."""
        scorings, ended, lengths = self._vec_env.scorings, self._ended[rows[:, 0]], self._lengths[rows[:, 0]]
        score_table = self._statistics.results(rows.ravel(), self._teams == teams[:, None])
        for scoring, scores in zip(scorings, score_table, strict=False):
            if scoring.is_logged:
                result.info.setdefault(scoring.name, []).extend(scores.tolist())
            if scoring.is_required and (np.isnan(scores) & ended).any():
                raise scoring.missing("ended")
            scores[np.isnan(scores)] = scoring.if_cut_off
        result.returns += score_table[0].tolist()
        result.gate_scores += score_table[gate_position(scorings)].tolist()
        result.capped += int((~ended).sum())
        result.longest_ended = int(lengths.max(where=ended, initial=result.longest_ended))
        result.longest_capped = int(lengths.max(where=~ended, initial=result.longest_capped))
        if self._agent_spec.is_multi_agent:
            for group, returns in zip(self._agent_spec.codecs, score_table[len(scorings) :], strict=True):
                result.groups.setdefault(group, []).extend(returns[~np.isnan(returns)].tolist())
        if (count := self._agent_spec.team_count) > 1:
            totals = np.nan_to_num(
                [self._statistics.team_returns(rows.ravel(), self._teams == t) for t in range(count)]
            )
            own_totals = totals[teams, np.arange(len(teams))]
            result.margins += (own_totals - (totals.sum(axis=0) - own_totals) / (count - 1)).tolist()

    def _load(self, policies: Mapping[str, BatchedPolicy]) -> None:
        self._policy, rows = policies[SINGLE_AGENT_GROUP], self._buffers.shape.rows
        self._index_map = self._index_map.first(len(self._policy))
        self._recurrent_state = np.zeros((rows, *self._policy.state_shape), np.float32)
        self._log_probs = np.zeros(rows, np.float32)

    def _rounds(
        self, rng: np.random.Generator, episodes: int, envs: int
    ) -> Iterator[tuple[NDArray[np.int64], np.random.Generator]]:
        """Yield each round's env seeds, and its own generator, since the noise that it draws depends on its length."""
        while True:
            (round_rng,) = rng.spawn(1)
            yield seeding.env_seeds(round_rng, envs), round_rng

    def _assign(self, rows: Rows, matchups: NDArray[np.int64]) -> None:
        """Decide who acts in each row. With one agent, a member acts in all of its own."""

    def _act(self, buffer_group: BufferGroup, rows: Rows, noise: Floats, greedy: bool) -> None:
        self._policy.act(buffer_group.row_map, self._buffers, self._recurrent_state, noise, self._log_probs, greedy)

    def _forget(self, rows: Rows) -> None:
        if self._recurrent_state.size:
            self._recurrent_state[rows] = 0


@kernel
def _count_step(
    rows: Rows, terminated: Flags, truncated: Flags, raw_ended: Flags, lengths: NDArray[np.int64], cap: int
) -> bool:
    """Add a step to the rows' lengths, and return whether all of their episodes simply go on, as they mostly do."""
    all_go_on = True
    for row in rows:
        lengths[row] += 1
        all_go_on &= lengths[row] < cap and not (terminated[row] or truncated[row] or raw_ended[row])
    return all_go_on
