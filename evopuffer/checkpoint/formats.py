"""What the readers of stored formats have in common."""

from pathlib import Path

from safetensors import SafetensorError

from evopuffer.errors import ConfigError

DAMAGE = (OSError, SafetensorError, KeyError, TypeError, ValueError, AttributeError, AssertionError, RecursionError)
"""What reading a truncated or altered file can raise."""


def check_version(path: Path, kind: str, version: int, newest: int) -> None:
    if version > newest:
        raise ConfigError(
            f"{path} has {kind} format {version}, and this version of evopuffer reads up to {newest}; upgrade it"
        )
