"""Chooses between the CPU and a GPU, and gives each process its own GPU."""

from typing import NamedTuple

from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError
from evopuffer.learners.engine import check_device, preferred_device
from evopuffer.machine import has_gpu_driver
from evopuffer.networks.spec import Templates
from evopuffer.run.cluster import Cluster


class Device(NamedTuple):
    name: str
    reason: str


def choose_device(config: Config, cluster: Cluster, templates: Templates) -> Device:
    """Every process has to call this. A device env needs no `templates`."""
    train = config.train
    if train.device != "auto":
        check_device(train)
        return Device("cpu" if train.device == "cpu" else _gpu_of(train.device, cluster), "set by train.device")
    preferences = cluster.exchange(preferred_device(config, templates, cluster.size, cluster.cores))
    wants_gpu, reason = max(preferences, key=lambda preference: preference[0])
    if not wants_gpu:
        return Device("cpu", reason)
    if not all(cluster.exchange(_has_gpu(cluster))):
        return Device("cpu", "no GPU is available")
    if config.env.backend == "jax":
        from evopuffer.envs.device.simulators import simulator_has_gpu

        if not all(cluster.exchange(simulator_has_gpu(config.env))):
            return Device("cpu", "JAX is installed without CUDA, so the env cannot run on the GPU")
    return Device(_gpu_of("cuda", cluster), reason)


def may_use_gpu(config: Config, cluster: Cluster) -> bool:
    """Return whether this process has a GPU, and the config allows it."""
    is_allowed = config.train.device != "cpu" and config.train.engine != "fused"
    return is_allowed and _has_gpu(cluster)


def gpus_in_use(config: Config, cluster: Cluster) -> int:
    """Return how many GPUs the launcher has given a run that may use them, or else 1."""
    return cluster.size if cluster.size > 1 and may_use_gpu(config, cluster) else 1


def _has_gpu(cluster: Cluster) -> bool:
    return bool(cluster.gpu) if cluster.size > 1 else _gpu_count() > 0


def _gpu_of(setting: str, cluster: Cluster) -> str:
    """Return the GPU that this process takes under a `train.device` of `cuda` or `cuda:N`."""
    if cluster.size > 1 and setting != "cuda":
        raise ConfigError(f"train.device '{setting}' would put every process on one GPU; use 'cuda'")
    if cluster.gpu:
        if cluster.local_world_size > cluster.gpus:
            raise ConfigError(
                f"this machine has more processes ({cluster.local_world_size}) than GPUs ({cluster.gpus}); "
                "lower the launcher's --num_processes, or use --train.device cpu"
            )
        return cluster.gpu
    if int(setting.partition(":")[2] or 0) >= (gpus := _gpu_count()):
        raise ConfigError(f"train.device is '{setting}', but PyTorch finds {gpus} CUDA devices; try --train.device cpu")
    if cluster.size > 1:
        raise ConfigError("train.device is 'cuda', but the launcher gave the processes no GPUs; leave out its --cpu")
    return setting


def _gpu_count() -> int:
    if not has_gpu_driver():
        return 0
    # The import is late so that a run of small networks starts without torch.
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
