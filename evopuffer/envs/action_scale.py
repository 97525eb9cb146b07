"""Finds the scale on which to explore a Box of actions whose bounds may be far wider than its useful range.

Random actions are played on ever larger scales, from the same seed. The last scale before the rewards collapse is the
one at which the noise stops hiding what the task is about.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.sections import EnvConfig
from evopuffer.envs.buffers import IDLE, EnvAdapter
from evopuffer.envs.outputs import check_outputs
from evopuffer.envs.random_play import RandomPlay, random_play
from evopuffer.envs.spaces.actions import ActionCodec, BoxDecoder
from evopuffer.envs.spaces.agents import AgentSpec

# Bounds that are no further than this from their middle are taken to be meant.
_WIDEST_TIGHT_BOUND = 5.0
# Bounds that are this far from it stand for no bound at all, unless the rewards say otherwise.
_NO_BOUND = 1e8
_SMALLEST_SCALE, _GROWTH = 1 / 64, 4
_STEPS = 200
# Rewards have collapsed if their mean is this many of the best scale's deviations below that scale's mean.
_COLLAPSE = 3.0
# The scale to explore on is then the largest whose mean is within this many.
_BEARABLE = 2.0


def has_loose_bounds(agent_spec: AgentSpec) -> bool:
    return _widest_bound(agent_spec) > _WIDEST_TIGHT_BOUND


def find_action_scale(adapter: EnvAdapter, config: EnvConfig, index: int, seed: int) -> float | None:
    """Return `env.action_scale`, where None is the whole range. The adapter's own scale has to be 1."""
    widest = _widest_bound(adapter.agent_spec)
    with random_play(adapter, 1, config.timeout, seed=seed, first_index=index, starts=False) as play:
        tried: dict[float, NDArray[np.float64]] = {}
        for scale in _scales(min(widest, _NO_BOUND)):
            tried[scale] = _rewards_on_scale(play, adapter.agent_spec, scale)
            best = max(tried.values(), key=np.mean)
            if tried[scale].mean() < best.mean() - _COLLAPSE * best.std():
                found = max(s for s, rewards in tried.items() if rewards.mean() >= best.mean() - _BEARABLE * best.std())
                # If even the least noise costs, as where all the reward is a cost of effort, no scale stands out.
                return None if found == _SMALLEST_SCALE else found
    return 1.0 if widest >= _NO_BOUND else None


def _scales(largest: float) -> Iterator[float]:
    scale = _SMALLEST_SCALE
    while scale < largest:
        yield scale
        scale *= _GROWTH
    yield largest


def _widest_bound(agent_spec: AgentSpec) -> float:
    halves = [(box.high - box.low) / 2 for codecs in agent_spec.codecs.values() for box in _boxes(codecs.actions)]
    return max((float(half.max(where=np.isfinite(half), initial=0)) for half in halves), default=0.0)


def _boxes(actions: ActionCodec) -> list[BoxDecoder]:
    return [part for part in actions.parts.values() if isinstance(part, BoxDecoder)]


def _rewards_on_scale(play: RandomPlay, agent_spec: AgentSpec, scale: float) -> NDArray[np.float64]:
    buffers, rows = play.buffers, np.arange(play.buffers.shape.rows)
    for group, codecs in agent_spec.codecs.items():
        wanted = ActionCodec(codecs.actions.space, codecs.actions.bounds, scale)
        for own, other in zip(_boxes(codecs.actions), _boxes(wanted), strict=True):
            unit = np.where(own.scale, own.scale, 1)
            centre, spread = (other.centre - own.centre) / unit, other.scale / unit
            play.set_action_range(agent_spec.rows_of(group, rows), own.columns, centre, spread)
    play.start()
    rewards = []
    for _ in range(_STEPS):
        acts = buffers.kinds < IDLE
        play.run(1)
        check_outputs(rows, buffers, agent_spec)
        rewards.append(buffers.rewards[acts])
    return np.concatenate(rewards)
