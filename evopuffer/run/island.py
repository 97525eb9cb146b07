"""An island while it trains: a learner for each agent group, which all of its members' steps go to.

With the horizon as a gene, all envs still step together, and an island learns whenever its own horizon has passed. One
rollout buffer then serves all, at the price that horizons must divide each other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from evopuffer.config.ppo import PPOConfig
from evopuffer.learners.engine import Engine
from evopuffer.networks.member import Member
from evopuffer.networks.normalizer import RunningMean
from evopuffer.networks.spec import Shape
from evopuffer.ppo.decisions import decisions_of, end_to_end, padded, with_features
from evopuffer.ppo.exploration import explores_in_turn, next_noise_correlation
from evopuffer.ppo.learner import UpdateOptions
from evopuffer.ppo.novelty import Novelty
from evopuffer.ppo.objective import STATISTICS
from evopuffer.ppo.outliers import with_observations
from evopuffer.ppo.replay import QOptions, Replay
from evopuffer.ppo.rollout import Trajectory, side_by_side

_MEANS = ("explained_variance", "kept_fraction")
# With held actions, an update waits until each env has had this many decisions, or `ppo.horizon` if that is fewer.
_FEWEST_DECISIONS = 32
# The novelty bonus has fallen to 0 at this schedule progress, so that the policy ends on the env's own rewards.
_LAST_NOVELTY = 0.85
_FEWEST_REPLAYED_STEPS = 1000


class TrainingIsland:
    """It holds the island's members that are on this process, which is all of them if there are enough islands."""

    def __init__(self, engine: Engine, sources: Sequence[int], members: Sequence[Member], neighbours: int) -> None:
        """`sources` are the positions, in the whole population, of the members whose steps it learns from."""
        self.sources = sources
        self.learners = {
            group: engine.learner(group, [member.models[group] for member in members], neighbours)
            for group in members[0].models
        }
        self.forget_episodes()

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
        self._waiting: dict[str, list[list[Trajectory]]] = {group: [] for group in self.learners}
        """The members' trajectories since the last update, while they are too few to make up the horizon."""
        self._novelty = {group: Novelty() for group in self.learners}
        self._lengths = dict.fromkeys(self.learners, 0)

    def update(
        self, group: str, trajectories: Sequence[Trajectory], options: UpdateOptions, may_wait: bool
    ) -> np.ndarray:
        """Train one agent group. Return each member's gradient steps, followed by its sums of STATISTICS over them.

        If the steps since the last update are fewer than the horizon, they wait for more, unless `may_wait` is false.
        """
        learner, waiting = self.learners[group], self._waiting[group]
        spec, no_statistics = learner.spec, np.zeros((len(self.configs), 1 + len(STATISTICS)))
        own = [_with_own_state(steps, spec.state_shape) for steps in trajectories]
        horizon = self.configs[0].horizon
        horizon = max(horizon, min(horizon, _FEWEST_DECISIONS) * spec.action_repeat)
        if may_wait and (len(waiting) + 1) * len(own[0].rewards) < horizon:
            # The next rollout overwrites these views.
            waiting.append([side_by_side([steps]) for steps in own])
            return no_statistics
        if waiting or spec.history or self.configs[0].novelty_coef:
            joined = [end_to_end(parts) for parts in zip(*waiting, own, strict=True)]
            own, options = self._as_decisions(group, joined, options)
            waiting.clear()
        updates = learner.update(own, options)
        for means, update in zip(self._means, updates, strict=True):
            for name, mean in means.items():
                mean.add(getattr(update, name))
        if options.freezes_actors:
            # The actors were not run, so their entropy and KL would be logged as 0.
            return no_statistics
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

    def _as_decisions(
        self, group: str, trajectories: list[Trajectory], options: UpdateOptions
    ) -> tuple[list[Trajectory], UpdateOptions]:
        spec, transform = self.learners[group].spec, options.rules.rewards
        novelty_coef = self.configs[0].novelty_coef * max(1 - options.progress / _LAST_NOVELTY, 0)
        if spec.action_repeat > 1 or self.configs[0].novelty_coef:
            trajectories = [steps._replace(rewards=transform(steps.rewards, steps.ended)) for steps in trajectories]
            applied = transform._replace(is_applied=True, action_repeat=spec.action_repeat)
            options = replace(options, rules=options.rules._replace(rewards=applied))
        if novelty_coef:
            novelty = self._novelty[group]
            size, bonuses = novelty_coef * novelty.unit(trajectories), novelty.bonuses(trajectories)
            trajectories = [
                steps._replace(rewards=steps.rewards + size * bonus)
                for steps, bonus in zip(trajectories, bonuses, strict=True)
            ]
        if spec.history:
            trajectories = [with_features(steps, spec.history) for steps in trajectories]
        decisions = [_with_own_state(decisions_of(steps, spec.history), spec.recurrent_shape) for steps in trajectories]
        # Only rollouts of one length are reused together, so the length is seldom changed.
        longest = max(len(steps.rewards) for steps in decisions)
        if longest > self._lengths[group]:
            self._lengths[group] = longest + longest // 8 * (spec.action_repeat > 1)
        return [padded(steps, self._lengths[group]) for steps in decisions], options


class QIsland(TrainingIsland):
    """An island that learns by a Q-critic. Its members are copies of one agent, and its learner only acts."""

    def __init__(self, engine: Engine, sources: Sequence[int], members: Sequence[Member], neighbours: int) -> None:
        super().__init__(engine, sources, members, neighbours)
        self._engine = engine

    def begin_generation(self, members: Sequence[Member], config: PPOConfig) -> None:
        super().begin_generation(members, config)
        ((self._group, self._model),) = members[0].models.items()

    def learn(self, newest: Trajectory, replay: Replay, options: QOptions) -> np.ndarray:
        """Return what `update` does. `newest` has the island's own new steps, which its normalizer follows."""
        moments = self._model.observation_moments
        moments = moments and with_observations(moments, newest.observations[:-1], newest.is_real)
        self._model, losses = replace(self._model, observation_moments=moments), list[float]()
        if replay.end - replay.start >= _FEWEST_REPLAYED_STEPS:
            self._model, losses = self._engine.q_update(self._model, replay, options)
        self.learners[self._group].load([self._model] * len(self.configs))
        return np.array([len(losses), *(sum(losses) * (name == "value_loss") for name in STATISTICS)])

    def noise_correlations(self, trajectories: Sequence[Trajectory], progress: float, turn: int) -> list[float]:
        """The members need not take turns, since correlated noise does not bias a Q-critic."""
        return [next_noise_correlation(trajectories, config, progress) for config in self.configs]

    def members(self) -> list[Member]:
        return [replace(member, models={self._group: self._model}) for member in super().members()]


def _with_own_state(steps: Trajectory, shape: Shape) -> Trajectory:
    """Crop the stored states, which have the largest shape of any island."""
    cropped = steps.recurrent_state[(..., *map(slice, shape))]
    return steps._replace(recurrent_state=cropped.reshape(*steps.kinds.shape, *shape))
