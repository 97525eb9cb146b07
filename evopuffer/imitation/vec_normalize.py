"""A wrapper that gives a Stable-Baselines3 model the observations that VecNormalize gave it in training."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from evopuffer.errors import ConfigError
from evopuffer.imitation.pickles import DAMAGE, as_array, as_dict, read_pickle


class VecNormalize(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Applies the statistics in the file that `VecNormalize.save` wrote. They stay fixed, and no pickle is run."""

    def __init__(self, env: gymnasium.Env[Any, Any], path: str) -> None:
        super().__init__(env)
        try:
            state = read_pickle(Path(path).read_bytes()).state
            self._clip, epsilon = float(state["clip_obs"]), float(state["epsilon"])
            # The key None stands for an observation that is no Dict.
            by_key = (as_dict(state["obs_rms"]) or {None: state["obs_rms"]}) if state["norm_obs"] else {}
            self._statistics = {
                key: (as_array(moments.state["mean"]), np.sqrt(as_array(moments.state["var"]) + epsilon))
                for key, moments in by_key.items()
            }
        except DAMAGE as error:
            raise ConfigError(f"cannot read VecNormalize's file {path} ({type(error).__name__}: {error})") from None
        space = env.observation_space
        parts: dict[Any, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
        for key, (mean, _) in self._statistics.items():
            if key not in parts or parts[key].shape != mean.shape:
                raise ConfigError(f"{path} is for observations of shape {mean.shape}, but the env has {space}")
            parts[key] = spaces.Box(-self._clip, self._clip, mean.shape)
        self.observation_space = parts[None] if None in parts else spaces.Dict(parts)

    def observation(self, observation: Any) -> Any:
        parts = dict(observation) if isinstance(self.observation_space, spaces.Dict) else {None: observation}
        for key, (mean, deviation) in self._statistics.items():
            parts[key] = np.clip((parts[key] - mean) / deviation, -self._clip, self._clip).astype(np.float32)
        return parts.get(None, parts)
