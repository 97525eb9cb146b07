"""A wrapper that hides CartPole's two velocities, so that a policy has to work them out from what it has seen."""

from typing import Any

from gymnasium import Env, spaces
from gymnasium.wrappers import TransformObservation

POSITIONS = [0, 2]


def hide_velocities(env: Env[Any, Any]) -> Env[Any, Any]:
    box = env.observation_space
    assert isinstance(box, spaces.Box)
    return TransformObservation(
        env, lambda state: state[POSITIONS], spaces.Box(box.low[POSITIONS], box.high[POSITIONS])
    )
