"""The Learner interface. learners/torch/learner.py is the implementation to read, and learners/fused/ the fast one.

A learner holds the networks of one island, for one agent group. In an update, every member of the island learns from
the steps of all of them, and from earlier rollouts, each under its own genes:

1. The member's networks run over the steps, which gives values and importance ratios rho = min(1, pi_now / pi_then).
2. It keeps each step with probability rho. That does what weighting the step would, and costs less.
3. Advantages are those of V-trace (Espeholt et al., 2018), which for its own newest steps is GAE.
4. The critic is fitted alone, and the advantages are computed again, so that the actor does not follow the errors of a
   critic that has not yet seen the newest states.
5. Both networks take the gradient steps of ppo/objective.py. The ratio that PPO clips is taken against the member's
   policy before the update, as in generalized PPO (Queeney et al., 2021).
6. The observation normalizer changes last, so that the update saw every observation as the policy did when it acted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from evopuffer.config.ppo import PPOConfig
from evopuffer.envs.buffers import Rows
from evopuffer.networks.forward import Inputs
from evopuffer.networks.member import Model
from evopuffer.networks.spec import Floats, NetworkSpec
from evopuffer.ppo.frames import FrameStore
from evopuffer.ppo.normalizers import Normalizers
from evopuffer.ppo.objective import Update
from evopuffer.ppo.rewards import ReturnRules
from evopuffer.ppo.rollout import Trajectory


@dataclass(frozen=True)
class UpdateOptions:
    configs: Sequence[PPOConfig]
    """Each member's settings, with its genes."""
    rngs: Sequence[np.random.Generator]
    progress: float
    """This runs from 0 to 1 through the schedules."""
    rules: ReturnRules
    frames: FrameStore
    """The store that can decode the trajectories' images."""
    freezes_actors: bool = False
    """If so, the critics get the actors' epochs too, and the observation normalizers stay as they are."""


class Learner(Protocol):
    spec: NetworkSpec
    """The shape that all of its P members have."""
    normalizers: Normalizers
    diverged: list[bool]
    """A member that has diverged is no longer trained."""
    rollouts: list[Trajectory]
    """The island's latest rollouts, newest first, which the next update reuses."""

    def load(self, models: Sequence[Model]) -> None:
        """Replace the networks and normalizers with copies of these, which have the same shape.

        Until the next call, these networks are also the magnets that `magnet_coef` pulls the policies toward.
        """

    def models(self) -> list[Model]:
        """Return copies of the networks, with their optimizer state, and the normalizers."""

    def infer(self, row_map: Rows, raw: Inputs) -> Floats:
        """Run member p on the rows `row_map[p]`. Return [P, n, outputs]: logits, means and log standard deviations.

        A network with a trunk appends its value, and its next recurrent state, padded to the size of the given one.
        """

    def update(self, trajectories: Sequence[Trajectory], options: UpdateOptions) -> list[Update]:
        """Train every member on a new rollout, which is given as the trajectory of each member of the island."""
