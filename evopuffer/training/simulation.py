"""The population's envs: which rows each member has, and stepping them with its outputs checked.

Each member has `env.num_envs` rows for training and as many for evaluation, so that evaluating never disturbs
a training episode. The member at position p of a cohort has the p-th block of each.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.schema import Config
from evopuffer.errors import EnvError
from evopuffer.jit import kernel
from evopuffer.sources.batch import Buffers, BufferShape, EnvSource, Rows
from evopuffer.training.budget import population_sizes
from evopuffer.vector.pool import WorkerPool
from evopuffer.vector.sizing import best_worker_count, measure_step_seconds
from evopuffer.vector.stepper import Command, SerialStepper, Stepper

_FIELDS = ("observation", "final observation", "reward")


@dataclass(frozen=True, eq=False)
class Lane:
    """The same share of every member's envs. While one lane steps, the engine acts for the other."""

    number: int
    row_map: Rows
    rows: Rows


@dataclass(frozen=True)
class Grid:
    """Rows as [members, envs], and the same rows cut into lanes."""

    rows: Rows
    lanes: Sequence[Lane]

    def first(self, members: int) -> "Grid":
        maps = [(lane.number, lane.row_map[:members]) for lane in self.lanes]
        return Grid(self.rows[:members], [Lane(number, row_map, row_map.ravel()) for number, row_map in maps])


class Simulation:
    def __init__(self, config: Config, source: EnvSource, members: int, cores: int) -> None:
        """`members` is the most that this process will hold."""
        envs = config.env.num_envs
        # The lanes must not depend on the workers, or rounding in the stacked engine would too.
        count = 1 if source.compiled else min(2, envs)
        rows = np.arange(2 * members * envs).reshape(2, members, envs)
        self.training, self.evaluation = _grid(rows[0], count, 0), _grid(rows[1], count, count)
        lanes = [lane.rows for lane in (*self.training.lanes, *self.evaluation.lanes)]

        self.workers = min(_worker_count(config, source, members, cores), len(lanes[0]))
        shape = BufferShape(rows.size, source.observation_codec.size, source.action_codec.head.action_size)
        self._stepper: Stepper = (
            WorkerPool(source, shape, lanes, self.workers, config.env.timeout, cores)
            if self.workers
            else SerialStepper(source, Buffers(shape), lanes)
        )
        self.buffers = self._stepper.buffers

    def reset(self, grid: Grid, rows: Rows, seeds: NDArray[np.int64]) -> None:
        """Start seeded episodes in some rows of a grid, and leave them active."""
        buffers = self.buffers
        was_active = buffers.active.copy()
        buffers.active[:] = False
        buffers.active[rows], buffers.seeds[rows] = True, seeds
        for lane in grid.lanes:
            self._stepper.send(Command.RESET, lane.number)
        for lane in grid.lanes:
            self.wait(lane)
        buffers.active[was_active] = True

    def step(self, lane: Lane) -> None:
        self._stepper.send(Command.STEP, lane.number)

    def wait(self, lane: Lane) -> None:
        """Lanes must be waited for in the order in which they were stepped."""
        self._stepper.wait()
        buffers = self.buffers
        row, field = _first_not_finite(lane.rows, buffers.observations, buffers.final_observations, buffers.rewards)
        if row >= 0:
            raise EnvError(f"env {row} returned NaN or inf in its {_FIELDS[field]}")

    def close(self) -> None:
        self._stepper.close()


def _grid(rows: Rows, lane_count: int, first_number: int) -> Grid:
    maps = [np.ascontiguousarray(part) for part in np.array_split(rows, lane_count, axis=1)]
    return Grid(rows, [Lane(number, row_map, row_map.ravel()) for number, row_map in enumerate(maps, first_number)])


def _worker_count(config: Config, source: EnvSource, members: int, cores: int) -> int:
    if config.env.workers != "auto":
        return config.env.workers
    if source.compiled or not members or cores < 2:
        return 0
    narrowing = statistics.harmonic_mean(population_sizes(config)) / config.population.size
    envs = round(max(members * narrowing, 1) * config.env.num_envs)
    steps = config.train.total_steps * members // config.population.size
    return best_worker_count(measure_step_seconds(source), envs, steps, cores)


@kernel
def _first_not_finite(
    rows: Rows, observations: NDArray[np.float32], final_observations: NDArray[np.float32], rewards: NDArray[np.float64]
) -> tuple[int, int]:
    """The row and the index in _FIELDS, or a row of -1."""
    for row in rows:
        for i in range(observations.shape[1]):
            if not math.isfinite(observations[row, i]):
                return row, 0
            if not math.isfinite(final_observations[row, i]):
                return row, 1
        if not math.isfinite(rewards[row]):
            return row, 2
    return -1, 0
