"""Stable-Baselines3's SAC, on its default settings and one thread, on one of the suite's tasks with few steps."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import gymnasium
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from evopuffer.envs.lookup import find_adapter

sys.path.append(str(Path(__file__).resolve().parents[1]))
from suite.methods import METHODS, SINGLE, config_for
from suite.tasks import FEW_STEPS_REPORTED, FEW_STEPS_TUNING, FIRST_REPORTED_SEED

TASKS = FEW_STEPS_TUNING | FEW_STEPS_REPORTED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seed", type=int, default=FIRST_REPORTED_SEED)
    options = parser.parse_args()
    task = TASKS[options.task]
    torch.set_num_threads(1)
    env = find_adapter(config_for(task, METHODS[SINGLE], options.seed).env).make_env()
    env = Monitor(gymnasium.wrappers.FlattenObservation(env))
    model = SAC("MlpPolicy", env, seed=options.seed, device="cpu").learn(task.steps)
    returns, _ = evaluate_policy(model, env, task.episodes, return_episode_rewards=True)
    assert isinstance(returns, list)
    print(f"{options.task}: {statistics.fmean(returns):.0f}, in {time.process_time():.0f} CPU-seconds")


if __name__ == "__main__":
    main()
