"""Train on several seeds, and score each winner in a plain Gymnasium loop on episodes of our own.

Arguments other than --seeds and --episodes are those of `evopuffer train`. Seconds cover the whole command.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import evopuffer


def mean_return(policy: evopuffer.Policy, episodes: int) -> float:
    returns = []
    with policy.make_env() as env:
        for seed in range(episodes):
            observation, info = env.reset(seed=seed)
            policy.reset()
            total, ended = 0.0, False
            while not ended:
                observation, reward, terminated, truncated, info = env.step(policy.act(observation, info=info))
                total, ended = total + float(reward), terminated or truncated
            returns.append(total)
    return statistics.fmean(returns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
    parser.add_argument("--episodes", type=int, default=100, help="for each winner")
    options, arguments = parser.parse_known_args()
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "evopuffer", "train", *arguments]
            command += ["--train.seed", str(seed), "--train.run_dir", folder]
            start = time.perf_counter()
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            seconds = time.perf_counter() - start
            summary = json.loads(Path(folder, "summary.json").read_text())
            score = mean_return(evopuffer.load_policy(folder), options.episodes)
            overhead = summary["profile"]["evolution"] + summary["profile"]["saving"]
            births = map(json.loads, Path(folder, "lineage.jsonl").read_text().splitlines())
            kinds = Counter(kind for birth in births for kind in {each["kind"] for each in birth["mutations"]})
            print(
                f"seed {seed}: {score:.4g} (reported {summary['score']:.4g}), "
                f"{summary['steps']:,} steps, {seconds:.0f} s, "
                f"evolution and saving {overhead / summary['seconds']:.1%} of the run, "
                f"children by mutation: {dict(sorted(kinds.items()))}",
                flush=True,
            )


if __name__ == "__main__":
    main()
