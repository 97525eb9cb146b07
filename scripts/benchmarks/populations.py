"""The CPU time of an env step in the default search with 4, 16 and 64 members. Run it on an idle machine.

Every island gets the same steps, so the defaults that follow the budget are the same. Start-up is not timed.
"""

import argparse
import statistics
import tempfile
import time

from workload import in_a_fresh_process

import evopuffer
from evopuffer.callbacks import Callback, Control, Generation

SIZES = 4, 16, 64


class Timer(Callback):
    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []

    def on_generation(self, generation: Generation, control: Control) -> None:
        self.points.append((generation.steps, time.process_time()))


def microseconds_per_step(env: str, size: int, steps: int) -> float:
    """The envs step in the trainer's process, so that their time counts."""
    timer = Timer()
    with tempfile.TemporaryDirectory() as folder:
        train = {"total_steps": steps * size // SIZES[0], "run_dir": folder}
        config = {"env": {"id": env, "workers": 0}, "population": {"size": size}, "train": train}
        evopuffer.train(config, callbacks=[timer], quiet=True)
    (first_steps, first_seconds), *_, (last_steps, last_seconds) = timer.points
    return 1e6 * (last_seconds - first_seconds) / (last_steps - first_steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="native/pendulum")
    parser.add_argument("--steps", type=int, default=60_000, help="for each island")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rounds = [
        [in_a_fresh_process(microseconds_per_step, options.env, size, options.steps) for size in SIZES]
        for _ in range(options.rounds)
    ]
    print(f"{'members':>7} {'CPU microseconds a step':>24} {'times the first':>16}  each round")
    for i, size in enumerate(SIZES):
        ratios = [times[i] / times[0] for times in rounds]
        median, each = statistics.median(times[i] for times in rounds), ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{size:7} {median:24.1f} {statistics.median(ratios):16.2f}  {each}")


if __name__ == "__main__":
    main()
