"""Several runs in one figure. Those that differ only in their seed make one band."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.figure import Figure

from evopuffer.report.plots.style import STEPS, new_figure, tidy
from evopuffer.report.record import RunRecord, flat_settings

Axis = Literal["steps", "seconds"]
_INCIDENTAL = ("train.seed", "train.run_dir", "log.")
_MOST_SETTINGS = 2


def comparison_figure(runs: Sequence[RunRecord], by: Axis) -> Figure:
    groups = _grouped(runs)
    has_stages = any(row.get("stage") for run in runs for row in run.generations)
    title = runs[0].title + ": " if len({run.title for run in runs}) == 1 else ""
    figure = new_figure(
        f"{title}best fitness, as the median and range over seeds", 4.8 + 1.4 * has_stages + 0.2 * len(groups)
    )
    panels = figure.subplots(2, sharex=True, height_ratios=[3, 1]) if has_stages else [figure.subplots()]
    for index, (label, own) in enumerate(groups.items()):
        for panel, curves in zip(panels, (map(_best, own), map(_stages, own)), strict=False):
            times = [[row[by] for row in run.generations] for run in own]
            grid = np.unique(np.concatenate(times))
            # From where all have begun. A run that has ended keeps its last value, or the median would jump.
            grid = grid[grid >= max(each[0] for each in times)]
            values = np.array([np.interp(grid, *each) for each in zip(times, curves, strict=True)])
            panel.plot(grid, np.median(values, axis=0), ".-" if len(grid) < 3 else "-", color=f"C{index}", label=label)
            panel.fill_between(grid, values.min(axis=0), values.max(axis=0), color=f"C{index}", alpha=0.2, linewidth=0)
    for panel, label in zip(panels, (runs[0].fitness_label, "stage"), strict=False):
        panel.set(ylabel=label)
        tidy(panel)
    panels[-1].set(xlabel=STEPS if by == "steps" else "seconds")
    legend = figure.legend(panels[0].lines, groups, loc="outside lower center", frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _best(run: RunRecord) -> np.ndarray:
    best = np.full(len(run.generations), np.nan)
    for row in (row for row in run.metrics if row["fitness"] is not None):
        best[row["generation"] - 1] = np.fmax(best[row["generation"] - 1], row["fitness"])
    return best


def _stages(run: RunRecord) -> np.ndarray:
    return np.array([row.get("stage", 0) for row in run.generations])


def _grouped(runs: Sequence[RunRecord]) -> dict[str, list[RunRecord]]:
    """By a label: the first one's folder, and the settings that tell it from the others."""
    settings = [dict(flat_settings(run.config.model_dump(mode="json"))) for run in runs]
    keys = dict.fromkeys(key for each in settings for key in each if not key.startswith(_INCIDENTAL))
    differing = [key for key in keys if len({json.dumps(each.get(key)) for each in settings}) > 1]
    groups = defaultdict(list)
    for run, own in zip(runs, settings, strict=True):
        groups[tuple(f"{key} {own.get(key)}" for key in differing)].append(run)
    labelled: dict[str, list[RunRecord]] = {}
    for differences, members in groups.items():
        label = f"{members[0].folder.name}{f' and {len(members) - 1} more' * (len(members) > 1)}"
        label += (
            ": " * bool(differences)
            + ", ".join(differences[:_MOST_SETTINGS])
            + ", ..." * (len(differences) > _MOST_SETTINGS)
        )
        label = textwrap.fill(label[:200], 110)
        labelled[f"{label} ({len(labelled) + 1})" if label in labelled else label] = members
    return labelled
