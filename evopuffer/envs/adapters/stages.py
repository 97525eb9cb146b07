"""Applies a curriculum stage's parameters and reset options to an env, and joins all stages into one adapter."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np

from evopuffer.config.arguments import fresh_copy
from evopuffer.config.curriculum import Stage, is_log, is_number, range_of
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.buffers import BatchEnv, Buffers, EnvAdapter, Rows, StageAdapter, StageEnv, Wrapping
from evopuffer.envs.wrappers.chain import layers, spaces_of
from evopuffer.errors import ConfigError, EnvError, StageError, suggestion
from evopuffer.seeding import EnvStream, env_generator


def set_parameter(holders: Sequence[Any], name: str, value: Any) -> None:
    """Set a parameter on the first holder that has it: by `set_<name>`, by a method so named, or as an attribute."""
    value = fresh_copy(value)
    for holder in holders:
        if callable(setter := getattr(holder, f"set_{name}", None) or getattr(holder, name, None)):
            setter(value)
            return
        if hasattr(holder, name):
            if is_number(getattr(holder, name)) and not isinstance(value, numbers.Real):
                raise StageError(
                    f"'{name}' is a number, and cannot be {value!r}; a range is written {{min: 1, max: 3}}"
                )
            setattr(holder, name, value)
            return
    raise unknown_parameter(name, (attr.removeprefix("set_") for attr in dir(holders[0]) if not attr.startswith("_")))


def unknown_parameter(name: str, known: Iterable[str]) -> StageError:
    return StageError(f"the env has no parameter '{name}'.{suggestion(name, known)}")


class StageDraws:
    """Draws a stage's values for each episode of one env. `holders` lists the env itself and then its wrappers."""

    def __init__(self, holders: Sequence[Any], stage: Stage) -> None:
        self.stage, self._holders = stage, holders
        self._rng = np.random.default_rng()
        self._was_float: dict[str, bool] = {}

    def apply(self, seed: int | None, options: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """Set the parameters for the episode that is about to start, and return the options for its reset."""
        if seed is not None:
            self._rng = env_generator(seed, EnvStream.STAGE_VALUES)
        for name, value in self.stage.parameters.items():
            if name not in self._was_float:
                defaults = (getattr(holder, name, None) for holder in self._holders)
                self._was_float[name] = any(isinstance(default, float | np.floating) for default in defaults)
            set_parameter(self._holders, name, _draw(value, self._rng, self._was_float[name]))
        drawn = {name: fresh_copy(_draw(value, self._rng)) for name, value in self.stage.options.items()}
        return {**drawn, **(options or {})} or None


class StageSetter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Applies a stage at each reset. It sits under the config's wrappers, where a reset starts a whole episode."""

    def __init__(self, env: gymnasium.Env[Any, Any], stage: Stage) -> None:
        super().__init__(env)
        self.draws = StageDraws(list(layers(env))[::-1], stage)
        self._spaces = spaces_of(self.unwrapped)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        start = self.env.reset(seed=seed, options=self.draws.apply(seed, options))
        for before, now in zip(self._spaces, spaces_of(self.unwrapped), strict=True):
            if now is not before and now != before:
                raise StageError(f"it changes the env's space from {before} to {now}")
        return start


class CurriculumAdapter:
    """Joins the adapters of all stages. Each row plays the stage that the buffers gave it at its last reset."""

    def __init__(self, stage_envs: Sequence[StageEnv], time_limit: int | None) -> None:
        self.stage_envs = stage_envs
        first = stage_envs[0].adapter
        self.agent_spec = first.agent_spec
        self.compiled, self.is_native = first.compiled, first.is_native
        self.has_info = first.has_info
        self.rows_per_instance = first.rows_per_instance
        self.time_limit = time_limit
        self.takes_index = first.takes_index
        self.takes_variants = all(stage_env.adapter.takes_variants for stage_env in stage_envs)
        self.takes_env_genes = all(stage_env.adapter.takes_env_genes for stage_env in stage_envs)

    def open_batch(self, buffers: Buffers, rows: Rows) -> BatchEnv:
        return self.stage_envs[0].adapter.open_batch(buffers, rows, self.stage_envs)

    def make_env(self, index: int = 0) -> Any:
        """Build one env on the last stage."""
        return self.stage_envs[-1].adapter.make_env(index, self.stage_envs[-1].stage)


def curriculum_adapter(
    config: EnvConfig, stages: Sequence[Stage], find: Callable[[EnvConfig, Wrapping], StageAdapter], reviews: bool
) -> EnvAdapter:
    stage_envs = _stage_envs(config, stages, find, single_envs=any(stage.wrappers for stage in stages))
    if len({type(stage_env.adapter) for stage_env in stage_envs}) > 1:
        stage_envs = _stage_envs(config, stages, find, single_envs=True)
    first = stage_envs[0].adapter
    limits = []
    for number, (stage, adapter) in enumerate(stage_envs):
        with in_stage(number):
            # Copying fails on a value that was not saved with the run, so that shows now and not at the first reset.
            fresh_copy([stage.parameters, stage.options])
            if difference := first.agent_spec.difference(adapter.agent_spec):
                raise StageError("it changes the {} from {} to {}".format(*difference))
            if adapter.rows_per_instance != first.rows_per_instance:
                raise StageError(
                    f"its envs come {adapter.rows_per_instance} at a time, "
                    f"and those of stage 0 {first.rows_per_instance}"
                )
            if reviews and not adapter.takes_variants:
                raise StageError(
                    "these envs come in a batch that starts its own episodes, which rules out curriculum.review_share"
                )
            limits.append(adapter.check_stage(stage))
    return CurriculumAdapter(stage_envs, max(filter(None, limits)) if all(limits) else None)


@contextmanager
def in_stage(number: int) -> Iterator[None]:
    """Report an error from a check before training as a ConfigError that names the stage."""
    try:
        yield
    except (ConfigError, EnvError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, StageError) else error
        raise ConfigError(f"curriculum stage {number}: {str(cause).removeprefix('env.')}") from error


def _stage_envs(
    config: EnvConfig, stages: Sequence[Stage], find: Callable[[EnvConfig, Wrapping], StageAdapter], single_envs: bool
) -> list[StageEnv]:
    """Find each stage's adapter. Stages that build their env in the same way share one."""
    adapters: dict[str, StageAdapter] = {}
    stage_envs = []
    for number, stage in enumerate(stages):
        overrides = {
            "id": stage.id or config.id,
            "kwargs": config.kwargs | stage.kwargs,
            "wrappers": stage.wrappers + config.wrappers,
        }
        wrapping = Wrapping(len(stage.wrappers) * stage.shaped_fitness, single_envs)
        if (key := repr([overrides, wrapping])) not in adapters:
            with in_stage(number):
                adapters[key] = find(config.model_copy(update=overrides), wrapping)
        stage_envs.append(StageEnv(stage, adapters[key]))
    return stage_envs


def _draw(value: Any, rng: np.random.Generator, is_real: bool = False) -> Any:
    """Return `value`, or a draw if it is a range. Integer ends give an integer, max included, unless `is_real`."""
    if not (ends := range_of(value)):
        return value
    is_whole = not is_real and all(isinstance(end, numbers.Integral) for end in ends)
    if is_log(value):
        drawn = min(ends[0] * (ends[1] / ends[0]) ** rng.random(), ends[1])
        return round(drawn) if is_whole else float(drawn)
    return int(rng.integers(*ends, endpoint=True)) if is_whole else float(rng.uniform(*ends))
