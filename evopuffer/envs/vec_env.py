"""The vector env, which steps the whole population's envs, with its layout of rows and its choice of worker count.

A member has training rows and separate evaluation rows, so that evaluation never disturbs a training episode.
The member at position p of the batched policy owns `rows[p]` of each index map.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from evopuffer.clock import Clock
from evopuffer.config.curriculum import Ends
from evopuffer.config.genes import EnvGeneValues
from evopuffer.config.schema import Config
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.buffers import BatchEnv, Buffers, BufferShape, EnvAdapter, Rows
from evopuffer.envs.episodes import Scoring, scorings_of
from evopuffer.envs.kept import kept_envs
from evopuffer.envs.lookup import Adapters
from evopuffer.envs.outputs import check_outputs
from evopuffer.envs.random_play import random_play
from evopuffer.envs.stepping import BufferGroupPlan, Command, SerialStepper, Stepper
from evopuffer.envs.workers import WorkerPool, can_be_sent
from evopuffer.errors import EnvError

_BUFFER_GROUPS = 2

_MEASURE_SECONDS = 0.05

# `workers: auto` predicts the run time from these rough costs on a small server.
_WORKER_START_SECONDS = 0.4
_DISPATCH_SECONDS = 20e-6
_ROUND_TRIP_SECONDS = 80e-6
# A measured step of one env includes this much, which a batch of any size pays once.
_BATCH_SECONDS = 20e-6
# Workers that have no core to themselves sleep between steps, and waking them takes this much longer.
_WAKE_SECONDS = 250e-6
# A crash of an env in the trainer's process ends the run unexplained, so stepping envs there has to gain this much.
_WORTH_STEPPING_IN_TRAINER = 1.1


@dataclass(frozen=True, eq=False)
class BufferGroup:
    """The same slice of every member's envs. While one buffer group steps, the policy picks actions for another."""

    number: int
    row_map: Rows
    rows: Rows


@dataclass(frozen=True)
class IndexMap:
    """Buffer rows arranged as [members, envs * agents], and the same rows split into buffer groups."""

    rows: Rows
    buffer_groups: Sequence[BufferGroup]
    is_asynchronous: bool = False
    """Whether each buffer group has a single worker, and so can step at its own pace."""
    is_for_evaluation: bool = False

    def first(self, members: int) -> "IndexMap":
        maps = [(buffer_group.number, buffer_group.row_map[:members]) for buffer_group in self.buffer_groups]
        buffer_groups = [BufferGroup(number, row_map, row_map.ravel()) for number, row_map in maps]
        return replace(self, rows=self.rows[:members], buffer_groups=buffer_groups)


@dataclass(frozen=True)
class RankSlice:
    """The positions in the whole population that this rank holds."""

    positions: range
    population: int

    def first_index(self, config: EnvConfig) -> int:
        return self.positions.start * (config.num_envs + config.surplus_envs)


class EnvLayout:
    def __init__(
        self, config: EnvConfig, adapters: Adapters, rank_slice: RankSlice, workers: int, cores: int, group_count: int
    ) -> None:
        self.plans: list[BufferGroupPlan] = []
        self.indices = np.zeros(0, np.int64)
        self.indices_used = 0
        self.second_halves: list[int] = []
        """The rows of the later half of each index map's envs, in the order of their buffer groups."""
        self._rank_slice, self._group_count = rank_slice, group_count
        evaluation_envs = config.evaluation.num_envs or config.num_envs
        envs = config.num_envs + config.surplus_envs
        adapter = adapters.training
        if config.surplus_envs:
            self.training = self._index_map(adapter, envs, 2 * workers, workers)
        elif workers == _BUFFER_GROUPS >= cores and not (
            adapter.compiled
            or adapter.agent_spec.is_multi_agent
            or kept_envs.indices
            or envs % (_BUFFER_GROUPS * adapter.rows_per_instance)
        ):
            # With no core to spare, overlap gains nothing, so each worker gets a whole buffer group and the trainer
            # uses the core of the worker that waits. That halves the messages, and no worker waits for the other.
            self.training = self._index_map(adapter, envs, _BUFFER_GROUPS, workers)
        else:
            self.training = self._index_map(adapter, envs)
        # Extra episodes that top up a fitness estimate are pooled with training episodes, so they use the same env.
        top_up = (
            self.training if config.evaluates_on_training_envs else self._index_map(adapters.training, evaluation_envs)
        )
        self.top_up = replace(top_up, is_for_evaluation=True)

        def played_on(adapter: EnvAdapter) -> IndexMap:
            if adapter is adapters.training:
                return self.top_up
            return replace(self._index_map(adapter, evaluation_envs), is_for_evaluation=True)

        self.evaluation = played_on(adapters.evaluation)
        self.validation = played_on(adapters.validation) if adapters.validation else self.evaluation

    def _index_map(self, adapter: EnvAdapter, envs: int, group_count: int = 0, worker_count: int = 0) -> IndexMap:
        """Allocate rows for `envs` envs per member. With `worker_count`, one worker steps each buffer group."""
        size = adapter.agent_spec.size
        instances = -(-envs * size // adapter.rows_per_instance)
        positions = self._rank_slice.positions
        width = instances * adapter.rows_per_instance
        rows = np.arange(len(positions) * width).reshape(len(positions), instances, adapter.rows_per_instance)
        self.indices = np.append(self.indices, self.indices_used + (positions.start * width + rows) // size)
        self.indices_used += self._rank_slice.population * width // size
        rows += len(self.indices) - rows.size

        count = min(group_count or (1 if adapter.compiled else self._group_count), instances)
        buffer_groups = []
        for group_index, part in enumerate(np.array_split(rows, count, axis=1)):
            row_map = np.ascontiguousarray(part).reshape(len(positions), part.shape[1] * adapter.rows_per_instance)
            buffer_groups.append(BufferGroup(len(self.plans), row_map, row_map.ravel()))
            worker = group_index % worker_count if worker_count else None
            self.plans.append(BufferGroupPlan(adapter, row_map.ravel(), worker))
        in_order = np.concatenate([group.rows for group in buffer_groups]).reshape(-1, adapter.rows_per_instance)
        self.second_halves += in_order[-(-len(in_order) // 2) :].ravel().tolist()
        return IndexMap(rows.reshape(len(positions), width), buffer_groups, bool(worker_count))


class VecEnv:
    def __init__(
        self,
        config: Config,
        adapters: Adapters,
        rank_slice: RankSlice,
        cores: int,
        clock: Clock | None = None,
        scorings: Sequence[Scoring] = (),
        is_batch_invariant: bool = False,
    ) -> None:
        """`is_batch_invariant` says that the policy's action in a row does not depend on the rows beside it."""
        self.clock = clock or Clock()
        env = config.env
        self.agent_spec = adapters.training.agent_spec
        self.scorings = scorings or scorings_of(config)
        self.workers = _worker_count(config, adapters.training, rank_slice, cores)
        # Without workers nothing overlaps, and one group costs less. But the results must not depend on the worker
        # count, and a policy's rounding and the draws of several agents may depend on the groups.
        has_one_group = is_batch_invariant and not (self.workers or self.agent_spec.is_multi_agent)
        layout = EnvLayout(env, adapters, rank_slice, self.workers, cores, 1 if has_one_group else _BUFFER_GROUPS)
        self.training, self.top_up, self.evaluation = layout.training, layout.top_up, layout.evaluation
        self.validation = layout.validation
        """The envs that policies are compared on. Without `env.validation`, they are those of the score."""
        info_keys = tuple(scoring.info_key for scoring in self.scorings if scoring.info_key)
        env_genes = tuple((name, tuple(gene.choices or ())) for name, gene in config.evolution.env_genes.items())
        ranges = tuple(config.curriculum.ranges)
        variants = 2 * len(ranges) or len(config.curriculum.resolved_stages()[:-1])
        shape = BufferShape.of(self.agent_spec, len(layout.indices), info_keys)
        shape = replace(shape, env_genes=env_genes, variants=variants, ranges=ranges)
        kept_envs.is_keeping = False
        local_rows = np.flatnonzero(np.isin(layout.indices, kept_envs.indices)).tolist()
        if env.workers == "auto" and not env.least_workers and _trainer_takes_half(self.workers, cores):
            local_rows += layout.second_halves
        self._stepper: Stepper = (
            WorkerPool(shape, layout.plans, self.workers, env.timeout, cores, env.restarts, local_rows)
            if self.workers
            else SerialStepper(Buffers(shape), layout.plans, env.timeout)
        )
        self.buffers = self._stepper.buffers
        self.buffers.indices[:] = layout.indices
        self.env_genes: Sequence[EnvGeneValues] = ()
        """Each member's, for its training envs from their next reset. All other envs are as the config has them."""
        self.takes_variants = adapters.training.takes_variants
        self._evaluates_on_training_envs = env.evaluates_on_training_envs
        self._takes_index = adapters.training.takes_index
        self._training_envs = rank_slice.population * self.training.rows.shape[1] // self.agent_spec.size
        self._all_envs = layout.indices_used

    def open_evaluation_envs(self) -> None:
        """If each env has a server, open the evaluation envs now, so that a missing server is found before training."""
        if not self._takes_index or self._evaluates_on_training_envs:
            return
        try:
            for index_map in {id(own): own for own in (self.top_up, self.evaluation, self.validation)}.values():
                self.reset(index_map, index_map.rows.ravel(), np.zeros(index_map.rows.size, np.int64))
        except EnvError as error:
            raise EnvError(
                f"{error}\nThis run opens {self._all_envs} envs, with env_index 0 to {self._all_envs - 1}. With "
                f"--env.evaluation.num_envs 0, it evaluates on its {self._training_envs} training envs."
            ) from error
        self.buffers.active[:] = False

    @property
    def restarts(self) -> int:
        return self._stepper.restarts

    def set_stage(self, stage: int, odds: Sequence[float] = (), ranges: Sequence[Ends] = ()) -> bool:
        """Each row plays the stage from its next `reset`, and reads the rest at every episode. See `Buffers`.

        Return whether the ranges have changed.
        """
        buffers, ends = self.buffers, np.reshape(ranges, (-1, 2))
        has_changed = not np.array_equal(buffers.ranges, ends)
        buffers.stages[:], buffers.ranges[:] = stage, ends
        buffers.variant_odds[:] = np.pad(odds, (0, len(buffers.variant_odds) - len(odds)))
        return has_changed

    def reset(self, index_map: IndexMap, rows: Rows, seeds: NDArray[np.int64]) -> None:
        """Start seeded episodes in some rows of an index map, and leave those rows active."""
        buffers = self.buffers
        was_active = buffers.active & (not (index_map.is_for_evaluation and self._evaluates_on_training_envs))
        buffers.has_variants[rows] = not index_map.is_for_evaluation
        buffers.scripted[rows] &= index_map.is_for_evaluation
        buffers.write_env_genes(rows, {})
        if buffers.shape.env_genes and not index_map.is_for_evaluation:
            for member_rows, genes in zip(index_map.rows, self.env_genes, strict=False):
                buffers.write_env_genes(np.intersect1d(member_rows, rows), genes)
        buffers.active[:] = False
        buffers.active[rows], buffers.seeds[rows] = True, seeds
        for buffer_group in index_map.buffer_groups:
            self._stepper.send(Command.RESET, buffer_group.number)
        for buffer_group in index_map.buffer_groups:
            self.wait(buffer_group)
        buffers.active[was_active] = True

    def step(self, buffer_group: BufferGroup) -> None:
        self._stepper.send(Command.STEP, buffer_group.number)

    def wait(self, buffer_group: BufferGroup) -> Rows | None:
        """Wait for a group, in stepping order, and check its outputs. Return any rows lost with a failed worker."""
        dropped = self._stepper.wait(buffer_group.number)
        check_outputs(buffer_group.rows, self.buffers, self.agent_spec)
        return None if dropped is None else np.intersect1d(dropped, buffer_group.rows)

    def batch_in_process(self, buffer_group: BufferGroup) -> BatchEnv | None:
        """Return the buffer group's envs, unless workers hold them."""
        return self._stepper.batches[buffer_group.number] if isinstance(self._stepper, SerialStepper) else None

    def watch(self, call: Callable[[], None], buffer_group: BufferGroup) -> None:
        """Make a call to such envs, under `env.timeout`."""
        assert isinstance(self._stepper, SerialStepper)
        self._stepper.watch(call, buffer_group.number)

    def ready_groups(self) -> list[int]:
        """Wait until some buffer groups of an asynchronous index map have stepped, and return their numbers."""
        assert isinstance(self._stepper, WorkerPool)
        return self._stepper.ready_groups()

    def close(self) -> None:
        self._stepper.close()


def measure_step_seconds(adapter: EnvAdapter, timeout: float, index: int = 0) -> float:
    """Return the mean time of one instance's step, resets included, measured on a copy that training never uses."""
    with random_play(adapter, 1, timeout, first_index=index) as play:
        return adapter.rows_per_instance / adapter.agent_spec.size / play.steps_per_second(_MEASURE_SECONDS)


def best_worker_count(step_seconds: float, envs: int, total_steps: int, cores: int) -> int:
    """Return the worker count with the shortest predicted run. `envs` envs step together."""
    if cores < 2:
        return 0

    def run_seconds(workers: int) -> float:
        if workers == 0:
            return total_steps * step_seconds
        if _trainer_takes_half(workers, cores):
            stepping = -(-envs // 2) * step_seconds * _WORTH_STEPPING_IN_TRAINER
        else:
            stepping = -(-envs // workers) * step_seconds + _WAKE_SECONDS * (workers >= cores)
        batch_seconds = stepping + workers * _DISPATCH_SECONDS + _ROUND_TRIP_SECONDS
        return _WORKER_START_SECONDS + total_steps / envs * batch_seconds

    return min(range(min(most_workers(cores), envs) + 1), key=run_seconds)


def most_workers(cores: int) -> int:
    """Return the most workers worth starting. The trainer mostly sleeps, so with few cores it shares one."""
    return cores if cores <= 4 else cores - 1


def _trainer_takes_half(workers: int, cores: int) -> bool:
    """Return whether `workers: auto` has the trainer step envs too. Each process then has a core, and never sleeps."""
    return (workers, cores) == (1, 2)


def _worker_count(config: Config, adapter: EnvAdapter, rank_slice: RankSlice, cores: int) -> int:
    env = config.env
    members = len(rank_slice.positions)
    envs_per_instance = adapter.rows_per_instance // adapter.agent_spec.size
    instances = (env.num_envs + env.surplus_envs) // envs_per_instance
    # Every worker must have envs to step. With surplus envs, a worker has whole columns of the index map.
    limit = instances if env.surplus_envs else members * (instances if adapter.compiled else -(-instances // 2))
    if not members:
        return 0
    if env.workers != "auto":
        return min(env.workers, limit)
    if env.least_workers:
        # The env is not measured: a crash would end the trainer too, and an env that stalls gives no steady timing.
        return min(max(most_workers(cores), env.least_workers), limit)
    if adapter.compiled or cores < 2:
        return 0
    steps = config.train.total_steps * members // config.population.size // envs_per_instance
    seconds = measure_step_seconds(adapter, env.timeout, rank_slice.first_index(env)) - _BATCH_SECONDS
    workers = min(best_worker_count(seconds, members * instances, steps, cores), limit)
    return workers if workers and can_be_sent(adapter) else 0
