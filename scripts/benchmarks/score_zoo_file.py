"""One agent on RL Zoo's own entry for an env, beside RL Zoo's published score. Name some envs to run only those."""

import importlib.util
import statistics
import tempfile
from pathlib import Path

import gymnasium
from headline import ZOO
from training_command import greedy_returns, scoring_options, train

import evopuffer


def main() -> None:
    options, names = scoring_options(__doc__)
    if not (package := importlib.util.find_spec("rl_zoo3")):
        raise SystemExit("this needs the package rl-zoo3")
    if unknown := set(names) - set(ZOO):
        raise SystemExit(f"there is no published score for {', '.join(unknown)}; the envs are {', '.join(ZOO)}")
    config = Path(str(package.origin)).parent / "hyperparams/ppo.yml"
    for name in names or ("CartPole-v1", "Pendulum-v1", "LunarLander-v3"):
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                seconds = train([name, "--config", str(config), "--env.workers", "0"], seed, folder)
                returns = greedy_returns(evopuffer.load_policy(folder), gymnasium.make(name), options.episodes)
            mean, error = statistics.fmean(returns), statistics.stdev(returns) / len(returns) ** 0.5
            print(
                f"{name}, seed {seed}: {mean:.1f} ±{error:.1f} against {ZOO[name][0]:g}, {seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
