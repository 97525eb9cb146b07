"""Which engine a config gets. Each is imported only when chosen, because torch takes seconds to load."""

from evopuffer.cluster.group import Cluster
from evopuffer.config.schema import TrainConfig
from evopuffer.engines.protocol import Engine
from evopuffer.errors import ConfigError


def choose_engine(config: TrainConfig, threads: int, cluster: Cluster) -> Engine:
    device = choose_device(config, cluster)
    if config.engine == "stacked" or device.startswith("cuda"):
        from evopuffer.engines.stacked.engine import StackedEngine

        return StackedEngine(device, threads)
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
