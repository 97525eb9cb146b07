"""`native/cartpole`: the cart-pole of Barto, Sutton and Anderson (1983), with CartPole-v1's constants."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from evopuffer.native import NativeEnv, reset_function, step_function, uniform

GRAVITY = 9.8
POLE_MASS = 0.1
TOTAL_MASS = 1.1
HALF_LENGTH = 0.5
FORCE = 10.0
SECONDS_PER_STEP = 0.02
TRACK_LIMIT = 2.4
ANGLE_LIMIT = math.radians(12)
BOUNDS = np.array([2 * TRACK_LIMIT, np.inf, 2 * ANGLE_LIMIT, np.inf], np.float32)


@reset_function
def reset(state: Any, random: Any, observation: Any) -> None:
    for i in range(4):
        state[i] = uniform(random, -0.05, 0.05)
        observation[i] = state[i]


@step_function
def step(state: Any, random: Any, action: Any, observation: Any, reward: Any) -> bool:
    velocity, angle, angular_velocity = state[1], state[2], state[3]
    sine, cosine = math.sin(angle), math.cos(angle)
    lever = POLE_MASS * HALF_LENGTH / TOTAL_MASS
    thrust = (FORCE if action[0] == 1 else -FORCE) / TOTAL_MASS + lever * angular_velocity * angular_velocity * sine
    angular_acceleration = (GRAVITY * sine - cosine * thrust) / (HALF_LENGTH * 4 / 3 - lever * cosine * cosine)

    state[0] += SECONDS_PER_STEP * velocity
    state[1] += SECONDS_PER_STEP * (thrust - lever * angular_acceleration * cosine)
    state[2] += SECONDS_PER_STEP * angular_velocity
    state[3] += SECONDS_PER_STEP * angular_acceleration

    for i in range(4):
        observation[i] = state[i]
    reward[0] = 1.0
    return abs(state[0]) > TRACK_LIMIT or abs(state[2]) > ANGLE_LIMIT


class CartPole(NativeEnv):
    observation_space = spaces.Box(-BOUNDS, BOUNDS)
    action_space = spaces.Discrete(2)
    state_size = 4
    max_episode_steps = 500
    reset = reset
    step = step
