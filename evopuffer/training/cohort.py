"""The members while they are loaded into an engine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evopuffer.engines.protocol import Engine
from evopuffer.policy.forward import Inputs
from evopuffer.policy.member import SOLE_GROUP, Learner, Member
from evopuffer.policy.network import Floats
from evopuffer.policy.normalizer import Scaler
from evopuffer.rollout import acting
from evopuffer.sources.batch import Buffers, Rows


class Inference(NamedTuple):
    outputs: Floats
    values: Floats
    memory: Floats


class Cohort:
    """The engine holds the networks, and this holds the rest. Members go by their position in it."""

    def __init__(self, engine: Engine, members: Sequence[Member]) -> None:
        self.engine = engine
        self.members = members
        self.diverged = [member.diverged for member in members]
        learners = [member.learners[SOLE_GROUP] for member in members]
        self.observation_moments = [learner.observation_moments for learner in learners]
        self.return_moments = [learner.return_moments for learner in learners]
        self.head = learners[0].network.spec.head
        trunks = [trunk for learner in learners if (trunk := learner.network.spec.trunk)]
        self.trunk = max(trunks, key=lambda trunk: trunk.lstm, default=None)
        """The one with the most memory. They differ only in their sizes."""
        self.memory_shape = self.trunk.memory_shape if self.trunk else (0, 2, 0)
        self._inputs = learners[0].network.spec.inputs
        self._refresh_scalers()
        engine.load([learner.network for learner in learners])

    def __len__(self) -> int:
        return len(self.members)

    def features(self, row_map: Rows, observations: Floats) -> Floats:
        return acting.gather_features(row_map, observations, self._shift, self._scale, self._limit)

    def infer(self, row_map: Rows, raw: Inputs) -> Inference:
        """For networks with a trunk. `raw` goes by row, and its features are not yet normalized."""
        memory = raw.memory[row_map]
        outputs = self.engine.infer(self.features(row_map, raw.features), raw.pixels[row_map], memory)
        width = self.head.size + self.head.dimensions
        return Inference(outputs, outputs[..., width], outputs[..., width + 1 :].reshape(memory.shape))

    def act(
        self, row_map: Rows, buffers: Buffers, memory: Floats, noise: Floats, log_probs: Floats, greedy: bool = False
    ) -> Floats | None:
        """Write actions, and the next memory, for the rows of `row_map`. All the arrays go by row.

        Networks with a trunk return their values, as [P, n].
        """
        values = None
        if self.trunk:
            outputs, values, memory[row_map] = self.infer(row_map, Inputs(buffers.observations, buffers.pixels, memory))
        else:
            outputs = self.engine.infer(self.features(row_map, buffers.observations))
        layout = self.head.starts, self.head.is_squashed
        acting.choose(row_map, outputs, *layout, buffers.masks, noise, greedy, buffers.actions, log_probs)
        return values

    def observe(self, observations: Sequence[Floats]) -> None:
        """Add each member's raw observations to its normalizer."""
        self.observation_moments = [
            moments and moments.including(rows)
            for moments, rows in zip(self.observation_moments, observations, strict=True)
        ]
        self._refresh_scalers()

    def unload(self) -> list[Member]:
        members = []
        for p, network in enumerate(self.engine.unload()):
            learner = Learner(network, self.observation_moments[p], self.return_moments[p])
            finite = all(np.isfinite(tensor).all() for tensor in network.weights.values())
            members.append(
                replace(self.members[p], learners={SOLE_GROUP: learner}, diverged=self.diverged[p] or not finite)
            )
        return members

    def _refresh_scalers(self) -> None:
        self.scalers = [Scaler.of(moments, self._inputs) for moments in self.observation_moments]
        self._shift = np.stack([scaler.shift for scaler in self.scalers])
        self._scale = np.stack([scaler.scale for scaler in self.scalers])
        self._limit = np.array([scaler.limit for scaler in self.scalers], np.float32)
