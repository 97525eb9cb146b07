"""Learning from steps that another policy took: a member's own earlier rollouts, and those of other members.

The importance ratio is rho = min(1, pi_now / pi_behaviour). Advantages are those of V-trace under the present critic,
and a step is kept with probability rho, which does what weighting it would and costs less. The ratio that PPO clips is
then taken against the member's policy before the update, as in generalized PPO (Queeney et al., 2021).
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.buffers import CHOSEN, FORCED, IDLE
from evopuffer.envs.spaces.actions import Head
from evopuffer.jit import kernel
from evopuffer.learners.fused.engine import FusedEngine
from evopuffer.networks.forward import Inputs, resized_recurrent_state
from evopuffer.networks.spec import Floats, Shape
from evopuffer.ppo.advantages import Experience
from evopuffer.ppo.frames import FrameStore
from evopuffer.ppo.objective import HALF_LOG_TWO_PI, log_tanh_derivative
from evopuffer.ppo.policy import BatchedPolicy
from evopuffer.ppo.rollout import Trajectory

_Evaluated = dict[int, tuple[Floats, Floats]]
"""For each position, the actor's outputs for a trajectory's steps, and the values of all its observations."""
_Steps = tuple[Floats, Floats, Floats]
"""The outputs, the values and the next recurrent states of a trajectory's entries."""


def off_policy_experience(
    policy: BatchedPolicy,
    frames: FrameStore,
    given: Mapping[int, Sequence[Trajectory]],
    rngs: Sequence[np.random.Generator],
) -> dict[int, Experience]:
    """Return what the member at position p learns from the trajectories `given[p]`."""
    shape = policy.spec.recurrent_shape
    trajectories = {p: _with_state_shape(side_by_side(parts), shape) for p, parts in given.items()}
    features = {p: policy.normalize(p, trajectory.all_observations()) for p, trajectory in trajectories.items()}
    evaluated = _run_mlps(policy, features) if policy.spec.is_mlp else _run_trunks(policy, frames, trajectories)
    result = {}
    for p, (outputs, values) in evaluated.items():
        log_probs, ratios = _importance_ratios(policy.head, outputs, trajectories[p])
        accepted = rngs[p].random(ratios.shape) < ratios
        result[p] = Experience(trajectories[p]._replace(log_probs=log_probs), features[p], values, ratios, accepted)
    return result


def with_present_values(
    policy: BatchedPolicy, frames: FrameStore, experiences: Mapping[int, Experience]
) -> dict[int, Experience]:
    """Return the experiences with the values that the members' critics give now."""
    if policy.spec.is_mlp:
        values = policy.engine.values({p: experience.features for p, experience in experiences.items()})
    else:
        evaluated = _run_trunks(policy, frames, {p: experience.trajectory for p, experience in experiences.items()})
        values = {p: member_values for p, (_, member_values) in evaluated.items()}
    return {p: experience._replace(values=values[p]) for p, experience in experiences.items()}


def side_by_side(trajectories: Sequence[Trajectory]) -> Trajectory:
    """Join trajectories of the same length into a new one that has all of their columns."""
    starts = np.cumsum([0, *(part.rewards.shape[1] for part in trajectories)])
    # The parts' LSTMs may differ in size.
    shape = max(part.recurrent_state.shape[2:] for part in trajectories)
    moved = [
        _with_state_shape(part, shape)._replace(truncation_columns=part.truncation_columns + starts[i])
        for i, part in enumerate(trajectories)
    ]
    *steps, times, columns, final_observations, final_planes = zip(*moved, strict=True)
    truncations = map(np.concatenate, (times, columns, final_observations, final_planes))
    return Trajectory._make([*(np.concatenate(arrays, axis=1) for arrays in steps), *truncations])


def _with_state_shape(trajectory: Trajectory, shape: Shape) -> Trajectory:
    stored, rows = trajectory.recurrent_state, trajectory.kinds.shape
    resized = resized_recurrent_state(stored.reshape(math.prod(rows), *stored.shape[2:]), shape)
    return trajectory._replace(recurrent_state=resized.reshape(*rows, *shape))


def _run_mlps(policy: BatchedPolicy, features: Mapping[int, Floats]) -> _Evaluated:
    outputs, values = policy.engine.outputs(features), policy.engine.values(features)
    return {p: (outputs[p], values[p]) for p in features}


def _run_trunks(policy: BatchedPolicy, frames: FrameStore, trajectories: Mapping[int, Trajectory]) -> _Evaluated:
    """Run the present networks through the trajectories, and overwrite all but their first recurrent states."""
    if isinstance(policy.engine, FusedEngine):
        steps = {p: _unroll(policy, p, trajectory) for p, trajectory in trajectories.items()}
    else:
        steps = _run_step_by_step(policy, frames, trajectories)
    finals = {}
    for p, trajectory in trajectories.items():
        if len(trajectory.truncation_times):
            final_states = steps[p][2][trajectory.truncation_times, trajectory.truncation_columns]
            finals[p] = Inputs(trajectory.final_observations, frames.decode(trajectory.final_planes), final_states)
    final_values = {p: values for p, (_, values, _) in policy.infer_each(finals).items()} if finals else {}
    none = np.zeros(0, np.float32)
    return {p: (outputs, np.append(values, final_values.get(p, none))) for p, (outputs, values, _) in steps.items()}


def _unroll(policy: BatchedPolicy, p: int, trajectory: Trajectory) -> _Steps:
    count, states = trajectory.kinds.size, trajectory.recurrent_state
    flat = trajectory.observations.reshape(count, -1), states.reshape(count, *states.shape[2:])
    outputs, values, next_states = policy.unroll(p, *flat, trajectory.is_boundary)
    return np.ascontiguousarray(outputs), values, next_states.reshape(states.shape)


def _run_step_by_step(
    policy: BatchedPolicy, frames: FrameStore, trajectories: Mapping[int, Trajectory]
) -> dict[int, _Steps]:
    width = policy.head.output_size
    outputs = {p: np.zeros((*trajectory.kinds.shape, width), np.float32) for p, trajectory in trajectories.items()}
    values = {p: np.zeros(trajectory.kinds.shape, np.float32) for p, trajectory in trajectories.items()}
    next_states = {p: np.zeros_like(trajectory.recurrent_state) for p, trajectory in trajectories.items()}
    # Padding has no inputs. The entry after a step is needed too, since the step bootstraps from it.
    is_needed = {p: np.pad(trajectory.is_real, ((0, 1), (0, 0))) for p, trajectory in trajectories.items()}
    is_needed = {p: is_real | np.roll(is_real, 1, axis=0) for p, is_real in is_needed.items()}
    for t in np.flatnonzero(np.hstack(list(is_needed.values())).any(axis=1)):
        inputs = {}
        for p, trajectory in trajectories.items():
            if t:
                trajectory.recurrent_state[t] = next_states[p][t - 1]
                trajectory.recurrent_state[t, trajectory.ended[t - 1] | (trajectory.kinds[t - 1] >= IDLE)] = 0
            at = t, is_needed[p][t]
            inputs[p] = Inputs(
                trajectory.observations[at], frames.decode(trajectory.planes[at]), trajectory.recurrent_state[at]
            )
        for p, (step_outputs, step_values, step_states) in policy.infer_each(inputs).items():
            at = t, is_needed[p][t]
            outputs[p][at], values[p][at], next_states[p][at] = step_outputs[:, :width], step_values, step_states
    return {p: (outputs[p].reshape(-1, width), values[p], next_states[p]) for p in trajectories}


def _importance_ratios(head: Head, outputs: Floats, trajectory: Trajectory) -> tuple[Floats, Floats]:
    """Return the log-probabilities of the steps under the actor that gave `outputs`, and their clipped ratios."""
    steps, kinds = trajectory.rewards.size, trajectory.kinds[:-1]
    actions, masks = (
        trajectory.actions.reshape(steps, -1),
        trajectory.masks[:-1].reshape(steps, trajectory.masks.shape[2]),
    )
    log_probs = log_probabilities(outputs[:steps], head.starts, head.is_squashed, masks, actions).reshape(kinds.shape)
    # A log-probability that has overflowed gives NaN, and that step is not kept.
    ratios = np.nan_to_num(np.exp(np.minimum(log_probs - trajectory.log_probs, 0)))
    return log_probs, np.where(kinds == CHOSEN, ratios, kinds == FORCED)


@kernel
def log_probabilities(
    outputs: Floats,
    starts: NDArray[np.int64],
    is_squashed: NDArray[np.bool_],
    masks: NDArray[np.bool_],
    actions: Floats,
) -> Floats:
    """Return the log-probability of each given action, as `sample_actions` would have reported it."""
    result, parts, masked = np.empty(len(actions), np.float32), len(starts) - 1, masks.shape[1] > 0
    for n in range(len(actions)):
        log_prob = 0.0
        for part in range(parts):
            # The probability is computed as 1 / sum(exp(other - taken)), which overflows only toward 0.
            taken, total = outputs[n, starts[part] + int(actions[n, part])], 0.0
            for i in range(starts[part], starts[part + 1]):
                total += math.exp(np.float64(outputs[n, i]) - taken) if not masked or masks[n, i] else 0.0
            log_prob -= math.log(max(total, 1.0))
        for i in range(len(is_squashed)):
            mean, log_std = outputs[n, starts[-1] + i], outputs[n, starts[-1] + len(is_squashed) + i]
            z = (actions[n, parts + i] - mean) * math.exp(-log_std)
            log_prob -= 0.5 * z * z + log_std + HALF_LOG_TWO_PI
            if is_squashed[i]:
                log_prob -= log_tanh_derivative(actions[n, parts + i])
        result[n] = log_prob
    return result
