"""The suite's finished runs, as lines of JSON that are only ever added to."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from evopuffer.storage.logs import read_rows

from .intervals import Estimate, iqm_estimate, mean_estimate
from .tasks import TASKS

RESULTS = "results.jsonl"

Curve = Sequence[Sequence[float]]
"""For each generation: the steps so far, the CPU seconds so far, and the best fitness. A sweep has greedy scores."""


@dataclass(frozen=True)
class Run:
    task: str
    method: str
    seed: int
    score: float
    steps: int
    seconds: float
    curve: Curve = ()


class Results:
    def __init__(self, folder: Path) -> None:
        self._path = folder / RESULTS
        self.runs = [Run(**row) for row in read_rows(self._path)]

    def add(self, run: Run) -> None:
        if self._path.exists() and not (text := self._path.read_bytes()).endswith(b"\n"):
            # The suite was killed in the middle of a line. That run is not among those read, so it is made again.
            self._path.write_bytes(text[: text.rfind(b"\n") + 1])
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(run)) + "\n")
        self.runs.append(run)

    def by_seed(self, task: str, method: str) -> dict[int, Run]:
        return dict(sorted((run.seed, run) for run in self.runs if (run.task, run.method) == (task, method)))

    def estimate(self, tasks: Sequence[str], method: str, baseline: str | None = None) -> Estimate | None:
        """Return a method's normalized score, or its lead over a baseline on the seeds that both have.

        It is the mean for one task, the interquartile mean for several, and None if some task has no runs.
        """
        own_scores, other_scores = [], []
        for task in tasks:
            own_runs, other_runs = self.by_seed(task, method), self.by_seed(task, baseline or method)
            if not (seeds := [seed for seed in own_runs if seed in other_runs]):
                return None
            normalized = TASKS[task].normalized
            own_scores.append([normalized(own_runs[seed].score) for seed in seeds])
            other_scores.append([normalized(other_runs[seed].score) if baseline else 0.0 for seed in seeds])
        if len(tasks) > 1:
            return iqm_estimate(own_scores, other_scores)
        return mean_estimate([score - other for score, other in zip(own_scores[0], other_scores[0], strict=True)])
