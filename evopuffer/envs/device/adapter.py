"""The adapter for device envs. It keeps one instance for the process, and shows it to code that runs on the host."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from evopuffer.config.curriculum import Stage
from evopuffer.config.names import short_name
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.adapters.external import SingleEnvView, check_batched_stage
from evopuffer.envs.adapters.external_protocol import ExternalStep, Info
from evopuffer.envs.buffers import Buffers, Rows, StageAdapter, StageEnv, close_env, round_up_to_multiple
from evopuffer.envs.device.env import DeviceBuffers, DeviceEnv, device_parts, final_observations
from evopuffer.envs.device.simulators import build_simulator, simulator_has_gpu
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.envs.spaces.structure import assemble, index_batch, pick

_COPIED = ("observations", "pixels", "masks", "kinds", "final_observations", "final_pixels", "rewards", "terminated")


class SharedInstance:
    """The one instance of a device env in a process, since simulators such as Isaac Lab allow no second.

    Start-up checks, training and evaluation all use it. It is built anew only for other arguments, or for more envs.
    """

    def __init__(self, config: EnvConfig, members: int = 1, device: str = "auto") -> None:
        self.members = max(members, 1)
        if device == "auto":
            device = "cuda" if simulator_has_gpu(config) else "cpu"
        # A tensor's device has an index, even if it was made on plain "cuda".
        self.device = torch.empty(0, device=device).device
        self._env: DeviceEnv | None = None
        self._built_from = ""

    def get(self, config: EnvConfig, rows: int = 0, parameters: Mapping[str, Any] | None = None) -> DeviceEnv:
        """Return an instance with enough rows, on which no curriculum parameter has been set but these."""
        env, arguments = self._env, repr([config.id, config.kwargs])
        rows = max(rows, self.members * round_up_to_multiple(config.num_envs, env.agents if env else 1))
        if not env or arguments != self._built_from or env.size < rows or env.parameters_set - set(parameters or ()):
            agents = env.agents if env and arguments == self._built_from else 1
            self.close()
            self._env, self._built_from = _build(config, -(-rows // agents), self.device), arguments
            if self._env.agents != agents:
                # Only now is it known how many rows a simulation has, and that fewer simulations will do.
                agents = self._env.agents
                self.close()
                count = max(-(-rows // agents), self.members * -(-config.num_envs // agents))
                self._env = _build(config, count, self.device)
        assert self._env
        self._env.set_parameters(parameters or {})
        return self._env

    def close(self) -> None:
        if self._env:
            self._env.user = None
            close_env(self._env)
            self._env = None


class DeviceAdapter(StageAdapter):
    compiled = True

    def __init__(self, config: EnvConfig, instance: SharedInstance) -> None:
        self.config, self.instance = config, instance
        env = instance.get(config)
        self.rows_per_instance, self.time_limit = env.agents, env.time_limit
        self.codecs = env.find_codecs(config)
        self.agent_spec = AgentSpec.single_agent(self.codecs)

    def open_batch(self, buffers: Buffers, rows: Rows, stage_envs: Sequence[StageEnv] = ()) -> "DeviceBatch":
        return DeviceBatch(self, buffers, rows, stage_envs)

    def make_env(self, index: int = 0, stage: Stage | None = None) -> gymnasium.Env[Any, Any]:
        self.instance.close()
        env = _build(self.config, 1, self.instance.device)
        env.set_parameters(stage.parameters if stage else {})
        return SingleEnvView(_HostView(env), self.codecs)  # type: ignore[arg-type]

    def check_stage(self, stage: Stage) -> int | None:
        check_batched_stage(stage)
        return self.time_limit


class DeviceBatch:
    """Shows the instance's first envs as rows of the host's buffers, for evaluation and for the start-up checks.

    A reset restarts all of them, from the seed of the first active row. Training bypasses the host's buffers.
    """

    def __init__(self, adapter: DeviceAdapter, buffers: Buffers, rows: Rows, stage_envs: Sequence[StageEnv]) -> None:
        self._adapter, self._buffers, self._rows, self._stage_envs = adapter, buffers, rows, stage_envs

    def start(self, seed: int, user: object, reused: DeviceBuffers | None = None) -> tuple[DeviceEnv, DeviceBuffers]:
        """Reset the instance on the present stage. Return it and its buffers, which are `reused` if those fit."""
        stage, adapter = self._stage_envs[self._buffers.stages[0]] if self._stage_envs else (None, self._adapter)
        assert isinstance(adapter, DeviceAdapter)
        env = adapter.instance.get(adapter.config, len(self._rows), stage.parameters if stage else None)
        if reused is None or len(reused.rewards) != env.size:
            reused = DeviceBuffers.zeros(self._buffers.shape, (env.size,), env.device)
        env.reset(seed, self._adapter.codecs, reused, user)
        return env, reused

    def reset(self) -> None:
        if len(active := self._rows[self._buffers.active[self._rows]]):
            self._env, self._on_device = self.start(int(self._buffers.seeds[active[0]]), self)
            self._copy_to_host()

    def step(self) -> None:
        self._on_device.actions[: len(self._rows)] = torch.from_numpy(self._buffers.actions[self._rows])
        self._env.step(self._on_device, self._buffers.shape.info_keys)
        self._copy_to_host()

    def close(self) -> None:
        """The instance stays open for its other users."""

    def _copy_to_host(self) -> None:
        buffers, rows = self._buffers, self._rows
        on_host = DeviceBuffers._make(tensor[: len(rows)].cpu() for tensor in self._on_device)
        for name in (*_COPIED, "info_values"):
            getattr(buffers, name)[rows] = getattr(on_host, name).numpy()
        buffers.raw_rewards[rows], buffers.raw_ended[rows] = buffers.rewards[rows], on_host.ended.numpy()
        buffers.truncated[rows] = buffers.raw_ended[rows] & ~buffers.terminated[rows]
        # Where an episode goes on, an env may leave anything in its final observation.
        buffers.final_observations[rows[~buffers.raw_ended[rows]]] = 0


class _HostView:
    """Shows a device env with NumPy arrays, as far as SingleEnvView needs."""

    def __init__(self, env: DeviceEnv) -> None:
        self._env, self.size, self.close = env, env.size, env.close
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.action_masks = (lambda: _to_host(env.action_masks())) if env.action_masks else None

    @torch.no_grad()
    def reset(self, seed: int) -> tuple[Any, Info]:
        return _to_host(device_parts(self._env.simulator.reset(seed=seed), "reset"))

    @torch.no_grad()
    def send(self, actions: Any) -> None:
        to_device = partial(torch.tensor, device=self._env.device)
        on_device = assemble(self.action_space, lambda path: to_device(pick(actions, path, "action")))
        self._outcome = _to_host(device_parts(self._env.simulator.step(on_device), "step"))

    def receive(self) -> ExternalStep:
        observations, rewards, terminated, truncated, info = self._outcome
        ended = np.logical_or(terminated, truncated)
        final = final_observations(info)
        finals = {0: index_batch(final, 0)} if ended[0] and final is not None else {}
        idle = ended if self._env.is_next_step_autoreset else None
        final_info = info.get("final_info")
        return ExternalStep(observations, info, rewards, terminated, truncated, finals, idle, final_info=final_info)


def _build(config: EnvConfig, size: int, device: torch.device) -> DeviceEnv:
    return DeviceEnv(build_simulator(config, size, device), short_name(config.id), size, device)


def _to_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_host(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_to_host, value))
    return value.numpy(force=True).copy() if isinstance(value, Tensor) else value
