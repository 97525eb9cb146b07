"""Gymnasium envs as a batch env."""

from typing import Any

import gymnasium

from evopuffer.sources.batch import CHOSEN, Buffers, EnvSource, Rows, failure, reported_value
from evopuffer.sources.cues import Cues
from evopuffer.sources.wrappers.chain import layers
from evopuffer.sources.wrappers.raw_rewards import RawRewards
from evopuffer.spaces.masks import MASK_METHOD


class GymBatch:
    """A plain loop over envs. Each is built at its first reset, so a row that is never used costs nothing."""

    def __init__(self, source: EnvSource, cues: Cues, buffers: Buffers, rows: Rows) -> None:
        self._source = source
        self._cues = cues
        self._buffers = buffers
        self._rows = rows
        self._envs: dict[int, gymnasium.Env[Any, Any]] = {}
        self._raw: dict[int, RawRewards] = {}

    def reset(self) -> None:
        buffers = self._buffers
        for row in self._rows[buffers.active[self._rows]].tolist():
            buffers.busy[row], buffers.kinds[row] = True, CHOSEN
            self._cues.dictated.pop(row, None)
            try:
                if row not in self._envs:
                    self._build(row)
                if row in self._raw:
                    self._raw[row].take_reward()
                observation, info = self._envs[row].reset(seed=int(buffers.seeds[row]))
                self._source.codecs.observations.write(observation, buffers.observations, buffers.pixels, row)
                self._read_cues(row, observation, info)
            except (Exception, SystemExit) as error:
                call = "reset" if row in self._envs else "its constructor"
                raise failure(buffers.culprit(self._rows), call, error) from error
            buffers.busy[row] = False

    def step(self) -> None:
        buffers, codecs, cues = self._buffers, self._source.codecs, self._cues
        info_key = buffers.shape.info_key
        rows = self._rows[buffers.active[self._rows]]
        buffers.kinds[rows] = CHOSEN
        buffers.terminated[rows] = buffers.truncated[rows] = buffers.raw_ended[rows] = False
        for row, action in zip(rows.tolist(), codecs.actions.for_env(buffers.actions[rows]), strict=True):
            buffers.busy[row], call = True, "step"
            try:
                observation, reward, terminated, truncated, info = self._envs[row].step(cues.dictated.pop(row, action))
                buffers.rewards[row] = reward = reward if type(reward) is float else _scalar(reward)
                buffers.raw_rewards[row] = self._raw[row].take_reward() if self._raw else reward
                if info_key:
                    buffers.reported[row] = reported_value(info, info_key)
                if terminated or truncated:
                    buffers.terminated[row], buffers.truncated[row] = terminated, truncated
                    # Copied first: the reset may overwrite the array that the step returned.
                    codecs.observations.write(observation, buffers.final_observations, buffers.final_pixels, row)
                    call = "reset"
                    observation, info, buffers.raw_ended[row] = self._next_episode(row)
                codecs.observations.write(observation, buffers.observations, buffers.pixels, row)
                if cues.are_in(info):
                    self._read_cues(row, observation, info)
            except (Exception, SystemExit) as error:
                raise failure(buffers.culprit(self._rows), call, error) from error
            buffers.busy[row] = False

    def close(self) -> None:
        while self._envs:
            self._envs.popitem()[1].close()

    def _build(self, row: int) -> None:
        self._envs[row] = env = self._source.make_env(int(self._buffers.indices[row]))
        if raw := next((layer for layer in layers(env) if isinstance(layer, RawRewards)), None):
            self._raw[row] = raw

    def _next_episode(self, row: int) -> tuple[Any, Any, bool]:
        """Also whether the env under the wrappers has started anew, which it has not after a mere lost life."""
        if row not in self._raw:
            return *self._envs[row].reset(), True
        resets = self._raw[row].resets
        return *self._envs[row].reset(), self._raw[row].resets > resets

    def _read_cues(self, row: int, observation: Any, info: Any) -> None:
        self._cues.read(row, observation, info, lambda: self._envs[row].get_wrapper_attr(MASK_METHOD)())


def _scalar(reward: Any) -> float:
    # Rewards computed from an action array often come as arrays of one element.
    return float(reward.item() if hasattr(reward, "item") else reward)
