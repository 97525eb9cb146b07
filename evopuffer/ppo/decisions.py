"""Turns the env's steps into the steps that an island learns from, if its rollouts are longer or its policy has state.

Consecutive trajectories are joined into one, a frame stack becomes part of the observation, and the steps of a held
action become one step with the sum of their rewards. The learners then see an ordinary trajectory.
"""

from collections.abc import Sequence

import numpy as np

from evopuffer.envs.buffers import DROPPED, FORCED, IDLE
from evopuffer.networks.history import History
from evopuffer.ppo.rollout import STEP_FIELDS, Trajectory

_OUTCOMES = ("rewards", "terminated", "ended")


def end_to_end(parts: Sequence[Trajectory]) -> Trajectory:
    """Join consecutive trajectories of the same columns. Each one's last entry stays between them, as padding."""
    last, fields = len(parts) - 1, {}
    for name in STEP_FIELDS:
        arrays = [getattr(part, name) for part in parts]
        if len(arrays[0]) == len(parts[0].rewards):
            arrays[:last] = [np.concatenate([array, np.zeros_like(array[:1])]) for array in arrays[:last]]
        fields[name] = np.concatenate(arrays)
    starts = np.cumsum([0, *(len(part.kinds) for part in parts[:last])])
    fields["kinds"][starts[1:] - 1] = IDLE
    times = [part.truncation_times + start for part, start in zip(parts, starts, strict=True)]
    for name in ("truncation_columns", "final_observations", "final_planes"):
        fields[name] = np.concatenate([getattr(part, name) for part in parts])
    return Trajectory(**fields, truncation_times=np.concatenate(times))


def with_features(steps: Trajectory, history: History) -> Trajectory:
    """Replace the observations by the inputs that the networks had, from the state that was stored with each."""
    state, at = steps.recurrent_state[:, :, 0, 0], (steps.truncation_times, steps.truncation_columns)
    features = history.features(steps.observations.reshape(steps.kinds.size, -1), state.reshape(steps.kinds.size, -1))
    # The stored state after a truncation is already the next episode's.
    _, final_state = history.step(steps.observations[at], steps.actions[at], state[at])
    return steps._replace(
        observations=features.reshape(*steps.kinds.shape, -1),
        final_observations=history.features(steps.final_observations, final_state),
    )


def decisions_of(steps: Trajectory, history: History | None) -> Trajectory:
    """Keep one step for each decision, with the outcome of all of its env steps, and move the padding to the end.

    A hold that began in an earlier trajectory is a forced step, so that the critic still learns of its rewards.
    """
    kinds = steps.kinds[:-1]
    # Nonzero entries of the transpose are in order of column, and then of time.
    columns, times = np.nonzero(kinds.T != IDLE)
    kinds = kinds[times, columns]
    is_held = history.holds(steps.recurrent_state[times, columns, 0, 0]) if history else np.zeros(len(times), bool)
    continues = is_held & (np.diff(columns, prepend=-1) == 0) & (kinds != DROPPED) & (np.roll(kinds, 1) != DROPPED)
    firsts = np.flatnonzero(~continues)
    lasts = np.append(firsts[1:], len(times))[: len(firsts)] - 1
    owners = columns[firsts]
    places = np.arange(len(firsts)) - np.searchsorted(owners, owners)
    counts = np.bincount(owners, minlength=steps.kinds.shape[1])
    length = max(int(counts.max()), 1)

    # Padding repeats the entry after a column's last step, which that step bootstraps from.
    after_last = np.zeros(len(counts), np.int64)
    np.maximum.at(after_last, columns, times + 1)
    sources = np.tile(after_last, (length + 1, 1))
    sources[places, owners] = times[firsts]
    every_column, fields = np.arange(len(counts)), {}
    for name in STEP_FIELDS:
        array = getattr(steps, name)
        rows = sources if len(array) == len(steps.kinds) else np.minimum(sources[:-1], len(array) - 1)
        fields[name] = array[rows, every_column]
    fields["kinds"][:] = IDLE
    fields["kinds"][places, owners] = np.where(is_held & (kinds != DROPPED), FORCED, kinds)[firsts]
    for name in _OUTCOMES:
        fields[name][:] = 0
        fields[name][places, owners] = getattr(steps, name)[times[lasts], owners]
    fields["rewards"][places, owners] = np.add.reduceat(steps.rewards[times, columns], firsts)

    place_of = np.zeros(steps.kinds.shape, np.int64)
    place_of[times[lasts], owners] = places
    return steps._replace(**fields, truncation_times=place_of[steps.truncation_times, steps.truncation_columns])


def padded(steps: Trajectory, length: int) -> Trajectory:
    """Return the result of `decisions_of` with more padding, so that it has `length` steps."""
    extra, fields = length - len(steps.rewards), {}
    for name in STEP_FIELDS:
        array = getattr(steps, name)
        filling = np.zeros_like(array[-1:]) if name in _OUTCOMES else array[-1:]
        fields[name] = np.concatenate([array, filling.repeat(extra, axis=0)])
    return steps._replace(**fields)
