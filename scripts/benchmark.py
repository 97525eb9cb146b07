"""Steps per second on the reference workload, beside other libraries and the limits, all in the same run.

All get two cores, and none is timed while it starts up. Run it on an idle machine.
"""

import argparse
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import peers
from workload import CONFIG, CORES, flops_per_step, steady_rate

import evopuffer
from evopuffer.config.loading import load_config
from evopuffer.policy.blueprint import blueprints_for
from evopuffer.sources.lookup import find_sources

from benchmark_envs import plain_loop


def _workload(env_id: str, engine: str, steps: int, folder: str) -> evopuffer.Config:
    train = {"engine": engine, "device": "cpu", "threads": CORES, "total_steps": steps, "run_dir": folder}
    return load_config(CONFIG, {("env", "id"): env_id} | {("train", key): value for key, value in train.items()})


def in_a_fresh_process(measure: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def native(engine: str, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return steady_rate(evopuffer.train(_workload("native/cartpole", engine, steps, folder), quiet=True).run_dir)


def beside_the_raw_env(env_id: str) -> tuple[float, float]:
    """The second generation of the workload, and plain loops over as many envs on both cores.

    A shared machine's speed drifts within seconds, so the two take turns, a rollout at a time.
    """
    raw: list[float] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool,
    ):
        config = _workload(env_id, "fused", load_config(CONFIG).train.total_steps, folder)
        loop = partial(plain_loop, env_id, 0.3, config.population.size * config.env.num_envs // CORES)
        with evopuffer.Trainer(config, quiet=True) as trainer:
            next(trainer.generations())
            while not raw or not trainer.log():
                raw.append(sum(job.result() for job in [pool.submit(loop) for _ in range(CORES)]))
                trainer.collect()
                trainer.update()
        return steady_rate(Path(folder)), statistics.harmonic_mean(raw[1:])


def sgemm_limit() -> float:
    config = load_config(CONFIG)
    (blueprint,) = blueprints_for(config.network, find_sources(config).training.roster).values()
    return peers.on_every_core(peers.sgemm_flops, 100) / flops_per_step(blueprint.spec, config.ppo.epochs)


def cartpole() -> dict[str, float]:
    return {
        "Stable-Baselines3": peers.on_every_core(peers.sb3, "CartPole-v1", 80_000),
        "fused engine": in_a_fresh_process(native, "fused", 4_000_000),
        "stacked engine": in_a_fresh_process(native, "stacked", 800_000),
        "AgileRL": peers.on_every_core(peers.agilerl, "CartPole-v1", 40_960),
        "sgemm limit": sgemm_limit(),
    }


def acrobot() -> dict[str, float]:
    theirs = peers.on_every_core(peers.sb3, "Acrobot-v1", 40_000)
    ours, raw = in_a_fresh_process(beside_the_raw_env, "Acrobot-v1")
    return {"Stable-Baselines3": theirs, "fused engine": ours, "the env alone": raw}


# A round of each, with about ten seconds of work for every contender. Ratios are to the first, and shares of the last.
CONTESTS = {"cartpole": cartpole, "acrobot": acrobot}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="*", help=f"some of: {', '.join(CONTESTS)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for title in options.contests or CONTESTS:
        rounds = [CONTESTS[title]() for _ in range(options.rounds)]
        first, *_, last = rounds[0]
        print(f"\n{title:18} {'steps/s':>9} {'ratio':>6} {'share':>6}  ratio and share in each round")
        for name in rounds[0]:
            figures = [(rates[name], rates[name] / rates[first], rates[name] / rates[last]) for rates in rounds]
            rate, ratio, share = map(statistics.median, zip(*figures, strict=True))
            each = ", ".join(f"{ratio:.2f} {share:.0%}" for _, ratio, share in figures)
            print(f"{name:18} {rate:9,.0f} {ratio:6.2f} {share:6.0%}  {each}", flush=True)


if __name__ == "__main__":
    main()
