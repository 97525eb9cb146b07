"""Seconds from `evopuffer train` to the end of its first update, with an empty cache and then with a warm one.

The arguments, other than --rounds, are those of `evopuffer train`. Run it on an idle machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

# The command itself, but it leaves as soon as an update has returned.
UNTIL_AN_UPDATE = """
import os, sys, evopuffer.cli.main, evopuffer.run.loop as module
update = module.Loop.update
module.Loop.update = lambda loop: (update(loop), os._exit(0))
sys.exit(evopuffer.cli.main.main() or "it ended without an update")
"""


def measure(arguments: list[str], cache: str) -> tuple[float, bool]:
    """Return the seconds, and whether the command said that it was compiling."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        command = [sys.executable, "-c", UNTIL_AN_UPDATE, "train", *arguments, f"--train.run_dir={folder}"]
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, stdout=output, check=True)
        seconds = time.perf_counter() - start
        output.seek(0)
        return seconds, b"compiling" in output.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=3)
    options, arguments = parser.parse_known_args()
    rounds = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([measure(arguments or ["--config", "ppo.yaml"], cache) for _ in ("cold", "warm")])
    for name, starts in zip(("cold", "warm"), zip(*rounds, strict=True), strict=True):
        seconds, messages = zip(*starts, strict=True)
        by_round = ", ".join(f"{value:.1f}" for value in seconds)
        print(f"{name}: {statistics.median(seconds):.1f} s ({by_round}); a message in {sum(messages)} of {len(starts)}")


if __name__ == "__main__":
    main()
