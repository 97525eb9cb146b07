"""Which engine a config gets. Each is imported only when chosen, because torch takes seconds to load."""

from evopuffer.config.schema import TrainConfig
from evopuffer.engines.protocol import Engine
from evopuffer.errors import ConfigError
from evopuffer.machine import usable_cores


def choose_engine(config: TrainConfig) -> Engine:
    threads = usable_cores() if config.threads == "auto" else config.threads
    wants_gpu = config.device.startswith("cuda")
    if config.engine == "fused" and wants_gpu:
        raise ConfigError(f"train.engine 'fused' runs only on the CPU, but train.device is '{config.device}'")
    if config.engine == "stacked" or wants_gpu:
        from evopuffer.engines.stacked.engine import StackedEngine

        return StackedEngine(config.device, threads)
    from evopuffer.engines.fused.engine import FusedEngine

    return FusedEngine(threads)
