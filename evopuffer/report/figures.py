"""The plots of a run: fitness, family tree, genes and their effects, training metrics, and a comparison of runs.

They are bare matplotlib Figures, which need no display and leave the user's pyplot state alone.
"""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from evopuffer.config.ppo import HYPERPARAMETERS
from evopuffer.pbt.plan import recipe_changes
from evopuffer.pbt.recipes import describe
from evopuffer.report.effects import GeneEffect
from evopuffer.report.formatting import measure_name
from evopuffer.report.record import RunRecord, best_of, grouped
from evopuffer.report.winner_history import is_restart
from evopuffer.storage.logs import Row
from evopuffer.text import escape_controls, format_number

_STEPS_LABEL = "env steps, summed over the population"
_WINNER_COLOR = "#d1495b"

# Each digit of a stage's label takes this fraction of the plot's width.
_DIGIT_WIDTH = 0.012
_MOST_NAMED = 10
_MOST_DOTS = 1000
_MOST_BIRTHS = 300
_BIRTH_MARKERS = {"new genes": "o", "new shape": "s", "new recipe": "D", "restart": "v", "copy": "x"}
_PANELS_ACROSS = 3
# A generation is left off the plot if it lies this many times the range of all others away from them.
_WILD_DISTANCE, _FEWEST_TO_CLIP = 5, 6
_TRAINING_METRICS = {
    "episode_length": "episode length",
    "explained_variance": "explained variance",
    "entropy": "entropy",
    "action_std": "action noise (standard deviation)",
    "approx_kl": "KL of an update",
    "clip_fraction": "clip fraction",
    "policy_loss": "policy loss",
    "value_loss": "value loss",
    "gradient_norm": "gradient norm",
}
Axis = Literal["steps", "seconds"]


def fitness_figure(run: RunRecord) -> Figure:
    """Plot every member's fitness. Lines break between stages, since fitness is not comparable across them."""
    gated = [row for row in run.generations if row["gate"]]
    figure = _new_figure(f"{run.title}: {measure_name(run.config)} of the population", 6.2 if gated else 4.8)
    panels = figure.subplots(2, sharex=True, height_ratios=[3, 1]) if gated else [figure.subplots()]
    axes = panels[0]
    _draw_members(axes, run)
    _draw_births(axes, run)
    _draw_best_and_median(axes, [row for row in run.metrics if row["fitness"] is not None], run.config.fitness.minimize)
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
    panels[-1].set(xlabel=_STEPS_LABEL)
    for panel in panels:
        _style_axes(panel, grid=not gated)
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    return figure


def family_figure(run: RunRecord) -> Figure:
    """Plot a row for each member number, coloured by the initial member from which its holder descends."""
    size = run.generations[0]["members"]
    figure = _new_figure(f"{run.title}: family tree", min(2.5 + 0.25 * size, 8))
    axes = figure.subplots()
    roots = dict[tuple[int, int], int]()
    bars = []
    links = []
    for history in run.member_histories():
        points = [(row["generation"], row["member"]) for row in history]
        is_child = points[0] in roots
        root = roots[points[0]] if is_child else points[0][1]
        roots |= dict.fromkeys(points, root)
        (first, member), (last, _) = points[is_child], points[-1]
        bars.append(([(first - 0.4, member), (last + 0.4, member)], root))
        links += [[(first - 0.8, points[0][1]), (first - 0.4, member)]] * is_child
    colours = [f"C{root % 10}" for _, root in bars]
    axes.add_collection(
        LineCollection([bar for bar, _ in bars], colors=colours, linewidths=min(250 / size, 7), alpha=0.7)
    )
    axes.add_collection(
        LineCollection(links, colors="black", linewidths=0.7, alpha=min(max(30 / (len(links) + 1), 0.05), 0.7))
    )
    line = [(row["generation"] + offset, row["member"]) for row in run.best_lineage() for offset in (-0.4, 0.2)]
    axes.plot(*np.transpose(line), color="black", linewidth=1.8 if len(line) < 200 else 1, label=run.best_label)
    axes.set(xlabel="generation", ylabel="member", xlim=(0.3, len(run.generations) + 0.7), ylim=(size - 0.4, -0.6))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    legend_handles = [
        Line2D([], [], color="C0", linewidth=6, alpha=0.7, label="a member, coloured by its first ancestor")
    ]
    legend_handles.append(Line2D([], [], color="black", linewidth=0.7, label="parent to child"))
    figure.legend(
        handles=[*legend_handles, *axes.lines], loc="outside lower center", ncols=3, frameon=False, fontsize="small"
    )
    return figure


def genes_figure(run: RunRecord) -> Figure | None:
    seen = {name for row in run.metrics for name in row["genes"]}
    if not (names := [name for name in HYPERPARAMETERS if name in seen]):
        return None
    figure, panels = _panels(f"{run.title}: genes", names)
    for name, axes in zip(names, panels, strict=True):
        _draw_member_values(axes, run, partial(_logged, ("genes", name)))
    return _with_steps_and_legend(figure)


def effects_figure(run: RunRecord, effects: Sequence[GeneEffect]) -> Figure | None:
    """Plot each trial's advantage against each gene. With evidence, add the curve and the range that worked."""
    if not effects:
        return None
    titles = [
        effect.name + (": no evidence" if not effect.is_significant else "?" * bool(effect.rivals))
        for effect in effects
    ]
    figure, panels = _panels(f"{run.title}: what each gene did", titles, shares_y=True)
    for effect, axes in zip(effects, panels, strict=True):
        # The axis shows 1 - x on a log scale, which spreads out the discounts near 1.
        position = (lambda value: 1 - np.array(value)) if effect.scale == "1-x" else np.array
        sign, order = run.config.fitness.sign, np.argsort(effect.values)
        axes.plot(position(effect.values), sign * effect.advantages, "o", markersize=4, alpha=0.6, label="a member")
        if effect.is_significant:
            axes.plot(position(effect.values[order]), sign * effect.fitted[order], color=_WINNER_COLOR, label="fit")
            axes.axvspan(*position(effect.range_that_worked), color="tab:green", alpha=0.15, label="range that worked")
        axes.set_xscale("linear" if effect.scale == "linear" else "log")
        ticks = np.unique(np.quantile(effect.values, [0, 1]))
        axes.set_xticks(position(ticks), [format_number(tick, 5 if effect.scale == "1-x" else 2) for tick in ticks])
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_inverted(effect.scale == "1-x")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel(f"{measure_name(run.config)} against the other members", fontsize="medium")
    handles = panels[0].get_legend_handles_labels()[0]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    return figure


def training_figure(run: RunRecord) -> Figure | None:
    return _metrics_figure(run, "training", {(name,): title for name, title in _TRAINING_METRICS.items()})


def info_figure(run: RunRecord) -> Figure | None:
    keys = dict.fromkeys(key for row in run.metrics for key in row["info"])
    return _metrics_figure(run, "your metrics", {("info", key): escape_controls(key)[:34] for key in keys})


def size_figure(run: RunRecord) -> Figure:
    figure = _new_figure(f"{run.title}: network size", 4)
    axes = figure.subplots()
    _draw_member_values(axes, run, lambda row: row["parameters"])
    axes.set(xlabel=_STEPS_LABEL, ylabel="weights")
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    return figure


def comparison_figure(runs: Sequence[RunRecord], by: Axis) -> Figure:
    """Plot the best fitness of several runs. Runs that differ only in their seed make one band."""
    groups = grouped(runs)
    has_stages = any(row["stage"] for run in runs for row in run.generations)
    title = runs[0].title + ": " if len({run.title for run in runs}) == 1 else ""
    height = 4.8 + 1.4 * has_stages + 0.2 * len(groups)
    figure = _new_figure(f"{title}best {measure_name(runs[0].config)}, as the median and range over seeds", height)
    panels = figure.subplots(2, sharex=True, height_ratios=[3, 1]) if has_stages else [figure.subplots()]
    for index, (label, group) in enumerate(groups.items()):
        for panel, curves in zip(panels, (map(_best_fitness, group), map(_stages, group)), strict=False):
            times = [[row[by] for row in run.generations] for run in group]
            grid = np.unique(np.concatenate(times))
            # Start where every run has data. A run that has ended keeps its last value, or the median would jump.
            grid = grid[grid >= max(run_times[0] for run_times in times)]
            values = np.array([np.interp(grid, *series) for series in zip(times, curves, strict=True)])
            panel.plot(grid, np.median(values, axis=0), ".-" if len(grid) < 3 else "-", color=f"C{index}", label=label)
            panel.fill_between(grid, values.min(axis=0), values.max(axis=0), color=f"C{index}", alpha=0.2, linewidth=0)
    for panel, label in zip(panels, (runs[0].fitness_label, "stage"), strict=False):
        panel.set(ylabel=label)
        _style_axes(panel)
    panels[-1].set(xlabel=_STEPS_LABEL if by == "steps" else "seconds")
    legend = figure.legend(panels[0].lines, groups, loc="outside lower center", frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _new_figure(title: str, height: float) -> Figure:
    figure = Figure(figsize=(9, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure


def _panels(title: str, titles: Sequence[str], shares_y: bool = False) -> tuple[Figure, list[Axes]]:
    columns = min(len(titles), _PANELS_ACROSS)
    rows = math.ceil(len(titles) / columns)
    figure, panels = _new_figure(title, 1.4 + 2 * rows), list[Axes]()
    figure.set_layout_engine("constrained", h_pad=0.08)
    for position, panel_title in enumerate(titles, 1):
        panels.append(figure.add_subplot(rows, columns, position, sharey=panels[0] if shares_y and panels else None))
        panels[-1].set_title(panel_title, fontsize="medium", parse_math=False)
    return figure, panels


def _with_steps_and_legend(figure: Figure) -> Figure:
    for axes in figure.axes:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    figure.supxlabel(_STEPS_LABEL, fontsize="medium")
    figure.legend(handles=figure.axes[-1].lines, loc="outside right center", frameon=False, fontsize="small")
    return figure


def _logged(path: Sequence[str], row: Row) -> Any:
    """Return a field of a metrics row, or None if it has none."""
    return row.get(path[0]) if len(path) == 1 else row.get(path[0], {}).get(path[1])


def _metrics_figure(run: RunRecord, title: str, titles: Mapping[tuple[str, ...], str]) -> Figure | None:
    """Plot a panel for each of these fields of the metrics that has a value."""
    if not (paths := [path for path in titles if any(_logged(path, row) is not None for row in run.metrics)]):
        return None
    figure, panels = _panels(f"{run.title}: {title}", [titles[path] for path in paths])
    members = [row for history in run.member_histories() for row in (*history, {})]
    lines: list[tuple[list[Row], Row]] = [
        (members, {"color": "tab:blue", "linewidth": 0.7, "alpha": 0.4, "label": "members"}),
        (run.best_lineage(), {"color": _WINNER_COLOR, "label": run.best_label.replace(" and", "\nand")}),
    ]
    for path, axes in zip(paths, panels, strict=True):
        for rows, style in lines:
            points = np.array([(row.get("steps"), _logged(path, row)) for row in rows], float)
            axes.plot(*points.T, ".-" if len(run.generations) < 5 else "-", **style)
        if path == ("explained_variance",):
            # An untrained critic's can be far below 0, which would flatten the rest.
            axes.set_ylim(max(axes.get_ylim()[0], -0.5), 1.05)
        _style_axes(axes)
    return _with_steps_and_legend(figure)


def _style_axes(axes: Axes, grid: bool = True) -> None:
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    # Ticks are round numbers, so more digits appear only where neighbouring ticks need them.
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: format_number(float(f"{value:.9g}"), 10)))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25, axis="both" if grid else "y")
    axes.spines[["top", "right"]].set_visible(False)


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
            change = birth and (describe(recipe_changes(birth["mutations"])) or _birth_kind(birth))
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
    if "recipe" in kinds:
        return "new recipe"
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


def _draw_gate(axes: Axes, generations: Sequence[Row]) -> None:
    for count, (start, rows) in enumerate(_stage_spans(generations)):
        steps = [row["steps"] for row in rows]
        label_prefix = "" if count == 0 else "_"
        means, bounds = (np.array([row["gate"][key] for row in rows], float) for key in ("mean", "lower_bound"))
        axes.plot(steps, means, ".-", color="dimgray", linewidth=0.8, markersize=3, label=f"{label_prefix}gate's mean")
        axes.plot(steps, bounds, "^", color="teal", markersize=3, label=f"{label_prefix}its lower bound")
        if (threshold := rows[0]["gate"]["threshold"]) is not None:
            axes.hlines(threshold, start, steps[-1], color="crimson", linewidth=1, label=f"{label_prefix}threshold")
    axes.set(ylabel="gate")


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


def _draw_member_values(axes: Axes, run: RunRecord, value_of: Callable[[Row], float | None]) -> None:
    """Draw one value for every member as a step plot. It holds through a generation, which ends at the row's steps."""
    starts = [0, *(row["steps"] for row in run.generations)]

    def stairs(rows: list[Row]) -> list[tuple[float, float | None]]:
        points = [(steps, value_of(row)) for row in rows for steps in (starts[row["generation"] - 1], row["steps"])]
        return [
            point for i, point in enumerate(points) if i in (0, len(points) - 1) or points[i - 1][1] != points[i + 1][1]
        ]

    histories = run.member_histories()
    all_points = np.array([point for history in histories for point in (*stairs(history), (np.nan, None))], float)
    axes.plot(*all_points.T, color="tab:blue", linewidth=1 if len(histories) < 100 else 0.4, alpha=0.4, label="members")
    label = run.best_label.replace(" and", "\nand")
    axes.plot(*np.array(stairs(run.best_lineage()), float).T, color=_WINNER_COLOR, linewidth=2, label=label)
    low, high = np.nanmin(all_points[:, 1]), np.nanmax(all_points[:, 1])
    if low > 0 and high > 20 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    _style_axes(axes)


def _best_fitness(run: RunRecord) -> np.ndarray:
    best = np.full(len(run.generations), np.nan)
    for generation, rows in groupby(run.metrics, lambda row: row["generation"]):
        best[generation - 1] = best_of((row["fitness"] for row in rows), run.config.fitness.minimize)
    return best


def _stages(run: RunRecord) -> np.ndarray:
    return np.array([row["stage"] for row in run.generations])
