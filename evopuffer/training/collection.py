"""Filling rollouts from the training envs, and following their episodes from one rollout to the next."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.schema import Config
from evopuffer.rollout.episodes import RecentEpisodes
from evopuffer.rollout.storage import Rollout
from evopuffer.training.cohort import Cohort
from evopuffer.training.simulation import Simulation


class Collector:
    """Serves a population of one size; a population that narrows gets a new collector."""

    def __init__(self, simulation: Simulation, members: int, config: Config) -> None:
        self._simulation = simulation
        self.grid = simulation.training.first(members)
        simulation.buffers.active[:] = False
        shape = simulation.buffers.shape
        self.rollout = Rollout(config.ppo.horizon, self.grid.rows.size, shape.observation_size, shape.action_size)
        self.episodes = RecentEpisodes(self.grid.rows.size, -(-config.fitness.episodes // config.env.num_envs))
        # The discounted return so far of each row's episode, for reward normalization.
        self.discounted_returns = np.zeros(self.grid.rows.shape)
        # The row map of a rollout's observations, once its time and row axes are merged.
        starts = np.arange(config.ppo.horizon + 1)[:, None] * self.grid.rows.size
        self.observation_map = (starts + self.grid.rows[:, None]).reshape(members, -1)

    def observations_of(self, position: int) -> NDArray[np.float32]:
        """The raw observations that a member acted on in the last rollout."""
        envs = self.grid.rows.shape[1]
        own = self.rollout.observations[:-1, position * envs : (position + 1) * envs]
        return own.reshape(-1, own.shape[2])

    def observation_sample(self, count: int) -> NDArray[np.float32]:
        """At most `count` of each member's raw observations, spread over the last rollout: [P, n, features]."""
        available = self.observation_map.shape[1]
        chosen = np.linspace(0, available - 1, min(count, available)).astype(np.int64)
        return self.rollout.observations.reshape(-1, self.rollout.observations.shape[2])[
            self.observation_map[:, chosen]
        ]

    def restart(self, seeds: Mapping[int, NDArray[np.int64]]) -> None:
        """Start the members at some positions on new episodes, and forget those that were played there."""
        if not seeds:
            return
        rows = self.grid.rows[list(seeds)].ravel()
        self._simulation.reset(self.grid, rows, np.concatenate(list(seeds.values())))
        self.episodes.forget(rows)
        self.discounted_returns[list(seeds)] = 0

    def collect(self, cohort: Cohort, rngs: Sequence[np.random.Generator]) -> None:
        simulation, rollout, lanes = self._simulation, self.rollout, self.grid.lanes
        shape = (rollout.horizon, self.grid.rows.shape[1])
        noise = np.concatenate([cohort.head.draw_noise(rng, shape) for rng in rngs], axis=1)
        rollout.begin(simulation.buffers)
        for time in range(rollout.horizon + 1):
            for lane in lanes:
                if time > 0:
                    simulation.wait(lane)
                    rollout.record(time - 1, lane.rows, simulation.buffers)
                if time < rollout.horizon:
                    cohort.act(lane.row_map, simulation.buffers, noise[time], rollout.log_probs[time])
                    simulation.step(lane)
        self.episodes.add(rollout.rewards, rollout.ended)
