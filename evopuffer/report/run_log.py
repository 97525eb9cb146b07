"""Writes a run's logs, checkpoints, policies and summary. docs/formats.md explains every field."""

import json
import math
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np

from evopuffer import checksums
from evopuffer.config.schema import Config
from evopuffer.config.sections import RANDOM
from evopuffer.curriculum.ranges import Ranges
from evopuffer.envs.episodes import known_means, scorings_of
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.networks.member import Member
from evopuffer.networks.spec import LOG_STD
from evopuffer.pbt.islands import ChallengeResult
from evopuffer.pbt.plan import Birth
from evopuffer.report.constraints import constraint_results
from evopuffer.report.diagnosis import diagnose, reason_for_winner
from evopuffer.report.findings import findings, improvement_line, was_improving
from evopuffer.report.formatting import unfinished_curriculum_warning
from evopuffer.report.winner_history import write_history
from evopuffer.run import events
from evopuffer.storage import migrations, run_folder
from evopuffer.storage.files import write_atomically
from evopuffer.storage.logs import LogWriter
from evopuffer.storage.policy_file import Winner, write_policy
from evopuffer.storage.replay_files import SavedReplay, save_replay
from evopuffer.storage.state import RunState, Validated
from evopuffer.storage.store import Checkpoint, CheckpointStore
from evopuffer.storage.stored_run import StoredRun

_PACKAGES = ("evopuffer", "agilerl", "gymnasium", "numba", "numpy", "torch")


class RunLog(events.Observer):
    def __init__(
        self,
        folder: Path,
        config: Config,
        agent_spec: AgentSpec,
        start: events.Start,
        resumed: StoredRun | None,
        working_directory: Path,
    ) -> None:
        self._folder = folder
        self._config = config
        self._agent_spec = agent_spec
        self._store = resumed.store if resumed else CheckpointStore(folder / run_folder.CHECKPOINTS)
        self._start = start
        self._replay = resumed.checkpoint.replay if resumed and resumed.checkpoint else SavedReplay()
        self._stages = config.curriculum.resolved_stages()
        run_folder.write_config(folder, config, run_folder.trained_in(folder) or working_directory)
        self._logs = LogWriter(folder, resumed.logs if resumed else dict.fromkeys(run_folder.LOGS, b""))

    def on_generation(self, event: events.Generation) -> None:
        run_state = event.run_state
        # Times stay out of the metrics, so that a repeated run gives the same file.
        metrics = (metrics_row(event, report, self._config, self._agent_spec) for report in event.members)
        self._append(run_folder.METRICS, metrics)
        row = {
            "generation": run_state.generation,
            "members": len(event.members),
            "steps": run_state.steps,
            "evaluation_steps": run_state.evaluated_steps,
            "schedule_share": event.schedule_progress,
            "seconds": round(run_state.seconds, 4),
            "worker_restarts": run_state.worker_restarts,
            "stage": run_state.stage,
            "gate": event.gate and asdict(event.gate),
            "reviews": event.reviews,
            "ranges": Ranges(self._config.curriculum, run_state.range_ends).report(),
            "validation": event.validation and _validation_row(event.validation, self._config.fitness.sign),
        }
        self._append(run_folder.GENERATIONS, [row])

    def on_births(self, births: Sequence[Birth]) -> None:
        self._append(run_folder.LINEAGE, (birth._asdict() for birth in births))

    def on_save(self, event: events.Save) -> None:
        # These files need no fsync until the run ends, since a resume would write them again from the checkpoint.
        for member in event.members:
            if not member.diverged:
                path, is_last = self._folder / run_folder.member_file(member.number), event.run_state.winner is not None
                write_policy(path, member, self._agent_spec, self._config, event.run_state, sync=is_last)
        logs = self._logs.save()
        settings = self._config.model_dump(mode="json")
        if event.replay:
            self._replay = save_replay(self._store.replay_folder, event.replay, self._replay)
        checkpoint = Checkpoint(
            settings, event.run_state, event.members, self._agent_spec, logs, event.pool, event.kept, self._replay
        )
        self._store.add(checkpoint, self._config.train.keep_checkpoints)

    def on_winner(self, winner: Winner, run_state: RunState) -> None:
        is_earlier = winner.pick and winner.pick.winner.origin == "earlier_winner"
        if not (is_earlier and (self._folder / run_folder.WINNER_REPLAY).exists()):
            logs = {name: (self._folder / name).read_bytes() for name in run_folder.LOGS}
            write_history(self._folder, logs, self._config, winner.member, winner.generation, self._agent_spec)
        write_policy(self._folder / run_folder.WINNER, winner.member, self._agent_spec, self._config, run_state, winner)

    def on_finish(self, event: events.Finish) -> None:
        sign, bound = self._config.fitness.sign, event.run_state.target_lower_bound
        curriculum = self._config.curriculum
        summary = {
            "checksum": checksums.PLACEHOLDER,
            "format_version": migrations.RUN_FORMAT,
            "env": self._config.env.id,
            "winner": event.winner.member.number,
            "winner_generation": event.winner.generation,
            "deterministic": event.winner.is_greedy,
            "settings": self._settings(event.winner.member),
            "bootstrap_truncation": {
                group: statistics.bootstraps(self._config.ppo)
                for group, statistics in event.run_state.env_statistics.items()
                if statistics.rewards.has_truncated
            },
            "ending": event.ending,
            "confirmed": sign * bound if bound is not None and event.ending == "target" else None,
            "stage": event.run_state.stage if self._stages else None,
            "final_stage": len(self._stages) - 1 if self._stages else None,
            "ranges": Ranges(curriculum, event.run_state.range_ends).report(),
            "warning": unfinished_curriculum_warning(curriculum, event.run_state),
            "diagnosis": diagnose(event, self._config),
            "findings": list(findings(event, self._config)),
            "was_improving": was_improving(event),
            "improvement": improvement_line(event, self._config),
            "constraints": constraint_results(event.played, self._config),
            "env_genes": event.run_state.search.island_of(event.run_state.leader).env_genes,
            "challengers": [_challenger_row(result, sign) for result in event.run_state.search.results],
            "info_key": self._config.fitness.info_key,
            "minimize": self._config.fitness.minimize,
            "score": sign * event.score.mean,
            "score_standard_error": event.score.standard_error,
            "score_worst_tenth": sign * event.worst_tenth,
            "score_episodes": event.score.episodes,
            "score_episodes_capped": event.played.capped,
            "score_steps": event.played.steps,
            "score_by_group": event.played.group_returns,
            "score_outcomes": event.played.outcomes,
            "score_info": known_means(event.played.info),
            "opponent": (self._config.agents.yardstick or RANDOM) if self._config.agents.competes else None,
            "agents": dict(self._agent_spec.agents),
            "finalists": [
                finalist.model_dump() | {"mean": None if finalist.mean is None else sign * finalist.mean}
                for finalist in event.pick.finalists
                if finalist.episodes
            ],
            "pick_steps": event.pick.steps,
            "validation_steps": event.run_state.validation.steps,
            "reason": reason_for_winner(event, sign),
            "generations": event.run_state.generation,
            "steps": event.run_state.steps,
            "seconds": round(event.run_state.seconds, 2),
            "profile": {part: round(seconds, 3) for part, seconds in event.run_state.profile.items()},
            "worker_restarts": event.run_state.worker_restarts,
            **asdict(self._start),
            "versions": {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
            "logs": {name: mark.to_json() for name, mark in self._logs.save().items()},
        }
        text = json.dumps(finite(summary), indent=2) + "\n"
        write_atomically(self._folder / run_folder.SUMMARY, checksums.with_checksum(text.encode()))

    def _settings(self, member: Member) -> dict[str, Any]:
        """Return a member's genes and architecture as the config sections that would give them."""
        ppo = self._config.ppo.with_genes(member.genes).model_dump()
        settings = {"ppo": ppo, "network": member.first_spec.describe()}
        settings |= {"q_critic": {"alone": True}} if member.has_q_critic else {}
        groups = {group: spec.describe() for group, spec in member.specs.items()}
        return settings | {"groups": groups} if self._agent_spec.is_multi_agent else settings

    def _append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self._logs.append(name, "".join(json.dumps(finite(row)) + "\n" for row in rows))


def metrics_row(
    event: events.Generation, report: events.MemberReport, config: Config, agent_spec: AgentSpec
) -> dict[str, Any]:
    member, island = report.member, event.run_state.search.island_of(report.member.number)
    log_stds = [
        model.network.weights[LOG_STD] for model in member.models.values() if model.network.spec.head.dimensions
    ]
    groups = {
        group: {"return": report.group_returns.get(group), "network": spec.describe()}
        for group, spec in member.specs.items()
    }
    configured_genes = [
        name for name in config.evolution.env_genes if isinstance(config.env.kwargs.get(name), int | float | str)
    ]
    logged = [scoring.name for scoring in scorings_of(config) if scoring.is_logged]
    return {
        "generation": event.run_state.generation,
        "member": member.number,
        "island": report.island,
        "steps": event.run_state.steps,
        "stage": event.run_state.stage,
        "fitness": config.fitness.sign * report.fitness.mean,
        "fitness_standard_error": report.fitness.standard_error,
        "episodes": report.fitness.episodes,
        "evaluation_episodes": report.evaluation_episodes,
        "capped_episodes": report.capped_episodes,
        "diverged": member.diverged,
        "q_critic": member.has_q_critic,
        "genes": dict(member.genes),
        "env_genes": {name: config.env.kwargs[name] for name in configured_genes} | island.env_genes,
        "multipliers": dict.fromkeys(config.constraints, 0.0) | island.multiplier_values,
        "network": member.first_spec.describe(),
        **({"groups": groups} if agent_spec.is_multi_agent else {}),
        "parameters": sum(spec.parameter_count for spec in member.specs.values()),
        "cost": report.cost,
        "learning_rate": report.settings.learning_rate,
        "clip_range": report.settings.clip_range,
        "value_clip_range": report.settings.value_clip_range,
        **report.statistics,
        **report.training_means,
        "action_std": float(np.exp(np.concatenate(log_stds), dtype=float).mean()) if log_stds else None,
        "info": {key: report.info.get(key, math.nan) for key in logged},
    }


def _validation_row(validated: Validated, sign: int) -> dict[str, Any]:
    return validated.model_dump(exclude={"generation"}) | {"mean": sign * validated.mean}


def _challenger_row(result: ChallengeResult, sign: int) -> dict[str, Any]:
    means = {name: getattr(result, name) for name in ("fitness", "older_fitness")}
    return result.model_dump() | {name: mean and sign * mean for name, mean in means.items()}


def finite(value: Any) -> Any:
    """Replace every NaN and inf in a nested value with None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _version(package: str) -> str | None:
    """A package that runs from its source folder, as evopuffer may, has none."""
    return next((found.version for found in distributions(name=package)), None)
