"""`workers: auto`: measure the env, then take the worker count with the shortest predicted run."""

import os
import statistics
import time

import numpy as np

from evopuffer.sources.batch import Buffers, BufferShape, EnvSource

_MEASURE_SECONDS = 0.1
_MEASURE_STEPS = 200
# Rough costs on a small server, in seconds.
_WORKER_START = 0.4
_HAND_OVER = 20e-6
_ROUND_TRIP = 80e-6


def measure_step_seconds(source: EnvSource) -> float:
    """The mean cost of a step, resets included, on a copy that training never sees."""
    head = source.action_codec.head
    buffers = Buffers(BufferShape(1, source.observation_codec.size, head.action_size))
    buffers.active[:] = True
    rng = np.random.default_rng(0)
    batch = source.open_batch(buffers, np.arange(1))
    costs: list[float] = []
    try:
        batch.reset()
        while len(costs) < 3 or (len(costs) < _MEASURE_STEPS and sum(costs) < _MEASURE_SECONDS):
            buffers.actions[0] = rng.integers(head.size) if head.discrete else rng.uniform(-1, 1, head.size)
            start = time.perf_counter()
            batch.step()
            costs.append(time.perf_counter() - start)
    finally:
        batch.close()
    # The first step pays for imports and caches.
    return statistics.fmean(costs[1:])


def best_worker_count(step_seconds: float, envs: int, total_steps: int, cores: int) -> int:
    """`envs` is how many step together, on average over the run."""
    if cores < 2 or os.name != "posix":
        return 0

    def run_seconds(workers: int) -> float:
        if workers == 0:
            return total_steps * step_seconds
        sweep = -(-envs // workers) * step_seconds + workers * _HAND_OVER + _ROUND_TRIP
        return _WORKER_START + total_steps / envs * sweep

    # With few cores the trainer, asleep most of the time, shares one; with more it gets its own.
    most = cores if cores <= 4 else cores - 1
    return min(range(min(most, envs) + 1), key=run_seconds)
