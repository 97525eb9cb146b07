"""From `env.id` to its source."""

from evopuffer import bundled
from evopuffer.config.schema import EnvConfig
from evopuffer.errors import ConfigError, suggestion
from evopuffer.sources.batch import EnvSource
from evopuffer.sources.gym_source import GymSource

_NATIVE = "native/"


def find_source(config: EnvConfig) -> EnvSource:
    if not config.id.lower().startswith(_NATIVE):
        return GymSource(config.id, config.kwargs)
    files = {_NATIVE + path.stem: path for path in sorted(bundled.ENVS.glob("*.py"))}
    if config.id not in files:
        hint = suggestion(config.id, files)
        raise ConfigError(f"unknown env '{config.id}'.{hint} The native envs are: {', '.join(files)}")
    # Imported here because it brings in Numba, which Gymnasium envs do not need.
    from evopuffer.sources.native_source import NativeSource

    return NativeSource(files[config.id], config.kwargs)
