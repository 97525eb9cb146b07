"""A run from its opening to its end, new or resumed, on every process that takes part."""

import json
from collections.abc import Mapping
from contextlib import ExitStack, closing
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
from evopuffer.config.names import short_name
from evopuffer.config.resolving import for_new_run, for_resumed_run
from evopuffer.config.schema import Config
from evopuffer.config.yaml_reader import KeyPath
from evopuffer.errors import Stopped
from evopuffer.report.fitness_plot import plot_on_exit
from evopuffer.report.run_log import RunLog
from evopuffer.report.terminal import Terminal
from evopuffer.sources.lookup import Sources, find_sources
from evopuffer.training.assembly import budget_for, fitted_to_blocks, open_trainer, seats_of
from evopuffer.training.budget import Budget
from evopuffer.training.events import Observer
from evopuffer.training.pauses import Pauses
from evopuffer.training.stopping import stop_requests

Summary = dict[str, Any]


@dataclass(frozen=True)
class _Resumed:
    """What the main process found in the folder of a run that is to go on."""

    folder: Path
    store: CheckpointStore
    checkpoint: Checkpoint | None


def run_new(config: Config, quiet: bool) -> tuple[Path, Summary]:
    with join_cluster() as cluster:
        if cluster.is_main and config.train.run_dir:
            # Early, before the slow part of starting up; claiming the folder has the last word.
            run_folder.check_is_free(Path(config.train.run_dir).expanduser())
        return _run(cluster, for_new_run(config, cluster.size), None, quiet)


def run_resumed(folder: Path, changes: Mapping[KeyPath, Any], quiet: bool) -> tuple[Path, Summary]:
    with join_cluster() as cluster:
        if not cluster.is_main:
            return _run(cluster, None, None, quiet)
        run_folder.check_is_run(folder)
        with run_folder.hold(folder):
            config, store = (
                for_resumed_run(folder / run_folder.CONFIG, changes),
                CheckpointStore(folder / run_folder.CHECKPOINTS),
            )
            return _run(cluster, config, _Resumed(folder, store, store.newest()), quiet)


def _run(cluster: Cluster, config: Config | None, resumed: _Resumed | None, quiet: bool) -> tuple[Path, Summary]:
    """Only the main process's config and folder count, so the others need no disk in common with it."""
    checkpoint, folder = (resumed.checkpoint, resumed.folder) if resumed else (None, None)
    config, progress = _agree(cluster, config, checkpoint)
    sources = find_sources(config, seats_of(cluster, len(progress.numbers)).first_index(config.env))
    config = fitted_to_blocks(config, sources.training, cluster.is_main)
    budget = budget_for(config, sources, progress, cluster)
    # NumPy's products here are small: more threads would only spin, and round differently on each machine.
    with threadpool_limits(1, "blas"):
        if progress.winner is None or budget.rollouts(len(progress.numbers)):
            folder = _train(cluster, config, sources, budget, resumed, quiet)
        elif folder and not quiet:
            limit = "target_fitness" if budget.has_reached_target else "max_seconds" if budget.is_out_of_time else ""
            print(f"the run '{folder}' has already finished; to go on, raise --train.{limit or 'total_steps'}")
    outcome = folder and [str(folder), json.loads((folder / run_folder.SUMMARY).read_text())]
    name, summary = cluster.exchange(outcome)[MAIN]
    return Path(name), summary


def _agree(cluster: Cluster, config: Config | None, checkpoint: Checkpoint | None) -> tuple[Config, Progress]:
    opening = None
    if cluster.is_main and config:
        progress = checkpoint.progress if checkpoint else Progress(numbers=list(range(config.population.size)))
        opening = [config.model_dump(mode="json"), progress.model_dump()]
    settings, counters = cluster.exchange(opening)[MAIN]
    return Config.model_validate(settings), Progress.model_validate(counters)


def _train(
    cluster: Cluster,
    config: Config,
    sources: Sources,
    budget: Budget,
    resumed: _Resumed | None,
    quiet: bool,
) -> Path | None:
    """Returns the run folder on the main process. Nothing is written until everything else has started."""
    folder: Path | None = None
    observers: list[Observer] = []
    checkpoint = resumed.checkpoint if resumed else None
    with ExitStack() as stack:
        trainer, start = stack.enter_context(open_trainer(config, sources, cluster, budget, checkpoint))
        pauses = Pauses(config.train, cluster, stack.enter_context(stop_requests()))
        if cluster.is_main:
            folder = resumed.folder if resumed else stack.enter_context(run_folder.claim(config))
            store = resumed.store if resumed else CheckpointStore(folder / run_folder.CHECKPOINTS)
            observers.append(RunLog(folder, config, sources.training.roster, store, start, checkpoint))
            stack.enter_context(plot_on_exit(folder, short_name(config.env.id), config.agents.is_rated))
            if not quiet:
                terminal = Terminal(
                    folder, config, sources.training.roster, start, budget.progress, resumed is not None
                )
                observers.append(stack.enter_context(closing(terminal)))
        try:
            trainer.run(Observer.of(observers), pauses)
        except Stopped as stop:
            stop.folder = folder
            raise
    return folder
