"""The plot of how a curriculum's ranges have grown."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evopuffer.report.axes import STEPS_LABEL, new_figure, style_axes
from evopuffer.report.record import RunRecord
from evopuffer.text import escape_controls

MOST_UNDER_FITNESS = 3
"""Up to this many ranges are drawn under the fitness. More get a figure of their own."""
_COLUMNS, _MOST_DRAWN = 3, 48


def ranges_figure(run: RunRecord) -> Figure | None:
    names = list(run.config.curriculum.ranges)[:_MOST_DRAWN]
    if len(names) <= MOST_UNDER_FITNESS:
        return None
    rows = -(-len(names) // _COLUMNS)
    figure = new_figure(f"{run.title}: ranges", 1 + 1.6 * rows)
    for place, name in enumerate(names):
        axes = figure.add_subplot(rows, _COLUMNS, place + 1)
        draw_range(axes, run, name)
        style_axes(axes)
    figure.supxlabel(STEPS_LABEL, fontsize="medium")
    return figure


def draw_range(axes: Axes, run: RunRecord, name: str) -> None:
    """A generation's row has the range that it was played on, so each value reaches back to the row before."""
    rows, limits = run.generations[:1] + run.generations, run.config.curriculum.ranges[name]
    steps = [0, *(row["steps"] for row in run.generations)]
    low, high = ([row["ranges"][name][end] for row in rows] for end in ("min", "max"))
    prefix = "_" * (name != next(iter(run.config.curriculum.ranges)))
    axes.fill_between(steps, low, high, step="pre", color="teal", alpha=0.25, linewidth=0, label=f"{prefix}range")
    for values in (low, high):
        axes.step(steps, values, color="teal", linewidth=1)
    axes.hlines([limits.min, limits.max], 0, steps[-1], color="crimson", linewidth=1, ls=":", label=f"{prefix}limits")
    axes.set_ylabel(escape_controls(name)[:16], parse_math=False)
