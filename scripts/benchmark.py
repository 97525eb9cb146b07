"""Steps per second on the reference workload, beside Stable-Baselines3 in the same run.

Both sides get two cores, and neither is timed while it starts up. Run it on an idle machine.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import evopuffer
from evopuffer.config.loading import load_config

CORES = 2
WORKLOAD = "reference.yaml"
# About ten seconds of work for each.
STEPS = {"sb3": 200_000, "fused": 4_000_000, "stacked": 1_200_000}


def steady_rate(run_dir: Path) -> float:
    """Of a whole run, so fitness, logs and checkpoints are timed too. The first generation is the warm-up."""
    first, *_, last = map(json.loads, (run_dir / "generations.jsonl").read_text().splitlines())
    # Steps that were only played, to top up a fitness, cost time here but are not counted.
    trained = (last["steps"] - last["evaluation_steps"]) - (first["steps"] - first["evaluation_steps"])
    return trained / (last["seconds"] - first["seconds"])


def evopuffer_rate(engine: str, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        train = {"engine": engine, "device": "cpu", "threads": CORES, "total_steps": steps, "run_dir": folder}
        config = load_config(WORKLOAD, {("train", key): value for key, value in train.items()})
        return steady_rate(evopuffer.train(config, quiet=True).run_dir)


def sb3_rate(steps: int, seed: int, barrier: Any) -> float:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    config = load_config(WORKLOAD)
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", config.env.num_envs, seed),
        n_steps=config.ppo.horizon,
        batch_size=config.ppo.minibatch_size,
        n_epochs=config.ppo.epochs,
        policy_kwargs={"net_arch": {"pi": config.network.hidden, "vf": config.network.hidden}},
        device="cpu",
        seed=seed,
    )
    model.learn(config.rollout_steps)
    barrier.wait()
    before, start = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)


def measure(name: str, steps: int) -> float:
    """In fresh processes, so that no contender inherits another's threads or memory."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(CORES, context) as pool, context.Manager() as manager:
        if name != "sb3":
            return pool.submit(evopuffer_rate, name, steps).result()
        barrier = manager.Barrier(CORES)
        futures = [pool.submit(sb3_rate, steps // CORES, seed, barrier) for seed in range(CORES)]
        return sum(future.result() for future in futures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the steps of every measurement")
    options = parser.parse_args()

    rates: dict[str, list[float]] = {name: [] for name in STEPS}
    for number in range(1, options.rounds + 1):
        for name, steps in STEPS.items():
            rates[name].append(measure(name, int(steps * options.scale)))
        print(f"round {number}:", ", ".join(f"{name} {each[-1]:,.0f}" for name, each in rates.items()), flush=True)
    print(f"\n{'median':8} {'steps/s':>9} {'ratio':>6}")
    for name, each in rates.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(each, rates["sb3"], strict=True))
        print(f"{name:8} {statistics.median(each):9,.0f} {ratio:6.1f}")


if __name__ == "__main__":
    main()
