"""evopuffer: an evolutionary population-based PPO trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evopuffer.api import Evaluation, Result, evaluate, load_policy, resume, train
    from evopuffer.config.schema import Config
    from evopuffer.errors import EvopufferError
    from evopuffer.policy.trained import Policy

__all__ = ["Config", "Evaluation", "EvopufferError", "Policy", "Result", "evaluate", "load_policy", "resume", "train"]

# Imported on first use, so that env workers and `--help` start at once.
_HOMES = {
    "Config": "evopuffer.config.schema",
    "Evaluation": "evopuffer.api",
    "EvopufferError": "evopuffer.errors",
    "Policy": "evopuffer.policy.trained",
    "Result": "evopuffer.api",
    "evaluate": "evopuffer.api",
    "load_policy": "evopuffer.api",
    "resume": "evopuffer.api",
    "train": "evopuffer.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'evopuffer' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
