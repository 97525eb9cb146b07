"""What unlike members cost each engine, beside the arithmetic that they ask for. Run it on an idle machine.

Each round times identical members, and then a new population that is as unlike as evolution makes one. Other
arguments override the settings of the workload.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from contextlib import closing

import numpy as np
from workload import CONFIG, flops_per_step

from evopuffer.cli.arguments import parse_overrides, split_overrides
from evopuffer.config.loading import load_config
from evopuffer.config.schema import Config
from evopuffer.envs.lookup import find_adapters
from evopuffer.envs.vec_env import RankSlice, VecEnv
from evopuffer.networks.member import Member
from evopuffer.networks.spec import templates_for
from evopuffer.pbt.mutation import CalibrationBatches, ChildPlan, make_child, mutate_genes
from evopuffer.pbt.strategies import strategy_for
from evopuffer.run.devices import choose_device
from evopuffer.run.distributed import Cluster
from evopuffer.run.rank_trainer import RankTrainer
from evopuffer.run.setup import open_engines
from evopuffer.storage.state import RunState

BIRTHS = 4
"""How many births each evolved member descends through. Every second one changes the shape."""


def rate(trainer: RankTrainer, members: Sequence[Member], config: Config, rollouts: int) -> float:
    """Return the steps per second of the median rollout with its update, after one to warm up."""
    trainer.begin_generation(members)
    trainer.reset_envs(range(len(members)))
    seconds = []
    for _ in range(rollouts + 1):
        start = time.perf_counter()
        trainer.collect(0)
        trainer.update(0, rollouts + 1)
        seconds.append(time.perf_counter() - start)
    return len(members) * config.rollout_steps / statistics.median(seconds[1:])


def one_round(config: Config, rollouts: int, seed: int) -> tuple[float, float, float]:
    """Return the rates of identical and of evolved members, and the ratio of their arithmetic."""
    adapters, cluster, size = find_adapters(config), Cluster(), config.population.size
    templates, rng = templates_for(config.network, adapters.training.agent_spec), np.random.default_rng(seed)

    def flops(members: Sequence[Member]) -> float:
        return sum(flops_per_step(member.first_spec, int(member.genes["epochs"])) for member in members)

    def child_of(parent: Member, birth: int, inputs: CalibrationBatches) -> Member:
        # Changes of shape are spaced evenly over the births, as in the tournament strategy.
        shape_rate = config.evolution.architecture.rate
        reshapes = int((birth + 1) * shape_rate + 0.5) > int(birth * shape_rate + 0.5)
        genes = mutate_genes(parent, config, templates, rng)
        order = ChildPlan(parent.number, genes, rng, mutates_weights=True, mutates_architecture=reshapes)
        return make_child(parent, parent.number, order, inputs, config, templates)[0]

    with (
        open_engines(config.train, cluster.cores, choose_device(config, cluster, templates).name, templates) as engines,
        closing(VecEnv(config, adapters, RankSlice(range(size), size), cluster.cores)) as vec_env,
    ):
        trainer = RankTrainer(config, RunState(numbers=list(range(size))), engines, {}, vec_env, cluster)
        alike = strategy_for(config).initial_population(adapters.training.agent_spec, templates)
        identical = rate(trainer, alike, config, rollouts)
        members, calibration = trainer.snapshot()
        for birth in range(BIRTHS):
            members = [child_of(member, birth, calibration[member.number]) for member in members]
        return identical, rate(trainer, members, config, rollouts), flops(members) / flops(alike)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", default=CONFIG)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--engines", nargs="+", default=["fused", "stacked"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[8])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rollouts", type=int, default=5)
    options, arguments = parser.parse_known_args()
    changes = parse_overrides(split_overrides(arguments)[1]) | {("train", "device"): options.device}
    changes |= {("evolution", "strategy"): "none", ("evolution", "max_cost"): None, ("population", "final_size"): 1}
    print(f"{'engine':8} {'members':>7} {'identical':>10} {'evolved':>10} {'arithmetic':>10}  time over arithmetic")
    for engine in options.engines:
        for size in options.sizes:
            config = load_config(options.config, changes | {("population", "size"): size, ("train", "engine"): engine})
            rounds = np.array([one_round(config, options.rollouts, seed) for seed in range(options.rounds)])
            (identical, evolved, arithmetic), excess = (
                np.median(rounds, axis=0),
                rounds[:, 0] / rounds[:, 1] / rounds[:, 2],
            )
            line = (
                f"{engine:8} {size:7} {identical:10,.0f} {evolved:10,.0f} {arithmetic:10.2f}  {np.median(excess):.2f}"
            )
            print(f"{line} ({', '.join(f'{ratio:.2f}' for ratio in excess)})", flush=True)


if __name__ == "__main__":
    main()
