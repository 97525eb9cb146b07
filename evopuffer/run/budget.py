"""Divides a run's env steps and time between generations and evaluation.

Steps for the last fitness evaluation are held in reserve. Schedule progress runs from 0 to 1 through the rest of the
steps, or through the time if that is further along.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from evopuffer.config.curriculum import RANGE_MOVES
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError
from evopuffer.pbt.search import selects
from evopuffer.run.events import Ending
from evopuffer.storage.state import OpenGeneration, RunState

_WARM_UP_ROLLOUTS, _WARM_UP_FRACTION = 16, 0.1

_DEFAULT_EPISODE_CAP = 10_000
# Evaluation is planned for episodes of this many times the longest seen, since greedy play may last longer.
_LENGTH_MARGIN = 2

# One round of fitness evaluation may take this fraction of the budget.
_FITNESS_FRACTION = 0.05
# The final pick plays about this many times its number of episodes in all.
_PICK_FACTOR = 4
# Short episodes are cheap, so the pick plays more of them: a hundredth of the steps, up to this many times as many.
_PICK_FRACTION, _MOST_PICK_GROWTH = 0.01, 8
# In competition, a generation's cross-play is planned to take at most this fraction of its training steps.
_CROSS_PLAY_FRACTION = 0.15
# The episodes that judge env genes take at most this one. With fewer for a member than this, the run warns.
_ENV_GENES_FRACTION, _FEWEST_ENV_GENE_EPISODES = 0.25, 4
# A generation that waits for episodes to end may grow to this fraction of the budget.
_PROLONGED_FRACTION = 0.12

# A validation takes about this fraction of the budget, or these steps if that is more, in so many episodes.
_VALIDATION_FRACTION, _VALIDATION_STEPS, _VALIDATION_EPISODES = 0.01, 5000, (4, 128)
# It is due once the run has grown by the first fraction of its steps so far, or by the second of its budget.
_VALIDATION_GROWTH, _VALIDATION_INTERVAL = 0.25, 0.05
# A plateau is judged on at least this many points of the learning curve.
_PLATEAU_POINTS = 4

# With fewer rollouts than this, a run ends before the evidence within an island could replace a member.
_FEWEST_POOLED_ROLLOUTS = 16

# Under `max_seconds`, training leaves time for the final evaluation, but at most this fraction of the limit.
_FINAL_TIME_FRACTION = 0.25
# The final evaluation may run this far past the limit, so that an error in its estimate costs no episodes.
_OVERTIME_SECONDS = 2.0

# With a target, the budget is only a limit and may be far too large. A generation then ends once it has added this
# fraction to the steps so far and has had this many rollouts, so the run overshoots by about that fraction.
_TARGET_GROWTH = 0.15
_TARGET_MIN_ROLLOUTS = 8


@dataclass(frozen=True)
class EpisodeQuota:
    """Each member plays `episodes` evaluation episodes, which are cut off after `cap` steps."""

    episodes: int
    cap: int

    @property
    def steps(self) -> int:
        """The most steps that one member's episodes can take."""
        return self.episodes * self.cap


class Budget:
    """Works out from the run state what a run can still afford."""

    def __init__(
        self, config: Config, time_limits: tuple[int | None, int | None], run_state: RunState, teams: int = 1
    ) -> None:
        """`time_limits` are the episode limits of the training env and of the evaluation env, in steps."""
        self.total = config.train.total_steps
        self.run_state = run_state
        self.is_stopped = False
        """Whether a callback or a Trainer's caller has stopped the run. This does not carry over to a resume."""
        self.episode_cap, self.score_cap = (episode_cap(config, limit) for limit in time_limits)
        """The steps after which an evaluation episode is cut off, on the training env and on the evaluation env."""
        self.teams = teams
        self._config = config
        self._stages = config.curriculum.resolved_stages()
        self._size = len(run_state.numbers)
        self._rollout_steps = self._size * config.rollout_steps
        """The env steps in one rollout of every member."""
        rollouts = self.total / self._rollout_steps
        self._planned_rollouts = max(round(rollouts / config.evolution.generations), 1)
        self._planned_generations = round(rollouts / self._planned_rollouts)
        if run_state.steps == 0 and not self.can_afford_rollout:
            raise ConfigError(
                f"train.total_steps ({self.total:,}) is too small for one generation of population.size x "
                f"env.num_envs x ppo.horizon steps and its evaluation; {_least_steps(config, teams):,} is enough"
            )
        # Without a time limit, nothing is known yet about the length of an episode.
        self._has_limit = bool(config.fitness.max_episode_steps or all(time_limits))
        if run_state.steps == 0 and config.fitness.info_key and self._has_limit:
            self._check_episodes_can_end()

    def concerns(self) -> Iterator[str]:
        """Yield a warning for each thing that this budget is too small to do well."""
        fitness, train = self._config.fitness, self._config.train
        size, quota = self._size, self.fitness_quota
        remedy = "raise train.total_steps, or lower fitness.max_episode_steps"
        enough = _FEWEST_POOLED_ROLLOUTS * self._rollout_steps
        if len(self.run_state.search.blocks) < size and self.total < enough:
            yield (
                f"train.total_steps ({self.total:,}) is too small to search, so this run is much like one agent's; "
                f"{enough:,} would do, or more if episodes are long"
            )
        is_judging_env_genes = self._config.evolution.env_genes and fitness.source == "evaluation"
        if self._has_limit and fitness.source == "evaluation" and selects(self._config) and quota.episodes < 2:
            yield f"of {size} members each gets one evaluation episode, too few to replace any on; {remedy}"
        elif self._has_limit and is_judging_env_genes and quota.episodes < _FEWEST_ENV_GENE_EPISODES:
            yield (
                f"env genes are judged on {quota.episodes} episodes for each member, so fitness and its error will be "
                "noisy; raise train.total_steps, or lower evolution.generations"
            )
        needed = sum(1 if stage.max_steps else self._config.curriculum.patience for stage in self._stages[:-1])
        if self._config.curriculum.ranges and self._planned_generations <= RANGE_MOVES:
            yield (
                f"a range takes up to {RANGE_MOVES} generations to reach its limits, and this run has about "
                f"{self._planned_generations}; raise train.total_steps or evolution.generations"
            )
        if self._stages and needed >= self._planned_generations:
            yield (
                f"the final stage takes at least {needed} generations to reach, and this run has about "
                f"{self._planned_generations}; raise train.total_steps or evolution.generations"
            )
        if self._config.curriculum.info_key and self._has_limit and quota.cap < self.episode_cap:
            yield f"evaluation episodes end after {quota.cap:,} steps, and the gate fails those cut off; {remedy}"
        if train.target_fitness is not None and self._has_limit and self.total < 10 * self.score_cap:
            yield f"episodes of up to {self.score_cap:,} steps leave little room to confirm the target; {remedy}"

    @property
    def greedy_length(self) -> int:
        """The number of steps that a greedy episode is planned to last."""
        return self._planned_length(self.score_cap, self.run_state.recent_episode)

    @property
    def training_deadline(self) -> float:
        """The time on the run's clock at which training ends."""
        limit, step_seconds = self._config.train.max_seconds, self.run_state.step_seconds
        if limit is None:
            return math.inf
        if step_seconds is None:
            return (1 - _FINAL_TIME_FRACTION) * limit
        episodes = self._config.fitness.score_episodes + _PICK_FACTOR * self.pick_episodes
        final_steps = self._fitness_reserve + episodes * self.greedy_length
        return limit - min(max(final_steps * step_seconds - _OVERTIME_SECONDS / 2, 0), _FINAL_TIME_FRACTION * limit)

    def evaluation_deadline(self, now: float, time_fraction: float) -> float:
        """Return the time at which an evaluation stops, if it may take that fraction of the time that is left."""
        limit = self._config.train.max_seconds or math.inf
        seconds_left = max(limit + _OVERTIME_SECONDS - now, _OVERTIME_SECONDS / 2)
        return max(now + time_fraction * seconds_left, self.training_deadline)

    @property
    def schedule_progress(self) -> float:
        return min(max(self.run_state.steps / self._spendable_steps, self._time_fraction(self.run_state.seconds)), 1)

    @property
    def has_reached_target(self) -> bool:
        target, confirmed = self._config.target, self.run_state.target_lower_bound
        return target is not None and confirmed is not None and confirmed >= target

    @property
    def has_plateaued(self) -> bool:
        """A curriculum's earlier stages are left to its gate, and a new recipe gets as many steps to show."""
        state, steps = self.run_state, self._config.train.stop_after_plateau
        if steps is None or state.stage < len(self._stages) - 1:
            return False
        challenges = [island.challenge for island in state.search.islands if island.challenge]
        if any(challenge.changes and state.steps - challenge.first_step < steps for challenge in challenges):
            return False
        return state.curve.has_gained(steps) is False

    @property
    def is_spent(self) -> bool:
        return not self.next_rollouts

    @property
    def is_out_of_time(self) -> bool:
        return self._time_fraction(self.run_state.seconds) >= 1

    @property
    def ending(self) -> Ending:
        """The reason why the run is over. It means nothing until then."""
        if self.has_reached_target:
            return "target"
        if self.is_out_of_time or self.is_stopped:
            return "time" if self.is_out_of_time else "stopped"
        return "plateau" if self.can_afford_rollout and self.has_plateaued else "steps"

    @property
    def next_rollouts(self) -> int:
        """How many rollouts each member gets in the next generation, or 0 if the run is to end."""
        if self.has_reached_target or self.is_out_of_time or self.is_stopped or self.has_plateaued:
            return 0
        state, affordable = self.run_state, self._affordable_rollouts
        # A short remainder joins this generation, since by itself it would give children no time to prove anything.
        rollouts = affordable if affordable < 1.5 * self._planned_rollouts else self._planned_rollouts
        # The generation ends early at the next change in `evolution.schedule`, or at a stage's `max_steps`.
        changes = self._config.evolution.schedule[state.search.changes_made :]
        steps_left = [(change.at - self.schedule_progress) * self._spendable_steps for change in changes[:1]]
        limit = self._stages[state.stage].max_steps if state.stage < len(self._stages) - 1 else None
        if limit:
            steps_left.append(state.gate.entered + limit - state.steps)
        if plateau := self._config.train.stop_after_plateau:
            steps_left.append(plateau / _PLATEAU_POINTS)
        return min([rollouts, *(max(math.ceil(steps / self._rollout_steps), 1) for steps in steps_left)])

    def is_generation_done(self, generation: OpenGeneration) -> bool:
        """Return whether a generation is over: it has had its rollouts or its time, or the run is to stop."""
        planned_fraction = generation.rollouts * self._rollout_steps / self.total
        elapsed_fraction = self._time_fraction(self.run_state.seconds - generation.began)
        is_time_up = elapsed_fraction >= planned_fraction or self.is_out_of_time
        return (
            generation.done >= generation.rollouts or is_time_up or self._may_try_target(generation) or self.is_stopped
        )

    @property
    def can_afford_rollout(self) -> bool:
        return self._affordable_rollouts > 0

    def can_prolong(self, generation: OpenGeneration) -> bool:
        """Return whether a generation may take an extra rollout while it waits for episodes to end."""
        step_fraction = generation.done * self._rollout_steps / self.total
        used_fraction = max(step_fraction, self._time_fraction(self.run_state.seconds - generation.began))
        # A scheduled change is not put off.
        must_end = self.is_out_of_time or self.is_stopped or bool(self._config.evolution.schedule)
        return used_fraction < _PROLONGED_FRACTION and self.can_afford_rollout and not must_end

    @property
    def fitness_quota(self) -> EpisodeQuota:
        """Each member's quota for measuring fitness. It tops up the training episodes, or replaces them."""
        steps = min(_FITNESS_FRACTION * self._usable_steps, self.total - self.run_state.steps) / self._size
        episodes, cap = self._fitness_episodes()
        return self._quota_within(steps, episodes, cap, self._planned_length(cap, self.run_state.recent_episode))

    @property
    def pick_episodes(self) -> int:
        """How many episodes the last finalists of the pick play. Like the score's, they are outside the budget."""
        least = self._config.fitness.pick_episodes
        affordable = int(_PICK_FRACTION * self.run_state.trained_steps / self.greedy_length)
        episodes = min(max(affordable, least), _MOST_PICK_GROWTH * least)
        # The pick chooses among checkpoints that one validation could not tell apart.
        return (
            max(episodes, 4 * self.validation_episodes) if least and self._config.env.validation.is_used else episodes
        )

    @property
    def validation_episodes(self) -> int:
        fewest, most = _VALIDATION_EPISODES
        steps = max(_VALIDATION_FRACTION * self._usable_steps, _VALIDATION_STEPS)
        length = min(self.run_state.longest_episode or self.score_cap, self.score_cap)
        return self._config.env.validation.episodes or min(max(int(steps / length), fewest), most)

    @property
    def is_validation_due(self) -> bool:
        """Validation is frequent at first, since a policy may be at its best after a small part of the budget."""
        state, plateau = self.run_state, self._config.train.stop_after_plateau or math.inf
        last = state.validation.last
        interval = min(_VALIDATION_GROWTH * last, _VALIDATION_INTERVAL * self._usable_steps, plateau / _PLATEAU_POINTS)
        return self._config.env.validation.is_used and (state.steps - last >= interval or not self.can_afford_rollout)

    @property
    def _usable_steps(self) -> float:
        """The budget, or as many steps as the envs can take in `max_seconds` if that is fewer."""
        limit, step_seconds = self._config.train.max_seconds, self.run_state.step_seconds
        # `fitness.info_key` may appear only in an episode's last step, so episodes are not shortened to save time.
        if not (limit and step_seconds) or self._config.fitness.info_key:
            return self.total
        return min(self.total, limit / step_seconds)

    @property
    def _spendable_steps(self) -> int:
        return max(self.total - self._fitness_reserve, 1)

    def _check_episodes_can_end(self) -> None:
        """Refuse a budget that would shorten episodes, since `fitness.info_key` may appear only in their last step."""
        greedy = self._config.fitness.source == "evaluation"
        longest = self.score_cap if greedy else self.episode_cap
        needed = self._size * longest / _FITNESS_FRACTION
        if self.total < needed:
            raise ConfigError(
                f"fitness.info_key needs whole episodes, and train.total_steps ({self.total:,}) is too small for "
                f"those of up to {longest:,} steps; raise it to {math.ceil(needed):,}, "
                "or set fitness.max_episode_steps to the length of the longest"
            )

    def _may_try_target(self, generation: OpenGeneration) -> bool:
        """Return whether a generation has grown enough to end early, so that the target can be tried."""
        # Fitness from evaluation episodes would cost as many steps as the short generations themselves.
        if self._config.train.target_fitness is None or self._config.fitness.source != "training":
            return False
        earlier_rollouts = self.run_state.steps / self._rollout_steps - generation.done
        return generation.done >= max(round(_TARGET_GROWTH * earlier_rollouts), _TARGET_MIN_ROLLOUTS)

    def _time_fraction(self, seconds: float) -> float:
        return seconds / self.training_deadline

    def _planned_length(self, cap: int, longest_seen: int) -> int:
        """Return the episode length to plan for. Training episodes say nothing about an env with another time limit."""
        return min(cap, _LENGTH_MARGIN * longest_seen) if longest_seen and cap == self.episode_cap else cap

    def _fitness_episodes(self) -> tuple[int, int]:
        """Return how many evaluation episodes one member's fitness asks for, and the step at which they are cut off."""
        fitness = self._config.fitness
        if fitness.source == "training":
            return fitness.min_episodes, self.episode_cap
        if self.teams == 1 and not self._config.evolution.env_genes:
            return fitness.evaluation_episodes, self.score_cap
        fraction, fewest = (_CROSS_PLAY_FRACTION, 4 * self.teams) if self.teams > 1 else (_ENV_GENES_FRACTION, 2)
        affordable = fraction * self._planned_rollouts * self._config.rollout_steps / self.greedy_length
        return min(fitness.evaluation_episodes, max(int(affordable), fewest)), self.score_cap

    @property
    def _fitness_reserve(self) -> int:
        """Plan for the whole run's longest episode, since a reserve that shrank would set the schedules back."""
        episodes, cap = self._fitness_episodes()
        length = self._planned_length(cap, self.run_state.longest_episode)
        steps = _FITNESS_FRACTION * self.total / self._size
        return self._size * self._quota_within(steps, episodes, length, length).steps

    @property
    def _affordable_rollouts(self) -> int:
        return max((self.total - self.run_state.steps - self._fitness_reserve) // self._rollout_steps, 0)

    def _quota_within(self, steps: float, episodes: int, cap: int, length: int) -> EpisodeQuota:
        """Fit up to `episodes` of `length` into one member's `steps`. It plays on each team, if need be cut short."""
        steps_per_team = max(int(steps / self.teams), 1)
        episodes_per_team = max(min(steps_per_team // length, episodes // self.teams), 1)
        return EpisodeQuota(episodes_per_team * self.teams, min(cap, steps_per_team // episodes_per_team))


def episode_cap(config: Config, time_limit: int | None) -> int:
    return config.fitness.max_episode_steps or time_limit or _DEFAULT_EPISODE_CAP


def _least_steps(config: Config, teams: int) -> int:
    steps = config.population.size * (config.rollout_steps + 2 * teams)
    return math.ceil(steps / (1 - _FITNESS_FRACTION))


def critic_warm_up_steps(config: Config) -> float:
    """Return for how many steps only the critics learn. A trained actor would be undone by a critic that is not."""
    if not (config.imitation.source or config.train.starts_from_file):
        return 0
    steps = _WARM_UP_ROLLOUTS * config.population.size * config.rollout_steps
    return min(steps, _WARM_UP_FRACTION * config.train.total_steps)
