"""Writes a run's logs, policies and summary. docs/runs.md explains every field."""

import json
import math
import platform
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from evopuffer.checkpoint import run_layout
from evopuffer.checkpoint.files import write_whole
from evopuffer.checkpoint.policy_file import write_policy
from evopuffer.config.schema import Config
from evopuffer.config.values import schedule_ends
from evopuffer.policy.member import SOLE_GROUP, Member
from evopuffer.sources.batch import EnvSource
from evopuffer.training import events

_PACKAGES = ("evopuffer", "agilerl", "gymnasium", "numba", "numpy", "torch")


class RunLog(events.Observer):
    def __init__(self, folder: Path, config: Config, source: EnvSource) -> None:
        self._folder = folder
        self._config = config
        self._source = source

    def on_start(self, event: events.Start) -> None:
        self._start = event
        (self._folder / run_layout.MEMBERS).mkdir()
        for name in (run_layout.METRICS, run_layout.GENERATIONS, run_layout.LINEAGE):
            (self._folder / name).touch()

    def on_generation(self, event: events.Generation) -> None:
        for report in event.members:
            if not report.member.diverged:
                self._save(run_layout.member_file(report.member.number), report.member)
        # Times stay out of the metrics, so that a repeated run gives the same file.
        self._append(run_layout.METRICS, (_metrics_row(event, report) for report in event.members))
        row = {
            "generation": event.number,
            "members": len(event.members),
            "steps": event.steps,
            "evaluation_steps": event.evaluation_steps,
            "seconds": round(event.seconds, 4),
        }
        self._append(run_layout.GENERATIONS, [row])

    def on_selection(self, event: events.Selection) -> None:
        self._append(run_layout.LINEAGE, map(asdict, event.births))

    def on_finish(self, event: events.Finish) -> None:
        (self._folder / run_layout.WINNER).parent.mkdir()
        self._save(run_layout.WINNER, event.winner)
        summary = {
            "format_version": run_layout.FORMAT_VERSION,
            "env": self._config.env.id,
            "winner": event.winner.number,
            "settings": self._settings(event.winner),
            "score": event.score.mean,
            "score_standard_error": event.score.standard_error,
            "score_episodes": event.score.episodes,
            "score_episodes_capped": event.capped_episodes,
            "score_steps": event.score_steps,
            "finalists": [{"member": number, **asdict(each)} for number, each in event.finalists.items()],
            "generations": event.generations,
            "steps": event.steps,
            "seconds": round(event.seconds, 2),
            **asdict(self._start),
            "versions": {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
        }
        write_whole(self._folder / run_layout.SUMMARY, (json.dumps(_finite(summary), indent=2) + "\n").encode())

    def _settings(self, member: Member) -> dict[str, Any]:
        """A member's genes and shape as the config sections that would give them."""
        ppo = self._config.ppo.model_dump()
        for name, value in member.genes.items():
            start, end = schedule_ends(ppo[name])
            ppo[name] = [value, value * end / start] if isinstance(ppo[name], tuple) else value
        return {"ppo": ppo, "network": member.learners[SOLE_GROUP].network.spec.describe()}

    def _save(self, name: Path, member: Member) -> None:
        write_policy(self._folder / name, member, self._source, self._config.env)

    def _append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(_finite(row)) + "\n" for row in rows))


def _metrics_row(event: events.Generation, report: events.MemberReport) -> dict[str, Any]:
    member, spec = report.member, report.member.learners[SOLE_GROUP].network.spec
    return {
        "generation": event.number,
        "member": member.number,
        "steps": event.steps,
        "fitness": report.fitness.mean,
        "fitness_standard_error": report.fitness.standard_error,
        "episodes": report.fitness.episodes,
        "evaluation_episodes": report.evaluation_episodes,
        "diverged": member.diverged,
        "genes": dict(member.genes),
        "network": spec.describe(),
        "parameters": spec.parameter_count,
        "learning_rate": report.settings.learning_rate,
        "clip_range": report.settings.clip_range,
        "value_clip_range": report.settings.value_clip_range,
        "gradient_steps": report.gradient_steps,
        **report.statistics,
    }


def _finite(value: Any) -> Any:
    """JSON has no NaN or inf, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
