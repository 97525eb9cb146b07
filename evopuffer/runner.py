"""A run from its opening to its end, new or resumed, on every process that takes part."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from evopuffer.checkpoint import run_folder
from evopuffer.checkpoint.population_file import Checkpoint
from evopuffer.checkpoint.progress import Progress
from evopuffer.checkpoint.store import CheckpointStore
from evopuffer.cluster.group import MAIN, Cluster
from evopuffer.cluster.joining import join_cluster
from evopuffer.config.resolving import for_new_run, for_resumed_run
from evopuffer.config.schema import Config
from evopuffer.config.yaml_reader import KeyPath
from evopuffer.errors import Stopped
from evopuffer.jit import announcing_compilation
from evopuffer.report.live_view import LiveView
from evopuffer.report.plots.files import plot_on_exit
from evopuffer.report.run_log import RunLog
from evopuffer.report.terminal import Terminal, text_console
from evopuffer.report.trackers.launching import Trackers, check_trackers
from evopuffer.sources.lookup import find_sources
from evopuffer.spaces.roster import Roster
from evopuffer.training.assembly import budget_for, fitted_to_blocks, open_loop, seats_of
from evopuffer.training.events import Observer
from evopuffer.training.loop import Loop
from evopuffer.training.pauses import Pauses
from evopuffer.training.steering import Steering
from evopuffer.training.stopping import stop_requests

Summary = dict[str, Any]


@dataclass(frozen=True)
class _Resumed:
    """What the main process found in the folder of a run that is to go on."""

    folder: Path
    store: CheckpointStore
    checkpoint: Checkpoint | None


class Run:
    outcome: tuple[Path, Summary]
    """Set by `finish`."""

    def __init__(
        self, cluster: Cluster, config: Config, roster: Roster, loop: Loop | None, folder: Path | None
    ) -> None:
        """There is no `loop` if the run had already finished, and no `folder` but on the main process."""
        self.config, self.roster, self.loop, self.is_main = config, roster, loop, cluster.is_main
        self.is_alone = cluster.size == 1
        self._cluster, self._folder = cluster, folder

    def finish(self) -> None:
        if self.loop:
            self.loop.finish()
        own = self._folder and [str(self._folder), json.loads((self._folder / run_folder.SUMMARY).read_text())]
        name, summary = self._cluster.exchange(own)[MAIN]
        self.outcome = Path(name), summary


@contextmanager
def open_new(config: Config, quiet: bool, steered: bool) -> Iterator[Run]:
    """`steered` is whether a program will watch the run and may step in."""
    with _joined(quiet) as cluster:
        if cluster.is_main and config.train.run_dir:
            # Early, before the slow part of starting up; claiming the folder has the last word.
            run_folder.check_is_free(Path(config.train.run_dir).expanduser())
        with _open(cluster, for_new_run(config, cluster.size), None, quiet, steered) as run:
            yield run


@contextmanager
def open_resumed(folder: Path, changes: Mapping[KeyPath, Any], quiet: bool, steered: bool) -> Iterator[Run]:
    with _joined(quiet) as cluster, ExitStack() as stack:
        config, resumed = None, None
        if cluster.is_main:
            run_folder.check_is_run(folder)
            stack.enter_context(run_folder.hold(folder))
            config, store = (
                for_resumed_run(folder / run_folder.CONFIG, changes),
                CheckpointStore(folder / run_folder.CHECKPOINTS),
            )
            resumed = _Resumed(folder, store, store.newest())
        yield stack.enter_context(_open(cluster, config, resumed, quiet, steered))


@contextmanager
def _joined(quiet: bool) -> Iterator[Cluster]:
    with join_cluster() as cluster, announcing_compilation() if cluster.is_main and not quiet else nullcontext():
        yield cluster


@contextmanager
def _open(
    cluster: Cluster, config: Config | None, resumed: _Resumed | None, quiet: bool, steered: bool
) -> Iterator[Run]:
    """Only the main process's config and folder count, so the others need no disk in common with it.

    Nothing is written until everything else has started.
    """
    checkpoint, folder = (resumed.checkpoint, resumed.folder) if resumed else (None, None)
    if config and cluster.is_main:
        check_trackers(config.log)
    config, progress = _agree(cluster, config, checkpoint)
    sources = find_sources(config, seats_of(cluster, len(progress.numbers)).first_index(config.env))
    config, roster = fitted_to_blocks(config, sources.training, cluster.is_main), sources.training.roster
    budget = budget_for(config, sources, progress, cluster)
    if progress.winner is not None and not budget.rollouts(len(progress.numbers)):
        if folder and not quiet:
            limit = "target_fitness" if budget.has_reached_target else "max_seconds" if budget.is_out_of_time else ""
            print(f"the run '{folder}' has already finished; to go on, raise --train.{limit or 'total_steps'}")
        yield Run(cluster, config, roster, None, folder)
        return
    with ExitStack() as stack:
        # NumPy's products here are small: more threads would only spin, and round differently on each machine.
        stack.enter_context(threadpool_limits(1, "blas"))
        loop, start = stack.enter_context(open_loop(config, sources, cluster, budget, checkpoint))
        pauses = Pauses(config.train, cluster, stack.enter_context(stop_requests()))
        observers: list[Observer] = []
        if cluster.is_main:
            folder = folder or stack.enter_context(run_folder.claim(config))
            store = resumed.store if resumed else CheckpointStore(folder / run_folder.CHECKPOINTS)
            observers.append(RunLog(folder, config, roster, store, start, checkpoint))
            observers.append(stack.enter_context(closing(Trackers(folder, config.log, progress.generation, quiet))))
            stack.enter_context(plot_on_exit(folder))
            if not quiet:
                console = text_console()
                view = LiveView if console.is_terminal and not console.is_dumb_terminal else Terminal
                observers.append(terminal := stack.enter_context(closing(view(console, folder, config))))
                terminal.introduce(roster, start, progress, resumed is not None)
        loop.start(Observer.of(observers), pauses, Steering(cluster, steered))
        try:
            yield Run(cluster, config, roster, loop, folder)
        except Stopped as stop:
            stop.folder = folder
            raise


def _agree(cluster: Cluster, config: Config | None, checkpoint: Checkpoint | None) -> tuple[Config, Progress]:
    opening = None
    if cluster.is_main and config:
        progress = checkpoint.progress if checkpoint else Progress(numbers=list(range(config.population.size)))
        opening = [config.model_dump(mode="json"), progress.model_dump()]
    settings, counters = cluster.exchange(opening)[MAIN]
    return Config.model_validate(settings), Progress.model_validate(counters)
