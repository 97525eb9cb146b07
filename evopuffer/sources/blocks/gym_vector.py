"""A Gymnasium vector env, in any autoreset mode, as a block."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from evopuffer.sources.blocks.protocol import BlockStep, Info, info_of
from evopuffer.sources.stages.setting import set_parameter, unknown_parameter
from evopuffer.spaces.leaves import one_of_batch
from evopuffer.spaces.masks import DICTATED_KEY, MASK_KEY, MASK_METHOD


class GymVectorBlock:
    def __init__(self, vector: Any) -> None:
        self._vector, core = vector, vector.unwrapped
        self.size = int(vector.num_envs)
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space
        # The attribute first: vector envs of one env class may share their metadata.
        mode = getattr(core, "autoreset_mode", None) or vector.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        # Sync and async vector envs can pass a question on to their envs.
        self._asks_envs = hasattr(core, "call") and not hasattr(core, MASK_METHOD)
        self.has_mask_method = (
            core.call("has_wrapper_attr", MASK_METHOD)[0] if self._asks_envs else hasattr(core, MASK_METHOD)
        )
        spec = core.call("spec")[0] if self._asks_envs else core.spec
        self.time_limit = getattr(core, "max_episode_steps", None) or (spec.max_episode_steps if spec else None)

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
        return self._vector.reset(seed=seed)

    def send(self, actions: Any) -> None:
        self._outcome = self._vector.step(actions)

    def receive(self) -> BlockStep:
        observations, rewards, terminated, truncated, info = self._outcome
        step = BlockStep(
            observations, info, np.array(rewards), np.array(terminated, bool), np.array(truncated, bool), {}
        )
        ended = step.terminated | step.truncated
        indices = np.flatnonzero(ended).tolist()
        if self._mode == AutoresetMode.SAME_STEP:
            step.final_observations = {i: _final(info["final_obs"], i) for i in indices}
            step.final_info = info.get("final_info")
            return step
        step.final_observations = {i: copy.deepcopy(one_of_batch(observations, i)) for i in indices}
        if self._mode == AutoresetMode.NEXT_STEP:
            step.idle = ended
        elif indices:
            step.observations, fresh = self._vector.reset(options={"reset_mask": ended})
            step.info, step.final_info = {**info, **_merged_cues(info, fresh, ended)}, info
        return step

    def action_masks(self) -> Any:
        core = self._vector.unwrapped
        return core.call(MASK_METHOD) if self._asks_envs else getattr(core, MASK_METHOD)()

    def close(self) -> None:
        self._vector.close()


def _final(finals: Any, index: int) -> Any:
    return finals[index] if isinstance(finals, np.ndarray | list) else one_of_batch(finals, index)


def _merged_cues(stepped: Info, fresh: Info, ended: Any) -> Info:
    """A partial reset's info speaks only for the envs that it reset."""
    each = [info_of(fresh if is_new else stepped, index) for index, is_new in enumerate(ended)]
    keys = [key for key in (MASK_KEY, DICTATED_KEY) if key in stepped or key in fresh]
    return {key: [own.get(key) for own in each] for key in keys}
