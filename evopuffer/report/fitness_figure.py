"""The plot of the population's fitness, with its children, its validation scores and the curriculum's progress."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evopuffer.report.axes import STEPS_LABEL, new_figure, style_axes
from evopuffer.report.formatting import island_changes, measure_name
from evopuffer.report.ranges_figure import MOST_UNDER_FITNESS, draw_range
from evopuffer.report.record import RunRecord, best_of
from evopuffer.report.winner_history import is_restart
from evopuffer.storage.logs import Row
from evopuffer.text import format_number

# Each digit of a stage's label takes this fraction of the plot's width.
_DIGIT_WIDTH = 0.012
_MOST_NAMED = 10
_MOST_DOTS = 1000
_MOST_BIRTHS = 300
_BIRTH_MARKERS = {
    "new genes": "o",
    "new shape": "s",
    "new recipe": "D",
    "new env genes": "^",
    "restart": "v",
    "copy": "x",
}
# A generation is left off the plot if it lies this many times the range of all others away from them.
_WILD_DISTANCE, _FEWEST_TO_CLIP = 5, 6


def fitness_figure(run: RunRecord) -> Figure:
    """Plot every member's fitness. Lines break between stages, since fitness is not comparable across them."""
    gated = [row for row in run.generations if row["gate"]]
    ranges = list(run.config.curriculum.ranges) * (len(run.config.curriculum.ranges) <= MOST_UNDER_FITNESS)
    below = len(ranges) + bool(gated)
    figure = new_figure(f"{run.title}: {measure_name(run.config)} of the population", 4.8 + 1.4 * below)
    panels = list(figure.subplots(1 + below, sharex=True, squeeze=False, height_ratios=[3] + [1] * below).flat)
    axes = panels[0]
    _draw_members(axes, run)
    _draw_births(axes, run)
    _draw_best_and_median(axes, [row for row in run.metrics if row["fitness"] is not None], run.config.fitness.minimize)
    _draw_validation(axes, run)
    if (summary := run.summary) and summary["score"] is not None and not run.config.agents.is_rated:
        mode = "greedy" if summary["deterministic"] else "sampled"
        env = ", on the evaluation env" * (run.config.env.for_evaluation() != run.config.env)
        label = f"winner ({summary['winner']}), {mode}{env}: {format_number(summary['score'])}"
        axes.plot(summary["steps"], summary["score"], "*", color="gold", mec="black", markersize=15, label=label)
    axes.set(ylabel=run.fitness_label)
    _limit_to_usual_values(axes, run)
    if gated:
        _draw_gate(panels[1], gated)
        _mark_stages(panels, gated)
    for panel, name in zip(panels[1:], ranges, strict=False):
        draw_range(panel, run, name)
    panels[-1].set(xlabel=STEPS_LABEL)
    for panel in panels:
        style_axes(panel, grid=not gated)
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    return figure


def _draw_members(axes: Axes, run: RunRecord) -> None:
    """A child's line branches from its parent's. If any island has several members, a line has its island's colour."""
    first = [row for row in run.metrics if row["generation"] == 1]
    by_island = len({row["island"] for row in first}) < len(first)
    lines: dict[int, list[tuple[float, float | None]]] = defaultdict(list)
    restarts = {(birth["member"], birth["generation"]) for birth in run.births if is_restart(birth)}
    for history in run.member_histories():
        # New weights owe nothing to the parent, and a line from it would look like a collapse.
        if len(history) > 1 and (history[1]["member"], history[1]["generation"]) in restarts:
            del history[0]
        for _, group in groupby(history, lambda row: row["stage"]):
            rows = list(group)
            for earlier, row in zip([rows[0], *rows], rows, strict=False):
                line = lines[row["island"] if by_island else history[-1]["member"]]
                start = [(earlier["steps"], earlier["fitness"])]
                if not line or line[-1] != start[0] or earlier is row:
                    line += [(np.nan, None), *start]
                line.append((row["steps"], row["fitness"]))
    names = _island_names(run) if by_island else {number: f"member {number}" for number in lines}
    named = len(lines) <= _MOST_NAMED
    has_dots = len(run.metrics) <= _MOST_DOTS
    for index, (number, line) in enumerate(sorted(lines.items())):
        color, label = (f"C{index}", names[number]) if named else ("tab:blue", "_" * bool(index) + "members")
        style: Row = {"alpha": 0.9, "linewidth": 1.1} if named else {"alpha": 0.3, "linewidth": 0.6}
        axes.plot(*np.array(line, float).T, ".-" if has_dots else "-", color=color, markersize=4, label=label, **style)


def _island_names(run: RunRecord) -> dict[int, str]:
    """Name each challenger by what it was the first to try."""
    births = {(birth["member"], birth["generation"]): birth for birth in run.births}
    names: dict[int, str] = {}
    for row in run.metrics:
        if row["island"] not in names:
            birth = births.get((row["member"], row["generation"]))
            change = birth and (island_changes(birth["mutations"]) or _birth_kind(birth))
            names[row["island"]] = textwrap.fill(f"island {row['island']}" + f": {change}" * bool(change), 30)
    return names


def _limit_to_usual_values(axes: Axes, run: RunRecord) -> None:
    """Leave the worst generation off the plot, if it is so far from all others that it would flatten them."""
    sign = run.config.fitness.sign
    known = [row for row in run.metrics if row["fitness"] is not None]
    if len({row["generation"] for row in known}) < _FEWEST_TO_CLIP:
        return
    worst = min(known, key=lambda row: sign * row["fitness"])
    others = [sign * row["fitness"] for row in known if row["generation"] != worst["generation"]]
    low, span, score = min(others), np.ptp(others), (run.summary or {}).get("score")
    if 0 < _WILD_DISTANCE * span < low - sign * worst["fitness"]:
        top = max(low + span, -math.inf if score is None else sign * score)
        axes.set_ylim(*sorted(sign * np.array([low - span / 2, top + span / 10])))


def _draw_births(axes: Axes, run: RunRecord) -> None:
    """Mark each child's first generation, by the largest change from its parent."""
    if len(run.births) > _MOST_BIRTHS:
        return
    kinds = {(birth["member"], birth["generation"]): _birth_kind(birth) for birth in run.births}
    style: Row = {"mfc": "none", "mec": "dimgray", "mew": 0.8, "markersize": 7 if len(kinds) <= 50 else 3}
    for kind, marker in _BIRTH_MARKERS.items():
        rows = [row for row in run.metrics if kinds.get((row["member"], row["generation"])) == kind]
        if rows:
            points = np.array([(row["steps"], row["fitness"]) for row in rows], float)
            axes.plot(*points.T, marker, label=f"child: {kind}", **style)


def _birth_kind(birth: Row) -> str:
    if is_restart(birth):
        return "restart"
    kinds = {mutation["kind"] for mutation in birth["mutations"]}
    if kinds & {"recipe", "env"}:
        return "new recipe" if "recipe" in kinds else "new env genes"
    return "new shape" if "architecture" in kinds else "new genes" if "hyperparameter" in kinds else "copy"


def _draw_best_and_median(axes: Axes, metrics: list[Row], minimizes: bool) -> None:
    points: list[tuple[float, float, float]] = []
    for _, in_stage in groupby(metrics, lambda row: row["stage"]):
        for steps, rows in groupby(in_stage, lambda row: row["steps"]):
            fitness = [row["fitness"] for row in rows]
            points.append((steps, best_of(fitness, minimizes), float(np.median(fitness))))
        points.append((np.nan,) * 3)
    steps, best, median = np.reshape(points[:-1], (-1, 3)).T
    is_crowded = len(metrics) > _MOST_DOTS
    style: Row = {"linewidth": 1.2, "zorder": 3} if is_crowded else {"linewidth": 5, "alpha": 0.15, "zorder": 1}
    axes.plot(steps, best, color="black", label="best", **style)
    axes.plot(steps, median, color="darkorange" if is_crowded else "black", linewidth=1, linestyle="--", label="median")


def _draw_validation(axes: Axes, run: RunRecord) -> None:
    rows = [row for row in run.generations if row["validation"]]
    for count, (_, in_stage) in enumerate(groupby(rows, lambda row: row["stage"])):
        points = [(row["steps"], row["validation"]["mean"], row["validation"]["standard_error"]) for row in in_stage]
        steps, means, errors = np.array(points, float).T
        label = "_" * bool(count) + "validation"
        axes.plot(steps, means, "s-", color="purple", markersize=3, linewidth=1.5, label=label)
        axes.fill_between(steps, means - errors, means + errors, color="purple", alpha=0.15, linewidth=0)


def _draw_gate(axes: Axes, generations: Sequence[Row]) -> None:
    for count, (start, rows) in enumerate(_stage_spans(generations)):
        steps = [row["steps"] for row in rows]
        label_prefix = "" if count == 0 else "_"
        means, bounds = (np.array([row["gate"][key] for row in rows], float) for key in ("mean", "lower_bound"))
        axes.plot(steps, means, ".-", color="dimgray", linewidth=0.8, markersize=3, label=f"{label_prefix}gate's mean")
        axes.plot(steps, bounds, "^", color="teal", markersize=3, label=f"{label_prefix}its lower bound")
        if (threshold := rows[0]["gate"]["threshold"]) is not None:
            axes.hlines(threshold, start, steps[-1], color="crimson", linewidth=1, label=f"{label_prefix}threshold")
    if stuck := [(row["steps"], row["gate"]["mean"]) for row in generations if row["gate"]["is_stuck"]]:
        axes.plot(*np.array(stuck, float).T, "x", color="darkorange", markersize=5, label="stuck")
    axes.set(ylabel="gate: success" if generations[-1]["gate"]["reads_success"] else "gate")


def _mark_stages(panels: Sequence[Axes], generations: Sequence[Row]) -> None:
    """Shade every other span of generations on one stage, and label each with its stage where there is room."""
    last_label = -np.inf
    width = generations[-1]["steps"]
    for count, (start, rows) in enumerate(_stage_spans(generations)):
        end = rows[-1]["steps"]
        label = str(rows[0]["stage"])
        for panel in panels if count % 2 else ():
            panel.axvspan(start, end, color="black", alpha=0.06, linewidth=0)
        if (middle := (start + end) / 2) - last_label > _DIGIT_WIDTH * (len(label) + 0.2) * width:
            place = panels[-1].get_xaxis_transform()
            panels[-1].text(middle, 1.02, label, transform=place, ha="center", va="bottom", fontsize="small")
            last_label = middle
    panels[-1].text(1.01, 1.02, "stage", transform=panels[-1].transAxes, va="bottom", fontsize="small")


def _stage_spans(generations: Sequence[Row]) -> Iterator[tuple[int, list[Row]]]:
    """Yield each unbroken span on one curriculum stage: its first step, and its rows of generations.jsonl."""
    start = 0
    for _, group in groupby(generations, lambda row: row["stage"]):
        rows = list(group)
        yield start, rows
        start = rows[-1]["steps"]
