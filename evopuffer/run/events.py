"""The events that a run reports, and the Observer interface that receives them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from evopuffer.callbacks import Episode, StageChange, Update
from evopuffer.curriculum.gate import GateResult
from evopuffer.networks.member import Member
from evopuffer.pbt.fitness import Fitness, ranking
from evopuffer.pbt.plan import Birth
from evopuffer.ppo.evaluate import EvaluationResult
from evopuffer.ppo.objective import STATISTICS, Settings
from evopuffer.ppo.replay import ReplayView
from evopuffer.storage.policy_file import Winner
from evopuffer.storage.state import PickResult, RunState, Validated

Ending = Literal["steps", "time", "target", "plateau", "stopped"]


@dataclass(frozen=True)
class Start:
    """The resources that a run starts with. The counts of threads and workers are the main process's."""

    engine: str
    device: str
    device_reason: str
    processes: int
    threads: int
    workers: int
    memory_gb: float
    """The estimate of the most memory that the run can need."""
    ruled_out: Mapping[str, str]
    """The genes of the recipe that this run cannot search, each with the reason."""


@dataclass(frozen=True)
class MemberReport:
    member: Member
    island: int
    fitness: Fitness
    evaluation_episodes: int
    """How many of the episodes behind the fitness were played for evaluation, and not in training."""
    capped_episodes: int
    """How many evaluation episodes were cut off unfinished."""
    settings: Settings
    """The PPO settings of the generation's last update."""
    cost: float
    statistic_sums: Sequence[float]
    group_returns: Mapping[str, float]
    info: Mapping[str, float]
    """The mean of each logged `info` key over the episodes behind the fitness."""
    training_means: Mapping[str, float]

    @property
    def statistics(self) -> dict[str, float | None]:
        statistics = statistics_of(self.statistic_sums)
        if self.member.has_q_critic:
            return statistics | dict.fromkeys(name for name in STATISTICS if name != "value_loss")
        return statistics


def statistics_of(sums: Sequence[float]) -> dict[str, float | None]:
    """Turn a count of gradient steps, followed by the sums of STATISTICS over them, into named means."""
    steps, *totals = sums
    means = {name: total / steps if steps else None for name, total in zip(STATISTICS, totals, strict=True)}
    return {"gradient_steps": int(steps), **means}


def ranked(reports: Sequence[MemberReport]) -> list[MemberReport]:
    by_number = {report.member.number: report for report in reports}
    order = ranking({number: report.fitness for number, report in by_number.items()})
    return [by_number[number] for number in order]


@dataclass(frozen=True)
class Generation:
    run_state: RunState
    schedule_progress: float
    members: Sequence[MemberReport]
    gate: GateResult | None
    validation: Validated | None = None
    reviews: Sequence[float] = ()
    """The probability that a training episode was on each earlier stage of the curriculum."""


@dataclass(frozen=True)
class Save:
    """A state that the run can be resumed from."""

    run_state: RunState
    members: Sequence[Member]
    pool: Sequence[Member]
    kept: Mapping[str, Member]
    """The policies that the run keeps for its final pick, and once it has ended, the winner."""
    replay: ReplayView | None


@dataclass(frozen=True)
class Finish:
    run_state: RunState
    ending: Ending
    winner: Winner
    pick: PickResult
    played: EvaluationResult
    """The winner's fresh episodes."""
    score: Fitness
    fitness: Fitness | None
    """The last generation's best fitness as the env gave it, unless the run has been resumed since."""

    @property
    def worst_tenth(self) -> float:
        """The mean score of the worst tenth of the winner's fresh episodes, rounded up to whole episodes."""
        scores = sorted(self.played.returns)
        return Fitness.of(scores[: -(-len(scores) // 10)]).mean


class Observer:
    """Receives a run's events. The run log, the terminal, trackers and callbacks are all observers."""

    def on_episodes(self, episodes: Sequence[Episode]) -> None: ...

    def on_update(self, update: Update) -> None: ...

    def on_progress(self, steps: int, seconds: float) -> None: ...

    def on_generation(self, event: Generation) -> None: ...

    def on_births(self, births: Sequence[Birth]) -> None: ...

    def on_stage(self, event: StageChange) -> None: ...

    def on_save(self, event: Save) -> None: ...

    def on_winner(self, winner: Winner, run_state: RunState) -> None: ...

    def on_finish(self, event: Finish) -> None: ...
