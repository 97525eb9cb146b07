"""What a run tells its observers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evopuffer.engines.protocol import Settings
from evopuffer.evolution.mutation import Birth
from evopuffer.evolution.selection import Fitness
from evopuffer.policy.member import Member


@dataclass(frozen=True)
class Start:
    engine: str
    workers: int


@dataclass(frozen=True)
class MemberReport:
    member: Member
    fitness: Fitness
    evaluation_episodes: int
    """How many of the fitness's episodes were played to top it up."""
    settings: Settings
    """As in the generation's last update."""
    gradient_steps: int
    statistics: Mapping[str, float]
    """Means over the generation's gradient steps."""


@dataclass(frozen=True)
class Generation:
    number: int
    steps: int
    evaluation_steps: int
    """The part of `steps` that was played to measure fitness, and not learned from."""
    seconds: float
    """These three count from the start of the run."""
    members: Sequence[MemberReport]


@dataclass(frozen=True)
class Selection:
    births: Sequence[Birth]
    dropped: Sequence[int]


@dataclass(frozen=True)
class Finish:
    winner: Member
    finalists: Mapping[int, Fitness]
    """The greedy returns that the winner was picked by; empty if it had no rival."""
    score: Fitness
    score_steps: int
    capped_episodes: int
    generations: int
    steps: int
    seconds: float


class Observer:
    """Override the events of interest."""

    def on_start(self, event: Start) -> None: ...

    def on_progress(self, steps: int) -> None: ...

    def on_generation(self, event: Generation) -> None: ...

    def on_selection(self, event: Selection) -> None: ...

    def on_finish(self, event: Finish) -> None: ...
