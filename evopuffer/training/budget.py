"""How a run's steps and time are spent: on each population size, each generation, and evaluation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evopuffer.checkpoint.progress import Progress, Unfinished
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError

_DEFAULT_EPISODE_CAP = 10_000
# The most of the budget that one round of evaluation may take.
_FITNESS_SHARE = 0.05
_PICK_SHARE = 0.05
# In competition, the most that a generation's games may take if all run to the cap, beside its training.
_CONTEST_SHARE = 0.4
# The most that a generation may grow to, while it waits for episodes to end.
_PROLONGED_SHARE = 0.12
# A size's share of the budget goes as size ** -_TILT: the hopeless show early, and the rest takes long.
_TILT = 1.5
# With a target, the budget is only a limit and may be far too large. A generation then adds this share to the steps
# so far, so that the run overshoots by about that much, and has at least these rollouts.
_GROWTH = 0.15
_FEWEST_ROLLOUTS = 8
FINALISTS = 3
"""The most that play for the win. More would each get too few episodes."""


@dataclass(frozen=True)
class Quota:
    """Evaluation episodes for each member, and the step at which each is cut off."""

    episodes: int
    cap: int

    @property
    def steps(self) -> int:
        """At the most."""
        return self.episodes * self.cap


class Budget:
    def __init__(
        self, config: Config, time_limits: tuple[int | None, int | None], progress: Progress, seats: int = 1
    ) -> None:
        """`time_limits` are those of the training env and of the evaluation env. `seats` counts the teams."""
        self.total = config.train.total_steps
        self.progress = progress
        self.is_stopped = False
        """By a program, for this sitting."""
        self.episode_cap, self.score_cap = (episode_cap(config, limit) for limit in time_limits)
        self._config, self.seats = config, seats
        self._stages = config.curriculum.course()
        self._sizes = population_sizes(config)
        shares = size_shares(self._sizes)
        own_shares = shares / self._sizes
        # Where each size ends: in the run, and in the life of a member that lasts through it.
        self._ends, self._own_ends = (np.append(0, each.cumsum() / each.sum()) for each in (shares, own_shares))
        # A member trains equally long in every generation.
        rollouts_per_survivor = self.total * float(own_shares.sum()) / config.rollout_steps
        self._rollouts = max(round(rollouts_per_survivor / config.evolution.generations), 1)
        self._generations = round(rollouts_per_survivor / self._rollouts)
        if progress.steps == 0 and self._affordable(config.population.size) == 0:
            needed = config.population.size * (config.rollout_steps + 2 * seats) / (1 - _FITNESS_SHARE - _PICK_SHARE)
            raise ConfigError(
                f"train.total_steps ({self.total:,}) is too small for one generation of population.size x "
                f"env.num_envs x ppo.horizon steps and its evaluation; {math.ceil(needed):,} is enough"
            )
        if progress.steps == 0 and config.fitness.info_key:
            self._check_episodes_can_end()

    def concerns(self) -> Iterator[str]:
        """What this budget is too small to measure well."""
        fitness, size, train = self._config.fitness, self._config.population.size, self._config.train
        remedy = "raise train.total_steps, or lower fitness.max_episode_steps"
        selects = self._config.evolution.strategy == "tournament" and size > 1
        if fitness.source == "evaluation" and selects and self.for_fitness(size).episodes < 2:
            yield f"of {size} members each gets one evaluation episode, too few to replace any on; {remedy}"
        needed = sum(1 if stage.max_steps else self._config.curriculum.patience for stage in self._stages[:-1])
        if self._stages and needed >= self._generations:
            yield (
                f"the final stage takes at least {needed} generations to reach, and this run has about "
                f"{self._generations}; raise train.total_steps or evolution.generations"
            )
        cap = self.for_fitness(size).cap
        if self._config.curriculum.info_key and cap < self.episode_cap != _DEFAULT_EPISODE_CAP:
            yield f"evaluation episodes end after {cap:,} steps, and the gate fails those cut off; {remedy}"
        if train.target_fitness is not None and self.total < 10 * self.greedy_cap:
            yield f"episodes of up to {self.greedy_cap:,} steps leave little room to confirm the target; {remedy}"

    @property
    def greedy_cap(self) -> int:
        return min(self.progress.game_cap or self.score_cap, self.score_cap)

    def allow_longer_games(self) -> None:
        """After some were cut off. The steps that are held back grow too, so not at the very end."""
        if cap := self.progress.game_cap:
            self.progress.game_cap = min(2 * cap, self.score_cap)
            if not self._affordable(len(self.progress.numbers)):
                self.progress.game_cap = cap

    @property
    def schedule_share(self) -> float:
        """How far a survivor is through its own training. Schedules follow this, so narrowing does not bend them."""
        return float(np.interp(self._spent, self._ends, self._own_ends))

    @property
    def has_reached_target(self) -> bool:
        target, confirmed = self._config.train.target_fitness, self.progress.confirmed
        return target is not None and confirmed is not None and confirmed >= target

    @property
    def is_out_of_time(self) -> bool:
        return self._time_share(self.progress.seconds) >= 1

    def rollouts(self, size: int) -> int:
        """For each member in the next generation; 0 when the run is to end."""
        if self.has_reached_target or self.is_out_of_time or self.is_stopped:
            return 0
        affordable = self._affordable(size)
        # A stub of a last generation would give its children no time to prove anything.
        rollouts = affordable if affordable < 1.5 * self._rollouts else self._rollouts
        # It also ends where its size's share does, and where a scheduled change is due.
        edges = [change.at for change in self._config.evolution.schedule[self.progress.scheduled :][:1]]
        edges += [self._ends[self._phase(size) + 1]] if size > self._sizes[-1] else []
        rollout_share = size * self._config.rollout_steps / self._spendable
        distances = [(edge - self._spent) / rollout_share for edge in edges]
        # And at a stage's limit of steps.
        if self.progress.stage < len(self._stages) - 1 and (limit := self._stages[self.progress.stage].max_steps):
            left = self.progress.gate.entered + limit - self.progress.steps
            distances.append(left / (size * self._config.rollout_steps))
        return min([rollouts, *(max(math.ceil(distance), 1) for distance in distances)])

    def is_served(self, generation: Unfinished, size: int) -> bool:
        """Whether a generation has had its share of the steps, or of the time."""
        share = generation.rollouts * size * self._config.rollout_steps / self.total
        by_time = self._time_share(self.progress.seconds - generation.began) >= share or self.is_out_of_time
        return (
            generation.done >= generation.rollouts
            or by_time
            or self._may_try_target(generation, size)
            or self.is_stopped
        )

    def can_prolong(self, generation: Unfinished, size: int) -> bool:
        by_steps = generation.done * size * self._config.rollout_steps / self.total
        share = max(by_steps, self._time_share(self.progress.seconds - generation.began))
        return share < _PROLONGED_SHARE and self._affordable(size) > 0 and not (self.is_out_of_time or self.is_stopped)

    def next_size(self, size: int) -> int:
        """One step smaller once this size has had its share, so that every size gets a generation."""
        phase = self._phase(size)
        return self._sizes[phase + 1] if size > self._sizes[-1] and self._spent >= self._ends[phase + 1] else size

    def for_fitness(self, size: int) -> Quota:
        """Episodes that top up training episodes, or that are the whole fitness."""
        fitness = self._config.fitness
        if fitness.source == "evaluation":
            episodes = fitness.evaluation_episodes
            if self.seats > 1:
                affordable = _CONTEST_SHARE * self._rollouts * self._config.rollout_steps / self.greedy_cap
                episodes = min(episodes, max(int(affordable), 4 * self.seats))
            return self._within(_FITNESS_SHARE, size, episodes, self.greedy_cap)
        return self._within(_FITNESS_SHARE, size, fitness.min_episodes, self.episode_cap)

    def pick(self, size: int) -> Quota:
        """For each finalist. With one member there is nothing to pick."""
        episodes, finalists = self._config.fitness.pick_episodes, min(size, FINALISTS)
        return self._within(_PICK_SHARE, finalists, episodes, self.greedy_cap) if size > 1 else Quota(0, 0)

    def spare_steps(self, size: int) -> int:
        """What is left after a generation, besides the final pick."""
        return self.total - self.progress.steps - self._pick_steps(size)

    @property
    def _spendable(self) -> int:
        return max(self.total - self._reserve(self._sizes[-1]), 1)

    @property
    def _spent(self) -> float:
        return min(max(self.progress.steps / self._spendable, self._time_share(self.progress.seconds)), 1)

    def _check_episodes_can_end(self) -> None:
        """An entry of `info` may come only with an episode's last step, so no episode may be shortened."""
        size, greedy = self._config.population.size, self._config.fitness.source == "evaluation"
        longest = self.greedy_cap if greedy else self.episode_cap
        needed = max(size * longest / _FITNESS_SHARE, min(size, FINALISTS) * self.greedy_cap / _PICK_SHARE)
        if self.total < needed:
            raise ConfigError(
                f"fitness.info_key needs whole episodes, and train.total_steps ({self.total:,}) is too small for "
                f"those of up to {max(longest, self.greedy_cap):,} steps; raise it to {math.ceil(needed):,}, "
                "or set fitness.max_episode_steps to the length of the longest"
            )

    def _may_try_target(self, generation: Unfinished, size: int) -> bool:
        """Not where fitness has to be paid for, since it would then cost as much as the training between."""
        if self._config.train.target_fitness is None or self._config.fitness.source != "training":
            return False
        earlier = self.progress.steps / (size * self._config.rollout_steps) - generation.done
        return generation.done >= max(round(_GROWTH * earlier), _FEWEST_ROLLOUTS)

    def _phase(self, size: int) -> int:
        return sum(planned > size for planned in self._sizes)

    def _time_share(self, seconds: float) -> float:
        return seconds / (self._config.train.max_seconds or math.inf)

    def _pick_steps(self, size: int) -> int:
        return min(size, FINALISTS) * self.pick(size).steps

    def _reserve(self, size: int) -> int:
        return size * self.for_fitness(size).steps + self._pick_steps(size)

    def _affordable(self, size: int) -> int:
        return max((self.total - self.progress.steps - self._reserve(size)) // (size * self._config.rollout_steps), 0)

    def _within(self, share: float, size: int, episodes: int, cap: int) -> Quota:
        """Fewer episodes if need be, and only then a shorter one. In competition, as many in every seat."""
        steps = max(int(share * self.total / size / self.seats), 1)
        return Quota(max(min(steps // cap, episodes // self.seats), 1) * self.seats, min(cap, steps))


def episode_cap(config: Config, time_limit: int | None) -> int:
    return config.fitness.max_episode_steps or time_limit or _DEFAULT_EPISODE_CAP


def population_sizes(config: Config) -> list[int]:
    sizes = [config.population.size]
    while config.evolution.strategy == "tournament" and sizes[-1] > config.population.final_size:
        sizes.append(max(math.ceil(sizes[-1] / 2), config.population.final_size))
    return sizes


def size_shares(sizes: list[int]) -> np.ndarray:
    """Of the budget."""
    weights = np.array(sizes, np.float64) ** -_TILT
    return weights / weights.sum()
