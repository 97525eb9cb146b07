"""`workers: auto`: measure the env, then take the worker count with the shortest predicted run."""

import os

from evopuffer.sources.batch import EnvSource
from evopuffer.vector.random_play import random_play

_MEASURE_SECONDS = 0.05
# Rough costs on a small server, in seconds.
_WORKER_START = 0.4
_HAND_OVER = 20e-6
_ROUND_TRIP = 80e-6


def measure_step_seconds(source: EnvSource, timeout: float, index: int = 0) -> float:
    """The mean cost of a block's step, resets included, on a copy that training never sees."""
    with random_play(source, 1, timeout, first_index=index) as play:
        return source.block / source.roster.size / play.steps_per_second(_MEASURE_SECONDS)


def best_worker_count(step_seconds: float, envs: int, total_steps: int, cores: int) -> int:
    """`envs` is how many step together, on average over the run."""
    if cores < 2 or os.name != "posix":
        return 0

    def run_seconds(workers: int) -> float:
        if workers == 0:
            return total_steps * step_seconds
        sweep = -(-envs // workers) * step_seconds + workers * _HAND_OVER + _ROUND_TRIP
        return _WORKER_START + total_steps / envs * sweep

    return min(range(min(most_workers(cores), envs) + 1), key=run_seconds)


def most_workers(cores: int) -> int:
    """With few cores the trainer, asleep most of the time, shares one; with more it gets its own."""
    return cores if cores <= 4 else cores - 1
