"""fitness.png, drawn from a run folder's logs."""

import io
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from evopuffer.checkpoint import run_folder
from evopuffer.checkpoint.files import write_whole
from evopuffer.errors import EvopufferError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Row = dict[str, Any]

_MOST_NAMED = 10


@contextmanager
def plot_on_exit(folder: Path, title: str) -> Iterator[None]:
    """Also draws for a run that is stopped or fails, unless that would hide why it did."""
    try:
        yield
    except BaseException:
        with suppress(EvopufferError):
            write_fitness_plot(folder, title)
        raise
    write_fitness_plot(folder, title)


def write_fitness_plot(folder: Path, title: str) -> None:
    """Does nothing for a run that has not finished a generation."""
    metrics = run_folder.read_rows(folder / run_folder.METRICS)
    if not metrics:
        return
    summary = folder / run_folder.SUMMARY
    result = json.loads(summary.read_text()) if summary.exists() else None
    image = io.BytesIO()
    fitness_figure(metrics, run_folder.read_rows(folder / run_folder.LINEAGE), result, title).savefig(image, dpi=130)
    write_whole(folder / run_folder.FITNESS_PLOT, image.getvalue())


def fitness_figure(metrics: list[Row], births: list[Row], summary: Row | None, title: str) -> "Figure":
    # Imported only to draw: it takes half a second, which a start or a refusal should not wait for.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    # A bare Figure needs no display and leaves the user's pyplot state alone.
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    axes = figure.subplots()
    known = [row for row in metrics if row["fitness"] is not None]
    _draw_members(axes, known, births)

    by_steps = defaultdict(list)
    for row in known:
        by_steps[row["steps"]].append(row["fitness"])
    best, median = ([reduce(each) for each in by_steps.values()] for reduce in (np.max, np.median))
    axes.plot(list(by_steps), best, color="black", linewidth=5, alpha=0.15, label="best", zorder=1)
    axes.plot(list(by_steps), median, color="black", linewidth=1, linestyle="--", label="median")
    if summary:
        label = f"winner ({summary['winner']}), greedy: {summary['score']:.4g}"
        axes.plot(summary["steps"], summary["score"], "*", color="gold", mec="black", markersize=15, label=label)

    axes.set_title(f"{title}: fitness of the population", parse_math=False)
    axes.set(xlabel="env steps, summed over the population", ylabel="fitness")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    return figure


def _draw_members(axes: "Axes", metrics: list[Row], births: list[Row]) -> None:
    """A line for each life. A child's line branches from its parent's, and a ring marks its first generation."""
    points = {(row["member"], row["generation"]): (row["steps"], row["fitness"]) for row in metrics}
    parents = {(birth["member"], birth["generation"]): birth["parent"] for birth in births}
    numbers = sorted({row["member"] for row in metrics})
    named = len(numbers) <= _MOST_NAMED
    gap = (np.nan, np.nan)
    for index, number in enumerate(numbers):
        line: list[tuple[float, float]] = []
        for generation in (row["generation"] for row in metrics if row["member"] == number):
            if (number, generation) in parents:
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
