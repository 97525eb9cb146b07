"""A saved policy played on fresh episodes, just as a run scores its winner."""

from contextlib import closing

from threadpoolctl import threadpool_limits

from evopuffer.checkpoint.policy_file import StoredPolicy
from evopuffer.checkpoint.progress import Progress
from evopuffer.cluster.group import Cluster
from evopuffer.config.curriculum import Stage
from evopuffer.config.loading import load_config
from evopuffer.config.schema import Config
from evopuffer.engines.choice import open_engines
from evopuffer.policy.member import Member
from evopuffer.seeding import Stream
from evopuffer.sources.importing import Reference
from evopuffer.sources.lookup import Sources, find_source
from evopuffer.training.budget import Quota, episode_cap
from evopuffer.training.evaluation import Played
from evopuffer.training.games.local_teams import LocalTeams
from evopuffer.training.local_members import LocalMembers
from evopuffer.training.seating import Seats
from evopuffer.training.simulation import Simulation


def score_policy(policy: StoredPolicy, config: Config, episodes: int, seed: int, stage: Stage | None) -> Played:
    agents, cluster, course = config.agents, Cluster(), [stage] if stage else []
    source = find_source(config.env.for_evaluation(), course=course, agents=agents, singly=agents.competes)
    policy.roster.check_fits(source.roster, "the policy", config.env.id)
    blueprints = policy.blueprints(Reference(config.network.encoder).load() if config.network.encoder else None)
    cap = episode_cap(config, source.time_limit)
    # What `workers: auto` is to plan for. The run's own count suited its population and its machine.
    train = {"total_steps": min(episodes * cap, 10**15), "precision": "float32", "seed": seed}
    env = config.env.model_dump() | {"workers": "auto", "surplus_envs": 0}
    config = load_config({"env": env, "agents": agents.model_dump(), "population": {"size": 1}, "train": train})
    with (
        threadpool_limits(1, "blas"),
        open_engines(config.train, cluster.cores, cluster, blueprints) as engines,
        closing(Simulation(config, Sources(source, source), Seats(range(1), 1), cluster.cores)) as simulation,
    ):
        parts = config, Progress(numbers=[0]), engines, simulation, cluster
        local = LocalTeams(*parts, {}) if source.roster.is_game else LocalMembers(*parts)
        return local.play_greedily([Member(0, {}, policy.learners)], Quota(episodes, cap), Stream.EVALUATE)[0]
