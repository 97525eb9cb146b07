"""How far a run has come. Every process keeps the same copy."""

from pydantic import BaseModel, Field


class Unfinished(BaseModel):
    """A generation that is under way."""

    rollouts: int
    done: int = 0
    tallies: dict[int, list[float]] = Field(default_factory=dict)
    """By member: its gradient steps so far, and then the sums of its statistics over them."""


class Progress(BaseModel):
    """With the seed, these counters are also the whole random state, and the position in every schedule."""

    numbers: list[int]
    """The living members, in ascending order."""
    generation: int = 0
    """How many are finished."""
    unfinished: Unfinished | None = None
    trained_steps: int = 0
    evaluated_steps: int = 0
    births: int = 0
    fitness: dict[int, float] = Field(default_factory=dict)
    """From the last finished generation, best first. A newborn or diverged member has none."""
    winner: int | None = None
    """Set once the run has ended."""
    seconds: float = 0
    overhead_seconds: float = 0
    """The part of `seconds` spent on selection, on moving members between processes and on saving."""

    @property
    def steps(self) -> int:
        return self.trained_steps + self.evaluated_steps
