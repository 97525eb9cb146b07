"""Turns `env.id` into a simulator with the interface of a device env: the user's own, or one from a known package."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from evopuffer.config import names
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.device.vmas import VmasEnv
from evopuffer.envs.failures import cause_of
from evopuffer.envs.importing import Reference, call_with, load_installed
from evopuffer.errors import ConfigError, EvopufferError, suggestion
from evopuffer.gpu import explaining_out_of_memory

_SHIPPED = {"tensor/cartpole": f"{names.ENVS / 'tensor' / 'cartpole.py'}:CartPole"}


def build_simulator(config: EnvConfig, size: int, device: torch.device) -> Any:
    for key in {"num_envs", "device"} & config.kwargs.keys():
        raise ConfigError(f"env.kwargs.{key} is given by the run; set {'train' if key == 'device' else 'env'}.{key}")
    try:
        with explaining_out_of_memory():
            if config.backend == "torch":
                return call_with(partial(_torch_maker(config.id), num_envs=size, device=device), config.kwargs)
            _load_jax()
            from evopuffer.envs.device import jax_envs

            family, _, task = config.id.partition("/")
            make = partial(jax_envs.FAMILIES[family], task) if family in jax_envs.FAMILIES else _user_maker(config.id)
            return jax_envs.ThroughDLPack(
                lambda on: call_with(partial(make, num_envs=size, device=on), config.kwargs), device
            )
    except EvopufferError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot build env '{config.id}': {cause_of(error)}") from error


def simulator_has_gpu(config: EnvConfig) -> bool:
    """AgileRL brings JAX's build for the CPU, so a GPU that PyTorch finds may be of no use to a JAX env."""
    return torch.cuda.is_available() and (config.backend == "torch" or _load_jax().default_backend() == "gpu")


def _load_jax() -> Any:
    # JAX would otherwise claim most of the GPU's memory as it starts, and leave none for PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return load_installed("jax")


def _torch_maker(env_id: str) -> Callable[..., Any]:
    family, _, task = env_id.partition("/")
    return partial(VmasEnv, task) if family == "vmas" else _user_maker(_SHIPPED.get(env_id, env_id))


def _user_maker(env_id: str) -> Callable[..., Any]:
    if not all(names.split_name(env_id)) and not env_id.startswith(names.GIVEN):
        raise ConfigError(
            f"unknown device env '{env_id}'.{suggestion(env_id, _SHIPPED)} Name a class or function that takes "
            "num_envs and device, as in my_env.py:MyEnv, or a task after vmas/, gymnax/ or playground/"
        )
    return Reference(env_id).load()
