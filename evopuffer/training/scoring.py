"""A saved policy played on fresh episodes, just as a run scores its winner."""

from contextlib import closing

from threadpoolctl import threadpool_limits

from evopuffer.checkpoint.policy_file import StoredPolicy
from evopuffer.cluster.group import Cluster
from evopuffer.config.curriculum import Stage
from evopuffer.config.loading import load_config
from evopuffer.config.schema import Config, TrainConfig
from evopuffer.engines.choice import choose_engine
from evopuffer.policy.blueprint import Blueprint
from evopuffer.policy.member import SOLE_GROUP, Member
from evopuffer.seeding import Stream, generator
from evopuffer.sources.importing import Reference
from evopuffer.sources.lookup import Sources, find_source
from evopuffer.training.budget import episode_cap
from evopuffer.training.cohort import Cohort
from evopuffer.training.evaluation import Played, evaluate
from evopuffer.training.seating import Seats
from evopuffer.training.simulation import Simulation


def score_policy(policy: StoredPolicy, config: Config, episodes: int, seed: int, stage: Stage | None) -> Played:
    source, cluster = find_source(config.env.for_evaluation(), course=[stage] if stage else []), Cluster()
    policy.codecs.check_fits(source.codecs, "the policy", config.env.id)
    encoder = policy.encoder_from(Reference(config.network.encoder).load() if config.network.encoder else None)
    blueprint = Blueprint(policy.learner.network.spec, encoder)
    cap = episode_cap(config, source.time_limit)
    # What `workers: auto` is to plan for. The run's own count suited its population and its machine.
    plan = {"population": {"size": 1}, "train": {"total_steps": min(episodes * cap, 10**15)}}
    config = load_config(plan | {"env": config.env.model_dump() | {"workers": "auto", "surplus_envs": 0}})
    with (
        threadpool_limits(1, "blas"),
        closing(choose_engine(TrainConfig(precision="float32"), cluster.cores, cluster, blueprint)) as engine,
        closing(Simulation(config, Sources(source, source), Seats(range(1), 1), cluster.cores)) as simulation,
    ):
        cohort, rng = Cohort(engine, [Member(0, {}, {SOLE_GROUP: policy.learner})]), generator(seed, Stream.EVALUATE)
        return evaluate(cohort, simulation, simulation.evaluation, {0: episodes}, cap, rng, greedy=True)[0]
