"""The rollout loop for envs with several agents, in which any member may act for any agent."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.schema import Config
from evopuffer.envs.buffers import CHOSEN, DROPPED, IDLE, Buffers, Rows
from evopuffer.envs.episodes import EpisodeStatistics
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.envs.vec_env import BufferGroup, VecEnv
from evopuffer.multiagent.rollout import MultiAgentRollout
from evopuffer.networks.forward import Inputs, resized_recurrent_state
from evopuffer.networks.spec import NO_RECURRENT_STATE, Floats
from evopuffer.ppo.collect import Collector
from evopuffer.ppo.exploration import correlate_noise
from evopuffer.ppo.policy import BatchedPolicy, sample_actions
from evopuffer.seeding import Stream

NOBODY = -1
SELF_PLAY = -1
"""In place of an opponent's position, this means that the member plays every team."""

Pairings = NDArray[np.int64]
"""For each env copy, the member's team and its opponent's position, as [..., env copies, 2]."""

_NO_MASKS = np.zeros((1, 0), np.bool_)


class Players:
    """Members that act for whichever rows of the env buffers they have been given. All arrays are indexed by row."""

    def __init__(self, agent_spec: AgentSpec, buffers: Buffers) -> None:
        self._agent_spec, self._buffers = agent_spec, buffers
        rows, groups = buffers.shape.rows, agent_spec.codecs
        self._in_group = {group: np.tile(agent_spec.group_mask(group), rows // agent_spec.size) for group in groups}
        self.positions = np.full(rows, NOBODY)
        """The position of the member that plays each row."""
        self.recurrent_state = {group: np.zeros((rows, *NO_RECURRENT_STATE), np.float32) for group in groups}
        self.log_probs, self.values = np.zeros((2, rows), np.float32)

    def load(self, policies: Mapping[str, BatchedPolicy]) -> None:
        self._policies = policies
        for group, policy in policies.items():
            self.recurrent_state[group] = resized_recurrent_state(self.recurrent_state[group], policy.state_shape)

    def due(self, rows: Rows) -> Iterator[tuple[str, Rows]]:
        """Yield each group with those of `rows` in which these members act in the coming step."""
        rows = rows[(self._buffers.kinds[rows] < IDLE) & (self.positions[rows] != NOBODY)]
        for group, is_in in self._in_group.items():
            if len(group_rows := rows[is_in[rows]]):
                yield group, group_rows

    def act(self, group: str, rows: Rows, noise: Floats, greedy: bool = False) -> None:
        buffers, policy, codecs = self._buffers, self._policies[group], self._agent_spec.codecs[group]
        row_map, places = _padded_row_map(rows, self.positions[rows], len(policy))
        pixels, state = buffers.pixels[:, : codecs.observations.pixel_bytes], self.recurrent_state[group]
        inputs = Inputs(buffers.observations, pixels, state)
        outputs, values, next_state = policy.infer(row_map, inputs)
        if values is not None and next_state is not None:
            self.values[rows], state[rows] = values[places], next_state[places]
        masks = buffers.masks if codecs.mask_size else _NO_MASKS
        layout = policy.head.starts, policy.head.is_squashed
        sample_actions(
            rows[None], outputs[places][None], *layout, masks, noise, greedy, buffers.actions, self.log_probs
        )
        if policy.has_history:
            policy.follow_history(rows, self.positions[rows], inputs, buffers)

    def forget(self, rows: Rows) -> None:
        for state in self.recurrent_state.values():
            if state.size:
                state[rows] = 0


class MultiAgentCollector(Collector):
    """The training rows come first in the buffers, so a row's env copy is its number divided by the agent count."""

    rollouts: Mapping[str, MultiAgentRollout]

    def __init__(self, vec_env: VecEnv, config: Config) -> None:
        super().__init__(vec_env, config)
        agent_spec, buffers = vec_env.agent_spec, vec_env.buffers
        self._agent_spec, self._horizon = agent_spec, config.ppo.horizon
        self.members, self.opponents = Players(agent_spec, buffers), Players(agent_spec, buffers)
        self.members.positions[self.index_map.rows] = np.arange(len(self.index_map.rows))[:, None]
        self.draw_pairings: Callable[[int, Stream, tuple[int, ...]], Pairings] | None = None
        """In competition, the league sets this to the function that draws the games of a position."""
        self.rollouts = {
            group: MultiAgentRollout(
                self._horizon,
                agent_spec.rows_of(group, self.index_map.rows),
                codecs,
                buffers,
                self.frames[group],
            )
            for group, codecs in agent_spec.codecs.items()
        }
        self._statistics = EpisodeStatistics(agent_spec, vec_env.scorings, config.agents.reduce, buffers)
        self._acted = np.zeros(buffers.shape.rows, np.bool_)

    def collect(self, policies: Mapping[str, BatchedPolicy], rngs: Sequence[np.random.Generator]) -> None:
        members, envs = self.episodes.envs.shape
        self._noise = np.concatenate([self._agent_spec.draw_noise(rng, self._horizon, envs) for rng in rngs], 1)
        if draw := self.draw_pairings:
            # An episode that starts after step t gets the pairing at t.
            self._pairings = np.concatenate([draw(p, Stream.GAMES, (self._horizon, envs)) for p in range(members)], 1)
        self.members.load(policies)
        for group, rollout in self.rollouts.items():
            rows = self._agent_spec.rows_of(group, self.index_map.rows)
            correlate_noise(self._noise, rows, policies[group].head, self.noise_correlations[group])
            rollout.begin(self._vec_env.buffers, self.members.recurrent_state[group])
        shape = self._horizon, members * envs
        self._results = np.full((len(self._vec_env.scorings) + len(self.rollouts), *shape), np.nan)
        self._ended, self._kinds = np.zeros(shape, np.bool_), np.full(shape, CHOSEN, np.uint8)
        self._variants = np.zeros(shape, np.int16)

        self._steps_per_env = self._step_in_lockstep(0, self._horizon)
        self._kinds[self._steps_per_env :] = IDLE
        for rollout in self.rollouts.values():
            rollout.end()
        self.episodes.add(self._results, self._ended, self._kinds, self._variants)

    def steps_taken(self, position: int) -> int:
        return self._steps_per_env * self.episodes.envs.shape[1]

    def assign(self, envs: Rows, pairings: Pairings) -> None:
        """Give the teams of some env copies to their member and its opponent."""
        rows = envs[:, None] * self._agent_spec.size + np.arange(self._agent_spec.size)
        teams, opponents = pairings[:, :1], pairings[:, 1:]
        is_own = (np.array(self._agent_spec.teams) == teams) | (opponents == SELF_PLAY)
        self.members.positions[rows] = np.where(is_own, envs[:, None] // self.episodes.envs.shape[1], NOBODY)
        self.opponents.positions[rows] = np.where(is_own, NOBODY, opponents)

    def _act(self, buffer_group: BufferGroup, time: int) -> None:
        members, noise = self.members, self._noise[time]
        for group, rows in members.due(buffer_group.rows):
            self.rollouts[group].record_inputs(rows)
            members.act(group, rows, noise)
            self.rollouts[group].record_moves(rows, members.log_probs, members.values)
        for group, rows in self.opponents.due(buffer_group.rows) if self.draw_pairings else ():
            self.opponents.act(group, rows, noise)
        self._acted[buffer_group.rows] = self._vec_env.buffers.kinds[buffer_group.rows] < IDLE

    def _record(self, rows: Rows, time: int, dropped: Rows | None) -> None:
        buffers, agents = self._vec_env.buffers, self._agent_spec.size
        for rollout in self.rollouts.values():
            rollout.record_outcomes(rows, dropped)
        self._statistics.add(rows, self._acted[rows])
        # An agent that respawns starts with a fresh recurrent state.
        self._reset_recurrent_state(rows[buffers.terminated[rows] | buffers.truncated[rows] | buffers.raw_ended[rows]])
        if dropped is not None:
            self._kinds[time, dropped[::agents] // agents] = DROPPED
            self._statistics.clear(dropped)
            self._reset_recurrent_state(dropped)
        if len(ended := rows[buffers.raw_ended[rows]]):
            envs, results = ended[::agents] // agents, self._statistics.results(ended)
            # A group whose agents never appeared has a return of 0.
            results[-len(self.rollouts) :] = np.nan_to_num(results[-len(self.rollouts) :])
            self._results[:, time, envs], self._ended[time, envs] = results, True
            self._variants[time, envs] = buffers.variants[ended[::agents]]
            self._statistics.clear(ended)
            if self.draw_pairings:
                self.assign(envs, self._pairings[time, envs])

    def _forget(self, positions: list[int], rows: Rows) -> None:
        self._statistics.clear(rows)
        self._reset_recurrent_state(rows)
        for rollout in self.rollouts.values():
            rollout.forget(rows)
        if self.draw_pairings:
            for position, envs in zip(positions, self.episodes.envs[positions], strict=True):
                self.assign(envs, self.draw_pairings(position, Stream.FIRST_GAMES, envs.shape))

    def _reset_recurrent_state(self, rows: Rows) -> None:
        self.members.forget(rows)
        self.opponents.forget(rows)


def _padded_row_map(rows: Rows, positions: NDArray[np.int64], members: int) -> tuple[Rows, tuple[Rows, Rows]]:
    """Return a row map with each member's rows, padded with an arbitrary row, and the place of each row in it."""
    ranks = np.cumsum(positions[:, None] == np.arange(members), axis=0)
    places = positions, ranks[np.arange(len(rows)), positions] - 1
    row_map = np.full((members, ranks[-1].max()), rows[0])
    row_map[places] = rows
    return row_map, places
