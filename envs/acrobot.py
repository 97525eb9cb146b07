"""`native/acrobot`: the two-link pendulum of Sutton and Barto (1998, section 11.3), as in Acrobot-v1."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from evopuffer.native import NativeEnv, reset_function, routine, step_function, uniform

GRAVITY = 9.8
SECONDS_PER_STEP = 0.2
MAX_SPINS = (4 * math.pi, 9 * math.pi)
BOUNDS = np.array([1, 1, 1, 1, *MAX_SPINS], np.float32)

# The two joints' angles and then their speeds, or the rates of change of those.
State = tuple[float, float, float, float]


@routine
def derivatives(state: State, torque: float) -> State:
    """Solves inertia @ acceleration = force. Each link has unit mass, length and moment of inertia."""
    shoulder, elbow, shoulder_spin, elbow_spin = state
    bend, lever = math.cos(elbow), math.sin(elbow) / 2
    whole, coupling, lower = 3.5 + bend, 1.25 + bend / 2, 1.25
    lower_weight = GRAVITY / 2 * math.sin(shoulder + elbow)
    upper_weight = 1.5 * GRAVITY * math.sin(shoulder)
    on_shoulder = lever * elbow_spin * (elbow_spin + 2 * shoulder_spin) - upper_weight - lower_weight
    on_elbow = torque - lever * shoulder_spin**2 - lower_weight
    determinant = whole * lower - coupling**2
    return (
        shoulder_spin,
        elbow_spin,
        (lower * on_shoulder - coupling * on_elbow) / determinant,
        (whole * on_elbow - coupling * on_shoulder) / determinant,
    )


@routine
def euler_step(state: Any, derivative: State, seconds: float) -> State:
    return (
        state[0] + seconds * derivative[0],
        state[1] + seconds * derivative[1],
        state[2] + seconds * derivative[2],
        state[3] + seconds * derivative[3],
    )


@routine
def observe(state: Any, observation: Any) -> None:
    for joint in range(2):
        observation[2 * joint], observation[2 * joint + 1] = math.cos(state[joint]), math.sin(state[joint])
        observation[4 + joint] = state[2 + joint]


@reset_function
def reset(state: Any, random: Any, observation: Any) -> None:
    for i in range(4):
        state[i] = uniform(random, -0.1, 0.1)
    observe(state, observation)


@step_function
def step(state: Any, random: Any, action: Any, observation: Any, reward: Any) -> bool:
    # One step of the classic Runge-Kutta method.
    torque = action[0] - 1.0
    k1 = derivatives((state[0], state[1], state[2], state[3]), torque)
    k2 = derivatives(euler_step(state, k1, SECONDS_PER_STEP / 2), torque)
    k3 = derivatives(euler_step(state, k2, SECONDS_PER_STEP / 2), torque)
    k4 = derivatives(euler_step(state, k3, SECONDS_PER_STEP), torque)
    for i in range(4):
        state[i] += SECONDS_PER_STEP / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i])
    for joint in range(2):
        state[joint] = (state[joint] + math.pi) % math.tau - math.pi
        state[2 + joint] = min(max(state[2 + joint], -MAX_SPINS[joint]), MAX_SPINS[joint])

    observe(state, observation)
    swung_up = -math.cos(state[0]) - math.cos(state[0] + state[1]) > 1
    reward[0] = 0.0 if swung_up else -1.0
    return swung_up


class Acrobot(NativeEnv):
    observation_space = spaces.Box(-BOUNDS, BOUNDS)
    action_space = spaces.Discrete(3)
    state_size = 4
    max_episode_steps = 500
    reset = reset
    step = step
