"""Playing an env at random, and what that shows about it."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from evopuffer.rollout.checking import check_outputs
from evopuffer.sources.batch import IDLE, Buffers, EnvSource
from evopuffer.spaces.codecs import Codecs
from evopuffer.vector.random_play import random_play

_MOST_STEPS = 20_000
_MOST_SECONDS = 3.0
_REPLAYED_STEPS = 200


@dataclass
class Trial:
    """Of the first env, if they come several at a time. Rewards are summed over its agents."""

    observations: list[bytes] = field(default_factory=list)
    """The first few."""
    rewards: list[float] = field(default_factory=list)
    has_paid: bool = False
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    out_of_bounds: dict[str, Any] = field(default_factory=dict)
    """By field, a value that its Box does not contain."""


def run_trial(source: EnvSource, timeout: float, seed: int, steps: int = _MOST_STEPS) -> Trial:
    """Raises what training would, if the env fails or returns something unusable."""
    trial, rows, start = Trial(), np.arange(source.block), 0
    with random_play(source, 1, timeout, seed=seed) as play:
        own = slice(source.roster.size)
        buffers, deadline = play.buffers, time.monotonic() + _MOST_SECONDS
        while len(trial.rewards) < steps and (time.monotonic() < deadline or len(trial.rewards) < 3):
            check_outputs(rows, buffers, source.roster)
            if len(trial.observations) < _REPLAYED_STEPS:
                trial.observations.append(buffers.observations[own].tobytes() + buffers.pixels[own].tobytes())
                for row, group in enumerate(source.roster.agents.values() or source.roster.codecs):
                    if buffers.kinds[row] < IDLE:
                        trial.out_of_bounds |= _out_of_bounds(buffers, source.roster.codecs[group], row)
            is_real, before = (buffers.kinds[own] < IDLE).any(), time.perf_counter()
            play.run(1)
            trial.step_seconds.append(time.perf_counter() - before)
            if is_real:
                trial.rewards.append(float(buffers.raw_rewards[own].sum()))
                trial.has_paid |= bool(buffers.raw_rewards[own].any())
            if buffers.raw_ended[0]:
                trial.returns.append(sum(trial.rewards[start:]))
                trial.lengths.append(len(trial.rewards) - start)
                start = len(trial.rewards)
        check_outputs(rows, buffers, source.roster)
    return trial


def replay(source: EnvSource, timeout: float, seed: int) -> Trial:
    return run_trial(source, timeout, seed, _REPLAYED_STEPS)


def first_difference(one: Trial, other: Trial) -> int | None:
    """The step at which two trials part, if they do."""
    steps = zip(one.observations, other.observations, one.rewards, other.rewards, strict=False)
    return next((step for step, (a, b, r, s) in enumerate(steps) if r != s or a != b), None)


def _out_of_bounds(buffers: Buffers, codecs: Codecs, row: int) -> dict[str, Any]:
    found = {}
    for each in codecs.observations.fields:
        if isinstance(each.space, spaces.Box):
            values = buffers.observations[row, codecs.state_size :][each.columns]
            with np.errstate(over="ignore"):
                low, high = (bound.ravel().astype(np.float32) for bound in (each.space.low, each.space.high))
            if len(outside := values[(values < low) | (values > high)]):
                found[each.name] = outside[0]
    return found
