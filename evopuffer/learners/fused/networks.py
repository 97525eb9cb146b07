"""The networks of a fused learner: they are packed into flat arrays, which compiled kernels run and train."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.learners.fused import inference, pairing
from evopuffer.learners.fused.layout import CRITIC_START, LOG_STD_START, layout_of
from evopuffer.learners.fused.products import CACHE_LINE, aligned_zeros
from evopuffer.learners.fused.update import ACTOR, CRITIC, FIRST_MOMENT, SECOND_MOMENT, WEIGHTS, update
from evopuffer.learners.threads import Threads
from evopuffer.networks.member import Network
from evopuffer.networks.spec import Floats, NetworkSpec, Part
from evopuffer.ppo.objective import BETA_1, BETA_2, STATISTICS, Batch, Update, bias_correction


def can_run(spec: NetworkSpec) -> bool:
    return not spec.trunk or not (spec.trunk.images or spec.trunk.encoder)


class FusedNetworks:
    """Networks of one shape. Different members may be run and trained on different threads at once."""

    def __init__(self, spec: NetworkSpec, threads: Threads) -> None:
        self._spec, self._layout, self._threads = spec, layout_of(spec), threads
        self._log_std_columns = self._layout.spans[LOG_STD_START] + np.arange(spec.head.dimensions)

    def load(self, networks: Sequence[Network]) -> None:
        layout = self._layout
        self._steps = [layout.flatten(network.optimizer["steps"]) for network in networks]
        # The odd number of cache lines keeps the same weight's five numbers from competing for one place in the cache.
        shape = 5, len(networks), layout.size | CACHE_LINE
        zeros: Floats = aligned_zeros.py_func(math.prod(shape))  # type: ignore[attr-defined]
        self._weights_and_moments = zeros.reshape(shape)
        for p, (network, steps) in enumerate(zip(networks, self._steps, strict=True)):
            self._weights_and_moments[:, p, : layout.size] = (
                layout.flatten(network.weights),
                layout.flatten(network.optimizer["first_moments"]),
                layout.flatten(network.optimizer["second_moments"]),
                bias_correction(BETA_1, steps),
                bias_correction(BETA_2, steps),
            )
        self._weights = self._weights_and_moments[WEIGHTS]

    def unload(self) -> list[Network]:
        networks = []
        for p, steps in enumerate(self._steps):
            rows = (self._weights_and_moments[row, p] for row in (WEIGHTS, FIRST_MOMENT, SECOND_MOMENT))
            weights, first, second = map(self._layout.unflatten, rows)
            optimizer = {"first_moments": first, "second_moments": second, "steps": self._layout.unflatten(steps)}
            networks.append(Network(self._spec, weights, optimizer))
        return networks

    def run(self, part: Part, members: slice, features: Floats) -> Floats:
        """Map [P, n, features] to the outputs of the actors or of the critics, which must have no trunk."""
        outputs = np.empty((*features.shape[:2], self._spec.head.output_size if part == "actor" else 1), np.float32)
        inference.infer(self.mlps(part, members), features, outputs)
        return outputs

    def unroll(self, members: slice, features: Floats, states: Floats, resets: NDArray[np.bool_]) -> Floats:
        """Run networks with a trunk. See `inference.unroll` for the arguments."""
        width = self._spec.head.output_size + 1 + math.prod(states.shape[2:])
        outputs = np.zeros((*features.shape[:2], width), np.float32)
        inference.unroll(self.whole(members), features, states, resets, outputs)
        return outputs

    def mlps(self, part: Part, members: slice) -> tuple[NDArray[Any], ...]:
        """Return the first argument of `inference.infer`."""
        log_std_columns = self._log_std_columns if part == "actor" else np.empty(0, np.int64)
        return self._weights[members], self._layout.tables[part], log_std_columns

    def whole(self, members: slice) -> tuple[NDArray[Any], ...]:
        """Return the first argument of `inference.unroll`."""
        return self._weights[members], *self._layout.tables.values(), self._layout.trunk, self._log_std_columns

    def train(self, p: int, batch: Batch, is_critic_only: bool = False) -> Update:
        if is_critic_only:
            return self._train(p, batch, (CRITIC, CRITIC))
        if not self._threads.has_spare or (self._spec.trunk and self._spec.trunk.shared):
            return self._train(p, batch)
        # The actor trains on one thread and the critic on another. The result is the same, bit for bit.
        exchanged = np.zeros((2, 2, 2))
        with pairing.new_locks() as locks:
            actor, critic = self._threads.paired.map(
                lambda part: self._train(p, batch, (part, part), locks, exchanged), (ACTOR, CRITIC)
            )
        return Update(actor.steps, actor.diverged, actor.totals + critic.totals)

    def _train(
        self,
        p: int,
        batch: Batch,
        parts: tuple[int, int] = (ACTOR, CRITIC),
        locks: pairing.Locks = pairing.ALONE,
        exchanged: NDArray[np.float64] | None = None,
    ) -> Update:
        layout, head, totals = self._layout, self._spec.head, np.zeros(len(STATISTICS))
        network = (
            tuple(self._weights_and_moments[:, p]),
            layout.spans,
            *layout.tables.values(),
            layout.trunk,
            head.starts,
            head.is_squashed,
            head.limits,
        )
        work = batch.samples, batch.order, batch.bounds, batch.settings, batch.sequences
        steps, diverged = update(
            network, *work, parts, locks, np.zeros((2, 2, 2)) if exchanged is None else exchanged, totals
        )
        edges = 0, layout.spans[CRITIC_START], layout.size
        self._steps[p][edges[parts[0]] : edges[parts[1] + 1]] += steps
        return Update(steps, diverged, totals)
