"""The adapter for native envs: it checks one, opens batches of its copies, or shows one copy as an ordinary env."""

from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium import spaces

from evopuffer.config.curriculum import Stage
from evopuffer.config.sections import AgentsConfig, EnvConfig
from evopuffer.envs.adapters.native import NativeBatch, NativeCopy, ranges_of
from evopuffer.envs.adapters.stages import StageDraws, StageSetter
from evopuffer.envs.buffers import Buffers, Rows, StageAdapter, StageEnv
from evopuffer.envs.factories import EnvFactory
from evopuffer.envs.spaces.agents import AgentSpec, Codecs, MaskOrigin, agent_spec_of
from evopuffer.envs.spaces.structure import children
from evopuffer.errors import ConfigError, StageError
from evopuffer.native import NativeEnv

_ARGUMENT_COUNTS = {"reset": 3, "step": 5, "mask": 2}


class NativeGymEnv(gymnasium.Env[Any, Any]):
    """Shows a native env as a Gymnasium env. Its parameters are attributes, which are read at each reset."""

    def __init__(self, copy: NativeCopy) -> None:
        self._copy = copy
        self.observation_space, self.action_space = copy.env.observation_space, copy.env.action_space
        copy.set_default_parameters(self)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._copy.reset(self.np_random, self)[0], self._copy.infos()[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (observation,), (reward,), (terminated,), (truncated,) = self._copy.step([action])
        return observation, reward, terminated, truncated, self._copy.infos()[0]


class NativeAdapter(StageAdapter):
    compiled = is_native = takes_variants = True
    has_info = False

    def __init__(self, config: EnvConfig, agents: AgentsConfig, make: EnvFactory, sample: NativeEnv) -> None:
        if problem := _definition_problem(sample):
            raise ConfigError(f"cannot build env '{config.id}': {problem}")
        ranges_of(sample, {})
        self._make = make
        self.rows_per_instance = sample.agents
        self.time_limit: int | None = sample.max_episode_steps
        # The mask's origin is `info`, because that is where the Gymnasium and PettingZoo forms of the env put it.
        origin: MaskOrigin = "info" if sample.mask and config.action_mask != "none" else "none"
        # A native env writes floats, so its observations are never treated as images.
        spaces = sample.observation_space, sample.action_space
        self.codecs = Codecs(*spaces, config.action_bounds, origin, "flat", action_scale=config.fixed_action_scale)
        codecs_by_agent = {f"agent_{number}": self.codecs for number in range(sample.agents)}
        self.agent_spec = (
            agent_spec_of(codecs_by_agent, agents) if sample.agents > 1 else AgentSpec.single_agent(self.codecs)
        )

    def open_batch(self, buffers: Buffers, rows: Rows, stage_envs: Sequence[StageEnv] = ()) -> NativeBatch:
        stages = []
        for stage, adapter in stage_envs or [StageEnv(Stage(), self)]:
            assert isinstance(adapter, NativeAdapter)
            stages.append((adapter._make(0), stage.parameters))
        return NativeBatch(stages, self.codecs, buffers, rows)

    def make_env(self, index: int = 0, stage: Stage | None = None) -> Any:
        copy = NativeCopy(self._make(0), self.codecs)
        if not self.agent_spec.is_multi_agent:
            return StageSetter(NativeGymEnv(copy), stage) if stage else NativeGymEnv(copy)
        # This import is deferred because it loads PettingZoo.
        from evopuffer.envs.adapters.turns import NativeParallelEnv, on_stage

        env = NativeParallelEnv(copy, list(self.agent_spec.agents))
        return on_stage(env, StageDraws([env], stage)) if stage else env

    def check_stage(self, stage: Stage) -> int | None:
        if stage.options:
            raise StageError("a native env takes no reset options; give it parameters")
        ranges_of(self._make(0), stage.parameters)
        return self.time_limit


def _definition_problem(env: NativeEnv) -> str | None:
    """Return what is wrong with the env's definition, since its compiled code would go out of bounds unchecked."""
    for name in ("state_size", "max_episode_steps", "agents"):
        value = getattr(env, name, None)
        if type(value) is not int or not 1 <= value < 2**63:
            return f"{name} should be a whole number above 0, not {value!r}"
    if len(env.parameters) > env.state_size:
        return "state_size should count the parameters, which are the first entries of the state"
    for name, count in _ARGUMENT_COUNTS.items():
        function = getattr(env, name, None)
        is_compiled = hasattr(function, "address") and len(function.ctypes.argtypes) == count  # type: ignore[union-attr]
        if not is_compiled and not (name == "mask" and function is None):
            return f"{name} should be a function decorated with @{name}_function"
    if not isinstance(getattr(env, "observation_space", None), spaces.Box):
        return "observation_space should be a Box"
    if not isinstance(getattr(env, "action_space", None), gymnasium.Space) or children(env.action_space) is not None:
        return "action_space should be a Box, Discrete, MultiDiscrete or MultiBinary"
    return "a Box of actions cannot have a mask" if env.mask and isinstance(env.action_space, spaces.Box) else None
