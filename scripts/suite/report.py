"""The suite's tables and plot. The first method is the baseline that the others are compared with."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .intervals import Estimate, iqm
from .results import Results, Run
from .samplers import SAMPLERS
from .sweep import WHOLE_TRIALS
from .tasks import TASKS

Labels = Mapping[str, str]
"""This maps each method's name to its label."""

_STEPS, _SECONDS, _FITNESS = range(3)


def tables(results: Results, tasks: Sequence[str], labels: Labels) -> str:
    baseline, *others = labels
    columns = [*([task] for task in tasks), tasks]

    def table(title: str, last: Sequence[str], rows: Iterable[tuple[str, Iterable[str]]]) -> list[str]:
        header = [title, *tasks, *last]
        lines = [header, ["---"] * len(header), *([labels[method], *cells] for method, cells in rows)]
        return [*(f"| {' | '.join(line)} |" for line in lines), ""]

    def estimates(method: str, less: str | None = None) -> list[str]:
        return [_cell(results.estimate(column, method, less), less is not None) for column in columns]

    def returns(method: str) -> list[str]:
        return [", ".join(f"{run.score:.4g}" for run in results.by_seed(task, method).values()) for task in tasks]

    def seconds(method: str) -> list[str]:
        own_seconds, other_seconds = (
            np.array([_mean_seconds(results, task, name) for task in tasks]) for name in (method, baseline)
        )
        return [*(f"{mean:.1f}" for mean in own_seconds), f"{np.exp(np.log(own_seconds / other_seconds).mean()):.2f}"]

    leads = [(method, estimates(method, baseline)) for method in others]
    return "\n".join(
        [
            *table("normalized score", ["IQM"], ((method, estimates(method)) for method in labels)),
            *(table(f"lead over: {labels[baseline]}", ["IQM"], leads) if others else []),
            *table("return of each seed", [], ((method, returns(method)) for method in labels)),
            *table("mean CPU seconds", ["geometric mean ratio"], ((method, seconds(method)) for method in labels)),
        ]
    )


def plot(results: Results, tasks: Sequence[str], labels: Labels, path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    final, by_steps, by_seconds = figure.subplots(1, 3)
    budgets = {task: float(TASKS[task].steps) for task in tasks}
    durations = {task: _mean_seconds(results, task, next(iter(labels))) for task in tasks}
    for place, method in enumerate(labels):
        if estimate := results.estimate(tasks, method):
            runs, color = [run for task in tasks for run in results.by_seed(task, method).values()], f"C{place}"
            final.plot([estimate.low, estimate.high], [place, place], color=color)
            final.plot(estimate.value, place, "o", color=color)
            runs = [] if method in SAMPLERS else runs
            _draw_curve(by_steps, runs, _STEPS, budgets, color)
            _draw_curve(by_seconds, runs, _SECONDS, durations, color)
    final.set_yticks(range(len(labels)), list(labels.values()), parse_math=False)
    final.set(ylim=(len(labels) - 0.5, -0.5), xlabel="final greedy score: IQM and 95% interval")
    by_steps.set(xlabel="fraction of the task's steps", ylabel="normalized training return, IQM")
    by_seconds.set(xlabel="CPU time, relative to the first method")
    by_seconds.sharey(by_steps)
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def plot_sweeps(results: Results, tasks: Sequence[str], labels: Labels, path: Path) -> None:
    """Plot each sweep's best score so far against its steps. Any other method is a point at the end of its one run."""
    figure = Figure(figsize=(3 * len(tasks), 3.8), layout="constrained")
    panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
    multiples = np.linspace(1, WHOLE_TRIALS, 200)
    for axes, task in zip(panels, tasks, strict=True):
        budget, normalized = TASKS[task].steps, TASKS[task].normalized
        for place, (method, label) in enumerate(labels.items()):
            runs, style = results.by_seed(task, method).values(), {"color": f"C{place}", "label": label}
            if runs and method in SAMPLERS:
                scores = [[normalized(_score_at(run, multiple * budget)) for multiple in multiples] for run in runs]
                axes.plot(multiples, np.mean(scores, axis=0), **style)
            elif runs:
                axes.plot(1, np.mean([normalized(run.score) for run in runs]), "o", markersize=9 - 2 * place, **style)
        axes.set(title=task, xlabel=f"cumulative steps / {budget:,}", xlim=(0, WHOLE_TRIALS + 0.3), ylim=(0, 1.05))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="normalized greedy score, mean")
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(path, dpi=110)


def _score_at(run: Run, steps: float) -> float:
    return next((point[_FITNESS] for point in reversed(run.curve) if point[_STEPS] <= steps), run.curve[0][_FITNESS])


def _draw_curve(axes: Axes, runs: Sequence[Run], column: int, units: Mapping[str, float], color: str) -> None:
    """Draw the IQM of the runs' fitness against their steps or seconds, measured in each task's own unit."""
    curves = [(run, np.array(run.curve)) for run in runs if run.curve and np.isfinite(units[run.task])]
    if not curves:
        return
    points = np.linspace(0, np.median([curve[-1, column] / units[run.task] for run, curve in curves]), 50)
    scores = [
        np.interp(points, curve[:, column] / units[run.task], [*map(TASKS[run.task].normalized, curve[:, _FITNESS])])
        for run, curve in curves
    ]
    axes.plot(points, iqm(np.transpose(scores)), color=color)


def _mean_seconds(results: Results, task: str, method: str) -> float:
    return float(np.mean([run.seconds for run in results.by_seed(task, method).values()] or np.nan))


def _cell(estimate: Estimate | None, is_difference: bool) -> str:
    """A difference is bold if its interval excludes zero."""
    if estimate is None:
        return ""
    value, low, high = (format(number, "+.2f" if is_difference else ".2f") for number in estimate)
    text = value if np.isnan(estimate.low) else f"{value} ({low} to {high})"
    return f"**{text}**" if is_difference and (estimate.low > 0 or estimate.high < 0) else text
