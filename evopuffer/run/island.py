"""An island while it trains: a learner for each agent group, which all of its members' steps go to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from evopuffer.config.ppo import PPOConfig
from evopuffer.learners.engine import Engine
from evopuffer.networks.member import Member
from evopuffer.networks.normalizer import RunningMean
from evopuffer.ppo.exploration import explores_in_turn, next_noise_correlation
from evopuffer.ppo.learner import UpdateOptions
from evopuffer.ppo.objective import STATISTICS
from evopuffer.ppo.rollout import Trajectory

_MEANS = ("explained_variance", "kept_fraction")


class TrainingIsland:
    """It holds the island's members that are on this process, which is all of them if there are enough islands."""

    def __init__(self, engine: Engine, sources: Sequence[int], members: Sequence[Member], neighbours: int) -> None:
        """`sources` are the positions, in the whole population, of the members whose steps it learns from."""
        self.sources = sources
        self.learners = {
            group: engine.learner(group, [member.models[group] for member in members], neighbours)
            for group in members[0].models
        }

    def begin_generation(self, members: Sequence[Member], config: PPOConfig) -> None:
        self._members, self.configs = members, [config.with_genes(member.genes) for member in members]
        for group, learner in self.learners.items():
            learner.load([member.models[group] for member in members])
            learner.diverged = [member.diverged for member in members]
        self._means = [{name: RunningMean() for name in _MEANS} for _ in members]

    def forget_episodes(self) -> None:
        """Drop what is carried from one rollout to the next, because the island's envs are reset."""
        for learner in self.learners.values():
            learner.rollouts = []
            learner.normalizers.forget_episodes()

    def update(self, group: str, trajectories: Sequence[Trajectory], options: UpdateOptions) -> np.ndarray:
        """Train one agent group. Return each member's gradient steps, followed by its sums of STATISTICS over them."""
        learner = self.learners[group]
        # The rollout's recurrent states are padded to the widest LSTM of any island.
        units = learner.spec.recurrent_shape[-1]
        own = [steps._replace(recurrent_state=steps.recurrent_state[..., :units]) for steps in trajectories]
        updates = learner.update(own, options)
        for means, update in zip(self._means, updates, strict=True):
            for name, mean in means.items():
                mean.add(getattr(update, name))
        if options.freezes_actors:
            # The actors were not run, so their entropy and KL would be logged as 0.
            return np.zeros((len(updates), 1 + len(STATISTICS)))
        return np.array([[update.steps, *update.totals] for update in updates])

    def noise_correlations(self, trajectories: Sequence[Trajectory], progress: float, turn: int) -> list[float]:
        """Return the correlation of each member's action noise in the next rollout."""
        envs = trajectories[0].rewards.shape[1]
        return [
            next_noise_correlation(trajectories, config, progress)
            if len(trajectories) == 1 or explores_in_turn(envs, turn + member.number)
            else 0.0
            for member, config in zip(self._members, self.configs, strict=True)
        ]

    def has_diverged(self, place: int) -> bool:
        return any(learner.diverged[place] for learner in self.learners.values())

    def update_means(self, place: int) -> Mapping[str, float]:
        return {name: mean.value for name, mean in self._means[place].items()}

    def members(self) -> list[Member]:
        """Return the members as they now are."""
        by_group = {group: learner.models() for group, learner in self.learners.items()}
        members = []
        for place, member in enumerate(self._members):
            models = {group: own[place] for group, own in by_group.items()}
            tensors = (tensor for model in models.values() for tensor in model.network.weights.values())
            is_finite = all(np.isfinite(tensor).all() for tensor in tensors)
            members.append(replace(member, models=models, diverged=self.has_diverged(place) or not is_finite))
        return members
