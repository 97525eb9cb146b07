"""Steps per second on the reference workload, beside other libraries and the limits, all in the same run.

All get two cores. Only the whole command is timed with its start-up. Run it on an idle machine.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import peers
from training_command import train
from workload import CONFIG, CORES, flops_per_step, in_a_fresh_process, steady_rate

import evopuffer
from evopuffer.callbacks import Generation
from evopuffer.config.changes import by_key_path
from evopuffer.config.loading import load_settings
from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.envs.lookup import find_adapters
from evopuffer.networks.spec import templates_for


def _workload(name: str | evopuffer.Config, changes: dict[str, Any]) -> evopuffer.Config:
    return load_settings(name, by_key_path({"train.device": "cpu", "train.threads": CORES} | changes))


def _rate(config: evopuffer.Config) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return steady_rate(evopuffer.train(load_settings(config, {("train", "run_dir"): folder}), quiet=True).run_dir)


def ours(name: str | evopuffer.Config, changes: dict[str, Any]) -> float:
    return in_a_fresh_process(_rate, _workload(name, changes))


def whole_command() -> float:
    with tempfile.TemporaryDirectory() as folder:
        seconds = train(["--config", CONFIG, "--train.device=cpu"], 0, folder)
        return json.loads(Path(folder, "summary.json").read_text())["steps"] / seconds


def default_search() -> float:
    """A whole run on the workload's env with nothing set, by its own clock."""
    with tempfile.TemporaryDirectory() as folder:
        train(["native/cartpole"], 0, folder)
        summary = json.loads(Path(folder, "summary.json").read_text())
        return summary["steps"] / summary["seconds"]


def cartpole(rejax: str | None) -> dict[str, float]:
    config = _workload(CONFIG, {})
    (template,) = templates_for(config.network, find_adapters(config).training.agent_spec).values()
    with peers.every_core() as rate:
        rates = {"rejax": rate(peers.rejax, rejax, config, config.population.size // CORES, 120)} if rejax else {}
        return rates | {
            "whole command": whole_command(),
            "default search": default_search(),
            "fused engine": ours(CONFIG, {}),
            "on one thread": ours(CONFIG, {"train.threads": 1, "train.total_steps": 2e6, "evolution.generations": 10}),
            "stacked engine": ours(CONFIG, {"train.engine": "stacked", "train.total_steps": 400_000}),
            "Stable-Baselines3": rate(peers.sb3, "CartPole-v1", 40_000),
            "sgemm limit": rate(peers.sgemm_flops, 100) / flops_per_step(template.spec, config.ppo.epochs),
        }


def memory(rejax: str | None) -> dict[str, float]:
    """memory.yaml as it is, for its first generations, and then with the plain PPO that RecurrentPPO has."""
    brief = {"train.total_steps": 34_000, "evolution.generations": 4, "evolution.architecture.rate": 0}
    plain: dict[str, Any] = {f"ppo.{name}": value for name, value in PLAIN_PPO.items()} | {"ppo.target_kl": None}
    plain |= {"evolution.strategy": "none", "population.size": CORES, "evolution.generations": 4}
    with peers.every_core() as rate:
        return {
            "stacked engine": ours("memory.yaml", brief | {"train.engine": "stacked"}),
            "fused engine": ours("memory.yaml", brief),
            "fused, plain PPO": ours("memory.yaml", plain | {"train.total_steps": 200_000}),
            "RecurrentPPO": rate(peers.recurrent_ppo, _workload("memory.yaml", plain), 4096),
        }


def acrobot(rejax: str | None) -> dict[str, float]:
    """The workload's second and third generations. The contenders take turns, since a shared machine's speed can
    halve from one second to the next. A trainer's clock stands still between its calls.
    """
    env_id, whole, turns = "Acrobot-v1", load_settings(CONFIG), []
    with tempfile.TemporaryDirectory() as folder, peers.every_core() as rate:
        with evopuffer.Trainer(_workload(CONFIG, {"env.id": env_id, "train.run_dir": folder}), quiet=True) as trainer:
            generation: Generation | None = next(trainer.generations())
            while not generation or generation.number < 3:
                turns.append([rate(peers.sb3, env_id, whole.rollout_steps), rate(peers.raw_env, env_id, 0.5)])
                trainer.collect()
                trainer.update()
                generation = trainer.log()
        theirs, raw = map(statistics.harmonic_mean, zip(*turns, strict=True))
        return {"Stable-Baselines3": theirs, "fused engine": steady_rate(Path(folder)), "the env alone": raw}


# A round of each, with about ten seconds of work for every contender. Ratios are to the first, and shares of the last.
CONTESTS = {"cartpole": cartpole, "acrobot": acrobot, "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="*", help=f"some of: {', '.join(CONTESTS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rejax", metavar="PYTHON", help="the Python of an environment that has rejax")
    options = parser.parse_args()
    for title in options.contests or CONTESTS:
        rounds = [CONTESTS[title](options.rejax) for _ in range(options.rounds)]
        first, *_, last = rounds[0]
        print(f"\n{title:18} {'steps/s':>9} {'ratio':>6} {'share':>6}  ratio and share in each round")
        for name in rounds[0]:
            figures = [(rates[name], rates[name] / rates[first], rates[name] / rates[last]) for rates in rounds]
            rate, ratio, share = map(statistics.median, zip(*figures, strict=True))
            by_round = ", ".join(f"{ratio:.2f} {share:.0%}" for _, ratio, share in figures)
            print(f"{name:18} {rate:9,.0f} {ratio:6.2f} {share:6.0%}  {by_round}", flush=True)


if __name__ == "__main__":
    main()
