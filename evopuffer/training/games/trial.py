"""A few games at random before training: how long one lasts, and whether one agent's gain is another's loss."""

from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.rollout.checking import check_outputs
from evopuffer.sources.batch import EnvSource
from evopuffer.vector.random_play import random_play

_MOST_STEPS = 1000
_MOST_GAMES = 20
# Skilled players may make a game last longer than any of the random ones.
_LENGTH_MARGIN = 2

ZERO_SUM = (
    "in every random game the agents' returns summed to 0, so the team's return says nothing of skill; "
    "set agents.mode to competitive"
)


class _Game(NamedTuple):
    length: int
    returns: np.ndarray
    """Each agent's."""


def is_zero_sum(source: EnvSource, config: Config, index: int = 0) -> bool:
    has_paid = False
    with closing(_random_games(source, config, index, 0)) as games:
        for _, returns in games:
            if abs(returns.sum()) > 1e-6 * np.abs(returns).sum():
                return False
            has_paid |= bool(returns.any())
    return has_paid


def game_cap(source: EnvSource, config: Config, index: int) -> int | None:
    """A first guess at the length of the longest game, from the first and the final stage."""
    stages = {0, max(len(config.curriculum.course()) - 1, 0)}
    lengths = [game.length for stage in stages for game in _random_games(source, config, index, stage)]
    return _LENGTH_MARGIN * max(lengths) if lengths else None


def _random_games(source: EnvSource, config: Config, index: int, stage: int) -> Generator[_Game, None, None]:
    rows, totals, length, count = np.arange(source.block), np.zeros(source.block), 0, 0
    with random_play(source, 1, config.env.timeout, first_index=index, starts=False) as play:
        play.start(stage)
        while play.steps < _MOST_STEPS and count < _MOST_GAMES:
            check_outputs(rows, play.buffers, source.roster)
            play.run(1)
            totals, length = totals + play.buffers.raw_rewards, length + 1
            if play.buffers.raw_ended[0]:
                yield _Game(length, totals)
                totals, length, count = np.zeros(source.block), 0, count + 1
