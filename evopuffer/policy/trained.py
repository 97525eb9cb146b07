"""The policy that a user takes away."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from evopuffer.config.curriculum import Stage
from evopuffer.config.schema import EnvConfig
from evopuffer.policy.forward import Inputs, layer_outputs, trunk_activations
from evopuffer.policy.member import Learner
from evopuffer.policy.network import LOG_STD
from evopuffer.sources.lookup import find_source
from evopuffer.spaces.codecs import Codecs
from evopuffer.spaces.masks import MASK_KEY, MASK_METHOD, dictated_action, flat_mask

if TYPE_CHECKING:
    from evopuffer.policy.encoder import Encoder

_HOW_TO_PASS = {"info": "info=info", "method": f"mask=env.get_wrapper_attr('{MASK_METHOD}')()"}


class Policy:
    """A trained actor with its observation normalizer. Get one from `load_policy`."""

    def __init__(
        self,
        learner: Learner,
        codecs: Codecs,
        env: EnvConfig,
        encoder: "Encoder | None" = None,
        stage: Stage | None = None,
    ) -> None:
        self._network, self._scaler = learner.network, learner.scaler
        self._codecs = codecs
        self._env, self._stage = env, stage
        self._encoder = encoder
        self._rng = np.random.default_rng()
        self.reset()

    def make_env(self, env_id: Any = None, /, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """The env that it was scored on, with the run's wrappers and on the stage that it had reached. `kwargs`, such
        as `render_mode`, are added to the run's own, and `env_id` is anything that `env.id` takes, in its place.

        This imports the env and wrappers that the run's config names, so use it only on a run that you trust.
        """
        config = self._env.for_evaluation()
        name = config.id if env_id is None else EnvConfig(id=env_id).id
        course = []
        if stage := self._stage:
            # What is asked for here overrules the stage.
            own = {key: value for key, value in stage.parameters.items() if key not in kwargs}
            changes = {"id": stage.id if env_id is None else None, "kwargs": stage.kwargs | kwargs, "parameters": own}
            course = [stage.model_copy(update=changes)]
        source = find_source(config.model_copy(update={"id": name, "kwargs": config.kwargs | kwargs}), course=course)
        self._codecs.check_fits(source.codecs, "the policy", name)
        return source.make_env()

    def reset(self, seed: int | None = None) -> None:
        """Call at the start of each episode: it clears an LSTM's state. `seed` makes sampled actions repeatable."""
        trunk = self._network.spec.trunk
        self._memory = np.zeros((1, 1, 2, trunk.lstm if trunk else 0), np.float32)
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(
        self, observation: Any, mask: Any = None, deterministic: bool = True, *, info: Mapping[str, Any] | None = None
    ) -> Any:
        """An action that the env's space contains.

        `mask` is true for the actions allowed. One in the observation is found without being passed. With the env's
        `info`, a mask or a dictated action in it is used as in training.
        """
        # First, since an LSTM sees every observation, even where it has no choice.
        outputs, head = self._outputs(observation), self._codecs.head
        if info and (dictated := dictated_action(info)) is not None:
            return dictated
        if not deterministic:
            # The largest of the logits plus Gumbel noise is a draw from their softmax.
            outputs[: head.logits] += self._rng.gumbel(size=head.logits)
            if head.dimensions:
                deviations = np.exp(self._network.weights[LOG_STD])
                outputs[head.logits :] += deviations * self._rng.standard_normal(head.dimensions)
        legal = self._legal(observation, mask, info)
        return self._codecs.actions.for_env(head.most_likely(outputs[None], legal))[0]

    def _outputs(self, observation: Any) -> NDArray[np.float64]:
        spec, codec = self._network.spec, self._codecs.observations
        floats, pixels = np.empty((1, codec.size), np.float32), np.empty((1, codec.pixel_bytes), np.uint8)
        codec.write(observation, floats, pixels, 0)
        if not np.isfinite(floats).all():
            raise ValueError("the observation holds NaN or inf")
        features = self._scaler(floats)
        if spec.trunk:
            found = trunk_activations(self._network, 0, Inputs(features, pixels, self._memory), self._encoder)
            features, self._memory = found["outputs"], found["memory"][:, None] if spec.trunk.lstm else self._memory
        return layer_outputs(spec, self._network.weights, "actor", features)[-1][0].astype(np.float64)

    def _legal(self, observation: Any, mask: Any, info: Mapping[str, Any] | None) -> NDArray[np.bool_] | None:
        origin, head = self._codecs.mask_origin, self._codecs.head
        if mask is None and origin == "observation":
            mask = observation[MASK_KEY]
        elif mask is None and origin == "info" and info is not None:
            mask = info.get(MASK_KEY)
        elif mask is None and origin != "none":
            message = f"this policy trained with an action mask, and may act illegally; pass {_HOW_TO_PASS[origin]}"
            warnings.warn(message, stacklevel=3)
        if mask is None:
            return None
        if not head.choices:
            raise ValueError("a Box of actions cannot have a mask")
        legal = flat_mask(mask, self._codecs.actions.space)
        if not np.logical_or.reduceat(legal, head.starts[:-1]).all():
            raise ValueError("the mask allows no action")
        return legal
