"""Write the figures of one or more runs as images and as an HTML report.

Matplotlib is imported only when something is drawn, because the import takes half a second.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from evopuffer.errors import EvopufferError
from evopuffer.pbt.search import selects
from evopuffer.report.effects import GeneEffect, gene_effects
from evopuffer.report.page import report_page
from evopuffer.report.record import RunRecord, grouped
from evopuffer.storage import run_folder
from evopuffer.storage.files import write_atomically, writing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT = "report.html"


def effects_of(runs: Sequence[RunRecord]) -> list[GeneEffect]:
    """Runs that differ only in their seeds add to one another's evidence.

    A tournament spends its steps on the policy and seldom tells genes apart, so only what it does show is kept.
    """
    effects = gene_effects(runs) if len(grouped(runs)) == 1 else []
    return [effect for effect in effects if effect.is_significant or not selects(runs[0].config)]


def figures_of(
    runs: Sequence[RunRecord], effects: Sequence[GeneEffect], by: Literal["steps", "seconds"] = "steps"
) -> dict[str, "Figure"]:
    from evopuffer.report import figures
    from evopuffer.report.fitness_figure import fitness_figure
    from evopuffer.report.ranges_figure import ranges_figure

    run = runs[0]
    drawn = {"effects": figures.effects_figure(run, effects)}
    if len(runs) > 1:
        drawn = {"comparison": figures.comparison_figure(runs, by), **drawn}
    else:
        drawn = {
            "seconds": None if by == "steps" else figures.comparison_figure(runs, by),
            "fitness": fitness_figure(run),
            "ranges": ranges_figure(run),
            "family": figures.family_figure(run),
            "genes": figures.genes_figure(run),
            "size": figures.size_figure(run),
            **drawn,
            "training": figures.training_figure(run),
            "info": figures.info_figure(run),
        }
    return {name: figure for name, figure in drawn.items() if figure}


def write_plots(runs: Sequence[RunRecord], by: Literal["steps", "seconds"], folder: Path) -> dict[str, "Figure"]:
    """Write the images and the report, and return the figures."""
    effects = effects_of(runs)
    figures = figures_of(runs, effects, by)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    images = {name: image_of(figure) for name, figure in figures.items()}
    for name, figure in figures.items():
        write_atomically(folder / f"{name}.png", images[name], sync=False)
        write_atomically(folder / f"{name}.svg", image_of(figure, "svg"), sync=False)
    page = report_page(runs, effects, images)
    write_atomically(folder / REPORT, page.encode(errors="replace"), sync=False)
    return figures


def image_of(figure: "Figure", kind: str = "png") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=130)
    return image.getvalue()


@contextmanager
def plot_on_exit(folder: Path) -> Iterator[None]:
    """Write the fitness plot on exit, even if the run fails. An EvopufferError in plotting never hides that failure."""
    try:
        yield
    except BaseException:
        with suppress(EvopufferError):
            _write_fitness_plot(folder)
        raise
    _write_fitness_plot(folder)


def _write_fitness_plot(folder: Path) -> None:
    from evopuffer.report.fitness_figure import fitness_figure

    if (run := RunRecord.read(folder)).metrics:
        write_atomically(folder / run_folder.FITNESS_PLOT, image_of(fitness_figure(run)))
