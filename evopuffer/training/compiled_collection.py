"""Acting and stepping with no interpreter between the steps, for a native env on the fused engine.

It calls the kernels that `Collector` calls, in the same order, so the rollout is the same bit for bit. Members do not
wait for each other here: each takes all of its steps on a thread.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.engines.fused import kernels
from evopuffer.engines.fused.engine import FusedEngine
from evopuffer.jit import kernel
from evopuffer.policy.network import Floats
from evopuffer.rollout import acting, checking, storage
from evopuffer.rollout.storage import Rollout
from evopuffer.sources import native_batch
from evopuffer.sources.batch import Buffers, Rows
from evopuffer.sources.native_batch import NativeBatch
from evopuffer.training.cohort import Cohort

_Arrays = tuple[NDArray[Any], ...]


def take_compiled_steps(
    cohort: Cohort, envs: NativeBatch, buffers: Buffers, rollout: Rollout, row_map: Rows, start: int, noise: Floats
) -> None:
    """As many as there is noise for. A member stops where its env returns something unusable, and leaves that there.

    The rows of `row_map` are the first of `envs`.
    """
    engine, head = cohort.engine, (cohort.head.starts, cohort.head.is_squashed)
    assert isinstance(engine, FusedEngine)
    checked = checking.numbers_of(buffers), buffers.active, buffers.kinds, buffers.masks

    def steps_of(p: int) -> _Arrays:
        policy = cohort.scaling(slice(p, p + 1)), engine.actor(p), head
        world = envs.arrays, checked, (rollout.seen, rollout.stored, rollout.log_probs)
        return _take_steps(row_map[p : p + 1], start, noise, buffers.actions, *policy, *world)

    for cuts in engine.in_parallel(steps_of, [1] * len(cohort)):
        rollout.add_truncations(*cuts)


@kernel
def _take_steps(
    row_map: Rows,
    start: int,
    noise: Floats,
    actions: Floats,
    scaling: _Arrays,
    actor: _Arrays,
    head: _Arrays,
    envs: Any,
    checked: Any,
    rollout: Any,
) -> _Arrays:
    """Returns the times, rows and final observations of the episodes that a time limit cut off."""
    (shift, scale, limit), (states, tables, depths, log_std), (starts, is_squashed) = scaling, actor, head
    (numbers, active, kinds, masks), (seen, stored, log_probs), rows = checked, rollout, row_map[0]
    observations, final_observations, (terminated, ended) = numbers[0], numbers[1], stored[5:7]
    outputs = np.empty((1, len(rows), starts[-1] + 2 * len(log_std)), np.float32)
    for n in range(len(rows)):
        for i in range(len(log_std)):
            outputs[0, n, starts[-1] + len(log_std) + i] = log_std[i]
    places = np.empty((2, len(noise) * len(rows)), np.int64)
    finals, cuts = np.empty((places.shape[1], observations.shape[1]), np.float32), 0
    for time in range(start, start + len(noise)):
        kernels.infer(
            states, tables, depths, acting.gather_features(row_map, observations, shift, scale, limit), outputs
        )
        greedy = time < 0  # Never. A literal would compile `choose` a second time.
        acting.choose(
            row_map, outputs, starts, is_squashed, masks, noise[time - start], greedy, actions, log_probs[time]
        )
        native_batch.advance(envs, rows[0], rows[-1] + 1)
        if checking.first_not_finite(rows, numbers)[0] >= 0:
            break
        if masks.shape[1] and checking.first_without_choice(rows, active, kinds, masks, starts) >= 0:
            break
        if storage.record(time, rows, seen, stored):
            for row in rows:
                if ended[time, row] and not terminated[time, row]:
                    places[0, cuts], places[1, cuts] = time, row
                    for i in range(finals.shape[1]):
                        finals[cuts, i] = final_observations[row, i]
                    cuts += 1
    return places[0, :cuts].copy(), places[1, :cuts].copy(), finals[:cuts].copy()
