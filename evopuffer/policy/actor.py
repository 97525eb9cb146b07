"""One agent's part of a policy: its group's network, and a memory of its own."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.policy.forward import Inputs, layer_outputs, trunk_activations
from evopuffer.policy.member import Learner
from evopuffer.policy.network import LOG_STD
from evopuffer.spaces.codecs import Codecs
from evopuffer.spaces.masks import MASK_KEY, MASK_METHOD, dictated_action, flat_mask

if TYPE_CHECKING:
    from evopuffer.policy.encoder import Encoder

_HOW_TO_PASS = {"info": "info=info", "method": f"mask=env.get_wrapper_attr('{MASK_METHOD}')()"}


class Actor:
    def __init__(self, learner: Learner, codecs: Codecs, encoder: "Encoder | None") -> None:
        self._network, self._scaler = learner.network, learner.scaler
        self._codecs = codecs
        self._encoder = encoder
        self.forget()

    def forget(self) -> None:
        trunk = self._network.spec.trunk
        self._memory = np.zeros((1, 1, 2, trunk.lstm if trunk else 0), np.float32)

    def act(self, observation: Any, mask: Any, info: Mapping[str, Any] | None, rng: np.random.Generator | None) -> Any:
        """Greedy without an `rng`."""
        # First, since an LSTM sees every observation, even where it has no choice.
        outputs, head = self._outputs(observation), self._codecs.head
        if info and (dictated := dictated_action(info)) is not None:
            return dictated
        if rng:
            # The largest of the logits plus Gumbel noise is a draw from their softmax.
            outputs[: head.logits] += rng.gumbel(size=head.logits)
            if head.dimensions:
                deviations = np.exp(self._network.weights[LOG_STD])
                outputs[head.logits :] += deviations * rng.standard_normal(head.dimensions)
        legal = self._legal(observation, mask, info)
        return self._codecs.actions.for_env(head.most_likely(outputs[None], legal))[0]

    def _outputs(self, observation: Any) -> NDArray[np.float64]:
        spec, codec = self._network.spec, self._codecs.observations
        floats, pixels = np.zeros((1, spec.row_size), np.float32), np.empty((1, codec.pixel_bytes), np.uint8)
        codec.write(observation, floats[:, spec.state :], pixels, 0)
        if not np.isfinite(floats).all():
            raise ValueError("the observation holds NaN or inf")
        features = self._scaler(floats)
        if spec.trunk:
            found = trunk_activations(self._network, 0, Inputs(features, pixels, self._memory), self._encoder)
            features, self._memory = found["outputs"], found["memory"][:, None] if spec.trunk.lstm else self._memory
        else:
            features = features[:, spec.state :]
        return layer_outputs(spec, self._network.weights, "actor", features)[-1][0].astype(np.float64)

    def _legal(self, observation: Any, mask: Any, info: Mapping[str, Any] | None) -> NDArray[np.bool_] | None:
        origin, head = self._codecs.mask_origin, self._codecs.head
        if mask is None and origin == "observation":
            mask = observation[MASK_KEY]
        elif mask is None and origin == "info" and info is not None:
            mask = info.get(MASK_KEY)
        elif mask is None and origin != "none":
            message = f"this policy trained with an action mask, and may act illegally; pass {_HOW_TO_PASS[origin]}"
            warnings.warn(message, stacklevel=4)
        if mask is None:
            return None
        if not head.choices:
            raise ValueError("a Box of actions cannot have a mask")
        legal = flat_mask(mask, self._codecs.actions.space)
        if not np.logical_or.reduceat(legal, head.starts[:-1]).all():
            raise ValueError("the mask allows no action")
        return legal
