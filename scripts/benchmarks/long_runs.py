"""How CPU time, bytes written and memory grow with a run's length, and what the start-up check of an env costs.

Run it on an idle Linux machine.
"""

import argparse
import tempfile
import time
from typing import Any

import psutil

import evopuffer
from evopuffer.config.loading import load_config
from evopuffer.envs.check import warn_of_faults
from evopuffer.envs.lookup import find_adapters

MEMBERS, ENVS, HORIZON = 4, 4, 32
GENERATIONS = (150, 1500)
LONG_GENERATION_ROLLOUTS = 10_000


def tiny_run(folder: str, generations: int, rollouts: int) -> dict[str, Any]:
    return {
        "env": {"id": "native/cartpole", "num_envs": ENVS, "kwargs": {"max_episode_steps": 16}},
        "population": {"size": MEMBERS},
        "network": {"hidden": [16, 16]},
        "ppo": {"horizon": HORIZON},
        "evolution": {"generations": generations, "architecture": {"rate": 0}},
        "train": {"total_steps": rollouts * MEMBERS * ENVS * HORIZON, "run_dir": folder},
    }


def cost_of(generations: int) -> tuple[float, int]:
    """Return the CPU seconds and the bytes written, for a run with one rollout in each generation."""
    process = psutil.Process()
    with tempfile.TemporaryDirectory() as folder:
        seconds, written = time.process_time(), process.io_counters().write_chars
        evopuffer.train(tiny_run(folder, generations, generations), quiet=True)
        return time.process_time() - seconds, process.io_counters().write_chars - written


def megabytes_in_one_generation() -> list[float]:
    sizes = []
    with (
        tempfile.TemporaryDirectory() as folder,
        evopuffer.Trainer(tiny_run(folder, 1, LONG_GENERATION_ROLLOUTS + 10), quiet=True) as trainer,
    ):
        for rollout in range(1, LONG_GENERATION_ROLLOUTS + 1):
            trainer.collect()
            trainer.update()
            trainer.log()
            if rollout % (LONG_GENERATION_ROLLOUTS // 5) == 0:
                sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    config = load_config({"env": {"id": "CartPole-v1"}})
    adapter = find_adapters(config).training
    start = time.perf_counter()
    warn_of_faults(config, adapter, config.population.size)
    print(f"the start-up check of CartPole-v1: {time.perf_counter() - start:.2f} s")

    # The first run takes the time of the imports.
    cost_of(5)
    (short_seconds, short_bytes), (long_seconds, long_bytes) = map(cost_of, GENERATIONS)
    print(f"CPU seconds: {short_seconds:.1f} and {long_seconds:.1f}, {long_seconds / short_seconds:.1f} times")
    print(f"MB written: {short_bytes / 1e6:.0f} and {long_bytes / 1e6:.0f}, {long_bytes / short_bytes:.1f} times")
    print("MB in memory through one generation:", ", ".join(f"{size:.1f}" for size in megabytes_in_one_generation()))


if __name__ == "__main__":
    main()
