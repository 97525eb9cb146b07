"""A run in the terminal: its start and its end, and for a pipe or a notebook, plain lines after each generation.

Everything goes through `Text` or with markup off, so that an env's or folder's name stays text.
"""

import shlex
from pathlib import Path

from rich.console import Console

from evopuffer.checkpoint import run_folder
from evopuffer.checkpoint.progress import Progress as RunProgress
from evopuffer.config.agents import RANDOM
from evopuffer.config.names import short_name
from evopuffer.config.schema import Config
from evopuffer.report.member_table import changes_of, fitness_text, member_table
from evopuffer.report.stages import gate_line, shortfall, stage_title
from evopuffer.report.teams import roster_lines, team_lines
from evopuffer.spaces.roster import Roster
from evopuffer.training import events

_MOVES = {"promote": "up to", "step_limit": "step limit: on to", "demote": "back to"}


class Terminal(events.Observer):
    def __init__(self, console: Console, folder: Path, config: Config) -> None:
        self._console, self._folder, self._config = console, folder, config
        self._course = config.curriculum.course()

    def introduce(self, roster: Roster, start: events.Start, progress: RunProgress, resumed: bool) -> None:
        config, folder = self._config, self._folder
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
        self.open(progress)

    def open(self, progress: RunProgress) -> None:
        if self._course:
            self._say(stage_title(self._course, progress.stage))

    def on_generation(self, event: events.Generation) -> None:
        number, steps, seconds = event.progress.generation, event.progress.steps, event.progress.seconds
        self._say("")
        self._say(f"generation {number}: {steps:,} steps, {seconds:.1f} s, {steps / seconds:,.0f} steps/s")
        reports = events.ranked(event.members)
        self._console.print(member_table(reports, self._config))
        for line in team_lines(reports[0].group_returns, {}):
            self._say(f"the best {line}")
        if event.gate:
            self._say(f"stage {event.progress.stage}: {gate_line(event.gate, self._config.curriculum)}")

    def on_stage(self, event: events.StageChange) -> None:
        self._console.print(plain(f"{_MOVES[event.verdict]} {stage_title(self._course, event.stage)}"), style="bold")

    def on_selection(self, event: events.Selection) -> None:
        if event.dropped:
            self._console.print(f"dropped: {', '.join(str(member.number) for member in event.dropped)}", style="dim")
        for birth in event.births:
            changes = changes_of(birth.mutations)
            self._console.print(f"{birth.member} becomes a child of {birth.parent}: {changes}", style="dim")

    def on_finish(self, event: events.Finish) -> None:
        self.close()
        score = f"{fitness_text(event.score)} over {event.score.episodes} fresh greedy episodes"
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
        self._say(f"more:   evopuffer plot {shlex.quote(str(self._folder))}")
        self._say(f"config: {self._folder / run_folder.WINNER_CONFIG}")
        self._say(f"replay: {self._folder / run_folder.WINNER_REPLAY}")
        self._say(f"policy: evopuffer.load_policy({str(self._folder)!r})")

    def close(self) -> None:
        """Plain lines need no tidying up."""

    def _say(self, line: str) -> None:
        self._console.print(plain(line), soft_wrap=True)


def text_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, force_jupyter=False)


def plain(text: str) -> str:
    """With nothing in it that a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _ending_notice(event: events.Finish, config: Config) -> str:
    target = config.train.target_fitness
    if event.ending == "target":
        return f"the target of {target:g} is confirmed on fresh episodes"
    notices = [f"the limit of {config.train.max_seconds:g} s has passed"] if event.ending == "time" else []
    notices += ["the program has stopped the run"] * (event.ending == "stopped")
    return "; ".join(notices + ([] if target is None else [f"the target of {target:g} was not confirmed"]))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _resume_notice(progress: RunProgress) -> str:
    if progress.steps == 0:
        return "the run has no checkpoint yet; restarting it from its saved config"
    more = progress.unfinished and f", and {_counted(progress.unfinished.done, 'rollout')} of the next"
    return f"resuming from generation {progress.generation}{more or ''}"
