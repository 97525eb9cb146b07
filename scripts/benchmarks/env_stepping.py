"""Env steps per second with no learning: evopuffer's stepping beside a plain loop and Gymnasium's vector envs.

Every figure is the median over rounds, and every ratio the median of ratios within a round. Run it on an idle machine.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np
from workload import CORES

import evopuffer
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.lookup import find_adapter
from evopuffer.envs.random_play import random_play

ENVS = 128
# Gymnasium's async vector takes a process for each env, and is at its best with few.
ASYNC_ENVS = 8
NATIVE_ENVS = 1024

Contenders = dict[str, Callable[[float], float]]


class SlowResets(gymnasium.Wrapper[Any, Any, Any, Any]):
    """CartPole, but one reset in 50 computes for 20 ms, as when a simulator loads a new level."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        outcome = self.env.reset(seed=seed, options=options)
        if self.np_random.random() < 1 / 50:
            until = time.thread_time() + 0.02
            while time.thread_time() < until:
                pass
        return outcome


def timed(sweep: Callable[[int], object], envs: int, seconds: float) -> float:
    sweep(0)
    start, sweeps = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < seconds:
        sweeps += 1
        sweep(sweeps)
    return sweeps * envs / spent


@cache
def _plain_envs(env_id: str, count: int) -> tuple[list[gymnasium.Env[Any, Any]], list[list[Any]]]:
    envs = [gymnasium.make(env_id, disable_env_checker=True) for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    actions = [[env.action_space.sample() for env in envs] for _ in range(211)]
    return envs, [[action if action.shape else int(action) for action in row] for row in actions]


def plain_loop(env_id: str, seconds: float, count: int = ENVS) -> float:
    envs, actions = _plain_envs(env_id, count)

    def sweep(number: int) -> None:
        for env, action in zip(envs, actions[number % len(actions)], strict=True):
            if any(env.step(action)[2:4]):
                env.reset()

    return timed(sweep, count, seconds)


def gymnasium_vector(env_id: str, mode: str, envs: int, seconds: float) -> float:
    """Steps that are spent on a reset count, which flatters it a little."""
    options: dict[str, Any] = {} if mode == "vector_entry_point" else {"disable_env_checker": True}
    with closing(gymnasium.make_vec(env_id, envs, mode, **options)) as vector:
        actions = [vector.action_space.sample() for _ in range(211)]
        vector.reset(seed=0)
        return timed(lambda number: vector.step(actions[number % len(actions)]), envs, seconds)


def ours(env_id: str, workers: int, envs: int, seconds: float) -> float:
    with random_play(find_adapter(EnvConfig(id=env_id)), envs, 60, workers, CORES) as play:
        return play.steps_per_second(seconds)


def collection(surplus: int, seconds: float) -> float:
    """Time real rollouts, inference included, under a policy that is all but frozen so that episodes stay short."""
    env = {"id": f"{__file__}:SlowResets", "workers": CORES, "surplus_envs": surplus}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"population": {"size": 4}, "evolution": {"strategy": "none", "generations": 3}}
        train = {"total_steps": int(max(seconds, 1) * 50_000), "run_dir": folder}
        result = evopuffer.train({"env": env, "ppo": {"learning_rate": 1e-9}, "train": train, **settings}, quiet=True)
        profile = json.loads((result.run_dir / "summary.json").read_text())["profile"]
        return result.steps / (profile["env"] + profile["inference"])


def on_one_core(measure: Callable[[float], float], seconds: float) -> float:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        return measure(seconds)
    finally:
        os.sched_setaffinity(0, cores)


def contests() -> dict[str, Contenders]:
    """In each comparison, the first contender is what the others are compared with."""
    stepping: dict[str, Contenders] = {
        env_id: {
            "plain loop": partial(plain_loop, env_id),
            "Gymnasium sync": partial(gymnasium_vector, env_id, "sync", ENVS),
            "Gymnasium async": partial(gymnasium_vector, env_id, "async", ASYNC_ENVS),
            "evopuffer serial": partial(ours, env_id, 0, ENVS),
            "evopuffer pool": partial(ours, env_id, CORES, ENVS),
        }
        for env_id in ("CartPole-v1", "Acrobot-v1", "LunarLander-v3")
    }
    numpy_vector = partial(gymnasium_vector, "CartPole-v1", "vector_entry_point", NATIVE_ENVS)
    return stepping | {
        "slow-resets": {"lockstep": partial(collection, 0), "surplus envs": partial(collection, 16)},
        "native": {
            "Gymnasium NumPy": partial(on_one_core, numpy_vector),
            "native/cartpole": partial(on_one_core, partial(ours, "native/cartpole", 0, NATIVE_ENVS)),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="*", help=f"some of: {', '.join(contests())}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    options = parser.parse_args()
    for title in options.contests or contests():
        contenders = contests()[title]
        if title == "slow-resets":
            collection(0, 0)  # So that compiling is not timed.
        rates = np.array([[measure(options.seconds) for measure in contenders.values()] for _ in range(options.rounds)])
        print(f"\n{title:18} {'steps/s':>11} {'ratio':>6}  ratio in each round")
        for name, contender_rates in zip(contenders, rates.T, strict=True):
            ratios = contender_rates / rates[:, 0]
            by_round = " ".join(f"{ratio:.2f}" for ratio in ratios)
            print(
                f"{name:18} {statistics.median(contender_rates):11,.0f} {statistics.median(ratios):6.2f}  {by_round}",
                flush=True,
            )


if __name__ == "__main__":
    main()
