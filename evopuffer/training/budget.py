"""How `train.total_steps` is spent: on each population size, each generation, and evaluation."""

import math
from dataclasses import dataclass

from evopuffer.checkpoint.progress import Progress
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError

_DEFAULT_EPISODE_CAP = 10_000
# The most of the budget that one round of evaluation may take.
_TOP_UP_SHARE = 0.05
_PICK_SHARE = 0.10


@dataclass(frozen=True)
class Quota:
    """Evaluation episodes for each member, and the step at which each is cut off."""

    episodes: int
    cap: int


class Budget:
    def __init__(self, config: Config, time_limits: tuple[int | None, int | None], progress: Progress) -> None:
        """`time_limits` are those of the training env and of the evaluation env."""
        self.total = config.train.total_steps
        self.progress = progress
        self.episode_cap, self.greedy_cap = (episode_cap(config, limit) for limit in time_limits)
        self._config = config
        self._sizes = population_sizes(config)
        # Each size gets an equal share of the budget, and a member trains equally long in every generation.
        steps_per_survivor = sum(self.total / len(self._sizes) / size for size in self._sizes)
        self._rollouts = max(round(steps_per_survivor / config.evolution.generations / config.rollout_steps), 1)
        if progress.steps == 0 and self.rollouts(config.population.size) == 0:
            needed = config.population.size * (config.rollout_steps + 2) / (1 - _TOP_UP_SHARE - _PICK_SHARE)
            raise ConfigError(
                f"train.total_steps ({self.total:,}) is too small for one generation of population.size x "
                f"env.num_envs x ppo.horizon steps and its evaluation; {math.ceil(needed):,} is enough"
            )

    @property
    def share_spent(self) -> float:
        return self.progress.steps / self.total

    def rollouts(self, size: int) -> int:
        """For each member in the next generation; 0 when only the reserve for evaluation is left."""
        reserve = sum(size * quota.episodes * quota.cap for quota in (self.top_up(size), self.pick(size)))
        affordable = max((self.total - self.progress.steps - reserve) // (size * self._config.rollout_steps), 0)
        # A stub of a last generation would give its children no time to prove anything.
        return affordable if affordable < 1.5 * self._rollouts else self._rollouts

    def next_size(self, size: int) -> int:
        """Narrows at the generation's edge that is nearest to the end of the present size's share."""
        halfway = self.progress.steps + self._rollouts * size * self._config.rollout_steps / 2
        phase = min(int(halfway / self.total * len(self._sizes)), len(self._sizes) - 1)
        return min(self._sizes[phase], size)

    def top_up(self, size: int) -> Quota:
        return self._within(_TOP_UP_SHARE, size, self._config.fitness.min_episodes, self.episode_cap)

    def pick(self, size: int) -> Quota:
        """With one member there is nothing to pick."""
        episodes = self._config.fitness.pick_episodes
        return self._within(_PICK_SHARE, size, episodes, self.greedy_cap) if size > 1 else Quota(0, 0)

    def _within(self, share: float, size: int, episodes: int, cap: int) -> Quota:
        """Fewer episodes if need be, and only then a shorter one."""
        steps = max(int(share * self.total / size), 1)
        return Quota(min(max(steps // cap, 1), episodes), min(cap, steps))


def episode_cap(config: Config, time_limit: int | None) -> int:
    return config.fitness.max_episode_steps or time_limit or _DEFAULT_EPISODE_CAP


def population_sizes(config: Config) -> list[int]:
    sizes = [config.population.size]
    while config.evolution.strategy == "tournament" and sizes[-1] > config.population.final_size:
        sizes.append(max(math.ceil(sizes[-1] / 2), config.population.final_size))
    return sizes
