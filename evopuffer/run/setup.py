"""Builds one process's part of a run: its budget, engines and envs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from evopuffer.clock import Clock
from evopuffer.config.loading import load_config
from evopuffer.config.schema import Config
from evopuffer.config.sections import TrainConfig
from evopuffer.engines.fused.engine import FusedEngine, can_run
from evopuffer.engines.protocol import Engine
from evopuffer.envs.buffers import EnvAdapter, round_up_to_multiple
from evopuffer.envs.check import try_stages
from evopuffer.envs.importing import Reference
from evopuffer.envs.lookup import Adapters
from evopuffer.envs.vec_env import RankSlice, VecEnv
from evopuffer.errors import ConfigError, warn
from evopuffer.imitation.demonstrations import steps_to_clone
from evopuffer.networks.spec import NetworkTemplate, Templates, templates_for
from evopuffer.pbt.mutation import check_schedule
from evopuffer.run import events
from evopuffer.run.budget import Budget
from evopuffer.run.checkpoint.store import Checkpoint
from evopuffer.run.devices import choose_device, wants_bf16
from evopuffer.run.distributed import Cluster
from evopuffer.run.league import League
from evopuffer.run.loop import Loop
from evopuffer.run.memory import MemoryPlanner
from evopuffer.run.rank_trainer import RankTrainer
from evopuffer.run.starting_members import StartingMembers, starting_members
from evopuffer.run.state import RunState
from evopuffer.run.warm_start_check import check_warm_start


def rank_slice_of(cluster: Cluster, population: int) -> RankSlice:
    return RankSlice(cluster.positions(cluster.rank, population), population)


def with_whole_instances(config: Config, adapter: EnvAdapter, warns: bool) -> Config:
    """Round `env.num_envs` up to whole instances of an external vector env, which steps several envs at once."""
    batch = adapter.rows_per_instance // adapter.agent_spec.size
    if batch > 1 and config.env.surplus_envs:
        raise ConfigError(f"env.surplus_envs needs envs that step one by one, and these step {batch} at a time")
    envs = round_up_to_multiple(config.env.num_envs, batch)
    if envs != config.env.num_envs and warns:
        warn(f"these envs come {batch} at a time, so env.num_envs is {envs} and not {config.env.num_envs}")
    return load_config(config, {("env", "num_envs"): envs})


def budget_for(config: Config, adapters: Adapters, run_state: RunState, cluster: Cluster) -> Budget:
    """Return the run's budget. The envs are tried first, so that their errors come before those of the budget."""
    index = rank_slice_of(cluster, len(run_state.numbers)).first_index(config.env)
    try_stages(config, adapters, index)
    limits = adapters.training.time_limit, adapters.evaluation.time_limit
    agent_spec = adapters.training.agent_spec
    return Budget(config, limits, run_state, agent_spec.team_count)


@contextmanager
def open_loop(
    config: Config, adapters: Adapters, cluster: Cluster, budget: Budget, checkpoint: Checkpoint | None
) -> Iterator[tuple[Loop, events.Start]]:
    """Start the engines and envs, and yield the generation loop. Only the main process has the checkpoint.

    Any error in the network, the device, memory or an env's start is raised here, before training.
    """
    state, agent_spec = budget.run_state, adapters.training.agent_spec
    size = len(state.numbers)
    templates = templates_for(config.network, agent_spec)
    for concern in budget.concerns() if cluster.is_main else ():
        warn(concern)
    if cluster.is_main and size < cluster.size:
        warn(f"the population of {size} is smaller than the {cluster.size} processes; {cluster.size - size} will wait")
    threads = cluster.cores if config.train.threads == "auto" else config.train.threads
    rank_slice = rank_slice_of(cluster, size)
    clock = Clock(state.seconds, state.profile)
    device = choose_device(config, cluster, templates)
    train = config.train.model_copy(update={"engine": "stacked"}) if config.env.is_on_device else config.train
    with ExitStack() as stack:

        def new_engines() -> dict[str, Engine]:
            return stack.enter_context(open_engines(train, threads, device.name, templates))

        engines = new_engines()
        for engine in engines.values():
            engine.is_out_of_time = lambda: clock.seconds >= (config.train.max_seconds or math.inf)
        engine = max(engines.values(), key=lambda engine: engine.name == "stacked")
        planner = MemoryPlanner(templates, adapters.training, cluster.size, threads, rank_slice.first_index(config.env))
        cloned_steps = steps_to_clone(config.imitation) if cluster.is_main and not checkpoint else 0
        need = planner.check(config, cluster.local_world_size, engine.device_bytes, cloned_steps)
        members, warm_start = StartingMembers([])
        if cluster.is_main:
            members, warm_start = starting_members(config, adapters.training, templates, checkpoint, engine)
        if members and not checkpoint:
            check_schedule(members[0], config, templates)
        is_fused = engine.name == "fused"
        vec_env = VecEnv(config, adapters, rank_slice, cluster.cores, clock, budget.mean_size, is_fused=is_fused)
        stack.callback(vec_env.close)
        vec_env.open_evaluation_envs()
        trainer = RankTrainer(config, state, engines, new_engines(), vec_env, cluster)
        if warm_start:
            check_warm_start(config, warm_start, trainer, adapters.evaluation.time_limit)
        league = None
        if agent_spec.teams:
            pool = checkpoint.pool if checkpoint else ()
            league = League(config.agents, state, trainer, new_engines(), cluster, pool)
        kept = checkpoint.kept if checkpoint else {"start": members[0]} if members and config.starts_trained else {}
        memory_gb = round(need.host / 1e9, 1)
        start = events.Start(engine.name, *device, cluster.size, threads, vec_env.workers, memory_gb)
        yield Loop(config, templates, cluster, budget, members, kept, trainer, league), start


@contextmanager
def open_engines(config: TrainConfig, threads: int, device: str, templates: Templates) -> Iterator[dict[str, Engine]]:
    """Yield one engine for each agent group."""
    with ExitStack() as stack:
        yield {
            group: stack.enter_context(closing(choose_engine(config, threads, device, template)))
            for group, template in templates.items()
        }


def choose_engine(config: TrainConfig, threads: int, device: str, template: NetworkTemplate | None = None) -> Engine:
    bf16 = wants_bf16(config)
    needs_torch = template is not None and not can_run(template.spec)
    if config.engine == "fused" and config.extra_loss:
        raise ConfigError("train.extra_loss needs PyTorch's gradients, so train.engine should be 'stacked' or 'auto'")
    if config.engine == "fused" and (needs_torch or bf16):
        need = "a CNN or an encoder" if needs_torch else "bf16"
        raise ConfigError(f"train.engine 'fused' trains MLPs and LSTMs in float32; {need} needs 'stacked' or 'auto'")
    if config.engine == "stacked" or device.startswith("cuda") or needs_torch or bf16 or config.extra_loss:
        from evopuffer.engines.stacked.engine import StackedEngine

        extra_loss = Reference(config.extra_loss).load() if config.extra_loss else None
        return StackedEngine(device, threads, template.encoder if template else None, bf16, extra_loss)
    return FusedEngine(threads)
