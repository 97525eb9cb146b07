"""The state of a run, apart from its members. Every process keeps the same copy, and only run/ writes to it."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from evopuffer.clock import PROFILE_PARTS
from evopuffer.config.curriculum import CurriculumConfig, Stage
from evopuffer.curriculum.gate import GateState
from evopuffer.curriculum.ranges import RangeEnd, Ranges
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.pbt.islands import SearchState
from evopuffer.pbt.plateau import LearningCurve
from evopuffer.ppo.env_statistics import EnvStatistics

Origin = Literal["average", "member", "best", "before_best", "validated", "pruned", "start", "earlier_winner"]
"""Where a finalist is from. The first two are of the last generation. The next two are the fittest member of the best
generation, as that ended and as it began, since its fitness was earned in between. `validated` is one of the
checkpoints that scored best in validation, and `pruned` the best of those on fewer inputs. `start` is a clone or a
warm start.
"""


class FinalistResult(BaseModel):
    origin: Origin
    member: int
    generation: int
    deterministic: bool
    mean: float | None
    standard_error: float | None
    episodes: int
    unscored: int
    """How many of its episodes were cut off before they gave `fitness.info_key`."""
    violation: float = 0
    """By what fraction of their limits its mean costs passed them, in all."""
    inputs: int | None = None
    """How many inputs it reads, if it is pruned."""


class PickResult(BaseModel):
    """How the final pick went. It is saved with the winner, so a run that is killed while scoring picks only once."""

    trained_steps: int
    finalists: list[FinalistResult]
    """The first is the favourite, which the run would have shipped without a pick."""
    place: int
    """The winner's place in `finalists`."""
    steps: int

    @property
    def winner(self) -> FinalistResult:
        return self.finalists[self.place]


class BestGeneration(BaseModel):
    """The generation in which an island had the highest mean on this stage. Its fittest member is kept for the pick."""

    generation: int
    fitness: float


class Validated(BaseModel):
    """What a generation's fittest member scored on the validation env."""

    generation: int
    member: int
    mean: float
    standard_error: float | None
    episodes: int
    violation: float

    @property
    def role(self) -> str:
        """The name that the member is kept under."""
        return f"validated-{self.generation}"


class ValidationState(BaseModel):
    best: list[Validated] = Field(default_factory=list)
    """The best on this stage, best first. Their members are kept for the pick."""
    last: int = 0
    """The run's steps at the latest validation."""
    steps: int = 0
    """The env steps that validation has taken, outside the budget."""


class PoolEntry(BaseModel):
    """What the run's state records of a past winner. Its networks are stored beside the members'."""

    generation: int
    rating: float


class OpenGeneration(BaseModel):
    """A generation that is under way."""

    rollouts: int
    """How many rollouts are planned."""
    done: int = 0
    began: float = 0
    """When it began, on the run's clock."""
    statistic_sums: dict[int, list[float]] = Field(default_factory=dict)
    """For each member, its gradient steps so far and then the sums of its STATISTICS over them."""
    idle_steps: dict[int, int] = Field(default_factory=dict)
    """For each member, the entries of its rollouts that were padding, such as an external vector env's resets."""


class RunState(BaseModel):
    """With the seed, these counters are also the whole random state, and the position in every schedule."""

    numbers: list[int]
    """The members' numbers, in ascending order."""
    generation: int = 0
    """How many generations are finished."""
    unfinished: OpenGeneration | None = None
    trained_steps: int = 0
    evaluated_steps: int = 0
    leader: int = 0
    """The member that has confirmed a target, or else the search's leader."""
    search: SearchState
    stage: int = Field(default=0, ge=0)
    gate: GateState = Field(default_factory=GateState)
    success_rates: dict[int, float] = Field(default_factory=dict)
    """The latest rate of success on each stage that has been played, if the gate's scores show success."""
    range_ends: list[RangeEnd] = Field(default_factory=list)
    """The low and then the high end of each of `curriculum.ranges`."""
    pool: list[PoolEntry] = Field(default_factory=list)
    """In competition, the past winners, oldest first."""
    longest_episode: int = 0
    """The most steps that any episode has lasted. It is 0 until an episode has ended."""
    recent_episode: int = 0
    """The longest episode of the latest generation. It is 0 if none ended in that generation."""
    env_statistics: dict[str, EnvStatistics] = Field(default_factory=dict)
    """What each agent group's steps on the present stage have shown."""
    step_seconds: float | None = None
    """The seconds that an env step has taken in training, inference included."""
    has_seen_reward: bool = False
    first_episodes: tuple[float, float, int] | None = None
    """The mean, standard error and count of each env's first episode, which stand for untrained play."""
    target_lower_bound: float | None = None
    """If the leader has reached the target, the lower bound of its mean that showed it."""
    fitness: dict[int, float] = Field(default_factory=dict)
    """The last generation's fitness, best first. A child or a diverged member has none, nor has any on a new stage."""
    fitness_is_from_callback: bool = False
    """Whether a callback gave that fitness. Greedy episodes then do not decide the winner."""
    violation_rates: dict[str, float] = Field(default_factory=dict)
    """For each constraint, how much that fitness has been lowered for each unit of cost beyond the limit."""
    gene_overrides: dict[int, dict[str, int | float]] = Field(default_factory=dict)
    """What `set_genes` has asked for in the next generation, by member. Only the main process's entries count."""
    best: BestGeneration | None = None
    curve: LearningCurve = Field(default_factory=LearningCurve)
    validation: ValidationState = Field(default_factory=ValidationState)
    pick: PickResult | None = None
    winner: int | None = None
    """The winner's number, once the run has ended."""
    winner_generation: int | None = None
    """The generation that the winner is from, if that is not the last."""
    seconds: float = 0
    """The main process's clock, as the processes last heard it."""
    profile: dict[str, float] = Field(default_factory=lambda: dict.fromkeys(PROFILE_PARTS, 0.0))
    """What this process had spent its seconds on when the state was copied for a checkpoint or an event."""
    worker_restarts: int = 0

    @property
    def steps(self) -> int:
        return self.trained_steps + self.evaluated_steps

    def played_stage(self, curriculum: CurriculumConfig) -> Stage | None:
        """Return the stage that the run is on, with its ranges as far as they have grown."""
        stages = curriculum.resolved_stages()
        return stages[self.stage].with_ranges(Ranges(curriculum, self.range_ends).current) if stages else None

    def has_finished(self, curriculum: CurriculumConfig) -> bool:
        """Return whether the run is on its final stage, with all ranges at their limits."""
        is_final = self.stage >= len(curriculum.resolved_stages()) - 1
        return is_final and Ranges(curriculum, self.range_ends).are_at_limits

    def statistics_of(self, group: str) -> EnvStatistics:
        return self.env_statistics.get(group) or EnvStatistics()

    def least_variance(self, info_key: str | None = None) -> float:
        """Return how much rewards that few episodes have make a return vary. An `info_key` gets 0."""
        statistics = self.statistics_of(SINGLE_AGENT_GROUP)
        return statistics.rewards.rare_variance if statistics.has_raw_rewards and not info_key else 0.0

    def to_json(self) -> dict[str, Any]:
        return self.model_dump()
