"""The reference workload in other libraries, and the limits that the machine and the env set.

Each function is one core's part. It warms up, waits at `barrier` for the others, and returns its rate.
"""

import json
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from env_stepping import plain_loop
from threadpoolctl import threadpool_limits
from workload import CONFIG, CORES

from evopuffer.config.loading import load_config
from evopuffer.config.schema import Config


@contextmanager
def every_core() -> Iterator[Callable[..., float]]:
    """Gives a function that runs a part on each core and sums the rates. The processes are fresh, and last."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(CORES, context) as pool, context.Manager() as manager:
        barrier = manager.Barrier(CORES)

        def rate(part: Callable[..., float], *arguments: Any) -> float:
            return sum(job.result() for job in [pool.submit(part, *arguments, barrier) for _ in range(CORES)])

        yield rate


def rejax(python: str, config: Config, members: int, updates: int, barrier: Any = None) -> float:
    """Time `members` agents with the config's work. Without a barrier, this one process has the whole machine."""
    ppo, network = config.ppo, config.network
    settings = {
        "num_envs": config.env.num_envs,
        "num_steps": ppo.horizon,
        "num_epochs": ppo.epochs,
        "num_minibatches": config.rollout_steps // ppo.minibatch_size,
        "normalize_observations": ppo.normalize_observations,
        "normalize_rewards": ppo.normalize_rewards,
        "agent_kwargs": {"hidden_layer_sizes": network.hidden, "activation": network.activation},
    }
    command = [python, str(Path(__file__).with_name("rejax_loop.py")), json.dumps([members, updates, settings])]
    if barrier:
        # XLA starts a thread for every core that it may use, and those of two processes would compete.
        command = ["taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[barrier.wait()]), *command]
    environment = os.environ | {"JAX_PLATFORMS": config.train.device}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        assert process.stdout
        process.stdout.readline()
        if barrier:
            barrier.wait()
        return float(process.communicate("\n")[0])


def sb3(env_id: str, steps: int, barrier: Any) -> float:
    model = _sb3_model(env_id)
    barrier.wait()
    before, start = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)


@cache
def _sb3_model(env_id: str) -> Any:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    config = load_config(CONFIG)
    model = PPO(
        "MlpPolicy",
        make_vec_env(env_id, config.env.num_envs),
        n_steps=config.ppo.horizon,
        batch_size=config.ppo.minibatch_size,
        n_epochs=config.ppo.epochs,
        policy_kwargs={"net_arch": {"pi": config.network.hidden, "vf": config.network.hidden}},
        device="cpu",
    )
    return model.learn(config.rollout_steps)


def raw_env(env_id: str, seconds: float, barrier: Any) -> float:
    config = load_config(CONFIG)
    barrier.wait()
    return plain_loop(env_id, seconds, config.population.size * config.env.num_envs // CORES)


def agilerl(env_id: str, steps: int, barrier: Any) -> float:
    """Train on envs in this process, which is several times faster than its default of a process for each."""
    import torch
    from agilerl.algorithms import PPO
    from agilerl.training.train_on_policy import train_on_policy
    from agilerl.utils.utils import make_vect_envs

    torch.set_num_threads(1)
    config = load_config(CONFIG)
    envs = make_vect_envs(env_id, config.env.num_envs, should_async_vector=False)
    # An encoder and a head of one layer each. It has a layer between them that cannot be left out.
    first, second = ({"hidden_size": [width], "activation": "Tanh"} for width in config.network.hidden)
    agent = PPO(
        envs.single_observation_space,
        envs.single_action_space,
        net_config={"encoder_config": first, "head_config": second},
        batch_size=config.ppo.minibatch_size,
        learn_step=config.rollout_steps,
        update_epochs=config.ppo.epochs,
        share_encoders=False,
        num_envs=config.env.num_envs,
    )

    def train(count: int) -> None:
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
            limits = {"max_steps": agent.metrics.steps + count, "evo_steps": count, "eval_steps": 1}
            train_on_policy(envs, env_id, "PPO", [agent], **limits)

    train(config.rollout_steps)
    barrier.wait()
    before, start = agent.metrics.steps, time.perf_counter()
    train(steps)
    return (agent.metrics.steps - before) / (time.perf_counter() - start)


def sgemm_flops(products: int, barrier: Any) -> float:
    matrix = np.ones((1024, 1024), np.float32)
    with threadpool_limits(1):
        result = matrix @ matrix
        barrier.wait()
        start = time.perf_counter()
        for _ in range(products):
            np.matmul(matrix, matrix, out=result)
        return products * 2 * len(matrix) ** 3 / (time.perf_counter() - start)
