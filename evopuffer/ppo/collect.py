"""The rollout loop: act, step the envs, and store the results."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.schema import Config
from evopuffer.envs.buffers import IDLE, Rows
from evopuffer.envs.episodes import TrainingEpisodes
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.envs.vec_env import BufferGroup, VecEnv
from evopuffer.networks.forward import Inputs, resized_recurrent_state
from evopuffer.networks.spec import NO_RECURRENT_STATE
from evopuffer.ppo.exploration import correlate_noise
from evopuffer.ppo.frames import FrameStore
from evopuffer.ppo.penalties import Penalties
from evopuffer.ppo.policy import BatchedPolicy
from evopuffer.ppo.rewards import Outcomes
from evopuffer.ppo.rollout import Rollout, Trajectory
from evopuffer.ppo.time_limits import Observed


class Collector(ABC):
    """Fills the rollouts of all members of a process."""

    rollouts: Mapping[str, Rollout]
    """One rollout for each agent group."""

    def __init__(self, vec_env: VecEnv, config: Config) -> None:
        self._vec_env, self._clock = vec_env, vec_env.clock
        self.index_map = vec_env.training
        members = len(self.index_map.rows)
        self.episodes = TrainingEpisodes(vec_env.agent_spec, vec_env.scorings, self.index_map.rows, config)
        self.inference_seconds = 0.0
        codecs = vec_env.agent_spec.codecs
        self.frames = {
            group: FrameStore(codecs[group].observations.images, config.train.compression) for group in codecs
        }
        self.noise_correlations = {group: np.zeros(members) for group in codecs}
        """The correlation of the action noise in each member's exploring envs."""
        self.penalties = None
        if config.constraints:
            self.penalties = Penalties(config.constraints, vec_env.scorings, self.index_map.rows.size)
        vec_env.buffers.active[:] = False

    @abstractmethod
    def collect(self, policies: Mapping[str, BatchedPolicy], rngs: Sequence[np.random.Generator]) -> None:
        """Take the steps of the shortest horizon. They fill the rollout, unless the horizon is a gene."""

    @abstractmethod
    def steps_taken(self, position: int) -> int:
        """Return how many env steps a member took in the rollout, without padding."""

    @property
    def has_reward(self) -> bool:
        return any(rollout.rewards.any() for rollout in self.rollouts.values())

    @property
    def has_raw_rewards(self) -> bool:
        return all(np.array_equal(rollout.rewards, rollout.raw_rewards) for rollout in self.rollouts.values())

    def outcomes(self, group: str) -> Outcomes:
        rollout = self.rollouts[group]
        ends = rollout.terminated, rollout.ended
        return Outcomes(rollout.rewards, *ends, rollout.kinds[:-1], rollout.log_probs, rollout.episode_steps)

    def observed(self, group: str, terminal: bool) -> Observed:
        """Sort the observations by their place before a terminal state, or else before a truncation."""
        rollout = self.rollouts[group]
        is_real, is_last = rollout.kinds[:-1] < IDLE, rollout.ended & (rollout.terminated == terminal)
        final = [found.observations[(is_real & is_last)[found.times, found.columns]] for found in rollout.truncations]
        return Observed.of(rollout.observations[:-1], is_real, is_last, np.vstack(final))

    def sample_inputs(self, rows: int, images: int) -> dict[str, list[Inputs]]:
        """Return up to `rows` raw inputs of each agent group and member, or up to `images` if they hold images."""
        return {
            group: [rollout.sample(p, images if rollout.planes.size else rows) for p in range(len(self.index_map.rows))]
            for group, rollout in self.rollouts.items()
        }

    def trajectory(self, group: str, position: int, start: int, stop: int) -> Trajectory:
        return self.rollouts[group].trajectory(position, start, stop)

    def reset_envs(self, seeds: Mapping[int, NDArray[np.int64]]) -> None:
        """Start the members at some positions on new episodes, and forget those that were played there."""
        if seeds:
            rows = self.index_map.rows[list(seeds)].ravel()
            self._vec_env.reset(self.index_map, rows, np.concatenate(list(seeds.values())))
            self._forget(list(seeds), rows)
            if self.penalties:
                self.penalties.forget(rows)
        for position in seeds:
            self.episodes.forget(position)
            for correlations in self.noise_correlations.values():
                correlations[position] = 0
            for rollout in self.rollouts.values():
                rollout.episode_steps[rollout.columns_of(position)] = 0

    def _step_in_lockstep(self, start: int, stop: int) -> int:
        """Step until `stop`, or until the clock ends the rollout, and return the time reached.

        While one buffer group's envs step, the policy acts for the other.
        """
        for time in range(start, stop + 1):
            goes_on = time < stop and not self._clock.must_stop()
            for buffer_group in self.index_map.buffer_groups:
                if time > start:
                    self._finish_step(buffer_group, time - 1)
                if goes_on:
                    self._start_step(buffer_group, time)
            if not goes_on:
                break
        return time

    def _start_step(self, buffer_group: BufferGroup, time: int) -> None:
        start = self._clock.seconds
        self._act(buffer_group, time)
        self.inference_seconds += self._clock.seconds - start
        self._step_envs(buffer_group)

    def _step_envs(self, buffer_group: BufferGroup) -> None:
        self._vec_env.step(buffer_group)

    def _finish_step(self, buffer_group: BufferGroup, time: int) -> None:
        rows, buffers, dropped = buffer_group.rows, self._vec_env.buffers, self._vec_env.wait(buffer_group)
        if self.penalties:
            buffers.rewards[rows] -= self.penalties.of_step(rows, buffers.info_values[rows], buffers.raw_ended[rows])
            if dropped is not None:
                self.penalties.forget(dropped)
        self._record(rows, time, dropped)
        self._clock.steps += len(rows) // self._vec_env.agent_spec.size

    @abstractmethod
    def _act(self, buffer_group: BufferGroup, time: int) -> None: ...

    @abstractmethod
    def _record(self, rows: Rows, time: int, dropped: Rows | None) -> None: ...

    @abstractmethod
    def _forget(self, positions: list[int], rows: Rows) -> None: ...


class SingleAgentCollector(Collector):
    def __init__(self, vec_env: VecEnv, config: Config) -> None:
        super().__init__(vec_env, config)
        (members, width), frames = self.index_map.rows.shape, self.frames[SINGLE_AGENT_GROUP]
        self._rollout = Rollout(config.horizons[-1], members, width, vec_env.buffers.shape, frames)
        self.rollouts = {SINGLE_AGENT_GROUP: self._rollout}
        self._time, self._stride, self._num_envs = self._rollout.horizon, config.horizons[0], config.env.num_envs
        self._recurrent_state = np.zeros((members * width, *NO_RECURRENT_STATE), np.float32)

    def collect(self, policies: Mapping[str, BatchedPolicy], rngs: Sequence[np.random.Generator]) -> None:
        rollout, vec_env = self._rollout, self._vec_env
        self._policy = policy = policies[SINGLE_AGENT_GROUP]
        self._noise = np.concatenate([policy.head.draw_noise(rng, (self._stride, rollout.width)) for rng in rngs], 1)
        correlate_noise(self._noise, self.index_map.rows, policy.head, self.noise_correlations[SINGLE_AGENT_GROUP])
        start = self._time % rollout.horizon
        self._time = stop = start + self._stride
        if start == 0:
            self._recurrent_state = resized_recurrent_state(self._recurrent_state, policy.state_shape)
            rollout.begin(vec_env.buffers, self._recurrent_state)

        # The clock may have cut this rollout short already.
        if rollout.lengths.max() >= start:
            self._take_steps(start, stop)
        if (is_short := rollout.lengths < stop).any():
            rollout.kinds[(np.arange(rollout.horizon + 1)[:, None] >= rollout.lengths) & is_short] = IDLE
        if stop == rollout.horizon:
            values = [scoring.values(rollout.raw_rewards, rollout.info_values) for scoring in vec_env.scorings]
            self.episodes.add(values, rollout.raw_ended, rollout.kinds[:-1], rollout.variants)

    def steps_taken(self, position: int) -> int:
        return int((self._rollout.kinds[:-1, self._rollout.columns_of(position)] < IDLE).sum())

    def _take_steps(self, start: int, stop: int) -> None:
        if self.index_map.is_asynchronous:
            self._step_asynchronously(range(start, stop))
        else:
            self._rollout.lengths[:] = self._step_in_lockstep(start, stop)

    def _step_asynchronously(self, times: range) -> None:
        """Let each buffer group keep its own time, until together they have taken the steps of `num_envs` envs.

        Steps that are still under way then are waited for, so that none is learned from after the policy has changed.
        Without surplus envs, every buffer group takes all of its steps, and the rollout is the same as in lockstep.
        """
        groups = {group.number: group for group in self.index_map.buffer_groups}
        time_of = dict.fromkeys(groups, times.start)
        steps_left, in_flight, ready = self._num_envs * len(times), 0, list(groups)
        while True:
            if self._clock.must_stop():
                ready = []
            for number in ready:
                if time_of[number] in times and (envs := groups[number].row_map.shape[1]) <= steps_left:
                    self._start_step(groups[number], time_of[number])
                    steps_left -= envs
                    in_flight += 1
            if not in_flight:
                break
            ready = self._vec_env.ready_groups()
            for number in ready:
                self._finish_step(groups[number], time_of[number])
                time_of[number] += 1
                in_flight -= 1
        for number, group in groups.items():
            self._rollout.lengths[group.rows] = time_of[number]

    def _act(self, buffer_group: BufferGroup, time: int) -> None:
        noise, log_probs = self._noise[time % self._stride], self._rollout.log_probs[time]
        values = self._policy.act(buffer_group.row_map, self._vec_env.buffers, self._recurrent_state, noise, log_probs)
        if values is not None:
            self._rollout.values[time, buffer_group.row_map] = values

    def _record(self, rows: Rows, time: int, dropped: Rows | None) -> None:
        self._rollout.record(time, rows, dropped)

    def _forget(self, positions: list[int], rows: Rows) -> None:
        self._recurrent_state[rows] = 0
