"""Gymnasium's control tasks, each with one change that the default settings do not suit."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation

Env = gymnasium.Env[Any, Any]


class LateActions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An action takes effect some steps after it was given, and the observation does not show those under way."""

    def __init__(self, env: Env, delay: int) -> None:
        super().__init__(env)
        self._delay = delay

    def reset(self, **arguments: Any) -> Any:
        self._under_way = deque([np.zeros(self.action_space.shape or (), self.action_space.dtype)] * self._delay)
        return super().reset(**arguments)

    def step(self, action: Any) -> Any:
        self._under_way.append(np.array(action))
        return super().step(self._under_way.popleft()[()])


def late_pendulum() -> Env:
    return LateActions(gymnasium.make("Pendulum-v1"), 4)


def lander_without_velocities() -> Env:
    env, seen = gymnasium.make("LunarLander-v3"), [0, 1, 4, 6, 7]
    return TransformObservation(env, lambda state: state[seen], gymnasium.spaces.Box(-np.inf, np.inf, (len(seen),)))


def fast_mountain_car() -> Env:
    """The physics runs at five times the rate, and the return is still minus the time to the goal."""
    env = gymnasium.make("MountainCar-v0", max_episode_steps=1000)
    car: Any = env.unwrapped
    car.force, car.gravity, car.max_speed = car.force / 25, car.gravity / 25, car.max_speed / 5
    return gymnasium.wrappers.TransformReward(env, lambda reward: float(reward) / 5)


def fast_acrobot() -> Env:
    """The physics runs at eight times the rate, and the return is still minus the time to the goal."""
    env = gymnasium.make("Acrobot-v1", max_episode_steps=2000)
    arm: Any = env.unwrapped
    arm.dt /= 8
    return gymnasium.wrappers.TransformReward(env, lambda reward: float(reward) / 8)
