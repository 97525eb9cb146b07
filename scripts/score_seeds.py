"""Train on several seeds, and score each winner in a plain Gymnasium loop on episodes of our own.

Arguments other than --seeds are those of `evopuffer train`. Seconds cover the whole command.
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

EPISODES = 100


def mean_return(policy: evopuffer.Policy) -> float:
    returns = []
    with policy.make_env() as env:
        for seed in range(EPISODES):
            observation, _ = env.reset(seed=seed)
            policy.reset()
            total, ended = 0.0, False
            while not ended:
                observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
                total, ended = total + float(reward), terminated or truncated
            returns.append(total)
    return statistics.fmean(returns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
    options, arguments = parser.parse_known_args()
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "evopuffer", "train", *arguments]
            command += ["--train.seed", str(seed), "--train.run_dir", folder]
            start = time.perf_counter()
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            seconds = time.perf_counter() - start
            summary = json.loads(Path(folder, "summary.json").read_text())
            births = map(json.loads, Path(folder, "lineage.jsonl").read_text().splitlines())
            kinds = Counter(kind for birth in births for kind in {each["kind"] for each in birth["mutations"]})
            print(
                f"seed {seed}: {mean_return(evopuffer.load_policy(folder)):.1f} (reported {summary['score']:.1f}), "
                f"{summary['steps']:,} steps, {seconds:.0f} s, "
                f"overhead {summary['overhead_seconds']:.2f} of {summary['seconds']:.1f} s, "
                f"children by mutation: {dict(sorted(kinds.items()))}",
                flush=True,
            )


if __name__ == "__main__":
    main()
