"""The critics' values for a rollout: of each step, and of where each step led."""

from typing import NamedTuple

import numpy as np

from evopuffer.policy.forward import Inputs
from evopuffer.policy.network import Floats
from evopuffer.training.cohort import Cohort
from evopuffer.training.experience import Experience


class Values(NamedTuple):
    """One member's, as [T, N]."""

    now: Floats
    next: Floats


def rollout_values(cohort: Cohort, experience: Experience, features: Floats) -> list[Values]:
    """`features` are each member's, in the order [T + 1, N]."""
    rollout, envs = experience.rollout, experience.rows.shape[1]
    cuts, length = rollout.truncations(), (rollout.horizon + 1) * envs
    own_cuts = [np.flatnonzero(cuts.rows // envs == p) for p in range(len(cohort))]
    if cohort.trunk:
        everything = _with_values_from_acting(cohort, experience, own_cuts)
    else:
        finals = [cohort.scalers[p](cuts.observations[own]) for p, own in enumerate(own_cuts)]
        everything = cohort.engine.values(
            [np.vstack(pair) if len(pair[1]) else pair[0] for pair in zip(features, finals, strict=True)]
        )
    result = []
    for p, (values, own) in enumerate(zip(everything, own_cuts, strict=True)):
        grid = values[:length].reshape(-1, envs)
        next_values = np.where(rollout.terminated[:, experience.columns(p)], 0, grid[1:])
        next_values[cuts.times[own], cuts.rows[own] % envs] = values[length:]
        result.append(Values(grid[:-1], next_values))
    return result


def _with_values_from_acting(cohort: Cohort, experience: Experience, own_cuts: list[np.ndarray]) -> list[Floats]:
    """A trunk is dear, so it runs again only on what nobody acted on: where each env stopped, and the truncations."""
    rollout, rows = experience.rollout, experience.rows
    cuts, stopped = rollout.truncations(), (experience.stops, rows.ravel())
    pool = Inputs(
        np.vstack([rollout.observations[stopped], cuts.observations]),
        rollout.frames.read(np.vstack([rollout.planes[stopped], cuts.planes])),
        np.vstack([rollout.memory[stopped], cuts.memory]),
    )
    # Each member gets as many as the one with the most; the rest of its line is not read.
    picks = np.zeros((len(cohort), rows.shape[1] + max(map(len, own_cuts))), np.int64)
    for p, own in enumerate(own_cuts):
        picks[p, : rows.shape[1] + len(own)] = np.append(rows[p], rows.size + own)
    values = cohort.infer(picks, pool).values
    rollout.values[stopped] = values[:, : rows.shape[1]].ravel()
    return [
        np.append(rollout.values[:, experience.columns(p)], values[p, rows.shape[1] :][: len(own)])
        for p, own in enumerate(own_cuts)
    ]
