"""Steps per second with the env and all of PPO on one device, beside rejax, and on Pong beside Stable-Baselines3.

The default search on `tensor/cartpole` is timed over a whole run, with its final evaluation. The other work is that of
reference.yaml on that env, with rollouts of 32 steps in 8 minibatches, which is also rejax's work. There whole
generations are timed, with their fitness, logs and checkpoints, but not the first. Start-up and compiling never are.
"""

import argparse
import json
import statistics
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import peers
import pixels
from torch.utils._python_dispatch import TorchDispatchMode
from workload import CONFIG, in_a_fresh_process, steady_rate

import evopuffer
from evopuffer.config.changes import by_key_path
from evopuffer.config.loading import load_config, load_settings
from evopuffer.config.schema import Config
from evopuffer.learners.torch import graphs
from evopuffer.machine import usable_cores
from evopuffer.ppo import objective

HORIZON, MINIBATCHES, GENERATIONS, TIMED_UPDATES = 32, 8, 3, 40
NOT_RUN = "not run"

Row = tuple[str, str, str]


def workload(device: str, members: int, envs: int, updates: int) -> Config:
    """Each generation has `updates` rollouts."""
    settings = {
        "env.id": "tensor/cartpole",
        "env.num_envs": envs,
        "population.size": members,
        "ppo.horizon": HORIZON,
        "ppo.minibatch_size": envs * HORIZON // MINIBATCHES,
        "evolution.generations": GENERATIONS,
        "fitness.min_episodes": 1,
        "fitness.pick_episodes": 0,
        "fitness.score_episodes": 1,
        "train.total_steps": members * (GENERATIONS * updates * envs * HORIZON + 500),
        "train.device": device,
    }
    return load_settings(CONFIG, by_key_path(settings))


def defaults(device: str, steps: int) -> Config:
    return load_settings({"env": {"id": "tensor/cartpole"}, "train": {"total_steps": steps, "device": device}})


def ours(config: Config, is_whole: bool = False) -> tuple[float, float]:
    """Return the steps per second, and the winner's score."""
    with tempfile.TemporaryDirectory() as folder:
        result = evopuffer.train(load_config(config, {("train", "run_dir"): folder}), quiet=True)
        if graphs.eager_steps:
            raise RuntimeError(f"these steps were not captured: {sorted(graphs.eager_steps)}")
        seconds = json.loads(Path(folder, "summary.json").read_text())["seconds"]
        return result.steps / seconds if is_whole else steady_rate(Path(folder)), result.score


class _Operations(TorchDispatchMode):
    """Counts the operations that launch a kernel."""

    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not operation.is_view
        return operation(*args, **kwargs or {})


def operations_per_step(config: Config) -> float:
    """Count the second rollout and its update, in a GPU's batches but without graphs, which would hide them."""
    objective._SAMPLES_AT_ONCE["cpu"] = objective._SAMPLES_AT_ONCE["gpu"]
    graphs.has_graphs = lambda link: False
    with (
        tempfile.TemporaryDirectory() as folder,
        evopuffer.Trainer(load_config(config, {("train", "run_dir"): folder}), quiet=True) as trainer,
    ):
        for _ in range(2):
            with _Operations() as operations:
                trainer.collect()
                trainer.update()
            trainer.log()
    return operations.count / (config.population.size * config.rollout_steps)


def against_rejax(name: str, rates: list[tuple[float, float]], target: str = "") -> list[Row]:
    """`rates` has ours and rejax's in each round."""
    ratios = [rate / theirs for rate, theirs in rates if theirs]
    by_round = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    return [
        (f"{name}, steps/s", f"{statistics.median(rate for rate, _ in rates):,.0f}", target),
        (
            f"{name}, times rejax",
            f"{statistics.median(ratios):.2f} ({by_round})" if ratios else NOT_RUN,
            "above 1" if target else "",
        ),
    ]


def default_search(device: str, steps: int, rejax: str | None, rounds: int) -> list[Row]:
    """rejax trains one agent on as many envs as the population has."""
    config = defaults(device, steps)
    rates, scores, peer = [], [], workload(device, 1, config.batch_envs, TIMED_UPDATES)
    for seed in range(rounds):
        rate, score = in_a_fresh_process(ours, load_config(config, {("train", "seed"): seed}), True)
        rates.append((rate, peers.rejax(rejax, peer, 1, TIMED_UPDATES) if rejax else 0))
        scores.append(f"{score:.0f}")
    return [
        *against_rejax(f"the defaults for {steps:.0e} steps", rates, "5,000,000"),
        ("their scores", ", ".join(scores), "500"),
    ]


def same_work(device: str, members: int, envs: int, updates: int, rejax: str | None, rounds: int) -> list[Row]:
    config, rates = workload(device, members, envs, updates), []
    for _ in range(rounds):
        rate, _ = in_a_fresh_process(ours, config)
        rates.append((rate, peers.rejax(rejax, config, members, (GENERATIONS - 1) * updates) if rejax else 0))
    return against_rejax(f"plain PPO, {members} x {envs:,} envs", rates)


def pong(device: str) -> Row:
    figure, cores = NOT_RUN, len(usable_cores())
    if all(map(find_spec, ("ale_py", "cv2", "stable_baselines3"))):
        rate, _ = in_a_fresh_process(pixels.ours, "none", device, cores)
        figure = f"{rate / pixels.sb3(0, cores, threading.Barrier(1), device):.2f}"
    return "Pong, times Stable-Baselines3", figure, "at least 2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--rejax", metavar="PYTHON", help="the Python of an environment that has rejax")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--small", action="store_true", help="do so little work that the figures mean nothing")
    parser.add_argument("--tests", default=NOT_RUN, help="the tests' outcome, for the table's first row")
    options = parser.parse_args()
    device, rejax, rounds = options.device, options.rejax, options.rounds
    rows = [("tests", options.tests, "passed")]
    if options.small:
        rows += default_search(device, 10_000, rejax, rounds) + same_work(device, 2, 16, 1, rejax, rounds)
    else:
        rows += default_search(device, 10**9 if device == "cuda" else 10**6, rejax, rounds)
        for members in (1, 8) if device == "cuda" else (1,):
            updates = TIMED_UPDATES if device == "cuda" else 16
            rows += same_work(device, members, 2048, updates, rejax, rounds)
    steps = 10_000 if options.small else 10**9
    count = in_a_fresh_process(operations_per_step, defaults(device, steps))
    rows += [(f"operations for an env step, at {steps:.0e} steps", f"{count:.3f}", "at most 0.05")]
    rows += [pong(device)] if device == "cuda" else []
    print(f"\n{'on ' + device:50} {'measured':>26}  target on a GPU")
    for name, figure, target in rows:
        print(f"{name:50} {figure:>26}  {target}")


if __name__ == "__main__":
    main()
