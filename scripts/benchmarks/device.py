"""Steps per second with the env and all of PPO on one device, beside rejax, and on Pong beside Stable-Baselines3.

The work is that of reference.yaml, on `tensor/cartpole`, with rollouts of 32 steps in 8 minibatches. Whole generations
are timed, with their fitness, logs and checkpoints. Start-up, the first generation and rejax's compiling are not.
"""

import argparse
import statistics
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path

import peers
import pixels
from workload import CONFIG, in_a_fresh_process, steady_rate

import evopuffer
from evopuffer.config.changes import by_key_path
from evopuffer.config.loading import load_config, load_settings
from evopuffer.config.schema import Config
from evopuffer.learners.torch import graphs
from evopuffer.machine import usable_cores

HORIZON, MINIBATCHES, GENERATIONS = 32, 8, 3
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


def ours(config: Config) -> float:
    with tempfile.TemporaryDirectory() as folder:
        evopuffer.train(load_config(config, {("train", "run_dir"): folder}), quiet=True)
        if graphs.eager_steps:
            raise RuntimeError(f"these steps were not captured: {sorted(graphs.eager_steps)}")
        return steady_rate(Path(folder))


def against_rejax(config: Config, updates: int, rejax: str | None, rounds: int, target: str) -> list[Row]:
    members, rates = config.population.size, []
    for _ in range(rounds):
        rate = in_a_fresh_process(ours, config)
        rates.append((rate, peers.rejax(rejax, config, members, (GENERATIONS - 1) * updates) if rejax else 0))
    name = f"{members} x {config.env.num_envs:,} envs"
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
    device, scale = options.device, 128 if options.small else 1

    def updates(members: int) -> int:
        return 1 if options.small else 40 if device == "cuda" else max(16 // members, 3)

    rows = [("tests", options.tests, "passed")]
    for members, target in ((1, ""), (8, "5,000,000"))[options.small :]:
        config = workload(device, members, 2048 // scale, updates(members))
        rows += against_rejax(config, updates(members), options.rejax, options.rounds, target)
    rows += [pong(device)] if device == "cuda" else []
    print(f"\n{'on ' + device:50} {'measured':>26}  target on a GPU")
    for name, figure, target in rows:
        print(f"{name:50} {figure:>26}  {target}")


if __name__ == "__main__":
    main()
