"""Two ways to fill a single-agent rollout that do not step all envs in lockstep from Python."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.adapters.native import NativeBatch, step_copies
from evopuffer.envs.buffers import Rows
from evopuffer.envs.validation import check_outputs, first_empty_mask, first_not_finite, float_outputs
from evopuffer.envs.vec_env import BufferGroup, IndexMap, VecEnv
from evopuffer.jit import kernel
from evopuffer.learners.fused import inference
from evopuffer.learners.fused.engine import FusedEngine
from evopuffer.networks.spec import Floats
from evopuffer.ppo.policy import BatchedPolicy, normalize_rows, sample_actions
from evopuffer.ppo.rollout import Rollout, Truncations, record_step

_Arrays = tuple[NDArray[Any], ...]
_StepFunction = Callable[[BufferGroup, int], None]


def step_asynchronously(
    vec_env: VecEnv,
    index_map: IndexMap,
    rollout: Rollout,
    times: range,
    num_envs: int,
    start_step: _StepFunction,
    finish_step: _StepFunction,
) -> None:
    """Let each buffer group keep its own time, until together they have taken the steps of `num_envs` envs.

    Steps that are still under way then are waited for, so that none is learned from after the policy has changed.
    Without surplus envs, every buffer group takes all of its steps, and the rollout is the same as in lockstep.
    """
    groups = {group.number: group for group in index_map.buffer_groups}
    time_of = dict.fromkeys(groups, times.start)
    steps_left, in_flight, ready = num_envs * len(times), 0, list(groups)
    while True:
        for number in () if vec_env.clock.must_stop() else ready:
            if time_of[number] in times and (envs := groups[number].row_map.shape[1]) <= steps_left:
                start_step(groups[number], time_of[number])
                steps_left -= envs
                in_flight += 1
        if not in_flight:
            break
        ready = vec_env.ready_groups()
        for number in ready:
            finish_step(groups[number], time_of[number])
            time_of[number] += 1
            in_flight -= 1
    for number, group in groups.items():
        rollout.lengths[group.rows] = time_of[number]


def step_in_compiled_code(
    policy: BatchedPolicy,
    vec_env: VecEnv,
    index_map: IndexMap,
    rollout: Rollout,
    start: int,
    noise: Floats,
    recurrent_state: Floats,
) -> bool:
    """Take a step for each row of `noise`. Return False, and take none, unless native envs meet the fused engine.

    Each member takes all of its steps in one kernel, on a thread. That kernel calls the same kernels as the lockstep
    loop, in the same order, so the rollout is the same bit for bit.
    """
    engine, buffers, group = policy.engine, vec_env.buffers, index_map.buffer_groups[0]
    envs = vec_env.batch_in_process(group)
    if not isinstance(engine, FusedEngine) or not isinstance(envs, NativeBatch) or vec_env.clock.must_stop():
        return False
    head = policy.head.starts, policy.head.is_squashed
    checked = float_outputs(buffers), buffers.active, buffers.kinds, buffers.masks
    stored = rollout.copy_from, rollout.copy_to, rollout.log_probs, rollout.terminated, rollout.ended

    def steps_of(p: int) -> _Arrays:
        member = slice(p, p + 1)
        scaling = tuple(array[member] for array in policy.scaling)
        # Numba compiles only the branches of the one that is not None.
        actor = engine.mlps("actor", member) if policy.spec.is_mlp else None
        trunks = None if actor else (engine.networks(member), rollout.recurrent_state, rollout.values)
        acting = scaling, actor, trunks, head, recurrent_state
        return _take_steps(group.row_map[member], start, noise, buffers.actions, *acting, envs.arrays, checked, stored)

    costs = dict.fromkeys(range(len(policy)), 1)
    for members in engine.in_groups(lambda positions: list(map(steps_of, positions)), costs):
        for times, rows, observations, states in members:
            # Native envs have no images.
            rollout.truncations.append(Truncations(times, rows, observations, rollout.planes[times, rows], states))
    # A member stops where its env returns something unusable, and leaves that in the buffers.
    check_outputs(group.rows, buffers, vec_env.agent_spec)
    rollout.lengths[:] = start + len(noise)
    return True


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
    """Return the times, rows, final observations and recurrent states of the episodes that a time limit cut off."""
    (shift, scale, clips), (starts, is_squashed) = scaling, head
    numbers, active, kinds, masks = checked
    copy_from, copy_to, log_probs, terminated, ended = rollout
    observations, final_observations, rows = numbers[0], numbers[1], row_map[0]
    if trunks is not None:
        networks, stored_states, values = trunks
    width, state_size = starts[-1] + 2 * len(is_squashed), recurrent_state[0].size
    outputs = np.zeros((1, len(rows), width + 1 + state_size), np.float32)
    places = np.empty((2, len(noise) * len(rows)), np.int64)
    finals, count = np.empty((places.shape[1], observations.shape[1]), np.float32), 0
    final_states = np.empty((places.shape[1], state_size), np.float32)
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
                    for i in range(state_size):
                        final_states[count, i] = outputs[0, row - rows[0], width + 1 + i]
                    count += 1
        if trunks is not None:
            for n, row in enumerate(rows):
                values[time, row] = outputs[0, n, width]
                live, stored = member_state[n].ravel(), stored_states[time + 1, row].ravel()
                for i in range(state_size):
                    live[i] = stored[i] = 0 if ended[time, row] else outputs[0, n, width + 1 + i]
    states = final_states[:count].copy().reshape((count, *recurrent_state.shape[1:]))
    return places[0, :count].copy(), places[1, :count].copy(), finals[:count].copy(), states
