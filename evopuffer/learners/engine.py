"""Chooses a process's engine, which makes its learners."""

import os
from collections.abc import Callable, Sequence

from evopuffer.config.schema import Config
from evopuffer.config.sections import TrainConfig
from evopuffer.envs.importing import Reference
from evopuffer.errors import ConfigError
from evopuffer.learners.fused.engine import FusedEngine, can_run
from evopuffer.networks.member import Member
from evopuffer.networks.spec import NetworkTemplate, Templates
from evopuffer.ppo import objective
from evopuffer.ppo.policy import BatchedPolicy, load_policies


class Engine:
    def __init__(self, config: Config, templates: Templates, threads: int, device: str) -> None:
        self._train = config.train.model_copy(update={"engine": "stacked"}) if config.env.is_on_device else config.train
        self._templates, self._threads, self._opened = templates, threads, list[objective.Engine]()
        self.device = device
        self.is_out_of_time: Callable[[], bool] = lambda: False
        self.engines = self._new()
        main = max(self.engines.values(), key=lambda engine: engine.name == "stacked")
        self.name, self.device_bytes = main.name, main.device_bytes
        self.is_batch_invariant = self.name == "fused"

    def policies(self, members: Sequence[Member]) -> dict[str, BatchedPolicy]:
        """Return a policy for each agent group, in which these members can act."""
        return load_policies(self._new(), members)

    def close(self) -> None:
        for engine in reversed(self._opened):
            engine.close()

    def _new(self) -> dict[str, objective.Engine]:
        engines = {g: choose_engine(self._train, self._threads, self.device, t) for g, t in self._templates.items()}
        for engine in engines.values():
            engine.is_out_of_time = lambda: self.is_out_of_time()
        self._opened += engines.values()
        return engines


def choose_engine(
    config: TrainConfig, threads: int, device: str, template: NetworkTemplate | None = None
) -> objective.Engine:
    bf16 = wants_bf16(config)
    needs_torch = template is not None and not can_run(template.spec)
    if config.engine == "fused" and config.extra_loss:
        raise ConfigError("train.extra_loss needs PyTorch's gradients, so train.engine should be 'stacked' or 'auto'")
    if config.engine == "fused" and (needs_torch or bf16):
        need = "a CNN or an encoder" if needs_torch else "bf16"
        raise ConfigError(f"train.engine 'fused' trains MLPs and LSTMs in float32; {need} needs 'stacked' or 'auto'")
    if config.engine == "stacked" or device.startswith("cuda") or needs_torch or bf16 or config.extra_loss:
        from evopuffer.learners.torch.engine import StackedEngine

        extra_loss = Reference(config.extra_loss).load() if config.extra_loss else None
        return StackedEngine(device, threads, template.encoder if template else None, bf16, extra_loss)
    return FusedEngine(threads)


def wants_bf16(config: TrainConfig) -> bool:
    if config.precision != "auto":
        return config.precision == "bf16"
    # `accelerate launch` passes on its --mixed_precision in this variable.
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if launched not in ("no", "bf16"):
        raise ConfigError(
            f"Accelerate's mixed precision is {launched}, whose loss scale would couple the members; use bf16"
        )
    return launched == "bf16"
