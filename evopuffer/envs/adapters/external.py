"""The adapter for external vector envs: it steps their instances as a batch, or shows one as a single env."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np

from evopuffer import seeding
from evopuffer.config.curriculum import Stage
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.adapters.external_protocol import ExternalStep, ExternalVecEnv, Info, info_of
from evopuffer.envs.adapters.gymnasium_vector import GymnasiumVecEnv
from evopuffer.envs.adapters.masks import MaskReader, find_codecs, read_mask
from evopuffer.envs.adapters.pufferlib import PufferVecEnv, Reports, preview_reports
from evopuffer.envs.buffers import (
    CHOSEN,
    IDLE,
    Buffers,
    Flags,
    Rows,
    StageAdapter,
    StageEnv,
    close_env,
    failure,
    reported_value,
)
from evopuffer.envs.spaces.actions import forced_action
from evopuffer.envs.spaces.agents import AgentSpec, Codecs
from evopuffer.envs.spaces.structure import batch_of, index_batch, leaves, pick
from evopuffer.errors import ConfigError, StageError, warn


class ExternalBatch:
    """Each instance is built at its first reset on a stage, and is stepped whole if any of its rows is active."""

    def __init__(
        self, adapter: "ExternalAdapter", buffers: Buffers, rows: Rows, stage_envs: Sequence[StageEnv]
    ) -> None:
        self._adapter, self._buffers, self._stage_envs = adapter, buffers, stage_envs
        self._codecs, self._mask_reader = adapter.codecs, MaskReader(adapter.codecs, adapter.detects_masks, buffers)
        self._rows = rows.reshape(-1, adapter.rows_per_instance)
        self._instances: dict[int, ExternalVecEnv] = {}
        self._stages: dict[int, int] = {}
        self._reports: dict[int, Reports] = {}
        # Under a curriculum the fitness may still be the return, which must not run on into the next episode.
        self._waits_for_reports = not stage_envs

    def reset(self) -> None:
        buffers = self._buffers
        for rows in self._active_instances():
            if (stage := int(buffers.stages[rows.start])) != self._stages.get(rows.start):
                with self._running(rows, "its constructor"):
                    if rows.start in self._instances:
                        close_env(self._instances.pop(rows.start))
                    self._instances[rows.start] = self._build(int(buffers.indices[rows.start]), stage)
                self._stages[rows.start] = stage
            for row in range(rows.start, rows.stop):
                self._mask_reader.forced.pop(row, None)
            instance = self._instances[rows.start]
            self._reports[rows.start] = Reports(buffers.shape.info_keys, instance.size, self._waits_for_reports)
            with self._running(rows, "reset"):
                observations, info = instance.reset(int(buffers.seeds[rows.start]))
                # Only a PufferEnv can have agents that are absent from the start.
                self._observe(rows, observations, info, getattr(instance, "idle", None))

    def step(self) -> None:
        active = self._active_instances()
        for rows in active:
            with self._running(rows, "step"):
                self._instances[rows.start].send(self._actions(rows))
        for rows in active:
            with self._running(rows, "step"):
                self._record(rows, self._instances[rows.start].receive())

    def close(self) -> None:
        while self._instances:
            close_env(self._instances.popitem()[1])

    def _build(self, index: int, stage_number: int) -> ExternalVecEnv:
        stage, adapter = self._stage_envs[stage_number] if self._stage_envs else (None, self._adapter)
        assert isinstance(adapter, ExternalAdapter)
        return _with_stage_parameters(adapter.make(index), stage)

    def _active_instances(self) -> list[slice]:
        first_rows = self._rows[self._buffers.active[self._rows].any(axis=1), 0]
        return [slice(first, first + self._rows.shape[1]) for first in first_rows.tolist()]

    @contextmanager
    def _running(self, rows: slice, call: str) -> Iterator[None]:
        self._buffers.busy[rows] = True
        try:
            yield
        except (Exception, SystemExit) as error:
            raise failure(self._buffers.running_env(self._rows.ravel()), call, error) from error
        self._buffers.busy[rows] = False

    def _actions(self, rows: slice) -> Any:
        actions = self._codecs.actions.decode(self._buffers.actions[rows])
        for row in [row for row in self._mask_reader.forced if rows.start <= row < rows.stop]:
            forced = self._mask_reader.forced.pop(row)
            for path, _ in leaves(self._codecs.actions.space):
                pick(actions, path, "action")[row - rows.start] = pick(forced, path, "the forced action")
        return actions

    def _record(self, rows: slice, step: ExternalStep) -> None:
        buffers = self._buffers
        ended = step.terminated | step.truncated
        buffers.rewards[rows] = step.rewards
        buffers.terminated[rows], buffers.truncated[rows] = step.terminated, step.truncated
        buffers.raw_rewards[rows], buffers.raw_ended[rows] = step.raw or (step.rewards, ended)
        if buffers.shape.info_keys:
            self._record_info(rows, step, ended)
        for index in np.flatnonzero(ended).tolist():
            row = rows.start + index
            if index in step.final_observations:
                final = step.final_observations[index]
                self._codecs.observations.write(final, buffers.final_observations, buffers.final_pixels, row)
            else:
                # The previous observation is the best stand-in. Treating a truncation as a termination is worse.
                buffers.final_observations[row] = buffers.observations[row]
                buffers.final_pixels[row] = buffers.pixels[row]
        self._observe(rows, step.observations, step.info, step.idle)

    def _record_info(self, rows: slice, step: ExternalStep, ended: Flags) -> None:
        buffers = self._buffers
        if step.reports is not None:
            acted = buffers.kinds[rows] < IDLE
            buffers.info_values[rows], buffers.raw_ended[rows] = self._reports[rows.start].record(
                step.reports, acted, ended
            )
            return
        for column, key in enumerate(buffers.shape.info_keys):
            for index, has_ended in enumerate(ended.tolist()):
                info = step.info_for(has_ended)
                entry = {name: info[name] for name in (key, f"_{key}") if name in info}
                buffers.info_values[rows.start + index, column] = reported_value(info_of(entry, index), key)

    def _observe(self, rows: slice, observations: Any, info: Info, idle: Flags | None) -> None:
        self._codecs.observations.write(observations, self._buffers.observations, self._buffers.pixels, rows)
        self._buffers.kinds[rows] = CHOSEN if idle is None else IDLE * idle
        if self._mask_reader.needs_reading(info):
            instance = self._instances[rows.start]
            masks: Any = instance.action_masks and cache(instance.action_masks)
            for index in range(rows.stop - rows.start):
                if idle is None or not idle[index]:
                    outputs = index_batch(observations, index), info_of(info, index)
                    self._mask_reader.read(rows.start + index, *outputs, partial(lambda index: masks()[index], index))


class ExternalAdapter(StageAdapter):
    def __init__(
        self,
        config: EnvConfig,
        make: Callable[[int], ExternalVecEnv],
        sample: ExternalVecEnv,
        index: int,
        make_single: Callable[[int], ExternalVecEnv] | None = None,
    ) -> None:
        """`sample` is an instance that `make` built, for inspection. `make_single` builds an instance of one env."""
        self.make, self._make_single = make, make_single or make
        self.detects_masks = config.action_mask == "auto"
        self.rows_per_instance, self.time_limit = sample.size, sample.time_limit
        self.compiled = config.backend == "envpool"
        if self.rows_per_instance < 1:
            raise ConfigError(f"env '{config.id}' holds no envs")
        for warning in sample.validate() if isinstance(sample, GymnasiumVecEnv | PufferVecEnv) else ():
            warn(warning)
        try:
            _, info = sample.reset(0)
        except (Exception, SystemExit) as error:
            raise failure(f"env {index}", "reset", error) from error
        has_method = sample.action_masks is not None
        self.codecs = find_codecs(config, sample.observation_space, sample.action_space, info, has_method)
        self.agent_spec = AgentSpec.single_agent(self.codecs)
        try:
            self._preview = preview_reports(sample) if isinstance(sample, PufferVecEnv) else None
        except (Exception, SystemExit) as error:
            raise failure(f"env {index}", "step", error) from error

    def warn_of_unused_reports(self, info_key: str | None) -> None:
        if self._preview and (warning := self._preview.warning(info_key)):
            warn(warning)

    def open_batch(self, buffers: Buffers, rows: Rows, stage_envs: Sequence[StageEnv] = ()) -> ExternalBatch:
        return ExternalBatch(self, buffers, rows, stage_envs)

    def make_env(self, index: int = 0, stage: Stage | None = None) -> gymnasium.Env[Any, Any]:
        return SingleEnvView(_with_stage_parameters(self._make_single(index), stage), self.codecs)

    def check_stage(self, stage: Stage) -> int | None:
        check_batched_stage(stage)
        return self.time_limit


class SingleEnvView(gymnasium.Env[Any, Any]):
    """Shows an instance's first env as a Gymnasium env with raw rewards. Other envs take their first legal action."""

    def __init__(self, instance: ExternalVecEnv, codecs: Codecs) -> None:
        self._instance, self._codecs = instance, codecs
        self.observation_space, self.action_space = instance.observation_space, instance.action_space
        self._has_reset_itself = False
        self._all_masks: Any = instance.action_masks
        if self._all_masks:
            self.action_masks = lambda: self._all_masks()[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None or not self._has_reset_itself:
            self._observations, self._info = self._instance.reset(int(seeding.env_seeds(self.np_random, 1)[0]))
        self._has_reset_itself = False
        return copy.deepcopy(index_batch(self._observations, 0)), info_of(self._info, 0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._instance.send(
            batch_of(self.action_space, [action, *map(self._filler_action, range(1, self._instance.size))])
        )
        step = self._instance.receive()
        self._observations, self._info = step.observations, step.info
        observation = step.final_observations.get(0, index_batch(step.observations, 0))
        flags = bool(step.terminated[0]), bool(step.truncated[0])
        self._has_reset_itself = any(flags) and (step.idle is None or not step.idle[0])
        rewards = step.raw[0] if step.raw else step.rewards
        return copy.deepcopy(observation), float(rewards[0]), *flags, info_of(step.info_for(any(flags)), 0)

    def render(self) -> Any:
        return self._instance.render() if hasattr(self._instance, "render") else None

    def close(self) -> None:
        self._instance.close()

    def _filler_action(self, index: int) -> Any:
        codecs = self._codecs
        info, mask = info_of(self._info, index), None
        if (forced := forced_action(info)) is not None:
            return forced
        if codecs.mask_size:
            mask = read_mask(codecs, index_batch(self._observations, index), info, lambda: self._all_masks()[index])
        return codecs.actions.for_env(codecs.head.most_likely(np.zeros((1, codecs.head.size)), mask))[0]


def check_batched_stage(stage: Stage) -> None:
    features = {"options": stage.options, "a range": stage.has_ranges}
    for feature in filter(features.get, features):
        raise StageError(f"these envs come in a batch that starts its own episodes, which rules out {feature}")


def _with_stage_parameters(instance: ExternalVecEnv, stage: Stage | None) -> ExternalVecEnv:
    try:
        for name, value in stage.parameters.items() if stage else ():
            instance.set_parameter(name, value)
    except BaseException:
        close_env(instance)
        raise
    return instance
