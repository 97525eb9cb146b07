"""Short text for an 80-column terminal: members, mutations, curriculum stages, agent groups and game outcomes."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from evopuffer.config.arguments import Unsaved
from evopuffer.config.curriculum import CurriculumConfig, Stage, range_of
from evopuffer.config.names import short_name
from evopuffer.config.ppo import HYPERPARAMETERS
from evopuffer.config.schema import Config
from evopuffer.config.sections import NetworkConfig
from evopuffer.config.values import wrapper_parts
from evopuffer.curriculum.gate import GateResult
from evopuffer.curriculum.ranges import Ranges
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.estimates import format_estimate
from evopuffer.networks.spec import NetworkSpec
from evopuffer.pbt.env_genes import describe_env_genes
from evopuffer.pbt.plan import env_gene_changes, recipe_changes
from evopuffer.pbt.recipes import describe
from evopuffer.run.events import MemberReport
from evopuffer.storage.state import RunState, Validated
from evopuffer.text import format_number

_LONGEST_STAGE_TEXT = 44
_MOST_RANGES = 8
_MOST_NAMED = 4


def measure_name(config: Config) -> str:
    """Return the word for what ranks a run's members."""
    return "rating" if config.agents.is_rated else "cost" if config.fitness.minimize else "fitness"


def member_table(reports: Sequence[MemberReport], config: Config) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0, header_style="bold")
    shown = {
        name: row for name, row in HYPERPARAMETERS.items() if all(name in report.member.genes for report in reports)
    }
    shows_islands = 1 < len({report.island for report in reports}) < len(reports)
    first = "island/#" if shows_islands else "#"
    for heading in (first, measure_name(config), *(row.heading for row in shown.values())):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column(" actor", overflow="fold")
    for report in reports:
        member = report.member
        is_read = {name: name == "gamma" or not member.has_q_critic for name in shown}
        genes = (_short(member.genes[name], row.format) if is_read[name] else "-" for name, row in shown.items())
        name = f"{report.island}/{member.number}" if shows_islands else str(member.number)
        network = _network(member.first_spec) + " Q" * member.has_q_critic
        table.add_row(name, " " + _fitness(report, config.fitness.sign), *genes, " " + network)
    if any(report.capped_episodes for report in reports):
        table.caption, table.caption_justify = "* with episodes that were cut off unfinished", "left"
    return table


def changes_of(mutations: Sequence[dict[str, Any]]) -> str:
    # A new recipe says more than the genes that it sets.
    return island_changes(mutations) or ", ".join(dict.fromkeys(map(_change, mutations))) or "unchanged"


def island_changes(mutations: Sequence[dict[str, Any]]) -> str:
    return describe(recipe_changes(mutations)) or describe_env_genes(env_gene_changes(mutations))


def validation_line(validated: Validated, best: Validated, sign: int) -> str:
    score = format_estimate(sign * validated.mean, validated.standard_error or math.inf, 3)
    beyond = ", beyond the limits" * bool(validated.violation)
    best_score = format_number(sign * best.mean, 3)
    return f"validation: {score}{beyond}; the best is {best_score}, in generation {best.generation}"


def stage_title(stages: Sequence[Stage], number: int) -> str:
    stage = stages[number]
    parts = [short_name(stage.id)] if stage.id else []
    parts += [f"{name} {_shown(value)}" for name, value in _distinctive_values(stages, stage).items()]
    changes = ", ".join(parts + [short_name(wrapper_parts(entry)[0]) for entry in stage.wrappers]) or "the env as it is"
    shown = changes if len(changes) <= _LONGEST_STAGE_TEXT else changes[: _LONGEST_STAGE_TEXT - 3] + "..."
    return f"stage {number} of 0-{len(stages) - 1}: {shown}"


def range_lines(curriculum: CurriculumConfig, state: RunState) -> list[str]:
    """Return a line for each of the first ranges, with the latest scores at its ends."""
    lines, measure = [], "success" if curriculum.threshold is None else "score"
    for name, reached in list(Ranges(curriculum, state.range_ends).report().items())[:_MOST_RANGES]:
        low, high, *scores = ("-" if value is None else format_number(value, 3) for value in reached.values())
        limits = f"{curriculum.ranges[name].min:g} to {curriculum.ranges[name].max:g}"
        lines.append(f"{name}: {low} to {high}, of {limits}; {measure} at the ends {' and '.join(scores)}")
    hidden = len(curriculum.ranges) - len(lines)
    return lines + [f"and {hidden} more ranges"] * bool(hidden)


def unfinished_curriculum_warning(curriculum: CurriculumConfig, state: RunState) -> str | None:
    if state.has_finished(curriculum):
        return None
    if curriculum.ranges:
        return "the ranges did NOT all reach their limits: the score is from as far as they got"
    final = len(curriculum.resolved_stages()) - 1
    return f"the curriculum is NOT finished: the score is from stage {state.stage}, and the final is {final}"


def gate_line(reading: GateResult, curriculum: CurriculumConfig) -> str:
    if not reading.episodes:
        return "waiting for every env to end another episode"
    measure = "success " if reading.reads_success else "rate " * bool(curriculum.info_key)
    text = f"{curriculum.gate} {measure}{format_number(reading.mean, 3)}"
    if reading.threshold is not None:
        bound = f", lower bound {format_number(reading.lower_bound, 3)}" if math.isfinite(reading.lower_bound) else ""
        text += f"{bound}, threshold {format_number(reading.threshold, 6)}"
    text += "; stuck" * reading.is_stuck
    streaks = {"passed": reading.passes, "collapsed": reading.failures}
    return text + "".join(f"; {name} {count} of {curriculum.patience}" for name, count in streaks.items() if count)


def agent_lines(agent_spec: AgentSpec) -> Iterator[str]:
    if agent_spec.is_multi_agent:
        sizes = [f"{group} ({agent_spec.group_mask(group).sum()})" for group in agent_spec.codecs]
        yield f"{agent_spec.size} agents; a network for {'each of ' * (len(sizes) > 1)}{listed(sizes)}"
    if agent_spec.teams:
        pairs = list(zip(agent_spec.agents, agent_spec.teams, strict=True))
        teams = [listed([agent for agent, side in pairs if side == team]) for team in range(agent_spec.team_count)]
        yield f"teams: {listed(teams, ' against ')}"


def team_lines(group_returns: Mapping[str, float], outcomes: Mapping[str, int]) -> Iterator[str]:
    if len(group_returns) > 1:
        yield f"by group: {listed([f'{group} {format_number(mean)}' for group, mean in group_returns.items()])}"
    if outcomes:
        yield ", ".join(f"{name} {count:,}" for name, count in outcomes.items())


def info_lines(means: Mapping[str, float], title: str = "info") -> Iterator[str]:
    if known := [f"{key} {format_number(mean)}" for key, mean in means.items() if math.isfinite(mean)]:
        yield f"{title}: {', '.join(known)}"


def listed(names: Sequence[str], between: str = ", ") -> str:
    if len(names) <= _MOST_NAMED:
        return between.join(names)
    return f"{between.join(names[: _MOST_NAMED - 1])} and {len(names) - _MOST_NAMED + 1} more"


def _fitness(report: MemberReport, sign: int) -> str:
    if not report.fitness.known:
        return "diverged" if report.member.diverged else "unknown"
    estimate = format_estimate(sign * report.fitness.mean, report.fitness.standard_error, 3)
    return estimate + "*" * bool(report.capped_episodes)


def _short(value: float, style: str) -> str:
    return format(value, style).replace("e-0", "e-").replace("e+0", "e") if value else "0"


def _network(spec: NetworkSpec) -> str:
    """Summarize a network: its frames and held steps, or its channels, latent layer and LSTM, and then its layers."""
    parts = []
    parts += [f"F{spec.frame_stack}"] * (spec.frame_stack > 1) + [f"H{spec.action_repeat}"] * (spec.action_repeat > 1)
    if trunk := spec.trunk:
        parts += [f"c{_shape(tuple(conv.channels for conv in trunk.convs[0]))}"] if trunk.convs else []
        parts += [str(trunk.latent)] * bool(trunk.latent) + [f"L{trunk.lstm}"] * bool(trunk.lstm)
    parts += ["your own"] * (not spec.has_actor_mlp)
    return " ".join(
        [*parts, _shape(spec.actor), *[spec.activation] * (spec.activation != NetworkConfig().activation)]
    ).strip()


def _shape(widths: tuple[int, ...]) -> str:
    """Abbreviate widths, such as 64-64-64-96 to 64x3-96."""
    runs = [(width, len(list(same))) for width, same in groupby(widths)]
    return "-".join(f"{width}x{count}" if count > 2 else "-".join([str(width)] * count) for width, count in runs)


def _change(mutation: dict[str, Any]) -> str:
    if mutation["kind"] != "hyperparameter":
        return str(mutation["operation"]).replace("_", " ")
    if mutation["from"] is None:
        return f"{HYPERPARAMETERS[mutation['gene']].heading} set"
    return f"{HYPERPARAMETERS[mutation['gene']].heading} {'up' if mutation['to'] > mutation['from'] else 'down'}"


def _distinctive_values(stages: Sequence[Stage], stage: Stage) -> Mapping[str, object]:
    """Return the stage's values that are not the same on every stage, or all of its values if none differs."""
    values, *all_values = (other.parameters | other.options | other.kwargs for other in (stage, *stages))
    return {
        name: value
        for name, value in values.items()
        if any(repr(other.get(name)) != repr(value) for other in all_values)
    } or values


def _shown(value: object) -> str:
    return " to ".join(json.dumps(_plain(end)) for end in range_of(value) or [value])


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return value.name if isinstance(value, Unsaved) else str(value) if isinstance(value, Path) else value
