"""A run in the terminal: a progress bar, and a table of the members after each generation.

Everything goes through `Text` or with markup off, so that an env's or folder's name stays text.
"""

import math
from itertools import groupby
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from evopuffer.checkpoint import run_folder
from evopuffer.checkpoint.progress import Progress as RunProgress
from evopuffer.config.agents import RANDOM
from evopuffer.config.names import short_name
from evopuffer.config.schema import Config
from evopuffer.evolution.selection import Fitness, ranking
from evopuffer.policy.network import NetworkSpec
from evopuffer.report.stages import shortfall, stage_title
from evopuffer.report.teams import roster_lines, team_lines
from evopuffer.spaces.roster import Roster
from evopuffer.training import events
from evopuffer.training.gate import Reading

# A gene's heading and format.
_GENES = {
    "learning_rate": ("rate", ".1e"),
    "gamma": ("gamma", ".3f"),
    "gae_lambda": ("lambda", ".2f"),
    "entropy_coef": ("entropy", ".1e"),
    "clip_range": ("clip", ".2f"),
    "value_coef": ("value", ".2f"),
    "epochs": ("ep", "d"),
    "minibatch_size": ("batch", "d"),
    "horizon": ("horizon", "d"),
    "sequence_length": ("seq", "d"),
    "value_clip_range": ("vclip", ".2g"),
    "max_grad_norm": ("norm", ".2g"),
    "target_kl": ("kl", ".2g"),
}
_MOVES = {"promote": "up to", "step_limit": "step limit: on to", "demote": "back to"}


class Terminal(events.Observer):
    def __init__(
        self, folder: Path, config: Config, roster: Roster, start: events.Start, progress: RunProgress, resumed: bool
    ) -> None:
        self._folder = folder
        self._config = config
        self._course = config.curriculum.course()
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._progress = Progress(
            BarColumn(bar_width=None),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("", total=1)
        self.on_progress(progress.steps, progress.seconds)

        self._say(
            f"{short_name(config.env.id)}: population {config.population.size}, {config.train.total_steps:,} steps"
        )
        for line in roster_lines(roster):
            self._say(line)
        processes = f" in each of {start.processes} processes" if start.processes > 1 else ""
        cores = f"{_counted(start.threads, 'thread')} and {_counted(start.workers, 'env worker')}"
        self._say(f"{start.engine} engine on {start.device}, {cores}{processes}")
        self._say(
            f"memory: at most about {start.memory_gb:g} GB{' a process' * (start.processes > 1)}, besides the envs' own"
        )
        self._say(f"writing to {folder}")
        if resumed:
            self._say(_resume_notice(progress))
        if self._course:
            self._say(stage_title(self._course, progress.stage))
        self._progress.start()

    def on_progress(self, steps: int, seconds: float) -> None:
        train = self._config.train
        share = max(steps / train.total_steps, seconds / (train.max_seconds or math.inf))
        self._progress.update(self._task, completed=share, description=f"{steps:,} of {train.total_steps:,} steps")

    def on_generation(self, event: events.Generation) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0, header_style="bold")
        shown = {name: _GENES[name] for name in _GENES if all(name in each.member.genes for each in event.members)}
        for heading in (
            "#",
            "rating" if self._config.agents.is_rated else "fitness",
            *(heading for heading, _ in shown.values()),
        ):
            table.add_column(heading, justify="right", no_wrap=True)
        table.add_column(" actor", overflow="fold")
        reports = {report.member.number: report for report in event.members}
        ranked = ranking({number: report.fitness for number, report in reports.items()})
        for number in ranked:
            member, fitness = reports[number].member, reports[number].fitness
            genes = (_short(member.genes[name], style) for name, (_, style) in shown.items())
            shape = _network(member.first_spec)
            table.add_row(str(number), " " + _fitness(fitness), *genes, " " + shape)
        number, steps, seconds = event.progress.generation, event.progress.steps, event.progress.seconds
        self._say(f"\ngeneration {number}: {steps:,} steps, {seconds:.1f} s, {steps / seconds:,.0f} steps/s")
        self._console.print(table)
        for line in team_lines(reports[ranked[0]].group_returns, {}):
            self._say(f"the best {line}")
        if event.gate:
            self._say(f"stage {event.progress.stage}: {_gate(event.gate, self._config)}")

    def on_stage(self, event: events.StageChange) -> None:
        self._console.print(f"{_MOVES[event.verdict]} {stage_title(self._course, event.stage)}", style="bold")

    def on_selection(self, event: events.Selection) -> None:
        if event.dropped:
            self._console.print(f"dropped: {', '.join(str(member.number) for member in event.dropped)}", style="dim")
        for birth in event.births:
            changes = ", ".join(dict.fromkeys(map(_change, birth.mutations))) or "unchanged"
            self._console.print(f"{birth.member} becomes a child of {birth.parent}: {changes}", style="dim")

    def on_finish(self, event: events.Finish) -> None:
        self.close()
        score = f"{_fitness(event.score)} over {event.score.episodes} fresh greedy episodes"
        self._say("")
        if notice := _ending_notice(event, self._config):
            self._say(notice)
        measure = f" in info[{key!r}]" if (key := self._config.fitness.info_key) else ""
        self._say(f"member {event.winner.number} wins and scores {score}{measure}")
        against = f"against {short_name(self._config.agents.yardstick or RANDOM)}, " * self._config.agents.competes
        for line in team_lines(event.played.group_returns, event.played.outcomes):
            self._say(against + line)
        if self._course:
            self._say(f"on {stage_title(self._course, event.progress.stage)}")
        if warning := shortfall(self._course, event.progress.stage):
            self._console.print(warning, style="bold yellow")
        if event.played.capped:
            self._say(f"{event.played.capped} of them were cut off unfinished; see fitness.max_episode_steps")
        self._say(f"{event.progress.steps:,} steps in {event.progress.seconds:.1f} s")
        self._say(f"plot:   {self._folder / run_folder.FITNESS_PLOT}")
        self._say(f"config: {self._folder / run_folder.WINNER_CONFIG}")
        self._say(f"replay: {self._folder / run_folder.WINNER_REPLAY}")
        self._say(f"policy: evopuffer.load_policy({str(self._folder)!r})")

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def _say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)


def _ending_notice(event: events.Finish, config: Config) -> str:
    target = config.train.target_fitness
    if event.ending == "target":
        return f"the target of {target:g} is confirmed on fresh episodes"
    notices = [f"the limit of {config.train.max_seconds:g} s has passed"] if event.ending == "time" else []
    return "; ".join(notices + ([] if target is None else [f"the target of {target:g} was not confirmed"]))


def _gate(reading: Reading, config: Config) -> str:
    curriculum = config.curriculum
    if not reading.episodes:
        return "waiting for every env to end another episode"
    text = f"{curriculum.gate} {'rate ' * bool(curriculum.info_key)}{reading.mean:.3g}"
    if reading.threshold is not None:
        bound = f", lower bound {reading.lower_bound:.3g}" if math.isfinite(reading.lower_bound) else ""
        text += f"{bound}, threshold {reading.threshold:g}"
    streaks = {"passed": reading.passes, "collapsed": reading.failures}
    return text + "".join(f"; {name} {count} of {curriculum.patience}" for name, count in streaks.items() if count)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _resume_notice(progress: RunProgress) -> str:
    if progress.steps == 0:
        return "the run has no checkpoint yet; restarting it from its saved config"
    more = progress.unfinished and f", and {_counted(progress.unfinished.done, 'rollout')} of the next"
    return f"resuming from generation {progress.generation}{more or ''}"


def _fitness(fitness: Fitness) -> str:
    if not fitness.known:
        return "diverged"
    size = abs(fitness.mean)
    style = ".1e" if size >= 1e6 else ".0f" if size >= 1000 else ".1f" if size >= 10 else ".2f"
    error = f" ±{_short(fitness.standard_error, style)}" if math.isfinite(fitness.standard_error) else ""
    return _short(fitness.mean, style) + error


def _short(value: float, style: str) -> str:
    return format(value, style).replace("e-0", "e-").replace("e+0", "e") if value else "0"


def _network(spec: NetworkSpec) -> str:
    """Channels, then the latent layer, the LSTM and the hidden layers."""
    parts = []
    if trunk := spec.trunk:
        parts += [f"c{_shape(tuple(conv.channels for conv in trunk.convs[0]))}"] if trunk.convs else []
        parts += [str(trunk.latent)] * bool(trunk.latent) + [f"L{trunk.lstm}"] * bool(trunk.lstm)
    return " ".join([*parts, _shape(spec.actor), *["relu"] * (spec.activation == "relu")]).strip()


def _shape(widths: tuple[int, ...]) -> str:
    """64-64-64-96 as 64x3-96, to fit 80 columns."""
    runs = [(width, len(list(same))) for width, same in groupby(widths)]
    return "-".join(f"{width}x{count}" if count > 2 else "-".join([str(width)] * count) for width, count in runs)


def _change(mutation: dict[str, Any]) -> str:
    if mutation["kind"] != "hyperparameter":
        return str(mutation["operation"]).replace("_", " ")
    if mutation["from"] is None:
        return f"{_GENES[mutation['gene']][0]} set"
    return f"{_GENES[mutation['gene']][0]} {'up' if mutation['to'] > mutation['from'] else 'down'}"
