"""Builds one process's part of a run: its budget, engines and envs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from evopuffer.clock import Clock
from evopuffer.config.schema import Config
from evopuffer.curriculum.ranges import RangeEnd
from evopuffer.envs.check import try_env_genes, try_stages
from evopuffer.envs.lookup import Adapters
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.envs.vec_env import RankSlice, VecEnv
from evopuffer.errors import warn
from evopuffer.imitation.demonstrations import steps_to_clone
from evopuffer.learners.engine import Engine
from evopuffer.networks.spec import NetworkSpec, templates_for
from evopuffer.pbt.env_genes import initial_env_genes
from evopuffer.pbt.islands import SearchState
from evopuffer.pbt.mutation import check_schedule
from evopuffer.pbt.q_critic import check_q_critic
from evopuffer.pbt.recipes import ruled_out
from evopuffer.pbt.search import may_use_q_critic, tries_recipes
from evopuffer.ppo.replay import Replay
from evopuffer.run import events
from evopuffer.run.budget import Budget, critic_warm_up_steps
from evopuffer.run.cluster import MAIN, Cluster
from evopuffer.run.devices import choose_device
from evopuffer.run.distributed import broadcast_steps
from evopuffer.run.league import League
from evopuffer.run.loop import Loop
from evopuffer.run.memory import MemoryNeed, MemoryPlanner, replay_bytes, replay_steps_that_fit
from evopuffer.run.population import Population
from evopuffer.run.starting_members import StartingMembers, starting_members
from evopuffer.run.success_check import check_success
from evopuffer.run.training import Training
from evopuffer.run.warm_start_check import check_warm_start
from evopuffer.storage.replay_files import read_replay
from evopuffer.storage.state import RunState
from evopuffer.storage.stored_run import StoredRun


def first_state(config: Config) -> RunState:
    search = SearchState.first(config.population.islands())
    for island, env_genes in zip(search.islands, initial_env_genes(config), strict=True):
        island.env_genes = env_genes
    range_ends = [RangeEnd() for _ in range(2 * len(config.curriculum.ranges))]
    return RunState(numbers=list(range(config.population.size)), search=search, range_ends=range_ends)


def rank_slice_of(cluster: Cluster, population: int) -> RankSlice:
    return RankSlice(cluster.positions(cluster.rank), population)


def budget_for(config: Config, adapters: Adapters, run_state: RunState, cluster: Cluster) -> Budget:
    """Return the run's budget. The envs are tried first, so that their errors come before those of the budget."""
    index = rank_slice_of(cluster, len(run_state.numbers)).first_index(config.env)
    try_stages(config, adapters, index)
    check_success(config, adapters.training, index)
    try_env_genes(config, adapters.training, index)
    played = [adapter.time_limit for adapter in (adapters.evaluation, adapters.validation) if adapter]
    limits = adapters.training.time_limit, max(filter(None, played)) if all(played) else None
    agent_spec = adapters.training.agent_spec
    return Budget(config, limits, run_state, agent_spec.team_count)


@contextmanager
def open_loop(
    config: Config, adapters: Adapters, cluster: Cluster, budget: Budget, stored: StoredRun | None
) -> Iterator[tuple[Loop, events.Start]]:
    """Start the engines and envs, and yield the generation loop. Only the main process has the stored run.

    Any error in the network, the device, memory or an env's start is raised here, before training.
    """
    state, agent_spec = budget.run_state, adapters.training.agent_spec
    size, checkpoint = len(state.numbers), stored.checkpoint if stored else None
    templates = templates_for(config.network, agent_spec)
    check_q_critic(config, templates)
    for concern in budget.concerns() if cluster.is_main else ():
        warn(concern)
    if cluster.is_main and size < cluster.size:
        warn(f"the population of {size} is smaller than the {cluster.size} processes; {cluster.size - size} will wait")
    threads = cluster.cores if config.train.threads == "auto" else config.train.threads
    rank_slice = rank_slice_of(cluster, size)
    clock = Clock(state.seconds, state.profile)
    device = choose_device(config, cluster, templates)
    with ExitStack() as stack:
        engine = stack.enter_context(closing(Engine(config, templates, threads, device.name)))
        engine.is_out_of_time = lambda: clock.seconds >= (config.train.max_seconds or math.inf)
        planner = MemoryPlanner(templates, adapters.training, cluster.size, threads, rank_slice.first_index(config.env))
        cloned_steps = steps_to_clone(config.imitation) if cluster.is_main and not checkpoint else 0
        need = planner.check(config, cluster.local_world_size, engine.device_bytes, cloned_steps)
        engine.fit_graphs(need.device + need.graphs)
        members, warm_start, kept_recipes = StartingMembers([])
        if cluster.is_main:
            members, warm_start, kept_recipes = starting_members(
                config, adapters.training, templates, checkpoint, engine
            )
        for position, old in kept_recipes.items():
            island = state.search.islands[position]
            island.recipe, island.pinned = old.recipe, old.pinned
        if members and not checkpoint:
            check_schedule(members[0], config, templates)
        vec_env = VecEnv(
            config, adapters, rank_slice, cluster.cores, clock, is_batch_invariant=engine.is_batch_invariant
        )
        stack.callback(vec_env.close)
        vec_env.open_evaluation_envs()
        training = Training(config, state, engine, vec_env, cluster)
        training.critic_warm_up_steps = critic_warm_up_steps(config)
        host_bytes = need.host
        if may_use_q_critic(config, templates):
            spec = templates[SINGLE_AGENT_GROUP].spec
            capacity = _replay_capacity(config, spec, need, cluster)
            training.replay = _restored_replay(spec, capacity, cluster, stored)
            host_bytes += replay_bytes(spec, capacity)
        if warm_start:
            check_warm_start(config, warm_start, training, adapters.evaluation.time_limit)
        league = None
        if agent_spec.teams:
            pool = checkpoint.pool if checkpoint else members[:1]
            league = League(config.agents, state, training, cluster, pool)
        kept = checkpoint.kept if checkpoint else {"start": members[0]} if members and config.starts_trained else {}
        memory_gb = round(host_bytes / 1e9, 1)
        unsearched = ruled_out(config, templates) if tries_recipes(config) else {}
        start = events.Start(engine.name, *device, cluster.size, threads, vec_env.workers, memory_gb, unsearched)
        population = Population(config, templates, state, members, kept)
        yield Loop(config, templates, cluster, budget, population, training, league), start


def _replay_capacity(config: Config, spec: NetworkSpec, need: MemoryNeed, cluster: Cluster) -> int:
    wanted = min(config.q_critic.replay_steps, config.train.total_steps)
    fitting = min(cluster.exchange(replay_steps_that_fit(config, spec, need, cluster.local_world_size)))
    if fitting < wanted and cluster.is_main:
        warn(f"a replay of {wanted:,} steps would not fit in memory, so it keeps the latest {fitting:,}")
    return min(wanted, fitting)


def _restored_replay(spec: NetworkSpec, capacity: int, cluster: Cluster, stored: StoredRun | None) -> Replay:
    steps, end = None, 0
    if stored and stored.checkpoint:
        steps, end = read_replay(stored.store.replay_folder, stored.checkpoint.replay), stored.checkpoint.replay.end
    steps, end = broadcast_steps(cluster, steps), cluster.exchange(end)[MAIN]
    replay = Replay(spec, capacity, end - len(steps.rewards) if steps else end)
    if steps:
        replay.add(steps)
    return replay
