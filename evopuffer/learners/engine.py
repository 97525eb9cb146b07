"""A process's engine: it decides which learner trains each agent group, and makes the learners and the collector.

The torch learner is imported only where it is used, so that a run of small networks starts without PyTorch.

Each island has learners of its own. Islands can then differ in kind, and no network is padded. The price is that the
torch learner takes them one after another.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from evopuffer.config.schema import Config
from evopuffer.config.sections import TrainConfig
from evopuffer.envs.adapters.native import NativeBatch
from evopuffer.envs.importing import Reference
from evopuffer.envs.vec_env import VecEnv
from evopuffer.errors import ConfigError, warn
from evopuffer.learners.fused.collect import NativeCollector
from evopuffer.learners.fused.learner import FusedLearner
from evopuffer.learners.fused.networks import can_run
from evopuffer.learners.threads import Item, Result, Threads
from evopuffer.multiagent.collect import MultiAgentCollector
from evopuffer.networks.member import Member, Model
from evopuffer.networks.spec import NetworkSpec, Templates
from evopuffer.ppo.collect import Collector, SingleAgentCollector
from evopuffer.ppo.learner import Learner
from evopuffer.ppo.policy import BatchedPolicy
from evopuffer.ppo.replay import QOptions, Replay

# A gradient step on a GPU is some 200 small kernels, or about 0.4 ms whatever its size, and acting and advantages take
# as long again. In that time, the fused learner takes about this many weights times samples on each core. This is an
# estimate, and was not measured on a GPU.
_WORK_OF_A_CORE = 2e7
# With an LSTM, a gradient step has this many times the kernels.
_LSTM_KERNELS = 5


class Engine:
    def __init__(self, config: Config, templates: Templates, threads: int, device: str) -> None:
        self._config, self._templates, self._thread_count, self.device = config, templates, threads, device
        self.is_out_of_time: Callable[[], bool] = lambda: False
        """The torch learner ends an update when this returns true. A fused update is short, and runs to its end."""
        self._is_fused = {group: _is_fused(config, device, template.spec) for group, template in templates.items()}
        self.is_batch_invariant = all(self._is_fused.values())
        """Whether the result for one row never depends on the rows beside it."""
        self.name = "fused" if self.is_batch_invariant else "stacked"
        self.device_bytes: int | None = None
        """The GPU's free memory, or None on a CPU."""
        # Small PyTorch operations would only wait for the GIL on threads of their own, and a GPU has one queue.
        self._has_large_passes = device == "cpu" and not all(can_run(template.spec) for template in templates.values())
        self._stack = ExitStack()
        if not self.is_batch_invariant:
            self._open_torch()
        self._threads = Threads(threads if self.is_batch_invariant or self._has_large_passes else 1)
        self._stack.enter_context(closing(self._threads))

    def learner(self, group: str, models: Sequence[Model], neighbours: int) -> Learner:
        """Return a learner that holds models of one shape. In all, `neighbours` members run at the same time."""
        spec = models[0].network.spec
        learner: Learner
        if self._is_fused[group]:
            learner = FusedLearner(spec, self._threads)
        else:
            from evopuffer.learners.torch.learner import TorchLearner
            from evopuffer.learners.torch.stack import StackOptions

            encoder, bf16 = self._templates[group].encoder, _wants_bf16(self._config.train)
            options = StackOptions(self._link, encoder, bf16, self._extra_loss, lambda: self.is_out_of_time())
            torch_threads = self._thread_count // min(neighbours, self._threads.count)
            learner = TorchLearner(spec, len(models), options, self._threads, torch_threads)
        learner.load(models)
        return learner

    def q_update(self, model: Model, replay: Replay, options: QOptions) -> tuple[Model, list[float]]:
        """Return the model after its Q-critic's updates, and their losses."""
        import torch

        from evopuffer.learners.torch.graphs import torch_settings
        from evopuffer.learners.torch.link import DeviceLink
        from evopuffer.learners.torch.q_learning import trained

        # These products are too small to gain from more threads, whose number would change their rounding.
        with torch_settings(), ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            return trained(model, replay, options, DeviceLink(torch.device(self.device)), self.is_out_of_time)

    def policy(self, learners: Sequence[Learner], positions: Sequence[Sequence[int]]) -> BatchedPolicy:
        return BatchedPolicy(learners, positions, self.map if self._has_large_passes else map)

    def policies(self, members: Sequence[Member]) -> dict[str, BatchedPolicy]:
        """Return a policy for each agent group, in which these members can act."""
        policies = {}
        for group in self._templates:
            by_spec: dict[NetworkSpec, list[int]] = {}
            for position, member in enumerate(members):
                by_spec.setdefault(member.specs[group], []).append(position)
            positions = list(by_spec.values())
            learners = [self.learner(group, [members[p].models[group] for p in own], len(members)) for own in positions]
            policies[group] = self.policy(learners, positions)
        return policies

    def collector(self, vec_env: VecEnv) -> Collector:
        if vec_env.agent_spec.is_multi_agent:
            return MultiAgentCollector(vec_env, self._config)
        envs: Any = vec_env.batch_in_process(vec_env.training.buffer_groups[0])
        if self._config.env.is_on_device:
            from evopuffer.learners.torch.collect import DeviceCollector

            return DeviceCollector(vec_env, self._config, envs, self._link)
        if isinstance(envs, NativeBatch) and self.name == "fused":
            return NativeCollector(vec_env, self._config, envs, self._threads)
        return SingleAgentCollector(vec_env, self._config)

    def map(self, job: Callable[[Item], Result], items: Sequence[Item], costs: Sequence[float] = ()) -> list[Result]:
        """Run a job for each of some islands, on threads where that pays."""
        if self.name == "fused":
            return self._threads.map(job, items, costs)
        from evopuffer.learners.torch.graphs import torch_settings

        # These settings belong to the process, so they have to outlast every thread's use of them.
        with torch_settings():
            return self._threads.map(job, items, costs)

    def fit_graphs(self, needed_bytes: float) -> None:
        """Do without CUDA graphs if the run would need more memory with them than the GPU has."""
        if self.device_bytes is not None and needed_bytes > self.device_bytes:
            self._link.has_room_for_graphs = False
            warn(
                f"with CUDA graphs this run can need {needed_bytes / 1e9:,.1f} GB of GPU memory, and has "
                f"{self.device_bytes / 1e9:,.1f} GB, so it runs without them, which is slower; lower ppo.minibatch_size"
            )

    def close(self) -> None:
        self._stack.close()

    def _open_torch(self) -> None:
        import torch

        from evopuffer.learners.torch.link import DeviceLink

        extra_loss = self._config.train.extra_loss
        self._extra_loss = Reference(extra_loss).load() if extra_loss else None
        self._link = DeviceLink(torch.device(self.device))
        if self.device.startswith("cuda"):
            self.device_bytes = torch.cuda.mem_get_info(self.device)[0]
        self._stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self._thread_count)
        # glibc hands freed activations back to the system, and every pass then waits for new pages. Once it has seen a
        # block this large freed, it keeps twice as much.
        torch.empty(30 * 2**20, dtype=torch.uint8)


def check_device(train: TrainConfig) -> None:
    if train.engine == "fused" and train.device.startswith("cuda"):
        raise ConfigError(f"train.engine 'fused' runs only on the CPU, but train.device is '{train.device}'")


def preferred_device(config: Config, templates: Templates, processes: int, cores: int) -> tuple[bool, str]:
    """Return whether a GPU should be faster than the CPU, and why. A device env needs no `templates`."""
    train = config.train
    if train.engine == "fused":
        return False, "the fused engine runs only there"
    if config.env.is_on_device:
        return True, "the env runs there too"
    if not all(can_run(template.spec) for template in templates.values()):
        return True, "a CNN or an encoder should be faster there"
    if train.engine == "stacked" or train.extra_loss or _wants_bf16(train):
        return True, "the stacked engine should be faster there"
    # A GPU takes one island's steps at a time, and the cores those of as many members.
    island, members = len(config.population.islands()[0]), -(-config.population.size // processes)
    weights = sum(template.spec.parameter_count for template in templates.values())
    samples = min(config.ppo.minibatch_size, config.batch_envs * config.ppo.horizon)
    work = min(island, members) * weights * samples / min(cores, members)
    if work > _WORK_OF_A_CORE * (_LSTM_KERNELS if config.network.recurrent == "lstm" else 1):
        return True, "networks and minibatches this large should be faster there"
    return False, "networks this small should be slower on a GPU"


def _is_fused(config: Config, device: str, spec: NetworkSpec) -> bool:
    train, bf16 = config.train, _wants_bf16(config.train)
    if train.engine == "fused" and train.extra_loss:
        raise ConfigError("train.extra_loss needs PyTorch's gradients, so train.engine should be 'stacked' or 'auto'")
    if train.engine == "fused" and (bf16 or not can_run(spec)):
        need = "bf16" if can_run(spec) else "a CNN or an encoder"
        raise ConfigError(f"train.engine 'fused' trains MLPs and LSTMs in float32; {need} needs 'stacked' or 'auto'")
    needs_torch = config.env.is_on_device or device != "cpu" or bf16 or train.extra_loss or not can_run(spec)
    return train.engine != "stacked" and not needs_torch


def _wants_bf16(config: TrainConfig) -> bool:
    if config.precision != "auto":
        return config.precision == "bf16"
    # `accelerate launch` passes on its --mixed_precision in this variable.
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if launched not in ("no", "bf16"):
        raise ConfigError(
            f"Accelerate's mixed precision is {launched}, whose loss scale would couple the members; use bf16"
        )
    return launched == "bf16"
