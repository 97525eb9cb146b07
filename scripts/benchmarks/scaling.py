"""Time and peak memory of a whole command, with ten times the members, and with ten times the envs for each.

Every member takes as many rollouts in each. Other arguments override the workload's settings. Run it when idle.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from training_command import command
from workload import CONFIG, steady_rate

from evopuffer.config.loading import load_settings

SHAPES = ((8, 16), (80, 16), (8, 160))
ROLLOUTS, GENERATIONS = 24, 4


def measure(members: int, envs: int, arguments: list[str]) -> tuple[float, float]:
    """Seconds for a rollout of every member, with its share of the generation's other work, and megabytes."""
    steps = members * envs * load_settings(CONFIG).ppo.horizon
    settings = {"population.size": members, "env.num_envs": envs}
    settings |= {"train.total_steps": steps * ROLLOUTS, "evolution.generations": GENERATIONS}
    flags = ["--config", CONFIG, *(f"--{key}={json.dumps(value)}" for key, value in settings.items()), *arguments]
    with tempfile.TemporaryDirectory() as folder:
        with subprocess.Popen(command(flags, 0, folder), stdout=subprocess.DEVNULL) as run:
            _, status, usage = os.wait4(run.pid, 0)
        if status:
            raise SystemExit("the run failed")
        # Linux counts in KiB.
        return steps / steady_rate(Path(folder)), usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=3)
    options, arguments = parser.parse_known_args()
    rounds = [[measure(*shape, arguments) for shape in SHAPES] for _ in range(options.rounds)]
    print(f"{'members':>7} {'envs':>5} {'s a rollout':>11} {'MB':>5} {'times the memory':>17}  times the time")
    for place, (members, envs) in enumerate(SHAPES):
        figures = [(*costs[place], costs[place][1] / costs[0][1], costs[place][0] / costs[0][0]) for costs in rounds]
        seconds, megabytes, more_memory, more_time = map(statistics.median, zip(*figures, strict=True))
        by_round = ", ".join(f"{figure[-1]:.1f}" for figure in figures)
        print(
            f"{members:7} {envs:5} {seconds:11.3f} {megabytes:5.0f} {more_memory:17.1f}  {more_time:.1f} ({by_round})"
        )


if __name__ == "__main__":
    main()
