"""Show a run in the terminal.

`Terminal` prints plain lines after each generation, for a pipe or a notebook. `LiveView` redraws one view in place,
within 80 columns by 24 lines. Rich's markup is never applied, so that an env's or folder's name is printed as it is.
"""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from itertools import groupby
from pathlib import Path

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from evopuffer.callbacks import StageChange
from evopuffer.clock import Clock
from evopuffer.config.names import short_name
from evopuffer.config.schema import Config
from evopuffer.config.sections import MOST_STEPS, RANDOM
from evopuffer.envs.episodes import known_means
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP, AgentSpec
from evopuffer.errors import warn
from evopuffer.estimates import format_estimate
from evopuffer.pbt.plan import Birth
from evopuffer.report.constraints import constraint_results, limit_text, verdict_lines
from evopuffer.report.diagnosis import diagnose, reason_for_winner
from evopuffer.report.findings import beginning_line, findings, improvement_line, result_line
from evopuffer.report.formatting import (
    agent_lines,
    changes_of,
    gate_line,
    info_lines,
    measure_name,
    member_table,
    range_lines,
    stage_title,
    team_lines,
    unfinished_curriculum_warning,
    validation_line,
)
from evopuffer.report.record import best_of
from evopuffer.report.run_log import finite
from evopuffer.report.status import StatusLines, polling
from evopuffer.run import events
from evopuffer.storage import run_folder
from evopuffer.storage.logs import read_rows
from evopuffer.storage.state import RunState
from evopuffer.text import counted, escape_controls, format_number, shell_quote

_STAGE_CHANGES = {
    "promote": "up to",
    "plateau": "no more gain: on to",
    "step_limit": "step limit: on to",
    "demote": "back to",
}
_STATUS_DELAY_SECONDS = 2
_REDRAW_SECONDS = 0.5
_CURVE_LINES = 4
_BLOCKS = " ▁▂▃▄▅▆▇█"


class Terminal(events.Observer):
    def __init__(self, console: Console, home: Path, folder: Path, config: Config, clock: Clock) -> None:
        """`folder` is the run folder as the user gave it, relative to the working directory `home`."""
        self._home = home
        self._console, self._folder, self._config, self._clock = console, folder, config, clock
        self._status = StatusLines(clock, self._print, _STATUS_DELAY_SECONDS)
        self._polling = ExitStack()
        self._announced: dict[str, bool] = {}
        self._known_islands = self._known_results = 0
        self._stages = [] if config.curriculum.ranges else config.curriculum.resolved_stages()

    def introduce(self, agent_spec: AgentSpec, start: events.Start, run_state: RunState, resumed: bool) -> None:
        config, folder = self._config, self._folder
        budget = f"{config.train.total_steps:,} steps"
        if config.train.total_steps == MOST_STEPS and config.train.max_seconds:
            budget = f"{config.train.max_seconds:,g} seconds"
        size, islands = len(run_state.numbers), len(run_state.search.blocks)
        population = f"population {size} in {islands} islands" if 1 < islands < size else f"population {size}"
        self._print(f"{short_name(config.env.id)}: {population}, {budget}")
        if size == 1 and agent_spec.has_images and start.device == "cpu":
            self._print("on a CPU one CNN learns sooner than four; --population.size 4 searches")
        if isinstance(config.env.action_scale, float):
            self._print(
                f"actions with loose bounds are explored on a scale of {format_number(config.env.action_scale)}"
            )
        for line in agent_lines(agent_spec):
            self._print(line)
        processes = f" in each of {start.processes} processes" if start.processes > 1 else ""
        cores = f"{counted(start.threads, 'thread')} and {counted(start.workers, 'env worker')}"
        self._print(f"{start.engine} engine on {start.device}, {cores}{processes}")
        self._print(f"why {start.device}: {start.device_reason}")
        self._print(
            f"memory: at most about {start.memory_gb:g} GB{' a process' * (start.processes > 1)}, besides the envs' own"
        )
        for gene, reason in start.ruled_out.items():
            self._console.print(f"the search leaves out {gene}, since {reason}")
        for key, constraint in config.constraints.items():
            self._print(f"limit: {limit_text(key, constraint)}")
        self._print(f"writing to {folder}")
        self._known_islands, self._known_results = run_state.search.islands_made, len(run_state.search.results)
        if resumed:
            self._print(_resume_notice(run_state))
        elif config.imitation.source:
            self._print(f"starting from a clone of {short_name(config.imitation.source)}")
        elif config.train.warm_start:
            self._print(f"warm start from {config.train.warm_start}")
        self.open(run_state)
        self._polling.enter_context(polling(self.poll))

    def open(self, run_state: RunState) -> None:
        if self._stages:
            self._print(stage_title(self._stages, run_state.stage))

    def poll(self) -> None:
        """Another thread calls this twice a second."""
        self._status.poll()

    def on_generation(self, event: events.Generation) -> None:
        self._status.note_output()
        self._announce_truncation(event.run_state)
        self._announce_challenges(event.run_state)
        number, steps, seconds = event.run_state.generation, event.run_state.steps, event.run_state.seconds
        self._print("")
        self._print(f"generation {number}: {steps:,} steps, {seconds:.1f} s, {steps / seconds:,.0f} steps/s")
        reports = events.ranked(event.members)
        self._console.print(member_table(reports, self._config))
        for line in team_lines(reports[0].group_returns, {}):
            self._print(f"the best {line}")
        for line in info_lines(reports[0].info, "the best member's info"):
            self._print(line)
        if event.validation:
            self._print(self._validation_line(event))
        if event.gate:
            self._print(f"stage {event.run_state.stage}: {gate_line(event.gate, self._config.curriculum)}")
        for line in self._curriculum_lines(event):
            self._print(line)

    def on_stage(self, event: StageChange) -> None:
        self._console.print(
            escape_controls(f"{_STAGE_CHANGES[event.reason]} {stage_title(self._stages, event.stage)}"), style="bold"
        )

    def on_births(self, births: Sequence[Birth]) -> None:
        for birth in births:
            event = "changes" if birth.parent == birth.member else f"becomes a child of {birth.parent}"
            self._console.print(escape_controls(f"{birth.member} {event}: {changes_of(birth.mutations)}"), style="dim")

    def on_finish(self, event: events.Finish) -> None:
        self.close()
        episodes = counted(event.score.episodes, f"fresh {'greedy' if event.winner.is_greedy else 'sampled'} episode")
        sign = self._config.fitness.sign
        score = f"{format_estimate(sign * event.score.mean, event.score.standard_error)} over {episodes}"
        self._print("")
        if notice := _ending_notice(event, self._config):
            self._print(notice)
        measure = f" in info[{key!r}]" if (key := self._config.fitness.info_key) else ""
        measure += " on the evaluation env" * (self._config.env.for_evaluation() != self._config.env)
        self._print(f"member {event.winner.member.number} wins and scores {score}{measure}")
        self._console.print(reason_for_winner(event, sign))
        for line in verdict_lines(finite(constraint_results(event.played, self._config)), self._config):
            self._console.print(escape_controls(line), style="bold" if line.startswith("met") else "bold yellow")
        for line in findings(event, self._config):
            self._console.print(escape_controls(line), style="bold" if line.startswith(("needs", "gains")) else "")
        self._console.print(improvement_line(event, self._config))
        for line in info_lines(known_means(event.played.info)):
            self._print(line)
        against = f"against {short_name(self._config.agents.yardstick or RANDOM)}, " * self._config.agents.competes
        for line in team_lines(event.played.group_returns, event.played.outcomes):
            self._print(against + line)
        if self._stages:
            self._print(f"on {stage_title(self._stages, event.run_state.stage)}")
        if lines := range_lines(self._config.curriculum, event.run_state):
            for line in [*lines, f"the worst tenth of the episodes score {format_number(sign * event.worst_tenth)}"]:
                self._print(line)
        if warning := unfinished_curriculum_warning(self._config.curriculum, event.run_state):
            self._console.print(warning, style="bold yellow")
        self._print(f"{event.run_state.steps:,} steps in {event.run_state.seconds:.1f} s")
        self._print(f"plot:   {self._folder / run_folder.FITNESS_PLOT}")
        self._print(f"more:   evopuffer plot {shell_quote(str(self._folder))}")
        self._print(f"config: {self._folder / run_folder.WINNER_CONFIG}")
        self._print(f"replay: {self._folder / run_folder.WINNER_REPLAY}")
        self._print(f"policy: evopuffer.load_policy({str(self._folder)!r})")
        if any(spec.history or spec.is_recurrent for spec in event.winner.member.specs.values()):
            self._print("        it has state, so call its reset() before each episode")
        for sentence in diagnose(event, self._config):
            warn(sentence)

    def close(self) -> None:
        self._polling.close()

    def _curriculum_lines(self, event: events.Generation) -> list[str]:
        if reviews := round(100 * sum(event.reviews)):
            return [f"{reviews}% of the episodes review earlier stages"]
        return range_lines(self._config.curriculum, event.run_state)

    def _validation_line(self, event: events.Generation) -> str:
        assert event.validation is not None
        return validation_line(event.validation, event.run_state.validation.best[0], self._config.fitness.sign)

    def _announce_truncation(self, run_state: RunState) -> None:
        """Say how truncations are treated, once the env has shown that, and again if it changes."""
        for group, statistics in run_state.env_statistics.items():
            is_visible = statistics.truncation.is_visible
            if not (is_visible or statistics.truncation.is_hidden) or self._announced.get(group) == is_visible:
                continue
            self._announced[group] = is_visible
            whose = "" if group == SINGLE_AGENT_GROUP else f" of '{group}'"
            self._print(
                f"the observation{whose} shows a truncation coming, so it counts as the episode's real end"
                if is_visible
                else f"the observation{whose} does not show a truncation coming, so values bootstrap past it"
            )

    def _announce_challenges(self, run_state: RunState) -> None:
        search = run_state.search
        for result in search.results[self._known_results :]:
            self._console.print(escape_controls(result_line(result, run_state, self._config.fitness.sign)))
        for island in search.islands:
            if island.challenge and island.number >= self._known_islands:
                self._console.print(escape_controls(beginning_line(island.number, island.challenge)))
        self._known_islands, self._known_results = search.islands_made, len(search.results)

    def _print(self, line: str) -> None:
        self._console.print(escape_controls(line), soft_wrap=True)


class LiveView(Terminal):
    _live: Live | None = None

    def open(self, run_state: RunState) -> None:
        """Start the live view. A resumed run's fitness curve and mutations are read from its logs."""
        metrics, births = (
            read_rows(self._home / self._folder / name) for name in (run_folder.METRICS, run_folder.LINEAGE)
        )
        self._best_fitness = [
            best_of((row["fitness"] for row in rows), self._config.fitness.minimize)
            for _, rows in groupby(metrics, lambda row: row["generation"])
        ]
        self._births = {row["member"]: (row["generation"], row["parent"], row["mutations"]) for row in births}
        self._stage = run_state.stage
        self._start_steps, self._start_seconds = run_state.steps, run_state.seconds
        self._generation: events.Generation | None = None
        self._validation: list[str] = []
        self._shown_births = self._births
        self._body: RenderableType | None = None
        self._last_draw_time = -math.inf
        self._lock = threading.Lock()
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._live.start()
        self._draw(run_state.steps, run_state.seconds, "")

    def on_progress(self, steps: int, seconds: float) -> None:
        if time.monotonic() - self._last_draw_time >= _REDRAW_SECONDS:
            self._draw(steps, seconds, "")

    def poll(self) -> None:
        """Draw only if the training thread has not drawn lately, since drawing takes the GIL from it."""
        if self._clock.is_running and time.monotonic() - self._last_draw_time >= 2 * _REDRAW_SECONDS:
            self._draw(self._clock.steps, self._clock.seconds, self._clock.phase)

    def on_generation(self, event: events.Generation) -> None:
        self._announce_truncation(event.run_state)
        self._announce_challenges(event.run_state)
        config = self._config.fitness
        known = [config.sign * report.fitness.mean for report in event.members if report.fitness.known]
        with self._lock:
            self._best_fitness.append(best_of(known, config.minimize))
            self._generation = event
            self._validation = [self._validation_line(event)] if event.validation else self._validation
            self._shown_births = dict(self._births)
            self._body = None

    def on_births(self, births: Sequence[Birth]) -> None:
        self._births = self._births | {
            birth.member: (birth.generation, birth.parent, birth.mutations) for birth in births
        }

    def on_stage(self, event: StageChange) -> None:
        self._stage = event.stage
        self._body = None
        super().on_stage(event)

    def close(self) -> None:
        """Stop redrawing, and leave the last view on the screen."""
        super().close()
        if live := self._live:
            self._live = None
            live.stop()
            self._console.print(Group(*self._parts()))

    def _draw(self, steps: int, seconds: float, phase: str) -> None:
        with self._lock:
            if self._live:
                if (body := self._body) is None:
                    lines = self._console.render_lines(Group(*self._parts()), pad=False)
                    body = self._body = SegmentLines(lines, new_lines=True)
                self._live.update(Group(body, _line(phase, "dim"), self._bar(steps, seconds)), refresh=True)
                self._last_draw_time = time.monotonic()

    def _parts(self) -> list[RenderableType]:
        head: list[RenderableType] = [Text()]
        if self._stages:
            head.append(_line(stage_title(self._stages, self._stage), "bold"))
        if not (event := self._generation):
            return head
        if event.gate and event.run_state.stage == self._stage:
            head.append(_line(f"gate: {gate_line(event.gate, self._config.curriculum)}"))
        if event.run_state.stage == self._stage:
            head += map(_line, self._curriculum_lines(event))
        ranked = events.ranked(event.members)
        best = "lowest" if self._config.fitness.minimize else "best"
        head += [
            _line(f"{best} {measure_name(self._config)} in generations 1 to {len(self._best_fitness)}"),
            *_curve(self._best_fitness, self._console.width),
            *map(_line, info_lines(ranked[0].info, "the best member's info")),
            *map(_line, self._validation),
        ]
        # Seven lines are kept for the table's heading and footnote, the count of hidden members, the phase and the bar.
        room = max(self._console.height - len(head) - 7, 2)
        shown = ranked[: room if len(ranked) + len(self._shown_births) <= room else max(2 * room // 3, 1)]
        tail = [_line(f"and {len(ranked) - len(shown)} more", "dim")] * (len(ranked) > len(shown))
        children = [report.member.number for report in shown if report.member.number in self._shown_births]
        for number in children[: room - len(shown)]:
            generation, parent, mutations = self._shown_births[number]
            tail.append(_line(f"{number} from {parent} in generation {generation}: {changes_of(mutations)}", "dim"))
        return [*head, member_table(shown, self._config), *tail]

    def _bar(self, steps: int, seconds: float) -> Table:
        train = self._config.train
        by_steps, by_time = steps / train.total_steps, seconds / (train.max_seconds or math.inf)
        progress = min(max(by_steps, by_time), 1)
        text = f" {progress:4.0%}  {steps:,} of {train.total_steps:,} steps"
        if by_time > by_steps or (train.total_steps == MOST_STEPS and train.max_seconds):
            text = f" {progress:4.0%}  {seconds:,.0f} of {train.max_seconds:,g} s, {steps:,} steps"
        if (spent := seconds - self._start_seconds) > 0 and (rate := (steps - self._start_steps) / spent) > 0:
            left = min((train.total_steps - steps) / rate, (train.max_seconds or math.inf) - seconds, 1e9)
            text += f"  {rate:,.0f}/s  {timedelta(seconds=round(max(left, 0)))} left"
        line = Table.grid()
        line.add_row(ProgressBar(1, progress, max(self._console.width - len(text) - 1, 1)), _line(text))
        return line


def text_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, force_jupyter=False)


def _ending_notice(event: events.Finish, config: Config) -> str:
    target = config.train.target_fitness
    if event.ending == "target":
        return f"the target of {target:g} is confirmed on fresh episodes"
    notices = [f"the limit of {config.train.max_seconds:g} s is reached"] if event.ending == "time" else []
    notices += ["the program has stopped the run"] * (event.ending == "stopped")
    return "; ".join(notices + ([] if target is None else [f"the target of {target:g} was not confirmed"]))


def _resume_notice(run_state: RunState) -> str:
    if run_state.steps == 0:
        return "the run has no checkpoint yet; restarting it from its saved config"
    more = run_state.unfinished and f", and {counted(run_state.unfinished.done, 'rollout')} of the next"
    return f"resuming from generation {run_state.generation}{more or ''}"


def _curve(values: Sequence[float], width: int) -> list[Text]:
    """Draw the values as a bar chart of block characters, labelled with the highest and the lowest."""
    known = [value for value in values if math.isfinite(value)] or [0.0]
    low, high = min(known), max(known)
    columns = max(width - 12, 1)
    columns = min(columns, 3 * len(values))
    sampled = np.nan_to_num(np.take(values, np.linspace(0, len(values) - 0.001, columns).astype(int)), nan=low)
    eighths = 1 + np.round((sampled - low) / (high - low or 1) * (8 * _CURVE_LINES - 1)).astype(int)
    labels = [format_number(high), *[""] * (_CURVE_LINES - 2), format_number(low)]
    return [
        Text.assemble(f"{label:>10} ", ("".join(_BLOCKS[fill] for fill in np.clip(eighths - 8 * level, 0, 8)), "green"))
        for label, level in zip(labels, reversed(range(_CURVE_LINES)), strict=True)
    ]


def _line(text: str, style: str = "") -> Text:
    return Text(escape_controls(text), style, no_wrap=True, overflow="ellipsis")
