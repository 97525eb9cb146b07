"""Filling rollouts from the training envs, and following their episodes from one rollout to the next."""

from collections.abc import Mapping, Sequence
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.schema import Config
from evopuffer.policy.forward import Inputs
from evopuffer.rollout.episodes import RecentEpisodes
from evopuffer.rollout.frames import FrameStore
from evopuffer.rollout.storage import Rollout
from evopuffer.sources.batch import IDLE
from evopuffer.training.cohort import Cohort
from evopuffer.training.seating import Lane
from evopuffer.training.simulation import Simulation


class Collector:
    """Serves a population of one size; a population that narrows gets a new collector."""

    def __init__(self, simulation: Simulation, members: int, config: Config) -> None:
        self._simulation = simulation
        self.grid = simulation.training.first(members)
        simulation.buffers.active[:] = False
        frames = FrameStore(simulation.codecs.observations.images, config.train.compression)
        self.rollout = Rollout(config.ppo.horizon, self.grid.rows.size, simulation.buffers.shape, frames)
        self.stops = np.full(self.grid.rows.size, config.ppo.horizon)
        """How many steps each row took in the last rollout."""
        self._memory = np.zeros((self.grid.rows.size, 0, 2, 0), np.float32)
        self._steps, self._has_surplus = config.rollout_steps, bool(config.env.surplus_envs)
        self.inference_seconds = 0.0
        """Of the last rollout."""
        self.episodes = RecentEpisodes(self.grid.rows.size, -(-config.fitness.episodes // config.env.num_envs))
        # The discounted return so far of each row's episode, for reward normalization.
        self.discounted_returns = np.zeros(self.grid.rows.shape)
        # The row map of a rollout's observations, once its time and row axes are merged.
        starts = np.arange(config.ppo.horizon + 1)[:, None] * self.grid.rows.size
        self.observation_map = (starts + self.grid.rows[:, None]).reshape(members, -1)

    def columns(self, position: int) -> slice:
        envs = self.grid.rows.shape[1]
        return slice(position * envs, (position + 1) * envs)

    def real_steps(self, position: int) -> NDArray[np.bool_]:
        """Which of a member's steps in the last rollout, in the order [T, N], were steps at all."""
        return self.rollout.kinds[:-1, self.columns(position)].ravel() < IDLE

    def observations_of(self, position: int) -> NDArray[np.float32]:
        """The raw observations that a member acted on in the last rollout."""
        own, real = self.rollout.observations[:-1, self.columns(position)], self.real_steps(position)
        return own.reshape(len(real), own.shape[2])[slice(None) if real.all() else real]

    def inputs_sample(self, position: int, count: int) -> Inputs:
        """At most `count` of what a member read, with the features raw, spread over the last rollout."""
        rollout, real = self.rollout, np.flatnonzero(self.real_steps(position))
        places = self.observation_map[position, real if len(real) else slice(None)]
        chosen = places[np.linspace(0, len(places) - 1, min(count, len(places))).astype(np.int64)]
        index = np.divmod(chosen, self.grid.rows.size)
        return Inputs(rollout.observations[index], rollout.frames.read(rollout.planes[index]), rollout.memory[index])

    def restart(self, seeds: Mapping[int, NDArray[np.int64]]) -> None:
        """Start the members at some positions on new episodes, and forget those that were played there."""
        if not seeds:
            return
        rows = self.grid.rows[list(seeds)].ravel()
        self._simulation.reset(self.grid, rows, np.concatenate(list(seeds.values())))
        self.episodes.forget(rows)
        self.discounted_returns[list(seeds)] = self._memory[rows] = 0

    def collect(self, cohort: Cohort, rngs: Sequence[np.random.Generator]) -> None:
        rollout = self.rollout
        shape = (rollout.horizon, self.grid.rows.shape[1])
        noise = np.concatenate([cohort.head.draw_noise(rng, shape) for rng in rngs], axis=1)
        self._fit_memory(cohort.memory_shape)
        rollout.begin(self._simulation.buffers, self._memory)
        self.inference_seconds = 0.0
        (self._take_first_ready if self._has_surplus else self._take_in_lockstep)(cohort, noise)
        self.episodes.add(rollout.raw_rewards, rollout.raw_ended, rollout.kinds)

    def _fit_memory(self, shape: tuple[int, ...]) -> None:
        """A child may have made the widest LSTM wider, or have replaced it. The others keep their state."""
        if self._memory.shape[1:] != shape:
            old, self._memory = self._memory, np.zeros((len(self._memory), *shape), np.float32)
            if units := min(old.shape[-1], shape[-1]):
                self._memory[..., :units] = old[..., :units]

    def _take_in_lockstep(self, cohort: Cohort, noise: NDArray[np.float32]) -> None:
        for time in range(self.rollout.horizon + 1):
            for lane in self.grid.lanes:
                if time > 0:
                    self._finish_step(lane, time - 1)
                if time < self.rollout.horizon:
                    self._start_step(lane, time, cohort, noise)

    def _take_first_ready(self, cohort: Cohort, noise: NDArray[np.float32]) -> None:
        """Each lane keeps its own time, and the rollout is full when the lanes together have taken enough steps.

        The steps still under way then are waited for, so that none is learned from after the policy has changed.
        """
        lanes = {lane.number: lane for lane in self.grid.lanes}
        times, left, stepping, ready = dict.fromkeys(lanes, 0), self._steps, 0, list(lanes)
        while True:
            for number in ready:
                if times[number] < self.rollout.horizon and (envs := lanes[number].row_map.shape[1]) <= left:
                    self._start_step(lanes[number], times[number], cohort, noise)
                    left, stepping = left - envs, stepping + 1
            if not stepping:
                break
            ready = self._simulation.ready_lanes()
            for number in ready:
                self._finish_step(lanes[number], times[number])
                times[number], stepping = times[number] + 1, stepping - 1
        for number, lane in lanes.items():
            self.rollout.kinds[times[number] :, lane.rows] = IDLE
            self.stops[lane.rows] = times[number]

    def _start_step(self, lane: Lane, time: int, cohort: Cohort, noise: NDArray[np.float32]) -> None:
        start = perf_counter()
        values = cohort.act(
            lane.row_map, self._simulation.buffers, self._memory, noise[time], self.rollout.log_probs[time]
        )
        if values is not None:
            self.rollout.values[time, lane.row_map] = values
        self.inference_seconds += perf_counter() - start
        self._simulation.step(lane)

    def _finish_step(self, lane: Lane, time: int) -> None:
        self.rollout.record(time, lane.rows, self._simulation.wait(lane))
