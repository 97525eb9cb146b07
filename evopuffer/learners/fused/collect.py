"""The rollout loop for native envs, in which each member takes all of its steps in one kernel, on a thread.

That kernel calls the same kernels as the lockstep loop, in the same order, so the rollout is the same bit for bit. A
policy with a frame stack or held actions takes the lockstep loop.
"""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.schema import Config
from evopuffer.envs.adapters.native import NativeBatch, step_copies
from evopuffer.envs.buffers import Rows
from evopuffer.envs.outputs import check_outputs, first_empty_mask, first_not_finite, float_outputs
from evopuffer.envs.vec_env import VecEnv
from evopuffer.jit import kernel
from evopuffer.learners.fused import inference
from evopuffer.learners.fused.learner import FusedLearner
from evopuffer.learners.threads import Threads
from evopuffer.networks.spec import Floats
from evopuffer.ppo.collect import SingleAgentCollector
from evopuffer.ppo.normalizers import normalize_rows
from evopuffer.ppo.policy import sample_actions
from evopuffer.ppo.rollout import Truncations, record_step

_Arrays = tuple[NDArray[Any], ...]


class NativeCollector(SingleAgentCollector):
    def __init__(self, vec_env: VecEnv, config: Config, envs: NativeBatch, threads: Threads) -> None:
        super().__init__(vec_env, config)
        self._envs, self._threads = envs, threads

    def _take_steps(self, start: int, stop: int) -> None:
        if self._policy.has_history:
            super()._take_steps(start, stop)
            return
        if self._clock.must_stop():
            return
        policy, rollout, buffers = self._policy, self._rollout, self._vec_env.buffers
        (group,) = self.index_map.buffer_groups
        head = policy.head.starts, policy.head.is_squashed
        checked = float_outputs(buffers), buffers.active, buffers.kinds, buffers.masks
        stored = rollout.copy_from, rollout.copy_to, rollout.log_probs, rollout.terminated, rollout.ended
        members = [
            (cast(FusedLearner, learner), slice(p, p + 1), group.row_map[position : position + 1])
            for learner, positions in zip(policy.learners, policy.positions, strict=True)
            for p, position in enumerate(positions)
        ]

        def steps_of(index: int) -> _Arrays:
            learner, member, row_map = members[index]
            scaling = tuple(array[member] for array in learner.normalizers.scaling)
            # Numba compiles only the branches of the one that is not None.
            actor = learner.networks.mlps("actor", member) if learner.spec.is_mlp else None
            trunks = None if actor else (learner.networks.whole(member), rollout.recurrent_state)
            acting = scaling, actor, trunks, head, self._recurrent_state
            return _take_steps(
                row_map, start, self._noise, buffers.actions, *acting, self._envs.arrays, checked, stored
            )

        for times, rows, observations in self._threads.map(steps_of, range(len(members))):
            # Native envs have no images.
            rollout.truncations.append(Truncations(times, rows, observations, rollout.planes[times, rows]))
        # A member stops where its env returns something unusable, and leaves that in the buffers.
        check_outputs(group.rows, buffers, self._vec_env.agent_spec)
        rollout.lengths[:] = stop


@kernel
def _take_steps(
    row_map: Rows,
    start: int,
    noise: Floats,
    actions: Floats,
    scaling: _Arrays,
    actor: Any,
    trunks: Any,
    head: _Arrays,
    recurrent_state: Floats,
    envs: Any,
    checked: Any,
    rollout: Any,
) -> _Arrays:
    """Return the times, rows and final observations of the episodes that a time limit cut off."""
    (shift, scale, clips), (starts, is_squashed) = scaling, head
    numbers, active, kinds, masks = checked
    copy_from, copy_to, log_probs, terminated, ended = rollout
    observations, final_observations, rows = numbers[0], numbers[1], row_map[0]
    if trunks is not None:
        networks, stored_states = trunks
    width, state_size = starts[-1] + 2 * len(is_squashed), recurrent_state[0].size
    outputs = np.zeros((1, len(rows), width + 1 + state_size), np.float32)
    places = np.empty((2, len(noise) * len(rows)), np.int64)
    finals, count = np.empty((places.shape[1], observations.shape[1]), np.float32), 0
    member_state = recurrent_state[rows[0] : rows[-1] + 1]
    for time in range(start, start + len(noise)):
        features = normalize_rows(row_map, observations, shift, scale, clips)
        if actor is not None:
            inference.infer(actor, features, outputs)
        if trunks is not None:
            no_steps = np.zeros((1, 0, len(rows)), np.bool_)
            inference.unroll(networks, features, member_state.reshape((1, *member_state.shape)), no_steps, outputs)
        greedy = time < 0  # This is never true. A literal would compile `sample_actions` a second time.
        sample_actions(
            row_map, outputs, starts, is_squashed, masks, noise[time - start], greedy, actions, log_probs[time]
        )
        step_copies(envs, rows[0], rows[-1] + 1)
        if first_not_finite(rows, numbers)[0] >= 0:
            break
        if masks.shape[1] and first_empty_mask(rows, active, kinds, masks, starts) >= 0:
            break
        if record_step(time, rows, copy_from, copy_to):
            for row in rows:
                if ended[time, row] and not terminated[time, row]:
                    places[0, count], places[1, count] = time, row
                    for i in range(finals.shape[1]):
                        finals[count, i] = final_observations[row, i]
                    count += 1
        if trunks is not None:
            for n, row in enumerate(rows):
                live, stored = member_state[n].ravel(), stored_states[time + 1, row].ravel()
                for i in range(state_size):
                    live[i] = stored[i] = 0 if ended[time, row] else outputs[0, n, width + 1 + i]
    return places[0, :count].copy(), places[1, :count].copy(), finals[:count].copy()
