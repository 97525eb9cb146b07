"""Finds out whether a game has perfect information, so that a fixed choice of moves can be the best."""

import numpy as np

from evopuffer.envs.buffers import IDLE, EnvAdapter
from evopuffer.envs.random_play import RandomPlay, random_play

_STEPS = 2000
_FEWEST_REPEATS = 20


def has_perfect_information(adapter: EnvAdapter, timeout: float) -> bool:
    """Return whether, in random games, one agent moves at a time, and its observation and action settle what follows.

    A hidden card or move shows as two different outcomes of the same observation and action. So do dice, and a game
    whose positions never repeat shows nothing. Both count as imperfect, since mixed play is the safer mistake.
    """
    outcomes: dict[int, int] = {}
    state_size = adapter.agent_spec.first_codecs.state_size
    with random_play(adapter, 1, timeout) as play:
        buffers = play.buffers
        for _ in range(_STEPS):
            movers = np.flatnonzero(buffers.kinds < IDLE)
            if len(movers) != 1:
                return False
            seen = _view(play, state_size)
            play.run(1)
            following = None if buffers.raw_ended[0] else _view(play, state_size)
            outcome = hash((buffers.raw_rewards.tobytes(), following))
            if outcomes.setdefault(hash((seen, buffers.actions[movers].tobytes())), outcome) != outcome:
                return False
    return _STEPS - len(outcomes) >= _FEWEST_REPEATS


def _view(play: RandomPlay, state_size: int) -> tuple[bytes, ...]:
    """Return who is to move and what they see. Only a central critic reads the first `state_size` columns."""
    buffers, movers = play.buffers, np.flatnonzero(play.buffers.kinds < IDLE)
    return movers.tobytes(), buffers.observations[movers, state_size:].tobytes(), buffers.pixels[movers].tobytes()
