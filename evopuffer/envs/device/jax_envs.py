"""JAX envs as device envs: gymnax, MuJoCo Playground, and the DLPack bridge that gives PyTorch their arrays."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from gymnasium import Space, spaces
from jax import numpy as jnp
from torch.utils.dlpack import from_dlpack

from evopuffer.envs.importing import load_installed
from evopuffer.envs.spaces.actions import MASK_METHOD
from evopuffer.envs.spaces.structure import gymnasium_space
from evopuffer.errors import ConfigError


class ThroughDLPack:
    """Wraps a vector env of JAX arrays. Tensors and arrays share their memory, so nothing is copied."""

    def __init__(self, make: Callable[[Any], Any], device: torch.device) -> None:
        """`make` builds the env on a JAX device."""
        self._gpu_index = device.index if device.type == "cuda" else -1
        try:
            self._device = jax.devices(device.type)[device.index or 0]
        except RuntimeError as error:
            raise ConfigError(
                f"the run is on {device}, which JAX cannot use; install JAX's CUDA build, or set train.device to cpu"
            ) from error
        with jax.default_device(self._device):
            self.unwrapped = make(self._device)
        if hasattr(self.unwrapped, MASK_METHOD):
            self.action_masks = lambda: self._call(self.unwrapped.action_masks)

    def reset(self, *, seed: int) -> Any:
        return self._call(lambda: self.unwrapped.reset(seed=seed))

    def step(self, actions: Any) -> Any:
        return self._call(lambda: self.unwrapped.step(jax.tree.map(jnp.from_dlpack, actions)))

    def _call(self, method: Callable[[], Any]) -> Any:
        # PyTorch exports a tensor only from its current GPU. JAX has its own TF32, which makes physics less exact.
        precision = jax.config.jax_default_matmul_precision or "highest"
        with (
            torch.cuda.device(self._gpu_index),
            jax.default_device(self._device),
            jax.default_matmul_precision(precision),
        ):
            return jax.tree.map(lambda leaf: from_dlpack(leaf) if isinstance(leaf, jax.Array) else leaf, method())


class _Functional(ABC):
    """Makes a vector env of the pure functions of one env."""

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs

        def reset_all(key: Any, params: Any) -> Any:
            key, subkey = jax.random.split(key)
            return key, *jax.vmap(self._reset, (0, None))(jax.random.split(subkey, num_envs), params)

        def step_all(key: Any, state: Any, actions: Any, params: Any) -> Any:
            key, subkey = jax.random.split(key)
            env_keys = jax.random.split(subkey, num_envs)
            return key, *jax.vmap(self._step, (0, 0, 0, None))(env_keys, state, actions, params)

        self._reset_all, self._step_all = jax.jit(reset_all), jax.jit(step_all)

    def reset(self, *, seed: int) -> tuple[Any, dict[str, Any]]:
        self._params = jax.device_put(self._present_params())
        self._key, self._state, observations = self._reset_all(jax.random.key(seed), self._params)
        return observations, {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        self._key, self._state, *outcome = self._step_all(self._key, self._state, actions, self._params)
        return tuple(outcome)

    def _present_params(self) -> Any:
        return None

    @abstractmethod
    def _reset(self, key: Any, params: Any) -> tuple[Any, Any]:
        """Return the state and the observation."""

    @abstractmethod
    def _step(self, key: Any, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
        """Return the state, followed by what a Gymnasium env's step does. An episode that ends is reset."""


class _Gymnax(_Functional):
    """The env's params are attributes of this object, where `env.kwargs` and a curriculum can set them."""

    def __init__(self, name: str, num_envs: int, device: Any, **kwargs: Any) -> None:
        super().__init__(num_envs)
        make = load_installed("gymnax").make
        self._names = [field.name for field in dataclasses.fields(make(name)[1])]
        self._env, self._defaults = make(name, **{key: kwargs[key] for key in kwargs if key not in self._names})
        vars(self).update({key: kwargs.get(key, getattr(self._defaults, key)) for key in self._names})
        params = self._present_params()
        self.max_episode_steps = params.max_steps_in_episode
        self.single_observation_space = gymnasium_space(self._env.observation_space(params), np.float32)
        self.single_action_space = gymnasium_space(self._env.action_space(params), np.float32)

    def _present_params(self) -> Any:
        return self._defaults.replace(**{key: getattr(self, key) for key in self._names})

    def _reset(self, key: Any, params: Any) -> tuple[Any, Any]:
        return self._env.reset(key, params)[::-1]

    def _step(self, key: Any, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
        observation, next_state, reward, *flags, info = self._env.step(key, state, action, params)
        if len(flags) == 1:
            # Before version 1.0, gymnax gives one flag for both ways in which an episode can end.
            is_late = state.time + 1 >= params.max_steps_in_episode
            flags = [flags[0] & ~is_late, flags[0] & is_late]
        return next_state, observation, reward, *flags, info


class _Playground(_Functional):
    """`env.kwargs` override the task's config, and its metrics become `info`.

    A reset may take hundreds of physics steps, and compiled code would pay for them at every step. So each env keeps a
    start state for its next episode, and those are drawn anew after as many steps as the longest episode has.
    """

    def __init__(self, name: str, num_envs: int, device: Any, **kwargs: Any) -> None:
        super().__init__(num_envs)
        registry = load_installed("mujoco_playground").registry
        self._env = env = registry.load(name, config_overrides=kwargs)
        config = {**registry.get_default_config(name), **kwargs}
        self._action_repeat = config.get("action_repeat", 1)
        self.max_episode_steps = -(-config["episode_length"] // self._action_repeat)

        def box(size: Any) -> Space[Any]:
            return spaces.Box(-np.inf, np.inf, np.atleast_1d(size).tolist())

        sizes = env.observation_size
        is_dict = isinstance(sizes, dict)
        self.single_observation_space = spaces.Dict({key: box(sizes[key]) for key in sizes}) if is_dict else box(sizes)
        self.single_action_space = spaces.Box(-1, 1, (env.action_size,))

    def reset(self, *, seed: int) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        return super().reset(seed=seed)

    def step(self, actions: Any) -> tuple[Any, ...]:
        if self._steps % self.max_episode_steps == 0:
            self._key, drawn, _ = self._reset_all(self._key, self._params)
            self._state = self._state._replace(start=drawn.start)
        self._steps += 1
        return super().step(actions)

    def _reset(self, key: Any, params: Any) -> tuple[Any, Any]:
        state = self._env.reset(key)
        return _Episode(state, jnp.zeros((), jnp.int32), state), state.obs

    def _step(self, key: Any, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
        def repeat(before: Any, _: None) -> tuple[Any, Any]:
            after = self._env.step(before, action)
            return after, (after.reward, after.done > 0)

        stepped, (rewards, dones) = jax.lax.scan(repeat, state.now, length=self._action_repeat)
        # Many tasks end an episode when its physics diverges. Its last reward and observation may then be NaN.
        is_counted = (dones.cumsum() == dones) & (jnp.isfinite(rewards) | ~dones)
        terminated, truncated = dones.any(), state.time + 1 >= self.max_episode_steps
        final = jax.tree.map(lambda leaf: jnp.where(terminated & ~jnp.isfinite(leaf), 0, leaf), stepped.obs)
        ended, start = terminated | truncated, state.start
        # With MuJoCo Warp, some of the physics data is shared by all envs, and only its own `where` knows which.
        rest = jax.tree.map(partial(jnp.where, ended), start.replace(data=None), stepped.replace(data=None))
        now = rest.replace(data=stepped.data.where(ended, start.data))
        state, reward = (
            _Episode(now, jnp.where(ended, 0, state.time + 1), start),
            jnp.where(is_counted, rewards, 0).sum(),
        )
        return state, now.obs, reward, terminated, truncated, {**stepped.metrics, "final_obs": final}


class _Episode(NamedTuple):
    now: Any
    time: Any
    start: Any
    """The state in which the next episode starts."""


FAMILIES: dict[str, Callable[..., Any]] = {"gymnax": _Gymnax, "playground": _Playground}
