"""The adapter for single Gymnasium envs: it puts the config's wrappers around each, and steps them in a loop."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, OrderEnforcing, TimeLimit

from evopuffer.config.curriculum import Stage
from evopuffer.config.genes import EnvGeneValues
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.adapters.gymnasium_vector import NORMALIZE_OBSERVATION_ERROR
from evopuffer.envs.adapters.instance import Built, EnvCopy, StagedCopy
from evopuffer.envs.adapters.masks import MaskReader, find_codecs
from evopuffer.envs.adapters.stages import StageSetter
from evopuffer.envs.buffers import CHOSEN, Buffers, Rows, StageAdapter, StageEnv, failure, reported_value
from evopuffer.envs.factories import EnvFactory
from evopuffer.envs.failures import (
    is_flag,
    is_user_error,
    reset_problem,
    scalar_reward,
    step_problem,
    unpacking_problem,
)
from evopuffer.envs.spaces.actions import MASK_METHOD
from evopuffer.envs.spaces.agents import AgentSpec, Codecs
from evopuffer.envs.spaces.structure import check_spaces
from evopuffer.envs.wrappers.chain import NoRawReward, RawRewards, WrapperChain, layer_of, layers, spaces_of
from evopuffer.errors import ConfigError, EnvError, StageError, warn_once

_NO_OUTCOME = object()
_SWAPPED_ORDER_WARNING = (
    "the env's step returned a bool as the reward and a float as terminated; the order should be "
    "(observation, reward, terminated, truncated, info)"
)


class GymnasiumBatch:
    def __init__(
        self, make: Callable[[int], EnvCopy], codecs: Codecs, detects_masks: bool, buffers: Buffers, rows: Rows
    ) -> None:
        self._make = make
        self._codecs, self._mask_reader = codecs, MaskReader(codecs, detects_masks, buffers)
        self._buffers, self._rows = buffers, rows
        self._copies: dict[int, EnvCopy] = {}
        self._observation_rows = {row: buffers.observations[row] for row in rows.tolist()}

    def reset(self) -> None:
        buffers = self._buffers
        for row in self._rows[buffers.active[self._rows]].tolist():
            buffers.busy[row], buffers.kinds[row] = True, CHOSEN
            self._mask_reader.forced.pop(row, None)
            if row not in self._copies:
                self._copies[row] = self._make(int(buffers.indices[row]))
            try:
                observation, info = self._copies[row].start(*buffers.reset_arguments(row))
                self._codecs.observations.write(observation, buffers.observations, buffers.pixels, row)
                self._read_masks(row, observation, info)
            except (Exception, SystemExit) as error:
                raise self._failure(self._copies[row], "reset", error) from error
            buffers.busy[row] = False

    def step(self) -> None:
        buffers, codecs, mask_reader = self._buffers, self._codecs, self._mask_reader
        info_keys = buffers.shape.info_keys
        is_masked = codecs.mask_origin != "none"
        rows = self._rows[buffers.active[self._rows]]
        buffers.kinds[rows] = CHOSEN
        buffers.terminated[rows] = buffers.truncated[rows] = buffers.raw_ended[rows] = False
        buffers.variants[rows] = 0
        # Lookups are hoisted because they add up for a cheap env. Memoryviews set one element faster than NumPy.
        views: list[Any] = [buffers.busy.data, buffers.rewards.data, buffers.raw_rewards.data]
        busy, rewards, raw_rewards = views
        write, copies, forced = codecs.observations.write, self._copies, mask_reader.forced
        ndarray, vector_shape, observation_rows = np.ndarray, codecs.observations.vector_shape, self._observation_rows
        for row, action in zip(rows.tolist(), codecs.actions.for_env(buffers.actions[rows]), strict=True):
            busy[row] = True
            copy, call = copies[row], "step"
            outcome: Any = _NO_OUTCOME
            try:
                outcome = copy.env.step(forced.pop(row, action) if forced else action)
                observation, reward, terminated, truncated, info = outcome
                rewards[row] = reward = reward if type(reward) is float else scalar_reward(reward)
                raw_rewards[row] = copy.raw.take() if copy.raw else reward
                if info_keys:
                    buffers.info_values[row] = [reported_value(info, key) for key in info_keys]
                if copy.variant:
                    buffers.variants[row] = copy.variant
                if terminated or truncated:
                    # A non-empty list or dict is truthy, and would end every episode at once.
                    if not (is_flag(terminated) and is_flag(truncated)):
                        raise TypeError("terminated and truncated should be bools")
                    if isinstance(terminated, float) and isinstance(outcome[1], bool | np.bool_):
                        warn_once(_SWAPPED_ORDER_WARNING)
                    buffers.terminated[row], buffers.truncated[row] = terminated, truncated
                    # The final observation is copied first, because the reset may overwrite its array.
                    write(observation, buffers.final_observations, buffers.final_pixels, row)
                    call = "reset"
                    observation, info, buffers.raw_ended[row] = copy.next_episode()
                if type(observation) is ndarray and observation.shape == vector_shape:
                    observation_rows[row][...] = observation
                else:
                    write(observation, buffers.observations, buffers.pixels, row)
                if (info or is_masked) and mask_reader.needs_reading(info):
                    self._read_masks(row, observation, info)
            except (Exception, SystemExit) as error:
                raise self._failure(copy, call, error, outcome) from error
            busy[row] = False

    def close(self) -> None:
        while self._copies:
            self._copies.popitem()[1].close()

    def _read_masks(self, row: int, observation: Any, info: Any) -> None:
        self._mask_reader.read(row, observation, info, lambda: self._copies[row].env.get_wrapper_attr(MASK_METHOD)())

    def _failure(self, copy: EnvCopy, call: str, error: BaseException, outcome: Any = _NO_OUTCOME) -> EnvError:
        env_name = self._buffers.running_env(self._rows)
        if copy.env is None:
            return failure(env_name, "its constructor", error)
        if call == "reset":
            return reset_failure(env_name, copy.env, error)
        return failure(env_name, call, error, None if is_user_error(error) else _step_problem(copy, outcome, error))


class GymnasiumAdapter(StageAdapter):
    takes_options = takes_env_genes = takes_variants = True
    rows_per_instance = 1

    def __init__(
        self, config: EnvConfig, make: EnvFactory, sample: gymnasium.Env[Any, Any], index: int, scored_wrappers: int
    ) -> None:
        """`sample` is an env that `make` built, for inspection. `scored_wrappers` is as in WrapperChain."""
        self._make, self._chain = make, WrapperChain(config.wrappers, scored_wrappers)
        self._detects_masks = config.action_mask == "auto"
        self._scores_wrappers = scored_wrappers > 0
        try:
            env = self._chain.around(sample)
        except ConfigError:
            # If the env lacks a space, report that, and not the wrapper that failed because of it.
            check_spaces(*spaces_of(sample))
            raise
        try:
            _, info = env.reset(seed=0)
            dict(info)
            _warn_of_fixed_seed(env)
        except (Exception, SystemExit) as error:
            raise reset_failure(f"env {index}", env, error) from error
        has_method = env.has_wrapper_attr(MASK_METHOD)
        self.codecs = find_codecs(config, *spaces_of(env), info, has_method)
        self.agent_spec = AgentSpec.single_agent(self.codecs)
        if layer_of(env, NormalizeObservation):
            raise ConfigError(NORMALIZE_OBSERVATION_ERROR)
        limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)]
        self.time_limit = min(limits, default=None)

    def make_env(self, index: int = 0, stage: Stage | None = None) -> gymnasium.Env[Any, Any]:
        return self._wrapped(self._make(index), stage)

    def _wrapped(self, env: gymnasium.Env[Any, Any], stage: Stage | None) -> gymnasium.Env[Any, Any]:
        # Normalized rewards drift with their statistics, so the returns of two members could not be compared.
        normalizers = [layer for layer in layers(env) if isinstance(layer, NormalizeReward)]
        env = StageSetter(env, stage) if stage else env
        if normalizers and not self._scores_wrappers:
            normalizers[-1].env = RawRewards(normalizers[-1].env)
            return self._chain.around(env, lambda inner: inner)
        env = self._chain.around(env)
        if raw := layer_of(env, RawRewards):
            raw.watch(list(takewhile(lambda layer: layer is not raw, layers(env)))[::-1])
        return env

    def build(self, index: int, stage: Stage | None, genes: EnvGeneValues) -> Built:
        env = self._wrapped(self._make(index, **genes), stage)
        # OrderEnforcing is removed: it only asserts what is certain here, and costs two calls in every step.
        for layer in layers(env):
            if type(layer) is TimeLimit and type(layer.env) is OrderEnforcing:
                layer.env = layer.env.env
        setter = layer_of(env, StageSetter)
        return Built(env, layer_of(env, RawRewards), setter.draws if setter else None)

    def open_batch(self, buffers: Buffers, rows: Rows, stage_envs: Sequence[StageEnv] = ()) -> GymnasiumBatch:
        make = partial(StagedCopy, stage_envs) if stage_envs else partial(EnvCopy, self)
        return GymnasiumBatch(make, self.codecs, self._detects_masks, buffers, rows)

    def check_stage(self, stage: Stage) -> int | None:
        if stage.options and not self.takes_options:
            raise StageError("this kind of env takes no reset options")
        return self.time_limit


def reset_failure(env_name: str | None, env: Any, error: BaseException) -> EnvError:
    """Explain a failed reset. A wrapper may have failed on what the env returned, so the bare env is reset again."""
    problem = None
    if not is_user_error(error):
        with suppress(Exception, SystemExit):
            problem = reset_problem(env.unwrapped.reset(seed=0))
    return failure(env_name, "reset", error, problem)


def _step_problem(copy: EnvCopy, outcome: Any, error: BaseException) -> str | None:
    if outcome is not _NO_OUTCOME and (problem := step_problem(outcome, copy.env, error)):
        return problem
    if outcome is not _NO_OUTCOME and not isinstance(error, NoRawReward):
        return None
    # A wrapper has failed, most likely on what the env under it returned.
    last_step = copy.raw.last_step if copy.raw else None
    return unpacking_problem(error) or (None if last_step is None else step_problem(last_step, copy.env, error))


def _warn_of_fixed_seed(env: gymnasium.Env[Any, Any]) -> None:
    """Warn if `env`, just reset with seed 0, ignores seeds. Playing it cannot tell that from having no randomness."""
    unwrapped = env.unwrapped
    seed, generator = getattr(unwrapped, "_np_random_seed", None), getattr(unwrapped, "_np_random", None)
    if seed in (None, -1):
        return
    env.reset(seed=1)
    if unwrapped._np_random_seed == seed and unwrapped._np_random is not generator:
        warn_once(
            f"the env's reset always seeds it with {seed}, so every episode starts alike and the score is that of one "
            "episode; pass its own argument on, as in super().reset(seed=seed)"
        )
