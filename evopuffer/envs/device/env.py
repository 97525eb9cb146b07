"""Steps one instance of a device env, and writes its results into buffers on the same device."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from evopuffer.config.sections import EnvConfig
from evopuffer.envs.adapters.external_protocol import checked_parts
from evopuffer.envs.adapters.masks import find_codecs
from evopuffer.envs.adapters.stages import set_parameter
from evopuffer.envs.buffers import IDLE, BufferShape, failure
from evopuffer.envs.device.codec import TensorCodec
from evopuffer.envs.failures import described
from evopuffer.envs.spaces.actions import FORCED_ACTION_KEY, MASK_KEY, MASK_METHOD
from evopuffer.envs.spaces.agents import Codecs
from evopuffer.errors import ConfigError, EvopufferError, StageError
from evopuffer.gpu import explaining_out_of_memory

_REQUIRED = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")


class DeviceBuffers(NamedTuple):
    """The tensors that a trainer shares with a device env, with one row for each env. They mean what Buffers' do."""

    actions: Tensor
    observations: Tensor
    pixels: Tensor
    masks: Tensor
    kinds: Tensor
    final_observations: Tensor
    final_pixels: Tensor
    rewards: Tensor
    terminated: Tensor
    ended: Tensor
    info_values: Tensor

    @classmethod
    def zeros(cls, shape: BufferShape, leading: tuple[int, ...], device: torch.device) -> Self:
        def zeros(dtype: torch.dtype, *columns: int) -> Tensor:
            return torch.zeros(*leading, *columns, dtype=dtype, device=device)

        return cls(
            actions=zeros(torch.float32, shape.action_size),
            observations=zeros(torch.float32, shape.observation_size),
            pixels=zeros(torch.uint8, shape.pixel_bytes),
            masks=zeros(torch.bool, shape.mask_size),
            kinds=zeros(torch.uint8),
            final_observations=zeros(torch.float32, shape.observation_size),
            final_pixels=zeros(torch.uint8, shape.pixel_bytes),
            rewards=zeros(torch.float32),
            terminated=zeros(torch.bool),
            ended=zeros(torch.bool),
            info_values=zeros(torch.float32, len(shape.info_keys)),
        )


class DeviceEnv:
    def __init__(self, simulator: Any, name: str, size: int, device: torch.device) -> None:
        """`simulator` was asked for `size` envs on `device`."""
        self.simulator, self._name, self.device = simulator, name, device
        # Isaac Lab's envs come inside Gymnasium's wrappers for single envs, which do not forward attributes.
        self._holders = [simulator, getattr(simulator, "unwrapped", simulator)]
        if missing := [attribute for attribute in _REQUIRED if self._attribute(attribute) is None]:
            raise ConfigError(
                f"'{name}' gave a {type(simulator).__name__}, which has no {' or '.join(missing)}, so it is no device "
                "env; see docs/speed.md, or change env.backend"
            )
        self.agents: int = self._attribute("agents_per_env") or 1
        """This many neighbouring rows are the agents of one simulation."""
        self.size = int(self._attribute("num_envs"))
        if self.size != size * self.agents:
            raise ConfigError(f"'{name}' was given num_envs={size}, and holds {self.size} envs")
        self.observation_space = self._attribute("single_observation_space")
        self.action_space = self._attribute("single_action_space")
        limit = self._attribute("max_episode_steps") or self._attribute("max_episode_length")
        self.time_limit = int(limit) if limit else None
        mode = AutoresetMode((self._attribute("metadata") or {}).get("autoreset_mode", AutoresetMode.SAME_STEP))
        if mode == AutoresetMode.DISABLED:
            raise ConfigError(f"'{name}' has autoreset_mode DISABLED, and a device env has to reset its own episodes")
        self.is_next_step_autoreset = mode == AutoresetMode.NEXT_STEP
        self.action_masks = self._attribute(MASK_METHOD)
        self.parameters_set: set[str] = set()
        self.user: object = None
        """Whoever reset the env last. The episodes that any other had begun are gone."""
        self._codecs: Codecs | None = None

    def find_codecs(self, config: EnvConfig) -> Codecs:
        with self.running("reset"):
            _, info = device_parts(self.simulator.reset(seed=0), "reset")
        return find_codecs(config, self.observation_space, self.action_space, info, self.action_masks is not None)

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        for name, value in parameters.items():
            with self.running(f"setting '{name}'"):
                set_parameter(self._holders[::-1], name, value)
            self.parameters_set.add(name)

    def reset(self, seed: int, codecs: Codecs, buffers: DeviceBuffers, user: object) -> None:
        """Start a new episode in every env."""
        if codecs is not self._codecs:
            self._codecs, self._codec = codecs, TensorCodec(codecs, self.size, self.device)
        self.user = user
        with self.running("reset"):
            observations, info = device_parts(self.simulator.reset(seed=seed), "reset")
            self._observe(observations, info, buffers)
            buffers.kinds.zero_()

    def step(self, buffers: DeviceBuffers, info_keys: Sequence[str]) -> None:
        codec = self._codec
        with self.running("step"):
            actions = codec.legal(buffers.actions, buffers.masks) if buffers.masks.shape[1] else buffers.actions
            outcome = self.simulator.step(codec.decode(actions))
            observations, rewards, terminated, truncated, info = device_parts(outcome, "step")
            buffers.rewards.copy_(codec.checked(rewards, "rewards"))
            buffers.terminated.copy_(codec.checked(terminated, "terminations"))
            torch.logical_or(buffers.terminated, codec.checked(truncated, "truncations"), out=buffers.ended)
            if (final := observations if self.is_next_step_autoreset else final_observations(info)) is not None:
                codec.write(final, buffers.final_observations, buffers.final_pixels)
            else:
                # The previous observation is the best stand-in. Treating a truncation as a termination is worse.
                buffers.final_observations.copy_(buffers.observations)
                buffers.final_pixels.copy_(buffers.pixels)
            for column, key in enumerate(info_keys):
                values = self._info_values(info, key)
                if info.get("final_info") is not None:
                    values = torch.where(buffers.ended, self._info_values(info["final_info"], key), values)
                buffers.info_values[:, column] = values
            self._observe(observations, info, buffers)
            if self.is_next_step_autoreset:
                buffers.kinds.copy_(buffers.ended * IDLE)

    @contextmanager
    def running(self, call: str) -> Iterator[None]:
        try:
            with explaining_out_of_memory(), torch.no_grad():
                yield
        except (Exception, SystemExit) as error:
            if isinstance(error, EvopufferError) and not isinstance(error, StageError):
                raise
            raise failure(f"env '{self._name}'", call, error) from error

    def close(self) -> None:
        if close := self._attribute("close"):
            close()

    def _attribute(self, name: str) -> Any:
        return next((getattr(holder, name) for holder in self._holders if hasattr(holder, name)), None)

    def _observe(self, observations: Any, info: Any, buffers: DeviceBuffers) -> None:
        assert self._codecs
        if FORCED_ACTION_KEY in info:
            raise ValueError(f"a device env cannot force actions with info['{FORCED_ACTION_KEY}']; mask the others")
        self._codec.write(observations, buffers.observations, buffers.pixels)
        if self._codecs.mask_size:
            origin = self._codecs.mask_origin
            masks = (
                self.action_masks() if origin == "method" else (info if origin == "info" else observations)[MASK_KEY]
            )
            buffers.masks.copy_(self._codec.checked(masks, "the action mask", (self._codecs.mask_size,)))

    def _info_values(self, info: Mapping[str, Any], key: str) -> Tensor:
        """Return NaN for the envs that lack the key, which Gymnasium marks under `_key`."""
        if info.get(key) is None:
            return torch.full((self.size,), math.nan, dtype=torch.float32, device=self.device)
        values = self._codec.checked(info[key], f"info['{key}']").float()
        if f"_{key}" not in info:
            return values
        return torch.where(self._codec.checked(info[f"_{key}"], f"info['_{key}']"), values, math.nan)


def device_parts(outcome: Any, call: str) -> tuple[Any, ...]:
    """Check the form of what a reset or a step returned. Its tensors stay on the device, unread."""
    parts = checked_parts(outcome, call)
    if not isinstance(parts[-1], Mapping):
        raise ValueError(f"infos should be a dict with a tensor for each key, not {described(parts[-1])}")
    return parts


def final_observations(info: Mapping[str, Any]) -> Any:
    """Return every env's observation from before its reset, under Gymnasium's name or ManiSkill's, or else None."""
    return info.get("final_obs", info.get("final_observation"))
