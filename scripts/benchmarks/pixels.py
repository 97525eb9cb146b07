"""Atari from pixels: steps per second beside Stable-Baselines3, and what compression saves and costs.

All have two cores, and pong.yaml's network and PPO settings. evopuffer trains two members. SB3 is run both as it comes,
one agent on two threads, and as two single-thread processes. Run it on an idle machine.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from workload import CORES, steady_rate

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.config.schema import Config
from evopuffer.envs.lookup import find_adapter
from evopuffer.envs.random_play import random_play
from evopuffer.ppo.frames import Compression, FrameStore

COMPRESSIONS: tuple[Compression, ...] = ("none", "zstd", "lz4")
TIMED_ROLLOUTS = 2


def workload(changes: dict[str, Any]) -> Config:
    """Neither side evaluates or saves, and both run every epoch."""
    fixed = {"population.size": CORES, "evolution.strategy": "none", "ppo.target_kl": None, "train.device": "cpu"}
    fixed |= {"env.num_envs": 8}
    fixed |= {"fitness.max_episode_steps": 1, "evolution.generations": TIMED_ROLLOUTS + 1, "train.threads": CORES}
    fixed |= {"train.checkpoint_every": 1000, "env.evaluation.num_envs": 1, "fitness.score_episodes": 1}
    return load_settings("pong.yaml", {tuple(key.split(".")): value for key, value in (fixed | changes).items()})


def ours(compression: Compression, device: str = "cpu", cores: int = CORES) -> tuple[float, bytes]:
    """Return the steps per second, and the weights that it ends with."""
    steps = CORES * (TIMED_ROLLOUTS + 1) * workload({}).rollout_steps + 100
    with tempfile.TemporaryDirectory() as folder:
        settings = {"train.compression": compression, "train.total_steps": steps, "train.run_dir": folder}
        run_dir = evopuffer.train(
            workload(settings | {"env.workers": cores, "train.device": device}), quiet=True
        ).run_dir
        return steady_rate(run_dir), (run_dir / "best/policy.safetensors").read_bytes()


def sb3(seed: int, threads: int, barrier: Any, device: str = "cpu") -> float:
    import ale_py
    import gymnasium
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    gymnasium.register_envs(ale_py)
    torch.set_num_threads(threads)
    config = workload({})
    envs = VecFrameStack(make_atari_env(config.env.id, config.env.num_envs, seed, env_kwargs={"frameskip": 1}), 4)
    ppo = config.ppo
    model = PPO(
        "CnnPolicy", envs, n_steps=ppo.horizon, batch_size=ppo.minibatch_size, n_epochs=ppo.epochs, device=device
    )
    model.learn(config.rollout_steps)
    barrier.wait()
    start = time.perf_counter()
    model.learn(TIMED_ROLLOUTS * config.rollout_steps, reset_num_timesteps=False)
    return TIMED_ROLLOUTS * config.rollout_steps / (time.perf_counter() - start)


def one_round() -> dict[str, float]:
    """Time each contender in a fresh process, so that none inherits another's threads or memory."""
    context, rates, weights = multiprocessing.get_context("spawn"), {}, set()
    with ProcessPoolExecutor(CORES, context, max_tasks_per_child=1) as pool, context.Manager() as manager:
        rates["sb3"] = pool.submit(sb3, 0, CORES, manager.Barrier(1)).result()
        rates["2 x sb3"] = sum(pool.map(sb3, range(CORES), [1] * CORES, [manager.Barrier(CORES)] * CORES))
        for compression in COMPRESSIONS:
            rates[compression], trained = pool.submit(ours, compression).result()
            weights.add(trained)
    if len(weights) > 1:
        raise SystemExit("compression changed the weights")
    return rates


def print_savings(game: str) -> None:
    """Print what compression saves on one rollout of random play, from the middle of a game."""
    config = workload({"env.id": game})
    adapter = find_adapter(config.env)
    stores = {name: FrameStore(adapter.agent_spec.first_codecs.observations.images, name) for name in COMPRESSIONS}
    stacks = numbers = 0
    with random_play(adapter, config.env.num_envs, 60) as play:
        play.run(200)
        for _ in range(config.ppo.horizon + 1):
            play.run(1)
            stacks += play.buffers.pixels.nbytes
            numbers += np.array([store.add(play.buffers.pixels) for store in stores.values()])[0].nbytes
    savings = ", ".join(f"{name} {1 - (store.nbytes + numbers) / stacks:.1%}" for name, store in stores.items())
    print(f"{game}: below {stacks / 1e6:.1f} MB of uint8 stacks by: {savings}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    count = parser.parse_args().rounds
    for game in ("ALE/Pong-v5", "ALE/MsPacman-v5"):
        print_savings(game)
    rounds = []
    for number in range(1, count + 1):
        rounds.append(one_round())
        print(f"round {number}:", ", ".join(f"{name} {rate:.0f}" for name, rate in rounds[-1].items()), flush=True)
    print(f"\n{'median':8} {'steps/s':>8} {'to sb3':>7} {'to 2 x sb3':>11} {'time against none':>18}")
    for name in rounds[0] if rounds else ():
        figures = [
            (rates[name], *(rates[name] / rates[peer] for peer in ("sb3", "2 x sb3", "none"))) for rates in rounds
        ]
        rate, to_one, to_two, to_none = map(statistics.median, zip(*figures, strict=True))
        print(f"{name:8} {rate:8.0f} {to_one:7.2f} {to_two:11.2f} {1 / to_none - 1:+18.1%}")
    print("the weights were the same, bit for bit, under every compression" if rounds else "")


if __name__ == "__main__":
    main()
