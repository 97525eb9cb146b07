"""The policy that a user takes away."""

from typing import Any

import gymnasium
import numpy as np

from evopuffer.config.schema import EnvConfig
from evopuffer.policy.network import LOG_STD, NetworkSpec, Tensors, layer_outputs
from evopuffer.policy.normalizer import Scaler
from evopuffer.sources.lookup import find_source
from evopuffer.spaces.actions import ActionCodec
from evopuffer.spaces.observations import ObservationCodec


class Policy:
    """A trained actor with its observation normalizer. Get one from `load_policy`."""

    def __init__(
        self,
        spec: NetworkSpec,
        weights: Tensors,
        scaler: Scaler,
        codecs: tuple[ObservationCodec, ActionCodec],
        env: EnvConfig,
    ) -> None:
        self._spec = spec
        self._weights = weights
        self._scaler = scaler
        self._observation_codec, self._action_codec = codecs
        self._env = env
        self._rng = np.random.default_rng()

    def make_env(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """The env that it trained on. `kwargs`, such as `render_mode`, are added to the run's own.

        This imports the env that the run's config names, so use it only on a run that you trust.
        """
        return find_source(self._env.model_copy(update={"kwargs": self._env.kwargs | kwargs})).make_env()

    def reset(self, seed: int | None = None) -> None:
        """Call at the start of each episode. `seed` makes the sampled actions that follow repeatable."""
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(self, observation: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """An action that the env's space contains. `mask` is true for the Discrete actions allowed."""
        row = np.empty(self._spec.inputs, np.float32)
        self._observation_codec.write(observation, row)
        if not np.isfinite(row).all():
            raise ValueError("the observation holds NaN or inf")
        raw = layer_outputs(self._spec, self._weights, "actor", self._scaler(row))[-1].astype(np.float64)
        if self._spec.head.discrete:
            logits = raw if mask is None else np.where(self._allowed(mask), raw, -np.inf)
            raw = np.argmax(logits if deterministic else logits + self._rng.gumbel(size=len(raw)), keepdims=True)
        elif mask is not None:
            raise ValueError("a mask needs a Discrete action space")
        elif not deterministic:
            raw += np.exp(self._weights[LOG_STD]) * self._rng.standard_normal(len(raw))
        return self._action_codec.for_env(raw[None].astype(np.float32))[0]

    def _allowed(self, mask: Any) -> np.ndarray[Any, Any]:
        allowed = np.asarray(mask, bool)
        if allowed.shape != (self._spec.head.size,):
            raise ValueError(f"the mask has shape {allowed.shape}, but there are {self._spec.head.size} actions")
        if not allowed.any():
            raise ValueError("the mask allows no action")
        return allowed
