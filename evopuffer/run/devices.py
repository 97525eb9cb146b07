"""Chooses between the CPU and a GPU, and decides which work is done on the device."""

from typing import NamedTuple

from evopuffer.config.schema import Config
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.errors import ConfigError
from evopuffer.learners.engine import wants_bf16
from evopuffer.learners.fused.engine import can_run
from evopuffer.networks.spec import Templates
from evopuffer.run.distributed import Cluster

# A gradient step on a GPU is some 150 small kernels, or about 0.4 ms whatever its size. In that time, the fused engine
# takes about this many weights times samples on each core. This is an estimate, and was not measured on a GPU.
_WORK_OF_A_CORE = 8e6
# With an LSTM, a gradient step has this many times the kernels.
_LSTM_KERNELS = 5


class Device(NamedTuple):
    name: str
    reason: str


def choose_device(config: Config, cluster: Cluster, templates: Templates) -> Device:
    """Every process has to call this. A device env needs no `templates`."""
    train = config.train
    if train.engine == "fused" and train.device.startswith("cuda"):
        raise ConfigError(f"train.engine 'fused' runs only on the CPU, but train.device is '{train.device}'")
    if train.device != "auto":
        return Device("cpu" if train.device == "cpu" else _gpu_of(train.device, cluster), "set by train.device")
    if train.engine == "fused":
        return Device("cpu", "the fused engine runs only there")
    reason = next(filter(None, cluster.exchange(_reason_for_a_gpu(config, cluster, templates))), None)
    if not reason:
        return Device("cpu", "networks this small should be slower on a GPU")
    if not all(cluster.exchange(bool(cluster.gpu) if cluster.size > 1 else _gpu_count() > 0)):
        return Device("cpu", "no GPU is available")
    return Device(_gpu_of("cuda", cluster), reason)


def updates_on_device(config: Config, agent_spec: AgentSpec, on_gpu: bool) -> bool:
    """Return whether ppo/device/ is used. If not, the host prepares each update, and the engine takes its steps."""
    needs_host = agent_spec.is_multi_agent or len(config.horizons) > 1 or config.train.compression != "none"
    return config.env.is_on_device or (on_gpu and not needs_host)


def shares_across_processes(config: Config, on_gpu: bool) -> bool:
    """Sending every rollout through the host would make a GPU wait."""
    choice = config.evolution.share_across_processes
    return not (on_gpu or config.env.is_on_device) if choice == "auto" else choice


def _reason_for_a_gpu(config: Config, cluster: Cluster, templates: Templates) -> str | None:
    train = config.train
    if config.env.is_on_device:
        return "the env runs there too"
    if not all(can_run(template.spec) for template in templates.values()):
        return "a CNN or an encoder should be faster there"
    if train.engine == "stacked" or train.extra_loss or wants_bf16(train):
        return "the stacked engine should be faster there"
    members = -(-config.population.size // cluster.size)
    weights = sum(template.spec.parameter_count for template in templates.values())
    samples = min(config.ppo.minibatch_size, config.batch_envs * config.ppo.horizon)
    work = members * weights * samples / min(cluster.cores, members)
    limit = _WORK_OF_A_CORE * (_LSTM_KERNELS if config.network.recurrent == "lstm" else 1)
    return "networks and minibatches this large should be faster there" if work > limit else None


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
    # The import is late so that a run of small networks starts without torch.
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
