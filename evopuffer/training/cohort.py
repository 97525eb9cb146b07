"""The members while they are loaded into an engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evopuffer.engines.protocol import Engine
from evopuffer.policy.forward import Inputs
from evopuffer.policy.member import Learner, Member
from evopuffer.policy.network import Floats
from evopuffer.policy.normalizer import Scaler
from evopuffer.rollout import acting
from evopuffer.sources.batch import Buffers, Rows
from evopuffer.spaces.roster import SOLE_GROUP


class Inference(NamedTuple):
    outputs: Floats
    values: Floats
    memory: Floats


class Cohort:
    """Of one agent group. The engine holds the networks, and this holds the rest. Members go by position."""

    def __init__(self, engine: Engine, members: Sequence[Member], group: str = SOLE_GROUP) -> None:
        self.engine = engine
        self.members = members
        self.diverged = [member.diverged for member in members]
        learners = [member.learners[group] for member in members]
        self.observation_moments = [learner.observation_moments for learner in learners]
        self.return_moments = [learner.return_moments for learner in learners]
        self.head = learners[0].network.spec.head
        trunks = [trunk for learner in learners if (trunk := learner.network.spec.trunk)]
        self.trunk = max(trunks, key=lambda trunk: trunk.lstm, default=None)
        """The one with the most memory. They differ only in their sizes."""
        self.memory_shape = self.trunk.memory_shape if self.trunk else (0, 2, 0)
        self._inputs = learners[0].network.spec.row_size
        self._refresh_scalers()
        engine.load([learner.network for learner in learners])

    def __len__(self) -> int:
        return len(self.members)

    def features(self, row_map: Rows, observations: Floats) -> Floats:
        return acting.gather_features(row_map, observations, self._shift, self._scale, self._limit)

    def scaling(self, positions: slice) -> tuple[Floats, ...]:
        """What `gather_features` takes of those members."""
        return self._shift[positions], self._scale[positions], self._limit[positions]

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

    def learners(self) -> list[Learner]:
        """As they now are."""
        fields = self.engine.unload(), self.observation_moments, self.return_moments
        return [Learner(*each) for each in zip(*fields, strict=True)]

    def _refresh_scalers(self) -> None:
        self.scalers = [Scaler.of(moments, self._inputs) for moments in self.observation_moments]
        self._shift = np.stack([scaler.shift for scaler in self.scalers])
        self._scale = np.stack([scaler.scale for scaler in self.scalers])
        self._limit = np.array([scaler.limit for scaler in self.scalers], np.float32)


def cohorts_of(engines: Mapping[str, Engine], members: Sequence[Member]) -> dict[str, Cohort]:
    return {group: Cohort(engine, members, group) for group, engine in engines.items()}


def unloaded(cohorts: Mapping[str, Cohort]) -> list[Member]:
    """The members as they now are. One has diverged if any of its groups has."""
    by_group, members = {group: cohort.learners() for group, cohort in cohorts.items()}, []
    for p, member in enumerate(next(iter(cohorts.values())).members):
        learners = {group: own[p] for group, own in by_group.items()}
        finite = all(
            np.isfinite(each).all() for learner in learners.values() for each in learner.network.weights.values()
        )
        diverged = not finite or any(cohort.diverged[p] for cohort in cohorts.values())
        members.append(replace(member, learners=learners, diverged=diverged))
    return members
