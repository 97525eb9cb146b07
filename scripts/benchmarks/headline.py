"""The time until RL Zoo's score: a whole search on the defaults, beside one run of a peer on RL Zoo's tuned settings.

Both train on Gymnasium's own env, in a fresh process. evopuffer's time runs to its exit, and includes confirming the
score and scoring the winner; run that part when the machine is idle. zoo_peer.py says how a peer is timed. Each run is
saved as it ends, and the same command goes on from there.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from env_stepping import plain_loop
from training_command import train
from workload import CORES

# These are RL Zoo's published scores, and the steps of its runs.
ZOO = {
    "CartPole-v1": (500, 100_000),
    "Acrobot-v1": (-73.5, 1_000_000),
    "Pendulum-v1": (-172, 100_000),
    "LunarLander-v3": (242, 1_000_000),
    "Hopper-v5": (2410, 1_000_000),
    "HalfCheetah-v5": (5819, 1_000_000),
}
OURS, PEERS = "evopuffer", ("stable_baselines3", "sbx")
BUDGET_FACTOR = 2


def ours(env_id: str, seed: int) -> dict[str, Any]:
    score, steps = ZOO[env_id]
    with tempfile.TemporaryDirectory() as folder:
        seconds = train(
            [env_id, f"--train.target_fitness={score}", f"--train.total_steps={BUDGET_FACTOR * steps}"], seed, folder
        )
        summary = json.loads(Path(folder, "summary.json").read_text())
    outcome = {"seconds": seconds, "steps": summary["steps"], "has_reached": summary["ending"] == "target"}
    return outcome | {"score": summary["score"], "env_seconds": summary["steps"] / (CORES * plain_loop(env_id, 1, 8))}


def peer(python: str, library: str, env_id: str, seed: int, max_seconds: float) -> dict[str, Any]:
    command = [python, str(Path(__file__).with_name("zoo_peer.py")), library, env_id, str(ZOO[env_id][0]), str(seed)]
    command.append(str(max_seconds))
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])


def report(runs: list[dict[str, Any]]) -> None:
    """A run that ended without the score has a star."""
    medians: dict[str, dict[str, float]] = {library: {} for library in (OURS, *PEERS)}
    for env_id in ZOO:
        for library, by_env in medians.items():
            if found := [run for run in runs if (run["env"], run["library"]) == (env_id, library)]:
                by_env[env_id] = statistics.median(run.get("whole_run_seconds", run["seconds"]) for run in found)
                by_run = [f"{run['seconds']:.0f} s{'*' * (not run['has_reached'])} ({run['steps']:,})" for run in found]
                floor = statistics.median(run.get("env_seconds", 0) for run in found)
                last = (
                    f"the env alone {floor:.1f} s" if library == OURS else f"a whole run about {by_env[env_id]:.0f} s"
                )
                print(f"{env_id:15} {library:18} {', '.join(by_run)}; {last}")
    for library in PEERS:
        if tasks := medians[OURS].keys() & medians[library].keys():
            share = statistics.geometric_mean(medians[OURS][task] / medians[library][task] for task in tasks)
            print(f"on {len(tasks)} tasks, {share:.2f} of the time of a whole run of {library}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=ZOO, default=list(ZOO))
    parser.add_argument("--libraries", nargs="+", choices=[OURS, *PEERS], default=[OURS, PEERS[0]])
    parser.add_argument("--python", default=sys.executable, help="the Python of an environment that has the peer")
    parser.add_argument("--seeds", type=int, default=3, help="how many, counting from 0; 0 only reports")
    parser.add_argument("--peer-seconds", type=float, default=math.inf, help="a peer is stopped after this long")
    parser.add_argument("--out", type=Path, default=Path("runs/headline.jsonl"))
    options = parser.parse_args()
    options.out.parent.mkdir(exist_ok=True)
    options.out.touch()

    def saved() -> list[dict[str, Any]]:
        return list(map(json.loads, options.out.read_text().splitlines()))

    for seed in range(options.seeds):
        for key in (
            {"env": env, "library": library, "seed": seed} for env in options.envs for library in options.libraries
        ):
            if not any(key.items() <= run.items() for run in saved()):
                library, env_id = key["library"], key["env"]
                result = (
                    ours(env_id, seed)
                    if library == OURS
                    else peer(options.python, library, env_id, seed, options.peer_seconds)
                )
                with options.out.open("a") as file:
                    print(json.dumps(key | result), file=file)
    report(saved())


if __name__ == "__main__":
    main()
