"""Seconds to a fixed score on native envs: on their defaults, on those of any other env, and with rejax.

evopuffer's time runs from the command to its exit, and its own clock is given too. rejax has its own settings for each
task, and gymnax's version of the env. A run that ends without the score has a star. Run it on an idle machine.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from training_command import train

from evopuffer.config.loading import dump_config, load_settings

# These are Gymnasium's reward thresholds. Pendulum has none.
SCORES = {"cartpole": 475, "acrobot": -100, "mountain_car": -110, "pendulum": -200}
STEPS = 1_000_000


def ours(task: str, seed: int, is_native: bool) -> str:
    typed = {"env": {"id": f"native/{task}"}, "train": {"target_fitness": SCORES[task]}}
    with tempfile.TemporaryDirectory() as folder:
        # Until the env has been opened, the settings are those of an env that is not native.
        config, run_dir = Path(folder, "config.yaml"), Path(folder, "run")
        config.write_text(dump_config(typed if is_native else load_settings(typed)))
        seconds = train(["--config", str(config)], seed, str(run_dir))
        summary = json.loads((run_dir / "summary.json").read_text())
    return f"{seconds:.1f} ({summary['seconds']:.1f}){'*' * (summary['ending'] != 'target')}"


def rejax(python: str, configs: Path, task: str, seed: int) -> str:
    arguments = [str(configs / f"{task.replace('_', '')}.yaml"), SCORES[task], STEPS, seed]
    command = [python, str(Path(__file__).with_name("rejax_to_score.py")), json.dumps(arguments)]
    seconds, has_reached = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return f"{seconds:.1f}{'*' * (not has_reached)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="how many, counting from 0")
    parser.add_argument("--rejax", metavar="PYTHON", help="the Python of an environment that has rejax")
    parser.add_argument("--rejax-configs", type=Path, default=Path("rejax/configs/gymnax"), help="in rejax's source")
    options = parser.parse_args()
    for task in SCORES:
        results: dict[str, list[str]] = {"native defaults": [], "other defaults": [], "rejax": []}
        for seed in range(options.seeds):
            results["native defaults"].append(ours(task, seed, is_native=True))
            results["other defaults"].append(ours(task, seed, is_native=False))
            results["rejax"] += [rejax(options.rejax, options.rejax_configs, task, seed)] if options.rejax else []
        for name, figures in results.items():
            print(f"{task:13} {name:16} {', '.join(figures) or 'not run'}", flush=True)


if __name__ == "__main__":
    main()
