"""Shows a VMAS scenario as a device env. Each agent is one row, so all agents share a network, as in IPPO."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from evopuffer.envs.importing import load_installed
from evopuffer.envs.spaces.structure import gymnasium_space
from evopuffer.errors import ConfigError

# VMAS has no time limit unless it is given one, and many of its scenarios never end by themselves.
_MAX_STEPS = 200


class VmasEnv:
    def __init__(self, scenario: str, num_envs: int, device: torch.device, **kwargs: Any) -> None:
        options = {"max_steps": _MAX_STEPS, **kwargs, "terminated_truncated": True, "dict_spaces": False}
        self._env = env = load_installed("vmas").make_env(scenario, num_envs, device, **options)
        self.unwrapped = env.scenario
        self.agents_per_env = env.n_agents
        self.num_envs, self.max_episode_steps = num_envs * env.n_agents, env.max_steps
        for kind, per_agent in (("observation", env.observation_space), ("action", env.action_space)):
            if any(space != per_agent[0] for space in per_agent):
                raise ConfigError(
                    f"the agents of vmas/{scenario} differ in their {kind} space, so cannot share a network"
                )
        self.single_observation_space = gymnasium_space(env.observation_space[0])
        self.single_action_space = gymnasium_space(env.action_space[0])

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        return _as_rows(self._env.reset(seed=seed)), {}

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        env, agents = self._env, self.agents_per_env
        observations, rewards, terminated, truncated, infos = env.step(
            list(actions.unflatten(0, (-1, agents)).unbind(1))
        )
        info = _as_rows(infos) | {"final_obs": _as_rows(observations)}
        # VMAS resets either one simulation or all, so the host has to wait to learn which have ended.
        ended = (terminated | truncated).nonzero()[:, 0].tolist()
        if len(ended) == env.num_envs:
            observations = env.reset()
        elif ended:
            for index in ended[:-1]:
                env.reset_at(index, return_observations=False)
            observations = env.reset_at(ended[-1])
        flags = terminated.repeat_interleave(agents), truncated.repeat_interleave(agents)
        return _as_rows(observations), _as_rows(rewards), *flags, info


def _as_rows(per_agent: Sequence[Any]) -> Any:
    """Join the agents' tensors, or dicts of them, so that the agents of one simulation are neighbours."""
    if isinstance(per_agent[0], Mapping):
        keys = [key for key in per_agent[0] if all(key in entries for entries in per_agent)]
        return {key: _as_rows([entries[key] for entries in per_agent]) for key in keys}
    return torch.stack(list(per_agent), 1).flatten(0, 1)
