"""The plots of a run's family tree, genes and their effects, and training metrics, and a comparison of runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from evopuffer.config.ppo import HYPERPARAMETERS
from evopuffer.report.axes import STEPS_LABEL, new_figure, style_axes
from evopuffer.report.effects import GeneEffect
from evopuffer.report.formatting import measure_name
from evopuffer.report.record import RunRecord, best_of, grouped
from evopuffer.storage.logs import Row
from evopuffer.text import escape_controls, format_number

_WINNER_COLOR = "#d1495b"

_PANELS_ACROSS = 3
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


def family_figure(run: RunRecord) -> Figure:
    """Plot a row for each member number, coloured by the initial member from which its holder descends."""
    size = run.generations[0]["members"]
    figure = new_figure(f"{run.title}: family tree", min(2.5 + 0.25 * size, 8))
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
    """Plot the genes, the env genes that are numbers, and the constraints' multipliers."""
    seen = {name for row in run.metrics for name in row["genes"]}
    titles = {("genes", name): name for name in HYPERPARAMETERS if name in seen}
    for field, title in {"env_genes": "env: ", "multipliers": "multiplier of "}.items():
        values = [pair for row in run.metrics for pair in row[field].items()]
        words = {name for name, value in values if isinstance(value, str)}
        titles |= {(field, name): escape_controls(title + name)[:34] for name, _ in values if name not in words}
    if not titles:
        return None
    figure, panels = _panels(f"{run.title}: genes", list(titles.values()))
    for path, axes in zip(titles, panels, strict=True):
        _draw_member_values(axes, run, partial(_logged, path))
    return _with_steps_and_legend(figure)


def effects_figure(run: RunRecord, effects: Sequence[GeneEffect]) -> Figure | None:
    """Plot each lifetime's advantage against each gene. With evidence, add the curve and the range that worked."""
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
    figure = new_figure(f"{run.title}: network size", 4)
    axes = figure.subplots()
    _draw_member_values(axes, run, lambda row: row["parameters"])
    axes.set(xlabel=STEPS_LABEL, ylabel="weights")
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    return figure


def comparison_figure(runs: Sequence[RunRecord], by: Axis) -> Figure:
    """Plot the best fitness of several runs. Runs that differ only in their seed make one band."""
    groups = grouped(runs)
    has_stages = any(row["stage"] for run in runs for row in run.generations)
    title = runs[0].title + ": " if len({run.title for run in runs}) == 1 else ""
    height = 4.8 + 1.4 * has_stages + 0.2 * len(groups)
    figure = new_figure(f"{title}best {measure_name(runs[0].config)}, as the median and range over seeds", height)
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
        style_axes(panel)
    panels[-1].set(xlabel=STEPS_LABEL if by == "steps" else "seconds")
    legend = figure.legend(panels[0].lines, groups, loc="outside lower center", frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _panels(title: str, titles: Sequence[str], shares_y: bool = False) -> tuple[Figure, list[Axes]]:
    columns = min(len(titles), _PANELS_ACROSS)
    rows = math.ceil(len(titles) / columns)
    figure, panels = new_figure(title, 1.4 + 2 * rows), list[Axes]()
    figure.set_layout_engine("constrained", h_pad=0.08)
    for position, panel_title in enumerate(titles, 1):
        panels.append(figure.add_subplot(rows, columns, position, sharey=panels[0] if shares_y and panels else None))
        panels[-1].set_title(panel_title, fontsize="medium", parse_math=False)
    return figure, panels


def _with_steps_and_legend(figure: Figure) -> Figure:
    for axes in figure.axes:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    figure.supxlabel(STEPS_LABEL, fontsize="medium")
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
        if path[0] == "info" and (constraint := run.config.constraints.get(path[1])):
            axes.axhline(constraint.limit, color="black", linestyle="--", linewidth=1)
            if constraint.limit > 0 and axes.get_ylim()[1] > 10 * constraint.limit:
                # An untrained policy's cost would flatten all that happens near the limit.
                axes.set_yscale("symlog", linthresh=constraint.limit)
                axes.set_ylim(bottom=min(axes.dataLim.y0, 0))
            axes.set_title(f"{titles[path]} (dashed: limit)", fontsize="medium", parse_math=False)
        if path == ("explained_variance",):
            # An untrained critic's can be far below 0, which would flatten the rest.
            axes.set_ylim(max(axes.get_ylim()[0], -0.5), 1.05)
        style_axes(axes)
    return _with_steps_and_legend(figure)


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
    style_axes(axes)


def _best_fitness(run: RunRecord) -> np.ndarray:
    best = np.full(len(run.generations), np.nan)
    for generation, rows in groupby(run.metrics, lambda row: row["generation"]):
        best[generation - 1] = best_of((row["fitness"] for row in rows), run.config.fitness.minimize)
    return best


def _stages(run: RunRecord) -> np.ndarray:
    return np.array([row["stage"] for row in run.generations])
