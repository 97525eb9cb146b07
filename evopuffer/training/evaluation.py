"""Episodes played without learning, on seeds that all members share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from evopuffer import seeding
from evopuffer.training.cohort import Cohort
from evopuffer.training.simulation import Grid, Simulation


@dataclass
class Played:
    returns: list[float] = field(default_factory=list)
    steps: int = 0
    capped: int = 0
    """Episodes that the cap ended before the env did."""


def evaluate(
    cohort: Cohort,
    simulation: Simulation,
    episodes: Mapping[int, int],
    cap: int,
    rng: np.random.Generator,
    greedy: bool,
) -> dict[int, Played]:
    """Play `episodes[p]` episodes with the member at position p.

    An env plays one episode at a time to its end, so short ones are not favoured. Every member's i-th episode
    has the same env seed and the same action noise.
    """
    grid = simulation.evaluation.first(len(cohort))
    envs = grid.rows.shape[1]
    played = {p: Played() for p in episodes}
    for done in range(0, max(episodes.values(), default=0), envs):
        playing = np.array([np.arange(done, done + envs) < episodes.get(p, 0) for p in range(len(cohort))])
        # A generator for each round, since how much noise a round draws depends on who plays in it.
        (round_rng,) = rng.spawn(1)
        seeds = np.broadcast_to(seeding.env_seeds(round_rng, envs), playing.shape)
        simulation.reset(grid, grid.rows[playing], seeds[playing])
        returns, lengths = _play(cohort, simulation, grid, cap, round_rng, greedy)
        for p, result in played.items():
            rows = grid.rows[p, playing[p]]
            result.returns += returns[rows].tolist()
            result.steps += int(lengths[rows].sum())
            result.capped += int(simulation.buffers.active[rows].sum())
        simulation.buffers.active[grid.rows] = False
    return played


def _play(
    cohort: Cohort, simulation: Simulation, grid: Grid, cap: int, rng: np.random.Generator, greedy: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Step the active rows until each has ended or reached the cap. Returns and lengths go by row."""
    buffers = simulation.buffers
    returns, lengths = np.zeros(buffers.shape.rows), np.zeros(buffers.shape.rows, np.int64)
    noise, log_probs = np.zeros_like(buffers.actions), np.zeros(buffers.shape.rows, np.float32)
    lanes = [lane for lane in grid.lanes if buffers.active[lane.rows].any()]
    for time in range(cap + 1):
        if not greedy:
            noise[grid.rows] = cohort.head.draw_noise(rng, grid.rows.shape[1:])
        for lane in tuple(lanes):
            if time > 0:
                simulation.wait(lane)
                rows = lane.rows[buffers.active[lane.rows]]
                returns[rows] += buffers.rewards[rows]
                lengths[rows] += 1
                buffers.active[rows] = going = ~(buffers.terminated[rows] | buffers.truncated[rows])
                if time == cap or not going.any():
                    lanes.remove(lane)
                    continue
            cohort.act(lane.row_map, buffers, noise, log_probs, greedy)
            simulation.step(lane)
        if not lanes:
            break
    return returns, lengths
