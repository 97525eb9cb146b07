"""Score and seconds on a cooperative env, beside AgileRL's IPPO at equal steps. Run it on an idle machine.

AgileRL gets one agent on the whole budget, where evopuffer's population shares it. Its algorithms need
`pip install peft transformers`. Both are timed from the start of a fresh process to the end of training, and are
scored on the same episodes.
"""

import argparse
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from score_games import random_player, team_return
from training_command import train

import evopuffer
from evopuffer.config.loading import load_settings

EPISODES = 200
# The settings of AgileRL's own example for simple_speaker_listener.
ENVS, GENERATION_STEPS = 16, 10_240
PPO = {"batch_size": 128, "lr": 1e-4, "learn_step": 2048, "ent_coef": 0.05, "update_epochs": 4}
LAYERS = {"hidden_size": [64], "activation": "ReLU", "min_mlp_nodes": 32}
NETWORK = {"latent_dim": 64, "encoder_config": LAYERS, "head_config": LAYERS | {"output_vanish": False}}


def agilerl_run(env_id: str, steps: int, seed: int) -> tuple[float, int, str]:
    """Return when its training ended, the steps that it trained on, and its score."""
    import torch
    from agilerl.algorithms import IPPO
    from agilerl.training.train_multi_agent_on_policy import train_multi_agent_on_policy
    from agilerl.utils.utils import make_multi_agent_vect_envs

    # Its envs start fastest by fork, which is also what it gets when it is run as a script.
    multiprocessing.set_start_method("fork", force=True)
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    make = importlib.import_module(env_id).parallel_env
    envs, env = make_multi_agent_vect_envs(make, ENVS), make()
    agents = env.possible_agents
    spaces = [env.observation_space(agent) for agent in agents], [env.action_space(agent) for agent in agents]
    model = IPPO(*spaces, agent_ids=agents, net_config=NETWORK, **PPO)
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        train_multi_agent_on_policy(envs, env_id, "IPPO", [model], max_steps=steps, evo_steps=GENERATION_STEPS)
    ended = time.time()

    def act(observations: dict[str, Any]) -> dict[str, Any]:
        actions = model.get_action({agent: observation[None] for agent, observation in observations.items()})[0]
        return {agent: int(np.ravel(action)[0]) for agent, action in actions.items()}

    model.set_training_mode(False)
    return ended, model.metrics.steps, team_return(env, act, EPISODES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    config = load_settings(options.config)
    env = importlib.import_module(config.env.id).parallel_env()
    print(f"random play: {team_return(env, random_player(env), EPISODES)}")
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            ours, policy = train(["--config", options.config], seed, folder), evopuffer.load_policy(folder)
        policy.reset(0)
        greedy, sampled = (
            team_return(env, partial(policy.act, deterministic=flag), EPISODES) for flag in (True, False)
        )
        print(f"seed {seed}: evopuffer {greedy} (sampled {sampled}) in {ours:.0f} s; ", end="")
        sys.stdout.flush()
        start = time.time()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            job = pool.submit(agilerl_run, config.env.id, config.train.total_steps, seed)
            ended, steps, score = job.result()
        print(f"AgileRL {score} in {ended - start:.0f} s and {steps:,} steps; time ratio {ours / (ended - start):.2f}")


if __name__ == "__main__":
    main()
