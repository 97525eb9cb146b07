"""Adapts a Gymnasium vector env, in any autoreset mode, to the ExternalVecEnv protocol."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers.vector import ClipReward, NormalizeReward

from evopuffer.envs.adapters.external_protocol import (
    ExternalStep,
    ExternalVecEnv,
    Info,
    check_synchronous,
    checked_parts,
    info_of,
    step_parts,
)
from evopuffer.envs.adapters.stages import set_parameter, unknown_parameter
from evopuffer.envs.failures import described
from evopuffer.envs.spaces.actions import FORCED_ACTION_KEY, MASK_KEY, MASK_METHOD
from evopuffer.envs.spaces.structure import index_batch
from evopuffer.errors import ConfigError

NORMALIZE_OBSERVATION_ERROR = (
    "the env is wrapped in NormalizeObservation, whose statistics would be lost with it and leave the "
    "policy useless; take it off, since ppo.normalize_observations does the same and is saved"
)


class GymnasiumVecEnv(ExternalVecEnv):
    def __init__(self, vector: Any) -> None:
        self._vector, core = vector, vector.unwrapped
        self.size = int(vector.num_envs)
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space
        # The attribute takes precedence, because vector envs of one env class may share their metadata.
        mode = getattr(core, "autoreset_mode", None) or vector.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        # Sync and async vector envs can forward a call to their sub-envs.
        self._calls_sub_envs = hasattr(core, "call") and not hasattr(core, MASK_METHOD)
        self.action_masks = getattr(core, MASK_METHOD, None)
        if self._calls_sub_envs and core.call("has_wrapper_attr", MASK_METHOD)[0]:
            self.action_masks = lambda: core.call(MASK_METHOD)
        spec = core.call("spec")[0] if self._calls_sub_envs else core.spec
        self.time_limit = getattr(core, "max_episode_steps", None) or (spec.max_episode_steps if spec else None)
        self._raw_rewards = tap_raw_rewards(vector)

    def validate(self) -> Iterator[str]:
        """Refuse what cannot be trained on, and yield a warning for what would give misleading results."""
        core = self._vector.unwrapped
        if hasattr(core, "recv"):
            check_synchronous(getattr(core, "batch_size", self.size), self.size)
        yield from vector_warnings(self._vector)
        if self._calls_sub_envs:
            yield from sub_env_warnings("".join(core.call("__str__")))

    def set_parameter(self, name: str, value: Any) -> None:
        core = self._vector.unwrapped
        if not hasattr(core, "set_attr"):
            set_parameter([core], name, value)
        elif core.call("has_wrapper_attr", f"set_{name}")[0]:
            core.call(f"set_{name}", value)
        elif not core.call("has_wrapper_attr", name)[0]:
            raise unknown_parameter(name, ())
        elif callable(core.call("get_wrapper_attr", name)[0]):
            core.call(name, value)
        else:
            core.set_attr(name, [value] * self.size)

    def reset(self, seed: int) -> tuple[Any, Info]:
        observations, info = checked_parts(self._vector.reset(seed=seed), "reset")
        return observations, self._info_by_key(info)

    def send(self, actions: Any) -> None:
        self._outcome = self._vector.step(actions)

    def receive(self) -> ExternalStep:
        observations, rewards, terminated, truncated, info = step_parts(self._outcome, self.size)
        info, ended = self._info_by_key(info), terminated | truncated
        step = ExternalStep(observations, info, rewards, terminated, truncated, {})
        if self._raw_rewards:
            step.raw = self._raw_rewards.rewards, ended
        indices = np.flatnonzero(ended).tolist()
        if self._mode == AutoresetMode.SAME_STEP:
            if indices and "final_obs" not in info:
                raise ValueError(
                    "under AutoresetMode.SAME_STEP, a step that ends an episode should return its last observation "
                    f"in infos['final_obs'], but the keys were {list(info)}"
                )
            step.final_observations = {i: _final_observation(info["final_obs"], i) for i in indices}
            step.final_info = self._info_by_key(info["final_info"]) if "final_info" in info else None
            return step
        step.final_observations = {i: copy.deepcopy(index_batch(observations, i)) for i in indices}
        if self._mode == AutoresetMode.NEXT_STEP:
            step.idle = ended
        elif indices:
            step.observations, reset_info = self._vector.reset(options={"reset_mask": ended})
            step.info = {**info, **_merged_masks(info, self._info_by_key(reset_info), ended)}
            step.final_info = info
        return step

    def close(self) -> None:
        self._vector.close()

    def _info_by_key(self, infos: Any) -> Info:
        """Return a list for each key if given a dict for each env, as DictInfoToList and older vector envs do."""
        if isinstance(infos, Mapping):
            return infos
        is_list = isinstance(infos, list | tuple | np.ndarray) and len(infos) in (0, self.size)
        if not is_list or not all(isinstance(info, Mapping | None) for info in infos):
            raise ValueError(f"infos should be a dict with an array for each key, not {described(infos)}")
        by_env = [info or {} for info in infos]
        return {key: [info.get(key) for info in by_env] for key in set().union(*by_env)}


class RawVectorRewards(VectorWrapper[Any, Any, Any, Any, Any]):
    """Keeps the rewards of the last step, as they were before the wrappers above it."""

    def step(self, actions: Any) -> Any:
        outcome = self.env.step(actions)
        # ClipReward changes the array in place.
        self.rewards = np.array(outcome[1])
        return outcome


def tap_raw_rewards(vector: Any) -> RawVectorRewards | None:
    """Put a RawVectorRewards under the innermost wrapper that normalizes or clips rewards, if there is one."""
    reward_wrappers = [layer for layer in _wrappers(vector) if isinstance(layer, NormalizeReward | ClipReward)]
    if not reward_wrappers:
        return None
    reward_wrappers[-1].env = tap = RawVectorRewards(reward_wrappers[-1].env)
    return tap


def vector_warnings(vector: Any) -> Iterator[str]:
    _refuse_normalized_observations([cls.__name__ for layer in _wrappers(vector) for cls in type(layer).__mro__])
    core = vector.unwrapped
    if not any(cls.__name__ == "AtariVectorEnv" for cls in type(core).__mro__):
        return
    # AtariVectorEnv does not keep its settings, so they are known only if gymnasium.make_vec has recorded them.
    settings = core.spec.kwargs if core.spec else {}
    if settings.get("reward_clipping", True) or settings.get("episodic_life"):
        yield (
            "ale-py's vector env clips rewards by default, and with that or episodic_life, fitness and scores are not "
            "the game's; build it with gymnasium.make_vec(..., reward_clipping=False), or give its ALE/ id as env.id "
            "with the atari wrapper"
        )


def sub_env_warnings(description: str) -> Iterator[str]:
    """Check a sub-env's wrappers, given its str(), which names them and can be fetched from another process."""
    names = re.findall(r"<(\w+)", description)
    _refuse_normalized_observations(names)
    for name in sorted({"NormalizeReward", "ClipReward"}.intersection(names)):
        yield (
            f"the sub-envs are wrapped in {name}, so fitness and scores are not raw returns; take it off, since "
            f"ppo.normalize_rewards scales rewards, or use gymnasium.wrappers.vector.{name} in its place"
        )


def _final_observation(finals: Any, index: int) -> Any:
    return finals[index] if isinstance(finals, np.ndarray | list) else index_batch(finals, index)


def _merged_masks(step_info: Info, reset_info: Info, ended: Any) -> Info:
    """Merge the masks and forced actions of a step and a partial reset, whose info covers only the envs it reset."""
    env_infos = [info_of(reset_info if was_reset else step_info, index) for index, was_reset in enumerate(ended)]
    keys = [key for key in (MASK_KEY, FORCED_ACTION_KEY) if key in step_info or key in reset_info]
    return {key: [info.get(key) for info in env_infos] for key in keys}


def _refuse_normalized_observations(wrapper_names: list[str]) -> None:
    if "NormalizeObservation" in wrapper_names:
        raise ConfigError(NORMALIZE_OBSERVATION_ERROR)


def _wrappers(vector: Any) -> Iterator[Any]:
    while isinstance(vector, VectorWrapper):
        yield vector
        vector = vector.env
