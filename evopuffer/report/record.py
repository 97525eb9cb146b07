"""A run's config, logs and summary, read from its folder whether it has finished or is still going."""

import json
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from evopuffer.config.arguments import comparable
from evopuffer.config.names import short_name
from evopuffer.config.schema import Config
from evopuffer.report.formatting import measure_name
from evopuffer.report.winner_history import ancestry
from evopuffer.storage import run_folder
from evopuffer.storage.logs import Row, read_log
from evopuffer.storage.stored_run import log_marks, stored_config, stored_summary

_IGNORED_SETTINGS = ("train.seed", "train.run_dir", "log.")
# These say how a run is carried out. They set two learning curves apart, over seconds, but not two final scores.
_EXECUTION_SETTINGS = (
    "env.workers",
    "env.timeout",
    "env.restarts",
    "train.device",
    "train.engine",
    "train.threads",
    "train.compression",
    "train.memory_gb",
    "train.checkpoint_",
    "train.keep_checkpoints",
)
_MOST_SETTINGS = 2
_MEASURE_NOTES = {"cost": ", where lower is better", "rating": " (Elo), from 0 untrained"}


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    config: Config
    metrics: list[Row]
    generations: list[Row]
    births: list[Row]
    summary: Row | None
    """This is None if the run has not finished, or has been resumed since it did."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read only complete generations. generations.jsonl is written last, so it is read first."""
        config, summary = stored_config(folder), stored_summary(folder)
        marks = log_marks(folder, summary)
        names = run_folder.GENERATIONS, run_folder.METRICS, run_folder.LINEAGE
        generations, *others = (read_log(folder, name, marks.get(name)) for name in names)
        metrics, births = ([row for row in rows if row["generation"] <= len(generations)] for rows in others)
        is_current = summary and summary["generations"] == len(generations)
        return cls(folder, config, metrics, generations, births, summary if is_current else None)

    @property
    def title(self) -> str:
        return short_name(self.config.env.id)

    @property
    def stage(self) -> int:
        """The curriculum stage that the score is from, or that an unfinished run is on. Without stages it is 0."""
        latest = self.summary or (self.generations[-1] if self.generations else {})
        return latest.get("stage") or 0

    @property
    def fitness_label(self) -> str:
        measure = measure_name(self.config)
        return measure + _MEASURE_NOTES.get(measure, "")

    @property
    def best_member(self) -> int:
        """The winner's number, or until there is a winner, that of the fittest member in the latest generation."""
        if self.summary:
            return int(self.summary["winner"])
        latest = [row for row in self.metrics if row["generation"] == self.metrics[-1]["generation"]]
        sign = self.config.fitness.sign
        return int(max(latest, key=lambda row: (row["fitness"] is not None, sign * (row["fitness"] or 0)))["member"])

    @property
    def best_label(self) -> str:
        return f"{'winner' if self.summary else 'fittest'} ({self.best_member}) and its ancestors"

    def best_lineage(self) -> list[Row]:
        """Return the metrics row of the best member's ancestor in each generation, up to the one in which it won."""
        won_in = (self.summary or {}).get("winner_generation")
        last = self.metrics[-1]["generation"] if won_in is None else max(won_in, 1)
        member, births = ancestry(self.best_member, [birth for birth in self.births if birth["generation"] <= last])
        children = {birth["generation"]: birth["member"] for birth in births}
        lineage = []
        for row in (row for row in self.metrics if row["generation"] <= last):
            if row["member"] == (member := children.get(row["generation"], member)):
                lineage.append(row)
        return lineage

    def member_histories(self) -> list[list[Row]]:
        """Return each member's rows from birth to replacement. A child's list starts with its parent's last row."""
        parents = {(birth["member"], birth["generation"]): birth["parent"] for birth in self.births}
        rows = {(row["member"], row["generation"]): row for row in self.metrics}
        histories: list[list[Row]] = []
        current: dict[int, list[Row]] = {}
        for (member, generation), row in rows.items():
            if member not in current or (member, generation) in parents:
                before = rows.get((parents.get((member, generation)), generation - 1))
                current[member] = [before] if before else []
                histories.append(current[member])
            current[member].append(row)
        return histories


def best_of(values: Iterable[float | None], minimizes: bool) -> float:
    """Return the best of some logged fitness values, or NaN if none is known. A cost's best is its lowest."""
    return (min if minimizes else max)((value for value in values if value is not None), default=math.nan)


def flat_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flat_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def grouped_for_scores(runs: Sequence[RunRecord]) -> dict[str, list[RunRecord]]:
    """Group the finished runs whose scores may be averaged."""
    return grouped([run for run in runs if run.summary], (*_IGNORED_SETTINGS, *_EXECUTION_SETTINGS))


def grouped(runs: Sequence[RunRecord], ignored: tuple[str, ...] = _IGNORED_SETTINGS) -> dict[str, list[RunRecord]]:
    """Group runs with equal settings and on the same stage, under the first run's folder and what differs."""
    settings = [dict(flat_settings(comparable(run.config.model_dump(mode="json")))) for run in runs]
    for run, values in zip(runs, settings, strict=True):
        values["stage"] = run.stage
    keys = dict.fromkeys(key for values in settings for key in values if not key.startswith(ignored))
    differing = [key for key in keys if len({json.dumps(values.get(key)) for values in settings}) > 1]
    groups = defaultdict(list)
    for run, values in zip(runs, settings, strict=True):
        groups[tuple(f"{key} {values.get(key)}" for key in differing)].append(run)
    labelled: dict[str, list[RunRecord]] = {}
    for differences, group in groups.items():
        label = f"{group[0].folder.name}{f' and {len(group) - 1} more' * (len(group) > 1)}"
        label += (
            ": " * bool(differences)
            + ", ".join(differences[:_MOST_SETTINGS])
            + ", ..." * (len(differences) > _MOST_SETTINGS)
        )
        label = textwrap.fill(label[:200], 110)
        labelled[f"{label} ({len(labelled) + 1})" if label in labelled else label] = group
    return labelled
