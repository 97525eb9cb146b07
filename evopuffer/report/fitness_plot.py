"""fitness.png, drawn from a run folder's logs."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from evopuffer.checkpoint import run_folder
from evopuffer.checkpoint.files import write_whole
from evopuffer.errors import EvopufferError
from evopuffer.report.stage_plot import draw_gate, mark_stages

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Row = dict[str, Any]

_MOST_NAMED = 10


@contextmanager
def plot_on_exit(folder: Path, title: str, is_rated: bool) -> Iterator[None]:
    """Also draws for a run that is stopped or fails, unless that would hide why it did."""
    try:
        yield
    except BaseException:
        with suppress(EvopufferError):
            write_fitness_plot(folder, title, is_rated)
        raise
    write_fitness_plot(folder, title, is_rated)


def write_fitness_plot(folder: Path, title: str, is_rated: bool) -> None:
    """Does nothing for a run that has not finished a generation."""
    metrics = run_folder.read_rows(folder / run_folder.METRICS)
    if not metrics:
        return
    summary = folder / run_folder.SUMMARY
    result = json.loads(summary.read_text()) if summary.exists() else None
    image = io.BytesIO()
    births, generations = (run_folder.read_rows(folder / name) for name in (run_folder.LINEAGE, run_folder.GENERATIONS))
    fitness_figure(metrics, births, result, title, generations, is_rated).savefig(image, dpi=130)
    write_whole(folder / run_folder.FITNESS_PLOT, image.getvalue())


def fitness_figure(
    metrics: list[Row],
    births: list[Row],
    summary: Row | None,
    title: str,
    generations: Sequence[Row] = (),
    is_rated: bool = False,
) -> "Figure":
    # Imported only to draw: it takes half a second, which a start or a refusal should not wait for.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    # A bare Figure needs no display and leaves the user's pyplot state alone.
    gated = [row for row in generations if row.get("gate")]
    figure = Figure(figsize=(9, 6.2 if gated else 4.8), layout="constrained")
    panels = figure.subplots(2, sharex=True, height_ratios=[3, 1]) if gated else [figure.subplots()]
    axes = panels[0]
    known = [row for row in metrics if row["fitness"] is not None]
    _draw_members(axes, known, births)

    _draw_best_and_median(axes, known)
    if summary and not is_rated:
        label = f"winner ({summary['winner']}), greedy: {summary['score']:.4g}"
        axes.plot(summary["steps"], summary["score"], "*", color="gold", mec="black", markersize=15, label=label)

    axes.set_title(f"{title}: fitness of the population", parse_math=False)
    axes.set(ylabel="fitness: Elo rating, from 0 untrained" if is_rated else "fitness")
    axes.set_xlim(left=0)
    if gated:
        draw_gate(panels[1], gated)
        mark_stages(panels, gated)
    panels[-1].set(xlabel="env steps, summed over the population")
    for panel in panels:
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(alpha=0.25, axis="y" if gated else "both")
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    return figure


def _draw_best_and_median(axes: "Axes", metrics: list[Row]) -> None:
    points: list[tuple[float, float, float]] = []
    for _, in_stage in groupby(metrics, lambda row: row.get("stage")):
        for steps, rows in groupby(in_stage, lambda row: row["steps"]):
            fitness = [row["fitness"] for row in rows]
            points.append((steps, max(fitness), float(np.median(fitness))))
        points.append((np.nan,) * 3)
    steps, best, median = np.reshape(points[:-1], (-1, 3)).T
    axes.plot(steps, best, color="black", linewidth=5, alpha=0.15, label="best", zorder=1)
    axes.plot(steps, median, color="black", linewidth=1, linestyle="--", label="median")


def _draw_members(axes: "Axes", metrics: list[Row], births: list[Row]) -> None:
    """A line for each life. A child's line branches from its parent's, and a ring marks its first generation.

    No line crosses from one stage to another, since their fitness cannot be compared.
    """
    stages = {row["generation"]: row.get("stage") for row in metrics}
    points = {(row["member"], row["generation"]): (row["steps"], row["fitness"]) for row in metrics}
    parents = {(birth["member"], birth["generation"]): birth["parent"] for birth in births}
    numbers = sorted({row["member"] for row in metrics})
    named = len(numbers) <= _MOST_NAMED
    gap = (np.nan, np.nan)
    for index, number in enumerate(numbers):
        line: list[tuple[float, float]] = []
        for generation in (row["generation"] for row in metrics if row["member"] == number):
            if stages.get(generation - 1) != stages[generation]:
                line += [gap] * bool(line)
            elif (number, generation) in parents:
                line += [gap, points[parents[number, generation], generation - 1]]
            line.append(points[number, generation])
        color, label = (f"C{index}", f"member {number}") if named else ("tab:blue", "members")
        style: Row = {"alpha": 0.9 if named else 0.35, "label": label if named or index == 0 else None}
        axes.plot(*zip(*line, strict=True), ".-", color=color, linewidth=1.1, markersize=4 if named else 2, **style)
    if children := [points[key] for key in parents if key in points]:
        size = 7 if len(children) <= 50 else 3
        axes.plot(
            *zip(*children, strict=True), "o", mfc="none", mec="dimgray", mew=0.7, markersize=size, label="new child"
        )
