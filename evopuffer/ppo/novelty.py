"""A bonus for reaching states that the island's latest steps have seldom been near.

It raises the entropy of the visited states, estimated by nearest neighbours as in RE3 (Seo et al., 2021). Only ranks
count, so it has no units, and its mean is 0, so it makes neither a longer nor a shorter episode better.
"""

import numpy as np
from numpy.typing import NDArray

from evopuffer.networks.spec import Floats
from evopuffer.ppo.rollout import Trajectory

_REFERENCES = 512
_NEIGHBOUR = 5
# Each update replaces this fraction of the reference states.
_RENEWAL = 16
_GOAL_OVER_COSTS = 50


class Novelty:
    def __init__(self) -> None:
        self._references: Floats | None = None
        self._updates, self._best_reward = 0, 0.0

    def unit(self, trajectories: list[Trajectory]) -> float:
        """Return the size of the reward that is being looked for: the best so far, or else far more than any cost."""
        rewards = np.concatenate([steps.rewards[steps.is_real] for steps in trajectories])
        self._best_reward = float(rewards.max(initial=self._best_reward))
        largest_cost = -float(rewards.min(initial=0))
        spread = largest_cost + float(rewards.max(initial=-largest_cost))
        return self._best_reward or _GOAL_OVER_COSTS * spread or largest_cost or 1.0

    def bonuses(self, trajectories: list[Trajectory]) -> list[NDArray[np.float64]]:
        """Return each step's bonus, between -1 and 1, and remember some of the steps."""
        # The observation after an episode's last step is already the next episode's.
        counted = [~steps.is_boundary for steps in trajectories]
        reached = np.concatenate(
            [steps.observations[1:][own] for steps, own in zip(trajectories, counted, strict=True)]
        )
        bonuses = [np.zeros(own.shape) for own in counted]
        if len(reached) < 2:
            return bonuses
        references = self._renewed(reached)
        shift, deviation = references.mean(axis=0), references.std(axis=0, dtype=np.float64)
        scale = 1 / np.where(deviation > 0, deviation, 1)
        points, references = (reached - shift) * scale, (references - shift) * scale
        squares = np.square(points).sum(axis=1)[:, None] - 2 * points @ references.T + np.square(references).sum(axis=1)
        # Rounding keeps equal states tied.
        distances = np.partition(squares, _NEIGHBOUR, axis=1)[:, _NEIGHBOUR].round(6)
        ordered = np.sort(distances)
        ranks = (np.searchsorted(ordered, distances) + np.searchsorted(ordered, distances, "right")) / len(ordered) - 1
        ends = np.cumsum([own.sum() for own in counted])[:-1]
        for bonus, own, values in zip(bonuses, counted, np.split(ranks, ends), strict=True):
            bonus[own] = values
        return bonuses

    def _renewed(self, reached: Floats) -> Floats:
        sample = reached[np.linspace(0, len(reached) - 1, _REFERENCES).astype(np.int64)]
        if self._references is None:
            self._references = sample
        renewed = slice(self._updates % _RENEWAL, None, _RENEWAL)
        self._references[renewed] = sample[renewed]
        self._updates += 1
        return self._references
