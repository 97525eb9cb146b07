"""`tensor/cartpole`: CartPole-v1 as a device env. No step reads a tensor's value, so the host never waits."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

GRAVITY = 9.8
TOTAL_MASS = 1.1
POLE_MASS = 0.1
SECONDS_PER_STEP = 0.02
TRACK_LIMIT = 2.4
ANGLE_LIMIT = math.radians(12)
BOUNDS = np.array([2 * TRACK_LIMIT, np.inf, 2 * ANGLE_LIMIT, np.inf], np.float32)


class CartPole:
    single_observation_space = spaces.Box(-BOUNDS, BOUNDS)
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs: int, device: torch.device, max_episode_steps: int = 500) -> None:
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps
        self.half_length, self.push = 0.5, 10.0
        self._generator = torch.Generator(device)
        self._state = torch.zeros(num_envs, 4, device=device)
        self._time = torch.zeros(num_envs, dtype=torch.int32, device=device)
        self._rewards = torch.ones(num_envs, device=device)

    def reset(self, *, seed: int) -> tuple[Tensor, dict[str, Any]]:
        self._generator.manual_seed(seed)
        self._state = self._start_states()
        self._time.zero_()
        return self._state, {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        _, velocity, angle, spin = self._state.unbind(1)
        sine, cosine, lever = angle.sin(), angle.cos(), POLE_MASS * self.half_length / TOTAL_MASS
        thrust = (actions - 0.5) * (2 * self.push / TOTAL_MASS) + lever * spin.square() * sine
        spin_change = (GRAVITY * sine - cosine * thrust) / (self.half_length * 4 / 3 - lever * cosine.square())
        rates = torch.stack([velocity, thrust - lever * spin_change * cosine, spin, spin_change], 1)
        final = self._state.add(rates, alpha=SECONDS_PER_STEP)

        self._time += 1
        terminated = (final[:, 0].abs() > TRACK_LIMIT) | (final[:, 2].abs() > ANGLE_LIMIT)
        truncated = self._time >= self.max_episode_steps
        ended = terminated | truncated
        self._state = torch.where(ended[:, None], self._start_states(), final)
        self._time.masked_fill_(ended, 0)
        return self._state, self._rewards, terminated, truncated, {"final_obs": final}

    def _start_states(self) -> Tensor:
        return torch.empty_like(self._state).uniform_(-0.05, 0.05, generator=self._generator)
