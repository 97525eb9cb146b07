"""Callbacks: the events that a run reports to user code, and the controls that it offers. See docs/api.md."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from evopuffer.networks.policy import Policy

__all__ = ["Callback", "Control", "Episode", "Generation", "MemberState", "StageChange", "Update"]


@dataclass(frozen=True)
class Episode:
    """A finished training episode. Episodes that review an earlier curriculum stage are not reported."""

    member: int
    score: float
    length: int
    info: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The episode's last value of each of `log.info_keys` that it had."""


@dataclass(frozen=True)
class Update:
    """Every member has learned from one more rollout."""

    steps: int
    statistics: Mapping[int, Mapping[str, float | None]]
    """Each member's `gradient_steps`, losses and other statistics, under their names in metrics.jsonl."""


@dataclass(frozen=True)
class MemberState:
    number: int
    fitness: float
    """The fitness is NaN if the member has diverged."""
    genes: Mapping[str, float]
    policy: Callable[[], "Policy"] = field(repr=False)
    """Call this to get a copy of the member's current policy."""


@dataclass(frozen=True)
class Generation:
    """A generation that has been evaluated and logged, before selection."""

    number: int
    steps: int
    seconds: float
    stage: int
    members: Sequence[MemberState]
    """The members, best first."""
    metrics: Mapping[int, Mapping[str, Any]] = field(repr=False)
    """Each member's row of metrics.jsonl."""


@dataclass(frozen=True)
class StageChange:
    stage: int
    """The stage that the run has moved to."""
    reason: str
    """`promote`, `plateau`, `demote` or `step_limit`."""


class Control(Protocol):
    def set_genes(self, member: int, **genes: float) -> None:
        """Override a member's genes from the next generation on, whatever selection does to that member."""

    def stop(self) -> None:
        """End the run after the current rollout, and pick a winner. The run can still be resumed."""


class Callback:
    """Override the methods that you need. With several processes, they are called only in the main process."""

    def on_episode(self, episode: Episode, control: Control) -> None: ...

    def on_update(self, update: Update, control: Control) -> None: ...

    def on_generation(self, generation: Generation, control: Control) -> None: ...

    def on_stage(self, change: StageChange, control: Control) -> None: ...

    def fitness(self, member: MemberState) -> float | Sequence[float] | None:
        """Return a fitness to replace the measured one, or None to keep it. Several scores give a standard error."""
        return None
