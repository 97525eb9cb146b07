"""One run of Stable-Baselines3, or of SBX, on RL Zoo's tuned settings, until it has RL Zoo's score.

It stops as soon as its last 100 training episodes, or 64 greedy ones that are played off its clock, reach that score,
or else at a limit of time. The clock is the CPU time of the process. The last line of its output is the result.
"""

import importlib
import json
import statistics
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import yaml
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

_CHECKS, _EPISODES, _WAVE = 50, 64, 8


def zoo_settings(library: str, env_id: str) -> dict[str, Any]:
    spec = find_spec("rl_zoo3")
    assert spec
    entries = yaml.safe_load(Path(str(spec.origin)).with_name("hyperparams").joinpath("ppo.yml").read_text())
    settings = entries[env_id.replace("-v5", "-v4")]
    for name, value in settings.items():
        if str(value).startswith("lin_"):
            settings[name] = lambda left, start=float(value[4:]): left * start
    if "policy_kwargs" in settings:
        # RL Zoo has these as Python code. They are the same for Hopper and HalfCheetah.
        relu = torch.nn.ReLU if library == "stable_baselines3" else importlib.import_module("jax.nn").relu
        settings["policy_kwargs"] = {
            "log_std_init": -2,
            "ortho_init": False,
            "activation_fn": relu,
            "net_arch": [256, 256],
        }
    if library == "sbx":
        settings = {name: value for name, value in settings.items() if "sde" not in name}
    return settings


class UntilScore(BaseCallback):
    def __init__(self, score: float, budget: int, spare_envs: Any, max_seconds: float) -> None:
        super().__init__()
        self._score, self._interval, self._spare_envs = score, budget // _CHECKS, spare_envs
        self._max_seconds = max_seconds
        self.rollout_starts: list[tuple[float, int]] = []
        self._checked, self.off_the_clock, self.has_reached = 0, 0.0, False

    def _on_rollout_start(self) -> None:
        start, latest = time.process_time(), [episode["r"] for episode in self.model.ep_info_buffer or ()]
        self.rollout_starts.append((start - self.off_the_clock, self.num_timesteps))
        self.has_reached = len(latest) == 100 and statistics.fmean(latest) >= self._score
        if not self.has_reached and self.num_timesteps >= self._checked + self._interval:
            self._checked, self.has_reached = self.num_timesteps, self._plays_well()
        self.off_the_clock += time.process_time() - start

    def _on_step(self) -> bool:
        return not self.has_reached and time.process_time() - self.off_the_clock < self._max_seconds

    def _plays_well(self) -> bool:
        if isinstance(self._spare_envs, VecNormalize):
            sync_envs_normalization(self.training_env, self._spare_envs)
        returns: list[Any] = []
        while len(returns) < _EPISODES:
            returns += evaluate_policy(self.model, self._spare_envs, _WAVE, return_episode_rewards=True)[0]  # type: ignore[arg-type]
            if statistics.fmean(returns) + 2 * statistics.stdev(returns) / len(returns) ** 0.5 < self._score:
                break
        return statistics.fmean(returns) >= self._score


def main(library: str, env_id: str, score: float, seed: int, max_seconds: float) -> None:
    # A second thread does not speed up networks this small.
    torch.set_num_threads(1)
    settings = zoo_settings(library, env_id)
    budget = int(settings.pop("n_timesteps"))
    envs, spare_envs = make_vec_env(env_id, settings.pop("n_envs"), seed), make_vec_env(env_id, _WAVE, 10_000 + seed)
    if settings.pop("normalize", False):
        envs, spare_envs = VecNormalize(envs, gamma=settings["gamma"]), VecNormalize(spare_envs, training=False)
    model = importlib.import_module(library).PPO(env=envs, device="cpu", seed=seed, **settings)
    model.learn(budget, callback := UntilScore(score, budget, spare_envs, max_seconds))
    seconds = time.process_time() - callback.off_the_clock
    # The first rollout is left out of the rate, since it includes any compiling.
    (first_time, first_steps), (last_time, last_steps) = callback.rollout_starts[1], callback.rollout_starts[-1]
    whole = last_time + (budget - last_steps) * (last_time - first_time) / (last_steps - first_steps)
    outcome = {"seconds": seconds, "steps": model.num_timesteps, "has_reached": callback.has_reached}
    print(json.dumps(outcome | {"whole_run_seconds": whole}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5]))
