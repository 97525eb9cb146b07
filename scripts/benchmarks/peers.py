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
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from env_stepping import plain_loop
from threadpoolctl import threadpool_limits
from workload import CONFIG, CORES

from evopuffer.config.loading import load_settings
from evopuffer.config.schema import Config
from evopuffer.envs.lookup import find_adapter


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
    return _timed(_sb3_model(env_id), steps, barrier)


def recurrent_ppo(config: Config, steps: int, barrier: Any) -> float:
    from sb3_contrib import RecurrentPPO

    model = _model(
        RecurrentPPO,
        "MlpLstmPolicy",
        find_adapter(config.env).make_env,
        config,
        lstm_hidden_size=config.network.lstm_size,
    )
    return _timed(model, steps, barrier)


def _timed(model: Any, steps: int, barrier: Any) -> float:
    barrier.wait()
    before, start = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)


@cache
def _sb3_model(env_id: str) -> Any:
    from stable_baselines3 import PPO

    return _model(PPO, "MlpPolicy", env_id, load_settings(CONFIG))


def _model(algorithm: Any, policy: str, env: Any, config: Config, **policy_kwargs: Any) -> Any:
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    model = algorithm(
        policy,
        make_vec_env(env, config.env.num_envs),
        n_steps=config.ppo.horizon,
        batch_size=config.ppo.minibatch_size,
        n_epochs=config.ppo.epochs,
        policy_kwargs={"net_arch": {"pi": config.network.hidden, "vf": config.network.hidden}, **policy_kwargs},
        device="cpu",
    )
    return model.learn(config.rollout_steps)


def raw_env(env_id: str, seconds: float, barrier: Any) -> float:
    config = load_settings(CONFIG)
    barrier.wait()
    return plain_loop(env_id, seconds, config.population.size * config.env.num_envs // CORES)


def sgemm_flops(products: int, barrier: Any) -> float:
    matrix = np.ones((1024, 1024), np.float32)
    with threadpool_limits(1):
        result = matrix @ matrix
        barrier.wait()
        start = time.perf_counter()
        for _ in range(products):
            np.matmul(matrix, matrix, out=result)
        return products * 2 * len(matrix) ** 3 / (time.perf_counter() - start)
