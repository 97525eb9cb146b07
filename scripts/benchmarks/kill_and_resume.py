"""Kill a run with SIGKILL at random moments, resume it each time, and check that nothing was lost or left behind.

It searches on two islands. Every third kill waits for a save to be under way, and every tenth is of two processes. The
run is repeatable, so at the end its logs must equal, byte for byte, those of a run that was never killed.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from evopuffer.processes import liveness_of

TRAIN = [sys.executable, "-u", "-m", "evopuffer", "train"]
ON_TWO_PROCESSES = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *TRAIN[2:]]
SETTINGS = ["native/pendulum", "--env.workers=1", "--env.reset_each_generation=true"]
# These are the usual numbers of envs and passes. On the defaults for cheap steps, the run would end between two kills.
SETTINGS += ["--population.size=8", "--population.island_size=4", "--env.num_envs=2", "--ppo.horizon=128"]
SETTINGS += ["--ppo.minibatch_size=128", "--ppo.reuse_rollouts=3", "--ppo.critic_epochs=3"]
_STEPS_PER_KILL = 30_000


def wait_for(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting for {what}")
        time.sleep(0.0002)


def saved_generation(run: Path) -> int:
    whole = [path for path in run.glob("checkpoints/*-generation-*") if not path.suffix]
    return json.loads((max(whole) / "state.json").read_text())["progress"]["generation"] if whole else 0


def save_is_under_way(run: Path) -> bool:
    return bool(max(run.glob("checkpoints/*-generation-*"), default=run).suffix)


def start(run: Path, output: Path, settings: list[str], command: list[str] = TRAIN) -> psutil.Popen:
    """Start or resume the run, and return once it has said that it goes on from its newest checkpoint."""
    resuming, expected = run.exists(), saved_generation(run)
    arguments = ["--resume", str(run)] if resuming else [*settings, f"--train.run_dir={run}"]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    with output.open("w") as file:
        trainer = psutil.Popen([*command, *arguments], stdout=file, stderr=file, env=environment)
    notice = f"resuming from generation {expected}\n" if expected else "restarting it" if resuming else "writing to"
    wait_for(lambda: notice in output.read_text() or trainer.poll() is not None, repr(notice))
    if notice not in output.read_text() or re.search("warning|error", output.read_text()):
        sys.exit(f"the run did not go on as it should:\n{output.read_text()}")
    return trainer


def kill(trainer: psutil.Popen, run: Path) -> int:
    """Returns how many finished generations were not yet saved."""
    workers = [liveness_of(child.pid) for child in trainer.children(recursive=True)]
    # A launcher's processes would outlive it and save, so they are killed too.
    for process in (*(trainer.children() if "--standalone" in trainer.args else ()), trainer):
        process.kill()
    trainer.wait()
    wait_for(lambda: not any(is_alive() for is_alive in workers), "the workers to end", seconds=10)
    return (run / "generations.jsonl").read_text().count("\n") - saved_generation(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    kills, rng = parser.parse_args().kills, random.Random(0)
    settings = [*SETTINGS, f"--train.total_steps={_STEPS_PER_KILL * kills}", f"--evolution.generations={3 * kills}"]
    shared_memory, in_a_save, most_lost = set(Path("/dev/shm").glob("*")), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        run, unbroken, output = (Path(folder, name) for name in ("run", "unbroken", "output"))
        for number in range(kills):
            trainer = start(run, output, settings, ON_TWO_PROCESSES if number % 10 == 5 else TRAIN)
            # The first comes before any checkpoint. Some later ones wait long enough to get past loading AgileRL.
            time.sleep(rng.uniform(0, 6 if number % 8 == 7 else 0.3) if number else 0)
            if number % 3 == 2:
                wait_for(lambda process=trainer: save_is_under_way(run) or process.poll() is not None, "a save")  # type: ignore[misc]
            if trainer.poll() is not None:
                sys.exit(f"the run ended by itself after {number} kills:\n{output.read_text()[-1000:]}")
            most_lost = max(most_lost, kill(trainer, run))
            in_a_save += save_is_under_way(run)
            print(f"kill {number + 1}: saved up to generation {saved_generation(run)}", flush=True)
        if start(run, output, settings).wait():
            sys.exit(output.read_text())
        subprocess.run([*TRAIN, *settings, f"--train.run_dir={unbroken}"], stdout=subprocess.DEVNULL, check=True)
        names = ("metrics.jsonl", "lineage.jsonl", "best/policy.safetensors")
        differing = [name for name in names if (run / name).read_bytes() != (unbroken / name).read_bytes()]
    left_behind = set(Path("/dev/shm").glob("*")) - shared_memory
    print(f"{kills} kills, {in_a_save} of them in a save, and as many resumes; no worker outlived its trainer")
    print(f"most finished generations lost to one kill: {most_lost}; shared memory left: {len(left_behind)} files")
    print(f"files that differ from the unbroken run's: {', '.join(differing) or 'none'}")
    sys.exit(bool(differing or left_behind or most_lost > 1))


if __name__ == "__main__":
    main()
