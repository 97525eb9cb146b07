"""Which figures some runs get, and writing them. Matplotlib is imported only to draw, which takes half a second."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from evopuffer.checkpoint import run_folder
from evopuffer.checkpoint.files import write_whole, writing
from evopuffer.errors import EvopufferError
from evopuffer.report.record import RunRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT = "report.html"


def figures_of(runs: Sequence[RunRecord], by: Literal["steps", "seconds"] = "steps") -> dict[str, "Figure"]:
    from evopuffer.report.plots import comparison, fitness, heredity

    if len(runs) > 1:
        return {"comparison": comparison.comparison_figure(runs, by)}
    drawers = {
        "fitness": fitness.fitness_figure,
        "family": heredity.family_figure,
        "genes": heredity.genes_figure,
        "size": heredity.size_figure,
    }
    figures = {name: figure for name, draw in drawers.items() if (figure := draw(runs[0]))}
    return figures if by == "steps" else {"seconds": comparison.comparison_figure(runs, by)} | figures


def write_plots(runs: Sequence[RunRecord], figures: dict[str, "Figure"], folder: Path) -> None:
    from evopuffer.report.plots.page import report_page

    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    images = {name: image_of(figure) for name, figure in figures.items()}
    for name, figure in figures.items():
        write_whole(folder / f"{name}.png", images[name], sync=False)
        write_whole(folder / f"{name}.svg", image_of(figure, "svg"), sync=False)
    write_whole(folder / REPORT, report_page(runs, images).encode(errors="replace"), sync=False)


def image_of(figure: "Figure", kind: str = "png") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=130)
    return image.getvalue()


@contextmanager
def plot_on_exit(folder: Path) -> Iterator[None]:
    """Also draws for a run that is stopped or fails, unless that would hide why it did."""
    try:
        yield
    except BaseException:
        with suppress(EvopufferError):
            _write_fitness_plot(folder)
        raise
    _write_fitness_plot(folder)


def _write_fitness_plot(folder: Path) -> None:
    from evopuffer.report.plots.fitness import fitness_figure

    if (run := RunRecord.read(folder)).metrics:
        write_whole(folder / run_folder.FITNESS_PLOT, image_of(fitness_figure(run)))
