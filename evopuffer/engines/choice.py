"""Which engine a config gets. Each is imported only when chosen, because torch takes seconds to load."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from evopuffer.cluster.group import Cluster
from evopuffer.config.train import TrainConfig
from evopuffer.engines.protocol import Engine
from evopuffer.errors import ConfigError
from evopuffer.policy.blueprint import Blueprint, Blueprints


@contextmanager
def open_engines(
    config: TrainConfig, threads: int, cluster: Cluster, blueprints: Blueprints
) -> Iterator[dict[str, Engine]]:
    """One for each agent group."""
    with ExitStack() as stack:
        yield {
            group: stack.enter_context(closing(choose_engine(config, threads, cluster, blueprint)))
            for group, blueprint in blueprints.items()
        }


def choose_engine(config: TrainConfig, threads: int, cluster: Cluster, blueprint: Blueprint | None = None) -> Engine:
    device, bf16 = choose_device(config, cluster), _wants_bf16(config)
    has_trunk = blueprint is not None and blueprint.spec.trunk is not None
    if config.engine == "fused" and (has_trunk or bf16):
        need = "a CNN, an LSTM, an encoder or a shared trunk" if has_trunk else "bf16"
        raise ConfigError(f"train.engine 'fused' trains separate MLPs in float32; {need} needs 'stacked' or 'auto'")
    if config.engine == "stacked" or device.startswith("cuda") or has_trunk or bf16:
        from evopuffer.engines.stacked.engine import StackedEngine

        return StackedEngine(device, threads, blueprint.encoder if blueprint else None, bf16)
    from evopuffer.engines.fused.engine import FusedEngine

    return FusedEngine(threads)


def choose_device(config: TrainConfig, cluster: Cluster) -> str:
    """`auto` is left for the stacked engine to settle only on a single process."""
    if config.engine == "fused":
        if config.device.startswith("cuda"):
            raise ConfigError(f"train.engine 'fused' runs only on the CPU, but train.device is '{config.device}'")
        return "cpu"
    if cluster.size == 1 or config.device == "cpu":
        return config.device
    if config.device == "auto":
        return cluster.gpu or "cpu"
    if config.device != "cuda":
        raise ConfigError(f"train.device '{config.device}' would put every process on one GPU; use 'cuda'")
    return cluster.gpu or "cuda"


def _wants_bf16(config: TrainConfig) -> bool:
    if config.precision != "auto":
        return config.precision == "bf16"
    # How `accelerate launch` passes on its --mixed_precision.
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if launched not in ("no", "bf16"):
        raise ConfigError(
            f"Accelerate's mixed precision is {launched}, whose loss scale would couple the members; use bf16"
        )
    return launched == "bf16"
