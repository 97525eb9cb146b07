"""How often the report finds a gene that is known to matter, and how often it names one that is known to do nothing.

Two genes do nothing in every case: limits on the KL and on the gradient's norm that no update comes near.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium import spaces

import evopuffer
from evopuffer.config.ppo import HYPERPARAMETERS
from evopuffer.report.effects import gene_effects
from evopuffer.report.record import RunRecord

# The seeds below this one were used to choose the report's threshold.
FIRST_SEED = 10
IDLE = {"target_kl": {"min": 100, "max": 1000}, "max_grad_norm": {"min": 1e4, "max": 1e5}}
# Each case has an env, the gene's range, the config's own value, and the steps for each member.
PLANTED = {
    "learning_rate": ("native/cartpole", {"min": 1e-6, "max": 2e-3}, 1e-4, 6_000),
    "gamma": (f"{__file__}:Patience", {"min": 0.3, "max": 0.99}, 0.7, 3_000),
    None: ("native/cartpole", None, None, 6_000),
}
SEARCHES = {"random search of 16": ("random_search", 16), "pooled 4": ("tournament", 4)}


class Patience(gymnasium.Env[int, Any]):
    """Action 0 pays 1 at once, and action 1 pays 2 five steps later, which is better only with a gamma above 0.87."""

    observation_space = spaces.Discrete(11)  # type: ignore[assignment]
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        self.time, self.waits = 0, False
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self.waits = self.waits if self.time else bool(action)
        self.time += 1
        reward = 2.0 * (self.time == 6) if self.waits else 1.0 * (self.time == 1)
        return min(self.time, 5) + 5 * self.waits, reward, self.time == 6, False, {}


def findings(planted: str | None, strategy: str, size: int, seed: int) -> tuple[bool, bool, bool]:
    """Return whether the planted gene ranks first, whether it has evidence, and whether an idle gene alone has."""
    env, values, own_value, steps = PLANTED[planted]
    genes = dict.fromkeys(HYPERPARAMETERS, "frozen") | IDLE | ({planted: values} if planted else {})
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "env": {"id": env, "workers": 0},
            "population": {"size": size},
            "ppo": {"target_kl": 300, "max_grad_norm": 3e4} | ({planted: own_value} if planted else {}),
            "evolution": {"strategy": strategy, "genes": genes, "architecture": {"rate": 0}},
            "fitness": {"score_episodes": 1},
            "train": {"total_steps": steps * size, "seed": seed, "run_dir": folder, "threads": 1},
        }
        evopuffer.train(config, quiet=True)
        effects = gene_effects([RunRecord.read(Path(folder))])
    found = [effect.name for effect in effects if effect.is_significant]
    is_misled = any(
        effect.name in IDLE and effect.is_significant and planted not in effect.rivals for effect in effects
    )
    return effects[0].name == planted, planted in found, is_misled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = parser.parse_args().seeds
    for name, (strategy, size) in SEARCHES.items():
        for planted in PLANTED:
            results = [findings(planted, strategy, size, seed) for seed in range(FIRST_SEED, FIRST_SEED + seeds)]
            first, found, misled = map(sum, zip(*results, strict=True))
            print(f"{name}, {planted}: first in {first}, evidence in {found}, idle gene named in {misled} of {seeds}")


if __name__ == "__main__":
    main()
