"""Two CPU processes of one thread each against one such process, on the reference workload or on another config.

Start-up and the first generation are not timed. Run it on an idle machine with two cores or more.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from workload import CONFIG, steady_rate

ROOT = Path(__file__).resolve().parents[2]
TWO_PROCESSES = ["-m", "accelerate.commands.launch", "--config_file", str(ROOT / "configs/accelerate/cpu.yaml")]


def measure(launcher: list[str], config: str, arguments: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = ["--config", config, "--train.threads=1", "--train.device=cpu", f"--train.run_dir={folder}"]
        command = [sys.executable, *launcher, str(ROOT / "train_population.py"), *settings, *arguments]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return steady_rate(Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments override the workload's settings.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--config", default=CONFIG)
    options, arguments = parser.parse_known_args()
    ratios = []
    for number in range(1, options.rounds + 1):
        one, two = (measure(launcher, options.config, arguments) for launcher in ([], TWO_PROCESSES))
        ratios.append(two / one)
        print(f"round {number}: one {one:,.0f} steps/s, two {two:,.0f}, ratio {two / one:.2f}", flush=True)
    print(f"median ratio: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
