"""Steps per second by population size, with identical members and with members as unlike as evolution makes them.

With `--device cuda` this is the GPU benchmark. Other arguments override the settings of the workload.
"""

import argparse
import statistics
import time
from contextlib import closing

import numpy as np
from benchmark import WORKLOAD

from evopuffer.checkpoint.progress import Progress
from evopuffer.cli.overrides import parse_overrides, split_overrides
from evopuffer.cluster.group import Cluster
from evopuffer.config.loading import load_config
from evopuffer.config.schema import Config
from evopuffer.engines.choice import open_engines
from evopuffer.evolution.founders import founders
from evopuffer.evolution.mutation import make_child
from evopuffer.policy.blueprint import blueprints_for
from evopuffer.sources.lookup import find_sources
from evopuffer.training.local_members import LocalMembers
from evopuffer.training.seating import Seats
from evopuffer.training.simulation import Simulation

BIRTHS = 4
"""In the line of each evolved member. Every second one changes the shape."""


def rates(config: Config, rollouts: int) -> tuple[float, float]:
    """Identical, then evolved. Each is the median over rollouts with their updates, after one to warm up."""
    sources, cluster, size = find_sources(config), Cluster(), config.population.size
    blueprints = blueprints_for(config.network, sources.training.roster)
    with (
        open_engines(config.train, cluster.cores, cluster, blueprints) as engines,
        closing(Simulation(config, sources, Seats(range(size), size), cluster.cores)) as simulation,
    ):
        local = LocalMembers(config, Progress(numbers=list(range(size))), engines, simulation, cluster)
        members, rng, found = founders(config, sources.training.roster, blueprints), np.random.default_rng(0), []
        for _ in ("identical", "evolved"):
            local.begin_generation(members)
            local.restart(range(size))
            seconds = []
            for _ in range(rollouts + 1):
                start = time.perf_counter()
                local.train_rollout(0, rollouts + 1)
                seconds.append(time.perf_counter() - start)
            found.append(size * config.rollout_steps / statistics.median(seconds[1:]))
            members, met = local.snapshot()
            for birth in range(BIRTHS if len(found) == 1 else 0):
                members = [
                    make_child(each, each.number, birth, met[each.number], config, blueprints, rng)[0]
                    for each in members
                ]
    return found[0], found[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", default=WORKLOAD)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--rollouts", type=int, default=5)
    options, arguments = parser.parse_known_args()
    changes = parse_overrides(split_overrides(arguments)[1]) | {("train", "device"): options.device}
    changes |= {("evolution", "strategy"): "none", ("evolution", "max_cost"): None, ("population", "final_size"): 1}
    print(f"{'members':>7} {'identical':>10} {'evolved':>10}")
    for size in options.sizes:
        identical, evolved = rates(
            load_config(options.config, changes | {("population", "size"): size}), options.rollouts
        )
        print(f"{size:7} {identical:10,.0f} {evolved:10,.0f}", flush=True)


if __name__ == "__main__":
    main()
