"""Putting a trainer together on one process."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from evopuffer.checkpoint.progress import Progress
from evopuffer.cluster.group import Cluster
from evopuffer.config.schema import Config
from evopuffer.engines.choice import choose_engine
from evopuffer.errors import warn
from evopuffer.policy.member import Member
from evopuffer.sources.batch import EnvSource
from evopuffer.training import events
from evopuffer.training.budget import Budget
from evopuffer.training.local_members import LocalMembers
from evopuffer.training.simulation import Simulation
from evopuffer.training.trainer import Trainer


@contextmanager
def open_trainer(
    config: Config, source: EnvSource, cluster: Cluster, budget: Budget, members: Sequence[Member]
) -> Iterator[tuple[Trainer, events.Start]]:
    """Whatever can be wrong with a device or an env's start is raised here, before any training."""
    progress: Progress = budget.progress
    size = len(progress.numbers)
    if cluster.is_main and size < cluster.size:
        warn(f"the population of {size} is smaller than the {cluster.size} processes; {cluster.size - size} will wait")
    held = len(progress.numbers[cluster.positions(cluster.rank, size)])
    threads = cluster.cores if config.train.threads == "auto" else config.train.threads
    with (
        closing(choose_engine(config.train, threads, cluster)) as engine,
        closing(Simulation(config, source, held, cluster.cores)) as simulation,
    ):
        local = LocalMembers(config, progress, engine, simulation)
        start = events.Start(engine.name, engine.device, cluster.size, threads, simulation.workers)
        yield Trainer(config, cluster, budget, members, local), start
