"""The fused engine: packs networks into flat arrays and runs their kernels on threads."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.learners.fused import inference, pairing
from evopuffer.learners.fused.layout import CRITIC_START, LOG_STD_START, layout_of
from evopuffer.learners.fused.products import CACHE_LINE, aligned_zeros
from evopuffer.learners.fused.update import ACTOR, CRITIC, FIRST_MOMENT, SECOND_MOMENT, WEIGHTS, update
from evopuffer.networks.member import Network
from evopuffer.networks.spec import PARTS, Floats, NetworkSpec, Part
from evopuffer.ppo.objective import BETA_1, BETA_2, NO_UPDATE, STATISTICS, Batch, Result, Update, bias_correction


def can_run(spec: NetworkSpec) -> bool:
    return not spec.trunk or not (spec.trunk.images or spec.trunk.encoder)


class FusedEngine:
    name = "fused"
    device = "cpu"
    device_bytes: int | None = None

    def __init__(self, threads: int) -> None:
        self._thread_count = threads
        self._unfinished: set[int] = set()
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="evopuffer")
        self._paired_threads = ThreadPoolExecutor(threads, thread_name_prefix="evopuffer-paired")
        self.is_out_of_time: Callable[[], bool] = lambda: False

    def load(self, networks: Sequence[Network]) -> None:
        self._layouts = layouts = [layout_of(network.spec) for network in networks]
        # Specs that differ only in the bounds of their heads are equal, and share a layout.
        self._spec, self._head = layouts[0].spec, networks[0].spec.head
        self._steps = [
            layout.flatten(network.optimizer["steps"]) for layout, network in zip(layouts, networks, strict=True)
        ]
        # The odd number of cache lines keeps the same weight's five numbers from competing for one place in the cache.
        shape = 5, len(networks), max(layout.size for layout in layouts) | CACHE_LINE
        zeros: Floats = aligned_zeros.py_func(math.prod(shape))  # type: ignore[attr-defined]
        self._weights_and_moments = zeros.reshape(shape)
        for p, (layout, network, steps) in enumerate(zip(layouts, networks, self._steps, strict=True)):
            self._weights_and_moments[:, p, : layout.size] = (
                layout.flatten(network.weights),
                layout.flatten(network.optimizer["first_moments"]),
                layout.flatten(network.optimizer["second_moments"]),
                bias_correction(BETA_1, steps),
                bias_correction(BETA_2, steps),
            )
        self._weights = self._weights_and_moments[WEIGHTS]
        self._depths = {part: np.array([len(layout.tables[part]) for layout in layouts]) for part in PARTS}
        self._tables = {part: _padded([layout.tables[part] for layout in layouts]) for part in PARTS}
        self._trunks = np.array([layout.trunk for layout in layouts])
        self._log_std_columns = np.array([[layout.spans[LOG_STD_START]] for layout in layouts]) + np.arange(
            self._head.dimensions
        )

    def infer(self, features: Floats, pixels: object = None, recurrent_state: Floats | None = None) -> Floats:
        if recurrent_state is not None:
            return self._unroll(
                slice(None), features, recurrent_state, np.zeros((len(features), 0, features.shape[1]), bool)
            )
        return self._run("actor", slice(None), features)

    def unroll(self, p: int, features: Floats, states: Floats, resets: NDArray[np.bool_]) -> Floats:
        """Return `infer`'s outputs for one member's [T * N, ...] steps. See `inference.unroll` for the arguments."""
        return self._unroll(slice(p, p + 1), features[None], states[None], resets[None])[0]

    def outputs(self, features: Mapping[int, Floats]) -> dict[int, Floats]:
        return {p: self._run("actor", slice(p, p + 1), rows[None])[0] for p, rows in features.items()}

    def values(self, features: Mapping[int, Floats]) -> dict[int, Floats]:
        return {p: self._run("critic", slice(p, p + 1), rows[None]).ravel() for p, rows in features.items()}

    def update(self, batches: Sequence[Batch | None]) -> list[Update]:
        # A member takes a second thread if every unfinished job could have one. A shared trunk cannot be divided.
        is_paired = 2 * max(len(self._unfinished), 1) <= self._thread_count
        is_paired &= not (self._spec.trunk and self._spec.trunk.shared)
        train = self._train_in_a_pair if is_paired else self._train
        return [train(p, batch) if batch else NO_UPDATE for p, batch in enumerate(batches)]

    def fit_critics(self, batches: Sequence[Batch | None]) -> list[Update]:
        return [self._train(p, batch, (CRITIC, CRITIC)) if batch else NO_UPDATE for p, batch in enumerate(batches)]

    def in_groups(self, job: Callable[[list[int]], Result], costs: Mapping[int, float]) -> list[Result]:
        if self._thread_count == 1 or len(costs) == 1:
            return [job(list(costs))]
        # The most expensive jobs start first, so that the threads finish close together.
        order = sorted(costs, key=lambda p: -costs[p] * self._layouts[p].size)
        self._unfinished = set(order)

        def run(p: int) -> Result:
            result = job([p])
            self._unfinished.discard(p)
            return result

        return list(self._threads.map(run, order))

    def mlps(self, part: Part, members: slice) -> tuple[NDArray[Any], ...]:
        """Return the first argument of `inference.infer`."""
        log_std_columns = self._log_std_columns[members]
        if part == "critic":
            log_std_columns = np.empty((len(log_std_columns), 0), np.int64)
        return self._weights[members], self._tables[part][members], self._depths[part][members], log_std_columns

    def networks(self, members: slice) -> tuple[NDArray[Any], ...]:
        """Return the first argument of `inference.unroll`."""
        tables = [by_part[part] for part in PARTS for by_part in (self._tables, self._depths)]
        return tuple(array[members] for array in (self._weights, *tables, self._trunks, self._log_std_columns))

    def unload(self) -> list[Network]:
        networks = []
        for p, (layout, steps) in enumerate(zip(self._layouts, self._steps, strict=True)):
            weights, first, second = (
                layout.unflatten(self._weights_and_moments[row, p]) for row in (WEIGHTS, FIRST_MOMENT, SECOND_MOMENT)
            )
            optimizer = {"first_moments": first, "second_moments": second, "steps": layout.unflatten(steps)}
            networks.append(Network(replace(layout.spec, head=self._head), weights, optimizer))
        return networks

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        # Nothing is cancelled here, since one thread of a pair would wait for the other forever.
        self._paired_threads.shutdown()

    def _run(self, part: Part, members: slice, features: Floats) -> Floats:
        width = self._head.output_size if part == "actor" else 1
        outputs = np.empty((*features.shape[:2], width), np.float32)
        inference.infer(self.mlps(part, members), features, outputs)
        return outputs

    def _unroll(self, members: slice, features: Floats, states: Floats, resets: NDArray[np.bool_]) -> Floats:
        width = self._head.output_size + 1 + int(np.prod(states.shape[2:]))
        outputs = np.zeros((*features.shape[:2], width), np.float32)
        inference.unroll(self.networks(members), features, states, resets, outputs)
        return outputs

    def _train(
        self,
        p: int,
        batch: Batch,
        parts: tuple[int, int] = (ACTOR, CRITIC),
        locks: pairing.Locks = pairing.ALONE,
        exchanged: NDArray[np.float64] | None = None,
    ) -> Update:
        layout, head, totals = self._layouts[p], self._head, np.zeros(len(STATISTICS))
        network = (
            tuple(self._weights_and_moments[:, p]),
            layout.spans,
            *layout.tables.values(),
            layout.trunk,
            head.starts,
            head.is_squashed,
            head.limits,
        )
        sequences = batch.trunk_inputs[1:] if batch.trunk_inputs and layout.spec.is_recurrent else None
        work = batch.samples, batch.order, batch.bounds, batch.settings, sequences
        steps, diverged = update(
            network, *work, parts, locks, np.zeros((2, 2, 2)) if exchanged is None else exchanged, totals
        )
        edges = 0, layout.spans[CRITIC_START], layout.size
        self._steps[p][edges[parts[0]] : edges[parts[1] + 1]] += steps
        return Update(steps, diverged, totals)

    def _train_in_a_pair(self, p: int, batch: Batch) -> Update:
        """Train the actor on one thread and the critic on another. The result is the same, bit for bit."""
        exchanged = np.zeros((2, 2, 2))
        with pairing.new_locks() as locks:
            actor, critic = self._paired_threads.map(
                lambda part: self._train(p, batch, (part, part), locks, exchanged), (ACTOR, CRITIC)
            )
        return Update(actor.steps, actor.diverged, actor.totals + critic.totals)


def _padded(tables: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    return np.array([np.pad(table, ((0, max(map(len, tables)) - len(table)), (0, 0))) for table in tables])
